"""The ledger's record of which bytes are cut, and what each cut holds."""

import itertools
import json
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

import msgspec

from forebay.spool.database import Database


class Span(msgspec.Struct, array_like=True):
    """Valid frames, next to each other in one segment."""

    segment: str
    start: int
    end: int
    repeats: list[tuple[int, int]] = []  # ascending ranges of the serials that no sink gets
    not_before: int = 0  # the earliest `received_at` of its rows, whatever their frames say
    # Where its cut's new keys start and stop in each of the ledger's lists, should it be damaged.
    keys_of_cut: list[tuple[int, int]] = []

    def repeats_among(self, first: int, end: int) -> Iterator[range]:
        """Takes a range of serials."""
        for index in range(bisect_right(self.repeats, first, key=itemgetter(1)), len(self.repeats)):
            start, stop = self.repeats[index]
            if start >= end:
                return
            yield range(max(start, first), min(stop, end))


class Tally(msgspec.Struct, gc=False):
    """One stream's events in one or more cuts."""

    events: int = 0  # less the repeats
    bytes: int = 0  # with the repeats, which take room in the spool all the same
    oldest: int | None = None  # epoch microseconds
    keyed: bool = False  # whether any has an id from its client

    def add(self, other: "Tally") -> None:
        self.events += other.events
        self.bytes += other.bytes
        self.keyed |= bool(other.keyed)
        self.oldest = min(filter(None, (self.oldest, other.oldest)), default=None)


class Cut(NamedTuple):
    spans: list[Span]
    tallies: dict[str, Tally]  # by stream


class Share(NamedTuple):
    """What is still needed of a span."""

    cut: int
    span: Span
    streams: set[str]
    bytes: float  # an estimate


class Waiting(NamedTuple):
    """A stream's undelivered events."""

    events: int
    spans: list[Span]  # that hold the newest of them, newest first


class SegmentState(NamedTuple):
    cut_to: int = 0
    closed: bool = False  # its writer is gone, and all of it is cut


_decode_spans = msgspec.msgpack.Decoder(list[Span]).decode


class Cuts:
    def __init__(self, db: Database) -> None:
        self._db = db

    def last(self) -> int:
        return self._db.value("SELECT seq FROM sqlite_sequence WHERE name = 'cuts'") or 0

    def add(self, cut: Cut) -> int:
        """Returns its number. Call it in a transaction, after `set_segments`."""
        total = Tally()
        for tally in cut.tallies.values():
            total.add(tally)
        # A cut's `oldest` is also that of all later ones, so that nobody need read those.
        self._db.execute(
            "UPDATE cuts SET oldest = ?1 WHERE number > coalesce("
            "(SELECT number FROM cuts WHERE oldest <= ?1 ORDER BY number DESC LIMIT 1), 0)",
            [total.oldest],
        )
        number = self._db.execute(
            "INSERT INTO cuts (spans, bytes, oldest) VALUES (?, ?, ?)",
            (msgspec.msgpack.encode(cut.spans), total.bytes, total.oldest),
        ).lastrowid
        assert number
        self._db.executemany(
            "INSERT INTO tallies (cut, stream, events, bytes, oldest, keyed)"
            " VALUES (?, ?, ?, ?, ?, ?)",
            [(number, stream, *msgspec.structs.astuple(t)) for stream, t in cut.tallies.items()],
        )
        self._db.executemany(
            "UPDATE segments SET last_cut = ?1, first_cut = iif(first_cut, first_cut, ?1)"
            " WHERE name = ?2",
            [(number, span.segment) for span in cut.spans],
        )
        return number

    def spans(self, first_cut: int, last_cut: int) -> list[Span]:
        rows = self._db.execute(
            "SELECT spans FROM cuts WHERE number BETWEEN ? AND ? ORDER BY number",
            (first_cut, last_cut),
        )
        return [span for (spans,) in rows for span in _decode_spans(spans)]

    def tallies(
        self, first_cut: int, last_cut: int
    ) -> Generator[tuple[int, str, Tally], None, None]:
        """Each with its cut and stream, in the order of the cuts."""
        rows = self._db.execute(
            "SELECT cut, stream, events, bytes, oldest, keyed FROM tallies"
            " WHERE cut BETWEEN ? AND ? ORDER BY cut",
            (first_cut, last_cut),
        )
        try:
            for number, stream, *tally in rows:
                yield number, stream, Tally(*tally)
        finally:
            rows.close()

    def latest_with(self, stream: str, first_cut: int, most: int) -> list[int]:
        """The numbers of those that have events of the stream, newest first."""
        rows = self._db.execute(
            "SELECT cut FROM tallies WHERE cut >= ? AND stream = ? AND events"
            " ORDER BY cut DESC LIMIT ?",
            (first_cut, stream, most),
        )
        return [cut for (cut,) in rows]

    def bytes_from(self, first_cut: int) -> int:
        return self._db.value("SELECT sum(bytes) FROM cuts WHERE number >= ?", first_cut) or 0

    # Segments

    def segments(self) -> dict[str, SegmentState]:
        rows = self._db.execute("SELECT name, cut_to, closed FROM segments")
        return {name: SegmentState(cut_to, bool(closed)) for name, cut_to, closed in rows}

    def set_segments(self, states: dict[str, SegmentState]) -> None:
        self._db.executemany(
            "INSERT INTO segments (name, cut_to, closed, last_cut) VALUES (?1, ?2, ?3, 0)"
            " ON CONFLICT DO UPDATE SET cut_to = ?2, closed = ?3",
            [(name, *state) for name, state in states.items()],
        )

    def spent_segments(self) -> list[str]:
        """Those that no sink needs any more."""
        rows = self._db.execute(
            "SELECT name FROM segments WHERE closed"
            " AND NOT EXISTS (SELECT 1 FROM cuts WHERE number BETWEEN first_cut AND last_cut)"
        )
        return [name for (name,) in rows]

    def unneeded(self, in_use: Iterable[Span]) -> dict[str, list[tuple[int, int]]]:
        """By segment, the ascending ranges that are cut, but lie in no cut and no span in use."""
        needed = {name: [(state.cut_to, state.cut_to)] for name, state in self.segments().items()}
        for span in itertools.chain(in_use, self.spans(0, self.last())):
            needed[span.segment].append((span.start, span.end))
        return {
            name: [
                (end, start)
                for (_, end), (start, _) in itertools.pairwise([(0, 0), *sorted(set(ranges))])
                if end < start
            ]
            for name, ranges in needed.items()
        }

    def closed_before(self, cut: int | None) -> list[str]:
        """Oldest first, and none of a version 1 plan, whose names depend on all of its rows."""
        rows = self._db.execute(
            """
            SELECT name FROM segments WHERE closed AND last_cut < coalesce(?, last_cut + 1)
            AND first_cut > (
                SELECT coalesce(max(last_cut), 0) FROM plans
                WHERE json_extract(CAST(plan AS TEXT), '$.version') IS NULL
            ) ORDER BY first_cut, name
            """,
            [cut],
        )
        return [name for (name,) in rows]

    def shares(self, segment: str) -> list[Share]:
        """One for each of its spans, in order."""
        rows = self._db.execute(
            """
            SELECT number, spans, json_group_array(stream), total(t.bytes) / c.bytes
            FROM segments CROSS JOIN cuts c ON number BETWEEN first_cut AND last_cut
            LEFT JOIN tallies t ON cut = number WHERE name = ? GROUP BY number ORDER BY number
            """,
            [segment],
        )
        return [
            Share(cut, span, set(json.loads(streams)), (span.end - span.start) * needed)
            for cut, spans, streams, needed in rows
            for span in _decode_spans(spans)
            if span.segment == segment
        ]

    def replace_segment(self, old: str, new: str, copies: list[tuple[int, Span]]) -> None:
        """Takes a cut and a span, maybe empty, for each share of the old, which is then spent."""
        db = self._db
        with db.transaction("replace_segment"):
            for cut, some in itertools.groupby(copies, itemgetter(0)):
                spans = (next(some)[1] if s.segment == old else s for s in self.spans(cut, cut))
                encoded = msgspec.msgpack.encode([s for s in spans if s.end > s.start])
                db.execute("UPDATE cuts SET spans = ? WHERE number = ?", (encoded, cut))
            cuts = [cut for cut, span in copies if span.end > span.start] or [0]
            db.executemany(
                "UPDATE segments SET first_cut = ?, last_cut = ? WHERE name = ?",
                [(cuts[0], cuts[-1], new), (0, 0, old)],
            )

    def forget_segments(self, names: list[str]) -> None:
        with self._db.transaction("forget_segments"):
            self._db.executemany("DELETE FROM segments WHERE name = ?", [[name] for name in names])
