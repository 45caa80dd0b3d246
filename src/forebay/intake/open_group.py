"""Makes a frame's group out of submissions that differ only in their events and `meta`."""

from forebay.intake.events.submission import Submission
from forebay.spool.frames import KEY_BYTES, Group, pack_lengths


class OpenGroup:
    """Keeps only the first submission: one is cheaper to free while it is in the CPU's cache."""

    __slots__ = ("_data", "_first", "_ids", "_keys", "_lengths", "_meta_counts", "_metas")

    def __init__(self, first: Submission) -> None:
        """Only for what all have in common. It must still be added."""
        self._first = first
        self._data: list[bytes] = []
        self._lengths: list[int] = []
        self._keys = bytearray()
        self._ids: list[str] = []
        self._metas: list[str] = []
        self._meta_counts: list[int] = []

    def add(self, part: Submission) -> int:
        """Returns the bytes of its events and their `meta`."""
        if part.keys:
            self._pad_keys()
            self._keys += part.keys
        if part.ids:
            self._ids += part.ids
        self._data.append(part.data)
        self._lengths += part.lengths
        if part.metas:
            self._metas += part.metas
            self._meta_counts += [1] * len(part.metas)
            return len(part.data) + sum(map(len, part.metas))
        if part.meta is None:
            return len(part.data)
        self._metas.append(part.meta)
        self._meta_counts.append(len(part.lengths))
        return len(part.data) + len(part.meta)

    def close(self) -> Group:
        first, metas = self._first, self._metas
        if self._keys:
            self._pad_keys()
        group = Group(
            first.stream,
            first.source,
            first.version,
            metas[0] if metas else None,
            b"".join(self._data),
            pack_lengths(self._lengths),
            bytes(self._keys),
            list(first.sinks) if first.sinks else None,
            self._ids or None,
            imported=first.imported,
        )
        if metas.count(group.meta or "") < len(metas):
            group.meta, group.metas = None, metas
            group.meta_counts = pack_lengths(self._meta_counts)
        return group

    def _pad_keys(self) -> None:
        """With NO_KEY, for the events that came without."""
        self._keys += bytes(KEY_BYTES * len(self._lengths) - len(self._keys))
