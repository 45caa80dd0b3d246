"""Puts the children's reports together into a status."""

import asyncio
import contextlib
import functools
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, get_args

from msgspec.structs import asdict, replace

from forebay.admin.changes import Change, Changes
from forebay.admin.collector import Collector
from forebay.admin.history import FINE_STEP_SECONDS, MAX_SECONDS, History, Past, sample_of
from forebay.admin.misfits import NEWS_SECONDS, Misfits
from forebay.admin.problems import problems
from forebay.admin.public import public_refusal, without_examples
from forebay.admin.reporter import Reporter, add, carry_delivery, carry_intake
from forebay.admin.sink_states import known_sink, unknown_sink
from forebay.admin.status import (
    Finding,
    ProcessStatus,
    Sending,
    Severity,
    SinkStatus,
    SpoolStatus,
    Status,
    sentences,
)
from forebay.admin.traffic import Traffic
from forebay.bucket import open_spool
from forebay.config import Settings
from forebay.config.streams import DEAD_LETTERS
from forebay.intake.commit import SPOOL_FULL
from forebay.intake.refused import RefusedTable
from forebay.reports import (
    REPLY_SECONDS_BUCKETS,
    Counts,
    DeliveryReport,
    IntakeReport,
    SinkReport,
    metrics_of,
)

_SAMPLES = 24  # of the spool's size, for the time until it is full


class Monitor:
    def __init__(self, collector: Collector) -> None:
        self.intakes = [
            Reporter(child, carry_intake, self._hear_intake) for child in collector.intakes
        ]
        self._delivery = Reporter(collector.delivery, carry_delivery)
        self._reporters: list[Reporter[Any]] = [*self.intakes, self._delivery]
        self._collector = collector
        self._started_at = time.time()
        self._disk = open_spool(collector.settings)
        self._used: deque[tuple[float, int]] = deque(maxlen=_SAMPLES)
        self._missed: dict[str, tuple[int, float]] = {}  # by source: a total, and when it was new
        self._clock_at_start = time.monotonic()
        self._heard = self._started_at, Counter[str]()  # delivery's last answer, and events by then
        self._settings = collector.settings  # as last seen
        self._refused = RefusedTable()
        self._history = History()
        self._changes = Changes(self._started_at)
        self._traffic = Traffic()
        self._misfits = Misfits()

    async def keep_sampling(self) -> None:
        """Whether or not anyone looks. Also, a child that dies takes its counts along."""
        while True:
            with contextlib.suppress(OSError):
                self._used.append((time.monotonic(), self._disk.used_bytes()))
            await asyncio.sleep(FINE_STEP_SECONDS - self._uptime() % FINE_STEP_SECONDS + 0.01)
            await self.sample()

    async def sample(self) -> None:
        status, uptime = await self.status(), self._uptime()
        self._history.add(sample_of(status, uptime))
        self._traffic.remember(status, uptime)
        self._refused.forget_before(status.time - MAX_SECONDS)

    def past(self, seconds: int) -> Past:
        now = time.time()
        figures = self._history.read(seconds, now - self._uptime())
        return Past(self._started_at, now, *figures, self._changes.newest_first())

    async def forget_private(self) -> None:
        """What is kept of events and clients may be about someone who is now erased."""
        await self._refresh()
        self._delivery.amend(
            lambda r: replace(r, sinks={name: without_examples(s) for name, s in r.sinks.items()})
        )
        for row in self._refused.take():
            self._refused.add(public_refusal(row))

    def _uptime(self) -> float:
        return time.monotonic() - self._clock_at_start

    def _hear_intake(self, report: IntakeReport) -> None:
        while report.refused:
            self._refused.add(report.refused.pop())

    async def _refresh(self) -> None:
        await asyncio.gather(*(reporter.refresh() for reporter in self._reporters))

    async def status(self) -> Status:
        await self._refresh()
        settings, now = self._collector.settings, time.time()
        reports = [one.report for one in self.intakes if one.report]
        live = [one.report for one in self.intakes if one.report and one.answering]
        intake = functools.reduce(carry_intake, reports, IntakeReport())
        delivery = self._delivery.report or DeliveryReport()
        sinks = self._sinks(intake.events, now)
        held_up = any(sink.state != "ok" for sink in sinks.values())
        unready = sorted({report.unready for report in live if report.unready})
        sources: dict[str, str | None] = {}
        for report in live:
            sources |= {name: e or sources.get(name) for name, e in report.source_errors.items()}
        status = Status(
            **self._counts(),
            state="healthy",
            problems=[],
            ready=bool(live) and not unready,
            version=_version(),
            listen=str(settings.listen),
            started_at=self._started_at,
            time=now,
            reply_seconds=intake.reply_seconds,
            reply_buckets=[*zip((*REPLY_SECONDS_BUCKETS, None), intake.reply_buckets, strict=True)],
            spool=self._spool(delivery, held_up, SPOOL_FULL.message in unready),
            sinks=sinks,
            sources=sources,
            sending=_sending(settings),
            recent_refusals=self._refused.rows(),
            upkeep=self._collector.upkeep,
            fleet=self._collector.fleet(),
            processes=[
                ProcessStatus(one.child.name, one.child.pid, one.answering, one.child.restarts)
                for one in self._reporters
            ],
        )
        self._judge(status, unready, delivery.last_error)
        if settings is not self._settings:
            self._settings = settings
            self._changes.add(Change(now, "reloaded", "", "notice", "New settings are in force."))
        self._changes.follow(status)
        return status

    def _judge(self, status: Status, unready: list[str], delivery_error: str | None) -> None:
        """The one judgement of health. Readiness goes into it, and never depends on it."""
        collector, remedy = self._collector, "Clients are told to try again. See the runbook."
        findings = [
            *(
                Finding("not_ready", "", "critical", f"Not ready for events: {reason}.", remedy)
                for reason in unready
            ),
            *problems(status, delivery_error),
            *self._news(status),
            *self._traffic.findings(status, self._uptime()),
            *self._misfits.findings(
                status, collector.settings.flush_interval, collector.streams_changed_at
            ),
        ]
        status.findings = sorted(findings, key=lambda f: get_args(Severity).index(f.severity))
        status.problems = sentences(status.findings)
        if status.problems:
            status.state = "degraded" if status.ready else "refusing"

    def _counts(self) -> dict[str, Any]:
        """Totals from every report, and gauges from those that are fresh."""
        settings, counts = self._collector.settings, asdict(Counts())
        for name, metric in metrics_of(Counts).items():
            for reporter in self._reporters:
                if reporter.report and (metric.is_total or reporter.answering):
                    counts[name] = add(counts[name], getattr(reporter.report, name))
        events = counts["events"]
        counts["dead_letters"] += events.get(DEAD_LETTERS, 0)
        counts["events"] = {s: events.get(s, 0) for s in settings.streams if s != DEAD_LETTERS}
        counts["events_by_token"] = dict.fromkeys(settings.tokens, 0) | counts["events_by_token"]
        counts["refusals"] = dict(sorted(counts["refusals"].items(), key=lambda item: -item[1]))
        for name, source in settings.sources.items():
            counts["source_missed"].setdefault(name, 0)
            # Each process reads its own Kafka partitions, but sees all of a NATS consumer.
            for key in ("source_lag", "source_missed") if source.kind == "nats" else ():
                seen = (getattr(one.report, key).get(name, 0) for one in self.intakes if one.report)
                counts[key][name] = max(seen, default=0)
        return counts

    def _news(self, status: Status) -> Iterator[Finding]:
        for name, missed in status.source_missed.items():
            if missed > self._missed.get(name, (0, 0.0))[0]:
                self._missed[name] = missed, status.time
            if missed and self._missed[name][1] > status.time - NEWS_SECONDS:
                what = f"Source {name} missed {missed:,} messages, which its broker had removed."
                yield Finding("source_missed", name, "critical", what, "Raise its retention.")
        for report in status.upkeep.streams:
            stream = self._collector.settings.streams.get(report.stream)
            if report.error and stream and stream.retention:
                where = f"{report.stream} in sink {report.sink}"
                what = (
                    f"Upkeep of {where} fails, so old rows may outlast retention: {report.error}."
                )
                remedy = "It is tried again in the next round."
                yield Finding("upkeep_failing", report.sink, "warning", what, remedy)

    def _sinks(self, events: dict[str, int], now: float) -> dict[str, SinkStatus]:
        """`events` are those that intake has stored, by stream."""
        settings, delivery = self._collector.settings, self._delivery.report or DeliveryReport()
        if self._delivery.current:
            self._heard = now, Counter(events)
        heard_at, heard_events = self._heard
        unheard, sinks = Counter(events) - heard_events, {}
        for name, sink in settings.sinks.items():
            report = delivery.sinks.get(name)
            if report and self._delivery.answering:
                # Delivery's totals outlive a reload, which may have taken a stream from the sink.
                refused = report.refused_in_a_row.items()
                refused_now = {s: n for s, n in refused if s in settings.streams and sink.takes(s)}
                report = replace(report, refused_in_a_row=refused_now)
                sinks[name] = known_sink(report, now, settings.flush_interval)
            else:
                added = sum(count for stream, count in unheard.items() if sink.takes(stream))
                sinks[name] = unknown_sink(
                    report or SinkReport(sink.location), now, added, heard_at
                )
        return sinks

    def _spool(self, delivery: DeliveryReport, held_up: bool, full: bool) -> SpoolStatus:
        try:
            used, (free, _) = self._disk.used_bytes(), self._disk.room()
        except OSError:  # delivery's report names the error
            used, free = delivery.spool_bytes, 0
        limit, until_full = int(self._collector.settings.max_spool or 0), None
        # A sound spool also grows, until the next flush.
        if full:
            until_full = 0.0
        elif (held_up or delivery.last_error) and self._used:
            then, least = min(reversed(self._used), key=lambda sample: sample[1])
            if used > least:
                rate = (used - least) / (time.monotonic() - then)
                room = limit if self._collector.settings.spool_url else free
                until_full = max(0, min(limit - used, room)) / rate
        damage = delivery.damaged_bytes, delivery.lost_events
        return SpoolStatus(used, limit, free, full, until_full, *damage)


def _sending(settings: Settings) -> Sending:
    tls = bool(settings.tls_cert)
    return Sending(
        url=settings.listen.url("https" if tls else "http"),
        any_host=settings.listen.host in ("0.0.0.0", "::"),
        tls=tls,
        token_required=settings.requires_token,
        tokens=[
            n for n, t in settings.tokens.items() if t.streams is None or "events" in t.streams
        ],
        path="/events",
    )


@functools.cache
def _version() -> str:
    from importlib.metadata import version

    return version("forebay")
