"""Tells each lake how far this collector has delivered, and keeps that true afterwards.

The time that a report names is first promised in the ledger. From then on the sequencer gives no
row an earlier `received_at`, however slow its sync was and whatever the clock says.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from forebay.config import Settings
from forebay.config.sinks import same_place
from forebay.config.streams import DEAD_LETTERS
from forebay.delivery.feeder import Feeder
from forebay.errors import one_line
from forebay.lake.progress import Progress
from forebay.spool.ledger import Ledger

log = logging.getLogger(__name__)

_REPORT_SECONDS = 60.0
_RETRY_SECONDS = 5.0
# A clock that is set back further was wrong before, and rows should not wait for it to catch up.
_MAX_HELD_MICROSECONDS = 15 * 60 * 10**6


@dataclass
class _Lake:
    feeder: Feeder
    sinks: list[str]  # whose backlogs hold its reports back
    standing: int  # the latest time that a report in the lake may name
    due_at: float = 0.0
    batches: int = 0  # that its feeder had finished at the last report
    sending: tuple[Future[None], int] | None = None
    error: str | None = None


def _sinks_behind(lake: str, settings: Settings) -> list[str]:
    """Those that write there. Beside databases and brokers alone, a lake speaks for them all."""
    sinks = settings.sinks
    asked_for = (sink for name, sink in sinks.items() if name not in settings.default_sinks)
    if not any(sink.kind == "lake" and sink.streams != [DEAD_LETTERS] for sink in asked_for):
        return list(sinks)
    return [name for name, sink in sinks.items() if same_place(sink.location, sinks[lake].location)]


class ProgressReports:
    def __init__(
        self, settings: Settings, ledger: Ledger, feeders: list[Feeder], wake: Callable[[], object]
    ) -> None:
        self._settings = settings
        self._ledger = ledger
        self._wake = wake
        self._promised = ledger.identity().promised
        self._last_cut_before = 0
        self._lakes = [
            _Lake(feeder, _sinks_behind(feeder.name, settings), self._promised)
            for feeder in feeders
            if feeder.outlet.sink.waits_for_flush
        ]

    def advance(self, cut_before: int, stopped: bool, has_just_cut_all: bool) -> None:
        """All that was received before `cut_before` is in the ledger's cuts."""
        # What was acknowledged while a higher report stood has to be cut under its promise.
        standing = max((lake.standing for lake in self._lakes), default=0)
        far_ahead = self._promised > max(standing, time.time_ns() // 1000) + _MAX_HELD_MICROSECONDS
        if far_ahead and has_just_cut_all:
            self._promised = self._ledger.promise(standing).promised
        if cut_before < self._last_cut_before - _MAX_HELD_MICROSECONDS:
            self.report_soon()
        self._last_cut_before = cut_before
        for lake in self._lakes:
            self._collect(lake)
            if cut_before and self._is_due(lake) and not (lake.sending or lake.feeder.paused):
                self._send(lake, cut_before, stopped)

    def report_soon(self) -> None:
        for lake in self._lakes:
            lake.due_at = 0.0

    @property
    def busy(self) -> bool:
        return any(lake.sending for lake in self._lakes)

    @property
    def settled(self) -> bool:
        """Whether each report that was due has been tried."""
        return not (self.busy or any(map(self._is_due, self._lakes)))

    def errors(self) -> dict[str, str]:
        return {lake.feeder.name: lake.error for lake in self._lakes if lake.error}

    def _is_due(self, lake: _Lake) -> bool:
        return time.monotonic() >= lake.due_at or lake.feeder.finished_batches > lake.batches

    def _send(self, lake: _Lake, cut_before: int, stopped: bool) -> None:
        backlogs = (self._ledger.cursors.backlog(sink).values() for sink in lake.sinks)
        before = min([cut_before, *(t.oldest or 0 for tallies in backlogs for t in tallies)])
        identity = self._ledger.promise(max(self._promised, before))
        self._promised = identity.promised
        self._ledger.save()
        outlet, name = lake.feeder.outlet, lake.feeder.name
        retired = stopped and identity.retired
        lowered = self._promised if self._promised > before + _MAX_HELD_MICROSECONDS else 0
        progress = Progress(
            *(identity.id, name, before, stopped, retired),
            *(identity.reports, lowered, self._settings.spool_url),
        )
        future = outlet.side_pool.submit(outlet.sink.note_progress, progress)
        future.add_done_callback(lambda _: self._wake())
        lake.sending, lake.standing = (future, before), max(lake.standing, before)
        lake.due_at, lake.batches = time.monotonic() + _REPORT_SECONDS, lake.feeder.finished_batches

    def _collect(self, lake: _Lake) -> None:
        if not (lake.sending and lake.sending[0].done()):
            return
        (future, before), lake.sending = lake.sending, None
        if not (error := future.exception()):
            lake.standing, lake.error = before, None
            return
        # Events don't depend on a report, so a check decides whether the sink counts as failing.
        lake.feeder.check_again()
        lake.due_at = min(lake.due_at, time.monotonic() + _RETRY_SECONDS)
        words = self._settings.sinks[lake.feeder.name].hide_secrets(one_line(error))
        if not lake.error:
            log.warning("sink %s cannot note its progress: %s", lake.feeder.name, words)
        lake.error = words
