"""A real collector on a disk that loses power, fills up, stalls, fails or rots."""

import select
import shutil

import pytest

from support.checker import REFUSED, Checker, PromiseBroken
from support.collector import forebay, read_lake, read_replies
from support.faults import Hooks, LoopDisk, is_ready, report, status
from support.load import Load, send
from support.servers import wait_until


@pytest.fixture
def disk(tmp_path):
    with LoopDisk(tmp_path) as disk:
        yield disk


def on(disk):
    return "--spool", disk.path / "spool", "--to", disk.path / "lake"


def cut_under_load(collector, disk, checker, events=1000):
    with Load(checker, collector.port) as load:
        load.wait_for(events)
        disk.cut_power(collector)


def test_power_cuts_under_load(disk, serve):
    checker = Checker()
    for events in 500, 5000, 1500:
        options = "--processes", 2, "--flush-interval", "100ms", "--max-spool", "8MiB"
        cut_under_load(serve(*on(disk), *options), disk, checker, events)
    serve(*on(disk)).stop()
    checker.verify(read_lake(disk.path / "lake"))
    report(checker, cuts=3)


def test_without_the_sync_a_power_cut_loses_events(disk, serve, tmp_path):
    hooks, checker = Hooks(tmp_path), Checker()
    hooks.set("skip sync")
    cut_under_load(serve(*on(disk), env=hooks.env), disk, checker)
    # It exits 1 if delivery had counted the events that are gone.
    assert forebay("drain", *on(disk), cwd=tmp_path).returncode in (0, 1)
    with pytest.raises(PromiseBroken) as broken:
        checker.verify(read_lake(disk.path / "lake"))
    assert "lost" in broken.value.faults
    print(checker, "|", broken.value)


def test_power_cuts_just_after_a_new_segment_and_just_after_its_delivery(disk, serve):
    checker, collector = Checker(), serve(*on(disk))
    assert send(collector.port, checker.request(3)).status == 200
    disk.cut_power(collector)
    collector = serve(*on(disk), "--flush-interval", "100ms")
    wait_until(lambda: not list(disk.path.glob("spool/segments/*")), "the segment's removal")
    disk.cut_power(collector)
    serve(*on(disk)).stop()
    checker.verify(read_lake(disk.path / "lake"))
    report(checker, cuts=2)


def test_a_full_disk_that_is_later_freed(disk, serve):
    collector, checker = serve(*on(disk), "--flush-interval", "100ms", "--processes", 1), Checker()
    with Load(checker, collector.port) as load:
        load.wait_for()
        with disk.filled():
            load.wait_for(200, REFUSED)
            wait_until(lambda: not is_ready(collector))
            assert collector.get("/healthz").status == 200
        load.wait_for()
    wait_until(lambda: {found["kind"] for found in status(collector)["findings"]} <= {"refusals"})
    collector.stop()
    checker.verify(read_lake(disk.path / "lake"))
    report(checker)


def test_no_reply_comes_while_the_sync_is_held(serve, tmp_path):
    hooks = Hooks(tmp_path)
    collector = serve("--processes", 1, env=hooks.env)
    hooks.set("hold sync")
    with collector.connect() as connection:
        connection.sendall(b"POST /events HTTP/1.0\r\nContent-Length: 2\r\n\r\n{}")
        hooks.wait_for("hold sync")
        assert not select.select([connection], [], [], 2)[0]
        assert collector.get("/readyz").json["code"] == "disk_stalled"
        assert collector.get("/healthz").status == 200
        hooks.clear("hold sync")
        assert [reply.status for reply in read_replies(connection)] == [200]
    assert is_ready(collector)


def test_a_failing_sync_gets_503_until_the_disk_works(serve, tmp_path):
    hooks, checker = Hooks(tmp_path), Checker()
    collector = serve("--processes", 1, env=hooks.env)
    assert send(collector.port, checker.request(2)).status == 200
    hooks.set("fail sync")
    replies = [send(collector.port, checker.request(2)) for _ in range(2)]
    assert [reply.json["code"] for reply in replies] == ["outcome_unknown", "disk_failing"]
    assert all(r.status == 503 and 1 <= int(r.headers["Retry-After"]) <= 3 for r in replies)
    assert not is_ready(collector)
    hooks.clear("fail sync")
    wait_until(lambda: is_ready(collector))
    assert send(collector.port, checker.request(2)).status == 200
    collector.stop()
    checker.verify(collector.rows())


def killed_with_three_frames(serve, checker, cut):
    """Returns the segment. If `cut`, the sequencer has seen the frames."""
    collector = serve("--processes", 1, "--flush-interval", "1h")
    if not cut:
        collector.children("delivery")[0].suspend()
    for _ in range(3):
        assert send(collector.port, checker.request(2, padding=1000)).status == 200
    if cut:
        wait_until(lambda: status(collector)["sinks"]["lake"]["backlog_events"] == 6)
    collector.kill()
    [segment] = collector.spool.glob("segments/*")
    return segment


def test_half_a_frame_at_the_end(serve):
    checker = Checker()
    segment = killed_with_three_frames(serve, checker, cut=False)
    content = segment.read_bytes()
    segment.write_bytes(content + content[:1000])
    collector = serve()
    collector.stop()
    assert f"discarded 1000 bytes at offset {len(content)}" in collector.log
    checker.verify(collector.rows())


@pytest.mark.parametrize("cut", [False, True], ids=["before its cut", "after its cut"])
def test_a_flipped_byte_costs_only_its_frame(serve, cut):
    checker = Checker()
    segment = killed_with_three_frames(serve, checker, cut)
    content = bytearray(segment.read_bytes())
    content[len(content) // 2] ^= 1
    segment.write_bytes(content)
    collector = serve("--flush-interval", "100ms")
    counted = wait_until(lambda: status(collector)["spool"]["damaged_bytes"])
    collector.stop(expect=1)
    assert "DAMAGED SPOOL" in collector.log
    [copy] = collector.spool.glob(f"damaged/{segment.stem}-at-*")
    assert counted == copy.stat().st_size
    damaged = checker.requests.pop(1)
    assert copy.read_bytes() in content
    assert f"{damaged.name}/".encode() in copy.read_bytes()
    checker.verify(collector.rows())


def test_both_copies_of_a_spool_take_new_events(serve, tmp_path):
    checker, lake = Checker(), tmp_path / "lake"
    original = serve("--to", lake, folder=tmp_path / "original")
    send(original.port, checker.request(3))
    original.stop()
    shutil.copytree(original.folder, tmp_path / "copy")
    both = [serve("--to", lake, folder=tmp_path / name) for name in ("original", "copy")]
    for collector in both:
        send(collector.port, checker.request(3))
    for collector in both:
        collector.stop()
    assert checker.count() == 9
    checker.verify(read_lake(lake))


def test_a_stop_and_a_start_on_a_full_disk_lose_nothing(disk, serve, tmp_path):
    collector, checker = serve(*on(disk), "--shutdown-timeout", "2s"), Checker()
    send(collector.port, checker.request(3))
    with disk.filled():
        collector.stop(expect=1)
        assert "3 events are safe in the spool" in collector.log
        drained = forebay("drain", *on(disk), "--shutdown-timeout", "1s", cwd=tmp_path)
        assert drained.returncode == 1 and "Traceback" not in drained.stderr
    assert forebay("drain", *on(disk), cwd=tmp_path).returncode == 0
    checker.verify(read_lake(disk.path / "lake"))
