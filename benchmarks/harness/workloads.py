"""What is sent. Each contender gets the same events, in the shape that it takes."""

import gzip
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from harness import events, heads
from harness.events import compact

TOKEN = "benchmark-token-0123456789abcdef"
_FILE_BYTES = 12 * 2**20  # far past any compressor's window, so that the cycle doesn't help it

_COLUMNS = """
[streams.events]
time_field = "ts"
[streams.events.columns]
ts = "timestamp"
type = "string"
machine = "string"
"app.name" = "string"
"app.version" = "string"
"app.locale" = "string"
duration_ms = "int64"
files = "int64"
cpu = "float64"
ok = "bool"
"""
HOOKS = """
def plain(event):
    return event | {"slow": event["duration_ms"] > 1000}

async def awaited(event):
    return plain(event)
"""
MILLION_A_MINUTE = 1_000_000 / 60


@dataclass
class Workload:
    about: str
    count: int = 10  # events a request
    shape: str = "envelope"  # or array, ndjson, segment, otlp
    signal: str = "logs"  # of OTLP
    event: Callable = events.usual
    encode: Callable = compact
    headers: dict = field(default_factory=dict)  # each a text, or a function that draws one
    connections: int = 256
    streams: int = 0
    meta: bool = False
    more_meta: Callable = lambda _: {}  # draws other fields of the envelope
    query: str = ""
    config: str = ""  # for forebay.toml
    files: dict = field(default_factory=dict)  # texts beside it, by name
    scraped: bool = False
    tls: bool = False
    rate: float = 0  # requests a second, in place of as many as the server takes
    apart: bool = False  # with a rate: the body follows the head in another packet
    sync_seconds: float = 0  # the least that a sync takes
    against: tuple = ("fluent-bit", "go-pool")

    def write_requests(self, path, shape=None):
        """In the format of load.lua. `shape` takes the envelope's place for Fluent Bit."""
        rng = random.Random(1)
        with open(path, "wb") as file:
            number = 0
            while file.tell() < _FILE_BYTES:
                request = self.request(rng, number, shape or self.shape)
                file.write(b"%d\n%b" % (len(request), request))
                number += 1

    def request(self, rng, number, shape):
        path, body = self._body(rng, shape)
        if self.streams:
            path += f"/stream{number % self.streams}"
        path += self.query
        headers = {"Host": "localhost", "Content-Type": "application/json"}
        headers |= {name: v(rng) if callable(v) else v for name, v in self.headers.items()}
        headers = {name: value for name, value in headers.items() if value is not None}
        if shape != "envelope":
            headers["Authorization"] = f"Bearer {TOKEN}"
        if shape == "otlp":
            headers["Content-Type"] = "application/x-protobuf"
        if "Content-Encoding" in headers:
            body = gzip.compress(body, 6)
        if "Transfer-Encoding" in headers:
            chunks = [body[at : at + 1024] for at in range(0, len(body), 1024)]
            body = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])
        else:
            headers["Content-Length"] = len(body)
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode() + body

    def _body(self, rng, shape):
        if shape == "otlp":
            return f"/v1/{self.signal}", events.otlp_request(
                rng, self.count, self.signal, self.event
            )
        if shape == "segment":
            calls = [events.segment_call(rng, index) for index in range(self.count)]
            context = {"library": {"name": "analytics-python", "version": "2.4.0"}}
            return "/v1/batch", compact(
                {"batch": calls, "context": context, "sentAt": "2027-01-02"}
            )
        some = [self.event(rng) for _ in range(self.count)]
        if shape == "ndjson":
            return "/events", b"".join(compact(event) + b"\n" for event in some)
        meta = {"device": f"{rng.getrandbits(64):016x}@@@@@@@@@@"} if self.meta else {}
        meta |= self.more_meta(rng)
        if shape == "array":  # it has no envelope, so its first event carries the field
            return "/events", self.encode([some[0] | meta, *some[1:]])
        return "/collect", self.encode({"version": "1.0", "token": TOKEN, **meta, "data": some})


def _with_fresh_id(rng):
    event = events.usual(rng)
    return event | {"id": event["id"][:26] + "@@@@@@@@@@"}


def _some_fields(rng):
    fields = {"os": "Mac OS X", "build": rng.randrange(10**5), "screen": {"w": 1440, "h": 900}}
    fields |= {"session": f"{rng.getrandbits(64):x}", "version": f"1.{rng.randrange(4)}"}
    return dict(rng.sample(list(fields.items()), rng.randrange(6)))


_FLUENT_BIT = ("fluent-bit",)

HEADLINE = {
    "balancer": Workload(
        "1 event a request, behind a balancer, with a device id", 1, headers=heads.AWS, meta=True
    ),
    "1": Workload("1 event a request", 1, against=("fluent-bit", "go-pool", "nginx")),
    "10": Workload("10 events a request", 10),
    "100": Workload("100 events a request", 100),
    "columns": Workload(
        "ten typed columns and time_field", 100, config=_COLUMNS, against=_FLUENT_BIT
    ),
    "otlp": Workload("100 OTLP log records, protobuf", 100, shape="otlp", against=_FLUENT_BIT),
}
WIDE = {
    "reconnect": Workload("a connection for each request", 1, headers={"Connection": "close"}),
    "browser": Workload("a browser's headers", 1, headers=heads.BROWSER),
    "lone": Workload("one client", 1, connections=1),
    "gzip": Workload("gzip", headers={"Content-Encoding": "gzip"}, against=_FLUENT_BIT),
    "chunked": Workload("chunked", headers={"Transfer-Encoding": "chunked"}),
    "pretty": Workload("pretty-printed", encode=lambda v: json.dumps(v, indent=2).encode()),
    "non-ascii": Workload("non-ASCII text", event=events.non_ascii),
    "nested": Workload("20 KB nested events", 1, event=events.nested),
    "meta": Workload("another field in each envelope", meta=True),
    "ndjson": Workload(
        "NDJSON in and out", shape="ndjson", config='format = "ndjson"', against=_FLUENT_BIT
    ),
    "streams": Workload(
        "50 streams", streams=50, config=f"stream = {[f'stream{n}' for n in range(50)]}"
    ),
    "id-field": Workload(
        "id_field", 100, event=_with_fresh_id, config='streams.events.id_field = "id"', against=()
    ),
    "segment": Workload("Segment batches", 100, shape="segment", against=()),
    "key": Workload(
        "an Idempotency-Key a request", 100, headers={"Idempotency-Key": "k@@@@@@@@@@"}, against=()
    ),
    "scraped": Workload("/metrics read every second", 1, scraped=True, against=()),
}
ROUTES = {
    # Fluent Bit's S3 output stores neither of these two.
    "traces": Workload("100 OTLP spans, protobuf", 100, "otlp", "traces", against=()),
    "metrics": Workload("100 OTLP points, protobuf", 100, "otlp", "metrics", against=()),
    "otlp-uneven": replace(
        HEADLINE["otlp"], about="100 OTLP log records, attributes left out", event=events.uneven
    ),
    "columns-uneven": replace(
        HEADLINE["columns"],
        about="ten typed columns, keys left out and shuffled",
        event=events.uneven,
    ),
    "fleet": Workload(
        "behind a balancer, with a device id, id_field and ten typed columns",
        1,
        event=_with_fresh_id,
        headers=heads.AWS,
        meta=True,
        config=_COLUMNS.replace("time_field", 'id_field = "id"\ntime_field'),
    ),
    "envoy": replace(HEADLINE["balancer"], about="behind Envoy", headers=heads.ENVOY),
    "cloudflare": replace(
        HEADLINE["balancer"],
        about="many browsers behind Cloudflare",
        headers=heads.MANY_BROWSERS | heads.CLOUDFLARE,
    ),
    "query": replace(
        HEADLINE["balancer"], about="a query string that differs", query="?v=2&_=@@@@@@@@@@"
    ),
    "envelopes": replace(
        HEADLINE["balancer"],
        about="envelopes with varying fields, and spaces",
        more_meta=_some_fields,
        encode=lambda value: json.dumps(value).encode(),
    ),
    "key-1": Workload("an Idempotency-Key, 1 event", 1, headers=WIDE["key"].headers, against=()),
    "transform": Workload(
        "a transform, 1 event",
        1,
        config='streams.events.transform = "hooks:plain"',
        files={"hooks.py": HOOKS},
        against=(),
    ),
    "redact": Workload(
        "two fields redacted",
        100,
        config='streams.events.redact = ["machine", "app.locale"]',
        against=(),
    ),
    "tls": Workload("TLS, 1 event", 1, tls=True),
    "paced": Workload("a million requests a minute", 1, rate=MILLION_A_MINUTE),
    "paced-apart": Workload(
        "a million a minute, head and body apart", 1, rate=MILLION_A_MINUTE, apart=True
    ),
    "paced-2ms": Workload(
        "a million a minute, 2 ms a sync", 1, rate=MILLION_A_MINUTE, sync_seconds=0.002, against=()
    ),
}
# With fewer connections, fewer requests share a sync. Fluent Bit is the other way round.
CONNECTIONS = {
    f"balancer-{count}": replace(
        HEADLINE["balancer"], about=f"behind a balancer, {count} connections", connections=count
    )
    for count in (1, 16, 64, 256, 1024)
}
WORKLOADS = HEADLINE | WIDE | ROUTES | CONNECTIONS
