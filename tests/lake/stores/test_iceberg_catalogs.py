"""Tables in a catalog that a sink's options name."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyiceberg.catalog import load_catalog
from pyiceberg.catalog.sql import SqlCatalog

from forebay.config import Settings, load_settings
from forebay.config.sinks import SinkSettings
from forebay.errors import BadSettings, Failure, Reason
from forebay.lake.stores.base import open_store
from forebay.lake.tables.iceberg import IcebergTable, named_catalogs
from forebay.sinks import open_sink
from support.collector import forebay
from support.glue import Glue
from support.icebergs import numbers
from support.lakes import batch_of, rows, table_of
from support.minio import KEY, SECRET
from support.seaweed import Seaweed
from support.servers import free_port, wait_until


def batch(n, **options):
    return batch_of(table_of([{"n": n}]), format="iceberg", **options)


def deliver(lake, options, one):
    """Returns its failure."""
    sink = SinkSettings(url=str(lake), format="iceberg", options=options)
    return (
        open_sink("lake", Settings(spool=None, sinks={"lake": sink})).write(one)["events"].failure
    )


def deliver_with_retries(lake, options, one):
    """SeaweedFS may answer 500 while it warms up, or while another writer makes the namespace."""

    def is_delivered():
        try:
            failure = deliver(lake, options, one)
        except Failure as error:
            failure = error
        assert not failure or failure.reason == Reason.UNAVAILABLE, failure
        return not failure

    wait_until(is_delivered, "SeaweedFS to take a batch")


def count(lake):
    return rows(lake, "SELECT count(*) FROM events")[0][0]


@pytest.fixture
def sql(tmp_path):
    return {"uri": f"sqlite:///{tmp_path}/catalog.db"}


def test_seaweedfs_takes_batches_at_once_and_serves_every_command(tmp_path, serve, use):
    with Seaweed(tmp_path / "server") as server:
        use(server.aws)
        bucket = server.new_bucket()
        options = {
            "uri": f"http://127.0.0.1:{server.catalog_port}",
            "prefix": server.new_table_bucket(),
            "rest.sigv4-enabled": True,
            "rest.signing-name": "s3",
            "rest.signing-region": "us-east-1",
        }
        lake = f"s3://{bucket}/raw"
        batches = [batch(n, columns={f"c{n % 2}": "bool"}) for n in range(12)]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda one: deliver_with_retries(lake, options, one), batches * 2))

        def run(*arguments):
            done = forebay(*arguments, cwd=tmp_path, env=server.aws)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in options.items())
        config = f'[sinks.lake]\nurl = "{lake}"\n[sinks.lake.options]\n{lines}'
        collector = serve(config=config, env=server.aws)
        assert collector.post("/events", {"n": 12}).status == 200
        assert run("complete", "now").startswith("yes")
        collector.stop()
        assert lake in run("check") and "merged 13" in run("compact", "events")
        use(server.aws | {"PYICEBERG_CATALOG__FOREBAY__URI": options["uri"]})
        assert count(lake) == 13  # with no settings but leave to sign for that address

        theirs = {key: str(value) for key, value in options.items()}
        table = load_catalog(
            "other", **theirs, **named_catalogs.LakeFiles.options(open_store(lake))
        )
        newest = table.load_table("forebay.events").metadata_location.rpartition("/")[2]
        copy = server.download(bucket, tmp_path / "copy") / "raw/events"
        assert (copy / "metadata" / newest).exists() and numbers(copy) == list(range(13))


def test_a_sql_catalog_has_the_table_for_other_programs(tmp_path, sql):
    for n in range(2):
        assert not deliver(tmp_path / "lake", sql | {"namespace": "raw"}, batch(n))
    table = SqlCatalog("forebay", **sql).load_table("raw.events")
    assert table.scan().to_arrow().num_rows == 2
    table.delete("true")
    assert not deliver(tmp_path / "lake", {}, batch(2))  # the lake says where the table is
    assert count(tmp_path / "lake") == 1


def test_glue_has_the_table_and_the_lake_none_of_its_secrets(tmp_path, use):
    with Glue() as glue:
        options = {"type": "glue", "glue": {"endpoint": glue.url, "region": "us-east-1"}}
        options["glue"] |= {"access-key-id": KEY, "secret-access-key_env": "GLUE_SECRET"}
        use({"GLUE_SECRET": SECRET})
        batches = [batch(n, columns={"n": "int64"}) for n in range(2)]
        assert not any(deliver(tmp_path, options, one) for one in batches * 2)
        assert len(IcebergTable(open_store(str(tmp_path), options), "events").files()) == 2
        assert "n" in [column["Name"] for column in glue.table["StorageDescriptor"]["Columns"]]
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert glue.url.encode() in stored and KEY.encode() not in stored
    assert SECRET.encode() not in stored and b"GLUE_SECRET" not in stored


def test_a_commit_whose_writer_died_after_its_claim_lands_once(tmp_path, sql, monkeypatch):
    monkeypatch.setattr(named_catalogs, "_WAITS_SECONDS", ())
    lake, batches = tmp_path / "lake", [batch(n) for n in range(3)]
    assert not deliver(lake, sql, batches[0])
    with monkeypatch.context() as patch:
        patch.setattr(SqlCatalog, "commit_table", None)
        assert deliver(lake, sql, batches[1])
    assert not deliver(lake, sql, batches[2]) and count(lake) == 3
    assert not deliver(lake, sql, batches[1]) and count(lake) == 3


def test_a_catalog_that_accepts_stale_commits_is_never_sent_one(tmp_path, sql, monkeypatch):
    commit, bases = SqlCatalog.commit_table, {}

    def note_base(catalog, table, requirements, updates):
        bases.setdefault(table.metadata.current_snapshot_id, set()).add(
            updates[0].model_dump_json()
        )
        return commit(catalog, table, requirements, updates)

    monkeypatch.setattr(SqlCatalog, "commit_table", note_base)
    assert not deliver(tmp_path, sql, batch(0))
    with ThreadPoolExecutor(4) as threads:
        assert not any(threads.map(lambda n: deliver(tmp_path, sql, batch(n)), range(1, 9)))
    assert [len(sent) for sent in bases.values()] == [1] * 9


def test_one_folder_is_never_in_two_catalogs_nor_two_folders_one_table(tmp_path, sql):
    own, named, other = (tmp_path / name for name in ("own", "named", "other"))
    assert not deliver(own, {}, batch(0)) and not deliver(named, sql, batch(0))
    assert "keeps its catalog in the lake" in str(deliver(own, sql | {"namespace": "b"}, batch(1)))
    assert "has no such table" in str(deliver(named, sql | {"namespace": "b"}, batch(1)))
    assert "a namespace of its own" in str(deliver(other, sql, batch(1)))
    assert not deliver(other, {}, batch(1))

    shutil.copy(tmp_path / "catalog.db", tmp_path / "moved.db")
    moved = {"uri": f"sqlite:///{tmp_path}/moved.db"}
    assert not deliver(named, moved, batch(1)) and count(named) == 2
    SqlCatalog("forebay", **moved).drop_table("forebay.events")
    assert "gone from its catalog" in str(deliver(named, moved, batch(2)))


def test_a_catalog_that_is_down_is_named_without_its_secrets(tmp_path):
    place = f"127.0.0.1:{free_port()}"
    options = {"uri": f"http://user:hunter2@{place}", "token": "hunter3"}
    sink = SinkSettings(url=str(tmp_path), format="iceberg", options=options)
    with pytest.raises(Exception, match=f"the catalog http://{place}") as error:
        open_sink("lake", Settings(spool=None, sinks={"lake": sink})).check()
    assert error.value.reason == Reason.UNREACHABLE and "hunter" not in str(error.value)


def test_options_make_the_format_iceberg_and_stay_with_their_store(tmp_path):
    def sink(text, **given):
        (config := tmp_path / "forebay.toml").write_text(f'[sinks.lake]\nurl = "s3://b"\n{text}')
        return load_settings({"spool": str(tmp_path)} | given, str(config)).sinks["lake"]

    catalog = 'options = {type = "glue"}'
    assert sink(catalog).format == "iceberg"
    assert sink(catalog, to=["s3://other"]).options and not sink(catalog, to=["rescue"]).options
    for text in (f'format = "delta"\n{catalog}', 'format = "iceberg"\noptions = {region = "x"}'):
        with pytest.raises(BadSettings, match="options are for"):
            sink(text)
