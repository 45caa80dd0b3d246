"""Moves all of a collector's processes to new settings, or none of them.

Each child first prepares, which may fail and changes nothing. Then comes the decision: in one step
of the loop, the new settings become those that any replacement starts with. From there on a child
either commits or dies, and both lead to the new settings.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import fields, replace

from forebay.admin.collector import Collector
from forebay.config import Settings
from forebay.config.tokens import read_secret_files
from forebay.config.webhooks import read_webhook_secrets
from forebay.errors import BadSettings, Failure
from forebay.intake.http.tls import read_certificate
from forebay.processes import ChildGone, Process

log = logging.getLogger(__name__)

# Sockets, processes, pools and buffers are made from these at the start.
NEED_RESTART = (
    *("listen", "admin", "spool", "processes", "max_spool", "max_body", "id_window"),
    *("max_workers", "max_queue", "shutdown_timeout", "log_file", "log_format"),
    *("commit_interval", "takeover_after"),
)
_RENEWED: dict[str, Callable[[Settings], dict[str, Any]]] = {
    "the tokens' secrets": lambda settings: {"tokens": read_secret_files(settings.tokens)},
    "the webhooks' secrets": lambda settings: {"webhooks": read_webhook_secrets(settings.webhooks)},
    "the certificate": lambda settings: {"certificate": read_certificate(settings)},
}
_POLL_SECONDS = 0.5
_COMMIT_SECONDS = 15.0
_TRIES = 3


class Reloader:
    def __init__(self, collector: Collector, read: Callable[[], Settings], first: Settings) -> None:
        """`first` is what `read` gave at the start, before ports and limits were filled in."""
        self._collector = collector
        self._read = read
        self._first = first
        self._children = [*collector.intakes, collector.delivery]
        self._turn = asyncio.Lock()
        self._preparing: asyncio.Task[list[Process]] | None = None
        self._closed = False
        self._renewals = [asyncio.create_task(self._keep_renewed(what)) for what in _RENEWED]

    async def reload(self) -> list[str]:
        """Returns the keys that changed. After a Failure, nothing has."""
        try:
            async with self._turn:
                changed = await self._reload()
        except Failure as failure:
            log.error("not reloaded: %s", failure)
            raise
        log.info("reloaded the settings; changed: %s", ", ".join(changed) or "nothing")
        return changed

    def close(self) -> None:
        """For a stop: gives up a reload that is not yet decided."""
        self._closed = True
        for renewal in self._renewals:
            renewal.cancel()
        if self._preparing and self._preparing.cancel():
            self._abandon()

    async def finished(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._turn:
                pass

    async def _reload(self) -> list[str]:
        old, new = self._collector.settings, self._read()
        if needy := _needing_restart(self._first, new):
            raise BadSettings(f"a change of {' and '.join(needy)} needs a restart")
        new = replace(new, **{key: getattr(old, key) for key in (*NEED_RESTART, "spool_owner")})
        for _ in range(_TRIES):
            prepared = await self._try_to_prepare(new)
            if prepared and not any(process.ended.is_set() for process in prepared):
                break
            self._abandon()
        else:
            raise Failure("processes keep ending during the reload: the log says why")
        self._decide(new)
        *intakes, delivery = prepared
        await asyncio.gather(*map(_commit, intakes))
        await _commit(delivery)
        changed = [name for name, stream in old.streams.items() if stream != new.streams.get(name)]
        self._collector.streams_changed_at |= dict.fromkeys(changed, time.time())
        return _changed(old, new)

    async def _try_to_prepare(self, settings: Settings) -> list[Process]:
        """The processes that are prepared, which are none if one died."""
        if not self._closed:
            self._preparing = asyncio.create_task(self._prepare(settings))
            await asyncio.wait([self._preparing])
        try:
            if self._closed or not self._preparing:
                raise Failure("the collector is stopping")
            return self._preparing.result()
        except ChildGone:
            return []
        except Failure:
            self._abandon()
            raise

    async def _prepare(self, settings: Settings) -> list[Process]:
        *intakes, _ = (child.process for child in self._children)
        running = self._collector.settings.sources
        sources = {name: s for name, s in settings.sources.items() if s != running.get(name)}
        calls = [intake.call("prepare", settings) for intake in intakes]
        calls.append(intakes[0].call("vet_sources", sources))
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        # Last, for it holds up delivery until the commit.
        delivery = self._collector.delivery.process
        await delivery.call("prepare", settings)
        return [*intakes, delivery]

    def _abandon(self) -> None:
        """Waits for no answer: a child takes its calls in order."""
        for child in self._children:
            child.process.call("abandon").cancel()

    def _decide(self, settings: Settings) -> None:
        self._collector.settings = settings
        for child in self._children:
            child.settings = settings

    async def _keep_renewed(self, what: str) -> None:
        """Follows some files, however they are replaced. Their last good contents stand."""
        seen: dict[str, Any] | str = {}  # what they held at the last look, or what was wrong
        logged = None
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            settings, before = self._collector.settings, seen
            try:
                seen = _RENEWED[what](settings)
            except BadSettings as error:
                seen = str(error)
            # Only once they are still: a file may be half written, or ahead of its pair.
            if seen != before or self._turn.locked():
                logged = None
            elif isinstance(seen, str):
                if seen != logged:
                    log.error("%s; keeping %s as before", logged := seen, what)
            elif (renewed := replace(settings, **seen)) != settings:
                self._decide(renewed)
                for intake in self._collector.intakes:
                    intake.process.call("renew", renewed).cancel()
                log.info("reloaded %s", what)


async def _commit(process: Process) -> None:
    with contextlib.suppress(ChildGone):
        try:
            await asyncio.wait_for(process.call("commit"), _COMMIT_SECONDS)
        except (TimeoutError, BadSettings):
            log.error("the %s process did not take the new settings: ending it", process.name)
            process.kill()


def _needing_restart(old: Settings, new: Settings) -> list[str]:
    keys = [key for key in NEED_RESTART if getattr(old, key) != getattr(new, key)]
    return keys + (["tls_cert (HTTPS on or off)"] * (bool(old.tls_cert) != bool(new.tls_cert)))


def _changed(old: Settings, new: Settings) -> list[str]:
    # These are folded into the tables.
    hidden = ("token", "stream", "to", "from_", "given", "default_sinks")
    keys = [f.name for f in fields(Settings) if getattr(old, f.name) != getattr(new, f.name)]
    return ["schemas or transforms" if k == "files" else k for k in keys if k not in hidden]
