"""The sequencer drops an event if and only if its key is in the ledger's window."""

import random
import shutil
import sqlite3

import pyarrow as pa
import pytest

from forebay.delivery.dedupe import key_index, window
from forebay.delivery.dedupe.key_index import KeyIndex
from forebay.spool.disk import SegmentFile
from support.lanes import Lanes, group


@pytest.fixture
def lanes(tmp_path):
    return Lanes(tmp_path / "spool")


def offer(lanes, keys):
    """Returns the keys of the events that get through."""
    keys = list(keys)
    lanes.write(group([{"key": key} for key in keys], keys))
    return [event["key"] for event in lanes.deliver()]


def test_the_first_copy_wins_within_a_group_and_across_frames_and_lanes(lanes):
    lanes.write(group([{"n": 1}, {"n": 2}, {"n": 3}], [7, 8, 7]), lane=1)
    lanes.write([group([{"n": 4}]), group([{"n": 5}, {"n": 6}], [8, 9], source="app")])
    lanes.write(group([{"n": 7}, {"n": 8}], [9, 10]), lane=1)
    assert [event["n"] for event in lanes.deliver()] == [1, 2, 4, 6, 8]
    assert lanes.sequencer.duplicates == 3


def test_events_without_a_key_are_never_dropped(lanes):
    assert offer(lanes, [None, 1, None, 1]) == [None, 1, None]
    assert offer(lanes, [None, 1, None]) == [None, None]
    assert offer(lanes, [None, None]) == [None, None]


def test_a_replay_is_dropped_like_any_other_event(lanes):
    replay = group([{"n": 1}], [1], sinks=["lake"], ids=["old-1"])
    lanes.write(replay, replay)
    assert [row["id"] for row in lanes.rows()] == ["old-1"]


def test_nothing_but_duplicates_makes_no_cut(lanes):
    offer(lanes, range(10))
    lanes.write(group([{}] * 10, range(10)))
    lanes.cut()
    assert lanes.ledger.cuts.last() == 1
    assert lanes.ledger.cuts.spent_segments() == lanes.disk.names() != []


def test_the_window_is_exactly_the_last_ids(tmp_path):
    lanes = Lanes(tmp_path, id_window=1000)
    for start in range(0, 5000, 625):
        offer(lanes, range(start, start + 625))
    assert offer(lanes, range(3999, 5000)) == [3999]
    assert len(lanes.ledger.keys.positions()) < 2000


def test_the_index_grows_with_the_ids(lanes):
    for start in range(0, 60_000, 1500):
        assert len(offer(lanes, range(start, start + 1500))) == 1500
    assert offer(lanes, range(60_001)) == [60_000]


def test_a_changed_window_keeps_what_the_ledger_has(tmp_path):
    lanes = Lanes(tmp_path, id_window=500)
    offer(lanes, range(500))
    lanes.sequencer.close()
    lanes.restart(id_window=100_000)
    assert offer(lanes, range(600)) == list(range(500, 600))
    lanes.sequencer.close()
    lanes.restart(id_window=10)
    assert offer(lanes, range(589, 600)) == [589]


def test_a_failed_write_marks_nothing_as_seen(lanes):
    offer(lanes, [1])
    lanes.write(group([{"n": 1}, {"n": 2}], [1, 2]))
    with sqlite3.connect(lanes.folder / "ledger.sqlite") as db:
        db.execute(
            "CREATE TRIGGER full BEFORE INSERT ON segments BEGIN SELECT RAISE(FAIL, 'full'); END"
        )
        with pytest.raises(sqlite3.Error, match="full"):
            lanes.cut()
        db.execute("DROP TRIGGER full")
    db.close()
    assert lanes.deliver() == [{"n": 2}]
    assert lanes.sequencer.duplicates == 1


def test_a_write_that_fails_but_lasts_marks_its_keys_as_seen(lanes, monkeypatch):
    def record_and_fail(*arguments, record=lanes.ledger.record_cuts):
        record(*arguments)
        lanes.ledger.db.execute("COMMIT")
        raise sqlite3.OperationalError("disk I/O error")

    lanes.write(group([{"key": 1}], [1]))
    with monkeypatch.context() as patch, pytest.raises(sqlite3.OperationalError):
        patch.setattr(lanes.ledger, "record_cuts", record_and_fail)
        lanes.cut()
    assert offer(lanes, [1, 2]) == [1, 2]


def test_keys_whose_hashes_collide_are_told_apart(lanes, monkeypatch):
    def same_hash(self, keys):
        return [pa.array([1] * (len(keys) // 16), kind) for kind in (pa.uint32(), pa.uint16())]

    monkeypatch.setattr(KeyIndex, "_hash", same_hash)
    offer(lanes, range(0, 40, 2))
    assert offer(lanes, range(40)) == list(range(1, 40, 2))


def test_the_index_starts_over_before_its_numbers_run_out(tmp_path, monkeypatch):
    monkeypatch.setattr(key_index, "_MAX_NUMBER", 1000)
    lanes = Lanes(tmp_path, id_window=300)
    offer(lanes, range(200))
    for start in range(200, 3000, 200):
        assert offer(lanes, range(start - 200, start + 200)) == list(range(start, start + 200))


def test_a_retry_cannot_overtake_a_first_copy_that_the_round_just_missed(lanes, monkeypatch):
    lanes.write(group([{"n": 0}]))
    [old] = lanes.disk.names()
    retry_lane = lanes.writers[1]
    retry_lane.commit([retry_lane.encode([group([{"n": 1}])])])
    opened = lanes.disk.open

    def open_after_both_copies(segment):
        if segment == old:
            lanes.write(group([{"copy": "first"}], [1]))
            retry_lane.commit([retry_lane.encode([group([{"copy": "second"}], [1])])])
        return opened(segment)

    with monkeypatch.context() as patch:
        patch.setattr(lanes.disk, "open", open_after_both_copies)
        patch.setattr(SegmentFile, "published", SegmentFile.size)  # as if another process wrote
        assert lanes.sequencer.advance()
    retry_lane.close_segment()
    assert lanes.deliver() == [{"n": 0}, {"n": 1}, {"copy": "first"}]


class TestCache:
    @pytest.fixture(autouse=True)
    def small_steps(self, monkeypatch):
        """So that a rebuilding shows as more than one step."""
        monkeypatch.setattr(window, "_STEP_KEYS", 100)

    @pytest.fixture
    def stopped(self, lanes):
        offer(lanes, range(1000))
        lanes.cut()
        lanes.sequencer.close()
        return lanes

    def test_there_is_none_while_no_event_has_a_key(self, lanes):
        lanes.write(group([{}]))
        lanes.deliver()
        lanes.sequencer.close()
        assert not (lanes.folder / "ids.cache").exists()

    def test_a_clean_stop_spares_the_rebuilding(self, stopped):
        assert (stopped.folder / "ids.cache").stat().st_mode & 0o777 == 0o600
        stopped.restart()
        assert stopped.sequencer.advance()
        assert offer(stopped, range(1001)) == [1000]

    def test_one_from_an_earlier_stop_is_brought_up_to_date(self, stopped):
        stopped.restart()
        offer(stopped, range(1000, 1050))
        stopped.restart()
        assert stopped.sequencer.advance()
        assert offer(stopped, range(1051)) == [1050]

    @pytest.mark.parametrize(
        "damage",
        [
            lambda cache: b"",
            lambda cache: cache[: len(cache) // 2],
            lambda cache: cache[:500] + bytes(5000) + cache[5500:],
            lambda cache: cache.replace(b'"start":0', b'"start":1'),
            lambda cache: b"\xff" * len(cache),
        ],
    )
    def test_a_damaged_one_is_rebuilt_in_steps(self, stopped, damage):
        cache = stopped.folder / "ids.cache"
        cache.write_bytes(damage(cache.read_bytes()))
        stopped.restart()
        assert not stopped.sequencer.advance()
        assert offer(stopped, range(1001)) == [1000]

    @pytest.mark.parametrize("count", [500, 1000, 1500])
    def test_that_of_another_ledger_is_ignored(self, stopped, tmp_path, count):
        other = Lanes(tmp_path / "other")
        offer(other, range(5000, 5000 + count))
        shutil.copy(stopped.folder / "ids.cache", other.folder)
        other.restart()
        assert offer(other, [*range(1000), *range(5000, 5000 + count)]) == list(range(1000))

    def test_so_is_that_of_one_that_ends_with_the_same_key(self, stopped, tmp_path):
        other, keys = Lanes(tmp_path / "other"), [*range(5000, 5999), 999]
        offer(other, keys)
        shutil.copy(stopped.folder / "ids.cache", other.folder)
        other.restart()
        assert offer(other, keys) == []

    def test_one_that_cannot_be_saved_does_not_fail_the_stop(self, lanes, caplog):
        (lanes.folder / "ids.cache").mkdir()
        offer(lanes, [1])
        lanes.cut()
        lanes.sequencer.close()
        assert "cannot save" in caplog.text
        lanes.restart()
        assert offer(lanes, [1, 2]) == [2]


@pytest.mark.parametrize("seed", range(8))
def test_it_agrees_with_a_list_through_stops_and_crashes(tmp_path, seed):
    chance = random.Random(seed)
    size = [1, 2, 7, 249, 250, 251, 1000, 20_000][seed]
    lanes = Lanes(tmp_path, id_window=size, flush_size=2000)
    remembered = []
    for _ in range(40):
        seen, expected = set(remembered[-size:]), []
        for _ in range(chance.randrange(4)):
            choices = [None, *range(2 * size + 5)]
            keys = chance.choices(choices, k=chance.choice([1, 3, 300]))
            events = [{"n": chance.random()} for _ in keys]
            lanes.write(group(events, keys), lane=chance.randrange(2))
            for key, event in zip(keys, events, strict=True):
                if key not in seen:
                    expected.append(event["n"])
                    if key is not None:
                        seen.add(key)
                        remembered.append(key)
        assert sorted(event["n"] for event in lanes.deliver()) == sorted(expected)
        if chance.random() < 0.3:
            if chance.random() < 0.5:
                lanes.sequencer.close()
            lanes.restart(id_window=size, flush_size=2000)


def test_imports_have_a_window_of_their_own_and_ids_are_looked_for_in_both(tmp_path):
    def keyed(keys, **options):
        return group([{"key": key} for key in keys], keys, **options)

    lanes = Lanes(tmp_path, id_window=500)
    lanes.write(keyed([1]), keyed([1, 2, None], imported=True), keyed([2, 3]))
    assert [event["key"] for event in lanes.deliver()] == [1, 2, None, 3]
    lanes.write(keyed(range(10, 2000), imported=True))
    assert len(lanes.deliver()) == 1990
    lanes.restart(id_window=500)
    assert offer(lanes, [1, 2, 3, 1999]) == [2]
