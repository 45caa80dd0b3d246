"""`state/LEDGER`: who owns a ledger and what it owes, on one line of JSON, and then its rows."""

import re
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from forebay.bucket.objects import Objects, StoreError, Version, side_by_side
from forebay.config import Settings
from forebay.spool.filing import Filing
from forebay.spool.migrations import VERSION
from forebay.spool.stranded import has_heir

_LEDGER_NAME = re.compile("[0-9a-f]{16}")


class DamagedState(StoreError):
    """It, or one of its pages, can't be read."""


class Taker(msgspec.Struct):
    """A sink, as a ledger knows it."""

    location: str
    waiting: dict[str, int]  # the events that it lacks, for each stream that it takes


class Head(msgspec.Struct, kw_only=True):
    version: int = VERSION
    revision: int = 0  # grows with each write, so that no version of the object comes twice
    mounts: int = 0
    mount: str = ""  # random, so that a process knows its own write when the reply is lost
    owner: str | None = None  # the run of a collector whose writers may begin logs here
    host: str = ""
    is_taken: bool = False  # its owner only finishes it, and takes no events
    takeover_after: float = 0.0  # the owner writes several times within this
    is_finished: bool = False  # it has no owner, and all its logs are delivered
    saved_at: float = 0.0
    logs: int = 0
    sinks: dict[str, Taker] = {}
    filing: Filing = msgspec.field(default_factory=Filing)  # of the last owner that took events

    @property
    def backlog_events(self) -> int:
        return max((sum(sink.waiting.values()) for sink in self.sinks.values()), default=0)

    def as_recorded(self, settings: Settings) -> Settings:
        """Which events a sink gets, and how they are filed, must not depend on who takes over."""
        settings, recorded = self.filing.fill_in(settings), self.filing.sinks
        sinks = {n: recorded[n].applied_to(s) for n, s in settings.sinks.items() if n in recorded}
        return replace(settings, sinks=settings.sinks | sinks)

    def lacking_sink(self, settings: Settings, by_operator: bool = False) -> str | None:
        """One that these settings can't deliver to. Only an operator may redirect or forget one."""
        for name, sink in () if self.is_finished else self.sinks.items():
            if by_operator and name in settings.forget_sink:
                continue
            for stream in sink.waiting:  # a log may hold events of any past its last cut
                before = {n: s.location for n, s in self.sinks.items() if stream in s.waiting}
                if not has_heir(name, before, stream, settings, by_name=by_operator):
                    return f"{name} ({sink.location})"
        return None


class DamagedHead(Head, kw_only=True):
    """Stands in for one that can't be read. It is of no version, so nobody mounts its ledger."""

    version: int = 0
    host: str = "an unknown host"
    damage: str


class State(NamedTuple):
    ledger: str
    head: Head
    body: bytes
    version: Version


def state_path(ledger: str) -> str:
    return f"state/{ledger}"


def encode_state(head: Head, body: bytes) -> bytes:
    return msgspec.json.encode(head) + b"\n" + body


def read_state(objects: Objects, ledger: str) -> State:
    where = f"{objects.url}/{state_path(ledger)}"
    if not (found := objects.get(state_path(ledger))):
        raise StoreError(f"{where} was removed")
    line, _, body = found[0].partition(b"\n")
    try:
        return State(ledger, msgspec.json.decode(line, type=Head), body, found[1])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedState(f"{where} is damaged: {error}") from None


def state_tags(objects: Objects) -> dict[str, str | None]:
    """By ledger. Other files, such as a tool that copies folders may leave, stop no collector."""
    return {e.name: e.tag for e in objects.listing("state") if _LEDGER_NAME.fullmatch(e.name)}


def read_heads(
    objects: Objects, ledgers: list[str] | None = None, despite_damage: bool = False
) -> dict[str, Head]:
    """By default, of all ledgers. `despite_damage` is for work that needn't know every one."""

    def read(ledger: str) -> Head:
        try:
            return read_state(objects, ledger).head
        except DamagedState as error:
            if not despite_damage:
                raise
            return DamagedHead(damage=str(error))

    if ledgers is None:
        ledgers = list(state_tags(objects))
    return dict(zip(ledgers, side_by_side(read, ledgers), strict=True))
