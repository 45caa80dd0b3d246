"""`forebay drain` waits for as long as delivery gets further, and no longer."""

import shutil
import socket
from pathlib import Path

import psycopg
import pytest
from deltalake import DeltaTable

from support.admin import metrics, status
from support.collector import forebay, read_lake
from support.minio import aws_environment
from support.servers import wait_until


def leave_behind(serve, requests, *arguments, **options):
    collector = serve("--processes", 1, *arguments, **options)
    collector.children("delivery")[0].suspend()
    for events in requests:
        assert collector.post("/events", events).status == 200
    collector.kill()


def test_a_locked_table_ends_it_and_a_slow_one_does_not(serve, postgres, tmp_path):
    url = postgres.new_database()
    collector = serve("--to", url)
    collector.post("/events", {})
    collector.stop()
    leave_behind(serve, [[{"text": "x" * 1000}] * 4000] * 10, "--to", url)
    drain = "drain", "--to", url, "--shutdown-timeout"

    with psycopg.connect(url) as holder:
        holder.execute("LOCK TABLE events")
        run = forebay(*drain, "2s", cwd=tmp_path)
    assert run.returncode == 1
    assert "40000 events are safe" in run.stderr and "lock" in run.stderr

    # Twelve seconds in all, a little at a time.
    slow = """
        CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('rows') % 400 = 0 THEN PERFORM pg_sleep(0.12); END IF; RETURN NEW;
        END $$;
        CREATE SEQUENCE rows;
        CREATE TRIGGER dawdle BEFORE INSERT ON events FOR EACH ROW EXECUTE FUNCTION dawdle()
    """
    postgres.query(url, slow)
    run = forebay(*drain, "6s", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert postgres.query(url, "SELECT count(*) FROM events") == [{"count": 40_001}]


def test_a_store_that_never_answers_ends_it(serve, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = aws_environment(f"http://127.0.0.1:{silent.getsockname()[1]}")
        leave_behind(serve, [[{}, {}]], "--to", "s3://bucket", env=env)
        arguments = "--to", "s3://bucket", "--shutdown-timeout", "2s"
        run = forebay("drain", *arguments, cwd=tmp_path, env=env)
    assert run.returncode == 1
    assert "lake lacks 2: it neither took events nor gave an error for 2 s" in run.stderr


def test_the_folder_above_a_spool_does_not_pass_for_an_empty_one(tmp_path):
    (tmp_path / "volume/spool/segments").mkdir(parents=True)
    run = forebay("drain", "--spool", "volume", cwd=tmp_path)
    assert (run.returncode, "there is no spool" in run.stderr) == (2, True)


def flip_a_byte(segment):
    segment.write_bytes(segment.read_bytes().replace(b'"middle"', b'"muddle"'))


@pytest.mark.parametrize(
    ("damage", "lost"),
    [(flip_a_byte, 2), (lambda s: s.write_bytes(s.read_bytes()[:-5]), 3), (Path.unlink, 6)],
    ids=["flipped", "cut short", "removed"],
)
def test_lost_events_fail_every_drain_and_stop_until_they_are_dealt_with(
    serve, tmp_path, damage, lost
):
    collector = serve("--flush-interval", "1h", "--processes", 1)
    for events in [{}], [{"in": "middle"}] * 2, [{}] * 3:
        collector.post("/events", events)
    wait_until(lambda: status(collector)["sinks"]["lake"]["backlog_events"] == 6)
    collector.kill()
    damage(*collector.spool.glob("segments/*.seg"))
    told = f"least {lost} acknowledged events were lost"
    run = forebay("drain", "--retire", cwd=tmp_path)
    assert (run.returncode, told in run.stderr) == (1, True), run.stderr
    assert len(collector.events()) == 6 - lost
    if damage is not flip_a_byte:
        return
    assert forebay("drain", cwd=tmp_path).returncode == 1  # as a Job's next try
    collector = serve("--processes", 1)
    assert told in status(collector)["problems"][0]
    assert metrics(collector)["forebay_spool_lost_events"] == lost
    collector.stop(expect=1)
    assert told in collector.log
    shutil.rmtree(collector.spool / "damaged")
    assert forebay("drain", "--retire", cwd=tmp_path).returncode == 0


def test_a_torn_write_is_no_loss_and_no_alarm(serve, tmp_path):
    leave_behind(serve, [[{}]])
    [segment] = tmp_path.glob("forebay-data/spool/segments/*.seg")
    segment.write_bytes((frame := segment.read_bytes()) + frame[:-5])
    collector = serve("--processes", 1)
    wait_until(lambda: status(collector)["spool"]["damaged_bytes"])
    assert status(collector)["problems"] == []
    assert metrics(collector)["forebay_spool_lost_events"] == 0
    collector.stop()


def test_a_disk_that_holds_the_only_dead_letters_is_not_retired(serve, postgres, tmp_path):
    (tmp_path / "schema.json").write_text('{"required": ["n"]}')
    to = "--to", postgres.new_database()
    collector = serve(*to, config='streams.events.schema = "schema.json"')
    collector.post("/events", {})
    collector.stop()
    run = forebay("drain", "--retire", *to, cwd=tmp_path)
    assert (run.returncode, "lake/dead_letters holds events" in run.stderr) == (1, True)
    shutil.move(collector.lake / "dead_letters", tmp_path / "kept")
    assert forebay("drain", "--retire", *to, cwd=tmp_path).returncode == 0


FILED = """
streams.clicks = { time_field = "at", columns = { n = "int64" } }
sinks.all = { url = "all", streams = ["events", "clicks"], format = "ndjson" }
sinks.some = { url = "some", streams = ["clicks"], where = { n = 2 } }
"""


@pytest.mark.parametrize(("flags", "ending"), [([], ".gz"), (["--format", "parquet"], ".parquet")])
def test_with_no_settings_file_it_files_events_as_the_collector_would(
    serve, tmp_path, flags, ending
):
    collector = serve(config=FILED)
    collector.children("delivery")[0].suspend()
    clicks = [{"n": n, "at": "2020-06-01T10:00:00Z"} for n in (1, 2)]
    assert collector.post("/events/clicks", clicks).status == 200
    collector.kill()
    (tmp_path / "forebay.toml").unlink()
    (tmp_path / "file").touch()
    mistyped = "--to", "all=file/all", "--to", "some=file/some", "--shutdown-timeout", "1s"
    assert forebay("drain", *mistyped, *flags, cwd=tmp_path).returncode == 1
    run = forebay("drain", "--to", "all=all", "--to", "some=some", *flags, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    [file] = tmp_path.glob("all/clicks/*/*/*")
    assert (file.parent.parent.name, file.suffix) == ("date=2020-06-01", ending)
    assert [row["n"] for row in read_lake(tmp_path / "some", "clicks")] == [2]


def test_its_settings_file_beats_what_the_collector_had(serve, tmp_path):
    leave_behind(serve, [{"at": "2020-06-01T10:00:00Z"}], config='streams.events.time_field = "at"')
    (tmp_path / "forebay.toml").write_text("")
    assert forebay("drain", cwd=tmp_path).returncode == 0
    [day] = tmp_path.glob("forebay-data/lake/events/date=*")
    assert day.name != "date=2020-06-01"


def test_a_lakes_url_stands_for_all_of_its_sinks(serve, tmp_path):
    config = """
    sinks.main = { url = "both", streams = ["events", "dead_letters"], format = "delta" }
    sinks.other = { url = "both", streams = ["clicks"] }
    streams.clicks = {}
    """
    collector = serve(config=config)
    collector.children("delivery")[0].suspend()
    assert (
        collector.post("/events", {}).status == collector.post("/events/clicks", {}).status == 200
    )
    collector.kill()
    (tmp_path / "forebay.toml").unlink()
    run = forebay("drain", "--to", "both", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert DeltaTable(tmp_path / "both/events").to_pyarrow_table().num_rows == 1
    assert len(read_lake(tmp_path / "both", "clicks")) == 1


def test_it_makes_no_table_outside_the_collectors_catalog(serve, tmp_path):
    config = f'sinks.lake = {{ url = "lake", options.uri = "sqlite:///{tmp_path}/catalog.db" }}'
    leave_behind(serve, [{}], config=config)
    (tmp_path / "forebay.toml").rename(tmp_path / "kept.toml")
    run = forebay("drain", "--to", "lake", "--shutdown-timeout", "3s", cwd=tmp_path)
    assert run.returncode == 1 and not (tmp_path / "lake/events/metadata").exists()
    assert forebay("drain", "--config", "kept.toml", cwd=tmp_path).returncode == 0
