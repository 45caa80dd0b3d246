import functools

import click

from forebay.cli._lake import flush, lake_option, open_table
from forebay.cli._settings import with_settings
from forebay.config import Settings
from forebay.config.streams import EVENTS
from forebay.errors import Failure


@click.command("columns")
@click.argument("stream", default=EVENTS)
@lake_option
@click.option(
    "--sample",
    "size",
    type=click.IntRange(1, 10**6),
    default=10_000,
    metavar="N",
    help="How many events to look at. [10000]",
)
@with_settings("spool", secrets=False)
def command(settings: Settings, stream: str, lake: str | None, size: int) -> None:
    """Suggest typed columns from a stream's stored events, as TOML."""
    from forebay.query.sampling import sample
    from forebay.query.suggestions import as_toml, suggest
    from forebay.sinks.columns import column_problem

    flush(settings)
    table = open_table(settings, lake, stream)
    sink_problem = functools.partial(column_problem, settings, table.name)
    events, suggestions = suggest(sample(table, size), sink_problem, table.settings)
    if not events:
        raise Failure(f"the stream {table.name} has no events in {table.store.url}")
    for line in as_toml(table.name, events, suggestions, len(table.settings.own_columns)):
        click.echo(line)
