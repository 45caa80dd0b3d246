"""Who may send, to which streams, and how often."""

import base64
import contextlib
from collections.abc import Sequence
from urllib.parse import parse_qs

from forebay.config import Settings
from forebay.config.tokens import owners_of_secrets
from forebay.intake.auth.rates import Rate
from forebay.intake.auth.scrubber import Scrubber
from forebay.intake.events.refusal import Refusal
from forebay.processes.nameless_files import nameless_file

SECRET_PARAMETERS = ("token", "writeKey")


def offered_secrets(authorization: str, query: str) -> list[str]:
    """What a request's head offers as a token."""
    scheme, _, credentials = authorization.strip().partition(" ")
    secrets = []
    if scheme.lower() == "bearer":
        secrets.append(credentials.strip())
    elif scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            pair = base64.b64decode(credentials).decode()
            # SDKs put the secret in the user's place, people in the password's.
            secrets += [pair.removesuffix(":"), *pair.split(":", 1)]
    if query:
        # A base64 secret is often pasted into a URL with its plus signs as they are.
        for fields in (parse_qs(query), parse_qs(query.replace("+", "%2B"))):
            secrets += [value for name in SECRET_PARAMETERS for value in fields.get(name, [])]
    return list(filter(None, secrets))


class Tokens:
    def __init__(self, settings: Settings, rates_file: int | None = None) -> None:
        """`rates_file` is shared by the intake processes. One on its own has none."""
        self._tokens = settings.tokens
        self._owners = owners_of_secrets(settings.tokens)
        self.required = settings.requires_token
        # The stream of a webhook's own name takes nothing from strangers.
        self._signed = {name for name, hook in settings.webhooks.items() if hook.stream is None}
        # A copy of a Basic header gives the secret away too.
        pairs = [pair for secret in self._owners for pair in (f"{secret}:", f":{secret}")]
        basic = [base64.b64encode(pair.encode(errors="replace")).decode() for pair in pairs]
        self.scrubbers = {secret: Scrubber(secret) for secret in (*self._owners, *basic)}
        self.rates: dict[str | None, Rate] = {
            name: Rate(rates_file or nameless_file(), name, token.requests_per_second)
            for name, token in settings.tokens.items()
            if token.requests_per_second
        }

    def scrubbers_for(self, secrets: list[str], authorization: str) -> list[Scrubber]:
        """For the known secrets in a request's head, and for a Basic header that holds one."""
        found = [self.scrubbers[secret] for secret in secrets if secret in self.scrubbers]
        if self.name_of(offered_secrets(authorization, "")):
            credentials = authorization.split(maxsplit=1)[-1].strip()
            found.append(self.scrubbers.get(credentials) or Scrubber(credentials))
        return list(dict.fromkeys(found))

    def guard(self, stream: str) -> bool:
        return bool(self._tokens) or self.required or stream in self._signed

    def admit(self, secrets: list[str], stream: str) -> str | None:
        """The name of the token that may send, or None for an anonymous request."""
        name = self.name_of(secrets)
        if name is not None:
            streams = self._tokens[name].streams
            if streams is not None and stream not in streams:
                raise Refusal("stream_forbidden", f"this token may not send to {stream}")
        elif secrets and self._tokens:
            raise Refusal("token_wrong", "the token is wrong")
        elif self.required or stream in self._signed:
            raise Refusal("token_missing", "the token is missing")
        return name

    def name_of(self, secrets: Sequence[str]) -> str | None:
        """The last that is known counts."""
        for secret in reversed(secrets):
            if secret in self._owners:
                return self._owners[secret]
        return None
