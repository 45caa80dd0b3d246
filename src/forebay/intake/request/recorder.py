"""Adds the record of a request to its events' `meta`, on their way to the rules and the spool.

What follows from an address, an agent or a header is remembered as a piece of JSON, so the usual
request costs a search of its head and a few joins.
"""

import re
import time
import typing
from collections.abc import Callable, Collection, Iterable
from functools import cache, lru_cache, partial
from typing import Any
from urllib.parse import parse_qsl

from msgspec.structs import replace

from forebay.config import Settings
from forebay.config import request as fields
from forebay.config.request import ARRIVED, RECORD
from forebay.config.streams import reach
from forebay.intake.auth.scrubber import Scrubber
from forebay.intake.events.forgery import without_record
from forebay.intake.events.submission import Inlet, Submission, Waiter
from forebay.intake.request.pieces import KnownPieces
from forebay.intake.request.readers import AddressReader, AgentReader, read_text
from forebay.intake.request.texts import Texts
from forebay.intake.rules.redact import redacted
from forebay.rows.redact import Redactor

FORWARDED_FOR, USER_AGENT = b"x-forwarded-for", b"user-agent"

_KNOWN_PEERS = 2**16  # about as many as there may be connections
# How many values of a header are remembered, and the longest.
_KNOWN_ADDRESSES = 2**17, 100
_KNOWN_TEXTS = 2**12, 512


class Sender(Waiter, typing.Protocol):
    """A request, as far as it is recorded."""

    @property
    def head(self) -> Any: ...  # whose `lines` are the wanted headers, if the parser saw it
    @property
    def head_text(self) -> bytes: ...  # if it did not
    @property
    def connection(self) -> Any: ...  # with its `peer`


def recorded_headers(settings: Settings) -> frozenset[bytes]:
    entries = [entry for stream in settings.streams.values() for entry in stream.request]
    names = [name.lower().encode() for name in fields.named(entries, fields.HEADER).values()]
    names += [FORWARDED_FOR, USER_AGENT] if entries else []
    return frozenset([*names, FORWARDED_FOR] if settings.trusted_proxies else names)


def recorded_parameters(settings: Settings) -> list[str]:
    entries = [entry for stream in settings.streams.values() for entry in stream.request]
    return [name for entry in entries for name in fields.named([entry], fields.QUERY).values()]


def recorders(settings: Settings, scrubbers: Collection[Scrubber]) -> dict[str, "Recorder"]:
    """By stream, for those that may record anything, for themselves or their routes' targets."""
    shared = cache(lambda *entries: Recorder(settings, list(entries), scrubbers))
    found = {}
    for name in settings.streams:
        reached = [settings.streams[other] for other in reach(settings.streams, name)]
        entries = {fields.field_of(entry): entry for stream in reached for entry in stream.request}
        if entries or any(stream.reads_call_times for stream in reached):
            found[name] = shared(*entries.values())
    return found


class Recorder:
    """For all the streams that ask for the same fields."""

    def __init__(
        self, settings: Settings, entries: list[str], scrubbers: Iterable[Scrubber]
    ) -> None:
        self._entries = entries
        self._texts = Texts(scrubbers)
        self._parameters = fields.named(entries, fields.QUERY)
        self._addresses = AddressReader(settings, entries)
        # No cache refers back to this recorder, so they all go as soon as a reload replaces it.
        self._known_peer = lru_cache(_KNOWN_PEERS)(self._addresses.of_peer)
        self._known_client = KnownPieces(self._addresses.of_forwarded, *_KNOWN_ADDRESSES)
        readers: list[tuple[bytes, Callable[[bytes], str]]] = [
            (name.encode(), partial(read_text, self._texts, field))
            for field, name in fields.named(entries, fields.HEADER).items()
        ]
        if (agents := AgentReader(entries, self._texts)).fields:
            readers.insert(0, (USER_AGENT, agents.read))
        self._headers = [
            (header_finder(name), KnownPieces(read, *_KNOWN_TEXTS)) for name, read in readers
        ]

    def before(self, inlet: Inlet, query: str, has_clock: bool, redactor: Redactor | None) -> Inlet:
        """An inlet for one request target. Its waiters must be Senders.

        With `has_clock`, the time of arrival is recorded too.
        """
        if not (self._entries or has_clock):
            return inlet
        of_query = self._query_piece(query)
        has_address, headers = bool(self._addresses.fields), self._headers
        known_peer, known_client = self._known_peer, self._known_client
        find_forwarded = header_finder(FORWARDED_FOR)

        def record(events: Submission, sender: Sender, more: Iterable[Submission] = ()) -> None:
            head, pieces = sender.head_text or sender.head.lines, ""
            if has_address:
                pieces, is_proxy = known_peer(sender.connection.peer)
                if is_proxy and (forwarded := b",".join(find_forwarded(head))):
                    pieces = known_client[forwarded]
            for find, known in headers:
                pieces += known[found[-1] if (found := find(head)) else b""]
            if has_clock:
                pieces += f',"{ARRIVED}":{time.time_ns() // 1000}'
            if (meta := events.meta) and RECORD in meta:  # such as a CloudEvent's attribute
                meta = without_record(meta)
            start = meta[:-1] + "," if meta and meta != "{}" else "{"
            events.meta = f'{start}"{RECORD}":{{{(pieces + of_query)[1:]}}}}}'
            if more:  # dead letters, which no rules will see
                meta = redacted(redactor, Submission(b"", [], meta=events.meta)).meta
                more = [replace(letters, meta=meta) for letters in more]
            inlet(events, sender, more)

        return typing.cast(Inlet, record)

    def _query_piece(self, query: str) -> str:
        if not self._parameters:
            return ""
        given = dict(parse_qsl(query, errors="surrogateescape"))
        return "".join(
            read_text(self._texts, field, given.get(name, "").encode(errors="surrogateescape"))
            for field, name in self._parameters.items()
        )


def header_finder(name: bytes) -> Callable[[bytes], list[bytes]]:
    return re.compile(rb"\n(?i:%b):[\t ]*+([^\r]*+)" % re.escape(name)).findall
