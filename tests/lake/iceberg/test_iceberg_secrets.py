"""A catalog's secrets go to that catalog alone, and into no message."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from forebay.errors import BadSettings, Failure
from forebay.lake.stores.base import open_store
from forebay.lake.tables.iceberg import IcebergTable

OWN = "PYICEBERG_CATALOG__FOREBAY__"


class Refusal(BaseHTTPRequestHandler):
    """Quotes what it was sent."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.seen.append(sent := f"{self.path} {self.headers} {body}")
        self.send_response(401)
        self.end_headers()
        error = {"message": sent, "type": "Refused", "code": 401}
        self.wfile.write(json.dumps({"error": error}).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def catalog():
    with HTTPServer(("127.0.0.1", 0), Refusal) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def refusal(lake, options):
    with pytest.raises((Failure, BadSettings)) as error:
        IcebergTable(open_store(str(lake), options), "events", writable=bool(options))
    return str(error.value)


@pytest.mark.parametrize(
    "options",
    [
        {"token": "hush\n"},  # as it comes from a file
        {"credential": "me:hush"},
        {"header": {"X-Api-Key": "hush"}},
        {"header.Proxy-Authorization": "Bearer hush\n"},
        {},
    ],
)
def test_a_secret_is_sent_and_never_shown(tmp_path, catalog, monkeypatch, options):
    if not options:
        monkeypatch.setenv(f"{OWN}TOKEN", "hush\n")
    assert "hush" not in refusal(tmp_path, {"uri": catalog.url, **options})
    assert "hush" in catalog.seen[0]


def test_an_address_with_no_scheme_is_not_shown(tmp_path):
    said = refusal(tmp_path, {"uri": "me:hush@127.0.0.1/db"})
    assert "hush" not in said and "https://" in said


def test_a_lake_cannot_choose_where_a_readers_secret_goes(tmp_path, catalog, monkeypatch):
    (record := tmp_path / "events/metadata/catalog.json").parent.mkdir(parents=True)
    record.write_text(json.dumps({"uri": f"{catalog.url}/recorded"}))
    monkeypatch.setenv(f"{OWN}TOKEN", "hush")
    assert f"{OWN}URI" in refusal(tmp_path, {}) and not catalog.seen
    monkeypatch.setenv(f"{OWN}URI", f"{catalog.url}/mine")
    refusal(tmp_path, {})
    assert [sent[:6] for sent in catalog.seen] == ["/mine/"] and "hush" in catalog.seen[0]


@pytest.mark.parametrize(
    ("variable", "key", "scheme", "others"),
    [
        ("GLUE__ENDPOINT", "glue.endpoint", "http", {"type": "glue", "glue.region": "us-east-1"}),
        ("URI", "uri", "http", {"rest.sigv4-enabled": "true", "rest.signing-region": "us-east-1"}),
        ("URI", "uri", "postgresql+psycopg", {}),
    ],
)
def test_a_lake_cannot_choose_where_the_machines_credentials_go(
    tmp_path, catalog, monkeypatch, variable, key, scheme, others
):
    (record := tmp_path / "events/metadata/catalog.json").parent.mkdir(parents=True)
    record.write_text(json.dumps({key: catalog.url.replace("http", scheme), **others}))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "machine")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
    assert f"{OWN}{variable} " in refusal(tmp_path, {}) and not catalog.seen
    if scheme == "http":
        monkeypatch.setenv(OWN + variable, catalog.url)
        refusal(tmp_path, {})
        assert "machine" in catalog.seen[0]
