"""Labels as a table."""

import errno
import re
import tempfile
from typing import Any

import duckdb
import numpy as np

from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.locations import Location, absolute, filesystem
from kmeans_dask.storage.stores import IDS, ROLES, member, open_node
from kmeans_dask.storage.tables.database import connect, identifier, literal

_BLOCK_ROWS = 2**19
#: Text that a spreadsheet would run. A plain signed number is safe.
_FORMULA, _NUMBER = r"^(\s*[-=+@]|[\t\r])", r"[-+]?\d+(\.\d+)?"


def export_labels(
    labels: Location, path: Location, *, data: Location | None = None, id_column: str | None = None
) -> None:
    """Write id, label and distance to a new .parquet or .csv file, in the input's order.

    `labels` is what `write_labels(distances=True)` wrote. Ids come from the array `id_column` of
    the store `data`, or from the id column of a converted table. Otherwise they count the rows.
    """
    (fs, target), group = filesystem(path), open_node(labels)
    as_csv = target.lower().endswith(".csv")
    if fs.exists(target):
        raise SettingError(f"{path} exists. Choose another path, or remove it yourself.")
    name, ids = _find_ids(data, id_column, member(group, "distance").shape)
    with tempfile.TemporaryDirectory(prefix="kmeans-dask-") as folder, connect() as database:
        try:
            database.execute(f"ATTACH {literal(f'{folder}/rows.db')} AS staged; USE staged")
            _stage(database, group, ids)
            column = _id_expression(database, ids, as_csv)
            name = f"'{name}" if as_csv and re.search(_FORMULA, name) else name
            distance = "CASE WHEN label >= 0 THEN distance END AS distance"
            query = f"SELECT {column} AS {identifier(name)}, label, {distance} FROM labelled"
            draft = f"{folder}/labels.{'csv' if as_csv else 'parquet'}"
            database.execute(f"COPY ({query}) TO {literal(draft)}")
        except duckdb.IOException as error:
            code = errno.ENOSPC if "space" in str(error) else errno.EIO
            raise OSError(code, str(error), folder) from error
        fs.put_file(draft, target)


def _find_ids(data: Location | None, id_column: str | None, shape: Any) -> tuple[str, Any]:
    """The id column's name, and its Zarr array if there is one."""
    if data is None or absolute(data).lower().endswith(".npy"):
        if id_column:
            raise DataError(f"`id_column` needs a table or a Zarr group, and {data} is neither.")
        return "id", None
    store = open_node(data)
    carried = [name for name, role in store.attrs.get(ROLES, {}).items() if role == IDS]
    name = id_column or next(iter(carried), None)
    if name is None:
        return "id", None
    ids = member(store, name)
    if ids.shape != shape:
        raise DataError(f"{name!r} has shape {ids.shape}, but the rows have shape {shape}.")
    return "id" if name.lower() in ("label", "distance", "") else name, ids


def _stage(database: Any, group: Any, ids: Any) -> None:
    import pandas

    labels, distances = group["labels"], group["distance"]
    width = labels.size // labels.shape[0]
    step = max(1, _BLOCK_ROWS // width)
    for start in range(0, labels.shape[0], step):
        here = slice(start, start + step)
        block = {"label": labels[here].ravel(), "distance": distances[here].ravel()}
        keys = np.arange(len(block["label"])) + start * width if ids is None else ids[here].ravel()
        keys = keys.astype(str) if keys.dtype.kind == "S" else keys
        block["id"] = keys.astype(object) if keys.dtype.kind in "TU" else keys
        database.register("block", pandas.DataFrame(block))
        into = "INSERT INTO labelled" if start else "CREATE TABLE labelled AS"
        database.execute(f"{into} FROM block")


def _id_expression(database: Any, ids: Any, as_csv: bool) -> str:
    if ids is None or ids.dtype.kind not in "OSTU":
        return "id"
    if as_csv:
        runs = f"regexp_matches(id, '{_FORMULA}') AND NOT regexp_full_match(id, '{_NUMBER}')"
        return f"CASE WHEN {runs} THEN chr(39) || id ELSE id END"
    # A converted table's ids are text. They get their type back, if that changes none of them.
    kind = ids.attrs.get("type", "VARCHAR") or "BIGINT"
    if not re.fullmatch(r"U?(TINY|SMALL|BIG)INT|U?INTEGER|UUID|DATE|TIMESTAMP|DOUBLE", kind):
        return "id"
    same = f"SELECT bool_and(try_cast(id AS {kind})::VARCHAR IS NOT DISTINCT FROM id) FROM labelled"
    return f"id::{kind}" if database.execute(same).fetchone()[0] else "id"
