"""SQL at the admin address, with real query processes."""

import asyncio
import json
import signal
import socket
from types import SimpleNamespace

import psutil
import pytest

from forebay.admin.lake_reader import LakeReader
from forebay.admin.routes import Context, Denied
from forebay.config import Settings
from forebay.query.console import limits
from support.admin import admin, key
from support.collector import has_ended
from support.programs import ROOT
from support.servers import wait_until

ENDLESS = "SELECT sum(hash(range)) FROM range(1_000_000_000_000)"


def ask(collector, sql, **more):
    return admin(collector, "/sql", key(collector), "POST", json.dumps({"sql": sql, **more}))


def begin(collector, sql):
    """Returns the connection, and the process once it is busy."""
    [process] = collector.children("query")
    before = process.cpu_times().user
    body = json.dumps({"sql": sql})
    head = f"Host: localhost\r\nAuthorization: {key(collector)['Authorization']}"
    connection = socket.create_connection(("127.0.0.1", collector.admin_port))
    connection.sendall(
        f"POST /sql HTTP/1.1\r\n{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    wait_until(lambda: process.cpu_times().user > before + 0.1, "the query")
    return connection, process


def test_a_collector_answers_sql_in_a_process_that_ends_with_its_client_or_with_it(serve, minio):
    lake = f"s3://{minio.new_bucket()}/raw"
    collector = serve("--to", lake, "--processes", "1", env=minio.aws, config="")
    assert admin(collector, "/sql", {}, "POST", '{"sql": "SELECT 1"}').status == 401
    assert admin(collector, "/sql/tables").status == 401
    assert admin(collector, "/sql", key(collector), "POST", b"\xff").status == 400
    assert ask(collector, " " * 70_000).status == 413
    assert not collector.children("query")

    tables = admin(collector, "/sql/tables", key(collector)).json["tables"]
    assert all(table["is_empty"] for table in tables)
    assert collector.post("/events", [{"n": 2**53 + 1}]).status == 200
    assert ask(collector, "SELECT data->>'n' FROM events").json["rows"] == [[str(2**53 + 1)]]
    wrong = ask(collector, "SELECT n FROM events")
    assert (wrong.status, wrong.json["code"]) == (400, "bad_query")
    assert wrong.json["message"].startswith('Binder Error: Referenced column "n" not found')

    (collector.folder / "forebay.toml").write_text('[streams.events.columns]\nn = "int64"')
    assert admin(collector, "/reload", key(collector), "POST").status == 200
    file = ask(collector, "SELECT n FROM events", download="json")
    assert file.json == [{"n": 2**53 + 1}]

    connection, process = begin(collector, ENDLESS)
    assert process.nice() == 19
    connection.close()
    wait_until(lambda: has_ended(process), "the cancelled query's end")

    assert ask(collector, "SELECT 1").json["rows"] == [["1"]]
    connection, process = begin(collector, ENDLESS)
    with connection:
        collector.process.send_signal(signal.SIGKILL)
        wait_until(lambda: has_ended(process), "the end of the query of a killed collector")


def test_the_limits_on_time_memory_waiting_and_idling(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    settings = Settings(spool=str(tmp_path / "spool"))
    request = SimpleNamespace(transport=SimpleNamespace(is_closing=lambda: False))

    def processes():
        children = psutil.Process().children()
        return [p for p in children if not has_ended(p) and "forebay.query.console" in p.cmdline()]

    async def main():
        lake = LakeReader(Context(SimpleNamespace(settings=settings), None))

        def call(job):
            return lake.call(request, f"support.query_jobs:{job}")

        with pytest.raises(Denied, match="MiB of memory"):
            await call("outgrow_memory")

        answers = await asyncio.gather(*(call("pid") for _ in range(8)), return_exceptions=True)
        assert answers[:7] == [process.pid for process in processes()] * 7
        assert answers[7].code == "overloaded"

        with monkeypatch.context() as patch, pytest.raises(Denied, match=r"ran for 0\.1 seconds"):
            patch.setattr(limits, "SECONDS", 0.1)
            await call("never_end")
        assert not processes()

        monkeypatch.setattr(limits, "IDLE_SECONDS", 0.01)
        await call("pid")
        await asyncio.to_thread(wait_until, lambda: not processes(), "the idle process's end")
        await lake.close()

    asyncio.run(main())
