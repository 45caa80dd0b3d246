import contextlib
import sys

import click

from forebay.cli._lake import flush, lake_option, warn
from forebay.cli._settings import with_settings
from forebay.config import Settings
from forebay.errors import import_extra


@click.command("query")
@click.argument("sql")
@lake_option
@click.option(
    "--output", type=click.Choice(["table", "ndjson", "csv"]), default="table", show_default=True
)
@click.option(
    "--verbatim", is_flag=True, help="In CSV for a program, put no ' before text such as +1555."
)
@click.option(
    "--engine", type=click.Choice(["duckdb", "spark"]), default="duckdb", show_default=True
)
@click.option("--master", metavar="URL", help="Spark's master. [local[*]]")
@click.option("--raw", is_flag=True, help="Show every copy of an event that two collectors stored.")
@with_settings("spool", secrets=False)
def command(
    settings: Settings,
    sql: str,
    lake: str | None,
    output: str,
    verbatim: bool,
    engine: str,
    master: str | None,
    raw: bool,
) -> None:
    """Run SQL over a lake. Each stream is a table.

    A collector that is running on the spool first delivers what it holds. With - as the SQL, it is
    read from standard input.
    """
    from forebay.query.database import connect_to, open_database, plain_sql_errors
    from forebay.query.lakes import lost_layouts, open_lakes
    from forebay.query.results import VERBATIM_CSV, show
    from forebay.query.sql import without_ending

    if sql == "-":
        sql = sys.stdin.read().removeprefix("\ufeff")
    if not (sql := without_ending(sql)):
        raise click.UsageError("the SQL is empty")
    if master and engine != "spark":
        raise click.UsageError("--master needs --engine spark")
    if verbatim and output != "csv":
        raise click.UsageError("--verbatim needs --output csv")
    flush(settings)
    main_lake, tables = open_lakes(settings, lake, sql, warn)
    with plain_sql_errors(), contextlib.ExitStack() as cleanup:
        if engine == "spark":
            spark = import_extra("forebay.query.spark.session", "spark", "--engine spark")
            database = cleanup.enter_context(open_database([]))
            sql = cleanup.enter_context(spark.answer(tables, sql, master, raw))
        else:
            database = cleanup.enter_context(connect_to(tables, sql, raw, main_lake))
        for warning in lost_layouts(tables):
            warn(warning)
        show(database, sql, VERBATIM_CSV if verbatim else output, sys.stdout)
