"""`forebay check`: all that a start would find, and a try of each sink and source."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from forebay.config import Settings
from forebay.config.webhooks import webhook_path, webhook_streams
from forebay.errors import Failure, one_line
from forebay.intake.rules import check_rules
from forebay.intake.sources import prepare_check
from forebay.sinks import open_sink
from forebay.sinks.base import Sink
from forebay.spool.disk import Disk
from forebay.spool.verify import Findings, verify_spool

_TRY_SECONDS = 30.0


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAILED"]
    text: str
    exit_code: int = 0


def spool_size(settings: Settings) -> int:
    with contextlib.suppress(OSError):  # there is no spool yet, or its check will say why
        return Disk(settings.spool).used_bytes()
    return 0


def check_spool(settings: Settings, advance: Callable[[int], None]) -> list[Finding]:
    """`advance` gets the bytes that each step has read."""
    try:
        found = (_verify_bucket if settings.spool_url else verify_spool)(settings, advance)
    except Failure as failure:
        return [Finding("FAILED", str(failure), failure.exit_code)]
    spool, parts = (
        (settings.spool_url, "logs") if settings.spool_url else (settings.spool, "segments")
    )
    summary = f"spool {spool}: {found.events} sound events in {found.segments} {parts}"
    return [
        Finding("FAILED" if found.damage else "ok", summary),
        *(Finding("FAILED", line, 1) for line in found.damage),
        *(Finding("note", line) for line in found.notes),
    ]


def _verify_bucket(settings: Settings, advance: Callable[[int], None]) -> Findings:
    from forebay.bucket.objects import Objects, bucket_errors
    from forebay.bucket.setup import check_conditions
    from forebay.bucket.verify import verify_bucket

    check_conditions(objects := Objects(settings.spool_url))
    with bucket_errors(objects.url):
        return verify_bucket(settings, advance)


def check_parts(settings: Settings) -> Iterator[Finding]:
    """Raises BadSettings at once. Sinks and sources are tried when the result is iterated."""

    def try_sink(name: str, sink: Sink) -> None:
        try:
            with contextlib.closing(sink):
                sink.inspect()
        except Exception as error:
            raise Failure(settings.sinks[name].hide_secrets(one_line(error))) from None

    check_rules(settings)
    tries: dict[str, Callable[[], None]] = {}
    for name, sink in settings.sinks.items():
        tries[f"sink {name} ({sink.location})"] = partial(try_sink, name, open_sink(name, settings))
    for name, source in settings.sources.items():
        tries[f"source {name} ({source.location})"] = prepare_check(name, source)
    return itertools.chain(_webhooks(settings), _try_all(tries))


def _webhooks(settings: Settings) -> Iterator[Finding]:
    """Their secrets were read with the settings, and only a sender can try them."""
    for name, stream in webhook_streams(settings.webhooks).items():
        webhook = settings.webhooks[name]
        secrets = "1 secret" if (count := len(webhook.secrets())) == 1 else f"{count} secrets"
        way = f"{webhook_path(name)} to the stream {stream}"
        yield Finding("ok", f"webhook {name} ({webhook.kind}, {secrets}): {way}")


def _try_all(tries: dict[str, Callable[[], None]]) -> Iterator[Finding]:
    """All at once, on threads that the exit does not wait for."""
    failures = dict.fromkeys(tries, Failure(f"no answer within {_TRY_SECONDS:g} s"))

    def attempt(label: str) -> None:
        try:
            tries[label]()
            del failures[label]
        except Failure as failure:
            failures[label] = failure

    threads = {
        label: threading.Thread(target=attempt, args=[label], daemon=True) for label in tries
    }
    for thread in threads.values():
        thread.start()
    deadline = time.monotonic() + _TRY_SECONDS
    for label, thread in threads.items():
        thread.join(deadline - time.monotonic())
        if failure := failures.get(label):
            yield Finding("FAILED", f"{label}: {failure}", failure.exit_code)
        else:
            yield Finding("ok", label)
