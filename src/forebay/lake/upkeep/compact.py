"""All the upkeep of one stream: refiling, retention, merging and the sweep, in that order."""

import contextlib
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa

from forebay.config.streams import Stream
from forebay.config.values import MIB
from forebay.errors import Failure, Reason
from forebay.lake.catalog import StreamTable
from forebay.lake.files.names import DataFile, kind_of
from forebay.lake.files.readers import Unreadable
from forebay.lake.stores.base import OWN_FOLDER, Store
from forebay.lake.tables.base import Conflict, Table
from forebay.lake.upkeep.repeats import Repeats
from forebay.lake.upkeep.rewrite import Merge, Step, rewrite, until_no_conflict
from forebay.lake.upkeep.sources import Contents, Source, hour_in, sources_in
from forebay.lake.upkeep.sweep import sweep

TARGET_BYTES = 128 * MIB

_COMMIT_BYTES = 256 * MIB  # what a kill or a conflict can cost
_COMMIT_GROUPS = 64
_EXPIRED_A_COMMIT = 10_000
_WORTH_KEEPING_BYTES = 8 * MIB
_MANY_TIMES = 8
_QUERY_POLL_SECONDS = 0.5

Progress = Callable[[str, int, int], None]  # what is under way, and how many of its files are done
Group = list[Source]  # the files that become one


@dataclass
class Done:
    """Counts of files, but for `repeats`."""

    refiled: int = 0
    expired: int = 0
    merged: int = 0
    written: int = 0
    repeats: int = 0
    deleted: int = 0
    in_use: int = 0  # replaced, and kept for a query that still reads them
    unreadable: dict[DataFile, str] = field(default_factory=dict)  # left as they are, and why

    def __str__(self) -> str:
        parts = [
            self.refiled and f"refiled the rows of {_some(self.refiled, 'file')}",
            self.expired and f"expired {_some(self.expired, 'file')}",
            self.merged and f"merged {_some(self.merged, 'file')} into {self.written:,}",
            self.repeats and f"dropped {_some(self.repeats, 'repeat')}",
            self.deleted and f"deleted {_some(self.deleted, 'old file')}",
        ]
        return ", ".join(part for part in parts if part)


def compact(
    store: Store,
    name: str,
    settings: Stream,
    target_bytes: int = TARGET_BYTES,
    settled: datetime | None = None,
    progress: Progress = lambda *_: None,
    query_seconds: float = 0,
) -> Done:
    """With `settled`, it is a collector's own run, which merges only a log's earlier files.

    It waits up to `query_seconds` for queries that still read replaced plain files.
    """
    _check_right_to_delete(store)
    run = _Run(store, name, settings, target_bytes, settled, progress)
    for step in (run.refile, *[run.expire] * bool(settings.retention), run.merge):
        until_no_conflict(store, name, partial(run.take, step))
    deadline = time.monotonic() + query_seconds
    while True:
        swept = sweep(store, name)
        run.done.deleted += swept.deleted
        run.done.in_use = swept.in_use
        if not swept.in_use or time.monotonic() >= deadline:
            return run.done
        progress("waiting for a query", 0, swept.in_use)
        time.sleep(_QUERY_POLL_SECONDS)


def refile_bare_files(stream: StreamTable) -> None:
    """For a conversion, after which they have no layout that could say how to refile them."""
    run = _Run(stream.store, stream.name, stream.settings, TARGET_BYTES, None, lambda *_: None)
    step = partial(run.refile, only_bare=True)
    until_no_conflict(stream.store, stream.name, partial(run.take, step))


def _check_right_to_delete(store: Store) -> None:
    """Without it, each merge would only add a copy."""
    try:
        store.remove(f"{OWN_FOLDER}/checks/delete")
    except Failure as failure:
        if failure.reason != Reason.ACCESS_DENIED:
            raise
        raise Failure(f"upkeep needs the right to delete: {failure}", failure.reason) from None


@dataclass
class _Run:
    store: Store
    name: str
    settings: Stream
    target_bytes: int
    settled: datetime | None
    progress: Progress
    done: Done = field(default_factory=Done)

    def take(self, step: Callable[[Table, StreamTable], None], *tables: Table) -> None:
        stream = StreamTable.find(self.name, self.store, self.settings)
        try:
            for table in tables:
                step(table, stream)
        except Unreadable as error:  # one damaged file holds up no other
            self.done.unreadable[error.file] = str(error)
            raise Conflict(str(error)) from None

    def expire(self, table: Table, stream: StreamTable) -> None:
        retention = self.settings.retention
        assert retention
        files = (file for file in table.files() if table.has_log or kind_of(file.name))
        first_day = retention.first_day(datetime.fromtimestamp(time.time(), UTC).date())
        old = [file for file in files if (at := hour_in(file)) and at[0] < first_day]
        for start in range(0, len(old), _EXPIRED_A_COMMIT):
            self.progress("expiring", start, len(old))
            table.remove_expired(some := old[start : start + _EXPIRED_A_COMMIT])
            self.done.expired += len(some)

    def refile(self, table: Table, stream: StreamTable, only_bare: bool = False) -> None:
        sources = [s for s in self._sources(table, stream) if s.kind.bare or not only_bare]
        if not (misfiled := [source for source in sources if source.may_be_misfiled]):
            return
        contents = Contents(table, stream)
        groups = [group for alike in _alike(misfiled, contents) for group in self._filled(alike)]
        merge = partial(_merge, contents, unique=None)
        for old, _ in self._commit(
            "refiling", table, _commits(groups), lambda rows, _: rows, merge
        ):
            self.done.refiled += len(old)

    def merge(self, table: Table, stream: StreamTable) -> None:
        if not (sources := self._sources(table, stream)):
            return
        contents = Contents(table, stream)
        # What a collector of the first release has just added waits for the next run.
        sources = [source for source in sources if not source.may_be_misfiled]
        keyed = [source for source in sources if source.may_repeat]
        unique = _unique_set(table, keyed)
        due = [s for s in keyed if s.kind.unique != unique and self._is_settled(s)]

        def merge(group: Group) -> Merge:
            is_searched = all(s.kind.unique == unique or self._is_settled(s) for s in group)
            is_unique = is_searched and not group[0].kind.bare
            return _merge(contents, group, unique if is_unique else None)

        searching = Repeats(self.store, partial(self.progress, "finding repeats"))
        with contextlib.closing(searching) as repeats:
            repeats.search(due, keyed)
            # No file is named unique while another of that name has a repeat of its rows.
            first = {s.file for s in keyed if s.kind.unique == unique and s.file in repeats.counts}
            first |= repeats.chained
            groups = list(self._groups(sources, contents, first | {s.file for s in due}, first))
            together = [group for group in groups if any(s.file in first for s in group)]
            rest = [group for group in groups if not any(s.file in first for s in group)]
            commits = [together, *_commits(rest)] if together else _commits(rest)
            for old, new in self._commit("merging", table, commits, repeats.drop, merge):
                self.done.merged += len(old)
                self.done.written += len(new)
                self.done.repeats += sum(repeats.counts[file] for file in old)

    def _sources(self, table: Table, stream: StreamTable) -> list[Source]:
        sources = sources_in(table, stream) if table.has_log or not self.settled else []
        return [source for source in sources if source.file not in self.done.unreadable]

    def _is_settled(self, source: Source) -> bool:
        """Its hour has ended, or else it was written in one that has."""
        if not (settled := self.settled):
            return True
        is_past = (source.day, source.hour) < (settled.date(), settled.hour)
        return is_past or source.written < f"{settled:%Y%m%dT%H%M%S}"

    def _groups(
        self,
        sources: list[Source],
        contents: Contents,
        needed: set[DataFile],
        urgent: set[DataFile],
    ) -> Iterator[Group]:
        def must_be_rewritten(source: Source) -> bool:
            return source.file in needed or contents.lacks_columns(source)

        yield from ([s] for s in sources if s.file in urgent and not self._is_settled(s))
        ready = [s for s in sources if self._is_settled(s)]
        for alike in _alike(ready, contents):
            alike = [s for s in alike if must_be_rewritten(s) or 2 * _size([s]) < self.target_bytes]
            if self.settled:
                # A trickle of late events must not have a large file rewritten every hour.
                large = max(_WORTH_KEEPING_BYTES, _size(alike) * _MANY_TIMES // (_MANY_TIMES + 1))
                alike = [s for s in alike if must_be_rewritten(s) or _size([s]) <= large]
            yield from (g for g in self._filled(alike) if len(g) > 1 or must_be_rewritten(g[0]))

    def _filled(self, sources: list[Source]) -> list[Group]:
        groups: list[Group] = []
        room = 0
        for source in sources:
            if not groups or _size([source]) > room:
                groups.append([])
                room = self.target_bytes
            groups[-1].append(source)
            room -= _size([source])
        return groups

    def _commit(
        self,
        what: str,
        table: Table,
        commits: list[list[Group]],
        step: Step,
        merge: Callable[[Group], Merge],
    ) -> Iterator[tuple[list[DataFile], list[DataFile]]]:
        """Yields the old and the new files of each."""
        files = (source.file for groups in commits for group in groups for source in group)
        numbers = {file: number for number, file in enumerate(files)}

        def counting(rows: pa.Table, file: DataFile) -> pa.Table:
            self.progress(what, numbers[file], len(numbers))
            return step(rows, file)

        for groups in commits:
            old, new = list[DataFile](), list[DataFile]()
            for group in groups:
                old += (some := [source.file for source in group])
                new += rewrite(table, some, counting, merge(group))
            table.replace(old, new)
            yield old, new


def _merge(contents: Contents, group: Group, unique: str | None) -> Merge:
    _, content = contents.of(group[0])
    if content:
        contents.publish(content.layout)
    return Merge(content, group[0].may_be_misfiled, unique)


def _unique_set(table: Table, keyed: list[Source]) -> str:
    """Not one that came with converted files: the plain files that remain still have it."""
    own = Counter(s.kind.unique for s in keyed if s.kind.unique and s.kind.table == table.kind)
    return own.most_common(1)[0][0] if own else secrets.token_hex(4)


def _alike(sources: list[Source], contents: Contents) -> Iterable[list[Source]]:
    alike: defaultdict[object, list[Source]] = defaultdict(list)
    for source in sources:
        tag, _ = contents.of(source)
        alike[source.file.folder, source.kind.compression, source.kind.bare, tag].append(source)
    return alike.values()


def _commits(groups: list[Group]) -> list[list[Group]]:
    commits: list[list[Group]] = []
    for group in groups:
        last = commits[-1] if commits else None
        if last is None or len(last) == _COMMIT_GROUPS or sum(map(_size, last)) >= _COMMIT_BYTES:
            commits.append([])
        commits[-1].append(group)
    return commits


def _size(group: Group) -> int:
    return sum(source.file.size or 0 for source in group)


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
