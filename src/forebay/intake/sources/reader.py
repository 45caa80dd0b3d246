"""One source's loop: fetch, store, and only then acknowledge.

Whatever goes wrong, the answer is the same: let go of the broker, which keeps all that was not
acknowledged, and start again. The keys make a second delivery harmless.
"""

import asyncio
import contextlib
import logging
import time
from functools import partial

from msgspec import Raw
from msgspec.structs import replace

from forebay.config import Settings
from forebay.config.streams import reach
from forebay.config.values import MIB
from forebay.errors import Failure
from forebay.intake.commit import GroupCommit
from forebay.intake.events.dead_letters import submit_letters
from forebay.intake.events.identity import IdFields, fill_keys, stream_ids
from forebay.intake.events.refusal import TOO_LARGE, Refusal
from forebay.intake.events.submission import Inlet, Submission, store
from forebay.intake.rules.inlet import Rules
from forebay.intake.rules.routes import Routes
from forebay.intake.rules.transformer import CRASHED, TIMED_OUT
from forebay.intake.sources import subscribe
from forebay.intake.sources.base import Messages
from forebay.intake.sources.messages import parse_messages
from forebay.intake.sources.privacy import Privacy
from forebay.reports import IntakeReport
from forebay.rows.dead_letters import DeadLetter

log = logging.getLogger(__name__)

MAX_MESSAGES = 4000  # in one fetch
_FIRST_TRANSFORMED = 32  # until the transform's pace is known
_HOLD_SECONDS = 20.0  # refused messages are kept no longer: the broker would soon reassign them
_PAUSE_SECONDS = 0.1
_MAX_RETRY_SECONDS = 5.0
_TRIES_ALONE = 3
_LEAVE_SECONDS = 0.5  # a stop waits no longer for a broker that doesn't answer


class Reader:
    """Making one checks the source's settings, and has no other effect."""

    def __init__(
        self,
        settings: Settings,
        name: str,
        commit: GroupCommit,
        rules: Rules | Routes | None,
        report: IntakeReport,
    ) -> None:
        self.source = settings.sources[name]
        self._name = name
        self._subscription = subscribe(name, self.source)
        self._commit = commit
        self._report = report
        self._origin = Submission(b"", [], stream=self.source.stream, source=name)
        self.follow(settings, rules)
        self._held = Messages([], [], [])  # fetched, and not yet stored
        self._suspect, self._tries = b"", 0  # the message that last failed alone
        self._reading = self._stopping = False

    def follow(self, settings: Settings, rules: Rules | Routes | None) -> None:
        """Takes the stream's settings and rules anew, from the next messages on."""
        fed = [settings.streams[name] for name in reach(settings.streams, self.source.stream)]
        self._rules = rules
        self._inlet: Inlet = partial(rules.add, self._commit) if rules else self._commit.add
        self._privacy = None
        if rules and rules.redactor:
            self._privacy = Privacy(rules.redactor, self.source.meta or [], self._subscription.key)
        self._id_fields = stream_ids(settings, self.source.stream)
        self._count = _FIRST_TRANSFORMED if rules and rules.transformers else MAX_MESSAGES
        # A part that needs most of the spool would hold up every request until it fits.
        self._max_bytes = min(2 * MIB, (settings.max_spool or MIB) // 8)
        self._quick_seconds = min(stream.transform_timeout for stream in fed) / 4

    def start(self) -> None:
        self._report.source_errors[self._name] = None
        self._task = asyncio.create_task(self._run())

    async def stop(self, seconds: float) -> None:
        """Stores and acknowledges what is fetched, if `seconds` are enough, and leaves the rest.

        Let it return before another reader of the same name starts.
        """
        self._stopping = True
        if self._reading:
            await asyncio.wait([self._task], timeout=seconds)
        self._task.cancel()
        await asyncio.wait([self._task], timeout=_LEAVE_SECONDS)
        self._report.source_errors.pop(self._name, None)
        self._report.source_lag.pop(self._name, None)
        log.info("source %s has stopped", self._name)

    async def _run(self) -> None:
        delay = _PAUSE_SECONDS
        while not self._stopping:
            try:
                await self._subscription.join()
                self._reading = True
                while not self._stopping:
                    await self._read()
                    delay = _PAUSE_SECONDS
            except Exception as error:
                self._show(self._subscription.url.explain(error))
            finally:
                with contextlib.suppress(Exception):
                    await self._subscription.close(self._held.handles)
            self._held, self._reading = Messages([], [], []), False
            # While the spool is full, other collectors get this one's share.
            while not self._stopping:
                await asyncio.sleep(delay)
                delay = min(2 * delay, _MAX_RETRY_SECONDS)
                if not self._commit.unready():
                    break

    async def _read(self) -> None:
        self._held = await self._subscription.fetch(self._count)
        self._note_progress()
        progressed = time.monotonic()
        while self._held.handles:
            part, began = self._held.first(self._count, self._max_bytes), time.monotonic()
            if refusal := await self._store(part):
                problem = f"paused: {refusal.message}"
                if self._stopping or time.monotonic() - progressed > _HOLD_SECONDS:
                    raise Failure(problem)
                self._show(problem)
                await asyncio.sleep(_PAUSE_SECONDS)
                await self._subscription.update_lag(len(self._held.handles))
                self._note_progress()
                continue
            self._held, progressed = self._held.part(len(part.handles)), time.monotonic()
            await self._subscription.acknowledge(part.handles)
            if len(part.handles) == self._count and progressed - began < self._quick_seconds:
                self._count = min(2 * self._count, MAX_MESSAGES)
        self._show(self._subscription.hindrance)

    def _note_progress(self) -> None:
        subscription = self._subscription
        if subscription.lag is not None:
            self._report.source_lag[self._name] = subscription.lag
        missed, subscription.missed = subscription.missed, 0
        if missed:
            self._report.source_missed[self._name] += missed
            log.error(
                "source %s: the broker removed up to %d messages before they were read",
                *(self._name, missed),
            )

    async def _store(self, messages: Messages) -> Refusal | None:
        events, letters = parse_messages(
            messages, self._origin, self._subscription.position, self._privacy
        )
        if self._id_fields and events.lengths:
            self._prefer_ids(self._id_fields, events)
        refusal = await store(self._inlet, events)
        if refusal and refusal.code in (TIMED_OUT, CRASHED, TOO_LARGE):
            # Too many at once, or one that the transform never gets past.
            self._count = max(1, len(messages.keys) // 4)
            if len(messages.keys) == 1:
                self._tries = self._tries + 1 if messages.keys[0] == self._suspect else 1
                self._suspect = messages.keys[0]
                if self._tries >= _TRIES_ALONE:
                    return await store(self._commit.add, self._give_up(events, refusal.message))
        return refusal or await store(self._commit.add, letters)

    def _prefer_ids(self, id_fields: IdFields, events: Submission) -> None:
        """An event's own id also catches a producer's retry, which has another position."""
        by_id = replace(events, keys=b"")
        id_fields.identify(by_id)
        fill_keys(by_id, events.keys)
        events.keys = by_id.keys

    def _give_up(self, event: Submission, reason: str) -> Submission:
        event = self._rules.redact(event) if self._rules else event
        letter = DeadLetter(event.stream, reason, "transform", event=Raw(event.data))
        return submit_letters(event, [(event.keys, letter)])

    def _show(self, problem: str | None) -> None:
        errors = self._report.source_errors
        before, errors[self._name] = errors.get(self._name), problem
        if problem and not before:
            log.error("source %s: %s", self._name, problem)
        elif before and not problem:
            log.info("source %s is being read again", self._name)
