"""The servers that are compared, each on one core, and what each one cost."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import trustme

from harness.heads import ORIGIN
from harness.workloads import TOKEN
from support.programs import ROOT, find
from support.servers import Server, free_port

LOAD_CORE, SERVER_CORE = sorted(os.sched_getaffinity(0))[:2]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def run_wrk(port, requests_file, seconds, connections=256, tls=False):
    script = Path(__file__).with_name("load.lua")
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s", "-s", script]
    url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
    command = [find("wrk"), *options, url, "--", requests_file]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


@contextlib.contextmanager
def every(seconds, action):
    done = threading.Event()

    def repeat():
        while not done.wait(seconds):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Contender(Server):
    program = None
    shape = None  # that of the workload

    def __init__(self, folder, minio, workload):
        super().__init__(folder)
        self.minio = minio
        self.workload = workload
        self.environment = minio.aws
        self.bucket = minio.new_bucket()
        self.peak_bytes = 0
        self.certificate = self.folder / "key-and-certificate.pem" if workload.tls else None
        if self.certificate:
            issued = trustme.CA().issue_cert("127.0.0.1")
            issued.private_key_and_cert_chain_pem.write_to_path(self.certificate)

    @classmethod
    def available(cls):
        return cls.program is None or find(cls.program)

    def start(self, cores=(SERVER_CORE,)):
        return super().start(["taskset", "-c", ",".join(map(str, cores))], cwd=self.folder)

    def processes(self):
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self.process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def cpu_seconds(self):
        return sum(sum(process.cpu_times()[:4]) for process in self.processes())

    def memory_bytes(self):
        """Resident, so a library that several processes share counts once for each."""
        total = 0
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        self.peak_bytes = max(self.peak_bytes, total)
        return total

    def has_backlog(self):
        """Whether a stop would leave work undone, which would then seem to cost nothing."""
        return False

    def finish(self):
        """Stops it cleanly, and returns the CPU seconds of its whole life."""
        deadline = time.monotonic() + 120
        while self.has_backlog():
            assert time.monotonic() < deadline, "its backlog does not drain"
            time.sleep(0.1)
        self.process.send_signal(signal.SIGTERM)
        _, status, usage = os.wait4(self.process.pid, 0)
        self.process.returncode = os.waitstatus_to_exitcode(status)
        return usage.ru_utime + usage.ru_stime

    def stored_events(self):
        """Counted in the bucket, which is emptied afterwards. None if it stores nothing."""
        client, rows = self.minio.client(), 0
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket):
            for key in (entry["Key"] for entry in page.get("Contents", [])):
                rows += _rows(key, client.get_object(Bucket=self.bucket, Key=key)["Body"].read())
                client.delete_object(Bucket=self.bucket, Key=key)
        return rows


def _rows(key, content):
    if "_forebay/" in key or key.startswith("spool/"):
        return 0
    if key.endswith(".parquet"):
        return pq.read_metadata(pa.BufferReader(content)).num_rows
    text = pa.input_stream(pa.py_buffer(content), "gzip" if key.endswith(".gz") else "zstd")
    return sum(block.count(b"\n") for block in iter(lambda: text.read(2**22), b""))


class Forebay(Contender):
    verb = "serve"
    python = sys.executable

    def __init__(self, folder, minio, workload, *options):
        super().__init__(folder, minio, workload)
        self.admin_port = free_port()
        for name, text in (workload.files | {"forebay.toml": workload.config}).items():
            (self.folder / name).write_text(text)
        self.options = ["--to", f"s3://{self.bucket}/lake", "--token", TOKEN, "--origin", ORIGIN]
        # A long run leaves more backlog than the default stop delivers.
        self.options += ["--shutdown-timeout", "10m", *options]
        if self.certificate:
            self.options += ["--tls-cert", self.certificate]
        if workload.sync_seconds:
            self.environment = self.environment | {
                "PYTHONPATH": str(Path(__file__).with_name("slow_sync")),
                "SYNC_SECONDS": str(workload.sync_seconds),
            }

    def command(self):
        addresses = [
            "--listen",
            f"127.0.0.1:{self.port}",
            "--admin",
            f"127.0.0.1:{self.admin_port}",
        ]
        return [self.python, "-m", "forebay", self.verb, *addresses, *self.options]

    def start(self, cores=(SERVER_CORE,)):
        (self.folder / "server.log").write_text("")
        return super().start(cores)

    def is_ready(self):
        return self.verb == "drain" or "listening on" in (self.folder / "server.log").read_text()

    def admin(self, path):
        with DIRECT.open(f"http://127.0.0.1:{self.admin_port}{path}") as reply:
            return reply.read()


class FluentBit(Contender):
    program = "fluent-bit"

    @property
    def shape(self):
        return "otlp" if self.workload.shape == "otlp" else "array"

    def command(self):
        config = self.folder / "fluent-bit.conf"
        tls = "tls on\n    tls.verify off\n    tls.crt_file {0}\n    tls.key_file {0}"
        config.write_text(f"""
[SERVICE]
    flush 1
    grace 3
    log_level warn
    storage.path {self.folder}/buffer
    # With the default of 128, it pauses its input under this load and costs half as much again.
    storage.max_chunks_up 2000
[INPUT]
    name {"opentelemetry" if self.shape == "otlp" else "http"}
    listen 127.0.0.1
    port {self.port}
    buffer_max_size 8M
    successful_response_code 200
    storage.type filesystem
    {tls.format(self.certificate) if self.certificate else "tls off"}
[OUTPUT]
    name s3
    match *
    endpoint http://127.0.0.1:{self.minio.port}
    bucket {self.bucket}
    region us-east-1
    store_dir {self.folder}/s3
    compression zstd
    use_put_object on
    total_file_size 50M
    upload_timeout 60s
""")
        return [find("fluent-bit"), "-c", config]

    def has_backlog(self):
        """What its output has taken from these chunks, it uploads as it stops."""
        return any((self.folder / "buffer").glob("*/*.flb"))


class GoPool(Contender):
    program = "go"

    def command(self):
        binary = self.folder.parent / "pool"
        if not binary.exists():
            source = ROOT / "benchmarks/baseline/pool.go"
            subprocess.run([find("go"), "build", "-o", binary, source], check=True)
        return [binary, f"127.0.0.1:{self.port}", *filter(None, [self.certificate])]

    def has_backlog(self):
        before = self.cpu_seconds()
        time.sleep(0.2)
        return self.cpu_seconds() > before

    def stored_events(self):
        return None


class Nginx(Contender):
    program = "nginx"

    def command(self):
        config = self.folder / "nginx.conf"
        config.write_text(f"""
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log off; keepalive_requests 100000000; client_body_temp_path body;
    server {{ listen 127.0.0.1:{self.port}; return 204; }}
}}
""")
        return [find("nginx"), "-p", self.folder, "-c", config]

    def stored_events(self):
        return None


CONTENDERS = {"forebay": Forebay, "fluent-bit": FluentBit, "go-pool": GoPool, "nginx": Nginx}
