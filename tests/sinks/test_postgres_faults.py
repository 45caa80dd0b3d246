"""Which errors cost a row, which hold up a stream, and which hold up the sink."""

import contextlib
import secrets
import signal
from functools import partial

import psycopg
import pytest

from forebay.admin.client import flush_collector
from forebay.config.load import load_settings
from forebay.errors import Failure, Reason
from forebay.sinks import open_sink
from forebay.sinks.columns import column_problem
from support.admin import status
from support.postgres import PASSWORD, USER, PgBouncer, Postgres

TABLE = """
    CREATE TABLE events (
        id text PRIMARY KEY, received_at timestamptz, source text, version text, meta jsonb,
        data jsonb, n bigint {}
    );
"""
COLUMNS = 'streams.events.columns = { n = "int64" }'


def trigger(body, when="BEFORE INSERT ON events FOR EACH ROW", kind=""):
    return f"""
        CREATE FUNCTION rule() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN {body}; RETURN NEW; END $$;
        CREATE {kind} TRIGGER rule {"AFTER" if kind else ""} {when} EXECUTE FUNCTION rule();
    """


@pytest.fixture
def url(postgres):
    postgres.query(postgres.url(), "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return postgres.url()


def numbers(postgres, url):
    return sorted(row["n"] for row in postgres.rows(url))


def check(url):
    with contextlib.closing(open_sink("postgres", load_settings({"to": [url]}))) as sink:
        sink.check()


KNOWN = "CREATE TABLE known (n bigint PRIMARY KEY); INSERT INTO known VALUES (1), (2);"
RULES = {
    "not-null": (TABLE.format("NOT NULL"), {}),
    'column "m"': (TABLE.format(", m int GENERATED ALWAYS AS (n) STORED NOT NULL"), {}),
    "foreign key": (KNOWN + TABLE.format("REFERENCES known"), {"n": 3}),
    "events_n_fkey": (KNOWN + TABLE.format("REFERENCES known INITIALLY DEFERRED"), {"n": 3}),
    "exclusion": (TABLE.format(", EXCLUDE USING hash (n WITH =)"), {"n": 1}),
    "no threes": (
        TABLE.format("") + trigger("IF NEW.n = 3 THEN RAISE 'no threes'; END IF"),
        {"n": 3},
    ),
    "assertion": (TABLE.format("") + trigger("ASSERT NEW.n < 3"), {"n": 3}),
    "U1234": (
        TABLE.format("") + trigger("IF NEW.n = 3 THEN RAISE SQLSTATE 'U1234'; END IF"),
        {"n": 3},
    ),
    "check_violation": (
        TABLE.format("")
        + trigger(
            "IF NEW.n = 3 THEN RAISE check_violation; END IF",
            "INSERT ON events INITIALLY DEFERRED FOR EACH ROW",
            "CONSTRAINT",
        ),
        {"n": 3},
    ),
    "ltree syntax": (
        "CREATE EXTENSION ltree;"
        + TABLE.format(", path ltree GENERATED ALWAYS AS (text2ltree(data->>'s')) STORED"),
        {"s": "a b"},
    ),
    "in tsquery": (TABLE.format("CHECK (numnode((data->>'s')::tsquery) < 9)"), {"s": "a &"}),
    "klingon": (
        TABLE.format("") + trigger("PERFORM (NEW.data->>'s')::regconfig"),
        {"s": "klingon"},
    ),
    **{
        code: (TABLE.format("") + trigger(f"IF NEW.n = 3 THEN RAISE {code}; END IF"), {"n": 3})
        for code in ("insufficient_privilege", "feature_not_supported", "internal_error")
    },
    "index row size": (
        TABLE.format("") + "CREATE INDEX ON events ((data->>'s'))",
        {"s": secrets.token_hex(2000)},
    ),
    "index row requires": (
        TABLE.format("") + "CREATE INDEX ON events ((data->>'s'))",
        {"s": secrets.token_hex(20_000)},
    ),
}


@pytest.mark.parametrize("words", RULES)
def test_a_rule_about_one_row_costs_that_row(postgres, url, delivery, words):
    table, event = RULES[words]
    postgres.query(url, table)
    run = delivery(url, config=COLUMNS)
    run.add({"n": 1}, event, {"n": 2})
    run.deliver()
    [letter] = run.dead_letters()
    assert (numbers(postgres, url), letter["event"]) == ([1, 2], event)
    assert words in letter["reason"]


def test_a_sink_that_refuses_every_event_of_a_stream_is_a_problem(postgres, url, serve):
    postgres.query(url, TABLE.format("") + trigger("IF NEW.n IS NULL THEN RAISE 'closed'; END IF"))
    collector = serve("--to", url, "--processes", 1, config=COLUMNS)

    def problems_after(*events):
        collector.post("/events", events)
        collector.post("/events/logs", {})
        flush_collector(collector.spool)
        return [f["what"] for f in status(collector)["findings"] if f["kind"] != "dead_letters"]

    assert problems_after({}, {}) == []
    [problem] = problems_after({}, {}, {})
    assert "Sink postgres has refused the last 5 events of the stream events" in problem
    assert problems_after({"n": 1}, *[{}] * 9) == []
    assert "made 2 dead letters" in collector.log and "closed" not in collector.log


@pytest.mark.parametrize("corrected", [COLUMNS, ""])
def test_a_wrong_column_type_holds_nothing_up_once_it_is_corrected(
    postgres, url, delivery, corrected
):
    postgres.query(url, TABLE.format(""))
    run = delivery(url, config=COLUMNS.replace("int64", "bool"))
    run.add({"n": 1})
    run.step_until(lambda: run.report("postgres").stuck_streams)
    run.close()
    run = delivery(url, config=corrected)
    run.step_until(lambda: run.is_done() or run.report("postgres").stuck_streams)
    assert numbers(postgres, url) == [1 if corrected else None]


def test_thousands_of_bad_rows_take_a_few_statements(postgres, url, delivery):
    postgres.query(url, KNOWN + TABLE.format("REFERENCES known"))
    errors = (postgres.folder / "server.log").read_text().count("ERROR")
    run = delivery(url, config=COLUMNS)
    run.add(*({"n": n % 5} for n in range(5000)))
    run.deliver()
    assert numbers(postgres, url) == [1] * 1000 + [2] * 1000
    assert sorted(letter["event"]["n"] for letter in run.dead_letters())[::1000] == [0, 3, 4]
    assert (postgres.folder / "server.log").read_text().count("ERROR") - errors < 5


def test_the_rows_beside_a_bad_one_are_as_copy_would_store_them(postgres, delivery):
    url = postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0")
    config = """[streams.events.columns]
        run = "int64"
        given = "float64"
        n = "bool"
        fields = "timestamp"
        "it's.100%" = "string"
    """
    good = {"run": -(2**63), "given": 0.1, "n": False, "fields": "0001-01-01T00:00:00.000001Z"}
    good["it's"] = {"100%": 'é \\N "$$" \n'}
    run = delivery(url, config=config)
    for neighbours in ([], [{"a": "スキャン"}]):
        run.add(good, *neighbours, version="", meta='{"a":1.10}')
        run.deliver()
    query = "SELECT (to_jsonb(events) - 'id' - 'received_at')::text AS row FROM events"
    first, second = postgres.query(url, query)
    assert first == second
    assert [letter["event"] for letter in run.dead_letters()] == [{"a": "スキャン"}]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (trigger("RAISE 'closed'", "BEFORE INSERT ON events FOR EACH STATEMENT"), "P0001"),
        (trigger("RAISE program_limit_exceeded USING MESSAGE = NEW.data"), "ProgramLimitExceeded"),
        (trigger("EXECUTE 'SELECT FROM ' || quote_ident(NEW.data::text)"), "UndefinedTable"),
        (trigger("PERFORM 'gone'::regclass"), "UndefinedTable"),
        (trigger("PERFORM nextval('gone'::text)"), "UndefinedTable"),
        (trigger("REFRESH MATERIALIZED VIEW gone"), "UndefinedTable"),
        (trigger("PERFORM NEW.gone"), "UndefinedColumn"),
        (trigger("PERFORM current_setting(NEW.data::text)"), "UndefinedObject"),
        (trigger("ASSERT NEW.n > 1; PERFORM gone()"), "UndefinedFunction"),
        # The first COPY stops at the bad row, so it is the search that meets these.
        (trigger("ASSERT NEW.n > 1; RAISE disk_full"), "DiskFull"),
        (trigger("ASSERT NEW.n > 1; RAISE program_limit_exceeded"), "ProgramLimitExceeded"),
        (
            "CREATE SEQUENCE s MAXVALUE 2; SELECT setval('s', 2);"
            "ALTER TABLE events ADD serial int DEFAULT nextval('s')",
            "reached maximum value",
        ),
    ],
)
def test_an_error_that_is_not_about_a_row_costs_none(postgres, url, delivery, table, words):
    postgres.query(url, TABLE.format("") + table)
    run = delivery(url, config=COLUMNS)
    run.add({"n": 1}, {"n": 2})
    assert '"n"' not in run.error("postgres", words)
    postgres.query(url, "DROP TABLE events")
    run.deliver()
    assert (numbers(postgres, url), run.dead_letters()) == ([1, 2], [])


def test_events_wait_while_wraparound_has_stopped_writes(tmp_path, delivery, monkeypatch):
    monkeypatch.setenv("PGOPTIONS", "-c post_auth_delay=0")
    with Postgres(tmp_path / "postgres", autovacuum_naptime=1) as postgres:
        url = postgres.url()
        postgres.query(url, TABLE.format(""))
        postgres.process.send_signal(signal.SIGINT)
        postgres.process.wait()
        postgres.use_up_transaction_ids()
        postgres.configure(post_auth_delay=600)  # holds up autovacuum, which would mend it
        postgres.start()
        run = delivery(url, config=COLUMNS)
        run.add({"n": 1}, {"n": 2, "large": secrets.token_hex(20_000)})
        run.step_until(lambda: run.report("postgres").failures > 2 or run.is_done())
        assert run.dead_letters() == []
        assert "wraparound" in run.report("postgres").last_error
        with pytest.raises(Failure, match="wraparound"):
            check(url)
        postgres.stop()
        postgres.configure(post_auth_delay=0)
        postgres.start()
        run.deliver()
        assert (numbers(postgres, url), run.dead_letters()) == ([1, 2], [])


@pytest.mark.parametrize("mode", ["transaction", "statement"])
def test_behind_pgbouncer_commits_are_synced_and_no_setting_leaks(
    postgres, delivery, tmp_path, mode
):
    url = postgres.new_database()
    postgres.query(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = off")
    extra = "CHECK (n >= 0), mode text DEFAULT current_setting('synchronous_commit')"
    postgres.query(url, TABLE.format(extra))
    asked = "SELECT current_setting('synchronous_commit'), current_setting('lock_timeout')"

    def settings_of_the_pool():
        with contextlib.ExitStack() as clients:
            connect = partial(psycopg.connect, bouncer.url(url), autocommit=mode == "statement")
            pool = [clients.enter_context(connect()) for _ in range(3)]
            return {db.execute(asked).fetchone() for db in pool}

    with PgBouncer(tmp_path / "bouncer", postgres, mode) as bouncer:
        assert settings_of_the_pool() == {("off", "0")}
        run = delivery(bouncer.url(url), config=COLUMNS)
        run.add({}, stream="logs")  # which has no table yet
        for n in range(8):
            run.add({"n": n}, *[{"n": -1}] * (n % 2))
            run.deliver()
        assert [row["mode"] for row in postgres.rows(url)] == ["on"] * 8
        assert settings_of_the_pool() == {("off", "0")}
    assert (len(run.dead_letters()), run.report("postgres").failures) == (4, 0)


def test_a_locked_or_foreign_table_holds_up_only_its_stream(postgres, url, delivery):
    postgres.query(url, TABLE.format("") + "CREATE TABLE theirs (a int)")
    run = delivery(url, config='stream = ["theirs", "free"]')
    with psycopg.connect(url) as other:
        other.execute("LOCK events")
        for stream in ("events", "theirs", "free"):
            run.add({}, stream=stream)
        run.step_until(lambda: len(run.report("postgres").stuck_streams) == 2)
        stuck = run.report("postgres").stuck_streams
        assert "holds a lock" in stuck["events"].error
        assert stuck["events"].reason == Reason.UNAVAILABLE
        assert "not Forebay's" in stuck["theirs"].error
        assert len(postgres.rows(url, "free")) == 1
        other.execute("DROP TABLE theirs")
    run.deliver()
    assert [len(postgres.rows(url, stream)) for stream in ("events", "theirs")] == [1, 1]


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        ("GRANT ALL ON events TO {0}; ALTER TABLE events ENABLE ROW LEVEL SECURITY", "row-level"),
        ("GRANT INSERT ON events TO {0}", r"needs INSERT and SELECT \(id\) on the table events"),
        ("GRANT CREATE ON SCHEMA public TO {0}", "needs INSERT"),
    ],
)
def test_a_check_names_a_missing_right(postgres, url, setup, words):
    user = f"user_{secrets.token_hex(4)}"
    postgres.query(url, f"CREATE USER {user} PASSWORD '{PASSWORD}';" + TABLE.format(""))
    postgres.query(url, f"GRANT USAGE ON SCHEMA public TO {user}; {setup.format(user)}")
    check(url)
    with pytest.raises(Failure, match=words) as raised:
        check(url.replace(USER, user))
    assert raised.value.reason == Reason.ACCESS_DENIED


def test_a_connection_that_fails_has_a_reason(postgres, url):
    for wrong, reason in {
        url.replace(PASSWORD, "wrong"): Reason.CREDENTIALS,
        postgres.url("timeout_ms"): Reason.NOT_FOUND,
        url.replace(f":{postgres.port}", ":9"): Reason.UNREACHABLE,
    }.items():
        with pytest.raises(Failure) as raised:
            check(wrong)
        assert raised.value.reason == reason


def test_only_postgres_refuses_a_column_name():
    sinks = {"db": {"url": "postgres://127.0.0.1:9/db", "streams": ["events"]}}
    settings = load_settings({"sinks": sinks})
    assert "system column" in column_problem(settings, "events", "xmin")
    assert "63 bytes" in column_problem(settings, "events", "é" * 32)
    assert column_problem(settings, "events", "XMIN") is None
    assert column_problem(settings, "logs", "xmin") is None
