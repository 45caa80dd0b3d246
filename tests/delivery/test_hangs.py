import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from forebay.delivery import hangs
from forebay.reports import Hang
from forebay.spool.cuts import Tally


def test_a_call_hangs_once_it_is_silent_for_long_or_outlasts_the_others_by_far(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(hangs, "time", clock)
    now, watch, backlog = 100, hangs.Hangs(), {"a": Tally(events=4), "b": Tally(events=1)}
    began, may_end = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        watch.watch(pool.submit(lambda: (began.set(), may_end.wait(30))), ["a"], 20 * 2**20)
        watch.watch(pool.submit(list), ["b"])
        began.wait(30)
        found = []
        for now, progress in (124, 0), (126, 0), (130, 1), (240, 2), (250, 3):  # noqa: B007
            found.append(watch.look(progress, backlog))
        may_end.set()
    assert found == [None, Hang(26, {"a": 4}), None, None, Hang(150, {"a": 4})]
    assert watch.look(3, backlog) is None
