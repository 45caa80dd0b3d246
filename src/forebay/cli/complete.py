import sys
import time
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

import click

from forebay.cli._lake import flush, lake_option, parse_time, warn
from forebay.cli._settings import with_settings
from forebay.config import Settings
from forebay.errors import BadSettings, Failure, Reason
from forebay.terminal import printable

if TYPE_CHECKING:
    from forebay.lake.progress import Verdict
    from forebay.lake.stores.base import Store


@click.command("complete")
@click.argument("before", metavar="TIME", type=parse_time)
@lake_option
@click.option(
    "--collectors", type=click.IntRange(min=1), metavar="N", help="How many there should be."
)
@click.option(
    "--forget",
    multiple=True,
    metavar="COLLECTOR",
    help="Never again wait for this collector, whose spool is gone. Repeats.",
)
@with_settings("spool", secrets=False)
def command(
    settings: Settings,
    before: datetime,
    lake: str | None,
    collectors: int | None,
    forget: tuple[str, ...],
) -> None:
    """Say whether all that was received before TIME is in the lake.

    Prints yes, no or unknown, and why. Exits 0 only for yes. TIME is `now`, or ISO 8601, in UTC
    unless it has an offset. A collector that is running on the spool first delivers what it holds.
    """
    from forebay.lake.progress import LAG_SECONDS, forget_collector, judge_lakes
    from forebay.lake.stores.base import open_store
    from forebay.query.lakes import written_lakes

    stores = list(map(open_store, written_lakes(settings, lake, warn)))
    for collector in forget:
        if not sum(forget_collector(store, collector) for store in stores):
            raise BadSettings(f"the lake knows no collector {collector!r}")
    if 0 <= (age := time.time() - before.timestamp()) < LAG_SECONDS:
        time.sleep(LAG_SECONDS - age)
    flush(settings)
    if settings.spool_url:  # which knows every collector
        from forebay.bucket.progress import exact_reports, fleet_heads

        read = partial(exact_reports, fleet_heads(settings.spool_url))
        answer, reasons = judge_lakes(stores, before, None, read)
    elif collectors:
        answer, reasons = judge_lakes(stores, before, collectors)
    else:
        answer, reasons = _judge_with_spools(stores, before)
    click.echo("\n  ".join([answer, *map(printable, reasons)]))
    sys.exit(answer != "yes")


def _judge_with_spools(stores: list["Store"], before: datetime) -> "Verdict":
    """A collector on a bucket retires at each stop, so only its spool knows if it is back."""
    from forebay.lake.progress import Verdict, judge_lakes, read_reports

    if not (spools := {report.spool for store in stores for report in read_reports(store)} - {""}):
        return judge_lakes(stores, before, None)
    from forebay.bucket.progress import exact_reports, fleet_heads
    from forebay.bucket.states import Head

    heads: dict[str, Head] = {}
    for url in spools:
        try:
            heads |= fleet_heads(url)
        except Failure as failure:
            if failure.reason != Reason.NOT_FOUND:  # none comes back to a bucket that is gone
                return Verdict(
                    "unknown", [str(failure), "to ask the lake alone, give --collectors"]
                )
    return judge_lakes(stores, before, None, partial(exact_reports, heads))
