"""The status for those who may not see events: nothing from a body, and no client's address."""

from typing import TypeVar

from msgspec.structs import replace

from forebay.admin.status import Status, sentences
from forebay.reports import Refused, SinkReport

_WITHHELD = "the message may quote the request, and is not shown"

Sink = TypeVar("Sink", bound=SinkReport)


def public(status: Status) -> Status:
    findings = [replace(finding, example=None) for finding in status.findings]
    return replace(
        status,
        private_shown=False,
        findings=findings,
        problems=sentences(findings),
        recent_refusals=list(map(public_refusal, status.recent_refusals)),
        sinks={name: without_examples(sink) for name, sink in status.sinks.items()},
    )


def public_refusal(row: Refused) -> Refused:
    message = row.message
    if row.code == "invalid_json":
        message = message.partition(":")[0]
    elif row.code.startswith(("bad_", "unknown_")):
        message = _WITHHELD
    return replace(row, message=message, address=None, version=None)


def without_examples(sink: Sink) -> Sink:
    return replace(sink, notes=[replace(note, example=None) for note in sink.notes])
