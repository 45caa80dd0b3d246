"""The window of keys that have been seen, which tells a repeat from a first copy.

A key is seen if it is among the ledger's last `id_window`, where it is written along with its cut.
The index in memory learns of keys only from the ledger, and the ledger confirms each match on all
16 bytes. So neither a failed write nor a stale cache can make a new event pass for a repeat.

Imports have a list of their own, so that millions of their keys push out none of a live client's.
Every key is looked for in both lists.
"""

import contextlib
import logging
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from forebay.config import Settings
from forebay.delivery.dedupe.key_index import KeyIndex
from forebay.spool.frames import KEY_BYTES, NO_KEY
from forebay.spool.keys import Keys
from forebay.spool.ledger import Ledger

log = logging.getLogger(__name__)

CACHE_NAME = "ids.cache"
_IMPORTS_CACHE_NAME = "import-ids.cache"
_STEP_KEYS = 2**16
_GROWTH = 64  # the index is rebuilt each time
_MIN_CAPACITY = 1024


class Window:
    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._live = _RecentKeys(settings, ledger, ledger.keys, CACHE_NAME)
        self._imports = _RecentKeys(settings, ledger, ledger.import_keys, _IMPORTS_CACHE_NAME)

    def catch_up(self) -> bool:
        """Indexes a bounded part of the ledger's new keys, and returns whether that was all."""
        return self._live.catch_up() and self._imports.catch_up()

    def add(self, keys: bytes, imported: bytes = b"") -> list[int]:
        """Records the new ones, and returns the places of the repeats. Call it in a transaction.

        `imported` has a 1 in the place of each key of an import. It may end early.
        """
        while not self.catch_up():
            pass
        given = _as_array(keys, pa.binary(KEY_BYTES))
        has_key = pc.not_equal(given, pa.scalar(NO_KEY, given.type))
        new = self._imports.unseen(self._live.unseen(pc.unique(given.filter(has_key))))
        has_repeats = len(new) < has_key.true_count
        if 1 not in imported:
            self._live.append(new)
        elif imported.count(1) == len(given):
            self._imports.append(new)
        else:
            flags = _as_array(imported.ljust(len(given), b"\0"), pa.uint8()).cast(pa.bool_())
            of_imports = flags.take(pc.index_in(new, given))
            self._imports.append(new.filter(of_imports))
            self._live.append(new.filter(pc.invert(of_imports)))
        if not has_repeats:
            return []
        is_first_copy = pc.is_in(pa.arange(0, len(given)), pc.index_in(new, given))
        repeats: list[int] = pc.indices_nonzero(pc.and_not(has_key, is_first_copy)).to_pylist()
        return repeats

    def save(self) -> None:
        self._live.save()
        self._imports.save()


class _RecentKeys:
    """One of the ledger's lists, with its index."""

    def __init__(self, settings: Settings, ledger: Ledger, keys: Keys, cache_name: str) -> None:
        self.size = settings.id_window
        self._ledger = ledger
        self._keys = keys
        self._cache = Path(settings.spool, cache_name)
        self._index: KeyIndex | None = None
        self._unsaved = False

    def catch_up(self) -> bool:
        if not (positions := self._keys.positions()[-self.size :]):
            self._index = None  # it may have learned of keys whose transaction failed
            return True
        capacity = self.size
        while capacity // _GROWTH >= max(len(positions), _MIN_CAPACITY):
            capacity //= _GROWTH
        self._index = self._index or self._load(capacity, positions)
        if not (self._index and self._index.suits(capacity, positions)):
            self._index = KeyIndex.empty(capacity, positions.start)
        if new := range(self._index.end, positions.stop)[:_STEP_KEYS]:
            self._index.add(self._keys.read(new))
            self._unsaved = True
        return self._index.end == positions.stop

    def append(self, keys: pa.Array) -> None:
        if keys:
            self._keys.append(_as_bytes(keys), self.size)

    def unseen(self, keys: pa.Array) -> pa.Array:
        if self._index and (seen := self._seen(_as_bytes(keys))):
            return keys.filter(pc.invert(pc.is_in(pa.arange(0, len(keys)), pa.array(seen))))
        return keys

    def save(self) -> None:
        """Spares the next start the rebuilding."""
        if not (self._index and self._unsaved):
            return
        try:
            self._index.save(self._cache, self._ledger.identity().id)
        except OSError as error:
            log.warning("cannot save %s, so it will be rebuilt: %s", self._cache, error.strerror)
            with contextlib.suppress(OSError):
                self._cache.unlink()

    def _seen(self, keys: bytes) -> list[int]:
        """The places of those that are in the window."""
        candidates = sorted(self._index.candidates(keys)) if self._index else []
        recorded = self._keys.at(position for position, _ in candidates)
        return [
            place
            for (_, place), key in zip(candidates, recorded, strict=True)
            if key == keys[place * KEY_BYTES : (place + 1) * KEY_BYTES]
        ]

    def _load(self, capacity: int, positions: range) -> KeyIndex | None:
        """The cache of any earlier stop will do, unless the ledger has been replaced since."""
        index = KeyIndex.load(self._cache, self._ledger.identity().id, capacity)
        if index and (last := index.end - 1) in positions:
            return index if self._keys.read(range(last, last + 1)) == index.last_key else None
        return None


def _as_array(values: bytes, kind: pa.DataType) -> pa.Array:
    return pa.Array.from_buffers(kind, len(values) // kind.byte_width, [None, pa.py_buffer(values)])


def _as_bytes(keys: pa.Array) -> bytes:
    return bytes(keys.buffers()[1][: len(keys) * KEY_BYTES]) if keys else b""
