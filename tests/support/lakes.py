"""Writes a lake through the real sink, with no collector and with chosen times."""

import io
import itertools
import json
import re
import secrets
from datetime import date, datetime

import pyarrow as pa

from forebay.config import Settings
from forebay.config.sinks import SinkSettings
from forebay.config.streams import Stream
from forebay.lake.catalog import find_tables
from forebay.query.database import connect_to
from forebay.rows.schema import SCHEMA
from forebay.sinks import open_sink
from forebay.sinks.base import PLAN_VERSION, Batch, Plan, StreamPlan
from support.collector import forebay
from support.programs import ROOT

NOON = "2025-07-01T12:00:00Z"

_serials = itertools.count()


def table_of(events, received_at=NOON, ids=None, meta=None, version=None, source=None):
    """Text goes as it is, anything else as JSON."""
    rows = [
        {
            "id": ids[number] if ids else f"lane-{next(_serials)}",
            "received_at": datetime.fromisoformat(received_at),
            "source": source,
            "version": version,
            "meta": meta,
            "data": event if isinstance(event, str) else json.dumps(event),
        }
        for number, event in enumerate(events)
    ]
    return pa.Table.from_pylist(rows, SCHEMA)


def batch_of(
    *tables,
    stream="events",
    format="parquet",
    bare=False,
    cut=1,
    run=None,
    version=PLAN_VERSION,
    **stream_plan,
):
    times = [time for table in tables for time in table["received_at"].unique().to_pylist()]
    written_at = max(times, default=datetime.fromisoformat(NOON))
    plan = Plan(
        name=f"{written_at:%Y%m%dT%H%M%S}-{secrets.token_hex(12)}",
        first_cut=cut,
        last_cut=cut,
        events=sum(map(len, tables)),
        format=format,
        bare=bare,
        streams={stream: StreamPlan(**stream_plan)},
        run=run or secrets.token_hex(12),
        version=version,
    )
    return Batch(plan, [stream], lambda _: ((stream, table) for table in tables))


def lake_sink(lake, scratch=None):
    return open_sink("lake", Settings(spool=scratch, sinks={"lake": SinkSettings(url=str(lake))}))


def write(lake, *tables, **options):
    """Returns the sink's counts."""
    [written] = lake_sink(lake).write(batch_of(*tables, **options)).values()
    if written.failure:
        raise written.failure
    return written.notes.by_kind()


def data_files(lake, stream="events"):
    found = (lake / stream).glob("date=*/**/*.*")
    return sorted(str(path.relative_to(lake / stream)) for path in found if path.is_file())


def damage(lake, *folders):
    """A query that opens a file of these folders fails."""
    paths = [path for folder in folders for path in (lake / "events" / folder).rglob("2*.*")]
    assert paths
    for path in paths:
        path.write_bytes(b"not what its name says")


def rows(lake, sql, raw=False, **stream):
    """What `forebay query` gives under these settings for `events`, without its process."""
    tables = find_tables(str(lake), {"events": Stream(**stream)}, sql=sql)
    with connect_to(tables, sql, raw) as database:
        return database.sql(sql).fetchall()


def query(sql, *arguments, **options):
    """The rows that `forebay query` prints."""
    done = forebay("query", sql, "--output", "ndjson", *arguments, **options)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in io.StringIO(done.stdout)]


# JSON values at the edges of every column type.
_EDGE_TEXT = r"""
0 -0 5 -5 5.0 1.5 1e3 -1E-3 0.1234567890123456789012 1e999 1e-999 true false null [] [1] {} {"v":1}
9007199254740992 9007199254740993 9007199254740994 9223372036854775807 9223372036854775808
-9223372036854775808 -9223372036854775809 100000000000000000000 123456789012345678901234567890
1751371200 1751371200.1234565 1751371200123 99999999999 100000000000 -99999999999 1751371200123456
"" "5" "true" "soon" "NaN" "é\u00e9\ud83d\ude00" "a\u0000b" "a\"\\b\n" "2025-07-01" "1751371200"
"2025-06-30T23:59:59.999999999Z" "2025-07-01T01:30:00+02:00" "2025-07-01t01:30:00.5z"
"2025-07-01\u002001:30:00-17:59" "2025-07-01T01:30:00" "2025-07-01T01:30:00Z\n"
"2016-12-31T23:59:60Z" "2025-02-29T00:00:00Z" "2024-02-29T00:00:00Z" "1900-02-29T00:00:00Z"
"2000-02-29T00:00:00Z" "2025-04-31T00:00:00Z" "0001-01-01T00:00:00Z" "0001-01-01T00:00:00+01:00"
"0000-01-01T00:00:00Z" "9999-12-31T23:59:59.999999Z" "9999-12-31T23:59:59-01:00"
"1969-12-31T23:59:59.9999999Z"
"2025-07-01T01:30:00+23:59" 9007199254740991.0 9007199254740993.0 1.7513712e18 -0.0 1e19
"""
EDGE_VALUES = _EDGE_TEXT.split()
EDGE_COLUMNS = {
    "s": "string",
    "a.i": "int64",
    "a.b.f": "float64",
    r"x\.y z/*": "bool",
    "T": "timestamp",
}
# With their `s` and `a.i`.
REPEATED_KEYS = {
    '{"s":"first","a":{"i":1},"s":"last"}': ("last", 1),
    '{"s":"first","s":null,"a":{"i":1,"x":[1,2],"i":2}}': (None, 2),
    '{"a":{"i":1},"a":{"b":{"f":2,"f":3}}}': (None, None),
    '{"a":5, "a" : {"i":null,"i":3}}': (None, 3),
    r'{"s":"plain","\u0073":"escaped","S":"upper","t":1751371200}': ("escaped", None),
}
EDGE_EVENTS = [
    *(
        '{"s":V,"a":{"i":V,"b":{"f":V}},"x.y z/*":V,"T":V}'.replace("V", value)
        for value in EDGE_VALUES
    ),
    *(f'{{"a":{value}}}' for value in EDGE_VALUES),
    *REPEATED_KEYS,
    '{"other":{"s":"deeper"},"a":[{"i":1}], "s" : "spaced"}',
]


def check_recipe(engine, folder):
    """Runs the Python under a heading of the docs, on a lake whose settings kept changing."""
    lake = folder / "source=prod/forebay-data/lake"
    events = [{"type": "click", "n": 1, "_app": "a"}, {"type": "view", "n": "", "_app": "b"}]
    runs = [
        {"columns": {"n": "int64", "filename": "bool"}},
        {"columns": {"n": "string", "type": "string"}},
        {"columns": {"n": "timestamp"}, "partition_by": ["type"]},
        {"columns": {"n": "int64"}, "partition_by": ["n"]},  # "" is filed as __other__
        {"partition_by": ["_app"]},
        {"partition_by": ["_app"], "version": 1},
        {},
    ]
    for number, settings in enumerate(runs):
        received_at = f"2025-07-01T{number:02}:00:00Z"
        write(lake, table_of(events, received_at, source="app"), **settings)
    for day in "21":
        retried = table_of(events[:1], f"2025-07-0{day}T23:00:00Z", ["retried"], source="app")
        write(lake, retried, keyed=True)
    page = (ROOT / "docs/query.md").read_text()
    recipe = re.search(rf"### {engine}\n\n```python\n(.*?)```", page, re.S)[1]
    exec(recipe.replace("forebay-data/lake", str(lake)), names := {})
    day = date(2025, 7, 1)
    assert sorted(map(tuple, names["counts"])) == [
        (day, "app", "click", 8),
        (day, "app", "view", 7),
    ]
