"""Prints a query's rows as they come. DuckDB makes the text of each value."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TextIO

from duckdb import DuckDBPyConnection, DuckDBPyRelation, StatementType
from duckdb.sqltypes import DuckDBPyType
from rich.cells import cell_len

from forebay.query.json_rows import json_object, json_value, on_one_line, with_rfc_3339
from forebay.query.sql import quote_text
from forebay.terminal import printable, printable_json, printable_lines

VERBATIM_CSV = "verbatim csv"
_ROWS_AT_ONCE = 1000
_WIDEST_PADDING = 60
_TEXT_TYPES = ("varchar", "enum", "blob", "variant", "union")
_NUMBER_TYPES = ("int", "integer", "bignum", "float", "double", "decimal")
# What a spreadsheet would run. A plain negative number is left alone.
_FORMULA = r"'^(\s*[=+\-@]|[\t\r])'"
_NUMBER = r"'-\d+(\.\d+)?([eE][+-]?\d+)?'"


def show(database: DuckDBPyConnection, sql: str, output: str, out: TextIO) -> None:
    def run() -> None:
        result = database.sql(sql)
        if result is None:  # such as CREATE
            return
        if database.extract_statements(sql)[-1].type == StatementType.EXPLAIN:
            out.write(printable_lines("".join(f"{plan}\n" for _, plan in result.fetchall())))
        else:
            _WRITERS[output](database, result, out)

    _run_until_interrupted(database, run)


def _run_until_interrupted(database: DuckDBPyConnection, run: Callable[[], None]) -> None:
    """The main thread stays free for Ctrl-C, which a running query doesn't always notice."""
    in_use = threading.Lock()  # not a future: Ctrl-C can come before `submit` has returned one

    def run_unless_given_up() -> None:
        if in_use.acquire(blocking=False):
            try:
                run()
            finally:
                in_use.release()

    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(run_unless_given_up).result()
        finally:
            while not in_use.acquire(timeout=0.05):
                database.interrupt()


def is_number(kind: DuckDBPyType) -> bool:
    return kind.id.endswith(_NUMBER_TYPES)


def _write_table(database: DuckDBPyConnection, result: DuckDBPyRelation, out: TextIO) -> None:
    """The first rows set the widths. A later, longer value is shown whole."""
    right = list(map(is_number, result.types))
    names = list(map(printable, result.columns))
    texts = ", ".join(f"coalesce(#{n}::VARCHAR, 'NULL')" for n in range(1, len(names) + 1))
    pages = (
        [list(map(printable, row)) for row in page] for page in _pages(database, result, texts)
    )
    first = next(pages, [])
    widths = [
        min(_WIDEST_PADDING, max(map(cell_len, cells))) for cells in zip(names, *first, strict=True)
    ]

    def line(row: list[str]) -> str:
        cells = []
        for cell, width, is_number in zip(row, widths, right, strict=True):
            padding = " " * (width - (len(cell) if cell.isascii() else cell_len(cell)))
            cells.append(padding + cell if is_number else cell + padding)
        return "  ".join(cells).rstrip(" ") + "\n"

    out.write("".join(map(line, [names, ["-" * width for width in widths], *first])))
    for page in pages:
        out.write("".join(map(line, page)))


def _write_ndjson(database: DuckDBPyConnection, result: DuckDBPyRelation, out: TextIO) -> None:
    members = []
    for number, (name, kind) in enumerate(zip(result.columns, result.types, strict=True), 1):
        column = f"#{number}"
        value = json_value(column, kind)
        if str(kind) == "VARCHAR" and name in ("data", "meta"):
            is_object = f"starts_with({column}, '{{') AND json_valid({column})"
            value = f"CASE WHEN {is_object} THEN {on_one_line(column)} ELSE {value} END"
        members.append((name, value))
    for page in _pages(database, result, json_object(members)):
        out.write("".join([printable_json(_without_nan(line)) + "\n" for (line,) in page]))


def _without_nan(line: str) -> str:
    """JSON has no NaN or infinity, so they become strings, as they do in events."""
    if "NaN" not in line and "Infinity" not in line:
        return line
    from forebay.intake.events.text import mend

    return mend(line.encode(), "utf-8").decode()


def _write_csv(
    database: DuckDBPyConnection, result: DuckDBPyRelation, out: TextIO, escape: bool = True
) -> None:
    names = [_csv_cell(quote_text(name), "varchar", escape) for name in result.columns]
    cells = [
        _csv_cell(f"#{number}", kind.id, escape) for number, kind in enumerate(result.types, 1)
    ]
    [(header,)] = database.execute(f"SELECT {_csv_line(names)} || chr(10)").fetchall()
    for page in _pages(database, result, _csv_line(cells)):
        text = header + "".join([line + "\n" for (line,) in page])
        out.write(printable_lines(text) if out.isatty() else text)
        header = ""
    out.write(header)


def _csv_line(cells: list[str]) -> str:
    return "concat(" + ", ',', ".join(cells) + ")"


def _csv_cell(column: str, kind: str, escape: bool) -> str:
    text = f"{with_rfc_3339(column, kind)}::VARCHAR"
    if escape and kind in _TEXT_TYPES:
        risky = f"regexp_matches({text}, {_FORMULA}) AND NOT regexp_full_match({text}, {_NUMBER})"
        text = f"(CASE WHEN {risky} THEN '''' || {text} ELSE {text} END)"
    # Some spreadsheets split cells at a semicolon or a tab. Quotes tell an empty text from null.
    quoted = f"""'"' || replace({text}, '"', '""') || '"'"""
    return rf"""CASE WHEN regexp_matches({text}, '[",;\t\r\n]|^$') THEN {quoted} ELSE {text} END"""


def _pages(
    database: DuckDBPyConnection, result: DuckDBPyRelation, columns: str
) -> Iterator[list[tuple[str, ...]]]:
    # A relation's own iterator would first gather all rows in memory.
    database.execute(result.project(columns).sql_query())
    while page := database.fetchmany(_ROWS_AT_ONCE):
        yield page


_WRITERS: dict[str, Callable[[DuckDBPyConnection, DuckDBPyRelation, TextIO], None]] = {
    "table": _write_table,
    "ndjson": _write_ndjson,
    "csv": _write_csv,
    VERBATIM_CSV: partial(_write_csv, escape=False),
}
