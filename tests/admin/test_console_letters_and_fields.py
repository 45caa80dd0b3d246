"""The views of dead letters and fields, with one collector that has been restarted."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from forebay.admin.client import flush_collector
from support.admin import admin, key
from support.browser import HOSTILE, assert_fits_a_phone, open_console
from support.collector import Collector, environment

CONFIG = """
flush_interval = "1h"
processes = 1
upkeep = false
streams.orders.schema = "orders.json"
streams.clicks.columns.n = "int64"
"""
FIELD = f"{HOSTILE} '; $(touch made) \u202e"  # which a reason quotes
LONG = "x" * 4_990 + "😀" * 10


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    """It has 30 dead letters in the lake from its last run, and 10 in the spool."""
    folder = tmp_path_factory.mktemp("it's a $folder")
    (folder / "orders.json").write_text(json.dumps({"required": ["total", FIELD]}))
    earlier = Collector(folder, config=CONFIG)
    try:
        earlier.post("/events/orders", [{"total": n} for n in range(30)])
        earlier.stop()
    finally:
        earlier.kill()
    collector = Collector(folder)
    collector.post("/events/orders", [{"total": n} for n in range(30, 39)])
    collector.post("/events/orders", {"big": 2**70 + 1, "text": LONG})
    yield collector
    collector.kill()


def in_a_shell(command, cwd):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": cwd, "env": environment({"PATH": path}), "text": True}
    return subprocess.check_output(command, shell=True, **options)


def test_they_are_private_and_refuse_bad_requests(collector):
    for path in ("/fields", "/dead-letters", "/dead-letters/page", "/dead-letters/letter"):
        assert admin(collector, path).status == 401
    for path, status in [
        ("/fields?stream=nowhere", 404),
        ("/dead-letters?hours=-1", 400),
        ("/dead-letters/page?group=a&before=1", 400),
        ("/dead-letters/letter?id=%27%00", 404),
    ]:
        assert admin(collector, path, key(collector)).status == status, path
    if sys.platform == "linux":
        loaded = " ".join(m.path for m in psutil.Process(collector.process.pid).memory_maps())
        assert "pyarrow" not in loaded and "duckdb" not in loaded


def test_a_dead_letter_is_found_read_edited_and_replayed(collector, page, tmp_path):
    open_console(page, collector, "dead-letters")
    expect(page.locator("#letters-total")).to_have_text("40 dead letters with 2 reasons.")
    many, one = page.locator(".letter-group").all()
    expect(many.locator(".reason")).to_contain_text("<img src=x onerror=alert(1)>")
    many.locator("summary").press("Enter")
    expect(many.locator(".letters li")).to_have_count(20)
    many.get_by_role("button", name="Show older").press("Enter")
    expect(many.locator(".letters li")).to_have_count(39)
    expect(many.locator(".letters summary").nth(20)).to_be_focused()
    previews = many.locator(".letters code").all_inner_texts()
    assert sorted(json.loads(text)["total"] for text in previews) == list(range(39))

    one.locator("summary").press("Enter")
    one.locator(".letters summary").press("Enter")
    whole = json.loads(one.locator(".letter pre").inner_text())
    assert whole["event"] == {"big": 2**70 + 1, "text": LONG}
    assert_fits_a_phone(page)

    _, save, replay_file = one.locator(".snippet pre").all_text_contents()
    in_a_shell(save, tmp_path)
    letter = json.loads((file := tmp_path / "letters.ndjson").read_text())
    letter["data"]["event"] = {"total": -1, FIELD: 1}
    file.write_text(json.dumps(letter))
    assert in_a_shell(replay_file, tmp_path) == "Replayed 1 of 1 dead letters\n"
    (collector.folder / "orders.json").write_text("{}")
    assert admin(collector, "/reload", key(collector), "POST").status == 200
    replay = many.locator(".snippet pre").first.inner_text()
    assert in_a_shell(replay, tmp_path) == "Replayed 39 of 39 dead letters\n"
    assert sorted(event["total"] for event in collector.events("orders")) == list(range(-1, 39))
    page.get_by_role("button", name="Refresh").press("Enter")
    expect(page.locator("#letters-total")).to_contain_text("of which 40 replayed")
    expect(page.locator("#dead-letters-view .snippet")).to_have_count(0)


def test_fields_appear_with_the_first_event(collector, page):
    open_console(page, collector, "fields?stream=clicks")
    expect(page.locator(".no-events")).to_be_visible()
    collector.post("/events/clicks", [{"n": 1, "<b>a b</b>": True}, {"n": HOSTILE}])
    rows = page.locator(".fields tbody tr")
    expect(rows).to_contain_text(['1 value did not fit, such as "<img src=x', "<b>a b</b>50%bool"])
    assert not collector.rows("clicks")  # looking made no file
    copied = tomllib.loads(page.locator("#fields-view .snippet pre").inner_text())
    assert copied == {"streams": {"clicks": {"columns": {"n": "int64", "<b>a b</b>": "bool"}}}}
    flush_collector(collector.spool)
    expect(page.locator("#fields-view")).to_contain_text("Misfits delivered since the start")
    assert_fits_a_phone(page)
