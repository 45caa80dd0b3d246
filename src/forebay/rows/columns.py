"""Typed columns from the events' JSON.

Arrow reads them if they are several and each has one type. Otherwise msgspec decodes the table in
one call, and only the wanted fields, whatever their types. Values that don't fit are masked out.
"""

import contextlib
import functools
import json
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import compress, repeat
from operator import attrgetter, is_not
from types import NoneType
from typing import Any, TypeAlias

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from forebay.config.request import ARRIVED, ORIGINAL_TIMESTAMP, SENT_AT, field_in_record
from forebay.config.request import TIMESTAMP as CALL_TIME
from forebay.config.streams import keys_in_meta, split_path
from forebay.notes import Notes
from forebay.rows import times
from forebay.rows import values as rules
from forebay.rows.lines import back_to_back
from forebay.rows.paths import Tree, objects_in, tree_of
from forebay.rows.recorded import Recorded
from forebay.rows.repeated_keys import Tally, doubtful_keys, without_repeated_keys
from forebay.rows.schema import ARROW_TYPES, TIMESTAMP
from forebay.rows.times import Times, where
from forebay.rows.typed_reader import typed_reader
from forebay.rows.types import Kind

_INT64 = range(-(2**63), 2**63)
_INT128 = range(-(2**127) + 1, 2**127)
_META = "\0"  # stands for the column `meta` among keys, as no path has it
_SAMPLED_EVENTS = 16
_JSON_TYPES = (float, pa.float64()), (int, pa.int64()), (bool, pa.bool_())
_is_present = functools.partial(is_not, None)

Values: TypeAlias = list[Any] | pa.Array  # a field's, as they were in JSON


def with_columns(
    table: pa.Table,
    columns: Mapping[str, Kind],
    notes: Notes,
    time_zone: str | None = None,
    request_columns: Collection[str] = (),
) -> pa.Table:
    """Appends the columns. Adds the values that are there but don't fit to `column_misfits`."""
    if not columns:
        return table
    fields = Fields(table, columns, time_zone, columns, request_columns)
    return fields.append_to(table, columns, notes)


def as_column(values: Values, kind: Kind) -> pa.Array:
    """What doesn't fit is null."""
    if not isinstance(values, list) and values.type == ARROW_TYPES[kind]:
        return values
    return _CONVERTERS[kind](_as_list(values))


def tolerant_json(text: str) -> Any:
    """Slow, but takes any number. One that is too large for a float is infinity."""
    return json.loads(text, parse_int=lambda n: int(n) if len(n) < 300 else math.inf)


class Fields:
    """Some fields of a table's events, decoded once.

    `request_columns` come from what intake recorded, and never from an event's field of that name.
    """

    def __init__(
        self,
        table: pa.Table,
        paths: Iterable[str],
        time_zone: str | None = None,
        expected: Mapping[str, Kind] = {},
        request_columns: Collection[str] = (),
    ) -> None:
        """What is `expected` of some of the paths only makes it quicker."""
        paths = tuple(paths)
        self._time_zone = time_zone
        self._times: dict[str, Times] = {}
        self._rows = len(table)
        self._in_record = {path: field_in_record(path) for path in paths if path in request_columns}
        clock = [ARRIVED] if CALL_TIME in paths or ORIGINAL_TIMESTAMP in paths else []
        fields = [*filter(None, self._in_record.values()), *clock]
        self._recorded = recorded = Recorded.of(table, fields)
        paths = tuple(path for path in paths if path not in self._in_record)
        self._tree = tree_of(paths)
        self._arrivals = None
        if recorded and clock:
            arrivals = times.in_range(_integers(recorded.values(ARRIVED)))
            if arrivals.null_count < len(arrivals):
                self._arrivals = recorded.by_row(arrivals)
                paths += (CALL_TIME, ORIGINAL_TIMESTAMP, SENT_AT)
        if not paths:
            return
        self._by_keys: dict[tuple[str, ...], list[Any]] = {}
        self._reader, self._typed = typed_reader(paths), None
        if len(table) and self._reader.takes_next():
            types = _likely_types(paths, expected, table["data"])
            self._typed = self._reader.read(table["data"], types)
        if not self._typed:
            self._text, self._tally = back_to_back(table["data"]), Tally(self._reader.tallied)
            self._by_keys[()] = _decode_all(paths, table["data"], self._text, self._tally)
        if in_meta := tuple(path.partition(".")[2] for path in paths if keys_in_meta(path)):
            metas = table["meta"].fill_null("{}")
            self._by_keys[(_META,)] = _decode_all(in_meta, metas, back_to_back(metas))

    def append_to(self, table: pa.Table, columns: Mapping[str, Kind], notes: Notes) -> pa.Table:
        """In the table that it returns, no event repeats the key of one of these fields."""
        missing: dict[tuple[str, ...], int] = {}
        for path, kind in columns.items():
            if path in self._in_record:
                table = table.append_column(path, self._request_column(path, kind))
                continue
            values = self._values(path)
            column = self._column(path, kind, values, notes)
            nulls = column.null_count and _nulls(values)
            if not keys_in_meta(path):
                missing[tuple(split_path(path))] = nulls
            if misfits := column.null_count - nulls:
                notes.add("column_misfits", misfits, path, _example(values, column.is_null()))
            table = table.append_column(path, self._corrected(path, kind, column))
        if not self._tree or self._typed:
            return table
        found: Counter[str] = Counter()
        for place in ((*at, key) for at, keys in objects_in(self._tree) for key in keys):
            nulls = missing[place] if place in missing else self._at(place).count(None)
            found[place[-1]] += len(table) - nulls
        if not (keys := doubtful_keys(self._text, found, self._tally)):
            return table
        self._reader.spare_search(keys, self._tree)
        data = without_repeated_keys(table["data"], self._tree, keys)
        return table.set_column(table.column_names.index("data"), table.field("data"), data)

    def column(self, path: str, kind: Kind, notes: Notes | None = None) -> pa.Array:
        if path in self._in_record:
            return self._request_column(path, kind)
        return self._corrected(path, kind, self._column(path, kind, self._values(path), notes))

    def row_times(self, path: str, notes: Notes | None) -> pa.Array:
        """By a `time_field`. Of a Segment call, either of its times stands for the true one."""
        column = self.column(path, "timestamp", notes)
        return self._true_times(column) if path == ORIGINAL_TIMESTAMP else column

    def example(self, path: str, rows: pa.Array | None = None) -> str | None:
        """As JSON, the field's first value among the rows of a mask, or among all."""
        if path in self._in_record or (rows is not None and not rows.true_count):
            return None
        return _example(self._values(path), rows)

    def _request_column(self, path: str, kind: Kind) -> pa.Array:
        if self._recorded and (field := self._in_record[path]):
            return self._recorded.by_row(as_column(self._recorded.values(field), kind))
        return pa.nulls(self._rows, ARROW_TYPES[kind])

    def _corrected(self, path: str, kind: Kind, column: pa.Array) -> pa.Array:
        return self._true_times(column) if (path, kind) == (CALL_TIME, "timestamp") else column

    def _true_times(self, of_other_rows: pa.Array) -> pa.Array:
        if self._arrivals is None:
            return of_other_rows
        return pc.if_else(self._arrivals.is_valid(), self._times_of_calls, of_other_rows)

    @functools.cached_property
    def _times_of_calls(self) -> pa.Array:
        assert self._recorded
        own, original, sent = (
            self._column(path, "timestamp", self._values(path), None).cast(pa.int64())
            for path in (CALL_TIME, ORIGINAL_TIMESTAMP, SENT_AT)
        )
        of_batch = _times(self._recorded.times_of_sending(), self._time_zone).micros
        sent = pc.coalesce(self._recorded.by_row(of_batch), sent)
        return times.true_times(own, original, sent, self._arrivals).cast(TIMESTAMP)

    def _column(self, path: str, kind: Kind, values: Values, notes: Notes | None) -> pa.Array:
        if kind != "timestamp":
            return as_column(values, kind)
        if path not in self._times:
            _, lack_offset = self._times[path] = _times(values, self._time_zone)
            if lack_offset is not None and notes is not None and not self._time_zone:
                example = _example(values, lack_offset)
                notes.add("times_read_as_utc", lack_offset.true_count, path, example)
        return self._times[path].micros.cast(TIMESTAMP)

    def _values(self, path: str) -> Values:
        own = self._typed[path] if self._typed else self._at(tuple(split_path(path)))
        if not (keys := keys_in_meta(path)):
            return own
        beside = self._at((_META, *keys))
        if _nulls(own) == len(own):
            return beside
        pairs = zip(_as_list(own), beside, strict=True)
        return [other if value is None else value for value, other in pairs]

    def _at(self, keys: tuple[str, ...]) -> list[Any]:
        if keys not in self._by_keys:
            self._by_keys[keys] = _inside(self._at(keys[:-1]), keys[-1])
        return self._by_keys[keys]


def _as_list(values: Values) -> list[Any]:
    found: list[Any] = values if isinstance(values, list) else values.to_pylist()
    return found


def _nulls(values: Values) -> int:
    return values.count(None) if isinstance(values, list) else int(values.null_count)


def _likely_types(
    paths: tuple[str, ...], expected: Mapping[str, Kind], events: pa.ChunkedArray
) -> dict[str, pa.DataType]:
    """A time or a label may have any type in JSON, so a few events are asked."""
    types = {path: ARROW_TYPES[expected.get(path, "label")] for path in paths}
    if unsure := tuple(p for p in types if expected.get(p, "label") in ("label", "timestamp")):
        sample = events.take(pa.arange(0, len(events), len(events) // _SAMPLED_EVENTS + 1))
        decoded = _decode_all(unsure, sample, back_to_back(sample))
        for path in unsure:
            seen = set(map(type, functools.reduce(_inside, split_path(path), decoded)))
            types[path] = next((of for kind, of in _JSON_TYPES if kind in seen), pa.string())
    return types


def _inside(objects: list[Any], key: str) -> list[Any]:
    try:
        return list(map(attrgetter(_attribute(key)), objects))  # twice as quick
    except AttributeError:  # not all are objects
        return list(map(getattr, objects, repeat(_attribute(key)), repeat(None)))


def _example(values: Values, rows: pa.Array | None) -> str | None:
    if not isinstance(values, list):
        present = (values if rows is None else values.filter(rows)).drop_null()
        values, rows = present[:1].to_pylist(), None
    chosen = values if rows is None else compress(values, rows.to_pylist())
    value = next(filter(_is_present, chosen), None)
    if isinstance(value, msgspec.Struct):  # of an object, only its declared fields were decoded
        return "{...}"
    return None if value is None else json.dumps(value, ensure_ascii=False)


@functools.cache
def _attribute(key: str) -> str:
    return "key_" + key.encode().hex()


@functools.lru_cache(maxsize=256)
def _event_type(paths: tuple[str, ...], tallied: frozenset[str]) -> Any:
    return _struct(tree_of(paths), tallied)


def _struct(tree: Tree, tallied: frozenset[str]) -> Any:
    fields = []
    for key, inner in tree.items():
        kind: Any = object if key in tallied else Any  # only an `object` goes through the hook
        if inner:
            kind = _struct(inner, tallied) | list[Any] | str | int | float | bool | None
        fields.append((_attribute(key), kind, msgspec.field(default=None, name=key)))
    return msgspec.defstruct("Event", fields, gc=False)


def _decode_all(
    paths: tuple[str, ...], texts: pa.ChunkedArray, joined: pa.Buffer, tally: Tally | None = None
) -> list[Any]:
    tally = tally or Tally()
    decoder = msgspec.json.Decoder(_event_type(paths, tally.keys), dec_hook=tally.add)
    try:
        return decoder.decode_lines(joined)  # objects need no line feed between them
    except msgspec.ValidationError:
        tally.keys = frozenset()  # some values are met twice now, and some repeats never
        return [_decode_one(decoder, text) for text in texts.to_pylist()]


def _decode_one(decoder: msgspec.json.Decoder[Any], text: str) -> Any:
    """msgspec refuses numbers such as 1e999."""
    try:
        return decoder.decode(text)
    except msgspec.ValidationError:
        return msgspec.convert(tolerant_json(text), decoder.type)


def _only(values: list[Any], *kinds: type) -> list[Any]:
    if set(map(type, values)) <= {*kinds, NoneType}:
        return values
    return [value if type(value) in kinds else None for value in values]


def _exactly(values: list[Any], kind: type, arrow_type: pa.DataType) -> pa.Array:
    """For the types to which Arrow converts no other JSON value."""
    try:
        return pa.array(values, arrow_type)
    except pa.ArrowException:
        return pa.array(_only(values, kind), arrow_type)


def _strings(values: list[Any]) -> pa.Array:
    return _exactly(values, str, pa.string())


def _bools(values: list[Any]) -> pa.Array:
    return _exactly(values, bool, pa.bool_())


def _integers(values: list[Any]) -> pa.Array:
    plain = _only(values, int)
    try:
        integers = pa.array(plain, pa.int64())
    except OverflowError:
        integers = pa.array(
            [n if n is not None and n in _INT64 else None for n in plain], pa.int64()
        )
    if plain is values or float not in map(type, values):
        return integers
    floats = pa.array(_only(values, float), pa.float64())
    exact = pc.less(pc.abs(floats), float(rules.EXACT_INTEGERS))
    whole = where(pc.and_(exact, pc.equal(pc.floor(floats), floats)), floats)
    return pc.coalesce(integers, whole.cast(pa.int64(), safe=False))


def _floats(values: list[Any]) -> pa.Array:
    values = _only(values, int, float)
    try:
        floats = pa.array(values, pa.float64())
    except pa.ArrowInvalid:  # an integer past 2**53, which may or may not be exact as a float
        exact = [
            n if type(n) is not int else float(n) if n in _INT128 and float(n) == n else None
            for n in values
        ]
        floats = pa.array(exact, pa.float64())
    return where(pc.is_finite(floats), floats)


def _times(values: Values, time_zone: str | None) -> Times:
    micros, lack_offset = pa.nulls(len(values), pa.int64()), None
    for some in _by_type(values):
        if some.type == pa.string():
            micros, lack_offset = times.from_text(some, time_zone)
        elif some.type == pa.float64():
            micros = pc.coalesce(micros, times.from_epoch(some, None))
        elif some.type == pa.int64():
            micros = pc.coalesce(micros, times.from_epoch(some.cast(pa.float64(), False), some))
    return Times(times.in_range(micros), lack_offset)


def _by_type(values: Values) -> list[pa.Array]:
    """An array for each type that a time can have, with any strings first."""
    if not isinstance(values, list):
        return [values]
    with contextlib.suppress(pa.ArrowTypeError):
        return [pa.array(values, pa.string())]
    kinds = set(map(type, values))
    arrays = [_strings(values)] if str in kinds else []
    if float in kinds:
        arrays.append(pa.array(_only(values, float), pa.float64()))
    if int in kinds:
        arrays.append(_integers(_only(values, int)))
    return arrays


def _labels(values: list[Any]) -> pa.Array:
    labels = _strings(values)
    if labels.null_count:
        others = (convert(values).cast(pa.string()) for convert in (_integers, _bools))
        return pc.coalesce(labels, *others)
    return labels


_CONVERTERS: dict[Kind, Callable[[list[Any]], pa.Array]] = {
    "string": _strings,
    "int64": _integers,
    "float64": _floats,
    "bool": _bools,
    "timestamp": lambda values: _times(values, None).micros.cast(TIMESTAMP),
    "label": _labels,
}
