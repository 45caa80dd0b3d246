"""Says what is wrong, and what to do about it."""

from collections.abc import Iterator

from forebay.admin.status import Finding, SinkStatus, Status
from forebay.config.values import show_duration
from forebay.errors import Reason

MAX_LAG_MESSAGES = 100_000
_NEARLY_FULL = 0.8
_MAX_NAMED = 10
_MANY_REFUSED = 5  # in a row. Fewer may well be the events' own fault.

ADVICE = {
    Reason.CREDENTIALS: "The credentials are missing, wrong or expired. Renew them.",
    Reason.CLOCK: "This machine's clock is too far off for the store. Set it right.",
    Reason.ACCESS_DENIED: "The collector is not allowed to write there. Grant it the right.",
    Reason.NOT_FOUND: "The destination doesn't exist. Create it, or correct the sink's URL.",
    Reason.WRONG_REGION: "The bucket is in another region. Set AWS_REGION.",
    Reason.NO_ROOM: "The destination is out of room. Free some.",
    Reason.UNAVAILABLE: "The destination is busy or down. Delivery goes on once it recovers.",
    Reason.UNREACHABLE: "The destination can't be reached. Check that it is up, and its address.",
    Reason.NO_ANSWER: "Check the destination and any proxy. Delivery goes on once it answers.",
    Reason.OTHER: "Delivery tries again until the cause is gone.",
}


def problems(status: Status, delivery_error: str | None) -> Iterator[Finding]:
    """Those that the status shows by itself."""
    if lost := status.spool.lost_events:
        what = f"At least {lost:,} acknowledged events were lost to damage in the spool."
        remedy = "What is left of them is in its folder `damaged`: see the runbook."
        yield Finding("spool_damaged", "", "critical", what, remedy)
    for process in status.processes:
        if not process.answering:
            what = f"The {process.name} process is starting, or does not answer."
            remedy = "One that stays frozen for a minute is replaced. If that recurs, see the log."
            yield Finding("process_down", process.name, "critical", what, remedy)
    if delivery_error:
        what = f"Delivery is held up: {delivery_error}."
        yield Finding("delivery_held_up", "", "critical", what, "Check the spool's disk or bucket.")
    for name, sink in status.sinks.items():
        yield from _of_sink(name, sink)
    for name, error in status.sources.items():
        if error:
            what, remedy = f"Source {name} is failing: {error}.", "It is tried again by itself."
            yield Finding("source_failing", name, "warning", what, remedy)
        if (lag := status.source_lag.get(name, 0)) > MAX_LAG_MESSAGES:
            what = f"Source {name} is {lag:,} messages behind."
            yield Finding("source_behind", name, "warning", what, "Add partitions and collectors.")
    for ledger in status.fleet:
        what = f"The events of {ledger.id} on {ledger.host} wait in the spool"
        if ledger.error:
            what, remedy = f"{what}: {ledger.error}.", "See the runbook on a stuck takeover."
            yield Finding("takeover_stuck", ledger.id, "warning", what, remedy)
        elif ledger.state == "abandoned":
            yield Finding("takeover_stuck", ledger.id, "notice", f"{what} for a takeover.")
    spool = status.spool
    if spool.used_bytes > _NEARLY_FULL * spool.limit_bytes:
        what = f"The spool is {spool.used_bytes / spool.limit_bytes:.0%} full."
        remedy = "Get the sink with the backlog going, or restart with a higher --max-spool."
        yield Finding("spool_filling", "", "warning", what, remedy)


def _of_sink(name: str, sink: SinkStatus) -> Iterator[Finding]:
    for stream, count in sink.refused_in_a_row.items():
        if count >= _MANY_REFUSED:
            what = (
                f"Sink {name} has refused the last {count:,} events of the stream {stream}, which "
                "are now dead letters."
            )
            remedy = "Correct the rule that their reason names, and replay them."
            yield Finding("sink_refusing", name, "warning", what, remedy)
    if sink.state == "late":
        what = f"Sink {name} is {show_duration(sink.waited_seconds)} behind."
        remedy = "If it doesn't catch up, raise --max-workers or add collectors."
        yield Finding("sink_late", name, "warning", what, remedy)
    if sink.state == "unknown":
        return
    if sink.hang:
        which = f" for {_streams(list(sink.hang.streams))}" if sink.hang.streams else ""
        silence = show_duration(sink.hang.seconds)
        what = f"Sink {name} has not answered in {silence}{which}. The events wait in the spool."
        yield Finding("sink_stalled", name, "warning", what, ADVICE[Reason.NO_ANSWER])
    if sink.state == "failing":
        failing = {
            s: t.reason for s, t in sink.stuck_streams.items() if t.reason != Reason.NO_ANSWER
        }
        if not failing:
            what = f"Sink {name} is failing, and its events wait in the spool."
            yield Finding("sink_failing", name, "warning", what, sink.advice or "")
        for reason, advice in ADVICE.items():
            if streams := [stream for stream in failing if failing[stream] == reason]:
                what = f"Sink {name} is failing for {_streams(streams)}."
                what += " The events wait in the spool."
                yield Finding("sink_failing", name, "warning", what, advice)


def _streams(names: list[str]) -> str:
    return f"the stream{'s' * (len(names) > 1)} {name_some(names)}"


def name_some(names: list[str]) -> str:
    rest = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")
