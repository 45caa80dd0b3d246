"""The console's dead letters: those in the lake and those that wait for it. Each job returns JSON.

Nothing is kept between jobs, so what is erased is gone at the next look.
"""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import duckdb
import msgspec
import pyarrow as pa

from forebay.config import Settings
from forebay.config.streams import DEAD_LETTERS
from forebay.errors import Failure
from forebay.lake.catalog import StreamTable
from forebay.query.console.sandbox import as_bad_query, open_limited
from forebay.query.console.stored import stored_table
from forebay.query.console.waiting import DELIVERY_IS_SILENT, read_waiting
from forebay.query.database import add_views, plain_sql_errors
from forebay.query.dead_letters import CAUSE, GROUP_ID, replayed_ids
from forebay.query.sql import quote_text
from forebay.rows.schema import SCHEMA
from forebay.spool.cuts import Waiting

_MOST_GROUPS = 100
_PAGE_LETTERS = 20
_PREVIEW_CHARACTERS = 200
_MOST_WAITING = 100_000
_NO_ID = "bare-"
_COLUMNS = "id, received_at, source, version, meta::VARCHAR AS meta, data::VARCHAR AS data"


class _Letters(NamedTuple):
    database: duckdb.DuckDBPyConnection  # with the view `letters`
    lake: str | None  # None if it can't be read
    warnings: list[str]


class Group(msgspec.Struct):
    id: str
    count: int
    replayed: int
    first: float  # epoch seconds
    last: float
    replayable: bool  # which takes an id
    stream: str | None = None
    stage: str | None = None
    sink: str | None = None
    reason: str | None = None


class Preview(msgspec.Struct):
    id: str
    micros: int  # when it was received
    replayed: bool
    preview: str | None


def groups(settings: Settings, waiting: Waiting | None, hours: int | None) -> bytes:
    """Those with the most left to replay come first."""
    with _open(settings, waiting, hours) as (database, lake, warnings):
        # Reasons are read afterwards, as a million different ones would not fit in memory.
        found = database.execute(f"""
            SELECT *, sum(count) OVER (), sum(replayed) OVER (), count(*) OVER () FROM (
                SELECT {GROUP_ID} AS group_id, count(*) AS count, count_if(replayed) AS replayed,
                    epoch(min(received_at)), epoch(max(received_at)) AS last,
                    NOT bool_and(starts_with(id, '{_NO_ID}')), any_value(id)
                FROM letters GROUP BY group_id
            ) ORDER BY count - replayed DESC, last DESC, group_id LIMIT {_MOST_GROUPS}
        """).fetchall()
        causes = database.execute(
            f"SELECT DISTINCT {GROUP_ID}, {CAUSE} FROM letters WHERE id IN (SELECT unnest(?))",
            [[row[6] for row in found] or [""]],
        ).fetchall()
    cause_of = dict(causes)
    count, replayed, all_groups = found[0][7:] if found else (0, 0, 0)
    return msgspec.json.encode(
        {
            "count": count,
            "replayed": replayed,
            "groups": [Group(*row[:6], *cause_of.get(row[0]) or ()) for row in found],
            "more_groups": all_groups - len(found),
            "lake": lake,
            "warnings": warnings,
        }
    )


def page(
    settings: Settings,
    waiting: Waiting | None,
    hours: int | None,
    group: str,
    after: tuple[int, str] | None,
) -> bytes:
    """A group's letters, newest first. `after` is the `micros` and `id` of the last one seen."""
    older = "(micros, id) < (?, ?)" if after else "true"
    with _open(settings, waiting, hours) as (database, *_):
        letters = database.execute(
            f"""SELECT id, epoch_us(received_at) AS micros, replayed, TRY(left(
                coalesce(data->>'event', data->>'text', data), {_PREVIEW_CHARACTERS})) AS preview
            FROM letters WHERE {GROUP_ID} = ? AND {older}
            ORDER BY micros DESC, id DESC LIMIT {_PAGE_LETTERS + 1}""",
            [group, *(after or ())],
        ).fetchall()
    shown = [Preview(*row) for row in letters[:_PAGE_LETTERS]]
    return msgspec.json.encode({"letters": shown, "more": len(letters) > len(shown)})


def letter(settings: Settings, waiting: Waiting | None, hours: int | None, id: str) -> bytes | None:
    """One row, whole. `data` and `meta` stay text, since a browser would round their numbers."""
    with _open(settings, waiting, hours) as (database, *_):
        names = ["id", "source", "version", "meta", "data"]
        sql = f"SELECT {', '.join(names)} FROM letters WHERE id = ? LIMIT 1"
        row = database.execute(sql, [id]).fetchone()
    return msgspec.json.encode(dict(zip(names, row, strict=True))) if row else None


@contextlib.contextmanager
def _open(settings: Settings, waiting: Waiting | None, hours: int | None) -> Iterator[_Letters]:
    """With `hours`, only those that are no older."""
    # The spool comes first, so that a letter that is delivered meanwhile is in one or both.
    in_spool, unread = read_waiting(settings, DEAD_LETTERS, waiting, _MOST_WAITING)
    warnings = [] if waiting else [DELIVERY_IS_SILENT]
    if unread:
        warnings.append(f"{unread:,} more are on their way to the lake, and may not be listed yet.")
    since = datetime.now(UTC) - timedelta(hours=hours) if hours else datetime.min
    with as_bad_query(), contextlib.ExitStack() as stack:
        try:
            table = stored_table(settings, DEAD_LETTERS)
            database = stack.enter_context(open_limited([table]))
            lake, in_lake = table.store.url, _add_lake(database, table, since)
        except Failure as failure:
            warnings.append(f"Only those in the spool are listed: {failure}.")
            database = stack.enter_context(open_limited([]))
            database.register("replayed", SCHEMA.empty_table())
            lake, in_lake = None, f"SELECT {_COLUMNS} FROM waiting LIMIT 0"
        database.register("waiting", in_spool)
        database.execute(f"""
            CREATE VIEW letters AS SELECT *, id IN (SELECT id FROM replayed) AS replayed FROM (
                FROM ({in_lake}) WHERE id NOT IN (SELECT id FROM waiting)
                UNION ALL SELECT {_COLUMNS} FROM waiting
            ) WHERE received_at >= {quote_text(since.isoformat())}""")
        yield _Letters(database, lake, warnings)


def _add_lake(database: duckdb.DuckDBPyConnection, table: StreamTable, since: datetime) -> str:
    """Returns the SQL for its rows, from that day or a little earlier."""
    days = "true" if table.has_event_time else f"date >= '{since.date()}'"
    # The rows of a `bare` lake have no id, and their time only in their folder's name.
    rows = f"""
        SELECT {_COLUMNS} FROM (
            SELECT * REPLACE (
                coalesce(id, '{_NO_ID}' || md5(data::VARCHAR)) AS id,
                coalesce(received_at, (date + to_hours(hour))::TIMESTAMPTZ) AS received_at
            ) FROM {DEAD_LETTERS} WHERE {days})"""
    with plain_sql_errors():
        add_views(database, [table], rows)
    notes = [pa.array(ids, pa.string()) for ids in replayed_ids(table.store)]
    database.register("replayed", pa.table({"id": pa.chunked_array(notes, pa.string())}))
    return rows
