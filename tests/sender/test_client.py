"""`forebay.Client`, `forebay.connect` and `forebay.testing`, with one real collector."""

import asyncio
import dataclasses
import gc
import http.client
import http.server
import itertools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import PurePath
from uuid import UUID

import polars
import pytest

import forebay
from forebay.errors import Failure
from forebay.sender import poster
from forebay.testing import Collector
from support.collector import environment
from support.pages import serving
from support.servers import free_port, wait_until

STREAMS = [f"s{number}" for number in range(20)]
CONFIG = """
max_body = "100KiB"
[streams.checked]
schema = "schema.json"
[streams.checked.columns]
n = "int64"
"""


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    (folder / "schema.json").write_text('{"required": ["n"]}')
    flags = [f"--stream={name}" for name in STREAMS]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOREBAY_MAX_SPOOL", "nonsense, which must be ignored")
        collector = Collector(*flags, config=CONFIG, token="s3cret", folder=folder)
    with collector:
        yield collector
    assert not collector.lake.exists()
    assert [file.name for file in folder.iterdir()] == ["schema.json"]


@pytest.fixture
def stream():
    return STREAMS.pop()


def numbered(count):
    return [{"n": n} for n in range(count)]


def before(collector, fate):
    """A proxy. `fate(body)` gives a status and a code to refuse with, "no reply", or None."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            what = fate(body := self.rfile.read(int(self.headers["Content-Length"])))
            if isinstance(what, tuple):
                status, text = what[0], b'{"code": "%b", "message": "no"}' % what[1].encode()
            else:
                behind = http.client.HTTPConnection(collector.url.removeprefix("http://"))
                behind.request("POST", self.path, body, dict(self.headers))
                reply = behind.getresponse()
                status, text = reply.status, reply.read()
                behind.close()
            if what != "no reply":
                self.send_response(status)
                self.send_header("Content-Length", len(text))
                self.end_headers()
                self.wfile.write(text)

        def log_message(self, *_):
            pass

    return serving(Handler)


def test_values_arrive_as_they_were_when_sent(collector, stream):
    @dataclasses.dataclass
    class Reading:
        value: float

    client = collector.client(stream)
    event = {"at": datetime(2025, 7, 1, tzinfo=UTC), "id": UUID(int=1), "total": Decimal("19.90")}
    client.send(event)
    event.clear()
    client.send({"big": 2**70, "half": "\ud83d", "path": PurePath("a/b"), "none": None})
    client.send({"a": [float("nan")]})
    client.send(Reading(float("-inf")))
    event["self"] = event
    deep = {}
    for _ in range(256):
        deep = {"a": deep}
    for bad, error in (
        ([], TypeError),
        ({"a": print}, TypeError),
        (event, ValueError),
        (deep, ValueError),
    ):
        with pytest.raises(error):
            client.send(bad)
    assert collector.events(stream) == [
        {"at": "2025-07-01T00:00:00Z", "id": str(UUID(int=1)), "total": 19.9},
        {"big": 2**70, "half": "\ufffd", "path": "a/b", "none": None},
        {"a": ["NaN"]},
        {"value": "-Infinity"},
    ]


def test_threads_share_a_small_buffer_and_lost_replies_store_nothing_twice(collector, stream):
    fates, sizes = iter(["no reply", None, (503, "overloaded"), None, "no reply"]), []

    def fate(body):
        sizes.append(len(body))
        return next(fates, None)

    with (
        before(collector, fate) as url,
        forebay.Client(url, token="s3cret", stream=stream, max_buffer=20_000) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(client.send, numbered(1000) * 2))
    assert (client.sent, client.pending, client.failed) == (2000, 0, 0)
    assert sorted(e["n"] for e in collector.events(stream)) == sorted([*range(1000)] * 2)
    assert len(sizes) < 1000 and max(sizes) < 20_000
    with pytest.raises(RuntimeError, match="closed"):
        client.send({})


def test_refused_events_are_raised_and_spare_their_neighbours(collector, stream, monkeypatch):
    def fate(body):
        return (503, "transform_crashed") if b"crash" in body else b"odd" in body and (400, "x")

    monkeypatch.setattr(poster, "_FIRST_PAUSE_SECONDS", 0.001)
    bad = [{"big": "x" * 200_000}, {"crash": 1}, {"odd": 1}]
    with (
        before(collector, fate) as url,
        pytest.raises(forebay.DeliveryError, match="3 events not delivered") as raised,
        forebay.Client(url, token="s3cret", stream=stream) as client,
    ):
        for event in numbered(20):
            client.send(event)
            if event["n"] % 8 == 0:
                client.send(bad[event["n"] // 8])
    assert raised.value.events == bad
    assert collector.events(stream) == numbered(20)


def test_on_error_gets_what_a_wrong_token_loses(collector, caplog):
    errors = []
    with forebay.Client(collector.url, token="not-it", on_error=errors.append) as client:
        client.send({"n": 1})
        client.flush()
        assert [(e.events, "token is wrong" in str(e)) for e in errors] == [([{"n": 1}], True)]
    assert not caplog.text


def test_an_outage_fills_the_buffer_and_loses_nothing_that_was_taken(collector, stream):
    back = threading.Event()
    with before(collector, lambda _: None if back.is_set() else (503, "spool_full")) as url:
        client = forebay.Client(url, token="s3cret", stream=stream, timeout=0.05, max_buffer=1000)
        with pytest.raises(forebay.BufferFull) as raised:
            for n in itertools.count():
                client.send({"n": n})
        assert raised.value.events == [{"n": n}]
        with pytest.raises(forebay.BufferFull):
            client.send_nowait({"n": n})
        with pytest.raises(forebay.DeliveryError, match="still trying"):
            client.flush()
        back.set()
        client.close(60)
    assert collector.events(stream) == numbered(n)


def test_closing_with_no_collector_returns_the_events():
    client = forebay.Client(f"http://127.0.0.1:{free_port()}", timeout=0.05)
    with pytest.raises(forebay.DeliveryError, match="2 events not delivered") as raised, client:
        client.send({"n": 0})
        client.send({"n": 1})
    assert raised.value.events == numbered(2)


def test_a_forgotten_client_sends_its_events_and_ends_its_thread(collector, stream):
    others = set(threading.enumerate())
    forebay.Client(collector.url, token="s3cret", stream=stream).send({"n": 0})
    gc.collect()
    wait_until(lambda: others.issuperset(threading.enumerate()))
    assert collector.events(stream) == numbered(1)


def test_tasks_wait_for_room_without_blocking_the_loop(collector, stream):
    loop_ran = threading.Event()

    async def main(url):
        async with forebay.AsyncClient(
            url, token="s3cret", stream=stream, max_buffer=5000
        ) as client:
            sends = asyncio.gather(*map(client.send, numbered(300)))
            await asyncio.sleep(0)
            assert 0 < client.pending < 300
            loop_ran.set()
            await sends

    with before(collector, lambda _: loop_ran.wait(60) and None) as url:
        asyncio.run(main(url))
    assert sorted(event["n"] for event in collector.events(stream)) == list(range(300))


PROGRAM = """
import atexit, multiprocessing, os, sys, forebay
atexit.register(lambda: client.send({"by": "a later exit handler"}))
client = forebay.Client(stream=sys.argv[1])
client.send({"by": "the parent"})
if not os.fork():
    client.send({"by": "a fork"})
    sys.exit()
os.wait()
child = multiprocessing.get_context("fork").Process(target=client.send, args=[{"by": "a process"}])
child.start()
child.join()
forebay.Client(sys.argv[2], timeout=0.05).send({})
client.send({"by": "the last line"})
assert not {"duckdb", "pyarrow"} & sys.modules.keys()
"""


def test_events_are_flushed_at_exit_and_forks_send_only_their_own(collector, stream):
    variables = environment({"FOREBAY_URL": collector.url, "FOREBAY_TOKEN": "app=s3cret"})
    command = [sys.executable, "-c", PROGRAM, stream, f"http://127.0.0.1:{free_port()}"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert "1 event not delivered" in done.stderr
    assert sorted(event["by"] for event in collector.events(stream)) == [
        *("a fork", "a later exit handler", "a later exit handler", "a process"),
        *("the last line", "the parent"),
    ]


SERVER = """
import gc, multiprocessing, os, signal, sys, threading, forebay
from forebay.sender import exits, outbox
outbox._LINGER_SECONDS = exits._SIGTERM_SECONDS = 600  # only a flush sends
client = forebay.Client(stream=sys.argv[1])
def send(by):
    client.send({"by": by})
if __name__ == "__main__":
    child = multiprocessing.get_context("forkserver").Process(target=send, args=["a fork server"])
    child.start()
    child.join()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(signal.getsignal, [signal.SIGTERM]) is signal.SIG_DFL
        pool.apply(send, ["a pool"])
    forebay.Client().close()
    for thread in threading.enumerate()[2:]:
        thread.join()
    gc.collect()
    before = signal.signal(signal.SIGTERM, lambda *arguments: before(*arguments))
    forebay.Client()
    signal.raise_signal(signal.SIGTERM)  # which is the program's own business
    send("the last line")
    assert client.pending == 1
    signal.signal(signal.SIGTERM, before)
    forebay.Client(sys.argv[2], timeout=0.05).send({})
    print("alive", flush=True)
    signal.raise_signal(signal.SIGTERM)
"""


def test_sigterm_and_every_kind_of_child_flush_but_a_closed_client_does_not(
    collector, stream, tmp_path
):
    (program := tmp_path / "server.py").write_text(SERVER)
    variables = environment({"FOREBAY_URL": collector.url, "FOREBAY_TOKEN": "s3cret"})
    command = [sys.executable, program, stream, f"http://127.0.0.1:{free_port()}"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "alive\n"), done.stderr
    assert "1 event not delivered" in done.stderr
    senders = [event["by"] for event in collector.events(stream)]
    assert senders == ["a fork server", "a pool", "the last line"]


APP = """
import asyncio, signal, sys, uvicorn, forebay
from forebay.sender import outbox
outbox._LINGER_SECONDS = 600  # only a flush sends
async def app(scope, receive, send):
    await receive()
    client = await asyncio.to_thread(forebay.Client, stream=sys.argv[1])
    client.send({"by": "an app"})
    await send({"type": "lifespan.startup.complete"})
    signal.raise_signal(signal.SIGTERM)
    await receive()
uvicorn.run(app, host="127.0.0.1", port=0)
"""


def test_a_client_is_flushed_when_sigterm_ends_uvicorn(collector, stream):
    variables = environment({"FOREBAY_URL": collector.url, "FOREBAY_TOKEN": "s3cret"})
    command = [sys.executable, "-c", APP, stream]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == -signal.SIGTERM, done.stderr
    assert collector.events(stream) == [{"by": "an app"}]


def test_dead_letters_are_told_and_connect_gives_the_tables(
    collector, caplog, tmp_path, monkeypatch
):
    assert collector.events("checked") == []
    with collector.client("checked") as client:
        client.send({"n": 7})
        client.send({})
    assert (client.dead_letters, "1 event went to the dead letters" in caplog.text) == (1, True)
    assert len(collector.events("dead_letters")) == 1
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOREBAY_LAKE", str(collector.lake))
    wanted = polars.DataFrame({"n": [7, 8]})  # noqa: F841 (the SQL names it)
    rows = forebay.connect().sql("SELECT n, source FROM checked JOIN wanted USING (n)")
    assert rows.pl().rows() == [(7, "test")]
    assert forebay.connect(collector.lake).sql("FROM _progress").to_arrow_table().num_rows == 1
    with pytest.raises(Failure, match="no lake"):
        forebay.connect(tmp_path / "nothing")


def test_mistakes_are_told_at_once():
    with pytest.raises(ValueError, match=r"^url must look like"):
        forebay.Client("localhost:1")
    with pytest.raises(Failure, match="unknown key `nope`"):
        Collector(config="nope = 1")
