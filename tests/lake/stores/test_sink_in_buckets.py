"""The lake sink where a store is remote: slow, strict about keys, or short of rights."""

import json

import pytest

from forebay.config import Settings
from forebay.config.sinks import SinkSettings
from forebay.config.streams import Stream
from forebay.errors import BadSettings, Failure, Reason
from forebay.lake.stores.base import open_store
from forebay.lake.tables import counting_files
from forebay.lake.tables.delta import DeltaTable
from forebay.lake.upkeep.compact import compact
from forebay.query.database import connect
from forebay.sinks import open_sink
from support.buckets import Buckets, refusal
from support.lakes import batch_of, lake_sink, table_of, write
from support.minio import aws_environment
from support.slow_proxy import SlowProxy


def delta_sink(url):
    return open_sink("lake", Settings(sinks={"lake": SinkSettings(url=url, format="delta")}))


def test_delta_in_every_store(lake):
    delta_sink(lake.url).check()
    options = {"format": "delta", "run": "one", "columns": {"n": "int64"}, "partition_by": ["t"]}
    batches = [batch_of(table_of([{"n": n, "t": "a/é"}]), cut=n, **options) for n in (1, 2)]
    for batch in batches:
        assert not lake_sink(lake.url).write(batch)["events"].failure
    store = open_store(lake.url)
    assert compact(store, "events", Stream()).merged == 2
    assert not lake_sink(lake.url).write(batches[1])["events"].failure
    assert connect(lake.url).sql("SELECT sum(n) FROM events").fetchall() == [(3,)]


@pytest.mark.parametrize("format", ["parquet", "delta"])
def test_256_partitions_and_50_streams_of_a_slow_store_stop_in_time(serve, minio, use, format):
    """One after another, the files would pass the default shutdown timeout."""
    streams = [f"s{number}" for number in range(50 if format == "delta" else 0)]
    config = f"stream = {json.dumps(streams)}\nstreams.events.partition_by = ['n']"
    url = f"s3://{minio.new_bucket()}"
    with SlowProxy(minio.port, seconds=0.1, refused_share=0.3) as proxy:
        arguments = "--to", url, "--format", format, "--flush-interval", "1h"
        collector = serve(*arguments, config=config, env=aws_environment(proxy.url))
        collector.post("/events", [{"n": n} for n in range(256)])
        for stream in streams:
            assert collector.post(f"/events/{stream}", {}).status == 200
        collector.stop()
    use(minio.aws)
    counts = [len(counting_files(open_store(url), stream)) for stream in ["events", *streams]]
    assert counts == [256] + [1] * len(streams)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("prefix_bytes", [0, 500, 780])
def test_no_key_is_too_long(mock, use, prefix_bytes, version):
    use(aws_environment(mock.url))
    bucket, stream, fields = mock.new_bucket(), "s" * 63, ["a", "b", "c", "語" * 20]
    events = [dict.fromkeys(fields, "語" * 28), dict.fromkeys(fields, "x"), {}]
    url = f"s3://{bucket}/{'p' * prefix_bytes}"
    options = {"format": "delta", "keyed": True, "version": version, "partition_by": fields}
    write(url, table_of(events), stream=stream, **options)
    assert max(len(key.encode()) for key in mock.buckets[bucket]) <= 1024
    found = connect(url).sql(f"SELECT count(*), count(*) FILTER (a = '{'語' * 28}') FROM {stream}")
    assert found.fetchall() == [(3, 1)]


def test_a_prefix_that_leaves_no_room_is_refused_at_once():
    sinks = {"lake": SinkSettings(url=f"s3://bucket/{'p' * 900}")}
    with pytest.raises(BadSettings, match="shorten the lake's prefix by 16 bytes"):
        open_sink("lake", Settings(sinks=sinks, streams={"events": None}))


def test_delta_needs_more_than_the_right_to_put(mock, use):
    use(aws_environment(mock.url))
    url, denied = f"s3://{mock.new_bucket()}", refusal(403, "AccessDenied")
    for is_denied in (lambda r: r.method != "PUT", lambda r: "list-type" in r.query):
        mock.intercept = lambda request, is_denied=is_denied: is_denied(request) and denied
        lake_sink(url).check()
        with pytest.raises(Failure) as failure:
            delta_sink(url).check()
        assert failure.value.reason == Reason.ACCESS_DENIED


def test_delta_is_refused_where_conditional_writes_are_ignored(mock, use):
    use(aws_environment(mock.url))
    url = f"s3://{mock.new_bucket()}"
    mock.intercept = lambda request: request.headers.__delitem__("if-none-match")
    for attempt in (delta_sink(url).check, lambda: write(url, table_of([{}]), format="delta")):
        with pytest.raises(Failure, match="ignores conditional writes"):
            attempt()


def test_a_token_that_expires_under_delta_is_named_and_not_shown(mock, use):
    use(aws_environment(mock.url) | {"AWS_SESSION_TOKEN": "hush"})
    expired = refusal(400, "ExpiredToken", "<Token-0>hush</Token-0>")
    for is_late in (lambda r: "_delta_log" in r.path, lambda r: b'"add"' in r.body):
        mock.intercept = lambda request, is_late=is_late: is_late(request) and expired
        with pytest.raises(Failure, match=r"the Delta table .* 400: ExpiredToken") as failure:
            write(f"s3://{mock.new_bucket()}", table_of([{}]), format="delta")
        assert failure.value.reason == Reason.CREDENTIALS and "hush" not in str(failure.value)


def test_a_commit_whose_reply_is_lost_lands_once(mock, use):
    use(aws_environment(mock.url))
    bucket = mock.new_bucket()

    def store_and_fail(request):
        key = request.path.removeprefix(f"/{bucket}/")
        if b'"add"' in request.body and key not in mock.buckets[bucket]:
            mock.buckets[bucket][key] = request.body
            return refusal(500, "InternalError")
        return None

    mock.intercept = store_and_fail
    write(f"s3://{bucket}", table_of([{}]), format="delta")
    assert sum(b'"add"' in body for body in mock.buckets[bucket].values()) == 1


def test_delta_with_a_private_authority_and_renewed_keys(tmp_path, use):
    keys = tmp_path / "credentials"
    with Buckets(tmp_path / "ca.pem") as mock:
        files = {
            "AWS_CA_BUNDLE": str(tmp_path / "ca.pem"),
            "AWS_SHARED_CREDENTIALS_FILE": str(keys),
        }
        no_keys = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
        use(aws_environment(mock.url) | files | no_keys)
        sink = delta_sink(f"s3://{mock.new_bucket()}")
        for key in ("first", "renewed"):
            keys.write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = x")
            mock.requests.clear()
            assert not sink.write(batch_of(table_of([{}]), format="delta"))["events"].failure
            assert all(f"={key}/" in r.headers["authorization"] for r in mock.requests)


def test_delta_follows_a_bucket_to_its_region(mock, use):
    moved = refusal(301, "PermanentRedirect", headers={"x-amz-bucket-region": "ap-south-1"})
    mock.intercept = lambda r: "/ap-south-1/" not in (r.headers["authorization"] or "") and moved
    use(aws_environment(mock.url))
    write(url := f"s3://{mock.new_bucket()}", table_of([{}]), format="delta")
    assert len(counting_files(open_store(url), "events")) == 1


def test_a_writer_that_is_late_to_make_a_delta_table_leaves_it_as_it_is(mock, use):
    use(aws_environment(mock.url))
    url = f"s3://{(bucket := mock.new_bucket())}"
    write(url, table_of([{"a": 1}]), format="delta", columns={"a": "int64"})
    others_table, mock.buckets[bucket] = mock.buckets[bucket], {}

    def let_the_other_be_first(request):
        if request.method == "PUT" and request.path.endswith(f"/{0:020}.json"):
            mock.buckets[bucket] |= others_table

    mock.intercept = let_the_other_be_first
    write(url, table_of([{"b": 2}]), format="delta", columns={"b": "int64"})
    table = DeltaTable(open_store(url), "events")
    assert list(table.columns()) == ["a", "b"] and len(table.files()) == 2


def test_delta_under_object_lock(minio, use):
    use(minio.aws)
    client, bucket = minio.client(), f"locked-{minio.new_bucket()}"
    client.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    lock = {"ObjectLockEnabled": "Enabled", "Rule": rule}
    client.put_object_lock_configuration(Bucket=bucket, ObjectLockConfiguration=lock)
    write(f"s3://{bucket}", table_of([{}]), format="delta")
    assert len(counting_files(open_store(f"s3://{bucket}"), "events")) == 1
