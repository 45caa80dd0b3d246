"""Finds one stream in the running collector's lakes."""

from forebay.config import Settings
from forebay.errors import Failure
from forebay.lake.catalog import StreamTable
from forebay.query.lakes import open_lakes


def stored_table(settings: Settings, stream: str) -> StreamTable:
    for table in open_lakes(settings, None, stream, lambda _: None).tables:
        if table.name == stream:
            return table
    raise Failure(f"no lake has the stream {stream}")


def goes_to_a_lake(settings: Settings, stream: str) -> bool:
    return any(sink.kind == "lake" and sink.takes(stream) for sink in settings.sinks.values())
