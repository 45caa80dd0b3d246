"""Judges the values that don't fit. A stray one, or one that is past, is only a notice."""

from collections.abc import Iterator, Mapping

from forebay.admin.status import Finding, Severity, Status
from forebay.admin.traffic import MANY
from forebay.notes import WORDS, what_happened
from forebay.reports import Note

NEWS_SECONDS = 3600.0  # what nothing can undo is listed for this long, or it would hide others
_GOING_ON_SECONDS = 300.0  # past the flush interval, since a lake sees values only as it writes
_LARGE_SHARE = 0.1  # of a stream's events, at which even a few are a problem
_MAX_LISTED = 10

_Key = tuple[str, str, str]


def distinct_misfits(status: Status) -> dict[_Key, Note]:
    """Sinks that take the same stream make the same notes, and each counts once."""
    notes = (note for sink in status.sinks.values() for note in sink.notes if note.kind in WORDS)
    return {(n.stream, n.kind, n.path): n for n in sorted(notes, key=lambda note: note.count)}


class Misfits:
    def __init__(self) -> None:
        self._counts_when_calm: dict[_Key, int] = {}

    def findings(
        self, status: Status, flush_interval: float, changed_at: Mapping[str, float]
    ) -> Iterator[Finding]:
        """A reload that changed a stream, at `changed_at`, may have been the remedy."""
        listed: list[tuple[Severity, Note]] = []
        for key, note in distinct_misfits(status).items():
            age = status.time - note.last_seen
            is_mended = note.last_seen <= changed_at.get(note.stream, 0)
            if is_mended or age > flush_interval + _GOING_ON_SECONDS:
                self._counts_when_calm[key] = note.count
            new = note.count - self._counts_when_calm.get(key, 0)
            # With none since the start, they are of an earlier run's backlog, whatever its size.
            events = status.events.get(note.stream)
            if new >= MANY or (events and new >= _LARGE_SHARE * events):
                listed.append(("warning", note))
            elif not is_mended and age < NEWS_SECONDS:
                listed.append(("notice", note))
        listed.sort(key=lambda item: (item[0] == "notice", -item[1].count))
        for severity, note in listed[:_MAX_LISTED]:
            what = what_happened(note.stream, note.kind, note.path, note.count)
            yield Finding("misfits", note.stream, severity, what, WORDS[note.kind][1], note.example)
        if rest := listed[_MAX_LISTED:]:
            (severity, note), what = rest[0], f"{len(rest):,} more fields have such values."
            yield Finding("misfits", note.stream, severity, what, "See `forebay status --json`.")
