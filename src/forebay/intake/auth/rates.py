"""A token's requests a second, held over all intake processes.

They share a sparse file with one number for each token: the time up to which its allowance is
spent. A process takes permits in small lots, so that few requests pay for the file's lock.
"""

import os
import struct
import time
import zlib

from forebay.intake.events.refusal import Refusal
from forebay.processes.nameless_files import locked

_SPENT_UNTIL = struct.Struct("d")
_LOT_SECONDS = 0.002
_BURST_SECONDS = 1.0


class OverRate(Refusal):
    def __init__(self, token: str) -> None:
        super().__init__("rate_limited", "this token is over its requests a second")
        self.token = token


class Rate:
    def __init__(self, file: int, token: str, per_second: float) -> None:
        self._file = file
        self._token = token
        # The place follows the token through a reload, and a new rate starts afresh.
        self._offset = zlib.crc32(f"{token} {per_second}".encode()) * _SPENT_UNTIL.size
        self._lot = max(1, int(min(per_second, 1e9) * _LOT_SECONDS))
        self._lot_seconds = self._lot / per_second
        self._burst_seconds = max(_BURST_SECONDS, self._lot_seconds)
        self._permits = 0
        self._refused_until = 0.0

    def charge(self) -> None:
        if not self.allows():
            raise OverRate(self._token)

    def allows(self) -> bool:
        if not self._permits and not self._take_lot():
            return False
        self._permits -= 1
        return True

    def _take_lot(self) -> bool:
        now = time.monotonic()  # one clock for all processes
        if now < self._refused_until:
            return False
        with locked(self._file):
            stored = os.pread(self._file, _SPENT_UNTIL.size, self._offset)
            spent_until = _SPENT_UNTIL.unpack(stored)[0] if stored else 0.0
            self._refused_until = spent_until + self._lot_seconds - self._burst_seconds
            if now < self._refused_until:
                return False
            spent_until = max(spent_until, now) + self._lot_seconds
            os.pwrite(self._file, _SPENT_UNTIL.pack(spent_until), self._offset)
        self._permits = self._lot
        return True
