"""What the commands that read a lake share."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from forebay.config import Settings
from forebay.config.sinks import STORE_URLS
from forebay.errors import BadSettings, Failure
from forebay.terminal import printable

if TYPE_CHECKING:
    from forebay.lake.catalog import StreamTable
    from forebay.lake.stores.base import Store

lake_option = click.option(
    "--lake",
    envvar="FOREBAY_LAKE",
    metavar="URL",
    help=f"A folder or a bucket ({STORE_URLS}). [the lake of the settings, or of the collector]",
)


def parse_time(text: str) -> datetime:
    try:
        moment = datetime.now(UTC) if text == "now" else datetime.fromisoformat(text.upper())
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).astimezone(UTC)
    except (ValueError, OverflowError):
        raise click.BadParameter(f"{text!r} is not a time such as 2025-07-01T13:00Z") from None


def warn(message: str) -> None:
    click.echo(f"forebay: {printable(message)}", err=True)


def flush(settings: Settings) -> None:
    """Has a running collector deliver what it holds."""
    if not os.path.isdir(settings.spool):  # saves a tenth of a quick query's time
        return
    from forebay.admin.client import flush_collector
    from forebay.admin.lag import lagging_sinks

    began = time.time()
    if report := flush_collector(settings.spool):
        for warning in lagging_sinks(report, began):
            warn(warning)


def open_tables(
    settings: Settings, lake: str | None, sql: str | None = None
) -> "list[StreamTable]":
    from forebay.query.lakes import open_lakes

    return open_lakes(settings, lake, sql, warn).tables


def open_table(settings: Settings, lake: str | None, stream: str) -> "StreamTable":
    for table in open_tables(settings, lake, stream):
        if table.name.lower() == stream.lower():
            return table
    raise BadSettings(f"there is no stream {stream!r}")


def holds_stream(store: "Store", name: str, settings: Settings) -> bool:
    """A lake's other folders may be its owner's tables, which must stay as they are."""
    from forebay.lake.files.names import batch_of

    if name in settings.streams:
        return any(store.folders(name))
    return any(batch_of(path.rpartition("/")[2]) for path in store.list(name))


def run_each(jobs: Mapping[str, Callable[[], str]]) -> None:
    """Prints what each did, by its label. Trouble with one holds up no other."""
    has_failed = False
    for label, job in jobs.items():
        try:
            click.echo(f"{label}: {job() or 'nothing to do'}")
        except Failure as failure:
            warn(f"{label}: {failure}")
            has_failed = True
    if has_failed:
        sys.exit(Failure.exit_code)
