"""A sample of a stream's stored events, read a row group or a line at a time."""

import contextlib
import io
import itertools
import random
from collections.abc import Iterator
from typing import IO

import msgspec
import pyarrow as pa

from forebay.config.values import MIB
from forebay.errors import Failure, one_line
from forebay.lake.catalog import StreamTable
from forebay.lake.files.names import FileKind
from forebay.lake.files.parquet_file import open_parquet
from forebay.query.store_files import StoreFiles

_FILES = 16
_MOST_BYTES = 2048 * MIB  # of sampled events, which bounds the time

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def sample(table: StreamTable, size: int) -> Iterator[bytes]:
    """Events from files that are spread from the newest to the oldest."""
    files = _spread_files(table)
    counts = [_count(table, path, kind) for path, kind in files]
    chosen = set(random.Random(0).sample(range(sum(counts)), min(size, sum(counts))))
    for (path, kind), first in zip(files, itertools.accumulate([0, *counts]), strict=False):
        room = _MOST_BYTES // len(files)
        wanted = map(chosen.__contains__, itertools.count(first))
        with _open(table, path) as file:
            for event in _events(file, kind, wanted):
                yield event
                if (room := room - len(event)) < 0:
                    break


def quick_sample(table: StreamTable, size: int, most_bytes: int) -> Iterator[bytes]:
    """The first events of the same files, which takes as long whatever their sizes."""
    files = _spread_files(table)
    # The smallest come first, and leave what they lack of their share to the larger ones.
    files.sort(key=lambda file: table.listed[table.url(file[0])].size or 0)
    for done, (path, kind) in enumerate(files):
        share, room = size // (len(files) - done), most_bytes // len(files)
        wanted = itertools.chain(itertools.repeat(True, share), itertools.repeat(False))
        with _open(table, path) as file:
            for event in itertools.islice(_events(file, kind, wanted), share):
                yield event
                size -= 1
                if (room := room - len(event)) < 0:
                    break


def _spread_files(table: StreamTable) -> list[tuple[str, FileKind]]:
    found = [(path, kind) for kind, paths in table.files().items() for path in paths]
    found.sort(key=lambda file: file[0], reverse=True)
    return found[:: len(found) // _FILES + 1]


@contextlib.contextmanager
def _open(table: StreamTable, path: str) -> Iterator[IO[bytes]]:
    url = f"{table.store.url}/{path}"
    try:
        with StoreFiles([table.store], table.listed).open(url) as file:
            yield file
    except (pa.ArrowException, OSError, KeyError, msgspec.DecodeError) as error:
        raise Failure(f"cannot read {url}: {one_line(error)}") from None


def _count(table: StreamTable, path: str, kind: FileKind) -> int:
    with _open(table, path) as file:
        if kind.parquet:
            return int(open_parquet(file).metadata.num_rows)
        return sum(1 for _ in _lines(file, kind))


def _events(file: IO[bytes], kind: FileKind, wanted: Iterator[bool]) -> Iterator[bytes]:
    """`wanted` says of each row in turn whether to give it."""
    if not kind.parquet:
        lines = itertools.compress(_lines(file, kind), wanted)
        yield from lines if kind.bare else map(_event_of, lines)
        return
    parquet = open_parquet(file)
    for group in range(parquet.num_row_groups):
        if any(mask := list(itertools.islice(wanted, parquet.metadata.row_group(group).num_rows))):
            events = parquet.read_row_group(group, ["data"], use_threads=False)["data"]
            yield from events.filter(mask).drop_null().cast(pa.binary()).to_pylist()


def _lines(file: IO[bytes], kind: FileKind) -> Iterator[bytes]:
    return filter(bytes.strip, io.BufferedReader(pa.input_stream(file, kind.compression), MIB))


def _event_of(line: bytes) -> bytes:
    """Another program's file may hold bare events, or `data` as a string."""
    row = _decode_members(line)
    if not row.keys() >= {"id", "received_at", "data"}:
        return line
    data = bytes(row["data"])
    return msgspec.json.decode(data, type=str).encode() if data.startswith(b'"') else data
