import asyncio
import dataclasses
import math
import random
from decimal import Decimal
from functools import partial
from itertools import product
from unittest import mock

from msgspec import Raw

from forebay.config import Settings
from forebay.config.streams import Stream
from forebay.intake.events.refusal import Refusal
from forebay.intake.events.submission import Submission
from forebay.intake.rules import inlet
from forebay.intake.rules.function import decode_event, encode_result, takes_context, taking_pairs


class Float(float):
    """As NumPy's is."""


@dataclasses.dataclass
class Score:
    value: float


def test_nan_and_the_infinities_are_stored_as_intake_stores_them():
    event = {"a": math.nan, "b": [(math.inf, -math.inf)], "c": Float("nan"), "d": Score(math.nan)}
    assert encode_result(event | {"e": Decimal("NaN")}, 1000) == [
        b'{"a":"NaN","b":[["Infinity","-Infinity"]],"c":"NaN","d":{"value":"NaN"},"e":"NaN"}'
    ]


def test_values_beside_a_null_keep_their_digits():
    text = b'{"a":null,"b":[1e999,1.10,0.5,%d],"c":"NaN"}' % 2**70
    assert encode_result(decode_event(text), 1000) == [text]
    event = {"a": None, "b": Decimal("1.50"), "c": Raw(b"1.0")}
    assert encode_result(event, 1000) == [b'{"a":null,"b":1.50,"c":1.0}']


def test_the_context_has_only_the_request_fields_that_the_stream_asks_for():
    call = taking_pairs(lambda _, context: context["request"], ["ip", "header:X-App"])
    for meta, ip in ({"_request": {"ip": "::1", "city": "forged"}}, "::1"), ({"_request": 5}, None):
        context = {"meta": meta, "received_at": "2025-07-01T12:00:00Z"}
        assert call([{}, context]) == {"ip": ip, "header_x_app": None}


def test_which_functions_take_the_context():
    class Hook:
        def __call__(self, event, about): ...

    wanting = [lambda e, c: e, lambda e, context=None: e, Hook(), partial(lambda n, e, c: e, 1)]
    as_before = [lambda e: e, lambda e, limit=5: e, lambda *a, **k: a, lambda e, *a: e, dict]
    assert all(map(takes_context, wanting))
    assert not any(map(takes_context, [*as_before, partial(lambda e, n: e, n=1)]))


def test_results_that_are_one_for_one_are_gathered_as_any_others():
    chance, quick = random.Random(1), 0
    for _ in range(300):
        count = chance.randint(1, 3)
        submission = Submission(b"{}" * count, [2] * count, meta="{}", stream="events")
        submission.keys = chance.choice([b"", chance.randbytes(16 * count)])
        submission.metas = chance.choice([None, [f'{{"n":{n}}}' for n in range(count)]])
        choices = [[], "x", "failed", [b"{}", b"{}"], *[[b'{"n":%d}' % 10**n] for n in range(6)]]
        results, failures = chance.choices(choices, k=count), {}
        gathered = inlet._gather(submission, list(range(count)), results, failures)
        if replaced := inlet._one_for_one(submission, results):
            assert (replaced, {}) == (gathered, failures)
            quick += 1
    assert quick > 50


def test_a_single_event_is_stored_as_by_the_general_steps(monkeypatch):
    monkeypatch.setattr(inlet, "MAX_GROWTH_BYTES", 10)
    full, late = Refusal("spool_full", "full"), Refusal("transform_timeout", "late")
    results = [[[]], ["x"], [[b'{"n":1}']], [[b"{}", b"{}"]], [[b'{"n":123456789}']], late]

    async def outcome(result, fields, refusal, is_quick):
        rules = inlet.Rules(Settings(streams={"events": Stream(transform="a:b")}), "events")
        rules.transformer.submit = lambda events, size, done: (asked(events, size), done(result))
        if not is_quick:
            rules._lone_rule = None
        asked, commit, waiter = mock.Mock(), mock.Mock(), mock.Mock(accepted=0, dead_letters=0)
        commit.add.side_effect = refusal
        rules.add(commit, Submission(b"{}", [2], stream="events", **fields), waiter)
        stored = [(call.args[0], [*call.args[2:]]) for call in commit.add.mock_calls]
        told = [str(call) for call in waiter.settle.mock_calls]
        return asked.mock_calls, stored, told, waiter.accepted, waiter.dead_letters

    others = [{}, {"keys": b"k" * 16, "meta": "{}"}, {"metas": ['{"a":1}']}]
    for case in product(results, others, [None, full]):
        assert asyncio.run(outcome(*case, True)) == asyncio.run(outcome(*case, False))
