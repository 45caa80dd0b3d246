"""What Arrow reads gives the same columns, events and notes as what msgspec decodes."""

import random

import pyarrow as pa
import pytest

from forebay.notes import Notes
from forebay.rows import columns, typed_reader
from forebay.rows.columns import Fields, with_columns
from forebay.rows.paths import objects_in, tree_of
from forebay.rows.repeated_keys import without_repeated_keys
from support.lakes import table_of

VALUES = {
    "string": ['"a"', '""', r'"\u00e9\n\u0000\ud83c\udf89"', '"é"', '"5"', r'"\"s\":-0,"'],
    "int64": ["0", "-0", "7", "-9223372036854775808", "9223372036854775807", "1751375109000000001"],
    "float64": [
        "0",
        "-0.0",
        "5",
        "5.0",
        "0.1",
        "1E3",
        "5e-324",
        "9007199254740991",
        "1751375109.5",
    ],
    "bool": ["true", "false"],
    "timestamp": ['"2025-07-01T13:05:09.5Z"', '"2025-07-01T13:05:09+02"', '"2025-07-01 13:05:09"'],
}
ODD = ["-0", "-0 ", "-0e0", "1e999", "1e-999", "9007199254740993", "9223372036854775808", "1" * 50]
ODD += ["2.2250738585072011e-308", "0.30000000000000004441", "[]", "{}", '{"s":1}', '"NaN"', "1.5"]
ANY = [*ODD, *(value for some in VALUES.values() for value in some)]
PATHS = ["s", "t", "a.s", "a.b.t", "b.s", r"a\.s", "é", "meta.s"]


def some_object(chance, sent, odd, at=""):
    """`sent` has the values of each path. Any key may be absent, null, repeated or escaped."""
    members = []
    for key in "s", "t", "a", "b", "a.s", "é", "meta", "x":
        path = at + key.replace(".", r"\.")
        for _ in range(2 if chance.random() < odd else chance.random() < 0.8):
            if chance.random() < 0.1:
                value = "null"
            elif chance.random() < odd:
                value = chance.choice(ANY)
            elif any(other.startswith(f"{path}.") for other in sent):
                value = some_object(chance, sent, odd, f"{path}.")
            else:
                value = chance.choice(sent.get(path, ['{"s":"undeclared"}', "1"]))
            spelled = key.replace("s", r"\u0073") if chance.random() < 0.1 else key
            members.append(f'"{spelled}":{chance.choice(["", " "])}{value}')
    return "{" + ",".join(chance.sample(members, len(members))) + "}"


def outcome(table, declared):
    notes, fields = Notes(), Fields(table, [*declared, "t"], None, declared)
    others = [fields.column("t", kind) for kind in ("timestamp", "label", "int64", "float64")]
    rows = fields.append_to(table, declared, notes)
    # As text, since 0.0 == -0.0.
    return repr([rows.to_pylist(), [other.to_pylist() for other in others]]), rows.schema, notes


@pytest.fixture(autouse=True)
def readings(monkeypatch):
    """What each of Arrow's readings came to."""
    found, read = [], typed_reader._read
    monkeypatch.setattr(typed_reader, "_read", lambda *a: found.append(read(*a)) or found[-1])
    monkeypatch.setattr(typed_reader, "_FEWEST_FIELDS", 4)
    typed_reader.typed_reader.cache_clear()
    yield found
    typed_reader.typed_reader.cache_clear()


def test_both_readers_agree(monkeypatch, readings):
    chance = random.Random(1)
    for _ in range(120):
        declared = {path: chance.choice([*VALUES]) for path in chance.sample(PATHS, 5)}
        sent = {path: VALUES[kind] for path, kind in declared.items()}
        if declared.get("t", "timestamp") == "timestamp":
            sent["t"] = chance.choice([*VALUES.values()])
        if chance.random() < 0.3:
            path = chance.choice([*sent])
            sent[path] = [*sent[path], chance.choice(ODD)]
        odd = chance.choice([0, 0, 0.02])
        table = table_of([some_object(chance, sent, odd) for _ in range(chance.randint(1, 8))])
        typed_reader.typed_reader.cache_clear()
        *quick, notes = outcome(table, declared)
        with monkeypatch.context() as patch:
            patch.setattr(typed_reader, "_read", lambda *_: None)
            *general, general_notes = outcome(table, declared)
        assert quick == general, table["data"].to_pylist()
        assert notes.counts == general_notes.counts
        assert notes.examples.keys() == general_notes.examples.keys()
    assert 15 < readings.count(None) < 60


@pytest.mark.parametrize("number", ODD)
def test_an_odd_number_is_the_same_float(number):
    table = table_of([f'{{"a":{number}}}'])
    few, many = (
        with_columns(table, dict.fromkeys(paths, "float64"), Notes())["a"].to_pylist()
        for paths in ("a", "abcd")
    )
    assert repr(few) == repr(many)


def test_a_stream_with_misfits_is_seldom_read_twice(readings):
    declared = dict.fromkeys("abcd", "int64")
    for _ in range(100):
        assert with_columns(table_of(['{"a":"x","b":1}']), declared, Notes())["b"].to_pylist() == [
            1
        ]
    assert len(readings) < 10
    for _ in range(100):
        with_columns(table_of(['{"a":1}']), declared, Notes())
    assert sum(map(bool, readings)) > 60


def test_a_field_may_also_be_on_the_way_to_another():
    declared = dict.fromkeys(("a", "a.b", "c", "d"), "string")
    rows = with_columns(table_of(['{"a":"x"}', '{"a":{"b":"y"}}']), declared, Notes())
    assert rows.select(["a", "a.b"]) == pa.table({"a": ["x", None], "a.b": [None, "y"]})


@pytest.mark.parametrize(
    ("event", "searches", "by_arrow"),
    [
        ('{"a":{"b":1}}', 0, 0),
        ('{"a":{"b":1},"c":[{"b":"b"}]}', 1, 0),
        ('{"a":{"b":1},"c":{"a":2}}', 1, 3),
        ('{"a":{"b":null}}', 2, 2),
    ],
)
def test_a_key_that_only_seems_repeated_is_soon_not_searched_for(
    monkeypatch, readings, event, searches, by_arrow
):
    searched = []
    monkeypatch.setattr(columns, "without_repeated_keys", lambda e, *_: searched.append(e) or e)
    for _ in range(4):
        with_columns(table_of([event]), {"a.b": "int64"}, Notes())
    assert (len(searched), len(readings)) == (searches, by_arrow)


def test_a_tally_of_keys_misses_no_repeat(monkeypatch):
    monkeypatch.setattr(typed_reader, "_read", lambda *_: None)
    chance, repeating = random.Random(2), 0
    for _ in range(400):
        declared = dict.fromkeys(chance.sample([*PATHS, "a", "b"], chance.randint(1, 3)), "string")
        sent, tree = dict.fromkeys(declared, ('"s"', '"t"', "1")), tree_of(declared)
        table = table_of([some_object(chance, sent, 0.1) for _ in range(chance.randint(1, 2))])
        keys = [key for _, some in objects_in(tree) for key in some]
        typed_reader.typed_reader.cache_clear()
        reader = typed_reader.typed_reader(tuple(declared))
        reader.spare_search(chance.sample(keys, chance.randint(1, len(keys))), tree)
        expected = without_repeated_keys(table["data"], tree, keys)
        assert with_columns(table, declared, Notes())["data"] == expected
        repeating += expected != table["data"]
    assert repeating > 50


def test_a_tally_is_not_trusted_beside_a_number_that_msgspec_refuses():
    with_columns(table_of(['{"x":{"a":1}}']), {"a": "int64"}, Notes())
    rows = with_columns(table_of(['{"a":1}', '{"a":1e999,"a":2}']), {"a": "int64"}, Notes())
    assert rows["data"].to_pylist() == ['{"a":1}', '{"a":2}']


def test_arrow_reads_a_slice_of_events_that_no_line_feed_parts(readings):
    table = table_of([f'{{"a":{number}}}' for number in range(9)]).slice(2, 3)
    rows = with_columns(table, dict.fromkeys("abcd", "int64"), Notes())
    assert rows["a"].to_pylist() == [2, 3, 4]
    assert readings[0]
