"""A stream's fields, as `forebay columns` finds them, and how they fit its declared columns."""

from collections import Counter
from functools import partial

import msgspec
import pyarrow as pa

from forebay.config import Settings
from forebay.config.streams import ColumnType, Stream
from forebay.config.values import MIB
from forebay.errors import Failure
from forebay.notes import Notes
from forebay.query.console.stored import goes_to_a_lake, stored_table
from forebay.query.console.waiting import DELIVERY_IS_SILENT, read_waiting
from forebay.query.sampling import quick_sample
from forebay.query.suggestions import as_toml, commonest, suggest
from forebay.rows.columns import with_columns
from forebay.sinks.columns import column_problem
from forebay.spool.cuts import Waiting

_SAMPLED_EVENTS = 5000  # from the spool, and as many from the lake
_SAMPLED_BYTES = 32 * MIB  # from the lake
_NO_LAKE = (
    "This collector writes the stream to no lake, so its events can be sampled only while they "
    "wait in the spool. Live events shows them as they arrive."
)


class Field(msgspec.Struct):
    path: str
    kinds: dict[str, int]  # how many events have a value of each kind there, the commonest first
    column: str | None  # the declared type
    suggested: str | None
    problem: str | None  # why it can't be a column
    misfits: int  # values that are null in the declared column, or would be in the suggested one
    example: str | None  # one of those, as JSON


def describe(settings: Settings, waiting: Waiting | None, name: str) -> bytes:
    """As JSON."""
    stream, warnings = settings.streams[name], [] if waiting else [DELIVERY_IS_SILENT]
    rows, _ = read_waiting(settings, name, waiting, _SAMPLED_EVENTS)
    in_spool: Counter[bytes] = Counter(rows["data"].cast(pa.binary()).to_pylist())
    stored: Counter[bytes] = Counter()
    try:
        stored.update(quick_sample(stored_table(settings, name), _SAMPLED_EVENTS, _SAMPLED_BYTES))
    except Failure as failure:
        warnings.append(f"Only events in the spool were looked at: {failure}.")
    if not goes_to_a_lake(settings, name):
        warnings.append(_NO_LAKE)
    events = list((in_spool | stored).elements())  # one that was delivered meanwhile is in both
    declared = stream.own_columns
    count, suggestions = suggest(events, partial(column_problem, settings, name), stream)
    shown = commonest(suggestions, len(declared))
    notes = _misfits(events, {s.path: s.kind for s in shown if s.kind and not s.problem}, stream)
    fields = [
        Field(
            path,
            dict(kinds.most_common()),
            declared.get(path),
            kind,
            problem,
            notes.counts["column_misfits", path],
            notes.examples.get(("column_misfits", path)),
        )
        for path, kind, kinds, problem in shown
    ]
    lines = as_toml(name, count, suggestions, len(declared))
    return msgspec.json.encode(
        {
            "events": count,
            "fields": fields,
            "more_fields": len(suggestions) - len(fields),
            "toml": "".join(f"{line}\n" for line in lines) if count else "",
            "warnings": warnings,
        }
    )


def _misfits(events: list[bytes], columns: dict[str, ColumnType], stream: Stream) -> Notes:
    """By the code that delivery uses."""
    notes = Notes()
    if events:
        data = pa.array(events, pa.binary()).cast(pa.string())
        rows = pa.table([data, pa.nulls(len(data), pa.string())], names=["data", "meta"])
        with_columns(rows, columns, notes, stream.time_zone)
    return notes
