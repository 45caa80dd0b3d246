"""The top level of forebay.toml. Each key with a description is also a flag and a variable."""

import math
from typing import Annotated, Literal

from msgspec import Meta, field

from forebay.config.machine import memory_limit, usable_cores
from forebay.config.sinks import DEFAULT_LAKE, STORE_URLS, Format, SinkSettings
from forebay.config.sources import SourceSettings
from forebay.config.streams import Stream
from forebay.config.tokens import Token
from forebay.config.values import MIB, Address, Duration, FrozenSection, Size
from forebay.config.webhooks import Webhook
from forebay.errors import BadSettings

DEFAULT_SPOOL = "./forebay-data/spool"
_CACHE = "./forebay-data/cache"

_WORKER_BYTES = 512 * MIB  # a busy worker, and its share of the other processes

Count = Annotated[int, Meta(ge=1, le=1024)]


def about(description: str, **flag: object) -> Meta:
    """Describes a setting; `flag` may give its `name`, `metavar` and more `variables`."""
    return Meta(description=description, extra=flag)


def _default_processes() -> int:
    # Delivery needs about a quarter of the CPU.
    return max(1, min(16, usable_cores() * 3 // 4))


def _default_workers() -> int:
    fitting = (memory_limit() or math.inf) / _WORKER_BYTES
    return int(max(2, min(32, usable_cores(), fitting)))


class Settings(FrozenSection, frozen=True):
    listen: Annotated[Address, about("Where events arrive. [127.0.0.1:8080]")] = Address(
        "127.0.0.1", 8080
    )
    admin: Annotated[Address, about("Dashboard, status and metrics. [127.0.0.1:8081]")] = Address(
        "127.0.0.1", 8081
    )
    admin_token: Annotated[
        str | None, about("The secret that the admin address asks for.", metavar="SECRET")
    ] = None
    admin_hosts: Annotated[
        list[str], about("A DNS name of the admin address.", name="admin-host", metavar="NAME")
    ] = []
    spool: Annotated[
        str,
        about(
            f"Where events wait for delivery: a folder, or a bucket ({STORE_URLS}). "
            f"[{DEFAULT_SPOOL}]",
            metavar="FOLDER|URL",
        ),
    ] = DEFAULT_SPOOL
    cache: Annotated[
        str, about(f"For the local files of a spool in a bucket. [{_CACHE}]", metavar="FOLDER")
    ] = _CACHE
    commit_interval: Annotated[
        Duration, about("Write to a spool in a bucket this often. [100ms]")
    ] = Duration(0.1)
    takeover_after: Annotated[
        Duration, about("Others finish this collector's work once it is this long silent. [30s]")
    ] = Duration(30)
    to: Annotated[
        list[str],
        about(
            f"A folder, a bucket ({STORE_URLS}), or a PostgreSQL, Kafka, NATS or HTTP URL. "
            f" [{DEFAULT_LAKE}]",
            metavar="[NAME=]URL",
        ),
    ] = []
    from_: Annotated[list[str], about("A Kafka or NATS URL to read.", metavar="[NAME=]URL")] = (
        field(name="from", default_factory=list)
    )
    format: Annotated[Format, about("How lakes are written. [parquet]")] = "parquet"
    token: Annotated[list[str], about("A token that may send.", metavar="[NAME=]SECRET")] = []
    allow_anonymous: Annotated[bool, about("Take events that carry no token.")] = False
    stream: Annotated[list[str], about("A stream besides the built-in ones.", metavar="NAME")] = []
    envelope_paths: Annotated[
        list[str], about("Another path for the envelope.", name="envelope-path", metavar="PATH")
    ] = []
    origins: Annotated[
        list[str], about("A web origin that may send, or *.", name="origin", metavar="ORIGIN")
    ] = []
    trusted_proxies: Annotated[
        list[str],
        about("A proxy whose X-Forwarded-For counts.", name="trusted-proxy", metavar="NETWORK"),
    ] = []
    geoip: Annotated[
        str | None, about("Places of addresses, in MaxMind's format.", metavar="FILE")
    ] = None
    tls_cert: Annotated[
        str | None, about("Serve HTTPS with this PEM certificate chain.", metavar="FILE")
    ] = None
    tls_key: Annotated[str | None, about("The certificate's private key.", metavar="FILE")] = None
    id_window: Annotated[
        Annotated[int, Meta(ge=1)],
        about("How many ids are remembered, to drop retries. [10000000]"),
    ] = 10_000_000
    id_secret: Annotated[
        str | None, about("Hashes the ids that come from a redacted field.", metavar="SECRET")
    ] = None
    processes: Annotated[Count, about("Intake processes. [3 for 4 usable cores]")] = field(
        default_factory=_default_processes
    )
    max_workers: Annotated[
        Count,
        about("Batches that a sink writes at once. [the usable cores]", variables=["MAX_WORKERS"]),
    ] = field(default_factory=_default_workers)
    max_queue: Annotated[
        Annotated[int, Meta(ge=0)],
        about("Batches that wait for a sink's workers. [2]", variables=["MAX_QUEUE"]),
    ] = 2
    flush_interval: Annotated[Duration, about("Write to a lake this often. [60s]")] = Duration(60)
    flush_size: Annotated[Size, about("Write to a lake when this much waits. [128MiB]")] = Size(
        128 * MIB
    )
    max_spool: Annotated[
        Size | None,
        about("Refuse events past this. [half the disk's room, or 64GiB]", metavar="SIZE"),
    ] = None
    max_body: Annotated[Size, about("The largest body, also once decompressed. [8MiB]")] = Size(
        8 * MIB
    )
    shutdown_timeout: Annotated[Duration, about("The longest that a stop takes. [25s]")] = Duration(
        25
    )
    shutdown_delay: Annotated[
        Duration, about("The part of a stop spent unready but still serving. [0s]")
    ] = Duration(0)
    upkeep: Annotated[bool, about("Compact tables and apply retention while serving. [on]")] = True
    forget_sink: Annotated[
        list[str], about("Give up a sink's claim on its backlog.", metavar="NAME")
    ] = []
    log_file: Annotated[str | None, about("Log here, not to standard error.", metavar="FILE")] = (
        None
    )
    log_format: Annotated[Literal["text", "json"], about("[text]")] = "text"

    tokens: dict[str, Token] = {}
    webhooks: dict[str, Webhook] = {}
    streams: dict[str, Stream] = {}
    sinks: dict[str, SinkSettings] = {}
    sources: dict[str, SourceSettings] = {}

    # Worked out by load_settings, and not keys of the file.
    folder: str = "."  # the settings file's, where its relative paths start
    spool_url: str = ""  # of a spool in a bucket. `spool` is then its folder in `cache`.
    spool_owner: str = ""  # random for each run on such a spool
    given: list[str] = []  # the keys that flags or variables set, and `config` if there is a file
    default_sinks: list[str] = []  # those that nobody asked for
    # Read by the supervisor, so that its children agree whatever becomes of the files.
    files: dict[str, bytes] = {}  # schemas and the transforms' modules, by path
    certificate: list[bytes] = []  # what tls_cert and any tls_key hold

    def __repr__(self) -> str:
        return "Settings(...)"  # they hold secrets

    @property
    def requires_token(self) -> bool:
        """Webhooks make even a loopback address public, by way of a proxy or tunnel."""
        return bool(self.tokens or self.webhooks) and not self.allow_anonymous

    def check_exposure(self) -> None:
        """Refuses to open a port to strangers by accident."""
        if not (self.listen.is_loopback or self.requires_token or self.allow_anonymous):
            raise BadSettings(
                f"--listen {self.listen} is open to other machines: "
                "give a --token, or --allow-anonymous"
            )
