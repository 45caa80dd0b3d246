"""Finishes the ledgers that other collectors have abandoned, one at a time, in a process each."""

import asyncio
import contextlib
import logging
import random
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from forebay.bucket import cache
from forebay.bucket.fleet import Fleet
from forebay.bucket.mount import Contested
from forebay.bucket.objects import Objects, bucket_errors
from forebay.config import Settings
from forebay.errors import Failure
from forebay.processes import Process
from forebay.reports import DeliveryReport, LedgerStatus
from forebay.supervisor.advance import what_is_left, while_it_advances

log = logging.getLogger(__name__)

_LOOKS = 4  # within `takeover_after`
_TICK_SECONDS = 0.25
_STOP_SECONDS = 5.0


class Takeovers:
    def __init__(self, objects: Objects, settings: Callable[[], Settings]) -> None:
        self.fleet = Fleet(objects)
        self._url = objects.url
        self._settings = settings
        self._failures: dict[str, tuple[float, str]] = {}  # by ledger: when it last failed, and why
        self._said: set[str] = set()

    def start(self) -> None:
        self._tasks = [asyncio.create_task(work()) for work in (self._watch, self._take_over)]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    def status(self) -> list[LedgerStatus]:
        ledgers = self.fleet.unfinished(self._settings())
        for ledger in ledgers:
            ledger.error = ledger.error or self._failures.get(ledger.id, (0, None))[1]
        return ledgers

    async def look(self) -> None:
        with bucket_errors(self._url):
            await asyncio.to_thread(self.fleet.look)

    async def finish(self, ledger: str) -> DeliveryReport:
        """Raises if events are left. Any collector may then take the ledger at once."""
        settings, owner = self._settings(), secrets.token_hex(8)
        folder = self._folder(ledger)
        head = self.fleet.ledgers[ledger].head
        own = replace(head.as_recorded(settings), spool=str(folder), spool_owner=owner)
        process = Process("forebay.delivery", "takeover", own, "", (ledger, head.revision))
        try:
            await process.ready()
            delivering = process.call("deliver_all")
            try:
                async for _ in while_it_advances(process, delivering, settings.shutdown_timeout):
                    pass
            except asyncio.CancelledError:
                with contextlib.suppress(Failure, TimeoutError):
                    await asyncio.wait_for(process.call("stop", 0), _TICK_SECONDS)
                raise
            seconds = _STOP_SECONDS * delivering.done()
            delivering.cancel()
            report: DeliveryReport = await process.call("stop", seconds)
        finally:
            process.kill()
            shutil.rmtree(folder / cache.FOLDER, ignore_errors=True)
        if not report.is_finished:
            raise Failure(what_is_left(report))
        shutil.rmtree(folder, ignore_errors=True)
        return report

    def _folder(self, ledger: str) -> Path:
        """It outlasts a failed try, or each try would post a batch's accepted events again."""
        return Path(self._settings().spool, "takeover", ledger)

    async def _has_looked(self) -> bool:
        try:
            await self.look()
        except Failure as failure:
            self._say(f"cannot look for collectors to take over from: {failure}")
            return False
        return True

    async def _watch(self) -> None:
        while True:
            await self._has_looked()
            # At random, so that a fleet's collectors don't all start on the same ledger.
            await asyncio.sleep(self._settings().takeover_after / _LOOKS * random.uniform(0.8, 1.2))

    async def _take_over(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            settings, ledgers = self._settings(), self.fleet.ledgers
            unfinished = {name for name, seen in ledgers.items() if not seen.head.is_finished}
            for name in self._failures.keys() - unfinished:
                del self._failures[name]
                shutil.rmtree(self._folder(name), ignore_errors=True)
            for name in sorted(unfinished, key=lambda name: self._failures.get(name, (0, ""))):
                seen, failed_at = ledgers[name], self._failures.get(name, (float("-inf"), ""))[0]
                is_resting = time.monotonic() - failed_at < settings.takeover_after
                if is_resting or not seen.is_abandoned:
                    continue
                if obstacle := seen.obstacle(settings):
                    self._say(f"cannot take over from {name} on {seen.head.host}: {obstacle}")
                    continue
                await self._try(name, seen.head.host)
                while not await self._has_looked():  # what it last saw of that ledger is outdated
                    await asyncio.sleep(settings.takeover_after / _LOOKS)
                break

    async def _try(self, ledger: str, host: str) -> None:
        log.info("taking over from %s on %s", ledger, host)
        finishing, settings = asyncio.create_task(self.finish(ledger)), self._settings()
        try:
            # A sink that a reload has removed must get nothing more.
            while not finishing.done() and self._settings().sinks == settings.sinks:
                await asyncio.wait([finishing], timeout=_TICK_SECONDS)
        finally:
            finishing.cancel()
            await asyncio.wait([finishing])
        if finishing.cancelled() or isinstance(finishing.exception(), Contested):
            return
        if isinstance(error := finishing.exception(), Failure):
            self._failures[ledger] = time.monotonic(), str(error)
            self._say(f"the takeover from {ledger} on {host} is not finished: {error}")
            return
        events = max(sink.delivered_events for sink in finishing.result().sinks.values())
        self._failures.pop(ledger, None)
        log.info("finished the work of %s on %s: %d events", ledger, host, events)

    def _say(self, problem: str) -> None:
        if problem not in self._said:
            self._said = {*list(self._said)[-100:], problem}
            log.warning("%s", problem)
