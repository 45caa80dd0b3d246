"""The connections of one intake process, and the bounds that they share."""

import asyncio
import heapq
import resource
import socket
import time
from functools import partial
from operator import attrgetter
from typing import Any

from forebay.config.values import MIB
from forebay.intake import offload
from forebay.intake.events.refusal import Refusal
from forebay.intake.http.connection import Connection
from forebay.intake.http.fairness import FairShare
from forebay.intake.http.handlers import Handler
from forebay.intake.http.heads import KnownHeads
from forebay.intake.http.listening import ACCEPTS_A_TURN, Certificate, accept_plain, accept_tls
from forebay.intake.http.memory import MemoryBudget
from forebay.intake.http.parser import KEPT_HEADERS
from forebay.intake.http.replies import DATE
from forebay.intake.http.router import Router

MAX_CONNECTIONS = 50_000
MAX_HANDSHAKES = 1024
MAX_HELD_BYTES = 64 * MIB  # in unfinished requests and unread replies
# So that a flood of connections never starves the spool.
_RESERVED_DESCRIPTORS = 48 + 2 * ACCEPTS_A_TURN
_CACHED_HANDLERS = 1024
_CACHED_HEAD_BYTES = 2048


class HttpServer:
    def __init__(self, router: Router) -> None:
        self.now = time.monotonic()  # as of the last tick
        self.stopping = False
        self.connections: dict[Connection, None] = {}  # oldest first
        self.held_heads: dict[Connection, bytes] = {}  # each awaits its body
        self._handlers: dict[tuple[Any, ...], Handler] = {}
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _RESERVED_DESCRIPTORS
        self._max_connections = max(1, min(MAX_CONNECTIONS, descriptors))
        self.memory: MemoryBudget[Connection] = MemoryBudget(MAX_HELD_BYTES)
        self.fair_share = FairShare()
        self._swept = self.now
        self.use(router)

    def use(self, router: Router) -> None:
        """New requests go to `router`. Those under way finish with the one that they began with."""
        self._parse_held_heads()
        self._router = router
        self.kept_headers = KEPT_HEADERS | router.wanted_headers
        self.extra_headers = router.wanted_headers - KEPT_HEADERS
        self.memory.limit_bytes = max(MAX_HELD_BYTES, 4 * router.max_body)
        self._handlers.clear()
        self.known_heads = KnownHeads(router.queries)

    async def earlier_requests_done(self) -> None:
        """Returns once the requests that began before the last `use` have their replies."""
        waiting = list(self.connections)
        while waiting := [c for c in waiting if not all(map(self._router.made, c.handlers))]:
            await asyncio.sleep(0.05)

    async def listen(self, listener: socket.socket, certificate: Certificate) -> None:
        factory = partial(Connection, self)
        if certificate():
            handshakes = min(MAX_HANDSHAKES, 1 + self._max_connections // 4)
            self._max_connections = max(1, self._max_connections - handshakes)
            self._stop_accepting = accept_tls(listener, factory, certificate, handshakes)
        else:
            self._stop_accepting = await accept_plain(listener, factory)

    async def close(self, seconds: float) -> None:
        """Answers the requests in flight. Those still arriving after `seconds` are refused."""
        self._stop_accepting()
        self.stopping = True
        for connection in list(self.connections):
            connection.finish()
        await self._wait_until_closed(seconds)
        refusal = Refusal("shutting_down", "the collector is shutting down")
        offload.give_up(refusal)
        for connection in list(self.connections):
            connection.interrupt(refusal)
        await self._wait_until_closed(seconds)

    async def _wait_until_closed(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.connections and time.monotonic() < deadline:
            await asyncio.sleep(0.005)

    def tick(self) -> None:
        """One sweep a second costs less than a timer for each request."""
        self._parse_held_heads()
        self.now = now = time.monotonic()
        DATE.update()
        if now - self._swept >= 1:
            self._swept = now
            for connection in [c for c in self.connections if c.quiet_since + c.quiet_limit <= now]:
                connection.expire()

    def _parse_held_heads(self) -> None:
        for connection in list(self.held_heads):
            connection.parse_held_head()

    def resolve(self, routing: tuple[Any, ...]) -> Handler:
        """Takes a method, a target, and pairs of a header's name and value."""
        if b"?" in routing[1]:
            routing = routing[0], self._router.queries.in_target(routing[1]), *routing[2:]
        if handler := self._handlers.get(routing):
            return handler
        method, target, *pairs = routing
        headers = {name.decode(): value.decode(errors="replace") for name, value in pairs}
        handler = self._router.resolve(method.decode(), target.decode(errors="replace"), headers)
        if len(target) + sum(map(len, headers.values())) <= _CACHED_HEAD_BYTES:
            if len(self._handlers) >= _CACHED_HANDLERS:
                self._handlers.clear()
                self.known_heads.clear()
            self._handlers[routing] = handler
        return handler

    def admit(self, connection: Connection) -> None:
        self.connections[connection] = None
        if self.stopping:
            connection.finish()
        elif len(self.connections) > self._max_connections:
            self._make_room()

    def _make_room(self) -> None:
        """Drops the connections that have been quiet for longest, so that new ones get a turn."""
        owed_nothing = (connection for connection in self.connections if not connection.awaits_disk)
        count = 1 + self._max_connections // 64  # so that the search stays rare
        for connection in heapq.nsmallest(count, owed_nothing, key=attrgetter("quiet_since")):
            connection.drop(Refusal("overloaded", "too many connections"))
            self.forget(connection)

    def forget(self, connection: Connection) -> None:
        self.connections.pop(connection, None)
        self.memory.release(connection)

    def hold(self, connection: Connection, size: int) -> None:
        for holder in self.memory.hold(connection, size, self.now):
            holder.refuse(Refusal("overloaded", "too many large requests at once"))
