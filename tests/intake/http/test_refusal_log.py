import asyncio
import base64
from collections import Counter

from forebay.config import load_settings
from forebay.intake.http import refusal_log
from forebay.intake.http.refusal_log import LINES_A_REASON, take_masked
from forebay.intake.refused import MAX_NAMES, MAX_ROWS, OTHERS, count_under
from support.wire import Intake, in_a_loop, post

LONG_SECRET = "sk-" + "0123456789" * 8
CONFIG = f"""
spool = "unused"
admin_token = "admin-secret"
trusted_proxies = ["10.0.0.0/8"]
tokens.desktop.secret = "top-secret"
tokens.url.secret = "a+url-secret="
tokens.long.secret = "{LONG_SECRET}"
tokens.slow = {{ secret = "slow-secret", requests_per_second = 0.001 }}
webhooks.shop = {{ kind = "github", secret = "hook-secret" }}
"""


def guarded(tmp_path):
    (file := tmp_path / "forebay.toml").write_text(CONFIG)
    return Intake(load_settings({}, str(file)))


def send(intake, request, peer="192.0.2.1"):
    intake.connect(peer).connection.data_received(request)


@in_a_loop
async def test_a_refusal_has_the_reason_the_client_and_the_token_name(tmp_path, caplog):
    intake = guarded(tmp_path)
    broken = b'{"version": "3.1", "token": "top-secret", "data": [5]}'
    for _ in range(50):
        send(intake, post(broken, b"User-Agent: Go-http-client/1.1", path=b"/collect"))
    [line], [row] = caplog.messages, take_masked(intake.refused)
    assert "400 not_an_object: the event at index 0" in line
    assert "(token desktop, client 'Go-http-client/1.1', version '3.1')" in line
    assert (row.count, row.status, row.stream, row.token) == (50, 400, "events", "desktop")
    assert (row.address, row.user_agent, row.version) == ("192.0.2.1", "Go-http-client/1.1", "3.1")
    assert row.first_time < row.time and row.message in line

    for _ in range(2):
        send(intake, post(b'{"token": "slow-secret", "data": [{}]}', path=b"/collect"))
    assert [(r.code, r.token) for r in take_masked(intake.refused)] == [("rate_limited", "slow")]


@in_a_loop
async def test_no_secret_is_shown_wherever_a_client_puts_it(tmp_path, caplog):
    intake, basic = guarded(tmp_path), base64.b64encode(b"mistyped:")
    requests = [
        post(b'{"token": "mistyped", "data": []}', b"User-Agent: a mistyped", path=b"/collect"),
        post(b"{}", b"Authorization: Basic " + basic, b"User-Agent: mistyped, Basic " + basic),
        post(b"{}", b"User-Agent: b mistyped", path=b"/events?token=mistyped"),
        post(b"{}", path=b"/events/top-secret"),
        post(b"{}", path=b"/events/clicks&token=mistyped"),
        post(b"{}", path=b"/events/" + LONG_SECRET.encode()),  # the message quotes only its start
        post(b"{}", path=b"/webhooks/hook-secret"),
        post(b"{}", b"User-Agent: admin-secret"),
        post(b"{}", b"User-Agent: a%2Burl-secret%3D"),
        post(b"{}", b"X-Hub-Signature-256: sha256=abcdef12", path=b"/webhooks/shop"),
    ]
    for number, request in enumerate(requests):
        send(intake, request, f"192.0.2.{number}")
    rows = take_masked(intake.refused)
    assert len(rows) == len(requests)
    for secret in "-secret", "mistyped", "0123456789", "abcdef12", basic.decode():
        assert secret not in repr(rows) + caplog.text


@in_a_loop
async def test_only_a_trusted_proxy_speaks_for_a_client(tmp_path):
    intake = guarded(tmp_path)
    for peer, address in [("10.1.1.1", "203.0.113.{}"), ("192.0.2.1", "192.0.2.1")]:
        for number in 1, 1, 2:  # to the parser, a known head, and a similar one
            hops = b"X-Forwarded-For: 1.1.1.1, 203.0.113.%d" % number, b"X-Forwarded-For: 10.2.2.2"
            send(intake, post(b"{}", *hops), peer)
            assert [row.address for row in take_masked(intake.refused)] == [address.format(number)]


@in_a_loop
async def test_a_flood_is_counted_and_hides_no_other_client(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(refusal_log, "WINDOW_SECONDS", 0)
    intake, good = guarded(tmp_path), b"Authorization: Bearer top-secret"
    send(intake, post(b"{}", b"User-Agent: quiet"), "192.0.2.2")
    for number in range(500):
        send(intake, post(b"{}", b"User-Agent: " + b"\xc2\x9b\xff %d" % number * 100))
    send(intake, post(b"{", good, b"User-Agent: rare"), "192.0.2.3")
    await asyncio.sleep(0.01)
    for number in range(500):  # one app on many phones
        send(intake, post(b"{}", b"Authorization: Bearer old"), f"2001:db8::{number}")

    *shown, rare, counts, again = caplog.messages
    assert len(shown) == LINES_A_REASON
    assert all(len(line) < 500 and line.isprintable() for line in shown)
    assert "400 invalid_json" in rare and "401 token_wrong" in again
    assert counts.endswith(f"{501 - LINES_A_REASON} token_missing")
    rows = take_masked(intake.refused)
    assert len(rows) == MAX_ROWS and {"quiet", "rare"} < {row.user_agent for row in rows}


def test_counts_by_name_are_bounded():
    counts = Counter()
    for number in range(MAX_NAMES + 50):
        count_under(counts, str(number))
    count_under(counts, "0")
    assert (len(counts), counts[OTHERS], counts["0"]) == (MAX_NAMES + 1, 50, 2)
