"""The writer's side of a spool in a bucket: one log after another, in the collector's ledger."""

import contextlib
import secrets
import threading
import time
from collections import deque
from collections.abc import Sequence

from forebay.bucket import logs
from forebay.bucket.cache import Cache
from forebay.bucket.objects import Objects, StoreError
from forebay.bucket.states import read_heads
from forebay.errors import Reason
from forebay.spool.base import Disowned, OutcomeUnknown, segment_name
from forebay.spool.frames import HEADER, Frame, Group, encode_payload, header

_MAX_COPIES = 4096


class Ownership:
    """Finds the ledger that this run of a collector owns."""

    def __init__(self, objects: Objects, owner: str) -> None:
        self._objects = objects
        self._owner = owner
        self._ledger: str | None = None

    def ledger(self) -> str:
        """As far as is known."""
        if ledger := self._ledger:
            return ledger
        heads = read_heads(self._objects, despite_damage=True)
        owned = [ledger for ledger, head in heads.items() if head.owner == self._owner]
        if not owned:
            raise Disowned
        self._ledger = ledger = max(owned, key=lambda ledger: heads[ledger].saved_at)
        return ledger

    def confirm(self, ledger: str) -> None:
        self._ledger = None
        if read_heads(self._objects, [ledger])[ledger].owner != self._owner:
            raise Disowned
        self._ledger = ledger


class Log:
    """`put` may run on many threads at once."""

    def __init__(self, objects: Objects, cache: Cache, ownership: Ownership, lanes: int) -> None:
        self.name = segment_name()
        self._objects = objects
        self._cache = cache
        self._placed = self._published = 0
        self._copies: deque[int] = deque()  # the offsets of those that are kept
        ledger = ownership.ledger()
        self._lock = cache.begin(self.name)
        try:
            self._cache_bytes = cache.limit_bytes() // lanes
            # A taker claims the ledger and then lists the markers. So either it finds this one,
            # or this writer finds the taker.
            objects.put(logs.marker_path(ledger, self.name), b"")
            ownership.confirm(ledger)
        except OSError:
            self.close()
            raise

    def place(self, payload: bytes) -> int:
        """Returns the offset of the log's next frame."""
        offset, self._placed = self._placed, self._placed + HEADER.size + len(payload)
        return offset

    def put(self, offset: int, payload: bytes) -> None:
        """After an OSError it may be delivered or not, and no later frame counts."""
        path = logs.object_path(self.name, offset)
        content = header(payload, self.name, offset) + payload
        if not self._objects.create(path, content):
            found = self._objects.get(path)
            if not found or found[0] != content:
                raise StoreError("its log was ended by a takeover", Reason.UNAVAILABLE)
        self._cache.keep(self.name, offset, content)

    def publish(self, offset: int, payload: bytes) -> None:
        """Call it once that frame and all before it are put, and before its replies."""
        self._published = offset + HEADER.size + len(payload)
        with contextlib.suppress(OSError):  # then delivery seals the log, and finds the frame
            self._lock.publish(self._published)
        (copies := self._copies).append(offset)
        while copies and (
            len(copies) > _MAX_COPIES or self._published - copies[0] > self._cache_bytes
        ):
            self._cache.drop(self.name, copies.popleft())

    def is_followed(self) -> bool:
        """If not, delivery is about to seal it."""
        return self._cache.published(self.name) is not None

    def close(self) -> None:
        self._lock.close()

    def sweep(self) -> None:
        """Call it when the last `put` of a log that was given up has ended."""
        with contextlib.suppress(OSError):
            logs.sweep(self._objects, self.name)


class BucketLane:
    """A Lane that waits for each frame. Intake puts several at once, with `open_log`."""

    def __init__(self, objects: Objects, cache: Cache, ownership: Ownership, lanes: int) -> None:
        self._parts = objects, cache, ownership, lanes
        self.used_bytes = cache.used_bytes
        self._lane = secrets.token_hex(10)
        self._serial = 0
        self._log: Log | None = None
        self._encoding, self._writing = threading.Lock(), threading.Lock()

    def open_log(self) -> Log:
        return Log(*self._parts)

    def encode(self, groups: list[Group]) -> bytes:
        with self._encoding:
            frame = Frame(time.time_ns() // 1000, self._lane, self._serial, groups)
            self._serial += sum(group.count for group in groups)
        return encode_payload(frame)

    def commit(self, payloads: Sequence[bytes]) -> int:
        with self._writing:
            if self._log and not self._log.is_followed():
                self._end_log()
            log = self._log = self._log or self.open_log()
            try:
                for payload in payloads:
                    log.put(offset := log.place(payload), payload)
                    log.publish(offset, payload)
            except OSError as error:
                self._end_log()
                log.sweep()
                raise OutcomeUnknown(error.errno, error.strerror) from error
        return len(payloads)

    def probe(self, size: int) -> bool:
        return True

    def close_segment(self) -> None:
        """A log is trimmed while it is open, and each one's end leaves a seal for good."""

    def _end_log(self) -> None:
        if self._log:
            self._log.close()
        self._log = None
