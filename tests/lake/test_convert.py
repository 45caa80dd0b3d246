"""`forebay convert`: the same answers at every moment, whatever else happens."""

import contextlib
import dataclasses
import gc
import gzip
import itertools
import json
import shutil

import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, QueryBuilder
from deltalake.exceptions import DeltaError
from pyiceberg.table import StaticTable

from forebay.config.streams import Stream
from forebay.errors import Failure
from forebay.lake.catalog import StreamTable
from forebay.lake.files.readers import read_rows
from forebay.lake.stores.base import open_store
from forebay.lake.stores.folder import Folder
from forebay.lake.tables import counting_files, open_tables, table_class
from forebay.lake.tables.plain import PlainTable
from forebay.lake.upkeep.compact import compact
from forebay.lake.upkeep.convert import convert
from forebay.lake.upkeep.rewrite import rewrite
from forebay.lake.upkeep.sweep import sweep
from support.icebergs import clickhouse
from support.lakes import batch_of, data_files, lake_sink, rows, table_of, write
from support.released import Released, comparable

OTHER = {"delta": "iceberg", "iceberg": "delta"}
COLUMNS = "id, received_at, source, version, meta, data"


@pytest.fixture(params=OTHER)
def kind(request):
    return request.param


def run(lake, kind):
    return convert(StreamTable.find("events", open_store(str(lake)), Stream()), kind)


def engine(table, kind, sql):
    """What a reader of such tables finds. `sql` calls it TABLE."""
    if kind == "iceberg":
        return [tuple(row) for row in clickhouse(table, sql)]
    found = QueryBuilder().register("t", DeltaTable(table)).execute(sql.replace("TABLE", "t"))
    return list(zip(*(column.to_pylist() for column in found.read_all().columns), strict=True))


def answers(lake):
    return rows(lake, "SELECT id, received_at, data, n, app, date, hour FROM events ORDER BY n")


def stored(lake):
    """The ids in the files that a query would read."""
    store = open_store(str(lake))
    tables = (t for file in counting_files(store, "events") for t in read_rows(store, file, ["id"]))
    return sorted(id for table in tables for id in table["id"].to_pylist())


def events(*numbers):
    return table_of([{"n": n, "app": "a b"} for n in numbers])


def mixed_lake(lake, kind):
    typed = {"columns": {"n": "int64"}, "partition_by": ["app"]}
    write(lake, events(1), columns={"n": "string"})
    write(lake, events(2), format="ndjson", **typed)
    write(lake, events(3), format=OTHER[kind], columns={"n": "int64"})
    write(lake, events(4), format=OTHER[kind], columns={"n": "bool"}, partition_by=["app"])
    write(lake, events(5), **typed)


def test_parquet_stays_where_it_is_and_the_rest_is_rewritten(tmp_path, kind):
    write(tmp_path, events(1))
    write(tmp_path, events(2), columns={"n": "int64"}, partition_by=["app"])
    staying = {path: (tmp_path / "events" / path).read_bytes() for path in data_files(tmp_path)}
    write(tmp_path, events(3), format="ndjson-zstd", bare=True)
    pq.write_table(events(4), tmp_path / "events/date=2025-07-01/hour=12/by-hand.parquet")
    before = answers(tmp_path)
    gc.collect()  # a query keeps its files while its store lives
    assert run(tmp_path, kind).files == len(before) == 4
    assert answers(tmp_path) == before
    assert all((tmp_path / "events" / p).read_bytes() == content for p, content in staying.items())
    assert not list(tmp_path.glob("events/**/*.zst")) + list(tmp_path.glob("events/**/by-hand*"))
    sql = "SELECT n FROM TABLE WHERE date = '2025-07-01' AND hour = 12 AND n > 1 ORDER BY n"
    assert engine(tmp_path / "events", kind, sql) == [(2,), (3,), (4,)]
    assert run(tmp_path, kind).files == 0


def test_another_engines_cleanup_of_the_old_table_spares_the_new_one(tmp_path, monkeypatch):
    def may_clean_iceberg():
        return StaticTable.from_metadata(str(table)).properties.get("gc.enabled") != "false"

    table = tmp_path / "events"
    write(tmp_path, events(1), format="delta")
    write(tmp_path, events(2), format="delta")
    at_once = {"delta.deletedFileRetentionDuration": "interval 0 seconds"}
    DeltaTable(table).alter.set_table_properties(at_once)
    monkeypatch.setattr("forebay.lake.tables.delta._DEFAULT_RETENTION_HOURS", 0, raising=False)
    run(tmp_path, "iceberg")
    assert DeltaTable(table).vacuum(dry_run=False, full=True) == []
    with pytest.raises(DeltaError, match="retention"):
        DeltaTable(table).vacuum(168, dry_run=False, full=True)
    assert len(stored(tmp_path)) == 2 and may_clean_iceberg()
    gc.collect()
    compact(Folder(tmp_path), "events", Stream())
    moved = {f"events/{path}" for path in data_files(tmp_path)}
    [delta] = [log for log in open_tables(Folder(tmp_path), "events") if log.kind == "delta"]
    assert moved & delta.removed() and not delta.expire()  # upkeep itself keeps no file for it
    run(tmp_path, "delta")
    assert not may_clean_iceberg()
    DeltaTable(table).vacuum(168)


def test_a_file_merged_by_hand_still_counts_once_collectors_make_a_table(tmp_path, kind):
    write(tmp_path, events(1), columns={"n": "int64"})
    hour = tmp_path / "events/date=2025-07-01/hour=12"
    pq.write_table(events(2), hour / "by-hand.parquet")
    write(tmp_path, events(3), format=kind)
    pq.write_table(events(4), hour / "part-0-of-a-failed-commit.parquet")
    assert rows(tmp_path, "SELECT sum(n) FROM events") == [(6,)]
    run(tmp_path, kind)
    assert rows(tmp_path, "SELECT sum(n) FROM events") == [(6,)]
    assert engine(tmp_path / "events", kind, "SELECT count(*) FROM TABLE") == [(3,)]


@pytest.mark.parametrize("name", ["scored.parquet", "scored.ndjson.gz"])
def test_another_programs_own_column_is_not_lost(tmp_path, name):
    write(tmp_path, events(1))
    path = tmp_path / "events/date=2025-07-01/hour=12" / name
    scored = events(2).append_column("score", [[0.5]])
    if name.endswith(".parquet"):
        pq.write_table(scored, path)
    else:
        path.write_bytes(gzip.compress(json.dumps(scored.to_pylist()[0], default=str).encode()))
    with pytest.raises(Failure, match=f"{name} has a column 'score' of its own"):
        run(tmp_path, "delta")
    assert path.exists() and rows(tmp_path, "SELECT count(*) FROM events") == [(2,)]


@pytest.mark.parametrize("bare", [False, True])
def test_rows_that_the_first_release_misfiled_are_still_refiled(tmp_path, kind, bare):
    misfiled = table_of([{"at": "1999-03-04T05:00:00Z"}])
    write(tmp_path, misfiled, format="ndjson", bare=bare, version=1, time_field="at")
    assert data_files(tmp_path)[0].startswith("date=2025")
    run(tmp_path, kind)
    compact(open_store(str(tmp_path)), "events", Stream())
    assert rows(tmp_path, "SELECT year(date), hour FROM events") == [(1999, 5)]


def test_a_file_of_an_earlier_iceberg_table_brings_no_field_ids_along(tmp_path):
    write(tmp_path, events(1), format="iceberg", partition_by=["app"])
    write(tmp_path, events(2), format="iceberg", columns={"n": "int64"})
    run(tmp_path, "delta")
    shutil.rmtree(tmp_path / "events/metadata")
    run(tmp_path, "iceberg")
    scanned = StaticTable.from_metadata(str(tmp_path / "events")).scan().to_arrow()
    assert sorted(scanned["n"].to_pylist()) == [1, 2]


def steps_of(monkeypatch, after_each):
    """Calls `after_each` after each commit to any table."""

    def watched(replace):
        def call(*arguments, **options):
            replace(*arguments, **options)
            after_each()

        return call

    for table in (PlainTable, *(table_class(kind, "a test") for kind in OTHER)):
        monkeypatch.setattr(table, "replace", watched(table.replace))


def rewrite_all(lake):
    """Upkeep that replaces each file, in whichever table has it."""
    store = open_store(str(lake))
    for table in reversed(open_tables(store, "events")):
        if files := table.files():
            table.replace(files, rewrite(table, files, lambda rows, _: rows))
    sweep(store, "events", at_once=True)


def test_after_a_kill_at_any_step_all_is_right_and_a_second_run_finishes(tmp_path, kind):
    mixed_lake(lake := tmp_path / "lake", kind)
    before, ids, copies = answers(lake), stored(lake), []

    def copy():
        copies.append(shutil.copytree(lake, tmp_path / str(len(copies))))

    with pytest.MonkeyPatch.context() as patch:
        steps_of(patch, copy)
        run(lake, kind)
    assert len(copies) > 6
    for killed in copies[:: 1 if kind == "iceberg" else 3]:
        assert stored(killed) == ids
        rewrite_all(killed)
        assert stored(killed) == ids
    for killed in (copies[-2], lake):
        run(killed, kind)
        assert answers(killed) == before
        assert engine(killed / "events", kind, "SELECT count(*) FROM TABLE") == [(5,)]


@pytest.mark.parametrize("source", ["parquet", "delta"])
def test_upkeep_that_began_before_a_conversion_repeats_no_row(tmp_path, source):
    write(tmp_path, events(1), format=source)
    store = open_store(str(tmp_path))
    table = open_tables(store, "events")[-1]
    new = rewrite(table, old := table.files(), lambda rows, _: rows)
    outcomes = []

    def replace_once_the_table_has_it():
        if not outcomes and table_class("iceberg", "a test")(store, "events").files():
            outcomes.append(None)
            with contextlib.suppress(Failure):
                table.replace(old, new)

    with pytest.MonkeyPatch.context() as patch:
        steps_of(patch, replace_once_the_table_has_it)
        run(tmp_path, "iceberg")
    assert outcomes and rows(tmp_path, "SELECT count(*) FROM events", raw=True) == [(1,)]


def test_collectors_write_and_retry_meanwhile_in_any_format(tmp_path, kind, monkeypatch):
    formats, numbers = itertools.cycle(["parquet", "ndjson", kind]), itertools.count()
    batches = []

    def deliver_again_and_more():
        batches.append(batch_of(events(next(numbers)), format=next(formats)))
        for batch in batches:
            assert not lake_sink(tmp_path).write(batch)["events"].failure

    for _ in range(2):
        deliver_again_and_more()
    with monkeypatch.context() as patch:
        steps_of(patch, deliver_again_and_more)
        run(tmp_path, kind)
    rewrite_all(tmp_path)
    deliver_again_and_more()
    run(tmp_path, kind)
    count = "SELECT count(*), count(DISTINCT id) FROM "
    assert rows(tmp_path, count + "events", raw=True) == [(len(batches),) * 2]
    assert engine(tmp_path / "events", kind, count + "TABLE") == [(len(batches),) * 2]


def test_a_retry_never_writes_over_a_file_that_the_table_has(tmp_path, kind):
    table = table_of([{"n": n, "padding": "x" * 10**6} for n in range(2)])
    batch = batch_of(table)
    assert not lake_sink(tmp_path).write(batch)["events"].failure
    run(tmp_path, kind)
    halves = [("events", table.slice(start, 1)) for start in range(2)]  # so, other bytes
    retry = dataclasses.replace(batch, tables=lambda _: iter(halves), is_first_try=False)
    assert not lake_sink(tmp_path).write(retry)["events"].failure
    [file] = table_class(kind, "a test")(open_store(str(tmp_path)), "events").files()
    assert file.size == (tmp_path / file.path).stat().st_size


def test_a_query_that_began_before_the_table_was_made(tmp_path, kind, monkeypatch):
    write(tmp_path, events(1))
    listing, waiting = Folder.listing, [True]

    def list_late(store, folder):
        if waiting and waiting.pop():
            run(tmp_path, kind)
            rewrite_all(tmp_path)
        return listing(store, folder)

    monkeypatch.setattr(Folder, "listing", list_late)
    assert rows(tmp_path, "SELECT count(*) FROM events") == [(1,)] and not waiting


def test_a_converted_file_that_another_engine_removed_stays_out(tmp_path):
    write(tmp_path, events(1))
    write(tmp_path, table_of([{"n": 2}], "2025-07-02T00:00:00Z"))
    run(tmp_path, "iceberg")
    table = table_class("iceberg", "a test")(open_store(str(tmp_path)), "events", True)
    table.replace(table.files()[:1], [], deletes=True)
    shutil.rmtree(tmp_path / "events/metadata/removed")  # which only Forebay writes
    assert rows(tmp_path, "SELECT data->>'n' FROM events") == [("2",)]


def test_a_damaged_file_is_named(tmp_path, kind):
    write(tmp_path, events(1))
    [name] = data_files(tmp_path)
    (tmp_path / "events" / name).write_bytes(b"PAR1 but no more")
    with pytest.raises(Failure, match=f"cannot read .*{name}"):
        run(tmp_path, kind)


def test_the_lake_of_the_first_release(tmp_path, kind):
    lake = Released("lake", tmp_path)
    typed = "SELECT id, n, app, ts, date, hour FROM events ORDER BY ALL"
    before = rows(tmp_path / "lake", typed)
    assert "events: added " in lake.run("convert", "--format", kind)
    assert rows(tmp_path / "lake", typed) == before
    for stream, expected in lake.expected["rows"].items():
        table = tmp_path / "lake" / stream
        found = rows(
            tmp_path / "lake",
            f"SELECT {COLUMNS.replace('_at', '_at::TEXT')} FROM {stream}",
            raw=True,
        )
        names = COLUMNS.split(", ")
        assert comparable(dict(zip(names, row, strict=True)) for row in found) == comparable(
            expected
        )
        ids = sorted((row["id"],) for row in expected)
        assert sorted(engine(table, kind, "SELECT id FROM TABLE")) == ids
        if kind == "iceberg":
            scanned = StaticTable.from_metadata(str(table)).scan().to_arrow().to_pylist()
            assert comparable(scanned) == comparable(expected)
