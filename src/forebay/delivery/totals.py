"""What one sink has done since delivery started. It outlives a reload."""

import logging
import time
from collections import Counter

from msgspec.structs import replace

from forebay.notes import WORDS, Notes, describe
from forebay.reports import Note

log = logging.getLogger(__name__)

_REMINDER_SECONDS = 3600.0


class SinkTotals:
    def __init__(self, name: str) -> None:
        self._name = name
        self._notes: dict[tuple[str, str, str], Note] = {}
        self._logged_at: dict[tuple[str, str, str], float] = {}
        self.delivered_events = 0
        self.dead_letters = 0
        self.failures = 0
        self.refused_in_a_row: Counter[str] = Counter()  # by stream

    def add_notes(self, stream: str, notes: Notes) -> None:
        for (kind, path), count in notes.counts.items():
            key = stream, kind, path
            note = Note(stream, kind, path, count, notes.examples.get((kind, path)), time.time())
            if time.monotonic() >= self._logged_at.get(key, -_REMINDER_SECONDS) + _REMINDER_SECONDS:
                self._logged_at[key] = time.monotonic()
                if kind in WORDS:
                    log.warning("sink %s: %s", self._name, describe(*key, count))
            earlier = self._notes.get(key)
            self._notes[key] = replace(note, count=count + (earlier.count if earlier else 0))

    def forget_examples(self) -> None:
        self._notes = {key: replace(note, example=None) for key, note in self._notes.items()}

    def notes(self) -> list[Note]:
        return list(self._notes.values())

    def counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for note in self._notes.values():
            counts[note.kind] += note.count
        return counts
