"""Segment's tracking API, which is also RudderStack's: a batch of calls, or a single one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from typing import Annotated, Any

import msgspec
from msgspec import Raw
from stringzilla import count

from forebay.config import Settings
from forebay.config.streams import SEGMENT
from forebay.intake.events.checks import (
    check_depth,
    check_repetition,
    decode_value,
    kind_of,
    pack,
)
from forebay.intake.events.fields import (
    ESCAPED_LETTER,
    decode_editable,
    decode_wrapper,
    lacks_no_field,
)
from forebay.intake.events.id_secret import MESSAGE_ID
from forebay.intake.events.refusal import Refusal
from forebay.intake.events.salvage import pack_leniently
from forebay.intake.events.submission import Submission
from forebay.intake.protocols.base import Page, Protocol, Route, Routes
from forebay.intake.protocols.envelope import with_meta
from forebay.rows.members import Key, as_bytes, compact, decode_list, encode_fields

Fields = dict[Any, Raw]

_CALLS = ("track", "identify", "page", "screen", "group", "alias")
_SHARED = ("context", "integrations")  # a batch's, which apply to each of its events
_WRITE_KEYS = ("writeKey", "WriteKey", "writekey", "WRITEKEY")
_NULL = Raw(b"null")
_ABSENT = Raw()


class _Unwanted:
    """A type that no JSON value decodes to."""


class _CommonBatch(msgspec.Struct, rename="camel", forbid_unknown_fields=True, gc=False):
    batch: list[Raw]
    context: Raw = _ABSENT
    write_key: str | msgspec.UnsetType = msgspec.UNSET
    # Short enough to stay under MAX_REPEATED_BYTES.
    sent_at: Annotated[str, msgspec.Meta(max_length=40)] | msgspec.UnsetType = msgspec.UNSET


_message_id = attrgetter(MESSAGE_ID)
_decode_objects = msgspec.json.Decoder(list[dict[str, Raw]]).decode
_decode_common = msgspec.json.Decoder(_CommonBatch).decode


def routes(_: Settings) -> Routes:
    batch = Protocol(
        name="parse_batch",
        parse=parse_batch,
        id_field=MESSAGE_ID,
        secret_in_body=True,
        drops_refused=True,
        has_sent_at=True,
    )
    found: Routes = dict.fromkeys(
        ("/v1/batch", "/v1/b", "/v1/import", "/beacon/v1/batch"), Route(SEGMENT, batch)
    )
    for call in _CALLS:
        single = replace(batch, name=f"parse_{call}", parse=partial(parse_call, call))
        # Segment's browser SDK shortens each to its first letter.
        found[f"/v1/{call}"] = found[f"/v1/{call[0]}"] = Route(SEGMENT, single)
    found["/v1/m"] = Page(lambda *_: {}, ("POST",))  # that SDK's own figures, which are no events
    found["/v1/projects/*/settings"] = Page(_segment_settings)
    found["/sourceConfig"] = Page(_rudderstack_settings)
    return found


def _segment_settings(path: str, own_url: str) -> object:
    """What the browser SDK starts from. Without a host here, it would send to Segment itself."""
    write_key = path.removeprefix("/v1/projects/").removesuffix("/settings")
    scheme, _, host = f"{own_url}/v1".partition("://")
    destination = {"apiKey": write_key, "apiHost": host, "protocol": scheme}
    return {"integrations": {"Segment.io": destination}, "metrics": {"host": host, "sampleRate": 0}}


def _rudderstack_settings(*_: str) -> object:
    """Its browser and mobile SDKs send nothing until they have heard that the source is enabled."""
    off = {"enabled": False}
    source = dict.fromkeys(("id", "name", "workspaceId"), "forebay") | {"writeKey": ""}
    return {
        "source": {
            **source,
            "enabled": True,
            "updatedAt": "2020-01-01T00:00:00.000Z",
            "destinations": [],
            "config": {"statsCollection": {"errors": off, "metrics": off}},
        }
    }


def parse_batch(body: bytes) -> Submission:
    try:
        common = _decode_common(body)
        packed = pack(common.batch)
    except (msgspec.ValidationError, Refusal):
        return _parse_any(body)
    spare = len(body) - len(packed.data)
    context = compact(common.context) if common.context else b"{}"
    if not context.startswith(b"{") or _may_repeat_a_key(body, common, spare):
        return _parse_any(body)
    submission = _complete(packed, {"context": Raw(context)} if context != b"{}" else {})
    submission.token = common.write_key or submission.token
    if common.sent_at is not msgspec.UNSET:
        submission.meta = encode_fields({"sentAt": common.sent_at}).decode()
    return submission


def _may_repeat_a_key(body: bytes, common: _CommonBatch, spare: int) -> bool:
    """The decoder keeps a repeated key's last value. `spare` bytes lie outside the events."""
    ends = body if 2 * spare >= len(body) else body[:spare] + body[-spare:]
    return (
        count(ends, b'"batch"') > 1
        or count(ends, b'"sentAt"') > 1
        or count(ends, b'"writeKey"') > 1
        or (bool(common.context) and count(ends, b'"context"') > 1)
        or (0x5C in ends and bool(ESCAPED_LETTER.search(ends)))
    )


def _parse_any(body: bytes) -> Submission:
    """A batch with more fields, or keys that are repeated or in another letter case."""
    try:
        fields = decode_wrapper(body)
    except msgspec.ValidationError:
        raise _not_an_object(body) from None
    lists: list[Raw] = []
    shared: dict[str, Raw] = {}
    others: dict[Key, Raw] = {}
    token = None
    for key, value in fields.items():
        name = key.name.lower()
        if name == "batch":
            lists.append(value)
        elif name in ("writekey", "token"):
            token = token or _secret(value)
        elif name in _SHARED and name not in shared and kind_of(value) == "an object":
            if (fields_json := compact(value)) != b"{}":
                shared[name] = Raw(fields_json)
        else:
            others[key] = value
    submission = _complete(pack_leniently(_events(lists)), shared)
    submission.token = token or submission.token
    return with_meta(submission, others)


def parse_call(call: str, body: bytes) -> Submission:
    """For /v1/CALL, where the path stands in for a missing `type`."""
    try:
        event = decode_editable(body)
    except msgspec.ValidationError:
        raise _not_an_object(body) from None
    if event.get("type", _NULL) == _NULL:
        event["type"] = Raw(encode_fields(call))
    return _rewritten([event])


def _events(lists: list[Raw]) -> list[Raw]:
    if len(lists) != 1:
        raise _malformed(f'the body has {"more than one" if lists else "no"} "batch" key')
    try:
        return decode_list(lists[0]) if lists[0] != _NULL else []
    except msgspec.ValidationError:
        raise _malformed(f'the body\'s "batch" is {kind_of(lists[0])}, not an array') from None


def _complete(packed: Submission, shared: dict[str, Raw]) -> Submission:
    """Gives the events what they share, and takes their write keys out."""
    if shared:
        shared_json = encode_fields(shared)
        check_repetition(len(shared_json) * len(packed.lengths), "the context")
    try:
        holders = _id_decoder(*shared).decode_lines(packed.data)
    except msgspec.ValidationError:
        events = _decode_each(packed.texts())
        _merge(events, shared)
        return _rewritten(events)
    if shared:
        packed = _extend(packed, shared_json)
    packed.own_ids = as_bytes(map(_message_id, holders))
    return packed


@cache
def _id_decoder(*shared: str) -> msgspec.json.Decoder[Any]:
    """Fails on any event that has to be rewritten, or that might be empty and is to be extended."""
    message_id = (MESSAGE_ID, Raw) if shared else (MESSAGE_ID, Raw, _NULL)
    unwanted = [(name, _Unwanted, None) for name in (*shared, *_WRITE_KEYS)]
    return msgspec.json.Decoder(msgspec.defstruct("Holder", [message_id, *unwanted], gc=False))


def _extend(packed: Submission, fields: bytes) -> Submission:
    """Adds an object's fields to the end of each event, which stays bytes."""
    check_depth(fields)
    data, ending, last = bytearray(packed.data), b"," + fields[1:], -1
    for length in packed.lengths:
        data[last := last + length] = 0  # which no JSON holds
    added = len(ending) - 1
    return Submission(bytes(data).replace(b"\0", ending), [size + added for size in packed.lengths])


def _merge(events: list[Fields], shared: dict[str, Raw]) -> None:
    for name, common_json in shared.items():
        common = decode_editable(common_json)
        owners = []
        for event in events:
            if (own := event.get(name, _NULL)) == _NULL:
                event[name] = common_json
            elif kind_of(own) == "an object":
                owners.append(event)
        for event, fields in zip(owners, _decode_each([e[name] for e in owners]), strict=True):
            event[name] = Raw(encode_fields(common | fields))


def _decode_each(objects: Sequence[bytes | Raw]) -> list[Fields]:
    """As `decode_editable`, in one call unless a key may be repeated."""
    decoded = _decode_objects(array := b"[%b]" % b",".join(objects))
    if lacks_no_field(encode_fields(decoded), array):
        return decoded
    return list(map(decode_editable, objects))


def _rewritten(events: list[Fields]) -> Submission:
    keys = [event.pop(name) for name in _WRITE_KEYS for event in events if name in event]
    packed = pack(list(map(Raw, map(encode_fields, events))))
    packed.token = next(filter(None, map(_secret, keys)), None)
    packed.own_ids = [bytes(event.get(MESSAGE_ID, _NULL)) for event in events]
    return packed


def _secret(value: Raw) -> str | None:
    return msgspec.json.decode(value, type=str) if kind_of(value) == "a string" else None


def _not_an_object(body: bytes) -> Refusal:
    return _malformed(f"the body is {kind_of(decode_value(body))}, not an object")


def _malformed(message: str) -> Refusal:
    return Refusal("bad_segment", message)
