"""Finds the backlogs that a handover to new settings would drop."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from forebay.config import Settings
from forebay.config.sinks import UNCLAIMED, is_fallback_lake, same_place
from forebay.config.streams import DEAD_LETTERS
from forebay.errors import BadSettings
from forebay.spool.cursors import Cursor, places_of, takers
from forebay.spool.handover import find_heirs, follows, left_at
from forebay.spool.ledger import Ledger


class Stranded(NamedTuple):
    """A backlog that new settings would not deliver."""

    sink: str
    location: str
    events: dict[str, int]  # by stream
    is_passed_over: bool

    def refusal(self) -> BadSettings:
        problem = "these settings would not send there: give that sink again"
        if self.is_passed_over:
            problem = "its new URL would skip, as another sink began there later: use a fresh URL"
        return BadSettings(
            f"the spool holds {sum(self.events.values())} events for the sink {self.sink} "
            f"({self.location}) that {problem} (--to {self.sink}=URL), or --forget-sink {self.sink}"
        )


def find_stranded(settings: Settings, ledger: Ledger, uncut: Counter[str]) -> list[Stranded]:
    """`uncut` counts, by stream, the events that the ledger doesn't know yet."""
    found = []
    before, cursors = ledger.cursors.sinks(), ledger.cursors.by_stream()
    places = {stream: places_of(stream, before) for stream in uncut}
    for stream, of_stream in cursors.items():
        places.setdefault(stream, {}).update({c.sink: c.location for c in of_stream if c.sink})
    for name, sink in before.items():
        waiting = Counter({s: n for s, n in uncut.items() if name in takers(s, before)})
        waiting.update({s: tally.events for s, tally in ledger.cursors.backlog(name).items()})
        events = {s: n for s, n in waiting.items() if not has_heir(name, places[s], s, settings)}
        skipped = {s: n for s, n in waiting.items() if _skips(name, cursors[s], settings, ledger)}
        if (events or skipped) and name not in settings.forget_sink:
            found.append(Stranded(name, sink.location, events | skipped, not events))
    return found


def has_heir(
    name: str, before: Mapping[str, str], stream: str, settings: Settings, by_name: bool = True
) -> bool:
    """`before` has the locations of the sinks that took the stream, by their names."""
    places = places_of(stream, settings.sinks)
    if (heir := find_heirs(before, places).get(name, name)) not in places:
        return False
    # A sink that nobody asked for must not get the backlog of one that somebody did.
    was_fallback = name in (DEAD_LETTERS, UNCLAIMED) and is_fallback_lake(before[name])
    may_move = by_name and (was_fallback or name not in settings.default_sinks)
    return may_move or same_place(places[heir], before[name])


def _skips(name: str, cursors: list[Cursor], settings: Settings, ledger: Ledger) -> bool:
    """Whether, in one stream, the sink would go on from a cursor that came to its new place after
    its own backlog began. Going back instead would repeat what that one has written."""
    active = {cursor.sink: cursor for cursor in cursors if cursor.sink}
    if not ((own := active.get(name)) and own.first_needed):
        return False
    places = places_of(own.stream, settings.sinks)
    heirs = find_heirs({sink: cursor.location for sink, cursor in active.items()}, places)
    if name not in heirs:  # its name may have gone to the cursor of another sink
        return any(own.first_needed < active[s].since for s, heir in heirs.items() if heir == name)
    place = places[heirs[name]]
    if same_place(place, own.location) or not (left := left_at(place, cursors)):
        return False
    return own.first_needed < left.since and not follows(ledger, own, left)
