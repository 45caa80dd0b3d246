"""One stream's schema, transform and redaction, in that order."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from forebay.config import Settings
from forebay.config.streams import DEAD_LETTERS, reach
from forebay.config.values import MIB
from forebay.errors import BadSettings, import_extra
from forebay.intake import offload
from forebay.intake.commit import GroupCommit
from forebay.intake.events.checks import split_events
from forebay.intake.events.dead_letters import derived_key, key_at, submit_letters
from forebay.intake.events.refusal import Refusal, too_large
from forebay.intake.events.submission import Submission, Waiter
from forebay.intake.rules.context import paired
from forebay.intake.rules.drops import CountingDrops
from forebay.intake.rules.function import Result
from forebay.intake.rules.redact import redacted
from forebay.intake.rules.transformer import Transformer
from forebay.rows.dead_letters import DeadLetter, Stage
from forebay.rows.redact import Redactor

if TYPE_CHECKING:
    from forebay.intake.rules.schema import Schema

MAX_GROWTH_BYTES = 64 * MIB  # a transform may multiply events
_EVENT_BYTES = 128  # what a waiting event weighs besides its text
_NO_LETTERS = Submission(b"", [])


T = TypeVar("T")
Failures = dict[int, tuple[Stage, str]]  # by the event's index
_Outcome = tuple[Submission, Submission, int]  # events, dead letters, and how many were dropped


class Ruled(Struct, gc=False):
    passed: Submission
    letters: dict[int, DeadLetter]  # by the index of the event that failed
    dropped: int = 0  # by the transform


class Rules:
    def __init__(self, settings: Settings, name: str) -> None:
        stream = settings.streams[name]
        if name == DEAD_LETTERS:
            raise BadSettings("it takes no rules: each dead letter follows its own stream's redact")
        self.redactor = Redactor(stream.redact) if stream.redact else None
        self.transformer = None if stream.transform is None else Transformer(settings, name)
        self.transformers = [self.transformer] if self.transformer else []
        # Then a replayed or routed event may have lost values that the schema would check.
        self._meets_redacted = bool(stream.hidden) or any(
            other.routes and other.hidden and name in reach(settings.streams, start)
            for start, other in settings.streams.items()
        )
        self._schema: Schema | None = None
        if stream.schema is not None:
            module = import_extra("forebay.intake.rules.schema", "schema", "a schema")
            path = Path(settings.folder, Path(stream.schema).expanduser())
            hiding = Redactor(stream.hidden) if stream.hidden else None
            self._schema = module.Schema(path, hiding, settings.files)
        self._lone_rule = None if self._schema or self.redactor else self.transformer

    def add(
        self,
        commit: GroupCommit,
        submission: Submission,
        waiter: Waiter,
        more: Iterable[Submission] = (),
    ) -> None:
        """With `commit` bound, an Inlet."""
        is_single = len(submission.lengths) == 1 and not (more or submission.tombstones)
        if is_single and (transformer := self._lone_rule) and not transformer.takes_context:
            weight = len(submission.data) + len(submission.meta or "") + _EVENT_BYTES
            store = partial(self._store_single, commit, submission, waiter)
            transformer.submit([submission.data], weight, store)
        else:
            done = partial(_store, commit, submission, waiter, more)
            self.run(submission, partial(self._outcome, submission), done, is_fresh=True)

    def _store_single(
        self,
        commit: GroupCommit,
        submission: Submission,
        waiter: Waiter,
        results: list[Result] | Refusal,
    ) -> None:
        """One event that becomes one is usual, and the steps of `run` would cost more than it."""
        made = results[0] if isinstance(results, list) else None
        if isinstance(made, list) and len(made) == 1 and len(made[0]) <= MAX_GROWTH_BYTES:
            waiter.accepted = 1
            try:
                commit.add(replace(submission, data=made[0], lengths=[len(made[0])]), waiter)
            except Refusal as refusal:
                waiter.settle(refusal)
        else:
            done = partial(_store, commit, submission, waiter, ())
            self._transformed(submission, partial(self._outcome, submission), done, {}, results)

    def _outcome(self, submission: Submission, ruled: Ruled) -> _Outcome:
        letters = letters_of(submission, ruled, self.redactor) if ruled.letters else _NO_LETTERS
        return ruled.passed, letters, ruled.dropped

    def redact(self, submission: Submission) -> Submission:
        return redacted(self.redactor, submission)

    def run(
        self,
        submission: Submission,
        finish: Callable[[Ruled], T],
        done: Callable[[T | Refusal], None],
        is_fresh: bool,
    ) -> None:
        """All but the transform may be long work, and so may `finish`.

        Events that are not fresh have been through some stream's redaction before.
        """
        size = len(submission.data) + len(submission.meta or "")
        check = self._schema_failures
        if not (transformer := self.transformer):
            offload.run(
                lambda: finish(self._rule(submission, check(submission, is_fresh))), size, done
            )
            return

        transformed = partial(self._transformed, submission, finish, done)

        def checked(failures: Failures | Refusal) -> None:
            if isinstance(failures, Refusal):
                done(failures)
                return
            valid = events = submission.texts()
            if left_out := submission.tombstones.union(failures):
                valid = [event for index, event in enumerate(events) if index not in left_out]
            if not valid:
                transformed(failures, [])
                return
            weight = size + _EVENT_BYTES * len(events)
            try:
                if transformer.takes_context:
                    indexes = [index for index in range(len(events)) if index not in left_out]
                    valid = paired(submission, indexes, valid)
                    weight += sum(map(len, valid))
                transformer.submit(valid, weight, partial(transformed, failures))
            except Refusal as refusal:
                done(refusal)

        if self._schema:
            offload.run(partial(check, submission, is_fresh), size, checked)
        else:
            checked({})

    def _transformed(
        self,
        submission: Submission,
        finish: Callable[[Ruled], T],
        done: Callable[[T | Refusal], None],
        failures: Failures,
        results: list[Result] | Refusal,
    ) -> None:
        if isinstance(results, Refusal):
            done(results)
            return
        made = 0
        for result in results:
            if isinstance(result, list):
                for event in result:
                    made += len(event)
        if made - len(submission.data) > MAX_GROWTH_BYTES:
            done(too_large("what the transform added to the events", MAX_GROWTH_BYTES))
            return
        size = max(len(submission.data) + len(submission.meta or ""), made)
        offload.run(lambda: finish(self._rule(submission, failures, results)), size, done)

    def _schema_failures(self, submission: Submission, is_fresh: bool) -> Failures:
        if not self._schema:
            return {}
        events, lenient = split_events(submission.data), self._meets_redacted and not is_fresh
        found = self._schema.failures(events, lenient)
        return {i: ("schema", reason) for i, reason in found if i not in submission.tombstones}

    def _rule(
        self, submission: Submission, failures: Failures, results: list[Result] | None = None
    ) -> Ruled:
        """`results` are the transform's, for the events that have not failed."""
        if results is None and not failures:
            return Ruled(self.redact(submission), {})
        if results and (replaced := _one_for_one(submission, results)):
            return Ruled(self.redact(replaced), {})
        events, failures = split_events(submission.data), dict(failures)
        indexes = [index for index in range(len(events)) if index not in failures]
        if results is None:
            results = [[bytes(events[index])] for index in indexes]
        elif tombstones := submission.tombstones:
            made = iter(results)
            results = [[bytes(events[i])] if i in tombstones else next(made) for i in indexes]
        passed = _gather(submission, indexes, results, failures)
        letters = {}
        for index, (stage, reason) in sorted(failures.items()):
            event = self.redactor.redact(events[index]) if self.redactor else events[index]
            letters[index] = DeadLetter(passed.stream, reason, stage, event=event)
        return Ruled(self.redact(passed), letters, results.count([]))


def letters_of(submission: Submission, ruled: Ruled, redactor: Redactor | None) -> Submission:
    keyed = ((key_at(submission, index), letter) for index, letter in ruled.letters.items())
    origin = replace(ruled.passed, data=b"", keys=submission.keys)
    if metas := submission.metas_at(ruled.letters):
        origin = redacted(redactor, replace(origin, metas=metas))
    return submit_letters(origin, keyed)


def _store(
    commit: GroupCommit,
    submission: Submission,
    waiter: Waiter,
    more: Iterable[Submission],
    outcome: _Outcome | Refusal,
) -> None:
    if isinstance(outcome, Refusal):
        waiter.settle(outcome)
        return
    passed, letters, dropped = outcome
    failed = len(letters.lengths)
    waiter.accepted = len(submission.lengths) - failed
    waiter.dead_letters += failed
    told = CountingDrops(waiter, commit, {passed.stream: dropped}) if dropped else waiter
    if failed or more or not passed.lengths:
        store_all(commit, [passed, letters, *more], told)
        return
    try:
        commit.add(passed, told)
    except Refusal as refusal:
        waiter.settle(refusal)


def store_all(commit: GroupCommit, parts: list[Submission], waiter: Waiter) -> None:
    """All or none of them. Any may be empty."""
    try:
        if parts := [part for part in parts if part.lengths]:
            commit.add(parts[0], waiter, parts[1:])
        else:
            waiter.settle(None)
    except Refusal as refusal:
        waiter.settle(refusal)


def _one_for_one(submission: Submission, results: list[Result]) -> Submission | None:
    """What `_gather` would return, if each event has become exactly one."""
    events = [result[0] for result in results if len(result) == 1 and isinstance(result, list)]
    if len(events) < len(submission.lengths):
        return None
    return replace(submission, data=b"".join(events), lengths=list(map(len, events)))


def _gather(
    submission: Submission, indexes: list[int], results: list[Result], failures: Failures
) -> Submission:
    """The events that those at `indexes` became. Adds the ones that failed to `failures`."""
    events: list[bytes] = []
    keys: list[bytes] = []
    origins: list[int] = []
    for index, result in zip(indexes, results, strict=True):
        if isinstance(result, str):
            failures[index] = "transform", result
            continue
        events += result
        origins += [index] * len(result)
        if submission.keys and result:
            # The first keeps the key. Shared with the others, it would make them its duplicates.
            keys.append(key := key_at(submission, index))
            keys += [derived_key(key, b"%d" % place) for place in range(1, len(result))]
    lengths = list(map(len, events))
    passed = replace(submission, data=b"".join(events), lengths=lengths, keys=b"".join(keys))
    tombstones = submission.tombstones and submission.tombstones_at(origins)
    return replace(passed, metas=submission.metas_at(origins), tombstones=tombstones)
