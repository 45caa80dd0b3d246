"""Events stored per CPU-second: Forebay beside Fluent Bit, a Go worker pool and nginx."""

import argparse
import contextlib
import shutil
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import replace

from harness.contenders import CONTENDERS, Forebay, every, run_wrk
from harness.paced import Paced
from harness.stage import stage
from harness.workloads import CONNECTIONS, HEADLINE, ROUTES, WIDE, WORKLOADS

GROUPS = {"wide": WIDE, "routes": ROUTES, "connections": CONNECTIONS}


def measure(name, folder, minio, workload, seconds):
    server = CONTENDERS[name](folder / name, minio, workload)
    shape = server.shape or workload.shape
    requests = folder / f"{id(workload)}-{shape}.requests"
    if not (workload.rate or requests.exists()):
        workload.write_requests(requests, shape)
    with server, every(0.2, server.memory_bytes):
        time.sleep(0.5)  # the end of its start
        cpu_before = server.cpu_seconds()
        with contextlib.ExitStack() as scraping:
            if workload.scraped:
                scraping.enter_context(every(1, lambda: server.admin("/metrics")))
            if workload.rate:
                paced = Paced(server.port, replace(workload, shape=shape), workload.rate)
                load = paced.run(seconds, lambda: 0).summary()
            else:
                load = run_wrk(server.port, requests, seconds, workload.connections, workload.tls)
        cpu = server.finish() - cpu_before
    acknowledged = (load["replies"] - load["refused"]) * workload.count
    stored = server.stored_events()
    if name == "forebay":
        # wrk ends with a request in flight on each connection, and doesn't count their replies.
        unanswered = workload.connections * workload.count
        assert acknowledged <= stored <= acknowledged + unanswered, (acknowledged, stored)
    if load["refused"] or (stored is not None and stored < acknowledged):
        print(f"{name}: {load}, {acknowledged} acknowledged, {stored} stored", file=sys.stderr)
    shutil.rmtree(server.folder)
    return {
        "per_cpu_second": (acknowledged if stored is None else stored) / cpu,
        "per_second": acknowledged / seconds,
        "core": cpu / seconds,
        "p99_ms": load["p99_ms"],
        "mib": server.peak_bytes / 2**20,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of: {' '.join(GROUPS | WORKLOADS)}")
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", nargs="*", help="contenders; give none for Forebay alone")
    parser.add_argument("--python", nargs="+", default=[], help="others that have a Forebay")
    options = parser.parse_args()
    chosen = [key for name in options.workloads or HEADLINE for key in GROUPS.get(name, [name])]
    installs = {
        f"forebay-{number}": type("Other", (Forebay,), {"python": python})
        for number, python in enumerate(options.python, 2)
    }
    CONTENDERS.update(installs)

    results = defaultdict(lambda: defaultdict(list))
    with stage() as (folder, minio):
        for _ in range(options.rounds):
            for key in chosen:
                workload = WORKLOADS[key]
                others = workload.against if options.against is None else options.against
                for name in ("forebay", *installs, *others):
                    if CONTENDERS[name].available():
                        run = measure(name, folder, minio, workload, options.seconds)
                        results[key][name].append(run)

    print("| Workload | Server | Events per CPU-second | Forebay's lead | A second ", end="")
    print("| Of a core | p99 ms | MiB |\n|---|---|--:|--:|--:|--:|--:|--:|")
    for key, servers in results.items():
        medians = {
            name: {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
            for name, runs in servers.items()
        }
        for name, m in medians.items():
            lead = medians["forebay"]["per_cpu_second"] / max(1, m["per_cpu_second"])
            print(
                f"| {WORKLOADS[key].about} | {name} | {m['per_cpu_second']:,.0f} | {lead:.2f} "
                f"| {m['per_second']:,.0f} | {m['core']:.0%} | {m['p99_ms']:.1f} | {m['mib']:.0f} |"
            )


if __name__ == "__main__":
    main()
