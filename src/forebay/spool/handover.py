"""Passes the cursors of the last run's sinks on to those of new settings.

A cursor belongs to a stream at a place. It stays with the place when a sink is renamed or a stream
moves to another sink there, and otherwise follows its sink's name to a corrected URL.
"""

import json
from collections.abc import Mapping
from functools import partial
from itertools import product

from forebay.config import Settings
from forebay.config.sinks import same_place
from forebay.spool.cursors import Cursor, places_of
from forebay.spool.ledger import Ledger


def find_heirs(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    """Each sink's new name. Sinks at one location may differ in their options, such as in a
    database's schema, and then only their names tell which is which."""

    def is_alone(name: str) -> bool:
        return sum(same_place(location, before[name]) for location in before.values()) == 1

    heirs: dict[str, str] = {}
    for by_name, by_place in (True, True), (False, True), (True, False):
        for (heir, place), (name, location) in product(after.items(), before.items()):
            is_free = name not in heirs and heir not in heirs.values()
            fits = heir == name if by_name else is_alone(name)
            if is_free and fits and (not by_place or same_place(location, place)):
                heirs[name] = heir
    return heirs


def hand_over(settings: Settings, ledger: Ledger) -> None:
    """Records the sinks. A new one gets what another still lacks, unless that is given up."""
    db, sinks = ledger.db, settings.sinks
    with db.transaction("hand_over"):
        last_cut = ledger.cuts.last()
        before = ledger.cursors.by_stream()
        uncounted = []
        db.execute("DELETE FROM sinks")
        db.executemany(
            "INSERT INTO sinks VALUES (?, ?, ?)",
            [(name, sink.location, json.dumps(sink.streams)) for name, sink in sinks.items()],
        )
        db.execute("UPDATE cursors SET sink = NULL")
        for stream in sorted({*settings.streams, *before}):
            needed = {c.sink: c.first_needed for c in before[stream] if c.sink and c.first_needed}
            places = places_of(stream, sinks) if needed or stream in settings.streams else {}
            kept = [cut for name, cut in needed.items() if name not in settings.forget_sink]
            start = min(kept, default=last_cut + 1) - 1
            uncounted += _hand_over_stream(ledger, stream, before[stream], places, start)
        _count_waiting(ledger, uncounted)
        now = {cursor.id: cursor.first_needed for cursor in ledger.cursors.all()}
        if given_up := {
            c.stream for cs in before.values() for c in cs if c.first_needed != now.get(c.id)
        }:
            ledger.cursors.release(given_up, 0, last_cut)
        db.execute(
            "DELETE FROM cursors WHERE sink IS NULL"
            " AND planned < coalesce((SELECT min(number) FROM cuts), ?)",
            [last_cut + 1],
        )


def _hand_over_stream(
    ledger: Ledger, stream: str, before: list[Cursor], places: Mapping[str, str], start: int
) -> list[int]:
    """Returns the ids of the cursors whose waiting events are not yet counted."""
    cursors, uncounted = ledger.cursors, []
    active = [cursor for cursor in before if cursor.sink]
    heirs = find_heirs({str(cursor.sink): cursor.location for cursor in active}, places)
    inherited = {heirs[cursor.sink]: cursor for cursor in active if cursor.sink in heirs}
    staying = [c for name, c in inherited.items() if same_place(c.location, places[name])]
    for cursor in active:
        if cursor not in staying:
            cursors.go_on_from(cursors.insert(None, cursor.location, stream, 0), cursor)
    for name, location in places.items():
        # What went to this place in an earlier run must not go there again under other names.
        left = left_at(location, before)
        if heir := inherited.get(name):
            cursors.move(heir, name, location, heir.since if heir in staying else heir.planned + 1)
            if left and heir not in staying and not follows(ledger, heir, left):
                cursors.go_on_from(heir.id, left)
                uncounted.append(heir.id)
        else:
            uncounted.append(cursors.insert(name, location, stream, start))
            if left and left.planned > start:
                cursors.go_on_from(uncounted[-1], left)
    unwanted = [[cursor.id] for cursor in active if cursor not in inherited.values()]
    ledger.db.executemany("DELETE FROM batches WHERE cursor = ?", unwanted)
    ledger.db.executemany("DELETE FROM cursors WHERE id = ?", unwanted)
    return uncounted


def left_at(location: str, cursors: list[Cursor]) -> Cursor | None:
    """Of one stream's cursors, the furthest that a sink left there."""
    earlier = [c for c in cursors if not c.sink and same_place(c.location, location)]
    return max(earlier, key=lambda c: (c.planned, c.id), default=None)


def follows(ledger: Ledger, cursor: Cursor, left: Cursor) -> bool:
    """Whether it would write what the other has planned only by the other's own plans."""
    plans = partial(ledger.cursors.plans_of, through_cut=left.planned)
    return cursor.planned >= left.planned and plans(cursor) <= plans(left)


def _count_waiting(ledger: Ledger, ids: list[int]) -> None:
    """The only reading of a whole backlog, so it starts at the earliest of these cursors."""
    uncounted = f"id IN ({', '.join(map(str, ids))})"
    first = ledger.db.value(f"SELECT min(planned) FROM cursors WHERE {uncounted}")
    ledger.db.execute(
        f"""
        UPDATE cursors SET (first_waiting, events, bytes, oldest) =
            (waiting.first, waiting.events, waiting.bytes, waiting.oldest)
        FROM (
            SELECT id, min(cut) AS first, sum(t.events) AS events, sum(t.bytes) AS bytes,
                min(t.oldest) AS oldest
            FROM tallies t CROSS JOIN cursors USING (stream)
            WHERE cut > ? AND cut > planned AND {uncounted} GROUP BY id
        ) AS waiting WHERE cursors.id = waiting.id
        """,
        [first],
    )
