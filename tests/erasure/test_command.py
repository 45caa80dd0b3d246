"""`forebay erase` beside real collectors."""

import json
import os
import pty

from forebay.admin.client import flush_collector
from support.admin import admin, key, metrics
from support.collector import forebay
from support.lakes import rows
from support.servers import wait_until

LAKES = {"parquet": "", "ndjson": "", "ndjson-zstd": "bare = true", "delta": "", "iceberg": ""}
STREAM = """
[streams.events]
partition_by = ["user"]
columns = { user = "string", mail = "string", n = "int64" }
schema = "schema.json"
"""
ALL = "FROM events ORDER BY data"


def erase(folder, *arguments, code=0, **options):
    done = forebay("erase", "--spool", "forebay-data/spool", *arguments, cwd=folder, **options)
    assert done.returncode == code and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr


def send(collector, *events, flush=True):
    body = "\n".join(e if isinstance(e, str) else json.dumps(e) for e in events).encode()
    reply = collector.post("/events", body, {"Content-Type": "application/x-ndjson"})
    assert reply.status == 200, reply.body
    if flush:
        assert flush_collector(str(collector.spool))


def test_a_subject_goes_from_everywhere_and_stays_gone(serve, tmp_path, postgres, nats, holding):
    (tmp_path / "schema.json").write_text('{"properties": {"bad": {"type": "null"}}}')
    database, subject = postgres.new_database(), nats.new_subject()
    sinks = [f'[sinks.{f}]\nurl = "lakes/{f}"\nformat = "{f}"\n{more}' for f, more in LAKES.items()]
    sinks += f'[sinks.db]\nurl = "{database}"', f'[sinks.feed]\nurl = "{nats.url(subject)}"'
    config = "\n".join(['id_secret = "long"\nflush_interval = "1h"\nprocesses = 1', STREAM, *sinks])
    collector = serve(config=config)
    lakes = [tmp_path / "lakes" / format for format in LAKES]
    others = (
        '{ "user": "bob", "n": 1.0, "mail": "bob@x.org" }',
        {"user": "zelda", "mail": "z@x.org"},
    )
    send(collector, *others, {"user": "zeld4", "n": "zeld4"}, {"user": "zeld4", "bad": "zeld4"})
    send(collector, '{"user":"zeld4","user":"bob"}', {"user": "bob", "bad": 1})
    send(collector, r'{"user":"z\u0065ld4"}', flush=False)
    wait_until(lambda: nats.count(subject) == 5, "the broker, which waits for no flush")
    assert "zeld4" in admin(collector, "/status", key(collector)).body.decode()
    assert all(holding(lake, "zeld4") for lake in lakes)
    before = [[row for row in rows(lake, ALL) if "zeld4" not in row[5]] for lake in lakes]
    in_database = [row for row in postgres.rows(database) if "zeld4" not in str(row)]

    said = erase(tmp_path, "--where", "user=zeld4", "--yes")
    assert "zeld4" not in said + admin(collector, "/status", key(collector)).body.decode()
    assert f"{lakes[3]}/events: removed 1 event\n" in said
    assert f"{lakes[0]}/dead_letters: removed 1 event\n" in said
    assert f"{nats.url(subject)}: the broker keeps" in said and "dead tuples" in said
    assert holding(tmp_path / "lakes", "zeld4") == holding(collector.spool, "zeld4") == []
    assert [rows(lake, ALL) for lake in lakes] == before
    assert len(rows(lakes[0], "FROM dead_letters")) == 1
    assert postgres.rows(database) == in_database

    published = nats.count(subject)
    send(
        collector, {"user": "zeld4"}, {"user": "zeld4", "bad": 1}, {"user": "cy", "mail": "c@x.org"}
    )
    assert holding(tmp_path / "lakes", "zeld4") == []
    assert nats.count(subject) == published + 1
    assert len(postgres.rows(database)) == len(in_database) + 1
    counted = metrics(collector)
    assert counted["forebay_sink_notes_total{kind=erased,sink=feed}"] == 1
    assert counted["forebay_sink_delivered_events_total{sink=feed}"] == published + 1

    send(collector, {"user": "dee", "mail": "d@x.org"}, {"user": "zeld4"}, flush=False)
    collector.kill()
    assert holding(collector.spool, "@x.org")
    erase(tmp_path, "--field", "mail", "--yes")
    for value in "@x.org", "zeld4":
        assert holding(tmp_path / "lakes", value) == holding(collector.spool, value) == []
    mails = "SELECT user, mail, data->>'mail' FROM events WHERE mail NOTNULL ORDER BY 1"
    expected = [(user, "[redacted]", "[redacted]") for user in ("bob", "cy", "dee", "zelda")]
    assert [rows(lake, mails) for lake in lakes] == [expected] * len(lakes)
    stored = postgres.query(database, mails.replace("user", '"user"'))
    assert [tuple(row.values()) for row in stored] == expected


def test_a_stopped_collector_with_flags_a_backlog_and_damage(serve, tmp_path, holding):
    collector = serve("--to", "lake", "--format", "ndjson", "--processes", 1)
    send(collector, {"user": "zeld4"}, {"user": "bob"})
    send(collector, {"user": "zeld4"}, {"user": "cy"}, flush=False)
    send(collector, {"user": "eve"}, {"user": "zeld4"}, {"user": "zeld4", "n": 1}, flush=False)
    collector.kill()
    [segment] = collector.spool.glob("segments/*")
    os.truncate(segment, segment.stat().st_size - 12)
    (collector.spool / "upkeep").mkdir(exist_ok=True)
    (collector.spool / "upkeep/scratch").write_text("zeld4")
    (tmp_path / "lake/.staging/.left.tmp").write_text("zeld4")
    where = "--where", "user=zeld4"

    def contents():
        return {
            p: p.read_bytes() for p in tmp_path.rglob("*.*") if p.suffix in (".seg", ".gz", ".json")
        }

    untouched = contents()
    assert "no terminal" in erase(tmp_path, *where, code=2, input="y\n")
    assert "lake/events: would remove 1 event\n" in erase(tmp_path, *where, "--dry-run")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\ny\n")
    assert "cannot be undone" in erase(tmp_path, *where, code=1, stdin=terminal)
    assert contents() == untouched

    said = erase(tmp_path, *where, stdin=terminal)
    os.close(keyboard), os.close(terminal)
    assert "id_secret" in said
    assert holding(tmp_path, "zeld4") == []
    assert holding(collector.spool / "damaged", '{"user": "eve"}')
    assert rows(tmp_path / "lake", "SELECT data->>'user' FROM events ORDER BY 1") == [
        ("bob",),
        ("cy",),
    ]
    assert not list(tmp_path.rglob("*.parquet"))

    [line] = erase(tmp_path, "--list", *where).splitlines()
    assert "remove the events of 1 value of user" in line
    erase(tmp_path, "--lift", line.split()[0])
    assert "No such erasure" in erase(tmp_path, "--list")
