import sys
from typing import Any

import click

from forebay.cli._settings import with_given
from forebay.config import Settings
from forebay.config.webhooks import webhook_path


@click.command("serve")
@with_given()
def command(given: dict[str, Any], config: str | None) -> None:
    """Run the collector."""
    from forebay.supervisor.serve import Collector

    Collector(given, config).serve(_announce)


def _announce(settings: Settings) -> None:
    from forebay.admin.link import how_to_open

    url = settings.listen.url("https" if settings.tls_cert else "http")
    token = ' -H "Authorization: Bearer $TOKEN"' if settings.requires_token else ""
    lines = [
        f"Forebay is listening on {url}",
        f"  admin  {settings.admin.url()}",
        f"  spool  {settings.spool_url or settings.spool}",
        *(f"  hook   {name}: {url}{webhook_path(name)}" for name in settings.webhooks),
        *(f"  source {name}: {source.location}" for name, source in settings.sources.items()),
        *(f"  sink   {name}: {sink.location}" for name, sink in settings.sinks.items()),
        *how_to_open(settings.spool, sys.stdout),
        "Send an event:",
        f"""  curl {url}/events{token} -d '{{"hello": "world"}}'""",
    ]
    click.echo("\n".join(lines))
