"""What is worth telling about rows that were stored all the same, such as values that don't fit."""

from collections import Counter

from msgspec import Struct, field

_EXAMPLE_CHARACTERS = 80

# By the kind of note: what happened, and the remedy. Other kinds are only counted.
WORDS = {
    "column_misfits": (
        "didn't fit the column's type, so the column is null",
        "Correct the sender or the type; `data` still holds the value.",
    ),
    "time_fallbacks": (
        "held no usable time, so the event is filed under the time it arrived",
        "Correct the sender or time_field.",
    ),
    "times_read_as_utc": (
        "had no offset, and so counted as UTC",
        'Set the stream\'s time_zone, to "UTC" if that is right.',
    ),
    "partition_fallbacks": (
        "could not name a partition, so the event is in a fallback folder",
        "Correct the sender or partition_by.",
    ),
}

FILTERED = "filtered"  # left out by the sink's `where`

# What erasures did to a sink's events, as the status says it.
ERASED, REDACTED, ERASURES_UNREAD = ERASURES = {
    "erased": "erased",
    "redacted": "redacted",
    "erasures_unread": "batches written while a record of erasures could not be read",
}


class Notes(Struct):
    """Keyed by the kind of note and a field's path, which is "" for a note on whole rows."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    examples: dict[tuple[str, str], str] = {}

    def add(self, kind: str, count: int, path: str = "", example: str | None = None) -> None:
        """`example` is one of the values, as JSON. The latest is kept."""
        if count:
            self.counts[kind, path] += count
            if example is not None:
                self.examples[kind, path] = example[:_EXAMPLE_CHARACTERS]

    def by_kind(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for (kind, _), count in self.counts.items():
            totals[kind] += count
        return totals


def describe(stream: str, kind: str, path: str, count: int, example: str | None = None) -> str:
    """Takes a kind that has WORDS. An example is private, so the collector's log gets none."""
    return f"{what_happened(stream, kind, path, count, example)} {WORDS[kind][1]}"


def what_happened(stream: str, kind: str, path: str, count: int, example: str | None = None) -> str:
    plural = "s" * (count != 1)
    subject = f"value{plural} of {path}" if path else f"event{plural}"
    such_as = f" (such as {example})" if example else ""
    return f"Stream {stream}: {count:,} {subject}{such_as} {WORDS[kind][0]}."
