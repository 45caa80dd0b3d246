"""One process's hold on a ledger: it claims the state, works on a copy, and saves that.

Each save replaces only the version that this mount last wrote. So once another has claimed the
ledger, this one can record no plan and promise no time, and it learns of that at its next save.
"""

import contextlib
import logging
import secrets
import socket
import time
from collections import Counter

from msgspec.structs import replace

from forebay.bucket.objects import Objects, StoreError
from forebay.bucket.snapshot import Snapshots, check_whole
from forebay.bucket.states import (
    DamagedState,
    Head,
    State,
    Taker,
    encode_state,
    read_heads,
    read_state,
    state_path,
)
from forebay.config import Settings
from forebay.errors import Failure
from forebay.spool.base import Disowned
from forebay.spool.database import Database
from forebay.spool.filing import Filing
from forebay.spool.ledger import Ledger
from forebay.spool.migrations import VERSION
from forebay.spool.stranded import find_stranded

log = logging.getLogger(__name__)

_REST_SECONDS = 2.0  # after a failure, or each of a step's saves would wait for the store anew


class Contested(Failure):
    """Another collector has claimed the ledger first, or its owner has come back."""


class Mount(Ledger):
    def __init__(
        self, objects: Objects, settings: Settings, state: State, is_taken: bool = False
    ) -> None:
        """Raises Disowned if the state is no longer that one."""
        if state.head.version != VERSION:
            raise Failure(
                f"{objects.url}/{state_path(state.ledger)} is a ledger of version "
                f"{state.head.version}, not {VERSION}: use the release that wrote it"
            )
        self.name = state.ledger
        self.is_lost = False
        self.settings = settings
        self._objects = objects
        self._version = state.version
        self._head = replace(
            state.head,
            mounts=state.head.mounts + 1,
            mount=secrets.token_hex(8),
            owner=settings.spool_owner,
            host=socket.gethostname(),
            takeover_after=float(settings.takeover_after),
            is_taken=is_taken,
            is_finished=False,
        )
        if state.head.is_finished:
            self._head.sinks, self._head.filing = _first_takers(settings), Filing.of(settings)
        self._failure: tuple[float, StoreError] | None = None
        self._saved_changes = -1
        self._write(state.body)
        super().__init__(Database.temporary())
        self.snapshots = Snapshots(objects, self.name, self._head.mounts, self)
        self.snapshots.load(state, lambda: self._write(state.body) if self.is_due else None)
        self.db.execute("UPDATE spool SET id = ?, retired = false", [self.name])

    @property
    def is_due(self) -> bool:
        """Whether to save now, so that nobody takes this owner for dead."""
        return time.monotonic() - self._written_at >= self._head.takeover_after / 3

    def save_if_due(self) -> None:
        if self.is_due:
            self._save()

    def save(self) -> None:
        if self.db.changes() != self._saved_changes or self.is_due:
            self._save()

    def release(self, is_finished: bool) -> None:
        """Lets any collector have the ledger at once. It is the last save."""
        self._head = replace(self._head, owner=None, is_finished=is_finished)
        self._failure = None
        self._save()

    def _save(self) -> None:
        if self.is_lost:
            raise Disowned
        if self._failure and time.monotonic() < self._failure[0]:
            raise StoreError(str(self._failure[1]), self._failure[1].reason)
        try:
            body = self.snapshots.take()
            self._head = replace(self._head, logs=len(self.cuts.segments()), sinks=self._takers())
            if not self._head.is_taken:
                self._head.filing = Filing.of(self.settings)
            self._write(body)
        except StoreError as error:
            self._failure = time.monotonic() + _REST_SECONDS, error
            raise
        self._saved_changes = self.db.changes()

    def _takers(self) -> dict[str, Taker]:
        takers = {name: Taker(sink.location, {}) for name, sink in self.settings.sinks.items()}
        for cursor in self.cursors.all():
            if cursor.sink:
                takers[cursor.sink].waiting[cursor.stream] = 0
        for name, taker in takers.items():
            taker.waiting |= {s: tally.events for s, tally in self.cursors.backlog(name).items()}
        return takers

    def _write(self, body: bytes) -> None:
        began = time.monotonic()
        head = replace(self._head, revision=self._head.revision + 1, saved_at=time.time())
        self._head, content = head, encode_state(head, body)
        while not (version := self._objects.swap(state_path(self.name), content, self._version)):
            found = read_state(self._objects, self.name)
            if found.head.mount != head.mount:
                self.is_lost = True
                raise Disowned
            self._version = found.version  # an earlier write of this mount, whose reply was lost
            if found.head.revision == head.revision:
                version = found.version
                break
        self._version, self._written_at = version, began


def _first_takers(settings: Settings) -> dict[str, Taker]:
    """Writers may begin as soon as a head names their owner, so it must name their sinks too."""
    return {
        name: Taker(sink.location, dict.fromkeys(filter(sink.takes, settings.streams), 0))
        for name, sink in settings.sinks.items()
    }


def mount_own(objects: Objects, settings: Settings, former_owner: str) -> tuple[Mount, bool]:
    """For a collector that serves. Also returns whether this run of it had that ledger already.

    It goes on with the ledger of an earlier run if it can, which keeps the window of ids.
    """
    owners = [settings.spool_owner, former_owner, None]

    def is_free(head: Head) -> bool:
        is_own = head.owner == settings.spool_owner
        fits = head.version == VERSION and not head.lacking_sink(settings)
        return is_own or (head.owner in owners and fits)

    heads = {n: h for n, h in read_heads(objects, despite_damage=True).items() if is_free(h)}
    for name in sorted(heads, key=lambda n: (owners.index(heads[n].owner), -heads[n].saved_at)):
        state = read_state(objects, name)
        was_own = state.head.owner == settings.spool_owner
        with contextlib.suppress(Disowned):
            if is_free(state.head) and (was_own or _is_whole(objects, state)):
                return Mount(objects, settings, state), was_own
    # With an owner from the start, so that no other collector picks it.
    head = Head(
        owner=settings.spool_owner,
        takeover_after=float(settings.takeover_after),
        sinks=_first_takers(settings),
        filing=Filing.of(settings),
    )
    objects.create(state_path(name := secrets.token_hex(8)), encode_state(head, b""))
    return Mount(objects, settings, read_state(objects, name)), False


def _is_whole(objects: Objects, state: State) -> bool:
    """Asked before the claim, as writers may acknowledge events into a ledger from then on."""
    try:
        check_whole(objects, state)
    except DamagedState as error:
        log.warning("passing over the ledger %s: %s", state.ledger, error)
        return False
    return True


def mount_abandoned(objects: Objects, settings: Settings, ledger: str, revision: int) -> Mount:
    """Only if it is still of the revision that was found silent."""
    if (state := read_state(objects, ledger)).head.revision == revision:
        with contextlib.suppress(Disowned):
            mount = Mount(objects, settings, state, is_taken=True)
            # A head can't show all that a drain's new URLs would strand.
            for backlog in find_stranded(settings, mount, Counter()):
                raise backlog.refusal()
            return mount
    raise Contested("another collector is at it")
