"""The format of the caller's matrices: arrays and frames, dense or sparse, in memory or in Dask.

Those are NumPy's and SciPy's arrays, the frames of pandas, Polars and Arrow, and anything else that
scikit-learn can turn into an array. A frame's features are its numeric columns, or one column of
vectors.

A Dask collection's blocks are computed again on each scan. Dask does not enforce the shape and
dtype that a collection declares for them, so each block is checked as it arrives.
"""

import contextlib
import functools
import itertools
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import Array, ceil_div, working_dtype
from kmeans_dask.backends.reference.rows import SparseRows, joined
from kmeans_dask.errors import DataError
from kmeans_dask.io import cf, grids, source
from kmeans_dask.io.columns import Column, as_codes
from kmeans_dask.io.formats.base import ARRAY_SETTINGS, Format, Opened, is_instance, refuse_column
from kmeans_dask.io.formats.sparse import check_matrix, sparse_rows
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import BlockSizes, RowSizes, Source, SuppliedSource, check_numbers


def _select_features(
    data: Any, options: ReadOptions, to_array: Callable[[Any], Any]
) -> tuple[Any, cf.Names]:
    """Return the (rows, features) array that `columns` and `feature_dim` select, and its names.

    `to_array` converts the data to an array. A frame loses its other columns before that, because
    they may not hold numbers.
    """
    is_xarray = is_instance(data, "xarray", "DataArray")
    transposed = grids.is_transposed(options, "X", data.dims if is_xarray else ())
    labels, places = _feature_labels(data, transposed), None
    if options.columns and (_as_names(labels) or not options.positional):
        if not labels:
            raise DataError("The features of X have no names. Leave `columns` out.")
        places, labels = source.positions_of(options.columns, labels, "X"), options.columns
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


def _not_numbers(name: str, column: Any, dtype: Any) -> DataError:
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
            return lambda rows: in_arrow(getattr(self._cells, "iloc", self._cells)[rows])
        import dask

        # Each query of a frame may be partitioned differently, so lengths and cells use one graph.
        partitions = self._cells.to_delayed()
        starts = np.cumsum([0, *dask.compute(*map(dask.delayed(len), partitions))])
        partition = functools.lru_cache(1)(lambda i: partitions[i].compute())

        def read(rows: slice) -> Any:
            i = int(np.searchsorted(starts, rows.start, "right")) - 1
            return in_arrow(partition(i).iloc[rows.start - starts[i] : rows.stop - starts[i]])

        return read


def _coded_frame(data: Any, names: tuple[str, ...]) -> tuple[Any, dict[str, Column]]:
    """Replace the categories in a frame's columns `names` by numeric codes.

    Return a new frame, and the original columns by name. An array or a sparse frame is returned
    unchanged and with no columns, because its numbers are their own codes.
    """
    if is_instance(data, "polars", "DataFrame"):
        data = data.to_arrow()
    is_arrow = is_instance(data, "pyarrow", "Table", "RecordBatch")
    labels = tuple(data.column_names if is_arrow else getattr(data, "columns", ()))
    if not any(isinstance(label, str) for label in labels) or _is_scipy_sparse(data):
        return data, {}
    places = source.positions_of(names, labels, "X").tolist()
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

    def supply(self, sizes: BlockSizes) -> tuple[dict[Any, Any], list[Any]]:
        return {}, [self.array[region] for region in source.regions(sizes)]


def _open_array(data: Any, options: ReadOptions) -> Source:
    """Return the rows of a NumPy array, or of anything that scikit-learn converts to one."""
    _check_array_like(data, "X")
    array, names = _select_features(data, options, _as_matrix)
    check_numbers(array.dtype, "X")
    if options.nodata is not None:
        with np.errstate(over="ignore"):
            array = np.ma.array(array, mask=np.asarray(array) == options.nodata)
    rows = MemorySource(array, "X", names)
    rows.masked = isinstance(array, np.ma.MaskedArray)
    return rows


def _column_values(data: Any, name: str) -> Array:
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
            raise _not_numbers("X", name, dtype)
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
    has_protocol = any(hasattr(data, protocol) for protocol in _ARRAY_PROTOCOLS)
    if has_protocol or np.isscalar(data) or isinstance(data, memoryview):
        return True
    if depth == 0 or isinstance(data, Mapping):
        return False
    try:
        return len(data) == 0 or data[0] is None or _is_array_like(data[0], depth - 1)
    except (TypeError, LookupError):
        return False


def _may_hold_vectors(dtype: Any) -> bool:
    """Return whether a pandas dtype can hold vectors. Text can: Dask turns objects into text."""
    return dtype.kind in "OU" and dtype != "category"


#: What Arrow calls a pandas index that has no name.
_LEVEL = re.compile(r"__index_level_\d+__")


def _columns_of(data: Any) -> list[tuple[Any, Any]]:
    """Return the label and the cells of each column of a frame. A series has the label None."""
    if is_instance(data, "polars", "DataFrame", "Series"):
        data = data.to_arrow()
    if is_instance(data, "pyarrow", "Table", "RecordBatch"):
        return list(zip(data.column_names, data.columns, strict=True))
    return list(data.items()) if is_instance(data, "pandas", "DataFrame") else [(None, data)]


def _needs_arrow(data: Any) -> bool:
    """Return whether data is from Arrow or Polars, or is pandas data that may hold vectors."""
    if is_instance(data, "pandas", "DataFrame", "Series"):
        return any(map(_may_hold_vectors, data.dtypes if data.ndim == 2 else [data.dtype]))
    is_arrow = is_instance(data, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray")
    return is_arrow or is_instance(data, "polars", "DataFrame", "Series")


def _open_through_arrow(data: Any, options: ReadOptions) -> Source:
    """Return the rows of a frame or series: its column of vectors, or else its numeric columns."""
    from kmeans_dask.io.tables import features

    columns, plain = _columns_of(data), replace(options, columns=None)
    labels = tuple(name for name, _ in columns)
    is_by_name = all(isinstance(name, str) for name in labels) or not options.positional
    if options.columns and is_by_name and options.feature_dim not in (0, -2):
        columns = [columns[place] for place in source.positions_of(options.columns, labels, "X")]
    elif not options.columns:  # A stored pandas index is not a feature.
        notes = data.schema.pandas_metadata if is_instance(data, "pyarrow", "Table") else None
        levels = (notes or {}).get("index_columns", [])
        columns = [(n, c) for n, c in columns if n not in levels and not _LEVEL.fullmatch(str(n))]
    if found := features.vector_column(columns, options):
        name, cells, length = found
        return _open_array(features.vectors_in(cells, f"X, column {name!r}", length), plain)
    if is_instance(data, "pandas", "DataFrame", "Series") or not columns or None in labels:
        return _open_array(data, options)
    rows = _open_array(features.numbers_in(columns), plain)
    if options.feature_dim not in (0, -2):
        rows.feature_names = tuple(name for name, _ in columns)
    return rows


def _is_scipy_sparse(data: Any) -> bool:
    """Return whether data is a SciPy sparse matrix, or a pandas frame that leaves out its zeros."""
    if is_instance(data, "pandas", "DataFrame"):
        fills = (getattr(dtype, "fill_value", None) for dtype in data.dtypes)
        return data.shape[1] > 0 and all(fill == 0 for fill in fills)
    return is_instance(data, "scipy.sparse", "spmatrix", "sparray")


def _open_scipy_sparse(data: Any, options: ReadOptions) -> Source:
    """Return the sparse rows of a SciPy matrix in any format, or of a sparse pandas frame."""
    if is_instance(data, "pandas", "DataFrame"):
        matrix, names = _select_features(data, options, lambda frame: frame.sparse.to_coo().tocsr())
    else:
        names = grids.picked_columns(None, options, "X")[1]
        matrix = data.T if grids.is_transposed(options, "X") else data
    rows = MemorySource(sparse_rows(matrix, "X"), "X", names)
    rows.dtype = matrix.dtype  # Exact sums of a narrower type are faster.
    return rows


def _checked_block(
    name: str, shape: tuple[int, ...], dtype: np.dtype[Any], block: Any, *_: Any
) -> Any:
    """Return a Dask block cast to `dtype`. Raise if it lacks `shape`, or a value would change.

    `name` names the block in errors. Further arguments are ignored: they are other blocks, which
    are passed only to make Dask check them first.
    """
    block = block if hasattr(block, "dtype") else np.asarray(block)
    if hasattr(block, "tocsr"):
        raise DataError(
            f"{name} is sparse, but its Dask array declares dense blocks. Give a sparse matrix as "
            "`meta` where the array is made."
        )
    if block.shape != shape or not _keeps_values(dtype, block):
        raise _not_as_declared(name, block, shape, dtype)
    return block.astype(dtype, copy=False)


def _not_as_declared(name: str, block: Any, shape: tuple[int, ...], dtype: Any) -> DataError:
    """Return the error for a block that lacks the `shape` or `dtype` of its Dask array."""
    return DataError(
        f"{name} has shape {block.shape} and type {block.dtype}, but its Dask array declares "
        f"{shape} and {dtype}. Give the true `chunks` and `dtype` where the array is made, and "
        "make sure that its source does not change."
    )


def _keeps_values(dtype: np.dtype[Any], block: Any) -> bool:
    """Return whether a block can be cast to a dtype without changing any value."""
    if block.size == 0 or block.dtype == dtype:
        return True
    with np.errstate(invalid="ignore", over="ignore"):
        is_real = block.dtype.kind in "biuf"
        return is_real and bool(np.array_equal(block.astype(dtype), block, equal_nan=True))


def _checked_array(data: Any, name: str) -> Any:
    """Convert a Dask collection to an array whose blocks are checked against its chunks and dtype.

    This must come before any slicing or rechunking, which would hide a block's faults.
    """
    import dask.array
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import Task, TaskRef

    if _is_frame(data):
        array = _frame_as_array(data, name)
    else:
        array = _with_known_chunks(data.data if is_instance(data, "xarray", "DataArray") else data)
    label = f"kmeans-checked-{dask.base.tokenize(array.name, array.chunks, array.dtype, name)}"
    sizes = (map(int, side) for side in array.chunks)
    shapes = dict(zip(np.ndindex(array.numblocks), itertools.product(*sizes), strict=True))
    # Nothing reads a block that is declared empty, so the first block with values depends on those.
    empty = [TaskRef((label, *place)) for place, shape in shapes.items() if 0 in shape]
    first = next((place for place, shape in shapes.items() if 0 not in shape), None)
    tasks = {}
    for place, shape in shapes.items():
        check = functools.partial(_checked_block, f"Block {place} of {name}", shape, array.dtype)
        key, before = (label, *place), empty if place == first else []
        tasks[key] = Task(key, check, TaskRef((array.name, *place)), *before)
    graph = HighLevelGraph.from_collections(label, tasks, dependencies=[array])
    return dask.array.Array(graph, label, array.chunks, dtype=array.dtype)


def _with_known_chunks(array: Any) -> Any:
    """Return a Dask array, after computing the sizes of its chunks if any is unknown."""
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array


def _frame_as_array(frame: Any, name: str) -> Any:
    """Convert a Dask frame or series to a Dask array of floats, with NaN for missing values."""
    if frame.ndim == 1:
        return _frame_as_array(frame.to_frame(), name)[:, 0]
    meta = frame._meta.astype(working_dtype(np.result_type(np.uint8, *_numpy_types(frame, name))))
    return _as_array(frame, meta, _plain_partition, meta, name)


def _as_array(frame: Any, meta: Any, convert: Callable[..., Any], *arguments: Any) -> Any:
    """Convert a Dask frame to an array with one block per partition.

    `convert(partition, *arguments)` gives each block, as a pandas frame like `meta`. The labels
    then have the frame's partitions, so the caller can assign them to a column.
    """
    import dask

    plain = frame.map_partitions(convert, *arguments, meta=meta, enforce_metadata=False)
    # Tuning joins the reads of small Parquet files, and so changes the number of partitions.
    with dask.config.set({"optimization.tune.active": False}):
        array = plain.to_dask_array()
    return array.compute_chunk_sizes()


def _vectors_as_array(frame: Any, options: ReadOptions) -> Any:
    """Return a Dask frame's column of vectors as an array, or None if its first rows have none."""
    from kmeans_dask.io.tables.features import FRAME_SAMPLE_ROWS, vector_column

    frame = frame.to_frame() if frame.ndim == 1 else frame
    names = [name for name, dtype in frame.dtypes.items() if _may_hold_vectors(dtype)]
    if not (names := [name for name in names if name in (options.columns or names)]):
        return None
    partitions = (delayed.compute() for delayed in frame[names].to_delayed())
    head = next(filter(len, partitions), frame._meta[names]).iloc[:FRAME_SAMPLE_ROWS]
    # The empty columns of `_meta` show how many hold numbers.
    if not (found := vector_column([*head.items(), *frame._meta.items()], options)):
        return None
    name, _, length = found
    meta = _vector_partition(frame._meta[name], length)
    return _as_array(frame[name], meta, _vector_partition, length)


def _vector_partition(cells: Any, length: int) -> Any:
    """Convert one partition of a column of vectors to a pandas frame of float64."""
    import pandas

    from kmeans_dask.io.tables.features import vectors_in

    rows = vectors_in(cells, f"A partition of X, column {cells.name!r}", length)
    return pandas.DataFrame(rows.astype(np.float64, copy=False), copy=False)


def _plain_partition(partition: Any, meta: Any, name: str) -> Any:
    """Convert a partition of a Dask frame to a pandas frame whose columns share one NumPy dtype.

    `meta` is an empty frame with the wanted columns and dtype. The result has a wider dtype if the
    partition does. `name` names the frame in errors.
    """
    import pandas

    if len(partition) == 0:
        return meta
    if not partition.columns.equals(meta.columns):
        if absent := [column for column in meta.columns if column not in partition.columns]:
            raise DataError(f"A partition of {name} lacks the columns {absent}. Correct `meta`.")
        partition = partition[meta.columns]
    # A type that is wider than declared is kept, so that `_checked_block` sees any lost value.
    dtype = np.result_type(*meta.dtypes, *_numpy_types(partition, name))
    missing = {"na_value": np.nan} if dtype.kind == "f" else {}
    return pandas.DataFrame(partition.to_numpy(dtype, **missing), columns=meta.columns, copy=False)


def _numpy_types(frame: Any, name: str) -> Iterator[np.dtype[Any]]:
    """Yield a NumPy dtype that holds the numbers and missing values of each column of a frame.

    Raise if one does not hold real numbers. `name` names the frame in that error.
    """
    for column, dtype in frame.dtypes.items():
        values = dtype.categories.dtype if dtype == "category" else dtype
        values = getattr(values, "numpy_dtype", values)
        if not isinstance(values, np.dtype) or values.kind not in "biuf":
            raise _not_numbers(name, column, dtype)
        yield values if isinstance(dtype, np.dtype) else np.result_type(values, np.float32)


class DaskSource(SuppliedSource):
    """The rows of a dense Dask array."""

    def block_sizes(self, rows: int) -> BlockSizes:
        """Return the block lengths: the Dask array's chunks, joined while they fit in `rows` rows.

        Empty chunks are dropped, and a chunk that is longer than `rows` is not split.
        """
        sizes: list[int] = []
        for size in self.own_blocks():
            if sizes and sizes[-1] + size <= rows:
                sizes[-1] += size
            else:
                sizes.append(size)
        return (tuple(sizes),)

    def own_blocks(self) -> tuple[int, ...]:
        return tuple(filter(None, self.array.chunks[0]))

    def supply(self, sizes: BlockSizes) -> tuple[dict[Any, Any], list[Any]]:
        from dask.task_spec import TaskRef

        array = self.array.rechunk((sizes[0], -1))
        graph, keys = _own_graph(array, np.asanyarray, np.empty((0, 0), self.dtype))
        return graph, [TaskRef(key) for (key,) in keys]


def _own_graph(
    array: Any, convert: Callable[[Any], Any], meta: Any
) -> tuple[dict[Any, Any], list[list[Any]]]:
    """Return an optimised graph that converts a matrix's blocks, and their keys by row and column.

    The blocks get new keys, because Dask fuses each graph differently. A key that a fit and its
    lazy labels shared would have two meanings on a scheduler, which then never frees some tasks.
    """
    array = array.map_blocks(convert, name=f"kmeans-supply-{uuid.uuid4().hex}", meta=meta)
    keys = array.__dask_keys__()
    return dict(array.__dask_optimize__(array.__dask_graph__(), keys)), keys


def _is_dask(data: Any) -> bool:
    """Return whether data is a Dask array or frame, or an xarray array that holds a Dask array."""
    if is_instance(data, "xarray", "DataArray"):
        return data.chunks is not None
    return _is_frame(data) or is_instance(data, "dask.array", "Array")


def _open_dask(data: Any, options: ReadOptions) -> Source:
    """Return the rows of a Dask array or frame."""
    if _is_dask_sparse(data):
        # This raises for `columns`, because the features have no names.
        grids.picked_columns(None, options, "X")
        check_matrix(data, "X")
        data = _with_known_chunks(data)
        return DaskSparseSource(data.T if grids.is_transposed(options, "X") else data, "X")
    if _is_frame(data) and (vectors := _vectors_as_array(data, options)) is not None:
        data, options = vectors, replace(options, columns=None)
    array, names = _select_features(data, options, lambda own: _checked_array(own, "X"))
    check_numbers(array.dtype, "X")
    array = array.astype(np.float32) if source.is_bfloat16(array.dtype) else array
    if options.nodata is not None:
        array = array.map_blocks(cf.without_nodata, options.nodata)
    rows = DaskSource(array, "X", names)
    rows.masked = options.nodata is not None
    return rows


def _is_frame(data: Any) -> bool:
    """Return whether data is a Dask frame or series."""
    # Ask the class: a delayed object has every attribute.
    return hasattr(type(data), "to_dask_array")


def _joined_blocks(name: str, shape: tuple[int, int], dtype: Any, *blocks: Any) -> Any:
    """Join the sparse Dask blocks that hold the same rows, side by side, as one CSR matrix.

    Raise unless the result, which `name` names, has `shape` and can be cast safely to `dtype`.
    """
    import scipy.sparse

    blocks = tuple(b.tocsr() if hasattr(b, "tocsr") else scipy.sparse.csr_array(b) for b in blocks)
    matrix = scipy.sparse.hstack(blocks, "csr") if blocks[1:] else blocks[0]
    if matrix.shape != shape or not np.can_cast(matrix.dtype, dtype):
        raise _not_as_declared(name, matrix, shape, dtype)
    return matrix


def _row_block(name: str, *arguments: Any) -> SparseRows:
    """Return the result of `_joined_blocks` as `SparseRows`."""
    return sparse_rows(_joined_blocks(name, *arguments), name)


def _row_sizes(*arguments: Any) -> RowSizes:
    """Return a summary of the rows' sizes in the result of `_joined_blocks`."""
    return RowSizes.of(np.diff(_joined_blocks(*arguments).indptr))


def _cut(rows: slice, *bands: SparseRows) -> SparseRows:
    """Join `bands`, consecutive blocks of sparse rows, and return the range `rows` of them."""
    return (joined(bands) if bands[1:] else bands[0])[rows]


class DaskSparseSource(DaskSource):
    """The rows of a Dask array whose blocks are SciPy sparse matrices.

    Creating it computes every block once, because the memory plan needs the sizes of all the rows.
    """

    def __init__(self, array: Any, name: str, feature_names: cf.Names = None) -> None:
        import dask

        super().__init__(array, name, feature_names)
        pieces = (dask.delayed(_row_sizes)(*band) for band in self._bands(array.to_delayed()))
        self.row_sizes = sizes = RowSizes.joined(dask.compute(*pieces))
        self.sparse_row_bytes = ceil_div(int(sizes.totals[-1]), max(self.n_rows, 1))

    def _bands(self, blocks: Any) -> Iterator[tuple[Any, ...]]:
        """Yield the arguments of `_joined_blocks` for each row of `blocks`, the array's blocks."""
        for i, size in enumerate(self.array.chunks[0]):
            yield f"Block {i} of X", (size, self.n_features), self.dtype, *blocks[i]

    def block_sizes(self, rows: int) -> BlockSizes:
        return (self.own_blocks(),)

    def supply(self, sizes: BlockSizes) -> tuple[dict[Any, Any], list[Any]]:
        from dask.task_spec import Task, TaskRef

        graph, keys = _own_graph(self.array, lambda block: block, self.array._meta)
        name = f"kmeans-supply-{uuid.uuid4().hex}"
        for i, band in enumerate(self._bands([map(TaskRef, row) for row in keys])):
            graph[f"{name}-band", i] = Task((f"{name}-band", i), _row_block, *band)
        edges = [0, *itertools.accumulate(self.array.chunks[0])]
        for i, (rows,) in enumerate(source.regions(sizes)):
            first, stop = np.searchsorted(edges, [rows.start + 1, rows.stop]).tolist()
            own = slice(rows.start - edges[first - 1], rows.stop - edges[first - 1])
            bands = (TaskRef((f"{name}-band", band)) for band in range(first - 1, stop))
            graph[name, i] = Task((name, i), _cut, own, *bands)
        return graph, [TaskRef((name, i)) for i in range(len(sizes[0]))]


def _is_dask_sparse(data: Any) -> bool:
    """Return whether data is a Dask array that declares SciPy sparse blocks."""
    return is_instance(data, "dask.array", "Array") and hasattr(data._meta, "tocsr")


def _open_matrix_column(
    data: Any, role: str, shape: tuple[int, ...], options: ReadOptions
) -> Source:
    """Open an array or series with one weight or reference label for each row of the input.

    `role` is "weights" or "reference". `shape` is the shape of the input's rows, to which a single
    number is broadcast. Sparse data is refused.
    """
    if _is_scipy_sparse(data) or _is_dask_sparse(data):
        return refuse_column(data, role, shape, options)
    name = "sample_weight" if role == "weights" else role
    is_dask = _is_dask(data)
    values = (_checked_array if is_dask else _column_values)(data, name)
    values = values if values.ndim else np.broadcast_to(values, shape)
    if values.ndim != 1:
        raise DataError(f"{name} has shape {values.shape}. It needs one number per row.")
    return (DaskSource if is_dask else MemorySource)(values[:, None], name)


#: Objects that stand for a query or for files, each with what to pass in its place.
_QUERIES = {
    ("polars", "LazyFrame"): "the path of its files, or of the Parquet file from `X.sink_parquet`",
    ("duckdb", "DuckDBPyRelation"): "the path of the Parquet file from `X.write_parquet`",
    ("pyarrow.dataset", "Dataset"): "the path of its folder, or the list `X.files`",
}


def open_matrix(data: Any, options: ReadOptions) -> Source:
    """Return the rows of any array or frame."""
    if type(data) is not np.ndarray:  # These checks would slow a small `predict`.
        for (module, kind), remedy in _QUERIES.items():
            if is_instance(data, module, kind):
                raise DataError(
                    f"X is a {module}.{kind}, whose rows cannot be read again in ranges. "
                    f"Pass {remedy}, which workers read past memory. To filter it, set `where`."
                )
        if _is_scipy_sparse(data):
            return _open_scipy_sparse(data, options)
        if _is_dask(data):
            return _open_dask(data, options)
        if _needs_arrow(data):
            return _open_through_arrow(data, options)
    return _open_array(data, options)


#: An array or a frame: dense or sparse, in memory or in Dask. It is tried last, for any object.
MATRIX = Format(
    None,
    lambda data: True,
    lambda data, options: Opened(open_matrix(data, options)),
    ARRAY_SETTINGS,
    has_columns=False,
    coded=_coded_frame,
    open_column=_open_matrix_column,
)
