"""How far each collector has delivered, kept in the lake, and what that says of a time."""

import io
import socket
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple, get_args

import msgspec

from forebay.lake.stores.base import OWN_FOLDER, Store, read_records

# How far a report stays behind the clock: a frame is stamped a moment before it shows on the disk.
LAG_SECONDS = 1.0
_FOLDER = f"{OWN_FOLDER}/progress"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_CLOCKS_DIFFER = timedelta(minutes=5)
_SILENT = timedelta(minutes=3)  # a collector reports once a minute
_IF_GONE = "if it is gone for good, use drain --retire or complete --forget"

Answer = Literal["yes", "unknown", "no"]
_WORSE_LAST = get_args(Answer)


class Progress(NamedTuple):
    """How far a collector has delivered to a lake."""

    collector: str  # the spool's id
    sink: str
    delivered_before: int  # all that was received before this epoch microsecond is in the lake
    stopped: bool  # it holds nothing more, but may start again without being able to say so
    retired: bool  # it will never take another event under this id
    number: int  # grows with each of the collector's reports
    lowered_from: int = 0  # a far later time, which a wrong clock had it promise
    spool: str = ""  # the URL of one in a bucket, which knows all of its collectors


class Report(msgspec.Struct):
    """Progress, as the lake keeps it."""

    collector: str
    sink: str
    host: str
    delivered_before: datetime
    stopped: bool
    updated_at: datetime
    retired: bool = False
    number: int = 0  # version 1 has none, and its reports each speak for one sink
    misses_erasures: bool = False  # it has no right to read the lake's record of them
    spool: str = ""


class Verdict(NamedTuple):
    answer: Answer
    reasons: list[str]


def publish_progress(store: Store, progress: Progress, misses_erasures: bool = False) -> None:
    collector, sink, delivered_before, stopped, retired, number, lowered_from, spool = progress
    before = _EPOCH + timedelta(microseconds=delivered_before)
    now = datetime.fromtimestamp(time.time(), UTC)
    report = Report(collector, sink, socket.gethostname(), before, stopped, now, retired, number)
    report.misses_erasures, report.spool = misses_erasures, spool
    # A put of that later time may have timed out, and yet land. It must not replace this report.
    name = f"{collector}-{sink}" + (f".below-{lowered_from}" if lowered_from else "")
    store.put(f"{_FOLDER}/{name}.json", io.BytesIO(msgspec.json.encode(report) + b"\n"))


def read_reports(store: Store) -> list[Report]:
    return read_records(store, _FOLDER, Report)


def forget_collector(store: Store, collector: str) -> bool:
    """Returns whether the lake had heard of it."""
    paths = [path for path in store.list(_FOLDER) if path.startswith(f"{_FOLDER}/{collector}-")]
    for path in paths:
        store.remove(path)
    return bool(paths)


def judge_lakes(
    stores: list[Store],
    before: datetime,
    collectors: int | None,
    read: Callable[[Store], list[Report]] = read_reports,
) -> Verdict:
    """The worst of their verdicts."""
    now = datetime.now(UTC)
    verdicts = {store.url: judge(read(store), before, now, collectors) for store in stores}
    answer = max((verdict.answer for verdict in verdicts.values()), key=_WORSE_LAST.index)
    reasons = [
        f"{url}: {reason}" if len(stores) > 1 else reason
        for url, verdict in verdicts.items()
        for reason in verdict.reasons
        if (verdict.answer == "yes") == (answer == "yes")
    ]
    return Verdict(answer, reasons)


def judge(
    reports: Iterable[Report], before: datetime, now: datetime, collectors: int | None = None
) -> Verdict:
    """Whether all that was received before that time is in the lake."""
    if before > now:
        return Verdict("no", [f"{show_time(before)} is still to come"])
    latest: dict[str, Report] = {}
    for report in sorted(reports, key=lambda r: (r.number, -r.delivered_before.timestamp())):
        latest[report.collector] = report
    findings = [_finding(report, before, now) for report in latest.values()]
    serving = sum(not r.retired or r.delivered_before >= before for r in latest.values())
    if not latest:
        findings.append(("unknown", "no collector has reported to this lake"))
    elif collectors is not None and serving < collectors:
        findings.append(("unknown", f"the lake knows {serving} of {collectors} collectors"))
    answer = max((found for found, _ in findings), key=_WORSE_LAST.index)
    return Verdict(answer, [why for found, why in findings if found != "yes" or answer == "yes"])


def _finding(report: Report, before: datetime, now: datetime) -> tuple[Answer, str]:
    who, reached = (
        f"collector {report.collector} on {report.host}",
        show_time(report.delivered_before),
    )
    if report.retired:
        return "yes", f"{who} was retired at {reached}"
    if report.delivered_before > now + _CLOCKS_DIFFER:
        return "unknown", f"{who} claims {reached}, so its clock or this one is wrong"
    if report.delivered_before >= before:
        return "yes", f"{who} has delivered all before {reached}"
    if report.stopped:
        return "unknown", f"{who} stopped at {reached}, and may have started again: {_IF_GONE}"
    if now - report.updated_at > _SILENT:
        since = show_time(report.updated_at)
        return "unknown", f"{who} had reached {reached}, and is silent since {since}: {_IF_GONE}"
    return "no", f"{who} has only delivered all before {reached}"


def show_time(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")
