"""Turns many messages of one type into the objects that events show, a field at a time.

That leaves the loops to C. The two encodings decode to objects with the same attribute names, and
each has a subclass of `Messages` for what differs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import islice, repeat
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import msgspec

from forebay.intake.protocols.otlp.signals import Field, Message

Column = Iterable[Any]  # a value for each message. One that is all the same may have no end.
Lists = Callable[[], Iterable[Sequence[Any]]]
Reader = Callable[["Messages"], Column]

_FEW = 16

# Much quicker than iterating over one of protobuf's containers.
as_list: Callable[[Any], list[Any]] = itemgetter(slice(None))


class Messages(ABC):
    def __init__(self, lists: Lists, count: int) -> None:
        """`lists` gives the messages, and is called only if they are needed one by one."""
        self.count = count
        self._lists = lists
        self._objects: list[Any] | None = None

    @property
    def objects(self) -> list[Any]:
        if self._objects is None:
            self._objects = []
            for some in self._lists():
                self._objects += some[:]
        return self._objects

    @staticmethod
    @abstractmethod
    def plain(value: Any) -> object:
        """What an AnyValue holds."""

    @staticmethod
    def serialized(message: Any) -> bytes | None:
        """What tells it from any other, if that is cheap to have."""
        return None

    @abstractmethod
    def ids(self, name: str) -> Column: ...

    @abstractmethod
    def optional(self, name: str) -> Column:
        """None where the field is not set."""

    @classmethod
    def as_dict(cls, pairs: Sequence[Any]) -> dict[str, object]:
        """The two usual kinds of value take no call."""
        found = {}
        for pair in pairs[:]:
            value = pair.value
            found[pair.key] = value.string_value or value.int_value or cls.plain(value)
        return found

    def each(self, name: str) -> Iterator[Any]:
        """A field of any kind, as the objects have it."""
        return map(attrgetter(name), self._objects or self.objects)

    def field(self, name: str) -> Column:
        """A text or a number."""
        return self.each(name)

    def fields(self, names: Sequence[str]) -> Iterator[Column]:
        """A `field` for each name. For few messages, setting those up is most of the work."""
        if len(names) > 1 and 0 < self.count <= _FEW:
            return zip(*map(attrgetter(*names), self.objects), strict=False)
        return map(self.field, names)

    def values(self, name: str) -> Column:
        return [value.string_value or self.plain(value) for value in self.each(name)]

    def attributes(self, name: str) -> Column:
        return map(self.as_dict, self.each(name))

    def one(self, name: str) -> "Messages":
        return self._inner(name, lambda: [[*self.each(name)]], self.count)

    def many(self, name: str) -> "tuple[Messages, list[int]] | None":
        """The messages in a repeated field, if there are any, and how many each of these has."""
        lists = [*self.each(name)]
        count = sum(counts := [*map(len, lists)])
        return (self._inner(name, lambda: filter(None, lists), count), counts) if count else None

    def _inner(self, name: str, lists: Lists, count: int) -> "Messages":
        return type(self)(lists, count)


def shown(message: Message, messages: Messages, given: Mapping[str, Column] = {}) -> list[Any]:
    """Objects for msgspec to encode."""
    struct, scalars, others = _plan(message)
    columns = [*messages.fields(scalars)]
    for place, name, read in others:
        columns.insert(place, read(messages) if read else given[name])
    return [*islice(map(struct, *columns), messages.count)]


def plain_double(number: float) -> float | str:
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def plain_doubles(numbers: list[Any]) -> list[Any]:
    """They may be None."""
    if math.isfinite(sum(filter(None, numbers))):
        return numbers
    return [number and plain_double(number) for number in numbers]


@cache
def _plan(message: Message) -> tuple[Any, list[str], list[tuple[int, str, Reader | None]]]:
    """Its struct, the names of its scalars, and each other field with its place among all."""
    fields = message.fields.items()
    defaults = [(name, Any, field.empty) for name, field in fields]
    scalars = [name for name, field in fields if field.form == "scalar"]
    others = [
        (place, name, _reader(name, field))
        for place, (name, field) in enumerate(fields)
        if name not in scalars
    ]
    return msgspec.defstruct("Shown", defaults, omit_defaults=True, gc=False), scalars, others


def _reader(name: str, field: Field) -> Reader | None:
    match field.form:
        case "given" | "scalar":
            return None
        case "id":
            return methodcaller("ids", name)
        case "value":
            return methodcaller("values", name)
        case "attributes":
            return methodcaller("attributes", name)
        case "double":
            return lambda messages: _doubles(messages, messages.field(name))
        case "optional_double":
            return lambda messages: _doubles(messages, messages.optional(name))
        case "number":
            return _numbers
        case "scalars":
            return lambda messages: map(as_list, messages.each(name))
        case "doubles":
            return lambda messages: map(plain_doubles, map(as_list, messages.each(name)))
        case "message":
            return lambda messages: shown(field.of, messages.one(name))
        case "messages":
            return partial(_many, name, field.of)


def _doubles(messages: Messages, column: Column) -> Column:
    return plain_doubles([*islice(column, messages.count)])


def _numbers(messages: Messages) -> Column:
    doubles = _doubles(messages, messages.optional("as_double"))
    pairs = zip(doubles, messages.optional("as_int"), strict=False)
    return [double if whole is None else whole for double, whole in pairs]


def _many(name: str, message: Message, messages: Messages) -> Column:
    if not (found := messages.many(name)):
        return repeat(())
    inner, counts = found
    return map(tuple, map(islice, repeat(iter(shown(message, inner))), counts))
