"""The `[streams.NAME]` tables and `--stream`."""

import re
import zoneinfo
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from forebay.config import request
from forebay.config.retention import Retention
from forebay.config.values import Duration, FrozenSection, check_name
from forebay.config.where import StreamRoute
from forebay.errors import BadSettings

EVENTS, SEGMENT, LOGS, DEAD_LETTERS = _RESERVED = ("events", "segment", "logs", "dead_letters")
# Built in after 0.1.0, whose settings may have them in another letter case, or give them no sink.
TRACES, METRICS = LATER_BUILT_IN = ("traces", "metrics")
BUILT_IN = (*_RESERVED, *LATER_BUILT_IN)

ColumnType = Literal["string", "int64", "float64", "bool", "timestamp"]

_OWN_COLUMNS = ("id", "received_at", "source", "version", "meta", "data", "date", "hour")
_KEY = r'(?:[^.\\"\x00-\x1f]|\\\.)+'
PATH = rf"{_KEY}(?:\.{_KEY})*"
_MAX_NAME_BYTES = 63  # PostgreSQL cuts longer ones short


def split_path(path: str) -> list[str]:
    """The keys of `app.version`. A backslash keeps a dot inside its key."""
    return [key.replace("\\.", ".") for key in re.split(r"(?<!\\)\.", path)]


def keys_in_meta(path: str) -> list[str]:
    """A field `meta.X` that the event lacks is the `X` of its row's `meta`. Others have no keys."""
    first, *keys = split_path(path)
    return keys if first == "meta" else []


def covers(redact: Iterable[str], path: str) -> bool:
    """Whether these paths hide all of the value at `path`."""
    return _folded(path).startswith(tuple(map(_folded, redact)))


def overlaps(redact: Iterable[str], path: str) -> bool:
    """Whether these paths hide the value at `path`, or a part of it."""
    return any(covers([other], path) or covers([path], other) for other in redact)


def _folded(path: str) -> str:
    return path.casefold().replace("\\.", ".") + "."


def column_problem(path: str) -> str | None:
    """Why a field can't be a column, if it can't."""
    if not re.fullmatch(PATH, path):
        return "is not a path such as app.version"
    if len(path.encode()) > _MAX_NAME_BYTES:
        return f"is longer than {_MAX_NAME_BYTES} bytes"
    if path.lower() in _OWN_COLUMNS:
        return f"clashes with the built-in column {path.lower()}"
    return None


class Stream(FrozenSection, frozen=True):
    id_field: str | list[str] | None = None
    time_field: str | None = None
    time_zone: str | None = None  # for times with no offset
    partition_by: list[str] = []
    columns: dict[str, ColumnType] = {}
    schema: str | None = None  # a path from Settings.folder
    transform: str | None = None  # module:function
    transform_timeout: Duration = Duration(5)  # for all the events of a request
    transform_workers: Annotated[int, Meta(ge=1, le=1024)] = 8
    redact: list[str] = []
    retention: Retention | None = None
    request: list[str] = []  # once resolved, each entry has its place in `columns` too
    routes: list[StreamRoute] = []
    redact_later: list[str] = []  # not a key: what the streams that its routes lead to redact

    @property
    def hidden(self) -> list[str]:
        """The paths that may be redacted in an event, wherever it goes from here."""
        return self.redact + self.redact_later

    @property
    def request_columns(self) -> list[str]:
        return list(map(request.column_of, self.request))

    @property
    def own_columns(self) -> dict[str, ColumnType]:
        """Those that are written under `columns`."""
        return {
            path: kind for path, kind in self.columns.items() if path not in self.request_columns
        }

    @property
    def reads_call_times(self) -> bool:
        """Whether a Segment call's time matters to it, and so whether the call's clock is right."""
        is_typed = self.columns.get(request.TIMESTAMP) == "timestamp"
        return is_typed or self.time_field in (request.TIMESTAMP, request.ORIGINAL_TIMESTAMP)


def reach(streams: Mapping[str, Stream], name: str) -> list[str]:
    """The stream, and then all that its events may be routed to."""
    found = [name]
    for known in found:
        targets = dict.fromkeys(route.to for route in streams[known].routes)
        found += [target for target in targets if target and target not in found]
    return found


def own_spelling(built_in: str, streams: Iterable[str]) -> str:
    return next((name for name in streams if name.lower() == built_in), built_in)


def resolve_streams(tables: dict[str, Stream], flags: list[str]) -> dict[str, Stream]:
    later = (own_spelling(name, [*flags, *tables]) for name in LATER_BUILT_IN)
    streams = {name: Stream() for name in (*_RESERVED, *later, *flags)} | tables
    # SQL ignores letter case, and so do some file systems.
    folded: dict[str, str] = {}
    for name in streams:
        check_name("stream", name)
        if folded.setdefault(name.lower(), name) != name:
            raise BadSettings(f"streams {folded[name.lower()]} and {name} differ only by case")
        streams[name] = _with_request_columns(name, streams[name])
        _check_fields(name, streams[name])
    return streams


def _with_request_columns(name: str, stream: Stream) -> Stream:
    columns = dict(stream.columns)
    for entry in stream.request:
        problem = request.entry_problem(entry)
        if name == DEAD_LETTERS:
            problem = "is not needed: a dead letter's meta has what its own stream asks for"
        elif (column := request.column_of(entry)) in columns:
            problem = f"makes the column {column}, which the stream already has"
        if problem:
            raise BadSettings(f"stream {name}: request {entry!r} {problem}")
        columns[column] = "bool" if entry == "bot" else "string"
    return replace(stream, columns=columns)


def _check_fields(name: str, stream: Stream) -> None:
    if (path := stream.time_field) is not None and not re.fullmatch(PATH, path):
        raise BadSettings(f"stream {name}: time_field {path!r} is not a path such as context.time")
    if (zone := stream.time_zone) is not None and not _is_time_zone(zone):
        raise BadSettings(f"stream {name}: time_zone {zone!r} is not a zone such as Europe/Berlin")
    if len(set(stream.partition_by)) < len(stream.partition_by):
        raise BadSettings(f"stream {name}: partition_by names a field twice")
    folded: dict[str, str] = {}
    # Query engines show a partition as a column too.
    for kind, paths in (("column", stream.columns), ("partition_by", stream.partition_by)):
        for path in paths:
            if problem := column_problem(path):
                raise BadSettings(f"stream {name}: {kind} {path!r} {problem}")
            if (other := folded.setdefault(path.lower(), path)) != path:
                raise BadSettings(f"stream {name}: {kind} {path!r} clashes with {other!r}")


def _is_time_zone(name: str) -> bool:
    # These two are files beside the zones, and mean something else on each machine.
    return name in zoneinfo.available_timezones() - {"localtime", "Factory"}
