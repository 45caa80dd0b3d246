"""Runs the console's readings of the lake in processes of their own, within limits."""

import asyncio
import contextlib
import os
import signal
import time
from typing import Any

from aiohttp import web

from forebay.admin.lag import lagging_sinks
from forebay.admin.routes import Context, Denied
from forebay.errors import Failure
from forebay.processes import ChildGone, Process
from forebay.query.console import limits

_FLUSH_SECONDS = 5
_LOOK_SECONDS = 0.1


class LakeReader:
    def __init__(self, context: Context, at_once: int = 1) -> None:
        context.on_close(self.close)
        self._collector = context.collector
        self._most_jobs = at_once + limits.WAITING
        self._turns = asyncio.Semaphore(at_once)
        self._jobs: set[asyncio.Task[Any]] = set()
        self._idle: dict[Process, asyncio.TimerHandle] = {}

    async def flush(self) -> list[str]:
        """Has the collector deliver what it holds. Returns warnings of what is still missing."""
        self._check_room()  # or the refusal would come only after the flush
        began = time.time()
        try:
            flushing = self._collector.delivery.call("flush", _FLUSH_SECONDS)
            return lagging_sinks(await asyncio.wait_for(flushing, _FLUSH_SECONDS + 1), began)
        except (Failure, TimeoutError):
            return ["delivery does not answer, so the newest events may be missing"]

    async def call(self, request: web.BaseRequest, job: str, *arguments: object) -> Any:
        """Calls `job`, a "module:function", with the settings and `arguments`.

        It is stopped if the request's client hangs up.
        """
        self._check_room()
        self._jobs.add(task := asyncio.create_task(self._run(job, arguments)))
        task.add_done_callback(self._jobs.discard)
        try:
            while not task.done() and request.transport and not request.transport.is_closing():
                await asyncio.wait([task], timeout=_LOOK_SECONDS)
        finally:
            task.cancel()
        if not task.done() or task.cancelled():
            raise Failure("the query was cancelled")
        try:
            return task.result()
        except limits.BadQuery as error:
            raise Denied(400, "bad_query", str(error)) from None

    async def close(self) -> None:
        for task in self._jobs:
            task.cancel()
        ending = [*self._jobs, *map(_end, self._idle)]
        await asyncio.gather(*ending, return_exceptions=True)

    def _check_room(self) -> None:
        if len(self._jobs) >= self._most_jobs:
            message = f"{self._most_jobs} queries are running or waiting, which is the limit"
            raise Denied(503, "overloaded", message)

    async def _run(self, job: str, arguments: tuple[object, ...]) -> Any:
        async with self._turns:
            process, is_reusable = self._take_process(), False
            try:
                call = process.call("run", job, self._collector.settings, *arguments)
                result, is_reusable = await asyncio.wait_for(call, limits.SECONDS)
            except TimeoutError:
                raise limits.past_limit(f"the query ran for {limits.SECONDS} seconds") from None
            except ChildGone:
                if process.how_it_ended.endswith(f"code {limits.OUT_OF_MEMORY_EXIT_CODE}"):
                    raise limits.out_of_memory() from None
                raise
            finally:
                if is_reusable:
                    self._keep(process)
                else:
                    await _end(process)
        if isinstance(result, Failure):
            raise result
        return result

    def _take_process(self) -> Process:
        while self._idle:
            process, timer = self._idle.popitem()
            timer.cancel()
            if not process.ended.is_set():
                return process
        return Process("forebay.query.console", "query", self._collector.settings)

    def _keep(self, process: Process) -> None:
        def retire() -> None:
            del self._idle[process]
            _signal_end(process)

        self._idle[process] = asyncio.get_running_loop().call_later(limits.IDLE_SECONDS, retire)


async def _end(process: Process) -> None:
    _signal_end(process)
    await process.ended.wait()


def _signal_end(process: Process) -> None:
    """`Process.kill` would block the loop, and at low priority even an end can take seconds."""
    if not process.ended.is_set():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
