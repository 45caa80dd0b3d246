"""A bounded table of who was refused, in which a noisy client can't push out the others."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable

from forebay.reports import Refused

MAX_ROWS = 100
MAX_NAMES = 1000
OTHERS = "(others)"


def count_under(counts: dict[str, int], name: str | None, count: int = 1) -> None:
    """Names come from the settings, but reloads and replays can bring ever new ones."""
    name = name or ""
    counts[name if name in counts or len(counts) < MAX_NAMES else OTHERS] += count


def fair_choice(rows: Iterable[Refused], count: int = MAX_ROWS) -> list[Refused]:
    """At most `count`, newest first. Reasons and tokens take turns, as do addresses in each."""
    newest_first = sorted(rows, key=lambda row: -row.time)
    turns = _in_turns(newest_first, lambda row: (row.code, row.token, row.address))
    turns = _in_turns(turns, lambda row: (row.code, row.token))
    return sorted(turns[:count], key=lambda row: -row.time)


def _in_turns(rows: list[Refused], group_of: Callable[[Refused], Hashable]) -> list[Refused]:
    """The first of each group, then the second of each, and so on."""
    seen: Counter[Hashable] = Counter()

    def place_in_group(row: Refused) -> int:
        seen[group := group_of(row)] += 1
        return seen[group]

    return sorted(rows, key=place_in_group)


class RefusedTable:
    """A row for each client and reason. It holds up to twice MAX_ROWS, so that thinning is rare."""

    def __init__(self) -> None:
        self._rows: dict[Hashable, Refused] = {}

    def add(self, row: Refused) -> None:
        """The row becomes the table's own."""
        if earlier := self._rows.get(key := _key(row)):
            row.count += earlier.count
            row.first_time = min(row.first_time, earlier.first_time)
            row.time = max(row.time, earlier.time)
        self._rows[key] = row
        if len(self._rows) > 2 * MAX_ROWS:
            self._rows = {_key(row): row for row in self.rows()}

    def rows(self) -> list[Refused]:
        return fair_choice(self._rows.values())

    def take(self) -> list[Refused]:
        rows, self._rows = self.rows(), {}
        return rows

    def forget_before(self, time: float) -> None:
        self._rows = {key: row for key, row in self._rows.items() if row.time >= time}


def _key(row: Refused) -> Hashable:
    return row.code, row.stream, row.token, row.address, row.user_agent, row.version
