"""What the intake and delivery processes tell the supervisor about themselves.

A field with a `Metric` is all that a metric needs: it is summed over processes, kept across their
restarts if it is a total, and shown in /status and /metrics.
"""

from collections import Counter
from functools import cache
from typing import Annotated, Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import fields

from forebay.errors import Reason

REPLY_SECONDS_BUCKETS = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1, 2.5, 10),
)


class Metric(NamedTuple):
    name: str  # after `forebay_`
    help: str
    label: str = ""  # for a field that is a dict: what its keys are

    @property
    def is_total(self) -> bool:
        return self.name.endswith("_total")


@cache
def metrics_of(kind: type[Struct]) -> dict[str, Metric]:
    """By the name of the field."""
    return {f.name: note for f in fields(kind) for note in getattr(f.type, "__metadata__", ())}


class Counts(Struct, kw_only=True):
    """What any process may count. The status has the sums."""

    requests: Annotated[int, Metric("requests_total", "Requests stored.")] = 0
    events: Annotated[dict[str, int], Metric("events_total", "Events stored.", "stream")] = field(
        default_factory=Counter
    )
    refusals: Annotated[dict[str, int], Metric("refusals_total", "Requests refused.", "reason")] = (
        field(default_factory=Counter)
    )
    refused_lookups: Annotated[
        dict[str, int],
        Metric("refused_lookups_total", "Refusals of a GET, HEAD or OPTIONS.", "reason"),
    ] = field(default_factory=Counter)
    events_by_token: Annotated[
        dict[str, int], Metric("token_events_total", "Events stored, by their source.", "token")
    ] = field(default_factory=Counter)
    refusals_by_token: Annotated[
        dict[str, int], Metric("token_refusals_total", "Requests refused, by token.", "token")
    ] = field(default_factory=Counter)
    refusals_by_stream: Annotated[
        dict[str, int], Metric("stream_refusals_total", "Requests refused, by stream.", "stream")
    ] = field(default_factory=Counter)
    duplicates: Annotated[int, Metric("duplicates_total", "Events dropped as repeats.")] = 0
    dropped: Annotated[
        dict[str, int], Metric("dropped_events_total", "Events that a rule dropped.", "stream")
    ] = field(default_factory=Counter)
    dead_letters: Annotated[int, Metric("dead_letters_total", "Dead letters made.")] = 0
    connections: Annotated[int, Metric("connections", "Open client connections.")] = 0
    spooled_bytes: Annotated[
        int, Metric("spool_written_bytes_total", "Bytes that intake wrote.")
    ] = 0
    syncs: Annotated[int, Metric("spool_syncs_total", "Syncs by intake.")] = 0
    source_lag: Annotated[
        dict[str, int], Metric("source_lag_messages", "Messages not yet stored.", "source")
    ] = {}
    source_missed: Annotated[
        dict[str, int],
        Metric("source_missed_messages_total", "Messages that expired unread.", "source"),
    ] = field(default_factory=Counter)
    damaged_bytes: Annotated[int, Metric("spool_damaged_bytes_total", "Torn or damaged bytes.")] = 0
    workers: Annotated[int, Metric("delivery_workers", "Worker processes of delivery.")] = 0


class Refused(Struct):
    """The requests of one client that were refused for one reason. It holds no secret."""

    time: float  # of the latest, in epoch seconds
    first_time: float
    count: int
    status: int
    code: str
    message: str  # the latest
    stream: str | None = None
    token: str | None = None  # its name
    address: str | None = None
    user_agent: str | None = None
    version: str | None = None  # as the body gives it


class IntakeReport(Counts):
    """One intake process: totals since its start, and its state now."""

    # Stored requests by their wait for the sync, with one more bucket for the slower ones.
    reply_buckets: list[int] = field(default_factory=lambda: [0] * (len(REPLY_SECONDS_BUCKETS) + 1))
    reply_seconds: float = 0.0
    unready: str | None = None  # why events can't be accepted now
    source_errors: dict[str, str | None] = {}  # by source name
    refused: list[Refused] = []  # since the last report


class StuckStream(Struct):
    """A stream that a sink fails to take."""

    error: str
    reason: Reason
    backlog_events: int


class Hang(Struct):
    """Calls to a sink that neither end nor fail."""

    seconds: float  # since the first began
    streams: dict[str, int]  # that they write, each with its backlog


class Note(Struct):
    """Rows that were stored with something amiss, such as a value that doesn't fit its column."""

    stream: str
    kind: str
    path: str  # of the field, or "" for whole rows
    count: int
    example: str | None  # the latest such value, as JSON
    last_seen: float  # epoch seconds


class SinkReport(Struct):
    location: str  # without credentials
    backlog_events: Annotated[int, Metric("sink_backlog_events", "Events that the sink lacks.")] = 0
    backlog_bytes: Annotated[
        int, Metric("sink_backlog_bytes", "The size of the events that the sink lacks.")
    ] = 0
    oldest_undelivered: float | None = None  # when it was received, in epoch seconds
    delivered_events: Annotated[int, Metric("sink_delivered_events_total", "Events delivered.")] = 0
    failures: Annotated[int, Metric("sink_failures_total", "Tries that failed.")] = 0
    last_error: str | None = None  # None once the sink works again
    counts: Annotated[
        dict[str, int], Metric("sink_notes_total", "What a sink counts of its own.", "kind")
    ] = {}
    reason: Reason | None = None  # the kind of the last error
    http_status: int | None = None  # that the store answered with it
    stuck_streams: dict[str, StuckStream] = {}
    hang: Hang | None = None
    refused_in_a_row: dict[str, int] = {}  # by stream: dead letters since the sink last took one
    notes: list[Note] = []  # `counts`, in detail
    progress: int = 0  # grows while a batch gets further than any earlier try of it


class DeliveryReport(Counts):
    spool_bytes: int = 0
    last_error: str | None = None  # of the spool or its ledger
    sinks: dict[str, SinkReport] = {}
    # Acknowledged, and then damaged on the disk. Not a running total: it is what SPOOL/damaged
    # records, until the operator removes that folder.
    lost_events: int = 0
    is_finished: bool = False  # after a stop on a spool in a bucket: whether nothing is left there


class LedgerStatus(Struct):
    """One collector's unfinished part of a spool in a bucket."""

    id: str
    host: str  # of its last owner
    state: Literal["owned", "abandoned", "finishing"]
    is_own: bool
    silent_seconds: float
    logs: int
    backlog_events: int  # as last saved, so its logs may hold more
    error: str | None  # why this collector can't finish it


class UpkeepReport(Struct):
    """What a round of upkeep did with one stream of one sink."""

    sink: str
    stream: str
    at: float  # epoch seconds
    done: str = ""  # in words
    was_left: bool = False  # to another collector, which was at it
    error: str | None = None
    reason: Reason | None = None


class UpkeepStatus(Struct):
    state: Literal["unneeded", "off", "idle", "running"] = "unneeded"  # no table, and no retention
    last_round_at: float | None = None
    streams: list[UpkeepReport] = []  # the last round that changed each, or that failed
