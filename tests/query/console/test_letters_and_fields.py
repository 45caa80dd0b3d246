import contextlib
import json
import tomllib

import pytest

from forebay.config.load import load_settings
from forebay.delivery.waiting import find_waiting
from forebay.erasure.copies import in_folder_or_bucket
from forebay.erasure.requests import Request
from forebay.query.console import dead_letters, fields
from forebay.spool.cuts import Waiting
from support.delivery import Delivery
from support.lakes import table_of, write

NOTHING_WAITS = Waiting(0, [])


def letter(reason="no total", **event):
    return {"stream": "events", "reason": reason, "stage": "schema", "event": event}


def settings_of(folder):
    return load_settings({"spool": str(folder / "spool"), "to": [str(folder / "lake")]})


def ask(job, *arguments):
    return json.loads(job(*arguments))


@pytest.fixture
def delivery(tmp_path):
    config = 'flush_interval = "1h"\nstreams.events.request = ["ip"]\n'
    config += 'streams.events.columns = { rare = "bool", N = "int64" }'
    with contextlib.closing(Delivery(tmp_path, str(tmp_path / "lake"), config=config)) as delivery:
        yield delivery


def look(delivery, stream="dead_letters"):
    """A job's first arguments."""
    delivery.engine.step()
    settings = delivery.engine.settings
    return settings, find_waiting(settings, delivery.ledger, stream)


def test_a_letter_counts_once_before_during_and_after_its_delivery(delivery, monkeypatch):
    delivery.add(letter(), letter(), stream="dead_letters")
    settings, waiting = look(delivery)
    before = ask(dead_letters.groups, settings, waiting, 1)
    assert (before["count"], before["warnings"]) == (2, []) and not delivery.dead_letters()
    with monkeypatch.context() as patch:
        patch.setattr(delivery.disk, "remove", lambda segment: None)
        delivery.deliver()
        assert ask(dead_letters.groups, settings, waiting, 1) == before
    assert ask(dead_letters.groups, *look(delivery), 1) == before


def test_what_is_erased_is_not_shown_from_the_spool(delivery):
    delivery.add(letter(user="zeld4"), letter(user="bob"), stream="dead_letters")
    delivery.add({"user": "zeld4", "N": "zeld4"}, {"user": "bob"})
    request = Request.parse(["user=zeld4"], [], [])
    in_folder_or_bucket(str(delivery.spool)).add(request.entries({}, None))
    [group] = ask(dead_letters.groups, *look(delivery), None)["groups"]
    [shown] = ask(dead_letters.page, *look(delivery), None, group["id"], None)["letters"]
    assert json.loads(shown["preview"]) == {"user": "bob"}
    assert b"zeld4" not in fields.describe(*look(delivery, "events"), "events")


def test_the_spool_is_shown_while_the_lake_cannot_be_read(delivery, monkeypatch):
    (hour := delivery.lake / "dead_letters/date=2025-07-01/hour=01").mkdir(parents=True)
    (hour / "unknown.kind").touch()
    monkeypatch.setattr(dead_letters, "_MOST_WAITING", 2)
    delivery.add(letter("older"), letter("newer"), letter("newer"), stream="dead_letters")
    found = ask(dead_letters.groups, *look(delivery), None)
    assert [(group["reason"], group["count"]) for group in found["groups"]] == [("newer", 2)]
    assert "1 more" in found["warnings"][0] and "unknown.kind" in found["warnings"][1]


@pytest.mark.parametrize(("format", "bare"), [("parquet", False), ("ndjson", True)])
def test_groups_are_bounded_and_take_any_row(tmp_path, format, bare):
    letters = [letter(f"reason {n}") for n in range(150)] + [letter("\0'\"", n=n) for n in range(3)]
    rows = table_of([*letters, {"not": "ours"}, {"reason": None}])
    write(tmp_path / "lake", rows, stream="dead_letters", format=format, bare=bare)
    settings = settings_of(tmp_path)
    found = ask(dead_letters.groups, settings, NOTHING_WAITS, None)
    assert (found["count"], len(found["groups"]), found["more_groups"]) == (155, 100, 52)
    assert [(g["reason"], g["count"]) for g in found["groups"][:2]] == [("\0'\"", 3), (None, 2)]
    assert {group["replayable"] for group in found["groups"]} == {not bare}
    recent = ask(dead_letters.groups, settings, None, 24)
    assert recent["count"] == 0 and "Delivery does not answer" in recent["warnings"][0]


def test_the_lines_to_copy_are_settings_whatever_the_names(delivery, tmp_path):
    good = ["a b", "é😀", "\x7f", "\u2028", "#", "'", "[x]", "a=b"]
    bad = ["", '"', "\\", "\n[x]", "\0", "x" * 300, "ID", "n", "request_ip"]
    delivery.add(dict.fromkeys([*good, *bad], 1) | {"a.b": 1, "N": 1}, {"N": "two"})
    found = ask(fields.describe, *look(delivery, "events"), "events")
    columns = tomllib.loads(found["toml"])["streams"]["events"]["columns"]
    assert columns == {"rare": "bool"} | dict.fromkeys(["N", r"a\.b", *good], "int64")
    misfits = {f["path"]: (f["misfits"], f["example"]) for f in found["fields"] if f["misfits"]}
    assert misfits == {"N": (1, '"two"')}
    (file := tmp_path / "pasted.toml").write_text(
        f'[streams.events]\nrequest = ["ip"]\n{found["toml"]}'
    )
    assert load_settings({"spool": str(delivery.spool)}, str(file)).streams["events"].columns


def test_one_fraction_in_a_column_of_integers_does_not_hide_them(delivery):
    delivery.add(*({"N": n, "free": n} for n in (1, 2, 3, 2**70, 19.99)))
    found = ask(fields.describe, *look(delivery, "events"), "events")
    kinds = {field["path"]: field["kinds"] for field in found["fields"]}
    assert kinds["N"] == {"int64": 3, "float64": 1, "too large a number": 1}
    assert "int64" not in kinds["free"]


def test_small_files_leave_their_share_of_the_sample_to_a_large_one(tmp_path, monkeypatch):
    monkeypatch.setattr(fields, "_SAMPLED_EVENTS", 100)
    for cut, count in enumerate([1, 1, 500, 1], 1):
        write(tmp_path / "lake", table_of([{"n": n} for n in range(count)]), cut=cut)
    assert ask(fields.describe, settings_of(tmp_path), NOTHING_WAITS, "events")["events"] == 100


def test_a_stream_that_goes_to_no_lake_is_not_said_to_have_had_no_events(tmp_path):
    sinks = {"lake": {"url": str(tmp_path / "lake"), "streams": ["dead_letters"]}}
    sinks["database"] = {"url": "postgres://127.0.0.1:9/db"}
    settings = load_settings({"spool": str(tmp_path / "spool"), "sinks": sinks})
    assert fields._NO_LAKE in ask(fields.describe, settings, None, "events")["warnings"]
    assert fields._NO_LAKE not in ask(fields.describe, settings, None, "dead_letters")["warnings"]
