"""Notices a call to a sink that neither ends nor fails."""

import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from forebay.config.values import MIB
from forebay.reports import Hang
from forebay.spool.cuts import Tally

PATIENCE_SECONDS = 15.0  # while nothing of the sink gets further
_SLOWEST_BYTES_A_SECOND = 2 * MIB  # one large upload shows no progress until it ends
_AMID_PROGRESS_SECONDS = 120.0  # more, for one call that hangs while others go on


@dataclass
class _Call:
    streams: list[str]
    patience_seconds: float
    began: float


class Hangs:
    def __init__(self) -> None:
        self._calls: dict[Future[Any], _Call] = {}
        self._progress = 0
        self._progressed_at = 0.0

    def watch(self, future: Future[Any], streams: Iterable[str] = (), size: int = 0) -> None:
        self._drop_ended()
        patience = PATIENCE_SECONDS + size / _SLOWEST_BYTES_A_SECOND
        self._calls[future] = _Call(list(streams), patience, time.monotonic())

    def look(self, progress: int, backlog: Mapping[str, Tally]) -> Hang | None:
        """`progress` grows whenever a call to the sink gets further."""
        self._drop_ended()
        now = time.monotonic()
        if progress != self._progress:
            self._progress, self._progressed_at = progress, now
        hung = []
        for future, call in self._calls.items():
            if not future.running():  # it waits for a thread
                call.began = now
            silent_since = min(self._progressed_at, call.began + _AMID_PROGRESS_SECONDS)
            if now - max(call.began, silent_since) > call.patience_seconds:
                hung.append(call)
        if not hung:
            return None
        streams = {s: backlog[s].events for call in hung for s in call.streams if s in backlog}
        return Hang(now - min(call.began for call in hung), streams)

    def _drop_ended(self) -> None:
        self._calls = {future: call for future, call in self._calls.items() if not future.done()}
