"""An object's fields, with each value as it was written and no repeated key lost."""

import itertools
import re
from typing import Any

import msgspec
from msgspec import Raw
from stringzilla import contains, count

from forebay.intake.events.refusal import TOO_LARGE, Refusal
from forebay.rows.members import Key, decode_all_values, decode_last_values, encode_fields

MAX_FIELDS = 10_000  # beside the events; each takes a Python object and a call
ESCAPED_LETTER = re.compile(rb"\\u00[4-7]")  # with which a repeated key could hide from a search


def decode_wrapper(body: bytes) -> dict[Key, Raw]:
    """The fields of an object that wraps events."""
    if len(body) <= MAX_FIELDS * len('"":0,'):
        return decode_all_values(body)
    seen = itertools.count(1)

    def counted_key(kind: type, name: str) -> Key:
        if next(seen) > MAX_FIELDS:
            raise Refusal(TOO_LARGE, f"the envelope has more than {MAX_FIELDS:,} fields")
        return Key(kind, name)

    return msgspec.json.decode(body, type=dict[Key, Raw], dec_hook=counted_key)


def lacks_no_field(encoded: bytes, original: bytes | Raw) -> bool:
    """Takes an object that was decoded and encoded again. False may also mean that it's unclear."""
    if len(encoded) == len(original):
        return True
    text = bytes(original)  # longer by white space, or else by a field, which has a colon
    return count(text, b":") == count(encoded, b":") and not contains(text, b"\\u003")


def decode_editable(value: bytes | Raw) -> dict[Any, Raw]:
    """A name gives its last value. Earlier ones stay in their places, each under a Key."""
    fields = decode_last_values(value)
    if lacks_no_field(encode_fields(fields), value):
        return fields
    every = decode_all_values(value)
    last = {key.name: key for key in every}
    return {key.name if last[key.name] is key else key: field for key, field in every.items()}
