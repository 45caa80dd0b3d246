"""Expires a stream's old versions, and deletes the files that no version needs or ever will."""

import time
from dataclasses import dataclass, field
from functools import partial

import msgspec

from forebay.config.formats import PLAIN
from forebay.lake.files.names import DataFile, kind_of, turn_of
from forebay.lake.progress import read_reports
from forebay.lake.stores.base import RETIRED_FOLDER, Store
from forebay.lake.tables.base import Table
from forebay.lake.tables.journal import READING_SECONDS, Swap, first_held, key
from forebay.lake.tables.plain import PlainTable, for_each
from forebay.lake.upkeep.rewrite import until_no_conflict
from forebay.lake.upkeep.sources import hour_in

# For clocks that differ, requests that come late, and a collector that has never reported.
_MARGIN_SECONDS = 7 * 24 * 3600


@dataclass
class Swept:
    deleted: int = 0
    in_use: int = 0  # replaced plain files that a query still reads
    uncommitted: list[DataFile] = field(default_factory=list)  # their batch may yet be committed


def sweep(store: Store, stream: str, at_once: bool = False) -> Swept:
    """With `at_once`, only the latest version stays, whoever still reads another."""
    finished = _finished_before(store)  # first: what a report covers is then in the log
    swept = until_no_conflict(store, stream, partial(_sweep, finished, at_once))
    delete_retired(store, stream, at_once)
    return swept


def delete_retired(store: Store, stream: str, at_once: bool) -> None:
    retired = store.listing(f"{RETIRED_FOLDER}/{stream}")
    unread = time.time() - READING_SECONDS
    for_each(store.remove, [p for p, i in retired if at_once or i.modified.timestamp() < unread])
    store.tidy()


def _finished_before(store: Store) -> float:
    """No collector will try a batch again that it had begun by then."""
    reports = sorted(read_reports(store), key=lambda r: (r.number, -r.delivered_before.timestamp()))
    latest = {report.collector: report for report in reports}.values()
    reached = [report.delivered_before.timestamp() for report in latest if not report.retired]
    return min([time.time(), *reached]) - _MARGIN_SECONDS if reports else 0


def _sweep(finished: float, at_once: bool, plain: PlainTable, *logs: Table) -> Swept:
    store, stored = plain.store, plain.listing.stored
    tables = {table.kind: table for table in (plain, *logs)}
    files = {DataFile(path, info.size) for path, info in stored.items()}
    kinds = {file: named.table for file in sorted(files) if (named := kind_of(file.name))}
    _end_open_turns(plain, [(file, tables[k]) for file, k in kinds.items() if k in tables])
    # A log forgets its removals, and a plain file among them would then count again.
    removed = {path for table in logs for path in table.removed()}
    if unrecorded := sorted(path for path in removed if not plain.journal.replaced_by(path)):
        plain.record(unrecorded)
    needed = {path for table in logs for path in table.expire(at_once)}
    held = first_held(store, plain.stream, plain.journal)
    swept, to_remove, to_retire = Swept(), list[str](), list[str]()
    for file, kind in kinds.items():
        if file.path in needed:
            continue
        turn, swap = turn_of(file.name), plain.journal.replaced_by(file.path)
        if not (swap or at_once or hour_in(file)):
            continue  # no collector or run put it there, whatever its name says
        if kind != PLAIN:
            is_finished = stored[file.path].modified.timestamp() < finished
            table = tables.get(kind)  # with its log gone, a file may be the only copy of its rows
            if swap or (table and (is_finished if turn is None else table.has_passed(turn))):
                to_remove.append(file.path)
            else:
                swept.uncommitted.append(file)
        elif (swap and at_once) or plain.journal.is_uncommitted(file.path):
            to_remove.append(file.path)
        elif swap and swap.number > held and swap.at > time.time() - READING_SECONDS:
            swept.in_use += 1
        elif swap:
            to_retire.append(file.path)
    for_each(store.remove, to_remove)
    for_each(store.retire, to_retire)
    swept.deleted = len(to_remove) + len(to_retire)
    _shorten_journal(plain, finished, at_once, set(to_remove + to_retire))
    return swept


def _end_open_turns(plain: PlainTable, files: list[tuple[DataFile, Table]]) -> None:
    """A file of the present turn is a killed run's. Or else its run now fails, and starts over."""
    for file, table in files:
        turn = turn_of(file.name)
        if turn is not None and turn == (plain.journal.turn if table is plain else table.turn()):
            table.replace([], [])


def _shorten_journal(plain: PlainTable, finished: float, at_once: bool, deleted: set[str]) -> None:
    stored = set(map(key, plain.listing.stored))
    left = stored.difference(map(key, deleted))
    listed_by = time.time() - READING_SECONDS

    def shortened(swap: Swap) -> Swap:
        if swap.expired:
            return msgspec.structs.replace(swap, old=[old for old in swap.old if old in left])
        return (
            msgspec.structs.replace(swap, new_files=[]) if at_once or swap.at < listed_by else swap
        )

    swaps = plain.journal.swaps
    kept = [shortened(s) for s in swaps if s.at >= finished or not stored.isdisjoint(s.old)]
    if _size(kept) < _size(swaps):
        plain.record([], earlier=kept)
        first_held(plain.store, plain.stream, plain.journal)


def _size(swaps: list[Swap]) -> int:
    return sum(len(swap.old) + len(swap.new_files) for swap in swaps)
