"""What the commands that read a lake ask of a spool in a bucket."""

from datetime import UTC, datetime

from msgspec.structs import replace

from forebay.bucket.objects import Objects, bucket_errors
from forebay.bucket.states import Head, read_heads
from forebay.config.sinks import SinkSettings, same_place
from forebay.lake.progress import Report, read_reports
from forebay.lake.stores.base import Store


def fleet_heads(url: str) -> dict[str, Head]:
    with bucket_errors(url):
        return read_heads(Objects(url))


def latest_sinks(url: str) -> dict[str, SinkSettings]:
    """Those of the collector that saved its ledger last."""
    head = max(fleet_heads(url).values(), key=lambda head: head.saved_at, default=Head())
    return {
        name: SinkSettings(url=sink.location, streams=list(sink.waiting))
        for name, sink in head.sinks.items()
    }


def exact_reports(heads: dict[str, Head], lake: Store) -> list[Report]:
    """The ledgers tell who has stopped for good, and who has yet to report. Read them first."""
    reports, now = read_reports(lake), datetime.now(UTC)
    exact = [report for report in reports if report.collector not in heads]
    for name, head in heads.items():
        own = [report for report in reports if report.collector == name]
        if not (own or any(same_place(sink.location, lake.url) for sink in head.sinks.values())):
            continue
        reached = datetime.fromtimestamp(head.saved_at * head.is_finished, UTC)
        own = own or [Report(name, "", head.host, reached, False, now)]
        exact += (replace(r, stopped=False, retired=head.is_finished, updated_at=now) for r in own)
    return exact
