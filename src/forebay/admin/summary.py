"""The status as labelled lines, for a terminal."""

from collections.abc import Iterator

from forebay.admin.problems import name_some
from forebay.admin.status import SinkStatus, Status
from forebay.config.values import show_duration, show_size
from forebay.intake.refused import fair_choice
from forebay.notes import ERASURES, FILTERED
from forebay.reports import Refused

_SHOWN_REFUSALS = 5


def summary(status: Status) -> Iterator[tuple[str, str]]:
    uptime = show_duration(status.time - status.started_at)
    yield "listening", f"{status.listen} for {uptime}, {status.connections:,} connections"
    yield "requests", f"{status.requests:,}"
    yield "events", _total(status.events)
    if any(status.events_by_token):
        yield (
            "by token",
            _total({name or "no token": n for name, n in status.events_by_token.items()}),
        )
    yield "refused", _total(status.refusals)
    for row in fair_choice(status.recent_refusals, _SHOWN_REFUSALS):
        yield from (("", line) for line in _of_refused(row, status.time))
    if (hidden := len(status.recent_refusals) - _SHOWN_REFUSALS) > 0:
        yield "", f"--json has {hidden} more"
    yield "duplicates", f"{status.duplicates:,}"
    if status.dropped:
        yield "dropped", _total(status.dropped)
    yield "dead letters", f"{status.dead_letters:,}"
    spool = status.spool
    use = f"{show_size(spool.used_bytes)} of {show_size(spool.limit_bytes)}"
    if spool.full:
        use += ", full"
    elif spool.seconds_until_full is not None:
        use += f", full in about {show_duration(spool.seconds_until_full)}"
    yield "spool", use
    for ledger in status.fleet:
        state = "this collector's" if ledger.is_own else ledger.state
        silence = f", silent for {show_duration(ledger.silent_seconds)}" * (state == "abandoned")
        logs = f"{ledger.logs:,} log{'s' * (ledger.logs != 1)}, {ledger.backlog_events:,} waiting"
        yield "fleet", f"{ledger.id} on {ledger.host}: {state}{silence}, {logs}"
    for name, sink in status.sinks.items():
        yield "sink", f"{name}: {sink.location}"
        yield from (("", line) for line in _of_sink(sink))
    for name, error in status.sources.items():
        counts = {"behind": status.source_lag.get(name), "missed": status.source_missed.get(name)}
        details = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
        yield "source", f"{name}: {'failing' if error else 'ok'}{details}"
    if status.upkeep.state != "unneeded":
        yield from _of_upkeep(status)


def _of_refused(row: Refused, now: float) -> Iterator[str]:
    times = f", {row.count:,} times" if row.count > 1 else ""
    yield f"{show_duration(now - row.time)} ago{times}: {row.status} {row.code}: {row.message}"
    known = {"from": row.address, "token": row.token, "stream": row.stream}
    known |= {"client": row.user_agent, "version": row.version}
    if who := ", ".join(f"{label} {text}" for label, text in known.items() if text):
        yield f"  {who}"


def _of_upkeep(status: Status) -> Iterator[tuple[str, str]]:
    upkeep, state = status.upkeep, str(status.upkeep.state)
    if upkeep.state == "off":
        state += ", so merging and retention wait for forebay compact"
    elif upkeep.last_round_at:
        state += f", last ran {show_duration(status.time - upkeep.last_round_at)} ago"
    yield "upkeep", state
    for report in upkeep.streams:
        outcome = "; ".join(filter(None, [report.done, report.error]))
        ago = show_duration(status.time - report.at)
        yield "", f"{report.stream} in {report.sink}, {ago} ago: {outcome}"


def _of_sink(sink: SinkStatus) -> Iterator[str]:
    if sink.state == "unknown":
        waiting = f", about {sink.backlog_events:,} waiting" if sink.backlog_events else ""
        yield f"unknown, until the delivery process answers{waiting}"
        return
    oldest = f", the oldest for {show_duration(sink.waited_seconds)}"
    waiting = f"{sink.backlog_events:,} waiting{oldest if sink.backlog_events else ''}"
    yield f"{sink.state}, {sink.delivered_events:,} delivered, {waiting}"
    if filtered := sink.counts.get(FILTERED):
        yield f"{filtered:,} left out by its where"
    if erasures := [f"{n:,} {w}" for kind, w in ERASURES.items() if (n := sink.counts.get(kind))]:
        yield ", ".join(erasures)
    by_error: dict[str, list[str]] = {}
    for stream, stuck in sink.stuck_streams.items():
        by_error.setdefault(stuck.error, []).append(f"{stream} ({stuck.backlog_events:,} waiting)")
    for error, streams in by_error.items():
        yield f"stuck: {name_some(streams)}: {error}"
    if sink.last_error and not by_error:
        yield sink.last_error


def _total(counts: dict[str, int]) -> str:
    parts = ", ".join(f"{name} {count:,}" for name, count in counts.items() if count)
    return f"{sum(counts.values()):,}" + (f" ({parts})" if parts else "")
