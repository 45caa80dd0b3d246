"""The last day's figures, in rings of a fixed size: about 85 KiB in all."""

import math
from array import array

from msgspec import Struct

from forebay.admin.changes import Change
from forebay.admin.misfits import distinct_misfits
from forebay.admin.status import Status
from forebay.reports import REPLY_SECONDS_BUCKETS

FINE_STEP_SECONDS, FINE_SECONDS = 5, 3600
COARSE_STEP_SECONDS, MAX_SECONDS = 60, 86400

_RATES = ("requests", "events", "refusals", "dead_letters", "misfits", "delivered")
_QUANTILES = {"reply_p50": 0.5, "reply_p99": 0.99}
_LEVELS = ("backlog", "spool_bytes")


class Past(Struct):
    """What `/history` answers. Each series has a value for each time, or None for no figure."""

    started_at: float
    time: float
    step: int
    times: list[float]  # when each step ended, oldest first
    series: dict[str, list[float | None]]
    changes: list[Change]  # newest first


class Sample(Struct):
    seconds: float  # since the start, on a clock that is never set
    totals: dict[str, int]  # by the name of their rate
    replies: list[int]  # in REPLY_SECONDS_BUCKETS
    levels: dict[str, int]


def sample_of(status: Status, seconds: float) -> Sample:
    sinks = status.sinks.values()
    totals = {
        "requests": status.requests,
        "events": sum(status.events.values()),
        "refusals": sum(status.refusals.values()),
        "dead_letters": status.dead_letters,
        "misfits": sum(note.count for note in distinct_misfits(status).values()),
        "delivered": sum(sink.delivered_events for sink in sinks),
    }
    backlog = max((sink.backlog_events for sink in sinks), default=0)
    levels = {"backlog": backlog, "spool_bytes": status.spool.used_bytes}
    return Sample(seconds, totals, [count for _, count in status.reply_buckets], levels)


class _Ring:
    """Point N is of the step that ended N steps after the start."""

    def __init__(self, step: int, seconds: int) -> None:
        self.step = step
        self._size = seconds // step
        names = (*_RATES, *_QUANTILES, *_LEVELS)
        self._columns = {name: array("f", [math.nan]) * self._size for name in names}
        self._newest = 0
        self._last = Sample(0, dict.fromkeys(_RATES, 0), [0] * (len(REPLY_SECONDS_BUCKETS) + 1), {})
        self._peaks = dict.fromkeys(_LEVELS, 0)

    def add(self, sample: Sample) -> None:
        self._peaks = {name: max(peak, sample.levels[name]) for name, peak in self._peaks.items()}
        number, last = int(sample.seconds // self.step), self._last
        if number <= self._newest:
            return
        point: dict[str, float] = dict(self._peaks)
        for name, total in sample.totals.items():  # a reload may remove a sink with its totals
            point[name] = max(0, total - last.totals[name]) / (sample.seconds - last.seconds)
        replies = [now - then for now, then in zip(sample.replies, last.replies, strict=True)]
        point |= {name: _quantile(replies, share) for name, share in _QUANTILES.items()}
        for name, column in self._columns.items():
            for missed in range(self._newest + 1, number)[-self._size :]:
                column[missed % self._size] = math.nan
            column[number % self._size] = point[name]
        self._newest, self._last, self._peaks = number, sample, dict.fromkeys(_LEVELS, 0)

    def read(self, seconds: int) -> tuple[range, dict[str, list[float | None]]]:
        count = min(self._size, math.ceil(seconds / self.step))
        numbers = range(1, self._newest + 1)[-count:]
        return numbers, {
            name: [_shown(column[number % self._size]) for number in numbers]
            for name, column in self._columns.items()
        }


class History:
    def __init__(self) -> None:
        self._fine = _Ring(FINE_STEP_SECONDS, FINE_SECONDS)
        self._coarse = _Ring(COARSE_STEP_SECONDS, MAX_SECONDS)

    def add(self, sample: Sample) -> None:
        self._fine.add(sample)
        self._coarse.add(sample)

    def read(
        self, seconds: int, start: float
    ) -> tuple[int, list[float], dict[str, list[float | None]]]:
        """The step, the times and the series. `start` is when the samples' clock stood at 0."""
        ring = self._fine if seconds <= FINE_SECONDS else self._coarse
        numbers, series = ring.read(seconds)
        return ring.step, [round(start + number * ring.step, 1) for number in numbers], series


def _quantile(counts: list[int], share: float) -> float:
    """Takes the replies to be spread evenly within their bucket."""
    rank, lower = share * sum(counts), 0.0
    if not rank:
        return math.nan
    for count, upper in zip(counts, REPLY_SECONDS_BUCKETS, strict=False):
        if rank <= count:
            return lower + (upper - lower) * rank / count
        rank, lower = rank - count, upper
    return lower


def _shown(value: float) -> float | None:
    return None if math.isnan(value) else float(f"{value:.7g}")
