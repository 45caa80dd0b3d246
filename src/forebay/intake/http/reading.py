"""From a body to events that have their source and ids, and no secret. It only computes."""

import typing
from dataclasses import dataclass, field
from functools import partial

from msgspec import DecodeError
from stringzilla import contains

from forebay.intake.auth.scrubber import Scrubber
from forebay.intake.auth.tokens import Tokens
from forebay.intake.events.identity import IdFields, identify_by_request
from forebay.intake.events.salvage import parse_json_leniently, set_aside
from forebay.intake.events.submission import Submission
from forebay.intake.events.text import parse_json
from forebay.intake.protocols.base import Headers, Protocol
from forebay.intake.rules.redact import redacted
from forebay.rows.redact import Redactor


class RequestHeaders(typing.Protocol):
    idempotency_key: bytes | None
    headers: Headers  # those that its protocol wants


@dataclass(slots=True, kw_only=True)
class BodyReader:
    protocol: Protocol
    stream: str
    charset: str | None
    tokens: Tokens
    head_secrets: list[str]
    body_has_token: bool  # the head has none that is known, and the body may
    scrubbers: list[Scrubber]  # for the head's secrets
    id_fields: list[IdFields]  # the first that an event has is its identity
    id_secret: str | None  # a plain hash of the body would confirm a guess at a redacted value
    redactor: Redactor | None
    is_import: bool = False
    is_routed: bool = False
    _admitted: dict[str | None, tuple[str | None, list[Scrubber]]] = field(default_factory=dict)

    def read(self, body: bytes, source: str | None, head: RequestHeaders) -> Submission:
        """`source` is who sent it, unless the body has the token."""
        protocol, scrubbers = self.protocol, self.scrubbers
        try:
            if (body.isascii() and not self.charset) or protocol.binary:
                submission = protocol.parse(body)
            else:
                submission = self._parse_with_mending(body)
        except (DecodeError, RecursionError):
            submission = self._parse_with_mending(body)
        if self.body_has_token:
            try:
                source, scrubbers = self._admitted[submission.token]
            except KeyError:
                source, scrubbers = self._admit(submission.token)
        elif submission.token:
            scrubbers = self._scrubbers_with(submission.token)
        submission.stream = self.stream
        submission.source = source
        if protocol.annotate:
            protocol.annotate(head.headers, submission)
        if self.id_fields and submission.lengths:
            submission.imported = self.is_import
            for fields in self.id_fields:
                fields.identify(submission)
        if self.is_routed:  # a target may give ids too
            submission.imported = self.is_import
            submission.own_keys = submission.keys if head.idempotency_key else None
        if head.idempotency_key:
            submission.imported = self.is_import
            shape = f"{protocol.name} {self.charset}"
            identify_by_request(submission, head.idempotency_key, shape, body, self.id_secret)
        for scrubber in scrubbers:
            core, data, meta = scrubber.core, submission.data, submission.meta
            # Most requests needn't pay for the call.
            if (
                contains(data, core)
                or 0x5C in data
                or (meta and (core in meta or "\\" in meta))
                or core in (submission.version or "")
            ):
                scrubber.scrub(submission)
            if protocol.binary and contains(body, core):
                scrubber.scrub_bytes(submission)
        return submission

    def set_aside(self, submission: Submission) -> tuple[Submission, ...]:
        """The events that could be read, and then dead letters if any could not."""
        if not self.protocol.drops_refused:
            return (submission,)
        return set_aside(submission, partial(redacted, self.redactor) if self.redactor else None)

    def _parse_with_mending(self, body: bytes) -> Submission:
        parse = parse_json_leniently if self.protocol.drops_refused else parse_json
        return parse(self.protocol.parse, body, self.charset)

    def _admit(self, token: str | None) -> tuple[str | None, list[Scrubber]]:
        secrets = [token, *self.head_secrets] if token else self.head_secrets
        admitted = self.tokens.admit(secrets, self.stream), self._scrubbers_with(token)
        self._admitted[token] = admitted  # only known secrets get this far
        return admitted

    def _scrubbers_with(self, token: str | None) -> list[Scrubber]:
        own = self.tokens.scrubbers.get(token or "")
        return [*self.scrubbers, own] if own and own not in self.scrubbers else self.scrubbers
