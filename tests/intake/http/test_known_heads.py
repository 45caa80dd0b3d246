"""A head that is recognised means exactly what the parser would make of it."""

import asyncio
import random
from urllib.parse import parse_qs, urlsplit

import pytest
from msgspec.structs import replace

from forebay.config import load_settings
from forebay.intake import protocols
from forebay.intake.auth.tokens import offered_secrets
from forebay.intake.events.refusal import Refusal
from forebay.intake.events.single import parse_single
from forebay.intake.http import heads
from forebay.intake.http.parser import RequestReader
from forebay.intake.http.refusal_log import user_agent
from forebay.intake.protocols.base import Protocol, Route
from support.wire import Intake, in_a_loop, post

WITH_A_TOKEN = load_settings({"spool": "unused", "token": ["a-secret-of-some-length"]})
DECIDING = [
    b"Host: a",
    b"content-type: application/json",
    b"Connection: close",
    b"Proxy-Connection: close",
    b"Connection: Upgrade\r\nUpgrade: h2c",
    b"Transfer-Encoding: chunked",
    b"CONTENT-LENGTH: 2",
    b"Content-Length: 3",
    b"Content-Encoding: gzip",
    b"Expect: 100-continue",
    b"Origin: https://elsewhere.example",
    b"Authorization: Bearer x",
    b"Host: a\r\n folded",
]
NAMES = [b"X-Forwarded-For", b"traceparent", b"User-Agent", b"Hosts", b"x_Type.1", b"X-Type"]
NAMES += [b"Idempotency-Key", b"idempotency-key", b"Content-Lengt", b"Connection-Id"]
ODD = [b"\r", b"\n", b"\r\n", b"\r\n ", b"\r\n\t", b" ", b"\t", b":", b"\0", b"\x7f", b"\xff", b"("]
QUERY_PIECES = (
    "& & &_=17 &token= token writeKey=k %74oken=t tokens = a+b # ? ; &utm.id= é".encode().split()
)


def some_head(chance, oddities):
    lines = [b"Content-Length: 2", *chance.sample(DECIDING, chance.choice([0, 0, 1, 1, 2]))]
    for name in chance.choices(NAMES, k=chance.randrange(5)):
        value = chance.randbytes(chance.choice([0, 1, 20])).hex().encode()
        lines.append(name + chance.choice([b": ", b":", b":\t "]) + value)
    chance.shuffle(lines)
    first = chance.choice([b"POST /events HTTP/1.1"] * 3 + [b"POST /hook HTTP/1.0"])
    if chance.random() < 0.3:
        first = first.replace(b" H", b"?%b H" % some_query(chance, chance.randrange(3)))
    return made_odd(chance, b"\r\n".join([first, *lines]), oddities)


def some_query(chance, pieces):
    return b"".join(chance.choices(QUERY_PIECES, k=pieces))


def made_odd(chance, text, oddities):
    for _ in range(oddities):
        edges = [
            at + step for at, byte in enumerate(text) if byte in b"\r:?&" for step in (0, 1, 2)
        ]
        at = chance.choice([0, len(text), chance.randrange(len(text)), *edges])
        text = text[:at] + chance.choice(ODD) + text[at + (chance.random() < 0.2) :]
    return text.partition(b"\r\n\r\n")[0]


def parsed(server, text, body=b"{}"):
    reader = RequestReader(server)
    reader.feed(text + b"\r\n\r\n" + body)
    requests = list(reader.requests())
    return requests[0][0] if len(requests) == 1 and requests[0][1] == body else None


@pytest.mark.parametrize("seed", range(2))
@in_a_loop
async def test_no_head_is_recognised_that_the_parser_reads_otherwise(monkeypatch, seed):
    hook = Protocol(name="hook", parse=parse_single, wanted_headers=("x-type", "host"))
    table = [*protocols.PROTOCOLS, lambda _: {"/hook": Route("events", hook)}]
    monkeypatch.setattr(protocols, "PROTOCOLS", table)
    monkeypatch.setattr("forebay.intake.http.server._CACHED_HANDLERS", 10**6)
    server, chance, recognised = Intake().server, random.Random(seed), 0
    known = server.known_heads
    for _ in range(15_000):
        text = some_head(chance, chance.choice([0, 1, 1, 2]))
        expected = parsed(server, text)
        if head := known.same(text) or known.similar(text):
            recognised += 1
            expected = parsed(server, text, b"x" * head.length)
            agent = user_agent(head.user_agent, text) or None
            assert expected, text
            assert head.handler is expected.handler, text
            assert replace(head, user_agent=agent or b"") == replace(
                expected, user_agent=expected.user_agent or b""
            ), text
        elif expected and expected.length == 2:
            known.remember(text, expected)
    assert recognised > 2000


@in_a_loop
async def test_a_layout_recognises_what_cutting_does_and_nothing_else(monkeypatch):
    monkeypatch.setattr("forebay.intake.http.server._CACHED_HANDLERS", 10**6)
    server, chance, matched = Intake().server, random.Random(1), 0
    for _ in range(150):
        text = some_head(chance, 0)
        if not (heads._is_well_formed.fullmatch(text) and (head := parsed(server, text))):
            continue
        cutting, laid_out = (heads.KnownHeads(server._router.queries) for _ in range(2))
        cutting._until_layout, layout = -1, heads._layout_of(text)
        laid_out._layouts = {lines: [layout] for lines in range(20)}
        for known in cutting, laid_out:
            known.remember(text, head)
        for odd in [text, *(made_odd(chance, text, chance.randint(1, 2)) for _ in range(50))]:
            assert laid_out.similar(odd) == cutting.similar(odd), odd
            matched += bool(layout[0](odd) and laid_out.similar(odd))
    assert matched > 300


@pytest.mark.parametrize("max_body", [3000, 100_000])
@in_a_loop
async def test_a_head_with_a_new_length_is_what_the_parser_makes_of_it(max_body):
    server = Intake(load_settings({"spool": "unused", "max_body": str(max_body)})).server
    known, chance, recognised = server.known_heads, random.Random(1), 0
    for _ in range(1500):
        length = chance.choice([0, 3000, 4096, 9999, chance.randrange(5000)]) + chance.randrange(2)
        text = some_head(chance, 0).replace(b"Length: 2", b"Length: %d" % length)
        text = made_odd(chance, text, chance.choice([0, 0, 1]))
        if head := known.similar(text):
            recognised += 1
            expected = parsed(server, text, b"x" * head.length)
            assert expected, text
            assert head == replace(expected, user_agent=None), text
        elif length and (head := parsed(server, text, b"x" * length)):
            known.remember(text, head)
    assert recognised > 150
    known.remember(text := b"POST /a HTTP/1.1\r\nContent-Length: 2", parsed(server, text))
    assert known.similar(text + b"1").length == 21


@in_a_loop
async def test_cutting_a_query_keeps_all_that_is_read_of_it():
    recording = {"streams": {"events": {"request": ["query:utm.id"]}}}
    router, chance = (
        Intake().router(load_settings({"spool": "unused"} | recording)),
        random.Random(1),
    )

    def read(target):
        query = urlsplit(target.decode()).query
        return offered_secrets("", query), parse_qs(query).get("utm.id")

    for _ in range(5000):
        target = b"/events?" + some_query(chance, chance.randrange(8))
        assert read(router.queries.in_target(target)) == read(target), target
    assert router.queries.in_target(b"/?a=%20&token=t&17&utm.id=1&b[]=") == b"/?token=t&utm.id=1"


@in_a_loop
async def test_a_query_that_differs_each_time_needs_no_parser(monkeypatch):
    intake, path = Intake(WITH_A_TOKEN), b"/events?_=%d&token=a-secret-of-some-length"
    await intake.converse(post(b"{}", path=path % 0))
    assert (await intake.converse(post(b"{}", path=path % 1 + b"s"))).statuses == [401]
    monkeypatch.delattr(RequestReader, "feed")
    assert (await intake.converse(post(b"{}", path=path % 2))).statuses == [200]


@in_a_loop
async def test_a_common_layout_gets_a_pattern_and_ever_new_ones_get_few(monkeypatch):
    intake, made, real = Intake(), [], heads._layout_of
    monkeypatch.setattr(heads, "_layout_of", lambda text: made.append(text) or real(text))
    for number in range(200):
        await intake.converse(post(b"{}", b"Trace: %d" % number, b"Idempotency-Key: %d" % number))
    assert len({submission.keys for submission in intake.stored}) == 200
    assert len(made) == 1
    for number in range(5000):
        intake.server.known_heads.similar(b"POST / HTTP/1.1\r\nName-%d: 1" % number)
    assert len(made) < 8


@in_a_loop
async def test_cutting_a_header_out_joins_no_line_ending():
    intake = Intake()
    await intake.converse(post(b"{}", b"Host: a"))
    client = await intake.converse(post(b"{}", b"A: 1\r", b"B: 2\nHost: a"))
    assert client.statuses == [400]


@in_a_loop
async def test_a_balancers_headers_need_no_parser_and_the_log_names_each_client(
    monkeypatch, caplog
):
    intake, chance = Intake(), random.Random(1)
    await intake.converse(post(b"{}", b"User-Agent: first"))
    monkeypatch.delattr(RequestReader, "feed")
    for number in range(50):
        headers = [b"X-%d: %b" % (n, b"v" * chance.randrange(900)) for n in range(number % 9)]
        headers += [b"Idempotency-Key: %d" % (number % 40), b"User-Agent: other"]
        chance.shuffle(headers)
        assert (await intake.converse(post(b"{}", *headers))).statuses == [200]
    assert len({submission.keys for submission in intake.stored[1:]}) == 40
    await intake.converse(post(b"[[", b"user-agent: last"))
    assert "client 'last'" in caplog.text


def apart(request):
    head, blank_line, body = request.partition(b"\r\n\r\n")
    return head + blank_line, body


@in_a_loop
async def test_a_head_and_a_body_that_come_apart_need_no_parser(monkeypatch):
    intake = Intake()
    await intake.converse(*apart(post(b"{}", b"Trace: 1")))
    monkeypatch.delattr(RequestReader, "feed")
    client = await intake.converse(*apart(post(b"{}", b"Trace: 2")), *apart(post(b"[[")))
    assert client.statuses == [200, 400]


@in_a_loop
async def test_holding_a_head_changes_nothing_whatever_happens_before_its_body(monkeypatch):
    head, body = apart(post(b"{}", path=b"/v1/logs"))
    closing = apart(post(b"{}", b"Connection: close"))[0]
    refusal = Refusal("overloaded", "no room")
    steps = [
        *(("read", data) for data in (head, head, head, closing, body, body, b"{", body + head)),
        *(("time", seconds) for seconds in (0.25, 16)),
        *((name, None) for name in ("sync", "reload", "finish", "drop", "eof", "lose")),
    ]

    async def outcome(chosen, held_heads):
        monkeypatch.setattr("forebay.intake.http.connection._HELD_HEADS", held_heads)
        intake = Intake()
        await intake.converse(head, body, closing, body)
        client, server = intake.connect(), intake.server
        actions = {
            "read": client.connection.data_received,
            "time": intake.pass_time,
            "sync": lambda _: intake.sync(),
            "reload": lambda _: server.use(intake.router(WITH_A_TOKEN)),
            "finish": lambda _: client.connection.finish(),
            "drop": lambda _: client.connection.drop(refusal),
            "eof": lambda _: client.connection.eof_received(),
            "lose": lambda _: client.close(),
        }
        for name, argument in chosen:
            if not client.closed:
                actions[name](argument)
                await asyncio.sleep(0)
        intake.sync()
        assert not (client.closed and server.held_heads)
        replies = [(reply.status, reply.body) for reply in client.replies]
        return replies, intake.stored, client.closed, client.half_closed

    chance = random.Random(1)
    for _ in range(400):
        chosen = [("read", head), *chance.choices(steps, k=chance.randint(1, 5))]
        assert await outcome(chosen, 1) == await outcome(chosen, 0), chosen
