"""Rows as lines of JSON, for NDJSON files and broker messages."""

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from forebay.rows.types import DATA_MARK

_encode_lines = msgspec.json.Encoder().encode_lines


def as_lines(texts: pa.ChunkedArray) -> pa.Buffer:
    """The texts in one buffer, with a line feed after each."""
    return back_to_back(pc.binary_join_element_wise(texts, "", "\n"))


def back_to_back(texts: pa.ChunkedArray) -> pa.Buffer:
    if not len(texts):
        return pa.py_buffer(b"")
    joined = texts.chunk(0) if texts.num_chunks == 1 else texts.combine_chunks()  # which copies
    _, offsets, data = joined.buffers()
    starts = memoryview(offsets).cast("B").cast("q" if joined.type == pa.large_string() else "i")
    return data[starts[joined.offset] : starts[joined.offset + len(joined)]]


def json_lines(table: pa.Table) -> pa.ChunkedArray:
    """Each row as one JSON object, with `meta` and `data` as objects."""
    parts: list[object] = []
    for name in table.column_names:
        column = table[name]
        if name == "id":
            column = pc.binary_join_element_wise('"', column, '"', "")
        elif name == "meta":
            column = pc.replace_substring(column, DATA_MARK, DATA_MARK.replace(",", ", "))
        elif name != "data":
            column = _as_json(column)
        key = ("," if parts else "{") + msgspec.json.encode(name).decode() + ":"
        parts += [key, pc.fill_null(column, "null")]
    return pc.binary_join_element_wise(*parts, "}", "")


def _as_json(column: pa.ChunkedArray) -> pa.Array:
    if pa.types.is_timestamp(column.type):
        # Arrow formats a time without a zone many times faster.
        text = column.cast(pa.timestamp("us")).cast(pa.string())
        return pc.binary_join_element_wise(
            '"', pc.binary_replace_slice(text, 10, 11, "T"), 'Z"', ""
        )
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return column.cast(pa.string())
    distinct = column.combine_chunks().dictionary_encode()
    values = _encode_lines(distinct.dictionary.to_pylist()).splitlines()
    return pa.array(values, pa.string()).take(distinct.indices)
