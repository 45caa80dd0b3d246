"""The judgement of health and the history: a monitor, with its children and its clock by hand."""

import asyncio
import copy
import tracemalloc
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest

from forebay.admin import changes, monitor
from forebay.admin.history import History, sample_of
from forebay.admin.status import Kind
from forebay.config import load_settings
from forebay.errors import Failure
from forebay.reports import DeliveryReport, Hang, IntakeReport, Note, SinkReport, UpkeepStatus

ROOT = Path(__file__).parents[2]


class Child:
    def __init__(self, name, report):
        self.name, self.report, self.process = name, report, self
        self.running, self.pid, self.restarts = True, 1, 0

    async def call(self, method):
        if not self.running:
            raise Failure("gone")
        return copy.deepcopy(self.report)


class Watched:
    def __init__(self, folder, monkeypatch):
        self.now = 1000.0
        clock = SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now)
        monkeypatch.setattr(monitor, "time", clock)
        self.intake, self.sink = IntakeReport(), SinkReport("lake")
        self.delivery = Child("delivery", DeliveryReport(sinks={"lake": self.sink}))
        collector = SimpleNamespace(
            settings=load_settings({"spool": str(folder), "max_spool": "1GiB"}),
            intakes=[Child("intake-1", self.intake)],
            delivery=self.delivery,
            streams_changed_at={},
            upkeep=UpkeepStatus(),
            fleet=list,
        )
        self.monitor, self.runner = monitor.Monitor(collector), asyncio.Runner()

    def add(self, stored=0, refused=0, letters=0, token="", code="token_wrong"):
        self.intake.requests += stored
        self.intake.reply_buckets[3] += stored  # 2.5 to 5 ms
        self.intake.events["events"] += stored
        self.intake.events_by_token[""] += stored
        self.intake.events["dead_letters"] += letters
        self.intake.refusals[code] += refused
        self.intake.refusals_by_token[token] += refused

    def wait(self, seconds=5, **each_step):
        """Returns the kinds of the problems at the end."""
        for _ in range(seconds // 5):
            self.add(**each_step)
            self.now += 5
            self.runner.run(self.monitor.sample())
        self.status = self.runner.run(self.monitor.status())
        kinds = [f.kind for f in self.status.findings if f.severity != "notice"]
        assert self.status.ready and self.status.state == ("degraded" if kinds else "healthy")
        return kinds

    def changes(self):
        return [(c.kind, c.severity) for c in reversed(self.monitor.past(60).changes)][1:]


@pytest.fixture
def watched(tmp_path, monkeypatch):
    watched = Watched(tmp_path, monkeypatch)
    yield watched
    watched.runner.close()


@pytest.mark.parametrize(
    ("traffic", "kinds"),
    [
        ({"refused": 1}, []),
        ({"stored": 1000, "refused": 20}, []),
        ({"stored": 55, "refused": 45}, ["refusals"]),
        ({"stored": 1000, "refused": 20, "token": "app"}, ["token_refused"]),
        ({"letters": 1}, []),
        ({"stored": 10_000, "letters": 20}, []),
        ({"letters": 40}, ["dead_letters"]),
    ],
)
def test_much_that_is_refused_or_dead_is_a_problem_until_it_ends(watched, traffic, kinds):
    watched.wait(100, stored=1)
    watched.wait(60)
    assert watched.wait(**traffic) == watched.wait(50) == kinds
    assert watched.wait(15) == []
    assert watched.changes() == [(kind, then) for kind in kinds for then in ("warning", "ok")]


def test_a_health_check_on_an_unknown_path_is_no_problem(watched):
    watched.intake.refused_lookups["unknown_path"] += 50
    assert watched.wait(refused=50, code="unknown_path") == []


@pytest.mark.parametrize(("fault", "kind"), [("refused", "refusals"), ("letters", "dead_letters")])
def test_a_seldom_client_is_noticed_if_nothing_gets_through(watched, fault, kind):
    found = [watched.wait(**{fault: 1}) + watched.wait(55) for _ in range(7)]
    assert (found[3], found[-1]) == ([], [kind, kind])
    assert watched.wait(stored=10) == []


def test_misfits_are_a_problem_while_many_come_and_then_a_notice(watched):
    def misfits(count):
        watched.sink.notes = [Note("events", "column_misfits", "n", count, '"x"', watched.now)]

    misfits(1)
    assert watched.wait() == []  # in the backlog of an earlier run
    assert watched.wait(stored=100) == [] and len(watched.status.findings) == 1
    misfits(30)
    assert watched.wait(300) == ["misfits"]
    assert watched.wait(70) == [] and len(watched.status.findings) == 1
    misfits(31)
    assert watched.wait() == []
    watched.now += 3600
    assert watched.wait() == watched.status.findings == []


def test_a_sink_is_not_said_to_refuse_a_stream_that_it_no_longer_gets(watched):
    watched.sink.refused_in_a_row = {"events": 5, "removed": 5}
    assert watched.wait() == ["sink_refusing"]
    assert "stream events" in watched.status.problems[0]


def test_a_sink_has_not_recovered_while_the_same_event_waits(watched):
    watched.sink.oldest_undelivered = watched.now
    for error in "down", None, "down", None:  # each reload forgets it until the next try
        watched.sink.last_error = error
        watched.wait()
    assert watched.changes() == [("sink_failing", "warning")]
    watched.sink.oldest_undelivered = None
    watched.wait()
    assert watched.changes()[1:] == [("sink_failing", "ok")]


def test_a_hung_write_names_its_streams_and_silence_is_no_recovery(watched):
    watched.sink.hang, watched.sink.backlog_events = Hang(20, {"events": 3}), 3
    assert watched.wait(stored=3) == ["sink_stalled"]
    sink = watched.status.sinks["lake"]
    assert (sink.state, sink.stuck_streams["events"].backlog_events) == ("stalled", 3)
    assert "not answered in 20 s for the stream events" in watched.status.problems[0]

    watched.delivery.running = False
    assert watched.wait(stored=7) == ["process_down"]
    sink = watched.status.sinks["lake"]
    assert (sink.state, sink.backlog_events) == ("unknown", 10)
    assert watched.changes() == [("sink_stalled", "warning"), ("process_down", "critical")]
    watched.delivery.running, watched.sink.hang = True, None
    assert watched.wait() == []
    assert sorted(watched.changes()[2:]) == [("process_down", "ok"), ("sink_stalled", "ok")]


def test_the_history_says_when_it_happened(watched):
    watched.wait(60, stored=50)
    watched.sink.backlog_events = 7
    watched.wait(10, refused=100)
    watched.sink.backlog_events = 0
    watched.now += 20  # the machine slept
    watched.wait(600)

    past = watched.monitor.past(3600)
    points = {
        name: dict(zip(past.times, values, strict=True)) for name, values in past.series.items()
    }
    assert {time: rate for time, rate in points["refusals"].items() if rate} == {1065: 20, 1070: 20}
    assert [points["events"][time] for time in (1005, 1065, 1080, 1095)] == [10, 0, None, 0]
    assert [points["reply_p50"][time] for time in (1060, 1065)] == [0.00375, None]
    assert [change.time for change in past.changes] == [1130, 1065, 1000]
    day = watched.monitor.past(86400)
    assert (day.step, day.times[:2], day.series["backlog"][:3]) == (60, [1060, 1120], [0, 7, 0])
    assert watched.monitor.past(10).times == [1685, 1690]


def test_the_history_holds_a_day_in_a_fixed_size(watched):
    watched.wait()
    tracemalloc.start()
    history = History()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    for minute in range(1, 2000):
        watched.status.requests += 60 * minute
        history.add(sample_of(watched.status, 60 * minute))
    _, times, series = history.read(86400, 0)
    assert (series["requests"], times[0]) == (list(range(560, 2000)), 560 * 60)
    assert size < 100 * 1024


def test_each_kind_of_finding_has_an_ending_an_alert_and_a_row_in_the_manual():
    assert changes._ENDINGS.keys() == set(get_args(Kind))
    for file in "deploy/alerts.yaml", "docs/operations.md":
        text = (ROOT / file).read_text()
        assert [kind for kind in get_args(Kind) if kind not in text] == []
