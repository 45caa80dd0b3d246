"""Works out typed columns from a sample of a stream's events, and writes them as TOML."""

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, get_args

import msgspec

from forebay.config.streams import ColumnType, Stream, column_problem
from forebay.rows.columns import as_column, tolerant_json
from forebay.terminal import printable

_MAX_DEPTH = 8
_MAX_FIELDS = 10_000  # objects keyed by ids have no end of them
_MAX_CHARACTERS = 200  # a longer path is no column's name, and a longer string no time
_VALUES_AT_ONCE = 100_000
_MOST_LINES = 200
_COLUMN_TYPES = get_args(ColumnType)
_KINDS = {bool: "bool", int: "integer", float: "number", str: "string", list: "array"}
_FITS: dict[str, list[ColumnType]] = {
    "integer": ["int64", "float64"],
    "number": ["float64"],
    "string": ["timestamp"],
}
_TOO_LARGE = "too large a number"

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Suggestion(NamedTuple):
    path: str
    kind: ColumnType | None
    kinds: Counter[str]  # the events in which it is not null, by what their values are
    problem: str | None  # why it can't be a column


def suggest(
    events: Iterable[bytes], sink_problem: Callable[[str], str | None], stream: Stream
) -> tuple[int, list[Suggestion]]:
    """The number of events, and their fields with the commonest first.

    The declared columns come before those and keep their types, so that none is lost when the
    lines are pasted over them.
    """
    numbers = itertools.count()
    members = (m for event, _ in zip(events, numbers, strict=False) for m in _members(event, "", 1))
    fields: dict[str, Counter[str]] = {}
    while page := list(itertools.islice(members, _VALUES_AT_ONCE)):
        by_kind = defaultdict(list)
        for path, value in page:
            if path in fields or len(fields) < _MAX_FIELDS:
                fields.setdefault(path, Counter())
                by_kind[path, _KINDS.get(type(value), "object")].append(value)
        for (path, kind), values in by_kind.items():
            fields[path].update(_count(kind, values))
    taken = {path.lower(): path for path in (*stream.partition_by, *stream.columns)}
    all_kinds = {
        path: _as_column_types(counts, stream.own_columns.get(path))
        for path, counts in fields.items()
    }
    suggestions = [
        Suggestion(path, kind, all_kinds.pop(path, Counter()), None)
        for path, kind in stream.own_columns.items()
    ]
    for path, kinds in sorted(all_kinds.items(), key=lambda field: -field[1].total()):
        if set(kinds) == {"object"}:
            continue
        best: Any = next((kind for kind, _ in kinds.most_common() if kind in _COLUMN_TYPES), None)
        problem = column_problem(path) or sink_problem(path) if best else "no column can hold it"
        if path in stream.request_columns:
            problem = "clashes with a request column"
        if not problem and (other := taken.setdefault(path.lower(), path)) != path:
            problem = f"clashes with {json.dumps(other)}"
        suggestions.append(Suggestion(path, best, kinds, problem))
    return next(numbers), suggestions


def commonest(suggestions: list[Suggestion], declared: int) -> list[Suggestion]:
    return suggestions[: max(_MOST_LINES, declared)]


def as_toml(
    stream: str, events: int, suggestions: list[Suggestion], declared: int
) -> Iterator[str]:
    """Lines that are safe to print. The first `declared` suggestions are never left out."""
    plural = "s" * (events != 1)
    yield f"# From {events:,} event{plural}. Each line says how many of them have the field."
    yield f"[streams.{stream}.columns]"
    lines = [_line(suggestion, events) for suggestion in commonest(suggestions, declared)]
    width = min(48, max((len(setting) for setting, _ in lines), default=0))
    yield from (printable(f"{setting:{width}}  # {remark}") for setting, remark in lines)
    if left_out := len(suggestions) - len(lines):
        yield f"# {left_out:,} rarer fields are left out."


def _members(event: bytes, start: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Arrays are never decoded, and long strings are cut, so that no large value is kept."""
    for key, raw in itertools.islice(_decode_members(event).items(), _MAX_FIELDS):
        path = (start + key.replace(".", "\\."))[:_MAX_CHARACTERS]
        text = bytes(raw)
        if text.startswith(b"{"):
            yield path, {}
            if depth < _MAX_DEPTH:
                yield from _members(text, f"{path}.", depth + 1)
        elif text.startswith(b"["):
            yield path, []
        elif text.startswith(b'"'):
            yield path, msgspec.json.decode(text) if len(text) < _MAX_CHARACTERS else ""
        elif text != b"null":
            yield path, tolerant_json(text.decode())


def _count(kind: str, values: list[Any]) -> dict[str, int]:
    """Also how many of them fit each column type that they might."""
    counts = {kind: len(values)}
    if kind == "string":  # digits alone are more often an id than a time
        values = [text for text in values if not text.replace(".", "", 1).isdigit()]
    return counts | {t: len(values) - as_column(values, t).null_count for t in _FITS.get(kind, [])}


def _as_column_types(counts: Counter[str], declared: ColumnType | None) -> Counter[str]:
    kinds = Counter({kind: counts[kind] for kind in ("bool", "string", "array", "object")})
    if counts["number"] and declared != "int64":  # one float64 column holds the integers too
        kinds.update(float64=counts["float64"])
    else:
        kinds.update(int64=counts["int64"], float64=counts["number"])
    kinds[_TOO_LARGE] = counts["integer"] + counts["number"] - kinds["int64"] - kinds["float64"]
    if counts["timestamp"] > counts["string"] / 2:
        kinds.update(timestamp=counts["timestamp"], string=-counts["timestamp"])
    return +kinds


def _line(suggestion: Suggestion, events: int) -> tuple[str, str]:
    path, kind, kinds, problem = suggestion
    key = path if re.fullmatch(r"[\w-]+", path, re.ASCII) else json.dumps(path, ensure_ascii=False)
    remarks = [_share(kinds.total(), events)]
    if len(kinds) > 1 or not kind:
        shares = ", ".join(f"{name} {_share(n, kinds.total())}" for name, n in kinds.most_common())
        remarks.append(f"mixed: {shares}" if len(kinds) > 1 else next(iter(kinds)))
    setting = f'{key} = "{kind}"' if kind else key
    if problem:
        return f"# {setting}", "; ".join([*remarks, problem])
    return setting, "; ".join(remarks)


def _share(part: int, whole: int) -> str:
    """Never 100% or 0% by rounding."""
    if not part:
        return "0%"
    percent = 100 * part / whole
    return "<1%" if percent < 1 else ">99%" if 99 < percent < 100 else f"{percent:.0f}%"
