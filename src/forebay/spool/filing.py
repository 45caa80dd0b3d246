"""How a collector files its events, recorded for whoever delivers the rest of them.

That is often a `drain` on another machine, which has the sinks' URLs and no settings file.
"""

from functools import partial
from typing import Self

import msgspec
from msgspec.structs import asdict, replace

from forebay.config import Settings
from forebay.config.sinks import UNCLAIMED, Format, SinkSettings, complete_sinks, same_place
from forebay.config.streams import DEAD_LETTERS, ColumnType, Stream
from forebay.config.where import Condition, Where

_FALLBACKS = frozenset({DEAD_LETTERS, UNCLAIMED})


class StreamFiling(msgspec.Struct, omit_defaults=True):
    columns: dict[str, ColumnType] = {}
    time_field: str | None = None
    time_zone: str | None = None
    partition_by: list[str] = []
    request: list[str] = []


class SinkFiling(msgspec.Struct, omit_defaults=True):
    location: str
    streams: list[str] | None = None
    where: tuple[Condition, ...] = ()
    format: Format | None = None
    bare: bool = False
    has_catalog: bool = False

    @classmethod
    def of(cls, sink: SinkSettings) -> Self:
        where, has_catalog = tuple(sink.where or ()), sink.kind == "lake" and bool(sink.options)
        return cls(sink.location, sink.streams, where, sink.format, sink.bare, has_catalog)

    def applied_to(self, sink: SinkSettings) -> SinkSettings:
        if self.where != (sink.where or ()):
            sink = replace(sink, where=Where(self.where) or None, streams=self.streams)
        if same_place(self.location, sink.location):
            lacks_catalog = self.has_catalog and not sink.options
            sink = replace(sink, format=self.format, bare=self.bare, lacks_catalog=lacks_catalog)
        return sink

    def restored(self, sink: SinkSettings, settings: Settings) -> SinkSettings:
        """Of one that is given by its URL alone."""
        # Also at another URL: it may be mistyped, and a batch that is begun keeps its format.
        is_lake = sink.kind == SinkSettings(self.location).kind == "lake"
        if is_lake and "format" not in settings.given:
            sink = replace(sink, format=self.format, bare=self.bare)
        return replace(self.applied_to(sink), streams=self.streams)


class Filing(msgspec.Struct):
    streams: dict[str, StreamFiling] = {}  # those that have any such setting
    sinks: dict[str, SinkFiling] = {}

    @classmethod
    def of(cls, settings: Settings) -> Self:
        streams = {
            name: filing
            for name, stream in settings.streams.items()
            if (filing := msgspec.convert(stream, StreamFiling, from_attributes=True))
            != StreamFiling()
        }
        return cls(streams, {name: SinkFiling.of(sink) for name, sink in settings.sinks.items()})

    def fill_in(self, settings: Settings) -> Settings:
        """A settings file has the last word on its sinks and streams, as it may mend them."""
        has_file = "config" in settings.given
        streams = settings.streams | {
            name: replace(settings.streams.get(name, Stream()), **asdict(filing))
            for name, filing in self.streams.items()
            if not (has_file and name in settings.streams)
        }
        if has_file or not self.sinks:
            return replace(settings, streams=streams)
        given_as = self._given_as(settings)
        fallbacks = _FALLBACKS.intersection(settings.default_sinks)  # which are worked out anew
        spent = {*given_as.values(), *fallbacks}
        sinks = {name: sink for name, sink in settings.sinks.items() if name not in spent}
        for name, given in given_as.items():
            if given not in fallbacks:
                sinks[name] = self.sinks[name].restored(settings.sinks[given], settings)
        named = (stream for sink in sinks.values() for stream in sink.streams or ())
        streams = dict.fromkeys(named, Stream()) | streams
        asked_for = [n for n in sinks if given_as.get(n, n) not in settings.default_sinks]
        complete_sinks(sinks, set(streams), settings.format, settings.spool_url or settings.spool)
        unasked = [name for name in sinks if name not in asked_for]
        return replace(settings, streams=streams, sinks=sinks, default_sinks=unasked)

    def _given_as(self, settings: Settings) -> dict[str, str]:
        """For each recorded sink, the one that the settings give at its place, or else its name.

        One URL stands for all sinks of a lake. Those of a database may differ in their options.
        """
        found = {}
        for name, recorded in self.sinks.items():
            at_place = partial(same_place, recorded.location)
            there = [given for given, sink in settings.sinks.items() if at_place(sink.location)]
            is_alone = sum(at_place(other.location) for other in self.sinks.values()) == 1
            if name in there:
                found[name] = name
            elif others := [given for given in there if {name, given}.isdisjoint(_FALLBACKS)]:
                is_shared = is_alone or settings.sinks[others[0]].kind == "lake"
                if is_shared and name not in settings.sinks and name not in settings.forget_sink:
                    found[name] = others[0]
        moved = self.sinks.keys() & settings.sinks.keys() - {*found.values()}
        return found | {name: name for name in moved}
