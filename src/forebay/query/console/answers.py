"""The jobs of the SQL view. Each returns the body of a reply."""

import io

import msgspec
from duckdb.sqltypes import DuckDBPyType

from forebay.config import Settings
from forebay.config.values import MIB
from forebay.query.console import limits
from forebay.query.console.sandbox import connect
from forebay.query.json_rows import with_rfc_3339
from forebay.query.results import is_number, show
from forebay.query.sql import without_ending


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
    sql = _statement(sql)
    with connect(settings, sql) as (database, more_warnings):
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
    sql = _statement(sql)
    file = _BoundedText()
    with connect(settings, sql) as (database, _):
        # A subquery renames the second column of one name, which a reader of JSON would drop.
        show(database, f"FROM (\n{sql}\n)", "csv" if output == "csv" else "ndjson", file)
    if output == "csv":
        return file.getvalue().encode("utf-8-sig")  # or Excel reads it in a local code page
    return b"[\n%b\n]\n" % file.getvalue().encode().rstrip(b"\n").replace(b"\n", b",\n")


def _statement(sql: str) -> str:
    if not (sql := without_ending(sql)):
        raise limits.BadQuery("the SQL is empty")
    return sql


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
