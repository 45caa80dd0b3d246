"""Java is slow to start, so one test runs the command and one does all else in a single session."""

import json
import runpy
import shutil
from collections import Counter

import psutil
import pytest

from forebay.errors import Failure
from forebay.lake.catalog import find_tables
from forebay.query.spark.session import run, start_session
from forebay.query.spark.tables import read_stream
from support import meta_fields, recorded, times
from support.collector import forebay
from support.lakes import (
    EDGE_COLUMNS,
    EDGE_EVENTS,
    REPEATED_KEYS,
    check_recipe,
    damage,
    query,
    rows,
    table_of,
    write,
)
from support.programs import ROOT, need

SLOWEST = 600  # seconds: three JVMs get a small share of a machine that is busy with other tests
pytestmark = pytest.mark.timeout(SLOWEST)

TWO_EXECUTORS = "local-cluster[2,1,1024]"
QUICK_START = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)


def test_two_executors_give_duckdbs_answer(tmp_path):
    need("java")
    lake = tmp_path / "a [lake]"
    meta = '{"a":{"b":1.50,"data":2}}'
    write(lake, table_of(EDGE_EVENTS), columns=EDGE_COLUMNS)
    write(lake, table_of(EDGE_EVENTS, "2025-07-02T05:00:00Z"))
    for format in ("ndjson", "ndjson-zstd", "delta", "iceberg"):
        some = table_of(EDGE_EVENTS[::9], meta=meta, version="1")
        write(lake, some, format=format, columns=EDGE_COLUMNS, partition_by=["s"])
        write(lake, table_of([{"s": format}], ids=["retried"]), format=format, keyed=True)
    write(lake, table_of([{"s": "bare"}]), format="ndjson", bare=True)
    sql = "SELECT *, (SELECT count(*) FROM logs) AS logs FROM events"
    expected = query(sql, "--lake", lake, cwd=tmp_path)
    on_spark = ["--engine", "spark", "--master", TWO_EXECUTORS]
    environment = {"TZ": "Asia/Tokyo", "JAVA_TOOL_OPTIONS": QUICK_START}
    found = query(sql, "--lake", lake, *on_spark, cwd=tmp_path, env=environment, timeout=SLOWEST)
    assert len(found) == len(expected) > 2 * len(EDGE_EVENTS)
    for row in (*found, *expected):  # an event that repeats a key has its keys in another order
        row["data"] = json.dumps(row["data"], sort_keys=True)
    by_id = {row["id"]: row for row in found}
    assert [(row, by_id[row["id"]]) for row in expected if row != by_id[row["id"]]] == []


def check_times(spark, lake):
    stream = {"columns": {"t": "timestamp", "s": "string"}, "time_zone": "Europe/Berlin"}
    write(lake, table_of([*({"t": value} for value in times.ALL), *REPEATED_KEYS]))
    write(lake, table_of([{"s": "in a table"}]), format="iceberg", partition_by=["s"], **stream)
    events = read_stream(spark, str(lake), "events")
    found = events.selectExpr("id", "unix_micros(t)", "get_json_object(data, '$.s')").collect()
    assert sorted(map(tuple, found)) == sorted(rows(lake, "SELECT id, epoch_us(t), s FROM events"))


def check_huge_numbers(spark, lake):
    numbers = [f"{10**38 + 1}", f" -{10**60 + 1} ", f"{10**40}.5", f"{10**40}e-3", 2**130, 2**126]
    write(lake, table_of([f'{{"s":":{10**40}","f":{number}}}' for number in numbers]))
    write(lake, table_of([{}]), columns={"f": "float64"})
    found = read_stream(spark, str(lake), "events").select("id", "f").collect()
    assert sorted(map(tuple, found)) == sorted(rows(lake, "SELECT id, f FROM events"))


def check_recorded(spark, lake):
    write(lake, recorded.recorded_rows())
    write(lake, table_of([{"n": "stored"}]), **recorded.PLAN)
    events = read_stream(spark, str(lake), "events")
    names = "get_json_object(data, '$.n')", "request_country", "request_bot"
    found = events.selectExpr(*names, "unix_micros(timestamp)").collect()
    assert sorted(map(tuple, found)) == sorted(rows(lake, recorded.SQL))


def check_meta_fields(spark, lake):
    write(lake, meta_fields.table())
    write(lake, meta_fields.table(), columns=meta_fields.COLUMNS)
    events = read_stream(spark, str(lake), "events")
    found = events.selectExpr("`meta.type`", "unix_micros(`meta.time`)", "`meta.headers.n`")
    assert Counter(map(tuple, found.collect())) == Counter(2 * meta_fields.EXPECTED)


def check_repeats(spark, lake):
    def store(id, time, **stream):
        event = '{"ts": 1e9, "s": "},\\"s\\":"}'
        write(lake, table_of([event], f"2025-07-{time}:00Z", [id]), keyed=True, **stream)

    def found(condition):
        events = read_stream(spark, str(lake), "events").where(condition)
        return sorted(map(tuple, events.select("id", "date", "data").collect()))

    for id, time in (("a", "01T23:59"), ("a", "02T00:01"), ("b", "02T10:00"), ("a", "09T00:00")):
        store(id, time)
    damage(lake, "date=2025-07-09")
    assert [row[0] for row in found("date = '2025-07-02'")] == ["b"]
    shutil.rmtree(lake / "events/date=2025-07-09")
    store("b", "02T11:00", time_field="ts")
    store("c", "02T11:00", time_field="ts", format="ndjson", columns={"s": "string"})
    shutil.rmtree(lake / "_forebay")
    assert found("true") == rows(lake, "SELECT id, date, data FROM events ORDER BY id")


AZURE_KEY = "fs.azure.account.key.acme.dfs.core.windows.net"


def check_secret(spark):
    """Connectors get it, but neither `ps` nor the event log, which has the context's settings."""
    assert spark._jsparkSession.sessionState().newHadoopConf().get(AZURE_KEY) == "hush"
    assert "hush" not in str(psutil.Process(spark.sparkContext._gateway.proc.pid).cmdline())
    assert "hush" not in str(spark.sparkContext.getConf().getAll())


def test_jobs_recipes_skipping_and_errors(tmp_path, monkeypatch, capsys):
    need("java")
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", QUICK_START)
    monkeypatch.chdir(tmp_path)
    lake = tmp_path / "lake"
    for time, users in (("01T10:00", "ab"), ("01T10:20", "a"), ("02T11:00", "a")):
        write(lake, table_of([{"user": user} for user in users], f"2025-07-{time}:00Z"))
    with start_session("local[2]", tmp_path, {f"spark.hadoop.{AZURE_KEY}": "hush"}) as spark:
        check_secret(spark)
        runpy.run_path(str(ROOT / "examples/visits.py"))["main"]("lake")
        assert capsys.readouterr().out == '2 "a"\n1 "b"\n'
        check_recipe("Spark", tmp_path)
        check_times(spark, tmp_path / "times")
        check_huge_numbers(spark, tmp_path / "huge")
        check_recorded(spark, tmp_path / "recorded")
        check_meta_fields(spark, tmp_path / "meta")
        check_repeats(spark, tmp_path / "repeats")

        next(lake.glob("events/date=2025-07-02/*/*")).write_text("damaged")
        assert read_stream(spark, "lake", "events").where("date = '2025-07-01'").count() == 3
        tables = find_tables(str(lake), sql="events")
        for sql, cause in (("SELECT nope FROM events", "nope"), ("FROM events", "2025-07-02")):
            with pytest.raises(Failure, match=rf"\ASpark: .*{cause}.*\Z"):
                run(spark, tables, sql, False, tmp_path / "answer")


def test_a_missing_java_is_one_line(tmp_path):
    arguments = ["SELECT 1", "--engine", "spark", "--lake", "."]
    done = forebay("query", *arguments, cwd=tmp_path, env={"JAVA_HOME": str(tmp_path)})
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "Java 17" in done.stderr
