"""Refuses, from its parsed form, all but one SELECT over the streams.

DuckDB's own locks (`sandbox.py`) cover files, extensions and changes to settings. They still let a
query read settings and the catalog, write in memory, and run SQL that it gives as text.
"""

import json
import re
from collections.abc import Collection
from functools import cache
from typing import Any

import duckdb

from forebay.query.console.limits import BadQuery

Node = dict[str, Any]

_QUERIES = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE"}
_PLAIN_SOURCES = {"EMPTY", "EXPRESSION_LIST", "JOIN", "PIVOT", "SUBQUERY"}
_TABLE_FUNCTIONS = {"generate_series", "json_each", "json_tree", "range", "unnest"}
_LISTS_OF_TABLES = {'"tables"', "__show_tables_expanded"}
# The other functions that DuckDB calls volatile change its state, or tell of it.
_HARMLESS_VOLATILE = {"error", "gen_random_uuid", "random", "uuid", "uuidv4", "uuidv7"}
# These read settings, plan SQL that is given as text, or trust bytes to be DuckDB's own.
_INNER_FUNCTIONS = re.compile(
    r"current_setting|getenv|getvariable|json_(de)?serialize_\w+|index_key|__internal\w+"
    r"|combine(_aggr)?|finalize|to_aggregate_state|variant_bytes_to_variant"
)
# Where a WITH is out of scope, DuckDB would take such a name for a file or a view of its own.
_OUTSIDE_NAME = re.compile(r"(duckdb|pg|pragma|sqlite)_.*|.*[./:\\].*", re.DOTALL)


def check_query(database: duckdb.DuckDBPyConnection, sql: str, tables: Collection[str]) -> None:
    """Raises BadQuery. It only parses, so nothing that the query names is opened."""
    nodes = _parse(database, sql)
    named = {entry["key"].lower() for n in nodes for entry in n.get("cte_map", {}).get("map", [])}
    for name in filter(_OUTSIDE_NAME.fullmatch, named):
        raise BadQuery(f"WITH may not use the name {name}, which could be a file's or DuckDB's")
    known: set[tuple[str, ...]] = {(name,) for name in named}
    known |= {(*schema, name.lower()) for name in tables for schema in ((), ("main",))}
    for node in nodes:
        kind = str(node.get("type"))
        if kind.endswith("_NODE") and kind not in _QUERIES:
            raise _not_a_select()
        if "sample" in node and kind not in _QUERIES:  # only queries and their sources have one
            _check_source(node, known)
        if (name := node.get("function_name", "").lower()) in _refused_functions():
            raise BadQuery(f"the console does not allow the function {name}")


def _parse(database: duckdb.DuckDBPyConnection, sql: str) -> list[Node]:
    """Every object in the statement's tree."""
    nodes: list[Node] = []

    def keep(node: Node) -> Node:
        nodes.append(node)
        return node

    if "\0" in sql:  # one parser might stop there, and another go on
        raise BadQuery("the SQL has a NUL character: write chr(0)")
    [(text,)] = database.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()
    try:
        tree = json.loads(text, object_hook=keep)
    except RecursionError:
        raise BadQuery("the SQL is nested too deeply") from None
    if tree.get("error_type") == "parser":
        raise BadQuery(f"Parser Error: {tree['error_message']}")
    if len(tree.get("statements", [])) != 1:
        if re.search(r"\bpivot\b", sql, re.I):  # which would make a type of the values first
            raise BadQuery(
                "in the console, a PIVOT must list its values, as in ON type IN ('click', 'view'). "
                "SELECT DISTINCT finds them, and forebay query needs no list."
            )
        raise _not_a_select()
    return nodes


def _check_source(node: Node, tables: Collection[tuple[str, ...]]) -> None:
    match node["type"]:
        case "BASE_TABLE":
            path = node["qualified_name"]["path"]
            if tuple(map(str.lower, path)) not in tables:
                raise BadQuery(
                    f"there is no table {'.'.join(path)}. The console reads only the streams, "
                    "which SHOW TABLES lists."
                )
        case "TABLE_FUNCTION":
            name = node["function"].get("function_name", "")
            if name.lower() not in _TABLE_FUNCTIONS:
                allowed = ", ".join(sorted(_TABLE_FUNCTIONS))
                raise BadQuery(f"the console does not allow FROM {name}(), only {allowed}")
        case "SHOW_REF":  # SHOW NAME may show a setting
            is_list = node["show_type"] == "SHOW_SPECIAL" and node["table_name"] in _LISTS_OF_TABLES
            if not is_list and not (node["query"] and not node["table_name"]):
                raise BadQuery("the console allows SHOW TABLES, DESCRIBE and SUMMARIZE")
        case kind if kind not in _PLAIN_SOURCES:
            raise _not_a_select()


def _not_a_select() -> BadQuery:
    return BadQuery(
        "the console only reads: run one SELECT, EXPLAIN, DESCRIBE, SUMMARIZE or SHOW TABLES"
    )


@cache
def _refused_functions() -> set[str]:
    """From DuckDB's own list. A test fails when that has a function which nobody has judged."""
    with duckdb.connect() as database:
        functions = database.execute(
            "SELECT lower(function_name), function_type, stability, lower(macro_definition) "
            "FROM duckdb_functions()"
        ).fetchall()
    refused = {
        name
        for name, _, stability, _ in functions
        if _INNER_FUNCTIONS.fullmatch(name)
        or (stability == "VOLATILE" and name not in _HARMLESS_VOLATILE)
    }
    macros = [(name, set(re.findall(r"\w+", sql))) for name, k, _, sql in functions if k == "macro"]
    while more := {name for name, words in macros if words & {"select", *refused}} - refused:
        refused |= more
    return refused
