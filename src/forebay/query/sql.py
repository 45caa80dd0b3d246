"""DuckDB's SQL: names, text and its dialect."""

import duckdb

from forebay.query.dialect import Dialect

_DAY = 86_400 * 10**6


def quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def without_ending(sql: str) -> str:
    """Less its last semicolon and the comments after that, so that it can be a subquery."""
    text = sql.encode(errors="replace")
    for start, kind in reversed(duckdb.tokenize(text.decode())):
        if kind != duckdb.token_type.comment and not text.startswith(b";", start):
            break
        text = text[:start]
    return text.decode().strip()


class _DuckDB(Dialect):
    json_text = "json_extract_string"
    from_micros = "make_timestamptz"
    whole_division = "//"
    possessive = ""

    def quote_text(self, text: str) -> str:
        return quote_text(text)

    def array(self, values: list[str]) -> str:
        return f"[{', '.join(values)}]"

    def item(self, array: str, index: int) -> str:
        return f"{array}[{index + 1}]"

    def each(self, name: str, array: str, body: str) -> str:
        return f"list_transform({array}, lambda {name}: {body})"

    def let(self, name: str, value: str, body: str) -> str:
        return self.item(self.each(name, self.array([value]), body), 0)

    def matches(self, text: str, pattern: str) -> str:
        return f"regexp_matches({text}, {quote_text(pattern)})"

    def replace(self, text: str, pattern: str, replacement: str) -> str:
        return f"regexp_replace({text}, {quote_text(pattern)}, {quote_text(replacement)}, 'g')"

    def cast_to_micros(self, text: str) -> str:
        return f"epoch_us(TRY_CAST({text} AS TIMESTAMPTZ))"

    def local_to_utc(self, micros: str, zone: str) -> str:
        zone = quote_text(zone)
        # Of a time that the clocks show twice DuckDB takes the second. The day before's offset
        # gives the first.
        first = f"epoch_us(timezone({zone}, make_timestamp({micros} - {_DAY}))) + {_DAY}"
        return f"""CASE
            WHEN timezone({zone}, make_timestamptz({first})) = make_timestamp({micros}) THEN {first}
            ELSE epoch_us(timezone({zone}, make_timestamp({micros}))) END"""


DUCKDB = _DuckDB()
