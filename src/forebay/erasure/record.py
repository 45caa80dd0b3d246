"""The record of erasures, which lakes, databases and spools each keep a copy of.

Copies merge in any order: of two entries with one id, the later counts. A writer adds a file with
all that it knows, and then deletes those that it has read, so it needs no lock.
"""

import io
import secrets
from collections.abc import Iterable, Mapping
from typing import Protocol

import msgspec

from forebay.errors import Failure, Reason
from forebay.lake.stores.base import ERASURES_FOLDER, Store

_READS = 5  # a writer may replace a file between its listing and its reading


class Erasure(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    id: str  # random
    time: float  # when it was made or lifted, in epoch seconds
    lifted: bool = False  # then the rest is empty
    streams: tuple[str, ...] = ()  # all, if there are none
    fields: tuple[str, ...] = ()  # to redact; with none, the events go
    path: str = ""  # that names the subject; with none, it is for every event
    digests: tuple[bytes, ...] = ()  # of the subject's value, as text and as a number
    salt: bytes = b""
    secret_check: bytes = b""  # tells which `id_secret` keyed the digests, if one did

    def covers(self, stream: str) -> bool:
        return not self.streams or stream.lower() in map(str.lower, self.streams)


Record = dict[str, Erasure]  # by id


def merged(erasures: Iterable[Erasure]) -> Record:
    return {e.id: e for e in sorted(erasures, key=lambda e: (e.lifted, e.time))}


class Files(Protocol):
    """Where a copy lies. Each method fails with a Failure."""

    def names(self) -> list[str]: ...

    def get(self, name: str) -> bytes: ...

    def put(self, name: str, content: bytes) -> None: ...

    def remove(self, name: str) -> None: ...

    def close(self) -> None: ...


class StoreFiles:
    def __init__(self, store: Store) -> None:
        self._store = store

    def names(self) -> list[str]:
        return [path.rpartition("/")[2] for path in self._store.list(ERASURES_FOLDER)]

    def get(self, name: str) -> bytes:
        return self._store.get(f"{ERASURES_FOLDER}/{name}")

    def put(self, name: str, content: bytes) -> None:
        self._store.put(f"{ERASURES_FOLDER}/{name}", io.BytesIO(content))

    def remove(self, name: str) -> None:
        self._store.remove(f"{ERASURES_FOLDER}/{name}")

    def close(self) -> None:
        """A store needs no closing."""


class Copy:
    """One thread at a time uses it."""

    def __init__(self, location: str, files: Files) -> None:
        self.location = location
        self.record: Record = {}  # the very same object, until a read finds other files
        self.close = files.close
        self._files = files
        self._names: set[str] = set()

    def read(self) -> Record:
        for tries_left in reversed(range(_READS)):
            names = {name for name in self._files.names() if name.endswith(".json")}
            try:
                if new := names - self._names:
                    found = [erasure for name in new for erasure in self._decode(name)]
                    self.record = merged([*self.record.values(), *found])
                self._names = names
                break
            except Failure as failure:
                if failure.reason != Reason.NOT_FOUND or not tries_left:
                    raise
        return self.record

    def add(self, erasures: Mapping[str, Erasure]) -> None:
        record = merged([*self.read().values(), *erasures.values()])
        if record != self.record or (record and len(self._names) != 1):
            name = f"{secrets.token_hex(12)}.json"
            self._files.put(name, msgspec.json.encode(list(record.values())))
            replaced, self._names, self.record = self._names, {name}, record
            for old in replaced:
                self._files.remove(old)

    def _decode(self, name: str) -> list[Erasure]:
        try:
            return msgspec.json.decode(self._files.get(name), type=list[Erasure])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Failure(
                f"the record of erasures {name} in {self.location} is damaged: {error}"
            ) from None
