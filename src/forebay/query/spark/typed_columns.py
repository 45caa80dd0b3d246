"""Spark's SQL for a typed column, in files that were written without it."""

from collections.abc import Iterable

from forebay.lake.catalog import StreamTable
from forebay.query.column_source import JsonValues, column_value
from forebay.query.spark.sql import SPARK, quote_text
from forebay.rows.paths import objects_in, tree_of
from forebay.rows.values import EXACT_INTEGERS

# A variant holds the last value of a repeated key.
SETTINGS = {"spark.sql.variant.allowDuplicateKeys": "true"}


def from_data(path: str, table: StreamTable) -> str:
    return column_value(_JSON, "data", path, table)


def _at(column: str, *keys: str) -> str:
    steps = quote_text("$" + "".join(f'["{key}"]' for key in keys))
    return f"try_variant_get(try_parse_json({column}), {steps})"


def without_repeated_keys(paths: Iterable[str]) -> str:
    """SQL for `data` with one value for each of these fields: the last."""
    repeats = " OR ".join(_repeats_a_key(at, keys) for at, keys in objects_in(tree_of(paths)))
    single = "coalesce(to_json(try_parse_json(data)), data)"
    return f"IF({repeats}, {single}, data)"


def _repeats_a_key(at: list[str], keys: list[str]) -> str:
    path = quote_text("$" + "".join(f"['{key}']" for key in at))
    wanted = ", ".join(map(quote_text, keys))
    found = f"filter(json_object_keys(get_json_object(data, {path})), k -> k IN ({wanted}))"
    return SPARK.let("found", found, "size(found) > size(array_distinct(found))")


def _if_it_is(kind: str) -> str:
    return f"IF(schema_of_variant(v) = '{kind}', try_cast(v AS {kind}), NULL)"


# Each is SQL over the variant `v`.
_STRING, _INTEGER, _BOOL = map(_if_it_is, ("STRING", "BIGINT", "BOOLEAN"))
_NUMBER = """IF(
    schema_of_variant(v) RLIKE '^(BIGINT|DECIMAL|DOUBLE)', try_cast(to_json(v) AS DOUBLE), NULL)"""
_WHOLE = SPARK.let("n", _NUMBER, f"IF(abs(n) < {EXACT_INTEGERS} AND floor(n) = n, BIGINT(n), NULL)")
_INT64 = f"coalesce({_INTEGER}, {_WHOLE})"
# An integer is exact as a double if it is a multiple of the gap between doubles of its size.
# A variant drops the `.0` of a fraction, which then shows only by not being a BIGINT.
_GAP = f"shiftleft(1L, least(62, greatest(0, INT(floor(log2(abs({_NUMBER})))) - 52)))"
_IS_EXACT = f"""to_json(v) NOT RLIKE '^-?[0-9]{{16,}}$'
    OR ({_INTEGER} IS NULL AND abs({_NUMBER}) < {2**63}e0)
    OR try_cast(to_json(v) AS DECIMAL(38)) % {_GAP} = 0"""
_CONVERSIONS = {
    "string": _STRING,
    "int64": _INT64,
    "bool": _BOOL,
    "float64": f"IF(abs({_NUMBER}) < DOUBLE('inf') AND ({_IS_EXACT}), {_NUMBER}, NULL)",
    "label": f"coalesce({_STRING}, STRING({_INT64}), STRING({_BOOL}))",
}
# A variant would round it, so something that is no number takes its place.
_HUGE_INTEGER = r":\s*+-?\d{39,}+(?![.eE])"
_JSON = JsonValues(
    SPARK,
    _at,
    or_else=lambda v, other: f"IF({v} IS NULL OR is_variant_null({v}), {other}, {v})",
    as_text=lambda value: f"to_json({value})",
    name="v",
    conversions=_CONVERSIONS,
    time_parts=(_STRING, _NUMBER, _INTEGER),
    for_floats=lambda column: SPARK.replace(column, _HUGE_INTEGER, ":false"),
)
