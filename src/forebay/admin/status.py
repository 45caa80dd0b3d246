"""What `/status` answers. Totals count from the collector's start; times are epoch seconds."""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Struct, field

from forebay.reports import Counts, LedgerStatus, Metric, Refused, SinkReport, UpkeepStatus

Severity = Literal["critical", "warning", "notice"]  # a notice leaves the state healthy
Kind = Literal[
    "not_ready",
    "spool_damaged",
    "spool_filling",
    "process_down",
    "delivery_held_up",
    "sink_failing",
    "sink_stalled",
    "sink_late",
    "sink_refusing",
    "source_failing",
    "source_behind",
    "source_missed",
    "takeover_stuck",
    "upkeep_failing",
    "refusals",
    "token_refused",
    "dead_letters",
    "misfits",
]


class Finding(Struct):
    """One part of the judgement of health. Of its texts, only `example` may come from an event."""

    kind: Kind
    subject: str  # the name of a sink, stream, source, process, token or ledger, or ""
    severity: Severity
    what: str
    remedy: str = ""
    example: str | None = None  # a value, as JSON
    since: float = 0.0

    def __str__(self) -> str:
        example = self.example and f"The latest was {self.example}."
        return " ".join(filter(None, [self.what, example, self.remedy]))


def sentences(findings: Iterable[Finding]) -> list[str]:
    return [str(finding) for finding in findings if finding.severity != "notice"]


def gravest(findings: list[Finding]) -> dict[tuple[Kind, str], Finding]:
    """One for each kind and subject. Takes them in the status's order."""
    return {(finding.kind, finding.subject): finding for finding in reversed(findings)}


class Sending(Struct):
    """How to send an event to this collector."""

    url: str  # from its own machine
    any_host: bool  # it listens on all of that machine's addresses
    tls: bool
    token_required: bool
    tokens: list[str]  # the names of those that may send to `path`
    path: str


class SpoolStatus(Struct):
    used_bytes: Annotated[int, Metric("spool_used_bytes", "The size of the spool's segments.")]
    limit_bytes: Annotated[int, Metric("spool_limit_bytes", "Events are refused past this.")]
    disk_free_bytes: Annotated[int, Metric("spool_disk_free_bytes", "Room on the spool's disk.")]
    full: bool
    seconds_until_full: float | None  # None unless it grows while a sink fails or is late
    damaged_bytes: int
    lost_events: Annotated[int, Metric("spool_lost_events", "Acknowledged, and lost to damage.")]


class SinkStatus(SinkReport, kw_only=True):
    state: Literal["ok", "late", "stalled", "failing", "unknown"]  # unknown if delivery is silent
    waited_seconds: Annotated[
        float, Metric("sink_oldest_undelivered_age_seconds", "How long the oldest has waited.")
    ]
    advice: str | None


class ProcessStatus(Struct):
    name: str
    pid: int
    answering: Annotated[bool, Metric("process_up", "Whether the process answers.")]
    restarts: Annotated[int, Metric("process_restarts_total", "Times that it was replaced.")]


class Status(Counts, kw_only=True):
    state: Literal["healthy", "degraded", "refusing"]
    problems: list[str]  # the findings that are more than notices, as text
    findings: list[Finding] = []  # the gravest first
    ready: Annotated[bool, Metric("ready", "Whether events are accepted now.")]
    version: str
    listen: str
    started_at: Annotated[float, Metric("start_time_seconds", "When the collector started.")]
    time: float
    reply_seconds: float
    reply_buckets: list[tuple[float | None, int]]  # an upper bound, and requests above the last
    spool: SpoolStatus
    sinks: dict[str, SinkStatus]
    sources: dict[str, str | None]  # each one's error
    processes: list[ProcessStatus]
    sending: Sending
    recent_refusals: list[Refused] = []  # newest first
    private_shown: bool = True  # whether examples, addresses and all messages are there
    upkeep: UpkeepStatus = field(default_factory=UpkeepStatus)
    fleet: list[LedgerStatus] = []
