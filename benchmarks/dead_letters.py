"""The CPU time of the console's list of dead letters, with few reasons and with no two alike."""

import argparse
import json
import tempfile
import time

import harness  # noqa: F401 (it puts the tests' helpers on the path)

from forebay.config.load import load_settings
from forebay.query.console import dead_letters
from forebay.spool.cuts import Waiting
from support.lakes import table_of, write

FILE_LETTERS = 50_000


def fill(lake, letters, reasons):
    for start in range(0, letters, FILE_LETTERS):
        rows = [
            {"stream": "events", "reason": f"total: {n % reasons} is too small", "stage": "schema"}
            | {"event": {"user": n, "text": "x" * 150}}
            for n in range(start, min(start + FILE_LETTERS, letters))
        ]
        write(lake, table_of(rows), stream="dead_letters")


def measure(folder, letters, reasons):
    fill(f"{folder}/lake", letters, reasons)
    settings = load_settings({"spool": f"{folder}/spool", "to": [f"{folder}/lake"]})

    def timed(job, *arguments):
        began = time.process_time()
        found = json.loads(job(settings, Waiting(0, []), None, *arguments))
        print(f"  {job.__name__:8}{time.process_time() - began:.2f} s")
        return found

    print(f"{letters:,} dead letters, {reasons:,} reasons")
    found = timed(dead_letters.groups)
    assert found["count"] == letters
    page = timed(dead_letters.page, found["groups"][0]["id"], None)
    timed(dead_letters.letter, page["letters"][0]["id"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--letters", type=int, default=1_000_000)
    letters = parser.parse_args().letters
    for reasons in (5, letters):
        with tempfile.TemporaryDirectory() as folder:
            measure(folder, letters, reasons)
