"""Reads Parquet on the caller's thread alone.

One of Arrow's threads may let go of Python's bytes only after the read has returned. If Python is
ending by then, the process aborts. See https://github.com/apache/arrow/issues/34314.
"""

import io
from typing import IO, Any

import pyarrow.parquet as pq


def open_parquet(source: IO[bytes] | io.RawIOBase, **options: Any) -> pq.ParquetFile:
    """Read from it with `use_threads=False`."""
    return pq.ParquetFile(source, pre_buffer=False, **options)
