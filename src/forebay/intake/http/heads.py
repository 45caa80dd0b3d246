"""Recognises heads that the parser has read before, so that it needn't read them again.

A load balancer adds a trace id and the client's address, and then no two heads are the same. But a
head means what it would mean without the headers that neither llhttp nor the router reads, so it is
also looked up with those cut out, and the query's unread parameters too. Only well-formed parts are
cut, and only well-formed remainders are remembered: whatever is odd goes to the parser.

Clients send the same names in the same order again and again. A pattern that spells those names
out cuts in half the time, so the commonest such layouts get one.
"""

import re
from collections.abc import Callable

from msgspec.structs import replace
from stringzilla import count

from forebay.config.values import KIB, MIB
from forebay.intake.http.parser import DECIDING_HEADERS, MAX_HEAD_BYTES, Head, wanted_in
from forebay.intake.http.queries import QueryCutter
from forebay.intake.offload import TRIVIAL_BYTES

_LONGEST_KEPT_BYTES = 2 * KIB
_KEPT_BYTES = 4 * MIB  # of each kind
_ENTRY_BYTES = 200  # besides the text
_SAMPLED = 64  # keeping every whole head would cost more than it saves, where none comes again
_LAYOUTS = 4  # for each number of lines
_MAX_LAYOUT_LINES, _MAX_LAYOUT_BYTES = 48, 4 * KIB
# A pattern takes milliseconds to compile, so ever more heads must lack one before the next is made.
_FIRST_LAYOUT_AFTER, _LAST_LAYOUTS_AFTER = 64, 2**15

_QUESTION_MARK = ord("?")
_NAME = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]++"
_TEXT = rb"[\t -~\x80-\xff]*+"
_VALUE = _TEXT + rb"(?![^\r])"
# The matcher passes quickly over a choice that begins with a plain letter.
_DECIDING = b"|".join(
    b"%b(?i:%b)" % (letter, b"|".join(name[1:] for name in DECIDING_HEADERS if name[:1] == first))
    for first in sorted({name[:1] for name in DECIDING_HEADERS})
    for letter in (first, first.upper())
)

_cut_incidental = re.compile(rb"\r\n(?!(?:%b):)%b:%b" % (_DECIDING, _NAME, _VALUE)).sub
_split_at_key = re.compile(rb"\r\n(?i:idempotency-key):[\t ]*+(%b)" % _VALUE).split
_split_at_length = re.compile(rb"\r\n(?i:content-length): ([1-9][0-9]{0,3})(?![^\r])").split
_is_well_formed = re.compile(rb"[A-Z]++ [!-~]++ HTTP/1\.[01](?:\r\n%b:%b)*" % (_NAME, _VALUE))

# A match's groups are what `_cut_incidental` would leave, and the number is the place among them
# of an Idempotency-Key's value, or 0.
_Layout = tuple[Callable[[bytes], re.Match[bytes] | None], int]


def _layout_of(text: bytes) -> _Layout:
    """Takes a well-formed head."""
    pattern, has_key = rb"([^\r]*+", False
    for line in re.findall(rb"\r\n[^\r]*", text):
        name = re.escape(line[: line.index(b":") + 1])
        if not _cut_incidental(b"", line):
            pattern += b")%b%b(" % (name, _TEXT)
        elif has_key or len(_split_at_key(line)) == 1:
            pattern += rb"%b[^\r]*+" % name
        else:
            pattern, has_key = pattern + rb")%b[\t ]*+(?P<key>%b)(" % (name, _TEXT), True
    compiled = re.compile((pattern + b")").replace(b"()", b""))
    return compiled.fullmatch, compiled.groupindex.get("key", 1) - 1


class _Kept:
    """Heads by their text. It starts again when it is full."""

    def __init__(self) -> None:
        self.heads: dict[bytes, Head] = {}
        self._bytes = 0

    def add(self, text: bytes, head: Head) -> None:
        if len(text) <= _LONGEST_KEPT_BYTES:
            if self._bytes >= _KEPT_BYTES:
                self.clear()
            self._bytes += len(text) + _ENTRY_BYTES
            self.heads[text] = head

    def clear(self) -> None:
        self.heads.clear()
        self._bytes = 0


class KnownHeads:
    """A head's text is all that comes before its blank line."""

    def __init__(self, queries: QueryCutter) -> None:
        self._cut_query = queries.in_head
        self._whole, self._cut, self._any_length = _Kept(), _Kept(), _Kept()
        self.same = self._whole.heads.get
        self._until_sample = _SAMPLED
        self._layouts: dict[int, list[_Layout]] = {}  # by the number of lines
        self._until_layout = self._between_layouts = _FIRST_LAYOUT_AFTER

    def similar(self, text: bytes) -> Head | None:
        """What the parser would make of `text`, less the user agent."""
        if len(text) > MAX_HEAD_BYTES // 2:
            return None
        key = None
        for match, key_at in self._layouts.get(count(text, b"\n"), ()):
            if found := match(text):
                parts = found.groups()
                if key_at:
                    key, parts = parts[key_at], parts[:key_at] + parts[key_at + 1 :]
                rest = b"".join(parts)
                break
        else:
            self._count_without_layout(text)
            rest = _cut_incidental(b"", text)
            if rest not in self._cut.heads and len(split := _split_at_key(rest)) == 3:
                rest, key = split[0] + split[2], split[1]
        if _QUESTION_MARK in rest:
            rest = self._cut_query(rest)
        if (head := self._cut.heads.get(rest) or self._with_new_length(rest)) is None:
            return None
        if key is not None:
            head = replace(head, idempotency_key=key)
        if wanted := head.handler.wanted_headers:
            return replace(head, headers=wanted_in(text, wanted))
        self._until_sample -= 1
        if not self._until_sample:
            self._until_sample = _SAMPLED
            self._whole.add(text, head)
        return head

    def remember(self, text: bytes, head: Head) -> None:
        """Takes what the parser made of `text`, in a request with a Content-Length."""
        if head.idempotency_key is None and not head.headers:
            self._whole.add(text, head)
        if _is_well_formed.fullmatch(text):
            rest = self._cut_query(b"".join(_split_at_key(_cut_incidental(b"", text))[::2]))
            bare = replace(head, idempotency_key=None, user_agent=None, headers={}, lines=b"")
            self._cut.add(rest, bare)
            if len(parts := _split_at_length(rest)) == 3 and head.length <= TRIVIAL_BYTES:
                self._any_length.add(b"\0".join(parts[::2]), bare)

    def clear(self) -> None:
        self._whole.clear()
        self._cut.clear()
        self._any_length.clear()

    def _with_new_length(self, rest: bytes) -> Head | None:
        """Many tokens or origins, times all lengths, are more heads than can be kept."""
        parts = _split_at_length(rest)
        head = self._any_length.heads.get(b"\0".join(parts[::2])) if len(parts) == 3 else None
        if not head or (length := int(parts[1])) > min(TRIVIAL_BYTES, head.handler.max_body):
            return None
        self._cut.add(rest, head := replace(head, length=length))
        return head

    def _count_without_layout(self, text: bytes) -> None:
        self._until_layout -= 1
        if self._until_layout:
            return
        lines = text.count(b"\n")
        is_modest = lines <= _MAX_LAYOUT_LINES and len(text) <= _MAX_LAYOUT_BYTES
        if is_modest and _is_well_formed.fullmatch(text):
            self._layouts[lines] = [_layout_of(text), *self._layouts.get(lines, ())][:_LAYOUTS]
            self._between_layouts = min(2 * self._between_layouts, _LAST_LAYOUTS_AFTER)
        self._until_layout = self._between_layouts
