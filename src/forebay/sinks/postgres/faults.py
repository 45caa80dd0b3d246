"""What an error of PostgreSQL's means: a row that it will never take, or a reason to wait."""

import re
from typing import NamedTuple, Self

import psycopg
import pyarrow as pa
import pyarrow.compute as pc

from forebay.errors import Failure, Reason, one_line

# The SQLSTATEs of the server, the session or the table, and of a sequence that has run out. A
# trigger may refuse a row with a code of its own, so it is these that are listed. SQL reads it too.
NOT_ABOUT_A_ROW = "^(0[^A]|2[4-6BD]|3[4BD]|40|5[3578]|72|F0|HV|2200H)"
# Mostly of a statement, a right or the server, but a value's parser or a RAISE may use them too.
_DOUBTFUL = ("0A", "28", "3F", "42", "XX")
_READS_VALUES = re.compile(r"ltree|ltxt|hstore|cube|seg|ts|json|xml|timestamp|date|lwgeom")
_LOOKS_UP_NAMES = re.compile(r"regproc|namespace")  # a row's, or one in a trigger's own SQL
_QUOTED = re.compile(r'["»«] ?(.+?) ?["«»]')  # in any language of the server
_RAISE = "exec_stmt_raise"

_CHECK_VIOLATION, _LIMIT_EXCEEDED, _LOCK_TIMEOUT = "23514", "54000", "55P03"
_NO_PRIVILEGE = "42501"
# "Limit exceeded" is also the code of wraparound and of a full table. These files of the server
# raise it for a value that is too large for a page, an index or a type.
_SIZE_CHECKS = re.compile(r"nbt|indextuple|gin|gist|hash|spg|brin|hio|ts|to_ts|json|array")
# The files that raise the errors of PL/pgSQL and the other languages of triggers.
_LANGUAGES = re.compile(r"pl(_|py|perl|tcl)")

_REASONS = {  # by the start of the SQLSTATE
    "08": Reason.UNREACHABLE,
    "28": Reason.CREDENTIALS,
    **dict.fromkeys((_NO_PRIVILEGE, "25006"), Reason.ACCESS_DENIED),
    **dict.fromkeys(("3D", "3F", "42P01"), Reason.NOT_FOUND),
    "53100": Reason.NO_ROOM,
    **dict.fromkeys(("40", "53", "54", "55", "57", "58"), Reason.UNAVAILABLE),
}
# libpq gives no SQLSTATE for a connection that fails, only the server's words.
_CONNECTION_REASONS = {
    "authentication failed|no password supplied": Reason.CREDENTIALS,
    "pg_hba.conf|permission denied": Reason.ACCESS_DENIED,
    'FATAL: +(database ".*" does not exist|no such database)': Reason.NOT_FOUND,
    "FATAL": Reason.UNAVAILABLE,
}


class Fault(NamedTuple):
    """The fields of an error, less its details, which quote rows."""

    sqlstate: str
    message: str
    table: str
    constraint: str
    # PL/pgSQL can't tell these.
    source_file: str = ""
    is_over_a_value: bool = False

    @classmethod
    def of(cls, error: psycopg.Error, rows: pa.Table | None = None) -> Self:
        diag = error.diag
        fields = diag.message_primary, diag.table_name, diag.constraint_name, diag.source_file
        message, table, constraint, source_file = (field or "" for field in fields)
        is_over_a_value = diag.source_function == _RAISE
        # With no context it came before the first row. A position is that of a literal in SQL.
        if diag.context and not diag.internal_position:
            is_over_a_value |= bool(_READS_VALUES.match(source_file))
            if rows and _LOOKS_UP_NAMES.match(source_file) and (name := _QUOTED.search(message)):
                holders = pc.match_substring(rows["data"], f'"{name[1]}"', ignore_case=True)
                is_over_a_value = pc.any(holders).as_py()
        sqlstate = error.sqlstate or "08000"
        return cls(sqlstate, message, table, constraint, source_file, is_over_a_value)

    @property
    def is_about_a_row(self) -> bool:
        if self.sqlstate.startswith(_DOUBTFUL):
            return self.is_over_a_value
        if self.sqlstate == _LIMIT_EXCEEDED:
            return bool(_SIZE_CHECKS.match(self.source_file))
        if self.sqlstate == _CHECK_VIOLATION and self.table and not self.constraint:
            return False  # the table lacks a partition
        return not re.match(NOT_ABOUT_A_ROW, self.sqlstate)

    @property
    def reason(self) -> str:
        """For a dead letter."""
        if self.message == "unsupported Unicode escape sequence":
            # With the slash, a saved letter stays valid JSON when every \u0000 is cut from it.
            return r"PostgreSQL cannot store a NUL (\u0000/0x00) or a character that it lacks"
        return f"PostgreSQL refused it: {self.message}"


def as_failure(error: psycopg.Error, table: str | None = None) -> Failure:
    words = error.diag.message_primary or one_line(error)
    if not (sqlstate := error.sqlstate):
        known = (reason for text, reason in _CONNECTION_REASONS.items() if re.search(text, words))
        return Failure(words, next(known, Reason.UNREACHABLE))
    if _may_quote_a_row(error):
        words = (
            f"a trigger or a rule failed with SQLSTATE {sqlstate} ({type(error).__name__}). "
            "The message may quote a row, so look for it in PostgreSQL's log"
        )
    elif sqlstate == _LOCK_TIMEOUT:
        words = f"another session holds a lock that the write needs ({words})"
    known = (reason for start, reason in _REASONS.items() if sqlstate.startswith(start))
    return Failure(f"the table {table}: {words}" if table else words, next(known, Reason.OTHER))


def _may_quote_a_row(error: psycopg.Error) -> bool:
    """A failure goes to the log and to /status, which are not as private as events."""
    if isinstance(error, psycopg.DataError):
        return Fault.of(error).is_about_a_row
    sqlstate = error.sqlstate or ""
    if error.diag.context and sqlstate.startswith(_DOUBTFUL) and sqlstate != _NO_PRIVILEGE:
        return True
    return bool(error.diag.internal_query or _LANGUAGES.match(error.diag.source_file or ""))
