"""Real collectors that share a spool on MinIO."""

import contextlib
import json
import os
import shutil
import signal

import pytest

from forebay.admin.client import open_tail
from forebay.admin.contact import read_contact
from support.checker import ACKNOWLEDGED, Checker
from support.collector import forebay, read_lake
from support.load import Load, send
from support.servers import wait_until
from support.slow_proxy import SlowProxy


class Bucket:
    def __init__(self, minio, serve, folder):
        self.name = minio.new_bucket()
        self.spool, self.lake = f"s3://{self.name}/spool", f"s3://{self.name}/lake"
        self._minio, self._serve, self._folder = minio, serve, folder

    def serve(self, name, *arguments, env=None, **options):
        return self._serve(
            *("--spool", self.spool, "--to", self.lake, "--processes", 1),
            *("--takeover-after", "1.5s", "--commit-interval", "20ms", *arguments),
            folder=self._folder / name,
            env=self._minio.aws | (env or {}),
            **options,
        )

    def run(self, *arguments, name="elsewhere"):
        (folder := self._folder / name).mkdir(exist_ok=True)
        return forebay(*arguments, "--spool", self.spool, cwd=folder, env=self._minio.aws)

    def sizes(self, folder):
        found = self._minio.client().list_objects_v2(Bucket=self.name, Prefix=f"spool/{folder}/")
        return [entry["Size"] for entry in found.get("Contents", [])]

    def rows(self, stream="events"):
        shutil.rmtree(copy := self._folder / "copy", ignore_errors=True)
        return read_lake(self._minio.download(self.name, copy) / "lake", stream)


@pytest.fixture
def bucket(minio, serve, tmp_path):
    return Bucket(minio, serve, tmp_path)


def status(collector):
    return collector.request("GET", "/status", port=collector.admin_port).json


def wipe(collector):
    shutil.rmtree(collector.folder / "forebay-data", ignore_errors=True)


def test_a_frozen_collector_is_replaced_and_wakes_and_a_killed_one_is_drained(bucket):
    checker, first, second = Checker(), bucket.serve("first"), bucket.serve("second")
    with Load(checker, first.port) as load:
        load.wait_for(100)
        wipe(first)
        load.wait_for(100)
        wait_until(lambda: len(status(second)["fleet"]) == 2, "the fleet in the status")
        os.killpg(first.process.pid, signal.SIGSTOP)
        acknowledged = checker.count()
        try:
            wait_until(lambda: "finished the work of" in second.log, "the takeover")
            assert len(bucket.rows()) >= acknowledged
        finally:
            os.killpg(first.process.pid, signal.SIGCONT)
        load.wait_for(100)
        second.stop()
        first.kill()
    wipe(first)
    assert bucket.run("complete", "now", "--lake", bucket.lake).returncode == 1
    refused = bucket.run("drain", "--to", f"other=s3://{bucket.name}/other")
    assert refused.returncode == 1 and f"the sink lake ({bucket.lake})" in refused.stderr
    drained = bucket.run("drain", "--to", bucket.lake)
    assert drained.returncode == 0, drained.stderr
    checker.verify(bucket.rows())
    assert not any(bucket.sizes("log")) and not bucket.sizes("open")
    assert bucket.run("complete", "now", "--lake", bucket.lake).stdout.startswith("yes")


def test_one_collector_through_an_outage_and_a_restart(bucket, minio):
    config = '[streams.events]\nid_field = "key"\nredact = ["secret"]\n'
    checker = Checker()
    with SlowProxy(minio.port, 0) as proxy:
        collector = bucket.serve("one", env={"AWS_ENDPOINT_URL": proxy.url}, config=config)
        assert send(collector.port, retried := checker.request(3)).status == 200
        assert not any("pyarrow" in m.path for m in collector.children("intake")[0].memory_maps())
        proxy.refused_share = 1
        assert send(collector.port, checker.request()).json["code"] == "outcome_unknown"
        assert send(collector.port, checker.request()).json["code"] == "bucket_failing"
        assert collector.get("/readyz").status == 503
        proxy.refused_share = 0
        wait_until(lambda: send(collector.port, checker.request()).status == 200, "the recovery")
        [contact] = collector.folder.rglob("admin.json")
        with contextlib.closing(open_tail(read_contact(contact.parent), [])) as lines:
            assert next(lines) == b"\n"
            send(collector.port, seen := checker.request())
            assert json.loads(next(filter(bytes.strip, lines)))["data"] == seen.event(0)
        (collector.folder / "forebay.toml").write_text(config + "[streams.more]\n")
        assert bucket.run("reload", name="one").returncode == 0
        assert "this collector's" in bucket.run("status", name="one").stdout
        counted = bucket.run("query", "SELECT count(*) AS n FROM events", name="one")
        assert str(checker.count(ACKNOWLEDGED)) in counted.stdout, counted.stderr
        collector.stop()
    # Another machine goes on with the same ledger and secret, so it knows the retry.
    collector = bucket.serve("another", config=config)
    assert send(collector.port, retried).status == 200
    collector.stop()
    checker.verify(bucket.rows())
    assert len(bucket.sizes("state")) == 1 and not any(bucket.sizes("log"))


def test_a_taker_counts_damage_and_goes_on_with_the_dead_ones_where_and_format(bucket, minio):
    config = f'[sinks.lake]\nurl = "{bucket.lake}"\n[sinks.some]\nurl = "{bucket.lake}-some"\n'
    collector = bucket.serve("one", config=config + "where = { n = [0, 2] }\n")
    for n in range(6):
        assert collector.post("/events", {"n": n, "user": f"user-{n}"}).status == 200
    store = minio.client()

    def paths(folder):
        found = store.list_objects_v2(Bucket=bucket.name, Prefix=f"spool/{folder}/")
        return [{"Bucket": bucket.name, "Key": entry["Key"]} for entry in found["Contents"]]

    def content(path):
        return store.get_object(**path)["Body"].read()

    wait_until(lambda: b'"events":6' in content(paths("state")[0]), "a save of the cuts")
    collector.kill()
    frames = paths("log")
    store.delete_object(**frames[1])
    store.put_object(**frames[3], Body=b"?" + content(frames[3]))
    store.delete_object(**frames[5])
    (collector.folder / "forebay.toml").write_text(config + "where = { n = 4 }\n")
    drained = bucket.run("drain", "--format", "ndjson", name="one")
    assert drained.returncode == 1 and "at least 3 acknowledged events" in drained.stderr
    assert [json.loads(row["data"])["n"] for row in bucket.rows()] == [0, 2, 4]
    some = read_lake(collector.folder.parent / "copy/lake-some")
    assert [json.loads(row["data"])["n"] for row in some] == [0, 2]
    assert not list(collector.folder.parent.glob("copy/**/*.ndjson.gz"))
    assert not any(bucket.sizes("log"))
    assert any(b"user-3" in content(path) for path in paths("damaged"))
    assert bucket.run("erase", "--where", "user=user-3", "--yes", name="one").returncode == 0
    assert not any(b"user-3" in content(path) for path in paths("damaged"))


def test_erase_has_a_killed_collectors_log_delivered(bucket):
    collector = bucket.serve("one")
    assert collector.post("/events", [{"user": "ann"}, {"user": "bob"}]).status == 200
    collector.kill()
    erased = bucket.run("erase", "--where", "user=ann", "--yes")
    assert f"{bucket.spool}: removed 1 event in the spool" in erased.stdout, erased.stderr
    assert erased.returncode == 0, erased.stderr
    assert [json.loads(row["data"]) for row in bucket.rows()] == [{"user": "bob"}]
    assert not any(bucket.sizes("log"))


@pytest.mark.parametrize("damage", ["rows", "page"])
def test_a_start_passes_over_a_ledger_that_it_could_not_load(bucket, minio, damage):
    first, client = bucket.serve("first"), minio.client()
    for n in range(4):  # so many ids fill a page
        events = [{"n": n}] * 5000
        assert first.post("/events", events, {"Idempotency-Key": str(n)}).status == 200
    first.stop()
    folder = "state" if damage == "rows" else "pages"
    entry = client.list_objects_v2(Bucket=bucket.name, Prefix=f"spool/{folder}/")["Contents"][0]
    place = {"Bucket": bucket.name, "Key": entry["Key"]}
    if damage == "rows":
        client.put_object(**place, Body=client.get_object(**place)["Body"].read()[:-9])
    else:
        client.delete_object(**place)

    second = bucket.serve("first")
    assert second.post("/events", {"n": 4}).status == 200
    second.stop()
    assert entry["Key"] in second.log and len(bucket.rows()) == 20_001


def test_a_damaged_state_holds_up_only_its_own_events(bucket, minio):
    checker, client = Checker(), minio.client()
    damaged = bucket.serve("damaged", "--takeover-after", "1h")
    assert send(damaged.port, checker.request(2)).status == 200
    damaged.kill()
    [entry] = client.list_objects_v2(Bucket=bucket.name, Prefix="spool/state/")["Contents"]
    place = {"Bucket": bucket.name, "Key": entry["Key"]}
    head, _, body = client.get_object(**place)["Body"].read().partition(b"\n")
    client.put_object(**place, Body=b"\xff" + head)

    dead = bucket.serve("dead")
    assert send(dead.port, checker.request(3)).status == 200
    dead.kill()
    taker = bucket.serve("taker")
    wait_until(lambda: "finished the work of" in taker.log, "the takeover")
    assert len(bucket.rows()) == 3
    [finding] = [found for found in status(taker)["findings"] if found["severity"] == "warning"]
    assert f"{entry['Key']} is damaged" in finding["what"]
    taker.stop()
    for command in ("drain", "--to"), ("check", "--to"), ("complete", "now", "--lake"):
        refused = bucket.run(*command, bucket.lake)
        assert refused.returncode and "is damaged" in refused.stdout + refused.stderr
        assert "--forget-sink" not in refused.stderr and "Traceback" not in refused.stderr

    restored = json.dumps(json.loads(head) | {"takeover_after": 1}).encode()
    client.put_object(**place, Body=restored + b"\n" + body)
    assert bucket.run("drain", "--to", bucket.lake).returncode == 0
    checker.verify(bucket.rows())


def test_check_reads_what_waits_in_the_logs(bucket, minio):
    collector, client = bucket.serve("one", "--takeover-after", "1h"), minio.client()
    collector.post("/events", {"n": "delivered"})
    assert bucket.run("complete", "now", name="one").stdout.startswith("yes")
    for n in range(4):
        assert collector.post("/events", {"n": n}).status == 200
    checked = bucket.run("check", "--to", bucket.lake)
    assert checked.returncode == 0 and "sound events in 1 logs" in checked.stdout, checked.stdout
    collector.kill()
    frames = client.list_objects_v2(Bucket=bucket.name, Prefix="spool/log/")["Contents"]
    place = {"Bucket": bucket.name, "Key": frames[-2]["Key"]}
    content = client.get_object(**place)["Body"].read()
    client.put_object(**place, Body=content[:-1] + bytes([content[-1] ^ 1]))
    checked = bucket.run("check", "--to", bucket.lake)
    assert checked.returncode == 1 and checked.stdout.count("fail their checksum") == 1
    assert f"{len(content)} bytes at offset {int(place['Key'][-16:], 16)} " in checked.stdout


def test_a_drain_with_no_settings_file_files_events_as_their_collector_would(bucket, tmp_path):
    config = '[streams.clicks]\ntime_field = "at"\ncolumns = { n = "int64" }\n'
    config += '[sinks.some]\nurl = "../some"\nstreams = ["events"]\n'
    collector = bucket.serve("one", config=config)
    assert collector.post("/events/clicks", {"n": 1, "at": "2020-06-01T10:00:00Z"}).status == 200
    collector.kill()
    assert bucket.run("drain", "--to", bucket.lake, "--to", "some=../some").returncode == 0
    assert not read_lake(tmp_path / "some", "clicks")
    assert [row["n"] for row in bucket.rows("clicks")] == [1]
    assert [day.name for day in tmp_path.glob("copy/lake/clicks/date=*")] == ["date=2020-06-01"]


def test_the_lake_alone_leads_complete_to_a_collector_that_is_back(bucket, minio, tmp_path):
    def complete():
        arguments = "complete", "now", "--lake", lake
        return forebay(*arguments, cwd=tmp_path, env=minio.aws | environment).stdout.split()[0]

    environment, config = {}, f'sinks.near.url = "{(lake := tmp_path / "near")}"\n'
    bucket.serve("one", config=config).stop()
    assert complete() == "yes"
    shutil.copytree(lake, kept := tmp_path / "kept")
    collector = bucket.serve("one", config=config)
    assert collector.post("/events", {"n": 1}).status == 200
    collector.kill()
    shutil.rmtree(lake)
    kept.rename(lake)  # as if it had refused this run's reports
    assert complete() == "no"
    environment = {"AWS_SECRET_ACCESS_KEY": "wrong"}
    assert complete() == "unknown"
    environment = {}
    for report in lake.glob("_forebay/progress/*"):  # as if that bucket were deleted since
        report.write_text(report.read_text().replace(bucket.name, "no-such-bucket"))
    assert complete() == "yes"
