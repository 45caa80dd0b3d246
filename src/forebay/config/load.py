"""Turns forebay.toml and the values given by flag or variable into checked settings."""

import os
import re
import tomllib
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import msgspec
from msgspec.structs import replace

from forebay.config.clients import scheme_of
from forebay.config.request import proxy_networks
from forebay.config.routes import check_sinks_where, resolve_routes, route_targets
from forebay.config.settings import Settings
from forebay.config.sinks import (
    DEFAULT_LAKE,
    STORE_URLS,
    STORES,
    SinkSettings,
    complete_sinks,
    fallback_lake,
    locate,
    resolve_sinks,
    split_name,
)
from forebay.config.sources import resolve_sources
from forebay.config.streams import resolve_streams
from forebay.config.tokens import resolve_tokens
from forebay.config.values import GIB
from forebay.config.webhooks import resolve_webhooks, webhook_streams
from forebay.config.where import Where
from forebay.errors import BadSettings

DEFAULT_FILE = "forebay.toml"

_PATH_KEYS = ("spool", "cache", "log_file", "tls_cert", "tls_key", "geoip")
_DERIVED_KEYS = {
    *("folder", "spool_url", "spool_owner", "given", "default_sinks", "files", "certificate")
}
_DERIVED_SINK_KEYS = {"stands_in", "lacks_catalog"}

T = TypeVar("T")


def find_file(named: str | None) -> str | None:
    return named or (DEFAULT_FILE if os.path.exists(DEFAULT_FILE) else None)


def load_settings(
    given: Mapping[str, Any], file: str | None = None, secrets: bool = True
) -> Settings:
    """`given` holds what flags and the environment say, which beats the file.

    A command that only reads has no need of `secrets`, and its user may have no right to them.
    """
    settings = _with_places(_read(file := find_file(file)), given, file)
    webhooks = settings.webhooks
    named = [*settings.stream, *webhook_streams(webhooks).values()]
    named += route_targets(settings.streams, named)
    streams = resolve_routes(resolve_streams(settings.streams, named))
    names, tokens = set(streams), settings.tokens
    if secrets:
        tokens = resolve_tokens(tokens, settings.token, names, settings.folder)
        webhooks = resolve_webhooks(webhooks, settings.folder)
    asked_for = resolve_sinks(settings.sinks, settings.to, settings.folder)
    if "format" in given:
        asked_for = {name: replace(s, format=settings.format) for name, s in asked_for.items()}
    lake = fallback_lake(settings.spool_url) if settings.spool_url else locate(DEFAULT_LAKE, ".")
    sinks = dict(asked_for) or {"lake": SinkSettings(url=lake)}
    complete_sinks(sinks, names, settings.format, settings.spool_url or settings.spool)
    check_sinks_where(sinks, streams)
    settings = replace(
        settings,
        streams=streams,
        tokens=tokens,
        webhooks=webhooks,
        sinks=sinks,
        given=[*given, "config"] if file else [*given],
        default_sinks=[name for name in sinks if name not in asked_for],
        sources=resolve_sources(settings.sources, settings.from_, streams, sinks),
    )
    _check(settings)
    return settings


def load_only(keys: Collection[str], given: Mapping[str, Any], file: str | None) -> Settings:
    """Just these keys. The others may be wrong, or make sense only with a collector's own flags."""
    written = _read(file := find_file(file))
    written, given = ({k: v for k, v in values.items() if k in keys} for values in (written, given))
    return _with_places(written, given, file)


def _with_places(written: dict[str, Any], given: Mapping[str, Any], file: str | None) -> Settings:
    """Typed values, with each path made absolute from where it was written."""
    settings = _convert(written | dict(given), given, file)
    folder = os.path.dirname(os.path.abspath(file)) if file else os.getcwd()
    from_file = written.keys() - given.keys()
    places: dict[str, Any] = {"folder": folder}
    for key in _PATH_KEYS:
        if (path := getattr(settings, key)) == "":
            raise BadSettings(f"{key} is empty")
        if path:
            places[key] = locate(path, folder if key in from_file else ".")
    if scheme := scheme_of(places["spool"]):
        places["spool_url"] = url = places["spool"].rstrip("/")
        if scheme not in STORES or not re.fullmatch(r"\w+://[\w.-]+(/[^?]*)?", url):
            raise BadSettings(
                f"the spool must be a folder, or a bucket ({STORE_URLS}) and a prefix, with its "
                "credentials in the environment"
            )
        places["spool"] = os.path.join(places["cache"], f"{zlib.crc32(os.fsencode(url)):08x}")
    if "to" in from_file:
        places["to"] = [
            (f"{name}=" if name else "") + locate(url, folder)
            for name, url in map(split_name, settings.to)
        ]
    return replace(settings, **places)


def _read(file: str | None) -> dict[str, Any]:
    if not file:
        return {}
    try:
        written = tomllib.loads(Path(file).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise BadSettings(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise BadSettings(f"{file} is not UTF-8 (byte {error.start}): save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise BadSettings(f"{file} is not valid TOML: {error}") from None
    except (RecursionError, ValueError):
        raise BadSettings(f"{file} has a value that is too long or too deeply nested") from None
    if derived := _DERIVED_KEYS & written.keys():
        raise BadSettings(f"{file}: unknown key `{min(derived)}`")
    sinks = written.get("sinks")
    for name, sink in sinks.items() if isinstance(sinks, dict) else ():
        if isinstance(sink, dict) and (derived := _DERIVED_SINK_KEYS & sink.keys()):
            raise BadSettings(f"{file}: sinks.{name}: unknown key `{min(derived)}`")
    return written


def _convert(values: dict[str, Any], given: Mapping[str, Any], file: str | None) -> Settings:
    def convert(value: object, kind: type[T], where: str = "") -> T:
        try:
            return msgspec.convert(value, kind, strict=False, dec_hook=_parse_value)
        except msgspec.ValidationError as error:
            problem, _, path = str(error).partition(" - at ")
            problem = problem.replace("Object contains unknown field", "unknown key")
            key = (where + path.strip("`$").replace("[...]", ".*")).lstrip(".")
            if not where and (flag := re.split(r"[.\[]", key)[0]) in given:
                raise BadSettings(f"--{flag.replace('_', '-')}: {problem}") from None
            raise BadSettings(": ".join(filter(None, [file, key, problem]))) from None

    # `streams = ["clicks"]` is the natural way to name streams that have no settings.
    if isinstance(values.get("streams"), list):
        values["streams"] = {str(name): {} for name in values["streams"]}
    for field in msgspec.structs.fields(Settings):
        key, value = field.encode_name, values.get(field.encode_name)
        if isinstance(value, str) and list[str] in get_args(field.type):
            values[key] = [value]
        elif isinstance(value, dict) and get_origin(field.type) is dict:
            # One at a time, because msgspec's errors leave out a table's name.
            kind = get_args(field.type)[1]
            values[key] = {name: convert(t, kind, f"{key}.{name}") for name, t in value.items()}
    return convert(values, Settings)


def _parse_value(kind: Any, value: object) -> object:
    return kind.parse(value if kind is Where else str(value))


def _check(settings: Settings) -> None:
    if settings.max_body > GIB:
        raise BadSettings("--max-body can be 1GiB at most")
    if settings.shutdown_delay >= settings.shutdown_timeout:
        raise BadSettings("--shutdown-timeout must be longer than --shutdown-delay")
    if not 0 < settings.commit_interval <= 2:
        raise BadSettings("--commit-interval must be more than 0s, and 2s at most")
    if settings.takeover_after < 1:
        raise BadSettings("--takeover-after must be 1s at least")
    if settings.tls_key and not settings.tls_cert:
        raise BadSettings("--tls-key needs --tls-cert")
    proxy_networks(settings.trusted_proxies)
    for path in settings.envelope_paths:
        if not re.fullmatch(r"/[^?#\s]*", path):
            raise BadSettings(f"--envelope-path {path!r} must be a path such as /api/collect")
    for origin in settings.origins:
        if not re.fullmatch(r"\*|null|[A-Za-z][\w+.-]*://[^/*\s]+/?", origin):
            raise BadSettings(f"--origin {origin!r} must be * or like https://app.example.com")
    for name, sink in settings.sinks.items():
        for spool in filter(None, [settings.spool, settings.spool_url]):
            if name not in settings.default_sinks and Path(sink.url).is_relative_to(spool):
                raise BadSettings(f"sink {name} is inside the spool, {spool}")
