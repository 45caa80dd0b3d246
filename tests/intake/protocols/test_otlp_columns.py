"""Records that are read as columns are stored as those that are read one by one."""

import math
import random
import struct
from itertools import pairwise

import pytest

from forebay.intake.events.checks import pack, split_events
from forebay.intake.protocols.otlp import columns, events, protobuf
from support import otlp


def field(number, content):
    """Written by hand, since the library would write no field twice or in the wrong type."""
    size, length = len(content), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + content


def some_value(chance, odd, depth=2):
    text = chance.choice(["", "a", 'é"\n', str(chance.random())]).encode()
    number = chance.choice([0.0, 1.5, math.nan, -math.inf])
    kinds = [field(1, text), field(7, text), b"\x21" + struct.pack("<d", number), b""]
    kinds += [b"\x10\0", b"\x10\1", b"\x18\0", b"\x18%c" % chance.randrange(128), b"\x40\2"]
    if depth and chance.random() < 0.2:
        inner = range(chance.randrange(3))
        kinds = [
            field(5, b"".join(field(1, some_value(chance, odd, depth - 1)) for _ in inner)),
            field(6, b"".join(field(1, some_pair(chance, odd, depth - 1)) for _ in inner)),
        ]
    if chance.random() < odd:
        strange = [field(3, b"\1\2"), field(3, b"\5"), field(4, b"x"), b"\x08\1", b"\x78\1"]
        return b"".join(chance.sample(kinds + strange, 2))
    return chance.choice(kinds)


def times(chance, odd):
    return range(chance.choice([0, 2]) if chance.random() < odd else 1)


def some_pair(chance, odd, depth=2):
    parts = [field(1, chance.choice([b"a", b"b", b"c.d", b"\xc3\xa9"])) for _ in times(chance, odd)]
    parts += [field(2, some_value(chance, odd, depth)) for _ in times(chance, odd)]
    chance.shuffle(parts)
    return b"".join(parts)


def some_record(chance, odd, bodies):
    parts = [field(6, some_pair(chance, odd)) for _ in range(chance.randrange(4))]
    parts += [field(5, some_value(chance, odd)) for _ in times(chance, odd) if bodies]
    parts += [field(9, chance.randbytes(16)), b"\x10%c" % chance.randrange(24)]
    chance.shuffle(parts)
    return b"".join(parts)


def both_ways(monkeypatch, signal, body):
    quick = otlp.parse_protobuf(signal, body)
    with monkeypatch.context() as patch:
        patch.setattr(protobuf, "merged_records", lambda _, __, *rest: columns.Decoded(*rest))
        patch.setattr(columns.Decoded, "serialized", staticmethod(lambda _: None))
        assert quick == otlp.parse_protobuf(signal, body), body
    assert quick.lengths == pack(split_events(quick.data)).lengths


def test_odd_values_give_the_same_bytes_as_single_records(monkeypatch):
    monkeypatch.setattr(columns, "_FEWEST_RECORDS", 1)
    chance = random.Random(1)
    for _ in range(1000):
        odd, bodies = chance.choice([0, 0.05, 0.3]), chance.random() < 0.8
        records = [some_record(chance, odd, bodies) for _ in range(chance.randint(1, 5))]
        records *= chance.choice([1, 1, 8])
        body = field(1, field(2, b"".join(field(2, record) for record in records)))
        both_ways(monkeypatch, "logs", body)


def with_odd_fields(chance, message):
    """Any field may come twice, or in the wrong wire type, or in another place."""
    parts = []
    for described, value in message.ListFields():
        if described.message_type:
            inner = value if described.is_repeated else [value]
            parts += [field(described.number, with_odd_fields(chance, one)) for one in inner]
        else:
            parts.append(type(message)(**{described.name: value}).SerializeToString())
    if parts and chance.random() < 0.03:
        number = chance.choice(
            [f.number for f in message.DESCRIPTOR.fields if not f.message_type] or [15]
        )
        parts.append(
            chance.choice([*parts, field(number, b"\1" * 8), bytes([number << 3 & 127 or 8, 1])])
        )
        chance.shuffle(parts)
    return b"".join(parts)


@pytest.mark.parametrize("signal", otlp.SIGNALS)
def test_any_request_gives_the_same_bytes_as_single_records(monkeypatch, signal):
    monkeypatch.setattr(columns, "_FEWEST_RECORDS", 1)
    chance = random.Random(2)
    for _ in range(100):
        both_ways(monkeypatch, signal, with_odd_fields(chance, otlp.some_request(chance, signal)))


def test_resources_and_scopes_that_were_met_before_are_not_mixed_up(monkeypatch):
    monkeypatch.setattr(events, "_MOST_KNOWN", 20)
    chance = random.Random(5)
    abouts = [b"", *(field(1, field(1, b"a") + field(2, field(1, v))) for v in (b"x", b"y"))]
    for _ in range(200):
        resource, scope = (
            field(1, chance.choice(abouts)) + field(3, chance.choice([b"", b"u", b"v"]))
            for _ in range(2)
        )
        both_ways(monkeypatch, "logs", field(1, resource + field(2, scope + field(2, b""))))
        assert len(events._known) <= 20


def test_usual_records_are_read_as_columns(monkeypatch):
    monkeypatch.setattr(columns._Merged, "as_dict", None)
    monkeypatch.setattr(columns._Merged, "plain", None)
    chance = random.Random(3)
    records = b"".join(field(2, some_record(chance, 0, True)) for _ in range(50))
    assert len(otlp.parse_protobuf("logs", field(1, field(2, records))).lengths) == 50


def test_records_with_the_same_keys_give_the_same_bytes_as_single_records(monkeypatch):
    monkeypatch.setattr(columns, "_FEWEST_RECORDS", 1)
    monkeypatch.setattr(columns, "_FEWEST_ALIKE", 2)
    chance, as_structs, outcomes = random.Random(4), columns._as_structs, []
    monkeypatch.setattr(
        columns, "_as_structs", lambda *a: outcomes.append(as_structs(*a)) or outcomes[-1]
    )
    names = [b"a", b"b", b"ab", b"c.d", b"_0", b"__class__", b"\xc3\xa9", b"\x7f", b'"', b"\n"]
    for _ in range(500):
        odd, count = chance.choice([0, 0, 0.1]), chance.randint(4, 6)
        keys = chance.choices(names, k=(size := chance.randint(1, 3))) * count
        if chance.random() < 0.2:
            keys[chance.randrange(len(keys))] = chance.choice(names)
        kinds = [some_value(chance, odd) for _ in range(chance.randint(1, 3))]
        pairs = [field(6, field(1, key) + field(2, chance.choice(kinds))) for key in keys]
        ends = [*range(0, len(pairs) + 1, size)]
        ends[2] += chance.random() < 0.1
        records = (field(2, b"".join(pairs[start:end])) for start, end in pairwise(ends))
        both_ways(monkeypatch, "logs", field(1, field(2, b"".join(records))))
    assert 100 < outcomes.count(None) < 400
