"""The delivery process: steps the engine, and takes the supervisor's calls."""

import asyncio
import contextlib
import logging
import os
import sqlite3
from collections import Counter
from collections.abc import Callable
from functools import partial

from forebay.bucket import open_spool
from forebay.config import Settings
from forebay.delivery.engine import Engine
from forebay.delivery.outlet import Outlet
from forebay.delivery.replay import write_to_sinks
from forebay.delivery.trimmer import Trimmer
from forebay.delivery.waiting import find_waiting
from forebay.delivery.worker.crew import Crew
from forebay.errors import Failure
from forebay.pool import Pool
from forebay.processes import crash
from forebay.reports import DeliveryReport
from forebay.rows.dead_letters import Replayed
from forebay.sinks import open_sink
from forebay.sinks.base import Sink
from forebay.spool.cuts import Waiting
from forebay.spool.disk import Disk
from forebay.spool.ledger import Ledger
from forebay.spool.owner import record_filing, spool_errors
from forebay.spool.stranded import find_stranded

log = logging.getLogger(__name__)

_STEP_SECONDS = 0.5
_PROGRESS_SECONDS = 2.0  # that a flush or a stop waits for its report to the lakes
_LEAVING_SECONDS = 20.0  # that a reload gives a sink that it removes, to take its backlog
_PAUSE_SECONDS = 10.0  # that a reload waits for the writes that are under way
_DELIVERY_KEYS = ("sinks", "streams", "format", "flush_interval", "flush_size")


class DeliveryProcess:
    def __init__(self, settings: Settings) -> None:
        loop = asyncio.get_running_loop()
        self._due = asyncio.Event()
        self._stepped = asyncio.Event()
        self._preparing: asyncio.Task[None] | None = None
        self._prepared: tuple[Settings, dict[str, Sink]] | None = None
        outlets = self._connect(settings, _open_sinks(settings))
        wake = partial(loop.call_soon_threadsafe, self._due.set)
        self._engine = self._open_engine(settings, outlets, wake)
        self._stepping = asyncio.create_task(self._keep_stepping())

    @classmethod
    async def start(cls, settings: Settings) -> "DeliveryProcess":
        return cls(settings)

    def _open_engine(
        self, settings: Settings, outlets: dict[str, Outlet], wake: Callable[[], object]
    ) -> Engine:
        with spool_errors(settings.spool):
            self._ledger = Ledger.open(settings.spool)
            keep = Trimmer(Disk(settings.spool), self._ledger).advance
            return Engine(settings, open_spool(settings), self._ledger, outlets, keep, wake)

    def _close_ledger(self, report: DeliveryReport) -> None:
        self._ledger.close()

    def _connect(self, settings: Settings, sinks: dict[str, Sink]) -> dict[str, Outlet]:
        self._crew = Crew(settings)
        # A finished job's thread may not be free yet when the next is submitted: hence the spares.
        return {
            name: Outlet(
                sink,
                partial(self._crew.write, sink),
                Pool(settings.max_workers, settings.max_queue + settings.max_workers),
                Pool(2, 2),
            )
            for name, sink in sinks.items()
        }

    async def report(self) -> DeliveryReport:
        report = self._engine.report(self._crew.progress())
        report.workers = self._crew.size
        return report

    async def flush(self, seconds: float) -> DeliveryReport:
        """Delivers what is synced now. Gives up on a stream at its first failure."""
        engine = self._engine
        dead_letters = engine.dead_letters
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._flush()
                if engine.dead_letters > dead_letters:
                    await self._flush()
                await self._report_progress(_PROGRESS_SECONDS)
        return await self.report()

    async def replay(self, replayed: Replayed) -> Replayed:
        """Writes dead letters straight to the databases and brokers that refused them."""
        engine, enforcer = self._engine, self._crew.enforcer
        replayed, notes = await asyncio.to_thread(
            write_to_sinks, engine.settings, enforcer, replayed
        )
        for (sink, stream), some in notes.items():
            engine.totals[sink].add_notes(stream, some)
        return replayed

    async def waiting(self, stream: str) -> Waiting:
        await self._until(lambda: True)  # one step, to cut what was synced just now
        with spool_errors(self._engine.settings.spool):
            return find_waiting(self._engine.settings, self._ledger, stream)

    async def forget_examples(self) -> None:
        """One may be a value that is now erased."""
        for totals in self._engine.totals.values():
            totals.forget_examples()

    async def deliver_all(self) -> None:
        """Call it after intake has ended. Waits for as long as it takes."""
        await self._start_flush()
        await self._until(self._engine.has_delivered_all)

    async def retire(self, seconds: float) -> None:
        """Call it after `deliver_all`. Tells the lakes not to wait for this collector again."""
        with spool_errors(self._engine.settings.spool):
            self._ledger.retire()
        self._engine.mark_stopped()
        try:
            await self._report_progress(seconds)
        except TimeoutError:
            raise Failure("cannot retire: a lake did not answer in time") from None
        for name, error in self._engine.progress.errors().items():
            raise Failure(f"cannot retire from the sink {name}: {error}")

    async def stop(self, seconds: float | None) -> DeliveryReport:
        """Call it after intake has ended. Delivers all that it can in the time, and closes."""
        engine = self._engine
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.deliver_all()
                engine.mark_stopped()
                await self._report_progress(_PROGRESS_SECONDS)
        self._stepping.cancel()
        await asyncio.sleep(0)  # other calls that the last step woke still find the ledger open
        report = await self.report()
        if not engine.caught_up:
            report.last_error = report.last_error or "the time ran out before all was read"
        self._crew.close()
        engine.close()
        self._close_ledger(report)
        return report

    # Reloading

    async def prepare(self, settings: Settings) -> None:
        """Raises if these settings can't be taken. Until `commit`, nothing new is cut or begun."""
        await self.abandon()
        now = self._engine.settings
        if any(getattr(settings, key) != getattr(now, key) for key in _DELIVERY_KEYS):
            self._prepared = settings, _open_sinks(settings)
            self._preparing = asyncio.create_task(self._make_way(settings))
            await asyncio.wait([preparing := self._preparing])
            if preparing.cancelled():
                raise Failure("the reload was given up")
            preparing.result()

    async def _make_way(self, settings: Settings) -> None:
        engine = self._engine
        stranded = partial(find_stranded, settings, self._ledger, Counter())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LEAVING_SECONDS):
                await self._until(lambda: engine.caught_up)
                engine.cutting = False
                if stranded():
                    await self._flush(lambda: not stranded())
        engine.cutting = False
        for backlog in stranded():
            raise backlog.refusal()
        engine.pause_feeders(True)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PAUSE_SECONDS):
                await self._until(lambda: not engine.busy)

    async def commit(self) -> None:
        if not self._prepared:
            return
        (settings, sinks), self._prepared, engine = self._prepared, None, self._engine
        # A write that outlived its sink could come back after its segments had gone.
        if engine.busy:
            log.warning("a write does not end, so delivery starts anew with the new settings")
            os._exit(1)
        self._crew.close()
        engine.close_outlets()
        try:
            engine.use(settings, self._connect(settings, sinks))
            record_filing(settings, self._ledger)
        except (OSError, sqlite3.Error) as error:
            crash(error)
        await self.abandon()

    async def abandon(self) -> None:
        if self._preparing:
            self._preparing.cancel()
        for sink in self._prepared[1].values() if self._prepared else ():
            sink.close()
        self._preparing = self._prepared = None
        self._engine.cutting, self._engine.caught_up = True, False
        self._engine.pause_feeders(False)
        self._due.set()

    # Stepping

    async def _flush(self, is_enough: Callable[[], bool] = lambda: False) -> None:
        cut = await self._start_flush()
        await self._until(
            lambda: is_enough() or all(f.lacking(cut) <= f.failing() for f in self._engine.feeders)
        )

    async def _start_flush(self) -> int:
        await self._until(lambda: self._engine.caught_up)
        for feeder in self._engine.feeders:
            feeder.retry_now()
        return self._engine.flush()

    async def _report_progress(self, seconds: float) -> None:
        self._engine.progress.report_soon()
        async with asyncio.timeout(seconds):
            await self._until(lambda: self._engine.progress.settled)

    async def _until(self, done: Callable[[], bool]) -> None:
        """Asks for a step, and looks after each."""
        self._due.set()
        while await self._stepped.wait() and not done():
            pass

    async def _keep_stepping(self) -> None:
        engine = self._engine
        while True:
            self._due.clear()
            try:
                engine.step()
            except Exception as error:
                crash(error)
            self._stepped.set()
            self._stepped.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(
                    _STEP_SECONDS if engine.caught_up or engine.last_error else 0
                ):
                    await self._due.wait()


def _open_sinks(settings: Settings) -> dict[str, Sink]:
    return {name: open_sink(name, settings) for name in settings.sinks}
