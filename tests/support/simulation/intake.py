"""Clients, and intake processes that are a real group commit and writer each."""

import json
from dataclasses import dataclass, field
from queue import Empty
from types import SimpleNamespace

from xxhash import xxh3_128_digest

from forebay.intake.commit import GroupCommit
from forebay.intake.events.refusal import Refusal
from forebay.intake.events.submission import Submission
from forebay.reports import IntakeReport
from support.simulation.places import REFUSED_PADDING, meta_of

STREAMS = ("events", "logs", "segment")


@dataclass
class Request:
    stream: str
    events: dict  # by their unique `key`
    has_ids: bool
    tries: list = field(default_factory=list)

    def submission(self):
        events = [json.dumps(event).encode() for event in self.events.values()]
        keys = b"".join(map(xxh3_128_digest, events)) if self.has_ids else b""
        data, meta = b"".join(events), meta_of(next(iter(self.events)))
        return Submission(data, list(map(len, events)), meta=meta, keys=keys, stream=self.stream)

    @property
    def acknowledged(self):
        """The first try that was answered with 200, if any."""
        stored = (attempt for attempt in self.tries if attempt.is_acknowledged)
        return min(stored, key=lambda attempt: attempt.ended_at, default=None)

    @property
    def tries_that_may_count(self):
        return [t for t in self.tries if t.refusal in (None, "outcome_unknown")]


class Try:
    """The group commit's waiter."""

    def __init__(self, machine):
        self._machine = machine
        self.began_at = machine.note("request")
        self.ended_at = self.refusal = self.true_time = None

    @property
    def is_acknowledged(self):
        return bool(self.ended_at and not self.refusal)

    def settle(self, refusal):
        assert not self.ended_at, "a request was answered twice"
        if self._machine.current.alive:
            self.ended_at, self.refusal = self._machine.note("reply"), refusal and refusal.code
            self.true_time = self._machine.clock.true_time()
            self._machine.totals[f"replies {self.refusal or 'ok'}"] += 1


class Clients:
    def __init__(self, machine):
        self.requests = []
        self.resends = []  # they go before any other request
        self._machine = machine

    def resend_the_refused(self):
        for request in (request for request in self.requests if request.has_ids):
            if any(len(event["padding"]) == REFUSED_PADDING for event in request.events.values()):
                self.resends.append(request)

    def next_request(self):
        if self.resends:
            return self.resends.pop()
        random, name = self._machine.random, len(self.requests)
        if (retriable := [r for r in self.requests[-12:] if r.has_ids]) and random.random() < 0.2:
            return random.choice(retriable)
        # The padding's length also chooses the folder, where a stream is partitioned.
        sizes = random.choices([1, 2, REFUSED_PADDING, 200], [4, 2, 1, 3], k=random.randint(1, 3))
        events = [{"key": f"{name}/{n}", "padding": "x" * size} for n, size in enumerate(sizes)]
        [stream] = random.choices(STREAMS, [8, 3, 1])
        self.requests.append(Request(stream, {e["key"]: e for e in events}, random.random() < 0.3))
        return self.requests[-1]


class Jobs(list):
    """In place of the group commit's queues. Its thread returns when it has no job."""

    put = list.append

    def get(self, timeout=None):
        if timeout is not None and not self:
            raise Empty
        return self.pop(0) if self else None


def threads(machine):
    """In place of the `threading` module."""

    def thread(target, **_):
        machine.current.thread = target
        return SimpleNamespace(start=lambda: None)

    return SimpleNamespace(Thread=thread)


class Intake:
    def __init__(self, machine, disk, clients, limit_bytes, writers):
        self.process = machine.spawn()
        self._machine = machine
        self._clients = clients
        self._tries = []
        self._closing = None
        self.process.loop.call_soon(self._start, disk.open_lane(limit_bytes, writers))
        self.process.run_loop(1)

    def _start(self, writer):
        self._commit = GroupCommit(writer, IntakeReport())

    @property
    def is_idle(self):
        return not self.process.alive or all(attempt.ended_at for attempt in self._tries)

    def send(self):
        if self.process.alive and not self._closing:
            for _ in range(self._machine.random.choice([1, 1, 1, 3])):
                self.process.loop.call_soon(self._take_request)
            self.run()

    def run(self):
        """The thread may stay behind, as if its disk were slow."""
        if self.process.alive:
            if not self._closing:
                self.process.loop.call_soon(self._commit.tick)
            self.process.run_loop(3)
            if self._machine.chance(0.85):
                self.process.act("spool", self.process.thread)
                self.process.run_loop(2)

    def close(self):
        """Returns whether it has ended. Call it until then."""
        if self.process.alive and not self._closing:
            self.process.run_loop(1)
            self._closing = self.process.loop.create_task(self._commit.close())
        self._machine.clock.elapsed += 0.01
        self.run()
        if self.process.alive and self._closing.done():
            self._closing.result()
            assert self.is_idle, "a request got no answer"
            self.process.alive = False
        return not self.process.alive

    def _take_request(self):
        """One request may hold events of several streams."""
        attempt = Try(self._machine)
        requests = [self._clients.next_request() for _ in range(1 + self._machine.chance(0.1))]
        for request in requests:
            request.tries.append(attempt)
        self._tries.append(attempt)
        first, *more = (request.submission() for request in requests)
        try:
            self._commit.add(first, attempt, more)
        except Refusal as refusal:
            attempt.settle(refusal)
