"""The jobs of the SQL view. Each returns the body of a reply."""

import contextlib
import io
import re
from collections.abc import Iterator

import duckdb
import msgspec
from duckdb.sqltypes import DuckDBPyType

from forebay.config import Settings
from forebay.config.values import MIB
from forebay.query.console import limits
from forebay.query.console.sandbox import connect
from forebay.query.json_rows import with_rfc_3339
from forebay.query.results import is_number, show
from forebay.query.sql import quote_text, without_ending

_EXPLAIN = re.compile(r"(?:\s|--.*\n)*+(explain(?:\s+analy[sz]e)?)\b", re.IGNORECASE)


class Column(msgspec.Struct):
    name: str
    type: str
    kind: str  # "number", "time" or "text"


class Answer(msgspec.Struct):
    columns: list[Column]
    rows: list[msgspec.Raw]  # of texts and nulls, since JavaScript would round a number
    is_cut: bool
    warnings: list[str]


def answer(settings: Settings, sql: str, warnings: list[str]) -> bytes:
    """The first rows, as JSON."""
    with _prepared(settings, sql) as (database, sql, more_warnings):
        result = database.sql(sql)
        columns = list(map(_column, result.columns, result.types))
        texts = (f"{with_rfc_3339(f'#{n}', t.id)}::VARCHAR" for n, t in enumerate(result.types, 1))
        database.execute(result.limit(limits.SHOWN_ROWS + 1).project(", ".join(texts)).sql_query())
        rows: list[msgspec.Raw] = []
        room = limits.SHOWN_BYTES
        while (row := database.fetchone()) and len(rows) < limits.SHOWN_ROWS:
            if (room := room - len(text := msgspec.json.encode(row))) < 0:
                break
            rows.append(msgspec.Raw(text))
    return msgspec.json.encode(Answer(columns, rows, bool(row), warnings + more_warnings))


def download(settings: Settings, sql: str, output: str) -> bytes:
    """All rows, as "csv" or "json", or a refusal: a file that is cut would pass for the whole."""
    file = _BoundedText()
    with _prepared(settings, sql) as (database, sql, _):
        # A subquery renames the second column of one name, which a reader of JSON would drop.
        show(database, f"FROM (\n{sql}\n)", "csv" if output == "csv" else "ndjson", file)
    if output == "csv":
        return file.getvalue().encode("utf-8-sig")  # or Excel reads it in a local code page
    return b"[\n%b\n]\n" % file.getvalue().encode().rstrip(b"\n").replace(b"\n", b",\n")


@contextlib.contextmanager
def _prepared(
    settings: Settings, sql: str
) -> Iterator[tuple[duckdb.DuckDBPyConnection, str, list[str]]]:
    """The sandbox, the SELECT to run in it, and warnings. A plan is a row for each of its lines."""
    explain = _EXPLAIN.match(sql)
    if not (sql := without_ending(sql[explain.end() :] if explain else sql)):
        raise limits.BadQuery("the SQL is empty")
    with connect(settings, sql) as (database, warnings):
        if explain:
            plans = database.execute(f"{explain[1]} FROM (\n{sql}\n)").fetchall()
            text = quote_text("\n".join(plan.strip("\n") for _, plan in plans))
            sql = f"SELECT unnest(string_split({text}, chr(10))) AS plan"
        yield database, sql, warnings


def _column(name: str, sql_type: DuckDBPyType) -> Column:
    is_time = sql_type.id.startswith(("date", "timestamp"))
    kind = "number" if is_number(sql_type) else "time" if is_time else "text"
    return Column(name, str(sql_type), kind)


class _BoundedText(io.StringIO):
    _bytes = 0

    def write(self, text: str) -> int:
        self._bytes += len(text.encode())
        if self._bytes > limits.DOWNLOAD_BYTES:
            raise limits.past_limit(f"the download is over {limits.DOWNLOAD_BYTES // MIB} MiB")
        return super().write(text)
