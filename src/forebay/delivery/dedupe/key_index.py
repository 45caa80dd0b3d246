"""Says where in the ledger's list of keys a key may be. The ledger has the last word.

This is zlib's hash chain. `heads` has the newest key of each bucket, and a ring has, for each key,
16 more bits of its hash and a link to the one before it in the bucket. Nothing is ever deleted: a
chain ends where its links get older than the ring. A key takes about 8 bytes, and Arrow follows
the chains of many keys at once.
"""

import mmap
import secrets
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import repeat
from operator import setitem
from pathlib import Path
from typing import Self

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64

from forebay.durable import create_private
from forebay.spool.frames import KEY_BYTES

_MAX_NUMBER = 2**32 - 1
_WORD_BYTES, _TAG_BYTES = 4, 2
_CHECKSUM_BYTES = 8
_SLICE_KEYS = 8192  # the heads of this many fit the processor's cache


class _Header(msgspec.Struct, forbid_unknown_fields=True):
    capacity: int
    start: int  # the ledger's position of the key that is number 1 here
    end: int
    last_key: bytes
    multipliers: tuple[int, int]  # secret, so that no client can crowd a bucket
    ledger: str = ""  # whose keys a saved one holds


class KeyIndex:
    """Holds the last `capacity` keys that were added."""

    def __init__(self, header: _Header) -> None:
        self._header = header
        capacity = header.capacity
        self._bucket_bits = (capacity // 3).bit_length() or 1
        buckets = 2**self._bucket_bits
        words_end = _WORD_BYTES * (buckets + capacity)
        self._memory = mmap.mmap(-1, words_end + _TAG_BYTES * capacity, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # halves the cost of a random read, where it exists
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        words = memoryview(self._memory)[:words_end].cast("I")
        self._heads, self._links = words[:buckets], words[buckets:]
        self._tags = memoryview(self._memory)[words_end:].cast("H")

    @classmethod
    def empty(cls, capacity: int, start: int) -> Self:
        multipliers = secrets.randbits(63) | 1, secrets.randbits(63) | 1
        return cls(_Header(capacity, start, start, b"", multipliers))

    @property
    def end(self) -> int:
        """The position of the next key to add."""
        return self._header.end

    @property
    def last_key(self) -> bytes:
        return self._header.last_key

    def suits(self, capacity: int, positions: range) -> bool:
        """Whether adding the keys from `end` onward would make this the index of `positions`."""
        header = self._header
        return (
            header.capacity == capacity
            and header.start <= positions.start <= header.end <= positions.stop
            and positions.stop - header.start <= _MAX_NUMBER
        )

    def add(self, keys: bytes) -> None:
        header = self._header
        buckets, tags = self._hash(keys)
        done = 0
        while done < len(buckets):
            number = header.end - header.start + 1
            slot = number % header.capacity
            count = min(len(buckets) - done, header.capacity - slot, _SLICE_KEYS)
            self._link(buckets.slice(done, count), number, self._links[slot : slot + count])
            self._tags[slot : slot + count] = _as_words(tags.slice(done, count))
            header.end += count
            done += count
        header.last_key = keys[-KEY_BYTES:]

    def _link(self, buckets: pa.Array, number: int, links: memoryview) -> None:
        """Makes keys, numbered from `number`, the heads of their buckets."""
        heads, words = _as_array(self._heads), _as_words(buckets)
        numbers = range(number, number + len(words))
        links[:] = _as_words(heads.take(buckets))
        store: Callable[..., None] = setitem
        deque(map(store, repeat(self._heads), words, numbers), maxlen=0)  # a loop in C
        # The few that share a bucket have all linked to its earlier head.
        replaced = pc.not_equal(heads.take(buckets), pa.arange(numbers.start, numbers.stop))
        latest: dict[int, int] = {}
        for at in pc.indices_nonzero(pc.is_in(buckets, buckets.filter(replaced))).to_pylist():
            links[at] = latest.get(words[at], links[at])
            latest[words[at]] = number + at

    def candidates(self, keys: bytes) -> Iterator[tuple[int, int]]:
        """Pairs of a position that may hold one of the keys, and that key's place among them."""
        header = self._header
        all_tags, links = _as_array(self._tags, pa.uint16()), _as_array(self._links)
        capacity = _word(header.capacity)
        expired = _word(max(0, header.end - header.start - header.capacity))
        buckets, tags = self._hash(keys)
        places = pa.arange(0, len(tags))
        numbers = _as_array(self._heads).take(buckets)
        while alive := pc.indices_nonzero(pc.greater(numbers, expired)):
            numbers, tags, places = numbers.take(alive), tags.take(alive), places.take(alive)
            slots = pc.remainder(numbers, capacity)
            if alike := pc.indices_nonzero(pc.equal(all_tags.take(slots), tags)):
                positions = pc.add(numbers.take(alike), header.start - 1)
                yield from zip(positions.to_pylist(), places.take(alike).to_pylist(), strict=True)
            numbers = links.take(slots)

    def _hash(self, keys: bytes) -> tuple[pa.Array, pa.Array]:
        """Each key's bucket and tag."""
        halves = array("Q", keys)
        hashes = pc.add(
            *(
                pc.multiply(_as_array(halves[half::2], pa.uint64()), pa.scalar(by, pa.uint64()))
                for half, by in enumerate(self._header.multipliers)
            )
        )

        def bits_from(bit: int, kind: pa.DataType) -> pa.Array:
            return pc.shift_right(hashes, pa.scalar(bit, pa.uint64())).cast(kind, safe=False)

        bucket_at = 64 - self._bucket_bits
        return bits_from(bucket_at, pa.uint32()), bits_from(bucket_at - 8 * _TAG_BYTES, pa.uint16())

    def save(self, path: Path, ledger: str) -> None:
        """Not synced: a torn file fails its checksum, and the index is then rebuilt."""
        self._header.ledger = ledger
        header = msgspec.json.encode(self._header) + b"\n"
        with create_private(path) as file:
            file.writelines([header, *self._in_use(), self._checksum(header)])

    @classmethod
    def load(cls, path: Path, ledger: str, capacity: int) -> Self | None:
        """None unless the file is sound, of that ledger, and has this capacity."""
        with suppress(OSError, ValueError), open(path, "rb") as file:
            line = file.readline(1024)
            header = msgspec.json.decode(line, type=_Header)
            if header.ledger == ledger and header.capacity == capacity:
                index = cls(header)
                for part in index._in_use():
                    file.readinto(part)
                if file.read(_CHECKSUM_BYTES) == index._checksum(line):
                    return index
        return None

    def _in_use(self) -> list[memoryview]:
        """The rest of the ring takes no memory until it is touched."""
        slots = self._header.end - self._header.start + 1
        return [self._heads, self._links[:slots], self._tags[:slots]]

    def _checksum(self, header: bytes) -> bytes:
        checksum = xxh3_64(header)
        for part in self._in_use():
            checksum.update(part)
        return checksum.digest()


def _word(value: int) -> pa.Scalar:
    return pa.scalar(value, pa.uint32())


def _as_array(values: "memoryview | array[int]", kind: pa.DataType | None = None) -> pa.Array:
    return pa.Array.from_buffers(kind or pa.uint32(), len(values), [None, pa.py_buffer(values)])


def _as_words(values: pa.Array) -> memoryview:
    words = (
        memoryview(values.buffers()[1]).cast("B").cast("I" if values.type == pa.uint32() else "H")
    )
    return words[values.offset : values.offset + len(values)]
