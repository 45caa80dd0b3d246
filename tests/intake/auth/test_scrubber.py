import base64
import json

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from forebay.config import load_settings
from forebay.intake.auth.scrubber import Scrubber
from forebay.intake.events.submission import Submission
from support.wire import Intake, in_a_loop, post, texts

LONG = "nQ4/xv-77abc"


def scrubbed(secret, event):
    submission = Submission(b"{}" + event.encode(), [2, len(event.encode())], meta=event)
    Scrubber(secret).scrub(submission)
    assert texts(submission) == [b"{}", submission.meta.encode()]
    return submission.meta


@pytest.mark.parametrize(
    ("secret", "event", "expected"),
    [
        (LONG, '{"a": ["x nQ4/xv-77abc y"], "n": 1.10}', '{"a": ["x ? y"], "n": 1.10}'),
        (LONG, r'{"a": "nQ4\/xv-77abc"}', '{"a": "?"}'),
        (LONG, r'{"a": "\u006EQ4/xv-77abc"}', '{"a": "?"}'),
        (LONG, '{"nQ4/xv-77abc" : 1}', '{"?" : 1}'),
        (LONG, r'{"a": "{\"t\": \"nQ4\\/xv-77abc\"}"}', r'{"a": "{\"t\": \"?\"}"}'),
        (LONG, r'{"a": "\\u006eQ4/xv-77abc"}', '{"a": "?"}'),
        ("nQ4/xv+77=", '{"a": "nQ4%2fxv%2b77%3d nQ4/xv%2B77%3D"}', '{"a": "? ?"}'),
        (LONG, '{"a": "next=%3Ft%3DnQ4%252Fxv-77abc"}', '{"a": "next=%3Ft%3D?"}'),
        ("open sesame", '{"a": "t=open+sesame"}', '{"a": "t=?"}'),
        ('a"b\\c\td-12', r'{"a": "a\"b\\c\td-12"}', '{"a": "?"}'),
        ("test", '{"u": "next=%3Ftoken%3Dtest"}', '{"u": "next=%3Ftoken%3D?"}'),
        ("pässwörd-1", r'{"a": "p\u00e4ssw\u00f6rd-1"}', '{"a": "?"}'),
        ("test", '{"env": "test", "WRITEKEY": "test"}', '{"env": "test", "WRITEKEY": "?"}'),
        ("test", r'{"c": {"tok\u0065n": "t\u0065st"}}', r'{"c": {"tok\u0065n": "?"}}'),
        ("test", '{"u": "/test?token=test&a=test"}', '{"u": "/test?token=?&a=test"}'),
        ("test", '{"Authorization": "Bearer test"}', '{"Authorization": "Bearer ?"}'),
        ("1234", '{"n": 1234, "api_key": 1234}', '{"n": 1234, "api_key": "?"}'),
    ],
)
def test_a_secret_is_replaced(secret, event, expected):
    assert scrubbed(secret, event).replace("[redacted]", "?") == expected


@pytest.mark.parametrize(
    ("secret", "event"),
    [
        (
            "test",
            '{"test": "test", "token": "latest", "url": "?token=tests", "key": {"a": "test"}}',
        ),
        ("production", '{"env": "production", "key": "a"}'),
        (LONG, r'{"a": "\nQ4/xv-77abc"}'),
        ("1" * 16, f'{{"n": 0.{"1" * 17}}}'),
    ],
)
def test_innocent_data_stays_as_it_was(secret, event):
    assert scrubbed(secret, event) == event


@in_a_loop
async def test_a_copied_basic_header_and_the_log_give_no_secret_away(caplog):
    intake = Intake(load_settings({"spool": "unused", "token": [f"app={LONG}"]}))
    header = b"Authorization: Basic " + base64.b64encode(f"{LONG}:".encode())
    escaped = LONG.replace("/", r"\/").encode()
    await intake.converse(
        post(b'{"sent":"%b"}' % header, header),
        post(b'{"version":"v%b"}' % escaped, header, b"User-Agent: a" + LONG.encode(), path=b"/"),
    )
    assert intake.events == [b'{"sent":"Authorization: Basic [redacted]"}']
    assert "bad_envelope" in caplog.text
    assert "77abc" not in caplog.text


@in_a_loop
async def test_a_secret_is_not_stored_in_base64():
    intake = Intake(load_settings({"spool": "unused", "token": [f"app={LONG}"]}))
    header = b"Authorization: Basic " + base64.b64encode(f"ann:{LONG}".encode())
    raw, left = b"\xff\0t=%b!" % LONG.encode(), base64.b64encode(b"\xff\0t=[redacted]!")
    export = ExportLogsServiceRequest()
    export.resource_logs.add().scope_logs.add().log_records.add().body.bytes_value = raw
    protobuf = b"Content-Type: application/x-protobuf"
    await intake.converse(
        post(b'{"sent":"%b"}' % header, header),
        post(raw, header, b"ce-specversion: 1.0"),
        post(export.SerializeToString(), header, protobuf, path=b"/v1/logs"),
    )
    copied, binary, log = intake.events
    assert copied == b'{"sent":"Authorization: Basic [redacted]"}'
    assert binary == b'{"data_base64":"%b"}' % left
    assert json.loads(log)["body"] == left.decode()


def test_no_row_has_the_secret_of_its_request(serve, tmp_path):
    (tmp_path / "schema.json").write_text('{"required": ["ok"]}')
    config = "streams.checked.schema = 'schema.json'"
    collector = serve("--token", f"long={LONG}", "--token", "short=test", config=config)
    for secret in LONG, "test":
        event = {"token": secret, "context": {"writeKey": secret}, "env": "test"}
        header = {"Authorization": f"Bearer {secret}"}
        for path, body, headers in [
            ("/events", event, header),
            ("/events/checked", event, header),
            ("/collect", {"token": secret, "auth": {"Token": secret}, "data": [event]}, {}),
            ("/v1/track", {"WRITEKEY": secret} | event, header),
            ("/v1/batch", {"writeKey": secret, "context": {"key": secret}, "batch": [event]}, {}),
        ]:
            assert collector.post(path, body, headers).status == 200
    collector.stop()
    rows = [
        row for stream in ("events", "segment", "dead_letters") for row in collector.rows(stream)
    ]
    assert len(rows) == 10
    for row in rows:
        stored = json.dumps([json.loads(row["data"]), row["meta"]])
        assert LONG not in stored
        assert stored.count("test") == stored.count('"env": "test"') == 1
