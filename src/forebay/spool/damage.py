"""What is kept in `SPOOL/damaged`: copies of bytes that are no frames, and records of lost events.

They stay, and so does the alarm, until the operator removes the folder. A record's name holds its
count, so that one listing gives the total, and meeting the same damage again adds nothing.
"""

import contextlib
import logging
import re
from collections import Counter
from typing import NamedTuple

import msgspec

from forebay.config.values import MIB
from forebay.spool.base import Segment, Spool
from forebay.spool.frames import HEADER, MAGIC, decode_payload, header
from forebay.spool.reader import Piece

log = logging.getLogger(__name__)

_RECORD = re.compile(r"lost\.(\d+)\.([^.]*)\.([^.]*)\.(.+)")
_MAX_FRAME_BYTES = 256 * MIB


class Damage(NamedTuple):
    copied_bytes: int
    lost_events: int  # at least


def copy_name(damage: Piece) -> str:
    return f"{damage.segment}-at-{damage.start}"


def set_aside(spool: Spool, file: Segment, damage: Piece, torn: bool = False) -> None:
    """Keeps a copy of bytes that can't be delivered, and says so."""
    _, start, end, _ = damage
    blocks = (file.read(at, min(MIB, end - at)) for at in range(start, end, MIB))
    copy, where = spool.keep_damage(copy_name(damage), blocks), damage.describe(spool)
    if torn:
        log.warning("discarded %s, a torn write at its end; a copy is in %s", where, copy)
    else:
        log.error(
            "DAMAGED SPOOL: skipped %s that fail their checksum; a copy is in %s", where, copy
        )


def may_be_torn(file: Segment, damage: Piece) -> bool:
    """For a segment's end. A frame that has its whole length may have been acknowledged."""
    if file.next_start(damage.start):  # where frames are kept apart, each is written whole
        return False
    found, payload = _as_one_frame(file, damage)
    if len(found) < HEADER.size or not payload:
        return True
    _, length, checksum = HEADER.unpack(header(payload, damage.segment, damage.start))
    if HEADER.unpack(found)[1] == length or HEADER.unpack(found)[2] == checksum:
        return False
    content = found + payload
    starts = (magic.start() for magic in re.finditer(MAGIC, content[: len(MAGIC) - HEADER.size]))
    return all(
        at + HEADER.size + HEADER.unpack_from(content, at)[1] > len(content) for at in starts
    )


def events_in(file: Segment, damage: Piece) -> int:
    """As many as can still be made out."""
    found, content = _as_one_frame(file, damage)
    events, rest = 0, memoryview(content)
    while rest:
        payload = rest[: HEADER.unpack(found)[1] or None]
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            events += sum(group.count for group in decode_payload(payload).groups)
        rest = rest[len(payload) :]
        found, rest = bytes(rest[: HEADER.size]), rest[HEADER.size :]
    return events


def _as_one_frame(file: Segment, damage: Piece) -> tuple[bytes, bytes]:
    length = min(max(0, damage.end - damage.start - HEADER.size), _MAX_FRAME_BYTES)
    return file.read(damage.start, HEADER.size), file.read(damage.start + HEADER.size, length)


def record_loss(
    spool: Spool, events: int, where: str, text: str, stream: str = "", cursor: int = 0
) -> None:
    """`where` names the place in the spool. `events` is 0 if nothing tells how many there were."""
    spool.keep_damage(f"lost.{events}.{stream}.{cursor}.{where}", [f"{text}\n".encode()])
    log.error("DAMAGED SPOOL: %s", text)


def has_loss(spool: Spool, where: str, stream: str, cursor: int) -> bool:
    return any(name.endswith(f".{stream}.{cursor}.{where}") for name in spool.damage())


def total_damage(spool: Spool) -> Damage:
    copied_bytes = 0
    places: Counter[tuple[str, str, str]] = Counter()
    for name, size in spool.damage().items():
        if record := _RECORD.fullmatch(name):
            place = record[2], record[3], record[4]
            places[place] = max(places[place], int(record[1]))
        else:
            copied_bytes += size
    by_cursor: Counter[tuple[str, str]] = Counter()
    for (stream, cursor, _), events in places.items():
        by_cursor[stream, cursor] += events
    by_stream: Counter[str] = Counter()
    for (stream, _), events in by_cursor.items():  # each sink meets the same damage
        by_stream[stream] = max(by_stream[stream], events)
    return Damage(copied_bytes, max(by_stream.total(), bool(places)))
