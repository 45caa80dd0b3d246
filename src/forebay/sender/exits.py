"""Has every client flushed before its process ends, and emptied in a forked child."""

import atexit
import multiprocessing.util
import os
import signal
import threading
import weakref
from types import MethodType
from typing import Protocol

_SIGTERM_SECONDS = 5.0  # a loss must be told before SIGKILL, which Docker sends after ten


class _Outbox(Protocol):
    def flush_at_exit(self, most_seconds: float = ...) -> None: ...
    def forget_the_parent(self) -> None: ...


_OUTBOXES: weakref.WeakSet[_Outbox] = weakref.WeakSet()
_others_handler: weakref.ref[MethodType] | None = None


def watch(outbox: _Outbox) -> None:
    _OUTBOXES.add(outbox)
    _take_sigterm()


def _take_sigterm(_: object = None) -> None:
    """Only from a program that it would end with no exit handlers."""
    global _others_handler
    handler = signal.getsignal(signal.SIGTERM)
    if handler is signal.SIG_DFL and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _on_sigterm)
    elif isinstance(handler, MethodType):
        # Uvicorn drops its handler when it has stopped, and then raises the signal again.
        _others_handler = weakref.ref(handler, _take_sigterm)


def _has_sigterm() -> bool:
    return signal.getsignal(signal.SIGTERM) is _on_sigterm


def _on_sigterm(*_: object) -> None:
    if not _has_sigterm():  # a later handler calls the one before it, and decides on the end
        return
    try:
        for outbox in list(_OUTBOXES):
            outbox.flush_at_exit(_SIGTERM_SECONDS)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


@atexit.register
def _flush_all() -> None:
    for outbox in list(_OUTBOXES):
        outbox.flush_at_exit()


def _after_fork() -> None:
    if _has_sigterm():  # until this process sends
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for outbox in _OUTBOXES:
        outbox.forget_the_parent()


def _flush_at_end_of_child(_: object = None) -> None:
    """multiprocessing's children skip atexit, and begin by forgetting their finalizers."""
    multiprocessing.util.Finalize(None, _flush_all, exitpriority=0)


os.register_at_fork(after_in_child=_after_fork)
multiprocessing.util.register_after_fork(_OUTBOXES, _flush_at_end_of_child)
_flush_at_end_of_child()  # this may be one that has already begun
