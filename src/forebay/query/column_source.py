"""SQL, for DuckDB and Spark alike, that finds a typed column's value in `data` and `meta`."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from forebay.config.request import ARRIVED, RECORD, TIMESTAMP, field_in_record
from forebay.config.streams import keys_in_meta, split_path
from forebay.lake.catalog import StreamTable
from forebay.query.dialect import Dialect
from forebay.query.times import CALL_TIMES, microseconds, true_time


class JsonValues(NamedTuple):
    """How an engine holds one value of an event, and converts it."""

    sql: Dialect
    at: Callable[..., str]  # takes a column of JSON, and keys
    or_else: Callable[[str, str], str]  # the second value, if the first is missing or null
    as_text: Callable[[str], str]  # a value's JSON
    name: str  # the rest is SQL over a value of this name
    conversions: Mapping[str, str]  # by column type
    time_parts: tuple[str, str, str]  # as `microseconds` takes them
    for_floats: Callable[[str], str] = lambda column: column  # takes and gives JSON


def column_value(json: JsonValues, data: str, path: str, table: StreamTable) -> str:
    """SQL for the very values that `rows.columns` gives the field."""
    sql, kind, meta = json.sql, table.columns[path], "meta"
    if kind == "float64":
        data, meta = json.for_floats(data), json.for_floats(meta)
    value = json.at(data, *split_path(path))
    if keys := keys_in_meta(path):
        value = json.or_else(value, json.at(meta, *keys))
    if path in table.request_columns and (field := field_in_record(path)):
        value = json.at("meta", RECORD, field)
    if kind != "timestamp":
        return sql.let(json.name, value, json.conversions[kind])
    micros = microseconds(sql, *json.time_parts, table.time_zone)
    if path != TIMESTAMP:
        return f"{sql.from_micros}({sql.let(json.name, value, micros)})"
    is_call = f"contains(meta, '{ARRIVED}')"
    every = [json.at(data if column == "data" else column, key) for column, key in CALL_TIMES]
    values = f"IF({is_call}, {sql.array(every)}, {sql.array([value])})"
    arrived = json.as_text(json.at("meta", RECORD, ARRIVED))
    arrived = f"IF({is_call}, try_cast({arrived} AS BIGINT), NULL)"
    true = true_time(sql, [sql.item("times", n) for n in range(len(CALL_TIMES))], arrived)
    return f"{sql.from_micros}({sql.let('times', sql.each(json.name, values, micros), true)})"
