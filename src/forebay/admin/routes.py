"""What the modules of `api` are written with."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from forebay.admin.collector import Collector
from forebay.admin.guard import Access, Denied, Visitor
from forebay.admin.monitor import Monitor

__all__ = ["Access", "Context", "Denied", "Route", "json_reply", "sees_events"]

VISITOR = web.RequestKey("visitor", Visitor)
# For a long reply: raises Denied once the request's secret is no longer good.
ADMIT_AGAIN: web.RequestKey[Callable[[], Visitor]] = web.RequestKey("admit_again")

_Part = TypeVar("_Part")


class Route(NamedTuple):
    """Its handler may raise Denied, or a Failure, which becomes a 503."""

    method: str
    path: str
    handler: Handler
    access: Access = Access.EVENTS


class Context:
    def __init__(self, collector: Collector, monitor: Monitor) -> None:
        self.collector = collector
        self.monitor = monitor
        self._closers: list[Callable[[], Awaitable[None]]] = []
        self._parts: dict[object, Any] = {}

    def shared(self, make: Callable[["Context"], _Part]) -> _Part:
        """The one `make(context)` that all modules get."""
        if make not in self._parts:
            self._parts[make] = make(self)
        part: _Part = self._parts[make]
        return part

    def known_stream(self, name: str) -> str:
        if name not in (known := self.collector.settings.streams):
            message = f"there is no stream {name[:64]!r}, only {', '.join(known)}"
            raise Denied(404, "unknown_stream", message)
        return name

    def on_close(self, close: Callable[[], Awaitable[None]]) -> None:
        self._closers.append(close)

    async def close(self) -> None:
        while self._closers:
            await self._closers.pop()()


def sees_events(request: web.Request) -> bool:
    return request[VISITOR].access >= Access.EVENTS


def json_reply(value: object, status: int = 200) -> web.Response:
    return web.json_response(body=msgspec.json.encode(value), status=status)
