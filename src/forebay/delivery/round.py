"""The cuts of one write to the ledger."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from forebay.config.values import MIB
from forebay.delivery.dedupe.window import Window
from forebay.spool.cuts import Cut, Span, Tally
from forebay.spool.frames import KEY_BYTES, Frame
from forebay.spool.keys import Keys
from forebay.spool.reader import Piece

_ROUND_BYTES = 64 * MIB
_KEYS_AT_ONCE = 2**15  # looking them up takes many times their size


class _KeyedGroup(NamedTuple):
    end: int  # the place after its last key
    to_serial: int  # what makes its keys' places serials
    span: Span
    tally: Tally


class Round:
    def __init__(self, cut_bytes: int, not_before: int) -> None:
        self._cut_bytes = cut_bytes
        self._not_before = not_before
        self._cuts: list[Cut] = []
        self._first_keys: list[int] = []  # the place of each cut's
        self._keys = bytearray()
        self._imported = bytearray()  # 1 for each key of an import, up to the last of those
        self._keyed: list[_KeyedGroup] = []

    def take(self, frames: Iterator[tuple[Piece, Frame]]) -> bool:
        """Takes frames until it is full, and returns whether that was all of them."""
        last_spans: dict[str, Span] = {}
        cut_bytes = round_bytes = 0
        for piece, frame in frames:
            if round_bytes >= _ROUND_BYTES or len(self._keys) >= _KEYS_AT_ONCE * KEY_BYTES:
                return False
            if not frame.groups:  # a probe of the disk
                continue
            if not self._cuts or cut_bytes >= self._cut_bytes:
                self._cuts.append(Cut([], {}))
                self._first_keys.append(len(self._keys) // KEY_BYTES)
                last_spans, cut_bytes = {}, 0
            span = last_spans.get(piece.segment)
            if span is None or span.end != piece.start:
                span = Span(piece.segment, piece.start, piece.start, not_before=self._not_before)
                self._cuts[-1].spans.append(span)
                last_spans[piece.segment] = span
            span.end = piece.end
            self._count(frame, span)
            cut_bytes += piece.end - piece.start
            round_bytes += piece.end - piece.start
        return True

    def _count(self, frame: Frame, span: Span) -> None:
        serial, received_at = frame.first_serial, max(frame.received_at, self._not_before)
        tallies = self._cuts[-1].tallies
        for group in frame.groups:
            if not (tally := tallies.get(group.stream)):
                tally = tallies[group.stream] = Tally(oldest=received_at)
            count = group.count
            serial += count
            tally.events += count
            tally.bytes += group.row_bytes
            tally.oldest = min(tally.oldest or received_at, received_at)
            if group.keys:
                tally.keyed = True
                self._keys += group.keys
                end = len(self._keys) // KEY_BYTES
                if group.imported:
                    self._imported += bytes(end - count - len(self._imported)) + b"\x01" * count
                self._keyed.append(_KeyedGroup(end, serial - end, span, tally))

    def drop_repeats(self, window: Window, lists: list[Keys]) -> int:
        """Adds the other keys to the window's `lists`, so call it in the cuts' transaction."""
        dropped = 0
        bounds = pairwise([*self._first_keys, len(self._keys) // KEY_BYTES])
        for cut, (start, stop) in zip(self._cuts, bounds, strict=True):
            if start < stop:
                before = [keys.positions().stop for keys in lists]
                dropped += self._drop_repeats_among(window, start, stop)
                added = [(at, k.positions().stop) for at, k in zip(before, lists, strict=True)]
                for span in cut.spans:
                    span.keys_of_cut = added
        return dropped

    def _drop_repeats_among(self, window: Window, start: int, stop: int) -> int:
        dropped = 0
        for first in range(start, stop, 2 * _KEYS_AT_ONCE):
            end = min(first + 2 * _KEYS_AT_ONCE, stop)
            keys = self._keys[first * KEY_BYTES : end * KEY_BYTES]
            imported = self._imported[first:end]
            if places := window.add(bytes(keys), bytes(imported)):
                self._drop([first + place for place in places] if first else places)
                dropped += len(places)
        return dropped

    def repeated_keys(self) -> Iterator[bytes]:
        first = 0
        for end, to_serial, span, _ in self._keyed:
            for serials in span.repeats_among(first + to_serial, end + to_serial):
                for start in ((serial - to_serial) * KEY_BYTES for serial in serials):
                    yield bytes(self._keys[start : start + KEY_BYTES])
            first = end

    def spans_with_repeats(self) -> list[Span]:
        return [span for cut in self._cuts for span in cut.spans if span.repeats]

    def _drop(self, places: list[int]) -> None:
        """Takes ascending places of keys."""
        first = 0
        for end, to_serial, span, tally in self._keyed:
            last = bisect_left(places, end, first)
            if last > first and places[last - 1] - places[first] == last - 1 - first:
                _extend(span.repeats, places[first] + to_serial, last - first)  # a whole retry
            else:
                for place in places[first:last]:
                    _extend(span.repeats, place + to_serial, 1)
            tally.events -= last - first
            first = last

    def cuts(self) -> Iterator[Cut]:
        """Less what is nothing but repeats."""
        for spans, tallies in self._cuts:
            if tallies := {stream: tally for stream, tally in tallies.items() if tally.events}:
                yield Cut(spans, tallies)


def _extend(ranges: list[tuple[int, int]], start: int, count: int) -> None:
    first = ranges.pop()[0] if ranges and ranges[-1][1] == start else start
    ranges.append((first, start + count))
