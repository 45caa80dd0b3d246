"""A log's objects: `log/LOG/OFFSET`, each one frame, named by where it starts.

An object is created only where there is none. So an empty one at the first missing offset, a
seal, ends the log for good: its writer acknowledges in order, and can't get past it. A seal is
never deleted, because that writer may be paused for any time.
"""

from bisect import bisect_right
from operator import itemgetter

from forebay.bucket.objects import Entry, Objects
from forebay.spool.frames import HEADER, header

_DELETES_AT_ONCE = 1000
# An empty object there says that the log is delivered. No seal can say so, not even at offset 0:
# a replaced owner that wakes may put one wherever its successor has trimmed.
DELIVERED = 2**64 - 1

Range = tuple[int, int]


def object_path(log: str, offset: int) -> str:
    return f"log/{log}/{offset:016x}"


def marker_path(ledger: str, log: str) -> str:
    """Tells whoever mounts the ledger of a log that it may not have recorded."""
    return f"open/{ledger}/{log}"


def marked_logs(objects: Objects, ledger: str) -> set[str]:
    return {entry.name for entry in objects.listing(f"open/{ledger}")}


def is_whole(content: bytes, log: str, offset: int) -> bool:
    return content[: HEADER.size] == header(memoryview(content)[HEADER.size :], log, offset)


def sizes_from(objects: Objects, log: str, start: int, limit: int | None = None) -> dict[int, int]:
    """By offset."""
    entries = objects.listing(f"log/{log}", f"{start - 1:016x}" if start else "", limit)
    return {_offset(entry): entry.size for entry in entries}


def end_from(sizes: dict[int, int], offset: int) -> int:
    """Of the frames that follow each other from there."""
    while sizes.get(offset):
        offset += sizes[offset]
    return offset


def seal(objects: Objects, log: str, start: int) -> int:
    """Returns the log's end. Nothing from `start` on may have been trimmed."""
    end = start
    while True:
        end = end_from(sizes := sizes_from(objects, log, end), end)
        if end in sizes or objects.create(object_path(log, end), b""):
            return end


def trim(objects: Objects, log: str, ranges: list[Range]) -> list[int]:
    """Deletes the frames that start in those ascending ranges, and returns where they did."""

    def first_from(offset: int) -> int:
        index = bisect_right(ranges, offset, key=itemgetter(1))
        return max(offset, ranges[index][0]) if index < len(ranges) else DELIVERED

    deleted: list[int] = []
    start = first_from(0)
    while start < DELIVERED:
        sizes = sizes_from(objects, log, start, _DELETES_AT_ONCE)
        due = [offset for offset, size in sizes.items() if size and first_from(offset) == offset]
        objects.remove([object_path(log, offset) for offset in due])
        deleted += due
        start = first_from(max(sizes) + 1) if len(sizes) == _DELETES_AT_ONCE else DELIVERED
    return deleted


def remove(objects: Objects, ledger: str, log: str) -> None:
    """For a log that is sealed and delivered."""
    # Late requests may bring back its marker and its first frames. It then reads as empty.
    objects.put(object_path(log, 0), b"")
    objects.put(object_path(log, DELIVERED), b"")
    trim(objects, log, [(0, DELIVERED)])
    objects.remove([marker_path(ledger, log)])


def sweep(objects: Objects, log: str) -> None:
    """Deletes the frames that late requests have added to a log since it was removed."""
    if objects.get(object_path(log, DELIVERED)):
        trim(objects, log, [(0, DELIVERED)])


def sweep_all(objects: Objects) -> None:
    for log in sorted({log for log, _ in all_frames(objects)}):
        sweep(objects, log)


def all_frames(objects: Objects) -> set[tuple[str, int]]:
    """Each one's log and offset."""
    return {(e.name.partition("/")[0], _offset(e)) for e in objects.listing("log") if e.size}


def _offset(entry: Entry) -> int:
    return int(entry.name.rpartition("/")[2], 16)
