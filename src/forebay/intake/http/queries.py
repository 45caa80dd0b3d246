"""Cuts the parameters that nothing reads out of a request's target.

A client may add a time or a random number to its URL, and then no two targets are the same.
"""

import re
from collections.abc import Iterable


class QueryCutter:
    def __init__(self, read_names: Iterable[str]) -> None:
        read = b"|".join(re.escape(name.encode()) for name in read_names)
        # A name that is escaped might be one of those, and a `#` ends the query: both stay.
        unread = rb"&(?!(?:%b)(?![^=&]))[-.\w\[\]]*+(?:=[!\"$%%'-~]*+)?(?![^&])" % read
        self._cut = re.compile(unread).sub

    def in_target(self, target: bytes) -> bytes:
        path, mark, query = target.partition(b"?")
        return b"%b?%b" % (path, self._cut(b"", b"&" + query)[1:]) if mark else target

    def in_head(self, text: bytes) -> bytes:
        if len(words := text.split(b" ", 2)) == 3:
            words[1] = self.in_target(words[1])
        return b" ".join(words)
