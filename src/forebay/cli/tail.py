import contextlib

import click
import msgspec

from forebay.admin.contact import Contact
from forebay.cli._settings import with_collector
from forebay.errors import Failure


@click.command("tail")
@click.argument("streams", nargs=-1, metavar="[STREAM]...")
@click.option("-n", "--count", type=click.IntRange(min=1), metavar="N", help="Exit after N events.")
@with_collector
def command(contact: Contact, streams: tuple[str, ...], count: int | None) -> None:
    """Print a running collector's events as they arrive, one JSON object a line."""
    from forebay.admin.client import open_tail
    from forebay.terminal import printable_json

    printed = 0
    with contextlib.suppress(KeyboardInterrupt):
        for number, line in enumerate(open_tail(contact, streams)):
            if line.startswith(b'{"stream"'):
                click.echo(printable_json(line.decode().rstrip()).encode())
                if (printed := printed + 1) == count:
                    return
            elif line.strip():
                notice = msgspec.json.decode(line)
                if "error" in notice:
                    raise Failure(notice["error"])
                seconds = notice["skipped_seconds"]
                click.echo(f"forebay: skipped {seconds} s of events to keep up", err=True)
            elif number == 0:
                click.echo(f"Waiting for events at {contact.url}. Ctrl-C ends this.", err=True)
        raise Failure("the collector has stopped")
