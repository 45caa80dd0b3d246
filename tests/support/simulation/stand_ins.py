"""Puts the world's stand-ins into Forebay's modules, so that it decides everything by its seed."""

import contextlib
import importlib
import logging
import os
import queue
import random
import secrets
import sqlite3
import sys
import threading
import time
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import deltalake

from forebay.bucket import open_spool
from forebay.delivery.worker.crew import Crew
from forebay.lake.stores.base import open_store
from forebay.pool import Pool
from forebay.processes import crash
from forebay.sinks import open_sink
from forebay.spool.database import Database
from forebay.spool.disk import Disk
from support.simulation.delivery import InlinePool, SimulatedCrew, SimulatedPool
from support.simulation.disk import faulty_transactions
from support.simulation.intake import Jobs, threads
from support.simulation.places import DATABASE

IN_MEMORY = "/dev/shm" if os.path.isdir("/dev/shm") else None  # where syncs are free

# Forebay loads these on first use, which is too late.
for module in "forebay.sinks.lake", "forebay.lake.tables.delta", "forebay.lake.upkeep.compact":
    importlib.import_module(module)


@contextlib.contextmanager
def standing_in(world, more=None):
    """`more` has other stand-ins, by package."""
    machine = world.machine

    def open_any_sink(name, settings):
        is_database = settings.sinks[name].url == DATABASE
        return world.places[DATABASE] if is_database else open_sink(name, settings)

    def end_process(error):
        if not isinstance(error, OSError | sqlite3.OperationalError):
            machine.fault = machine.fault or error
        machine.exit()

    def open_database(database, connection, real=Database.__init__):
        real(database, connection)
        if machine.current:
            machine.current.resources.callback(connection.close)

    everywhere = {
        time: machine.clock,
        random: machine.random,
        secrets: SimpleNamespace(
            token_hex=lambda size: machine.random.randbytes(size).hex(),
            randbits=machine.random.getrandbits,
        ),
        Disk: lambda _: world.disk,
        crash: end_process,
    }
    by_package = {
        "forebay.intake.commit": {threading: threads(machine), queue.SimpleQueue: Jobs},
        "forebay.spool": {},
        "forebay.lake.": {Pool: InlinePool},
        "forebay.sinks.lake": {Pool: InlinePool, open_store: lambda url, *_: world.places[url]},
        "forebay.delivery": {
            Pool: partial(SimulatedPool, machine),
            Crew: partial(SimulatedCrew, machine, world.disk, open_any_sink),
            open_sink: open_any_sink,
            open_spool: lambda _: world.disk,
        },
    }
    for package, stand_ins in (more or {}).items():
        by_package[package] = by_package.get(package, {}) | stand_ins
    commit = world.places.faulty_commits(deltalake.DeltaTable.create_write_transaction)
    transaction = faulty_transactions(machine, Database.transaction, world.note_transaction)
    with contextlib.ExitStack() as patches:
        for package, stand_ins in by_package.items():
            _replace(patches, package, everywhere | stand_ins)
        for target, name, stand_in in (
            (os, "_exit", machine.exit),
            (Database, "__init__", open_database),
            (Database, "transaction", transaction),
            (deltalake.DeltaTable, "create_write_transaction", commit),
        ):
            patches.enter_context(mock.patch.object(target, name, stand_in))
        logging.disable()
        patches.callback(logging.disable, logging.NOTSET)
        yield


@cache
def _modules_of(package, _loaded):
    return [module for name, module in sys.modules.items() if name.startswith(package)]


def _replace(patches, package, stand_ins):
    by_id = {id(real): stand_in for real, stand_in in stand_ins.items()}
    for module in _modules_of(package, len(sys.modules)):
        for name, value in list(vars(module).items()):
            if id(value) in by_id:
                patches.callback(setattr, module, name, value)
                setattr(module, name, by_id[id(value)])
