"""Turns a batch's rows into one local file for each stream and folder, in bounded memory.

Usually there are few, and rows are encoded as they come. A stream with more folders than may be
open is sorted by folder instead, and its files are then written one after another.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from forebay.config.values import KIB, MIB
from forebay.lake.files.formats import FileFormat, FileWriter
from forebay.lake.files.names import Column, Layout
from forebay.lake.files.partitions import Partitioner
from forebay.lake.files.sorter import Sorter, runs, slices
from forebay.lake.files.writers import row_group_bytes
from forebay.notes import Notes
from forebay.rows.columns import Fields

_MAX_OPEN_FILES = 4  # of one stream: with more, a table's share for each makes a poor row group
_OPEN_FILES_BYTES = 32 * MIB  # what all open files may hold in memory
_LEAST_FILE_BYTES = 2 * MIB
_IN_MEMORY_BYTES = 256 * KIB
_LARGE_FILE_BYTES = 4 * MIB
_TYPED_BYTES = 4 * MIB  # the rows that get their typed columns at once
_VALUE_BYTES = 16

Shape = Callable[[str, pa.Table], pa.Table]  # as `Table.shape`


class Content(NamedTuple):
    """What a file holds besides the built-in columns."""

    layout: Layout
    # For other engines, where a table already has a declared name with another type.
    extra: Mapping[str, Column] = {}

    @classmethod
    def of(cls, layout: Layout, stored: Mapping[str, Column]) -> "Content":
        """`stored` are a table's columns for those that the layout declares."""
        declared = layout.columns.items()
        own = {path: kind for path, kind in declared if stored.get(path) == (path, kind)}
        extra = {name: column for name, column in stored.items() if name not in own}
        return cls(layout.with_columns(own), extra)

    @property
    def paths(self) -> list[str]:
        return [*self.layout.columns, *(column.path for column in self.extra.values())]

    def decode(self, table: pa.Table, more_paths: list[str]) -> Fields | None:
        if not (paths := self.paths + more_paths):
            return None
        layout = self.layout
        return Fields(table, paths, layout.time_zone, layout.columns, layout.request_columns)

    def typed(self, table: pa.Table, fields: Fields | None, notes: Notes) -> pa.Table:
        if fields:
            table = fields.append_to(table, self.layout.columns, notes)
            for name, (path, kind) in self.extra.items():
                column = fields.column(path, kind, notes if name != path else None)
                table = table.append_column(name, column)
        return table

    def typed_slices(self, table: pa.Table, notes: Notes) -> Iterator[pa.Table]:
        for rows in slices(table, _TYPED_BYTES, len(self.paths) * _VALUE_BYTES):
            yield self.typed(rows, self.decode(rows, []), notes)


class StagedFile:
    def __init__(self, format: FileFormat, bare: bool, scratch_folder: str | None) -> None:
        self.file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=scratch_folder)  # noqa: SIM115
        self.rows = self.size = 0
        self._open_writer = partial(format.open, self.file, bare=bare)
        self._writer: FileWriter | None = None

    def write(self, rows: pa.Table) -> None:
        self._writer = self._writer or self._open_writer(rows.schema)
        self._writer.write(rows)
        self.rows += len(rows)

    def finish(self) -> None:
        """Leaves `file` ready to be read."""
        self._close_writer()
        self.size = self.file.tell()
        self.file.seek(0)
        if self.size >= _LARGE_FILE_BYTES:
            # Encoding has left the heap full of holes, and an upload's parts fit in none of them.
            pa.default_memory_pool().release_unused()

    def close(self) -> None:
        # An unfinished file's disk may be full.
        with contextlib.suppress(OSError), self.file:
            self._close_writer()

    def _close_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()


@dataclass
class _Stream:
    partitioner: Partitioner
    content: Content
    notes: Notes
    shape: Shape
    files: dict[int, StagedFile] = field(default_factory=dict)  # the open ones, by folder
    is_sorted: bool = False


class Staging:
    def __init__(self, format: FileFormat, bare: bool, scratch_folder: str) -> None:
        self._format = format
        self._bare = bare
        self._scratch_folder = scratch_folder
        self._streams: dict[str, _Stream] = {}
        self._free_bytes = _OPEN_FILES_BYTES
        self.sorter = Sorter(scratch_folder)

    def begin(
        self, name: str, partitioner: Partitioner, content: Content, notes: Notes, shape: Shape
    ) -> None:
        self._streams[name] = _Stream(partitioner, content, notes, shape)

    def add(self, name: str, table: pa.Table) -> None:
        stream = self._streams[name]
        content = stream.content
        if stream.is_sorted:  # then its columns are worked out after the sort
            content = Content(content.layout.with_columns({}))
        fields = content.decode(table, stream.partitioner.paths)
        folders = stream.partitioner.place(table, fields)
        stream.is_sorted = stream.is_sorted or not self._reserve_files(stream)
        if stream.is_sorted:
            if fields:  # it drops repeated keys
                table = fields.append_to(table, {}, stream.notes)
            self.sorter.add(name, table, folders)
            return
        table = stream.content.typed(table, fields, stream.notes)
        del fields
        distinct = folders.unique().to_pylist() if len(stream.partitioner.folders) > 1 else [0]
        for folder in distinct:
            rows = table.filter(pc.equal(folders, folder)) if len(distinct) > 1 else table
            self._write(stream, folder, rows)

    def finish(self, name: str) -> Iterator[tuple[str, StagedFile]]:
        """Each of a stream's folders, with its finished file. The caller closes that."""
        stream = self._streams[name]
        previous = None
        for folder, rows in self._sorted_rows(name):
            if previous is not None and previous != folder:
                yield self._finished(stream, previous)
            self._write(stream, folder, rows)
            previous = folder
        for folder in list(stream.files):
            yield self._finished(stream, folder)

    def close(self) -> None:
        for stream in self._streams.values():
            for file in stream.files.values():
                file.close()
        self.sorter.close()

    def _reserve_files(self, stream: _Stream) -> bool:
        """Whether each of the stream's folders can have an open file."""
        count = len(stream.partitioner.folders)
        each = max(_LEAST_FILE_BYTES, row_group_bytes(len(stream.content.paths)))
        needed = (count - len(stream.files)) * each
        if count > _MAX_OPEN_FILES or needed > self._free_bytes:
            return False
        self._free_bytes -= needed
        return True

    def _sorted_rows(self, name: str) -> Iterator[tuple[int, pa.Table]]:
        stream = self._streams[name]
        for table, folders in self.sorter.take(name):
            done = 0
            for rows in stream.content.typed_slices(table, stream.notes):
                for folder, start, count in runs(folders.slice(done, len(rows))):
                    yield folder, rows.slice(start, count)
                done += len(rows)

    def _write(self, stream: _Stream, folder: int, rows: pa.Table) -> None:
        if folder not in stream.files:
            stream.files[folder] = StagedFile(self._format, self._bare, self._scratch_folder)
        stream.files[folder].write(stream.shape(stream.partitioner.folders[folder], rows))

    def _finished(self, stream: _Stream, folder: int) -> tuple[str, StagedFile]:
        stream.files[folder].finish()
        return stream.partitioner.folders[folder], stream.files.pop(folder)
