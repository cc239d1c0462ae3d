"""Labels as a table."""

import errno
import math
import re
from typing import Any

import duckdb
import numpy as np

from kmeans_dask.data.source import Ids
from kmeans_dask.data.stores.confirmed import ConfirmedArray
from kmeans_dask.data.stores.nodes import member, open_node
from kmeans_dask.data.tables.database import (
    Database,
    connect,
    identifier,
    is_out_of_memory,
    literal,
    refusal,
)
from kmeans_dask.data.writers.groups import RESULTS
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.locations import Location, filesystem

#: Rows staged at once. As Python strings, their ids take some tens of MB.
_BLOCK_ROWS = 2**18
#: DuckDB fills whatever it is given with staged rows, which it reads only once.
#: While it stages them, the process grows by about twice as much.
_MEMORY_SHARE, _MOST_MEMORY = 0.2, 2**29
#: Text that a spreadsheet would run. A plain signed number is safe.
_FORMULA, _NUMBER = r"^(\s*[-=+@]|[\t\r])", r"[-+]?\d+(\.\d+)?"
#: Results that a group may hold besides, and how each is exported.
_EXTRA = {
    "nearest": "CASE WHEN label >= 0 THEN nearest END",
    "nearest_distance": "CASE WHEN label >= 0 THEN nearest_distance END",
    "duplicate_of": "duplicate_of",
    "sampled": "sampled",
}


def write_table(labels: Location, path: Location, ids: Ids | None) -> None:
    """Write id, label and distance to a new .parquet or .csv file. Ids may count the rows."""
    (fs, target), group = filesystem(path), open_node(labels)
    as_csv = target.lower().endswith(".csv")
    if fs.exists(target):
        raise SettingError(f"{path} exists. Choose another path, or remove it yourself.")
    name, shape = _id_name(ids, group), member(group, "distance").shape
    if ids and ids.values.shape != shape:
        raise DataError(
            f"{ids.name!r} has shape {ids.values.shape}, but the rows have shape {shape}."
        )
    with connect(share=_MEMORY_SHARE, most=_MOST_MEMORY) as database:
        folder = database.folder
        try:
            database.execute(f"ATTACH {literal(f'{folder}/rows.db')} AS staged; USE staged")
            _stage(database, group, ids)
            column = _id_expression(database, ids, as_csv)
            name = f"'{name}" if as_csv and re.search(_FORMULA, name) else name
            distance = "CASE WHEN label >= 0 THEN distance END AS distance"
            extra = "".join(f", {_EXTRA[column]} AS {column}" for column in _extras_of(group))
            extra += ', "row"' * _needs_row_numbers(ids, group)
            query = f"SELECT {column} AS {identifier(name)}, label, {distance}{extra} FROM labelled"
            draft = f"{folder}/labels.{'csv' if as_csv else 'parquet'}"
            database.execute(f"COPY ({query}) TO {literal(draft)}")
        except duckdb.IOException as error:
            code = errno.ENOSPC if "space" in str(error) else errno.EIO
            raise OSError(code, str(error), folder) from error
        except duckdb.Error as error:
            if is_out_of_memory(error):
                raise refusal(f"Writing {path}", "export shorter ids") from error
            raise
        fs.put_file(draft, target)


def _extras_of(group: Any) -> list[str]:
    """A coordinate that was copied from the input may have such a name, and is no result."""
    return [name for name in _EXTRA if name in group.attrs.get(RESULTS, "").split()]


def _needs_row_numbers(ids: Ids | None, group: Any) -> bool:
    """`duplicate_of` names a row by its number, which no other column then gives."""
    return ids is not None and "duplicate_of" in _extras_of(group)


def _id_name(ids: Ids | None, group: Any) -> str:
    taken = ("label", "distance", "", *_extras_of(group), *["row"] * _needs_row_numbers(ids, group))
    return "id" if ids is None or ids.name.lower() in taken else ids.name


def _whole(array: Any) -> ConfirmedArray:
    """We store every chunk, so an absent one is lost, and must not be exported as skipped rows."""
    confirmed = ConfirmedArray(array)
    if absent := confirmed.inventory.first_absent:
        raise DataError(f"{confirmed.name} lacks the chunk {absent[0]}. Write the labels again.")
    return confirmed


def _column(array: ConfirmedArray, region: tuple[slice, ...], list_shape: tuple[int, ...]) -> Any:
    import pandas
    import pyarrow

    values = array.read((*region, *(slice(0, size) for size in list_shape))).ravel()
    if not list_shape:
        return values
    ends = np.arange(0, len(values) + 1, list_shape[0], dtype=np.int32)
    return pandas.arrays.ArrowExtensionArray(pyarrow.ListArray.from_arrays(ends, values))


def _stage(database: Database, group: Any, ids: Ids | None) -> None:
    import pandas

    shape = group["labels"].shape
    names = {"label": "labels", "distance": "distance"} | {name: name for name in _extras_of(group)}
    arrays = {column: _whole(group[name]) for column, name in names.items()}
    lists = {column: group[name].shape[len(shape) :] for column, name in names.items()}
    width = math.prod(shape[1:])
    step = max(1, _BLOCK_ROWS // (width * max(map(math.prod, lists.values()))))
    for start in range(0, shape[0], step):
        here = slice(start, min(start + step, shape[0]))
        region = (here, *(slice(0, side) for side in shape[1:]))
        block = {name: _column(array, region, lists[name]) for name, array in arrays.items()}
        numbers = np.arange(len(block["label"])) + start * width
        keys = numbers if ids is None else ids.values[here].ravel()
        keys = keys.astype(str) if keys.dtype.kind == "S" else keys
        block["id"] = keys.astype(object) if keys.dtype.kind in "TU" else keys
        block |= {"row": numbers} if _needs_row_numbers(ids, group) else {}
        database.connection.register("block", pandas.DataFrame(block))
        into = "INSERT INTO labelled" if start else "CREATE TABLE labelled AS"
        database.execute(f"{into} FROM block")


def _id_expression(database: Database, ids: Ids | None, as_csv: bool) -> str:
    if ids is None or ids.values.dtype.kind not in "OSTU":
        return "id"
    if as_csv:
        runs = f"regexp_matches(id, '{_FORMULA}') AND NOT regexp_full_match(id, '{_NUMBER}')"
        return f"CASE WHEN {runs} THEN chr(39) || id ELSE id END"
    # A converted table's ids are text. They get their type back, if that changes none of them.
    kind = ids.sql_type or "BIGINT"
    if not re.fullmatch(r"U?(TINY|SMALL|BIG)INT|U?INTEGER|UUID|DATE|TIMESTAMP|DOUBLE", kind):
        return "id"
    same = f"SELECT bool_and(try_cast(id AS {kind})::VARCHAR IS NOT DISTINCT FROM id) FROM labelled"
    return f"id::{kind}" if database.execute(same).fetchone()[0] else "id"
