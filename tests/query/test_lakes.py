"""Which lake a command reads."""

import pytest

from support.collector import forebay
from support.lakes import query, table_of, write

COUNT = "SELECT count(*) AS n FROM events"


def test_commands_read_the_lake_that_the_spools_collector_writes(serve, tmp_path, minio):
    first = serve()
    first.post("/events", {"old": 1})
    first.stop()
    url = f"s3://{minio.new_bucket()}/raw"
    second = serve("--to", url, "--format", "delta", env=minio.aws)
    second.post("/events", [{"new": 1}, {"new": 2}])
    assert query(COUNT, cwd=tmp_path, env=minio.aws) == [{"n": 2}]
    second.stop()
    assert 'new = "int64"' in forebay("columns", cwd=tmp_path, env=minio.aws).stdout
    assert forebay("compact", cwd=tmp_path, env=minio.aws).returncode == 0
    assert query(COUNT, "--lake", "forebay-data/lake", cwd=tmp_path) == [{"n": 1}]

    for typo in (f"{url}x", url.removesuffix("/raw"), f"{url}/events", "s3://no-such-bucket/raw"):
        done = forebay("query", COUNT, "--lake", typo, cwd=tmp_path, env=minio.aws)
        assert done.returncode and not done.stdout and typo in done.stderr

    (tmp_path / "forebay.toml").write_text('sinks.lake.url = "forebay-data/lake"')
    done = forebay("query", COUNT, cwd=tmp_path, env=minio.aws)
    assert done.stdout.split()[-1] == "1" and f"collector writes {url}" in done.stderr


@pytest.mark.parametrize("folder", [".", "lake/events"])
def test_a_folder_above_or_below_the_lake_is_an_error(tmp_path, folder):
    write(tmp_path / "lake", table_of([{}]))
    (tmp_path / "logs/2027").mkdir(parents=True)  # not the stream of that name
    done = forebay("query", COUNT, "--lake", folder, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "") and "there is no lake at" in done.stderr


def test_a_damaged_spool_matters_only_if_nothing_else_names_the_lake(tmp_path):
    write(tmp_path / "lake", table_of([{}]))
    (spool := tmp_path / "forebay-data/spool").mkdir(parents=True)
    (spool / "ledger.sqlite").write_text("not a database" * 100)
    done = forebay("query", COUNT, cwd=tmp_path)
    assert done.returncode == 1 and "Name the lake with --lake" in done.stderr
    assert query(COUNT, cwd=tmp_path, env={"FOREBAY_TO": "./lake"}) == [{"n": 1}]
