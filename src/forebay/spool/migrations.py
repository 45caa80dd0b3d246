"""The ledger's versions. A new ledger goes through all steps, and a released step never changes.

Each step is one transaction, so a kill leaves a ledger of one version or the next.
"""

import json
import secrets
import sqlite3
from collections.abc import Callable
from pathlib import Path

import msgspec

from forebay.errors import Failure


def _run(db: sqlite3.Connection, script: str) -> None:
    """`executescript` would commit first."""
    for statement in script.split(";"):
        db.execute(statement)


def _create(db: sqlite3.Connection) -> None:
    _run(
        db,
        """
        CREATE TABLE spool (id TEXT NOT NULL);
        CREATE TABLE segments (
            name TEXT PRIMARY KEY, cut_to INTEGER NOT NULL, last_cut INTEGER NOT NULL,
            closed INTEGER NOT NULL
        );
        CREATE TABLE cuts (number INTEGER PRIMARY KEY AUTOINCREMENT, spans BLOB NOT NULL);
        CREATE TABLE tallies (
            cut INTEGER NOT NULL, stream TEXT NOT NULL, events INTEGER NOT NULL,
            bytes INTEGER NOT NULL, keyed INTEGER NOT NULL, oldest INTEGER NOT NULL,
            PRIMARY KEY (cut, stream)
        ) WITHOUT ROWID;
        CREATE TABLE keys (block INTEGER PRIMARY KEY, keys BLOB NOT NULL);
        CREATE TABLE sinks (
            name TEXT PRIMARY KEY, location TEXT NOT NULL, streams TEXT NOT NULL,
            planned INTEGER NOT NULL
        );
        CREATE TABLE batches (
            sink TEXT NOT NULL, first_cut INTEGER NOT NULL, last_cut INTEGER NOT NULL,
            plan BLOB NOT NULL, PRIMARY KEY (sink, first_cut)
        )
        """,
    )
    db.execute("INSERT INTO spool VALUES (?)", [secrets.token_hex(8)])


def _describe_cuts(db: sqlite3.Connection) -> None:
    """Cuts can go in any order, and list their repeated events as ranges."""
    _run(
        db,
        """
        ALTER TABLE segments ADD first_cut INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE cuts ADD bytes INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE cuts ADD oldest INTEGER;
        UPDATE cuts SET (bytes, oldest) =
            (SELECT total(bytes), min(oldest) FROM tallies WHERE cut = number);
        UPDATE cuts SET oldest = later.oldest FROM (
            SELECT number, min(oldest) OVER (ORDER BY number DESC) AS oldest FROM cuts
        ) AS later WHERE cuts.number = later.number;
        DELETE FROM tallies WHERE events = 0
        """,
    )
    for (number,) in db.execute("SELECT number FROM cuts").fetchall():
        [(encoded,)] = db.execute("SELECT spans FROM cuts WHERE number = ?", [number])
        spans = [[*span[:3], _ranges(span[3])] for span in msgspec.msgpack.decode(encoded)]
        encoded = msgspec.msgpack.encode(spans)
        db.execute("UPDATE cuts SET spans = ? WHERE number = ?", (encoded, number))
        db.executemany(
            "UPDATE segments SET first_cut = ? WHERE name = ? AND first_cut = 0",
            [(number, span[0]) for span in spans],
        )


def _ranges(serials: list[int]) -> list[tuple[int, int]]:
    ranges: list[tuple[int, int]] = []
    for serial in serials:
        first = ranges.pop()[0] if ranges and ranges[-1][1] == serial else serial
        ranges.append((first, serial + 1))
    return ranges


def _give_streams_cursors(db: sqlite3.Connection) -> None:
    """In place of one cursor a sink. Plans stay as they are, and so keep their files' names."""
    _run(
        db,
        """
        ALTER TABLE batches RENAME TO old_batches;
        CREATE TABLE cursors (
            id INTEGER PRIMARY KEY AUTOINCREMENT, sink TEXT, location TEXT NOT NULL,
            stream TEXT NOT NULL, planned INTEGER NOT NULL, first_waiting INTEGER,
            events INTEGER NOT NULL DEFAULT 0, bytes INTEGER NOT NULL DEFAULT 0, oldest INTEGER,
            former_sinks TEXT NOT NULL DEFAULT '[]'
        );
        CREATE UNIQUE INDEX cursors_by_stream ON cursors (stream, sink);
        CREATE TABLE plans (
            name TEXT PRIMARY KEY, first_cut INTEGER NOT NULL, last_cut INTEGER NOT NULL,
            plan BLOB NOT NULL
        );
        CREATE TABLE batches (
            cursor INTEGER NOT NULL, plan TEXT NOT NULL, events INTEGER NOT NULL,
            bytes INTEGER NOT NULL, oldest INTEGER, PRIMARY KEY (cursor, plan)
        ) WITHOUT ROWID
        """,
    )
    stored = {stream for (stream,) in db.execute("SELECT DISTINCT stream FROM tallies")}
    for sink, location, named, planned in db.execute("SELECT * FROM sinks").fetchall():
        is_lake = location.startswith(("/", "s3://"))
        streams = json.loads(named)
        if streams is None:
            streams = stored if is_lake else stored - {"dead_letters"}
        db.executemany(
            "INSERT INTO cursors (sink, location, stream, planned) VALUES (?, ?, ?, ?)",
            [(sink, location, stream, planned) for stream in sorted(set(streams))],
        )
    _run(
        db,
        """
        UPDATE cursors SET (first_waiting, events, bytes, oldest) = (waiting.first, waiting.events,
            waiting.bytes, waiting.oldest)
        FROM (
            SELECT id, min(cut) AS first, sum(t.events) AS events, sum(t.bytes) AS bytes,
                min(t.oldest) AS oldest
            FROM tallies t CROSS JOIN cursors USING (stream) WHERE cut > planned GROUP BY id
        ) AS waiting WHERE cursors.id = waiting.id;
        ALTER TABLE old_batches ADD name TEXT;
        UPDATE old_batches SET name = json_extract(CAST(plan AS TEXT), '$.name');
        INSERT INTO plans SELECT name, first_cut, last_cut, plan FROM old_batches;
        INSERT INTO batches
            SELECT c.id, b.name, sum(t.events), sum(t.bytes), min(t.oldest)
            FROM old_batches b CROSS JOIN json_each(CAST(b.plan AS TEXT), '$.streams') planned
            CROSS JOIN cursors c ON (c.stream, c.sink) = (planned.key, b.sink)
            CROSS JOIN tallies t ON t.cut BETWEEN b.first_cut AND b.last_cut AND t.stream = c.stream
            GROUP BY c.id, b.name;
        DROP TABLE old_batches;
        CREATE TEMP TABLE needed (stream TEXT PRIMARY KEY, first INTEGER);
        INSERT INTO needed SELECT stream, min(coalesce(first_cut, first_waiting))
            FROM cursors LEFT JOIN batches ON id = cursor LEFT JOIN plans ON name = batches.plan
            GROUP BY stream;
        DELETE FROM tallies
            WHERE NOT EXISTS (SELECT 1 FROM needed WHERE stream = tallies.stream AND cut >= first);
        DELETE FROM cuts WHERE NOT EXISTS (SELECT 1 FROM tallies WHERE cut = number)
            AND NOT EXISTS (SELECT 1 FROM plans WHERE number BETWEEN first_cut AND last_cut);
        DROP TABLE needed;
        ALTER TABLE sinks DROP planned
        """,
    )


def _keep_promises(db: sqlite3.Connection) -> None:
    """What lakes were told of this collector, and which events sinks have refused."""
    _run(
        db,
        """
        ALTER TABLE spool ADD promised INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE spool ADD reports INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE spool ADD retired INTEGER NOT NULL DEFAULT 0;
        CREATE TABLE refused (
            key BLOB NOT NULL, sink TEXT NOT NULL, position INTEGER NOT NULL,
            PRIMARY KEY (key, sink)
        ) WITHOUT ROWID;
        CREATE INDEX refused_by_age ON refused (position)
        """,
    )


def _keep_imports_apart(db: sqlite3.Connection) -> None:
    db.execute("CREATE TABLE import_keys (block INTEGER PRIMARY KEY, keys BLOB NOT NULL)")


def _record_filing(db: sqlite3.Connection) -> None:
    db.execute("ALTER TABLE spool ADD filing TEXT NOT NULL DEFAULT '{}'")


def _record_arrivals(db: sqlite3.Connection) -> None:
    db.execute("ALTER TABLE cursors ADD since INTEGER NOT NULL DEFAULT 0")


STEPS: list[Callable[[sqlite3.Connection], None]] = [
    _create,
    _describe_cuts,
    _give_streams_cursors,
    _keep_promises,
    _keep_imports_apart,
    _record_filing,
    _record_arrivals,
]
VERSION = len(STEPS)


def migrate(db: sqlite3.Connection, path: Path) -> None:
    [(found,)] = db.execute("PRAGMA user_version")
    if found > VERSION:
        raise Failure(
            f"{path} is a ledger of version {found}, and this Forebay reads those up to "
            f"{VERSION}: use the release that wrote it"
        )
    for version, step in enumerate(STEPS[found:], found + 1):
        with db:
            db.execute("BEGIN IMMEDIATE")
            step(db)
            db.execute(f"PRAGMA user_version = {version}")
