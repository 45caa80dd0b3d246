"""The tables and columns that the SQL view lists, with example queries for each."""

import contextlib
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta

import duckdb
import msgspec

from forebay.config import Settings
from forebay.config.streams import DEAD_LETTERS, EVENTS
from forebay.lake.catalog import StreamTable, day_folder
from forebay.query.console.sandbox import own_lakes, without_a_lake
from forebay.query.sql import quote_name
from forebay.query.views import PARTITION_TYPES
from forebay.rows.types import TYPES


class Column(msgspec.Struct):
    name: str
    sql: str  # the name, in quotes if it needs them
    type: str


class Table(msgspec.Struct):
    name: str
    sql: str
    is_empty: bool
    columns: list[Column]
    examples: dict[str, str]  # by title


class _Names:
    def __init__(self) -> None:
        with duckdb.connect() as database:
            words = database.execute("FROM duckdb_keywords()").fetchall()
        self._reserved = {word for word, kind in words if kind != "unreserved"}

    def quote(self, name: str) -> str:
        is_plain = name.isascii() and name.isidentifier() and name.lower() not in self._reserved
        return name if is_plain else quote_name(name)


def list_tables(settings: Settings, warnings: list[str]) -> bytes:
    """As JSON. Those with events come first."""
    names = _Names()
    found = own_lakes(settings, None).tables
    tables = [_describe(table, names) for table in found]
    tables.sort(key=lambda t: (t.is_empty, t.name == DEAD_LETTERS, t.name != EVENTS, t.name))
    warnings = warnings + without_a_lake(settings, [t for t in found if t.name == EVENTS])
    lakes = [name for name, sink in settings.sinks.items() if sink.kind == "lake"]
    return msgspec.json.encode({"tables": tables, "lake_sinks": lakes, "warnings": warnings})


def _describe(table: StreamTable, names: _Names) -> Table:
    types = {name: TYPES[kind].duckdb for name, kind in table.all_columns.items()} | PARTITION_TYPES
    columns = [Column(name, names.quote(name), sql_type) for name, sql_type in types.items()]
    day = _latest_day(table)
    examples = _examples(table, names, day or datetime.now(UTC).date())
    return Table(table.name, names.quote(table.name), day is None, columns, examples)


def _latest_day(table: StreamTable) -> date | None:
    """None if it has no files. A client's clock may have put some in the future."""
    today = datetime.now(UTC).date()

    def latest(folders: Iterable[str]) -> list[str]:
        return sorted(folder for folder in folders if folder <= f"date={today}")[-1:]

    if not (files := table.files(latest) or table.files()):
        return None
    for folder in latest(day_folder(path) for paths in files.values() for path in paths):
        with contextlib.suppress(ValueError):
            return date.fromisoformat(folder.removeprefix("date="))
    return today


def _examples(table: StreamTable, names: _Names, day: date) -> dict[str, str]:
    """Each reads two days, so that it is quick on a large lake too."""
    since = max(day, date.min + timedelta(1)) - timedelta(1)
    rows = f"FROM {names.quote(table.name)}\nWHERE date >= '{since}'"

    def commonest(what: str) -> str:
        return f"SELECT {what}, count(*) AS events\n{rows}\nGROUP BY 1 ORDER BY 2 DESC LIMIT 20"

    hour = "date_trunc('hour', received_at) AS hour"
    examples = {
        "The latest events": f"SELECT *\n{rows}\nORDER BY received_at DESC LIMIT 100",
        "Events by hour": f"SELECT {hour}, count(*) AS events\n{rows}\nGROUP BY 1 ORDER BY 1",
        "Events by token": commonest("source"),
        "The fields in data": "SELECT field, count(*) AS events FROM (\n"
        f"SELECT unnest(json_keys(data)) AS field\n{rows}\n) GROUP BY ALL ORDER BY events DESC",
    }
    if table.name == DEAD_LETTERS:
        examples["Dead letters by reason"] = commonest("data->>'reason' AS reason")
    texts = [path for path, kind in table.columns.items() if kind in ("string", "label")]
    numbers = [path for path, kind in table.columns.items() if kind in ("int64", "float64")]
    for path in texts[:1]:
        examples[f"Events by {path}"] = commonest(names.quote(path))
    for path in numbers[:1]:
        total = f"sum({names.quote(path)}) AS total"
        examples[f"Total {path} by hour"] = f"SELECT {hour}, {total}\n{rows}\nGROUP BY 1 ORDER BY 1"
    return examples
