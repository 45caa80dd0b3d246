"""Tells a reader of the lake what a flush has left undelivered."""

from forebay.reports import DeliveryReport

_SYNC_SECONDS = 1.0  # under load, newer events were not yet acknowledged when we asked


def lagging_sinks(report: DeliveryReport, flushed_at: float) -> list[str]:
    return [
        f"sink {name} lacks {sink.backlog_events} events that wait in the spool: "
        + (sink.last_error or "it is still catching up")
        for name, sink in report.sinks.items()
        if (oldest := sink.oldest_undelivered)
        and (sink.last_error or oldest < flushed_at - _SYNC_SECONDS)
    ]
