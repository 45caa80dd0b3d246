"""The status in Prometheus's text format. Anyone may read it, so no label holds free text."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct
from prometheus_client import core, generate_latest
from prometheus_client.registry import Collector

from forebay.admin.status import ProcessStatus, SinkStatus, SpoolStatus, Status, gravest
from forebay.reports import Metric, metrics_of

_Sample = tuple[Sequence[object], float]  # the labels' values, and the number


def render(status: Status) -> bytes:
    class Snapshot(Collector):
        def collect(self) -> Iterator[core.Metric]:
            yield from _declared(Status, {"": status})
            yield from _declared(SpoolStatus, {"": status.spool})
            yield from _declared(SinkStatus, status.sinks, "sink")
            yield from _declared(ProcessStatus, {p.name: p for p in status.processes}, "process")
            yield from _derived(status)

    return generate_latest(Snapshot())


def _family(metric: Metric, labels: Sequence[str], samples: Iterable[_Sample]) -> core.Metric:
    kind = core.CounterMetricFamily if metric.is_total else core.GaugeMetricFamily
    family = kind(f"forebay_{metric.name}", metric.help, labels=labels)
    for values, number in samples:
        family.add_metric(list(map(str, values)), number)
    return family


def _declared(
    kind: type[Struct], parts: Mapping[str, Any], label: str = ""
) -> Iterator[core.Metric]:
    """A metric for each field that declares one. `label` tells the parts apart."""
    for field, metric in metrics_of(kind).items():
        samples: list[_Sample] = []
        for name, part in parts.items():
            own, value = [name] if label else [], getattr(part, field)
            if metric.label:
                samples += [([*own, key], number) for key, number in value.items()]
            elif value or metric.is_total or getattr(part, "state", "") != "unknown":
                samples.append((own, value))  # but no backlog of 0 that is only a guess
        yield _family(metric, list(filter(None, (label, metric.label))), samples)


def _derived(status: Status) -> Iterator[core.Metric]:
    sinks = status.sinks.items()
    yield _family(Metric("build_info", "The version."), ["version"], [([status.version], 1)])
    yield _family(
        Metric("healthy", "Whether the state is healthy."), [], [([], status.state == "healthy")]
    )
    yield _family(
        Metric("problem", "What the judgement of health has found."),
        ["kind", "subject", "severity"],
        (([*key, finding.severity], 1) for key, finding in gravest(status.findings).items()),
    )
    yield _family(
        Metric("abandoned_ledgers", "Collectors that are gone, and whose work nobody finishes."),
        [],
        [([], sum(ledger.state == "abandoned" or bool(ledger.error) for ledger in status.fleet))],
    )
    yield _family(
        Metric("source_up", "Whether the source works."),
        ["source"],
        (([name], not error) for name, error in status.sources.items()),
    )
    yield _family(
        Metric("sink_up", "Whether the sink's last try is known to have worked."),
        ["sink"],
        (([name], sink.state in ("ok", "late")) for name, sink in sinks),
    )
    yield _family(
        Metric("sink_error", "Why a sink is failing."),
        ["sink", "reason", "http_status"],
        (([name, sink.reason, sink.http_status or ""], 1) for name, sink in sinks if sink.reason),
    )
    yield _family(
        Metric("sink_stuck_events", "Events of a stream that the sink fails to take."),
        ["sink", "stream", "reason"],
        (
            ([name, stream, stuck.reason], stuck.backlog_events)
            for name, sink in sinks
            for stream, stuck in sink.stuck_streams.items()
        ),
    )
    # A field's path comes from the settings. The example comes from an event, and stays out.
    yield _family(
        Metric("field_notes_total", "Values that didn't fit, fell back or were read as UTC."),
        ["sink", "stream", "kind", "field"],
        (([name, n.stream, n.kind, n.path], n.count) for name, sink in sinks for n in sink.notes),
    )
    bounds = [str(float(bound)) if bound else "+Inf" for bound, _ in status.reply_buckets]
    counts = itertools.accumulate(count for _, count in status.reply_buckets)
    yield core.HistogramMetricFamily(
        "forebay_reply_duration_seconds",
        "From a request's last byte to its sync.",
        buckets=list(zip(bounds, counts, strict=True)),
        sum_value=status.reply_seconds,
    )
