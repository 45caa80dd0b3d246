"""`forebay drain`: delivery alone, for as long as it gets further."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from forebay import closer
from forebay.config import Settings
from forebay.errors import BadSettings, Failure
from forebay.reports import DeliveryReport
from forebay.spool.owner import recorded_filing
from forebay.supervisor.advance import while_it_advances
from forebay.supervisor.run import Supervisor, started


class Drain(Supervisor):
    def run(self, show: Callable[[DeliveryReport], None], retire: bool) -> None:
        """Never returns."""

        async def deliver() -> None:
            self._take_spool(serving=False)
            self._spawn_delivery()
            await started(self.delivery.ready(), [closer.bind(self._stop_delivery)])
            delivering = self.delivery.process.call("deliver_all")
            closer.bind(delivering.cancel)
            await self._wait_while_it_advances(delivering)
            if delivering.done():
                await delivering
                show(report := await self.delivery.call("report"))
                if retire and not report.lost_events:
                    _check_nothing_stays(self.settings)
                    await self.delivery.call("retire", self.settings.shutdown_timeout)

        # Any other folder would pass for a spool that is fully delivered.
        if not Path(spool := self.settings.spool, "segments").exists():
            raise BadSettings(f"there is no spool at {spool}: name it with --spool")
        self.settings = _as_recorded(self.settings)
        self._run(deliver)

    async def _wait_while_it_advances(self, delivering: asyncio.Future[None]) -> None:
        timeout = self.settings.shutdown_timeout
        advanced = time.monotonic()
        async for found in while_it_advances(self.delivery.process, delivering, timeout):
            self._last_report, advanced = found
        if delivering.done():
            return
        self._stop_began = advanced  # its time has been spent
        self._why_undelivered = (
            f"it neither took events nor gave an error for {timeout:g} s (--shutdown-timeout), "
            "as when a table is locked or a server doesn't answer"
        )


def _as_recorded(settings: Settings) -> Settings:
    filing = recorded_filing(settings.spool)
    for sink in filing.sinks.values() if "format" in settings.given else ():
        if sink.format != settings.format:
            sink.format, sink.bare = settings.format, False
    return filing.fill_in(settings)


def _check_nothing_stays(settings: Settings) -> None:
    """A retired collector's disk is deleted next, and a fallback lake would go with it."""
    for sink in map(settings.sinks.__getitem__, settings.default_sinks):
        for stream in sink.streams or ():
            if any((folder := Path(sink.url, stream)).glob("date=*/**/*.*")):
                raise Failure(
                    f"not retired: {folder} holds events that no other sink has. Move that "
                    "folder to a lasting lake, or delete it, and drain again."
                )
