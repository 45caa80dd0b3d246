"""The receiving half of an HTTP connection: when its requests are taken, and their time limits.

The usual request arrives in one read, with a head like an earlier request's. It touches no
parser, timer or accounting: those are for new heads, and for what a read leaves unfinished.

Many clients write the head and the body apart. Such a head is held until the next read, and the two
are then taken as one. It goes to the parser after all if anything else happens first.
"""

import asyncio
import time
from typing import Protocol

from stringzilla import find

from forebay.config.values import KIB
from forebay.intake.events.refusal import Refusal
from forebay.intake.http.fairness import FairShare
from forebay.intake.http.handlers import Handler
from forebay.intake.http.heads import KnownHeads
from forebay.intake.http.memory import MemoryBudget
from forebay.intake.http.parser import REQUEST_BYTES, Head, RequestReader, Resolver
from forebay.intake.http.replier import (
    BETWEEN_REQUESTS,
    CLOSING,
    ENDING,
    FIRST_REQUEST_SECONDS,
    HEAD_HELD,
    KEEP_ALIVE_SECONDS,
    LINGERING,
    MAX_PIPELINED,
    MID_REQUEST,
    REQUEST_SECONDS,
    Exchange,
    Replier,
)
from forebay.intake.http.replies import CONTINUE, END_OF_HEAD

MIN_BYTES_A_SECOND = KIB
_HELD_HEADS = 512  # at once, for their memory is not counted


class Server(Resolver, Protocol):
    """What connections share."""

    now: float
    stopping: bool
    known_heads: KnownHeads
    held_heads: dict["Connection", bytes]
    fair_share: FairShare
    memory: MemoryBudget["Connection"]

    def admit(self, connection: "Connection") -> None: ...
    def forget(self, connection: "Connection") -> None: ...
    def hold(self, connection: "Connection", size: int) -> None: ...


class Connection(Replier):
    __slots__ = ("_reader", "_server", "_was_quick")

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self._server = server
        self._reader: RequestReader | None = None  # made for the first head that is new
        self._was_quick = False  # its last costly request

    @property
    def handlers(self) -> list[Handler]:
        """Of the requests that have begun and have no reply yet."""
        heads = [exchange.head for exchange in self._exchanges]
        return [head.handler for head in heads + (self._reader.heads if self._reader else [])]

    # The transport's calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._server.admit(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._stop_reading_requests()
        self._exchanges.clear()
        self._server.forget(self)

    def data_received(self, data: bytes) -> None:
        server = self._server
        if self._state is not BETWEEN_REQUESTS:
            if self._state is not HEAD_HELD:
                self._receive_more(data)
                return
            data = server.held_heads.pop(self) + data
            self._state = BETWEEN_REQUESTS
        # Much quicker than `partition`. With no blank line, the head is empty and so unknown.
        head_end = find(data, END_OF_HEAD)
        head_text, body = (data[:head_end], data[head_end + 4 :]) if head_end > 0 else (b"", b"")
        known = server.known_heads
        head = known.same(head_text) or known.similar(head_text)
        if (
            head is not None
            and head.length == len(body)
            and (
                not (head.sizable and (head.costly or server.fair_share.wary))
                or (not self._must_rest(head) and server.fair_share.has_time())
            )
        ):
            self._take(head, body, head_text)
            return
        is_bare = head_text and not body
        if is_bare and head and len(server.held_heads) < _HELD_HEADS:
            server.held_heads[self] = data
            self._state = HEAD_HELD
            return
        reader = self._feed(data)
        requests = reader.requests()
        # One whole request, so its head means the same whenever those bytes come again.
        if len(requests) == 1 and body:
            head, parsed_body = requests[0]
            if head.length == len(body) and parsed_body == body:
                known.remember(head_text, head)
        elif is_bare and (head := reader.bare_head):
            known.remember(head_text, head)
        self._take_requests()

    def eof_received(self) -> bool:
        """A client may shut its half and still wait for the replies."""
        self.parse_held_head()
        self._state = CLOSING
        self._end()
        return self._transport.can_write_eof()

    def pause_writing(self) -> None:
        self._writable = False
        self._allow(REQUEST_SECONDS)
        self._regulate()
        self._count_memory()

    def resume_writing(self) -> None:
        self._writable = True
        self._allow(KEEP_ALIVE_SECONDS if self.idle else REQUEST_SECONDS)
        self._regulate()

    # The server's calls

    def refuse(self, refusal: Refusal) -> None:
        """Ends the connection with an error as its last reply."""
        self.parse_held_head()
        if self._state in ENDING or not self._writable:
            self._abort()
            return
        reader = self._reader
        # Even half a head may tell which protocol's reply the client understands.
        routing = b"POST", reader.target if reader else b""
        head = (reader and reader.head) or Head(self._server.resolve(routing))
        self._stop_reading_requests()
        self._exchanges.append(exchange := Exchange(self, head))
        exchange.settle(refusal)

    def parse_held_head(self) -> None:
        """From then on its request has a handler, a time limit and a share of the memory."""
        if self._state is HEAD_HELD:
            self._state = BETWEEN_REQUESTS
            self._feed(self._server.held_heads.pop(self))
            self._take_requests()

    def interrupt(self, refusal: Refusal) -> None:
        """Refuses the request that is still arriving, if there is one."""
        if self._state is MID_REQUEST:
            self.refuse(refusal)

    def expire(self) -> None:
        if self._exchanges and self._writable:
            self._allow(REQUEST_SECONDS)  # the delay is the disk's
        elif self.idle:
            self.finish()
        elif self._reader and self._reader.backlog:
            self.refuse(Refusal("overloaded", "too many requests are waiting to be read"))
        else:
            self.refuse(Refusal("too_slow", "the request took too long to arrive"))

    def finish(self) -> None:
        """Closes once the requests that have begun are answered."""
        self.parse_held_head()
        if self.idle:
            self._state = CLOSING
        if self._state is not MID_REQUEST:
            self._end()

    def drop(self, refusal: Refusal) -> None:
        """Gives up the descriptor at once, and tells a client that may be waiting why."""
        if not self.idle or self.quiet_limit == FIRST_REQUEST_SECONDS:
            self._transport.set_write_buffer_limits(0)  # or uvloop writes only after this turn
            self.refuse(refusal)
        self._abort()

    # Reading

    def _take(self, head: Head, body: bytes, head_text: bytes = b"") -> None:
        server, exchanges = self._server, self._exchanges
        exchanges.append(exchange := Exchange(self, head, head_text))
        if head.last or server.stopping:
            self._state = CLOSING if head.last else LINGERING
            self._stop_reading_requests()
        share = server.fair_share
        if sizable := head.sizable:
            began = time.monotonic()
            cpu_began = time.thread_time() if head.costly or share.wary else None
        try:
            head.handler.receive(body, exchange)
        except Refusal as refusal:
            exchange.settle(refusal)
        if not sizable:
            share.saw_quick = True
        else:
            seconds = time.monotonic() - began
            if cpu_began is None:
                share.saw_quick = True
            else:
                size = exchange.inflated_bytes or len(body)
                self._was_quick = not share.account(time.thread_time() - cpu_began, seconds, size)
            if not head.costly:
                share.note_modest(seconds, len(body))
        if len(exchanges) >= MAX_PIPELINED:
            self._regulate()

    def _receive_more(self, data: bytes) -> None:
        if self._state is MID_REQUEST:
            self._feed(data)
            self._take_requests(len(data))
        elif self._server.now < self._linger_until:
            self.quiet_since = self._server.now

    def _feed(self, data: bytes) -> RequestReader:
        if not self._reader:
            self._reader = RequestReader(self._server)
        self._reader.feed(data)
        return self._reader

    def _take_turn(self) -> None:
        self._take_requests(has_turn=True)

    def _take_requests(self, received_bytes: int = 0, has_turn: bool = False) -> None:
        """As many as the client's reading and this turn of the loop allow."""
        if not (reader := self._reader) or self._state is HEAD_HELD:
            return
        took = False
        while (requests := reader.requests()) and self._has_room():
            if self._must_rest(requests[0][0]):
                break
            needs_time = took or (requests[0][0].costly and not has_turn)
            if needs_time and not self._server.fair_share.has_time():
                break
            head, body = requests.popleft()
            took = True
            if body is None:
                self._exchanges.append(Exchange(self, head, reply=CONTINUE))
                self.send_replies()
            else:
                self._take(head, body)
            if self._state in ENDING:
                return
        if reader.refusal and not requests:
            self.refuse(reader.refusal)
        elif reader.unfinished or self._state is MID_REQUEST or not self._reading:
            self._limit_time(reader.unfinished, received_bytes, took)
            self._regulate()
            self._count_memory()

    def _may_be_slow(self, head: Head | None) -> bool:
        if head is None or self._was_quick:
            return False
        return head.costly or (head.sizable and self._server.fair_share.wary > 0)

    def _must_rest(self, head: Head) -> bool:
        return self._server.fair_share.resting and self._may_be_slow(head)

    def _limit_time(self, unfinished: bool, received_bytes: int, began_now: bool) -> None:
        """A request may neither pause for long nor trickle."""
        if unfinished and self._state is MID_REQUEST and not began_now:
            earned = received_bytes / MIN_BYTES_A_SECOND
            self.quiet_since = min(self._server.now, self.quiet_since + earned)
        elif self._writable:
            self._allow(REQUEST_SECONDS if unfinished else KEEP_ALIVE_SECONDS)
        self._state = MID_REQUEST if unfinished else BETWEEN_REQUESTS

    def _count_memory(self) -> None:
        held = self._reader.held_bytes if self._reader else 0
        if not self._reading:
            held += len(self._exchanges) * REQUEST_BYTES + self._transport.get_write_buffer_size()
        self._server.hold(self, held)

    def _regulate(self) -> None:
        reading = self._has_room()
        if reading and self._reader and self._reader.backlog:
            self._server.fair_share.wait(self._take_turn, self._may_be_slow(self._reader.head))
            reading = False
        if reading == self._reading or self._transport.is_closing():
            return
        self._reading = reading
        if reading:
            self._transport.resume_reading()
            self._count_memory()
        else:
            self._transport.pause_reading()

    def _stop_reading_requests(self) -> None:
        if self._state is HEAD_HELD:
            del self._server.held_heads[self]
        if self._state is not CLOSING:
            self._state = LINGERING
        if self._reader:
            self._reader.close()
            self._reader = None
            self._server.fair_share.leave(self._take_turn)
            self._server.memory.release(self)
