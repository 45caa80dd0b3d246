"""Takes secrets out of what is shown of a refused request."""

import re
from collections.abc import Iterable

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
        secrets = [*filter(None, offered), *self._scrubbers]
        found = [secret for secret in secrets if secret[:_TELLING_CHARACTERS] in text]
        for secret in sorted(found, key=len, reverse=True):
            if len(secret) < _TELLING_CHARACTERS:
                text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", _MASK, text)
            else:
                start = re.escape(secret[:_TELLING_CHARACTERS])
                text = re.sub(start + _REST, _MASK, text.replace(secret, _MASK))
        for scrubber in self._scrubbers.values():
            text = scrubber.scrub_text(text)
        return _NAMED.sub(rf"\1{_MASK}", text)
