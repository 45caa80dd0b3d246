"""The manual's full forebay.toml, and its lists of flags and extras, against the code."""

import re
import tomllib

import msgspec
import pytest

from forebay.cli.serve import command as serve
from forebay.config.load import _DERIVED_KEYS, _DERIVED_SINK_KEYS, load_settings
from forebay.config.settings import Settings
from forebay.config.sinks import SinkSettings
from forebay.config.sources import SourceSettings
from forebay.config.streams import Stream
from forebay.config.tokens import Token
from forebay.config.webhooks import Webhook
from forebay.config.where import StreamRoute
from support.programs import ROOT

EXAMPLE = (ROOT / "examples/forebay.toml").read_text()
WITH_COMMENTED_KEYS = re.sub(r"^# (?=\w+ = )", "", EXAMPLE, flags=re.MULTILINE)
PAGE = (ROOT / "docs/settings.md").read_text()
NOT_KEYS = {*_DERIVED_KEYS, *_DERIVED_SINK_KEYS, "file_secrets", "redact_later"}


@pytest.mark.parametrize("text", [EXAMPLE, WITH_COMMENTED_KEYS], ids=["as it is", "uncommented"])
def test_the_full_file_loads(text, tmp_path, monkeypatch):
    for variable in re.findall(r'_env"? = "(\w+)"', text):
        monkeypatch.setenv(variable, variable.lower())
    for name in re.findall(r'secret_file = "(.+)"', text):
        (tmp_path / name).write_text(name)
    secrets = iter(range(100))
    (file := tmp_path / "forebay.toml").write_text(
        re.sub(r"\bSECRET\b", lambda _: f"a-long-secret-number-{next(secrets)}", text)
    )
    assert set(load_settings({}, str(file)).sinks) == {"lake", "crm", "copy"}


def test_the_full_file_has_every_setting():
    top = tomllib.loads(WITH_COMMENTED_KEYS)
    tables = {
        Settings: [top],
        Token: top["tokens"].values(),
        Webhook: top["webhooks"].values(),
        SourceSettings: top["sources"].values(),
        Stream: top["streams"].values(),
        StreamRoute: top["streams"]["events"]["routes"],
        SinkSettings: top["sinks"].values(),
    }
    for kind, written in tables.items():
        keys = {field.encode_name for field in msgspec.structs.fields(kind)} - NOT_KEYS
        assert keys == set().union(*written), kind.__name__


def test_the_page_has_every_flag_and_extra():
    flags = {(option.secondary_opts or option.opts)[0] for option in serve.params}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert not flags - set(re.findall(r"`(--[\w-]+)`", PAGE))
    extras = PAGE.partition("## Extras")[2]
    assert not project["optional-dependencies"].keys() - set(re.findall(r"`(\w+)`", extras))
