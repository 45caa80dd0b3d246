"""Which sink a backfill fills, from which lake, and how far it may go beside a collector."""

import contextlib
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from time import monotonic, sleep
from typing import NamedTuple

from msgspec.structs import replace

from forebay.config import Settings
from forebay.config.sinks import SinkSettings, locate, same_place, split_name
from forebay.config.streams import Stream
from forebay.errors import BadSettings, Failure
from forebay.lake.catalog import StreamTable
from forebay.lake.progress import Report, judge, read_reports, show_time
from forebay.lake.stores.base import Store, open_store
from forebay.spool.ledger import Ledger
from forebay.spool.owner import recorded_sinks, spool_errors

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_CATCH_UP_SECONDS = 150  # by default, a collector that works needs two minutes at most
_POLL_SECONDS = 2


class Lake(NamedTuple):
    url: str
    options: dict[str, object]

    @classmethod
    def of(cls, store: Store) -> "Lake":
        return cls(store.url, store.table_options)

    def open(self) -> Store:
        return open_store(self.url, self.options)

    def table(self, name: str, stream: Stream) -> StreamTable:
        """With `data` as it was stored. Upkeep spares its files while it lives, so make it anew."""
        table = StreamTable.find(name, self.open(), stream)
        table.columns = {}
        return table


class Target(NamedTuple):
    name: str
    sink: SinkSettings

    @property
    def lake(self) -> Lake | None:
        is_lake = self.sink.kind == "lake"
        return Lake.of(open_store(self.sink.url, self.sink.options)) if is_lake else None

    @property
    def knows_ids(self) -> bool:
        """Whether a row that it has is skipped."""
        return self.sink.kind in ("lake", "postgres")

    def is_at(self, sink: SinkSettings) -> bool:
        return same_place(sink.location, self.sink.location)


def find_target(settings: Settings, text: str) -> Target:
    """Takes the name of a sink, or what `--to` takes."""
    if text in settings.sinks:
        target = Target(text, settings.sinks[text])
    elif "/" not in text:
        raise BadSettings(
            f"there is no sink {text!r}, only {', '.join(settings.sinks)}: give the collector's "
            "--config or --to, or a URL, or a folder as ./NAME"
        )
    else:
        name, url = split_name(text)
        sink = SinkSettings(url=locate(url, "."), format=settings.format)
        own = (Target(n, s) for n, s in settings.sinks.items() if s.url == sink.url)
        name = name or sink.kind
        target = next(own, Target(f"{name}-backfill" if name in settings.sinks else name, sink))
    if target.lake and target.sink.bare:
        raise BadSettings(
            f"sink {target.name} is bare, so it has no ids to show which events it lacks: "
            "backfill it with bare = false"
        )
    return target


def without(settings: Settings, target: Target) -> Settings:
    """For finding the lake to read, which is the first one that is not the target."""
    others = {name: sink for name, sink in settings.sinks.items() if not target.is_at(sink)}
    return replace(settings, sinks=others)


def wait_for_collectors(
    settings: Settings, lakes: set[str], until: datetime, warn: Callable[[str], None]
) -> None:
    """Fails unless they have delivered the range to the lakes that are read."""
    deadline = monotonic() + _CATCH_UP_SECONDS
    for lake in map(open_store, lakes):
        has_warned = False
        while reports := _reports(settings, lake, until):
            answer, reasons = judge(reports, until, datetime.now(UTC))
            if answer == "yes":
                break
            problem = f"{lake.url} lacks some of this range: {'; '.join(reasons)}"
            if answer == "unknown" or monotonic() >= deadline:
                raise Failure(f"{problem}. Try again later, or give an earlier --until.")
            if not has_warned:
                warn(f"waiting, as {problem}")
            has_warned = True
            sleep(_POLL_SECONDS)


def _reports(settings: Settings, lake: Store, until: datetime) -> list[Report]:
    if settings.spool_url:
        from forebay.bucket.progress import exact_reports, fleet_heads

        return exact_reports(fleet_heads(settings.spool_url), lake)
    # One that has stopped holds nothing, and what it takes after a restart reaches the sink.
    reports = [replace(r, retired=r.retired or r.stopped) for r in read_reports(lake)]
    own = _own_backlogs(settings, Target("", SinkSettings(lake.url)))
    if own and all(oldest >= until for oldest in own.oldest):
        return [report for report in reports if report.collector != own.collector]
    return reports


class _Backlogs(NamedTuple):
    collector: str
    has_sink: bool
    oldest: list[datetime]  # of each


def _own_backlogs(settings: Settings, place: Target, stream: str | None = None) -> _Backlogs | None:
    """The spool at hand knows better than a report, which its collector may have failed to make."""
    spool = settings.spool
    if settings.spool_url or not (sinks := recorded_sinks(spool)):
        return None
    names = [n for n, s in sinks.items() if place.is_at(s) and (not stream or s.takes(stream))]
    with spool_errors(spool), contextlib.closing(Ledger.inspect(spool)) as ledger:
        backlogs = [item for name in names for item in ledger.cursors.backlog(name).items()]
        oldest = [b.oldest or 0 for name, b in backlogs if stream in (None, name)]
        times = [EPOCH + timedelta(microseconds=micros) for micros in oldest]
        return _Backlogs(ledger.identity().id, bool(names), times)


def end_beside_collectors(
    settings: Settings, target: Target, stream: str, until: datetime, warn: Callable[[str], None]
) -> datetime:
    """Stops short of the rows that a collector has yet to write to a target lake.

    A lake has no key that would skip them then.
    """
    if not target.lake:
        return until
    reports = [r for r in read_reports(target.lake.open()) if not (r.stopped or r.retired)]
    ends = [(report.delivered_before, report.collector) for report in reports]
    if own := _own_backlogs(settings, target, stream):
        ends = [(end, name) for end, name in ends if own.has_sink or name != own.collector]
        ends += [(oldest, own.collector) for oldest in own.oldest]
    end, collector = min(ends, default=(until, ""))
    if end < until:
        warn(
            f"{stream}: rows received from {show_time(end)} on are left to the collector "
            f"{collector}, which delivers to this lake too. If it no longer does, run forebay "
            f"complete now --lake {target.sink.location} --forget {collector}, and backfill again."
        )
    return min(end, until)
