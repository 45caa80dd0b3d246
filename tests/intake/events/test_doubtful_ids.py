"""Ids that would lose an event, or give a redacted value away."""

import json

import pytest

from forebay.config import Settings
from forebay.config.streams import Stream
from forebay.errors import BadSettings
from forebay.intake.events.id_secret import check_id_secret

NIL = "00000000-0000-0000-0000-000000000000"
PLACEHOLDERS = [0, False, True, "null", "NULL", "undefined", "None", "0", NIL, "[object Object]"]
PLACEHOLDERS += ["  ", "\t", "0000", "\\N", "NaT", "<NA>", "0.0", "<none>"]


def test_placeholders_drop_no_event_and_repeated_keys_no_value(serve):
    config = "streams.orders.id_field = 'id'\nstreams.steps.id_field = ['user', 'step']"
    collector = serve(config=config)
    pairs = [(value, n) for value in PLACEHOLDERS for n in (1, 2)]
    collector.post("/v1/batch", {"batch": [{"messageId": value} for value, _ in pairs]})
    collector.post("/events/orders", [{"id": value, "n": n} for value, n in pairs])
    collector.post("/events/orders", {"id": 0, "n": 1})  # a retry
    collector.post("/events/steps", [{"user": "a", "step": 0, "try": n} for n in (1, 2)])

    collector.post("/events", b'{"n":1}{"n":2}')
    collector.post("/collect", b'{"version":"1","data":[{"n":3}],"version":"2"}')
    collector.post("/v1/t", b'{"a":1,"a":2}')
    collector.post("/v1/b", b'{"sentAt":"1","sentAt":"2","batch":[{}]}')
    refused = []
    for path, key in ("/collect", b"data"), ("/v1/batch", b"batch"):
        body = b'{"%b":[{}],"%b":[]}' % (key.replace(b"a", rb"\u0061"), key)
        refused.append(b"more than one" in collector.post(path, body).body)
    collector.stop()

    *calls, single, batch = collector.rows("segment")
    assert len(calls) == len(collector.rows("orders")) == len(pairs)
    assert len(collector.rows("steps")) == 1
    assert collector.events() == [{"n": 1}, {"n": 2}, {"n": 3}]
    assert [collector.rows()[-1][key] for key in ("version", "meta")] == ["1", '{"version":"2"}']
    assert single["data"] == '{"a":1,"a":2,"type":"track"}'
    assert batch["meta"] == '{"sentAt":"1","sentAt":"2"}'
    assert refused == [True, True]


@pytest.mark.parametrize(
    ("name", "id_field", "redact", "refused"),
    [
        ("a", "phone", "Phone", True),
        ("a", ["n", "user.phone"], "user", True),
        ("a", "user", "user.phone", True),
        ("a", r"log\.uid", "log.uid", True),
        ("segment", None, "messageid", True),
        ("a", "data.phone", "phone", True),  # in a CloudEvent
        ("a", "user.id", "user.phone", False),
        ("a", "data", "phone", False),
        ("a", "phone_id", "phone", False),
        ("a", None, "messageId", False),
    ],
)
def test_an_id_of_a_redacted_field_needs_a_secret(name, id_field, redact, refused):
    streams = {name: Stream(id_field=id_field, redact=[redact])}
    check_id_secret(Settings(streams=streams, id_secret="secret"))
    if refused:
        with pytest.raises(BadSettings, match="id_secret"):
            check_id_secret(Settings(streams=streams))
    else:
        check_id_secret(Settings(streams=streams))


def test_no_id_confirms_a_guess_at_a_redacted_value(serve, tmp_path):
    """Whoever guesses runs a collector of their own, and compares ids."""

    def ids(name, config, phone="555"):
        config += "\nstreams.other = {id_field = 'n', redact = ['phone']}"
        collector = serve("--processes", 1, folder=tmp_path / name, config=config)
        event = {"phone": phone, "n": 1}
        for _ in range(2):
            collector.post("/events/calls", event)
            collector.post("/events/other", event)
            collector.post("/events", event, {"Idempotency-Key": "k"})
            collector.post("/v1/track", {"messageId": phone})
        broken = b'{"batch":[{"phone":"555","a":"\xe9"},["phone","555"],{}],"phone":"555"}'
        collector.post("/v1/batch", broken)
        collector.stop()
        rows = {s: collector.rows(s) for s in ("calls", "events", "segment", "other")}
        assert [len(rows[stream]) for stream in ("calls", "events", "other")] == [1, 1, 1]
        letters = [[row["data"], row["meta"]] for row in collector.rows("dead_letters")]
        return [found[0]["id"] for found in rows.values()], json.dumps(letters)

    plain = "streams.calls.id_field = 'phone'"
    hidden = """
        streams.calls = {id_field = 'phone', redact = ['phone']}
        streams.events.redact = ['phone']
        streams.segment.redact = ['messageId', 'phone']
    """
    guessed, open_letters = ids("guess", plain)
    keyed, hidden_letters = ids("keyed", f"id_secret = 'one'\n{hidden}")
    assert [a == b for a, b in zip(guessed, keyed, strict=True)] == [False, False, False, True]
    assert (open_letters.count("555"), hidden_letters.count("555")) == (4, 0)

    no_secret = f"{plain}\nstreams.events.redact = ['phone']"
    assert len({ids("one", no_secret)[0][1], ids("two", no_secret)[0][1], guessed[1]}) == 3


def test_events_that_differ_only_in_a_redacted_value_are_two(serve):
    config = "streams.events.redact = ['to']\nstreams.zero = {id_field = 'id', redact = ['to']}"
    for _ in range(2):  # and their retries are known after a restart
        collector = serve("--processes", 2, config=config)
        for address in "a@example.com", "b@example.com":
            collector.post("/events", {"to": address}, {"Idempotency-Key": "invite"})
            collector.post("/events/zero", {"id": 0, "to": address})
        collector.stop()
        assert [len(collector.rows(stream)) for stream in ("events", "zero")] == [2, 2]


def test_an_id_that_repeats_a_cloudevents_redacted_value_confirms_no_guess(serve, tmp_path):
    def ids(secret):
        config = (
            f"id_secret = '{secret}'\nstreams.events = {{id_field = 'subject', redact = ['to']}}"
        )
        collector = serve("--processes", 1, folder=tmp_path / secret, config=config)
        event = {"specversion": "1.0", "id": "1", "source": "s", "type": "t"}
        for subject in "ann@example.com", "ann@example.com", "bob@example.com", "other":
            to = subject if "@" in subject else "cy@example.com"
            collector.post("/events", event | {"subject": subject, "data": {"to": to}})
        collector.stop()
        return [row["id"] for row in collector.rows()]

    assert [a == b for a, b in zip(ids("one"), ids("two"), strict=True)] == [False, False, True]
