"""Jobs for the console's query process."""

import os
import resource
import threading

from forebay.query.console import limits


def pid(settings):
    return os.getpid()


def never_end(settings):
    threading.Event().wait()


def outgrow_memory(settings):
    limits.MEMORY_BYTES = 2**24
    enough, held = 2 * _peak(), []  # a process starts with its parent's peak
    while _peak() < enough:
        held.append(b"x" * 2**22)
    never_end(settings)


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
