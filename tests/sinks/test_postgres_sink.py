import json
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import trustme

from forebay.errors import BadSettings
from forebay.sinks.postgres.inserts import Inserter
from support.collector import forebay
from support.postgres import PASSWORD, Postgres
from support.servers import wait_until

AUTHORITY = trustme.CA()
TABLE = """
    CREATE TABLE events (
        id text, received_at timestamptz, source text, version text, meta jsonb, data jsonb {}
    )
"""


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    server = Postgres(tmp_path_factory.mktemp("postgres"))
    pem = AUTHORITY.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes()
    file = server.add_file("server.pem", pem)
    server.configure(ssl="on", ssl_cert_file=file, ssl_key_file=file)
    with server:
        yield server


@pytest.fixture
def url(postgres):
    return postgres.new_database()


def stored(postgres, url):
    return sorted((row["data"] for row in postgres.rows(url)), key=json.dumps)


def test_a_nul_between_two_plain_events_is_one_dead_letter_at_the_stop(postgres, url, serve):
    collector = serve("--to", url.replace("postgresql:", "postgres:"))
    events = [{"n": 1}, {"user": "ab\0c"}, {"n": 2}]
    assert collector.post("/events", events).status == 200
    collector.stop()

    assert stored(postgres, url) == [{"n": 1}, {"n": 2}]
    [letter] = collector.events("dead_letters")
    assert (letter["sink"], letter["event"]) == ("postgres", events[1])
    assert "\\u0000" in letter["reason"]
    assert postgres.rows(url, "dead_letters") == []
    assert PASSWORD not in collector.log


def test_a_flush_delivers_the_dead_letters_that_it_causes(url, serve):
    collector = serve("--to", url, "--flush-interval", "1h")
    collector.post("/events", {"\0": 1})
    result = forebay(
        "query", "SELECT count(*) FROM dead_letters", "--output", "csv", cwd=collector.folder
    )
    assert result.stdout.split()[-1:] == ["1"], result.stderr


def test_events_arrive_without_waiting_for_the_flush_interval(postgres, url, serve):
    collector = serve("--to", url, "--flush-interval", "1h")
    collector.post("/events", {"n": 1})
    assert wait_until(lambda: stored(postgres, url)) == [{"n": 1}]


def test_each_fault_of_an_event_spares_its_neighbours(postgres, url, delivery):
    run = delivery(url)
    good = [{"n": n, "text": "\\u0000 1e999999"} for n in range(600)]
    run.add(*good[:300], b'{"n":1e131072}', b'{"n":1e-16384}', {"a": "\\\0"}, *good[300:])
    run.add({"in": "meta"}, meta='{"a":"\\u0000"}')
    run.add({"in": "version"}, version="a\0b")
    run.add(b'{"n":1e400,"m":0.10000000000000000000001}')
    run.deliver()

    assert len(postgres.rows(url)) == 601
    exact = 'SELECT id FROM events WHERE data = \'{"n":1e400,"m":0.10000000000000000000001}\''
    assert len(postgres.query(url, exact)) == 1
    reasons = sorted(letter["reason"] for letter in run.dead_letters())
    assert len(reasons) == 5
    assert ["\\u0000" in reason for reason in reasons[:3]] == [True] * 3
    assert ["overflows" in reason for reason in reasons[3:]] == [True, True]


def test_only_the_numbers_that_postgres_refuses_are_dead_letters(postgres, url, delivery):
    exponents = [131070, 131071, 131072, 131074, -16381, -16382, -16383, -16384, 2**30, 10**30]
    numbers = [f"{m}e{e}" for m in ("0", "1", "-10", "0.01", "1.0") for e in exponents]
    refused = set()
    with psycopg.connect(url, autocommit=True) as db:
        for number in numbers:
            try:
                db.execute("SELECT %s::jsonb IS NULL", [number])
            except psycopg.DataError:
                refused.add(number)
    run = delivery(url)
    run.add(*[f'{{"text":"{number}","n":{number},"n":0}}'.encode() for number in numbers])
    run.deliver()
    assert {letter["event"]["text"] for letter in run.dead_letters()} == refused
    assert {event["text"] for event in stored(postgres, url)} == set(numbers) - refused


def test_a_json_column_is_not_held_to_the_limits_of_its_jsonb_neighbour(postgres, url, delivery):
    postgres.query(url, TABLE.replace("data jsonb", "data json").format(", UNIQUE (id)"))
    run = delivery(url)
    run.add({"a": "\0"})
    run.add({}, meta='{"a":"\\u0000"}')
    run.deliver()
    assert (stored(postgres, url), len(run.dead_letters())) == ([{"a": "\0"}], 1)


@pytest.mark.parametrize("key", ["id", "id, received_at"])
def test_an_id_past_the_window_is_skipped_and_counted_until_its_row_is_deleted(
    postgres, url, delivery, tmp_path, key
):
    postgres.query(url, TABLE.format(f", UNIQUE ({key})"))

    def send(number):
        run = delivery(url, folder=tmp_path / str(number))  # with an empty window
        run.add({"n": number}, keys=b"k" * 16)
        run.deliver()
        return stored(postgres, url), run.report("postgres").counts

    assert send(1) == ([{"n": 1}], {})
    assert send(2) == ([{"n": 1}], {"already_stored": 1})
    postgres.query(url, "DELETE FROM events")
    assert send(3) == ([{"n": 3}], {})


def test_a_crash_after_the_commit_neither_loses_nor_repeats_a_dead_letter(postgres, url, delivery):
    run = delivery(url)
    run.add({"n": 1}, {"a": "\0"}, b'{"n":1e999999}', {"n": 2})
    run.crash_before("finish_batch")
    run = delivery(url)
    run.deliver()
    assert (stored(postgres, url), len(run.dead_letters())) == ([{"n": 1}, {"n": 2}], 2)


def test_collectors_race_to_make_the_table_and_to_store_one_event(
    postgres, url, delivery, tmp_path
):
    def collect(number):
        run = delivery(url, folder=tmp_path / str(number))
        run.add({"shared": 1}, {"own": number}, keys=b"k" * 16 + bytes(16))
        run.deliver()
        failures = run.report("postgres").failures
        run.close()
        return failures, run.dead_letters()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(collect, range(4))) == [(0, [])] * 4
    assert stored(postgres, url) == [*({"own": n} for n in range(4)), {"shared": 1}]


def test_a_new_column_is_added_to_the_table(postgres, url, delivery):
    for number, columns in enumerate(["", 'n = "int64", Select = "string"', 'Select = "string"']):
        run = delivery(url, config=f"streams.events.columns = {{ {columns} }}")
        run.add({"n": number, "Select": "s"})
        run.deliver()
        run.close()
    rows = postgres.rows(url)
    assert [(row["n"], row["Select"]) for row in rows] == [(None, None), (1, "s"), (None, "s")]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("CREATE TABLE events (id int)", "not Forebay's"),
        (TABLE.format(""), "needs a unique index"),
        (TABLE.format(", UNIQUE (id), n boolean"), "is boolean, but must be bigint"),
        (TABLE.format(", UNIQUE (id), owner text NOT NULL"), "not-null"),
        (
            TABLE.format(", UNIQUE (received_at, id)") + "PARTITION BY RANGE (received_at)",
            "no partition",
        ),
    ],
)
def test_a_fault_of_the_table_makes_no_dead_letter(postgres, url, delivery, table, words):
    postgres.query(url, table)
    run = delivery(url, config='streams.events.columns = { n = "int64" }')
    run.add({"n": 1, "private": "hush"})
    assert "hush" not in run.error("postgres", words)
    postgres.query(url, "DROP TABLE events")
    run.deliver()
    assert (len(postgres.rows(url)), run.dead_letters()) == (1, [])


def test_a_check_finds_a_table_that_does_not_fit_and_makes_none(postgres, url, tmp_path):
    (tmp_path / "forebay.toml").write_text('streams.logs.columns = { n = "int64" }')
    postgres.query(url, TABLE.replace("events", "logs").format(", UNIQUE (id), n boolean"))
    result = forebay("check", "--to", url, cwd=tmp_path)
    assert (result.returncode, "is boolean, but must be bigint" in result.stdout) == (1, True)
    assert postgres.query(url, "SELECT FROM pg_tables WHERE tablename = 'events'") == []


def test_an_event_that_breaks_a_constraint_is_a_dead_letter(postgres, url, delivery):
    postgres.query(url, TABLE.format(", UNIQUE (id), n bigint UNIQUE CHECK (n > 0)"))
    run = delivery(url, config='streams.events.columns = { n = "int64" }')
    run.add({"n": 1}, {"n": -1}, {"n": 1}, {"n": 2})
    run.deliver()
    assert stored(postgres, url) == [{"n": 1}, {"n": 2}]
    assert [letter["event"] for letter in run.dead_letters()] == [{"n": -1}, {"n": 1}]


def test_a_partitioned_table_of_json_takes_what_jsonb_cannot(postgres, url, delivery):
    table = TABLE.replace("jsonb", "json").format(", PRIMARY KEY (id, received_at)")
    postgres.query(url, table + "PARTITION BY RANGE (received_at)")
    postgres.query(url, "CREATE TABLE rest PARTITION OF events DEFAULT")
    event = r'{"b":1e999999,"a":"\u0000","b":2}'
    run = delivery(url)
    run.add(event.encode())
    run.crash_before("finish_batch")
    run = delivery(url)
    run.deliver()
    assert postgres.query(url, "SELECT data::text FROM events") == [{"data": event}]
    assert run.dead_letters() == []


@pytest.mark.parametrize("others", [[], [rb'{"a":"\u0000"}']], ids=["copied", "searched"])
def test_a_retry_that_two_collectors_write_at_once_is_stored_once(
    postgres, url, delivery, monkeypatch, others
):
    def overtaken(inserter, rows, written):
        new, asked[0] = ask(inserter, rows, written), asked[0] + 1
        if asked[0] == 1 + len(others):  # the last time before the row is added
            copy = f"('{key.hex()}', '2025-07-01', '{{}}')"
            postgres.query(url, f"INSERT INTO events (id, received_at, data) VALUES {copy}")
        return new

    key, ask, asked = b"1" * 16, Inserter._not_stored, [0]
    monkeypatch.setattr(Inserter, "_not_stored", overtaken)
    postgres.query(url, TABLE.format(", PRIMARY KEY (id, received_at)"))
    run = delivery(url)
    run.add({}, *others, keys=key + b"2" * 16 * len(others))
    run.deliver()
    assert (len(postgres.rows(url)), len(run.dead_letters())) == (1, len(others))


def test_a_user_with_few_rights_and_an_awkward_password(postgres, url, delivery):
    password, user = "p/a@s?s:w#rd", url.rpartition("/")[2]
    postgres.query(url, f"CREATE USER {user} PASSWORD '{password}'")
    run = delivery(f"postgresql://{user}:{password}@{url.rpartition('@')[2]}")
    run.error("postgres", "may neither create tables nor insert")
    postgres.query(url, TABLE.format(", UNIQUE (id)"))
    postgres.query(url, f"GRANT INSERT, SELECT (id) ON events TO {user}")
    run.add({"n": 1})
    run.deliver()
    assert stored(postgres, url) == [{"n": 1}]


def test_a_wrong_password_is_named_but_not_shown(url, delivery, caplog):
    run = delivery(url.replace(PASSWORD, "wrong/hush"))
    run.error("postgres", "password authentication failed")
    assert "hush" not in repr(run.engine.report()) + caplog.text


def test_tls_a_schema_and_a_password_from_the_environment(
    postgres, url, delivery, tmp_path, monkeypatch
):
    postgres.query(url, "CREATE SCHEMA raw")
    monkeypatch.setenv("TEST_PASSWORD", PASSWORD)
    config = f"""
        [sinks.db]
        url = "{url.replace(":" + PASSWORD, "")}?sslmode=verify-full"
        options.password_env = "TEST_PASSWORD"
        options.sslrootcert = "{tmp_path}/ca.pem"
        options.options = "-c search_path=raw"
    """
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    run = delivery(config=config)
    run.add({"n": 1})
    run.error("db", "certificate verify failed")
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    run.deliver()
    assert postgres.query(url, "SELECT data FROM raw.events") == [{"data": {"n": 1}}]


def test_commits_are_synchronous_whatever_the_server_prefers(postgres, url, delivery):
    postgres.query(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = off")
    extra = ", UNIQUE (id), mode text DEFAULT current_setting('synchronous_commit')"
    postgres.query(url, TABLE.format(extra))
    run = delivery(url)
    run.add({})
    run.deliver()
    assert postgres.rows(url)[0]["mode"] == "on"


def test_an_idle_connection_is_used_again_and_replaced_unnoticed(postgres, url, delivery):
    ours = (
        "FROM pg_stat_activity WHERE application_name = 'forebay' AND datname = current_database()"
    )
    run = delivery(url)
    run.step_until(lambda: not any(feeder.busy for feeder in run.engine.feeders))
    for _ in range(3):
        run.add({})
        run.deliver()
    assert len(postgres.query(url, f"SELECT pg_terminate_backend(pid, 30000) {ours}")) == 1
    run.add({})
    run.deliver()
    assert (len(postgres.rows(url)), run.report("postgres").failures) == (4, 0)


@pytest.mark.parametrize("column", ["xmin", "n" * 64])
def test_a_column_that_postgres_cannot_have_stops_the_start(delivery, column):
    with pytest.raises(BadSettings, match=column):
        delivery("postgres://127.0.0.1:9/db", config=f'streams.events.columns.{column} = "int64"')
