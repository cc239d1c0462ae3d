"""Frames and series of Arrow and Polars, and those of pandas that hold vectors."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask.data.formats.base import Opened, is_instance
from kmeans_dask.data.formats.frames import places_among
from kmeans_dask.data.formats.memory import MemoryFormat
from kmeans_dask.data.request import Request
from kmeans_dask.errors import AmbiguousInputError, DataError
from kmeans_dask.exact.arrays import Array

#: Cells in which a column's kind and its vectors' length are sought.
_SAMPLE_ROWS = 256
#: Values that are converted at once, so that the only whole copy is the result.
_BATCH_VALUES = 2**22


def may_hold_vectors(dtype: Any) -> bool:
    """For a type of pandas. Dask turns objects into text."""
    return dtype.kind in "OU" and dtype != "category"


def _columns_of(data: Any) -> list[tuple[Any, Any]]:
    if is_instance(data, "polars", "DataFrame", "Series"):
        data = data.to_arrow()
    if is_instance(data, "pyarrow", "Table", "RecordBatch"):
        return list(zip(data.column_names, data.columns, strict=True))
    return list(data.items()) if is_instance(data, "pandas", "DataFrame") else [(None, data)]


def _is_index(name: Any, data: Any) -> bool:
    """Whether a column was the index of a frame of pandas."""
    is_arrow = is_instance(data, "pyarrow", "Table")
    notes = getattr(data.schema, "pandas_metadata", None) if is_arrow else None
    levels = (notes or {}).get("index_columns", [])
    return name in levels or bool(re.fullmatch(r"__index_level_\d+__", str(name)))


def _holds_numbers(cells: Any) -> bool:
    from kmeans_dask.data.tables.cells import is_number

    return cells.dtype.kind in "iuf" if hasattr(cells, "iloc") else is_number(cells.type)


def _in_arrow(cells: Any) -> Any:
    import pyarrow as pa

    from kmeans_dask.data.tables.cells import plain

    is_arrow = isinstance(cells, pa.Array | pa.ChunkedArray)
    return plain(cells if is_arrow else pa.array(cells, from_pandas=True))


def _rows(cells: Any, rows: slice) -> Any:
    return getattr(cells, "iloc", cells)[rows]


def _vector_length(cells: Any) -> int | None:
    import pyarrow as pa

    from kmeans_dask.data.tables import vectors
    from kmeans_dask.data.tables.cells import is_text

    try:
        sample = _in_arrow(_rows(cells, slice(_SAMPLE_ROWS)))
    except pa.ArrowException:  # Objects of several kinds.
        return None
    texts = [cell[:64] for cell in sample.drop_null().to_pylist()] if is_text(sample.type) else []
    is_vectors = vectors.holds_vectors(sample.type, texts)
    return next(iter(vectors.lengths_of(sample)), None) if is_vectors else None


def vector_column(
    columns: Mapping[Any, Any], n_columns: int, request: Request
) -> tuple[Any, int] | None:
    """The one that holds the features, with its vectors' length. `n_columns` hold numbers."""
    lengths = {name: _vector_length(cells) for name, cells in columns.items()}
    if not (found := [(name, length) for name, length in lengths.items() if length]):
        return None
    from kmeans_dask.data.tables.vectors import is_short

    if (
        found[1:]
        or len(request.columns or ()) > 1
        or (not request.columns and is_short(found[0][1], n_columns))
    ):
        raise AmbiguousInputError(
            f"X has vectors in the columns {[name for name, _ in found]}, beside other features. "
            "Pass the features alone, or name them in `columns`."
        )
    return found[0]


def vectors_in(cells: Any, where: str, length: int) -> Array:
    import pyarrow as pa

    from kmeans_dask.data.tables import vectors
    from kmeans_dask.data.tables.cells import BadCellError

    rows = np.empty((len(cells), length), np.float16)
    step = max(1, _BATCH_VALUES // length)
    for start in range(0, len(cells), step):
        try:
            batch = _in_arrow(_rows(cells, slice(start, start + step)))
            rows = rows.astype(np.result_type(rows, vectors.value_type(batch.type)), copy=False)
            rows[start : start + step] = vectors.as_matrix(batch, length, rows.dtype)
        except (BadCellError, pa.ArrowException) as error:
            row = f", row {start + error.row}" if isinstance(error, BadCellError) else ""
            raise DataError(f"{where}{row}: {error}. Give each row a vector of numbers.") from error
    return rows


def _numbers_in(columns: list[tuple[Any, Any]]) -> Array:
    from kmeans_dask.data.tables.cells import BadCellError, as_numbers, float_type, plain_type

    types = (float_type(plain_type(cells.type)) for _, cells in columns)
    rows = np.empty((len(columns[0][1]), len(columns)), np.result_type(np.float32, *types))
    for j, (name, cells) in enumerate(columns):
        try:
            rows[:, j] = as_numbers(cells)
        except BadCellError as error:
            raise DataError(
                f"X, row {error.row}, column {name!r}: {error}. Only real numbers can be "
                "clustered: convert it, or leave it out with `columns`."
            ) from error
    return rows


class ArrowFormat(MemoryFormat):
    def recognises(self, data: Any) -> bool:
        if is_instance(data, "pandas", "DataFrame", "Series"):
            dtypes = data.dtypes if data.ndim == 2 else [data.dtype]
            return any(map(may_hold_vectors, dtypes))
        is_arrow = is_instance(data, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray")
        return is_arrow or is_instance(data, "polars", "DataFrame", "Series")

    def open(self, data: Any, request: Request) -> Opened:
        columns, plain = _columns_of(data), replace(request, columns=None)
        labels = tuple(name for name, _ in columns)
        is_by_name = all(isinstance(name, str) for name in labels) or not request.positional
        if request.columns and is_by_name and request.feature_dim not in (0, -2):
            columns = [columns[place] for place in places_among(labels, request.columns)]
        elif not request.columns:
            columns = [(name, cells) for name, cells in columns if not _is_index(name, data)]
        n_numeric = sum(_holds_numbers(cells) for _, cells in columns)
        if found := vector_column(dict(columns), n_numeric, request):
            name, length = found
            rows = vectors_in(dict(columns)[name], f"X, column {name!r}", length)
            return super().open(rows, plain)
        if is_instance(data, "pandas", "DataFrame", "Series") or not columns or None in labels:
            return super().open(data, request)
        opened = super().open(_numbers_in(columns), plain)
        if request.feature_dim not in (0, -2):
            opened.rows.feature_names = tuple(name for name, _ in columns)
        return opened
