"""What a query from the console may use. The supervisor imports this, so it loads no DuckDB."""

from forebay.config.machine import memory_limit, usable_cores
from forebay.config.values import GIB, KIB, MIB
from forebay.errors import Failure

SECONDS = 60
RUNNING = 2  # at once, each in a process
WAITING = 6
IDLE_SECONDS = 60
REQUEST_BYTES = 64 * KIB
SHOWN_ROWS = 1000
SHOWN_BYTES = 4 * MIB
DOWNLOAD_BYTES = 32 * MIB
MEMORY_BYTES = max(128 * MIB, min(GIB, (memory_limit() or 8 * GIB) // 8))
THREADS = max(1, min(4, usable_cores() // 2))

OUT_OF_MEMORY_EXIT_CODE = 3


class BadQuery(Failure):
    """The query is wrong, is not allowed, or has passed a limit."""


def past_limit(what: str) -> BadQuery:
    return BadQuery(
        f"{what}, which is the console's limit. Ask for less, as with WHERE date = current_date, "
        "or use forebay query."
    )


def out_of_memory() -> BadQuery:
    return past_limit(f"the query needs over {MEMORY_BYTES // MIB:,} MiB of memory")
