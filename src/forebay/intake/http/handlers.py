"""What a request's head resolves to: everything that can be worked out before the body.

A handler is cached, and serves every request with the same head.
"""

import time
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from forebay.config.values import KIB
from forebay.intake import offload
from forebay.intake.auth.body_secrets import FAR_BYTES, NEAR_BYTES, secrets_at_ends
from forebay.intake.auth.rates import Rate
from forebay.intake.events.refusal import HANDSHAKE, Refusal
from forebay.intake.events.salvage import is_marked
from forebay.intake.events.submission import Inlet, Submission, Waiter
from forebay.intake.http.encodings import decompress
from forebay.intake.http.reading import BodyReader, RequestHeaders
from forebay.intake.http.refusal_log import Intent, RefusalLog, RefusedBody
from forebay.intake.http.replies import DATE, refusal_headers, render, status_of
from forebay.intake.protocols.base import Replies
from forebay.intake.request.recorder import Sender

CHEAP_BYTES = 64 * KIB  # of a body that takes no Python call for each event
STRANGER_SECONDS = 0.03  # of CPU, to decompress a body before its token is known
_INFLATED_AT_ONCE_BYTES = 256 * KIB  # as sent
_CACHED_REPLIES = 128


class Request(Waiter, typing.Protocol):
    inflated_bytes: int  # the body's size once decompressed, as far as that is known

    @property
    def head(self) -> RequestHeaders: ...

    def answer(self, reply: bytes) -> None: ...


@dataclass(slots=True, kw_only=True)
class Handler:
    """Answers with an error; subclasses do more."""

    log: RefusalLog
    max_body: int
    cheap_bytes: int = CHEAP_BYTES  # a larger body may take long, and waits for its turn
    headers: bytes = b""  # on every reply
    refusal: Refusal | None = None  # known from the head alone
    replies: Replies = field(default_factory=Replies)
    drops_refused: bool = False
    wanted_headers: tuple[str, ...] = ()
    is_recorded: bool = False  # its stream, or the record of refusals, needs the head's lines
    intent: Intent = field(default_factory=Intent, repr=False)
    cached: dict[int, bytes] = field(default_factory=dict)  # this second's replies, by `accepted`

    def receive(self, body: bytes, request: Request) -> None:
        """Settles or answers the request, now or later, or raises a Refusal."""
        request.settle(self.refusal)

    def stored(self, accepted: int, dead_letters: int) -> bytes:
        body = self.replies.stored(accepted, dead_letters)
        reply = render(200, body, self.headers, self.replies.content_type)
        if not dead_letters and accepted <= _CACHED_REPLIES:
            if not self.cached:
                DATE.caches.append(self.cached)
            self.cached[accepted] = reply
        return reply

    def refused(self, refusal: Refusal, sender: Sender) -> bytes:
        if refusal.code == HANDSHAKE:
            return render(200, refusal.message.encode(), self.headers)
        status = status_of(refusal, self.drops_refused)
        self.log.note(status, refusal, self.intent, sender)
        body, headers = self.replies.refused(refusal), self.headers + refusal_headers(status)
        return render(status, body, headers, self.replies.content_type)


@dataclass(slots=True, kw_only=True)
class PageHandler(Handler):
    """Stores nothing, and answers at once."""

    page: Callable[[], tuple[int, bytes]]  # a status and a body

    def receive(self, body: bytes, request: Request) -> None:
        request.answer(render(*self.page(), self.headers))


@dataclass(slots=True, kw_only=True)
class EventsHandler(Handler):
    reader: BodyReader
    inlet: Inlet
    source: str | None  # the name of the head's token
    rate: Rate | None  # and its rate
    encoding: str | None
    _direct_bytes: int = 0
    _charges_late: bool = False
    _salvages: bool = False

    def __post_init__(self) -> None:
        """Works out once which steps the usual request can skip."""
        reader = self.reader
        self._direct_bytes = (
            -1 if self.encoding or reader.protocol.authenticate else self.cheap_bytes
        )
        self._charges_late = bool(reader.body_has_token and reader.tokens.rates)
        self._salvages = reader.protocol.drops_refused

    def receive(self, body: bytes, request: Request) -> None:
        if self.rate:
            self.rate.charge()
        if len(body) > self._direct_bytes:
            self._receive_with_care(body, request)
            return
        try:
            events = self.reader.read(body, self.source, request.head)
        except Refusal as refusal:
            raise RefusedBody(refusal, body) from None
        accepted = request.accepted = len(events.lengths)
        if not accepted or self._charges_late or (self._salvages and is_marked(events)):
            self._store(self.reader.set_aside(events), self.source, request)
        else:
            self.inlet(events, request)

    def _receive_with_care(self, body: bytes, request: Request) -> None:
        """Learns who sent the body before it spends much on it, and spends that off the loop."""
        reader, source, encoding = self.reader, self.source, self.encoding
        if authenticate := reader.protocol.authenticate:
            source = authenticate(request.head.headers, body)
        is_stranger = reader.body_has_token and reader.tokens.required
        if encoding and (is_stranger or len(body) <= _INFLATED_AT_ONCE_BYTES):
            check_time = partial(_refuse_after, time.thread_time()) if is_stranger else None
            body, encoding = decompress(body, encoding, self.max_body, check_time), None
        size = request.inflated_bytes = max(self.max_body, len(body)) if encoding else len(body)
        if is_stranger and size > self.cheap_bytes:
            source = self._find_token(body)

        def read() -> tuple[Submission, ...]:
            text = decompress(body, encoding, self.max_body) if encoding else body
            return reader.set_aside(reader.read(text, source, request.head))

        def store(parts: tuple[Submission, ...] | Refusal) -> None:
            if isinstance(parts, Refusal):
                request.settle(RefusedBody(parts, body))
                return
            try:
                self._store(parts, source, request)
            except Refusal as refusal:
                request.settle(refusal)

        offload.run(read, size, store, len(body))

    def _find_token(self, body: bytes) -> str:
        """A known secret earns the body a parse, which has the last word on who sent it."""
        tokens = self.reader.tokens
        for reach_bytes in NEAR_BYTES, FAR_BYTES:
            secrets = secrets_at_ends(body, self.reader.charset, reach_bytes)
            if name := tokens.name_of(secrets):
                if rate := tokens.rates.get(name):
                    rate.charge()
                return name
        if secrets or self.intent.secrets:
            raise RefusedBody(Refusal("token_wrong", "the token is wrong"), body)
        where = f"the headers, and from the body's first and last {FAR_BYTES // KIB} KiB"
        raise RefusedBody(Refusal("token_missing", f"the token is missing from {where}"), body)

    def _store(self, parts: tuple[Submission, ...], charged: str | None, request: Request) -> None:
        events = parts[0]
        if events.source != charged and (rate := self.reader.tokens.rates.get(events.source)):
            rate.charge()
        request.accepted = len(events.lengths)
        if len(parts) > 1:
            request.dead_letters = len(parts[1].lengths)
            self.inlet(events, request, parts[1:])
        elif request.accepted:
            self.inlet(events, request)
        else:
            request.settle(None)


def _refuse_after(began: float) -> None:
    if time.thread_time() - began > STRANGER_SECONDS:
        cause = "the body takes too long to decompress in search of a token: send it in a header"
        raise Refusal("token_missing", cause)
