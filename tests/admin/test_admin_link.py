import io
import os
import pty
import shlex
import stat

import pytest

from forebay.admin.client import open_tail
from forebay.admin.contact import Contact, write_contact
from forebay.admin.link import how_to_open, read_link_key
from support.admin import admin, key
from support.collector import forebay


def bearer(link):
    return {"Authorization": f"Bearer {link.strip().partition('#key=')[2]}"}


def test_only_a_terminal_that_is_not_logged_gets_the_link(tmp_path, monkeypatch):
    spool = tmp_path / "a 'spool'"
    spool.mkdir()
    write_contact(spool, Contact("http://127.0.0.1:1", "run-key", link_key="link-key"))
    command = ["forebay", "console", "--spool", str(spool)]
    assert shlex.split(how_to_open(spool, io.StringIO())[1]) == command
    near, far = pty.openpty()
    with open(near), open(far, "w") as terminal:
        monkeypatch.setattr(os, "getsid", lambda _: 4321)
        assert how_to_open(spool, terminal)[1].strip() == "http://127.0.0.1:1/#key=link-key"
        monkeypatch.setattr(os, "getsid", lambda _: 1)  # as under `docker run -t`
        assert shlex.split(how_to_open(spool, terminal)[1]) == command


@pytest.mark.parametrize("left", [b"", b"short", b"\xff" * 43])
def test_a_damaged_key_is_not_used(tmp_path, left):
    (tmp_path / "console.key").write_bytes(left)
    assert read_link_key(tmp_path) is None


def test_a_link_reads_events_across_restarts_until_it_is_revoked(serve):
    def access(headers):
        return tuple(admin(collector, "/access", headers).json.values())

    collector = serve("--processes", 1, "--admin-token", "first")
    link, run_key = collector.link, key(collector)
    assert access({}) == ("none", True, False, False)
    assert admin(collector, "/").status == 200
    assert admin(collector, "/reload", bearer(link), "POST").status == 401
    assert stat.S_IMODE((collector.spool / "console.key").stat().st_mode) == 0o600
    assert "forebay console --spool" in collector.log
    assert link.partition("=")[2] not in collector.log
    collector.kill()

    collector = serve("--processes", 1)
    assert access(bearer(link)) == ("good", False, True, True)
    for stale in (run_key, {"Authorization": "Bearer first"}):
        assert access(stale) == ("wrong", False, True, False)
    assert admin(collector, "/status").status == 200
    refused = admin(collector, "/tail")
    assert refused.status == 401 and "forebay console" in refused.json["message"]

    tail = open_tail(Contact(collector.admin_url, link.partition("=")[2]), [])
    assert next(tail) == b"\n"
    new_link = forebay("console", "--revoke", cwd=collector.folder).stdout
    collector.post("/events", {"for": "the new link only"})
    assert next(filter(bytes.strip, tail)) == b'{"error":"the link or token is no longer valid"}\n'
    assert not list(tail)
    assert new_link == f"{collector.link}\n"
    assert access(bearer(link))[0] == "wrong"
    assert access(bearer(new_link))[0] == "good"
