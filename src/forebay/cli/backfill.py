import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING

import click

from forebay.cli._lake import (
    flush,
    holds_stream,
    lake_option,
    open_table,
    open_tables,
    parse_time,
    run_each,
    warn,
)
from forebay.cli._settings import with_own_stream_flag, with_settings
from forebay.config import Settings
from forebay.config.streams import DEAD_LETTERS
from forebay.errors import BadSettings

if TYPE_CHECKING:
    from forebay.backfill.places import Lake, Target

_LINE_SECONDS = 10.0  # between lines of progress, where there is no terminal for a bar


@with_own_stream_flag
@click.command("backfill")
@click.argument("sink")
@click.option("--since", type=parse_time, metavar="TIME", help="Rows received from then. [all]")
@click.option("--until", type=parse_time, metavar="TIME", help="Rows received before then. [now]")
@click.option(
    "--stream",
    "streams",
    multiple=True,
    metavar="NAME",
    help="Only this stream. Repeats. [all that the sink takes, but dead_letters]",
)
@click.option("--restart", is_flag=True, help="Begin again, and not where an earlier run stopped.")
@lake_option
@with_settings("spool", "to", "format", "id_secret", secrets=False)
def command(
    settings: Settings,
    sink: str,
    since: datetime | None,
    until: datetime | None,
    streams: tuple[str, ...],
    restart: bool,
    lake: str | None,
) -> None:
    """Deliver stored events from the lake to another sink, with their ids.

    SINK is a sink's name, a URL or a folder. TIME is a date or ISO 8601, in UTC unless it has an
    offset. A lake or database gets only what it lacks. Collectors can go on meanwhile. If it is
    interrupted, run it again.
    """
    from forebay.backfill.places import Lake, find_target, wait_for_collectors, without
    from forebay.backfill.run import Backfill
    from forebay.lake.progress import LAG_SECONDS

    now = datetime.now(UTC)
    if since and since >= min(until or now, now):
        raise BadSettings("--since must be before --until, and in the past")
    target = find_target(settings, sink)
    others = without(settings, target)
    if not (lake or any(sink.kind == "lake" for sink in others.sinks.values())):
        raise BadSettings(f"sink {target.name} is the only lake: name the one to read with --lake")
    if os.path.isdir(settings.spool):  # a collector vouches for a time only this much later
        time.sleep(max(0, min(until or now, now).timestamp() + LAG_SECONDS - time.time()))
    flush(settings)
    sources = _sources(others, lake, target, streams)
    wait_for_collectors(settings, {s.url for s in sources.values()}, min(until or now, now), warn)
    letters = Lake.of(open_table(settings, lake, DEAD_LETTERS).store)
    start = since or datetime.min.replace(tzinfo=UTC)

    def fill(stream: str, source: "Lake") -> str:
        with _progress(stream) as show:
            job = Backfill(settings, target, stream, source, letters, start, until, warn, show)
            return job.run(now, restart)

    if not sources:
        click.echo("The lake holds no events of the sink's streams.")
    run_each({stream: partial(fill, stream, source) for stream, source in sources.items()})


def _sources(
    settings: Settings, lake: str | None, target: "Target", streams: tuple[str, ...]
) -> dict[str, "Lake"]:
    """By stream."""
    from forebay.backfill.places import Lake

    tables = [open_table(settings, lake, name) for name in streams] or [
        table
        for table in open_tables(settings, lake)
        if table.name != DEAD_LETTERS and target.sink.takes(table.name)
        if holds_stream(table.store, table.name, settings)
    ]
    for table in tables:
        if not target.sink.takes(table.name):
            raise BadSettings(f"sink {target.name} does not take the stream {table.name}")
        if target.lake and target.lake.url == table.store.url:
            raise BadSettings(
                f"sink {target.name} is the lake of {table.name}: name the one to read with --lake"
            )
    return {table.name: Lake.of(table.store) for table in tables}


@contextlib.contextmanager
def _progress(stream: str) -> Iterator[Callable[[int, int], None]]:
    if sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
        with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(stream, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    due_at = 0.0

    def show(done: int, total: int) -> None:
        nonlocal due_at
        if time.monotonic() >= due_at:
            due_at = time.monotonic() + _LINE_SECONDS
            warn(f"{stream}: {done:,} of {total:,} events")

    yield show
