"""What replies keep of their rate and their times while the console's SQL wants the same core."""

import argparse
import contextlib
import http.client
import json
import statistics

import psutil
from harness.contenders import Forebay, run_wrk
from harness.stage import stage
from harness.workloads import Workload

from forebay.query.console.limits import RUNNING
from support.servers import wait_until

SMALL = Workload("small requests", 1)
SECRET = "a-secret-for-the-benchmark"
BUSY = "SELECT sum(hash(range)) FROM range(1_000_000_000_000)"


def begin(port, sql):
    """The query runs until its connection is closed."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    headers = {"Authorization": f"Bearer {SECRET}"}
    connection.request("POST", "/sql", json.dumps({"sql": sql}), headers)
    return connection


def query_processes(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "forebay.query.console" in child.cmdline()]


def beside_queries(server, measure):
    def are_busy():
        return sum(p.cpu_times().user > 1 for p in query_processes(server)) == RUNNING

    with contextlib.ExitStack() as queries:
        for _ in range(RUNNING):
            queries.callback(begin(server.admin_port, BUSY).close)
        wait_until(are_busy, "the queries")
        result = measure()
        assert are_busy()
    wait_until(lambda: not query_processes(server), "the queries' end")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--connections", type=int, default=256)
    options = parser.parse_args()
    runs = {"alone": [], f"beside {RUNNING} queries": []}
    alone, beside = runs.values()
    with (
        stage() as (folder, minio),
        Forebay(folder / "forebay", minio, SMALL, "--admin-token", SECRET) as server,
    ):
        SMALL.write_requests(requests := folder / "requests")

        def measure():
            result = run_wrk(server.port, requests, options.seconds, options.connections)
            assert not (result["refused"] or result["broken"]), result
            return result

        for _ in range(options.rounds):
            alone.append(measure())
            beside.append(beside_queries(server, measure))
    print("| | Replies a second | Median, ms | 99th percentile, ms |\n|---|--:|--:|--:|")
    for name, results in runs.items():
        replies, p50, p99 = (
            statistics.median(result[key] for result in results)
            for key in ("replies", "p50_ms", "p99_ms")
        )
        print(f"| {name} | {replies / options.seconds:,.0f} | {p50:.2f} | {p99:.2f} |")


if __name__ == "__main__":
    main()
