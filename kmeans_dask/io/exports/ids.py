"""Finding ids that are missing or repeated, and the type in which a column is exported."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_dask.errors import DataError
from kmeans_dask.events import Listener
from kmeans_dask.io.columns import Column, cell_blocks
from kmeans_dask.io.resources import MapFunction, task_slices, wherever_possible
from kmeans_dask.io.tables.cells import is_text, plain, plain_type
from kmeans_dask.io.tables.database import connect, for_duckdb
from kmeans_dask.io.tables.ingest import SQL_TYPES

#: Rows in a task, whose hashes take 8 MB.
_TASK_ROWS = 2**20
#: Equal hashes of unequal ids are rare, so a few pairs are enough to look at.
_PAIRS = 8
#: Ids in no order do not rise for so long by chance.
_FIRST_ROWS = 64


def _tasks(column: Column) -> list[slice]:
    least = max(1, _TASK_ROWS // math.prod(column.shape[1:]))
    return task_slices(column.shape[0], least, column.task_cuts())


def _blocks(column: Column, rows: slice) -> Iterator[Any]:
    most_rows = max(1, _TASK_ROWS // math.prod(column.shape[1:]))
    return (plain(cells) for _, [cells] in cell_blocks([column], rows, most_rows))


def check_ids(ids: Column, spread: MapFunction, listener: Listener, are_needed: bool) -> None:
    if _only_rise(ids, spread):
        return
    where, n_rows, first_gap = f"{ids.origin}: {ids.name!r}", 0, None
    with connect() as database:
        database.execute("CREATE TABLE seen (code UBIGINT, place BIGINT)")
        for codes in wherever_possible(spread, functools.partial(_hashes, ids), _tasks(ids)):
            if codes.null_count and first_gap is None:
                first_gap = n_rows + pc.index(codes.is_null(), True).as_py()
            places = np.arange(n_rows, n_rows + len(codes))
            n_rows += len(codes)
            present = pa.table({"code": codes, "place": places}).drop_null()
            database.from_arrow(present).insert_into("seen")
        if first_gap is not None:
            complaint = (
                f"{where} has a missing id at row {first_gap} (counting from 0). Fill it in, or "
                "name another `id_column`."
            )
            if are_needed:
                raise DataError(complaint)
            listener.warning(complaint)
        repeats = "SELECT min(place), max(place) FROM seen GROUP BY code HAVING count(*) > 1"
        pairs = database.execute(f"{repeats} ORDER BY 1 LIMIT {_PAIRS}").fetchall()
    for first, last in pairs:
        if (value := _id_at(ids, first)) == _id_at(ids, last):
            listener.warning(
                f"{where} has the repeated id {str(value)[:80]!r}, at rows {first} and {last} "
                "(counting from 0), so a join on it would multiply rows. Name another `id_column`."
            )
            return


def _only_rise(ids: Column, spread: MapFunction) -> bool:
    """Ids often do, and then none repeats. Others mostly show it in their first rows."""
    if _ends_if_rising(ids, slice(0, min(ids.shape[0], _FIRST_ROWS))) is None:
        return False
    ends = list(wherever_possible(spread, functools.partial(_ends_if_rising, ids), _tasks(ids)))
    rising = [pair for pair in ends if pair]
    return rising == ends and all(a[1] < b[0] for a, b in itertools.pairwise(rising))


def _ends_if_rising(ids: Column, rows: slice) -> tuple[int, int] | None:
    ends = None
    for block in _blocks(ids, rows):
        if not pa.types.is_integer(block.type) or block.null_count:
            return None
        values = block.to_numpy()
        if (ends and values[0] <= ends[1]) or (values[1:] <= values[:-1]).any():
            return None
        ends = ends[0] if ends else int(values[0]), int(values[-1])
    return ends


def _hashes(ids: Column, rows: slice) -> Any:
    """Null for a missing id."""
    found = []
    with connect() as database:
        for block in _blocks(ids, rows):
            if is_text(block.type):
                is_gap = pc.equal(block, "").fill_null(True)
            else:
                is_gap = block.is_null(nan_is_null=True)
            relation = database.from_arrow(for_duckdb(pa.table({"id": block})))
            codes = pa.table(relation.select("hash(id)"))[0]
            found.append(pc.if_else(is_gap, None, plain(codes)))
    return pa.concat_arrays(found)


def _id_at(ids: Column, row: int) -> Any:
    line, place = divmod(row, math.prod(ids.shape[1:]))
    return ids.reader()(slice(line, line + 1))[place]


def exported_type(column: Column, spread: MapFunction) -> Any:
    """The type to which a column is converted for export, or None. No value is ever changed.

    Text gets back the type that it had. Times in nanoseconds, which Spark cannot read from Parquet,
    become microseconds.
    """
    kind = column.reader()(slice(0, 1)).type
    candidates = []
    if column.former_type is not None and is_text(plain_type(kind)):
        kind = SQL_TYPES.get(column.former_type or "BIGINT", kind)
        candidates = [] if is_text(plain_type(kind)) else [kind]
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        candidates.insert(0, pa.timestamp("us", kind.tz))
    for candidate in candidates:
        check = functools.partial(_keeps_its_values, column, candidate)
        if check(slice(0, 1)) and all(wherever_possible(spread, check, _tasks(column))):
            return candidate
    return None


def converted(cells: Any, kind: Any) -> Any:
    if not is_text(cells.type):
        return cells.cast(kind)
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    if pa.types.is_timestamp(kind) and pc.any(pc.match_substring_regex(cells, r"\.\d{7}")).as_py():
        cells = cells.cast(pa.timestamp("ns"))  # No other unit parses so many digits.
    return cells.cast(kind)


def _keeps_its_values(column: Column, kind: Any, rows: slice) -> bool:
    for cells in _blocks(column, rows):
        try:
            again = converted(cells, kind).cast(cells.type)
        except pa.ArrowInvalid:
            return False
        # Text that never was a number may have leading zeros.
        if column.former_type == "" and not again.fill_null("").equals(cells):
            return False
    return True
