"""A database for one query, which can open the files of its views and nothing else.

It is new for each query, so none can leave anything for the next.
"""

import contextlib
import glob
import json
from collections.abc import Iterable, Iterator

import duckdb

from forebay.config import Settings
from forebay.errors import Failure
from forebay.lake.catalog import StreamTable
from forebay.query.console import limits
from forebay.query.console.allowed import check_query
from forebay.query.console.stored import goes_to_a_lake
from forebay.query.database import (
    PROGRESS,
    add_progress,
    add_views,
    open_database,
    plain_sql_errors,
)
from forebay.query.lakes import Lakes, lost_layouts, open_lakes
from forebay.query.sql import quote_text
from forebay.query.views import create_empty


@contextlib.contextmanager
def connect(settings: Settings, sql: str) -> Iterator[tuple[duckdb.DuckDBPyConnection, list[str]]]:
    """Views that are good for this one SELECT, and warnings about its answer."""
    lake, tables = own_lakes(settings, sql)
    with as_bad_query():
        _rehearse(sql, lake, tables)
        with open_limited(tables) as database:
            lock(database, add_views(database, tables, sql, lake=lake))
            yield database, [*without_a_lake(settings, tables), *lost_layouts(tables)]


def own_lakes(settings: Settings, sql: str | None) -> Lakes:
    """The warnings of `open_lakes` are for a command whose settings may not be the collector's."""
    return open_lakes(settings, None, sql, lambda _: None)


def without_a_lake(settings: Settings, tables: list[StreamTable]) -> list[str]:
    """Warnings, as such a stream would seem to get no events."""
    return [
        f"this collector writes the stream {table.name} to no lake, and SQL reads only lakes"
        for table in tables
        if table.name in settings.streams and not goes_to_a_lake(settings, table.name)
    ]


def lock(database: duckdb.DuckDBPyConnection, files: Iterable[str]) -> None:
    """By file, not by folder: a stream's folder also holds replaced files, with erased rows."""
    paths = {form for url in files for form in (url, glob.escape(url))}
    database.execute(
        f"""SET allowed_paths = from_json({quote_text(json.dumps([*paths]))}, '["VARCHAR"]');
        SET enable_external_access = false;
        SET lock_configuration = true"""
    )


def _rehearse(sql: str, lake: str, tables: list[StreamTable]) -> None:
    """Binds the query where no file can be opened.

    The real database is locked only once the query's plan has chosen the files, and planning alone
    would open a file that the query names.
    """
    with open_limited([]) as database:
        lock(database, [])
        check_query(database, sql, [PROGRESS, *(table.name for table in tables)])
        if PROGRESS in sql.lower():
            add_progress(database, lake)
        for table in tables:
            create_empty(database, "VIEW", table)
        database.execute(f"DESCRIBE FROM (\n{sql}\n)").fetchall()


def open_limited(tables: list[StreamTable]) -> duckdb.DuckDBPyConnection:
    """It never spills: that would compete with the spool's disk, and leave events behind."""
    database = open_database(tables)
    database.execute(
        f"SET temp_directory = ''; SET threads = {limits.THREADS};"
        f"SET memory_limit = '{limits.MEMORY_BYTES * 3 // 4}B'"
    )
    return database


@contextlib.contextmanager
def as_bad_query() -> Iterator[None]:
    try:
        with plain_sql_errors():
            yield
    except Failure as failure:
        if str(failure).startswith("Out of Memory Error"):  # its advice is about settings
            raise limits.out_of_memory() from None
        raise limits.BadQuery(str(failure)) from None
