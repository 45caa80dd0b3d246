"""The `[sinks.NAME]` tables and `--to`."""

import itertools
import os
import re
from pathlib import Path
from urllib.parse import unquote

from msgspec.structs import replace

from forebay.config.clients import Options, hide_secrets, scheme_of, without_path, without_secrets
from forebay.config.formats import Format as Format
from forebay.config.streams import DEAD_LETTERS, LATER_BUILT_IN
from forebay.config.values import NAME, FrozenSection, check_name
from forebay.config.where import Where
from forebay.errors import BadSettings

DEFAULT_LAKE = "./forebay-data/lake"

UNCLAIMED = "unclaimed"  # the sink of the streams that no other takes whole

# What can hold a lake, by URL scheme. Each is imported on first use, as its client is slow to load.
STORES = {
    "": "forebay.lake.stores.folder:Folder",
    "s3": "forebay.lake.stores.s3:S3",
    "gs": "forebay.lake.stores.gcs:GoogleCloudStorage",
    "az": "forebay.lake.stores.azure:AzureBlobStorage",
}
STORE_URLS = ", ".join(f"{scheme}://" for scheme in STORES if scheme)  # for help and errors

# The module of `forebay.sinks` for each URL scheme.
_KINDS = {
    **dict.fromkeys(["file", *STORES], "lake"),
    "postgresql": "postgres",
    "postgres": "postgres",
    "kafka": "kafka",
    "nats": "nats",
    "https": "http",
    "http": "http",
}


def split_name(flag: str) -> tuple[str | None, str]:
    """Reads `URL` or `NAME=URL`."""
    named = re.fullmatch(rf"({NAME})=(.+)", flag)
    return (named[1], named[2]) if named else (None, flag)


def locate(url: str, folder: str) -> str:
    """Makes a folder absolute, and leaves other URLs as they are."""
    if scheme_of(url) == "file":
        url = unquote(url[len("file://") :])
    if scheme_of(url):
        return url
    return os.path.abspath(os.path.join(folder, os.path.expanduser(url)))


def same_place(one: str, other: str) -> bool:
    """However each is spelled: with more slashes, or through a symbolic link."""
    if one == other or scheme_of(one) != scheme_of(other):
        return one == other
    if not scheme_of(one):
        return os.path.realpath(one) == os.path.realpath(other)
    return [*filter(None, one.split("/"))][1:] == [*filter(None, other.split("/"))][1:]


class SinkSettings(FrozenSection, frozen=True):
    url: str
    format: Format | None = None  # None follows --format
    bare: bool = False
    streams: list[str] | None = None  # None takes all, but dead letters only into a lake
    where: Where | None = None  # None takes every event of those
    options: Options = {}  # for the client of a database, a broker or an Iceberg catalog
    stands_in: bool = False  # a lake that --to put in the place of a database or broker
    lacks_catalog: bool = False  # in a drain that doesn't have its collector's options

    def __repr__(self) -> str:
        return f"SinkSettings({self.location})"

    @property
    def kind(self) -> str:
        if scheme_of(self.url) not in _KINDS:
            known = ", ".join(f"{scheme}://" for scheme in _KINDS if scheme)
            raise BadSettings(f"cannot deliver to {self.location}: use a folder or {known}")
        return _KINDS[scheme_of(self.url)]

    @property
    def location(self) -> str:
        is_http = _KINDS.get(scheme_of(self.url)) == "http"
        return without_path(self.url) if is_http else without_secrets(self.url)

    def hide_secrets(self, text: str) -> str:
        """For a client library's error, which may quote the URL."""
        return hide_secrets(text, self.url, self.options)

    @property
    def is_lasting_lake(self) -> bool:
        """Only such a sink is trusted with the dead letters."""
        return self.kind == "lake" and not (self.stands_in or self.where)

    def takes(self, stream: str) -> bool:
        if self.streams is None:
            return stream != DEAD_LETTERS or self.is_lasting_lake
        return stream in self.streams


def resolve_sinks(
    tables: dict[str, SinkSettings], flags: list[str], folder: str
) -> dict[str, SinkSettings]:
    """The file's sinks, with each `--to` adding one or correcting the URL of its namesake."""
    sinks = {
        name: replace(sink, url=sink.url and locate(sink.url, folder))
        for name, sink in tables.items()
    }
    from_flags = set()
    for flag in flags:
        name, url = split_name(flag)
        sink = SinkSettings(url=url and locate(url, "."))
        name = name or sink.kind
        if name in from_flags:
            raise BadSettings(f"two sinks are called {name}: name each, as in --to NAME=URL")
        from_flags.add(name)
        sinks[name] = _redirect(name, sinks.get(name), sink)
    return sinks


def _redirect(name: str, table: SinkSettings | None, flag: SinkSettings) -> SinkSettings:
    """The sink goes on taking the same streams, and loses the settings of its old kind."""
    if name == DEAD_LETTERS and not table:
        return replace(flag, streams=[DEAD_LETTERS])
    # A sink that has no table is named after its kind, unless it was given a name.
    old_kind = _KINDS.get(scheme_of(table.url)) if table else name
    sink = replace(table or flag, url=flag.url)
    if old_kind == "lake" and table and table.url and scheme_of(table.url) != scheme_of(flag.url):
        sink = replace(sink, options={})  # a bucket's catalog can't keep a table in a folder
    if old_kind == flag.kind or old_kind not in _KINDS.values() or (table and not table.url):
        return sink
    kept = replace(flag, streams=sink.streams, where=sink.where, format=sink.format)
    return replace(kept, stands_in=flag.kind == "lake")


def fallback_lake(spool: str) -> str:
    """For the streams that no sink takes. It must be as writable and lasting as the spool."""
    if scheme_of(spool):
        return f"{spool}/lake"
    folder = Path(spool)
    inside = folder / "lake"
    beside = folder.parent / ("lake" if folder.name == "spool" else f"{folder.name}-lake")
    # Once there is one it stays, also for a reader whose rights differ from the collector's.
    if made := next(filter(os.path.isdir, (inside, beside)), None):
        return str(made)
    if not os.path.isdir(folder):
        return str(beside)  # whoever can make the spool can make this
    is_volume = folder.stat().st_dev != folder.parent.stat().st_dev
    return str(inside if is_volume or not os.access(folder.parent, os.W_OK) else beside)


def is_fallback_lake(location: str) -> bool:
    """Whether it was one for any path of the spool, or `./forebay-data/lake` in any folder."""
    return not scheme_of(location) and location.endswith(("/lake", "-lake"))


def complete_sinks(
    sinks: dict[str, SinkSettings], streams: set[str], format: Format, spool: str
) -> None:
    """Fills in what the sinks leave open, and checks that every event has one place to go."""
    fallback = fallback_lake(spool)
    if not any(sink.is_lasting_lake and sink.takes(DEAD_LETTERS) for sink in sinks.values()):
        if DEAD_LETTERS in sinks:
            raise BadSettings(f"sink {DEAD_LETTERS} must be a lake that takes that stream")
        sinks[DEAD_LETTERS] = SinkSettings(url=fallback, streams=[DEAD_LETTERS])
    # All of such a stream is kept, not only the rest: sinks plan their batches at different times,
    # so after a change of `where` an event could pass both by.
    whole = [sink for sink in sinks.values() if not sink.where]
    if unclaimed := sorted(s for s in streams if not any(sink.takes(s) for sink in whole)):
        if any(sink.where and sink.url == fallback for sink in sinks.values()):
            fallback = os.path.join(os.path.dirname(fallback), f"{UNCLAIMED}-lake")
        rest = sinks.get(UNCLAIMED, SinkSettings(url=fallback))
        lost = [stream for stream in unclaimed if rest.where or stream not in LATER_BUILT_IN]
        if UNCLAIMED in sinks and lost:
            raise BadSettings(f"no sink takes the stream {lost[0]} whole")
        sinks[UNCLAIMED] = replace(rest, streams=[*(rest.streams or ()), *unclaimed])
    for name, sink in sinks.items():
        check_name("sink", name)
        # Commands that read the file must agree with a collector that also has --format.
        names_catalog = sink.kind == "lake" and not {"uri", "uri_env", "type"}.isdisjoint(
            sink.options
        )
        own_format = sink.format or ("iceberg" if names_catalog else format)
        if sink.where:  # the ledger knows no `where`, and would trust it with dead letters
            sink = replace(sink, streams=sink.streams or sorted(filter(sink.takes, streams)))
        sinks[name] = sink = replace(sink, format=own_format)
        if not sink.url or (sink.kind == "lake" and sink.url.rstrip("/").endswith(":")):
            raise BadSettings(f"sink {name} has no folder or bucket")
        has_lines = sink.kind == "lake" and "ndjson" in str(sink.format)
        if sink.bare and not (has_lines or sink.kind == "http"):
            raise BadSettings(f"sink {name}: bare = true needs a lake in an NDJSON format, or HTTP")
        if sink.options and sink.kind == "lake" and not (names_catalog and own_format == "iceberg"):
            raise BadSettings(
                f"sink {name}: options are for PostgreSQL, Kafka, NATS and HTTP, or give the uri "
                "or type of a catalog for the format iceberg"
            )
        if unknown := set(sink.streams or ()) - streams:
            raise BadSettings(f"sink {name}: there is no stream {min(unknown)!r}")
    for (name, sink), (other_name, other) in itertools.combinations(sinks.items(), 2):
        shared = [stream for stream in streams if sink.takes(stream) and other.takes(stream)]
        if shared and same_place(sink.url, other.url):
            raise BadSettings(
                f"sinks {name} and {other_name} would both write {min(shared)} to one place"
            )
