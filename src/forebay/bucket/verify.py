"""Reads all that a spool in a bucket has yet to deliver. Changes nothing, so collectors may run."""

import contextlib
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial

from forebay.bucket import logs
from forebay.bucket.objects import Objects, side_by_side
from forebay.bucket.snapshot import Snapshots
from forebay.bucket.spool import BucketSpool
from forebay.bucket.states import DamagedState, read_heads, read_state
from forebay.config import Settings
from forebay.spool.cuts import SegmentState
from forebay.spool.database import Database
from forebay.spool.frames import HEADER, decode_payload
from forebay.spool.ledger import Ledger
from forebay.spool.migrations import VERSION
from forebay.spool.verify import Findings


def verify_bucket(settings: Settings, advance: Callable[[int], object]) -> Findings:
    """Raises StoreError. Its `segments` are logs."""
    spool, findings = BucketSpool(settings), Findings()
    objects = spool.objects
    for name, head in read_heads(objects).items():
        if head.is_finished:
            continue
        who = f"{name} on {head.host}"
        if sink := head.lacking_sink(settings):
            findings.notes.append(f"no takeover from {who}: these settings lack its sink {sink}")
        if head.version != VERSION:
            findings.notes.append(f"{who} is not read: another release of Forebay wrote it")
            continue
        needed = _needed(objects, name)
        findings.segments += len(needed)
        gaps = [
            (log, gap)
            for log, ranges in needed.items()
            for gap in _read_log(objects, log, ranges, findings, advance)
        ]
        needed = _needed(objects, name) if gaps else {}  # its owner may have delivered them since
        findings.damage += (
            f"{end - start} bytes at offset {start} of {spool.path(log)} are gone or fail their "
            "checksum, and will be skipped"
            for log, (start, end) in gaps
            if any(first < end and start < last for first, last in needed.get(log, ()))
        )
    findings.add_earlier_damage(spool, f"{objects.url}/damaged")
    return findings


def _needed(objects: Objects, name: str) -> dict[str, list[logs.Range]]:
    """By log, ascending: what waits in the ledger's cuts, and what has come since the last."""
    with _loaded(objects, name) as ledger:
        segments, spans = ledger.cuts.segments(), ledger.cuts.spans(0, ledger.cuts.last())
    needed: dict[str, list[logs.Range]] = {}
    for span in spans:
        ranges = needed.setdefault(span.segment, [])
        start = ranges.pop()[0] if ranges and ranges[-1][1] == span.start else span.start
        ranges.append((start, span.end))
    for log in logs.marked_logs(objects, name):
        start = segments.get(log, SegmentState()).cut_to
        if (end := logs.end_from(logs.sizes_from(objects, log, start), start)) > start:
            needed.setdefault(log, []).append((start, end))
    return needed


@contextlib.contextmanager
def _loaded(objects: Objects, name: str) -> Iterator[Ledger]:
    complaint = ""
    while True:
        state = read_state(objects, name)
        with contextlib.closing(Ledger(Database.temporary())) as ledger:
            try:
                Snapshots(objects, name, state.head.mounts, ledger).load(state, lambda: None)
            except DamagedState as error:
                if str(error) == complaint:
                    raise
                complaint = str(error)
                continue  # its owner may have saved since, and dropped that page
            yield ledger
            return


def _read_log(
    objects: Objects,
    log: str,
    ranges: list[logs.Range],
    findings: Findings,
    advance: Callable[[int], object],
) -> Iterator[logs.Range]:
    """Yields the parts of the ranges that hold no valid frame."""
    listed = sorted(logs.sizes_from(objects, log, ranges[0][0]))
    for start, end in ranges:
        offsets = listed[bisect_left(listed, start) : bisect_left(listed, end)]
        frames = side_by_side(partial(_read_frame, objects, log), offsets)
        for offset, (size, events) in zip(offsets, frames, strict=True):
            if size:
                if start < offset:
                    yield start, offset
                start = offset + size
                findings.events += events
                advance(size)
        if start < end:
            yield start, end


def _read_frame(objects: Objects, log: str, offset: int) -> tuple[int, int]:
    """Its bytes and events, or zeros if it is not whole."""
    content = (objects.get(logs.object_path(log, offset)) or (b"",))[0]
    if not logs.is_whole(content, log, offset):
        return 0, 0
    frame = decode_payload(memoryview(content)[HEADER.size :])
    return len(content), sum(group.count for group in frame.groups)
