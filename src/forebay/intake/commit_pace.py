"""Decides how long a frame gathers requests. A sync costs as much CPU as a dozen of them.

The requests that are ready always come along. Under a steady stream, that still leaves a sync and a
waking of the loop for every few. So then the loop pauses, and requests collect in their sockets.

Clients that wait for a reply before they send again would only be slowed down. From them a second
pause brings nothing, and each time that happens twice as many frames go without.
"""

import time

READY_SECONDS = 0.002  # the longest that a frame waits for requests that are ready
PAUSE_SECONDS = 0.001  # a frame that is older than this begins no pauses
_PAUSES = 2
_FEW = 3  # requests: fewer begin no pauses, and each pause must bring as many
_WELL_SHARED = 64  # requests, past which pauses have little to save
_MOST_SKIPPED = 255  # frames


class Pace:
    def __init__(self) -> None:
        self._skipping = self._next_skip = 0  # frames
        self.begin_frame()

    def begin_frame(self) -> None:
        self._requests = self._pauses = 0

    def gathers(self, requests: int, opened: float) -> bool:
        """Whether the open frame waits for another turn of the loop. Ask once in each turn."""
        arrived, self._requests = requests - self._requests, requests
        if not self._pauses:
            age = time.monotonic() - opened
            if arrived:
                return age < READY_SECONDS
            if age > PAUSE_SECONDS or not _FEW <= requests < _WELL_SHARED:
                return False
            if self._skipping:
                self._skipping -= 1
                return False
        elif arrived < _FEW:
            self._skipping = self._next_skip
            self._next_skip = min(2 * self._next_skip + 1, _MOST_SKIPPED)
            return False
        elif self._pauses == _PAUSES:
            self._next_skip //= 2
            return False
        time.sleep(PAUSE_SECONDS)
        self._pauses += 1
        return True
