"""One try at a batch. A job and its result are plain data, so any process can carry it out."""

import contextlib
import dataclasses
from collections import Counter, deque
from collections.abc import Collection, Iterator

import pyarrow as pa
from msgspec import Struct, field

from forebay.delivery.dead_letters import Letters, Refusals
from forebay.delivery.resends import sound_keys
from forebay.delivery.rows import SpoolRows
from forebay.erasure.enforce import Enforcer
from forebay.errors import Failure, one_line, reason_of
from forebay.notes import ERASED, FILTERED, Notes
from forebay.sinks.base import Batch, Plan, Sink, Written
from forebay.sinks.where import matching
from forebay.spool.base import Disowned, Spool
from forebay.spool.cursors import Recipient
from forebay.spool.cuts import Span
from forebay.spool.damage import has_loss, record_loss


class Job(Struct):
    sink: str
    plan: Plan
    events: dict[str, int]  # as planned, for each stream that is still due
    recipients: dict[str, Recipient]  # by stream
    spans: list[Span]
    bytes: int
    is_retry: bool
    is_behind: bool  # whether as much again is waiting for the sink
    is_first_try: bool  # nor was there one before a restart


class Result(Struct):
    """Of one stream. After a failure, nothing else counts."""

    failure: Failure | None = None
    delivered: int = 0
    refusals: Refusals = field(default_factory=Refusals)  # their letters are in the spool
    notes: Notes = field(default_factory=Notes)
    sound_keys: set[bytes] | None = None  # only if damage has taken some of its events


class JobRunner:
    def __init__(
        self, spool: Spool, scratch_folder: str | None = None, enforcer: Enforcer | None = None
    ) -> None:
        self._enforcer = enforcer
        self._spool = spool
        self._scratch_folder = scratch_folder
        self.progress: Counter[str] = Counter()  # by sink; grows while a first try gets on

    def run(self, job: Job, sink: Sink) -> dict[str, Result]:
        names = {
            s: set(job.recipients[s].names) if s in job.events else {job.sink}
            for s in job.plan.streams
        }
        rows = SpoolRows(self._spool, job.spans, names, job.plan)
        filtered: dict[str, int] = {}  # by stream, once it has been read to the end

        def got_on() -> None:
            self.progress[job.sink] += not job.is_retry
            self._spool.confirm()

        def tables(streams: Collection[str]) -> Iterator[tuple[str, pa.Table]]:
            left_out = dict.fromkeys(streams, 0)
            for stream, table in rows.tables(streams):
                own = job.plan.streams[stream]
                taken = matching(table, own.where, own.request_columns)
                left_out[stream] += len(table) - len(taken)
                if len(taken) or not own.where:
                    yield stream, taken
                got_on()
            filtered.update(left_out)
            # Before the sink commits: a later try may find the batch done, and read nothing.
            for stream in job.events.keys() & streams:
                self._compare_with_plan(job, stream, rows.found[stream])

        def result(stream: str, written: Written) -> Result:
            if written.failure:
                return Result(as_failure(written.failure))
            try:
                letters.store(stream, self._spool)
            except OSError as error:
                return Result(Failure(f"cannot spool its dead letters: {one_line(error)}"))
            if job.plan.streams[stream].where and stream not in filtered:
                deque(tables([stream]), 0)  # only to count
            written.notes.add(FILTERED, left_out := filtered.get(stream, 0))
            given = rows.given.get(stream, job.events[stream])  # a sink need not read what it has
            refusals = letters.refusals[stream]
            delivered = given - left_out - refusals.count - written.notes.counts[ERASED, ""]
            sound = sound_keys(self._spool, job.spans) if has_lost(stream) else None
            return Result(None, delivered, refusals, written.notes, sound)

        def has_lost(stream: str) -> bool:
            if stream in rows.found:
                return rows.found[stream] < job.events[stream]
            return has_loss(self._spool, job.plan.name, stream, job.recipients[stream].cursor)

        letters = Letters(job.plan.name, job.recipients, self._scratch_folder)
        try:
            with contextlib.closing(letters):
                batch = Batch(job.plan, list(job.events), tables, got_on, letters.take)
                batch = dataclasses.replace(batch, is_first_try=job.is_first_try)
                written = self._write(job.sink, sink, batch)
                for stream in job.events:
                    letters.take(stream, written[stream])
                return {stream: result(stream, written[stream]) for stream in job.events}
        except Exception as error:
            return dict.fromkeys(job.events, Result(as_failure(error)))

    def _write(self, name: str, sink: Sink, batch: Batch) -> dict[str, Written]:
        if not self._enforcer:
            return sink.write(batch)
        try:
            return self._enforcer.write(name, sink, batch)
        finally:
            try:
                # For a database's many small batches, a recent answer must do.
                self._spool.confirm(anew=sink.waits_for_flush)
            except Disowned:
                self._enforcer.take_back(name, batch)
                raise

    def _compare_with_plan(self, job: Job, stream: str, found: int) -> None:
        if found > (planned := job.events[stream]):
            raise Failure(f"the spool has {found} events of {stream}, but {planned} were planned")
        if lost := planned - found:
            text = f"{lost} events of the stream {stream} will never reach {job.sink}"
            cursor = job.recipients[stream].cursor
            record_loss(self._spool, lost, job.plan.name, text, stream, cursor)


def as_failure(error: BaseException) -> Failure:
    """One that can be sent to another process."""
    return Failure(one_line(error), reason_of(error), getattr(error, "http_status", None))
