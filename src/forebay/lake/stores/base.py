"""A folder or a bucket's prefix, behind one interface. Paths are relative and use `/`."""

import contextlib
import io
import os
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import IO, NamedTuple, TypeVar

import msgspec
from xxhash import xxh3_128_hexdigest

from forebay.config.clients import Options, scheme_of, without_secrets
from forebay.config.sinks import STORE_URLS, STORES
from forebay.errors import BadSettings, Failure, Reason

# Hive, Spark and Athena skip a name that starts with "_", and a shell's glob one with ".".
OWN_FOLDER = "_forebay"
RETIRED_FOLDER = f"{OWN_FOLDER}/retired"
ERASURES_FOLDER = f"{OWN_FOLDER}/erasures"

Record = TypeVar("Record")


class FileInfo(NamedTuple):
    size: int
    modified: datetime


class Access(NamedTuple):
    """What another library needs to reach a folder of a store."""

    url: str
    options: dict[str, str]


class Store(ABC):
    """Any thread may call any method. Each fails with a Failure that holds no secret."""

    url: str  # with no `/` at its end
    max_path_bytes = 1024  # the longest path that `put` takes
    is_local = False  # whether any library can open `url` as a path
    ignores_case = False  # whether two names that differ in letter case may be one file
    table_options: Options = {}  # its sink's `options`, which name a catalog of tables
    lacks_catalog = False  # its tables belong in one, but there are no options to name it

    @abstractmethod
    def put(self, path: str, content: IO[bytes]) -> None:
        """Durable once it returns, and never seen in part."""

    @abstractmethod
    def create(self, path: str, content: IO[bytes]) -> bool:
        """Puts a small file unless it is there. False may also be for this call's own first try."""

    @abstractmethod
    def get(self, path: str) -> bytes:
        """A missing file fails with Reason.NOT_FOUND."""

    @abstractmethod
    def get_range(self, path: str, start: int, end: int) -> bytes: ...

    @abstractmethod
    def info(self, path: str) -> FileInfo: ...

    @abstractmethod
    def remove(self, path: str) -> None:
        """A missing file is no error. A partition's folder goes with its last file."""

    @abstractmethod
    def folders(self, prefix: str = "") -> Iterator[str]:
        """The names of the folders right under one."""

    @abstractmethod
    def files(self, prefix: str) -> Iterator[str]:
        """The paths of the files right under a folder."""

    @abstractmethod
    def list(self, prefix: str = "") -> Iterator[str]:
        """The paths of all files under a folder."""

    def listing(self, prefix: str = "") -> Iterator[tuple[str, FileInfo]]:
        """As `list`, with what `info` would say."""
        for path in self.list(prefix):
            with unless_missing():
                yield path, self.info(path)

    @abstractmethod
    def exists(self) -> bool:
        """A bucket's prefix exists only once it holds a file."""

    @abstractmethod
    def make_folder(self, folder: str) -> None:
        """For another library to write in."""

    @abstractmethod
    def sync(self, paths: Iterable[str]) -> None:
        """Makes durable what another library wrote. A store with no need never reads `paths`."""

    @abstractmethod
    def for_deltalake(self, folder: str) -> Access:
        """Ask each time that a table is opened, as the options hold credentials that expire."""

    @abstractmethod
    def for_spark(self) -> Access: ...

    @abstractmethod
    def explain(self, error: Exception) -> Failure:
        """The cause of an error that any library met in this store."""

    # A query may still need a file that upkeep has replaced. In a folder, it holds a lock that
    # upkeep heeds. It may have no right to leave a sign in a bucket, so there the file is kept.

    def hold(self, path: str) -> bool:
        """Claims a file or folder for as long as this object lives. False if it has no claims."""
        return False

    def is_held(self, path: str) -> bool:
        return False

    def retire(self, path: str) -> None:
        """Removes a data file. A store with no claims keeps it under its `retired_path`."""
        with unless_missing():
            self.put(retired_path(path), io.BytesIO(self.get(path)))
        self.remove(path)

    def tidy(self) -> None:  # noqa: B027 (optional)
        """Deletes what killed puts have left."""

    @contextlib.contextmanager
    def plain_errors(self, subject: str, *kinds: type[Exception]) -> Iterator[None]:
        """Turns an OSError, or one of `kinds`, into a Failure that starts with `subject`."""
        caught: tuple[type[Exception], ...] = (OSError, *kinds)
        try:
            yield
        except caught as error:
            cause = self.explain(error)
            raise Failure(f"{subject}: {cause}", cause.reason, cause.http_status) from None


def retired_path(path: str) -> str:
    """No glob finds it, and it doesn't show a partition's value."""
    return f"{RETIRED_FOLDER}/{path.partition('/')[0]}/{xxh3_128_hexdigest(os.fsencode(path))}"


@contextlib.contextmanager
def unless_missing() -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        if failure.reason != Reason.NOT_FOUND:
            raise


def open_store(url: str, table_options: Options | None = None) -> Store:
    """Makes no request, and needs no credentials yet."""
    if scheme_of(url) not in STORES:
        raise BadSettings(f"{without_secrets(url)} is not a lake: use a folder or {STORE_URLS}")
    store: Store = pkgutil.resolve_name(STORES[scheme_of(url)])(url)
    store.table_options = table_options or {}
    return store


def read_records(store: Store, folder: str, kind: type[Record]) -> list[Record]:
    """A folder of small JSON files."""
    records = []
    for path in store.list(folder):
        try:
            if path.endswith(".json"):
                records.append(msgspec.json.decode(store.get(path), type=kind))
        except msgspec.DecodeError as error:
            raise Failure(f"the lake's {path} is damaged: {error}") from None
    return records
