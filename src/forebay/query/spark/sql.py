"""Spark's SQL: names, text and its dialect."""

import re

from forebay.query.dialect import Dialect


def quote_name(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def quote_text(text: str) -> str:
    return "'" + re.sub(r"['\\]", r"\\\g<0>", text) + "'"


class _Spark(Dialect):
    json_text = "get_json_object"
    from_micros = "timestamp_micros"
    whole_division = "DIV"
    possessive = "+"

    def quote_text(self, text: str) -> str:
        return quote_text(text)

    def array(self, values: list[str]) -> str:
        return f"array({', '.join(values)})"

    def item(self, array: str, index: int) -> str:
        return f"get({array}, {index})"

    def each(self, name: str, array: str, body: str) -> str:
        return f"transform({array}, {name} -> {body})"

    def let(self, name: str, value: str, body: str) -> str:
        return f"{self.each(name, self.array([value]), body)}[0]"

    def matches(self, text: str, pattern: str) -> str:
        return f"({text} RLIKE {quote_text(pattern)})"

    def replace(self, text: str, pattern: str, replacement: str) -> str:
        groups = re.sub(r"\\(\d)", r"$\1", replacement)
        return f"regexp_replace({text}, {quote_text(pattern)}, {quote_text(groups)})"

    def cast_to_micros(self, text: str) -> str:
        return f"unix_micros(try_cast({text} AS TIMESTAMP))"

    def local_to_utc(self, micros: str, zone: str) -> str:
        return f"unix_micros(to_utc_timestamp(timestamp_micros({micros}), {quote_text(zone)}))"


SPARK = _Spark()
