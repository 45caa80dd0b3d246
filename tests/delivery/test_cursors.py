"""Each stream has its own cursor at each place, whatever the sinks are called."""

import json
import random

import pytest

from forebay.errors import BadSettings, Failure
from forebay.sinks.base import Sink, Written
from forebay.spool.cuts import Cut, Tally
from forebay.spool.frames import Group, pack_lengths
from forebay.spool.verify import verify_spool
from support.admin import status
from support.collector import forebay, read_lake
from support.servers import wait_until

DOWN = "postgresql://127.0.0.1:9/unused"


class Picky(Sink):
    """Fails the streams in `broken`."""

    concurrent = True

    def __init__(self, *broken):
        self.broken = set(broken)
        self.events = []
        self.ids = []
        self.batches = []

    def write(self, batch):
        self.batches.append(batch.streams)
        working = set(batch.streams) - self.broken
        for _, table in batch.tables(working):
            self.events += map(json.loads, table["data"].to_pylist())
            self.ids += table["id"].to_pylist()
        broken = Written(failure=Failure("it is broken"))
        return {stream: Written() if stream in working else broken for stream in batch.streams}

    def check(self):
        pass


def group(stream, *texts, **more):
    lengths = pack_lengths(list(map(len, texts)))
    return Group(stream, None, None, None, "".join(texts).encode(), lengths, **more)


def numbers(lake, stream="events"):
    return sorted(json.loads(row["data"])["n"] for row in read_lake(lake, stream))


def test_a_broken_stream_holds_up_no_other_and_pins_only_its_own_segments(delivery):
    run = delivery(f"out={DOWN}", sinks={"out": (sink := Picky("logs"))})
    run.add({"n": 0}, stream="logs")
    run.error("out", "it is broken")
    for n in range(1, 20):
        run.add({"n": n})
        run.step_until(lambda n=n: run.report("out").delivered_events == n)
    run.add({"n": 20}, stream="logs")
    run.step_until(lambda: run.report("out").backlog_events == 2 == len(run.disk.names()))
    assert {s: t.backlog_events for s, t in run.report("out").stuck_streams.items()} == {"logs": 2}

    sink.broken.clear()
    run.deliver()
    assert sorted(event["n"] for event in sink.events) == list(range(21))
    assert not (run.report("out").stuck_streams or run.report("out").last_error)
    run.add({}, stream="logs")
    run.add({})
    run.deliver()
    assert sink.batches[-1] == ["events", "logs"]  # level again, they share a reading


@pytest.mark.parametrize("seed", range(5))
def test_streams_break_and_recover_at_random(delivery, seed):
    chance, streams = random.Random(seed), ["events", "logs", "segment"]
    sinks = {"one": Picky(), "two": Picky()}
    run = delivery(f"one={DOWN}", f"two={DOWN}2", sinks=sinks, flush_size="1KiB", max_spool="8KiB")
    for n in range(60):
        run.add({"n": n, "padding": "x" * chance.randrange(900)}, stream=chance.choice(streams))
        if chance.random() < 0.2:
            sinks[chance.choice(["one", "two"])].broken = set(chance.sample(streams, n % 4))
        if chance.random() < 0.5:
            run.step_until(lambda: True)
    for sink in sinks.values():
        sink.broken = set()
    run.deliver()
    for name, sink in sinks.items():
        assert sorted(event["n"] for event in sink.events) == list(range(60))
        assert run.report(name).backlog_bytes == 0
    assert not run.disk.names() and not run.ledger.cuts.spans(0, 1000)


def test_status_names_the_stuck_stream(serve, tmp_path):
    (tmp_path / "lake").mkdir()
    (tmp_path / "lake/logs").touch()
    collector = serve("--to", "lake", "--flush-interval", "100ms")
    for n in range(3):
        collector.post("/events/logs", {"n": n})
        collector.post("/events", {"n": n})
        wait_until(lambda n=n: len(read_lake(tmp_path / "lake")) == n + 1)
    assert list(status(collector)["sinks"]["lake"]["stuck_streams"]) == ["logs"]
    assert "failing for the stream logs" in forebay("status", cwd=tmp_path).stdout
    (tmp_path / "lake/logs").unlink()
    collector.stop()
    assert numbers(tmp_path / "lake", "logs") == numbers(tmp_path / "lake") == [0, 1, 2]


def sinks(**tables):
    """TOML for sinks, each a URL and its streams, beside one that never catches up."""
    tables["slow"] = DOWN, "events", "logs", "segment"
    return "".join(
        f'[sinks.{name}]\nurl = "{url}"\nstreams = {json.dumps(streams)}\n'
        for name, (url, *streams) in tables.items()
    )


@pytest.mark.parametrize(
    "runs",
    [
        [{"a": ("one", "events", "logs")}, {"a": ("one", "logs"), "b": ("one", "events")}],
        [{"a": ("one", "events")}, {"b": ("one/", "events", "logs")}],
        [{"a": ("one", "events", "logs")}, {"a": ("one", "logs"), "b": ("link", "events")}],
        [{"a": ("one", "events")}, {"a": ("one", "logs")}, {"a": ("one", "events")}],
        [{"a": ("one", "events")}, {}, {"b": ("one", "events")}],
        [{"a": ("one", "events")}, {"a": ("two", "events"), "b": ("one", "events")}],
        [
            {"a": ("one", "events"), "b": ("two", "logs")},
            {"a": ("two", "logs"), "b": ("one", "events")},
        ],
    ],
    ids=["moved", "renamed", "linked", "dropped and taken again", "back", "leaves", "swapped"],
)
def test_a_place_gets_each_event_once_while_another_sink_lags(delivery, tmp_path, runs):
    (tmp_path / "link").symlink_to("one")
    for n, tables in enumerate(runs):
        run = delivery(config=sinks(**tables), sinks={"slow": Picky("events")})
        run.add({"n": n})
        lakes = [feeder for feeder in run.engine.feeders if feeder.name != "slow"]
        run.step_until(lambda r=run, f=lakes: not any(x.lacking(r.engine.flush()) for x in f))
        run.close()
    assert numbers(tmp_path / "one") == list(range(len(runs)))


def test_a_begun_batch_moves_with_its_stream(delivery, tmp_path):
    run = delivery(config='sinks.a = { url = "one", streams = ["events", "logs"] }')
    run.add({"n": 1})
    run.add({"n": 2}, stream="logs")
    run.crash_before("finish_batch")
    config = """
    sinks.a = { url = "one", streams = ["logs"] }
    sinks.b = { url = "one", streams = ["events"], format = "ndjson" }
    """
    delivery(config=config).deliver()
    assert (numbers(tmp_path / "one"), numbers(tmp_path / "one", "logs")) == ([1], [2])


@pytest.mark.parametrize("newcomer", ["slow", "new"])
def test_a_sink_that_comes_to_a_place_finishes_the_batch_that_was_left_there(
    delivery, tmp_path, newcomer
):
    def run_with(**urls):
        config = "".join(
            f'sinks.{name} = {{ url = "{url}", streams = ["events"] }}\n'
            for name, url in ({"slow": DOWN} | urls).items()
        )
        return delivery(config=config, sinks={} if "slow" in urls else {"slow": Picky("events")})

    run = run_with(a="one")
    run.add({"n": 1})
    run.crash_before("finish_batch")
    run = run_with(a="two")
    run.add({"n": 2})
    run.step_until(lambda: run.report("a").delivered_events == 2)
    run.close()

    run = run_with(a="two", **{newcomer: "one"})
    run.step_until(lambda: not run.ledger.cursors.backlog(newcomer))
    run.close()
    assert numbers(tmp_path / "one") == numbers(tmp_path / "two") == [1, 2]
    run = run_with(a="two", slow="one")
    run.deliver()
    assert not run.disk.names() and numbers(tmp_path / "one") == [1, 2]


def test_a_sink_that_returns_to_a_place_still_has_what_waited_behind_its_batch(delivery, tmp_path):
    def run_with(sinks, **urls):
        config = "".join(f'sinks.{name}.url = "{url}"\n' for name, url in urls.items())
        return delivery(config=config, sinks=sinks, max_queue=0, max_workers=1)

    run = run_with({"a": Picky("events"), "b": Picky("events")}, a="one", b="two")
    run.add({"n": 1})
    run.step_until(lambda: run.report("a").last_error and run.report("b").last_error)
    run.add({"n": 2})
    run.step_until(lambda: run.report("a").backlog_events == 2)
    run.close()
    run_with({"a": Picky("events")}, a="two").close()
    run = run_with({}, a="one")
    run.deliver()
    assert numbers(tmp_path / "one") == [1, 2] and not run.disk.names()


@pytest.mark.parametrize("a", ["rescued", "elsewhere"], ids=["is still there", "has left"])
def test_a_backlog_is_not_skipped_at_a_place_where_another_sink_began_later(delivery, tmp_path, a):
    def deliver_to_a(url, *events):
        run = delivery(f"a={url}", f"b={DOWN}", sinks={"b": Picky("events")})
        for event in events:
            run.add(event)
        run.step_until(lambda: run.report("a").delivered_events == len(events))
        run.close()

    deliver_to_a("first", {"n": 1})
    deliver_to_a("rescued", {"n": 2})
    deliver_to_a(a)
    with pytest.raises(BadSettings, match=r"2 events for the sink b .* its new URL would skip"):
        delivery("b=rescued")
    delivery("b=own").deliver()
    assert numbers(tmp_path / "own") == [1, 2] and numbers(tmp_path / "rescued") == [2]


def test_a_backlog_is_given_up_only_on_request_and_its_segments_then_go(delivery):
    run = delivery("one", f"slow={DOWN}", sinks={"slow": Picky("events")})
    run.add({"n": 1})
    run.step_until(lambda: run.report("lake").delivered_events and run.report("slow").last_error)
    run.close()
    with pytest.raises(BadSettings, match="1 events for the sink slow"):
        delivery("one")
    run = delivery("one", forget_sink=["slow"])
    run.deliver()
    assert not run.disk.names()


def test_a_backlog_that_is_given_up_goes_to_no_new_sink(delivery):
    run = delivery(f"slow={DOWN}", sinks={"slow": Picky("events")})
    run.add({"n": 1})
    run.error("slow", "it is broken")
    run.close()
    run = delivery(f"new={DOWN}2", sinks={"new": (sink := Picky())}, forget_sink=["slow"])
    run.add({"n": 2})
    run.deliver()
    assert sink.events == [{"n": 2}] and not run.disk.names()


@pytest.mark.parametrize("later", [{"a": "a"}, {"c": "b"}, {"d": "b", "c": "a"}])
def test_sinks_that_differ_only_in_their_options_keep_their_own_backlogs(delivery, later):
    def flags(**schemas):
        return [f"{name}={DOWN}?options=-csearch_path%3D{s}" for name, s in schemas.items()]

    run = delivery(*flags(a="a", b="b"), sinks={"a": Picky(), "b": Picky("events")})
    run.add({"n": 1})
    run.step_until(lambda: run.report("a").delivered_events and run.report("b").last_error)
    run.close()
    with pytest.raises(BadSettings, match="1 events for the sink b"):
        delivery(*flags(**later))
    delivery(*flags(b="b", a="a"), sinks={"a": Picky(), "b": (sink := Picky())}).deliver()
    assert sink.events == [{"n": 1}]


def test_events_of_a_stream_that_no_sink_takes_any_more_reach_a_lake(delivery):
    run = delivery(config='sinks.a = { url = "one", streams = ["events", "logs", "segment"] }')
    run.add({"n": 1}, stream="removed")
    run.deliver()
    assert numbers(run.lake, "removed") == [1]


def test_a_batch_does_not_read_the_backlog_behind_it(delivery, tmp_path):
    def work_of_a_batch(cuts):
        sinks = {"out": Picky()}
        run = delivery(f"out={DOWN}", folder=tmp_path / str(cuts), sinks=sinks, max_queue=0)
        run.ledger.record_cuts((Cut([], {"events": Tally(1, 2**23, 1)}) for _ in range(cuts)), {})
        steps = []
        run.ledger.db._connection.set_progress_handler(lambda: steps.append(1), 100)
        run.engine.step()
        return len(steps)

    assert work_of_a_batch(2000) < 1.5 * work_of_a_batch(100)


def test_a_cut_that_is_older_than_those_before_it_counts_for_the_oldest_event(delivery):
    run = delivery(f"out={DOWN}", sinks={"out": Picky("events")}, max_queue=0, max_workers=1)
    cuts = (Cut([], {"events": Tally(1, 2**23, oldest)}) for oldest in (5, 7, 8, 6, 9))
    run.ledger.record_cuts(cuts, {})
    run.engine.step()
    assert [cursor.waiting.oldest for cursor in run.ledger.cursors.waiting("out")] == [6]


def test_a_report_does_not_read_the_backlog(delivery):
    streams = [f"s{n}" for n in range(20)]
    run = delivery(f"out={DOWN}", stream=streams, sinks={"out": Picky(*streams)})

    def work_of_a_report(cuts):
        for _ in range(cuts):
            run.add({}, stream=streams)
            run.engine.step()
        run.step_until(lambda: len(run.report("out").stuck_streams) == len(streams))
        steps = []
        run.ledger.db._connection.set_progress_handler(lambda: steps.append(1), 100)
        run.engine.report()
        run.ledger.db._connection.set_progress_handler(None, 0)
        return len(steps)

    small, large = work_of_a_report(10), work_of_a_report(190)
    assert run.report("out").backlog_events == 200 * len(streams)
    assert large < 1.5 * small


def test_a_stuck_stream_in_every_segment_keeps_only_its_own_bytes(delivery):
    run = delivery(f"out={DOWN}", sinks={"out": (sink := Picky("logs"))})
    for n in range(20):
        writer = run.disk.open_lane()
        flowing, stuck = json.dumps({"n": -1, "padding": "x" * 10_000}), json.dumps({"n": n})
        groups = [group("events", flowing), group("logs", "{}", stuck, keys=b"1" * 16 + bytes(16))]
        writer.commit([writer.encode(groups)])
        writer.close_segment()
        run.add(json.loads(flowing))  # another lane's segment, in the same cut
        run.step_until(lambda n=n: run.report("out").delivered_events == 2 * n + 2)
    run.step_until(lambda: run.disk.used_bytes() < 10_000)
    run.close()

    run = delivery(f"out={DOWN}", sinks={"out": (sink := Picky())})
    run.deliver()
    # The begun batch and the rest are written side by side, in any order.
    stored = sorted(zip(sink.events, sink.ids, strict=True), key=lambda row: row[0].get("n", -1))
    assert [event for event, _ in stored] == [{}, *({"n": n} for n in range(20))]  # no repeats
    assert [id.rpartition("-")[2] for _, id in stored[1:]] == ["2"] * 20
    assert not (run.disk.names() or run.disk.damage())


@pytest.mark.parametrize("step", ["reserve_segment", "replace_segment", "forget_segments"])
def test_a_crash_while_a_segment_is_trimmed_neither_loses_nor_repeats(delivery, step):
    run = delivery(f"out={DOWN}", sinks={"out": Picky("logs")})
    writer = run.disk.open_lane()
    writer.commit([writer.encode([group("events", json.dumps("x" * 1000)), group("logs", "{}")])])
    writer.close_segment()
    run.crash_before(step)
    if step == "replace_segment":  # as a crash a moment earlier would have left the copy
        run.disk.path(run.disk.names()[-1]).write_bytes(b"half")
    assert not verify_spool(run.engine.settings, lambda _: None).damage
    run = delivery(f"out={DOWN}", sinks={"out": (sink := Picky())})
    run.deliver()
    assert sink.events == [{}] and not (run.disk.names() or run.disk.damage())


def test_streams_that_failed_at_different_times_read_their_backlog_together(delivery):
    streams = [f"s{n}" for n in range(8)]
    run = delivery(f"out={DOWN}", stream=streams, sinks={"out": (sink := Picky(*streams))})
    for count, stream in enumerate(streams, 1):
        run.add({}, stream=stream)
        run.step_until(lambda n=count: len(run.report("out").stuck_streams) == n)
    run.add({}, stream=streams)
    run.engine.step()
    while run.engine.busy:
        run.engine.step()
    sink.broken.clear()
    run.deliver()
    assert sink.batches[-1] == streams and len(sink.events) == 2 * len(streams)
