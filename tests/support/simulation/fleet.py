"""One stream of a lake, with several collectors' sinks, runs of upkeep and queries at once.

A batch is tried until it succeeds, and may be tried once more at any later time. After each change
to the lake, and for each query that is itself interrupted, the files that count must hold the
first copy of every delivered event, and no row twice. Only a row that has expired may come back, as
from a backup, until it expires again.
"""

import contextlib
import tempfile
from collections import Counter
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from unittest import mock

from forebay.config.retention import Retention
from forebay.config.streams import Stream
from forebay.errors import Failure
from forebay.lake.files.names import kind_of
from forebay.lake.stores.base import retired_path
from forebay.lake.tables import counting_files
from forebay.lake.upkeep.compact import compact
from forebay.sinks.lake import LakeSink
from support.lakes import batch_of, table_of
from support.simulation.machine import Machine
from support.simulation.places import Places, meta_of, read_file
from support.simulation.stand_ins import IN_MEMORY, standing_in
from support.simulation.upkeep import run_upkeep

TURNS = 14
_INTERRUPTIONS = 300  # each may bring several more, so without a bound a rare seed never ends
_RETENTION = Retention(30)


def simulate_fleet(seed):
    with tempfile.TemporaryDirectory(dir=IN_MEMORY) as folder:
        fleet = Fleet(Machine(seed), Path(folder))
        groups = fleet.machine.random.choice([1, 64])
        try:
            with (
                standing_in(fleet),
                mock.patch("forebay.lake.upkeep.compact._COMMIT_GROUPS", groups),
            ):
                fleet.run()
        except Exception as error:
            error.add_note(f"seed {seed} of the fleet")
            raise
    return fleet.machine


class Fleet:
    disk = note_transaction = None  # it has no spool

    def __init__(self, machine, folder):
        random = machine.random
        self.machine = machine
        self.places = Places(machine, folder)
        self._lake = self.places["lake"]
        self._scratch = str(folder)
        self._formats = random.choice([["parquet"]] * 4 + [["parquet", "ndjson"], ["delta"]])
        self._has_ids = machine.chance(0.4)  # a search for repeats takes as long as all the rest
        self._batches = []  # with their rows, each an id and the microsecond of receipt
        self._waiting = []
        self._delivered, self._old, self._seen, self._gone = set(), set(), set(), set()
        machine.interrupt, machine.cut_power = self._interrupt, lambda: None
        self._interruptions = 0
        self._lake.changed = self._look

    def run(self):
        for _ in range(TURNS):
            self._turn()
            if self.machine.fault:
                raise self.machine.fault
        self.machine.calm()
        for number in list(self._waiting):
            self._try(number)
        assert not self._waiting, "a batch fails for good"
        while self.places.finish_late_request():
            pass
        self._compact(retention=_RETENTION)
        if self.machine.fault:
            raise self.machine.fault
        rows = self._rows(counting_files(self._lake, "events"))
        assert sorted(rows) == sorted(_first_copies(self._delivered - self._old)), "not finished"
        if self._formats != ["delta"]:
            stored = sum(len(self._read(path)) for path in self._lake.list("events"))
            assert stored == len(rows), "a glob finds other rows"

    def _interrupt(self):
        self._interruptions += 1
        if self._interruptions <= _INTERRUPTIONS:
            self._turn()

    def _turn(self):
        retention = _RETENTION if self.machine.chance(0.3) else None
        actions = [self._begin, self._retry, partial(self._compact, retention), self._query]
        actions += [self.places.finish_late_request]
        self.machine.random.choices(actions, [4, 2, 2, 1, 1])[0]()

    def _begin(self):
        random, number = self.machine.random, len(self._batches)
        is_old = self.machine.chance(0.2)
        now = datetime.fromtimestamp(int(self.machine.clock.true_time()), UTC)
        midnight = now.replace(hour=0, minute=0, second=0) - timedelta(days=99 * is_old)
        at = midnight + timedelta(seconds=random.choice([-1, 1]) * (number + 1))
        keyed = self._has_ids and not is_old
        ids = [f"id{n}" for n in random.sample(range(8), 2)] if keyed else [f"own{number}"]
        key = str(number)
        table = table_of([{"n": 1, "key": key}] * len(ids), str(at), ids, meta=meta_of(key))
        columns = random.choice([{}, {}, {"n": "int64"}])
        batch = batch_of(table, format=random.choice(self._formats), keyed=keyed, columns=columns)
        batch.plan.name, batch.plan.run = f"{now:%Y%m%dT%H%M%S}-{number:024}", f"run{number}"
        rows = {(id, int(at.timestamp()) * 10**6) for id in ids}
        self._old |= rows if is_old else set()
        self._batches.append((batch, rows))
        self._waiting.append(number)
        self._try(number)

    def _retry(self):
        if self._batches:
            self._try(self.machine.random.randrange(len(self._batches)))

    def _try(self, number):
        batch, rows = self._batches[number]

        def write():
            sink = LakeSink("lake", self._lake, self._scratch, batch.plan.format)
            with contextlib.suppress(Failure):
                if not sink.write(batch)["events"].failure and number in self._waiting:
                    self._waiting.remove(number)
                    self._delivered |= rows

        self.machine.spawn().act("write", write)

    def _compact(self, retention):
        def run():
            done = compact(self._lake, "events", Stream(retention=retention))
            assert not done.unreadable
            self.machine.totals["merged files"] += done.merged
            self.machine.totals["expired files"] += done.expired
            self.machine.totals["dropped repeats"] += done.repeats

        run_upkeep(self.machine, run)

    def _query(self):
        def run():
            delivered = set(self._delivered)
            files = counting_files(self._lake, "events")
            # deltalake goes by the real clock, by which each replaced file has long expired.
            if self._formats != ["delta"]:
                self.machine.point("read the files", slowness=8)
                self._judge(files, delivered)

        run_upkeep(self.machine, run)

    def _look(self):
        try:
            self._look_at_once()
        except Exception as error:  # not for the sink to take for a failure of the store
            self.machine.fault = self.machine.fault or error

    def _look_at_once(self):
        with self.machine.looking_on():
            rows = self._judge(counting_files(self._lake, "events"), self._delivered)
        assert self._gone.isdisjoint(rows), "a row has come back"
        self._gone |= self._seen.difference(rows, self._old)
        self._seen.update(rows)

    def _judge(self, files, delivered):
        rows = self._rows(files)
        assert len(set(rows)) == len(rows), "repeated"
        first = dict(_first_copies(rows))
        assert all(first.get(id, at + 1) <= at for id, at in delivered - self._old), "lost"
        sets = ((kind_of(file.name).unique, file.path) for file in files)
        ids = Counter((unique, row[0]) for unique, p in sets if unique for row in self._read(p))
        assert set(ids.values()) <= {1}, "a file is wrongly named unique"
        return rows

    def _rows(self, files):
        return [row[:2] for file in files for row in self._read(file.path)]

    def _read(self, path):
        content = self._lake.objects.get(path) or self._lake.objects.get(retired_path(path))
        assert content, "a file that counts is lost"
        return read_file(path, content)


def _first_copies(rows):
    return dict(sorted(rows, reverse=True)).items()
