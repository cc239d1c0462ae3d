"""`where`: a SQL condition that chooses rows, and the pruning of files by their partition values.

DuckDB parses and evaluates the condition. It sees only the Arrow arrays that it is given here.
"""

import contextlib
import datetime
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import EmptyInputError, SettingError
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.tables import cells

#: Keywords and macros that read the clock or the session. DuckDB's catalogue does not mark them.
_CLOCK = re.compile(r"current_(date|time|timestamp|setting)|localtime(stamp)?|ago|pg_\w+")
#: The bound of a column that shows whether `column OPERATOR constant` can hold for any row.
_BOUND_FOR = {"<": "min", "<=": "min", ">": "max", ">=": "max"}
#: For each kind of node in DuckDB's syntax tree, the comparisons that it implies.
_IMPLIED = {
    "COMPARE_LESSTHAN": ["<"],
    "COMPARE_LESSTHANOREQUALTO": ["<="],
    "COMPARE_GREATERTHAN": [">"],
    "COMPARE_GREATERTHANOREQUALTO": [">="],
    "COMPARE_EQUAL": ["<=", ">="],
}

_Node = dict[str, Any]


@functools.cache
def _database(process: int) -> Any:
    """Return the process's own DuckDB, which can open no file, address or Python variable."""
    closed = {"enable_external_access": False, "python_enable_replacements": False}
    return duckdb.connect(config=cells.OFFLINE | closed).execute(cells.SET_UTC)


def _ask(query: str, *parameters: Any) -> Any:
    return _database(os.getpid()).cursor().execute(query, parameters).fetchone()[0]


def _statement_of(text: str) -> Any:
    """Return DuckDB's syntax tree of a query that has `text` as its condition."""
    # Line breaks end a comment in the text.
    return json.loads(_ask("SELECT json_serialize_sql(?)", f"SELECT 1 WHERE\n{text}\n"))


def _sql_of(node: _Node) -> str:
    query = _statement_of("true")
    query["statements"][0]["node"]["where_clause"] = node
    return _ask("SELECT json_deserialize_sql(?)", json.dumps(query)).partition(" WHERE ")[2]


def _nodes(tree: Any, *classes: str) -> Iterator[_Node]:
    """Yield the nodes of these classes, from anywhere in a syntax tree."""
    if isinstance(tree, dict) and tree.get("class") in classes:
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(child, dict | list):
            yield from _nodes(child, *classes)


def _columns_in(tree: Any) -> list[str]:
    """Return the names of the columns that a syntax tree refers to."""
    names = dict.fromkeys(node["column_names"][0] for node in _nodes(tree, "COLUMN_REF"))
    variables = [name for node in _nodes(tree, "LAMBDA") for name in _columns_in(node["lhs"])]
    return [name for name in names if name not in variables]


def _parse(text: str) -> _Node:
    """Return the syntax tree of a condition. Raise unless its value depends on the row alone."""
    found, [plain_query] = _statement_of(text), _statement_of("true")["statements"]
    if found["error"] and found["error_type"] == "parser":
        raise SettingError(f"where is not valid SQL: {found['error_message']}. Correct it.")
    queries = [statement["node"] for statement in found.get("statements", ())]
    tree = queries[0].get("where_clause") if queries else None
    is_alone = queries == [plain_query["node"] | {"where_clause": tree}]
    if not tree or not is_alone or any(_nodes(tree, "SUBQUERY", "WINDOW", "STAR")):
        raise SettingError(
            "where must be one condition on a row of this input, such as amount > 0, with no "
            "query, window or further statement. Remove the rest."
        )
    if unknown := {node["identifier"] for node in _nodes(tree, "PARAMETER")} - {"date"}:
        raise SettingError(f"where has the parameter ${min(unknown)}. The only one is $date.")
    calls = [node["function_name"].lower() for node in _nodes(tree, "FUNCTION")]
    unsteady = list(filter(_CLOCK.fullmatch, [*calls, *map(str.lower, _columns_in(tree))]))
    for call in _nodes(tree, "FUNCTION"):  # With one argument, `age` counts from today.
        if call["function_name"] == "age" and len(call.get("arguments") or call["children"]) < 2:
            unsteady.append("age")
    if unsteady := unsteady or [name for name in calls if name in _unsteady_functions()]:
        raise SettingError(
            f"where uses {unsteady[0]}, whose value could change between two scans of the rows. "
            "Remove it. For the run's date, write $date."
        )
    return tree


@functools.cache
def _unsteady_functions() -> list[str]:
    """Return the names of DuckDB's functions whose result does not follow from their arguments."""
    return _ask(
        "SELECT list(function_name) FROM duckdb_functions() "
        "WHERE stability = 'VOLATILE' OR stability <> 'CONSISTENT' AND len(parameters) = 0"
    )


def _on_bounds(node: _Node) -> str:
    """Return SQL on each column's "min NAME" and "max NAME" that is false only if no row matches.

    It follows comparisons of a column with a constant. Anything else may match.
    """

    def implied(column: _Node, operators: Sequence[str], constant: _Node) -> str:
        if len(column.get("column_names", ())) != 1 or any(_nodes(constant, *variable)):
            return "true"
        name, value = column["column_names"][0].replace('"', '""'), _sql_of(constant)
        tests = (f'coalesce("{_BOUND_FOR[o]} {name}" {o} ({value}), true)' for o in operators)
        return " AND ".join(tests)

    kind, variable = node["type"], ("COLUMN_REF", "COLLATE")
    if node["class"] == "CONJUNCTION":
        joiner = f" {kind.removeprefix('CONJUNCTION_')} "
        return joiner.join(f"({_on_bounds(child)})" for child in node["children"])
    if kind == "COMPARE_IN":
        column, *values = node["children"]
        return " OR ".join(implied(column, ["<=", ">="], value) for value in values)
    if kind == "COMPARE_BETWEEN":
        column, lower, upper = node["input"], node["lower"], node["upper"]
        return f"{implied(column, ['>='], lower)} AND {implied(column, ['<='], upper)}"
    if operators := _IMPLIED.get(kind):
        left, right = node["left"], node["right"]
        mirrored = [operator.translate(str.maketrans("<>", "><")) for operator in operators]
        return f"{implied(left, operators, right)} AND {implied(right, mirrored, left)}"
    return "true"


def _cast(values: Any, kind: Any) -> Any:
    """Cast an Arrow array. As text, a date may lack its leading zeros, as in 2027-1-2."""
    if pa.types.is_temporal(kind) and cells.is_text(values.type):
        for _ in ("month", "day"):
            values = pc.replace_substring_regex(values, r"^(\d{4}(?:-\d\d)?)-(\d)\b", r"\1-0\2")
    return values.cast(kind)


def _compared_type(values: Any, is_folder_name: bool) -> Any:
    """Return the type in which the values of a partition key are compared.

    A folder's name has no declared type, so month=09 is a number. A longer code such as 01234 is
    text, as are names that only their spelling tells apart.
    """
    if not cells.is_text(values.type):
        return values.type
    is_code = pc.any(pc.match_substring_regex(values, r"^0\d\d")).as_py()
    numbers = [pa.int64(), pa.float64()] if is_folder_name and not is_code else []
    for kind in (*cells.TIME_TYPES, *numbers):
        with contextlib.suppress(pa.ArrowInvalid):
            if len(_cast(values, kind).unique()) == len(values.unique()) or kind not in numbers:
                return kind
    return values.type


class _Term(NamedTuple):
    """One of the parts that AND joins at the top of a condition."""

    sql: str
    on_bounds: str
    columns: list[str]
    uses_date: bool


@dataclass(frozen=True, eq=False)
class Condition:
    """A checked SQL condition, with the value of `$date`. It can be sent to workers."""

    terms: list[_Term]
    date: datetime.date
    #: For each name that is a partition key: the key, its stored type, and the type to compare.
    keys: dict[str, tuple[str, Any, Any]] = field(default_factory=dict)
    #: The type in which a column is compared, if it holds dates or times as text.
    times: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, where: str, date: datetime.date | str | None) -> Self:
        """Parse and check the setting `where`. By default, `date` is today in UTC."""
        tree = _parse(where)
        terms = [
            _Term(_sql_of(n), _on_bounds(n), _columns_in(n), any(_nodes(n, "PARAMETER")))
            for n in (tree["children"] if tree["type"] == "CONJUNCTION_AND" else [tree])
        ]
        try:
            when = datetime.datetime.fromisoformat(str(date or datetime.datetime.now(datetime.UTC)))
        except ValueError:
            raise SettingError(f"date must be a date such as 2027-01-31, not {date!r}.") from None
        return cls(terms, when.date())

    @property
    def uses_date(self) -> bool:
        return any(term.uses_date for term in self.terms)

    @property
    def columns(self) -> list[str]:
        """The names in the condition, other than those of partition keys."""
        names = dict.fromkeys(name for term in self.terms for name in term.columns)
        return [name for name in names if name not in self.keys]

    def __repr__(self) -> str:
        """Return all that decides the chosen rows, for digests."""
        return repr(([term.sql for term in self.terms], self.uses_date and self.date))

    def holds(self, arrays: Sequence[Any], partition: Mapping[str, Any]) -> Array:
        """Return a mask of the rows for which the condition is true.

        `arrays` has an Arrow array for each of `columns`, and `partition` their file's values.
        """
        table = dict(zip(self.columns, arrays, strict=True))
        table |= {name: _cast(table[name], kind) for name, kind in self.times.items()}
        for name, value in self._key_values([partition]).items():
            table[name] = pa.repeat(value[0], len(arrays[0]))
        return self._evaluate([term.sql for term in self.terms], table)

    def may_hold(self, bounds: Sequence[tuple[Any, Any]], partition: Mapping[str, Any]) -> Array:
        """Return a mask of the row groups in which the condition may be true for some row.

        `bounds` has two Arrow arrays for each of `columns`: the lowest and the highest value in
        each row group, or null where that is unknown.
        """
        named, n_groups = dict(zip(self.columns, bounds, strict=True)), len(bounds[0][0])
        for name, value in self._key_values([partition]).items():
            named[name] = (pa.repeat(value[0], n_groups),) * 2
        table = {f"min {name}": low for name, (low, _) in named.items()}
        table |= {f"max {name}": high for name, (_, high) in named.items()}
        try:
            return self._evaluate([term.on_bounds for term in self.terms], table)
        except SettingError:  # Text can equal a number, but the two have no common order.
            return np.ones(n_groups, bool)

    def _key_values(self, partitions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {
            name: _cast(pa.array([values.get(key) for values in partitions], stored), compared)
            for name, (key, stored, compared) in self.keys.items()
        }

    def _evaluate(self, terms: list[str], columns: dict[str, Any]) -> Array:
        """Return a mask of the rows of Arrow `columns` for which all the SQL `terms` are true."""
        table = cells.for_duckdb(
            pa.table({name: cells.plain(own) for name, own in columns.items()})
        )
        condition = " AND ".join(f"({sql})" for sql in ["true", *terms])
        # `$date` is always named, so that it can always be bound. WHERE refuses aggregates.
        query = f"SELECT coalesce({condition}, false) AS mask, $date FROM cells "
        query += f"WHERE true OR {condition}"
        try:
            with _database(os.getpid()).cursor() as cursor:
                cursor.register("cells", table).execute(query, {"date": self.date})
                return np.asarray(cursor.fetchnumpy()["mask"])
        except duckdb.Error as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            typed = [column for column in table.schema if column.type != pa.null()]
            types = ", ".join(f"{column.name!r} is {column.type}" for column in typed)
            raise SettingError(f"Cannot evaluate where: {reason}. Here {types}.") from error

    def applied_to(self, manifest: Manifest) -> Manifest:
        """Return the manifest without the files that their partition values rule out.

        The terms that need other columns become the `condition` of the result.
        """
        partitions, keys = [entry.partition for entry in manifest.files], {}
        types = {c.name: c.type for c in manifest.snapshot.columns} if manifest.snapshot else {}
        types |= {key: pa.type_for_alias(kind) for key, kind in manifest.partition_types.items()}
        # A file that lacks a partition value may hold the column itself.
        shared = [key for key in types if all(key in values for values in partitions)]
        for name in self.columns:
            if (key := cells.spelling_in(shared, name)) in shared:
                values = pa.array([own[key] for own in partitions], types[key])
                compared = _compared_type(values, is_folder_name=key in manifest.partition_types)
                keys[name] = key, types[key], compared
        on_keys = [term for term in self.terms if set(term.columns) <= set(keys)]
        rest = replace(self, terms=[t for t in self.terms if t not in on_keys], keys=keys)
        table = rest._key_values(partitions) | {"(the file)": pa.nulls(len(partitions) or 1)}
        is_kept = self._evaluate([term.sql for term in on_keys], table) if on_keys else None
        if is_kept is not None and not is_kept.any():
            raise self.no_match(manifest.name)
        files = manifest.files if is_kept is None else itertools.compress(manifest.files, is_kept)
        return replace(manifest, files=tuple(files), condition=rest if rest.terms else None)

    def no_match(self, name: str) -> EmptyInputError:
        """Return the error for the input `name`, if none of its rows meets the condition."""
        when = f", with $date = {self.date}" if self.uses_date else ""
        return EmptyInputError(f"No row of {name} matches `where`{when}. Check the condition.")
