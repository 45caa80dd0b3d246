"""The ledger's record of how far each sink has come with each stream.

A cursor has a running total of the events that wait past it, so no question about a backlog reads
the backlog. A cut goes once no cursor and no plan needs it, however many older ones must stay.

A sink that leaves a place leaves a copy of its cursor there, begun batches included, since the
place may have those. The next sink there goes on from that copy.
"""

import json
from collections import defaultdict
from typing import NamedTuple

from forebay.config.sinks import SinkSettings
from forebay.config.streams import DEAD_LETTERS
from forebay.spool.cuts import Tally
from forebay.spool.database import Database


class Cursor(NamedTuple):
    id: int
    sink: str | None  # None if it only says how far the stream once came at this location
    location: str
    stream: str
    planned: int  # the last cut that is delivered or in a batch
    first_waiting: int | None  # None if no events wait; otherwise none is in an earlier cut
    waiting: Tally
    first_needed: int | None  # the first cut that is waiting or in a batch
    since: int  # an earlier cut may have gone to another place, or to none


class Recipient(NamedTuple):
    """Who gets a stream, in terms that outlast a renaming."""

    cursor: int
    sinks: list[str]  # the names that its sink has had, oldest first

    @property
    def address(self) -> str:
        """For a resend. A sink's name may come to mean another place, and is never like this."""
        return f"#{self.cursor}"

    @property
    def names(self) -> list[str]:
        """All that a group in the spool may call it."""
        return [self.address, *self.sinks]


class Begun(NamedTuple):
    """A plan that is not yet carried out."""

    name: str
    first_cut: int
    streams: dict[str, Tally]  # those that are still due


_CURSORS = """
    SELECT id, sink, location, stream, planned, first_waiting, events, bytes, oldest, coalesce(
        (SELECT min(first_cut) FROM batches JOIN plans ON name = batches.plan WHERE cursor = id),
        first_waiting
    ), since FROM cursors
"""


class Cursors:
    def __init__(self, db: Database) -> None:
        self._db = db

    def sinks(self) -> dict[str, SinkSettings]:
        """Only their locations and streams are recorded."""
        rows = self._db.execute("SELECT name, location, streams FROM sinks ORDER BY rowid")
        return {name: SinkSettings(url=url, streams=json.loads(s)) for name, url, s in rows}

    def all(self) -> list[Cursor]:
        return self._select("ORDER BY id")

    def by_stream(self) -> defaultdict[str, list[Cursor]]:
        cursors: defaultdict[str, list[Cursor]] = defaultdict(list)
        for cursor in self.all():
            cursors[cursor.stream].append(cursor)
        return cursors

    def waiting(self, sink: str) -> list[Cursor]:
        """Those of the sink that have events to plan."""
        return self._select("WHERE sink = ? AND events", sink)

    def _select(self, condition: str, *arguments: object) -> list[Cursor]:
        rows = self._db.execute(f"{_CURSORS} {condition}", arguments)
        return [Cursor._make((*row[:6], Tally(*row[6:9]), *row[9:])) for row in rows]

    def backlog(self, sink: str) -> dict[str, Tally]:
        """By stream: all that the sink lacks, planned or not."""
        rows = self._db.execute(
            """
            SELECT stream, sum(events), sum(bytes), min(oldest) FROM (
                SELECT stream, events, bytes, oldest FROM cursors WHERE sink = ?1 AND events
                UNION ALL
                SELECT stream, b.events, b.bytes, b.oldest
                FROM batches b JOIN cursors ON id = cursor WHERE sink = ?1
            ) GROUP BY stream
            """,
            [sink],
        )
        return {stream: Tally(*tally) for stream, *tally in rows}

    def first_needed(self, sink: str) -> dict[str, int]:
        """By stream: the first cut that the sink lacks."""
        cursors = self._select("WHERE sink = ?", sink)
        return {cursor.stream: cursor.first_needed for cursor in cursors if cursor.first_needed}

    def count(self, cut: int, tallies: dict[str, Tally]) -> None:
        """Call it in the transaction that adds the cut."""
        for stream, tally in tallies.items():
            counting = (
                "UPDATE cursors SET first_waiting = coalesce(first_waiting, ?1),"
                " events = events + ?2, bytes = bytes + ?3, oldest = min(coalesce(oldest, ?4), ?4)"
                " WHERE stream = ?5 AND sink NOT NULL",
                (cut, tally.events, tally.bytes, tally.oldest, stream),
            )
            if not self._db.execute(*counting).rowcount:  # the settings no longer have the stream
                for name, location in places_of(stream, self.sinks()).items():
                    self.insert(name, location, stream, cut - 1)
                self._db.execute(*counting)

    def insert(self, sink: str | None, location: str, stream: str, planned: int) -> int:
        """Returns its id."""
        [(id,)] = self._db.execute(
            "INSERT INTO cursors (sink, location, stream, planned, since)"
            " VALUES (?, ?, ?, ?, ?) RETURNING id",
            (sink, location, stream, planned, planned + 1),
        )
        return int(id)

    def go_on_from(self, id: int, other: Cursor) -> None:
        """Gives a cursor the other's position and batches. What waits must be counted anew."""
        db = self._db
        db.execute(
            "UPDATE cursors SET planned = ?, since = ?, first_waiting = NULL, events = 0,"
            " bytes = 0, oldest = NULL WHERE id = ?",
            (other.planned, other.since, id),
        )
        db.execute("DELETE FROM batches WHERE cursor = ?", [id])
        db.execute(
            "INSERT INTO batches SELECT ?, plan, events, bytes, oldest FROM batches"
            " WHERE cursor = ?",
            (id, other.id),
        )

    def plans_of(self, cursor: Cursor, through_cut: int) -> set[str]:
        """Its unfinished ones that begin at that cut or earlier."""
        rows = self._db.execute(
            "SELECT name FROM batches JOIN plans ON name = batches.plan"
            " WHERE cursor = ? AND first_cut <= ?",
            (cursor.id, through_cut),
        )
        return {name for (name,) in rows}

    def move(self, cursor: Cursor, sink: str, location: str, since: int) -> None:
        self._db.execute(
            "UPDATE cursors SET sink = ?1, location = ?2, since = ?5, former_sinks ="
            " iif(?1 = ?3, former_sinks, json_insert(former_sinks, '$[#]', ?3)) WHERE id = ?4",
            (sink, location, cursor.sink, cursor.id, since),
        )

    def recipient(self, sink: str, stream: str) -> Recipient:
        [(id, former)] = self._db.execute(
            "SELECT id, former_sinks FROM cursors WHERE sink = ? AND stream = ?", (sink, stream)
        )
        return Recipient(id, [*json.loads(former), sink])

    # Batches

    def begun(self, sink: str) -> list[Begun]:
        """Oldest first."""
        rows = self._db.execute(
            "SELECT name, first_cut, stream, b.events, b.bytes, b.oldest"
            " FROM batches b JOIN cursors ON id = cursor JOIN plans ON name = b.plan"
            " WHERE sink = ? ORDER BY first_cut, name, stream",
            [sink],
        )
        plans: defaultdict[tuple[str, int], dict[str, Tally]] = defaultdict(dict)
        for name, first_cut, stream, *tally in rows:
            plans[name, first_cut][stream] = Tally(*tally)
        return [Begun(*plan, streams) for plan, streams in plans.items()]

    def plan(self, name: str) -> bytes:
        plan: bytes = self._db.value("SELECT plan FROM plans WHERE name = ?", name)
        return plan

    def begin(self, sink: str, begun: Begun, last_cut: int, plan: bytes) -> None:
        """Records a plan, and moves its streams' cursors past it. A tally may be empty."""
        db = self._db
        with db.transaction("begin_batch"):
            db.execute(
                "INSERT INTO plans VALUES (?, ?, ?, ?)",
                (begun.name, begun.first_cut, last_cut, plan),
            )
            # Of all streams, so a little early for some: an exact one would read the backlog.
            oldest_left = db.value(
                "SELECT oldest FROM cuts WHERE number > ? ORDER BY number LIMIT 1", last_cut
            )
            for stream, tally in begun.streams.items():
                [(cursor,)] = db.execute(
                    """
                    UPDATE cursors SET planned = ?1, events = events - ?2, bytes = bytes - ?3,
                        first_waiting = iif(events > ?2, max(first_waiting, ?1 + 1), NULL),
                        oldest = iif(events > ?2, max(oldest, ?4), NULL)
                    WHERE sink = ?5 AND stream = ?6 RETURNING id
                    """,
                    (last_cut, tally.events, tally.bytes, oldest_left, sink, stream),
                )
                if tally.events:
                    db.execute(
                        "INSERT INTO batches VALUES (?, ?, ?, ?, ?)",
                        (cursor, begun.name, tally.events, tally.bytes, tally.oldest),
                    )

    def finish(self, sink: str, plan: str, streams: list[str]) -> None:
        """Records that the sink has these streams of the plan."""
        db = self._db
        with db.transaction("finish_batch"):
            db.executemany(
                "DELETE FROM batches WHERE plan = ?"
                " AND cursor = (SELECT id FROM cursors WHERE sink = ? AND stream = ?)",
                [(plan, sink, stream) for stream in streams],
            )
            [cuts] = db.execute("SELECT first_cut, last_cut FROM plans WHERE name = ?", [plan])
            self.release(set(streams), cuts[0], cuts[1], sink)

    def release(self, streams: set[str], first_cut: int, last_cut: int, sink: str = "") -> None:
        """Forgets what no sink needs, now that these streams have moved on from those cuts."""
        db = self._db
        for first, last in self._drop_left_batches(streams):
            first_cut, last_cut = min(first_cut, first), max(last_cut, last)
        cursors = [c for c in self.all() if c.stream in streams]
        through = dict.fromkeys(streams, last_cut)
        for cursor in cursors:
            if cursor.sink == sink:  # whose later plans may have finished first
                through[cursor.stream] = max(last_cut, cursor.planned)
        for cursor in cursors:
            if cursor.first_needed:
                through[cursor.stream] = min(through[cursor.stream], cursor.first_needed - 1)
        cuts = first_cut, max(last_cut, *through.values(), 0)
        db.create_function("released_through", 1, through.get)
        db.execute("DELETE FROM plans WHERE name NOT IN (SELECT plan FROM batches)")
        db.execute(
            "DELETE FROM tallies WHERE cut BETWEEN ? AND ? AND cut <= released_through(stream)",
            cuts,
        )
        # A plan keeps all its cuts: in version 1, one stream's names depend on the others' rows.
        db.execute(
            """
            DELETE FROM cuts WHERE number BETWEEN ? AND ?
            AND NOT EXISTS (SELECT 1 FROM tallies WHERE cut = number)
            AND NOT EXISTS (SELECT 1 FROM plans WHERE number BETWEEN first_cut AND last_cut)
            """,
            cuts,
        )

    def _drop_left_batches(self, streams: set[str]) -> list[tuple[int, int]]:
        """Those whose events no sink could still bring to their place. Returns their cuts."""
        left = self._db.execute(
            "SELECT id, stream, name, first_cut, last_cut FROM batches"
            " JOIN cursors ON id = cursor JOIN plans ON name = batches.plan WHERE sink IS NULL"
        ).fetchall()
        dropped = []
        for id, stream, plan, first_cut, last_cut in (row for row in left if row[1] in streams):
            cursors = self._select("WHERE sink NOT NULL AND stream = ?", stream)
            if not any(c.first_needed and c.first_needed <= last_cut for c in cursors):
                self._db.execute("DELETE FROM batches WHERE cursor = ? AND plan = ?", (id, plan))
                dropped.append((first_cut, last_cut))
        return dropped


def takers(stream: str, sinks: dict[str, SinkSettings]) -> list[str]:
    """The events of a stream that no sink takes any more go to the lake of the dead letters."""
    named = [name for name, sink in sinks.items() if sink.takes(stream)]
    lakes = [name for name, s in sinks.items() if s.kind == "lake" and s.takes(DEAD_LETTERS)]
    return named or lakes[:1]


def places_of(stream: str, sinks: dict[str, SinkSettings]) -> dict[str, str]:
    """The locations of its takers, by their names."""
    return {name: sinks[name].location for name in takers(stream, sinks)}
