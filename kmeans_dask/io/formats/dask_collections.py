"""Dask arrays and frames, dense or sparse. Their blocks are computed again on each scan.

Dask does not enforce the shape and dtype that a collection declares for its blocks, so each block
is checked as it arrives.
"""

import functools
import itertools
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import ceil_div, working_dtype
from kmeans_dask.backends.reference.rows import SparseRows, joined
from kmeans_dask.errors import DataError
from kmeans_dask.io import cf, source
from kmeans_dask.io.formats import in_memory
from kmeans_dask.io.formats.base import is_instance
from kmeans_dask.io.formats.sparse import check_matrix, sparse_rows
from kmeans_dask.io.grids import is_transposed, picked_columns
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import BlockSizes, RowSizes, Source, SuppliedSource, check_numbers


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
    if block.dtype.kind not in "biuf":
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        return bool(np.array_equal(block.astype(dtype), block, equal_nan=True))


def checked_array(data: Any, name: str) -> Any:
    """Convert a Dask collection to an array whose blocks are checked against its chunks and dtype.

    This must come before any slicing or rechunking, which would hide a block's faults.
    """
    import dask.array as da
    from dask.base import tokenize
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import Task, TaskRef

    if _is_frame(data):
        array = _frame_as_array(data, name)
    else:
        array = _with_known_chunks(data.data if is_instance(data, "xarray", "DataArray") else data)
    label = f"kmeans-checked-{tokenize(array.name, array.chunks, array.dtype, name)}"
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
    return da.Array(graph, label, array.chunks, dtype=array.dtype)


def _with_known_chunks(array: Any) -> Any:
    """Return a Dask array, after computing the sizes of its chunks if any is unknown."""
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array


def _frame_as_array(frame: Any, name: str) -> Any:
    """Convert a Dask frame or series to a Dask array of floats, with NaN for missing values."""
    if frame.ndim == 1:
        return _frame_as_array(frame.to_frame(), name)[:, 0]
    meta = frame._meta.astype(working_dtype(np.result_type(np.uint8, *_numpy_types(frame, name))))
    plain = frame.map_partitions(_plain_partition, meta, name, meta=meta, enforce_metadata=False)
    return _as_array(plain)


def _as_array(frame: Any) -> Any:
    """Convert a Dask frame to an array with one block per partition.

    The labels then have the frame's partitions, so the caller can assign them to a column.
    """
    import dask

    # Tuning joins the reads of small Parquet files, and so changes the number of partitions.
    with dask.config.set({"optimization.tune.active": False}):
        array = frame.to_dask_array()
    return array.compute_chunk_sizes()


def _vectors_as_array(frame: Any, options: ReadOptions) -> Any:
    """Return a Dask frame's column of vectors as an array, or None if its first rows have none."""
    import pandas

    frame = frame.to_frame() if frame.ndim == 1 else frame
    names = [name for name, dtype in frame.dtypes.items() if in_memory.may_hold_vectors(dtype)]
    if not (names := [name for name in names if name in (options.columns or names)]):
        return None
    partitions = (delayed.compute() for delayed in frame[names].to_delayed())
    head = next(filter(len, partitions), frame._meta[names])[: in_memory.SAMPLE_ROWS]
    n_numeric = sum(dtype.kind in "iuf" for dtype in frame.dtypes)
    if not (found := in_memory.vector_column(dict(head.items()), n_numeric, options)):
        return None
    name, length = found
    meta = pandas.DataFrame(np.empty((0, length)))
    rows = frame[name].map_partitions(_vector_partition, length, meta=meta, enforce_metadata=False)
    return _as_array(rows)


def _vector_partition(cells: Any, length: int) -> Any:
    """Convert one partition of a column of vectors to a pandas frame of float64."""
    import pandas

    rows = in_memory.vectors_in(cells, f"A partition of X, column {cells.name!r}", length)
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
            raise in_memory.not_numbers(name, column, dtype)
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


def is_dask(data: Any) -> bool:
    """Return whether data is a Dask array or frame, or an xarray array that holds a Dask array."""
    if is_instance(data, "xarray", "DataArray"):
        return data.chunks is not None
    return _is_frame(data) or is_instance(data, "dask.array", "Array")


def open_dask(data: Any, options: ReadOptions) -> Source:
    """Return the rows of a dense Dask array or frame."""
    if _is_frame(data) and (vectors := _vectors_as_array(data, options)) is not None:
        data, options = vectors, replace(options, columns=None)
    array, names = in_memory.select_features(data, options, lambda own: checked_array(own, "X"))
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

    def __init__(self, array: Any, name: str, feature_names: tuple[str, ...] | None = None) -> None:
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

        graph, keys = _own_graph(self.array, _same, self.array._meta)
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


def _same(block: Any) -> Any:
    """Return a block unchanged. Mapping this over an array gives its blocks new keys."""
    return block


def is_dask_sparse(data: Any) -> bool:
    """Return whether data is a Dask array that declares SciPy sparse blocks."""
    return is_instance(data, "dask.array", "Array") and hasattr(data._meta, "tocsr")


def open_dask_sparse(data: Any, options: ReadOptions) -> Source:
    """Return the sparse rows of a Dask array whose blocks are SciPy sparse matrices."""
    picked_columns(None, options, "X")  # It raises for `columns`: the features have no names.
    check_matrix(data, "X")
    data = _with_known_chunks(data)
    return DaskSparseSource(data.T if is_transposed(options, "X") else data, "X")
