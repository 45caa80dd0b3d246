"""What small requests keep of their rate while one client sends 8 MiB bodies to be redacted."""

import argparse
import contextlib
import gzip
import random
import statistics
import time
from urllib.request import Request

from harness.contenders import DIRECT, Forebay, every, run_wrk
from harness.events import compact, usual
from harness.stage import stage
from harness.workloads import TOKEN, Workload

SMALL = Workload("small requests", 1, config='streams.heavy.redact = ["machine", "app.locale"]')


def heavy_request(port):
    """Compressed, so that sending it costs the load's core nothing."""
    event = compact(usual(random.Random(1)))
    body = b"[%b]" % b",".join([event] * (8 * 2**20 // (len(event) + 1) - 1))
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Encoding": "gzip"}
    return Request(f"http://127.0.0.1:{port}/events/heavy", gzip.compress(body), headers)


def timed(request, times):
    began = time.monotonic()
    DIRECT.open(request).close()
    times.append(time.monotonic() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    shares, heavy_times, ready_times = [], [], []
    with stage() as (folder, minio), Forebay(folder / "forebay", minio, SMALL) as server:
        SMALL.write_requests(requests := folder / "requests")
        heavy, ready = heavy_request(server.port), f"http://127.0.0.1:{server.port}/readyz"
        for _ in range(options.rounds):
            alone = run_wrk(server.port, requests, options.seconds)
            with contextlib.ExitStack() as others:
                others.enter_context(every(0, lambda: timed(heavy, heavy_times)))
                others.enter_context(every(0.1, lambda: timed(ready, ready_times)))
                beside = run_wrk(server.port, requests, options.seconds)
            assert not (beside["refused"] or beside["broken"]), beside
            shares.append(beside["replies"] / alone["replies"])
        server.finish()
    print("| Small requests' rate, of that alone | Heavy bodies | Slowest /readyz, ms |")
    print("|--:|--:|--:|")
    print(
        f"| {statistics.median(shares):.0%} | {len(heavy_times)} | {max(ready_times) * 1000:.0f} |"
    )


if __name__ == "__main__":
    main()
