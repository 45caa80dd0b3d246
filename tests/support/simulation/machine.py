"""Processes, the clock and chance.

One thread plays all processes. Each operation of a stand-in passes through `Machine.point`, where
the process may die or others may run, and asks `Machine.fails` whether it goes wrong.
"""

import asyncio
import contextlib
import random
from collections import Counter


class Killed(BaseException):
    """Unwinds a dead process. Its cleanup code dies too, at the next operation."""


class Clock:
    """In place of the `time` module. Each look at it takes a millisecond."""

    def __init__(self):
        self.elapsed = 1000.0
        self.error = 0  # how far the collector's clock is ahead of the true time
        self.changes = []

    def change(self, seconds):
        self.error += seconds
        self.changes.append(seconds)

    def true_time(self):
        return 1_750_000_000 + self.elapsed

    def monotonic(self):
        self.elapsed += 0.001
        return self.elapsed

    def sleep(self, seconds):
        self.elapsed += seconds

    def time(self):
        self.monotonic()
        return self.true_time() + self.error

    def time_ns(self):
        return int(self.time() * 10**6) * 1000


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, clock):
        super().__init__()
        self.time = lambda: clock.elapsed

    def turn(self):
        """Runs what is ready, even in the middle of another loop's turn."""
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(None)
        try:
            self.call_soon(self.stop)
            self.run_forever()
        finally:
            asyncio._set_running_loop(outer)


class Process:
    def __init__(self, machine):
        self.alive = True
        self.frailty = 0  # its chance to be killed at each operation, besides the machine's
        self.reads_slowly = False  # whether its reads of a lake are operations too
        self.resources = contextlib.ExitStack()  # closed some time after its death
        self._machine = machine
        self._busy = set()  # its threads that are in the middle of a turn
        self._loop = None

    def act(self, thread, action):
        """Runs `action`, unless the process is dead or that thread is busy."""
        if not self.alive or thread in self._busy:
            return
        machine, outer = self._machine, self._machine.current
        machine.current = self
        self._busy.add(thread)
        try:
            action()
        except Killed:
            pass
        except Exception as error:  # not for the process that this turn interrupts to catch
            machine.fault = machine.fault or error
        finally:
            self._busy.remove(thread)
            machine.current = outer

    @property
    def loop(self):
        if not self._loop:
            self._loop = _Loop(self._machine.clock)
            self._loop.set_exception_handler(self._note_error)
            self.resources.callback(self._close_loop)
        return self._loop

    def run_loop(self, turns):
        def run():
            for _ in range(turns):
                if self.alive:
                    self.loop.turn()

        self.act("loop", run)

    def _note_error(self, _, context):
        if self.alive:
            error = context.get("exception") or AssertionError(context["message"])
            self._machine.fault = self._machine.fault or error

    def _close_loop(self):
        for task in asyncio.all_tasks(self._loop):
            with contextlib.suppress(Killed, RuntimeError):
                task.get_coro().close()
        self._loop.close()


class Machine:
    def __init__(self, seed, crashes=None):
        """`crashes` maps the numbers of operations to "kill" or "cut", in place of all faults."""
        self.random = random.Random(seed)
        self.clock = Clock()
        self.totals = Counter()
        self.operations = []
        self.current = None  # the process whose code runs
        self.fault = None  # an error that no process should have met
        self.interrupt = self.cut_power = None  # the world's
        self._crashes = crashes or {}
        self._processes = []
        self._depth = 0
        choose = self.random.choice if crashes is None else min
        self._failure_rate = choose([0, 0.01, 0.06])
        self._crash_rate = choose([0, 0.001, 0.006])
        self._switch_rate = choose([0, 0.02, 0.06])

    @property
    def moment(self):
        """Orders what happens, whatever the clock says."""
        return len(self.operations)

    @property
    def deaths(self):
        return self.totals["kills"] + self.totals["power cuts"]

    def note(self, operation):
        self.operations.append(operation)
        return self.moment

    def chance(self, probability):
        return self.random.random() < probability

    def calm(self):
        self._failure_rate = self._crash_rate = self._switch_rate = 0

    @contextlib.contextmanager
    def looking_on(self):
        """For a judge, whose reads nothing interrupts."""
        outer, self.current = self.current, None
        try:
            yield
        finally:
            self.current = outer

    def spawn(self):
        self._processes.append(Process(self))
        return self._processes[-1]

    def exit(self, _code=None):
        self.current.alive = False
        raise Killed

    def kill_all(self):
        for process in self._processes:
            process.alive = False

    def reap(self):
        """Call it between turns."""
        for process in [process for process in self._processes if not process.alive]:
            self._processes.remove(process)
            self.current = process
            process.resources.close()
        self.current = None

    def point(self, operation, slowness=1):
        """The slower an operation, the more happens meanwhile."""
        process = self.current
        if process.alive:
            self._disturb(process, operation, slowness)
        if not process.alive:
            raise Killed

    def fails(self, rarity=1):
        failed = self.chance(self._failure_rate / rarity)
        self.totals["failed operations"] += failed
        return failed

    def _disturb(self, process, operation, slowness):
        crash = self._crashes.get(self.moment)
        self.note(operation)
        if self.chance(self._crash_rate * slowness):
            crash = self.random.choice(["kill", "cut"])
        elif self._crash_rate and process.frailty and self.chance(process.frailty):
            crash = "kill"
        if crash == "kill":
            self.totals["kills"] += 1
            process.alive = False
        elif crash == "cut":
            self.totals["power cuts"] += 1
            self.kill_all()
            self.cut_power()
        elif self._depth < 2 and self.chance(self._switch_rate * slowness):
            self._depth += 1
            self.interrupt()
            self._depth -= 1
