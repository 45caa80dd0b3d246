"""Reads fields straight into Arrow, as long as each has one type in all of a table's events.

That takes no Python object for a value, and Arrow refuses a repeated key, so none has to be looked
for. It is all or nothing: after a refusal, or a doubtful number, `columns` decodes the table.
"""

import functools
from collections.abc import Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from forebay.config.streams import split_path
from forebay.rows.lines import back_to_back
from forebay.rows.paths import Tree, objects_in
from forebay.rows.values import EXACT_INTEGERS

_FEWEST_FIELDS = 3  # msgspec is quicker at skipping the others
_LONGEST_PAUSE = 32  # tables
_NEGATIVE_ZERO_BITS = -(2**63)
_WHOLE_NEGATIVE_ZERO = r":\s*-0[\s,}]"  # an integer, and so without a sign


class TypedReader:
    """For one set of fields. What it remembers of earlier tables changes only the speed."""

    def __init__(self, fields: int) -> None:
        self.tallied: frozenset[str] = frozenset()  # keys for msgspec to count as it decodes
        self._pays = fields >= _FEWEST_FIELDS
        self._pause = self._to_skip = 0

    def spare_search(self, keys: Iterable[str], tree: Tree) -> None:
        """Events were searched for repeats of these keys. A tally is the cheapest way to spare
        later tables that. If it can't, Arrow pays however few the fields are.
        """
        ways = {key for at, _ in objects_in(tree) for key in at}
        untried = set(keys) - ways - self.tallied
        self.tallied |= untried
        self._pays |= not untried

    def takes_next(self) -> bool:
        """A refusal wastes the reading, so each one in a row is followed by a longer pause."""
        self._to_skip -= 1
        return self._pays and self._to_skip < 0

    def read(
        self, events: pa.ChunkedArray, types: Mapping[str, pa.DataType]
    ) -> dict[str, pa.Array] | None:
        """By path, the values as they would be decoded, except that a float may have been whole."""
        found = _read(events, types)
        self._to_skip = 0 if found else self._pause
        self._pause = 0 if found else min(2 * self._pause + 1, _LONGEST_PAUSE)
        return found


@functools.lru_cache(maxsize=256)
def typed_reader(paths: tuple[str, ...]) -> TypedReader:
    return TypedReader(len(set(paths)))


def _read(events: pa.ChunkedArray, types: Mapping[str, pa.DataType]) -> dict[str, pa.Array] | None:
    if not (options := _options(tuple(types.items()))):
        return None
    text = back_to_back(events)  # within one block, objects need no line feed between them
    at_once = pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1)
    try:
        table = pyarrow.json.read_json(pa.BufferReader(text), at_once, options)
    except pa.ArrowException:
        return None
    found = {}
    for path in types:
        first, *rest = split_path(path)
        values = table[first].combine_chunks()
        for key in rest:
            values = values.flatten()[values.type.get_field_index(key)]
        if values.type == pa.float64() and _may_differ(values, events):
            return None
        found[path] = values
    return found if len(table) == len(events) else None


def _may_differ(floats: pa.Array, events: pa.ChunkedArray) -> bool:
    """Whether one may have been an integer that is not the same as a float."""
    if (pc.max(pc.abs(floats)).as_py() or 0) >= EXACT_INTEGERS:
        return True
    zeros = pc.equal(floats.view(pa.int64()), _NEGATIVE_ZERO_BITS)
    return bool(zeros.true_count) and bool(
        pc.any(pc.match_substring_regex(events.filter(zeros), _WHOLE_NEGATIVE_ZERO)).as_py()
    )


@functools.lru_cache(maxsize=256)
def _options(types: tuple[tuple[str, pa.DataType], ...]) -> pyarrow.json.ParseOptions | None:
    """None if one path leads through another's end."""
    ends = {tuple(split_path(path)): kind for path, kind in types}
    if any(keys[:size] in ends for keys in ends for size in range(1, len(keys))):
        return None

    def fields(at: tuple[str, ...]) -> list[tuple[str, pa.DataType]]:
        below = dict.fromkeys(keys[: len(at) + 1] for keys in ends if keys[: len(at)] == at)
        return [(keys[-1], ends.get(keys) or pa.struct(fields(keys))) for keys in below]

    schema = pa.schema(fields(()))
    return pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
