"""Judges the recent traffic: refusals and dead letters. A stray one is no problem."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from forebay.admin.status import Finding, Severity, Status

WINDOW_SECONDS = 60.0
MANY = 5
_REFUSED_SHARE = 0.05
_DEAD_SHARE = 0.01  # their senders got a 200, and will never notice
# A client that sends seldom never makes MANY in a minute. It counts if nothing else is stored.
_TRICKLE_SECONDS, _TRICKLE_OLD_SECONDS, _TRICKLE_NEW_SECONDS = 600.0, 300.0, 120.0

_SEE = "The recent refusals say who sent them, and what each was told."
_REMEDIES = {
    "token_missing token_wrong": "Give the client a valid token.",
    "stream_forbidden": "Add the stream to the token's `streams`, or correct the client.",
    "signature_missing signature_wrong": "Give the webhook and its sender the same secret.",
    "signature_stale": "Set this machine's clock, or the sender's.",
    "origin_forbidden": "Allow the page's origin with --origin.",
    "unknown_stream": "Add the stream with --stream, or correct the client's URL.",
    "unknown_path wrong_method": "Correct the client's URL and method.",
    "too_large": "Have the client send less at a time, or raise --max-body.",
    "rate_limited": "Slow the client down, or raise its token's requests_per_second.",
    "overloaded": "Add processes or collectors.",
    "invalid_json not_an_object": "Correct what the client sends.",
}
_REMEDY_BY_CODE = {code: remedy for codes, remedy in _REMEDIES.items() for code in codes.split()}


class _Totals(Struct):
    seconds: float
    requests: int = 0
    refused: int = 0
    events: int = 0
    dead_letters: int = 0


class _Recent(NamedTuple):
    """The totals of ever longer spans that end now."""

    minute: _Totals
    new: _Totals
    old: _Totals
    trickle: _Totals


class _Details(Struct):
    seconds: float
    refusals: Counter[str]
    refusals_by_token: Counter[str]
    events_by_token: Counter[str]


class Traffic:
    """Times are seconds since the start."""

    def __init__(self) -> None:
        self._totals = deque([_Totals(0)])
        self._details = deque([_Details(0, Counter(), Counter(), Counter())])

    def remember(self, status: Status, now: float) -> None:
        totals, details = _measure(status, now)
        self._totals.append(totals)
        self._details.append(details)
        while self._totals[1].seconds <= now - _TRICKLE_SECONDS:
            self._totals.popleft()
        while self._details[1].seconds <= now - WINDOW_SECONDS:
            self._details.popleft()

    def findings(self, status: Status, now: float) -> Iterator[Finding]:
        totals, details = _measure(status, now)
        spans = WINDOW_SECONDS, _TRICKLE_NEW_SECONDS, _TRICKLE_OLD_SECONDS, _TRICKLE_SECONDS
        recent = _Recent(*(self._in_last(seconds, totals) for seconds in spans))
        yield from _of_refusals(recent, details, self._details[0])
        yield from _of_dead_letters(recent)

    def _in_last(self, seconds: float, now: _Totals) -> _Totals:
        since = now.seconds - seconds
        then = next((t for t in reversed(self._totals) if t.seconds <= since), self._totals[0])
        return _Totals(
            seconds,
            now.requests - then.requests,
            now.refused - then.refused,
            now.events - then.events,
            now.dead_letters - then.dead_letters,
        )


def _measure(status: Status, now: float) -> tuple[_Totals, _Details]:
    refusals = Counter(status.refusals) - Counter(status.refused_lookups)
    events = sum(status.events.values())
    return (
        _Totals(now, status.requests, refusals.total(), events, status.dead_letters),
        _Details(
            now, refusals, +Counter(status.refusals_by_token), +Counter(status.events_by_token)
        ),
    )


def _of_refusals(recent: _Recent, now: _Details, earlier: _Details) -> Iterator[Finding]:
    minute, new, old, trickle = recent
    codes, tried = now.refusals - earlier.refusals, minute.refused + minute.requests
    is_trickle = new.refused and trickle.refused >= max(MANY, old.refused + 1)
    if minute.refused >= MANY:
        share = minute.refused / tried
        what = f"{minute.refused:,} of {tried:,} requests ({share:.0%}) were refused"
        severity: Severity = "warning" if share >= _REFUSED_SHARE else "notice"
        yield _with_reasons(severity, f"{what} in the last minute", codes)
        if severity == "notice":  # a small client may be shut out amid the others' traffic
            stored = now.events_by_token - earlier.events_by_token
            for token, count in (now.refusals_by_token - earlier.refusals_by_token).items():
                if token and count >= MANY and not stored[token]:
                    what = f"All {count:,} requests with the token {token} in the last minute"
                    yield Finding("token_refused", token, "warning", f"{what} were refused.", _SEE)
    elif is_trickle and not trickle.requests:
        what = f"All {trickle.refused:,} requests of the last ten minutes were refused"
        yield _with_reasons("warning", what, codes)


def _with_reasons(severity: Severity, what: str, codes: Counter[str]) -> Finding:
    commonest = codes.most_common(3)
    reasons = ", ".join(f"{code} {count:,}" for code, count in commonest)
    remedies = dict.fromkeys(filter(None, (_REMEDY_BY_CODE.get(code) for code, _ in commonest)))
    what += f": {reasons}." if reasons else "."
    return Finding("refusals", "", severity, what, " ".join([*remedies, _SEE]))


def _of_dead_letters(recent: _Recent) -> Iterator[Finding]:
    minute, new, old, trickle = recent
    is_burst = minute.dead_letters >= max(MANY, _DEAD_SHARE * minute.events)
    is_trickle = new.dead_letters and trickle.dead_letters >= max(
        MANY, old.dead_letters + 1, trickle.events
    )
    count, period = (
        (minute.dead_letters, "minute") if is_burst else (trickle.dead_letters, "ten minutes")
    )
    if count:
        became = "event became a dead letter" if count == 1 else "events became dead letters"
        what = f"{count:,} {became} in the last {period}."
        remedy = "If any still wait, correct the rule or the sender, and run `forebay replay`."
        severity: Severity = "warning" if is_burst or is_trickle else "notice"
        yield Finding("dead_letters", "", severity, what, remedy)
