"""Group commit: the requests that arrive during one sync share the next write and sync.

The event loop gathers requests into frames and one thread writes them, so a stalled disk delays
replies but never the health checks. For a light write the loop waits, a millisecond at a time: that
costs less than to be woken by the thread, and by each request that comes meanwhile.
"""

import asyncio
import logging
import math
import threading
import time
from bisect import bisect_left
from collections.abc import Iterable
from queue import Empty, SimpleQueue
from typing import NamedTuple

from forebay.config.streams import DEAD_LETTERS
from forebay.config.values import KIB, MIB
from forebay.intake.commit_pace import PAUSE_SECONDS, Pace
from forebay.intake.events.refusal import Refusal
from forebay.intake.events.submission import Submission, Waiter
from forebay.intake.open_group import OpenGroup
from forebay.intake.refused import count_under
from forebay.processes.calls import crash
from forebay.reports import REPLY_SECONDS_BUCKETS, IntakeReport
from forebay.spool.base import Lane, OutcomeUnknown
from forebay.spool.frames import HEADER

log = logging.getLogger(__name__)

FRAME_BYTES = 256 * KIB  # a frame closes past this, which bounds what one damaged byte costs
MAX_UNSYNCED_BYTES = 32 * MIB
STALLED_SECONDS = 1.0  # a sync this long turns readiness red
GIVE_UP_SECONDS = 10.0  # and one this long has the requests behind it refused
SEGMENT_SECONDS = 60.0
_LIGHT_BYTES = 40 * KIB  # with more to write, the loop is likely to have other work
_AWAITED_SECONDS = 0.005  # of a write
_WAITER_BYTES = 256  # what a request weighs besides its events

SPOOL_FULL = Refusal("spool_full", "the spool or its disk is full until delivery catches up")
OVERLOADED = Refusal("overloaded", "too many requests are waiting for the disk")
DISK_STALLED = Refusal("disk_stalled", "the spool's disk is slow to sync")


class Sealed(NamedTuple):
    payload: bytes
    waiters: list[Waiter]
    events: list[tuple[str, str | None, int]]  # a stream, a source and a count for each group
    weight: int
    opened: float


class GroupCommit:
    def __init__(self, writer: Lane, report: IntakeReport) -> None:
        self._writer = writer
        self._report = report
        self._loop = asyncio.get_running_loop()
        self._frame_bytes = FRAME_BYTES

        # The open frame.
        self._groups: dict[tuple[object, ...], OpenGroup] = {}
        self._waiters: list[Waiter] = []
        self._weight = 0
        self._opened = 0.0
        self._pace = Pace()
        self._will_look = False  # at it, in the next turn of the loop

        self._sealed: list[Sealed] = []
        self._unsynced_bytes = 0
        self._writing_since: float | None = None
        self._trouble: Refusal | None = None  # lasts until a probe succeeds
        self._refusal: Refusal | None = None  # the trouble, or else overload
        self._wanted_bytes = 0
        self._segment_closed = time.monotonic()
        # Frames to write, or none for upkeep; None ends the thread.
        self._jobs: SimpleQueue[list[Sealed] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[tuple[list[Sealed], int, Refusal | None]] = SimpleQueue()
        self._is_awaiting = False  # an outcome, so that the thread needn't wake the loop
        self._start_writing()

    def add(self, submission: Submission, waiter: Waiter, more: Iterable[Submission] = ()) -> None:
        """Stores `submission` and `more`, all or none, and then settles the waiter."""
        if refusal := self._refusal:
            raise Refusal(refusal.code, refusal.message)
        if not self._waiters:
            self._opened = time.monotonic()
            self._look_soon()
        self._waiters.append(waiter)
        parts = [part for part in (submission, *more) if part.lengths] if more else (submission,)
        for part in parts:
            # A group has `meta` for all of its events or for none, and so with ids.
            no_meta, no_ids = part.meta is None and not part.metas, not part.ids
            key = part.stream, part.source, part.version, part.sinks, part.imported, no_meta, no_ids
            if (group := self._groups.get(key)) is None:
                group = self._groups[key] = OpenGroup(part)
                self._weight += len(part.version or "")
            self._weight += group.add(part) + _WAITER_BYTES
        if self._weight >= self._frame_bytes:
            self._seal()

    def count_dropped(self, stream: str, events: int) -> None:
        self._report.dropped[stream] += events

    def unready(self) -> Refusal | None:
        return DISK_STALLED if self._writing_for() > STALLED_SECONDS else self._refusal

    def tick(self) -> None:
        """Upkeep; call it a few times a second."""
        if self._writing_for() > GIVE_UP_SECONDS:
            self._refuse_unwritten()
        if (self._trouble or self._segment_is_due()) and self._writing_since is None:
            self._start([])

    def close_segment_soon(self) -> None:
        """So that delivery can remove it."""
        self._segment_closed = -math.inf

    async def close(self) -> None:
        while self._waiters or self._sealed or self._writing_since:
            await asyncio.sleep(0.005)
        self._jobs.put(None)
        self._writer.close_segment()

    def _start_writing(self) -> None:
        threading.Thread(target=self._write_jobs, name="spool", daemon=True).start()

    def _segment_is_due(self) -> bool:
        return time.monotonic() - self._segment_closed > SEGMENT_SECONDS

    def _writing_for(self) -> float:
        return time.monotonic() - self._writing_since if self._writing_since else 0

    def _refuse_unwritten(self) -> None:
        """Only the frames that the thread has must wait for it: their outcome is not known yet."""
        self._set_trouble(DISK_STALLED)
        frames = self._take_frames()
        self._count_unsynced(-sum(frame.weight for frame in frames))
        refuse(frames, DISK_STALLED)

    def _take_frames(self) -> list[Sealed]:
        if self._waiters:
            self._seal()
        frames, self._sealed = self._sealed, []
        return frames

    def _seal(self) -> None:
        groups = [group.close() for group in self._groups.values()]
        events = [(group.stream, group.source, group.count) for group in groups]
        payload = self._writer.encode(groups)
        weight = len(payload) + _WAITER_BYTES * len(self._waiters)
        self._sealed.append(Sealed(payload, self._waiters, events, weight, self._opened))
        self._count_unsynced(weight)
        self._groups, self._waiters, self._weight = {}, [], 0
        self._pace.begin_frame()

    def _count_unsynced(self, change: int) -> None:
        self._unsynced_bytes += change
        overloaded = self._unsynced_bytes > MAX_UNSYNCED_BYTES
        self._refusal = self._trouble or (OVERLOADED if overloaded else None)

    def _look_soon(self) -> None:
        if not self._will_look:
            self._will_look = True
            self._loop.call_soon(self._look)

    def _look(self) -> None:
        self._will_look = False
        self._write_next()

    def _write_next(self) -> None:
        if self._writing_since is not None:
            return
        waiting = len(self._waiters)
        if waiting and not self._sealed and self._pace.gathers(waiting, self._opened):
            self._look_soon()
        elif frames := self._take_frames():
            self._start(frames)

    def _start(self, frames: list[Sealed]) -> None:
        self._writing_since = time.monotonic()
        self._is_awaiting = bool(frames) and self._unsynced_bytes < _LIGHT_BYTES
        self._jobs.put(frames)
        if self._is_awaiting:
            self._await_outcome()

    def _await_outcome(self) -> None:
        if not self._take_outcome(PAUSE_SECONDS) and 0 < self._writing_for() < _AWAITED_SECONDS:
            self._loop.call_soon(self._await_outcome)
        else:
            self._is_awaiting = False
            self._take_outcome()  # the thread may have just seen otherwise

    def _take_outcome(self, seconds: float = 0) -> bool:
        try:
            outcome = self._outcomes.get(timeout=seconds)
        except Empty:
            return False
        self._finish(*outcome)
        return True

    def _write_jobs(self) -> None:
        while (frames := self._jobs.get()) is not None:
            stored, refusal = 0, None
            try:
                if frames:
                    if self._segment_is_due():  # under steady load, `tick` finds no pause for it
                        self._close_segment()
                    stored = self._writer.commit([frame.payload for frame in frames])
                    if stored < len(frames):
                        refusal = SPOOL_FULL
                        self._wanted_bytes = HEADER.size + len(frames[stored].payload)
                else:
                    refusal = self._upkeep()
            except OutcomeUnknown as error:
                message = f"the disk failed and the write could not be undone: {error.strerror}"
                refusal = Refusal("outcome_unknown", message)
            except OSError as error:
                refusal = _disk_failing(error.strerror)
            except Exception as error:
                crash(error)
            self._outcomes.put((frames, stored, refusal))
            if not self._is_awaiting:
                self._loop.call_soon_threadsafe(self._take_outcome)

    def _close_segment(self) -> None:
        self._segment_closed = time.monotonic()  # first, so that no new wish is overwritten
        self._writer.close_segment()

    def _upkeep(self) -> Refusal | None:
        self._close_segment()
        return SPOOL_FULL if self._trouble and not self._writer.probe(self._wanted_bytes) else None

    def _finish(self, frames: list[Sealed], stored: int, refusal: Refusal | None) -> None:
        self._writing_since = None
        self._set_trouble(refusal)
        self._count_unsynced(-sum(frame.weight for frame in frames))
        self._report.syncs += bool(stored)
        for frame in frames[:stored]:
            self._count_stored(frame)
            for waiter in frame.waiters:
                waiter.settle(None)
            frame.waiters.clear()  # or the thread would free them, once they have left the cache
        refuse(frames[stored:], refusal)
        if self._waiters or self._sealed:
            self._look_soon()  # after this turn, so that the requests read during it come along

    def _set_trouble(self, trouble: Refusal | None) -> None:
        if trouble and trouble.code == "outcome_unknown":
            trouble = _disk_failing(trouble.message.rpartition(": ")[2])  # later ones are known
        if trouble and not self._trouble:
            log.error("refusing events: %s", trouble.message)
        elif self._trouble and not trouble:
            log.info("accepting events again")
        self._trouble = trouble

    def _count_stored(self, frame: Sealed) -> None:
        report, requests = self._report, len(frame.waiters)
        # The wait of the frame's first request stands for all, which saves a clock read for each.
        seconds = time.monotonic() - frame.opened
        report.requests += requests
        report.reply_buckets[bisect_left(REPLY_SECONDS_BUCKETS, seconds)] += requests
        report.reply_seconds += seconds * requests
        report.spooled_bytes += HEADER.size + len(frame.payload)
        for stream, source, count in frame.events:
            report.events[stream] += count
            if stream != DEAD_LETTERS:
                count_under(report.events_by_token, source, count)


def refuse(frames: list[Sealed], refusal: Refusal | None) -> None:
    for frame in frames:
        for waiter in frame.waiters:
            waiter.settle(refusal)


def _disk_failing(reason: str | None) -> Refusal:
    return Refusal("disk_failing", f"cannot write to the spool: {reason}")
