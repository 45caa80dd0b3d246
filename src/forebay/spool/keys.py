"""The ledger's lists of event keys, in each of which a key's position never changes."""

from collections.abc import Iterable, Iterator

from forebay.spool.database import Database
from forebay.spool.frames import KEY_BYTES

_BLOCK_KEYS = 250  # a row of them fills one page
_BLOCK_BYTES = _BLOCK_KEYS * KEY_BYTES


class Keys:
    def __init__(self, db: Database, table: str) -> None:
        self._db = db
        self._table = table

    def positions(self) -> range:
        """Of the keys that are kept."""
        first = self._db.value(f"SELECT min(block) FROM {self._table}") or 0
        last = self._last_block()
        return range(first * _BLOCK_KEYS, last * _BLOCK_KEYS + len(self._block(last)) // KEY_BYTES)

    def read(self, positions: range) -> bytes:
        first, skipped = divmod(positions.start, _BLOCK_KEYS)
        rows = self._db.execute(
            f"SELECT keys FROM {self._table} WHERE block BETWEEN ? AND ? ORDER BY block",
            (first, positions[-1] // _BLOCK_KEYS),
        )
        blocks = b"".join([keys for (keys,) in rows])
        return blocks[skipped * KEY_BYTES : (skipped + len(positions)) * KEY_BYTES]

    def at(self, positions: Iterable[int]) -> Iterator[bytes]:
        """Quickest if they are sorted."""
        held, keys = None, b""
        for position in positions:
            block, start = divmod(position * KEY_BYTES, _BLOCK_BYTES)
            if block != held:
                held, keys = block, self._block(block)
            yield keys[start : start + KEY_BYTES]

    def append(self, keys: bytes, window: int) -> None:
        """Call it in the transaction of their cuts. At least the last `window` keys are kept."""
        last = self._last_block()
        tail = memoryview(self._block(last) + keys)
        oldest = last * _BLOCK_KEYS + len(tail) // KEY_BYTES - window
        # First, so that the new blocks get the pages of the old.
        self._db.execute(f"DELETE FROM {self._table} WHERE block < ?", [oldest // _BLOCK_KEYS])
        blocks = (tail[start : start + _BLOCK_BYTES] for start in range(0, len(tail), _BLOCK_BYTES))
        insert = f"INSERT OR REPLACE INTO {self._table} VALUES (?, ?)"
        self._db.executemany(insert, enumerate(blocks, last))
        self._db.execute("DELETE FROM refused WHERE position < ?", [self._ever_added() - window])

    # Keys whose events a sink refused or lost. Each is kept until a window of others has come.

    def note_refused(self, address: str, keys: bytes) -> None:
        position, starts = self._ever_added(), range(0, len(keys), KEY_BYTES)
        rows = ((keys[start : start + KEY_BYTES], address, position) for start in starts)
        self._db.executemany("INSERT OR REPLACE INTO refused VALUES (?, ?, ?)", rows)

    def take_refused(self, keys: Iterable[bytes]) -> dict[bytes, list[str]]:
        """The addresses that refused any of them, which are then forgotten."""
        found = {}
        if self._db.value("SELECT 1 FROM refused LIMIT 1"):
            for key in keys:
                taken = self._db.execute("DELETE FROM refused WHERE key = ? RETURNING sink", [key])
                if sinks := [sink for (sink,) in taken]:
                    found[key] = sinks
        return found

    def _ever_added(self) -> int:
        return sum(Keys(self._db, table).positions().stop for table in ("keys", "import_keys"))

    def _last_block(self) -> int:
        return self._db.value(f"SELECT max(block) FROM {self._table}") or 0

    def _block(self, block: int) -> bytes:
        return self._db.value(f"SELECT keys FROM {self._table} WHERE block = ?", block) or b""
