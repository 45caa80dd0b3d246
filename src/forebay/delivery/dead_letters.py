"""Puts what a sink refuses back into the spool, as dead letters."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from tempfile import SpooledTemporaryFile

import msgspec

from forebay.config.streams import DEAD_LETTERS
from forebay.config.values import MIB
from forebay.rows.dead_letters import DeadLetter
from forebay.rows.schema import SCHEMA
from forebay.sinks.base import Refused, Written
from forebay.spool.base import Lane, Spool
from forebay.spool.cursors import Recipient
from forebay.spool.frames import KEY_BYTES, Group, pack_lengths

_KEY_AS_ID = re.compile("[0-9a-f]{32}")
_FRAME_EVENTS = 4096
# More than a batch holds, but for one huge request of version 1. The ledger takes them in one go.
_MAX_KEYS = 500_000

_Origin = tuple[str | None, str | None, str | None]  # source, version and meta
_decode_groups = msgspec.msgpack.Decoder(list[Group]).decode


@dataclass
class Refusals:
    """Of one stream, in one try at a batch."""

    count: int = 0
    letters: int = 0
    keys: bytearray = field(default_factory=bytearray)  # of those with an id from their client


class Letters:
    """Those of one try. A sink may refuse millions, so they wait in a file until the try works."""

    def __init__(self, plan: str, recipients: dict[str, Recipient], folder: str | None) -> None:
        self.refusals: defaultdict[str, Refusals] = defaultdict(Refusals)
        self._plan = plan
        self._recipients = recipients
        self._file = SpooledTemporaryFile(MIB, dir=folder)  # noqa: SIM115 (see `close`)
        self._frames: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)

    def take(self, stream: str, written: Written) -> None:
        """Empties `written.refused`."""
        refused, written.refused, refusals = written.refused, [], self.refusals[stream]
        refusals.count += sum(len(some.rows) for some in refused)
        if not refused or stream == DEAD_LETTERS:  # a refused one makes no other: a lake has it
            return
        refusals.letters = refusals.count
        for groups in self._encode(stream, refused):
            start = self._file.tell()
            self._frames[stream].append((start, self._file.write(msgspec.msgpack.encode(groups))))

    def store(self, stream: str, spool: Spool) -> None:
        """Call it after the last `take`. Returns once they are synced."""
        if stream not in self._frames:
            return
        with own_lane(spool) as lane:
            for start, length in self._frames[stream]:
                self._file.seek(start)
                lane.commit([lane.encode(_decode_groups(self._file.read(length)))])

    def close(self) -> None:
        self._file.close()

    def _encode(self, stream: str, refused: list[Refused]) -> Iterator[list[Group]]:
        """The groups of each frame."""
        names, keys = self._recipients[stream].sinks, self.refusals[stream].keys
        letters: defaultdict[_Origin, dict[bytes, bytes]] = defaultdict(dict)
        for number, (reason, id, origin, data) in enumerate(_events(refused), 1):
            # The same after a crash or a renaming, so that the sequencer drops the repeat.
            key = blake2b(f"{names[0]} {self._plan} {id}".encode(), digest_size=KEY_BYTES)
            letter = DeadLetter(stream, reason, "sink", names[-1], id, msgspec.Raw(data))
            letters[origin][key.digest()] = letter.encode()
            if len(keys) < _MAX_KEYS * KEY_BYTES and _KEY_AS_ID.fullmatch(id):
                keys += bytes.fromhex(id)
            if number % _FRAME_EVENTS == 0:
                yield _groups(letters)
                letters.clear()
        if letters:
            yield _groups(letters)


@contextlib.contextmanager
def own_lane(spool: Spool) -> Iterator[Lane]:
    """It has no quota, so that a full spool can still drain."""
    lane = spool.open_lane()
    try:
        yield lane
    finally:
        lane.close_segment()


def _events(refused: list[Refused]) -> Iterator[tuple[str, str, _Origin, str]]:
    for rows, reason in refused:
        for part in rows.select(SCHEMA.names).drop_columns("received_at").to_batches(_FRAME_EVENTS):
            for id, source, version, meta, data in zip(*part.to_pydict().values(), strict=True):
                yield reason, id, (source, version, meta), data


def _groups(letters: dict[_Origin, dict[bytes, bytes]]) -> list[Group]:
    return [
        Group(
            DEAD_LETTERS,
            *origin,
            b"".join(by_key.values()),
            pack_lengths(list(map(len, by_key.values()))),
            b"".join(by_key),
        )
        for origin, by_key in letters.items()
    ]
