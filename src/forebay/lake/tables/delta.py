"""A stream as a Delta table. Forebay writes the data files, and deltalake keeps the log."""

import contextlib
import itertools
import json
import tempfile
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

import deltalake
import pyarrow as pa
from deltalake import CommitProperties, Field, PostCommitHookProperties, Schema, Transaction
from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError
from deltalake.schema import PrimitiveType
from deltalake.transaction import AddAction, RemoveAction

from forebay.config.streams import ColumnType
from forebay.errors import Failure
from forebay.lake.files.names import Column, DataFile, partition_of
from forebay.lake.files.parquet_file import open_parquet
from forebay.lake.stores.base import Store
from forebay.lake.tables import delta_repair
from forebay.lake.tables.base import BatchMark, Conflict, Table
from forebay.lake.tables.delta_scrub import mentioned, scrub
from forebay.lake.tables.journal import Journal
from forebay.rows.schema import TIMESTAMP
from forebay.rows.types import BUILT_IN_COLUMNS, TYPES

_PARTITIONS = ["date", "hour"]
_BUILT_IN = {name: TYPES[kind].delta for name, kind in BUILT_IN_COLUMNS.items()}
_BUILT_IN |= {"date": "date", "hour": "integer"}
_KINDS: dict[str, ColumnType] = {n.delta: kind for kind, n in TYPES.items() if kind != "label"}
_PATH = "forebay.path"  # in the metadata of a column that isn't named by its field
_CHECKPOINT_VERSIONS = 19  # a prime, so that writers in step with each other meet its multiples
_COMMIT_TRIES = 100  # each loses only to another writer's success
_CONFLICT_TRIES = 10
_CREDENTIALS_SECONDS = 60
_SKEW_MILLISECONDS = 300_000  # deltalake lists no removal that is later than its reader's clock
_RETENTION = "delta.deletedFileRetentionDuration"
_FOR_EVER = "interval 36500 days"  # VACUUM deletes no younger file, and refuses a shorter time
_DEFAULT_RETENTION_HOURS = 168
_UPKEEP = "forebay-upkeep"  # its transaction counts the turns, and two commits of one conflict


class DeltaTable(Table):
    def __init__(self, store: Store, stream: str, writable: bool = False) -> None:
        super().__init__(store, stream)
        self._name = f"the Delta table {store.url}/{stream}"
        self._lacks: tuple[str, int] | None = None  # a batch, and the version that was searched
        self._turn: int | None = None
        version = None
        if store.is_local and writable:
            delta_repair.repair(store, stream, _first_commit)
        elif store.is_local:
            version = delta_repair.last_whole_version(store, stream)
        self._is_made = version != -1
        if not self._is_made:
            return
        with self._plain_errors():
            try:
                self._load(version)
            except TableNotFoundError:
                self._is_made = writable
                if not writable:
                    return
                self._create()
        if self._table.metadata().partition_columns != _PARTITIONS:
            raise Failure(f"{self._name} is not partitioned by date and hour, as Forebay's are")

    def columns(self) -> dict[str, Column]:
        return {
            field.name: Column(field.metadata.get(_PATH, field.name), _KINDS[field.type.type])
            for field in (self._table.schema().fields if self._is_made else ())
            if field.name not in _BUILT_IN and field.type.type in _KINDS
        }

    def declare(
        self, columns: Mapping[str, ColumnType], partition_by: Sequence[str] = ()
    ) -> dict[str, Column]:
        """Delta can't change a column's type, so a field's second type gets a second column."""

        def add_missing() -> None:
            taken = {field.name.lower() for field in self._table.schema().fields}
            present = set(self.columns().values())
            new = []
            for path, kind in (column for column in columns.items() if column not in present):
                names = (path + f"__{kind}" * count for count in itertools.count())
                name = next(name for name in names if name.lower() not in taken)
                taken.add(name.lower())
                metadata = {_PATH: path} if name != path else None
                new.append(Field(name, PrimitiveType(TYPES[kind].delta), metadata=metadata))
            if new:
                self._table.alter.add_columns(new)

        self._until_no_conflict(add_missing)
        return {name: column for name, column in self.columns().items() if column.path in columns}

    def files(self) -> list[DataFile]:
        if not self._is_made:
            return []
        with self._plain_errors():
            actions = self._table.get_add_actions()
        mapping = self._table.metadata().configuration.get("delta.columnMapping.mode", "none")
        if mapping != "none" or "deletionVectors" in (self._table.protocol().reader_features or ()):
            raise Failure(
                f"{self._name} has deletion vectors or column mapping, which Forebay can't read"
            )
        columns = (actions[name].to_pylist() for name in ("path", "size_bytes", "num_records"))
        return [
            DataFile(f"{self.stream}/{unquote(path)}", size, rows)
            for path, size, rows in zip(*columns, strict=True)
        ]

    def removed(self) -> set[str]:
        if not self._is_made:
            return set()
        with self._plain_errors():
            paths = self._table.vacuum(0, dry_run=True, enforce_retention_duration=False)
        return {f"{self.stream}/{path}" for path in paths}

    def has(self, batch: BatchMark) -> bool:
        """deltalake only records a transaction, and would add the same one again."""
        mark = _transaction(batch)
        with self._plain_errors():
            found = mark.version <= (self._table.transaction_version(mark.app_id) or 0)
            found = found or self._has_from_first_release(batch)
        if found:
            self._sync()
        else:
            self._lacks = batch.name, self._table.version()
        return found

    def commit(self, batch: BatchMark, files: list[DataFile]) -> None:
        def commit_if_missing() -> None:
            if self._lacks == (batch.name, self._table.version()) or not self.has(batch):
                self._commit([self._add(file, is_new=True) for file in files], _transaction(batch))

        self._until_no_conflict(commit_if_missing)

    def turn(self) -> int:
        if self._turn is None:
            self._turn = self._turn_in_log()
        return self._turn

    def replace(self, old: list[DataFile], new: list[DataFile], deletes: bool = False) -> None:
        turn = self.turn()
        removed_at = _now() - _SKEW_MILLISECONDS
        # Dropped repeats are no change of data, which would stop those who read it as a stream.
        removals = [
            RemoveAction(self._relative(file), deletes, removed_at, file.size, _partition(file))
            for file in old
        ]
        additions = [self._add(file, is_new=deletes or not old) for file in new]

        def commit_in_turn() -> None:
            # deltalake itself checks only the commits that this handle has not read.
            absent = {file.path for file in old} - {file.path for file in self.files()}
            if self._turn_in_log() != turn or (absent and not absent.isdisjoint(self.removed())):
                raise Conflict(f"other upkeep has changed {self._name}")
            self._commit([*removals, *additions], Transaction(_UPKEEP, turn + 1, _now()))

        self._until_no_conflict(commit_in_turn)
        self._turn = turn + 1
        with self._plain_errors():
            self._load()

    def mentioned(self) -> set[str]:
        with self._plain_errors():
            return mentioned(self.store, self.stream)

    def expire(self, at_once: bool = False) -> set[str]:
        """Commits clean the log as they go."""
        needed = {file.path for file in self.files()}
        if not self._is_made:
            return needed
        with self._plain_errors():
            if at_once:
                scrub(self.store, self.stream, self._table.version(), needed, self._checkpoint)
                return needed
            hours = _DEFAULT_RETENTION_HOURS if self._forbids_cleanup() else None
            expired = self._table.vacuum(hours, dry_run=True, enforce_retention_duration=False)
        return needed | (self.removed() - {f"{self.stream}/{path}" for path in expired})

    def forbid_cleanup(self, forbidden: bool) -> None:
        def set_retention() -> None:
            if forbidden != self._forbids_cleanup():
                kept = _FOR_EVER if forbidden else f"interval {_DEFAULT_RETENTION_HOURS} hours"
                self._table.alter.set_table_properties({_RETENTION: kept})
                self._sync()

        self._until_no_conflict(set_retention)

    def _forbids_cleanup(self) -> bool:
        return self._table.metadata().configuration.get(_RETENTION) == _FOR_EVER

    def _checkpoint(self) -> None:
        self._table.create_checkpoint()
        self._sync()

    def _turn_in_log(self) -> int:
        with self._plain_errors():
            return (self._is_made and self._table.transaction_version(_UPKEEP)) or 0

    def _load(self, version: int | None = None) -> None:
        url, options = self.store.for_deltalake(self.stream)
        self._loaded_at = time.monotonic()
        self._table = deltalake.DeltaTable(url, version, options)

    def _create(self) -> None:
        self.store.make_folder(self.stream)
        self._loaded_at = time.monotonic()
        try:
            self._table = _create(*self.store.for_deltalake(self.stream))
        except CommitFailedError:  # another writer was first
            self._load()
        self._sync()

    def _until_no_conflict(self, change: Callable[[], None]) -> None:
        """deltalake gives up if another writer has added a column, or the same transaction."""
        with self._plain_errors():
            for _ in range(_CONFLICT_TRIES):
                with contextlib.suppress(CommitFailedError):
                    return change()
                self._load()
            return change()

    def _has_from_first_release(self, batch: BatchMark) -> bool:
        """Release 0.1.0 marked a run's highest batch, but could commit them out of order."""
        if batch.sample is None:
            return False
        highest = self._table.transaction_version(f"forebay-{batch.run}") or 0
        if highest <= batch.number:
            return highest == batch.number
        files = self.files()
        paths = {file.path for file in files} | self.removed()
        if any(f"/{batch.name}-" in path for path in paths):
            return True
        if not (sample := batch.sample()):
            return False
        # Its files may have been merged. A commit is whole, so any one of its rows is proof.
        folder, rows = sample
        journal = Journal.read(self.store, self.stream)
        if journal.replaced_by(f"{self.stream}/{folder}/{batch.name}-0.parquet"):
            return True
        wanted = _identities(rows)
        return any(
            not wanted.isdisjoint(_identities(stored))
            for file in files
            if _partition(file) == _partition(DataFile(f"{folder}/"))
            for stored in open_parquet(pa.BufferReader(self.store.get(file.path))).iter_batches(
                columns=["id", "received_at"], use_threads=False
            )
        )

    def _add(self, file: DataFile, is_new: bool) -> AddAction:
        assert file.size is not None
        statistics = json.dumps({"numRecords": file.rows})
        return AddAction(
            self._relative(file), file.size, _partition(file), _now(), is_new, statistics
        )

    def _relative(self, file: DataFile) -> str:
        return file.path.removeprefix(f"{self.stream}/")

    def _commit(self, actions: list[AddAction | RemoveAction], *marks: Transaction) -> None:
        if time.monotonic() - self._loaded_at > _CREDENTIALS_SECONDS:
            self._load(self._table.version())
        count = {delta_repair.ACTIONS: len(actions) + len(marks)}
        properties = CommitProperties(count, _COMMIT_TRIES, list(marks))
        # Each batch reads all commits since the last checkpoint. deltalake would make one only for
        # every 100th, and so for all of a batch's streams at once, each with its files in memory.
        turn = self._table.version() + zlib.crc32(self.stream.encode())
        is_due = turn % _CHECKPOINT_VERSIONS == 0
        expires = self._table.metadata().configuration.get("delta.enableExpiredLogCleanup")
        self._table.create_write_transaction(
            actions,
            "append",
            self._table.schema(),
            _PARTITIONS,
            commit_properties=properties,
            post_commithook_properties=PostCommitHookProperties(
                create_checkpoint=False, cleanup_expired_logs=is_due and expires != "false"
            ),
        )
        if is_due:
            self._table.create_checkpoint()
        self._sync()

    def _sync(self) -> None:
        """Recent versions too: their writers may have died."""
        self.store.sync(delta_repair.recent_files(self.store, self.stream))

    def _plain_errors(self) -> contextlib.AbstractContextManager[None]:
        return self.store.plain_errors(self._name, DeltaError, pa.ArrowException)


def _identities(rows: pa.Table | pa.RecordBatch) -> set[tuple[str, int]]:
    """An id alone could be that of a retry to another collector."""
    times = rows["received_at"].cast(TIMESTAMP).cast(pa.int64())
    return set(zip(rows["id"].to_pylist(), times.to_pylist(), strict=True))


def _create(url: str, options: dict[str, str]) -> deltalake.DeltaTable:
    schema = Schema([Field(name, PrimitiveType(kind)) for name, kind in _BUILT_IN.items()])
    # A retry would commit this schema on top of the table that was first, and drop its columns.
    once = CommitProperties(max_commit_retries=0)
    return deltalake.DeltaTable.create(
        url, schema, "ignore", _PARTITIONS, storage_options=options, commit_properties=once
    )


def _first_commit() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        _create(folder, {})
        return min(Path(folder).rglob("*.json")).read_bytes()


def _transaction(batch: BatchMark) -> Transaction:
    if batch.sample:  # its run's batches may come in any order, so each has a mark of its own
        return Transaction(f"forebay-{batch.name}", 1, _now())
    return Transaction(f"forebay-{batch.run}", batch.number, _now())


def _partition(file: DataFile) -> dict[str, str | None]:
    partition = partition_of(file.folder)
    return {"date": partition["date"], "hour": str(int(partition["hour"]))}


def _now() -> int:
    return time.time_ns() // 10**6


TABLE = DeltaTable
