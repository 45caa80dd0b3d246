"""Every file operation on segments. The fault simulation puts its own disk in this one's place.

A writer locks its segment from the last synced byte onward. So one `fcntl` tells another process
how far it may read, and the kernel announces a writer's death by dropping the lock. The lock
belongs to the open file, since a process's would go when it closed any other descriptor of it.
"""

import contextlib
import ctypes
import errno
import fcntl
import math
import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path

from forebay.config.values import MIB
from forebay.durable import create_private, make_folder, sync_file, sync_folder
from forebay.spool.writer import Quota, Writer

SUFFIX = ".seg"
_BUFFERS_A_WRITE = 512  # below IOV_MAX
# Delivery will soon read these again: the newest to cut them, and the oldest to deliver them.
_CACHED_NEWEST_BYTES, _CACHED_OLDEST_BYTES = 128 * MIB, 192 * MIB
_UNCACHED_AT_ONCE_BYTES = 2 * MIB  # the most that Linux caches in one piece

if sys.platform == "darwin":  # Python names them only if it was built with a recent SDK
    _SET_LOCK, _GET_LOCK = 90, 92
else:
    _SET_LOCK, _GET_LOCK = fcntl.F_OFD_SETLK, fcntl.F_OFD_GETLK


class _Lock(ctypes.Structure):
    """`struct flock`."""

    _kind = (("type", ctypes.c_short), ("whence", ctypes.c_short))
    _range = (("start", ctypes.c_int64), ("length", ctypes.c_int64), ("pid", ctypes.c_int))
    _fields_ = _range + _kind if sys.platform == "darwin" else _kind + _range


class SegmentFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def append(self, buffers: Sequence[bytes]) -> None:
        for first in range(0, len(buffers), _BUFFERS_A_WRITE):
            some = buffers[first : first + _BUFFERS_A_WRITE]
            written = os.writev(self._descriptor, some)
            # After a short write, the next one finishes the job or raises the reason.
            while written < sum(map(len, some)):
                written += os.write(self._descriptor, b"".join(some)[written:])

    def sync(self) -> None:
        try:
            sync_file(self._descriptor)
        except OSError:
            if sys.platform == "linux":
                # Pages that were never written stay cached as clean, and would pass for synced.
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            raise

    def truncate(self, length: int) -> None:
        os.ftruncate(self._descriptor, length)

    def publish(self, length: int) -> None:
        """Lets readers at the first `length` bytes."""
        if not os.fstat(self._descriptor).st_nlink:
            raise OSError(errno.ENOENT, "the segment was removed while it was written")
        fcntl.fcntl(self._descriptor, _SET_LOCK, bytes(_Lock(type=fcntl.F_UNLCK, length=length)))

    def published(self) -> int | None:
        """How much its writer has synced, or None if the writer is gone."""
        query = bytes(_Lock(type=fcntl.F_RDLCK))
        lock = _Lock.from_buffer_copy(fcntl.fcntl(self._descriptor, _GET_LOCK, query))
        return None if lock.type == fcntl.F_UNLCK else int(lock.start)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, offset)

    def next_start(self, offset: int) -> None:
        return None

    def close(self) -> None:
        os.close(self._descriptor)


class _PassingFile(SegmentFile):
    """Leaves nothing behind it in the page cache, so that the same few pages serve again."""

    def read(self, offset: int, length: int) -> bytes:
        content = super().read(offset, length)
        start, end = (at - at % _UNCACHED_AT_ONCE_BYTES for at in (offset, offset + length))
        if sys.platform == "linux" and end > start:
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._descriptor, start, end - start, os.POSIX_FADV_DONTNEED)
        return content


class Disk:
    """The segments of one spool."""

    max_round_frames: int | None = None

    def __init__(self, spool: str | Path, cached: bool = True) -> None:
        """Unless it is to stay `cached`, what has been read must come from the disk next time."""
        self._file_to_read = SegmentFile if cached else _PassingFile
        self.folder = Path(spool, "segments")
        self.damaged = Path(spool, "damaged")
        self._uncached_to = ""  # the last segment that was dropped from the page cache

    def open_lane(self, limit_bytes: int | None = None, lanes: int = 1) -> Writer:
        return Writer(self, Quota(self, limit_bytes, lanes) if limit_bytes else None)

    def path(self, segment: str) -> Path:
        return self.folder / (segment + SUFFIX)

    def create(self, segment: str) -> SegmentFile:
        with contextlib.suppress(OSError):
            self._uncache_backlog()
        descriptor = os.open(self.path(segment), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.fcntl(descriptor, _SET_LOCK, bytes(_Lock(type=fcntl.F_WRLCK)))
        except OSError:
            os.close(descriptor)
            self.remove(segment)
            raise
        return SegmentFile(descriptor)

    def _uncache_backlog(self) -> None:
        """A long backlog would take ever more memory, and fresh pages cost more than reused ones.

        In a virtual machine that gives its free memory back, they cost more than parsing does.
        """
        if sys.platform == "linux":
            names = self.names()
            oldest = self._count_holding(names, _CACHED_OLDEST_BYTES)
            newest = self._count_holding(names[::-1], _CACHED_NEWEST_BYTES)
            for name in names[oldest : len(names) - newest]:
                if name > self._uncached_to:
                    self._uncached_to = name
                    with open(self.path(name), "rb") as file:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _count_holding(self, names: list[str], size: int) -> int:
        """How many of the first segments it takes to hold so many bytes."""
        totals = enumerate(accumulate(map(self.size, names)), 1)
        return next((count for count, total in totals if total >= size), len(names))

    def open(self, segment: str) -> SegmentFile:
        return self._file_to_read(os.open(self.path(segment), os.O_RDONLY))

    def remove(self, segment: str) -> None:
        self.path(segment).unlink(missing_ok=True)

    def sync_names(self) -> None:
        """Makes the creations and removals so far survive a power cut."""
        sync_folder(self.folder)

    def names(self) -> list[str]:
        """Oldest first."""
        files = os.listdir(self.folder)
        return sorted(name.removesuffix(SUFFIX) for name in files if name.endswith(SUFFIX))

    def named_before(self) -> float:
        return math.inf

    def confirm(self, anew: bool = False) -> None:
        """The spool's lock sees to that."""

    def size(self, segment: str) -> int:
        with contextlib.suppress(FileNotFoundError):  # delivered since it was listed
            return os.stat(f"{self.folder}/{segment}{SUFFIX}").st_size
        return 0

    def used_bytes(self) -> int:
        return sum(map(self.size, self.names()))

    def room(self) -> tuple[int, int]:
        """The free and the total bytes of the file system."""
        usage = shutil.disk_usage(self.folder)
        return usage.free, usage.total

    def keep_damage(self, name: str, pieces: Iterable[bytes]) -> Path:
        make_folder(self.damaged, 0o700)
        with create_private(self.damaged / name) as file:
            file.writelines(pieces)
            file.flush()
            sync_file(file.fileno())
        sync_folder(self.damaged)
        return self.damaged / name

    def kept_damage(self, name: str) -> bytes:
        return (self.damaged / name).read_bytes()

    def damage(self) -> dict[str, int]:
        """The sizes of what has been kept, by name."""
        with contextlib.suppress(FileNotFoundError):
            return {entry.name: entry.stat().st_size for entry in os.scandir(self.damaged)}
        return {}
