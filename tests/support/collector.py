"""A real `forebay serve`, and an independent reader of what it stored."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from forebay.admin.contact import read_contact
from forebay.admin.link import link_to
from support.clouds import without_clouds
from support.servers import wait_until

FOREBAY = [sys.executable, "-m", "forebay"]


def environment(extra=None):
    """None of the developer's settings, and no way to reach a real store. None unsets a name."""
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("FOREBAY_", "MAX_"))}
    return {k: v for k, v in (without_clouds(clean) | (extra or {})).items() if v is not None}


def forebay(*arguments, cwd, env=None, timeout=150, **options):
    """Runs a command to its end."""
    return subprocess.run(
        [*FOREBAY, *map(str, arguments)],
        cwd=cwd,
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Collector:
    """Runs in `folder`, so the default spool and lake, and a forebay.toml, are there."""

    def __init__(self, folder, *arguments, env=None, config=None, prefix=(), **popen):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.spool = self.folder / "forebay-data/spool"
        self.lake = self.folder / "forebay-data/lake"
        if config is not None:
            (self.folder / "forebay.toml").write_text(config)
        self._log = self.folder / "collector.log"
        addresses = ["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]
        with open(self._log, "wb") as log:
            self.process = subprocess.Popen(
                [*prefix, *FOREBAY, "serve", *addresses, *map(str, arguments)],
                cwd=self.folder,
                env=environment(env),
                stdout=log,
                stderr=log,
                start_new_session=True,
                **popen,
            )
        try:
            wait_until(lambda: "curl" in self.log or self.process.poll() is not None, "the start")
            assert self.process.poll() is None, self.log
        except BaseException:
            self.kill()
            raise
        self.url, self.port = self._address("listening on")
        self.admin_url, self.admin_port = self._address("admin")

    def _address(self, label):
        found = re.search(rf"{label} +(https?://\S+:(\d+))", self.log)
        return found[1], int(found[2])

    @property
    def link(self):
        """To the console, with its events."""
        return link_to(read_contact(self.spool))

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def request(self, method, path, body=None, headers=None, port=None):
        connection = http.client.HTTPConnection("127.0.0.1", port or self.port, timeout=60)
        with contextlib.closing(connection):
            connection.request(method, path, body, headers or {})
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())

    def post(self, path, body, headers=None):
        """Bytes go as they are, anything else as JSON."""
        return self.request(
            "POST", path, body if isinstance(body, bytes) else json.dumps(body).encode(), headers
        )

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def children(self, part=""):
        """`part` is "intake" or "delivery"."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if f"forebay.{part}" in " ".join(child.cmdline()):
                    found.append(child)
        return found

    def stop(self, expect=0, how=signal.SIGTERM):
        self.process.send_signal(how)
        assert self.process.wait(90) == expect, self.log
        assert "Traceback" not in self.log, self.log

    def kill(self):
        """SIGKILL for all of its processes. Returns once they have let go of the spool."""
        with contextlib.suppress(ProcessLookupError, psutil.Error):
            children = self.children() if self.process.poll() is None else []
            os.killpg(self.process.pid, signal.SIGKILL)
            wait_until(lambda: all(map(has_ended, children)), "the children's end")
        self.process.wait()

    def rows(self, stream="events"):
        return read_lake(self.lake, stream)

    def events(self, stream="events"):
        return [json.loads(row["data"]) for row in self.rows(stream)]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True


def read_lake(lake, stream="events"):
    """The rows of a folder. `data` and `meta` are JSON text in every format."""
    rows = []
    for path in sorted(Path(lake, stream).rglob("*.*")):
        if path.suffix == ".parquet":
            rows += pq.ParquetFile(path).read().to_pylist()
        elif path.is_file():
            for line in pa.input_stream(path).read().splitlines():
                row = json.loads(line)
                rows.append(
                    row | {k: json.dumps(row[k]) for k in ("data", "meta") if row[k] is not None}
                )
    return sorted(rows, key=lambda row: datetime.fromisoformat(str(row["received_at"])))


def read_replies(connection):
    """Every reply on a raw socket, until the collector closes it."""
    replies = []
    with connection.makefile("rb") as file:
        while status_line := file.readline():
            headers = http.client.parse_headers(file)
            body = file.read(int(headers.get("Content-Length", 0)))
            replies.append(Reply(int(status_line.split()[1]), headers, body))
    return replies
