"""Puts the lanes' synced frames in one order, and records that as numbered cuts.

Of events that have the same key, the first in that order is delivered and the rest are repeats.

This is also recovery. A segment whose writer is gone, for whatever reason, is synced, verified
and cut to its end like any other.
"""

import contextlib
import heapq
import itertools
import time
from collections.abc import Iterator

from forebay.config import Settings
from forebay.config.values import MIB
from forebay.delivery.dead_letters import own_lane
from forebay.delivery.dedupe.window import Window
from forebay.delivery.resends import key_lists, resends
from forebay.delivery.round import Round
from forebay.lake.progress import LAG_SECONDS
from forebay.spool.base import Segment, Spool, began_at
from forebay.spool.cuts import SegmentState
from forebay.spool.damage import copy_name, events_in, may_be_torn, record_loss, set_aside
from forebay.spool.frames import Frame
from forebay.spool.ledger import Ledger
from forebay.spool.reader import Piece, read_pieces

CUT_BYTES = 4 * MIB
_ROUND_SEGMENTS = 128
_LAG_MICROSECONDS = int(LAG_SECONDS * 10**6)  # a frame that takes longer to show is restamped


class Sequencer:
    def __init__(self, settings: Settings, spool: Spool, ledger: Ledger) -> None:
        self._spool = spool
        self._ledger = ledger
        self._window = Window(settings, ledger)
        self.cut_before = 0  # all that was received before this epoch microsecond is in a cut
        self._horizon = 0  # what that becomes if this round gets to the end
        self.duplicates = 0

    def advance(self, flush_size: int = CUT_BYTES) -> bool:
        """Cuts a bounded part of what is synced, and returns whether that was all."""
        if not self._window.catch_up():
            return False
        began = _now()
        self._horizon = began - _LAG_MICROSECONDS
        known = self._ledger.cuts.segments()
        unfinished = {*known, *self._spool.names()} - {n for n, s in known.items() if s.closed}
        self._horizon = int(min(self._horizon, self._spool.named_before()))
        # A writer locks before it writes, so an empty file says nothing about its writer.
        names = sorted(name for name in unfinished if name in known or self._has_begun(name))
        states: dict[str, SegmentState] = {}
        round = Round(min(flush_size, CUT_BYTES), not_before=self._ledger.identity().promised)
        with contextlib.ExitStack() as files:
            readers = []
            for name in names[:_ROUND_SEGMENTS]:
                start = known.get(name, SegmentState()).cut_to
                try:
                    file = files.enter_context(contextlib.closing(self._spool.open(name)))
                except FileNotFoundError:
                    if start:  # or else it was a failed first write, taken back
                        self._lose_the_rest(name, "was removed")
                        states[name] = SegmentState(start, closed=True)
                    continue
                readers.append(self._new_frames(file, name, start, states, began))
            frames = heapq.merge(*readers, key=_received_at)
            finished = round.take(itertools.islice(frames, self._spool.max_round_frames))
            finished = finished and next(frames, None) is None
            del frames  # and with it the frame that was read ahead, which may be huge
        if states:
            with self._ledger.db.transaction("record_cuts"):
                repeats = round.drop_repeats(self._window, key_lists(self._ledger))
                if repeats and (refused := self._ledger.keys.take_refused(round.repeated_keys())):
                    groups = list(resends(self._spool, round.spans_with_repeats(), refused))
                    with own_lane(self._spool) as lane:
                        lane.commit([lane.encode(groups)])
                    finished = False
                self._ledger.record_cuts(round.cuts(), states)
            self.duplicates += repeats
        finished &= len(names) <= _ROUND_SEGMENTS or not states
        if finished:
            self.cut_before = self._horizon
        return finished

    def close(self) -> None:
        """Call it at a clean stop, while the ledger is open."""
        self._window.save()

    def _has_begun(self, name: str) -> bool:
        """Also holds the horizon for a writer that waits for its folder's sync."""
        if self._spool.size(name):
            return True
        with (
            contextlib.suppress(FileNotFoundError),
            contextlib.closing(self._spool.open(name)) as f,
        ):
            if f.published() is not None:
                self._horizon = min(self._horizon, began_at(name) - _LAG_MICROSECONDS)
        return False

    def _new_frames(
        self, file: Segment, name: str, start: int, states: dict[str, SegmentState], began: int
    ) -> Iterator[tuple[Piece, Frame]]:
        """Sets the segment's state past a frame once the round has taken it, by asking for more."""
        end = file.published()
        abandoned = end is None
        if end is None:
            file.sync()  # its writer may have died between a write and the sync
            if (end := file.size()) < start:
                self._lose_the_rest(name, "was cut short")
        elif unsynced := next(read_pieces(file, name, end, file.size()), None):
            stamp = unsynced.frame.received_at if unsynced.frame else self.cut_before
            self._horizon = min(self._horizon, stamp)
        for piece in read_pieces(file, name, start, end):
            if piece.frame:
                if not abandoned and _may_overtake(piece.frame, began):
                    return
                yield piece, piece.frame
            else:
                self._skip(file, piece, abandoned and piece.end == end and may_be_torn(file, piece))
            states[name] = SegmentState(piece.end)
        if abandoned:
            states[name] = SegmentState(max(start, end), closed=True)

    def _skip(self, file: Segment, damage: Piece, torn: bool) -> None:
        set_aside(self._spool, file, damage, torn)
        if not torn:
            events = events_in(file, damage)
            text = f"{events or 'some'} events are lost in {damage.describe(self._spool)}"
            record_loss(self._spool, events, copy_name(damage), text)

    def _lose_the_rest(self, name: str, what: str) -> None:
        """The events that were cut are counted when a sink finds them missing."""
        text = f"{self._spool.path(name)} {what} before it was read to its end"
        record_loss(self._spool, 0, name, text)


def _may_overtake(frame: Frame, began: int) -> bool:
    """Whether it could repeat a frame that another lane synced after this round looked there."""
    # A stamp that is still in the future only means that the clock was set back.
    return began < frame.received_at <= _now() and any(group.keys for group in frame.groups)


def _now() -> int:
    return time.time_ns() // 1000


def _received_at(item: tuple[Piece, Frame]) -> int:
    return item[1].received_at
