"""What the supervisor does to a spool while no child runs, and what commands may ask of one."""

import contextlib
import fcntl
import logging
import os
import sqlite3
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

from forebay.config import Settings
from forebay.config.sinks import SinkSettings
from forebay.durable import make_folder, sync_folder
from forebay.errors import Failure, folder_problem
from forebay.spool.cursors import takers
from forebay.spool.cuts import SegmentState
from forebay.spool.damage import total_damage
from forebay.spool.disk import Disk
from forebay.spool.filing import Filing
from forebay.spool.handover import hand_over
from forebay.spool.ledger import FILE_NAME, Ledger
from forebay.spool.reader import read_pieces
from forebay.spool.stranded import find_stranded

log = logging.getLogger(__name__)


@contextlib.contextmanager
def spool_errors(spool: str) -> Iterator[None]:
    """Turns the errors of the spool's disk and ledger into one plain line."""
    try:
        yield
    except OSError as error:
        raise Failure(f"cannot use {spool} as the spool: {folder_problem(error)}") from None
    except sqlite3.Error as error:
        raise Failure(f"cannot use the ledger {Path(spool, FILE_NAME)}: {error}") from None


def lock_spool(spool: str) -> int:
    """Returns the lock's descriptor. The lock lasts while any process holds a copy of it."""
    descriptor = os.open(Path(spool, "lock"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise Failure(f"the spool {spool} is in use by another collector") from None
    return descriptor


def take_spool(settings: Settings, serving: bool = True) -> int:
    """Readies the spool for these settings, and returns the lock. Only a drain isn't `serving`."""
    spool, disk = Path(settings.spool), Disk(settings.spool)
    with spool_errors(settings.spool), contextlib.ExitStack() as on_failure:
        make_folder(spool, 0o700)
        # A mounted volume belongs to someone else, and then what is inside is private instead.
        with contextlib.suppress(PermissionError):
            if set(os.listdir(spool)) <= {"lost+found"}:
                spool.chmod(0o700)
        lock = lock_spool(settings.spool)
        on_failure.callback(os.close, lock)
        make_folder(disk.folder, 0o700)
        os.close(os.open(spool / FILE_NAME, os.O_RDWR | os.O_CREAT, 0o600))
        sync_folder(spool)
        with contextlib.closing(Ledger.open(spool)) as ledger:
            adopt_spool(settings, ledger, disk, serving)
        on_failure.pop_all()
    return lock


def adopt_spool(settings: Settings, ledger: Ledger, disk: Disk, serving: bool = True) -> None:
    """Records the sinks, unless that would strand a backlog or send it somewhere by accident."""
    check_backlogs(settings, ledger, disk)
    known = ledger.cuts.segments()
    for segment in disk.names():
        if not (disk.size(segment) or segment in known):
            disk.remove(segment)
    for name, before in ledger.cursors.sinks().items():
        now = settings.sinks.get(name)
        moved = now and name in settings.default_sinks and now.location != before.location
        if moved and any(os.path.isdir(f"{before.url}/{s}") for s in before.streams or ()):
            log.warning(
                "sink %s now writes to %s. What it wrote before stays in %s: read that with --lake",
                *(name, settings.sinks[name].location, before.location),
            )
    hand_over(settings, ledger)
    if serving:
        ledger.rejoin()
        record_filing(settings, ledger)


def record_filing(settings: Settings, ledger: Ledger) -> None:
    """Only a collector's. That of a drain may come of a mistyped URL."""
    with ledger.db.transaction("record_filing"):
        text = msgspec.json.encode(Filing.of(settings)).decode()
        ledger.db.execute("UPDATE spool SET filing = ?", [text])


def check_backlogs(settings: Settings, ledger: Ledger, disk: Disk) -> None:
    for stranded in find_stranded(settings, ledger, _uncut_events(ledger, disk)):
        raise stranded.refusal()


def recorded_sinks(spool: str) -> dict[str, SinkSettings]:
    """Those of the spool's last collector, without credentials or format. Changes nothing."""
    with _inspected(spool) as ledger:
        return ledger.cursors.sinks() if ledger else {}


def recorded_filing(spool: str) -> Filing:
    """That of the spool's last collector. Changes nothing."""
    with _inspected(spool) as ledger:
        text = ledger.db.value("SELECT filing FROM spool") if ledger else "{}"
    return msgspec.json.decode(text, type=Filing)


@contextlib.contextmanager
def _inspected(spool: str) -> Iterator[Ledger | None]:
    path = Path(spool, FILE_NAME)
    with spool_errors(spool):
        if os.access(path, os.R_OK) and path.stat().st_size:
            with contextlib.closing(Ledger.inspect(spool)) as ledger:
                yield ledger
        else:
            yield None


def lost_events(spool: str) -> int:
    """At least this many acknowledged events were damaged, as `SPOOL/damaged` has it."""
    with spool_errors(spool):
        return total_damage(Disk(spool)).lost_events


def backlogs(settings: Settings) -> dict[str, int]:
    """How many events each sink lacks, if any. Call it while no process writes to the spool."""
    with spool_errors(settings.spool), contextlib.closing(Ledger.open(settings.spool)) as ledger:
        sinks = ledger.cursors.sinks()
        counts = Counter(
            {name: sum(t.events for t in ledger.cursors.backlog(name).values()) for name in sinks}
        )
        for stream, events in _uncut_events(ledger, Disk(settings.spool)).items():
            counts.update(dict.fromkeys(takers(stream, sinks), events))
    return dict(+counts)


def _uncut_events(ledger: Ledger, disk: Disk) -> Counter[str]:
    """By stream: what a crash left before the sequencer saw it."""
    events: Counter[str] = Counter()
    states = ledger.cuts.segments()
    for segment in disk.names():
        # Beside a running collector, a segment may be delivered before it is opened.
        with contextlib.suppress(FileNotFoundError), contextlib.closing(disk.open(segment)) as file:
            start = states.get(segment, SegmentState()).cut_to
            for piece in read_pieces(file, segment, start, file.size()):
                for group in piece.frame.groups if piece.frame else ():
                    events[group.stream] += group.count
    return events
