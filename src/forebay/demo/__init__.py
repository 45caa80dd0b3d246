"""`forebay demo`: a collector of its own, a load, and a count of what was stored."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import uvloop

from forebay.demo.load import Load
from forebay.errors import Failure

CONNECTIONS = 256


class Measured(NamedTuple):
    seconds: float
    median_seconds: float  # of a reply
    p99_seconds: float
    acknowledged: int
    rows: int
    distinct_rows: int
    exact: bool  # whether the rows are the events that were sent


def run_demo(
    requests: int, show_progress: Callable[[int], None], show_spool: Callable[[str], None]
) -> Measured:
    # Not in the system's temporary folder, which may be memory, where a sync costs nothing.
    try:
        scratch = tempfile.TemporaryDirectory(prefix="forebay-demo-", dir=".")
    except OSError as error:
        raise Failure(f"cannot write to {os.getcwd()}: {error.strerror}") from None
    load = Load(requests)
    with scratch as folder:
        with _collector(folder) as port:
            show_spool(f"{folder}/spool")
            began = time.perf_counter()
            uvloop.run(load.run(port, CONNECTIONS, show_progress))
            seconds = time.perf_counter() - began
        rows, distinct, total = _count(os.path.abspath(f"{folder}/lake"))
    times = sorted(load.reply_seconds) or [0.0]
    median, p99 = (times[int(len(times) * share)] for share in (0.5, 0.99))
    exact = requests == load.acknowledged == rows == distinct and total == load.acknowledged_sum
    return Measured(seconds, median, p99, load.acknowledged, rows, distinct, exact)


@contextlib.contextmanager
def _collector(folder: str) -> Iterator[int]:
    """Yields its port. It ignores the user's settings, which may name a real sink."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("FOREBAY_")}
    options = "--listen 127.0.0.1:0 --admin 127.0.0.1:0 --spool spool --to lake"
    with subprocess.Popen(
        [sys.executable, "-m", "forebay", "serve", *options.split()],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout
            if not (listening := re.search(r":(\d+)$", process.stdout.readline())):
                raise Failure("the collector did not start")
            yield int(listening[1])
        finally:
            process.terminate()
            process.communicate()
    if process.returncode:
        raise Failure(f"the collector ended with exit code {process.returncode}")


def _count(lake: str) -> tuple[int, int, int]:
    from forebay.query.database import connect

    numbers = "SELECT CAST(data->>'n' AS BIGINT) AS n FROM events"
    sql = f"SELECT count(*), count(DISTINCT n), sum(n) FROM ({numbers})"
    [(rows, distinct, total)] = connect(lake).sql(sql).fetchall()
    return rows, distinct, total
