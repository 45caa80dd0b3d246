"""Feeds one sink: hands its batches to a pool, retries them for ever, and records the outcome.

Nothing here waits. Only the sink's own calls run on the pools, and they never touch the ledger.
A stream whose write fails is stuck. It gets no new batch until that write works, and its retries
have a slot of their own, so the other streams go on.
"""

import logging
import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

import msgspec

from forebay.config import Settings
from forebay.delivery.hangs import Hangs
from forebay.delivery.jobs import Job, Result, as_failure
from forebay.delivery.outlet import Outlet
from forebay.delivery.planner import Planner
from forebay.delivery.resends import lost_keys
from forebay.delivery.totals import SinkTotals
from forebay.errors import Failure
from forebay.reports import SinkReport, StuckStream
from forebay.sinks.base import Plan
from forebay.spool.cursors import Begun
from forebay.spool.cuts import Span, Tally
from forebay.spool.ledger import Ledger

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 0.25
MAX_RETRY_SECONDS = 10.0
_REMINDER_SECONDS = 60.0
_HUNG_SECONDS = 60.0
_NAMED_STREAMS = 3
_CHECK = ""  # in place of a stream's name, for the trouble that a check found


@dataclass
class _Trouble:
    failure: Failure
    plan: str
    wait_seconds: float
    retry_at: float
    is_fresh: bool = True  # whether it was tried since the last `retry_now`


class Feeder:
    def __init__(
        self,
        name: str,
        outlet: Outlet,
        settings: Settings,
        ledger: Ledger,
        totals: SinkTotals,
        wake: Callable[[], object],
    ) -> None:
        """`wake` is called, on any thread, when a job has ended."""
        self.name = name
        self.outlet = outlet
        self.paused = False  # then it begins nothing
        self.finished_batches = 0
        self._settings = settings.sinks[name]
        self._ledger = ledger
        self._totals = totals
        self._wake = wake
        self._planner = Planner(name, outlet.sink.waits_for_flush, settings, ledger)
        self._slots = settings.max_workers + settings.max_queue
        self._jobs: dict[Future[dict[str, Result]], Job] = {}
        self._check: Future[None] | None = None
        self._checked = False
        self._hangs = Hangs()
        self._troubles: dict[str, _Trouble] = {}  # by stream
        self._resting: set[str] = set()  # have recovered, and wait for a try of the `_untried`
        self._untried: set[str] = set()
        self._logged_at = self._last_start = 0.0

    def advance(self, flush_through: int, more_to_cut: bool) -> None:
        self.outlet.sink.pause(self.paused)
        self._collect()
        if self.paused:
            return
        begun = self._ledger.cursors.begun(self.name)
        if not (self._check or any(job.is_retry for job in self._jobs.values())):
            self._retry(begun)
        for batch in begun:
            if streams := [s for s in self._unwritten(batch) if s not in self._troubles]:
                if not self._has_room():
                    return
                self._write(batch, streams, more_to_cut=more_to_cut)
        if self._untried.isdisjoint(self._troubles):
            self._resting, self._untried = set(), set()
        held = self._resting.union(self._troubles)
        while self._has_room() and (new := self._planner.next_batch(flush_through, held)):
            self._write(new, new.streams, more_to_cut=more_to_cut, is_new=True)
        if not (self._checked or self._troubles or self.busy):
            self._start_check()

    def retry_now(self) -> None:
        for trouble in self._troubles.values():
            trouble.retry_at, trouble.wait_seconds, trouble.is_fresh = 0.0, 0.0, False

    def check_again(self) -> None:
        self._checked = False

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._check)

    def lacking(self, cut: int) -> set[str]:
        """The streams that the sink lacks some of, up to that cut."""
        first_needed = self._ledger.cursors.first_needed(self.name)
        return {stream for stream, first in first_needed.items() if first <= cut}

    def stuck(self) -> set[str]:
        """The streams that fail, or all that wait for a sink that seems to hang."""
        if self._jobs and time.monotonic() - self._last_start >= _HUNG_SECONDS:
            return set(self._ledger.cursors.backlog(self.name))
        return set(self._troubles)

    def spans_in_use(self) -> list[Span]:
        return [span for job in self._jobs.values() for span in job.spans]

    def failing(self) -> set[str]:
        """The streams that have failed since the last `retry_now`."""
        return {stream for stream, trouble in self._troubles.items() if trouble.is_fresh}

    def report(self, progress: int = 0) -> SinkReport:
        backlog, total = self._ledger.cursors.backlog(self.name), Tally()
        for tally in backlog.values():
            total.add(tally)
        failure = next((trouble.failure for trouble in reversed(self._troubles.values())), None)
        return SinkReport(
            location=self._settings.location,
            backlog_events=total.events,
            backlog_bytes=total.bytes,
            oldest_undelivered=total.oldest / 1e6 if total.oldest else None,
            delivered_events=self._totals.delivered_events,
            failures=self._totals.failures,
            last_error=self._words(failure) if failure else None,
            counts=dict(self._totals.counts()),
            reason=failure.reason if failure else None,
            http_status=failure.http_status if failure else None,
            stuck_streams={
                stream: StuckStream(
                    self._words(t.failure), t.failure.reason, backlog[stream].events
                )
                for stream, t in self._troubles.items()
                if stream in backlog
            },
            hang=self._hangs.look(progress, backlog),
            refused_in_a_row=dict(self._totals.refused_in_a_row),
            notes=self._totals.notes(),
            progress=progress,
        )

    # Starting jobs

    def _has_room(self) -> bool:
        if not self.outlet.sink.concurrent:
            return not self.busy
        return sum(not job.is_retry for job in self._jobs.values()) < self._slots

    def _unwritten(self, batch: Begun) -> list[str]:
        under_way = [job.events for job in self._jobs.values() if job.plan.name == batch.name]
        return [stream for stream in batch.streams if not any(stream in e for e in under_way)]

    def _retry(self, begun: list[Begun]) -> None:
        """One try at a time, for the trouble that is due first and those that share its plan."""
        stream = min(self._troubles, key=lambda s: self._troubles[s].retry_at, default=None)
        if stream is None or (trouble := self._troubles[stream]).retry_at > time.monotonic():
            return
        if self.busy and not self.outlet.sink.concurrent:
            return
        if stream == _CHECK:
            self._start_check()
            return
        [batch] = [batch for batch in begun if batch.name == trouble.plan]
        streams = [s for s in self._unwritten(batch) if s in self._troubles]
        self._write(batch, streams, is_retry=True)

    def _write(
        self,
        batch: Begun,
        streams: Iterable[str],
        is_retry: bool = False,
        more_to_cut: bool = False,
        is_new: bool = False,
    ) -> None:
        self._ledger.save()  # whoever tries it next must write the same rows under the same names
        plan = msgspec.json.decode(self._ledger.cursors.plan(batch.name), type=Plan)
        events = {stream: batch.streams[stream].events for stream in streams}
        size = sum(batch.streams[stream].bytes for stream in events)
        backlog = sum(tally.bytes for tally in self._ledger.cursors.backlog(self.name).values())
        spans = self._ledger.cuts.spans(plan.first_cut, plan.last_cut)
        is_behind = more_to_cut or backlog >= 2 * size
        recipients = {s: self._ledger.cursors.recipient(self.name, s) for s in events}
        job = Job(self.name, plan, events, recipients, spans, size, is_retry, is_behind, is_new)
        pool = self.outlet.side_pool if is_retry else self.outlet.pool
        self._jobs[future := self._submit(pool, self.outlet.write, job)] = job
        self._hangs.watch(future, events, size)
        self._last_start = time.monotonic()

    def _start_check(self) -> None:
        self._check = self._submit(self.outlet.side_pool, self.outlet.sink.check)
        self._hangs.watch(self._check)

    def _submit(self, pool: Executor, call: Callable[..., Any], *arguments: object) -> Future[Any]:
        future = pool.submit(call, *arguments)
        future.add_done_callback(lambda _: self._wake())
        return future

    # Their results

    def _collect(self) -> None:
        if self._check and self._check.done():
            if error := self._check.exception():
                self._fail({_CHECK: as_failure(error)}, "")
            else:
                self._recover([_CHECK], "")
            self._check = None
        for future, job in list(self._jobs.items()):
            if self.paused and future.cancel():
                del self._jobs[future]
            elif future.done():
                if error := future.exception():  # the worker's process ended
                    results = dict.fromkeys(job.events, Result(as_failure(error)))
                else:
                    results = future.result()
                # If the disk fails, the next step tries again.
                self._finish(job, {stream: r for stream, r in results.items() if not r.failure})
                del self._jobs[future]
                failures = {stream: r.failure for stream, r in results.items() if r.failure}
                self._fail({} if self.paused else failures, job.plan.name)

    def _finish(self, job: Job, results: dict[str, Result]) -> None:
        if not results:
            return
        with self._ledger.db.transaction("finish_batch"):
            self._ledger.cursors.finish(self.name, job.plan.name, list(results))
            for stream, result in results.items():
                keys = bytes(result.refusals.keys)
                if result.sound_keys is not None:
                    keys += lost_keys(self._ledger, job.spans, result.sound_keys)
                if keys:
                    self._ledger.keys.note_refused(job.recipients[stream].address, keys)
        self.finished_batches += 1
        for stream, result in results.items():
            self._totals.delivered_events += result.delivered
            self._totals.add_notes(stream, result.notes)
            if letters := result.refusals.letters:
                self._totals.dead_letters += letters
                # Not their reasons, which may quote an event.
                message = "sink %s made %d dead letters of the stream %s: the console says why"
                log.warning(message, self.name, letters, stream)
            if result.delivered:
                del self._totals.refused_in_a_row[stream]
            else:
                self._totals.refused_in_a_row[stream] += letters
        self._recover(results, job.plan.name)

    def _recover(self, streams: Iterable[str], plan: str) -> None:
        self._checked = True
        recovered = [
            stream
            for stream in {_CHECK, *streams}
            if stream in self._troubles and self._troubles[stream].plan in ("", plan)
        ]
        if not recovered:
            return
        for stream in recovered:
            del self._troubles[stream]
        # The others may work now too. One after another, each would read the whole backlog.
        if not self._resting:
            self._untried = set(self._troubles)
            self.retry_now()
        self._resting.update(recovered)
        if not self._troubles:
            log.info("sink %s works again", self.name)

    def _fail(self, failures: dict[str, Failure], plan: str) -> None:
        if not failures:
            return
        now, jitter = time.monotonic(), random.uniform(0.5, 1)
        self._totals.failures += 1
        self._untried -= failures.keys()
        if failures.keys() - self._troubles.keys() or now - self._logged_at > _REMINDER_SECONDS:
            self._log(failures)
            self._logged_at = now
        if _CHECK not in failures:
            self._troubles.pop(_CHECK, None)  # a write says more
        for stream, failure in failures.items():
            earlier = self._troubles.pop(stream, None)
            wait = min(2 * earlier.wait_seconds, MAX_RETRY_SECONDS) if earlier else 0
            wait = wait or FIRST_RETRY_SECONDS
            # A stream's batches are retried in the order in which they first failed.
            failed_plan = earlier.plan if earlier else plan
            self._troubles[stream] = _Trouble(failure, failed_plan, wait, now + wait * jitter)

    def _log(self, failures: dict[str, Failure]) -> None:
        streams, cause = list(failures), self._words(next(iter(failures.values())))
        which = ", ".join(streams[:_NAMED_STREAMS]) + (", ..." * (len(streams) > _NAMED_STREAMS))
        message = "sink %s fails, and its events wait in the spool: %s%s"
        log.error(message, self.name, cause, f" (stuck: {which})" if which else "")

    def _words(self, failure: Failure) -> str:
        return self._settings.hide_secrets(str(failure))
