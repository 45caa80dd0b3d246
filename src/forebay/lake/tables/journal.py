"""What upkeep has replaced in a stream, as numbered records under `_forebay/journal`.

Each record is the whole journal, and is created only if its number is free. It only ever hides
files: replaced ones that are not yet deleted, or that a collector's retry has put again, and new
ones whose replacement is not committed. So where it is lost, every file counts.
"""

import io
import os
import re
import secrets
import time
from collections.abc import Iterable
from functools import cached_property

import msgspec
from xxhash import xxh3_64_hexdigest

from forebay.errors import Failure
from forebay.lake.files.names import DataFile, batch_of, turn_of
from forebay.lake.stores.base import OWN_FOLDER, Store, unless_missing
from forebay.lake.tables.base import Conflict

READING_SECONDS = 24 * 3600  # how long a query can count on the files that it has listed

_RECORD = re.compile(r"/(\d{20})\.json$")


class Swap(msgspec.Struct, omit_defaults=True):
    """How a turn ended."""

    turn: int
    number: int  # of the first record that has it
    at: float
    old: list[str] = []  # these two have each file's `key`
    new: list[str] = []
    # For a reader whose listing was under way, and may have missed them. Dropped after a day.
    new_files: list[tuple[str, int | None]] = []
    # No other file has the old ones' rows. So once they are deleted, they may be restored.
    expired: bool = False


class Journal(msgspec.Struct, dict=True):
    number: int = 0
    turn: int | None = None  # random, so that the files of a lost journal are in no turn of this
    swaps: list[Swap] = []

    @classmethod
    def read(cls, store: Store, stream: str) -> "Journal":
        while number := last_number(store, stream):
            path = record_path(stream, number)
            try:
                with unless_missing():  # a later one has come since
                    return msgspec.json.decode(store.get(path), type=cls)
            except msgspec.DecodeError as error:
                raise Failure(f"the lake's {path} is damaged: {error}") from None
        return cls()

    def replaced_by(self, path: str) -> Swap | None:
        return self._by_old.get(key(path)) if self.swaps else None

    def has_passed(self, turn: int) -> bool:
        return turn in self._new_by_turn

    def is_uncommitted(self, path: str) -> bool:
        if self.turn is None or (turn := turn_of(path.rpartition("/")[2])) is None:
            return False
        return turn == self.turn or (
            self.has_passed(turn) and key(path) not in self._new_by_turn[turn]
        )

    def hides(self, path: str) -> bool:
        return bool(self.replaced_by(path)) or self.is_uncommitted(path)

    def append(
        self,
        store: Store,
        stream: str,
        old: Iterable[str] = (),
        new: Iterable[DataFile] = (),
        earlier: list[Swap] | None = None,
        expired: bool = False,
    ) -> "Journal":
        """Ends the turn. `earlier` is what to keep of its swaps, if not all."""
        number, swaps = self.number + 1, list(self.swaps if earlier is None else earlier)
        if self.turn is not None:
            files = [(file.path, file.size) for file in new]
            keys = [key(path) for path, _ in files]
            old_keys = list(map(key, old))
            swaps.append(Swap(self.turn, number, time.time(), old_keys, keys, files, expired))
        journal = Journal(number, secrets.randbits(40), swaps)
        is_first = store.create(record_path(stream, number), io.BytesIO(_encode(journal)))
        # The number is also free again once its record was outdated and deleted.
        if not is_first or last_number(store, stream) != number:
            raise Conflict(f"other upkeep has changed {store.url}/{stream}")
        return journal

    @cached_property
    def _by_old(self) -> dict[str, Swap]:
        return {old: swap for swap in self.swaps for old in swap.old}

    @cached_property
    def _new_by_turn(self) -> dict[int, set[str]]:
        return {swap.turn: set(swap.new) for swap in self.swaps}


_encode = msgspec.json.Encoder().encode


def key(path: str) -> str:
    """A batch has one file in a folder, though a retry after damage may number it otherwise."""
    folder, _, name = path.rpartition("/")
    batch = batch_of(name) if turn_of(name) is None else None
    return xxh3_64_hexdigest(os.fsencode(f"{folder.partition('/')[2]}/{batch or name}"))


def record_path(stream: str, number: int) -> str:
    """Before the first record, readers hold the stream's own folder."""
    return f"{OWN_FOLDER}/journal/{stream}/{number:020}.json" if number else stream


def record_numbers(store: Store, stream: str) -> list[int]:
    found = map(_RECORD.search, store.list(f"{OWN_FOLDER}/journal/{stream}"))
    return sorted(int(record[1]) for record in found if record)


def last_number(store: Store, stream: str) -> int:
    return max(record_numbers(store, stream), default=0)


def hold_last(store: Store, stream: str) -> int:
    """For a reader: what is replaced after this record stays, where the store has claims."""
    number = last_number(store, stream)
    while store.hold(record_path(stream, number)):
        if number == (number := last_number(store, stream)):
            break
    return number


def first_held(store: Store, stream: str, journal: Journal) -> int:
    """The earliest record that a reader holds, or this one. Deletes those that are outdated."""
    held = [journal.number]
    for number in (n for n in [0, *record_numbers(store, stream)] if n < journal.number):
        if store.is_held(record_path(stream, number)):
            held.append(number)
        elif number:
            store.remove(record_path(stream, number))
    return min(held)
