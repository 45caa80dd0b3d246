import json
import random
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from forebay.config import load_settings
from forebay.config.streams import Stream
from forebay.errors import BadSettings
from forebay.lake.catalog import find_tables
from forebay.notes import Notes
from forebay.query.database import connect, connect_to
from forebay.rows.columns import with_columns
from support.collector import forebay
from support.lakes import EDGE_COLUMNS, EDGE_EVENTS, data_files, query, table_of, write
from support.servers import wait_until


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


@pytest.mark.parametrize(
    ("kind", "fitting", "misfits"),
    [
        ("string", {'"5"': "5", '""': "", r'"\u00e9"': "é"}, ["5", "true", "[]", "{}"]),
        (
            "int64",
            {"9007199254740993": 2**53 + 1, "-9223372036854775808": -(2**63)}
            | {"5.0": 5, "1e3": 1000, "-0.0": 0, "1.751375109E12": 1751375109000},
            [
                "1.5",
                "9007199254740993.0",
                "1e999",
                '"5"',
                "true",
                "9223372036854775808",
                "9" * 5000,
            ],
        ),
        (
            "float64",
            {"1.5": 1.5, "2": 2.0, "100000000000000000000": 1e20},
            ["9007199254740993", "1e999", '"NaN"', "false"],
        ),
        ("bool", {"true": True, "false": False}, ["1", '"true"']),
        (
            "timestamp",
            {
                '"2025-06-30T23:59:59.999999999Z"': utc(2025, 6, 30, 23, 59, 59, 999999),
                '"2025-07-01T01:30:00+02:00"': utc(2025, 6, 30, 23, 30),
                "1751371200": utc(2025, 7, 1, 12),
                "1751371200.25": utc(2025, 7, 1, 12, 0, 0, 250000),
                "1751371200123": utc(2025, 7, 1, 12, 0, 0, 123000),
                "1751371199999999999": utc(2025, 7, 1, 11, 59, 59, 999999),
            },
            ['"soon"', '"2025-02-30T00:00:00Z"', "1e19", "true"],
        ),
    ],
)
def test_a_misfit_is_null_counted_and_whole_in_data(kind, fitting, misfits):
    events = [f'{{"a":{{"b":{value}}}}}' for value in [*fitting, *misfits, "null"]]
    events += ["{}", '{"a":5}']
    notes = Notes()
    table = with_columns(table_of(events), {"a.b": kind}, notes)
    assert table["a.b"].to_pylist() == [*fitting.values(), *[None] * (len(misfits) + 3)]
    assert table["data"].to_pylist() == events
    assert notes.by_kind() == {"column_misfits": len(misfits)}


def test_an_empty_table_gets_its_columns():
    table = with_columns(table_of([]), EDGE_COLUMNS, Notes())
    assert table.column_names[6:] == list(EDGE_COLUMNS)


def random_events(seed):
    chance = random.Random(seed)
    for _ in range(2000):
        date = "{:04}-{:02}-{:02}".format(*map(chance.randint, (1890, 0, 0), (2110, 13, 32)))
        time = f"{date}T{chance.randint(0, 24):02}:30:00{chance.choice(['Z', '.1234567-09:30'])}"
        number = chance.choice([int, float])(chance.uniform(-1, 1) * 10 ** chance.randint(0, 25))
        number += chance.randint(0, 1)
        yield {"a": {"i": number, "b": {"f": number}}, "T": chance.choice([time, number])}


@pytest.mark.parametrize("format", ["parquet", "ndjson"])
def test_older_files_get_the_very_same_values(tmp_path, format):
    table = table_of([*EDGE_EVENTS, *random_events(8)])
    write(tmp_path, table, format=format)
    tables = find_tables(str(tmp_path), {"events": Stream(columns=EDGE_COLUMNS)}, sql="events")
    filled = connect_to(tables).sql("FROM events").to_arrow_table()
    written = with_columns(table, EDGE_COLUMNS, Notes())
    for name in EDGE_COLUMNS:
        pairs = zip(table["data"].to_pylist(), filled[name], written[name], strict=True)
        assert [data for data, a, b in pairs if a.cast(b.type) != b] == [], name
    # One value alone takes the extractor's quick paths.
    alone = [with_columns(table[n : n + 1], EDGE_COLUMNS, Notes()) for n in range(200)]
    assert pa.concat_tables(alone) == written[:200]


def test_columns_can_be_added_and_retyped(tmp_path):
    events = [{"n": 1, "late": "x"}, {"n": 1.5}]
    for columns in ({}, {"n": "int64"}, {"n": "float64", "late": "string"}):
        write(tmp_path, table_of(events), columns=columns)
    sql = "SELECT sum(n), count(*) FILTER (late = 'x') FROM events"
    assert connect(str(tmp_path)).sql(sql).fetchall() == [(7.5, 3)]


def test_a_collector_writes_real_columns_and_reports_misfits(serve, tmp_path):
    config = '[streams.events]\ncolumns = { ms = "int64", "app.version" = "string" }'
    collector = serve(config=config)
    collector.post("/events", [{"ms": 5, "app": {"version": "1.2"}}, {"ms": 1.5}])
    sql = 'SELECT ms, "app.version" AS v FROM events ORDER BY ms'
    assert query(sql, cwd=tmp_path) == [{"ms": 5, "v": "1.2"}, {"ms": None, "v": None}]
    [path] = data_files(collector.lake)
    schema = pq.read_schema(collector.lake / "events" / path)
    assert schema.names[6:] == ["ms", "app.version"]
    assert schema.types[6:] == [pa.int64(), pa.string()]
    status = collector.request("GET", "/status", port=collector.admin_port).body
    assert b'"column_misfits":1' in status.replace(b" ", b"")


def test_status_quotes_a_time_that_was_read_as_utc_and_the_log_only_counts_it(serve, tmp_path):
    collector = serve(config='streams.events.time_field = "at"')
    collector.post("/events", {"at": "2025-07-01 23:30"})
    assert query("SELECT date, hour FROM events", cwd=tmp_path) == [
        {"date": "2025-07-01", "hour": 23}
    ]
    wait_until(lambda: "2025-07-01 23:30" in forebay("status", cwd=tmp_path).stdout)
    assert "time_zone" in collector.log and "2025-07-01 23:30" not in collector.log


def test_ndjson_lines_hold_the_columns(tmp_path):
    event = {"s": 'a"\n\u2028', "a": {"i": 1, "b": {"f": 0.1}}, "T": 0}
    write(tmp_path, table_of([event]), format="ndjson-zstd", columns=EDGE_COLUMNS)
    line = json.loads(pa.input_stream(tmp_path / "events" / data_files(tmp_path)[0]).read())
    assert list(line.values())[5:] == [
        event,
        event["s"],
        1,
        0.1,
        None,
        "1970-01-01T00:00:00.000000Z",
    ]


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        ({"columns": {"Data": "string"}}, "built-in column data"),
        ({"columns": {"hour": "int64"}}, "built-in column hour"),
        ({"columns": {"orderId": "string", "orderid": "string"}}, "clashes with 'orderId'"),
        ({"columns": {"t": "string"}, "partition_by": ["T"]}, "clashes with 't'"),
        ({"partition_by": ["source"]}, "built-in column source"),
        ({"columns": {"a..b": "string"}}, "not a path"),
        ({"columns": {"x" * 64: "string"}}, "63 bytes"),
        ({"time_field": ""}, "not a path"),
    ],
)
def test_a_bad_name_is_refused(stream, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadSettings, match=cause):
        load_settings({"streams": {"events": stream}})
