"""What is amiss shows in the text, the JSON and the metrics alike."""

import psutil

from forebay.admin import client
from forebay.admin.contact import read_contact
from support.admin import admin, key, metrics, status
from support.collector import forebay
from support.servers import wait_until

CONFIG = """
flush_interval = "100ms"
[streams.events]
time_field = "at"
columns = { n = "int64", seen = "timestamp" }
"""


def test_misfits_name_their_field_and_an_example_until_a_reload_mends_them(serve, tmp_path):
    collector = serve("--processes", 1, config=CONFIG)
    good = {"at": "2026-06-01T10:00:00Z", "n": 1}
    collector.post("/events", [good, {"at": good["at"]}])
    client.flush_collector(collector.spool)
    assert status(collector)["problems"] == []

    odd = [{"n": "<b>seven\x1b"}, {"at": "yesterday"}, {"seen": "2026-06-01 10:00:00"}]
    collector.post("/events", [good | change for change in odd])
    client.flush_collector(collector.spool)
    found = admin(collector, "/status", key(collector)).json
    shown = forebay("status", cwd=tmp_path).stdout
    assert (found["state"], len(found["problems"])) == ("degraded", 3)
    for told in (
        "Stream events: 1 value of n didn't fit",
        'null. The latest was "<b>seven\\u001b".',
        "Stream events: 1 value of at held no usable time",
        "Stream events: 1 value of seen had no offset",
    ):
        assert told in shown and told in "".join(found["problems"])
    series = "forebay_field_notes_total{field=n,kind=column_misfits,sink=lake,stream=events}"
    assert metrics(collector)[series] == 1
    for path in "/metrics", "/status", "/history":
        assert b"seven" not in admin(collector, path).body

    assert "1 value of n didn't fit" in collector.log and "seven" not in collector.log

    told = found["problems"]
    collector.children("delivery")[0].kill()
    wait_until(lambda: "starting another" in collector.log)
    wait_until(lambda: admin(collector, "/status", key(collector)).json["problems"] == told)
    client.release_spool(collector.spool)  # after an erasure
    assert b"seven" not in admin(collector, "/status", key(collector)).body
    (tmp_path / "forebay.toml").write_text(CONFIG + 'time_zone = "UTC"')
    client.reload(read_contact(collector.spool))
    assert status(collector)["state"] == "healthy"


def test_a_stuck_stream_is_named_with_its_cause(serve, tmp_path):
    collector = serve("--stream", "orders", "--flush-interval", "100ms")
    collector.lake.mkdir(parents=True, exist_ok=True)
    (collector.lake / "orders").write_text("a file where the folder should be")
    collector.post("/events/orders", [{}, {}])
    collector.post("/events", {})

    def settled():
        sink = status(collector)["sinks"]["lake"]
        return sink["delivered_events"] and sink["stuck_streams"]

    [(stream, stuck)] = wait_until(settled).items()
    assert (stream, stuck["backlog_events"]) == ("orders", 2)
    shown = forebay("status", cwd=tmp_path).stdout
    assert "Sink lake is failing for the stream orders." in shown
    assert f"stuck: orders (2 waiting): {stuck['error']}" in shown
    series = f"forebay_sink_stuck_events{{reason={stuck['reason']},sink=lake,stream=orders}}"
    assert metrics(collector)[series] == 2
    (collector.lake / "orders").unlink()
    client.flush_collector(collector.spool)
    wait_until(lambda: status(collector)["state"] == "healthy")


def test_refused_clients_are_named_across_processes_restarts_and_reloads(serve, tmp_path):
    config = 'tokens.web.secret = "web-secret"\ntokens.idle = {secret = "s2", streams = ["logs"]}\n'
    collector = serve("--processes", 2, "--stream", "orders", config=config)
    web = {"Authorization": "Bearer web-secret", "User-Agent": "shop/1.2"}
    collector.post("/events", [{}] * 1000, web)
    collector.post("/events/orders", [{}] * 235, web)
    collector.post("/collect", {"version": "from-a-body", "data": 5}, web)
    for _ in range(10):
        collector.get("/favicon.ico")
    assert status(collector)["state"] == "healthy"

    def refuse():
        for _ in range(10):  # a connection each, so both processes get some
            collector.post("/events/orders?token=mistyped", {}, {"User-Agent": "old/0.9"})
        return admin(collector, "/status", key(collector)).json

    for process in refuse()["processes"][:2]:
        psutil.Process(process["pid"]).kill()
    wait_until(
        lambda: all(p["restarts"] and p["answering"] for p in status(collector)["processes"][:2])
    )
    refuse()
    (tmp_path / "forebay.toml").write_text(config + 'flush_interval = "1s"')
    client.reload(read_contact(collector.spool))
    found = refuse()

    assert (found["state"], collector.get("/readyz").status) == ("degraded", 200)
    assert (found["events"]["events"], found["events"]["orders"]) == (1000, 235)
    assert found["events_by_token"] == {"web": 1235, "idle": 0}
    assert found["refusals_by_token"] == {"web": 1, "": 40}
    assert found["refusals_by_stream"] == {"events": 1, "orders": 30, "": 10}
    rows = [(r["count"], r["code"], r["token"], r["version"]) for r in found["recent_refusals"]]
    assert rows[::2] == [(30, "token_wrong", None, None), (1, "bad_envelope", "web", "from-a-body")]
    assert found["sending"] == {
        "url": collector.url,
        "path": "/events",
        "any_host": False,
        "tls": False,
        "token_required": True,
        "tokens": ["web"],
    }
    shown = forebay("status", cwd=tmp_path).stdout
    assert "30 times: 401 token_wrong" in shown and "Give the client a valid token." in shown
    assert "from 127.0.0.1, stream orders, client old/0.9" in shown
    assert "mistyped" not in str(found) and "web-secret" not in str(found)
    assert metrics(collector)["forebay_problem{kind=refusals,severity=warning,subject=}"] == 1

    for row in status(collector)["recent_refusals"]:  # as any user of the machine sees them
        assert (row["address"], row["version"], '"data"' in row["message"]) == (None, None, False)
    kinds = [change["kind"] for change in admin(collector, "/history").json["changes"]]
    assert {"started", "refusals", "restarted", "reloaded"} <= set(kinds)
    assert admin(collector, "/history?seconds=86401").status == 400
    client.release_spool(collector.spool)
    assert b"from-a-body" not in admin(collector, "/status", key(collector)).body
