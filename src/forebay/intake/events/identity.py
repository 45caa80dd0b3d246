"""What makes a retry the same event: a key of 16 bytes, the same on every collector.

A wrong match loses an event and a missed one only repeats it, so whatever is doubtful is no id.
The hashes are cryptographic, or one token's holder could forge the keys of another's events.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from hashlib import blake2b, shake_128
from operator import attrgetter

import msgspec
from msgspec import Raw
from stringzilla import contains
from xxhash import xxh3_128_digest

from forebay.config import Settings
from forebay.config.streams import split_path
from forebay.config.values import as_list
from forebay.intake.events.checks import split_events
from forebay.intake.events.id_secret import hiding_secret, is_redacted
from forebay.intake.events.submission import Submission
from forebay.rows.members import as_bytes, compact, decode_list
from forebay.rows.redact import REDACTED, SPECVERSION, Redactor
from forebay.spool.frames import KEY_BYTES, NO_KEY

_OPEN_BRACE, _OPEN_BRACKET, _BACKSLASH = b"{[\\"  # `in` finds a number much sooner than bytes
_MISSING = Raw(b"null")
_REPLACEMENT, _REDACTED = "\ufffd".encode(), REDACTED.encode()


def _as_strings(*words: str) -> set[bytes]:
    cases = (str, str.lower, str.upper, str.title)
    return {msgspec.json.encode(case(word)) for word in words for case in cases}


def _uuids(*digits: str) -> list[str]:
    dashed = ["-".join(digit * size for size in (8, 4, 4, 4, 12)) for digit in digits]
    return [form for uuid in dashed for form in (uuid, f"{{{uuid}}}", uuid.replace("-", ""))]


# What programs write for a value that they don't have, and what mending leaves of NaN.
_NO_IDS = frozenset(
    {b"null", b"{}", b"[]"}
    | _as_strings("", " ", "null", "(null)", "<null>", "nil", "<nil>", "none", "undefined")
    | _as_strings("\\N", "NaT", "<NA>", "\t", "\n", "\r\n", *(" " * size for size in range(2, 41)))
    | _as_strings("NaN", "Infinity", "-Infinity", "unknown", "n/a", "-", "{}", "[]", "[redacted]")
    | _as_strings("(none)", "<none>", "<undefined>")
    | _as_strings("[object Object]", "00000000-0000-4000-8000-000000000000", *_uuids("0", "f"))
    | _as_strings(*("0" * size for size in (16, 24, 26, 27)))  # a span, ObjectId, ULID or KSUID
)
# What a field holds that was never set, though it may also be a counter's first value.
_ZERO_VALUES = frozenset(
    {b"0", b"0.0", b"-0", b"-0.0", b"-1", b"false", b"true"}
    | _as_strings("0.0", "-1", "false", "true", *("0" * size for size in range(1, 41)))
)
_DOUBTFUL = _NO_IDS | _ZERO_VALUES


def is_placeholder(value: bytes) -> bool:
    """Takes JSON text."""
    return value in _NO_IDS


class IdFields:
    """The fields that identify a stream's events, each a path such as `order.id`."""

    _no_ids = _NO_IDS

    def __init__(
        self, paths: Sequence[str], secret: str | None = None, content_secret: str | None = None
    ) -> None:
        """The secrets are for hashing these fields, and for hashing a whole event."""
        self._paths = list(paths)
        self._key, self._content_key = _hash_key(secret), _hash_key(content_secret)
        self._readers = [_reader(*split_path(path)) for path in paths]
        self._hashes: dict[tuple[str, str | None], blake2b] = {}

    def read(self, submission: Submission) -> list[list[bytes]]:
        """For each field, its JSON text in each event."""
        return [read(submission.data) for read in self._readers]

    def identify(self, submission: Submission) -> None:
        """Gives a key to each event that has none yet and has all of the fields.

        The submission's stream and source must be set.
        """
        scope = submission.stream, submission.source
        if not (salted := self._hashes.get(scope)):
            salt = blake2b(msgspec.json.encode([*scope, self._paths]), digest_size=16).digest()
            salted = self._hashes[scope] = blake2b(digest_size=KEY_BYTES, salt=salt, key=self._key)
        columns = list(map(_normalized, self.read(submission)))
        # JSON values with commas between them can be split in one way only.
        ids = columns[0] if len(columns) == 1 else map(b",".join, zip(*columns, strict=True))
        keys, new_hasher = [], salted.copy  # much quicker than the constructor
        for text in ids:
            hasher = new_hasher()
            hasher.update(text)
            keys.append(hasher.digest())
        if not all(map(_DOUBTFUL.isdisjoint, columns)):
            self._add_content(submission, columns, keys)
            for column in columns:
                pairs = zip(column, keys, strict=True)
                keys = [NO_KEY if value in self._no_ids else key for value, key in pairs]
            if keys.count(NO_KEY) == len(keys):
                return
        fill_keys(submission, b"".join(keys))

    def _add_content(
        self, submission: Submission, columns: list[list[bytes]], keys: list[bytes]
    ) -> None:
        """An id of zero may be real or unset, so it matches only an event that is equal in all."""
        if any(map(_ZERO_VALUES.isdisjoint, columns)):
            return
        events = split_events(submission.data)
        for index, values in enumerate(zip(*columns, strict=True)):
            if _ZERO_VALUES.issuperset(values):
                event = self._content_key + compact(events[index])
                keys[index] = blake2b(event, key=keys[index], digest_size=KEY_BYTES).digest()


class _ProtocolIds(IdFields):
    """An id that an SDK makes up is never a counter."""

    _no_ids = _DOUBTFUL

    def read(self, submission: Submission) -> list[list[bytes]]:
        if not (values := submission.own_ids):
            return super().read(submission)
        step = len(self._paths)
        return [values[first::step] for first in range(step)]


class _ProtocolNames(_ProtocolIds):
    """Of several fields, one may well be a counter."""

    _no_ids = _NO_IDS


class _MayEcho(IdFields):
    """Fields that are not redacted, except where a CloudEvent repeats a redacted value in them."""

    def __init__(self, paths: Sequence[str], secret: str | None, redactor: Redactor) -> None:
        super().__init__(paths, None, secret)
        self._redactor = redactor

    def read(self, submission: Submission) -> list[list[bytes]]:
        columns = super().read(submission)
        if not contains(submission.data, SPECVERSION):
            return columns
        left = b"".join(self._redactor.redact_each(split_events(submission.data)))
        return [
            list(map(self._hidden, _normalized(sent), _normalized(read(left))))
            for sent, read in zip(columns, self._readers, strict=True)
        ]

    def _hidden(self, sent: bytes, left: bytes) -> bytes:
        if sent == left or sent in _DOUBTFUL:
            return sent
        return msgspec.json.encode(blake2b(sent, key=self._content_key).hexdigest())


def stream_ids(settings: Settings, stream: str) -> IdFields | None:
    """By the stream's `id_field`, if it has one."""
    paths = as_list(settings.streams[stream].id_field)
    if not paths:
        return None
    declared = settings.streams[stream]
    if declared.hidden and not any(is_redacted(declared, path) for path in paths):
        return _MayEcho(paths, hiding_secret(settings, stream), Redactor(declared.hidden))
    return _configured(IdFields, paths, settings, stream)


def protocol_ids(
    settings: Settings, stream: str, path: str | tuple[str, ...] | None
) -> IdFields | None:
    """By a protocol's own field or fields, if it has any."""
    if isinstance(path, tuple):
        return _configured(_ProtocolNames, list(path), settings, stream)
    return _configured(_ProtocolIds, [path], settings, stream) if path else None


def _configured(kind: type[IdFields], paths: list[str], settings: Settings, name: str) -> IdFields:
    secret = hiding_secret(settings, name)
    redacted = any(is_redacted(settings.streams[name], path) for path in paths)
    return kind(paths, secret if redacted else None, secret)


def identify_by_request(
    submission: Submission, key: bytes, shape: str, body: bytes, secret: str | None = None
) -> None:
    """Gives each event that has no key yet one made of an Idempotency-Key, the body and its index.

    `shape` says how the body was read, for another reading finds other events in it.
    """
    scope = [submission.stream, submission.source, shape, key, xxh3_128_digest(body)]
    size = KEY_BYTES * len(submission.lengths)
    fill_keys(submission, shake_128(_hash_key(secret) + msgspec.json.encode(scope)).digest(size))


@lru_cache
def _hash_key(secret: str | None) -> bytes:
    return blake2b(secret.encode(errors="surrogateescape")).digest() if secret else b""


def fill_keys(submission: Submission, keys: bytes) -> None:
    """Each event that has no key gets its one of these."""
    if not (earlier := submission.keys):
        submission.keys = keys
    elif NO_KEY in earlier:
        places = (slice(start, start + KEY_BYTES) for start in range(0, len(keys), KEY_BYTES))
        submission.keys = b"".join(
            keys[at] if earlier[at] == NO_KEY else earlier[at] for at in places
        )


@cache
def _reader(name: str, *rest: str) -> Callable[[bytes], list[bytes]]:
    """Makes a function from events, back to back, to the JSON text that each has at a path."""
    holder = msgspec.defstruct(
        "Holder", [("value", Raw, _MISSING)], rename={"value": name}, gc=False
    )
    decode = msgspec.json.Decoder(holder).decode_lines
    value_of = attrgetter("value")
    read_rest = _reader(*rest) if rest else None

    def read(objects: bytes) -> list[bytes]:
        values = as_bytes(map(value_of, decode(objects)))
        if not read_rest:
            return values
        return read_rest(b"".join([value if value[:1] == b"{" else b"{}" for value in values]))

    return read


def _normalized(values: list[bytes]) -> list[bytes]:
    """One spelling for each value, since a retry may come through another JSON encoder."""
    text = b",".join(values)
    if _OPEN_BRACE in text or _OPEN_BRACKET in text:
        values = as_bytes(decode_list(compact(b"[%b]" % text)))
        # A route's target may meet an attribute in which a redacted value was replaced.
        values = [b"null" if _REDACTED in value else value for value in values]
    if _BACKSLASH in text or not text.isascii():
        # Numbers keep their digits: as floats, different ones could become equal.
        values = [
            msgspec.json.encode(msgspec.json.decode(value)) if value[:1] == b'"' else value
            for value in values
        ]
        return [
            b"null" if _REPLACEMENT in value or b"\\ufffd" in value else value for value in values
        ]
    return values
