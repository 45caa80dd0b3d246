import sys

import click

from forebay.cli._lake import lake_option
from forebay.cli._settings import with_settings
from forebay.config import Settings
from forebay.terminal import printable

_SHOWN_REASONS = 10


@click.command("replay")
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option(
    "--group",
    "groups",
    multiple=True,
    metavar="ID",
    help="Only those with one reason, by the id that the console shows for it. Repeats.",
)
@click.option("--print", "prints", is_flag=True, help="Print them for editing, and send none.")
@lake_option
@with_settings("spool", secrets=False)
def command(
    settings: Settings,
    files: tuple[str, ...],
    groups: tuple[str, ...],
    prints: bool,
    lake: str | None,
) -> None:
    """Send dead letters through the running collector again.

    Each goes to the sinks that lack it. One that was replayed before is skipped, and one that
    fails again stays for the next run. Exits 1 if any still fail.

    With FILE (- is standard input), it sends only the dead letters in that file, as you have
    edited them. Make it with --print, or with forebay query --output ndjson.
    """
    from forebay.cli._replay import lines_to_edit, replay_all

    if files and (groups or prints):
        raise click.UsageError("FILE goes with neither --group nor --print")
    if prints:
        for line in lines_to_edit(settings, lake, groups):
            click.echo(line.encode())
        return
    counts = replay_all(settings, lake, files, groups)
    parts = [f"Replayed {counts.replayed:,} of {counts.total:,} dead letters"]
    for count, what in (
        (counts.earlier, "replayed before"),
        (counts.not_events, "not JSON objects"),
        (counts.reasons.total(), "still failing:"),
    ):
        parts += [f"{count:,} {what}"] if count else []
    click.echo("; ".join(parts))
    for reason, count in counts.reasons.most_common(_SHOWN_REASONS):
        click.echo(f"{count:>8,}  {printable(reason)}")
    # In a file, a message that is still no event was meant to be one.
    sys.exit(1 if counts.reasons or (files and counts.not_events) else 0)
