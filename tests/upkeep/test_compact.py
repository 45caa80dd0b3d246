"""`compact` changes files, and never a query's answer."""

import contextlib
import json
import random
import shutil
from collections import Counter
from datetime import UTC, date, datetime, timedelta

import pyarrow.parquet as pq
import pytest

from forebay.config import load_settings
from forebay.config.formats import FORMATS
from forebay.config.retention import Retention
from forebay.config.streams import Stream
from forebay.errors import BadSettings
from forebay.lake.files.names import kind_of
from forebay.lake.stores.folder import Folder
from forebay.lake.tables import counting_files
from forebay.lake.upkeep import compact as compaction
from forebay.lake.upkeep.compact import compact
from support.lakes import (
    EDGE_COLUMNS,
    EDGE_EVENTS,
    NOON,
    batch_of,
    data_files,
    lake_sink,
    rows,
    table_of,
    write,
)

EVERY_ROW = "FROM events ORDER BY id, received_at, date, hour, data"
TABLES = ["parquet", "delta", "iceberg"]


def compacted(lake, settled=None, target_bytes=2**27, **stream):
    return compact(Folder(lake), "events", Stream(**stream), target_bytes, settled)


def counting(lake):
    return [file.path for file in counting_files(Folder(lake), "events")]


def keyed(lake, id, received_at, event=None, **options):
    write(lake, table_of([event or {}], received_at, [id]), keyed=True, **options)


@pytest.mark.parametrize("format", [*FORMATS, "bare"])
def test_files_are_merged_and_filled_and_every_value_stays(tmp_path, format):
    options = {"format": "ndjson", "bare": True} if format == "bare" else {"format": format}
    table = table_of(EDGE_EVENTS, meta='{"a":1e2,"data":{}}', source="app", version="é")
    write(tmp_path, table.slice(0, 70), **options)
    write(tmp_path, table.slice(70), columns={} if format == "bare" else EDGE_COLUMNS, **options)
    write(tmp_path, table_of([{"s": "alone"}], "2025-07-01T13:00:00Z"), **options)
    before = rows(tmp_path, EVERY_ROW)
    done = compacted(tmp_path)
    assert (done.merged, done.written) == ((2, 1) if format == "bare" else (3, 2))
    # An event that repeats a column's key is now stored as queries showed it, spaces aside.
    assert [(*row[:5], json.loads(row[5]), *row[6:]) for row in rows(tmp_path, EVERY_ROW)] == [
        (*row[:5], json.loads(row[5]), *row[6:]) for row in before
    ]
    assert sum(old != new for old, new in zip(before, rows(tmp_path, EVERY_ROW), strict=True)) < 6
    if FORMATS[options["format"]].files == "parquet":
        assert pq.ParquetFile(tmp_path / counting(tmp_path)[1]).read()["s"].to_pylist() == ["alone"]
    assert not str(compacted(tmp_path))
    after = rows(tmp_path, EVERY_ROW, columns=EDGE_COLUMNS)
    shutil.rmtree(tmp_path / "_forebay/journal")
    assert rows(tmp_path, EVERY_ROW, columns=EDGE_COLUMNS) == after


@pytest.mark.parametrize("format", [*TABLES, "ndjson"])
def test_repeats_go_and_events_that_only_look_alike_stay(tmp_path, format):
    write(tmp_path, table_of([{}, {}]), format=format)
    keyed(tmp_path, "midnight", "2025-07-02T00:00:01Z", {"copy": 2}, format=format)
    keyed(tmp_path, "reused", "2025-07-02T00:00:01Z", format=format)
    keyed(tmp_path, "reused", "2025-07-05T00:00:01Z", format=format)
    assert compacted(tmp_path).repeats == 0
    # The first copy comes last, when the second is in a file that was found free of repeats.
    keyed(tmp_path, "midnight", "2025-07-01T23:59:59Z", {"copy": 1}, format=format)
    keyed(tmp_path, "far", NOON, {"at": "2020-01-01T00:00:00Z"}, format=format)
    keyed(tmp_path, "far", NOON, {"at": "2020-01-01T00:00:00Z"}, format=format, time_field="at")
    before = rows(tmp_path, EVERY_ROW)
    assert compacted(tmp_path).repeats == 2 and len(before) == 6
    assert rows(tmp_path, EVERY_ROW, raw=True) == rows(tmp_path, EVERY_ROW) == before
    kinds = (kind_of(path.rpartition("/")[2]) for path in counting(tmp_path))
    assert len({kind.unique for kind in kinds if kind.keyed} - {None}) == 1


@pytest.mark.parametrize("seed", range(4))
def test_no_commit_changes_the_answer_however_copies_lie(tmp_path, monkeypatch, seed):
    """Also where a repeat is all that makes a later row one, and where some are not settled."""
    chance, format = random.Random(seed), ["parquet", "delta"][seed % 2]
    monkeypatch.setattr(compaction, "_COMMIT_GROUPS", 1)
    commit = compaction._Run._commit

    def checked(*arguments):
        for swap in commit(*arguments):
            assert rows(tmp_path, EVERY_ROW) == before
            yield swap

    monkeypatch.setattr(compaction._Run, "_commit", checked)
    for settled in (datetime(2025, 7, 3, tzinfo=UTC) if format == "delta" else None, None):
        for _ in range(4):
            at = f"2025-07-0{chance.randint(1, 5)}T{chance.choice(['00', '23'])}:00:00Z"
            events = [{"at": f"2025-07-0{chance.randint(1, 5)}T00:00:00Z"} for _ in range(3)]
            table = table_of(events, at, chance.sample("abcd", 3))
            field = chance.choice([None, None, "at"])
            write(tmp_path, table, format=format, keyed=True, time_field=field)
        before = rows(tmp_path, EVERY_ROW)
        compacted(tmp_path, settled)
    assert rows(tmp_path, EVERY_ROW, raw=True) == before


@pytest.mark.parametrize("format", ["parquet", "delta", "ndjson", "bare"])
def test_rows_that_the_first_release_misfiled_go_to_their_own_folders(tmp_path, format):
    options = {"format": "ndjson", "bare": True} if format == "bare" else {"format": format}
    events = [{"at": "1999-03-04T05:00:00Z"}, {"at": "2024-06-01 14:30:00"}, {"at": "never"}]
    events += [{"at": NOON, "app": "late"}]
    batch = batch_of(
        table_of(events), version=1, time_field="at", partition_by=["app"], run="one", **options
    )
    with pytest.MonkeyPatch.context() as first_release:
        first_release.setattr("forebay.lake.files.version_1._MAX_PARTITIONS", 1)
        lake_sink(tmp_path).write(batch)
        assert compacted(tmp_path, time_zone="Europe/Berlin").refiled == 2
        lake_sink(tmp_path).write(batch)
    assert rows(tmp_path, "SELECT date, hour, app FROM events ORDER BY ALL") == [
        (date(1999, 3, 4), 5, None),
        (date(2024, 6, 1), 12, None),
        (date(2025, 7, 1), 12, "late"),
        (date(2025, 7, 1), 12, None),
    ]
    assert sum("/app=late/" in path for path in counting(tmp_path)) == 1
    assert not compacted(tmp_path).refiled


@pytest.mark.parametrize("format", TABLES)
def test_retention_takes_whole_days_and_again_what_a_retry_brings_back(tmp_path, format):
    today = datetime.now(UTC)
    events = [{"at": str(today - timedelta(days=days)), "days": days} for days in (400, 31, 30, -5)]
    batch = batch_of(table_of(events, str(today)), format=format, time_field="at")
    lake_sink(tmp_path).write(batch)
    assert not compacted(tmp_path).expired
    assert compacted(tmp_path, retention=Retention.parse("30d")).expired == 2
    for _ in range(2):
        lake_sink(tmp_path).write(batch)
        again = compacted(tmp_path, retention=Retention.parse("30d")).expired
        assert again == (2 if format == "parquet" else 0)
        assert rows(tmp_path, "SELECT data->>'days' FROM events ORDER BY 1") == [("-5",), ("30",)]
    if format == "parquet":
        assert len(data_files(tmp_path)) == len(list(tmp_path.glob("events/*"))) == 2


@pytest.mark.parametrize("is_read", [False, True])
def test_an_expired_day_comes_back_from_a_backup_but_not_its_replaced_files(tmp_path, is_read):
    lake, backup = tmp_path / "lake", tmp_path / "backup"
    for id in ("one", "two"):
        keyed(lake, id, NOON)
    keyed(lake, "alone", "2025-07-01T15:00:00Z")
    shutil.copytree(lake / "events", backup)
    assert compacted(lake).merged
    shutil.copytree(lake / "events", backup, dirs_exist_ok=True)
    if is_read:
        counting_files(reader := Folder(lake), "events")
    assert compacted(lake, retention=Retention.parse("30d")).expired == 2
    if is_read:
        assert data_files(lake) and not counting(lake)
        del reader
        compacted(lake, retention=Retention.parse("30d"))
    assert not data_files(lake)
    shutil.copytree(backup, lake / "events", dirs_exist_ok=True)
    assert len(counting(lake)) == 2
    compacted(lake, retention=Retention.parse("9999d"))
    assert rows(lake, "SELECT id FROM events ORDER BY 1") == [("alone",), ("one",), ("two",)]
    assert len(data_files(lake)) == 2


@pytest.mark.parametrize("format", ["parquet", "delta"])
def test_a_backup_within_a_stream_is_no_copy_and_no_orphan_and_never_expires(tmp_path, format):
    day, backup = tmp_path / "events/date=2025-07-01", tmp_path / "events/backup"
    for id in ("one", "two"):
        keyed(tmp_path, id, NOON, format=format)
        shutil.copytree(day, backup / day.name, dirs_exist_ok=True)
        saved = set(backup.rglob("*"))
        assert not compacted(tmp_path).repeats
    assert compacted(tmp_path, retention=Retention.parse("30d")).expired == 1
    assert set(backup.rglob("*")) == saved


def test_retention_takes_other_programs_events_but_not_their_notes(tmp_path):
    write(tmp_path, table_of([{}]))
    ours = tmp_path / counting(tmp_path)[0]
    shutil.copy(ours, ours.with_name("theirs.parquet"))
    (notes := ours.with_name("notes.txt")).write_text("mine")
    compacted(tmp_path, retention=Retention.parse("30d"))
    assert list(notes.parent.iterdir()) == [notes]


@pytest.mark.parametrize(
    "value", ["0", '"0d"', "30", '"30"', '"1m"', '"12h"', '"1y"', '"-1d"', "true"]
)
def test_a_doubtful_retention_is_refused(tmp_path, value):
    (file := tmp_path / "forebay.toml").write_text(f"[streams.events]\nretention = {value}")
    with pytest.raises(BadSettings, match=r"streams.events.retention: .*(30d|keep nothing)"):
        load_settings({}, str(file))


def test_a_collectors_own_run_leaves_plain_files_and_the_present_hour(tmp_path):
    for format in ("parquet", "delta") * 2:
        for at in (NOON, "2025-07-01T13:00:00Z"):
            write(tmp_path, table_of([{}], at), format=format)
    compacted(tmp_path, settled=datetime(2025, 7, 1, 13, tzinfo=UTC))
    found = Counter((path.split("/")[2], "-delta" in path) for path in counting(tmp_path))
    assert found.pop(("hour=12", True)) == 1 and list(found.values()) == [2, 2, 2]


def test_files_stay_within_the_target_and_a_damaged_one_holds_up_no_other(tmp_path):
    for _ in range(7):
        write(tmp_path, table_of([{}]))
    damaged = tmp_path / counting(tmp_path)[2]
    damaged.write_bytes(bytes(size := damaged.stat().st_size))
    done = compacted(tmp_path, target_bytes=size * 7 // 2)
    assert (done.merged, done.written) == (6, 2)
    assert [tmp_path / file.path for file in done.unreadable] == [damaged] and damaged.exists()


def test_without_layouts_files_are_merged_as_they_are_and_other_programs_stay(tmp_path):
    for _ in range(3):
        keyed(tmp_path, "one", NOON, {"n": 1}, columns={"n": "int64"})
    first = tmp_path / counting(tmp_path)[0]
    first.rename(theirs := first.with_name("theirs.parquet"))
    shutil.rmtree(tmp_path / "_forebay")
    assert str(compacted(tmp_path)) == "merged 2 files into 1, dropped 1 repeat"
    assert theirs.exists() and rows(tmp_path, "SELECT data FROM events") == [('{"n": 1}',)]
    with contextlib.closing(pq.ParquetFile(tmp_path / counting(tmp_path)[0])) as merged:
        assert merged.read()["n"].to_pylist() == [1]
