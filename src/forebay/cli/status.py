import click
import msgspec

from forebay.admin.contact import Contact
from forebay.cli._settings import with_collector

_COLOURS = {"healthy": "green", "degraded": "yellow", "refusing": "red"}


@click.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print all of it, as /status does.")
@with_collector
def command(contact: Contact, as_json: bool) -> None:
    """Show whether events are arriving and leaving, and if not, why."""
    from forebay.admin.client import get_status
    from forebay.admin.summary import summary
    from forebay.terminal import printable, printable_json

    status = get_status(contact)
    if as_json:
        click.echo(printable_json(msgspec.json.encode(status).decode()))
        return
    click.secho(f"Forebay is {status.state}", fg=_COLOURS[status.state], bold=True)
    for finding in status.findings:
        note = "Note: " if finding.severity == "notice" else ""
        click.echo(f"  {note}{printable(str(finding))}")
    click.echo()
    for label, text in summary(status):
        click.echo(f"{label:<14}{printable(text)}")
