"""Requests that differ in `meta` share a group, and each event keeps its own."""

import asyncio
import json
import random
import threading
import time

import pytest

from forebay.delivery import rows
from forebay.delivery.resends import resends
from forebay.intake.commit import GroupCommit
from forebay.intake.events.submission import Submission, store
from forebay.reports import IntakeReport
from forebay.spool.reader import read_pieces
from support.lanes import Lanes, key
from support.wire import in_a_loop


def request(meta, numbers):
    texts = [json.dumps({"n": number, "meta": meta}).encode() for number in numbers]
    keys = b"".join(map(key, numbers))
    return Submission(b"".join(texts), [*map(len, texts)], meta=meta, keys=keys, stream="events")


async def spool(lanes, requests):
    """Returns the groups that they became."""
    commit = GroupCommit(lanes.writers[0], IntakeReport())
    assert not any(await asyncio.gather(*(store(commit.add, one) for one in requests)))
    await commit.close()
    [name] = lanes.disk.names()
    file = lanes.disk.open(name)
    pieces = list(read_pieces(file, name, 0, file.size()))
    file.close()
    return [group for piece in pieces for group in piece.frame.groups]


@pytest.mark.parametrize("table_bytes", [500, 10**6])
@in_a_loop
async def test_each_row_and_each_resend_has_its_own_requests_meta(
    tmp_path, monkeypatch, table_bytes
):
    monkeypatch.setattr(rows, "TABLE_BYTES", table_bytes)
    lanes, chance, requests, sent = Lanes(tmp_path), random.Random(table_bytes), [], set()
    for device in range(100):
        meta = chance.choice([None, "", '{"a":\n1}', f'{{"device":"é{device}"}}', "x" * 90])
        numbers = [chance.randrange(1000) for _ in range(chance.choice([1, 1, 3, 20]))]
        requests.append(request(meta, numbers))
        sent |= set(numbers)
    groups = await spool(lanes, requests)
    assert len(groups) == 2
    for group in groups:
        assert group.row_bytes == sum(part.row_bytes for part in group.by_meta())

    found = lanes.rows()
    events = [json.loads(row["data"]) for row in found]
    assert sorted(event["n"] for event in events) == sorted(sent)
    assert [(row["id"], row["meta"]) for row in found] == [
        (key(event["n"]).hex(), event["meta"]) for event in events
    ]

    spans = lanes.ledger.cuts.spans(0, lanes.ledger.cuts.last())
    again = list(resends(lanes.disk, spans, {key(number): ["out"] for number in sent}))
    assert len(again) == len(sent)
    assert all((one.meta, one.metas) == (json.loads(one.data)["meta"], None) for one in again)


@in_a_loop
async def test_the_loop_stops_waiting_for_a_slow_write_and_still_hears_of_it(tmp_path, monkeypatch):
    writer, go_on, chance = Lanes(tmp_path).writers[0], threading.Event(), random.Random(1)

    def write_slowly(payloads):
        go_on.wait()
        time.sleep(chance.uniform(0, 0.007))  # to either side of the longest wait
        return len(payloads)

    monkeypatch.setattr(writer, "commit", write_slowly)
    commit = GroupCommit(writer, IntakeReport())
    stalled = asyncio.create_task(store(commit.add, request(None, [0])))
    async with asyncio.timeout(60):
        while not commit._writing_since or commit._is_awaiting:
            await asyncio.sleep(0)
        go_on.set()
        assert await stalled is None
        for number in range(100):
            assert await store(commit.add, request(None, [number])) is None
    await commit.close()


@in_a_loop
async def test_one_long_meta_among_short_ones_makes_no_large_table(tmp_path):
    lanes = Lanes(tmp_path)
    await spool(lanes, [request("x" * 50_000, range(500)), request("y", range(500, 20_000))])
    sizes = [table.nbytes for _, table in lanes.tables()]
    assert sum(sizes) > 25_000_000
    assert max(sizes) < 3 * rows.TABLE_BYTES
