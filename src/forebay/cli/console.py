from typing import Any

import click

from forebay.cli._settings import with_given
from forebay.errors import Failure


@click.command("console")
@click.option("--revoke", is_flag=True, help="Make all earlier links stop working.")
@with_given("spool", "admin")
def command(given: dict[str, Any], config: str | None, revoke: bool) -> None:
    """Print the private link to a running collector's console."""
    from forebay.admin.client import get_status, revoke_links
    from forebay.admin.contact import find_collector
    from forebay.admin.link import link_to

    contact = find_collector(given, config)
    get_status(contact)  # a collector that was killed leaves its contact behind
    if not contact.link_key:
        raise Failure(
            f"the link to {contact.url} is in that collector's spool: run this as the spool's "
            "owner, with its --spool. Or open the address and enter its admin token."
        )
    if revoke:
        revoke_links(contact)
        contact = find_collector(given, config)
    click.echo(link_to(contact))
