"""Finds the lakes that a command should read, and refuses what is no lake."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from forebay.config import Settings
from forebay.config.formats import FORMATS
from forebay.config.sinks import SinkSettings, locate
from forebay.config.streams import BUILT_IN, EVENTS
from forebay.errors import BadSettings, Failure
from forebay.lake.catalog import StreamTable, find_tables
from forebay.lake.stores.base import OWN_FOLDER, Store, open_store
from forebay.spool.owner import recorded_sinks

Warn = Callable[[str], None]


class Lakes(NamedTuple):
    main: str  # that of `events`
    tables: list[StreamTable]


def open_lakes(settings: Settings, lake: str | None, sql: str | None, warn: Warn) -> Lakes:
    """With `sql`, only the tables that it may name."""
    by_stream = _lakes_by_stream(settings, warn) if lake is None else {EVENTS: locate(lake, ".")}
    main = by_stream.get(EVENTS) or next(iter(by_stream.values()))
    tables = find_tables(main, settings.streams, by_stream, sql)
    for table in tables:
        _give_options(settings, table)
    names = [*settings.streams, *(table.name for table in tables)]
    if lake is not None:
        check_lake(main, names if tables else [])
        return Lakes(main, tables)
    for url, store in {table.store.url: table.store for table in tables}.items():
        try:
            check_lake(url, names)
        except BadSettings:
            if not store.is_local:
                raise
            if url == tables[0].store.url:
                warn(f"there is no lake at {url} yet: --lake names the folder of its streams")
    return Lakes(main, tables)


def written_lakes(settings: Settings, lake: str | None, warn: Warn) -> list[str]:
    """Each lake that `open_lakes` would read a stream from."""
    found = _lakes_by_stream(settings, warn).values() if lake is None else [locate(lake, ".")]
    for url in (urls := list(dict.fromkeys(found))):
        if lake is not None or not open_store(url).is_local:
            check_lake(url, settings.streams)
    return urls


def check_lake(url: str, streams: Iterable[str]) -> None:
    """A mistyped prefix, or a folder above or below a lake, would pass for one with no events."""
    store = open_store(url)
    folders = set(store.folders())
    if not folders and not store.exists():
        raise BadSettings(f"there is no lake at {store.url}")
    if not (names := set(streams)):
        return
    is_empty = store.is_local and all(folder.startswith(".") for folder in folders)
    candidates = folders & {*BUILT_IN, *names}
    if not (is_empty or OWN_FOLDER in folders or any(_is_stream(store, f) for f in candidates)):
        raise BadSettings(f"there is no lake at {store.url}: name the folder of its streams")


def _is_stream(store: Store, folder: str) -> bool:
    """Many a bucket has a folder called `logs` or `events` that is not Forebay's."""
    logs = {format.log for format in FORMATS.values()}
    return any(name.startswith("date=") or name in logs for name in store.folders(folder))


def lost_layouts(tables: list[StreamTable]) -> list[str]:
    """Warnings, once the tables' files are listed."""
    return [
        f"_forebay/layouts lacks the columns of some files of {table.name}: to see one "
        f"that is missing, declare it under [streams.{table.name}.columns]"
        for table in tables
        if table.lost
    ]


def _give_options(settings: Settings, table: StreamTable) -> None:
    """Those of its sink, since a catalog may need a secret that the lake doesn't record."""
    for sink in settings.sinks.values():
        if sink.kind == "lake" and sink.options and sink.takes(table.name):
            store = open_store(sink.url, sink.options)
            table.store = store if store.url == table.store.url else table.store


def _lakes_by_stream(settings: Settings, warn: Warn) -> dict[str, str]:
    """The first lake that takes each: of the settings, of the spool's collector, or the default."""
    lakes = {name: sink for name, sink in settings.sinks.items() if sink.kind == "lake"}
    named = {name: sink for name, sink in lakes.items() if name not in settings.default_sinks}
    recorded: list[SinkSettings] = []
    try:
        if settings.spool_url and not named:
            from forebay.bucket.progress import latest_sinks

            collectors = latest_sinks(settings.spool_url)
        else:
            collectors = recorded_sinks(settings.spool)
    except Failure as error:
        if not named:
            raise Failure(f"{error}. Name the lake with --lake.") from None
        collectors = {}  # a damaged spool is no reason not to read the settings' lake
    for name, sink in collectors.items():
        if sink.kind != "lake":
            continue
        store = open_store(sink.url)
        # A container's collector, or one whose folder was since moved, knew it by another path.
        is_here = not store.is_local or store.exists()
        if name not in named and is_here:
            recorded.append(sink)
        elif name in named and is_here and store.url != open_store(named[name].url).url:
            warn(f"reading {named[name].location}, but this spool's collector writes {store.url}")
    whole_first = sorted(named.values(), key=lambda sink: bool(sink.where))
    sinks = [*whole_first, *recorded, *lakes.values()]
    streams = {*settings.streams, *(stream for sink in recorded for stream in sink.streams or ())}
    found = {stream: next((s.url for s in sinks if s.takes(stream)), "") for stream in streams}
    return {stream: url for stream, url in sorted(found.items()) if url}
