import os

import click
import pytest
from click.testing import CliRunner

from forebay.cli import main
from forebay.cli._settings import with_settings
from forebay.config.values import Duration, Size


@pytest.fixture(autouse=True)
def clean(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("FOREBAY_", "MAX_"))]:
        monkeypatch.delenv(name)


def load(*flags, **env):
    loaded = []
    command = click.command()(with_settings()(lambda settings: loaded.append(settings)))
    CliRunner().invoke(command, flags, env=env, catch_exceptions=False)
    return loaded[0]


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path):
    (tmp_path / "forebay.toml").write_text("max_workers = 3\nallow_anonymous = true")
    assert (load().max_workers, load().allow_anonymous) == (3, True)
    assert load(MAX_WORKERS="4").max_workers == 4
    assert load(MAX_WORKERS="4", FOREBAY_MAX_WORKERS="5").max_workers == 5
    assert load("--max-workers", "6", FOREBAY_MAX_WORKERS="5").max_workers == 6
    assert not load(FOREBAY_ALLOW_ANONYMOUS="false").allow_anonymous


def test_what_kubernetes_sets_is_ignored():
    assert load(FOREBAY_PORT="tcp://10.0.0.1:8080", FOREBAY_SERVICE_HOST="x").listen.port == 8080


def test_lists_in_the_environment(tmp_path):
    settings = load(FOREBAY_STREAM="a, b", FOREBAY_TO="my lake,far=s3://bucket/x")
    assert {"a", "b"} < settings.streams.keys()
    assert {name: sink.url for name, sink in settings.sinks.items()} == {
        "lake": str(tmp_path / "my lake"),
        "far": "s3://bucket/x",
    }


def test_a_secret_in_the_environment_is_taken_whole():
    assert load(FOREBAY_TOKEN="app=one,two three").tokens["app"].secrets() == ["one,two three"]
    assert load(FOREBAY_TOKEN="a=one,b=two").tokens.keys() == {"a", "b"}


def test_a_flag_corrects_the_url_of_the_files_sink(tmp_path):
    (tmp_path / "forebay.toml").write_text('[sinks.lake]\nurl = "s3://typo"\nformat = "ndjson"')
    [sink] = load("--to", "s3://right").sinks.values()
    assert (sink.url, sink.format) == ("s3://right", "ndjson")


def test_the_files_paths_start_at_the_file(tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/f.toml").write_bytes(b'\xef\xbb\xbfspool = "s"\r\nto = "l"\r\n')
    settings = load("--config", "etc/f.toml")
    assert settings.spool == str(tmp_path / "etc/s")
    assert settings.sinks["lake"].url == str(tmp_path / "etc/l")
    assert load("--config", "etc/f.toml", "--spool", "s").spool == str(tmp_path / "s")


def test_sizes_and_durations():
    sizes = ["10GiB", "1.5 mb", "512Ki", "100"]
    assert list(map(Size.parse, sizes)) == [10 * 2**30, 1_500_000, 512 * 1024, 100]
    assert list(map(Duration.parse, ["500ms", "2m", "1h30m", "1.5"])) == [0.5, 120, 5400, 1.5]


@pytest.mark.parametrize(
    ("flags", "file", "named"),
    [
        (["--max-body", "lots"], "", "--max-body"),
        (["--flush-interval", "-1s"], "", "--flush-interval"),
        (["--listen", "8080"], "", "--listen"),
        (["--processes", "0"], "", "--processes"),
        (["--format", "csv"], "", "csv"),
        (["--lsiten", "x"], "", "--lsiten"),
        (["--listen", "0.0.0.0:0"], "", "--allow-anonymous"),
        (["--stream", "../x"], "", "../x"),
        (["--stream", "Events"], "", "case"),
        (["--to", "ftp://user:hush@host/x"], "", "ftp://host/x"),
        (["--to", "a", "--to", "b"], "", "NAME=URL"),
        (["--to", "forebay-data/spool/x"], "", "inside the spool"),
        (["--origin", "example.com"], "", "example.com"),
        ([], 'sinks.a = { url = "a", stands_in = true }', "sinks.a: unknown key `stands_in`"),
        (["--token", "app="], "", "token"),
        (["--config", "missing.toml"], "", "missing.toml"),
        ([], "lisen = 1", "lisen"),
        ([], "folder = 'x'", "folder"),
        ([], "[tokens.app]\nfile_secrets = ['hush']", "file_secrets"),
        pytest.param([], "origins = " + "[" * 5000 + "]" * 5000, "nested", id="deep"),
        ([], "listen = ", "line 1"),
        ([], "max_body = '1 000'", "max_body"),
        ([], "[streams.clicks]\nid_feld = 'x'", "id_feld"),
        ([], "[streams.clicks]\nredact = 5", "streams.clicks.redact"),
        ([], "[tokens.app]\nsecret_env = 'NOT_SET_ANYWHERE'", "NOT_SET_ANYWHERE"),
    ],
)
def test_a_bad_setting_is_named_in_one_line(tmp_path, monkeypatch, flags, file, named):
    monkeypatch.setattr("forebay.supervisor.serve.Collector.serve", None)  # nothing may start
    (tmp_path / "forebay.toml").write_text(file + "\n")
    result = CliRunner().invoke(main, ["serve", *flags])
    [line] = result.output.splitlines()
    assert (result.exit_code, named in line, "hush" in line) == (2, True, False), line
