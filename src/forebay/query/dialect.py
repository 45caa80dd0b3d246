"""What differs between the engines, for SQL that is written once for both."""

from abc import ABC, abstractmethod


class Dialect(ABC):
    """Arguments and results are SQL, except that patterns, replacements and zones are text."""

    json_text: str  # the function that gives the value at a JSON path as text
    from_micros: str  # the function that makes a timestamp of them
    whole_division: str
    possessive: str  # after a `*`, it keeps a backtracking engine's stack from growing

    @abstractmethod
    def quote_text(self, text: str) -> str: ...

    @abstractmethod
    def array(self, values: list[str]) -> str: ...

    @abstractmethod
    def item(self, array: str, index: int) -> str:
        """The first has the index 0. Past the end it is null."""

    @abstractmethod
    def each(self, name: str, array: str, body: str) -> str:
        """An array of the body's values."""

    @abstractmethod
    def let(self, name: str, value: str, body: str) -> str:
        """Works the value out once, however often the body names it."""

    @abstractmethod
    def matches(self, text: str, pattern: str) -> str: ...

    @abstractmethod
    def replace(self, text: str, pattern: str, replacement: str) -> str:
        r"""Every match. `\1` is the first group."""

    @abstractmethod
    def cast_to_micros(self, text: str) -> str:
        """Of a time with an offset."""

    @abstractmethod
    def local_to_utc(self, micros: str, zone: str) -> str:
        """In a gap or an overlap, by the offset from before the clocks changed."""
