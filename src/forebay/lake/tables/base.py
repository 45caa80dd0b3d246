"""What a table format does: it says which of a stream's files count."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import IO, TYPE_CHECKING, NamedTuple

from forebay.config.streams import ColumnType
from forebay.errors import Failure
from forebay.lake.files.names import Column, DataFile
from forebay.lake.stores.base import OWN_FOLDER, Store

if TYPE_CHECKING:
    import pyarrow as pa

_PROBE_FOLDER = f"{OWN_FOLDER}/checks"


class BatchMark(NamedTuple):
    """What a table knows a batch by."""

    name: str  # no other batch has it, and the names of its files start with it
    run: str
    number: int
    # Only for a plan of version 1: a folder of the batch, and some of its rows there. Otherwise,
    # a batch is written only once those of its run with lower numbers are in the table.
    sample: "Callable[[], tuple[str, pa.Table] | None] | None" = None


class Conflict(Failure):
    """Other upkeep has changed the table. Open it anew, and see what is still to do."""


class Table(ABC):
    """One stream, as it was when this was made. Make another to see later changes, even its own.

    Any number of processes may write at once. Each method fails with a Failure.
    """

    # Whether a batch's files count only once they are committed.
    has_log = True
    has_bounds = False  # whether its log holds values of the typed columns that Forebay writes

    def __init__(self, store: Store, stream: str, writable: bool = False) -> None:
        """With `writable`, a missing table is made, and what a crash left behind is repaired."""
        self.store = store
        self.stream = stream

    @classmethod
    def check(cls, store: Store) -> None:
        """Raises if the store, though it takes files, can't keep such tables safely."""
        if cls.has_log:
            check_conditional_writes(store)

    @abstractmethod
    def declare(
        self, columns: Mapping[str, ColumnType], partition_by: Sequence[str] = ()
    ) -> dict[str, Column]:
        """Makes room for these. Returns, by name, the columns that new files hold for them."""

    @abstractmethod
    def columns(self) -> dict[str, Column]:
        """Those that the table itself records, besides the built-in ones."""

    def shape(self, folder: str, rows: "pa.Table") -> "pa.Table":
        """Rows as a new file in that folder must hold them. Each writer of a file calls it."""
        return rows

    def put(self, path: str, content: IO[bytes]) -> None:
        """Stores a new file, which a later `commit` or `replace` then need not read."""
        self.store.put(path, content)

    @abstractmethod
    def has(self, batch: BatchMark) -> bool:
        """True only on proof that the batch is durably in the table, perhaps in other files.

        If not, its files are put and committed again, and that must repeat no row.
        """

    @abstractmethod
    def commit(self, batch: BatchMark, files: list[DataFile]) -> None:
        """Adds the files of a batch that it doesn't have, unless another try has done so since."""

    @abstractmethod
    def files(self) -> list[DataFile]: ...

    # Upkeep takes turns, and each `replace` ends one. A new file's name has the turn in which it
    # was written. So if that has passed and the file is not in the table, it never will be.

    @property
    def kind(self) -> str:
        """As FORMATS and the names of files have it."""
        return type(self).__module__.removeprefix(f"{__package__}.").partition(".")[0]

    @abstractmethod
    def turn(self) -> int:
        """In a log, the number of replacements when it was opened, and this object's since."""

    def has_passed(self, turn: int) -> bool:
        return turn < self.turn()

    @abstractmethod
    def replace(self, old: list[DataFile], new: list[DataFile], deletes: bool = False) -> None:
        """Swaps them in one commit, beside any number of batches. Either list may be empty.

        It raises Conflict if the turn has passed, or another program has removed an old file.
        A conversion's new files are those of the stream's other tables, and it has no old ones.
        `deletes` says that events are deleted or changed, other than repeats.
        """

    def remove_expired(self, old: list[DataFile]) -> None:
        """A `replace` for files that are past the stream's retention."""
        self.replace(old, [], deletes=True)

    def forbid_cleanup(self, forbidden: bool) -> None:  # noqa: B027 (optional)
        """Whether other engines must delete no file in its folder, as another table needs them."""

    def removed(self) -> set[str]:
        """The paths of files that have left the table, as far as its log still says.

        A table with a log must give them, or they may be deleted while a query reads them.
        """
        return set()

    def mentioned(self) -> set[str]:
        """The paths of all the files that its log says anything about, deleted or not."""
        return set()

    def tags(self) -> list[str]:
        """The names that users have given to versions, which therefore never expire."""
        return []

    def expire(self, at_once: bool = False) -> set[str]:
        """Gives up the versions that are past the table's retention, or all but the latest.

        Returns the paths of the data files that the others need, and deletes no data file.
        With `at_once`, no statistics or partition of a removed file may stay in the log.
        By default, versions are kept for ever, and the log is left as it is.
        """
        return {file.path for file in self.files()} | (set() if at_once else self.removed())


def check_conditional_writes(store: Store) -> None:
    # It stays: no right to delete is needed, and no other check finds it gone.
    path = f"{_PROBE_FOLDER}/conditional-write"
    if store.create(path, io.BytesIO()) and store.create(path, io.BytesIO()):
        raise Failure(
            f"{store.url} ignores conditional writes (If-None-Match), so one commit could "
            "replace another: use another store, or --format parquet with no upkeep"
        )
    store.get(path)
    list(store.list(_PROBE_FOLDER))
