"""Decides how long a frame gathers requests. A sync costs as much CPU as a dozen of them.

The requests that are ready always come along. Under a steady stream, that still leaves a sync and a
waking of the loop for every few. So then the loop pauses, and requests collect in their sockets.

Clients that wait for a reply before they send again would only be slowed down. A pause brings
nothing from them, and after each such pause twice as many frames go without.
"""

import time

READY_SECONDS = 0.002  # the longest that a frame waits for requests that are ready
PAUSE_SECONDS = 0.001
PAUSING_SECONDS = 0.003  # no pause ends later than this after a frame's first request
_FEW = 3  # requests: fewer begin no pause, and a pause must bring as many
_WELL_SHARED = 64  # requests, past which a pause has little to save
_MOST_SKIPPED = 255  # frames


class Pace:
    def __init__(self) -> None:
        self._requests = 0  # of the open frame, at the last look
        self._has_paused = False  # since then
        self._has_gained = False  # by a pause, in this frame
        self._skipping = self._next_skip = 0  # frames

    def gathers(self, requests: int, opened: float) -> bool:
        """Whether the open frame waits for another turn of the loop. Ask once in each turn."""
        arrived, self._requests = requests - self._requests, requests
        if self._has_paused:
            self._has_paused, self._has_gained = False, arrived >= _FEW
            if not self._has_gained:
                self._skipping, self._next_skip = self._next_skip, 2 * self._next_skip + 1
                self._next_skip = min(self._next_skip, _MOST_SKIPPED)
                return False
        age = time.monotonic() - opened
        if arrived and age < READY_SECONDS:
            return True
        if not _FEW <= requests < _WELL_SHARED or age + PAUSE_SECONDS > PAUSING_SECONDS:
            return False
        if self._skipping:
            self._skipping -= 1
            return False
        time.sleep(PAUSE_SECONDS)
        self._has_paused = True
        return True

    def begin_frame(self) -> None:
        if self._has_gained and not self._has_paused:
            self._next_skip = 0
        self._requests, self._has_paused, self._has_gained = 0, False, False
