"""Reads the rows that still wait in the spool.

Asking for a flush instead would leave small files, and show nothing while the lake is down.
"""

import contextlib
import time
from collections.abc import Iterator

import pyarrow as pa

from forebay.bucket import open_spool
from forebay.config import Settings
from forebay.config.values import MIB
from forebay.delivery.rows import peek
from forebay.erasure.in_force import InForce
from forebay.rows.schema import SCHEMA
from forebay.spool.cuts import Waiting

DELIVERY_IS_SILENT = "Delivery does not answer, so what waits in the spool is left out."

_SECONDS = 3.0
_MOST_BYTES = 32 * MIB


def read_waiting(
    settings: Settings, stream: str, waiting: Waiting | None, most_rows: int
) -> tuple[pa.Table, int]:
    """The newest rows, less what is erased, and how many more were left unread."""
    if not (waiting and waiting.spans):
        return SCHEMA.empty_table(), 0
    with contextlib.closing(InForce(settings)) as in_force:
        eraser, _ = in_force.before_write()
    tables, rows, size = [SCHEMA.empty_table()], 0, 0
    deadline = time.monotonic() + _SECONDS
    for table in _tables(settings, stream, waiting):
        table = table.slice(max(0, rows + len(table) - most_rows))
        rows, size = rows + len(table), size + table.nbytes
        if len(table):
            tables.append(eraser.apply(stream, table).rows if eraser.covers(stream) else table)
        if rows >= most_rows or size > _MOST_BYTES or time.monotonic() > deadline:
            break
    return pa.concat_tables(tables), max(0, waiting.events - rows)


def _tables(settings: Settings, stream: str, waiting: Waiting) -> Iterator[pa.Table]:
    spool = open_spool(settings)
    for span in waiting.spans:
        with contextlib.suppress(OSError):  # as when it has been delivered since
            yield from peek(spool, span, stream)
