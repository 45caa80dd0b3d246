"""A steady stream shares its syncs, and clients that wait for each reply lose next to no time."""

import pytest

from forebay.intake import commit_pace
from forebay.intake.commit_pace import Pace


class Loop:
    """Takes the place of the `time` module."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr(commit_pace, "time", self)
        self.now = self.paused = 0.0
        self._pace = Pace()

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.paused += seconds

    def frame(self, ready, rate=0, clients=10**6):
        """Returns how many requests it gathered, and how long the first one waited."""
        opened, requests = self.now, ready
        while self._pace.gathers(requests, opened):
            self.now += 0.00001
            requests = min(clients, ready + int(rate * (self.now - opened)))
        self._pace.begin_frame()
        return requests, self.now - opened


def test_a_steady_stream_shares_a_sync_within_the_limit(monkeypatch):
    loop = Loop(monkeypatch)
    for _ in range(100):
        requests, seconds = loop.frame(4, rate=16_000)
        assert requests > 30
        assert seconds < 0.003


@pytest.mark.parametrize(("clients", "most_pauses"), [(1, 0), (8, 12), (64, 0)])
def test_clients_that_wait_for_their_replies_meet_few_pauses(monkeypatch, clients, most_pauses):
    loop = Loop(monkeypatch)
    for _ in range(1000):
        loop.frame(clients)
    assert loop.paused <= most_pauses * commit_pace.PAUSE_SECONDS + 1e-9


def test_so_do_those_that_are_slow_to_send_again(monkeypatch):
    loop = Loop(monkeypatch)
    for _ in range(1000):
        loop.frame(50, rate=40_000, clients=80)
    assert loop.paused < 0.025


def test_pauses_come_back_with_a_steady_stream_and_outlast_a_hiccup(monkeypatch):
    loop = Loop(monkeypatch)
    for _ in range(1000):
        loop.frame(8)
    assert [loop.frame(4, rate=16_000)[0] for _ in range(270)][-1] > 30
    loop.frame(4)
    assert loop.frame(4, rate=16_000)[0] > 30
