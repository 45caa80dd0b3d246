"""Makes one table of all of a stream's files.

A file that the table can hold as it is joins the table's log, and stays where it is. Any other is
first replaced, among the files that it counts with, by one that the table can hold. Each step is
one commit that changes no row, so a query is right throughout, and a run can stop anywhere.
"""

import contextlib
import dataclasses
import secrets
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from forebay.config.values import MIB
from forebay.errors import Failure
from forebay.lake.catalog import StreamTable
from forebay.lake.files.formats import PARQUET
from forebay.lake.files.names import (
    Column,
    DataFile,
    FileKind,
    Layout,
    batch_of,
    kind_of,
    publish_layout,
    read_layouts,
)
from forebay.lake.files.readers import LINE, ROW, Part, read_footer
from forebay.lake.files.staging import Content, StagedFile
from forebay.lake.stores.base import open_store
from forebay.lake.tables import prepare_for_log, table_class
from forebay.lake.tables.base import Table
from forebay.lake.tables.moves import move
from forebay.lake.tables.plain import PlainTable
from forebay.lake.upkeep.compact import refile_bare_files
from forebay.lake.upkeep.rewrite import gathered, latest_time, read_all, until_no_conflict
from forebay.lake.upkeep.sources import may_have_misfiled
from forebay.lake.upkeep.sweep import sweep
from forebay.notes import Notes
from forebay.pool import Pool
from forebay.rows.types import BUILT_IN_COLUMNS, RULES_VERSION

_FILES_A_COMMIT = 2000
_BYTES_A_COMMIT = 1024 * MIB  # of those that are rewritten, which a kill would waste
_MERGED_BYTES = 128 * MIB
_THREADS = 16

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass
class Converted:
    files: int = 0  # that have joined the table
    rewritten: int = 0  # files that had to be replaced first


def convert(
    stream: StreamTable, kind: str, show: Callable[[Converted], None] = lambda _: None
) -> Converted:
    store, name = stream.store, stream.name
    # Refuses what a query would. With a store of its own, so that it keeps no file from deletion.
    found = dataclasses.replace(stream, store=open_store(store.url, store.table_options)).files()
    open_table = table_class(kind, f"forebay convert --format {kind}")
    open_table.check(store)
    conversion = _Conversion(stream, kind, show)
    if any(files.bare for files in found):
        refile_bare_files(stream)
    prepare_for_log(store, name)
    columns = {path: type for path, type in stream.columns.items() if type != "label"}
    partition_by = (path for layout in stream.layouts.values() for path in layout.partition_by)
    open_table(store, name, writable=True).declare(columns, list(dict.fromkeys(partition_by)))
    until_no_conflict(store, name, conversion.run)
    sweep(store, name)
    return conversion.done


class _Conversion:
    def __init__(self, stream: StreamTable, kind: str, show: Callable[[Converted], None]) -> None:
        self.done = Converted()
        self._store = stream.store
        self._stream = stream.name
        self._kind = kind
        self._show = show
        self._layouts = dict(stream.layouts)
        self._known_columns = set(stream.columns)
        self._request_columns = stream.request_columns

    def run(self, plain: PlainTable, *logs: Table) -> None:
        self._layouts = {"": Layout(), **read_layouts(self._store, self._stream)}
        [target] = [table for table in logs if table.kind == self._kind]
        sources = [plain, *(table for table in logs if table is not target)]
        for source, files in [(source, source.files()) for source in sources]:
            source.forbid_cleanup(True)
            for some in _portions(files):
                fitting = self._fitting(some, source, target)
                self._add(list(fitting.values()), source, target)
                others = [file for file in some if file.path not in fitting]
                for few in _portions(others, _BYTES_A_COMMIT):
                    self._add(self._rewrite(few, source, target), source, target)
        if len(logs) > 1:  # it may have been the old table of an earlier conversion
            target.forbid_cleanup(False)

    def _add(self, files: list[DataFile], source: Table, target: Table) -> None:
        if not files:
            return
        if source.has_log:
            move(files, source, target)
        else:
            source.replace([], [])  # stops other upkeep, which must then stop this to go on
            target.replace([], files)
        self.done.files += len(files)
        self._show(self.done)

    def _fitting(self, files: list[DataFile], source: Table, target: Table) -> dict[str, DataFile]:
        """By path, and with their rows. Each of their columns means the same in the target."""
        in_source, in_target = source.columns(), target.columns()

        def if_fitting(file: DataFile) -> DataFile | None:
            kind = _kind_of(file)
            if not kind.parquet or kind.tag is None or kind.tag not in self._layouts:
                return None
            declared = self._layouts[kind.tag].columns.items()
            held = in_source | {path: Column(path, type) for path, type in declared}
            footer = read_footer(self._store, file)
            names = set(footer.schema.names) - {*BUILT_IN_COLUMNS, "date", "hour"}
            fits = all(name in held and held[name] == in_target.get(name) for name in names)
            fits = fits and _has_same_field_ids(footer, file.folder, target)
            return file._replace(rows=footer.num_rows) if fits else None

        with Pool(_THREADS, _THREADS) as pool:
            return {file.path: file for file in pool.map(if_fitting, files) if file}

    def _rewrite(self, files: list[DataFile], source: Table, target: Table) -> list[DataFile]:
        alike = defaultdict(list)
        for file in files:
            alike[file.folder, _kind_of(file)].append(file)
        groups = (group for some in alike.values() for group in _portions(some, _MERGED_BYTES))
        new = [made for group in groups if (made := self._write(group, source, target))]
        source.replace(files, new)
        self.done.rewritten += len(files)
        return new

    def _write(self, files: list[DataFile], source: Table, target: Table) -> DataFile | None:
        old = _kind_of(files[0])
        # A bare event has no id and no time of receipt, just as rows from elsewhere may have none.
        layout = None if old.bare or old.tag is None else self._layouts.get(old.tag)
        new = msgspec.structs.replace(layout or Layout(), request_columns=self._request_columns)
        content = _content(new, source, target)
        tag = content.layout.tag if layout else None
        if tag and tag not in self._layouts:
            publish_layout(self._store, self._stream, content.layout, in_use=False)
            self._layouts[tag] = content.layout
        kind = FileKind(True, old.keyed, table=source.kind, tag=tag)
        folder, scratch = files[0].folder, tempfile.gettempdir()
        parts = self._rows(files, {*source.columns(), *target.columns()})
        with (
            self._store.plain_errors(f"cannot write to {scratch}"),
            contextlib.closing(StagedFile(PARQUET, False, scratch)) as staged,
        ):
            for rows in gathered(parts):
                typed = pa.concat_tables(content.typed_slices(rows, Notes()))
                staged.write(target.shape(folder, typed))
            if not staged.rows:
                return None
            staged.finish()
            name = f"{latest_time(files)}-{secrets.token_hex(6)}"
            path = f"{folder}/{name}-0-turn{source.turn()}{kind.ending}"
            target.put(path, staged.file)
        return DataFile(path, staged.size, staged.rows)

    def _rows(self, files: list[DataFile], in_tables: set[str]) -> Iterator[pa.Table]:
        """Their built-in columns. The others must follow from those, since the files then go."""
        known = {*BUILT_IN_COLUMNS, "date", "hour", *in_tables, *self._known_columns}
        for file, part in read_all(self._store, files):
            names = set() if batch_of(file.name) else _names_in(part, _kind_of(file))
            if own := names - known:
                raise Failure(
                    f"{self._store.url}/{file.path} has a column {min(own)!r} of its own, which "
                    "the table would lose: write the file without it, or move the file away"
                )
            yield part.rows.drop_columns(ROW)


def _content(layout: Layout, source: Table, target: Table) -> Content:
    """The target's columns, unless the name is another's in a log that has the file first."""
    taken = source.columns()
    stored = {name: c for name, c in target.columns().items() if taken.get(name, c) == c}
    columns = {path: type for name, (path, type) in stored.items() if name == path}
    rules = layout.rules if may_have_misfiled(layout) else RULES_VERSION  # so upkeep refiles it
    return Content.of(msgspec.structs.replace(layout, columns=columns, rules=rules), stored)


def _has_same_field_ids(footer: pq.FileMetaData, folder: str, target: Table) -> bool:
    """Those of an earlier Iceberg table would have engines read one column as another."""
    stored = footer.schema.to_arrow_schema()
    wanted = {
        field.name: field.metadata for field in target.shape(folder, stored.empty_table()).schema
    }
    return all(not field.metadata or field.metadata == wanted[field.name] for field in stored)


def _names_in(part: Part, kind: FileKind) -> set[str]:
    """A bare event has none, as its whole line is its `data`."""
    if kind.parquet:
        return set(part.stored.column_names)
    lines = part.stored[LINE].filter(part.rows["id"].is_valid()).to_pylist()
    return set().union(*map(_decode_members, lines))


def _kind_of(file: DataFile) -> FileKind:
    return kind_of(file.name) or FileKind(parquet=True)


def _portions(files: list[DataFile], max_bytes: float = float("inf")) -> Iterator[list[DataFile]]:
    portion: list[DataFile] = []
    size = 0
    for file in sorted(files):
        portion.append(file)
        size += file.size or 0
        if len(portion) == _FILES_A_COMMIT or size >= max_bytes:
            yield portion
            portion, size = [], 0
    if portion:
        yield portion
