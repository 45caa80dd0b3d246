"""The admin address: its connections, its keys and its guard. The routes are in `api`."""

import asyncio
import contextlib
import logging
import secrets
import socket

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from forebay.admin.api import all_routes
from forebay.admin.client import MAX_REPLAY_BYTES
from forebay.admin.collector import Collector
from forebay.admin.contact import Contact, read_contact, remove_contact, write_contact
from forebay.admin.guard import Access, Denied, Guard, Visitor
from forebay.admin.link import read_link_key, write_link_key
from forebay.admin.monitor import Monitor
from forebay.admin.routes import ADMIT_AGAIN, VISITOR, Context, Route, json_reply
from forebay.errors import Failure

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 128

_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class AdminServer:
    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._spool = collector.settings.spool
        self._renewal: asyncio.TimerHandle | None = None
        self._key = secrets.token_urlsafe()
        self._link_key = read_link_key(self._spool) or secrets.token_urlsafe()
        self._monitor = Monitor(collector)
        self._context = Context(collector, self._monitor)
        max_bytes = max(MAX_REPLAY_BYTES, 2 * collector.settings.max_body)
        application = web.Application(middlewares=[self._guarded], client_max_size=max_bytes)
        application.on_response_prepare.append(_add_headers)
        self._access: dict[web.AbstractRoute, Access] = {}
        own = Route("POST", "/revoke-links", self._revoke_links, Access.CONTROL)
        for method, path, handler, access in [own, *all_routes(self._context)]:
            # A HEAD of a private route would do all the work of its GET, such as an endless tail.
            has_head = method == "GET" and access < Access.EVENTS
            for each in [method, "HEAD"] if has_head else [method]:
                self._access[application.router.add_route(each, path, handler)] = access
        log.addFilter(_is_our_fault)
        self._runner = web.AppRunner(application, access_log=None, logger=log, shutdown_timeout=0.1)

    async def start(self, listener: socket.socket) -> None:
        await self._runner.setup()
        self._listener = await asyncio.get_running_loop().create_server(self._admit, sock=listener)
        self._sampling = asyncio.create_task(self._monitor.keep_sampling())
        self._keep_contact()

    def _keep_contact(self) -> None:
        self._write_keys()
        if self._collector.settings.spool_url:  # whose local files may vanish
            self._renewal = asyncio.get_running_loop().call_later(1, self._keep_contact)

    def _write_keys(self) -> None:
        url = self._collector.settings.admin.url()
        contact = Contact(url, self._key, self._collector.file, self._link_key)
        with contextlib.suppress(OSError):  # a full disk must not keep the spool from draining
            if read_contact(self._spool) != contact:
                write_contact(self._spool, contact)
            if read_link_key(self._spool) != self._link_key:
                write_link_key(self._spool, self._link_key)

    async def close(self) -> None:
        self._sampling.cancel()
        if self._renewal:
            self._renewal.cancel()
        remove_contact(self._spool)
        self._listener.close()
        await self._runner.cleanup()
        await self._context.close()

    def _admit(self) -> asyncio.Protocol:
        """Drops the oldest connections: a restart of a child needs free descriptors."""
        server = self._runner.server
        assert server
        for connection in server.connections[:-MAX_CONNECTIONS]:
            if connection.transport:
                connection.transport.abort()
        return server()

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        needed = self._access.get(request.match_info.route, Access.STATUS)  # or a 404

        def admit() -> Visitor:
            guard = Guard(self._collector.settings, self._key, self._link_key)
            return guard.admit(request.headers, needed)

        try:
            request[VISITOR], request[ADMIT_AGAIN] = admit(), admit
            return await handler(request)
        except Denied as denied:
            return _error(denied.status, denied.code, str(denied))
        except Failure as failure:
            return _error(503, "unavailable", str(failure))
        except web.HTTPRequestEntityTooLarge:
            return _error(413, "too_large", f"the body is over {request.client_max_size:,} bytes")

    async def _revoke_links(self, request: web.Request) -> web.Response:
        link_key = secrets.token_urlsafe()
        try:
            write_link_key(self._spool, link_key)
        except OSError as error:
            raise Failure(f"cannot write a new key to {self._spool}: {error.strerror}") from None
        self._link_key = link_key
        self._write_keys()
        return json_reply({})


def _error(status: int, code: str, message: str) -> web.Response:
    return json_reply({"code": code, "message": message}, status)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    if response.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with a traceback that quotes it, secrets and all."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | ConnectionError | web.RequestPayloadError)
