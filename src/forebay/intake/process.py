"""One intake process: wires its parts together and takes the supervisor's calls."""

import asyncio
import gc
import socket
import ssl
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from forebay.config import Settings
from forebay.config.sources import SourceSettings
from forebay.errors import Failure
from forebay.intake.commit import GroupCommit
from forebay.intake.events.refusal import Refusal
from forebay.intake.events.submission import Inlet
from forebay.intake.http.refusal_log import take_masked
from forebay.intake.http.router import Router
from forebay.intake.http.server import HttpServer
from forebay.intake.http.tls import load_certificate
from forebay.intake.refused import RefusedTable
from forebay.intake.rules import discard_rules, start_rules
from forebay.reports import IntakeReport
from forebay.spool.disk import Disk

if TYPE_CHECKING:
    from forebay.intake.rules.inlet import Rules
    from forebay.intake.rules.routes import Routes
    from forebay.intake.rules.transformer import Transformer
    from forebay.intake.sources.reader import Reader
    from forebay.rows.dead_letters import Replayed

_TICK_SECONDS = 0.25
_STRAGGLER_SECONDS = 3.0
_STARTING = Refusal("starting", "the collector is starting")
_STOPPING = Refusal("shutting_down", "the collector is shutting down")


class _Parts(NamedTuple):
    """All that is made from one version of the settings, and that a reload replaces."""

    settings: Settings
    rules: dict[str, "Rules"]
    entries: Mapping[str, "Rules | Routes"]  # what a stream's events meet first, if anything
    router: Router
    certificate: ssl.SSLContext | None
    readers: dict[str, "Reader"]  # not started


def _open_commit(settings: Settings, report: IntakeReport) -> GroupCommit:
    assert settings.max_spool
    if not settings.spool_url:
        lane = Disk(settings.spool).open_lane(settings.max_spool, settings.processes)
        return GroupCommit(lane, report)
    from forebay.bucket.spool import BucketSpool
    from forebay.intake.bucket_commit import BucketCommit

    return BucketCommit(BucketSpool(settings).open_lane(), report, settings)


class Intake:
    _parts: _Parts
    _http: HttpServer

    def __init__(self, settings: Settings, listener: int, rates_file: int) -> None:
        self._listener = socket.socket(fileno=listener)
        self._rates_file = rates_file
        self._straggler_seconds = min(_STRAGGLER_SECONDS, settings.shutdown_timeout / 5)
        self._report = IntakeReport()
        self._refused = RefusedTable()
        self._commit = _open_commit(settings, self._report)
        self._turned_away: Refusal | None = _STARTING
        self._is_open = False
        self._readers: dict[str, Reader] = {}  # started
        self._transformers: set[Transformer] = set()  # also those of earlier settings, until done
        self._preparing: asyncio.Task[_Parts] | None = None
        self._retiring: set[asyncio.Task[None]] = set()

    @classmethod
    async def start(cls, settings: Settings, listener: int, rates_file: int) -> "Intake":
        """Takes no events until `open`. `listener` and `rates_file` are inherited descriptors."""
        intake = cls(settings, listener, rates_file)
        intake._adopt(await intake._start_parts(settings))
        intake._http = HttpServer(intake._parts.router)
        # Requests make no cycles, so the collector's passes would only add pauses.
        gc.freeze()
        gc.set_threshold(50_000)
        return intake

    async def open(self) -> None:
        self._turned_away = None
        self._start_readers()
        await self._http.listen(self._listener, lambda: self._parts.certificate)
        self._is_open = True
        self._tick()

    async def report(self) -> IntakeReport:
        refusal = self._unready()
        self._report.connections = len(self._http.connections)
        self._report.unready = refusal.message if refusal else None
        self._report.refused = take_masked(self._refused)
        return self._report

    async def turn_unready(self) -> None:
        """Tells load balancers to move away, and goes on serving."""
        self._turned_away = _STOPPING

    async def close_segment(self) -> None:
        """Lets delivery remove the events so far from the spool. It happens within a second."""
        self._commit.close_segment_soon()

    async def replay(self, body: bytes) -> "Replayed":
        from forebay.intake.replay import Replay

        if self._turned_away:
            raise Failure(self._turned_away.message)
        return await Replay(self._parts.settings, self._commit, self._parts.rules).run(body)

    async def vet_sources(self, sources: dict[str, SourceSettings]) -> None:
        """Asks the brokers, which is too slow and too strict for a process that restarts."""
        if sources:
            from forebay.intake.sources import vet_source

            await asyncio.gather(*(asyncio.to_thread(vet_source, *one) for one in sources.items()))

    async def prepare(self, settings: Settings) -> None:
        """Does all of a reload that can fail, and changes nothing."""
        self._preparing = asyncio.create_task(self._start_parts(settings))
        await self._preparing

    async def abandon(self) -> None:
        task, self._preparing = self._preparing, None
        if task and not task.cancel() and not task.exception():
            discard_rules(task.result().rules)

    async def commit(self) -> None:
        """Switches at once. Returns when the old parts are done, unless they take long."""
        assert self._preparing
        old, new, self._preparing = self._parts, self._preparing.result(), None
        retired = {r.transformer for r in old.rules.values() if r.transformer}
        self._adopt(new)
        self._http.use(new.router)
        self._retiring.add(retiring := asyncio.create_task(self._retire(retired)))
        retiring.add_done_callback(self._retiring.discard)
        ended = []
        for name, reader in self._readers.items():
            if reader.source == new.settings.sources.get(name):
                reader.follow(new.settings, new.entries.get(reader.source.stream))
            else:
                ended.append(name)
        await asyncio.gather(*(self._readers[name].stop(_STRAGGLER_SECONDS) for name in ended))
        for name in ended:
            del self._readers[name]
        self._start_readers()
        await asyncio.wait([retiring], timeout=_STRAGGLER_SECONDS)

    async def renew(self, settings: Settings) -> None:
        """For settings that differ only in secrets or the certificate."""
        self._adopt(self._make_parts(settings, self._parts.rules))
        self._http.use(self._parts.router)

    async def stop(self) -> None:
        """First the ways in, then the transforms, then the spool."""
        await self.turn_unready()
        seconds = self._straggler_seconds
        for retiring in self._retiring:
            retiring.cancel()
        transformers = list(self._transformers)
        for transformer in transformers:  # in time for the refusal to be sent
            asyncio.get_running_loop().call_later(1.5 * seconds, transformer.give_up)
        if self._is_open:
            readers = (reader.stop(2 * seconds) for reader in self._readers.values())
            await asyncio.gather(self._http.close(seconds), *readers)
        await asyncio.gather(*(transformer.close(seconds) for transformer in transformers))
        await self._commit.close()

    async def _start_parts(self, settings: Settings) -> _Parts:
        rules = await start_rules(settings)
        try:
            return self._make_parts(settings, rules)
        except Failure:
            discard_rules(rules)
            raise

    def _make_parts(self, settings: Settings, rules: dict[str, "Rules"]) -> _Parts:
        entries: dict[str, Rules | Routes] = dict(rules)
        for name, stream in settings.streams.items():
            if stream.routes:
                from forebay.intake.rules import routes

                entries[name] = routes.Routes(settings, name, rules)
        inlets: dict[str, Inlet] = dict.fromkeys(settings.streams, self._commit.add)
        inlets |= {name: partial(entry.add, self._commit) for name, entry in entries.items()}
        router = Router(
            settings, inlets, self._unready, self._report, self._rates_file, self._refused
        )
        readers = {}
        for name, source in settings.sources.items():
            from forebay.intake.sources.reader import Reader

            own_rules = entries.get(source.stream)
            readers[name] = Reader(settings, name, self._commit, own_rules, self._report)
        certificate = load_certificate(settings) if settings.certificate else None
        return _Parts(settings, rules, entries, router, certificate, readers)

    def _adopt(self, parts: _Parts) -> None:
        self._parts = parts
        self._transformers |= {r.transformer for r in parts.rules.values() if r.transformer}

    def _start_readers(self) -> None:
        for name, reader in self._parts.readers.items():
            if name not in self._readers and not self._turned_away:
                self._readers[name] = reader
                reader.start()

    async def _retire(self, transformers: set["Transformer"]) -> None:
        await self._http.earlier_requests_done()
        await asyncio.gather(*(t.close(_STRAGGLER_SECONDS) for t in transformers))
        self._transformers -= transformers

    def _unready(self) -> Refusal | None:
        return self._turned_away or self._commit.unready()

    def _tick(self) -> None:
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        self._http.tick()
        self._commit.tick()
