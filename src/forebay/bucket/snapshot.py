"""A ledger's rows as bytes, at a cost that follows what is new, and not the backlog or the ids.

The small tables are saved whole. The others grow at one end and shrink at the other, so their
older rows are saved once, in pages. A page may outlive some of its rows, which a load drops again.
"""

import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any, TypeVar

import msgspec

from forebay.bucket.objects import Objects, side_by_side
from forebay.bucket.states import DamagedState, State, state_path
from forebay.config.values import KIB
from forebay.spool.ledger import Ledger

PAGE_BYTES = 256 * KIB
_PAGES_AT_ONCE = 16

_SMALL = "spool", "segments", "sinks", "cursors", "plans", "batches", "sqlite_sequence"
# By their first column. Only the rows with its highest value may still change.
_LARGE = {
    "cuts": "number",
    "tallies": "cut",
    "keys": "block",
    "import_keys": "block",
    "refusals": "number",
}

# Rows leave `refused` in any order, so its changes are saved in its place.
_REFUSALS = """
    CREATE TABLE refusals (number INTEGER PRIMARY KEY AUTOINCREMENT, key, sink, position, stands)
"""
_AFTER_A_LOAD = (
    """
    INSERT INTO refused SELECT key, sink, position
    FROM (SELECT *, max(number) FROM refusals GROUP BY key, sink) WHERE stands
    """,
    """
    CREATE TRIGGER on_refusal AFTER INSERT ON refused
    BEGIN INSERT INTO refusals VALUES (NULL, NEW.key, NEW.sink, NEW.position, true); END
    """,
    """
    CREATE TRIGGER on_resend AFTER DELETE ON refused
    BEGIN INSERT INTO refusals VALUES (NULL, OLD.key, OLD.sink, OLD.position, false); END
    """,
    # A cut that came back from a page may lie in a part of a log that is trimmed.
    "DELETE FROM cuts WHERE NOT EXISTS (SELECT 1 FROM tallies WHERE cut = number)",
    """
    UPDATE cuts SET oldest = later.oldest FROM (
        SELECT number, min(oldest) OVER (ORDER BY number DESC) AS oldest FROM cuts
    ) AS later WHERE cuts.number = later.number
    """,
)
_FORGET_REFUSALS = """
    DELETE FROM refusals WHERE number < coalesce((
        SELECT number FROM refusals WHERE position >= (SELECT min(position) FROM refused)
        ORDER BY number LIMIT 1
    ), number + 1)
"""

Row = tuple[Any, ...]
Content = TypeVar("Content")


class _Page(msgspec.Struct, array_like=True):
    name: str
    last: int  # the first column of its last row


class _Table(msgspec.Struct, array_like=True):
    rows: list[Row]  # those after its pages
    pages: list[_Page] = []
    first: int | None = None  # rows before this are gone


_encode = msgspec.msgpack.Encoder().encode


def check_whole(objects: Objects, state: State) -> None:
    """Raises DamagedState if its rows can't be read or a page is gone. It reads no page."""
    folder, tables = _pages_folder(state.ledger), _tables(objects, state)
    named = {page.name for table in tables.values() for page in table.pages}
    if named and (gone := named - {entry.name for entry in objects.listing(folder)}):
        raise DamagedState(f"{objects.url}/{folder}/{min(gone)} is gone")


class Snapshots:
    def __init__(self, objects: Objects, name: str, mounts: int, ledger: Ledger) -> None:
        """Takes an empty ledger, and how often the one of that name has been mounted."""
        self._objects = objects
        self._folder = _pages_folder(name)
        self._mounts = mounts
        self._ledger = ledger
        self._pages: dict[str, list[_Page]] = {table: [] for table in _LARGE}
        self._dropped: list[str] = []

    def load(self, state: State, got_on: Callable[[], None]) -> None:
        ledger, db = self._ledger, self._ledger.db
        tables = _tables(self._objects, state)
        with db.transaction("load"):
            db.execute(_REFUSALS)
            for name, table in tables.items():
                db.execute(f"DELETE FROM {name}")
                for start in range(0, len(table.pages), _PAGES_AT_ONCE):
                    for rows in side_by_side(self._get, table.pages[start:][:_PAGES_AT_ONCE]):
                        self._insert(name, [row for row in rows if row[0] >= table.first])
                    got_on()
                self._insert(name, table.rows)
            self._pages |= {name: tables[name].pages for name in _LARGE if name in tables}
            streams = {stream for (stream,) in db.execute("SELECT DISTINCT stream FROM tallies")}
            ledger.cursors.release(streams, 0, ledger.cuts.last())
            for statement in _AFTER_A_LOAD:
                db.execute(statement)
        # Those of this mount and of later ones may be about to be named.
        kept = {page.name for pages in self._pages.values() for page in pages}
        names = (entry.name for entry in self._objects.listing(self._folder))
        self._dropped = [n for n in names if n not in kept and int(n.split("-")[0]) < self._mounts]

    def take(self) -> bytes:
        """Puts any new pages."""
        db = self._ledger.db
        db.execute(_FORGET_REFUSALS)
        tables = {name: self._large(name, key) for name, key in _LARGE.items()}
        for name in _SMALL:
            tables[name] = _Table(db.execute(f"SELECT * FROM {name}").fetchall())
        return _encode(tables)

    def dropped_pages(self) -> list[str]:
        """Call it once the last snapshot is saved. Returns the paths that it has no need of."""
        dropped, self._dropped = self._dropped, []
        return [f"{self._folder}/{name}" for name in dropped]

    def _large(self, table: str, key: str) -> _Table:
        db, pages = self._ledger.db, self._pages[table]
        first = db.value(f"SELECT min({key}) FROM {table}")
        while pages and (first is None or pages[0].last < first):
            self._dropped.append(pages.pop(0).name)
        after, tail = pages[-1].last if pages else -1, list[Row]()
        rows = db.execute(f"SELECT * FROM {table} WHERE {key} > ? ORDER BY {key}", [after])
        full = _full_pages(rows, tail)
        try:
            while some := list(itertools.islice(full, _PAGES_AT_ONCE)):
                pages += side_by_side(self._put, some)
        finally:
            rows.close()
        return _Table(tail, pages, first)

    def _put(self, rows: list[Row]) -> _Page:
        page = _Page(f"{self._mounts}-{secrets.token_hex(6)}", rows[-1][0])
        self._objects.put(f"{self._folder}/{page.name}", _encode(rows))
        return page

    def _get(self, page: _Page) -> list[Row]:
        if not (found := self._objects.get(path := f"{self._folder}/{page.name}")):
            raise DamagedState(f"{self._objects.url}/{path} is gone")
        return _decode(found[0], list[Row], f"{self._objects.url}/{path}")

    def _insert(self, table: str, rows: list[Row]) -> None:
        if rows:
            places = ", ".join("?" * len(rows[0]))
            self._ledger.db.executemany(f"INSERT INTO {table} VALUES ({places})", rows)


def _pages_folder(ledger: str) -> str:
    return f"pages/{ledger}"


def _tables(objects: Objects, state: State) -> dict[str, _Table]:
    """A new ledger has none."""
    where = f"{objects.url}/{state_path(state.ledger)}"
    return _decode(state.body, dict[str, _Table], where) if state.body else {}


def _decode(content: bytes, kind: type[Content], where: str) -> Content:
    try:
        return msgspec.msgpack.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedState(f"{where} is damaged: {error}") from None


def _full_pages(rows: Iterable[Row], tail: list[Row]) -> Iterator[list[Row]]:
    """Leaves the rest in `tail`."""
    size = 0
    for _, group in itertools.groupby(rows, itemgetter(0)):
        if size >= PAGE_BYTES:
            yield tail.copy()
            tail.clear()
            size = 0
        tail += (some := list(group))
        size += len(_encode(some))
