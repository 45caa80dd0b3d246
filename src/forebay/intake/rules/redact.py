"""A stream's `redact`, applied to a request's events and their `meta`."""

from msgspec import Raw
from msgspec.structs import replace

from forebay.intake.events.checks import split_events
from forebay.intake.events.submission import Submission
from forebay.rows.redact import Redactor


def redacted(redactor: Redactor | None, submission: Submission) -> Submission:
    if redactor and submission.meta and redactor.for_meta.may_match(submission.meta):
        meta = bytes(redactor.for_meta.redact(Raw(submission.meta.encode()))).decode()
        submission = replace(submission, meta=meta)
    if (
        redactor
        and submission.metas
        and redactor.for_meta.may_match(text := "\n".join(submission.metas))
    ):
        metas = redactor.for_meta.redact_each(split_events(text))
        submission = replace(submission, metas=b"\n".join(metas).decode().split("\n"))
    if redactor and redactor.may_match(submission.data.decode()):
        events = redactor.redact_each(submission.texts())
        submission = replace(submission, data=b"".join(events), lengths=list(map(len, events)))
    return submission
