"""Erasures beside delivery, on collectors other than the one that ran the command."""

import dataclasses
import json

import pytest
from click.testing import CliRunner

from forebay.cli import main
from forebay.config.load import load_settings
from forebay.delivery.replay import write_to_sinks
from forebay.erasure import in_force
from forebay.erasure.copies import at_sink, in_folder_or_bucket
from forebay.erasure.enforce import Enforcer
from forebay.erasure.eraser import Eraser
from forebay.erasure.lakes import Unfinished, erase_in_lake
from forebay.erasure.requests import Request, lifted
from forebay.errors import Failure, Reason
from forebay.lake.progress import Progress
from forebay.lake.stores.base import open_store
from forebay.lake.stores.folder import Folder
from forebay.lake.tables import table_class
from forebay.rows.dead_letters import Replayed
from forebay.sinks import open_sink
from support.lakes import batch_of, data_files, lake_sink, rows, table_of, write

EVENTS = [{"user": "zeld4", "mail": "z@x.org"}, {"user": "bob", "mail": "b@a-much-longer-name.org"}]
USERS = "SELECT data->>'user' FROM events ORDER BY 1"
FORMATS = ["parquet", "delta", "iceberg"]


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(in_force, "FRESH_SECONDS", 0.000001)


@pytest.fixture
def lake(tmp_path):
    return tmp_path / "lake"


class OtherCollector:
    def __init__(self, folder, *to, **given):
        (spool := folder / "spool").mkdir(exist_ok=True)
        self.settings = load_settings({"spool": str(spool), "to": list(map(str, to))} | given)
        self.enforcer = Enforcer(self.settings)

    def write(self, batch, name="lake"):
        sink = open_sink(name, self.settings)
        try:
            return self.enforcer.write(name, sink, batch)["events"]
        finally:
            sink.close()
            self.enforcer.close()


def record(copy, where=("user=zeld4",), fields=(), secret=None):
    entries = Request.parse(where, fields, ()).entries(copy.read(), secret)
    copy.add(entries)
    copy.close()
    return Eraser(entries.values(), secret)


def erase(lake, **request):
    eraser = record(in_folder_or_bucket(str(lake)), **request)
    return erase_in_lake(open_store(str(lake)), "events", eraser)


def once_before(monkeypatch, owner, method, action):
    def patched(*arguments):
        monkeypatch.setattr(owner, method, real)
        action()
        return real(*arguments)

    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, patched)


def again(batch):
    return dataclasses.replace(batch, is_first_try=False)


def once_read(batch, action):
    actions = [action]

    def tables(streams):
        yield from batch.tables(streams)
        while actions:
            actions.pop()()

    return dataclasses.replace(batch, tables=tables)


@pytest.mark.parametrize("format", FORMATS)
def test_a_batch_that_lands_after_the_command(tmp_path, lake, holding, format):
    batch = once_read(batch_of(table_of(EVENTS), format=format), lambda: erase(lake))
    assert not OtherCollector(tmp_path, lake).write(batch).failure
    assert rows(lake, USERS) == [("bob",)]
    assert holding(tmp_path, "zeld4") == []


@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("partition_by", [[], ["user"]])
def test_the_command_between_an_upload_and_its_commit(
    tmp_path, lake, holding, monkeypatch, format, partition_by
):
    def command():
        erase(lake)
        assert holding(lake, "zeld4") == []

    once_before(monkeypatch, table_class(format, ""), "commit", command)
    plan = {"format": format, "partition_by": partition_by, "columns": {"user": "string"}}
    assert not OtherCollector(tmp_path, lake).write(batch_of(table_of(EVENTS), **plan)).failure
    assert rows(lake, USERS) == [("bob",)]
    assert holding(tmp_path, "zeld4") == []


@pytest.mark.parametrize(
    ("format", "field", "command_first"),
    [
        *((format, "mail", True) for format in FORMATS),
        ("parquet", "user", True),
        ("parquet", "user", False),
        ("delta", "user", True),
    ],
)
def test_a_begun_batch_of_a_collector_that_was_down(
    tmp_path, lake, holding, monkeypatch, format, field, command_first
):
    def fail():
        raise Failure("down")

    kind = format.replace("parquet", "plain")
    once_before(monkeypatch, table_class(kind, ""), "commit", fail)
    batch = batch_of(table_of(EVENTS), format=format, partition_by=["user"])
    assert OtherCollector(tmp_path, lake).write(batch).failure
    request = {"where": (), "fields": [field]}
    erase(lake, **request) if command_first else record(in_folder_or_bucket(str(lake)), **request)

    def commit(table, mark, files):
        assert [file.size for file in files] == [(lake / f.path).stat().st_size for f in files]
        real(table, mark, files)

    real = table_class(kind, "").commit
    if format != "parquet":
        monkeypatch.setattr(table_class(kind, ""), "commit", commit)
    assert OtherCollector(tmp_path, lake).write(again(batch)).notes.by_kind()["redacted"] == 2
    erase(lake, **request)
    stored = [json.loads(data) for (data,) in rows(lake, "SELECT data FROM events ORDER BY id")]
    assert sorted(stored, key=str) == sorted((e | {field: "[redacted]"} for e in EVENTS), key=str)
    assert holding(tmp_path, EVENTS[0][field]) == []


@pytest.mark.parametrize(("format", "stride"), [("parquet", 2), ("delta", 3), ("iceberg", 7)])
def test_a_kill_is_finished_by_another_run(tmp_path, holding, monkeypatch, format, stride):
    def dying(real):
        def call(*arguments):
            if next(calls) >= 0:
                raise Killed
            return real(*arguments)

        return call

    for step in range(1, 100, stride):
        lake = tmp_path / str(step)
        write(lake, table_of(EVENTS), format=format, columns={"user": "string"})
        write(lake, table_of([EVENTS[0], {"user": "cy"}]), format=format, partition_by=["user"])
        eraser, calls = record(in_folder_or_bucket(str(lake))), iter(range(-step, 1000))
        with monkeypatch.context() as patch:
            for name in "put", "create", "remove":
                patch.setattr(Folder, name, dying(getattr(Folder, name)))
            try:
                erase_in_lake(open_store(str(lake)), "events", eraser)
                break
            except Killed:
                pass
        assert [user for (user,) in rows(lake, USERS) if user != "zeld4"] == ["bob", "cy"]
        erase(lake)
        assert rows(lake, USERS) == [("bob",), ("cy",)]
        assert holding(lake, "zeld4") == []
    assert stride < step < 90


def test_a_damaged_file_is_named_and_holds_up_no_other(lake):
    for _ in range(3):
        write(lake, table_of(EVENTS))
    (damaged := lake / "events" / data_files(lake)[1]).write_bytes(b"zeld4")
    with pytest.raises(Unfinished, match=damaged.name) as unfinished:
        erase(lake)
    assert unfinished.value.counts.removed == 2


@pytest.mark.parametrize("reason", [Reason.ACCESS_DENIED, Reason.UNREACHABLE])
def test_an_unreadable_record_leaves_the_known_erasures_in_force(
    tmp_path, lake, monkeypatch, caplog, reason
):
    def listing(store, prefix=""):
        if store.root == lake and "erasures" in prefix:
            raise Failure("no", reason)
        return real(store, prefix)

    real, to = Folder.list, (lake, f"copy={tmp_path / 'copy'}")
    record(in_folder_or_bucket(str(lake)))
    OtherCollector(tmp_path, *to).write(batch_of(table_of(EVENTS)), "copy")
    monkeypatch.setattr(Folder, "list", listing)
    restarted = OtherCollector(tmp_path, *to)
    counts = restarted.write(batch_of(table_of(EVENTS)), "copy").notes.by_kind()
    assert counts == {"erased": 1, "erasures_unread": 1}
    if reason == Reason.UNREACHABLE:  # so the batch is tried, and checked, again
        with pytest.raises(Failure, match="no"):
            restarted.write(batch_of(table_of(EVENTS)))
    else:
        assert not any(restarted.write(batch_of(table_of(EVENTS))).failure for _ in range(2))
        assert caplog.text.count("cannot read the record of erasures") == 1


def test_a_batch_that_was_committed_while_the_record_was_out_of_reach(tmp_path, lake):
    batch = batch_of(table_of(EVENTS, "2099-01-01T00:00:00Z"), format="delta")
    OtherCollector(tmp_path, lake).write(batch)
    record(in_folder_or_bucket(str(lake)))
    assert not OtherCollector(tmp_path, lake).write(again(batch)).failure
    assert rows(lake, USERS) == [("bob",)]


def test_lifting_reaches_a_collector_that_knew_the_erasure(tmp_path, lake):
    collector, copy = OtherCollector(tmp_path, lake), in_folder_or_bucket(str(lake))
    [erasure] = record(copy, secret="another").erasures
    assert "id_secret" in str(collector.write(batch_of(table_of(EVENTS))).failure)
    assert not data_files(lake)
    copy.add({erasure.id: lifted(erasure)})
    assert not collector.write(batch_of(table_of(EVENTS))).failure
    assert rows(lake, USERS) == [("bob",), ("zeld4",)]


def test_collectors_that_share_only_a_database(tmp_path, postgres):
    url = postgres.new_database()
    admin = OtherCollector(tmp_path, url)
    admin.write(batch_of(table_of([{"user": "al"}])), "postgres")
    postgres.query(url, "CREATE USER app PASSWORD 'app'; GRANT ALL ON events TO app")
    (folder := tmp_path / "other").mkdir()
    app = OtherCollector(folder, "postgresql://app:app@" + url.partition("@")[2])
    batch = batch_of(table_of(EVENTS))
    app.write(once_read(batch, lambda: record(at_sink(admin.settings, "postgres"))), "postgres")
    assert app.write(batch_of(table_of(EVENTS)), "postgres").notes.by_kind() == {"erased": 1}
    assert sorted(row["data"]["user"] for row in postgres.rows(url)) == ["al", "bob", "bob"]


def test_a_replay_straight_to_a_database_is_dropped_and_counted(tmp_path, postgres):
    collector = OtherCollector(tmp_path, url := postgres.new_database())
    record(in_folder_or_bucket(collector.settings.spool))
    letter = {"stream": "events", "reason": "", "stage": "sink", "sink": "postgres"}
    row = dict.fromkeys(["source", "version", "meta"]) | {"received_at": 0}
    letters = [
        row | {"id": e["user"], "data": letter | {"id": e["user"], "event": e}} for e in EVENTS
    ]
    replayed = Replayed(for_sinks=json.dumps(letters).encode())
    _, notes = write_to_sinks(collector.settings, collector.enforcer, replayed)
    collector.enforcer.close()
    assert notes["postgres", "events"].by_kind() == {"erased": 1}
    assert [row["id"] for row in postgres.rows(url)] == ["bob"]


def test_a_begun_batch_of_the_first_release_keeps_its_folders(tmp_path, lake):
    """Only its first 256 partitions got one, so a row that goes must not let another in."""
    others = [{"user": f"{n:03}", "app": n} for n in range(257)]
    table = table_of([{"user": "zeld4", "app": "first"}, *others, {"user": "zeld4", "app": "last"}])
    batch = batch_of(table, format="ndjson", version=1, partition_by=["app"])
    OtherCollector(tmp_path, lake).write(batch)
    erase(lake)
    assert not OtherCollector(tmp_path, lake).write(again(batch)).failure
    assert rows(lake, USERS) == [(f"{n:03}",) for n in range(257)]


@pytest.mark.parametrize("command_first", [True, False])
@pytest.mark.parametrize("where", [(), ["user=zeld4"]])
def test_a_retried_redaction_repeats_no_bare_event(tmp_path, lake, holding, command_first, where):
    """Events that are alike, in the batch or in another, are no repeats."""
    events = [{"user": "zeld4"}, {"user": "zeld4"}, {"user": "[redacted]"}, {"user": "bob"}]
    plan = {"format": "ndjson", "bare": True, "partition_by": ["user"]}
    write(lake, table_of(events[:1]), **plan)
    OtherCollector(tmp_path, lake).write(batch := batch_of(table_of(events), **plan))
    request = {"where": where, "fields": ["user"]}
    erase(lake, **request) if command_first else record(in_folder_or_bucket(str(lake)), **request)
    for _ in range(2):
        assert not OtherCollector(tmp_path, lake).write(again(batch)).failure
        erase(lake, **request)
        assert rows(lake, USERS) == [("[redacted]",)] * 4 + [("bob" if where else "[redacted]",)]
    assert holding(lake, "zeld4") == []


def with_history(lake, format, **plan):
    """Returns a file that only an old version has."""
    write(lake, table_of(EVENTS[:1]), format=format, **plan)
    table = table_class(format, "")(open_store(str(lake)), "events", writable=True)
    table.replace(old := table.files(), [], deletes=True)
    write(lake, table_of(EVENTS[1:]), format=format, **plan)
    return lake / old[0].path


@pytest.mark.parametrize("format", FORMATS[1:])
def test_old_versions_go_only_if_they_hold_the_subject(lake, holding, format):
    with_history(lake, format, partition_by=["user"], columns={"user": "string"})
    stored = {path: path.read_bytes() for path in lake.glob("events/**/*.*")}
    assert not erase(lake, where=["user=mistyped"])
    assert {path: path.read_bytes() for path in lake.glob("events/**/*.*")} == stored
    assert not erase(lake)
    assert holding(lake, "zeld4") == []
    assert rows(lake, USERS) == [("bob",)]


@pytest.mark.parametrize(
    ("format", "plan"),
    [("delta", {"partition_by": ["user"]}), ("iceberg", {"columns": {"user": "string"}})],
)
def test_a_subject_that_only_the_log_still_names(lake, holding, format, plan):
    file = with_history(lake, format, **plan)
    open_store(str(lake)).remove(str(file.relative_to(lake)))
    assert holding(lake, "zeld4")
    erase(lake, where=["mistyped=zeld4"])
    assert holding(lake, "zeld4")
    erase(lake)
    assert holding(lake, "zeld4") == []


def test_a_tag_that_keeps_the_subject_is_named_and_left_whole(lake, holding):
    from pyiceberg.table.update import RemoveSnapshotRefUpdate, SetSnapshotRefUpdate

    def update(make):
        table = table_class("iceberg", "")(open_store(str(lake)), "events", writable=True)
        assert table._catalog.commit(table._version, [make(table._metadata.current_snapshot_id)])

    write(lake, table_of(EVENTS), format="iceberg", columns={"user": "string"})
    content = (tagged := lake / "events" / data_files(lake)[0]).read_bytes()
    update(lambda id: SetSnapshotRefUpdate(ref_name="audit", type="tag", snapshot_id=id))
    for _ in range(2):
        with pytest.raises(Unfinished, match="audit"):
            erase(lake)
    assert rows(lake, USERS) == [("bob",)] and tagged.read_bytes() == content
    update(lambda _: RemoveSnapshotRefUpdate(ref_name="audit"))
    erase(lake)
    assert holding(lake, "zeld4") == []


@pytest.mark.parametrize("format", FORMATS[:2])
def test_rows_that_went_are_counted_though_a_deletion_is_refused(lake, monkeypatch, format):
    def remove(store, path):
        if path.endswith(".parquet"):
            raise Failure("refused", Reason.ACCESS_DENIED)

    write(lake, table_of(EVENTS), format=format)
    monkeypatch.setattr(Folder, "remove", remove)
    with pytest.raises(Unfinished, match="refused") as unfinished:
        erase(lake)
    assert unfinished.value.counts.removed == 1 and rows(lake, USERS) == [("bob",)]


def test_a_collector_that_may_not_read_the_record_fails_the_command(lake, monkeypatch):
    def refuse(*_):
        raise Failure("refused", Reason.ACCESS_DENIED)

    def command():
        places = ["--spool", str(lake.parent / "spool"), "--to", str(lake)]
        return CliRunner().invoke(main, ["erase", "--where", "user=zeld4", "--yes", *places])

    monkeypatch.chdir(lake.parent)
    monkeypatch.setattr("forebay.supervisor.erase.FRESH_SECONDS", 0)
    write(lake, table_of(EVENTS))
    sink, progress = lake_sink(lake), Progress("far", "lake", 0, False, False, 1)
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "list", refuse)
        sink.note_progress(progress)
    done = command()
    assert (done.exit_code, rows(lake, USERS)) == (1, [("bob",)])
    assert "collector far" in done.output
    sink.note_progress(progress)
    assert command().exit_code == 0
