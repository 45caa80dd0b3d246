"""A ledger that is saved to a bucket and mounted again."""

import os

import pytest
from msgspec.structs import replace

from forebay.bucket import logs, snapshot
from forebay.bucket.cache import Cache
from forebay.bucket.lane import BucketLane, Ownership
from forebay.bucket.mount import Mount, mount_abandoned, mount_own
from forebay.bucket.mounted import MountedSpool
from forebay.bucket.states import read_heads, read_state
from forebay.config import load_settings
from forebay.errors import BadSettings
from forebay.spool.base import Disowned
from forebay.spool.cursors import Begun
from forebay.spool.cuts import Cut, SegmentState, Span, Tally
from forebay.spool.handover import hand_over
from support.simulation.bucket.store import URL, SimulatedBucket
from support.simulation.delivery import InlinePool
from support.simulation.machine import Machine


@pytest.fixture
def settings():
    given = {"spool": URL, "to": ["/dev/null/lake"]}
    return replace(load_settings(given, os.devnull), spool_owner="first")


@pytest.fixture
def bucket():
    return SimulatedBucket(Machine(0))


def rows_of(ledger):
    """Of every table, so one that a later version adds must be saved too."""
    names = ledger.db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    return {name: sorted(ledger.db.execute(f"SELECT * FROM {name}"), key=repr) for (name,) in names}


def test_a_save_costs_what_is_new_and_a_taker_gets_every_row(bucket, settings, monkeypatch):
    monkeypatch.setattr(snapshot, "PAGE_BYTES", page := 8192)
    mount, _ = mount_own(bucket, settings, "")
    hand_over(settings, mount)
    costs = []
    for number in range(1, 41):
        with mount.db.transaction("test"):
            for start in range(number * 100, number * 100 + 100, 2):
                tallies = {stream: Tally(1, 9, 10**6 - start) for stream in ("events", "logs")}
                cut = Cut([Span("log", start, start + 2)], tallies)
                mount.record_cuts([cut], {"log": SegmentState(start + 2)})
            mount.keys.append(keys := os.urandom(16 * 500), window=10_000)
            mount.import_keys.append(os.urandom(16 * 10), window=10_000)
            mount.keys.note_refused("#1", keys[: 16 * 50])
            mount.keys.take_refused([keys[:16]])
        if number == 30:  # one stream gets on, and leaves its rows behind in pages
            begun = Begun("plan", 1, {"events": Tally(1000, 9000, 1)})
            mount.cursors.begin("lake", begun, 1000, b"{}")
            mount.cursors.finish("lake", "plan", ["events"])
        before = dict(bucket.objects)
        mount.save()
        costs.append(sum(len(v[0]) for path, v in bucket.objects.items() if before.get(path) != v))
        bucket.remove(mount.snapshots.dropped_pages())
    stored = sum(len(body) for body, _ in bucket.objects.values())
    assert max(costs) < 9 * page and 30 * page < stored < 50 * page

    taker = Mount(bucket, replace(settings, spool_owner="second"), read_state(bucket, mount.name))
    assert rows_of(taker) == rows_of(mount)
    assert rows_of(mount).keys() == {*snapshot._SMALL, *snapshot._LARGE, "refused"}
    mount.promise(1)
    with pytest.raises(Disowned):
        mount.save()


def test_a_writer_begins_no_log_in_a_ledger_that_another_has_taken(bucket, settings, tmp_path):
    mount, _ = mount_own(bucket, settings, "")
    cache = Cache(replace(settings, spool=str(tmp_path)))
    lane = BucketLane(bucket, cache, Ownership(bucket, "first"), 1)
    lane.open_log().close()
    Mount(bucket, replace(settings, spool_owner="second"), read_state(bucket, mount.name))
    with pytest.raises(Disowned):
        lane.open_log()


def test_a_drain_skips_no_backlog_at_a_place_where_another_sink_began_later(bucket):
    def to(*sinks):
        return replace(load_settings({"spool": URL, "to": sinks}, os.devnull), spool_owner="one")

    mount, _ = mount_own(bucket, first := to("a=/dev/null/first", "b=/dev/null/down"), "")
    hand_over(first, mount)
    tallies = {"events": Tally(1, 9, 1)}
    mount.record_cuts([Cut([Span("log", 0, 2)], tallies)], {"log": SegmentState(2)})
    mount.cursors.begin("a", Begun("plan", 1, tallies), 1, b"{}")
    mount.cursors.finish("a", "plan", ["events"])
    hand_over(to("a=/dev/null/rescued", "b=/dev/null/down"), mount)
    mount.save()
    revision = read_state(bucket, mount.name).head.revision
    with pytest.raises(BadSettings, match="1 events for the sink b"):
        mount_abandoned(bucket, to("b=/dev/null/rescued"), mount.name, revision)


def test_a_late_seal_at_a_trimmed_start_lets_no_sweep_delete_the_rest(bucket):
    for offset in 0, 3, 6:
        bucket.create(logs.object_path("a", offset), b"abc")
    logs.trim(bucket, "a", [(0, 3)])
    logs.seal(bucket, "a", 0)  # by a former owner, which has just woken
    logs.sweep_all(bucket)
    assert logs.all_frames(bucket) == {("a", 3), ("a", 6)}


def test_a_stuck_event_keeps_only_the_frames_of_its_cut(bucket, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(MountedSpool, "objects", bucket)
    monkeypatch.setattr(logs, "_DELETES_AT_ONCE", 2)
    mount, _ = mount_own(bucket, settings, "")
    hand_over(settings, mount)
    spool = MountedSpool(replace(settings, spool=str(tmp_path)), mount)
    for offset in range(10):
        bucket.create(logs.object_path("a", offset), b"x")
        if offset < 9:
            tallies = {"logs" if offset in (1, 5) else "events": Tally(1, 1, 1)}
            cut = Cut([Span("a", offset, offset + 1)], tallies)
            mount.record_cuts([cut], {"a": SegmentState(offset + 1)})
    mount.cursors.begin("lake", Begun("plan", 1, {"events": Tally(7, 7, 1)}), 9, b"{}")
    mount.cursors.finish("lake", "plan", ["events"])
    for in_use, kept in ([Span("a", 3, 4)], [1, 3, 5, 9]), ([], [1, 5, 9]):
        spool.look_soon()
        spool.keep(in_use, InlinePool(), lambda: None)
        assert list(logs.sizes_from(bucket, "a", 0)) == kept


@pytest.mark.parametrize(
    "given",
    [
        *(
            {"spool": url}
            for url in ("s3://", "ftp://a/b", "s3://key:SECRET@a", "az://a/b?sig=SECRET")
        ),
        {"spool": "s3://a/spool", "to": ["s3://a/spool/events"]},
        {"commit_interval": "0s"},
        {"takeover_after": "0.1s"},
    ],
)
def test_bad_settings_are_refused(given):
    with pytest.raises(BadSettings) as refusal:
        load_settings(given, os.devnull)
    assert "SECRET" not in str(refusal.value)


def test_a_start_goes_on_with_a_free_ledger_only_if_it_has_its_sinks(bucket, settings):
    first, _ = mount_own(bucket, settings, "")
    hand_over(settings, first)
    other_sink = load_settings({"spool": URL, "to": ["/dev/null/other"]}, os.devnull)

    def name_for(settings, owner, former=""):
        return mount_own(bucket, replace(settings, spool_owner=owner), former)[0].name

    assert name_for(settings, "beside it") != first.name
    assert name_for(other_sink, "elsewhere", former="first") != first.name
    assert name_for(settings, "after a kill", former="first") == first.name


def test_a_new_ledger_names_its_sinks_before_a_writer_can_find_it(bucket, settings, monkeypatch):
    monkeypatch.setattr(Mount, "__init__", lambda *_: None)  # as if it were paused there
    mount_own(bucket, settings, "")
    [head] = read_heads(bucket).values()
    assert head.owner == "first" and head.sinks["lake"].location == "/dev/null/lake"


def test_a_stray_file_among_the_ledgers_stops_no_start(bucket, settings):
    bucket.put("state/.DS_Store", b"Bud1")
    mount, _ = mount_own(bucket, settings, "")
    assert list(read_heads(bucket)) == [mount.name]
