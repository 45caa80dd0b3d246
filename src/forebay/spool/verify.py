"""Reads a spool from end to end. Takes no lock and changes nothing, so a collector may run."""

import contextlib
import os
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from forebay.config import Settings
from forebay.errors import Failure
from forebay.spool.base import Spool
from forebay.spool.cuts import SegmentState
from forebay.spool.damage import copy_name, may_be_torn, total_damage
from forebay.spool.disk import Disk
from forebay.spool.ledger import FILE_NAME, Ledger
from forebay.spool.owner import check_backlogs, spool_errors
from forebay.spool.reader import read_pieces


@dataclass
class Findings:
    segments: int = 0
    events: int = 0
    damage: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_earlier_damage(self, spool: Spool, folder: str) -> None:
        if lost := total_damage(spool).lost_events:
            self.damage.append(f"{folder} records at least {lost} events lost earlier")
        elif copies := len(spool.damage()):
            self.notes.append(f"{folder} holds {copies} copies of bytes skipped earlier")


def verify_spool(settings: Settings, advance: Callable[[int], object]) -> Findings:
    """Raises what would stop a start. `advance` is told of the bytes that have been read."""
    disk, findings = Disk(settings.spool), Findings()
    with spool_errors(settings.spool):
        _check_writable(settings.spool)
        states, spent = _read_ledger(settings, disk, findings)
        for segment in disk.names() if disk.folder.exists() else ():
            if segment in spent:  # it is delivered, or a copy that was not finished
                continue
            with contextlib.suppress(FileNotFoundError):  # delivered since it was listed
                cut_to = states.get(segment, SegmentState()).cut_to
                _verify_segment(disk, segment, cut_to, findings, advance)
        findings.add_earlier_damage(disk, str(disk.damaged))
    return findings


def _check_writable(spool: str) -> None:
    nearest = next(path for path in (Path(spool), *Path(spool).parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise Failure(f"cannot use {spool} as the spool: {nearest} is not a writable folder")


def _read_ledger(
    settings: Settings, disk: Disk, findings: Findings
) -> tuple[dict[str, SegmentState], set[str]]:
    """The segments' states, and those that no sink needs."""
    path = Path(settings.spool, FILE_NAME)
    if not (path.exists() and path.stat().st_size):
        if disk.folder.exists() and disk.names():
            findings.damage.append(f"{path} is gone, so a start would deliver all segments anew")
        return {}, set()
    with contextlib.closing(sqlite3.connect(path)) as database:
        [(verdict,)] = database.execute("PRAGMA quick_check(1)")
    if verdict != "ok":
        raise sqlite3.DatabaseError(" ".join(verdict.split()))
    with contextlib.closing(Ledger.inspect(settings.spool)) as ledger:
        check_backlogs(settings, ledger, disk)
        # In this order, so that a segment that delivery is just letting go of is not missed.
        states = ledger.cuts.segments()
        gone = {name for name, state in states.items() if state.cut_to} - set(disk.names())
        gone -= (spent := set(ledger.cuts.spent_segments()))
        for segment in sorted(gone & ledger.cuts.segments().keys()):
            findings.damage.append(f"{disk.path(segment)} was removed before its delivery")
    return states, spent


def _verify_segment(
    disk: Disk, segment: str, cut_to: int, findings: Findings, advance: Callable[[int], object]
) -> None:
    with contextlib.closing(disk.open(segment)) as file:
        if not (file.size() or cut_to):  # its writer may not have locked it yet
            return
        published = file.published()
        end = max(cut_to, file.size() if published is None else published)
        findings.segments += 1
        for piece in read_pieces(file, segment, 0, end):
            advance(piece.end - piece.start)
            if piece.frame:
                findings.events += sum(group.count for group in piece.frame.groups)
                continue
            where = piece.describe(disk)
            # Bytes that were valid when they were cut can't be a torn write.
            was_valid = piece.start < cut_to and copy_name(piece) not in disk.damage()
            if piece.end < end or was_valid or not may_be_torn(file, piece):
                findings.damage.append(f"{where} fail their checksum, and will be skipped")
            else:
                findings.notes.append(f"{where} are a torn write, and will be discarded")
