"""Replaces the values at a stream's `redact` paths. Every other key and digit stays as it was."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

import msgspec
from msgspec import Raw
from stringzilla import contains

from forebay.config.request import path_in_meta
from forebay.errors import BadSettings
from forebay.rows.echoes import REDACTED as REDACTED
from forebay.rows.echoes import without_echoes
from forebay.rows.members import (
    compact,
    decode_all_values,
    decode_last_values,
    decode_list,
    encode_fields,
)
from forebay.rows.redact_shape import Shape

CLOUDEVENT_ATTRIBUTES = ("specversion", "id", "source", "type")  # those that each one has
SPECVERSION = b'"specversion"'  # only JSON that has this can hold one
CLOUDEVENT_DATA = "data."  # where a structured one has what binary mode sends as the body

_META = "meta."
_REDACTED_JSON = Raw(msgspec.json.encode(REDACTED))
_OPEN_BRACE, _OPEN_BRACKET = b"{["
_CACHED_SHAPES = 256
_CACHED_OBJECT_BYTES = 4096
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 3, 128  # events
_MOST_BYTES_AT_ONCE = 2**20  # decoded, they take many times as much

_decode_objects = msgspec.json.Decoder(list[dict[str, Raw]]).decode
_decode_pairs = json.JSONDecoder(object_pairs_hook=tuple, parse_int=str, parse_float=str).decode


def is_cloudevent(value: object) -> bool:
    """Takes decoded JSON. An object may be a tuple of pairs."""
    return isinstance(value, dict | tuple) and dict(value).keys() >= {*CLOUDEVENT_ATTRIBUTES}


def paths_in_meta(path: str) -> list[str]:
    """A path counts from the top of `meta` too, and may say so.

    It also names a broker's header, and what fills the request column of that name.
    """
    paths = [path, path[len(_META) :] if path.startswith(_META) else f"headers.{path}"]
    return [*paths, *filter(None, [path_in_meta(path)])]


class Redactor:
    """Paths are held folded and with a dot at the end, so that a prefix is a whole key."""

    def __init__(self, paths: Sequence[str]) -> None:
        for path in paths:
            # A path that could never match would leak in silence.
            if re.search(r"[*\[\]]|^\$\.", path) or any(
                not name or name != name.strip() for name in path.split(".")
            ):
                raise BadSettings(
                    f"redact: {path!r} must be keys joined by dots, such as user.email "
                    "(arrays need no mention)"
                )
        # Other settings mark a dot inside a key. Here every dot may be one.
        split = [path.casefold().replace("\\.", ".").split(".") for path in paths]
        self._paths = tuple(".".join(names) + "." for names in split)
        self._parents = {".".join(names[:n]) + "." for names in split for n in range(1, len(names))}
        self._last_names = {names[-1] for names in split}
        self._cached_match = lru_cache(_CACHED_SHAPES)(self._match)
        self._shape = Shape(self._match, _REDACTED_JSON)

    @cached_property
    def for_meta(self) -> "Redactor":
        return Redactor([form for path in self._paths for form in paths_in_meta(path[:-1])])

    @cached_property
    def _for_cloudevents(self) -> "Redactor":
        """A path counts from the top of `data` too, so it needn't know the sender's mode."""
        starts = "", CLOUDEVENT_DATA
        return Redactor([start + path[:-1] for path in self._paths for start in starts])

    def may_match(self, text: str) -> bool:
        """False only if no JSON text, however it is escaped or broken, has a path in it."""
        if ("\\" in text and "\\u" in text) or "\0" in text:  # one character is found sooner
            return True
        for name in self._last_names:
            if name in text:
                return True
        text = text.casefold()
        return any(
            name in text or (not name.isalnum() and "\\" in text) for name in self._last_names
        )

    def covered_part(self, place: Iterable[str | int]) -> int | None:
        """How many steps into a place its redacted value begins, if it may be in one."""
        path = ""
        for count, step in enumerate(place, 1):
            path += f"{step.casefold()}." if isinstance(step, str) else ""
            if path.startswith(self._for_cloudevents._paths):
                return count
        return None

    def hidden_values(self, event: str) -> list[str]:
        """The strings and numbers that its paths take out of an event."""
        if not self.may_match(event):
            return []
        pairs = _decode_pairs(event)
        redactor = self._for_cloudevents if is_cloudevent(pairs) else self
        values = redactor._covered_values(pairs, "")
        return [value for value in values if isinstance(value, str) and value not in ("", REDACTED)]

    def _covered_values(self, value: object, parent: str | None) -> Iterator[object]:
        """Takes JSON whose objects are tuples of pairs."""
        if isinstance(value, list):
            for item in value:
                yield from self._covered_values(item, parent)
        elif isinstance(value, tuple):
            for key, inner in value:
                path = None if parent is None else f"{parent}{key.casefold()}."
                if path is None or path.startswith(self._paths):
                    yield from self._covered_values(inner, None)
                elif path in self._parents:
                    yield from self._covered_values(inner, path)
        elif parent is None:
            yield value

    def redact(self, event: bytes | Raw) -> Raw:
        text = compact(event)
        if (
            SPECVERSION in text
            and text[0] == _OPEN_BRACE
            and is_cloudevent(decode_last_values(text))
        ):
            left = bytes(self._for_cloudevents._within(Raw(text), "")).decode()
            return Raw(without_echoes(left, self.hidden_values(text.decode())).encode())
        return self._within(Raw(text), "")

    def redact_each(self, events: Sequence[bytes | Raw]) -> list[bytes | Raw]:
        """The same as `redact` for each, in far fewer calls."""
        redacted: list[bytes | Raw] = []
        for first in range(0, len(events), _MOST_AT_ONCE):
            array = b"[%b]" % b",".join(some := events[first : first + _MOST_AT_ONCE])
            if 0x20 in array or 0x09 in array or 0x0A in array or 0x0D in array:
                array = compact(array)
            if contains(array, SPECVERSION):
                redacted += map(self.redact, some)
            elif len(array) <= _MOST_BYTES_AT_ONCE and (known := self._shape.redact(array)):
                redacted += known
            elif len(some) < _FEWEST_AT_ONCE:
                redacted += map(self.redact, some)
            else:
                redacted += self._within_each(array, "")
        return redacted

    def _within_each(self, array: bytes, parent: str) -> list[Raw]:
        """Goes key by key if all are objects that lose nothing in being decoded."""
        try:
            objects = _decode_objects(array) if len(array) <= _MOST_BYTES_AT_ONCE else []
        except msgspec.ValidationError:
            objects = []
        if encode_fields(objects) != array:
            return [self._within(value, parent) for value in decode_list(array)]
        for key, path in self._match(parent, *set().union(*objects)):
            holders = [fields for fields in objects if key in fields]
            values = [_REDACTED_JSON] * len(holders)
            if path:
                values = self._within_each(encode_fields([fields[key] for fields in holders]), path)
            for fields, value in zip(holders, values, strict=True):
                fields[key] = value
        return [*map(Raw, map(encode_fields, objects))]

    def _within(self, value: Raw, parent: str) -> Raw:
        first = memoryview(value)[0]
        if first == _OPEN_BRACKET:
            return Raw(encode_fields([self._within(item, parent) for item in decode_list(value)]))
        if first != _OPEN_BRACE:
            return value
        fields: dict[Any, Raw] = decode_last_values(value)
        match = self._match
        if len(encode_fields(fields)) != len(value):  # a key may have been repeated
            fields = decode_all_values(value)
        elif len(value) <= _CACHED_OBJECT_BYTES:
            match = self._cached_match
        matches = match(parent, *fields)
        for key, path in matches:
            fields[key] = self._within(fields[key], path) if path else _REDACTED_JSON
        return Raw(encode_fields(fields)) if matches else value

    def _match(self, parent: str, *keys: Any) -> list[tuple[Any, str | None]]:
        """The keys to look into, each with its path, and those to redact, with None."""
        matches: list[tuple[Any, str | None]] = []
        for key in keys:
            path = f"{parent}{key.casefold()}."
            if path.startswith(self._paths):
                matches.append((key, None))
            elif path in self._parents:
                matches.append((key, path))
        return matches
