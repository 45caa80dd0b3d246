"""Reads a request's fields with no Python object for each message.

Those objects cost more than all the rest. But protobuf merges the occurrences of a message that is
declared once, and joins their repeated fields. So under a schema in which each message comes once
and its texts are repeated, the library hands over whole columns.

A column lines up only if no message has its field twice or lacks it. The library's own
serialization has none twice, and counting shows whether one is lacking. Then that field is read
from the messages one by one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice, repeat
from operator import itemgetter
from typing import Any

import msgspec
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as _Field
from google.protobuf.message import Error
from opentelemetry.proto.common.v1.common_pb2 import AnyValue

from forebay.intake.protocols.otlp.descriptors import REQUESTS, altered, retype
from forebay.intake.protocols.otlp.messages import (
    Column,
    Lists,
    Messages,
    as_list,
    plain_double,
    plain_doubles,
)
from forebay.intake.protocols.otlp.signals import METRIC, Signal

_FEWEST_RECORDS = 12  # for which the setting up pays
_FEWEST_ALIKE = 24
_MOST_KEY_BYTES = 4096  # of one message, as its keys are remembered
_TEXTS = (_Field.TYPE_STRING, _Field.TYPE_BYTES)
_WIRE_TYPES: dict[int, int] = {_Field.TYPE_DOUBLE: 1, _Field.TYPE_MESSAGE: 2}
_WIRE_TYPES |= dict.fromkeys(_TEXTS, 2)
# An AnyValue's first byte says which field it has.
_TAGS = {
    field.number: field.number << 3 | _WIRE_TYPES.get(field.type, 0)
    for field in AnyValue.DESCRIPTOR.fields
}
_first_byte = itemgetter(0)


class Decoded(Messages):
    """The library's own messages."""

    @staticmethod
    def plain(value: Any) -> object:
        if (kind := value.WhichOneof("value")) is None:
            return None
        held = getattr(value, kind)
        return _CONVERTERS[kind](held) if kind in _CONVERTERS else held

    @staticmethod
    def serialized(message: Any) -> bytes:
        sent: bytes = message.SerializeToString()
        return sent

    def ids(self, name: str) -> Column:
        return map(bytes.hex, self.field(name))

    def optional(self, name: str) -> Column:
        pairs = zip(self.each(name), self.objects, strict=True)
        return [number if number or one.HasField(name) else None for number, one in pairs]


_CONVERTERS: dict[str, Callable[[Any], object]] = {
    "double_value": plain_double,
    "array_value": lambda array: [*map(Decoded.plain, array.values[:])],
    "kvlist_value": lambda pairs: Decoded.as_dict(pairs.values),
}


class _Merged(Decoded):
    """The same messages, and beside them what they merge to."""

    def __init__(self, lists: Lists, count: int, merged: Any) -> None:
        super().__init__(lists, count)
        self._merged = merged

    def field(self, name: str) -> Column:
        if isinstance(column := getattr(self._merged, name), int | float):
            return self.each(name) if self._merged.HasField(name) else repeat(column)
        if len(column) == self.count:
            return as_list(column)
        return self.each(name) if column else repeat("")

    def fields(self, names: Sequence[str]) -> Iterator[Column]:
        return map(self.field, names)

    def ids(self, name: str) -> Column:
        return super().ids(name) if getattr(self._merged, name) else repeat("")

    def optional(self, name: str) -> Column:
        return super().optional(name) if self._merged.HasField(name) else repeat(None)

    def values(self, name: str) -> Column:
        if not (serialized := getattr(self._merged, name)[:]):
            return repeat(None)
        if len(serialized) < self.count:
            serialized = [value.SerializeToString() for value in self.each(name)]
        return _plain_values(serialized) or super().values(name)

    def attributes(self, name: str) -> Column:
        if not self._merged.HasField(name):
            return repeat({})
        counts = [*map(len, self.each(name))]
        merged = getattr(self._merged, name)
        if len(merged.key) == len(serialized := merged.value[:]) == sum(counts):
            if structs := _as_structs(merged, serialized, counts):
                return structs
            if values := _plain_values(serialized):
                pairs = zip(merged.key[:], values, strict=False)
                return map(dict, map(islice, repeat(pairs), counts))
        return super().attributes(name)

    def many(self, name: str) -> tuple[Messages, list[int]] | None:
        return super().many(name) if self._merged.HasField(name) else None

    def _inner(self, name: str, lists: Lists, count: int) -> Messages:
        return _Merged(lists, count, getattr(self._merged, name))


def merged_records(signal: Signal, request: Any, lists: Lists, count: int) -> Messages:
    if count < _FEWEST_RECORDS and signal.record is not METRIC:  # which has any number of points
        return Decoded(lists, count)
    merged = _MERGED_REQUESTS[signal.name].FromString(request.SerializeToString())
    for name in signal.lists:
        merged = getattr(merged, name)
    return _Merged(lists, count, merged)


def _merge(message: Any) -> None:
    """A number stays single, and tells only whether any message has it. As a list it would take
    a field of the wrong wire type for packed numbers.
    """
    message.ClearField("oneof_decl")
    for field in message.field:
        field.ClearField("oneof_index")
        if field.type_name.endswith(".AnyValue"):
            retype(field, field.TYPE_BYTES)
        elif field.type == field.TYPE_ENUM:  # which would leave out a number that has no name
            retype(field, field.TYPE_INT32)
        if field.type in _TEXTS:
            field.label = field.LABEL_REPEATED
        elif field.type == field.TYPE_MESSAGE:
            field.label = field.LABEL_OPTIONAL


def _merge_values(message: Any) -> None:
    """Under this schema, AnyValues one after another are a `Values`, with a list for each kind."""
    if message.name == "AnyValue":
        values = message.nested_type.add(name="Values", field=message.field)
        for field in values.field:
            field.label = field.LABEL_REPEATED
            field.ClearField("oneof_index")


_merged_class = altered(_merge)
_MERGED_REQUESTS = {name: _merged_class(of.DESCRIPTOR.full_name) for name, of in REQUESTS.items()}
_Values = altered(_merge_values)(f"{AnyValue.DESCRIPTOR.full_name}.Values")


def _as_structs(attributes: Any, serialized: list[bytes], counts: list[int]) -> Column | None:
    """If all messages have the same keys. Then no key needs an object, nor a message a dict."""
    size, count = counts[0], len(counts)
    if count < _FEWEST_ALIKE or counts.count(size) < count:
        return None
    attributes.ClearField("value")
    own = type(attributes)(key=(keys := attributes.key[:size])).SerializeToString()
    if len(own) > _MOST_KEY_BYTES or own * count != attributes.SerializeToString():
        return None
    if not (struct := _struct(*keys)):
        return None
    columns: list[Any] = [_plain_values(serialized[place::size]) for place in range(size)]
    return map(struct, *columns) if all(columns) else None


@lru_cache(maxsize=256)
def _struct(*keys: str) -> Any:
    names = {f"_{place}": key for place, key in enumerate(keys)}
    try:
        return msgspec.defstruct("Attributes", names, rename=names, gc=False)
    except ValueError:  # a key comes twice, or would need an escape
        return None


def _plain_values(serialized: list[bytes]) -> Iterable[object] | None:
    """Takes AnyValues. Each is the next one in the column of its kind.

    None if they have a field that OTLP doesn't.
    """
    try:
        merged = _Values.FromString(b"".join(serialized))
    except Error:
        return None
    if len(merged.string_value) == len(serialized):
        strings: list[object] = merged.string_value[:]
        return strings
    try:
        tags, empty = bytes(map(_first_byte, serialized)), 0
    except IndexError:
        tags, empty = bytes(value[0] if value else 0 for value in serialized), serialized.count(b"")
    columns: dict[int, Iterator[object]] = {0: repeat(None)}
    unexplained = len(tags) - empty
    for field, column in merged.ListFields():
        if len(column := column[:]) != tags.count(tag := _TAGS[field.number]):
            return None
        unexplained -= len(column)
        if field.type == field.TYPE_DOUBLE:
            column = plain_doubles(column)
        elif field.type == field.TYPE_MESSAGE:
            column = map(_CONVERTERS[field.name], column)
        columns[tag] = iter(column)
    if unexplained:
        return None
    if len(columns) == 2 and not empty:
        return columns[tags[0]]
    return map(next, map(columns.__getitem__, tags))
