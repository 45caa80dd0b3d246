import socket

import pytest

from forebay.admin.client import MAX_REPLAY_BYTES
from forebay.admin.contact import read_contact
from forebay.admin.guard import Access, Denied, Guard
from forebay.config import Settings
from forebay.config.values import Address
from support.admin import admin
from support.collector import forebay

TOKEN = "the-admin-secret"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


def verdict(address, token, headers, needed=Access.STATUS):
    guard = Guard(
        Settings(admin=Address.parse(address), admin_token=token, admin_hosts=["Ops.example"]),
        "the-key",
        "the-link",
    )
    try:
        guard.admit({k: v.replace("KEY", "the-key") for k, v in headers.items()}, needed)
    except Denied as denied:
        return denied.code
    return "ok"


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Host": "127.0.0.1:8081"}, "ok"),
        ({"Host": "LOCALHOST:9999", "Origin": "http://localhost:9999"}, "ok"),
        ({"Host": "[::1]:8081"}, "ok"),
        ({"Host": "[::1]"}, "ok"),
        ({"Host": "ops.example", "Origin": "https://ops.example"}, "ok"),
        ({"Host": "other.example:8081"}, "host_forbidden"),
        ({"Host": "localhost.other.example"}, "host_forbidden"),
        ({"Host": "127.0.0.1.other.example"}, "host_forbidden"),
        ({"Host": "192.0.2.1:8081"}, "host_forbidden"),
        ({"Host": ""}, "host_forbidden"),
        ({"Host": "localhost:8081", "Origin": "http://localhost:3000"}, "origin_forbidden"),
        ({"Host": "localhost:8081", "Origin": "null"}, "origin_forbidden"),
        ({"Host": "localhost", "Authorization": "Bearer of-an-earlier-run"}, "unauthorized"),
    ],
)
def test_loopback_answers_its_own_names_only(headers, expected):
    assert verdict("127.0.0.1:8081", None, headers) == expected


@pytest.mark.parametrize(
    ("token", "headers", "expected"),
    [
        (None, {}, "token_not_set"),
        ("", {"Authorization": "Bearer "}, "token_not_set"),
        (None, {"Authorization": "Bearer KEY"}, "ok"),
        (TOKEN, {}, "unauthorized"),
        (TOKEN, {"Authorization": "Bearer \udcff"}, "unauthorized"),
        (TOKEN, BEARER | {"Host": "192.0.2.1:8081"}, "ok"),
        (TOKEN, BEARER | {"Host": "other.example"}, "host_forbidden"),
        (TOKEN, BEARER | {"Origin": "https://other.example"}, "origin_forbidden"),
    ],
)
def test_off_loopback_needs_a_secret(token, headers, expected):
    assert verdict("0.0.0.0:8081", token, headers) == expected


def test_acting_needs_a_secret_on_loopback_too():
    assert verdict("127.0.0.1:8081", None, {}, Access.CONTROL) == "unauthorized"
    assert verdict("127.0.0.1:8081", None, {"Authorization": "Bearer KEY"}, Access.CONTROL) == "ok"


def test_every_route_but_metrics_is_guarded(serve, tmp_path_factory):
    collector = serve("--admin-token", TOKEN)
    routes = ["GET /status", "GET /tail", "POST /flush", "POST /replay", "GET /other"]
    for method, path in map(str.split, routes):
        assert admin(collector, path, method=method).status == 401
        for foreign in ({"Host": "other.example"}, {"Origin": "https://other.example"}):
            assert admin(collector, path, BEARER | foreign, method).status == 403
    assert admin(collector, "/metrics", {"Host": "other.example"}).status == 200
    key = read_contact(collector.spool).key
    for secret in (TOKEN, key):
        for path in ("/", "/status", "/metrics"):
            reply = admin(collector, path, {"Authorization": f"Bearer {secret}"})
            assert reply.status == 200
            assert secret.encode() not in reply.body
    assert admin(collector, "/replay", BEARER, "POST", bytes(MAX_REPLAY_BYTES + 1)).status == 413

    elsewhere = tmp_path_factory.mktemp("elsewhere")
    address = ["--admin", f"127.0.0.1:{collector.admin_port}"]
    assert forebay("status", cwd=collector.folder).returncode == 0
    assert forebay("status", *address, "--admin-token", TOKEN, cwd=elsewhere).returncode == 0
    refused = forebay("status", *address, cwd=elsewhere)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "admin token" in refused.stderr

    with socket.create_connection(("127.0.0.1", collector.admin_port)) as malformed:
        malformed.sendall(f"GET / HTTP/1.1\r\nAuthorization: {TOKEN}\0\r\n\r\n".encode())
        assert b" 400 " in malformed.recv(100)
    collector.stop()
    assert TOKEN not in collector.log
