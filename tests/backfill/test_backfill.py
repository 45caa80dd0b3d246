"""`forebay backfill`, in the test's process except where one must be killed."""

import asyncio
import json
import os
import signal
import subprocess
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner
from deltalake import DeltaTable

from forebay.backfill import checkpoint, reading, run, writing
from forebay.cli import main
from forebay.config.formats import FORMATS
from forebay.errors import Failure
from forebay.lake import progress
from forebay.lake.stores.base import open_store
from support import lakes
from support.collector import FOREBAY, environment, forebay, read_lake
from support.lakes import table_of
from support.receiver import Receiver
from support.servers import wait_until

ROWS = "SELECT id, epoch_us(received_at), source, version, meta, data FROM events ORDER BY ALL"
SPAN = "2025-07-01T12:00:00Z", "2025-07-01T12:00:00.000001Z", "2025-07-03T01:30:00Z"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(progress, "LAG_SECONDS", 0)
    for name in [name for name in os.environ if name.startswith("FOREBAY_")]:
        monkeypatch.delenv(name)
    settle()
    return tmp_path


@pytest.fixture
def small_steps(monkeypatch):
    """Many tables, batches and windows from few rows."""
    monkeypatch.setattr(reading, "TABLE_BYTES", 300)
    monkeypatch.setattr(run, "TABLE_BYTES", 1)
    monkeypatch.setattr(reading, "WINDOW_BYTES", 3000)
    monkeypatch.setenv("FOREBAY_FLUSH_SIZE", "1")


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


def settle(text=""):
    with open("forebay.toml", "w") as file:
        file.write(f'spool = "spool"\n[sinks.old]\nurl = "old"\n{text}')


def command(*arguments, status=0):
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def backfill(*arguments, status=0):
    return command("backfill", *arguments, status=status)


def fill(lake, each=10, **options):
    for step, time in enumerate(SPAN):
        events = [{"n": step * each + n, "kind": "ab"[n % 2]} for n in range(each)]
        lakes.write(lake, table_of(events, time, meta='{"ip":"::1"}', source="app"), **options)


def stored(lake):
    return lakes.rows(lake, ROWS, raw=True)


def test_a_sinks_where_is_heeded(folder, small_steps):
    fill(folder / "old")
    settle('[sinks.new]\nurl = "new"\nwhere = {n = [3, 4, 25], kind = "b"}')
    assert "2 events delivered; 28 were left out by the sink's where" in backfill("new")
    assert sorted(json.loads(row["data"])["n"] for row in read_lake(folder / "new")) == [3, 25]


@pytest.mark.parametrize(("source", "target"), list(zip(FORMATS, [*FORMATS][::-1], strict=True)))
def test_each_format_is_read_and_written_and_gets_only_what_it_lacks(folder, source, target):
    fill(folder / "old", format=source, columns={"n": "int64"})
    odd = '{"big": 1e999, "n":1, "n":2.50,"text":"\\u0000\\"ü"}'
    lakes.write(folder / "old", table_of([odd], version='a"b'), format=source)
    assert "21 events delivered" in backfill("./new", "--format", target, "--until", "2025-07-02")
    assert "10 events delivered; 21 were there already" in backfill("./new", "--format", target)
    assert "0 events delivered; 31 were there already" in backfill("./new", "--format", target)
    assert [row[:5] for row in stored(folder / "new")] == [r[:5] for r in stored(folder / "old")]
    assert len(lakes.data_files(folder / "new")) == 2
    assert odd in [row[5] for row in stored(folder / "new")]


def test_the_range_is_by_receipt_and_the_target_has_todays_columns_and_folders(folder):
    fill(folder / "old")
    lakes.write(folder / "old", table_of([{"n": -1, "at": "2020-01-01"}], SPAN[1]), time_field="at")
    settle('[streams.events]\ncolumns.n = "int64"\npartition_by = ["kind"]')
    backfill("./new", "--format", "delta", "--since", SPAN[1], "--until", SPAN[2])
    backfill("./new", "--since", SPAN[2])  # it stays a Delta table
    table = DeltaTable(folder / "new/events").to_pyarrow_table(engine="datafusion")
    assert sorted(table["n"].to_pylist()) == [-1, *range(10, 30)]
    assert any("hour=12/kind=a/" in path for path in lakes.data_files(folder / "new"))


def test_a_repeat_that_a_query_hides_is_not_sent(folder, receiver):
    for time in SPAN[:2]:
        lakes.write(folder / "old", table_of([{"n": 1}], time, ids=["a" * 32]), keyed=True)
    backfill(receiver.url())
    assert [row["id"] for row in receiver.rows()] == ["a" * 32]
    assert "--restart" in backfill(receiver.url())
    assert len(receiver.posts) == 1
    backfill(receiver.url(), "--restart")
    assert len(receiver.posts) == 2


def test_it_resumes_after_a_failure_and_a_compaction(folder, receiver, small_steps):
    fill(folder / "old")
    receiver.answer = lambda post: 401 if post.events[0]["n"] == 15 else None
    output = backfill(receiver.url(), status=1)
    assert "401" in output and "again to resume" in output and "/in" not in output
    assert 14 < len(receiver.numbers()) < 25
    before = lakes.data_files(folder / "old")
    command("compact")
    assert lakes.data_files(folder / "old") != before
    receiver.answer = lambda _: None
    assert "resuming" in backfill(receiver.url())
    assert sorted(receiver.numbers()) == list(range(30))


@pytest.mark.parametrize("format", ["parquet", "delta"])
def test_a_lake_gets_no_repeat_if_the_checkpoint_lags(folder, small_steps, monkeypatch, format):
    fill(folder / "old")
    save, saves = checkpoint.Checkpoint.save, iter(range(100))

    def dying(self, state):
        if next(saves) == 3:
            raise Failure("cut short")
        save(self, state)

    monkeypatch.setattr(checkpoint.Checkpoint, "save", dying)
    backfill("./new", "--format", format, status=1)
    command("compact", "--lake", "new")
    monkeypatch.setattr(reading, "TABLE_BYTES", 10_000)
    backfill("./new", "--format", format)
    assert stored(folder / "new") == stored(folder / "old")


def test_a_busy_sink_is_tried_again_but_not_for_ever(folder, receiver, monkeypatch):
    lakes.write(folder / "old", table_of([{"n": 1}]))
    receiver.answer = lambda _: 503 if len(receiver.posts) != 2 else None
    assert "1 events delivered" in backfill(receiver.url())
    monkeypatch.setattr(writing, "PATIENCE_SECONDS", 0)
    assert "503" in backfill(receiver.url(), "--restart", status=1)


def test_a_database_gets_typed_columns_and_no_repeat(folder, postgres):
    fill(folder / "old")
    lakes.write(folder / "old", table_of([{"n": 30, "text": "\0"}]))
    url = postgres.new_database()
    settle(f'[sinks.db]\nurl = "{url}"\n[streams.events]\ncolumns.n = "int64"')
    assert "1 were refused" in backfill("db", "--until", "2025-07-02")
    assert "10 events delivered; 20 were there already" in backfill("db")
    rows = postgres.rows(url, "events")
    assert sorted(row["n"] for row in rows) == list(range(30))
    assert {row["id"] for row in rows} < {row[0] for row in stored(folder / "old")}
    letter = json.loads(read_lake(folder / "old", "dead_letters")[0]["data"])
    assert (letter["sink"], letter["stream"], letter["event"]["n"]) == ("db", "events", 30)


def test_what_is_erased_redacted_or_expired_is_not_sent(folder, receiver):
    def recent(*events, days):
        return table_of(events, (datetime.now(UTC) - timedelta(days=days)).isoformat())

    lakes.write(folder / "old", recent({"user": "ann"}, days=1))
    command("erase", "--where", "user=ann", "--yes")
    # As from a backup that was put back.
    lakes.write(folder / "old", recent({"user": "ann"}, {"user": "bob", "card": "1"}, days=1))
    lakes.write(folder / "old", recent({"user": "cy"}, days=9))
    settle('[streams.events]\nretention = "7d"\nredact = ["card"]')
    output = backfill(receiver.url(), "--spool", "another")
    assert "1 events delivered; 1 are past the retention; 1 are erased" in output
    assert [row["data"] for row in receiver.rows()] == [{"user": "bob", "card": "[redacted]"}]


def test_an_erasure_reaches_a_slow_batch_that_is_under_way(folder, receiver):
    events = [{"n": n, "user": "ann" if n else "bob"} for n in range(2000)]
    lakes.write(folder / "old", table_of(events, ids=[f"a-{n:04}" for n in range(2000)]))
    settle(f'[sinks.crm]\nurl = "{receiver.url()}"\noptions.requests_per_second = 10')
    with subprocess.Popen([*FOREBAY, "backfill", "crm"], cwd=folder, env=environment()) as process:
        try:
            wait_until(lambda: receiver.posts, "the first request")
            assert "the receiver keeps" in command("erase", "--where", "user=ann", "--yes")
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert len(receiver.posts) < 1000


def test_only_rows_that_match_the_sinks_where_are_sent(folder, receiver, small_steps):
    fill(folder / "old")
    for name, url in ("crm", receiver.url()), ("new", "new"):
        settle(f'[sinks.{name}]\nurl = "{url}"\nwhere = {{ n = [3, 27] }}')
        assert "2 events delivered; 28 were left out" in backfill(name)
    assert sorted(receiver.numbers()) == [3, 27]
    assert len(stored(folder / "new")) == 2


def test_only_the_sinks_streams_are_sent_and_dead_letters_only_by_name(folder, receiver):
    for stream in "events", "logs", "dead_letters":
        lakes.write(folder / "old", table_of([{"n": stream}]), stream=stream)
    settle(f'[sinks.crm]\nurl = "{receiver.url()}"\nstreams = ["logs"]')
    backfill("crm")
    assert [post.events for post in receiver.posts] == [[{"n": "logs"}]]
    assert "does not take" in backfill("crm", "--stream", "events", status=2)
    backfill("./new")
    assert {path.name for path in (folder / "new").glob("[a-z]*")} == {"events", "logs"}
    assert "1 events delivered" in backfill("./new", "--stream", "dead_letters")


def test_rows_that_wait_in_a_spool_for_the_target_are_left_to_it(folder, delivery):
    fill(folder / "old")
    (folder / "new").write_text("in the way")
    collector = delivery("old=old", "new=new")
    collector.add({"n": "live"})
    collector.step_until(lambda: collector.report("old").delivered_events)
    collector.close()
    (folder / "new").unlink()
    assert "left to the collector" in backfill("./new")
    delivery("old=old", "new=new").deliver()
    assert stored(folder / "new") == stored(folder / "old")


def test_rows_that_another_collector_still_owes_are_left_to_it(folder):
    fill(folder / "old")
    reached = int(datetime.fromisoformat(SPAN[2]).timestamp()) * 10**6
    report = progress.Progress("far", "new", reached, False, False, 1)
    progress.publish_progress(open_store(str(folder / "new")), report)
    output = backfill("./new")
    assert "20 events delivered" in output and "--forget far" in output


def test_a_collector_that_is_behind_on_the_source_is_waited_for_or_named(folder, monkeypatch):
    def report(reached, stopped=False):
        micros = int(datetime.fromisoformat(reached).timestamp()) * 10**6
        far = progress.Progress("far", "old", micros, stopped, False, 1)
        progress.publish_progress(open_store(str(folder / "old")), far)

    def catch_up(_):
        fill(folder / "old", each=1)
        report(SPAN[2], stopped=True)

    fill(folder / "old")
    report(SPAN[2])
    with monkeypatch.context() as patch:
        patch.setattr("forebay.backfill.places._CATCH_UP_SECONDS", 0)
        assert "collector far" in backfill("./new", status=1)
    assert not (folder / "new").exists()
    assert "20 events delivered" in backfill("./new", "--until", SPAN[2])
    monkeypatch.setattr("forebay.backfill.places.sleep", catch_up)
    assert "13 events delivered" in backfill("./new")


def test_what_cannot_be_done_is_refused(folder):
    fill(folder / "old")
    assert "there is no sink 'crm'" in backfill("crm", status=2)
    assert "--lake" in backfill("old", status=2)
    assert "--lake" in backfill("./old", "--lake", "old", status=2)
    assert "before --until" in backfill("./new", "--since", SPAN[2], "--until", SPAN[0], status=2)
    assert "not a time" in backfill("./new", "--since", "yesterday", status=2)
    with checkpoint.alone(str(folder / "spool"), str(folder / "new"), "events"):
        assert "another backfill" in backfill("./new", status=1)
        settle('[sinks.raw]\nurl = "raw"\nformat = "ndjson"\nbare = true')
    assert "no ids" in backfill("raw", status=2)
    lakes.write(folder / "old", table_of([{}]), format="ndjson", bare=True)
    assert "1 bare events" in backfill("./new", status=1)
    assert "10 events delivered" in backfill("./new", "--since", "2025-07-01T13:00")


def test_killed_beside_a_collector_that_feeds_the_same_sinks(folder, receiver, serve):
    fill(folder / "old", each=100)
    settle(f'[sinks.new]\nurl = "new"\n[sinks.crm]\nurl = "{receiver.url()}"')
    collector = serve("--processes", 1, "--flush-interval", "1h")
    until = datetime.now(UTC).isoformat()
    assert collector.post("/events", [{"n": n} for n in range(300, 310)]).status == 200

    async def answer(post):
        if 150 <= post.events[0]["n"] < 300:
            held.append(post)
            await asyncio.Event().wait()
        return 422 if post.events[0]["n"] == 0 else None

    held, receiver.answer = [], answer
    arguments = "backfill", "crm", "--until", until
    with subprocess.Popen([*FOREBAY, *arguments], cwd=folder, env=environment()) as process:
        try:
            wait_until(lambda: len(held) == 16, "every request to hang")
        finally:
            process.send_signal(signal.SIGKILL)
    command("compact")
    receiver.answer = lambda post: 422 if post.events[0]["n"] == 0 else None
    assert "1 were refused" in command(*arguments)
    receiver.answer = lambda _: None
    command("replay")
    assert forebay("backfill", "new", cwd=folder).returncode == 0
    collector.stop()
    assert Counter(receiver.numbers()) == Counter(range(310))
    assert stored(folder / "new") == stored(folder / "old")


def test_a_minute_of_wide_rows_is_sorted_in_parts(folder, monkeypatch):
    monkeypatch.setattr(reading, "WINDOW_BYTES", 3000)
    for time in SPAN[:2]:
        lakes.write(folder / "old", table_of([{"text": "x" * 900}] * 5, time))
    sorted_at_once, tables = [], reading.Reader.tables

    def spy(*arguments):
        found = list(tables(*arguments))
        sorted_at_once.append(sum(map(len, found)))
        yield from found

    monkeypatch.setattr(reading.Reader, "tables", spy)
    assert "10 events delivered\n" in backfill("./new")
    assert stored(folder / "new") == stored(folder / "old")
    assert max(sorted_at_once) == 3
