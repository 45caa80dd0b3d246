"""A sink's state, from what delivery reports of it or from delivery's silence."""

from typing import Literal

from msgspec.structs import asdict, replace

from forebay.admin.problems import ADVICE
from forebay.admin.status import SinkStatus
from forebay.config.values import show_duration
from forebay.errors import Reason
from forebay.reports import SinkReport, StuckStream

_LATE_SECONDS = 60.0  # past the flush interval
_SILENT = "The delivery process does not answer, so the backlog is an estimate."


def known_sink(report: SinkReport, now: float, flush_interval: float) -> SinkStatus:
    waited = _waited(report, now)
    state: Literal["ok", "late", "stalled", "failing"]
    if report.last_error or report.stuck_streams:
        state, report = "failing", replace(report, reason=report.reason or Reason.OTHER)
    elif report.hang:
        state, report = "stalled", replace(report, reason=Reason.NO_ANSWER)
    else:
        state = "late" if waited > flush_interval + _LATE_SECONDS else "ok"
    if hang := report.hang:
        error = f"no answer in {show_duration(hang.seconds)}"
        hung = {s: StuckStream(error, Reason.NO_ANSWER, count) for s, count in hang.streams.items()}
        stuck = hung | report.stuck_streams
        report = replace(report, last_error=report.last_error or error, stuck_streams=stuck)
    advice = ADVICE[report.reason] if report.reason else None
    return SinkStatus(**asdict(report), state=state, waited_seconds=waited, advice=advice)


def unknown_sink(last: SinkReport, now: float, added_events: int, heard_at: float) -> SinkStatus:
    """Intake has stored `added_events` for the sink since delivery was last heard."""
    oldest = last.oldest_undelivered or (heard_at if added_events else None)
    guess = replace(
        last, backlog_events=last.backlog_events + added_events, oldest_undelivered=oldest
    )
    waited = _waited(guess, now)
    return SinkStatus(**asdict(guess), state="unknown", waited_seconds=waited, advice=_SILENT)


def _waited(report: SinkReport, now: float) -> float:
    return max(0.0, now - (report.oldest_undelivered or now))
