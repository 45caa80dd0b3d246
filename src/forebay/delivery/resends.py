"""Lets an event that a sink refused, or lost to damage, through to that sink when it is sent again.

The resend has the same id, so it is a repeat to every other sink. But the client may have repaired
the event, and was told 200.
"""

import contextlib
from collections.abc import Iterator
from hashlib import blake2b
from itertools import accumulate

from msgspec.structs import replace

from forebay.spool.base import Spool
from forebay.spool.cuts import Span
from forebay.spool.frames import KEY_BYTES, Frame, Group, pack_lengths
from forebay.spool.keys import Keys
from forebay.spool.ledger import Ledger
from forebay.spool.reader import read_pieces


def resends(spool: Spool, spans: list[Span], refused: dict[bytes, list[str]]) -> Iterator[Group]:
    """`refused` has the sinks that lack each key. Each group is for those sinks alone."""
    for span in spans:
        with contextlib.closing(spool.open(span.segment)) as file:
            for piece in read_pieces(file, span.segment, span.start, span.end):
                if piece.frame:
                    yield from _of_frame(piece.frame, refused)


def _of_frame(frame: Frame, refused: dict[bytes, list[str]]) -> Iterator[Group]:
    serial = frame.first_serial
    for group in (part for whole in frame.groups for part in whole.by_meta()):
        ends = list(accumulate(memoryview(group.lengths).cast("I"), initial=0))
        for index in range(len(group.keys) // KEY_BYTES):
            key = bytes(group.keys[index * KEY_BYTES : (index + 1) * KEY_BYTES])
            if (sinks := refused.pop(key, None)) and group.sinks is None:  # or else it's a replay
                # The same after a crash, so that the sequencer drops a second copy.
                own_key = blake2b(f"{frame.lane}-{serial + index}".encode(), digest_size=KEY_BYTES)
                yield replace(
                    group,
                    data=bytes(group.data[ends[index] : ends[index + 1]]),
                    lengths=pack_lengths([ends[index + 1] - ends[index]]),
                    keys=own_key.digest(),
                    sinks=sinks,
                    ids=[key.hex()],
                )
        serial += group.count


def key_lists(ledger: Ledger) -> list[Keys]:
    return [ledger.keys, ledger.import_keys]


def sound_keys(spool: Spool, spans: list[Span]) -> set[bytes]:
    """Those of the first copies that can still be read."""
    keys: set[bytes] = set()
    for span in spans:
        with (
            contextlib.suppress(FileNotFoundError),
            contextlib.closing(spool.open(span.segment)) as file,
        ):
            pieces = read_pieces(file, span.segment, span.start, span.end)
            for frame in (piece.frame for piece in pieces if piece.frame):
                first = frame.first_serial
                for group in frame.groups:
                    repeats = set().union(*span.repeats_among(first, first + group.count))
                    numbered = enumerate(_each(bytes(group.keys)), first)
                    keys.update(key for serial, key in numbered if serial not in repeats)
                    first += group.count
    return keys


def lost_keys(ledger: Ledger, spans: list[Span], sound: set[bytes]) -> bytes:
    """Those of the spans' cuts that aren't sound. Some may be another stream's, to no effect."""
    lost: list[bytes] = []
    for added in {tuple(span.keys_of_cut) for span in spans if span.keys_of_cut}:
        for keys, (start, stop) in zip(key_lists(ledger), added, strict=True):
            if kept := range(max(start, keys.positions().start), stop):
                lost += (key for key in _each(keys.read(kept)) if key not in sound)
    return b"".join(sorted(lost))


def _each(keys: bytes) -> Iterator[bytes]:
    return (keys[start : start + KEY_BYTES] for start in range(0, len(keys), KEY_BYTES))
