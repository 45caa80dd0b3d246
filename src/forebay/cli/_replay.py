"""Reads dead letters from the lake, hands them to the collector, and notes which it stored.

Those notes are files in the lake, so they hold for every collector and for ever. Should this
process end before it writes one, the repeats have the same ids, and are dropped like any others.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, starmap

import msgspec

from forebay.admin import client
from forebay.cli._lake import flush, open_tables
from forebay.cli._replay_files import apply_edits, read_edits
from forebay.config import Settings
from forebay.config.streams import DEAD_LETTERS
from forebay.config.values import MIB
from forebay.errors import Failure
from forebay.lake.stores.base import Store
from forebay.query.database import connect_to, plain_sql_errors
from forebay.query.dead_letters import GROUP_ID, note_replayed, replayed_ids
from forebay.query.sql import quote_text
from forebay.rows import dead_letters
from forebay.rows.dead_letters import DeadLetter, LetterRow, Replayed
from forebay.terminal import printable_json

_BATCH_ROWS = 1000
_BATCH_BYTES = 4 * MIB
_TRIES_ALONE = 2


@dataclass
class Counts:
    total: int = 0
    replayed: int = 0
    earlier: int = 0
    not_events: int = 0
    reasons: Counter[str] = field(default_factory=Counter)  # of those that failed again


def replay_all(
    settings: Settings, lake: str | None, files: Sequence[str], groups: Sequence[str]
) -> Counts:
    """With `files`, only the dead letters that are in them, as they are there."""
    edits = read_edits(files)
    if not client.flush_collector(settings.spool):
        raise Failure(
            f"no collector is running on the spool {settings.spool}: start one, or give --spool"
        )
    with _stored(settings, lake, groups) as (store, rows):
        run = _Run(settings.spool, store)
        for batch in run.batches(apply_edits(edits, rows) if files else rows):
            run.send(batch)
    flush(settings)
    return run.counts


def lines_to_edit(settings: Settings, lake: str | None, groups: Sequence[str]) -> Iterator[str]:
    """Those that are not yet replayed, as a file for `replay_all`."""
    flush(settings)
    with _stored(settings, lake, groups) as (store, rows):
        done = set(chain.from_iterable(replayed_ids(store)))
        for row in (row for row in rows if row.id not in done):
            yield printable_json(msgspec.json.encode({"id": row.id, "data": row.data}).decode())


@contextlib.contextmanager
def _stored(
    settings: Settings, lake: str | None, groups: Sequence[str]
) -> Iterator[tuple[Store, Iterator[LetterRow]]]:
    """The lake, and its dead letters, oldest first. With `groups`, only theirs."""
    tables = open_tables(settings, lake, DEAD_LETTERS)
    chosen = f"{GROUP_ID} IN ({', '.join(map(quote_text, groups))})" if groups else "true"
    with plain_sql_errors(), connect_to(tables) as database:
        database.execute(
            "SELECT id, epoch_us(received_at), source, version, meta, data "
            f"FROM {DEAD_LETTERS} WHERE {chosen} ORDER BY received_at, id"
        )
        first = list(filter(None, [database.fetchone()]))
        if groups and not first:
            raise Failure(f"{tables[0].store.url} has no dead letters of that group")
        yield tables[0].store, starmap(_row, chain(first, iter(database.fetchone, None)))


def _row(
    id: str, received_at: int, source: str | None, version: str | None, meta: str | None, data: str
) -> LetterRow:
    try:
        letter = dead_letters.decode(data)
    except msgspec.DecodeError:  # another program wrote it
        letter = DeadLetter("", "", "source")
    return LetterRow(id, received_at, source, version, meta, letter)


class _Run:
    def __init__(self, spool: str, store: Store) -> None:
        self.counts = Counts()
        self._spool = spool
        self._store = store
        self._done = set(chain.from_iterable(replayed_ids(store)))

    def batches(self, rows: Iterable[LetterRow]) -> Iterator[list[LetterRow]]:
        """Of the rows that are due."""
        batch: list[LetterRow] = []
        size = 0
        for row in rows:
            self.counts.total += 1
            if row.id in self._done:
                self.counts.earlier += 1
                continue
            if not row.data.event:
                self.counts.not_events += 1
                continue
            batch.append(row)
            size += len(msgspec.json.encode(row))
            if len(batch) >= _BATCH_ROWS or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def send(self, rows: list[LetterRow], tries: int = 1) -> None:
        reply = client.replay(self._spool, msgspec.json.encode(rows))
        result = msgspec.json.decode(reply, type=Replayed)
        if result.stored:
            note_replayed(self._store, result.stored)
        self.counts.replayed += len(result.stored)
        self.counts.reasons.update(result.failed.values())
        if result.refusal:
            raise Failure(
                f"stopped after {self.counts.replayed:,} dead letters: {result.refusal}. "
                "Run it again for the rest."
            )
        if not (rows := [row for row in rows if row.id in result.postponed]):
            return
        if tries >= _TRIES_ALONE:
            self.counts.reasons.update(result.postponed.values())
        elif len(rows) == 1:
            self.send(rows, tries + 1)
        else:
            self.send(rows[: len(rows) // 2])
            self.send(rows[len(rows) // 2 :])
