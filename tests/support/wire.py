"""The real HTTP server, router and formats, with the sockets, the clock and the disk by hand."""

import asyncio
import functools
import io
import time
from types import SimpleNamespace
from unittest import mock

from forebay.config import load_settings
from forebay.intake.http.connection import Connection
from forebay.intake.http.router import Router
from forebay.intake.http.server import HttpServer
from forebay.intake.refused import RefusedTable
from forebay.reports import IntakeReport
from support.collector import read_replies


def post(body, *headers, path=b"/events", version=b"1.1"):
    lines = [b"POST %b HTTP/%b" % (path, version), b"Content-Length: %d" % len(body), *headers]
    return b"\r\n".join([*lines, b"", body])


def post_chunked(chunks, *headers, path=b"/events"):
    lines = [b"POST %b HTTP/1.1" % path, b"Transfer-Encoding: chunked", *headers]
    body = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in [*filter(None, chunks), b""])
    return b"\r\n".join([*lines, b"", body])


def in_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        return asyncio.run(test(*arguments, **fixtures))

    return run


def texts(submission):
    data = io.BytesIO(submission.data)
    events = list(map(data.read, submission.lengths))
    assert not data.read()
    return events


class Intake:
    """Make it inside a running loop."""

    _settings = load_settings({"spool": "unused"})

    def __init__(self, settings=_settings):
        self.stored = []  # submissions
        self._unsynced = []
        self.refused = RefusedTable()
        self.server = HttpServer(self.router(settings))

    def router(self, settings):
        inlets = dict.fromkeys(settings.streams, self._add)
        return Router(settings, inlets, lambda: None, IntakeReport(), refused=self.refused)

    def _add(self, submission, waiter, more=()):
        self.stored += [submission, *more]
        self._unsynced.append(waiter)

    def sync(self):
        waiters, self._unsynced = self._unsynced, []
        for waiter in waiters:
            waiter.settle(None)

    def pass_time(self, seconds):
        clock = SimpleNamespace(monotonic=lambda: self.server.now + seconds)
        with mock.patch("forebay.intake.http.server.time", clock):
            self.server.tick()

    @property
    def events(self):
        return [text for submission in self.stored for text in texts(submission)]

    def connect(self, peer="127.0.0.1"):
        return Client(self, peer)

    async def converse(self, *reads):
        """All that a new connection gets for these reads and an end of file."""
        client = self.connect()
        for data in reads:
            await client.send(data)
        if not client.closed:
            client.connection.eof_received()
        self.sync()
        assert client.closed
        return client


class Client:
    """The test's end of a connection, and the connection's transport."""

    def __init__(self, intake, peer="127.0.0.1"):
        self._intake = intake
        self._peer = peer
        self.received = b""
        self.closed = self.half_closed = self.paused = False
        self.connection = Connection(intake.server)
        self.connection.connection_made(self)

    async def send(self, data):
        """Returns when the connection reads again."""
        if data and not self.closed:
            self.connection.data_received(data)
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            if self.closed or not self.paused:
                return
            self._intake.sync()
            await asyncio.sleep(0)
        raise AssertionError("the connection never reads again")

    @property
    def replies(self):
        return read_replies(SimpleNamespace(makefile=lambda _: io.BytesIO(self.received)))

    @property
    def statuses(self):
        return [reply.status for reply in self.replies]

    # The connection's calls

    def write(self, data):
        assert not self.half_closed
        self.received += data

    def write_eof(self):
        self.half_closed = True

    def close(self):
        if not self.closed:
            self.closed = True
            asyncio.get_running_loop().call_soon(self.connection.connection_lost, None)

    abort = close

    def get_extra_info(self, name):
        return {"peername": (self._peer, 50_000)}[name]

    def is_closing(self):
        return self.closed

    def can_write_eof(self):
        return True

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False

    def set_write_buffer_limits(self, high):
        pass

    def get_write_buffer_size(self):
        return 0
