"""An OTLP request as events: one for each log record, span or point of a metric.

Each has its resource and scope, and ordinary JSON in place of OTLP's tagged values.
"""

import io
from collections.abc import Callable, Sequence
from itertools import chain, compress, islice, repeat
from operator import mul, sub
from typing import Any

import msgspec
from msgspec import Raw

from forebay.intake.events.checks import check_count, check_repetition, split_events
from forebay.intake.events.refusal import Refusal
from forebay.intake.events.salvage import pack_leniently
from forebay.intake.events.submission import Submission
from forebay.intake.protocols.otlp.messages import Column, Lists, Messages, shown
from forebay.intake.protocols.otlp.signals import ENTITY, METRIC, METRIC_KINDS, SPAN, Signal

MAX_PARTS = 200_000  # scopes and resources: each takes some work, but only two bytes
_MOST_KNOWN, _MOST_KNOWN_BYTES = 512, 2048

_known: dict[tuple[object, bytes, str], Raw] = {}  # the JSON of resources and scopes
_encode = msgspec.json.Encoder().encode
_encode_lines = msgspec.json.Encoder().encode_lines


class _Scope(msgspec.Struct, omit_defaults=True, gc=False):
    name: str = ""
    version: str = ""
    attributes: dict[str, object] = {}
    schema_url: str = ""
    dropped_attributes_count: int = 0


def to_submission(
    signal: Signal,
    request: Any,
    encoding: type[Messages],
    stand_ins: Sequence[Raw],
    read_records: Callable[[Lists, int], Messages] | None = None,
) -> Submission:
    """`read_records` is a quicker kind of `Messages`, for values that can't nest too deep."""
    lists, given = _records(signal, request, encoding, len(stand_ins))
    records = (read_records or encoding)(lambda: lists, sum(map(len, lists)))
    if signal.record is METRIC:
        events = _points(records, given, len(stand_ins))
    else:
        events = shown(signal.record, records, given)
    lines = _encode_lines(events)
    if read_records and not stand_ins:
        lengths = map(sub, map(len, io.BytesIO(lines).readlines()), repeat(1))
        submission = Submission(lines.replace(b"\n", b""), [*lengths])
    else:
        texts: list[Any] = lines.splitlines()
        submission = pack_leniently([*texts, *stand_ins])
    if signal.record is SPAN:
        submission.own_ids = _identities(events) + [b"null"] * len(stand_ins)
    return submission


def malformed(signal: Signal, cause: object) -> Refusal:
    return Refusal("bad_otlp", f"the body is not an OTLP {signal.name} request: {cause}")


def count_parts(parts: int, more: Sequence[Any]) -> int:
    if (parts := parts + len(more)) > MAX_PARTS:
        message = f"the request is over the limit of {MAX_PARTS:,} scopes and resources"
        raise Refusal("too_large", message)
    return parts


def _records(
    signal: Signal, request: Any, encoding: type[Messages], count: int
) -> tuple[list[Sequence[Any]], dict[str, list[Any]]]:
    """Each scope's records, and for each record its resource and scope."""
    to_resources, to_scopes, to_records = signal.lists
    lists, resources, scopes = [], [], []
    of_resources = getattr(request, to_resources)
    parts, repeated_bytes = count_parts(0, of_resources), 0
    for of_resource in of_resources[:]:
        resource = _as_json(_resource, of_resource.resource, of_resource.schema_url, encoding)
        parts = count_parts(parts, of_scopes := getattr(of_resource, to_scopes))
        for of_scope in of_scopes[:]:
            if size := len(records := getattr(of_scope, to_records)):
                scope = _as_json(_scope, of_scope.scope, of_scope.schema_url, encoding)
                check_count(count := count + size)
                if signal.record is not METRIC:  # where it depends on the points
                    repeated_bytes += size * (len(resource) + len(scope))
                    check_repetition(repeated_bytes, "the resource and scope")
                lists.append(records)
                resources += [resource] * size
                scopes += [scope] * size
    return lists, {"resource": resources, "scope": scopes}


def _as_json(show: Callable[..., object], about: Any, url: str, encoding: type[Messages]) -> Raw:
    """A sender repeats its resource and its scopes in each request."""
    sent = encoding.serialized(about)
    if sent is None or len(sent) + len(url) > _MOST_KNOWN_BYTES:
        return Raw(_encode(show(about, url, encoding)))
    if not (text := _known.get(key := (show, sent, url))):
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        text = _known[key] = Raw(_encode(show(about, url, encoding)))
    return text


def _resource(about: Any, schema_url: str, encoding: type[Messages]) -> dict[str, object]:
    fields = encoding.as_dict(about.attributes)
    notes = {"schema_url": schema_url, "dropped_attributes_count": about.dropped_attributes_count}
    if entities := about.entity_refs:
        notes["entity_refs"] = shown(ENTITY, encoding(lambda: [entities], len(entities)))
    for name, note in notes.items():
        if not note:
            continue
        displaced = note
        while name in fields:  # an attribute of that name gives way
            fields[name], displaced, name = displaced, fields[name], f"attributes.{name}"
        fields[name] = displaced
    return fields


def _scope(about: Any, schema_url: str, encoding: type[Messages]) -> _Scope:
    attributes, dropped = encoding.as_dict(about.attributes), about.dropped_attributes_count
    return _Scope(about.name, about.version, attributes, schema_url, dropped)


def _points(metrics: Messages, origin: dict[str, list[Any]], count: int) -> list[Any]:
    """One kind after another. Each point repeats the fields of its metric."""
    shared = {
        name: [*islice(metrics.field(name), metrics.count)]
        for name in ("name", "unit", "description")
    }
    metadata = islice(metrics.attributes("metadata"), metrics.count)
    shared["metadata"] = [pairs or None for pairs in metadata]
    own_bytes = map(len, split_events(_encode_lines([*zip(*shared.values(), strict=True)])))
    origin_bytes = (map(len, column) for column in origin.values())
    sizes = [*map(sum, zip(own_bytes, *origin_bytes, strict=True))]
    events, repeated_bytes = [], 0
    for kind, field in METRIC_KINDS.items():
        of_kind = metrics.one(kind)
        if not (found := of_kind.many("data_points")):
            continue
        points, counts = found
        check_count(count := count + points.count)
        repeated_bytes += sum(map(mul, sizes, counts))
        check_repetition(repeated_bytes, "the resource, scope and metric")
        *names, _ = fields = field.of.fields
        columns = {**origin, **shared, **{name: of_kind.field(name) for name in names}}
        given = {name: _spread(column, counts) for name, column in columns.items()}
        events += shown(fields["data_points"].of, points, given | {"type": repeat(kind)})
    return events


def _spread(column: Column, counts: list[int]) -> Column:
    return chain.from_iterable(map(repeat, compress(column, counts), filter(None, counts)))


def _identities(spans: list[Any]) -> list[bytes]:
    """Ids alone are not enough: in Zipkin a call's client and server share them, and some SDKs
    report a long span before its end too. An id of zeros, in hex or base64, is none.
    """
    identities = [
        f"{span.trace_id} {span.span_id} {span.kind} {span.end_time_unix_nano}"
        if span.trace_id.strip("0A=") and span.span_id.strip("0A=")
        else None
        for span in spans
    ]
    return _encode_lines(identities).splitlines()
