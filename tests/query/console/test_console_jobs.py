"""The jobs of the console's query process, run in this one."""

import csv
import gc
import io
import json
import re
import shutil
from decimal import Decimal
from pathlib import Path

import duckdb
import pytest

from forebay.config import Settings
from forebay.config.sinks import SinkSettings
from forebay.config.streams import Stream
from forebay.errors import Failure
from forebay.lake.stores.base import open_store
from forebay.lake.tables.journal import last_number, record_path
from forebay.query.console import allowed, limits, sandbox
from forebay.query.console.process import run_job
from support import lakes
from support.lakes import table_of, write

COLUMNS = {"order": "string", "cart.total": "int64"}


def settings_of(lake, spool, **options):
    sinks = {"lake": SinkSettings(url=str(lake), **options)}
    return Settings(spool=str(spool), sinks=sinks, streams={"events": Stream(columns=COLUMNS)})


def run(settings, job, *arguments):
    result = run_job(f"forebay.query.console.{job}", settings, *arguments)
    if isinstance(result, Failure):
        raise result
    return result


def ask(settings, sql):
    return json.loads(run(settings, "answers:answer", sql, []))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    lake = folder / "a [lake]'s"
    events = [{"order": "a", "cart": {"total": 2**62}}, {"order": "b", "cart": {"total": 1}}]
    write(lake, table_of(events, ids=["1", "2"]), columns=COLUMNS, keyed=True)
    write(lake, table_of(events[:1], ids=["1"]), format="ndjson", keyed=True)
    write(lake, table_of([{"order": "c"}], "2025-07-20T01:00:00Z"), format="delta")
    [stored] = (lake / "events/date=2025-07-01").rglob("*.parquet")
    shutil.copy(stored, stored.with_name("_uncounted.parquet"))
    (folder / "private.csv").write_text("word\nhush\n")
    return folder


@pytest.fixture
def settings(folder):
    return settings_of(folder / "a [lake]'s", folder / "spool")


@pytest.mark.parametrize(
    "sql",
    [
        'SELECT id, "order", "cart.total" FROM Events ORDER BY 2; -- all',
        "SELECT count(*) FROM events WHERE date = '2025-07-01'",
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 3) FROM n",
        "SELECT key FROM events, json_each(data), range(1) ORDER BY ALL",
        "PIVOT (SELECT \"order\" AS o FROM events) ON o IN ('a', 'b')",
        "SELECT list_sum([1, 2]), nullif(1, 2), split_part('a b', ' ', 2) FROM events",
        "SELECT count(*) FROM Main.events UNION ALL SELECT 1 FROM events WHERE date > '2025-07-10'",
        "DESCRIBE events",
        "SHOW TABLES",
    ],
)
def test_the_answers_are_those_of_forebay_query(settings, sql):
    expected = lakes.rows(settings.sinks["lake"].url, sql, columns=COLUMNS)
    assert expected
    assert ask(settings, sql)["rows"] == [[v if v is None else str(v) for v in r] for r in expected]


def test_filters_skip_files(tmp_path):
    write(tmp_path, table_of([{}]))
    write(tmp_path, table_of([{}], "2025-07-20T01:00:00Z"))
    lakes.damage(tmp_path, "date=2025-07-01")
    settings = settings_of(tmp_path, tmp_path / "spool")
    assert ask(settings, "SELECT data FROM events WHERE date > '2025-07-10'")["rows"] == [["{}"]]
    assert ask(settings, "SELECT count(*) FROM _progress")["rows"] == [["0"]]


def test_the_examples_run_and_find_the_events(settings):
    events, *others = json.loads(run(settings, "tables:list_tables", []))["tables"]
    assert (events["name"], events["is_empty"]) == ("events", False)
    assert {"name": "cart.total", "sql": '"cart.total"', "type": "BIGINT"} in events["columns"]
    assert len(events["examples"]) == 6
    assert all(ask(settings, sql)["rows"] for sql in events["examples"].values())
    assert all(table["is_empty"] for table in others)
    assert ask(settings, others[-1]["examples"]["Dead letters by reason"])["rows"] == []


def test_a_stream_that_goes_to_no_lake_is_not_passed_off_as_empty(tmp_path):
    settings = settings_of(tmp_path / "lake", tmp_path / "spool", streams=["dead_letters"])
    settings.streams["dead_letters"] = Stream()
    [warning] = ask(settings, "SELECT count(*) FROM events")["warnings"]
    assert "writes the stream events to no lake" in warning


FILES = [
    "FROM '{folder}/private.csv'",
    "SELECT (SELECT content FROM read_text('{folder}/private.csv'))",
    "FROM glob('{folder}/*')",
    "FROM query('FROM read_csv(''{folder}/private.csv'')')",
    "FROM query_table('{folder}/private.csv')",
    """WITH "{folder}/private.csv" AS (FROM "{folder}/private.csv") FROM "{folder}/private.csv" """,
    "FROM events, histogram('{folder}/private.csv', word)",
    "DESCRIBE '{folder}/private.csv'",
]
OTHERS = [
    "SELECT current_setting('threads')",
    """SELECT ('threads')."CURRENT_SETTING"()""",
    "FROM events ORDER BY [system.main.current_setting(x) FOR x IN ['threads']]",
    "SHOW threads",
    "WITH threads AS (SELECT 1) FROM (SHOW threads)",
    "FROM duckdb_settings()",
    "FROM pg_settings",
    "WITH pg_settings AS (FROM pg_settings) FROM pg_settings",
    "WITH views AS (SELECT 1) FROM information_schema.views",
    "FROM duckdb_secrets()",
    "SELECT pg_get_viewdef(1)",
    "SELECT json_serialize_plan('SELECT 1')",
    "FROM json_execute_serialized_sql('{{}}')",
    "FROM enable_logging()",
    "SELECT write_log('a')",
    "PRAGMA version",
    "SET threads = 1",
    "CALL pragma_version()",
    "EXPLAIN ANALYZE SELECT 1",
    'FROM "main.events"',
    "WITH csv AS (SELECT 1) FROM main.csv",
    "LOAD json",
    "ATTACH '{folder}/new.db'",
    "COPY events TO '{folder}/new.csv'",
    "CREATE MACRO m() AS 1",
    "WITH a AS (DELETE FROM events RETURNING *) FROM a",
    "SELECT 1; SELECT 2",
    "SELECT 1) UNION (SELECT 2",
    "SELECT 1\0; SELECT 2",
]


@pytest.mark.parametrize("sql", FILES + OTHERS)
def test_the_allow_list_alone_refuses_all_but_reading_streams(folder, sql, parser):
    with pytest.raises(limits.BadQuery):
        allowed.check_query(parser, sql.format(folder=folder), ["events"])


@pytest.fixture(scope="module")
def parser():
    with duckdb.connect(config={"enable_external_access": False}) as database:
        yield database


def test_each_job_asks_the_allow_list(settings):
    for job, last in [("answer", []), ("download", "csv")]:
        with pytest.raises(limits.BadQuery, match="does not allow the function current_setting"):
            run(settings, f"answers:{job}", "SELECT current_setting('threads')", last)


def test_explain_shows_the_plan_of_an_allowed_query_only(settings):
    for explain in "-- why so slow?\nexplain", "EXPLAIN ANALYZE":
        rows = ask(settings, f"{explain} SELECT count(data) FROM events;")["rows"]
        assert any("aggregate" in line.lower() for [line] in rows)
    for sql in "DELETE FROM events", "FROM duckdb_settings()", "EXPLAIN SELECT 1":
        with pytest.raises(limits.BadQuery, match="the console"):
            ask(settings, f"EXPLAIN ANALYZE {sql}")


def test_columns_with_the_names_of_a_plan_are_no_plan(settings):
    sql = "SELECT 'a' AS explain_key, '=1' AS explain_value"
    text = run(settings, "answers:download", sql, "csv").decode("utf-8-sig")
    assert text == "explain_key,explain_value\na,'=1\n"


def test_each_function_that_a_query_may_call_has_been_judged(parser):
    """List a new one if it only computes from its arguments. If not, refuse it in allowed.py."""
    found = parser.execute(
        "SELECT lower(function_name) FROM duckdb_functions() "
        "WHERE function_type NOT IN ('table', 'table_macro', 'pragma')"
    ).fetchall()
    names = {name for (name,) in found if not re.match("(icu_)?collate_|is (not )?distinct", name)}
    judged = Path(__file__).with_name("harmless_functions.txt").read_text().split()
    assert names - allowed._refused_functions() - set(judged) == set()


def test_the_locks_alone_refuse_other_files(settings, folder, monkeypatch):
    [uncounted] = folder.rglob("_uncounted.parquet")
    path = str(uncounted).replace("'", "''").replace("[", "[[]")
    with sandbox.connect(settings, "FROM events") as (database, _):
        database.commit()
        for sql in [*FILES, f"FROM read_parquet('{path}')", "COPY events TO '{folder}/new.csv'"]:
            with pytest.raises(duckdb.Error, match="Permission Error"):
                database.cursor().execute(sql.format(folder=folder)).fetchall()
        with pytest.raises(duckdb.Error, match="locked"):
            database.execute("SET memory_limit = '9GB'")
    # Nor is a file opened while the query is planned, which is before that lock.
    monkeypatch.setattr(sandbox, "check_query", lambda *_: None)
    monkeypatch.setattr(sandbox, "add_views", None)
    with pytest.raises(limits.BadQuery, match="Permission Error"):
        ask(settings, FILES[0].format(folder=folder))


def test_an_error_shows_no_secret_of_a_sink(settings, monkeypatch):
    def fail(*_):
        raise Failure("the catalog refused hush-hush")

    monkeypatch.setattr(sandbox, "open_lakes", fail)
    settings.sinks["lake"] = SinkSettings(url="s3://a/b", options={"token": "hush-hush"})
    with pytest.raises(Failure, match=r"refused \*\*\*$"):
        ask(settings, "FROM events")


def test_values_stay_exact_and_text_stays_text(settings):
    sql = r"""SELECT 9007199254740993 AS n, 12345678901234567890.123456789 AS n,
        'nan'::DOUBLE AS nan, '\x00\xFF'::BLOB AS blob, {'a': [9007199254740993]} AS nested,
        TIMESTAMPTZ '2025-07-01 14:00:00.000001+02' AS at, '=1+é' AS "@text", NULL AS nothing"""
    texts = ["9007199254740993", "12345678901234567890.123456789", "nan", r"\x00\xFF"]
    texts += ["{'a': [9007199254740993]}", "2025-07-01T12:00:00.000001Z"]
    answer = ask(settings, sql)
    assert answer["rows"] == [[*texts, "=1+é", None]]
    assert [column["kind"] for column in answer["columns"]][2:6] == [
        "number",
        "text",
        "text",
        "time",
    ]

    text = run(settings, "answers:download", sql, "csv").decode("utf-8-sig")
    header, row = csv.reader(io.StringIO(text))
    assert (header[-2], row) == ("'@text", [*texts, "'=1+é", ""])

    [row] = json.loads(run(settings, "answers:download", sql, "json"), parse_float=Decimal)
    exact = [2**53 + 1, Decimal(texts[1]), "NaN", texts[3], {"a": [2**53 + 1]}, texts[5]]
    assert list(row.values()) == [*exact, "=1+é", None]
    assert json.loads(run(settings, "answers:download", "FROM range(0)", "json")) == []


def test_an_answer_says_that_it_is_cut_and_a_download_never_is(settings, monkeypatch):
    for sql, rows, is_cut in [
        ("FROM range(1000)", 1000, False),
        ("FROM range(10000000000)", 1000, True),
        ("SELECT repeat('x', 1_000_000) FROM range(5)", 4, True),
    ]:
        answer = ask(settings, sql)
        assert (len(answer["rows"]), answer["is_cut"]) == (rows, is_cut)
    assert len(json.loads(run(settings, "answers:download", "FROM range(2500)", "json"))) == 2500
    monkeypatch.setattr(limits, "DOWNLOAD_BYTES", 10_000)
    with pytest.raises(limits.BadQuery, match="the download is over"):
        run(settings, "answers:download", "FROM range(10000000000)", "csv")


def test_a_query_does_not_spill(settings, monkeypatch):
    monkeypatch.setattr(limits, "MEMORY_BYTES", 2**25)
    with pytest.raises(limits.BadQuery, match="needs over 32 MiB of memory"):
        ask(settings, "SELECT count(DISTINCT range) FROM range(5_000_000)")


def test_a_job_that_has_ended_keeps_no_file_from_upkeep(settings):
    def held():
        store = open_store(settings.sinks["lake"].url)
        return store.is_held(record_path("events", last_number(store, "events")))

    with sandbox.connect(settings, "FROM events"):
        assert held()
    failure = run_job(
        "forebay.query.console.answers:answer", settings, "SELECT error(id) FROM events", []
    )
    gc.collect()
    assert isinstance(failure, limits.BadQuery)
    assert not held()
