"""How a collector files its events, recorded for whoever delivers the rest of them.

That is often a `drain` on another machine, which has the sinks' URLs and no settings file.
"""

from collections.abc import Mapping
from typing import Self

import msgspec
from msgspec.structs import asdict, replace

from forebay.config import Settings
from forebay.config.sinks import UNCLAIMED, Format, SinkSettings, complete_sinks, same_place
from forebay.config.streams import DEAD_LETTERS, ColumnType, Stream
from forebay.config.where import Condition, Where


class StreamFiling(msgspec.Struct, omit_defaults=True):
    columns: dict[str, ColumnType] = {}
    time_field: str | None = None
    time_zone: str | None = None
    partition_by: list[str] = []
    request: list[str] = []


class SinkFiling(msgspec.Struct, kw_only=True):
    location: str
    streams: list[str] | None = None
    where: tuple[Condition, ...] = ()
    format: Format | None = None
    bare: bool = False

    @classmethod
    def of(cls, sink: SinkSettings) -> Self:
        return cls(
            location=sink.location,
            streams=sink.streams,
            where=tuple(sink.where or ()),
            format=sink.format,
            bare=sink.bare,
        )

    def applied_to(self, sink: SinkSettings) -> SinkSettings:
        if self.where != (sink.where or ()):
            sink = replace(sink, where=Where(self.where) or None, streams=self.streams)
        if same_place(self.location, sink.location):
            sink = replace(sink, format=self.format, bare=self.bare)
        return sink


class Filing(msgspec.Struct):
    streams: dict[str, StreamFiling] = {}
    sinks: dict[str, SinkFiling] = {}

    @classmethod
    def of(cls, settings: Settings) -> Self:
        sinks = {name: SinkFiling.of(sink) for name, sink in settings.sinks.items()}
        return cls(stream_filings(settings), sinks)

    def fill_in(self, settings: Settings) -> Settings:
        """For a drain of a disk. A settings file has the last word, and so has --format."""
        streams = with_recorded_streams(settings, self.streams)
        if "config" in settings.given:
            return replace(settings, streams=streams)
        fallbacks = {DEAD_LETTERS, UNCLAIMED}.intersection(settings.default_sinks)
        sinks = {name: sink for name, sink in settings.sinks.items() if name not in fallbacks}
        asked_for = sinks.keys() - settings.default_sinks
        for name in sinks.keys() & self.sinks.keys():
            recorded = self.sinks[name]
            if "format" in settings.given and recorded.format != settings.format:
                recorded = replace(recorded, format=settings.format, bare=False)
            sinks[name] = replace(recorded.applied_to(sinks[name]), streams=recorded.streams)
            streams = dict.fromkeys(recorded.streams or (), Stream()) | streams
        complete_sinks(sinks, set(streams), settings.format, settings.spool)
        unasked = [name for name in sinks if name not in asked_for]
        return replace(settings, streams=streams, sinks=sinks, default_sinks=unasked)


def stream_filings(settings: Settings) -> dict[str, StreamFiling]:
    """Of the streams that have any such setting."""
    filings = {
        name: msgspec.convert(stream, StreamFiling, from_attributes=True)
        for name, stream in settings.streams.items()
    }
    return {name: filing for name, filing in filings.items() if filing != StreamFiling()}


def with_recorded_streams(
    settings: Settings, recorded: Mapping[str, StreamFiling]
) -> dict[str, Stream]:
    """Leaves alone those that a settings file speaks for, as it may mend a column."""
    return settings.streams | {
        name: replace(settings.streams.get(name, Stream()), **asdict(filing))
        for name, filing in recorded.items()
        if name not in settings.streams or "config" not in settings.given
    }
