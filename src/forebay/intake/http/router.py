"""Resolves a request's head to its handler, under one set of settings."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec

from forebay.config import Settings
from forebay.config.streams import reach
from forebay.intake import offload
from forebay.intake.auth.tokens import SECRET_PARAMETERS, Tokens, offered_secrets
from forebay.intake.events.id_secret import hiding_secret
from forebay.intake.events.identity import protocol_ids, stream_ids
from forebay.intake.events.refusal import Refusal
from forebay.intake.events.submission import Inlet
from forebay.intake.events.text import declared_charset
from forebay.intake.http.cors import Origins, preflight_headers
from forebay.intake.http.encodings import content_encoding
from forebay.intake.http.handlers import CHEAP_BYTES, EventsHandler, Handler, PageHandler
from forebay.intake.http.queries import QueryCutter
from forebay.intake.http.reading import BodyReader
from forebay.intake.http.refusal_log import Intent, RefusalLog
from forebay.intake.http.replies import KEEP_ALIVE
from forebay.intake.protocols import all_routes
from forebay.intake.protocols.base import Headers, Page, Protocol, Replies, Route
from forebay.intake.refused import RefusedTable
from forebay.intake.request.recorder import recorded_headers, recorded_parameters, recorders
from forebay.reports import IntakeReport
from forebay.rows.redact import Redactor

# The headers that `resolve` reads. Each that varies between requests costs a cache miss.
ROUTING_HEADERS = (
    b"access-control-request-headers",
    b"authorization",
    b"ce-specversion",
    b"connection",
    b"content-encoding",
    b"content-type",
    b"forebay-import",
    b"host",
    b"origin",
    b"x-forwarded-proto",
)

_HEALTH = Page(lambda *_: {"status": "alive"})


class Router:
    """Making one has no side effect, and an old one needs no closing."""

    def __init__(
        self,
        settings: Settings,
        inlets: dict[str, Inlet],
        unready: Callable[[], Refusal | None],
        report: IntakeReport,
        rates_file: int | None = None,
        refused: RefusedTable | None = None,
    ) -> None:
        self._settings = settings
        self._inlets = inlets
        self._unready = unready
        self._tokens = Tokens(settings, rates_file)
        self._origins = Origins(settings.origins)
        self._routes = all_routes(settings) | {"/healthz": _HEALTH, "/readyz": _HEALTH}
        self._patterns = [path for path in self._routes if "*" in path]
        self._redactors = {
            name: Redactor(stream.hidden)
            for name, stream in settings.streams.items()
            if stream.hidden
        }
        self._stream_ids = {name: stream_ids(settings, name) for name in settings.streams}
        self._protocol_ids = cache(partial(protocol_ids, settings))
        # Whatever its routes lead to, so that a change of them leaves a retry's keys as they are.
        self._id_secrets = {
            name: hiding_secret(settings, name) if stream.redact else None
            for name, stream in settings.streams.items()
        }
        self._log = RefusalLog(settings, self._tokens, report, refused or RefusedTable())
        self._has_proxies = bool(settings.trusted_proxies)
        self.max_body = int(settings.max_body)
        self._recorders = recorders(settings, self._tokens.scrubbers.values())
        self.queries = QueryCutter([*SECRET_PARAMETERS, *recorded_parameters(settings)])
        self.wanted_headers = recorded_headers(settings) | frozenset(
            name.encode()
            for route in self._routes.values()
            if isinstance(route, Route)
            for protocol in (route.protocol, *route.by_content_type.values())
            for name in protocol.wanted_headers
        )

    def resolve(self, method: str, target: str, headers: Headers) -> Handler:
        # What even a refusal needs, as far as it is known.
        common: dict[str, Any] = {"log": self._log, "is_recorded": self._has_proxies}
        common |= {"max_body": self.max_body, "headers": b""}
        # An HTTP/1.0 client that asks for keep-alive must be told that it has it.
        if "keep-alive" in headers.get("connection", "").lower():
            common["headers"] = KEEP_ALIVE
        try:
            path, query = _split(target)
            secrets = offered_secrets(headers.get("authorization", ""), query)
            route = self._find(path)
            stream = route.stream if isinstance(route, Route) else None
            common["intent"] = Intent(tuple(secrets), stream, method in ("GET", "HEAD", "OPTIONS"))
            if isinstance(route, Route):
                protocol = _protocol(route, headers)
                common |= {"replies": protocol.replies, "drops_refused": protocol.drops_refused}
            common["headers"] += self._origins.admit(headers.get("origin"))
            if method == "OPTIONS" and "origin" in headers:
                # For any path, so that the page gets to see the error of the request itself.
                requested = headers.get("access-control-request-headers", "")
                common["headers"] += preflight_headers(requested)
                return PageHandler(**common, page=lambda: (200, b""))
            if route is None:
                raise _not_found(path)
            allowed = route.methods if isinstance(route, Page) else ("POST",)
            if method not in allowed:
                common["headers"] += b"Allow: %b\r\n" % ", ".join(allowed).encode()
                raise Refusal("wrong_method", f"this path takes {', '.join(allowed)}, not {method}")
            if isinstance(route, Route):
                return self._events_handler(route.stream, protocol, headers, query, common)
            if path == "/readyz":
                return PageHandler(**common, page=self._readiness)
            body = msgspec.json.encode(route.body(path, self._own_url(headers)))
            return PageHandler(**common, page=lambda: (200, body))
        except Refusal as refusal:
            return Handler(**common, refusal=refusal.with_traceback(None))

    def made(self, handler: Handler) -> bool:
        return handler.log is self._log

    def _find(self, path: str) -> Route | Page | None:
        matches = (pattern for pattern in self._patterns if fnmatchcase(path, pattern))
        return self._routes.get(path) or self._routes.get(next(matches, path))

    def _events_handler(
        self, stream: str, protocol: Protocol, headers: Headers, query: str, common: dict[str, Any]
    ) -> EventsHandler:
        settings, tokens, secrets = self._settings, self._tokens, list(common["intent"].secrets)
        uses_tokens = tokens.guard(stream) and not protocol.authenticate
        body_has_token = uses_tokens and protocol.secret_in_body and not tokens.name_of(secrets)
        source = tokens.admit(secrets, stream) if uses_tokens and not body_has_token else None
        if protocol.prepare:
            protocol.prepare()
        id_fields = [self._stream_ids[stream], self._protocol_ids(stream, protocol.id_field)]
        reader = BodyReader(
            protocol=protocol,
            stream=stream,
            charset=declared_charset(headers.get("content-type", "")),
            tokens=tokens,
            head_secrets=secrets,
            body_has_token=body_has_token,
            scrubbers=tokens.scrubbers_for(secrets, headers.get("authorization", "")),
            id_fields=list(filter(None, id_fields)),
            id_secret=self._id_secrets[stream],
            redactor=self._redactors.get(stream),
            is_import=headers.get("forebay-import", "").lower() == "true",
            is_routed=bool(settings.streams[stream].routes),
        )
        reached = [settings.streams[name] for name in reach(settings.streams, stream)]
        quick = protocol.quick and not (reader.redactor or any(one.schema for one in reached))
        inlet = self._inlets[stream]
        if recorder := self._recorders.get(stream):
            has_clock = protocol.has_sent_at and any(one.reads_call_times for one in reached)
            inlet = recorder.before(inlet, query, has_clock, reader.redactor)
            common["is_recorded"] = True
        return EventsHandler(
            **common,
            cheap_bytes=CHEAP_BYTES if quick else offload.TRIVIAL_BYTES,
            wanted_headers=protocol.wanted_headers,
            reader=reader,
            inlet=inlet,
            source=source,
            rate=tokens.rates.get(source),
            encoding=content_encoding(headers.get("content-encoding", "")),
        )

    def _own_url(self, headers: Headers) -> str:
        forwarded = headers.get("x-forwarded-proto", "").lower()
        scheme = "https" if self._settings.tls_cert or forwarded.startswith("https") else "http"
        return f"{scheme}://{headers.get('host', 'localhost')}"

    def _readiness(self) -> tuple[int, bytes]:
        refusal = self._unready()
        return (503, Replies().refused(refusal)) if refusal else (200, b'{"status": "ready"}')


def _protocol(route: Route, headers: Headers) -> Protocol:
    if route.by_headers and (protocol := route.by_headers(headers)):
        return protocol
    content_type = headers.get("content-type", "").lower()
    named = (other for word, other in route.by_content_type.items() if word in content_type)
    return next(named, route.protocol)


def _not_found(path: str) -> Refusal:
    prefix, _, stream = path.rpartition("/")
    if prefix in ("/cloudevents", "/collect", "/events"):
        message = f"no stream {stream[:64]!r} takes events here; --stream adds one"
        return Refusal("unknown_stream", message)
    if prefix == "/webhooks":
        message = f"there is no webhook {stream[:64]!r}: a [webhooks.NAME] table adds one"
        return Refusal("unknown_path", message)
    message = "unknown path: use /collect, /events, /v1/batch, /v1/logs, /v1/traces or /v1/metrics"
    return Refusal("unknown_path", message)


def _split(target: str) -> tuple[str, str]:
    """A path with no trailing slash, and the query."""
    try:
        url = urlsplit("http://host" + target if target.startswith("/") else target)
    except ValueError:
        raise Refusal("bad_request", "the request's target is not a URL") from None
    return unquote(url.path).rstrip("/"), url.query
