"""What arrays and frames that the caller passes have in common, lazy or not.

The columns of categories in a frame of pandas, Polars, Arrow or Dask.

NumPy arrays, data frames, and whatever else scikit-learn turns into an array.

Frames and series of Arrow and Polars, and those of pandas that hold vectors.

SciPy's sparse matrices and arrays, in any of their forms, and pandas' sparse frames.
"""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import AmbiguousInputError, DataError
from kmeans_dask.io.columns import Column, as_codes
from kmeans_dask.io.formats.base import Format, Opened, is_instance
from kmeans_dask.io.formats.sparse import sparse_rows
from kmeans_dask.io.grids import is_transposed, picked_columns
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import (
    BlockSizes,
    Source,
    SuppliedSource,
    check_numbers,
    is_bfloat16,
    names_from,
    regions,
    regular_blocks,
)


class Selection(NamedTuple):
    """Which values of a matrix are the features."""

    transposed: bool  #: Whether each of its rows is a feature.
    places: list[int] | None = None  #: Along the features, unless all are taken.
    names: tuple[str, ...] | None = None

    def of_array(self, array: Any) -> Any:
        if array.ndim != 2:
            raise DataError(f"X has shape {array.shape}. Reshape it to (rows, features).")
        array = array.T if self.transposed else array
        return array if self.places is None else array[:, self.places]


def select_features(data: Any, options: ReadOptions) -> tuple[Any, Selection]:
    """The data, and what is left to select once it is an array.

    A frame loses its other columns here, because they may not be numbers.
    """
    is_xarray = is_instance(data, "xarray", "DataArray")
    transposed = is_transposed(options, "X", data.dims if is_xarray else ())
    labels = _feature_labels(data, transposed)
    wanted = options.columns
    if not wanted or (options.positional and _as_names(labels) is None):
        return data, Selection(transposed, names=_as_names(labels))
    places = places_among(labels, wanted)
    if is_xarray or transposed:
        return data, Selection(transposed, places, _as_names(wanted))
    return data[list(wanted)], Selection(transposed, names=_as_names(wanted))


def _feature_labels(data: Any, transposed: bool) -> tuple[Any, ...]:
    if is_instance(data, "xarray", "DataArray") and data.ndim == 2:
        return names_from(data[data.dims[0 if transposed else 1]].to_numpy()) or ()
    if transposed:
        return tuple(data.index) if is_instance(data, "pandas", "DataFrame") else ()
    return tuple(getattr(data, "columns", ()))


def _as_names(labels: tuple[Any, ...]) -> tuple[str, ...] | None:
    return labels if labels and all(isinstance(label, str) for label in labels) else None


def places_among(labels: tuple[Any, ...], wanted: tuple[Any, ...]) -> list[int]:
    if not labels:
        raise DataError("The features of X have no names. Leave `columns` out.")
    counts = Counter(labels)
    if absent := [name for name in wanted if not counts[name]]:
        raise DataError(f"X lacks the columns {absent}. It has {list(labels[:50])}.")
    if repeated := [name for name in wanted if counts[name] > 1]:
        raise DataError(f"X has several columns named {repeated[0]!r}. Rename all but one.")
    places = {label: i for i, label in enumerate(labels)}
    return [places[name] for name in wanted]


def column_name(role: str) -> str:
    """What messages call the numbers of that role."""
    return "sample_weight" if role == "weights" else role


def as_column(values: Any, name: str) -> Any:
    """One number per row as a matrix."""
    if values.ndim != 1:
        raise DataError(f"{name} has shape {values.shape}. It needs one number per row.")
    return values[:, None]


class _FrameColumn(Column):
    origin = "X"

    def __init__(self, name: str, cells: Any) -> None:
        self.name = name
        self._cells = cells

    def __getstate__(self) -> dict[str, Any]:
        """Only the caller's process reads it."""
        return {"name": self.name}

    def reader(self) -> Callable[[slice], Any]:
        return lambda rows: in_arrow(getattr(self._cells, "iloc", self._cells)[rows])


class _DaskColumn(_FrameColumn):
    def reader(self) -> Callable[[slice], Any]:
        """For rows of one partition."""
        import dask

        # Each query of a frame may be partitioned in its own way, so both come from one graph.
        partitions = self._cells.to_delayed()
        starts = np.cumsum([0, *dask.compute(*map(dask.delayed(len), partitions))])
        partition = functools.lru_cache(1)(lambda i: partitions[i].compute())

        def read(rows: slice) -> Any:
            i = int(np.searchsorted(starts, rows.start, "right")) - 1
            return in_arrow(partition(i).iloc[rows.start - starts[i] : rows.stop - starts[i]])

        return read


def coded_frame(data: Any, names: tuple[str, ...]) -> tuple[Any, dict[str, Column]]:
    """The frame with codes in those columns, and the columns as they were. Arrays stay as is."""
    if is_instance(data, "polars", "DataFrame"):
        data = data.to_arrow()
    is_arrow = is_instance(data, "pyarrow", "Table", "RecordBatch")
    labels = tuple(data.column_names if is_arrow else getattr(data, "columns", ()))
    if not any(isinstance(label, str) for label in labels):
        return data, {}
    places = places_among(labels, names)
    if hasattr(data, "map_partitions"):
        coded = data.map_partitions(_coded_pandas, names, meta=_coded_pandas(data._meta, names))
        return coded, {name: _DaskColumn(name, data[name]) for name in names}
    columns: dict[str, Column] = {name: _FrameColumn(name, data[name]) for name in names}
    if not is_arrow:
        return _coded_pandas(data, names), columns
    import pyarrow as pa

    for place, name in zip(places, names, strict=True):
        data = data.set_column(place, name, pa.array(_codes(data[name], name)))
    return data, columns


def _coded_pandas(frame: Any, names: tuple[str, ...]) -> Any:
    frame = frame.copy(deep=False)
    for name in names:
        frame[name] = _codes(frame[name], name)
    return frame


def _codes(cells: Any, name: str) -> Array:
    from kmeans_dask.io.tables.cells import BadCellError

    try:
        return as_codes(in_arrow(cells))
    except BadCellError as error:
        raise DataError(f"X, column {name!r}: {error}. Leave it out of `one_hot`.") from error


def in_arrow(cells: Any) -> Any:
    """A pandas series as an Arrow array. Arrow's own arrays stay as they are."""
    import pyarrow as pa

    if not hasattr(cells, "iloc"):
        return cells
    with contextlib.suppress(pa.ArrowException):  # Objects of several kinds.
        found = pa.array(cells, from_pandas=True)
        kind = getattr(found.type, "value_type", found.type)
        if not (isinstance(kind, pa.BaseExtensionType) or pa.types.is_duration(kind)):
            return found
    # Periods, intervals and durations go by the text that `to_csv` gives them.
    return pa.array(cells.astype(str).where(cells.notna()), from_pandas=True)


_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")


class MemorySource(SuppliedSource):
    in_memory = True
    lies_ready = True

    def block_sizes(self, rows: int) -> BlockSizes:
        return regular_blocks(self.shape, (1,), rows)

    def supply(self, sizes: BlockSizes) -> tuple[dict[Any, Any], list[Any]]:
        return {}, [self.array[region] for region in regions(sizes)]


class MemoryFormat(Format):
    coded = staticmethod(coded_frame)

    def recognises(self, data: Any) -> bool:
        return True

    def open(self, data: Any, options: ReadOptions) -> Opened:
        _check_array_like(data, "X")
        data, selection = select_features(data, options)
        masked = isinstance(data, np.ma.MaskedArray)
        array = selection.of_array(data if masked else _as_matrix(data))
        check_numbers(array.dtype, "X")
        if (value := options.nodata) is not None:
            with np.errstate(over="ignore"):
                array = np.ma.array(array, mask=np.asarray(array) == value)
        source = MemorySource(array, "X", selection.names)
        source.masked = isinstance(array, np.ma.MaskedArray)
        return Opened(source)

    def open_column(
        self, data: Any, role: str, shape: tuple[int, ...], options: ReadOptions
    ) -> Source:
        name = column_name(role)
        _check_array_like(data, name)
        if role == "reference" and np.asarray(data).dtype.kind in "OSU":
            import pandas

            labels = np.asarray(data)
            classes = np.unique(labels.astype(str), return_inverse=True)[1]
            data = np.where(pandas.isna(labels), np.nan, classes)
        values = np.asarray(data, float)
        if values.ndim == 0:
            values = np.broadcast_to(values, shape)
        return MemorySource(as_column(values, name), name)


def _as_matrix(data: Any) -> Any:
    if type(data) is np.ndarray and data.ndim == 2 and data.dtype.kind == "f" and data.size:
        return data
    if isinstance(data, np.ndarray) and is_bfloat16(data.dtype):
        return data
    from sklearn.utils import check_array

    for name, dtype in data.dtypes.items() if is_instance(data, "pandas", "DataFrame") else ():
        if dtype.kind in "mM":
            raise DataError(
                f"X has the column {name!r} of type {dtype}. Only real numbers can be clustered: "
                "convert it, or leave it out with `columns`."
            )
    try:
        return check_array(data, ensure_all_finite=False, input_name="X")
    except ValueError as error:
        raise DataError(str(error)) from error


def _check_array_like(data: Any, name: str) -> None:
    if not _is_array_like(data, depth=2):
        raise DataError(
            f"{name}, of type {type(data).__name__}, is not an array, a frame or a list of rows of "
            "numbers. Pass the array that it holds."
        )


def _is_array_like(data: Any, depth: int) -> bool:
    """Whether numbers lie within so many levels. NumPy would walk any sequence, even endlessly."""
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
    from kmeans_dask.io.tables.cells import is_number

    return cells.dtype.kind in "iuf" if hasattr(cells, "iloc") else is_number(cells.type)


def _in_arrow(cells: Any) -> Any:
    import pyarrow as pa

    from kmeans_dask.io.tables.cells import plain

    is_arrow = isinstance(cells, pa.Array | pa.ChunkedArray)
    return plain(cells if is_arrow else pa.array(cells, from_pandas=True))


def _rows(cells: Any, rows: slice) -> Any:
    return getattr(cells, "iloc", cells)[rows]


def _vector_length(cells: Any) -> int | None:
    import pyarrow as pa

    from kmeans_dask.io.tables import cells as vectors
    from kmeans_dask.io.tables.cells import is_text

    try:
        sample = _in_arrow(_rows(cells, slice(_SAMPLE_ROWS)))
    except pa.ArrowException:  # Objects of several kinds.
        return None
    texts = [cell[:64] for cell in sample.drop_null().to_pylist()] if is_text(sample.type) else []
    is_vectors = vectors.holds_vectors(sample.type, texts)
    return next(iter(vectors.lengths_of(sample)), None) if is_vectors else None


def vector_column(
    columns: Mapping[Any, Any], n_columns: int, options: ReadOptions
) -> tuple[Any, int] | None:
    """The one that holds the features, with its vectors' length. `n_columns` hold numbers."""
    lengths = {name: _vector_length(cells) for name, cells in columns.items()}
    if not (found := [(name, length) for name, length in lengths.items() if length]):
        return None
    from kmeans_dask.io.tables.cells import is_short

    if (
        found[1:]
        or len(options.columns or ()) > 1
        or (not options.columns and is_short(found[0][1], n_columns))
    ):
        raise AmbiguousInputError(
            f"X has vectors in the columns {[name for name, _ in found]}, beside other features. "
            "Pass the features alone, or name them in `columns`."
        )
    return found[0]


def vectors_in(cells: Any, where: str, length: int) -> Array:
    import pyarrow as pa

    from kmeans_dask.io.tables import cells as vectors
    from kmeans_dask.io.tables.cells import BadCellError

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


class ArrowFormat(MemoryFormat):
    def recognises(self, data: Any) -> bool:
        if is_instance(data, "pandas", "DataFrame", "Series"):
            dtypes = data.dtypes if data.ndim == 2 else [data.dtype]
            return any(map(may_hold_vectors, dtypes))
        is_arrow = is_instance(data, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray")
        return is_arrow or is_instance(data, "polars", "DataFrame", "Series")

    def open(self, data: Any, options: ReadOptions) -> Opened:
        columns, plain = _columns_of(data), replace(options, columns=None)
        labels = tuple(name for name, _ in columns)
        is_by_name = all(isinstance(name, str) for name in labels) or not options.positional
        if options.columns and is_by_name and options.feature_dim not in (0, -2):
            columns = [columns[place] for place in places_among(labels, options.columns)]
        elif not options.columns:
            columns = [(name, cells) for name, cells in columns if not _is_index(name, data)]
        n_numeric = sum(_holds_numbers(cells) for _, cells in columns)
        if found := vector_column(dict(columns), n_numeric, options):
            name, length = found
            rows = vectors_in(dict(columns)[name], f"X, column {name!r}", length)
            return super().open(rows, plain)
        if is_instance(data, "pandas", "DataFrame", "Series") or not columns or None in labels:
            return super().open(data, options)
        opened = super().open(_numbers_in(columns), plain)
        if options.feature_dim not in (0, -2):
            opened.rows.feature_names = tuple(name for name, _ in columns)
        return opened


def _is_sparse_frame(data: Any) -> bool:
    """Of pandas, with zero for what is not stored."""
    dtypes = data.dtypes if is_instance(data, "pandas", "DataFrame") else ()
    return len(dtypes) > 0 and all(getattr(dtype, "fill_value", None) == 0 for dtype in dtypes)


class ScipyFormat(Format):
    def recognises(self, data: Any) -> bool:
        return is_instance(data, "scipy.sparse", "spmatrix", "sparray") or _is_sparse_frame(data)

    def open(self, data: Any, options: ReadOptions) -> Opened:
        names = None
        if _is_sparse_frame(data):
            data, selection = select_features(data, options)
            data, names = data.sparse.to_coo(), selection.names
        else:
            picked_columns(None, options, "X")
        rows = sparse_rows(data.T if is_transposed(options, "X") else data, "X")
        source = MemorySource(rows, "X", names)
        source.dtype = data.dtype  # Narrower values take fewer limbs to add exactly.
        return Opened(source)
