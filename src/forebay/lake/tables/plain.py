"""A stream as plain files. Each counts once it is in the store, unless the journal hides it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from forebay.config.formats import PLAIN
from forebay.config.streams import ColumnType
from forebay.lake.files.names import Column, DataFile, kind_of
from forebay.lake.stores.base import FileInfo, Store
from forebay.lake.tables.base import BatchMark, Table, check_conditional_writes
from forebay.lake.tables.foreign import counting_beside_logs
from forebay.lake.tables.journal import Journal, Swap, first_held, last_number
from forebay.pool import Pool

_HIDDEN = re.compile(r"/[_.](?:[^/=]*/|[^/]*$)")  # as engines have it
_THREADS = 16

Result = TypeVar("Result")


class Listing(NamedTuple):
    stored: dict[str, FileInfo]  # also the files of a log, and those that the journal hides
    journal: Journal
    files: list[DataFile]  # the plain ones that count

    @classmethod
    def take(cls, store: Store, stream: str, folders: Iterable[str], since: int) -> "Listing":
        """`since` is the journal's last number, from before this call."""
        found = for_each(lambda folder: list(store.listing(folder)), folders)
        stored = {path: info for part in found for path, info in part if not _HIDDEN.search(path)}
        journal = Journal.read(store, stream)
        sizes: dict[str, int | None] = {path: info.size for path, info in stored.items()}
        sizes.update(file for s in journal.swaps if s.number > since for file in s.new_files)
        files = (DataFile(path, size) for path, size in sizes.items() if not journal.hides(path))
        return cls(stored, journal, [file for file in files if _is_plain(file)])


class PlainTable(Table):
    """It makes no request until it is asked, as delivery may have only the right to put."""

    has_log = False

    def __init__(self, store: Store, stream: str, writable: bool = False) -> None:
        super().__init__(store, stream)
        self.logs: list[Table] = []  # the stream's other tables, opened after `listing`
        self._has_ended_their_turns = False

    @cached_property
    def listing(self) -> Listing:
        since = last_number(self.store, self.stream)
        return Listing.take(self.store, self.stream, [self.stream], since)

    @cached_property
    def journal(self) -> Journal:
        return self.listing.journal

    def declare(
        self, columns: Mapping[str, ColumnType], partition_by: Sequence[str] = ()
    ) -> dict[str, Column]:
        return {path: Column(path, kind) for path, kind in columns.items()}

    def columns(self) -> dict[str, Column]:
        return {}

    def has(self, batch: BatchMark) -> bool:
        """Nothing proves that all of it is there. A second try writes over the same names."""
        return False

    def commit(self, batch: BatchMark, files: list[DataFile]) -> None:
        """They count already."""

    def files(self) -> list[DataFile]:
        return outside_logs(self.listing.files, self.logs)

    def turn(self) -> int:
        if self.journal.turn is None:
            check_conditional_writes(self.store)
            self.journal = self.journal.append(self.store, self.stream)
        assert self.journal.turn is not None
        return self.journal.turn

    def has_passed(self, turn: int) -> bool:
        return self.journal.has_passed(turn)

    def replace(self, old: list[DataFile], new: list[DataFile], deletes: bool = False) -> None:
        self._swap(old, new, expired=False)

    def remove_expired(self, old: list[DataFile]) -> None:
        self._swap(old, [], expired=True)

    def _swap(self, old: list[DataFile], new: list[DataFile], expired: bool) -> None:
        if old and not self._has_ended_their_turns:
            for table in self.logs:  # so that no conversion adds the old files to one
                table.replace([], [])
            self._has_ended_their_turns = True
        self.record([file.path for file in old], new, expired=expired)
        # At once, since a glob finds both meanwhile.
        if first_held(self.store, self.stream, self.journal) == self.journal.number:
            for_each(self.store.retire, [file.path for file in old])

    def record(
        self,
        old: Iterable[str],
        new: Iterable[DataFile] = (),
        earlier: list[Swap] | None = None,
        expired: bool = False,
    ) -> None:
        """Ends the turn, and deletes nothing."""
        self.turn()
        self.journal = self.journal.append(self.store, self.stream, old, new, earlier, expired)


def outside_logs(files: list[DataFile], logs: list[Table]) -> list[DataFile]:
    """Those that still count as plain files, and were not converted."""
    if logs:
        files = counting_beside_logs(logs[0].store, logs[0].stream, files)
    for table in logs:
        if files:
            logged = {file.path for file in table.files()} | table.removed()
            files = [file for file in files if file.path not in logged]
    return files


def for_each(request: Callable[[str], Result], paths: Iterable[str]) -> list[Result]:
    """Side by side, until one fails."""

    def unless_failed(path: str) -> list[Result]:
        try:
            return [] if errors else [request(path)]
        except Exception as error:  # the pool would log each one but the first as overlooked
            errors.append(error)
            return []

    errors: list[Exception] = []
    with Pool(_THREADS, _THREADS) as pool:
        results = [result for some in pool.map(unless_failed, paths) for result in some]
    if errors:
        raise errors[0]
    return results


def _is_plain(file: DataFile) -> bool:
    kind = kind_of(file.name)
    return kind is None or kind.table == PLAIN


TABLE = PlainTable
