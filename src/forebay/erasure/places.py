"""Everywhere that the settings, or the spool's last collector, put events."""

import contextlib
import os
import re
from pathlib import Path

from forebay.config import Settings
from forebay.config.sinks import SinkSettings, locate
from forebay.config.values import NAME
from forebay.erasure.copies import at_sink, in_folder_or_bucket
from forebay.erasure.record import Copy
from forebay.errors import BadSettings, Failure
from forebay.lake.progress import read_reports
from forebay.lake.stores.base import ERASURES_FOLDER, RETIRED_FOLDER, Store, open_store
from forebay.spool.ledger import Ledger
from forebay.spool.owner import recorded_sinks, spool_errors


class Places:
    def __init__(self, settings: Settings, lake: str | None) -> None:
        self._settings = settings
        self.spool = settings.spool if Path(settings.spool, "segments").exists() else None
        if settings.spool_url:
            from forebay.bucket.progress import latest_sinks

            self.recorded = latest_sinks(settings.spool_url)
        else:
            self.recorded = recorded_sinks(settings.spool)
        sinks = [*settings.sinks.values(), *self.recorded.values()]
        self.named_lake = lake and locate(lake, ".")
        self._lake_sinks = _of_kind(sinks, "lake")
        self._lake_sinks += [SinkSettings(self.named_lake)] if self.named_lake else []
        self.lakes: dict[str, Store] = {}  # by their real paths or URLs
        self.missing_lakes: set[str] = set()
        self.find_lakes()
        self.databases = {n: s for n, s in settings.sinks.items() if s.kind == "postgres"}
        known = {sink.location for sink in self.databases.values()}
        # The spool keeps no password.
        self.unnamed_databases = {sink.location for sink in _of_kind(sinks, "postgres")} - known
        self.brokers = {s.location for s in sinks if s.kind not in ("lake", "postgres")}
        if not self.locations:
            raise BadSettings(
                "there is no lake, database or spool here: give the collector's --config, "
                "--spool or --to, or a --lake"
            )

    def find_lakes(self) -> None:
        """A folder is made by its first batch."""
        unasked = {self._settings.sinks[name].url for name in self._settings.default_sinks}
        self.missing_lakes.clear()
        for sink in self._lake_sinks:
            store = open_store(sink.url, sink.options)
            if not store.is_local:
                self.lakes.setdefault(store.url, store)
            elif store.exists():
                self.lakes.setdefault(os.path.realpath(store.url), store)
            elif sink.url not in unasked:
                self.missing_lakes.add(store.url)

    @property
    def locations(self) -> list[str]:
        lakes = [store.url for store in self.lakes.values()]
        databases = [sink.location for sink in self.databases.values()]
        return [*lakes, *databases, *filter(None, [self.spool])]

    def copies(self) -> list[Copy]:
        """Of the record."""
        folders = [*filter(None, [self.spool]), *(store.url for store in self.lakes.values())]
        databases = (at_sink(self._settings, name) for name in self.databases)
        return [*map(in_folder_or_bucket, folders), *filter(None, databases)]

    def check_collectors(self, lake: Store) -> None:
        """Fails if one of the lake's would go on storing what is erased."""
        if self._settings.spool_url:  # they all read the record there
            return
        latest = {r.collector: r for r in sorted(read_reports(lake), key=lambda r: r.number)}
        if self.recorded:  # its collector reads the spool's copy
            spool = self._settings.spool
            with spool_errors(spool), contextlib.closing(Ledger.inspect(spool)) as ledger:
                latest.pop(ledger.identity().id, None)
        for report in latest.values():
            if report.misses_erasures and not report.retired:
                raise Failure(
                    f"collector {report.collector} on {report.host} may not read the record of "
                    f"erasures, so it won't apply this one: let it list and get {ERASURES_FOLDER}/"
                    ", or if it is gone, use forebay complete now --forget"
                )

    def streams(self) -> set[str]:
        """Those that the settings have, or the spool's collector had."""
        if not self.recorded or self._settings.spool_url:
            recorded = (stream for sink in self.recorded.values() for stream in sink.streams or ())
            return {*self._settings.streams, *recorded}
        spool = self._settings.spool
        with spool_errors(spool), contextlib.closing(Ledger.inspect(spool)) as ledger:
            return {*self._settings.streams, *(cursor.stream for cursor in ledger.cursors.all())}


def streams_in(store: Store) -> list[str]:
    """Also one whose last files were replaced, and are only kept for running queries."""
    names = {*store.folders(), *store.folders(RETIRED_FOLDER)}
    return sorted(name for name in names if re.fullmatch(NAME, name))


def _of_kind(sinks: list[SinkSettings], kind: str) -> list[SinkSettings]:
    return [sink for sink in sinks if sink.kind == kind]
