"""Adds rows to a table: by one COPY, and if a row spoils that, by a search on the server.

A search from here would cost a round trip, and a line in the server's log, for each bad row.
"""

from dataclasses import dataclass

import msgspec
import psycopg
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from psycopg import errors, sql

from forebay.sinks.base import Written
from forebay.sinks.by_table import add_refusals
from forebay.sinks.postgres.faults import NOT_ABOUT_A_ROW, Fault
from forebay.sinks.postgres.statements import Connection, copy_in, execute

_CSV = pyarrow.csv.WriteOptions(include_header=False)
_SEARCHED_ROWS = 2000  # in one transaction, each of which may take a subtransaction
_STORED = sql.SQL("SELECT id FROM {} WHERE id = ANY(ARRAY(SELECT json_array_elements_text({})))")

# Inserts runs of rows, which grow while they pass and shrink to one row where they fail. DO takes
# no parameters and returns nothing, so two settings carry them. A row comes in hex, so that text
# which the database can't hold fails that row only.
_SEARCH = sql.SQL("""
    #variable_conflict use_variable
    DECLARE
        given jsonb := current_setting('forebay.rows');
        faults jsonb[] := '{{}}';
        done int := 0;
        run int := 64;
        of_table text;
        of_constraint text;
    BEGIN
        WHILE done < jsonb_array_length(given) LOOP
            run := least(run, jsonb_array_length(given) - done);
            BEGIN
                INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE SELECT {values} FROM (
                    SELECT convert_from(decode(given ->> n, 'hex'), 'UTF8')::jsonb AS fields
                    FROM generate_series(done, done + run - 1) n OFFSET 0
                ) decoded;
                done := done + run;
                run := run * 2;
            EXCEPTION WHEN OTHERS OR assert_failure THEN
                IF SQLSTATE ~ {not_about_a_row} THEN
                    RAISE;
                ELSIF run = 1 THEN
                    GET STACKED DIAGNOSTICS of_table = TABLE_NAME, of_constraint = CONSTRAINT_NAME;
                    faults := array_append(
                        faults, jsonb_build_array(done, SQLSTATE, SQLERRM, of_table, of_constraint)
                    );
                    done := done + 1;
                END IF;
                run := greatest(run / 8, 1);
            END;
        END LOOP;
        PERFORM set_config('forebay.faults', to_jsonb(faults)::text, true);
    END
""")
# Inside the block, the rows would stay in pg_stat_statements.
_AROUND_SEARCH = sql.SQL("""
    SELECT FROM set_config('forebay.rows', {}, true);
    DO {};
    SELECT current_setting('forebay.faults')::jsonb
""")
# Writers take turns, and one that another has overtaken since it asked must start over.
_STILL_NEW = sql.SQL("""
    SELECT FROM set_config('forebay.ids', {ids}, true), pg_advisory_xact_lock(hashtext({lock}));
    DO {check};
""")
_CHECK_IDS = sql.SQL("""BEGIN IF EXISTS ({}) THEN
    RAISE serialization_failure USING MESSAGE = 'another collector has just stored the same event';
END IF; END""")


@dataclass
class Inserter:
    db: Connection
    table: str
    types: dict[str, str]  # of its columns
    asks_first: bool  # which ids it has, since its key would let a client's retry in

    def insert(self, rows: pa.Table, written: Written) -> None:
        """Commits the rows that the table lacks, and notes those that it can never take."""
        if self.asks_first:
            rows = self._not_stored(rows, written)
        if not (error := self._try_copy(rows)):
            return
        new = self._not_stored(rows, written)
        only_repeats = len(new) < len(rows) and isinstance(error, errors.UniqueViolation)
        if not new or (only_repeats and not self._try_copy(new)):
            return
        self._copy(new.slice(0, 0))  # what fails with no rows, such as a trigger, is no row's fault
        for start in range(0, len(new), _SEARCHED_ROWS):
            part = new.slice(start, _SEARCHED_ROWS)
            if reasons := self._insert_what_fits(part):
                # Another collector may have stored one meanwhile, or the batch may have it twice.
                stored = self._are_stored(part).to_pylist()
                refused = {row: reason for row, reason in reasons.items() if not stored[row]}
                written.notes.add("already_stored", len(reasons) - len(refused))
                add_refusals(written, part, refused)

    def _insert_what_fits(self, rows: pa.Table) -> dict[int, str]:
        """Returns, by number, why the others were refused."""
        reasons = {}
        for row, fault in self._search(rows).items():
            if fault.is_about_a_row:
                reasons[row] = fault.reason
            elif error := self._try_copy(rows.slice(row, 1)):  # whose error tells more
                reasons[row] = Fault.of(error).reason
        return reasons

    def _search(self, rows: pa.Table) -> dict[int, Fault]:
        texts = zip(*(column.cast(pa.string()).to_pylist() for column in rows.columns), strict=True)
        given = msgspec.json.encode(list(map(bytes.hex, map(msgspec.json.encode, texts)))).decode()
        values = (
            sql.SQL("(fields ->> {})::{}").format(place, sql.SQL(self.types[name]))
            for place, name in enumerate(rows.column_names)
        )
        block = _SEARCH.format(
            table=sql.Identifier(self.table),
            names=_names(rows),
            values=sql.SQL(", ").join(values),
            not_about_a_row=NOT_ABOUT_A_ROW,
        )
        search = _AROUND_SEARCH.format(given, block.as_string(self.db))
        [(faults,)] = execute(self.db, self._guard(rows) + search)
        return {row: Fault(*fields) for row, *fields in faults}

    def _try_copy(self, rows: pa.Table) -> psycopg.Error | None:
        """Returns an error that is about a row, and raises any other."""
        try:
            self._copy(rows)
        except psycopg.Error as error:
            if not Fault.of(error, rows).is_about_a_row:
                raise
            return error
        return None

    def _copy(self, rows: pa.Table) -> None:
        text = pa.BufferOutputStream()
        pyarrow.csv.write_csv(rows, text, _CSV)
        statement = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT csv)").format(
            sql.Identifier(self.table), _names(rows)
        )
        copy_in(self.db, self._guard(rows) + statement, memoryview(text.getvalue()).cast("B"))

    def _guard(self, rows: pa.Table) -> sql.Composed:
        if not self.asks_first:
            return sql.Composed([])
        given = sql.SQL("current_setting('forebay.ids')::json")
        check = _CHECK_IDS.format(_STORED.format(sql.Identifier(self.table), given))
        return _STILL_NEW.format(
            ids=_ids(rows), lock=f"forebay {self.table}", check=check.as_string(self.db)
        )

    def _not_stored(self, rows: pa.Table, written: Written) -> pa.Table:
        new = rows.filter(pc.invert(self._are_stored(rows)))
        written.notes.add("already_stored", len(rows) - len(new))
        return new

    def _are_stored(self, rows: pa.Table) -> pa.ChunkedArray:
        query = _STORED.format(sql.Identifier(self.table), _ids(rows))
        stored = [id for (id,) in execute(self.db, query)]
        return pc.is_in(rows["id"], pa.array(stored, pa.string()))


def _ids(rows: pa.Table) -> str:
    return msgspec.json.encode(rows["id"].to_pylist()).decode()


def _names(rows: pa.Table) -> sql.Composed:
    return sql.SQL(", ").join(map(sql.Identifier, rows.column_names))
