"""Writes a model as one SQL query, which prepares each row of a table and labels it.

The query is a chain of steps. Each computes some columns from those of the step before. It is
written in DuckDB's dialect, and sqlglot quotes all names and texts and translates the whole.
"""

from collections.abc import Iterable, Sequence
from typing import get_args

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.engine.chunks import Transform
from kmeans_dask.errors import SettingError
from kmeans_dask.io.columns import FIRST_HASH, spellings
from kmeans_dask.io.manifest import import_extra
from kmeans_dask.model import transforms
from kmeans_dask.model.model import Model

#: The most columns of one step. PostgreSQL allows 1,664 in a select list.
_MOST_COLUMNS = 1600
#: The most numbers in the centres and the projections. They make 2 MB of text, which is more than
#: some warehouses accept, and which a database takes seconds to plan.
_MOST_TERMS = 50_000
#: A query of more characters stays on one line. Nobody reads it, and indenting doubles its size.
_LONGEST_INDENTED = 100_000
#: Only values up to this size are compared as numbers. That leaves out NaN in every dialect.
_LARGEST_VALUE = 1e150
#: The characters that are stripped from text: tab, line ends, and the usual kinds of space.
_BLANKS = "' ' || CHR(9) || CHR(10) || CHR(13) || CHR(160) || CHR(12288)"
#: The name of one array column, or a name for each feature, or None for the model's own names.
_Columns = str | Sequence[str] | None


def model_to_sql(model: Model, table: str, dialect: str, columns: _Columns) -> str:
    """Return the query. The arguments are those of `Clusterer.to_sql`."""
    if dialect not in (dialects := get_args(defaults.SqlDialect)):
        raise SettingError(f"dialect must be one of {', '.join(dialects)}, not {dialect!r}.")
    if not (isinstance(table, str) and all(table.split("."))):
        raise SettingError(f"table must be the name of a table or a view, not {table!r}.")
    order, offsets = model.flat_rule("SQL")
    matrices = [t.forward for t in model.transforms if isinstance(t, transforms.Whitening)]
    n_terms = model.assigner.centres.size + sum(matrix.size for matrix in matrices)
    if n_terms > _MOST_TERMS or max(model.n_clusters, len(model.column_names)) > _MOST_COLUMNS:
        raise SettingError(
            f"A model of {model.n_clusters:,} clusters and {len(model.column_names):,} features is "
            f"too large for SQL. The limits are {_MOST_COLUMNS:,} of each, and {_MOST_TERMS:,} "
            "numbers in its centres and projections. Export it to ONNX, or use predict."
        )
    query = _Query(dialect)
    values = _read(query, model, _inputs(query, model, columns))
    for transform in model.unit_transforms:
        values = query.step(_transformed(query, transform, values))
    metric = model.assigner.metric
    term = "ABS({} - {})" if metric.norm == "absolute" else "POWER({} - {}, 2)"
    costs = query.step(_sum(_each(term, values, row)) for row in model.assigner.centres[order])
    totals = [f"{c} + {_number(o)}" if o else c for c, o in zip(costs, offsets, strict=True)]

    # A step of its own, or a database would work it out again for each branch of a CASE.
    [least] = query.step([f"LEAST({', '.join([*totals, totals[0]])})"])

    def of_nearest(results: Iterable[object]) -> str:
        return f"CASE {least} {' '.join(map('WHEN {} THEN {}'.format, totals, results))} END"

    cost = f"{_number(metric.cost_factor)} * {of_nearest(costs)}"
    distance = f"SQRT({cost})" if metric.cost_is_squared else cost
    names = [model.result_name(name) for name in ("label", "distance")]
    results = f"COALESCE({of_nearest(order)}, -1) AS {names[0]}, {distance} AS {names[1]}"
    return query.text(results, table)


class _Query:
    """The steps of a query, in DuckDB's dialect until `text` translates them."""

    def __init__(self, dialect: str) -> None:
        self.dialect = dialect
        self._sqlglot = import_extra("sqlglot", "sql", "to_sql")
        self._steps: list[dict[str, str]] = []  #: Each step's expressions, by their names.

    def name(self, name: str) -> str:
        return self._sqlglot.exp.to_identifier(name, quoted=True).sql("duckdb")

    def texts(self, texts: Iterable[str]) -> str:
        """Return the texts as a list of literals, for `IN`."""
        literals = map(self._sqlglot.exp.Literal.string, sorted(texts))
        return f"({', '.join(literal.sql('duckdb') for literal in literals)})"

    def step(self, expressions: Iterable[str]) -> list[str]:
        """Add a step that computes the expressions, and return the names of their columns."""
        step = {f"kmeans_{len(self._steps)}_{j}": text for j, text in enumerate(expressions)}
        self._steps.append(step)
        return list(step)

    def text(self, results: str, table: str) -> str:
        """Return the query that gives the table's own columns, and then `results`."""
        source, kept = f"{self._table(table)} AS source", "source.*"
        for number, step in enumerate(self._steps):
            computed = ", ".join(f"{text} AS {name}" for name, text in step.items())
            if self.dialect == "postgres":
                # It has no EXCLUDE. OFFSET stops it from repeating a step at each of its uses.
                source += f" CROSS JOIN LATERAL (SELECT {computed} OFFSET 0) AS step_{number}"
            else:
                source, kept = f"(SELECT {kept}, {computed} FROM {source}) AS step_{number}", "*"
        if self.dialect != "postgres":
            kept = f"* EXCLUDE ({', '.join(name for step in self._steps for name in step)})"
        query = f"SELECT {kept}, {results} FROM {source}"
        pretty = len(query) < _LONGEST_INDENTED
        return self._sqlglot.transpile(query, "duckdb", self.dialect, pretty=pretty)[0]

    def _table(self, table: str) -> str:
        """Return a table's name with each part quoted. Dots divide it, unless they are quoted."""
        try:
            parts = self._sqlglot.to_table(table, dialect=self.dialect).parts
            names = [part.name for part in parts if isinstance(part, self._sqlglot.exp.Identifier)]
        except (self._sqlglot.errors.SqlglotError, ValueError):
            names = []
        is_understood = names and ('"' in table or "`" in table)
        return ".".join(map(self.name, names if is_understood else table.split(".")))


def _inputs(query: _Query, model: Model, columns: _Columns) -> list[str]:
    """Return the expression for each of the model's raw columns."""
    if isinstance(columns, str):
        return [f"source.{query.name(columns)}[{j + 1}]" for j in range(model.n_features)]
    if len(columns := model.input_names if columns is None else columns) != model.n_features:
        raise SettingError(f"`columns` has {len(columns)} names for {model.n_features} features.")
    dialect, n_distinct = query.dialect, len({*map(str.lower, columns)})
    if dialect not in ("postgres", "snowflake") and n_distinct < len(columns):
        raise SettingError(f"{dialect} cannot tell names apart by case. Give other `columns`.")
    return [f"source.{query.name(name)}" for name in columns]


def _read(query: _Query, model: Model, inputs: list[str]) -> list[str]:
    """Add the steps that impute and one-hot encode. A missing value that is left is NULL."""
    encoding = model.encoding or transforms.Encoding(None, [[]] * len(inputs), [[]] * len(inputs))
    markers, null_values = model.markers.numbers, model.markers.null_values

    def cell(column: str, categories: list[str]) -> str:
        text = f"TRIM(CAST({column} AS TEXT), {_BLANKS})"
        if categories:
            missing = spellings("", *null_values, *map(str, markers)) | {"nan", "NaN"}
            listed = query.texts(missing - spellings(*categories))
            return f"CASE WHEN {text} NOT IN {listed} THEN {text} END"
        if not null_values and query.dialect != "postgres":  # It cannot cast a boolean to a float.
            return f"CAST({column} AS DOUBLE)"
        return (
            f"CASE WHEN {text} = 'true' THEN 1 WHEN {text} = 'false' THEN 0 "
            f"WHEN {text} NOT IN {query.texts(['', *null_values])} THEN CAST({text} AS DOUBLE) END"
        )

    encoded = []
    for j, value in enumerate(query.step(map(cell, inputs, encoding.names))):
        for code, name in zip(encoding.codes[j], encoding.names[j], strict=True):
            texts = spellings(name, repr(code)) if code < FIRST_HASH else spellings(name)
            test = "IS NULL" if code == transforms.MISSING_CODE else f"IN {query.texts(texts)}"
            others = "ELSE" if model.imputes else f"WHEN {value} IS NOT NULL THEN"
            encoded.append(f"CASE WHEN {value} {test} THEN 1e0 {others} 0e0 END")
        if not encoding.codes[j]:
            tests = [f"ABS({value}) <= {_number(_LARGEST_VALUE)}"]
            tests += [f"{value} <> {_number(marker)}" for marker in markers]
            fill = "NULL" if encoding.fills is None else _number(encoding.fills[j])
            encoded.append(f"CASE WHEN {' AND '.join(tests)} THEN {value} ELSE {fill} END")
    return query.step(f"CAST({value} AS DOUBLE)" for value in encoded)


def _transformed(query: _Query, transform: Transform, values: list[str]) -> Iterable[str]:
    """Return the expressions of a transform's result. `values` name the columns of its input."""
    match transform:
        case transforms.Logarithm(columns=logged):
            logs = _each("SIGN({0}) * LN(1 + ABS({0}))", values)
            return [logs[j] if j in logged else value for j, value in enumerate(values)]
        case transforms.Scaling(mean=mean, scale=scale):
            return _each("({} - {}) / {}", values, mean, scale)
        case transforms.Whitening(mean=mean, forward=matrix):
            values = query.step(_each("{} - {}", values, mean))
            return [_sum(_each("{} * {}", values, row)) for row in matrix]
        case transforms.UnitLength():
            [length] = query.step([f"NULLIF(SQRT({_sum(_each('POWER({}, 2)', values))}), 0)"])
            return [f"{value} / {length}" for value in values]
    raise SettingError(f"SQL cannot express the transform {type(transform).__name__}. Use predict.")


def _each(pattern: str, values: list[str], *numbers: Iterable[float]) -> list[str]:
    """Fill in the pattern for each of `values`, with its item of each array in `numbers`."""
    return [*map(pattern.format, values, *(map(_number, array) for array in numbers))]


def _number(value: float) -> str:
    """Return a literal with all of a float's digits. Without an exponent, it would be a decimal."""
    text = np.format_float_scientific(value, trim="-")
    return f"({text})" if text.startswith("-") else text


def _sum(terms: list[str]) -> str:
    """Return the sum of the terms as a balanced tree, since parsers limit the depth of nesting."""
    half = len(terms) // 2
    return f"({_sum(terms[:half])} + {_sum(terms[half:])})" if half else terms[0]
