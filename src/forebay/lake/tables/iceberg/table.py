import contextlib
import logging
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import IO, Any, TypeVar

import pyarrow as pa
from pyiceberg.manifest import ManifestContent, ManifestFile
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Operation
from pyiceberg.table.update import SetPropertiesUpdate

from forebay.config.formats import PLAIN
from forebay.config.streams import ColumnType
from forebay.errors import Failure, Reason, one_line, reason_of
from forebay.lake.files.names import Column, DataFile, kind_of
from forebay.lake.stores.base import Store
from forebay.lake.tables.base import BatchMark, Conflict, Table
from forebay.lake.tables.iceberg import expiry, schema, statistics
from forebay.lake.tables.iceberg.catalogs import Version
from forebay.lake.tables.iceberg.files import TableFiles
from forebay.lake.tables.iceberg.marks import Marks
from forebay.lake.tables.iceberg.named_catalogs import check_catalog, find_catalog
from forebay.lake.tables.iceberg.removals import Removals, record_adoption, record_removal
from forebay.lake.tables.iceberg.schema import Columns
from forebay.lake.tables.iceberg.snapshots import (
    NewSnapshot,
    listed_files,
    live_files,
    manifests_of,
)
from forebay.pool import Pool

log = logging.getLogger(__name__)
_warned: set[str] = set()

_COMMIT_TRIES = 100  # each loses only to another writer's success
_CLEANING_COMMITS = 47  # every so many commits, one deletes old metadata
_THREADS = 16
_TURN = "forebay.turn"
_MAY_CLEAN_UP = "gc.enabled"  # if not, engines refuse to remove orphans or expire snapshots

Result = TypeVar("Result")


class IcebergTable(Table):
    has_bounds = True

    def __init__(self, store: Store, stream: str, writable: bool = False) -> None:
        super().__init__(store, stream)
        self._name = f"the Iceberg table {store.url}/{stream}"
        self._statistics: dict[str, statistics.Statistics] = {}  # of the files that it has put
        self._files_by_manifest: dict[ManifestFile, list[DataFile]] = {}
        self._version: Version | None = None
        with self._plain_errors():
            self._catalog = find_catalog(store, stream, writable)
            if version := self._catalog.load() or self._missing(writable):
                self._use(self._catalog.settled(version) if writable else version)
        self._turn = _turn_of(self._metadata) if self._version else 0

    @classmethod
    def check(cls, store: Store) -> None:
        if store.table_options:
            check_catalog(store)
        super().check(store)

    def columns(self) -> dict[str, Column]:
        fields = self._columns.by_field.items() if self._version else ()
        return {
            column.name: Column(path, kind) for (path, kind), column in fields if kind != "label"
        }

    def declare(
        self, columns: Mapping[str, ColumnType], partition_by: Sequence[str] = ()
    ) -> dict[str, Column]:
        fields: list[schema.Field] = [*columns.items()]
        fields += ((path, "label") for path in partition_by)
        with self._plain_errors():
            if self._columns.additions(self._metadata, fields):
                self._change(lambda: self._columns.additions(self._metadata, fields))
        return {name: column for name, column in self.columns().items() if column.path in columns}

    def shape(self, folder: str, rows: pa.Table) -> pa.Table:
        return self._columns.shape(folder, rows)

    def put(self, path: str, content: IO[bytes]) -> None:
        self._statistics[path] = statistics.of_content(content)
        self.store.put(path, content)

    def has(self, batch: BatchMark) -> bool:
        with self._plain_errors():
            if found := self._version is not None and self._marks().has(batch):
                assert self._version
                self._catalog.secure(self._version)
            return found

    def commit(self, batch: BatchMark, files: list[DataFile]) -> None:
        def add() -> list[Any]:
            if self.has(batch):
                return []
            base = self._metadata
            updates = snapshot.write(base, self._manifests())
            return [*updates, *self._marks().adding(batch), *expiry.expiring(base)]

        with self._plain_errors():
            snapshot = NewSnapshot(self._files, Operation.APPEND, self._described(files))
            self._change(add)

    def files(self) -> list[DataFile]:
        if not self._version:
            return []
        with self._plain_errors():
            listed = self._reading(lambda: self._listed(self._manifests()))
            return sorted(file for files in listed.values() for file in files)

    def turn(self) -> int:
        return self._turn

    def replace(self, old: list[DataFile], new: list[DataFile], deletes: bool = False) -> None:
        operation = Operation.OVERWRITE if deletes else Operation.REPLACE
        if new and not old:
            operation = Operation.APPEND
        with self._plain_errors():
            self._replace({file.path for file in old}, new, operation)

    def forbid_cleanup(self, forbidden: bool) -> None:
        wanted = "false" if forbidden else "true"

        def set_property() -> list[Any]:
            is_set = self._metadata.properties.get(_MAY_CLEAN_UP, "true") == wanted
            return [] if is_set else [SetPropertiesUpdate(updates={_MAY_CLEAN_UP: wanted})]

        with self._plain_errors():
            self._change(set_property)

    def removed(self) -> set[str]:
        with self._plain_errors():
            return self._removals.paths() if self._version else set()

    def mentioned(self) -> set[str]:
        def in_manifests() -> set[str]:
            manifests = {m for s in self._metadata.snapshots for m in manifests_of(s, self._files)}
            losers = (manifest for manifest in manifests if manifest.deleted_files_count)
            lost = (file for m in losers for file in listed_files(m, self._files, deleted=True))
            return self._needed() | {self._files.path(file.file_path) for file in lost}

        with self._plain_errors():
            return self._reading(in_manifests) | self.removed() if self._version else set()

    def tags(self) -> list[str]:
        return sorted(self._metadata.refs.keys() - {"main"}) if self._version else []

    def expire(self, at_once: bool = False) -> set[str]:
        def expire_old() -> list[Any]:
            base = self._metadata
            if not expiry.has_older(base, oldest):
                return []
            return [*empty.write(base, self._manifests()), *expiry.expiring(base, oldest)]

        if not self._version:
            return set()
        with self._plain_errors():
            removals = self._removals
            oldest = math.inf if at_once else time.time() - expiry.kept_seconds(self._metadata)
            if at_once:
                self._replace(set(), [], Operation.REPLACE, forgets_all=True)
            else:
                empty = NewSnapshot(self._files, Operation.REPLACE, {})
                self._change(expire_old)
            expiry.delete_unneeded(self._catalog, self._version, self._files)
            return removals.forget_before(oldest, at_once) | self._reading(self._needed)

    def _replace(
        self, old: set[str], new: list[DataFile], operation: Operation, forgets_all: bool = False
    ) -> None:
        def swap() -> list[Any]:
            base = self._metadata
            if base.snapshot_by_id(snapshot.id):  # the reply to an earlier try was lost
                return []
            listed = self._listed(self._manifests()) if old or new else {}
            live = {file.path for files in listed.values() for file in files}
            if _turn_of(base) != self._turn or not old <= live or live & {f.path for f in new}:
                raise Conflict(f"other upkeep has changed {self._name}")
            changed = [m for m, files in listed.items() if any(f.path in old for f in files)]
            manifests = list(listed) or self._manifests()
            if forgets_all:  # these still have entries for the files that they lost
                changed = [m for m in manifests if m.deleted_files_count and live_files(m)]
            updates = snapshot.write(base, manifests, changed)
            turn = SetPropertiesUpdate(updates={_TURN: str(self._turn + 1)})
            return [
                *updates,
                *adoption,
                turn,
                *expiry.expiring(base, math.inf if forgets_all else 0),
            ]

        snapshot = NewSnapshot(self._files, operation, self._described(new), old)
        adopted = [f.path for f in new if (kind := kind_of(f.name)) and kind.table == PLAIN]
        adoption = record_adoption(self.store, self._catalog.folder, snapshot.id, adopted)
        record_removal(self.store, self._catalog.folder, self._turn, snapshot.id, old)
        self._change(swap)
        self._turn += 1
        vars(self).pop("_removals", None)

    @cached_property
    def _removals(self) -> Removals:
        """Kept, so that `expire` forgets only what `removed` has told."""
        live = {file.path for file in self.files()}
        properties, turn = self._metadata.properties, _turn_of(self._metadata)
        return Removals(self.store, self._catalog.folder, properties, turn, live)

    # Versions

    @property
    def _metadata(self) -> TableMetadata:
        assert self._version
        return self._version.metadata

    def _use(self, version: Version) -> None:
        metadata = version.metadata
        self._version = version
        self._columns = Columns(metadata.schema())
        self._files = TableFiles(self.store, self.stream, metadata.location)
        if metadata.format_version != 2:
            raise Failure(f"{self._name} is of version {metadata.format_version}, not 2")
        if lacking := self._columns.lacking():
            raise Failure(f"{self._name} lacks Forebay's column {lacking[0]}")

    def _missing(self, writable: bool) -> Version | None:
        """An empty table in the place of a lost one would make orphans of all its files."""
        has_history = any(path.endswith(".avro") for path in self.store.list(self._catalog.folder))
        if writable and not has_history:
            properties = expiry.PROPERTIES | schema.name_mapping(schema.FIRST_SCHEMA)
            # Other engines then write to the folders of dates too.
            properties |= {"format-version": "2", "write.data.path": self._catalog.location}
            self._catalog.create(schema.FIRST_SCHEMA, schema.FIRST_SPEC, properties)
        if not (writable or has_history):
            return None
        if version := self._catalog.load():
            return version
        raise self._lost()

    def _lost(self) -> Failure:
        return Failure(
            f"{self._name} is gone from its catalog, but its files are not: register its last "
            f"metadata file again, or delete the folder {self.stream}"
        )

    def _refresh(self) -> bool:
        """Whether there was a later version."""
        if not (version := self._catalog.load(known := self._version)):
            raise self._lost()
        if known and version.metadata.table_uuid != known.metadata.table_uuid:
            raise Failure(f"{self._name} was made anew meanwhile")
        if is_new := version != known:
            self._use(version)
        return is_new

    def _reading(self, read: Callable[[], Result]) -> Result:
        """Later commits may delete the manifests of a version while it is read."""
        while True:
            try:
                return read()
            except Failure as failure:
                if failure.reason != Reason.NOT_FOUND or not self._refresh():
                    raise

    def _change(self, updates_now: Callable[[], list[Any]]) -> None:
        """`updates_now` gives none once the table has the change, by this try or any other."""
        for tries in range(_COMMIT_TRIES):
            began = time.monotonic()
            self._refresh()
            if not (updates := self._reading(updates_now)):
                return
            assert self._version
            if version := self._catalog.commit(self._version, updates):
                self._use(version)
                if version.metadata.next_sequence_number() % _CLEANING_COMMITS == 0:
                    self._clean(version)
                return
            time.sleep(random.random() * min(tries, 8) * min(time.monotonic() - began, 0.5))
        raise Failure(f"{self._name}: other writers were always first", Reason.UNAVAILABLE)

    def _clean(self, version: Version) -> None:
        try:
            expiry.delete_unneeded(self._catalog, version, self._files)
        except Failure as failure:  # the commit stands, and delivery needs no right to delete
            if self._name not in _warned:
                log.warning("%s keeps its old metadata for now: %s", self._name, failure)
            _warned.add(self._name)

    def _marks(self) -> Marks:
        return Marks(self.store, self._catalog.folder, self._metadata.properties)

    # Files

    def _manifests(self) -> list[ManifestFile]:
        return manifests_of(self._metadata.current_snapshot(), self._files)

    def _needed(self) -> set[str]:
        manifests = {m for s in self._metadata.snapshots for m in manifests_of(s, self._files)}
        listed = self._listed([m for m in manifests if m.content == ManifestContent.DATA])
        return {file.path for files in listed.values() for file in files}

    def _listed(self, manifests: list[ManifestFile]) -> dict[ManifestFile, list[DataFile]]:
        if any(m.content != ManifestContent.DATA and live_files(m) for m in manifests):
            raise Failure(
                f"{self._name} has delete files, which Forebay can't read: have the engine that "
                "wrote them rewrite the table's data files"
            )
        unread = [manifest for manifest in manifests if manifest not in self._files_by_manifest]
        with Pool(_THREADS, _THREADS) as pool:
            self._files_by_manifest |= zip(unread, pool.map(self._files_in, unread), strict=True)
        return {manifest: self._files_by_manifest[manifest] for manifest in manifests}

    def _files_in(self, manifest: ManifestFile) -> list[DataFile]:
        return [
            DataFile(self._files.path(file.file_path), file.file_size_in_bytes, file.record_count)
            for file in listed_files(manifest, self._files)
        ]

    def _described(self, files: list[DataFile]) -> dict[str, statistics.Statistics]:
        def read(file: DataFile) -> None:
            self._statistics[file.path] = statistics.of_stored(self.store, file)

        with Pool(_THREADS, _THREADS) as pool:
            list(pool.map(read, (file for file in files if file.path not in self._statistics)))
        return {file.path: self._statistics.pop(file.path) for file in files}

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except Failure:
            raise
        except Exception as error:  # damaged metadata makes pyiceberg raise errors of any kind
            raise Failure(f"{self._name}: {one_line(error)}", reason_of(error)) from error


def _turn_of(metadata: TableMetadata) -> int:
    return int(metadata.properties.get(_TURN, 0))
