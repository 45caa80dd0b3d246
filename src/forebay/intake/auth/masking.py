"""Takes secrets out of what is shown of a refused request."""

import re
from collections.abc import Iterable
from functools import cached_property

from forebay.config import Settings
from forebay.intake.auth.scrubber import Scrubber

_MASK = "***"
_TELLING_CHARACTERS = 12  # this much of a secret's start gives it away, if a quote cut it short
_REST = r"[^\s'\"]*"
_NAMED = re.compile(rf"((?:token|key|secret|password|signature)=|(?:bearer|basic) ){_REST}", re.I)


class Masker:
    def __init__(self, settings: Settings, scrubbers: dict[str, Scrubber]) -> None:
        """`scrubbers` are those of the tokens, by secret."""
        others = [secret for hook in settings.webhooks.values() for secret in hook.secrets()]
        others += filter(None, [settings.admin_token])
        self._scrubbers = scrubbers | {secret: Scrubber(secret) for secret in others}

    def mask(self, text: str, offered: Iterable[str]) -> str:
        """`offered` are the request's own secrets, right or wrong."""
        known = self._suspects(text)
        secrets = [*filter(None, offered), *known]
        found = [secret for secret in secrets if secret[:_TELLING_CHARACTERS] in text]
        for secret in sorted(found, key=len, reverse=True):
            if len(secret) < _TELLING_CHARACTERS:
                text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", _MASK, text)
            else:
                start = re.escape(secret[:_TELLING_CHARACTERS])
                text = re.sub(start + _REST, _MASK, text.replace(secret, _MASK))
        for secret in known:  # also as a URL or JSON spells it
            text = self._scrubbers[secret].scrub_text(text)
        return _NAMED.sub(rf"\1{_MASK}", text)

    def _suspects(self, text: str) -> set[str]:
        """The secrets that the text may hold, at a cost that doesn't grow with their number."""
        return {
            secret
            for length, by_start in self._by_start.items()
            for at in range(len(text) - length + 1)
            for secret in by_start.get(text[at : at + length], ())
        }

    @cached_property
    def _by_start(self) -> dict[int, dict[str, list[str]]]:
        """The secrets by how they, or their cores, start; and those starts by their length."""
        index: dict[int, dict[str, list[str]]] = {}
        for secret, scrubber in self._scrubbers.items():
            for start in {secret[:_TELLING_CHARACTERS], scrubber.core[:_TELLING_CHARACTERS]}:
                index.setdefault(len(start), {}).setdefault(start, []).append(secret)
        return index
