"""Each function here takes out a safeguard or puts back an old fault, which the seeds must find."""

import itertools
import re
from unittest import mock

import pytest
from msgspec.structs import replace

from forebay.delivery import progress
from forebay.delivery.planner import Planner
from forebay.delivery.round import Round
from forebay.delivery.trimmer import Trimmer
from forebay.intake.commit import GroupCommit
from forebay.lake.progress import Progress
from forebay.sinks import lake
from forebay.spool import handover
from forebay.spool.keys import Keys
from forebay.spool.writer import Writer
from support.simulation.disk import SimulatedDisk, SimulatedFile
from support.simulation.world import DELTA_EVERY, simulate


def skip(*_):
    pass


def wrap(patch, owner, name, wrapper):
    real = getattr(owner, name)
    patch(owner, name, lambda *arguments, **options: wrapper(real, *arguments, **options))


def no_sync(patch):
    patch(SimulatedFile, "sync", skip)


def no_sync_of_the_folder(patch):
    patch(SimulatedDisk, "sync_names", skip)


def a_failed_write_is_not_undone(patch):
    patch(Writer, "_undo", skip)


def the_group_commit_answers_before_its_sync(patch):
    def start(real, commit, frames):
        for waiters in (frame.waiters for frame in frames):
            while waiters:
                waiters.pop().settle(None)
        real(commit, frames)

    wrap(patch, GroupCommit, "_start", start)


def delta_batches_of_one_run_overtake_each_other(patch):
    def plan(real, planner, *arguments):
        made = real(planner, *arguments)
        return replace(made, run=vars(planner).setdefault("only_run", made.run))

    wrap(patch, Planner, "_plan", plan)


def files_are_numbered_by_a_counter(patch):
    def path(real, paths, *arguments):
        number = next(vars(paths).setdefault("numbers", itertools.count()))
        return re.sub(r"-\d{16}(?=[-.])", f"-{number}", real(paths, *arguments), count=1)

    wrap(patch, lake.Paths, "path", path)


def a_cursor_belongs_to_a_name_and_not_a_place(patch):
    patch(handover, "same_place", lambda *_: False)


def a_stuck_stream_holds_up_its_sink(patch):
    def next_batch(real, planner, flush_through, stuck):
        return None if stuck else real(planner, flush_through, stuck)

    wrap(patch, Planner, "next_batch", next_batch)


def the_copy_of_a_trimmed_segment_is_not_synced(patch):
    def store(real, *arguments):
        with mock.patch.object(SimulatedFile, "sync", skip):
            real(*arguments)

    wrap(patch, Trimmer, "_store", store)


def the_resend_of_a_refused_event_is_a_repeat(patch):
    patch(Keys, "take_refused", lambda *_: {})


def damage_is_not_counted(patch):
    def keep_damage(real, disk, name, pieces):
        return name if name.startswith("lost") else real(disk, name, pieces)

    wrap(patch, SimulatedDisk, "keep_damage", keep_damage)


def the_mark_is_fixed_at_now(patch):
    def report(*fields):
        return Progress(*fields)._replace(delivered_before=progress.time.time_ns() // 1000)

    patch(progress, "Progress", report)


def a_stop_is_taken_for_a_retirement(patch):
    def report(*fields):
        made = Progress(*fields)
        return made._replace(retired=made.stopped)

    patch(progress, "Progress", report)


def rows_may_be_older_than_the_mark(patch):
    wrap(patch, Round, "__init__", lambda real, round, size, not_before: real(round, size, 0))


FAULTS = {
    no_sync: "lost",
    no_sync_of_the_folder: "lost|repeated",
    a_failed_write_is_not_undone: "refused|lost",
    the_group_commit_answers_before_its_sync: "lost",
    delta_batches_of_one_run_overtake_each_other: "lost",
    files_are_numbered_by_a_counter: "repeated",
    a_cursor_belongs_to_a_name_and_not_a_place: "repeated",
    a_stuck_stream_holds_up_its_sink: "never finished",
    the_resend_of_a_refused_event_is_a_repeat: "resent in vain",
    the_copy_of_a_trimmed_segment_is_not_synced: "lost",
    damage_is_not_counted: "damaged, where the count is 0",
    the_mark_is_fixed_at_now: "waiting in a complete time",
    a_stop_is_taken_for_a_retirement: "waiting in a complete time",
    rows_may_be_older_than_the_mark: "a complete time",
}
# Most faults show within twenty seeds. The search for a rare one starts where it last showed.
FIRST_SEEDS = {a_failed_write_is_not_undone: 34, the_copy_of_a_trimmed_segment_is_not_synced: 97}


def seeds_for(fault):
    if "delta" in fault.__name__:
        return range(0, 400, DELTA_EVERY)
    return [seed for seed in range(FIRST_SEEDS.get(fault, 0), 1500) if seed % DELTA_EVERY]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_it_finds_the_fault_and_names_the_seed(monkeypatch, fault):
    fault(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=rf"(?s)({FAULTS[fault]}).*seed \d+"):
        for seed in seeds_for(fault):
            simulate(seed)
    monkeypatch.undo()
    simulate(seed)
