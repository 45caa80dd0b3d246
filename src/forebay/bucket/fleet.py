"""Watches the ledgers of a bucket for one whose owner has fallen silent.

Only this machine's own clock counts, and it only decides when a takeover is tried.
"""

import threading
import time
from dataclasses import dataclass
from typing import Literal

from forebay.bucket.objects import Objects
from forebay.bucket.states import DamagedHead, Head, read_heads, state_tags
from forebay.config import Settings
from forebay.reports import LedgerStatus
from forebay.spool.migrations import VERSION

_REREADS_A_SECOND = 2  # of heads that keep changing, which are only for the status


@dataclass
class Seen:
    head: Head
    head_tag: str | None
    read_at: float
    tag: str | None
    since: float  # when it was first seen with that tag
    silent_seconds: float = 0.0

    @property
    def is_abandoned(self) -> bool:
        head = self.head
        if head.is_finished or self.head_tag != self.tag:
            return False
        return head.owner is None or self.silent_seconds >= head.takeover_after

    @property
    def state(self) -> Literal["owned", "abandoned", "finishing"]:
        return "abandoned" if self.is_abandoned else "finishing" if self.head.is_taken else "owned"

    def obstacle(self, settings: Settings, by_operator: bool = False) -> str | None:
        """Why a collector with these settings can't finish it."""
        if isinstance(self.head, DamagedHead):
            return self.head.damage
        if self.head.version != VERSION:
            return "another release of Forebay wrote it"
        sink = self.head.lacking_sink(settings, by_operator)
        remedy = ". Give it with --to, or use --forget-sink" * by_operator
        return sink and f"it needs the sink {sink}, which these settings lack{remedy}"


class Fleet:
    def __init__(self, objects: Objects) -> None:
        self.ledgers: dict[str, Seen] = {}
        self._objects = objects
        self._was_down = False
        self._lock = threading.Lock()

    def look(self) -> None:
        with self._lock:
            self._look()

    def _look(self) -> None:
        began, was_down, self._was_down = time.monotonic(), self._was_down, True
        tags = state_tags(self._objects)
        now = time.monotonic()
        stale = [name for name, tag in tags.items() if self._is_stale(name, tag, now)]
        heads = read_heads(self._objects, stale, despite_damage=True)
        ledgers = {}
        for name, tag in tags.items():
            seen = self.ledgers.get(name) or Seen(heads[name], tag, now, tag, now)
            if name in heads:
                # A later head than the tag's is harmless: the next look finds another tag.
                seen.head, seen.head_tag, seen.read_at = heads[name], tag, now
            if seen.tag != tag or was_down:  # an outage silences every owner
                seen.tag, seen.since = tag, now
            seen.silent_seconds = max(0.0, began - seen.since)
            ledgers[name] = seen
        self.ledgers, self._was_down = ledgers, False

    def _is_stale(self, name: str, tag: str | None, now: float) -> bool:
        if not (seen := self.ledgers.get(name)):
            return True
        is_old = (
            now - seen.read_at > len(self.ledgers) / _REREADS_A_SECOND or seen.head.owner is None
        )
        return tag != seen.head_tag and (tag == seen.tag or is_old)

    def unfinished(self, settings: Settings) -> list[LedgerStatus]:
        return [
            LedgerStatus(
                id=name,
                host=seen.head.host,
                state=seen.state,
                is_own=seen.head.owner == settings.spool_owner,
                silent_seconds=seen.silent_seconds,
                logs=seen.head.logs,
                backlog_events=seen.head.backlog_events,
                error=seen.obstacle(settings) if seen.is_abandoned else None,
            )
            for name, seen in self.ledgers.items()
            if not seen.head.is_finished
        ]
