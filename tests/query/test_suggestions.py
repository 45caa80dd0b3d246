import json
import subprocess
import sys
import threading
import tomllib

import pytest
from fsspec.spec import AbstractBufferedFile

from forebay.lake.catalog import find_tables
from forebay.query.sampling import sample
from support.collector import FOREBAY, environment, forebay
from support.lakes import query, table_of, write


def test_suggestions_can_be_pasted(tmp_path):
    events = [
        {"n": n, "cpu": n / 2 if n else 1, "ts": "2025-07-01T00:00:00Z", "app": {"v.x": "1"}}
        | {"id": 1, "N": 2, "tags": [], "note": "text" if n else 5, "\x1b[2J": 1, "é\x9b": True}
        | ({"rare": True} if n == 3 else {"rare": None})
        for n in range(4)
    ]
    write(tmp_path / "forebay-data/lake", table_of(events[:2]))
    write(tmp_path / "forebay-data/lake", table_of(events[2:]), format="ndjson")
    printed = forebay("columns", cwd=tmp_path).stdout
    assert tomllib.loads(printed)["streams"]["events"]["columns"] == {
        "n": "int64",
        "cpu": "float64",
        "ts": "timestamp",
        r"app.v\.x": "string",
        "note": "string",
        "é\x9b": "bool",
        "rare": "bool",
    }
    lines = {line.lstrip("# ").split()[0]: line for line in printed.splitlines()}
    assert lines["note"].endswith("100%; mixed: string 75%, int64 25%")
    assert lines["rare"].endswith("# 25%") and "built-in" in lines["id"]
    assert printed.replace("\n", "").isprintable()
    (tmp_path / "forebay.toml").write_text(printed)
    assert query('SELECT sum(n) AS n, min("app.v\\.x") AS v FROM events', cwd=tmp_path) == [
        {"n": 6, "v": "1"}
    ]
    empty = forebay("columns", "logs", cwd=tmp_path)
    assert empty.returncode == 1 and "has no events" in empty.stderr


def test_only_names_that_the_sinks_take_are_suggested(tmp_path):
    write(tmp_path / "lake", table_of([{"xmin": 1, "order": "1751371200", "at": "2025-07-01"}]))
    (tmp_path / "forebay.toml").write_text('to = ["lake", "postgresql://127.0.0.1:1/never"]')
    printed = forebay("columns", cwd=tmp_path).stdout
    columns = tomllib.loads(printed)["streams"]["events"]["columns"]
    assert columns == {"order": "string", "at": "timestamp"} and "system column" in printed


@pytest.mark.parametrize("format", ["parquet", "ndjson-zstd"])
def test_large_events_are_not_held_in_memory(tmp_path, format):
    event = json.dumps({"n": 1, "text": "x" * 7_000_000, "list": [{}] * 100_000})
    write(tmp_path, *[table_of([event])] * 50, format=format)
    # A child's peak starts at its parent's size, so a small process must come between.
    measure = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
    command = [sys.executable, "-c", measure, *FOREBAY, "columns", "--lake", "."]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment(), text=True)
    assert "From 50 events" in printed and 'text = "string"' in printed
    assert int(printed.split()[-1]) * (1 if sys.platform == "darwin" else 1024) < 300 * 2**20


def test_a_sample_is_read_by_no_thread_that_could_outlive_python(tmp_path, monkeypatch):
    write(tmp_path, table_of([{"n": 1}]))
    read, readers = AbstractBufferedFile.read, set()

    def note_the_reader(*arguments):
        readers.add(threading.get_ident())
        return read(*arguments)

    monkeypatch.setattr(AbstractBufferedFile, "read", note_the_reader)
    [table] = (table for table in find_tables(str(tmp_path)) if table.name == "events")
    assert len(list(sample(table, 10))) == 1 and readers == {threading.get_ident()}
