"""The sending half of an HTTP connection: the order of its replies, and how it ends."""

import asyncio
import typing
from abc import ABC, abstractmethod
from collections import deque
from enum import Enum, auto
from typing import cast

from msgspec import Struct

from forebay.config.values import KIB
from forebay.intake.events.refusal import Refusal
from forebay.intake.http.parser import Head
from forebay.intake.http.replies import END_OF_HEAD, as_last

MAX_PIPELINED = 256  # requests awaiting their reply before the connection is no longer read
REQUEST_SECONDS = 15.0  # the longest pause within a request, or in reading its reply
FIRST_REQUEST_SECONDS = 30.0
KEEP_ALIVE_SECONDS = 650.0  # longer than any load balancer's default, so that it closes first
LINGER_SECONDS = 2.0  # after the last reply, the longest pause of a client that is still sending
MAX_LINGER_SECONDS = 30.0
_UNSENT_BYTES = 4 * KIB  # beyond the kernel's buffer, before the client counts as not reading


class State(Enum):
    """How far the client's requests have come. Flow control is apart from this."""

    BETWEEN_REQUESTS = auto()
    HEAD_HELD = auto()  # a known head has come alone
    MID_REQUEST = auto()  # the reader holds a request, or part of one
    # No more requests are taken, and the connection closes after the last reply.
    LINGERING = auto()  # the client may still be sending
    CLOSING = auto()  # nothing more will arrive


# A member costs more to look up than a global.
BETWEEN_REQUESTS, HEAD_HELD, MID_REQUEST, LINGERING, CLOSING = State
ENDING = (LINGERING, CLOSING)


class Clock(typing.Protocol):
    now: float


class Exchange(Struct, gc=False):
    """A request that awaits its reply."""

    connection: "Replier"
    head: Head
    head_text: bytes = b""  # if the parser did not see it
    accepted: int = 0
    dead_letters: int = 0
    inflated_bytes: int = 0
    reply: bytes | None = None

    def settle(self, refusal: Refusal | None) -> None:
        if refusal is None:
            handler = self.head.handler
            cached = None if self.dead_letters else handler.cached.get(self.accepted)
            self.reply = cached or handler.stored(self.accepted, self.dead_letters)
            self.connection.send_replies()
        else:
            self.answer(self.head.handler.refused(refusal, self))

    def answer(self, reply: bytes) -> None:
        if self.head.wants_no_body:
            reply = reply.partition(END_OF_HEAD)[0] + END_OF_HEAD
        self.reply = reply
        self.connection.send_replies()


class Replier(asyncio.Protocol, ABC):
    __slots__ = (
        "_clock",
        "_exchanges",
        "_linger_until",
        "_reading",
        "_state",
        "_transport",
        "_writable",
        "peer",
        "quiet_limit",
        "quiet_since",
    )

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._exchanges: deque[Exchange] = deque()  # oldest first
        self._reading = self._writable = True
        self._state = BETWEEN_REQUESTS
        self._linger_until = 0.0
        self._allow(FIRST_REQUEST_SECONDS)

    @property
    def idle(self) -> bool:
        return self._state is BETWEEN_REQUESTS and not self._exchanges and self._writable

    @property
    def awaits_disk(self) -> bool:
        return bool(self._exchanges)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_UNSENT_BYTES)
        self.peer: str = (transport.get_extra_info("peername") or [""])[0]

    def send_replies(self) -> None:
        exchanges, transport = self._exchanges, self._transport
        while exchanges and (reply := exchanges[0].reply):
            exchanges.popleft()
            if transport.is_closing():
                continue
            if self._state is not BETWEEN_REQUESTS and self._state in ENDING and not exchanges:
                transport.write(as_last(reply))
                self._close()
                return
            transport.write(reply)
        if self._state is not MID_REQUEST and self._writable:
            self.quiet_since, self.quiet_limit = self._clock.now, KEEP_ALIVE_SECONDS
        if not self._reading:
            self._regulate()

    def _has_room(self) -> bool:
        """A client that doesn't read its replies, or runs far ahead of them, has to wait."""
        return self._writable and len(self._exchanges) < MAX_PIPELINED

    def _allow(self, seconds: float) -> None:
        """How long it may stay quiet from now."""
        self.quiet_since, self.quiet_limit = self._clock.now, seconds

    def _end(self) -> None:
        self._stop_reading_requests()
        if not self._exchanges:
            self._close()

    def _close(self) -> None:
        self._allow(LINGER_SECONDS if self._writable else REQUEST_SECONDS)
        if self._transport.is_closing():
            return
        if self._state is CLOSING or not self._transport.can_write_eof():
            self._transport.close()
        else:
            # Closing with unread bytes sends a reset, which can destroy the last reply.
            self._transport.write_eof()
            self._linger_until = self._clock.now + MAX_LINGER_SECONDS
            self._regulate()

    def _abort(self) -> None:
        self._stop_reading_requests()
        self._transport.abort()

    @abstractmethod
    def _regulate(self) -> None:
        """Pauses or resumes reading."""

    @abstractmethod
    def _stop_reading_requests(self) -> None: ...
