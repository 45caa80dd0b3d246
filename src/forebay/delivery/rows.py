"""Reads spans of the spool as Arrow tables, with no Python call for each event or request."""

import binascii
import contextlib
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Set
from operator import attrgetter

import pyarrow as pa
import pyarrow.compute as pc

from forebay.config.values import MIB
from forebay.rows.schema import SCHEMA
from forebay.sinks.base import Plan
from forebay.spool.base import Spool
from forebay.spool.cuts import Span
from forebay.spool.damage import set_aside
from forebay.spool.frames import KEY_BYTES, LENGTH_BYTES, NO_KEY, Frame, Group, pack_lengths
from forebay.spool.reader import read_pieces

log = logging.getLogger(__name__)

TABLE_BYTES = 2 * MIB
GATHERED_BYTES = 8 * MIB  # over all streams
_TABLE_CELLS = 2**18  # of declared columns, which take memory even where events lack them
# The files of a version 1 plan are numbered in the order of its tables, which these decide.
_SIZES_OF_VERSION_1 = 2 * MIB, 8 * MIB


class SpoolRows:
    """The rows of one plan, as one sink is due them."""

    def __init__(
        self, spool: Spool, spans: list[Span], names: Mapping[str, Set[str]], plan: Plan
    ) -> None:
        """`names` are those of each stream's sink, to which a replayed event may be addressed."""
        self._spool = spool
        self._spans = spans
        self._names = names
        self._plan = plan
        # By stream, once it has been read to the end.
        self.found: dict[str, int] = {}  # events, those replayed to other sinks included
        self.given: dict[str, int] = {}

    def tables(self, streams: Collection[str]) -> Iterator[tuple[str, pa.Table]]:
        found: Counter[str] = Counter()
        given: Counter[str] = Counter()
        for stream, table in self._gathered(set(streams), found):
            given[stream] += len(table)
            size = max(1, _TABLE_CELLS // (1 + len(self._plan.streams[stream].columns)))
            for start in range(0, len(table), size):
                yield stream, table.slice(start, size)
        self.found |= {stream: found[stream] + given[stream] for stream in streams}
        self.given |= {stream: given[stream] for stream in streams}

    def _gathered(self, streams: set[str], passed: Counter[str]) -> Iterator[tuple[str, pa.Table]]:
        """Counts in `passed` the events that are for other sinks."""
        sizes = _SIZES_OF_VERSION_1 if self._plan.version == 1 else (TABLE_BYTES, GATHERED_BYTES)
        table_bytes, most_bytes = sizes
        gathered: defaultdict[str, _Rows] = defaultdict(_Rows)
        gathered_bytes = 0
        for frame, span in self._frames():
            received_at = max(frame.received_at, span.not_before)
            end = frame.first_serial
            for group, size in _sized(frame.groups, 2 * table_bytes):
                serial, end = end, end + group.count
                if (stream := group.stream) not in streams:
                    continue
                if group.sinks is not None and self._names[stream].isdisjoint(group.sinks):
                    passed[stream] += group.count - sum(map(len, span.repeats_among(serial, end)))
                    continue
                if size >= 2 * table_bytes:
                    gathered_bytes -= gathered[stream].size
                    for part in _parts(group, size // table_bytes):
                        gathered[stream].add(frame.lane, received_at, part, serial, span)
                        serial += part.count
                        yield stream, gathered.pop(stream).table()
                    continue
                rows = gathered[stream]
                rows.add(frame.lane, received_at, group, serial, span)
                rows.size += size
                gathered_bytes += size
                if rows.size >= table_bytes or gathered_bytes >= most_bytes:
                    largest = max(gathered, key=lambda stream: gathered[stream].size)
                    gathered_bytes -= gathered[largest].size
                    yield largest, gathered.pop(largest).table()
        for stream, rows in gathered.items():
            yield stream, rows.table()

    def _frames(self) -> Iterator[tuple[Frame, Span]]:
        spool = self._spool
        for segment, spans in itertools.groupby(self._spans, attrgetter("segment")):
            try:
                file = spool.open(segment)
            except FileNotFoundError:
                log.error("DAMAGED SPOOL: %s was removed before its delivery", spool.path(segment))
                continue
            with contextlib.closing(file):
                for span in spans:
                    for piece in read_pieces(file, segment, span.start, span.end):
                        if piece.frame:
                            yield piece.frame, span
                        else:
                            set_aside(spool, file, piece)


def peek(spool: Spool, span: Span, stream: str) -> Iterator[pa.Table]:
    """A stream's new rows, for a viewer. Unlike delivery, it passes over damage in silence."""
    rows = _Rows()
    with contextlib.closing(spool.open(span.segment)) as file:
        pieces = read_pieces(file, span.segment, span.start, span.end)
        for frame in (piece.frame for piece in pieces if piece.frame):
            serial = frame.first_serial
            for group in frame.groups:
                if group.stream == stream and group.sinks is None:
                    received_at = max(frame.received_at, span.not_before)
                    rows.add(frame.lane, received_at, group, serial, span)
                    rows.size += group.row_bytes
                serial += group.count
            if rows.size >= TABLE_BYTES:
                yield rows.table()
                rows = _Rows()
    if rows.size:
        yield rows.table()


def _sized(groups: list[Group], large_bytes: int) -> Iterator[tuple[Group, int]]:
    """A large group comes apart by `meta`, since one request may account for most of its size."""
    for group in groups:
        if (size := group.row_bytes) < large_bytes:
            yield group, size
        else:
            yield from ((part, part.row_bytes) for part in group.by_meta())


def _parts(group: Group, count: int) -> Iterator[Group]:
    """One request may hold millions of events."""
    size = -(-group.count // count)
    return group.split(size for _ in range(0, group.count, size))


class _Rows:
    """One stream's groups, on their way to a table."""

    def __init__(self) -> None:
        self.size = 0
        self._count = 0
        self._data = bytearray()
        self._lengths = bytearray(4)  # a leading zero makes their running sum the offsets
        self._keys = bytearray()
        self._given_ids: dict[int, str] = {}
        self._repeated_rows: list[int] = []
        self._groups: list[tuple[object, ...]] = []
        self._metas: list[str | None] = []
        self._meta_counts = bytearray(4)  # of rows, after a zero as in the lengths

    def add(self, lane: str, received_at: int, group: Group, serial: int, span: Span) -> None:
        first_row = self._count
        shift = serial - first_row
        self._count += group.count
        self._data += group.data
        self._lengths += group.lengths
        if group.keys:
            self._keys += bytes(first_row * KEY_BYTES - len(self._keys))
            self._keys += group.keys
        if group.ids:
            self._given_ids.update(enumerate(group.ids, first_row))
        if span.repeats:
            for repeat in span.repeats_among(serial, serial + group.count):
                self._repeated_rows += range(repeat.start - shift, repeat.stop - shift)
        self._metas += group.metas or [group.meta]
        self._meta_counts += group.meta_counts or pack_lengths([group.count])
        self._groups.append((self._count, lane, shift, received_at, group.source, group.version))

    def table(self) -> pa.Table:
        count = self._count
        ends, lanes, serial_shifts, *shared = zip(*self._groups, strict=True)
        row_numbers = pa.arange(0, count)

        def run_of_row(offsets: object) -> pa.Array:
            return pc.list_parent_indices(pa.ListArray.from_arrays(offsets, row_numbers))

        group_of_row = run_of_row([0, *ends])

        def spread(values: tuple[object, ...], kind: pa.DataType) -> pa.Array:
            return pa.array(values, kind).take(group_of_row)

        serials = pc.add(spread(serial_shifts, pa.int64()), row_numbers).cast(pa.string())
        ids = pc.binary_join_element_wise(spread(lanes, pa.string()), serials, "-")
        table = pa.table(
            [
                self._with_known_ids(ids),
                *map(spread, shared, SCHEMA.types[1:-2]),
                pa.array(self._metas, pa.string()).take(run_of_row(_offsets(self._meta_counts))),
                _array(pa.string(), count, _offsets(self._lengths).buffers()[1], self._data),
            ],
            schema=SCHEMA,
        )
        if self._repeated_rows:
            return table.filter(pc.invert(pc.is_in(row_numbers, pa.array(self._repeated_rows))))
        return table

    def _with_known_ids(self, ids: pa.Array) -> pa.Array:
        count = self._count
        if self._keys:
            digits = binascii.hexlify(self._keys.ljust(count * KEY_BYTES, b"\0"))
            keys = _array(pa.binary(2 * KEY_BYTES), count, digits).cast(pa.string())
            ids = pc.if_else(pc.equal(keys, NO_KEY.hex()), ids, keys)
        if self._given_ids:
            ids = pc.coalesce(pa.array(map(self._given_ids.get, range(count)), pa.string()), ids)
        return ids


def _offsets(lengths: bytearray) -> pa.Array:
    return pc.cumulative_sum(_array(pa.int32(), len(lengths) // LENGTH_BYTES, lengths))


def _array(kind: pa.DataType, count: int, *buffers: object) -> pa.Array:
    return pa.Array.from_buffers(kind, count, [None, *map(pa.py_buffer, buffers)])
