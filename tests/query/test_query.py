import csv
import io
import json
import signal
import subprocess
import threading

import duckdb
import pytest

from forebay.errors import Failure
from forebay.lake.catalog import find_tables
from forebay.query.database import connect
from forebay.query.results import show
from support.collector import FOREBAY, environment, forebay
from support.lakes import damage, data_files, query, rows, table_of, write
from support.servers import wait_until

FORMATS = ["parquet", "ndjson", "ndjson-zstd"]


@pytest.mark.parametrize("columns", [{}, {"note": "string", "n": "int64"}])
@pytest.mark.parametrize("format", FORMATS)
def test_events_read_back_as_they_were_sent(tmp_path, format, columns):
    events = [
        '{"props":{}}',
        '{"items":[],"note":null}',
        '{"note":5}',
        '{"orderId":"a","orderid":"b"}',
        '{"a": 1.10,"b":0.1234567890123456789012,"c":1E3,"data":{"x":1,"meta":"é\\u00e9"}}',
        '{"x":1,"note":"},\\"note\\":é","big":123456789012345678901234567890}',
    ]
    meta = '{"sdk":{"é":1.50,"data":2,"meta":3}}'
    for event in events:
        table = table_of([event], meta=meta, version='é,"meta":')
        write(tmp_path, table, format=format, columns=columns)
    found = rows(tmp_path, "SELECT data, meta, version, source, date::TEXT, hour FROM events")
    assert sorted(row[0] for row in found) == sorted(events)
    assert {(row[1].replace(" ", ""), *row[2:]) for row in found} == {
        (meta, 'é,"meta":', None, "2025-07-01", 12)
    }


def test_formats_mix_in_one_stream(tmp_path):
    lake = tmp_path / "it's [a]? source=lake"
    for number, format in enumerate(FORMATS):
        write(lake, table_of([{"n": number}]), format=format)
    write(lake, table_of([{"n": 3}]), format="ndjson", bare=True)
    sql = "SELECT data->>'n', epoch(received_at), source, meta FROM events ORDER BY 1"
    assert connect(str(lake)).sql(sql).fetchall() == [
        *((n, 1751371200, None, None) for n in "012"),
        ("3", None, None, None),
    ]


@pytest.mark.parametrize("format", ["parquet", "ndjson"])
@pytest.mark.parametrize(
    "condition",
    [
        "date = '2025-07-02' AND hour = 5",
        "date IN ('2025-07-02', '2030-01-01') AND hour BETWEEN 5 AND 6",
        "received_at >= '2025-07-02 05:00Z' AND received_at < '2025-07-02 07:00Z'",
        "received_at = '2025-07-02 05:30Z'",
        "received_at IN ('2025-07-02 05:30Z', '2030-01-01')",
        "day(date) = 2 AND hour NOT IN (4, 7)",
        "epoch(date) > 1751400000 AND epoch(date) < 1751500000 AND hour::FLOAT = 5",
        "date = '2025-07-02' AND hour * 1.5 BETWEEN 7.5 AND 8.0",
        "date::TEXT LIKE '%-02' AND CASE WHEN hour > 6 THEN 0 ELSE coalesce(hour, 0) END = 5",
        "received_at BETWEEN TIMESTAMP '2025-07-02 05:00' AND TIMESTAMP '2025-07-02 06:00'",
    ],
)
def test_a_filter_skips_partitions(tmp_path, format, condition):
    for time in ("01T05:30", "02T04:59", "02T05:30", "02T07:00", "03T05:30"):
        write(tmp_path, table_of([{}], f"2025-07-{time}:00Z"), format=format)
    damage(tmp_path, "date=2025-07-01", "date=2025-07-03", "date=2025-07-02/hour=04")
    damage(tmp_path, "date=2025-07-02/hour=07")
    assert rows(tmp_path, f"SELECT count(data) FROM events WHERE {condition}") == [(1,)]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*) FROM events WHERE NOT received_at > '2025-07-02'",
        "SELECT count(*) FROM events WHERE received_at > '2025-07-03' OR n = 1",
        "SELECT count(*) FROM events WHERE received_at <> '2025-07-02 05:30Z'",
        "SELECT count(*) FROM events WHERE received_at::DATE = '2025-07-02'",
        "SELECT count(*) FROM events WHERE (received_at > '2025-07-02') = false",
        "SELECT count(*) FROM events WHERE received_at > now() - INTERVAL 100 YEAR",
        "SELECT count(*), (SELECT count(*) FROM events) FROM events WHERE date = '2025-07-02'",
        "SELECT count(*) FROM (SELECT received_at + INTERVAL 1 DAY AS received_at FROM events)"
        " WHERE received_at > '2025-07-03'",
        "WITH e AS MATERIALIZED (FROM events) SELECT n FROM e WHERE date = '2025-07-01'"
        " UNION ALL SELECT n FROM e WHERE hour = 5 ORDER BY 1",
        "SELECT n FROM events ORDER BY received_at DESC, n LIMIT 2",
        "SELECT count(*) FROM events a LEFT JOIN events b ON a.n = b.n AND b.date = '2025-07-02'",
        "SELECT count(*) FROM events WHERE tenant IS NULL",
        "SELECT count(*) FROM events WHERE tenant <> 'a'",
        "SELECT count(*) FROM events WHERE tenant = '(tenant ' OR tenant = 'optional: '",
        "SELECT count(*) FROM events WHERE tenant IS DISTINCT FROM '5'",
        "SELECT count(*) FROM events WHERE length(tenant) > 100",
        "SELECT count(*) FROM events WHERE tenant = ''",
        "SET TimeZone = 'Asia/Tokyo'; SELECT count(*) FROM events WHERE received_at < '2025-07-02'",
    ],
)
def test_skipping_never_changes_an_answer(varied_lake, sql):
    whole = connect(str(varied_lake)).sql(sql).fetchall()
    assert whole and whole != [(0,)]
    assert rows(varied_lake, sql) == whole


@pytest.fixture(scope="module")
def varied_lake(tmp_path_factory):
    lake = tmp_path_factory.mktemp("varied")
    tenants = ["a", 5, "", "x" * 500, "(tenant ", "optional: ", None]
    events = [{"n": n, "tenant": t, "ts": "2025-01-01T00:00:00Z"} for n, t in enumerate(tenants)]
    columns = {"n": "int64", "tenant": "string"}
    for time in ("01T05:30", "02T05:30", "03T23:59"):
        table = table_of(events, f"2025-07-{time}:00Z")
        write(lake, table)
        write(lake, table, columns=columns, partition_by=["tenant"])
        write(lake, table, format="ndjson", time_field="ts")
    return lake


def test_a_filter_on_a_partition_field_skips_other_values(tmp_path):
    events = [{"app": {"name": name}} for name in ("a/b", "c", 7)]
    write(tmp_path, table_of(events), partition_by=["app.name"])
    damage(tmp_path, "date=2025-07-01/hour=12/app.name=c")
    sql = """SELECT "app.name" FROM events WHERE "app.name" IN ('a/b', '7') ORDER BY 1"""
    assert rows(tmp_path, sql) == [("7",), ("a/b",)]


@pytest.mark.parametrize("file", ["read_csv('{}') AS names", "'{}'"])
def test_a_join_with_a_file_skips_too(tmp_path, file):
    for day in "12":
        write(tmp_path, table_of([{"n": 1}], f"2025-07-0{day}T00:00:00Z"), columns={"n": "int64"})
    damage(tmp_path, "date=2025-07-01")
    (tmp_path / "names.csv").write_text("n,name\n1,one\n")
    joined = f"events JOIN {file.format(tmp_path / 'names.csv')} USING (n)"
    sql = f"SELECT names.name FROM {joined} WHERE received_at >= '2025-07-02'"
    assert rows(tmp_path, sql) == [("one",)]


def test_a_query_that_asks_for_the_progress_skips_files_too(tmp_path):
    for day in "12":
        write(tmp_path, table_of([{}], f"2025-07-0{day}T00:00:00Z"))
    damage(tmp_path, "date=2025-07-01")
    sql = """SELECT count(*) AS n, (SELECT count(*) FROM _progress) AS collectors
        FROM events WHERE received_at >= '2025-07-02'"""
    assert query(sql, "--lake", ".", cwd=tmp_path) == [{"n": 1, "collectors": 0}]


def test_only_named_streams_are_listed(tmp_path):
    write(tmp_path, table_of([{}]), stream="page-views")
    assert [t.name for t in find_tables(str(tmp_path), sql='FROM "Page-Views"')] == ["page-views"]
    assert rows(tmp_path, "SELECT count(*), max(date) FROM logs") == [(0, None)]
    assert ("page-views",) in rows(tmp_path, "SHOW TABLES")


def test_a_filter_on_another_column_skips_nothing(tmp_path):
    write(tmp_path, table_of([{"item": "(hour 1)"}]), columns={"item": "string"})
    assert rows(tmp_path, "SELECT count(*) FROM events WHERE item = '(hour 1)'") == [(1,)]


def test_events_without_a_client_id_are_only_scanned(tmp_path):
    write(tmp_path, table_of([{}]))
    [(_, plan)] = rows(tmp_path, "EXPLAIN (FORMAT json) SELECT data FROM events")
    assert "GROUP_BY" not in plan and "WINDOW" not in plan and "READ_PARQUET" in plan


def test_the_answer_includes_what_was_just_sent(serve, tmp_path):
    collector = serve("--flush-interval", "1h")
    collector.post("/events", b'{"n": 1.50}')
    done = forebay("query", "SELECT data, 1 AS one FROM events", "--output", "ndjson", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ('{"data":{"n": 1.50},"one":1}\n', "")


def test_a_sink_that_stays_behind_is_named(serve, tmp_path):
    (tmp_path / "blocked").touch()
    collector = serve("--to", "lake=good", "--to", "other=blocked")
    collector.post("/events", {})
    done = forebay("query", "SELECT count(*) FROM events", "--lake", "good", cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.split()[-1] == "1"
    assert "sink other lacks 1 events" in done.stderr


def test_a_lake_on_s3(serve, tmp_path, minio):
    url = f"s3://{minio.new_bucket()}/some/prefix"
    config = f'[sinks.lake]\nurl = "{url}"\n[streams.events]\npartition_by = ["t"]\n'
    for format in FORMATS:
        collector = serve("--format", format, env=minio.aws, config=config)
        collector.post("/events", [{"t": "a b/%é"}, {"t": "c"}])
        collector.stop()
    sql = "SELECT count(data) AS n FROM events WHERE t = 'a b/%é' AND date >= current_date - 1"
    assert query(sql, cwd=tmp_path, env=minio.aws) == [{"n": 3}]
    done = forebay("query", sql, cwd=tmp_path, env=minio.aws | {"AWS_SECRET_ACCESS_KEY": "wrong"})
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "403" in done.stderr


def test_text_stays_text(tmp_path):
    texts = ["\x1b[31m[bold]x\x9b\u202e", "=1+1", " @a", "-5", "-5+cmd", 'a,"b"\nc', ""]
    write(tmp_path, table_of([{"n": n, "t": text} for n, text in enumerate(texts)]))
    sql = "SELECT data->>'t' AS \"=t\", -1 AS n FROM events ORDER BY data->>'n'"
    table, ndjson, sheet = (
        forebay("query", sql, "--lake", ".", "--output", output, cwd=tmp_path).stdout
        for output in ("table", "ndjson", "csv")
    )
    assert (table + ndjson).replace("\n", "").isprintable()
    assert r"\u001b[31m[bold]x\u009b\u202e" in table
    assert [json.loads(line)["=t"] for line in ndjson.splitlines()] == texts
    cells = ["'=t", texts[0], "'=1+1", "' @a", "-5", "'-5+cmd", *texts[5:]]
    assert list(csv.reader(io.StringIO(sheet))) == [
        [cell, "-1" if number else "n"] for number, cell in enumerate(cells)
    ]
    plain = forebay("query", sql, "--lake", ".", "--output", "csv", "--verbatim", cwd=tmp_path)
    assert [row[0] for row in csv.reader(io.StringIO(plain.stdout))] == ["=t", *texts]


def test_ndjson_holds_every_type(tmp_path):
    sql = """SELECT 'nan'::DOUBLE AS a, 1.50 AS b, [1, NULL] AS c, '{"x":\n1}'::JSON AS d,
        TIMESTAMPTZ '2025-07-01 02:00+02' AS e, NULL AS f, 'text' AS data, sum(1) AS g"""
    assert query(sql, "--lake", ".", cwd=tmp_path) == [
        {"a": "NaN", "b": 1.5, "c": [1, None], "d": {"x": 1}, "e": "2025-07-01T00:00:00.000000Z"}
        | {"f": None, "data": "text", "g": 1}
    ]


def test_ndjson_is_json_whatever_is_computed(tmp_path):
    sql = """SELECT {'x': 'nan'::DOUBLE, 't': 'a "NaN'} AS a, ['-inf'::FLOAT] AS b,
        -0.5::DECIMAL(3, 3) AS c, 'infinity'::TIMESTAMPTZ AS d"""
    assert query(sql, "--lake", ".", cwd=tmp_path) == [
        {"a": {"x": "NaN", "t": 'a "NaN'}, "b": ["-Infinity"], "c": -0.5, "d": "infinity"}
    ]


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["SELEC 1"], 1, "syntax error"),
        (["SELECT nope FROM events"], 1, "nope"),
        (["FROM clicks"], 1, "clicks does not exist! SHOW TABLES"),
        (["SELECT (data->>'t')::INT FROM events"], 1, r"\u001b"),
        (["FROM events", "--lake", "nowhere"], 2, "no lake at"),
        (["FROM events", "--lake", "postgresql://u:secret@127.0.0.1/db"], 2, "is not a lake"),
    ],
)
def test_an_error_is_one_line(tmp_path, arguments, code, cause):
    write(tmp_path / "forebay-data/lake", table_of([{"t": "\x1b[2J"}]))
    done = forebay("query", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (code, "", 1)
    assert cause in done.stderr and "secret" not in done.stderr


def test_rows_stream_and_a_closed_pipe_ends_the_query(tmp_path):
    endless = ["query", "FROM range(1000000000000)", "--output", "csv", "--lake", "."]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*FOREBAY, *endless], cwd=tmp_path, env=environment(), **pipes) as run:
        assert [run.stdout.readline(), run.stdout.readline()] == [b"range\n", b"0\n"]
        run.stdout.close()
        assert run.stderr.read() == b""


def test_a_damaged_file_is_named(tmp_path):
    write(tmp_path, table_of([{}]))
    damage(tmp_path, "date=2025-07-01")
    done = forebay("query", "FROM events", "--lake", ".", cwd=tmp_path)
    assert done.returncode == 1 and data_files(tmp_path)[0] in done.stderr


@pytest.mark.parametrize("column", ["range", "max(hash(range))"])
def test_ctrl_c_ends_a_query(tmp_path, column):
    sql = f"COPY (SELECT 1) TO 'began.csv'; SELECT {column} FROM range(1e12::BIGINT)"
    with subprocess.Popen(
        [*FOREBAY, "query", sql, "--lake", "."],
        cwd=tmp_path,
        env=environment(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        try:
            wait_until((tmp_path / "began.csv").exists)
            run.send_signal(signal.SIGINT)
            assert run.wait(30) == 1 and b"Traceback" not in run.stderr.read()
        finally:
            run.kill()


def test_ctrl_c_ends_a_query_whose_thread_is_just_starting(monkeypatch, tmp_path):
    start, started, began = threading.Thread.start, [], tmp_path / "began.csv"

    def start_and_interrupt(thread):
        start(thread)
        started.append(thread)
        wait_until(began.exists)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    database = duckdb.connect()
    sql = f"COPY (SELECT 1) TO '{began}'; SELECT max(hash(range)) FROM range(1e12::BIGINT)"
    try:
        with pytest.raises(KeyboardInterrupt):
            show(database, sql, "table", io.StringIO())
        started[0].join(10)
        assert not started[0].is_alive()
    finally:
        database.interrupt()


def test_sql_as_people_save_it(tmp_path):
    sql = "\ufeff-- é;\r\nSELECT 'é;' AS a; -- the end\r\n/* ; */\r\n"
    done = forebay("query", "-", "--lake", ".", "--output", "csv", cwd=tmp_path, input=sql)
    assert (done.stdout, done.stderr) == ('a\n"é;"\n', "")


def test_the_settings_name_the_lake_and_no_secret_is_needed(tmp_path):
    write(tmp_path / "elsewhere", table_of([{}]))
    (tmp_path / "forebay.toml").write_text(
        'stream = ["clicks"]\nsinks.lake.url = "elsewhere"\ntokens.app.secret_env = "NOT_SET"'
    )
    sql = "SELECT count(*) AS n, (SELECT count(*) FROM clicks) AS clicks FROM events"
    assert query(sql, cwd=tmp_path) == [{"n": 1, "clicks": 0}]


def test_a_stream_whose_letter_case_changed_is_not_half_read(tmp_path):
    for stream in ("clicks", "Clicks", "events"):
        write(tmp_path, table_of([{}]), stream=stream)
    assert rows(tmp_path, "SELECT count(*) FROM events") == [(1,)]
    if (tmp_path / "clicks").samefile(tmp_path / "Clicks"):
        assert rows(tmp_path, "SELECT count(*) FROM clicks") == [(2,)]
    else:
        with pytest.raises(Failure, match="Clicks and clicks"):
            rows(tmp_path, "FROM clicks")
