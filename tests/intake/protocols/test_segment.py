import json
import random
from functools import partial

import pytest

from forebay.intake.events.refusal import Refusal
from forebay.intake.events.text import parse_json
from forebay.intake.http.replies import status_of
from forebay.intake.protocols import segment
from forebay.intake.protocols.segment import parse_batch, parse_call

KEY = "the-write-key"


def parse(body, parser=parse_batch):
    submission = parse_json(parser, body if isinstance(body, bytes) else json.dumps(body).encode())
    texts, start = [], 0
    for length in submission.lengths:
        texts.append(submission.data[start : start + length])
        start += length
    assert start == len(submission.data)
    return submission, texts


def events_of(body):
    return [json.loads(text) for text in parse(body)[1]]


@pytest.mark.parametrize("spelling", [b"A", rb"\u0041"])
@pytest.mark.parametrize("events", [1, 200])
@pytest.mark.parametrize("first", [True, False])
def test_a_repeated_key_loses_no_value_on_either_side_of_the_calls(spelling, events, first):
    batch = b'"batch":[%b]' % b",".join([b'{"messageId":"m"}'] * events)
    fields = b'"sent%bt":"1","sentAt":"2"' % spelling, b'"context":{"a":1},"context":{"b":2}'
    for twice, meta in zip(
        fields, ['{"sentAt":"1","sentAt":"2"}', '{"context":{"b":2}}'], strict=True
    ):
        submission, _ = parse(b"{%b,%b}" % ((twice, batch) if first else (batch, twice)))
        assert submission.meta == meta


def test_events_stay_as_sent_and_the_rest_is_meta():
    event = b'{"a": 1.10, "b": 123456789012345678901234567890}'
    submission, texts = parse(b'{"Batch": [%b], "sentAt": "now", "WriteKey": "k"}' % event)
    assert (texts, submission.meta, submission.token) == ([event], '{"sentAt":"now"}', "k")


def test_the_context_of_a_batch_applies_to_each_event():
    batch = [
        {},
        {"context": {"ip": "own", "x": 1}},
        {"context": None, "integrations": {}},
        {"n": 1},
    ]
    batch.append({"context": "odd"})
    context, integrations = {"ip": "shared", "locale": "de"}, {"All": False}
    assert events_of({"batch": batch, "context": context, "integrations": integrations}) == [
        {"context": context, "integrations": integrations},
        {"context": {"ip": "own", "locale": "de", "x": 1}, "integrations": integrations},
        {"context": context, "integrations": integrations},
        {"n": 1, "context": context, "integrations": integrations},
        {"context": "odd", "integrations": integrations},
    ]


@pytest.mark.parametrize(
    "batch",
    [[], [{}, {"messageId": 1}], [{"messageId": 1, "p": {"context": {}}}, {"messageId": "}{"}]],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_events_with_no_context_of_their_own(batch, indent):
    body = json.dumps({"batch": batch, "context": {"a": [1]}}, indent=indent).replace("{}", "{ }")
    assert events_of(body.encode()) == [event | {"context": {"a": [1]}} for event in batch]


@pytest.mark.parametrize("own", [None, {"a": 2}, "odd"])
def test_an_event_with_an_id_and_a_context_gets_no_second_one(own):
    [text] = parse({"batch": [{"messageId": 1, "context": own}], "context": {"a": 1}})[1]
    assert text.count(b"context") == 1
    assert json.loads(text)["context"] == (own or {"a": 1})


def test_contexts_are_merged_at_once_as_they_are_one_by_one(monkeypatch):
    chance = random.Random(1)

    def some_object(depth):
        keys = chance.sample(["context", "a", "b", ":", r"\u003a"], chance.randrange(4))
        keys += chance.choices(["a", r"\u0061", "context"], k=chance.random() < 0.1)
        values = ["1.10", "null", '":"', *([some_object(depth - 1)] * 5 if depth else [])]
        space = chance.choice(["", "", " "])
        return "{" + ",".join(f'"{key}":{space}{chance.choice(values)}' for key in keys) + "}"

    for _ in range(500):
        calls = ",".join(some_object(1) for _ in range(chance.randint(1, 3)))
        body = f'{{"batch":[{calls}],"context":{some_object(0)}}}'.encode()
        at_once = parse(body)
        with monkeypatch.context() as patch:
            patch.setattr(segment, "lacks_no_field", lambda *_: False)
            assert parse(body) == at_once


@pytest.mark.parametrize("name", [b"writeKey", b"WriteKey", rb"write\u004bey"])
def test_a_write_key_in_an_event_is_taken_out(name):
    submission, texts = parse(b'{"batch": [{}, {"n": 1.10, "%b": "k"}]}' % name)
    assert (texts, submission.token) == ([b"{}", b'{"n":1.10}'], "k")


def test_a_single_call_gets_its_type_from_the_path():
    assert parse({"n": 1}, partial(parse_call, "page"))[1] == [b'{"n":1,"type":"page"}']
    assert parse({"type": "own"}, partial(parse_call, "page"))[1] == [b'{"type":"own"}']


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"[]", 400, "an array, not an object"),
        (b'{"event": "x"}', 400, 'no "batch" key'),
        (b'{"batch": [{}], "batch": []}', 400, "more than one"),
        (b'{"batch": {}}', 400, "an object, not an array"),
        (b'{"batch": [5]}', 400, "index 0"),
        (b'{"batch": [{}]} x', 400, "trailing"),
        (b'{"batch": [{}], "context": {"a": %b}}' % (b"[" * 255 + b"]" * 255), 400, "nesting"),
        ({"batch": [{}] * 1000, "context": {"a": "x" * 100_000}}, 413, "repeated"),
        ({"batch": [{}] * 1000, "other": "x" * 100_000}, 413, "repeated"),
        ({"batch": [{}] * 100_001}, 413, "100,000 events"),
    ],
    ids=range(10),
)
def test_refusals(body, status, cause):
    with pytest.raises(Refusal, match=cause) as refused:
        parse(body)
    assert status_of(refused.value) == status


def test_every_path_stores_its_call_and_none_the_write_key(serve):
    collector = serve("--token", f"web={KEY}")
    calls = ["track", "identify", "page", "screen", "group", "alias"]
    for call in calls:
        for path in call, call[0]:
            assert collector.post(f"/v1/{path}", {"writeKey": KEY, "path": path}).status == 200
    for path in "batch", "b":
        batch = {"batch": [{"type": "track", "writeKey": KEY, "path": path}]}
        assert collector.post(f"/v1/{path}", batch).json == {"accepted": 1}
    assert collector.post("/v1/m", {"series": []}).status == 200
    assert collector.post("/v1/t", {"writeKey": "wrong"}).status == 401
    assert collector.get("/v1/t").status == 405

    settings = collector.get(f"/v1/projects/{KEY}/settings").json["integrations"]["Segment.io"]
    assert settings["apiKey"] == KEY
    assert "{protocol}://{apiHost}".format_map(settings) == f"{collector.url}/v1"
    proxied = {"Host": "events.example", "X-Forwarded-Proto": "https"}
    settings = collector.get(f"/v1/projects/{KEY}/settings", proxied).json["integrations"]
    assert (
        "{protocol}://{apiHost}".format_map(settings["Segment.io"]) == "https://events.example/v1"
    )
    assert collector.post(f"/v1/projects/{KEY}/settings", {}).status == 405
    assert collector.get(f"/analytics.js/v1/{KEY}/analytics.min.js").status == 404
    collector.stop()

    expected = [{"path": path, "type": call} for call in calls for path in (call, call[0])]
    expected += [{"type": "track", "path": path} for path in ("batch", "b")]
    assert collector.events("segment") == expected
    assert {row["source"] for row in collector.rows("segment")} == {"web"}
    assert KEY not in str(collector.rows("segment")) + collector.log
