"""Asks the child processes for their reports, and keeps totals across their restarts."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from forebay.errors import Failure
from forebay.processes import Process
from forebay.processes.child import Child
from forebay.reports import DeliveryReport, IntakeReport, SinkReport, metrics_of

_FRESH_SECONDS = 5.0  # a busy process may be late, and its last report stands for this long
_ANSWER_SECONDS = 1.0
_SLOW_ANSWER_SECONDS = 3.0  # when there is no fresh report to fall back on

Report = TypeVar("Report", bound=Struct)


class Reporter(Generic[Report]):
    """One child. What a process counted after its last report dies with it."""

    def __init__(
        self,
        child: Child,
        carry: Callable[[Report, Report], Report],
        hear: Callable[[Report], None] = lambda report: None,
    ) -> None:
        """`hear` is called once with each report."""
        self.child = child
        self.report: Report | None = None
        self.current = False  # whether the last question has its answer
        self._carry = carry
        self._hear = hear
        self._of_ended: Report | None = None
        self._author: Process | None = None
        self._asking: asyncio.Task[None] | None = None
        self._asked_at = self._answered_at = -math.inf

    @property
    def answering(self) -> bool:
        """Whether `report` tells how the child is now."""
        fresh = time.monotonic() - self._answered_at < _FRESH_SECONDS
        return fresh and self._author is self.child.process and self.child.running

    async def refresh(self) -> None:
        """Keeps the last report if no answer comes in time."""
        # One question at a time, or they would pile up for a frozen child.
        if self._asking is None or self._asking.done():
            self.current, self._asked_at = False, time.monotonic()
            self._asking = asyncio.create_task(self._ask(self.child.process))
        seconds = _ANSWER_SECONDS
        if self.child.running and not self.answering:
            seconds = max(seconds, self._asked_at + _SLOW_ANSWER_SECONDS - time.monotonic())
        await asyncio.wait([self._asking], timeout=seconds)

    def amend(self, change: Callable[[Report], Report]) -> None:
        """Changes what is kept, also of the processes that have ended."""
        self.report = self.report and change(self.report)
        self._of_ended = self._of_ended and change(self._of_ended)

    async def _ask(self, process: Process) -> None:
        with contextlib.suppress(Failure):
            report = await process.call("report")
            self._hear(report)
            if process is not self._author:
                self._of_ended, self._author = self.report, process
            self.report = self._carry(self._of_ended, report) if self._of_ended else report
            self.current, self._answered_at = True, time.monotonic()


def add(one: Any, other: Any) -> Any:
    """Two numbers, or two dicts of numbers."""
    if isinstance(one, dict):
        return {key: one.get(key, 0) + other.get(key, 0) for key in one | other}
    return one + other


def _carry(earlier: Report, later: Report, **more: Any) -> Report:
    """The totals of both, and the state of the later."""
    totals = [name for name, metric in metrics_of(type(later)).items() if metric.is_total]
    return replace(later, **{n: add(getattr(earlier, n), getattr(later, n)) for n in totals} | more)


def carry_intake(earlier: IntakeReport, later: IntakeReport) -> IntakeReport:
    buckets = list(map(add, earlier.reply_buckets, later.reply_buckets))
    seconds = earlier.reply_seconds + later.reply_seconds
    return _carry(earlier, later, reply_buckets=buckets, reply_seconds=seconds)


def carry_delivery(earlier: DeliveryReport, later: DeliveryReport) -> DeliveryReport:
    sinks = {name: _carry_sink(earlier.sinks.get(name), s) for name, s in later.sinks.items()}
    return _carry(earlier, later, sinks=sinks)


def _carry_sink(earlier: SinkReport | None, later: SinkReport) -> SinkReport:
    if earlier is None:
        return later
    notes = {(note.stream, note.kind, note.path): note for note in earlier.notes}
    for note in later.notes:
        before = notes.get(key := (note.stream, note.kind, note.path))
        notes[key] = replace(note, count=note.count + before.count) if before else note
    return _carry(earlier, later, notes=list(notes.values()))
