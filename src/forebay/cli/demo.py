import click

from forebay.errors import Failure


@click.command("demo")
@click.option("--requests", type=click.IntRange(min=1), default=1_000_000, show_default=True)
def command(requests: int) -> None:
    """Send a collector a million requests, and count what it stored."""
    from rich.console import Console
    from rich.progress import Progress

    from forebay.admin.link import how_to_open
    from forebay.demo import CONNECTIONS, run_demo

    console = Console(stderr=True)

    def show_link(spool: str) -> None:
        console.out(*how_to_open(spool, console.file), sep="\n", highlight=False)

    with Progress(console=console, auto_refresh=False) as progress:
        bar = progress.add_task("Sending", total=requests)
        found = run_demo(
            requests, lambda n: progress.update(bar, completed=n, refresh=True), show_link
        )
    rate = requests / found.seconds
    median, p99 = 1000 * found.median_seconds, 1000 * found.p99_seconds
    click.echo(
        f"requests      {requests:,} in {found.seconds:.1f} s, over {CONNECTIONS} connections\n"
        f"rate          {rate:,.0f} a second, {rate * 60:,.0f} a minute\n"
        f"latency       {median:.1f} ms median, {p99:.1f} ms p99, each reply after its sync\n"
        f"acknowledged  {found.acknowledged:,}\n"
        f"rows stored   {found.rows:,}\n"
        f"repeated      {found.rows - found.distinct_rows:,}\n"
        f"events lost   {max(0, found.acknowledged - found.distinct_rows):,}"
    )
    if not found.exact:
        raise Failure("the stored rows are not the events that were sent")
