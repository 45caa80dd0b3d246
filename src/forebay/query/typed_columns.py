"""DuckDB's SQL for a typed column, in files that were written without it."""

from collections.abc import Iterable

from forebay.lake.catalog import StreamTable
from forebay.query.column_source import JsonValues, column_value
from forebay.query.sql import DUCKDB, quote_text
from forebay.rows.paths import objects_in, tree_of
from forebay.rows.values import EXACT_INTEGERS

_KEYS_A_PARSE = 10  # searching an event for more keys than this takes longer than parsing it


def from_data(data: str, path: str, table: StreamTable) -> str:
    """`data` repeats no key."""
    return column_value(_JSON, data, path, table)


def _at(column: str, *keys: str) -> str:
    return f"json_extract({column}, {_json_path(list(keys))})::VARCHAR"


def without_repeated_keys(paths: Iterable[str]) -> str:
    """SQL for `data` as `rows.repeated_keys` leaves it."""
    places = [(_json_path(at), keys) for at, keys in objects_in(tree_of(paths))]
    twice = (
        f"list_contains(found[{number}][list_position(found[{number}], {key}) + 1:], {key})"
        for number, (_, keys) in enumerate(places, 1)
        for key in map(quote_text, keys)
    )
    found = f"json_keys(data, [{', '.join(path for path, _ in places)}])"
    repeats = DUCKDB.let("found", found, " OR ".join(twice))
    if len(names := {key for _, keys in places for key in keys}) <= _KEYS_A_PARSE:
        # LIKE is quick only without `_`. A backslash may spell a key in another way.
        patterns = (quote_text(f'%{name}"%{name}"%'.replace("_", "%")) for name in sorted(names))
        doubt = " OR ".join(f"data LIKE {pattern}" for pattern in [*patterns, r"'%\%'"])
        repeats = f"IF({doubt}, {repeats}, false)"
    objects = ", ".join(f"[{path}, {', '.join(map(quote_text, keys))}]" for path, keys in places)
    # From the outermost object in, as lambdas within lambdas take exponential time to plan.
    step = DUCKDB.let("object", "json_extract(event, place[1])::VARCHAR", _WITH_LAST_VALUES)
    single = f"list_reduce([{objects}], lambda event, place: {step}, json(data)::VARCHAR)"
    return f"IF({repeats}, {single}, data)"


def _json_path(keys: list[str]) -> str:
    if "*" in keys:  # a wildcard, except in a JSON pointer
        return quote_text("".join("/" + k.replace("~", "~0").replace("/", "~1") for k in keys))
    return quote_text("$" + "".join(f'."{key}"' for key in keys))


# Each is SQL over `j`, the JSON text of a value.
_STRING = """CASE WHEN starts_with(j, '"') THEN json_extract_string(j, '$') END"""
_BOOL = "CASE j WHEN 'true' THEN true WHEN 'false' THEN false END"
_NUMBER = "TRY_CAST(j AS DOUBLE)"
_IS_INTEGER = "ltrim(j, '-0123456789') = ''"
_INTEGER = f"CASE WHEN {_IS_INTEGER} THEN TRY_CAST(j AS BIGINT) END"
_INT64 = f"""CASE
    WHEN {_IS_INTEGER} THEN TRY_CAST(j AS BIGINT)
    WHEN abs({_NUMBER}) < {EXACT_INTEGERS} AND floor({_NUMBER}) = {_NUMBER}
        THEN TRY_CAST({_NUMBER} AS BIGINT) END"""
_IS_EXACT = f"""CASE WHEN strlen(j) > 15 AND {_IS_INTEGER}
    THEN TRY_CAST(j AS HUGEINT) = TRY_CAST({_NUMBER} AS HUGEINT) ELSE isfinite({_NUMBER}) END"""
_CONVERSIONS = {
    "string": _STRING,
    "int64": _INT64,
    "bool": _BOOL,
    "float64": f"CASE WHEN {_IS_EXACT} THEN {_NUMBER} END",
    "label": f"coalesce({_STRING}, ({_INT64})::VARCHAR, ({_BOOL})::VARCHAR)",
}
_JSON = JsonValues(
    DUCKDB,
    _at,
    or_else=lambda value, other: f"coalesce(nullif({value}, 'null'), {other})",
    as_text=lambda value: value,
    name="j",
    conversions=_CONVERSIONS,
    time_parts=(_STRING, _NUMBER, _INTEGER),
)

# The `event`, whose `object` has lost all but the last value of each key in `place[2:]`.
_KEPT = """list_filter(
    list_zip(json_keys(object), json_extract(object, '$.*'))[:-:-1],
    lambda member, i: member[1] NOT IN place[2:] OR i IN lasts)[:-:-1]"""
_MEMBERS = f"""array_to_string(list_transform({_KEPT}, lambda member:
    to_json(member[1])::VARCHAR || ':' || coalesce(member[2]::VARCHAR, 'null')), ',')"""
_WITH_LAST_VALUES = DUCKDB.let(
    "lasts",
    "list_transform(place[2:], lambda key: list_position(json_keys(object)[:-:-1], key))",
    f"IF(starts_with(object, '{{\"'), replace(event, object, '{{' || {_MEMBERS} || '}}'), event)",
)
