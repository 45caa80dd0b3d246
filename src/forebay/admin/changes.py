"""What changed state, and when."""

from collections import deque
from typing import Literal

from msgspec import Struct

from forebay.admin.status import Finding, Kind, Severity, Status, gravest

MAX_CHANGES = 200
_MAX_CHARACTERS = 500
_STARTING_SECONDS = 30.0  # in which processes that don't answer yet are no news

_ENDINGS: dict[Kind, str] = {
    "not_ready": "Events are accepted again.",
    "spool_damaged": "The record of damage in the spool was removed.",
    "spool_filling": "The spool is no longer nearly full.",
    "process_down": "The {} process answers again.",
    "delivery_held_up": "Delivery is no longer held up.",
    "sink_failing": "Sink {} no longer fails.",
    "sink_stalled": "Sink {} is no longer stalled.",
    "sink_late": "Sink {} is no longer late.",
    "sink_refusing": "Sink {} takes events again.",
    "source_failing": "Source {} no longer fails.",
    "source_behind": "Source {} is no longer behind.",
    "source_missed": "Source {} has missed no messages for an hour.",
    "takeover_stuck": "The takeover of {} is no longer stuck.",
    "upkeep_failing": "Upkeep of sink {} no longer fails.",
    "refusals": "Few or no requests are refused now.",
    "token_refused": "Token {} is no longer shut out.",
    "dead_letters": "Few or no events become dead letters now.",
    "misfits": "The values of the stream {} fit again.",
}


class Change(Struct):
    time: float
    kind: Kind | Literal["started", "restarted", "reloaded"]
    subject: str
    severity: Severity | Literal["ok"]  # "ok" ends a finding
    text: str


class Changes:
    def __init__(self, started_at: float) -> None:
        self._changes = deque[Change](maxlen=MAX_CHANGES)
        self._since: dict[tuple[Kind, str], float] = {}
        self._open: dict[tuple[Kind, str], Finding] = {}
        self._restarts: dict[str, int] = {}
        self._oldest_waiting: dict[str, float | None] = {}  # by sink
        self._has_started = False
        self.add(Change(started_at, "started", "", "notice", "The collector started."))

    def add(self, change: Change) -> None:
        change.text = change.text[:_MAX_CHARACTERS]
        self._changes.appendleft(change)

    def newest_first(self) -> list[Change]:
        return list(self._changes)

    def follow(self, status: Status) -> None:
        """Notes how the status differs from the last, and gives each finding its `since`."""
        now, found = status.time, gravest(status.findings)
        self._since = {key: self._since.get(key, now) for key in found}
        for finding in status.findings:
            finding.since = self._since[finding.kind, finding.subject]
        for process in status.processes:
            if process.restarts > self._restarts.get(process.name, 0):
                self._restarts[process.name] = process.restarts
                text = f"The {process.name} process ended, and another was started."
                self.add(Change(now, "restarted", process.name, "warning", text))
        is_up = status.ready and all(process.answering for process in status.processes)
        self._has_started |= is_up or now - status.started_at > _STARTING_SECONDS
        if self._has_started:
            self._compare(status, {key: f for key, f in found.items() if f.severity != "notice"})

    def _compare(self, status: Status, problems: dict[tuple[Kind, str], Finding]) -> None:
        unknown = {name for name, sink in status.sinks.items() if sink.state == "unknown"}
        oldest = {name: sink.oldest_undelivered for name, sink in status.sinks.items()}
        unmoved = {name for name, at in oldest.items() & self._oldest_waiting.items() if at}
        self._oldest_waiting = oldest
        for (kind, subject), finding in self._open.items():
            # Silence is no recovery. Nor is a reload or a restart, which forgets a sink's trouble.
            is_silent = kind.startswith("sink_") and subject in unknown
            if is_silent or (kind in ("sink_failing", "sink_stalled") and subject in unmoved):
                problems.setdefault((kind, subject), finding)
            elif (kind, subject) not in problems:
                self.add(Change(status.time, kind, subject, "ok", _ENDINGS[kind].format(subject)))
        for key, finding in problems.items():
            if key not in self._open:
                self.add(Change(status.time, *key, finding.severity, finding.what))
        self._open = problems
