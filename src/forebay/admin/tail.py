"""The live tail. It reads the spool's synced frames, so intake does nothing for it."""

import asyncio
import contextlib
import heapq
import struct
import time
from collections.abc import Awaitable, Callable, Container, Iterator
from datetime import UTC, datetime

import msgspec

from forebay.config.request import ARRIVED, RECORD, column_of
from forebay.config.values import MIB
from forebay.rows.members import decode_last_values
from forebay.spool.base import Segment, Spool
from forebay.spool.frames import Frame, Group
from forebay.spool.reader import Piece, read_pieces

MAX_EVENTS_A_SECOND = 20_000
_TICK_SECONDS = 0.1
_TICK_BYTES = MIB  # of the spool, so that a viewer's cost doesn't follow the traffic
_MAX_TICKS_BEHIND = 30
_NEWEST_SEGMENTS = 256  # writers change segments every minute, so theirs are among these


class _Follower:
    """Hands out what is synced from now on, as lines of JSON, a bounded amount at a time."""

    def __init__(self, spool: Spool, streams: Container[str]) -> None:
        self.position = time.time()  # when the last frame that was read had been received
        self.caught_up = True
        self._spool = spool
        self._streams = streams
        self._open: dict[str, tuple[Segment, int]] = {}
        self._finished: list[Segment] = []
        self._lines: Iterator[bytes] = iter(())
        self._bytes_left = 0
        names = spool.names()
        self._known = set(names[:-_NEWEST_SEGMENTS])
        self._new_frames(names)  # never read, which leaves each segment at its end

    def take(self, events: int) -> bytes:
        if self.caught_up:
            self._lines = self._as_lines(self._new_frames(self._spool.names()))
        self._bytes_left = min(self._bytes_left, 0) + _TICK_BYTES
        self.caught_up = False
        lines: list[bytes] = []
        while len(lines) < events and self._bytes_left > 0:
            if (line := next(self._lines, None)) is None:
                self.caught_up = True
                break
            if line:
                lines.append(line)
        return b"".join(lines)

    def close(self) -> None:
        for file in [*self._finished, *(file for file, _ in self._open.values())]:
            file.close()

    def _new_frames(self, names: list[str]) -> Iterator[Frame]:
        while self._finished:
            self._finished.pop().close()
        self._known.intersection_update(names)
        for name in set(names) - self._known:
            # A writer locks before it writes, so an empty file says nothing about its writer.
            with contextlib.suppress(FileNotFoundError):
                if self._spool.size(name):
                    self._open[name] = self._spool.open(name), 0
                    self._known.add(name)
        readers = []
        for name, (file, start) in list(self._open.items()):
            if (end := file.published()) is None:
                end = file.size()
                self._finished.append(self._open.pop(name)[0])
            else:
                self._open[name] = file, end
            readers.append(map(_frame_of, read_pieces(file, name, start, end)))
        return heapq.merge(*readers, key=lambda frame: frame.received_at)

    def _as_lines(self, frames: Iterator[Frame]) -> Iterator[bytes]:
        """Yields b"" for events of other streams, so that they too are read at a bounded pace."""
        for frame in frames:
            self.position = frame.received_at / 1e6
            received_at = datetime.fromtimestamp(self.position, UTC)
            for group in frame.groups:
                if self._streams and group.stream not in self._streams:
                    self._bytes_left -= len(group.data)
                    yield b""
                    continue
                for part in group.by_meta():
                    prefix, start = _line_before_data(part, received_at), 0
                    for (length,) in struct.iter_unpack("<I", part.lengths):
                        self._bytes_left -= len(prefix) + length
                        yield prefix + part.data[start : start + length] + b"}\n"
                        start += length


def _line_before_data(group: Group, received_at: datetime) -> bytes:
    head: dict[str, object] = {"stream": group.stream, "received_at": received_at}
    head["source"] = group.source
    if group.meta and RECORD in group.meta:
        record = msgspec.json.decode(decode_last_values(group.meta).get(RECORD, b"null"))
        if isinstance(record, dict):
            head |= {column_of(field): record[field] for field in record if field != ARRIVED}
    return msgspec.json.encode(head)[:-1] + b',"data":'


def _frame_of(piece: Piece) -> Frame:
    if not piece.frame:
        raise OSError("the frame is gone")
    return piece.frame


async def send_tail(
    spool: Spool, streams: Container[str], rate: int, write: Callable[[bytes], Awaitable[None]]
) -> None:
    """Goes on until `write` fails. A viewer that stays behind skips to the newest events.

    No `streams` means all of them.
    """
    events_a_tick = max(1, round(rate * _TICK_SECONDS))
    skipped_from: float | None = None
    while True:
        with contextlib.closing(_Follower(spool, streams)) as follower:
            # A blank line says that the tail has begun, and later shows that a viewer has left.
            lines = b"\n"
            if skipped_from:
                notice = {"skipped_seconds": round(follower.position - skipped_from, 1)}
                lines = msgspec.json.encode(notice) + b"\n"
            writing = _start(write(lines))
            ticks_behind = quiet_ticks = 0
            while ticks_behind < _MAX_TICKS_BEHIND:
                await asyncio.sleep(_TICK_SECONDS)
                ticks_behind += 1
                if not writing.done():
                    continue
                writing.result()
                try:
                    lines = follower.take(events_a_tick)
                except OSError:  # damage, or a bucket whose frames delivery has deleted
                    break
                quiet_ticks = 0 if lines else quiet_ticks + 1
                if quiet_ticks % 10 == 0:
                    writing = _start(write(lines or b"\n"))
                if follower.caught_up:
                    ticks_behind = 0
            skipped_from = follower.position
        await writing  # with no segment open, as that would keep its room on the disk


def _start(write: Awaitable[None]) -> asyncio.Future[None]:
    writing = asyncio.ensure_future(write)
    # Or asyncio would log the error of a write that a stop leaves behind.
    writing.add_done_callback(lambda _: writing.cancelled() or writing.exception())
    return writing
