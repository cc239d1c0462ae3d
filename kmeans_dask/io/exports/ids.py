"""Checking ids for missing and repeated values, and choosing the type of an exported column."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_dask.errors import DataError
from kmeans_dask.events import Listener
from kmeans_dask.io.columns import Column, cell_blocks, cells_at
from kmeans_dask.io.resources import MapFunction, Result, map_with_fallback, task_slices
from kmeans_dask.io.tables.cells import SQL_TYPES, connect, for_duckdb, is_text, plain, plain_type

#: Rows in one task. Their hashes take 8 MB.
_TASK_ROWS = 2**20
#: Pairs of equal hashes whose ids are compared. Unequal ids rarely collide, so a few are enough.
_PAIRS = 8
#: Rows that are tested first for increasing ids. Unsorted ids never rise this long by chance.
_FIRST_ROWS = 64


def _task_length(column: Column) -> int:
    """Return the length of a task's range along the first dimension of a column."""
    return max(1, _TASK_ROWS // math.prod(column.shape[1:]))


def _in_tasks(task: Callable[..., Result], column: Column, mapper: MapFunction) -> Iterator[Result]:
    """Yield `task(column, rows)` for consecutive row ranges, computed on the workers."""
    tasks = task_slices(column.shape[0], _task_length(column), column.task_cuts())
    return map_with_fallback(mapper, functools.partial(task, column), tasks)


def _blocks(column: Column, rows: slice) -> Iterator[Any]:
    """Yield a row range of a column as Arrow arrays of bounded size."""
    return (plain(cells) for _, [cells] in cell_blocks([column], rows, _task_length(column)))


def check_ids(ids: Column, mapper: MapFunction, listener: Listener, are_needed: bool) -> None:
    """Warn of a repeated id. A missing id is an error if `are_needed`, and otherwise a warning.

    Workers hash the ids. DuckDB then looks for equal hashes, on disk if they outgrow its memory.
    """
    if _are_increasing(ids, mapper):
        return
    where, n_rows, first_missing = f"{ids.origin}: {ids.name!r}", 0, None
    with connect() as database:
        database.execute("CREATE TABLE seen (code UBIGINT, place BIGINT)")
        for codes in _in_tasks(_hashes, ids, mapper):
            if codes.null_count and first_missing is None:
                first_missing = n_rows + pc.index(codes.is_null(), True).as_py()
            places = np.arange(n_rows, n_rows + len(codes))
            n_rows += len(codes)
            present = pa.table({"code": codes, "place": places}).drop_null()
            database.from_arrow(present).insert_into("seen")
        if first_missing is not None:
            complaint = f"{where} has a missing id at row {first_missing} (counting from 0). "
            complaint += "Fill it in, or name another `id_column`."
            if are_needed:
                raise DataError(complaint)
            listener.warning(complaint)
        repeats = "SELECT min(place), max(place) FROM seen GROUP BY code HAVING count(*) > 1"
        pairs = database.execute(f"{repeats} ORDER BY 1 LIMIT {_PAIRS}").fetchall()
    for first, last in pairs:
        value, other = cells_at(ids, np.array([first, last]))
        if value == other:
            listener.warning(
                f"{where} has the repeated id {str(value)[:80]!r}, at rows {first} and {last} "
                "(counting from 0), so a join on it would multiply rows. Name another `id_column`."
            )
            return


def _are_increasing(ids: Column, mapper: MapFunction) -> bool:
    """Return whether the ids are strictly increasing integers, which proves that none repeats."""
    if not _ends_if_increasing(ids, slice(0, min(ids.shape[0], _FIRST_ROWS))):
        return False
    ends = list(_in_tasks(_ends_if_increasing, ids, mapper))
    return all(ends) and all(a[1] < b[0] for a, b in itertools.pairwise(ends))


def _ends_if_increasing(ids: Column, rows: slice) -> tuple[int, ...]:
    """Return the first and last id of a row range if its ids are increasing integers, or ()."""
    ends: tuple[int, ...] = ()
    for block in _blocks(ids, rows):
        if not pa.types.is_integer(block.type) or block.null_count:
            return ()
        values = block.to_numpy()
        if (ends and values[0] <= ends[1]) or (values[1:] <= values[:-1]).any():
            return ()
        ends = ends[0] if ends else int(values[0]), int(values[-1])
    return ends


def _hashes(ids: Column, rows: slice) -> Any:
    """Return a 64-bit hash of each id in a row range, with null for a missing id."""
    found = []
    with connect() as database:
        for block in _blocks(ids, rows):
            is_missing = block.is_null(nan_is_null=True)
            if is_text(block.type):
                is_missing = pc.or_kleene(is_missing, pc.equal(block, ""))
            relation = database.from_arrow(for_duckdb(pa.table({"id": block})))
            codes = pa.table(relation.select("hash(id)"))[0]
            found.append(pc.if_else(is_missing, None, plain(codes)))
    return pa.concat_arrays(found)


def exported_type(column: Column, mapper: MapFunction) -> Any:
    """Return the Arrow type to which a column is cast for export, or None to leave it as it is.

    Ids that were stored as text get back their former type. Times in nanoseconds, which Spark
    cannot read from Parquet, become microseconds. A type is chosen only if the cast changes no
    value.
    """
    kind = column.reader()(slice(0, 1)).type
    candidates = []
    if column.former_type is not None and is_text(plain_type(kind)):
        kind = SQL_TYPES.get(column.former_type or "BIGINT", kind)
        candidates = [] if is_text(plain_type(kind)) else [kind]
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        candidates.insert(0, pa.timestamp("us", kind.tz))
    for candidate in candidates:
        check = functools.partial(_keeps_its_values, candidate)
        if check(column, slice(0, 1)) and all(_in_tasks(check, column, mapper)):
            return candidate
    return None


def cast_for_export(cells: Any, kind: Any) -> Any:
    """Cast cells to the type that `exported_type` chose, if any. Empty text then becomes null."""
    if kind is not None and is_text(cells.type):
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
        if pa.types.is_timestamp(kind) and pc.match_substring_regex(cells, r"\.\d{7}").true_count:
            cells = cells.cast(pa.timestamp("ns"))  # No other unit parses so many digits.
    return cells if kind is None else cells.cast(kind)


def _keeps_its_values(kind: Any, column: Column, rows: slice) -> bool:
    """Return whether a row range of a column can be cast to the Arrow type `kind` without loss."""
    for cells in _blocks(column, rows):
        try:
            again = cast_for_export(cells, kind).cast(cells.type)
        except pa.ArrowInvalid:
            return False
        # The ids of a text table may have leading zeros, which a number would lose.
        if column.former_type == "" and not again.fill_null("").equals(cells):
            return False
    return True
