"""One run: turns that chance picks, then calm until all is delivered, then the verdict."""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

from forebay.spool.ledger import Ledger
from support.simulation.damage import Damage
from support.simulation.disk import ROOMY_BYTES, SimulatedDisk
from support.simulation.intake import STREAMS, Clients
from support.simulation.machine import Machine
from support.simulation.marks import Marks
from support.simulation.places import DATABASE, Places
from support.simulation.promise import Promise
from support.simulation.routes import Routes
from support.simulation.settings import LAKES, TUNING, Operator
from support.simulation.stand_ins import IN_MEMORY, standing_in
from support.simulation.supervisor import Supervisor
from support.simulation.upkeep import compact_a_stream

TURNS = 50
DELTA_EVERY = 5  # seeds, as a commit takes as long as dozens of other operations
UPKEEP_EVERY = 7
_ROUNDS = 200
_MISCOUNTED = """
    SELECT count(*) FROM cursors c WHERE sink NOT NULL AND events !=
        (SELECT total(events) FROM tallies WHERE stream = c.stream AND cut > planned)
"""


def simulate(seed, turns=TURNS, crashes=None):
    """Returns the machine once the promise has held. `crashes` is as for a Machine."""
    with tempfile.TemporaryDirectory(dir=IN_MEMORY) as folder:
        world = World(Machine(seed, crashes), Path(folder), delta=seed % DELTA_EVERY == 0)
        world.has_upkeep = seed % UPKEEP_EVERY == 3 and crashes is None
        try:
            with standing_in(world), contextlib.closing(world):
                world.run(turns)
        except Exception as error:
            error.add_note(f"seed {seed}, {turns} turns, crashes {crashes}")
            raise
    return world.machine


class World:
    def __init__(self, machine, folder, delta):
        (spool := folder / "spool").mkdir()
        self.machine = machine
        self.disk = SimulatedDisk(machine)
        self.places = Places(machine, folder)
        self.clients = Clients(machine)
        self.operator = Operator(machine, str(spool), delta)
        self.supervisor = Supervisor(self)
        self.damage = Damage(machine, self.disk, spool)
        self.routes = Routes(machine)
        self.marks = Marks(self)
        self.promise = Promise(self)
        self.has_upkeep = False
        self._tuning = contextlib.ExitStack()
        machine.interrupt, machine.cut_power = self._interrupt, self.disk.cut_power
        # Each run has only some kinds of trouble, or the common ones would hide the rare.
        rare = [self._hang, self._fill_disk, self._set_clock, self._break_place]
        rare += [self.damage.strike, self._repair_the_database]
        common = [machine.kill_all, self._stop, self._reload, self._reload]
        self._changes = [self._flush, *(c for c in rare + common if machine.chance(0.5))]

    def run(self, turns):
        if self.machine.chance(0.2):  # for so long that delivery trims segments around it
            self.places[LAKES[0]].failing = {"logs"}
        actions = [self._send, self._step, self._work, self._pass_time, self._change]
        for _ in range(turns):
            self._turn(self.machine.random.choices(actions, [2.5, 3.5, 3.5, 0.6, 2])[0])
            if self.has_upkeep and self.machine.chance(0.08):
                self._turn(lambda: compact_a_stream(self))
        self._settle()
        self.promise.verify()

    def close(self):
        self.machine.kill_all()
        self.machine.reap()
        self._tuning.close()

    def tune(self):
        """Each start may be of another release."""
        self._tuning.close()
        for name, value in TUNING.items():
            if self.machine.chance(0.3):
                self._tuning.enter_context(mock.patch(name, value))

    def note_transaction(self, name, database):
        if name == "hand_over":
            self.operator.keep(self.supervisor.settings)
            self.routes.take(self.supervisor.settings)
            # Here, and not only by its loss at the end, so that a failure names its cause.
            assert not database.value(_MISCOUNTED), "a backlog is miscounted"
        elif name == "replace_segment":
            self.machine.totals["trimmed segments"] += 1
        elif name == "retire":
            self.marks.has_retired = True
            self.machine.totals["retirements"] += 1
        elif name == "rejoin" and self.marks.has_retired:
            self.marks.collector = Ledger(database).identity().id

    def _turn(self, action):
        self.machine.reap()
        self.supervisor.turn()
        if self.supervisor.running:
            action()
        self.marks.ask()
        if self.machine.fault:
            raise self.machine.fault

    def _interrupt(self):
        """What else happens while an operation is under way."""
        random = self.machine.random
        self.machine.clock.elapsed += random.choices([0, 3, 12, 70], [12, 3, 1, 1])[0]
        if self.supervisor.running and self.supervisor.delivery:
            for _ in range(random.choice([1, 1, 4])):
                random.choices([self._send, self._step, self._work], [1, 2, 2])[0]()
            with self.machine.looking_on():
                self.marks.ask()

    # Turns

    def _intakes(self):
        return [intake for intake in self.supervisor.intakes if intake]

    def _send(self):
        if intakes := self._intakes():
            self.machine.random.choice(intakes).send()

    def _step(self):
        if intakes := self._intakes():
            self.machine.random.choice(intakes).run()
        self.supervisor.delivery.step()

    def _work(self):
        for _ in range(self.machine.random.choice([1, 3])):
            self.supervisor.delivery.work()

    def _pass_time(self):
        self.machine.clock.elapsed += self.machine.random.choices([3, 70, 3600], [5, 3, 1])[0]
        self.places.finish_late_request()

    def _change(self):
        self.machine.random.choice(self._changes)()

    # Changes

    def _flush(self):
        self.supervisor.begin(self.supervisor.flush())

    def _reload(self):
        self.supervisor.begin(self.supervisor.reload())

    def _stop(self):
        self.supervisor.begin(self.supervisor.stop())

    def _hang(self):
        self.supervisor.delivery.hang(self.machine.random.choice([0, 0.4]))

    def _fill_disk(self):
        self.disk.capacity = self.machine.random.choice([ROOMY_BYTES, ROOMY_BYTES, 0, 4000])

    def _set_clock(self):
        self.machine.clock.change(self.machine.random.choice([-4000, -100, -100, -5, 100, 4000]))

    def _repair_the_database(self):
        self.places[DATABASE].drop_constraint()
        self.clients.resend_the_refused()

    def _break_place(self):
        random = self.machine.random
        place = self.places[random.choice([s.url for s in self.supervisor.settings.sinks.values()])]
        place.failing = set() if place.failing else {random.choice(["", "", *STREAMS[:2]])}

    # The end

    def _settle(self):
        """Delivery must finish by itself, first around any stream that is still stuck."""
        self.machine.calm()
        self.operator.rest()
        self.disk.capacity = ROOMY_BYTES
        for place in self.places.values():
            place.failing.discard("")
        if stuck := {stream for place in self.places.values() for stream in place.failing}:
            self._rounds(until=lambda: self._has_delivered(but=stuck))
            self.promise.expect_delivered(but=stuck)
            self.machine.totals["ends with a stuck stream"] += 1
        for place in self.places.values():
            place.failing.clear()
        if any(sink.url == DATABASE for sink in self.supervisor.settings.sinks.values()):
            self._rounds(until=self._has_delivered)
            self._repair_the_database()
            self._rounds(until=lambda: not self.clients.resends)
        deaths = None
        while deaths != (deaths := self.machine.deaths):  # only those that a test placed
            self._rounds(until=self._has_delivered)
            self.promise.expect_delivered()
            self._stop()
            self._rounds(until=lambda: not self.supervisor.task)
        while self.places.finish_late_request():
            self.marks.ask()

    def _rounds(self, until):
        for number in range(_ROUNDS):
            self.machine.clock.elapsed += 0 if number < 5 else 4
            self._turn(self._round)
            if until():
                return
        raise AssertionError(f"delivery never finished: {self._report()}")

    def _round(self):
        delivery = self.supervisor.delivery
        delivery.hang(0)
        if self.clients.resends:
            self._send()
        for intake in self._intakes():
            intake.run()
        delivery.step()
        while delivery.work():
            pass

    def _report(self):
        delivery = self.supervisor.delivery
        return delivery and delivery.report()

    def _has_delivered(self, but=()):
        supervisor = self.supervisor
        if not supervisor.running or (supervisor.task and not but) or supervisor.is_stopping:
            return False
        return all(i.is_idle for i in self._intakes()) and supervisor.delivery.has_delivered(but)
