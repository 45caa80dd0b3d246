"""Says which clients are refused and why: in counts, in rows for the status, and in a few lines."""

import asyncio
import logging
import re
import time
from collections import Counter
from typing import NamedTuple

from msgspec.structs import asdict

from forebay.config import Settings
from forebay.intake.auth.masking import Masker
from forebay.intake.auth.rates import OverRate
from forebay.intake.auth.tokens import Tokens
from forebay.intake.events.refusal import Refusal
from forebay.intake.refused import RefusedTable, count_under
from forebay.intake.request.addresses import Proxies, as_text, read_address
from forebay.intake.request.recorder import FORWARDED_FOR, USER_AGENT, Sender, header_finder
from forebay.reports import IntakeReport, Refused

log = logging.getLogger(__name__)

WINDOW_SECONDS = 60
LINES_A_REASON = 5  # in a window, each for another client
_SHOWN_CHARACTERS = 120
_MESSAGE_CHARACTERS = 300
_KEPT_CHARACTERS = 512  # of each text, until it is masked
_KEPT_SECRETS = 16
_SEARCHED_BYTES = 512
_ENVELOPE_FIELD = re.compile(rb'"([Vv]ersion|[Tt]oken|[Ww]riteKey)"\s*:\s*"([^"]*)"')
_find_agent, _find_forwarded = header_finder(USER_AGENT), header_finder(FORWARDED_FOR)


class RefusedBody(Refusal):
    """A refusal, with what the body says about its sender. The body may well not be JSON."""

    def __init__(self, refusal: Refusal, body: bytes) -> None:
        super().__init__(refusal.code, refusal.message)
        self.version: str | None = None
        self.secrets: list[str] = []
        for name, value in _ENVELOPE_FIELD.findall(
            body[:_SEARCHED_BYTES] + body[-_SEARCHED_BYTES:]
        ):
            if name.lower() == b"version":
                self.version = self.version or value.decode(errors="replace")
            else:
                self.secrets.append(value.decode(errors="replace"))


class Intent(NamedTuple):
    """What a request's head says that it is after."""

    secrets: tuple[str, ...] = ()
    stream: str | None = None
    only_looks: bool = False  # as a browser or a health check does, with no events to lose


class _Unmasked(Refused, kw_only=True):
    """Masking is slow, so it waits until the row is shown: most rows of a flood never are."""

    masker: Masker
    secrets: list[str]

    def masked(self) -> Refused:
        fields = asdict(self)
        del fields["masker"], fields["secrets"]
        for name in "message", "user_agent", "version":
            length = _MESSAGE_CHARACTERS if name == "message" else _SHOWN_CHARACTERS
            fields[name] = fields[name] and self.masker.mask(fields[name], self.secrets)[:length]
        return Refused(**fields)


def take_masked(table: RefusedTable) -> list[Refused]:
    """Empties a table that RefusalLogs have filled."""
    return [row.masked() for row in table.take() if isinstance(row, _Unmasked)]


def user_agent(parsed: bytes | None, head_text: bytes) -> bytes:
    """A head that was recognised by its text has not been parsed for it."""
    return parsed or b"".join(_find_agent(head_text)[-1:])


class RefusalLog:
    def __init__(
        self, settings: Settings, tokens: Tokens, report: IntakeReport, table: RefusedTable
    ) -> None:
        self._tokens = tokens
        self._report = report
        self._table = table
        self._masker = Masker(settings, tokens.scrubbers)
        self._proxies = Proxies(settings.trusted_proxies)
        self._shown: dict[str, set[object]] = {}  # clients, by the refusal's code
        self._not_shown: Counter[str] = Counter()

    def note(self, status: int, refusal: Refusal, intent: Intent, sender: Sender) -> None:
        secrets, version, now = intent.secrets, None, time.time()
        if isinstance(refusal, RefusedBody):
            version, secrets = refusal.version, (*refusal.secrets, *secrets)
        token = refusal.token if isinstance(refusal, OverRate) else self._tokens.name_of(secrets)
        agent = user_agent(sender.head.user_agent, sender.head_text)
        row = _Unmasked(
            *(now, now, 1, status, refusal.code, refusal.message[:_KEPT_CHARACTERS]),
            stream=intent.stream,
            token=token,
            address=self._address(sender),
            user_agent=agent[:_KEPT_CHARACTERS].decode(errors="replace") or None,
            version=version,
            masker=self._masker,
            secrets=[secret[:_KEPT_CHARACTERS] for secret in secrets[:_KEPT_SECRETS]],
        )
        report = self._report
        report.refusals[row.code] += 1
        count_under(report.refusals_by_token, token)
        count_under(report.refusals_by_stream, row.stream)
        if intent.only_looks:
            report.refused_lookups[row.code] += 1
        self._log(row)
        self._table.add(row)

    def _address(self, sender: Sender) -> str | None:
        address = read_address(sender.connection.peer)
        if address and self._proxies.trusts(address):
            forwarded = b",".join(_find_forwarded(sender.head_text or sender.head.lines))
            address = self._proxies.client(forwarded) or address
        return as_text(address) if address else None

    def _log(self, unmasked: _Unmasked) -> None:
        if not self._shown:
            asyncio.get_running_loop().call_later(WINDOW_SECONDS, self._end_window)
        shown = self._shown.setdefault(unmasked.code, set())
        client = unmasked.token, unmasked.user_agent, unmasked.version
        if client in shown or len(shown) >= LINES_A_REASON:
            self._not_shown[unmasked.code] += 1
            return
        shown.add(client)
        row = unmasked.masked()
        log.warning(
            "refused %d %s: %s (token %s, client %s, version %s)",
            *(row.status, row.code, row.message, row.token or "-"),
            *(repr(text) if text else "-" for text in (row.user_agent, row.version)),
        )

    def _end_window(self) -> None:
        if self._not_shown:
            counts = ", ".join(f"{count} {code}" for code, count in self._not_shown.most_common())
            log.warning("also refused in the last %d s: %s", WINDOW_SECONDS, counts)
        self._shown.clear()
        self._not_shown.clear()
