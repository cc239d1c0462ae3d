"""Matrices in the caller's memory: NumPy and SciPy arrays, and pandas, Polars and Arrow frames.

Anything else that scikit-learn can turn into an array works too. A frame's features are its numeric
columns, or one column of vectors. The helpers for frames also serve `dask_collections`.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import AmbiguousInputError, DataError
from kmeans_dask.io import source
from kmeans_dask.io.columns import Column, as_codes
from kmeans_dask.io.formats.base import is_instance
from kmeans_dask.io.formats.sparse import check_matrix, sparse_rows
from kmeans_dask.io.grids import is_transposed, picked_columns
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import BlockSizes, Source, SuppliedSource, check_numbers, positions_of


def select_features(
    data: Any, options: ReadOptions, to_array: Callable[[Any], Any]
) -> tuple[Any, tuple[str, ...] | None]:
    """Return the (rows, features) array that `columns` and `feature_dim` select, and its names.

    `to_array` converts the data to an array. A frame loses its other columns before that, because
    they may not hold numbers.
    """
    is_xarray = is_instance(data, "xarray", "DataArray")
    transposed = is_transposed(options, "X", data.dims if is_xarray else ())
    labels, places = _feature_labels(data, transposed), None
    if options.columns and (_as_names(labels) or not options.positional):
        if not labels:
            raise DataError("The features of X have no names. Leave `columns` out.")
        places, labels = positions_of(options.columns, labels, "X"), options.columns
        if not is_xarray and not transposed:
            data, places = data[list(labels)], None
    check_matrix(array := to_array(data), "X")
    array = array.T if transposed else array
    return array if places is None else array[:, places], _as_names(labels)


def _feature_labels(data: Any, transposed: bool) -> tuple[Any, ...]:
    """Return a frame's or xarray matrix's labels along its features, or () if it has none.

    A frame's labels are its column names, or its index if `transposed` says that each of its rows
    is a feature.
    """
    if is_instance(data, "xarray", "DataArray") and data.ndim == 2:
        return source.names_from(data[data.dims[0 if transposed else 1]].to_numpy()) or ()
    if transposed:
        return tuple(data.index) if is_instance(data, "pandas", "DataFrame") else ()
    return tuple(getattr(data, "columns", ()))


def _as_names(labels: tuple[Any, ...]) -> tuple[str, ...] | None:
    """Return column labels as feature names if they are all text, or else None."""
    return labels if labels and all(isinstance(label, str) for label in labels) else None


def not_numbers(name: str, column: Any, dtype: Any) -> DataError:
    """Return the error for a column of the frame `name` whose type is not one of real numbers."""
    return DataError(
        f"{name} has the column {column!r} of type {dtype}. Only real numbers can be clustered: "
        "convert it, or leave it out with `columns`."
    )


class FrameColumn(Column):
    """A column of the caller's pandas, Arrow or Dask frame.

    Unless `is_sent` to workers, it is pickled without its cells, and only the caller reads it.
    """

    def __init__(self, name: str, cells: Any, origin: str = "X", is_sent: bool = False) -> None:
        self.name, self._cells, self.origin, self._is_sent = name, cells, origin, is_sent

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if self._is_sent else vars(self) | {"_cells": None}

    def reader(self) -> Callable[[slice], Any]:
        """Return a reader of row ranges. In a Dask frame, a range must lie in one partition."""
        if not hasattr(type(self._cells), "to_delayed"):
            return lambda rows: in_arrow(_rows(self._cells, rows))
        import dask

        # Each query of a frame may be partitioned differently, so lengths and cells use one graph.
        partitions = self._cells.to_delayed()
        starts = np.cumsum([0, *dask.compute(*map(dask.delayed(len), partitions))])
        partition = functools.lru_cache(1)(lambda i: partitions[i].compute())

        def read(rows: slice) -> Any:
            i = int(np.searchsorted(starts, rows.start, "right")) - 1
            return in_arrow(partition(i).iloc[rows.start - starts[i] : rows.stop - starts[i]])

        return read


def coded_frame(data: Any, names: tuple[str, ...]) -> tuple[Any, dict[str, Column]]:
    """Replace the categories in a frame's columns `names` by numeric codes.

    Return a new frame, and the original columns by name. An array or a sparse frame is returned
    unchanged and with no columns, because its numbers are their own codes.
    """
    if is_instance(data, "polars", "DataFrame"):
        data = data.to_arrow()
    is_arrow = is_instance(data, "pyarrow", "Table", "RecordBatch")
    labels = tuple(data.column_names if is_arrow else getattr(data, "columns", ()))
    if not any(isinstance(label, str) for label in labels) or is_scipy_sparse(data):
        return data, {}
    places = positions_of(names, labels, "X").tolist()
    columns: dict[str, Column] = {name: FrameColumn(name, data[name]) for name in names}
    if hasattr(data, "map_partitions"):
        meta = _coded_pandas(data._meta, names)
        return data.map_partitions(_coded_pandas, names, meta=meta), columns
    if not is_arrow:
        return _coded_pandas(data, names), columns
    import pyarrow as pa

    for place, name in zip(places, names, strict=True):
        data = data.set_column(place, name, pa.array(_codes(data[name], name)))
    return data, columns


def _coded_pandas(frame: Any, names: tuple[str, ...]) -> Any:
    """Return a shallow copy of a pandas frame, with category codes in the columns `names`."""
    frame = frame.copy(deep=False)
    for name in names:
        frame[name] = _codes(frame[name], name)
    return frame


def _codes(cells: Any, name: str) -> Array:
    """Return the category codes of a pandas or Arrow column, whose name is `name`."""
    from kmeans_dask.io.tables.cells import BadCellError

    try:
        return as_codes(in_arrow(cells))
    except BadCellError as error:
        raise DataError(f"X, column {name!r}: {error}. Leave it out of `one_hot`.") from error


def in_arrow(cells: Any) -> Any:
    """Convert a pandas series to an Arrow array. An Arrow array is returned unchanged."""
    import pyarrow as pa

    if not hasattr(cells, "iloc"):
        return cells
    with contextlib.suppress(pa.ArrowException):  # The column mixes objects of several types.
        found = pa.array(cells, from_pandas=True)
        kind = getattr(found.type, "value_type", found.type)
        if not (isinstance(kind, pa.BaseExtensionType) or pa.types.is_duration(kind)):
            return found
    # Mixed objects, periods, intervals and durations become the text that `to_csv` gives them.
    return pa.array(cells.astype(str).where(cells.notna()), from_pandas=True)


_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")


class MemorySource(SuppliedSource):
    """A NumPy array or `SparseRows` in the caller's memory."""

    in_memory = True
    lies_ready = True

    def block_sizes(self, rows: int) -> BlockSizes:
        return source.regular_blocks(self.shape, (1,), rows)

    def supply(self, sizes: BlockSizes) -> tuple[dict[Any, Any], list[Any]]:
        return {}, [self.array[region] for region in source.regions(sizes)]


def open_array(data: Any, options: ReadOptions) -> Source:
    """Return the rows of a NumPy array, or of anything that scikit-learn converts to one."""
    _check_array_like(data, "X")
    array, names = select_features(data, options, _as_matrix)
    check_numbers(array.dtype, "X")
    if options.nodata is not None:
        with np.errstate(over="ignore"):
            array = np.ma.array(array, mask=np.asarray(array) == options.nodata)
    rows = MemorySource(array, "X", names)
    rows.masked = isinstance(array, np.ma.MaskedArray)
    return rows


def column_values(data: Any, name: str) -> Array:
    """Convert weights or reference labels in memory to float64.

    `name` is "sample_weight" or "reference". Reference labels may be text, and are then numbered.
    """
    _check_array_like(data, name)
    if name == "reference" and np.asarray(data).dtype.kind in "OSU":
        import pandas

        labels = np.asarray(data)
        classes = np.unique(labels.astype(str), return_inverse=True)[1]
        data = np.where(pandas.isna(labels), np.nan, classes)
    return np.asarray(data, float)


def _as_matrix(data: Any) -> Any:
    """Convert data to a NumPy array through scikit-learn's checks, unless it needs none."""
    if type(data) is np.ndarray and data.ndim == 2 and data.dtype.kind == "f" and data.size:
        return data
    if isinstance(data, np.ndarray) and (np.ma.isMA(data) or source.is_bfloat16(data.dtype)):
        return data
    from sklearn.utils import check_array

    for name, dtype in data.dtypes.items() if is_instance(data, "pandas", "DataFrame") else ():
        if dtype.kind in "mM":
            raise not_numbers("X", name, dtype)
    try:
        return check_array(data, ensure_all_finite=False, input_name="X")
    except ValueError as error:
        raise DataError(str(error)) from error


def _check_array_like(data: Any, name: str) -> None:
    """Raise unless the data is an array, a frame, or a list of rows of numbers."""
    if not _is_array_like(data, depth=2):
        raise DataError(
            f"{name}, of type {type(data).__name__}, is not an array, a frame or a list of rows of "
            "numbers. Pass the array that it holds."
        )


def _is_array_like(data: Any, depth: int) -> bool:
    """Return whether data is a scalar, an array, or sequences of those nested up to `depth` deep.

    Only the first item of each sequence is looked at. This is checked before any conversion,
    because NumPy would walk any sequence, even an endless one.
    """
    if np.isscalar(data) or any(hasattr(data, protocol) for protocol in _ARRAY_PROTOCOLS):
        return True
    if isinstance(data, memoryview):
        return True
    if depth == 0 or isinstance(data, Mapping):
        return False
    try:
        return len(data) == 0 or data[0] is None or _is_array_like(data[0], depth - 1)
    except (TypeError, LookupError):
        return False


#: The first cells of a column, which show whether it holds vectors and how long they are.
SAMPLE_ROWS = 256
#: Values that are converted at once, so that the only whole copy is the result.
_BATCH_VALUES = 2**22


def may_hold_vectors(dtype: Any) -> bool:
    """Return whether a pandas dtype can hold vectors. Text can: Dask turns objects into text."""
    return dtype.kind in "OU" and dtype != "category"


def _columns_of(data: Any) -> list[tuple[Any, Any]]:
    """Return the label and the cells of each column of a frame. A series has the label None."""
    if is_instance(data, "polars", "DataFrame", "Series"):
        data = data.to_arrow()
    if is_instance(data, "pyarrow", "Table", "RecordBatch"):
        return list(zip(data.column_names, data.columns, strict=True))
    return list(data.items()) if is_instance(data, "pandas", "DataFrame") else [(None, data)]


def _is_index(name: Any, data: Any) -> bool:
    """Return whether the column `name` of the frame `data` is a stored pandas index.

    Such a column is not a feature.
    """
    is_arrow = is_instance(data, "pyarrow", "Table")
    notes = getattr(data.schema, "pandas_metadata", None) if is_arrow else None
    levels = (notes or {}).get("index_columns", [])
    return name in levels or bool(re.fullmatch(r"__index_level_\d+__", str(name)))


def _holds_numbers(cells: Any) -> bool:
    """Return whether a pandas or Arrow column has a numeric type."""
    from kmeans_dask.io.tables.cells import is_number

    return cells.dtype.kind in "iuf" if hasattr(cells, "iloc") else is_number(cells.type)


def _plain_arrow(cells: Any) -> Any:
    """Convert a column to one Arrow array, without dictionary, view or extension encoding.

    A column that mixes types raises Arrow's error, where `in_arrow` would turn it into text.
    """
    import pyarrow as pa

    from kmeans_dask.io.tables.cells import plain

    is_arrow = isinstance(cells, pa.Array | pa.ChunkedArray)
    return plain(cells if is_arrow else pa.array(cells, from_pandas=True))


def _rows(cells: Any, rows: slice) -> Any:
    """Return a row range of a pandas or Arrow column."""
    return getattr(cells, "iloc", cells)[rows]


def _vector_length(column: Any) -> int | None:
    """Return the length of the vectors in a column's first rows, or None if it holds none."""
    import pyarrow as pa

    from kmeans_dask.io.tables.cells import holds_vectors, is_text, lengths_of

    try:
        sample = _plain_arrow(_rows(column, slice(SAMPLE_ROWS)))
    except pa.ArrowException:  # The column mixes objects of several types.
        return None
    texts = [cell[:64] for cell in sample.drop_null().to_pylist()] if is_text(sample.type) else []
    return next(iter(lengths_of(sample)), None) if holds_vectors(sample.type, texts) else None


def vector_column(
    columns: Mapping[Any, Any], n_columns: int, options: ReadOptions
) -> tuple[Any, int] | None:
    """Return the label of the frame's column that holds vectors, and the vectors' length.

    `columns` maps each label to its cells, and `n_columns` counts the frame's numeric columns.
    Return None if no column holds vectors. Raise if other columns may be the features too.
    """
    lengths = {name: _vector_length(cells) for name, cells in columns.items()}
    if not (found := [(name, length) for name, length in lengths.items() if length]):
        return None
    from kmeans_dask.io.tables.cells import is_short

    has_others = len(options.columns) > 1 if options.columns else is_short(found[0][1], n_columns)
    if found[1:] or has_others:
        raise AmbiguousInputError(
            f"X has vectors in the columns {[name for name, _ in found]}, beside other features. "
            "Pass the features alone, or name them in `columns`."
        )
    return found[0]


def vectors_in(cells: Any, where: str, length: int) -> Array:
    """Convert a column of vectors of one length to a matrix. `where` names it in messages."""
    import pyarrow as pa

    from kmeans_dask.io.tables.cells import BadCellError, as_matrix, value_type

    rows = np.empty((len(cells), length), np.float16)
    step = max(1, _BATCH_VALUES // length)
    for start in range(0, len(cells), step):
        try:
            batch = _plain_arrow(_rows(cells, slice(start, start + step)))
            rows = rows.astype(np.result_type(rows, value_type(batch.type)), copy=False)
            rows[start : start + step] = as_matrix(batch, length, rows.dtype)
        except (BadCellError, pa.ArrowException) as error:
            row = f", row {start + error.row}" if isinstance(error, BadCellError) else ""
            raise DataError(f"{where}{row}: {error}. Give each row a vector of numbers.") from error
    return rows


def _numbers_in(columns: list[tuple[Any, Any]]) -> Array:
    """Convert labelled Arrow columns to one matrix of floats, with NaN for missing values."""
    from kmeans_dask.io.tables.cells import BadCellError, as_numbers, float_type, plain_type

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


def needs_arrow(data: Any) -> bool:
    """Return whether data is from Arrow or Polars, or is pandas data that may hold vectors."""
    if is_instance(data, "pandas", "DataFrame", "Series"):
        return any(map(may_hold_vectors, data.dtypes if data.ndim == 2 else [data.dtype]))
    is_arrow = is_instance(data, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray")
    return is_arrow or is_instance(data, "polars", "DataFrame", "Series")


def open_through_arrow(data: Any, options: ReadOptions) -> Source:
    """Return the rows of a frame or series: its column of vectors, or else its numeric columns."""
    columns, plain = _columns_of(data), replace(options, columns=None)
    labels = tuple(name for name, _ in columns)
    is_by_name = all(isinstance(name, str) for name in labels) or not options.positional
    if options.columns and is_by_name and options.feature_dim not in (0, -2):
        columns = [columns[place] for place in positions_of(options.columns, labels, "X")]
    elif not options.columns:
        columns = [(name, cells) for name, cells in columns if not _is_index(name, data)]
    n_numeric = sum(_holds_numbers(cells) for _, cells in columns)
    if found := vector_column(dict(columns), n_numeric, options):
        name, length = found
        return open_array(vectors_in(dict(columns)[name], f"X, column {name!r}", length), plain)
    if is_instance(data, "pandas", "DataFrame", "Series") or not columns or None in labels:
        return open_array(data, options)
    rows = open_array(_numbers_in(columns), plain)
    if options.feature_dim not in (0, -2):
        rows.feature_names = tuple(name for name, _ in columns)
    return rows


def is_scipy_sparse(data: Any) -> bool:
    """Return whether data is a SciPy sparse matrix, or a pandas frame that leaves out its zeros."""
    if is_instance(data, "pandas", "DataFrame"):
        fills = (getattr(dtype, "fill_value", None) for dtype in data.dtypes)
        return data.shape[1] > 0 and all(fill == 0 for fill in fills)
    return is_instance(data, "scipy.sparse", "spmatrix", "sparray")


def open_scipy_sparse(data: Any, options: ReadOptions) -> Source:
    """Return the sparse rows of a SciPy matrix in any format, or of a sparse pandas frame."""
    if is_instance(data, "pandas", "DataFrame"):
        matrix, names = select_features(data, options, lambda frame: frame.sparse.to_coo().tocsr())
    else:
        names = picked_columns(None, options, "X")[1]
        matrix = data.T if is_transposed(options, "X") else data
    rows = MemorySource(sparse_rows(matrix, "X"), "X", names)
    rows.dtype = matrix.dtype  # Exact sums of a narrower type are faster.
    return rows
