"""The engine and its feeders, with sinks that do as they are told."""

import errno
import threading

import pyarrow.parquet as pq
import pytest

from forebay.delivery import hangs
from forebay.sinks.base import Refused, Sink, Written
from forebay.sinks.by_table import write_by_table
from forebay.spool.frames import Group, pack_lengths
from support.collector import read_lake


class Scripted(Sink):
    """Refuses the events that say "bad"."""

    def __init__(self, lake=False):
        self.waits_for_flush = self.concurrent = lake
        self.failing = set()
        self.may_write = threading.Event()
        self.may_write.set()
        self.writes = 0
        self.marks = []

    def _try(self, call):
        if call in self.failing:
            raise OSError(f"no {call}")

    def write(self, batch):
        self.may_write.wait(30)
        self.writes += 1
        written = {stream: Written() for stream in batch.streams}
        for stream, table in batch.tables(batch.streams):
            bad = [row for row, data in enumerate(table["data"].to_pylist()) if "bad" in data]
            written[stream].refused += (Refused(table.take([row]), "it is bad") for row in bad)
        self._try("write")
        return written

    def check(self):
        self._try("check")

    def note_progress(self, progress):
        self._try("mark")
        self.marks.append(progress)


def scripted(delivery, sink, **options):
    return delivery("out=postgresql://127.0.0.1:9/unused", sinks={"out": sink}, **options)


def test_a_dead_letter_keeps_the_event_and_where_it_came_from(delivery):
    run = scripted(delivery, Scripted())
    run.add({"n": 1}, b'{"bad":1.50}', source="app", version="7", meta='{"a":1}')
    run.deliver()

    [row] = read_lake(run.lake, "dead_letters")
    [letter] = run.dead_letters()
    assert (row["source"], row["version"], row["meta"]) == ("app", "7", '{"a":1}')
    assert '"event":{"bad":1.50}' in row["data"]
    assert letter.pop("id").endswith("-1")
    assert letter == {
        "stream": "events",
        "reason": "it is bad",
        "stage": "sink",
        "sink": "out",
        "event": {"bad": 1.5},
    }
    assert (run.engine.report().dead_letters, run.report("out").delivered_events) == (1, 1)


def test_a_write_that_hangs_names_its_stream_until_it_ends(delivery, monkeypatch):
    monkeypatch.setattr(hangs, "PATIENCE_SECONDS", 0)
    run = scripted(delivery, sink := Scripted())
    sink.may_write.clear()
    run.add({}, {})
    run.step_until(lambda: (hang := run.report("out").hang) and hang.streams == {"events": 2})
    sink.may_write.set()
    run.deliver()
    assert run.report("out").hang is None


def test_failed_tries_make_no_more_dead_letters(delivery):
    sink = Scripted()
    sink.failing = {"write"}
    run = scripted(delivery, sink)
    run.add({"bad": 1})
    run.step_until(lambda: sink.writes >= 3)
    sink.failing = set()
    run.deliver()
    assert len(run.dead_letters()) == 1


def test_a_crash_after_the_dead_letter_does_not_repeat_it(delivery):
    run = scripted(delivery, Scripted())
    run.add({"bad": 1}, {"bad": 2})
    run.crash_before("finish_batch")
    assert len(run.disk.names()) == 2

    run = scripted(delivery, sink := Scripted())
    run.deliver()
    assert sink.writes == 1
    assert [letter["event"] for letter in run.dead_letters()] == [{"bad": 1}, {"bad": 2}]


def test_a_batch_is_not_done_until_its_dead_letter_is_stored(delivery, monkeypatch, tmp_path):
    run = delivery("out=postgresql://127.0.0.1:9/unused", "copy", sinks={"out": Scripted()})
    run.add({"bad": 1})

    def no_room(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(run.disk, "create", no_room)
        run.step_until(lambda: run.report("lake").delivered_events)
        run.error("out", "cannot spool its dead letters")
        assert run.report("out").backlog_events == 1
    run.deliver()
    assert len(run.dead_letters()) == 1


def test_refused_rows_do_not_pile_up_in_memory(delivery):
    class Refusing(Scripted):
        def write(self, batch):
            def refuse(_, rows, written):
                held.append(sum(len(some.rows) for some in written.refused))
                written.refused.append(Refused(rows, "no"))

            return write_by_table(batch, refuse)

    held, run = [], scripted(delivery, Refusing())
    run.add(*[b'{"a":"%s"}' % (b"x" * 500)] * 12_000)
    run.deliver()
    assert len(held) > 1 and not any(held)
    assert len({letter["id"] for letter in run.dead_letters()}) == 12_000
    assert (run.engine.dead_letters, run.report("out").delivered_events) == (12_000, 0)


def test_dead_letters_pass_a_full_spool(delivery):
    run = scripted(delivery, Scripted(), max_spool="1KiB")
    run.add({"bad": "x" * 5000})
    run.deliver()
    assert len(run.dead_letters()) == 1


def test_a_refused_dead_letter_makes_no_other(delivery):
    config = (
        '[sinks.out]\nurl = "postgres://127.0.0.1:9/unused"\nstreams = ["events", "dead_letters"]'
    )
    run = scripted(delivery, sink := Scripted(), config=config)
    run.add({"bad": 1})
    run.deliver()
    assert (sink.writes, len(run.dead_letters())) == (2, 1)


def test_a_sink_that_hangs_holds_up_no_other(delivery):
    sink = Scripted()
    sink.may_write.clear()
    run = delivery("out=postgresql://127.0.0.1:9/unused", "copy", sinks={"out": sink})
    for count in (1, 2):
        run.add({})
        run.step_until(lambda n=count: run.report("lake").delivered_events == n)
    assert run.report("out").backlog_events == 2
    sink.may_write.set()
    run.deliver()
    assert run.report("out").delivered_events == 2


def test_a_sink_that_hangs_keeps_only_its_own_bytes(delivery, monkeypatch):
    monkeypatch.setattr("forebay.delivery.feeder._HUNG_SECONDS", 0, raising=False)
    (sink := Scripted()).may_write.clear()
    config = 'sinks.out = { url = "postgresql://127.0.0.1:9/unused", streams = ["logs"] }'
    run = delivery("copy", config=config, sinks={"out": sink})
    run.add({}, stream="logs")
    run.step_until(lambda: run.report("lake").delivered_events)
    lane = run.disk.open_lane()
    for stream, size in ("logs", 2), ("events", 10_000):
        group = Group(stream, None, None, None, b"1" * size, pack_lengths([size]))
        lane.commit([lane.encode([group])])
    lane.close_segment()
    run.step_until(lambda: run.disk.used_bytes() < 1000)
    assert not sink.writes
    sink.may_write.set()
    run.deliver()
    assert run.report("out").delivered_events == 2


def test_a_lake_is_marked_after_each_batch_and_at_the_stop(delivery):
    run = scripted(delivery, sink := Scripted(lake=True))
    run.step_until(lambda: sink.marks)
    run.add({})
    run.step_until(lambda: len(sink.marks) == 2)
    assert run.report("out").delivered_events == 1
    run.engine.mark_stopped()
    run.step_until(lambda: run.engine.progress.settled)
    assert [mark.stopped for mark in sink.marks] == [False, False, True]


def test_a_failing_mark_does_not_stop_delivery(delivery, caplog):
    sink = Scripted(lake=True)
    sink.failing = {"mark"}
    run = scripted(delivery, sink)
    for _ in range(3):
        run.add({})
        run.deliver()
    assert (run.report("out").failures, run.report("out").delivered_events) == (0, 3)
    assert caplog.text.count("cannot note its progress: no mark") == 1


def test_only_a_write_ends_the_error_of_a_write(delivery):
    sink = Scripted(lake=True)
    sink.failing = {"write"}
    run = scripted(delivery, sink)
    run.add({})
    run.error("out", "no write")
    sink.may_write.clear()
    run.engine.mark_stopped()
    steps = iter(range(5, -1, -1))
    run.step_until(lambda: not next(steps))
    assert run.report("out").last_error == "no write"
    sink.failing = set()
    sink.may_write.set()
    run.deliver()
    assert run.report("out").last_error is None


def test_a_replay_counts_only_for_the_sink_that_gets_it(delivery):
    run = delivery("one=one", "other=other")
    run.add({}, sinks=["one"], ids=["an-id"])
    run.deliver()
    assert [run.report(name).delivered_events for name in ("one", "other")] == [1, 0]


def test_a_repaired_resend_reaches_only_the_sink_that_refused_the_event(delivery, tmp_path):
    run = delivery("out=postgresql://127.0.0.1:9/unused", "copy", sinks={"out": Scripted()})
    keys = b"1" * 16 + b"2" * 16
    for first, delivered, letters in ("bad", 1, 1), ("bad too", 1, 2), ("good", 2, 2), ("", 2, 2):
        run.add({"n": first}, {"n": "other"}, keys=keys)
        run.deliver()
        assert (run.report("out").delivered_events, len(run.dead_letters())) == (delivered, letters)
    assert {letter["id"] for letter in run.dead_letters()} == {keys[:16].hex()}
    assert len(read_lake(tmp_path / "copy")) == 2


@pytest.mark.parametrize("harm", ["changed", "removed", "changed before a crash"])
def test_a_resend_of_a_damaged_event_reaches_only_the_sink_that_lost_it(delivery, tmp_path, harm):
    def send(*numbers):
        for n in numbers:
            run.add({"n": f"event {n}"}, keys=b"%16d" % n, imported=n == 2)

    def ids(lake):
        files = lake.glob("events/date=*/*/*.parquet")
        return sorted(id for file in files for id in pq.ParquetFile(file).read()["id"].to_pylist())

    (blocked := tmp_path / "late").write_text("no folder")
    to = "early=early", "late=late"
    format = "delta" if "crash" in harm else "parquet"  # a table's second try reads nothing
    config = f'sinks.late = {{ url = "late", format = "{format}" }}'
    run = delivery(*to, config=config)
    send(1, 2, 3, 1)
    run.step_until(lambda: run.report("early").delivered_events == 3)
    run.close()
    *damaged, _, _ = sorted(map(run.disk.path, run.disk.names()))
    for path in damaged:
        path.write_bytes(path.read_bytes().replace(b"event 1", b"event ?").replace(b" 2", b" ?"))
        if harm == "removed":
            path.unlink()
    blocked.unlink()
    if "crash" in harm:
        delivery(*to, config=config).crash_before("finish_batch")
    run = delivery(*to, config=config)
    run.deliver()
    assert len(ids(blocked)) == 1
    for _ in range(2):
        send(1, 2, 3)
        run.deliver()
        assert ids(blocked) == ids(tmp_path / "early") == [(b"%16d" % n).hex() for n in (1, 2, 3)]


def test_a_resend_and_a_replay_follow_their_sink_to_a_new_name(delivery):
    run = scripted(delivery, Scripted())
    run.add({"n": "bad"}, keys=b"1" * 16)
    run.deliver()
    run.add({"n": "good"}, keys=b"1" * 16)
    run.add({}, sinks=["out"], ids=["an-id"])
    run.close()
    run = delivery("renamed=postgresql://127.0.0.1:9/unused", sinks={"renamed": Scripted()})
    run.deliver()
    assert run.report("renamed").delivered_events == 2


def test_a_resend_passes_over_a_lake_that_once_had_the_name_of_its_sink(delivery, tmp_path):
    delivery("out=copy").close()
    delivery("renamed=copy").close()
    to = "renamed=copy", "out=postgresql://127.0.0.1:9/unused"
    run = delivery(*to, sinks={"out": Scripted()})
    for text in "bad", "good":
        run.add({"n": text}, keys=b"1" * 16)
        run.deliver()
    assert run.report("out").delivered_events == len(read_lake(tmp_path / "copy")) == 1
