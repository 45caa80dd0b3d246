import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from forebay.admin.api.tail import MAX_VIEWERS
from forebay.admin.client import flush_collector
from support.admin import admin, key
from support.collector import FOREBAY, Collector, environment, forebay
from support.programs import need
from support.servers import free_port, wait_until


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    collector = Collector(tmp_path_factory.mktemp("commands"))
    yield collector
    collector.kill()


@contextlib.contextmanager
def tail(collector, *arguments):
    with subprocess.Popen(
        [*FOREBAY, "tail", *arguments],
        cwd=collector.folder,
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            assert b"Waiting for events" in process.stderr.readline()
            yield process
        finally:
            process.kill()


def open_viewer(collector):
    connection = http.client.HTTPConnection("127.0.0.1", collector.admin_port, timeout=60)
    connection.request("GET", "/tail", headers={"Connection": "close"} | key(collector))
    return connection.getresponse()


def test_tail_shows_each_new_event_of_its_stream_once(serve):
    # A small spool has small segments, so the tail crosses several.
    config = 'streams.clicks.request = ["query:from"]'
    collector = serve("--processes", 2, "--max-spool", "4MiB", config=config)
    collector.post("/events/clicks", {"n": "too early"})
    with tail(collector, "clicks", "-n", "300") as process:
        for n in range(0, 300, 3):
            collector.post("/events", {"n": "another stream" * 500})
            collector.post(f"/events/clicks?from={n}", [{"n": n + i} for i in range(3)])
        lines = [json.loads(line) for line in process.stdout]
        assert process.wait() == 0
    assert sorted(line["data"]["n"] for line in lines) == list(range(300))
    assert all(int(line["request_query_from"]) == line["data"]["n"] // 3 * 3 for line in lines)
    assert {line["stream"] for line in lines} == {"clicks"}


def test_tail_prints_json_that_cannot_drive_a_terminal(collector):
    event = {"text": "\x1b[2J \x9b2J \x7f \u202e \U000e0041 é 😀", "big": 2**70 + 1}
    with tail(collector, "-n", "1") as process:
        sent = json.dumps(event, ensure_ascii=False, separators=(",\t", ":"))
        assert collector.post("/events", sent.encode()).status == 200
        line = process.stdout.read().decode()
    assert json.loads(line)["data"] == event
    assert not set(line) & set("\x1b\x9b\x7f\u202e")


def test_a_stuck_viewer_holds_nothing_up_and_is_told_what_it_missed(serve):
    collector = serve("--processes", 1)

    def open_segments():
        return [f for f in psutil.Process(collector.process.pid).open_files() if ".seg" in f.path]

    with open_viewer(collector) as viewer:
        assert viewer.readline() == b"\n"
        collector.post("/events", {})
        wait_until(open_segments)
        for _ in range(40):
            assert collector.post("/events", [{"text": "x" * 10_000}] * 100).status == 200
        wait_until(lambda: not open_segments(), "the tail to let go of the spool")
        assert any(b"skipped_seconds" in line for line in viewer)
        collector.post("/events", {"text": "afterwards"})
        assert json.loads(next(filter(bytes.strip, viewer)))["data"] == {"text": "afterwards"}


def test_viewers_are_bounded_and_their_places_come_free(collector):
    def admitted():
        viewer = viewers.enter_context(open_viewer(collector))
        return viewer.status == 200

    for _ in range(2):
        with contextlib.ExitStack() as viewers:
            for _ in range(MAX_VIEWERS):
                wait_until(admitted)
            assert not admitted()
    with contextlib.ExitStack() as viewers:
        wait_until(admitted)
    assert admin(collector, "/tail?rate=fast", key(collector)).status == 400


def test_status_and_the_end_of_a_tail(serve):
    collector = serve("--flush-interval", "1h")
    with tail(collector) as interrupted, tail(collector) as left_running:
        collector.post("/events", [{"a": 1}, {"a": 2}])
        collector.post("/nowhere", {})
        flush_collector(collector.spool)
        text = forebay("status", cwd=collector.folder).stdout
        for words in ("is healthy", "2 (events 2)", "unknown_path 1", "ok, 2 delivered, 0 waiting"):
            assert words in text
        found = json.loads(forebay("status", "--json", cwd=collector.folder).stdout)
        assert found["sinks"]["lake"]["delivered_events"] == 2

        interrupted.send_signal(signal.SIGINT)
        assert (interrupted.wait(), interrupted.stderr.read()) == (0, b"")
        collector.stop()
        assert left_running.wait() == 1
        assert left_running.stderr.read() == b"forebay: the collector has stopped\n"


def test_mistakes_get_one_line(collector):
    for arguments, words in [
        (["status", "--spool", "nowhere"], "no collector is running on the spool"),
        (["status", "--admin", f"127.0.0.1:{free_port()}"], "no collector is running at"),
        (["status", "--admin", f"127.0.0.1:{collector.port}"], "is not the admin address"),
        (["tail", "clocks"], "there is no stream 'clocks'"),
    ]:
        result = forebay(*arguments, cwd=collector.folder)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
        assert words in result.stderr


def test_bash_completes_commands_and_flags():
    script = """
        eval "$(_FOREBAY_COMPLETE=bash_source forebay)"
        COMP_WORDS=(forebay sta) COMP_CWORD=1; _forebay_completion forebay
        COMP_WORDS=(forebay serve --shutdown-d) COMP_CWORD=2; _forebay_completion forebay
        echo "${COMPREPLY[@]}"
    """
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    printed = subprocess.check_output([need("bash"), "-c", script], env=environment({"PATH": path}))
    assert printed.split() == [b"status", b"--shutdown-delay"]
