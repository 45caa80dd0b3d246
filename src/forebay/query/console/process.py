"""The query process. It does one job at a time, and is killed to cancel that."""

import contextlib
import gc
import os
import pkgutil
import resource
import sys
import threading
import time
from pathlib import Path

from forebay.config import Settings
from forebay.errors import Failure
from forebay.query.console import limits
from forebay.query.database import plain_sql_errors

_WATCH_SECONDS = 0.02


class QueryProcess:
    def __init__(self) -> None:
        self._first_peak = _peak_bytes()
        self._working = threading.Event()
        threading.Thread(target=self._watch_memory, daemon=True).start()

    @classmethod
    async def start(cls, settings: Settings) -> "QueryProcess":
        with contextlib.suppress(OSError):  # if Linux runs out of memory, it ends this one first
            Path("/proc/self/oom_score_adj").write_text("1000")
        return cls()

    async def run(self, job: str, settings: Settings, *arguments: object) -> tuple[object, bool]:
        """The job's result or Failure, and whether this process has room for another job."""
        self._working.set()
        result = run_job(job, settings, *arguments)
        gc.collect()  # a store that lives on would keep upkeep from removing replaced files
        self._working.clear()
        return result, self._used_bytes() < limits.MEMORY_BYTES / 2

    def _used_bytes(self) -> int:
        return _peak_bytes() - self._first_peak

    def _watch_memory(self) -> None:
        """DuckDB's own limit leaves out much, such as the texts and lists that functions make."""
        while self._working.wait() and self._used_bytes() < limits.MEMORY_BYTES:
            time.sleep(_WATCH_SECONDS)
        os._exit(limits.OUT_OF_MEMORY_EXIT_CODE)


def run_job(job: str, settings: Settings, *arguments: object) -> object:
    """Returns a Failure as a new one, which keeps none of the job's objects alive."""
    try:
        with plain_sql_errors():
            return pkgutil.resolve_name(job)(settings, *arguments)
    except MemoryError:
        return limits.out_of_memory()
    except Failure as failure:
        message = str(failure)
        for sink in settings.sinks.values():
            message = sink.hide_secrets(message)
        return type(failure)(message)


def _peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
