"""SQL over a lake, with DuckDB. Each stream is a view."""

import contextlib
import dataclasses
import re
import tempfile
import uuid
import weakref
from collections import ChainMap
from collections.abc import Iterator
from datetime import date

import duckdb
import msgspec

from forebay.config.values import KIB
from forebay.errors import Failure
from forebay.lake.catalog import Files, StreamTable, find_tables
from forebay.lake.files.names import DataFile
from forebay.lake.progress import read_reports
from forebay.lake.stores.base import open_store
from forebay.query.filters import Scan, find_scans
from forebay.query.pruning import Pruner
from forebay.query.repeats import files_to_read, keyed_only, may_repeat, with_rivals
from forebay.query.sql import quote_text
from forebay.query.views import create_view, names_with_repeated_ids, select
from forebay.terminal import printable

_REQUESTS_AT_ONCE = 32
_SMALL_FILE_BYTES = 256 * KIB  # on average; opening one costs more than reading its ids
PROGRESS = "_progress"  # no stream's name starts so
_UNKNOWN_TABLE = re.compile(r"(Table with name .* does not exist!)\s+Did you mean .*")


def connect(lake: str) -> duckdb.DuckDBPyConnection:
    """A connection with a view of each stream, as the lake is now."""
    return connect_to(find_tables(lake))


def connect_to(
    tables: list[StreamTable], sql: str | None = None, raw: bool = False, lake: str | None = None
) -> duckdb.DuckDBPyConnection:
    """With `sql`, the views are good for that query alone. `raw` keeps repeated events.

    `lake` is the one whose progress the query may ask for.
    """
    database = open_database(tables)
    add_views(database, tables, sql, raw, lake)
    return database


def add_views(
    database: duckdb.DuckDBPyConnection,
    tables: list[StreamTable],
    sql: str | None,
    raw: bool = False,
    lake: str | None = None,
) -> list[str]:
    """Returns the URLs of the files that they read."""
    if lake and sql and PROGRESS in sql.lower():
        add_progress(database, lake)  # first, or the query could not be planned to skip files
    scans = find_scans(database, tables, sql) if sql else {}
    trials = database.cursor()  # an error there leaves the query's transaction alone
    urls: list[str] = []
    for table in tables:
        reads = scans.get(table.name, [])
        files = _files(trials, table, reads, raw)
        columns = {column for scan in reads for column in scan.columns} if reads else None
        table.check_layouts(table.columns if columns is None else columns)
        create_view(database, table, files, raw, columns)
        urls += (table.url(path) for paths in files.values() for path in paths)
    return urls


def _files(
    database: duckdb.DuckDBPyConnection, table: StreamTable, scans: list[Scan], raw: bool
) -> Files:
    def dates_received(files: Files) -> tuple[date, date]:
        days = ", ".join(f"coalesce({end}(received_at), now())::DATE" for end in ("min", "max"))
        rows = select(dataclasses.replace(table, columns={}), files, raw=True)
        [(first, last)] = database.execute(f"SELECT {days} FROM ({rows})").fetchall()
        return first, last

    if not scans:
        return table.files() if raw else with_rivals(table, table.files())
    pruner = Pruner(database, table, scans)
    if raw:
        return pruner.files(table.files(pruner.days))
    files = files_to_read(table, pruner.days, pruner.files, dates_received)
    keyed = {kind: paths for kind, paths in files.items() if may_repeat(kind)}
    sizes = [table.listed[table.url(path)].size or 0 for paths in keyed.values() for path in paths]
    if sum(sizes) >= len(sizes) * _SMALL_FILE_BYTES:
        return files
    # A view that removes repeats opens each file three times, and few small ones have any.
    names = names_with_repeated_ids(database, table, keyed)
    doubtful = {path for paths in keyed.values() for path in paths if DataFile(path).name in names}
    return keyed_only(files, pruner.files(files), doubtful)


def add_progress(database: duckdb.DuckDBPyConnection, lake: str) -> None:
    reports = quote_text(msgspec.json.encode(read_reports(open_store(lake))).decode())
    types = dict.fromkeys(["collector", "sink", "host"], "VARCHAR")
    types |= {"delivered_before": "TIMESTAMPTZ", "stopped": "BOOLEAN", "updated_at": "TIMESTAMPTZ"}
    types |= {"retired": "BOOLEAN", "number": "BIGINT"}
    rows = f"from_json({reports}, '{msgspec.json.encode([types]).decode()}')"
    database.execute(f"CREATE VIEW {PROGRESS} AS SELECT unnest({rows}, recursive := true)")


def open_database(tables: list[StreamTable]) -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            # Made only if a query spills. The default is in the current folder.
            "temp_directory": f"{tempfile.gettempdir()}/forebay-query-{uuid.uuid4().hex}",
        }
    )
    database.execute(
        "SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false;"
        "SET enable_external_file_cache = false"  # it would grow with the files that are read
    )
    # Upkeep leaves a folder's files in place while the store that listed them lives.
    weakref.finalize(database, list.clear, [table.store for table in tables])
    if remote := [table.store for table in tables if not table.store.is_local]:
        from forebay.query.store_files import StoreFiles

        database.register_filesystem(StoreFiles(remote, ChainMap(*(t.listed for t in tables))))
        database.execute(f"SET async_threads = {_REQUESTS_AT_ONCE}")
    return database


@contextlib.contextmanager
def plain_sql_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        # Less the quoted SQL, and the Python stack of the S3 reader.
        message = re.split(r"\n+(?:LINE \d+:|At:|Stack Trace:)", str(error))[0]
        message = re.sub(r"(?s).*\bFailure: ", "", message)
        # DuckDB's guess is no help: it knows only the streams that the SQL names.
        message = _UNKNOWN_TABLE.sub(r"\1 SHOW TABLES lists the streams.", message)
        raise Failure(printable(" ".join(message.split()))) from None
    except Failure as error:  # Spark's may quote an event too
        raise type(error)(printable(str(error))) from None
