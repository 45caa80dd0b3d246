import pytest

from forebay.brokers import BrokerUrl
from forebay.config.clients import hide_secrets, without_secrets
from forebay.config.load import load_settings
from forebay.errors import BadSettings
from forebay.sinks import open_sink
from support.collector import forebay


@pytest.mark.parametrize(
    "url",
    [
        "nats://hush@host:1/a",
        "nats://me:hush@host:1/a",
        "nats://me:a/hush?b@c@host:1/a",
        "nats://me:hush?b=c@host:1/a",
        "nats://host:1/a?password=hush",
        "nats://host:1/a?password=a@hush",
        "nats://me@host:1/a?password=a@hush",
        "nats://me:hush@host:1/a?token=a@hush/b",
    ],
)
def test_a_location_holds_no_secret(url):
    assert without_secrets(url) == "nats://host:1/a"


def test_an_error_loses_the_secrets_that_it_quotes():
    url = "kafka://me:p%40ss@host/t?ssl.key.password=k3y"
    text = f"{url} p@ss p%40ss k3y 'tok' for me at host"
    hidden = hide_secrets(text, url, {"sasl.oauthbearer.client.secret": "tok"})
    assert hidden == "kafka://host/t *** *** *** '***' for me at host"


def test_a_broker_url_and_its_options(monkeypatch):
    monkeypatch.setenv("TEST_SECRET", "hush")
    table = {"linger": {"ms": 5}, "a": 1, "ssl": {"key.password_env": "TEST_SECRET"}}
    url = BrokerUrl.parse("kafka://m%40e:p+w@one:1,[::1]:2,three/topic?a=b+c%20d", table)
    assert (url.user, url.password, url.topic) == ("m@e", "p+w", "topic")
    assert url.servers == ["one:1", "[::1]:2", "three"]
    assert url.options == {"linger.ms": 5, "a": "b+c d", "ssl.key.password": "hush"}


def test_sinks_are_named_by_kind_and_dead_letters_get_a_lake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sinks = load_settings({"to": ["postgres://h/d", "nats://h/s", "kafka://h/t"]}).sinks
    assert list(sinks) == ["postgres", "nats", "kafka", "dead_letters"]
    assert [name for name, sink in sinks.items() if sink.takes("dead_letters")] == ["dead_letters"]


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("kafka://me:hush@127.0.0.1:9", "must be like kafka://host:9092/topic"),
        ("kafka://me:hush@127.0.0.1:9/a/b", "a Kafka topic holds only"),
        ("kafka://me:hush@127.0.0.1:9/t?lingr.ms=1", "lingr.ms"),
        ("kafka://me:hush@127.0.0.1:9/t?acks=0", "acks cannot be changed"),
        ("nats://hush@127.0.0.1:9/a.*", "no wildcard"),
        ("nats://hush@127.0.0.1:9/a?tokn=hush", "unknown option `tokn`"),
        ("nats://hush@127.0.0.1:9/a?tls_ca_file=missing.pem", "cannot load missing.pem"),
        ("nats://127.0.0.1:9/a?token_env=TEST_UNSET", "token_env names is not set"),
        ("postgres://me:hush@127.0.0.1:9/d?sslmod=require", "sslmod"),
        ("mysql://me:hush@127.0.0.1:9/d", "use a folder or"),
    ],
)
def test_a_bad_url_is_refused_without_its_secret(delivery, url, words):
    with pytest.raises(BadSettings, match=words) as refusal:
        delivery(url)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    ("extra", "module", "command"),
    [
        ("postgres", "psycopg", "serve --to postgres://127.0.0.1:9/x"),
        ("nats", "nats", "serve --to nats://127.0.0.1:9/x"),
        ("kafka", "confluent_kafka", "serve --to kafka://127.0.0.1:9/x"),
        ("nats", "nats", "serve --from nats://127.0.0.1:9/x"),
        ("kafka", "confluent_kafka", "serve --from kafka://127.0.0.1:9/x"),
        ("schema", "jsonschema_rs", "check --config schema.toml"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, extra, module, command):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{module!r}] = None")
    (tmp_path / "schema.toml").write_text('streams.events.schema = "schema.json"')
    addresses = "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"
    result = forebay(*command.split(), *addresses, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert f'pip install ".[{extra}]"' in line


def test_a_secrets_variable_is_needed_only_to_connect(tmp_path, monkeypatch):
    file = tmp_path / "forebay.toml"
    file.write_text('[sinks.db]\nurl = "postgres://h/d"\noptions.password_env = "TEST_SECRET"')
    settings = load_settings({}, str(file))
    with pytest.raises(BadSettings, match="password_env"):
        open_sink("db", settings)
    monkeypatch.setenv("TEST_SECRET", "hush")
    assert settings.sinks["db"].hide_secrets("no hush") == "no ***"


@pytest.mark.parametrize("urls", [("lake", "link"), ("s3://bucket/lake", "s3://bucket//lake/")])
def test_two_spellings_of_a_lake_are_one_place(tmp_path, monkeypatch, urls):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("lake")
    with pytest.raises(BadSettings, match="to one place"):
        load_settings({"to": [f"a={urls[0]}", f"b={urls[1]}"]})
