"""Takes a request's own secret out of what is stored.

A secret that could hardly be anything else is replaced wherever it stands. One like `test` or
`1234` is also an ordinary value, so it is replaced only where something names it as a credential.
"""

import base64
import json
import re
from collections.abc import Callable
from functools import cached_property, partial

import msgspec
from stringzilla import contains  # five to twenty times as fast as `in` on a large body

from forebay.intake.events.checks import split_events
from forebay.intake.events.submission import Submission
from forebay.rows.redact import REDACTED

_NAME = r"(?:token|key|secret|password|passwd|auth|authorization|bearer|credential)s?"
_ANY_NAME = re.compile(_NAME.encode())
_NAMES_CREDENTIAL = re.compile(rf"{_NAME}$", re.IGNORECASE)
_NAMED_IN_TEXT = re.compile(rf"{_NAME}(?:[\"']?\s?(?:[=:]|%3d)\s?[\"']?|(?<=bearer) )$", re.I)
_NAME_REACH = 24
# A string, a number or a mark of structure; a colon after it makes a string a key.
_JSON_TOKEN = re.compile(rb'("(?:[^"\\]++|\\.)*+"|[-\d][\d.eE+-]*+)(\s*+:)?|[{}]')
_BASE64 = re.compile(rb'"((?:[A-Za-z\d+/]{4})++(?:[A-Za-z\d+/]{2}==|[A-Za-z\d+/]{3}=)?)"')
_LEFT_BY_ENCODERS = re.compile(r"[\w.-]*", re.ASCII)
_NEEDLESS_ESCAPE = re.compile(rb"\\u00(?:2[dDeE]|3\d|[4-7])")  # of one of those


class Scrubber:
    def __init__(self, secret: str) -> None:
        self._secret = secret
        # The longest part that is the same in each spelling, unless an escape is needless.
        self.core = max(_LEFT_BY_ENCODERS.findall(secret), key=len)
        is_word_or_number = secret.isalpha() or secret.isdigit()
        self._distinctive = len(secret) >= (16 if is_word_or_number else 8)

    def scrub(self, submission: Submission) -> None:
        _rewrite(submission, self._may_hold, self._scrubbed)
        if version := submission.version:
            submission.version = self.scrub_text(version)

    def scrub_bytes(self, submission: Submission) -> None:
        """Those of a binary body, which are stored in base64."""

        def scrub_string(found: re.Match[bytes]) -> bytes:
            text = base64.b64decode(found[1]).decode(errors="surrogateescape")
            if (scrubbed := self.scrub_text(text)) == text:
                return found[0]
            return b'"%b"' % base64.b64encode(scrubbed.encode(errors="surrogateescape"))

        _rewrite(submission, _BASE64.search, partial(_BASE64.sub, scrub_string))

    def _may_hold(self, text: bytes) -> bool:
        escaped = 0x5C in text and _NEEDLESS_ESCAPE.search(text)
        if not (escaped or contains(text, self.core)):
            return False
        named = self._distinctive or escaped or _ANY_NAME.search(text.lower())
        return bool(named and self._spellings.search(text.decode()))

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        """The secret as it is, or escaped for JSON or a URL, also more than once."""

        def spellings(character: str) -> str:
            units = re.findall("....", character.encode("utf-16-be", "surrogatepass").hex())
            forms = [re.escape(character), "".join(rf"\\{{1,8}}u(?i:{unit})" for unit in units)]
            if not _LEFT_BY_ENCODERS.fullmatch(character):
                octets = character.encode(errors="replace")
                forms.append("".join(f"%(?:25)?(?i:{octet:02x})" for octet in octets))
                forms.append(r"\\{1,8}" + re.escape(json.dumps(character, ensure_ascii=False)[-2]))
                forms += [r"\+"] * (character == " ")
            return f"(?:{'|'.join(forms)})"

        ending = "" if self._distinctive else r"(?![\w-])"
        return re.compile("".join(map(spellings, self._secret)) + ending)

    def _scrubbed(self, value: bytes) -> bytes:
        named = False  # the last key names a credential

        def scrub_token(found: re.Match[bytes]) -> bytes:
            nonlocal named
            token, colon = found.groups()
            if not token:
                named = False
                return found[0]
            is_string = token.startswith(b'"')
            text = msgspec.json.decode(token) if is_string else token.decode()
            scrubbed = text
            if is_string or text == self._secret:
                scrubbed = self.scrub_text(text, named and not colon)
            if colon:
                named = bool(_NAMES_CREDENTIAL.search(text[-_NAME_REACH:]))
            return found[0] if scrubbed == text else msgspec.json.encode(scrubbed) + (colon or b"")

        return _JSON_TOKEN.sub(scrub_token, value)

    def scrub_text(self, text: str, named: bool = False) -> str:
        """`named` says that its key names a credential."""
        if named and text == self._secret:
            return REDACTED
        if not (self.core in text or "\\" in text):
            return text

        def replacement(found: re.Match[str]) -> str:
            before = text[max(0, found.start() - _NAME_REACH) : found.start()]
            return REDACTED if self._distinctive or _NAMED_IN_TEXT.search(before) else found[0]

        return self._spellings.sub(replacement, text)


def _rewrite(
    submission: Submission, may_change: Callable[[bytes], object], change: Callable[[bytes], bytes]
) -> None:
    """Both functions take JSON."""
    if may_change(data := submission.data):
        events = [change(e) if may_change(e) else e for e in map(bytes, split_events(data))]
        submission.data, submission.lengths = b"".join(events), list(map(len, events))
    if submission.meta and may_change(meta := submission.meta.encode()):
        submission.meta = change(meta).decode()
