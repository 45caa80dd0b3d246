"""Reads any data file, a few MiB at a time, with the values that a query finds in it."""

import contextlib
import io
import json
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from forebay.config.values import MIB
from forebay.errors import Failure, one_line
from forebay.lake.files.names import DataFile, FileKind, kind_of
from forebay.lake.files.parquet_file import open_parquet
from forebay.lake.stores.base import Store
from forebay.rows.columns import as_column
from forebay.rows.schema import SCHEMA, TIMESTAMP
from forebay.rows.types import JSON_COLUMNS, REQUIRED_COLUMNS

ROW = "row"  # a column with each row's position in its file
LINE = "line"

_PART_BYTES = 4 * MIB
_PART_ROWS = 65_536
_FIRST_ROWS = 64


class Part(NamedTuple):
    rows: pa.Table  # the built-in columns, any of which may be null, and then ROW
    stored: pa.Table  # the file's own columns, or the one column LINE


def read_rows(
    store: Store, file: DataFile, columns: Sequence[str] = SCHEMA.names
) -> Iterator[pa.Table]:
    """Those built-in columns, and ROW. A bare event has only `data`."""
    return (part.rows for part in read_parts(store, file, columns))


def read_parts(
    store: Store, file: DataFile, columns: Sequence[str] | None = None, content: bytes | None = None
) -> Iterator[Part]:
    """With `columns`, `stored` may lack the others. `content` is the file, if it is at hand."""
    if not (kind := kind_of(file.name)):
        raise Failure(f"cannot tell the format of {store.url}/{file.path}")
    read = 0
    with _plain_errors(store, file):
        source = _Ranges(store, file) if content is None else io.BytesIO(content)
        for stored in _parquet(source, columns) if kind.parquet else _lines(source, kind):
            names = columns or SCHEMA.names
            rows = (
                _from_parquet(stored, names) if kind.parquet else _from_lines(stored, kind, names)
            )
            yield Part(rows.append_column(ROW, pa.arange(read, read + len(rows))), stored)
            read += len(rows)


def read_footer(store: Store, file: DataFile) -> pq.FileMetaData:
    with _plain_errors(store, file):
        return pq.read_metadata(_Ranges(store, file))


@contextlib.contextmanager
def _plain_errors(store: Store, file: DataFile) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, RecursionError) as error:
        raise Unreadable(f"cannot read {store.url}/{file.path}: {one_line(error)}", file) from None


class Unreadable(Failure):
    """The file is damaged, or is not what its name says."""

    def __init__(self, message: str, file: DataFile) -> None:
        super().__init__(message)
        self.file = file


class _Ranges(io.RawIOBase):
    def __init__(self, store: Store, file: DataFile) -> None:
        self._store = store
        self._path = file.path
        self._size = store.info(file.path).size if file.size is None else file.size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._size, self._position + size)
        found = self._store.get_range(self._path, self._position, max(self._position, end))
        self._position += len(found)
        return found


def _parquet(source: IO[bytes] | _Ranges, columns: Sequence[str] | None) -> Iterator[pa.Table]:
    reader = open_parquet(source, buffer_size=_PART_BYTES, coerce_int96_timestamp_unit="us")
    names = columns and [name for name in columns if name in reader.schema_arrow.names]
    # A footer's sizes say little, as one entry of a dictionary may be every row's value.
    for batch in reader.iter_batches(_FIRST_ROWS, columns=names, use_threads=False):
        fitting = _PART_BYTES * len(batch) // (batch.nbytes + 1)
        reader.reader.set_batch_size(max(1, min(fitting, _PART_ROWS)))
        yield pa.Table.from_batches([batch])


def _from_parquet(stored: pa.Table, names: Sequence[str]) -> pa.Table:
    columns = {}
    for name in names:
        wanted = SCHEMA.field(name).type
        if name in stored.column_names:
            columns[name] = stored[name].cast(wanted, safe=wanted != TIMESTAMP)
        else:
            columns[name] = pa.nulls(len(stored), wanted)
    return pa.table(columns)


def _lines(source: IO[bytes] | _Ranges, kind: FileKind) -> Iterator[pa.Table]:
    if not source.seek(0, io.SEEK_END):
        return
    source.seek(0)
    buffered = pa.BufferedInputStream(pa.PythonFile(source, "r"), _PART_BYTES)
    text = io.BufferedReader(pa.CompressedInputStream(buffered, kind.compression), MIB)
    while block := text.read(_PART_BYTES) + text.readline():
        if lines := list(filter(bytes.strip, block.split(b"\n"))):
            yield pa.table({LINE: pa.array(lines, pa.binary()).cast(pa.string())})


class _Line(msgspec.Struct, gc=False):
    id: str
    received_at: str
    source: str | None
    version: str | None
    meta: msgspec.Raw
    data: msgspec.Raw


_decode_line = msgspec.json.Decoder(_Line).decode
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def _from_lines(stored: pa.Table, kind: FileKind, names: Sequence[str]) -> pa.Table:
    if kind.bare:
        return _from_parquet(stored.rename_columns(["data"]), names)
    lines = stored[LINE].cast(pa.binary()).to_pylist()
    if kind.tag is None:
        rows = list(map(_foreign_row, lines))
        texts = {name: [row.get(name) for row in rows] for name in names}
        columns = {name: pa.array(values, pa.string()) for name, values in texts.items()}
        if "received_at" in names:
            columns["received_at"] = as_column(texts["received_at"], "timestamp")
        return pa.table(columns)
    decoded = list(map(_decode_line, lines))
    columns = {}
    for name in names:
        values = [getattr(line, name) for line in decoded]
        if name in JSON_COLUMNS:
            values = [None if raw == b"null" else raw for raw in map(bytes, values)]
        columns[name] = pa.array(values, pa.string())
    return _from_parquet(pa.table(columns), names)


def _foreign_row(line: bytes) -> dict[str, str | None]:
    """It may be a line of ours, a row that another program wrote anew, or a bare event."""
    try:
        members = _decode_members(line)
    except msgspec.ValidationError:
        members = {}
    row = {name: _text(bytes(members[name])) for name in SCHEMA.names if name in members}
    return row if all(row.get(name) for name in REQUIRED_COLUMNS) else {"data": line.decode()}


def _text(value: bytes) -> str | None:
    if value == b"null":
        return None
    return str(json.loads(value)) if value.startswith(b'"') else value.decode()
