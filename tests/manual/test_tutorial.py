"""Types the tutorial's commands into one shell, and compares what they print with the page."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest

from support.collector import environment
from support.programs import ROOT, need
from support.servers import free_port, wait_until

PAGE = ROOT / "docs/tutorial.md"
STEP = re.compile(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


def matches(shown, printed):
    """White space may differ, and `…` stands for any text."""
    parts = (re.escape("".join(part.split())) for part in shown.split("…"))
    return re.fullmatch(".*".join(parts), "".join(printed.split()))


class Shell:
    def __init__(self, folder, variables):
        self._screen = folder / "screen"
        with open(self._screen, "ab") as screen:
            self._bash = subprocess.Popen(
                ["bash"],
                cwd=folder,
                env=environment(variables),
                stdin=subprocess.PIPE,
                stdout=screen,
                stderr=screen,
                text=True,
                start_new_session=True,
            )

    def run(self, commands, shown):
        start = self._screen.stat().st_size
        done = self._screen.with_name("done")
        print(commands, f"touch {done}", sep="", file=self._bash.stdin, flush=True)
        wait_until(done.exists, commands)
        done.unlink()

        def printed():
            return self._screen.read_bytes()[start:].decode(errors="replace")

        if "&\n" in commands:  # a server prints later
            with contextlib.suppress(AssertionError):
                wait_until(lambda: matches(shown, printed()))
        assert matches(shown, printed()), f"{commands}\n{printed()}"

    def close(self):
        os.killpg(self._bash.pid, signal.SIGKILL)
        self._bash.communicate()


@pytest.fixture
def ports():
    return {shown: str(free_port()) for shown in ("8080", "8081", "9000")}


@pytest.fixture
def shell(tmp_path, ports):
    (tmp_path / ".curlrc").write_text("no-progress-meter")  # as on a terminal
    folders = [os.path.dirname(path) for path in (sys.executable, need("minio"), need("curl"))]
    variables = {
        "PATH": os.pathsep.join([*folders, os.environ["PATH"]]),
        "FOREBAY_LISTEN": f"127.0.0.1:{ports['8080']}",
        "FOREBAY_ADMIN": f"127.0.0.1:{ports['8081']}",
        "FOREBAY_URL": f"http://127.0.0.1:{ports['8080']}",
        "FOREBAY_PROCESSES": "1",
        "CURL_HOME": str(tmp_path),
        "no_proxy": "127.0.0.1",
    }
    with contextlib.closing(Shell(tmp_path, variables)) as shell:
        yield shell


def test_the_commands_print_what_the_page_shows(shell, ports, tmp_path):
    _, _, installed = PAGE.read_text().partition("## 2. ")
    page = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda port: ports[port[0]], installed)
    steps = STEP.findall(page)
    assert len(steps) == page.count("```sh") > 0
    for commands, shown in steps:
        if "kill -9" in commands:  # which proves nothing if the orders are delivered already
            assert len(list(tmp_path.glob("s3/telemetry/raw/events/*/*/*.parquet"))) == 1
        shell.run(commands, shown)


def test_the_console_has_the_views_that_the_page_names():
    source = "".join(path.read_text() for path in (ROOT / "src/forebay/admin").rglob("*.js"))
    names = re.findall(r"\*\*(.+?)\*\*", PAGE.read_text())
    assert names
    assert [name for name in names if f'"{name}"' not in source] == []
