"""Dask does not enforce what a collection says of its blocks, so each is checked as it arrives."""

from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.data.request import Request
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import working_dtype

#: In which a column's vectors are sought.
_HEAD_ROWS = 256


class _Claim(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def confirm(self, block: Any, *_: Any) -> Any:
        """The other arguments are blocks that must be confirmed first."""
        block = block if hasattr(block, "dtype") else np.asarray(block)
        if hasattr(block, "tocsr"):
            raise DataError(
                f"{self.name} is sparse, but its Dask array declares dense blocks. Give a sparse "
                "matrix as `meta` where the array is made."
            )
        if block.shape != self.shape or not self._holds(block):
            raise DataError(
                f"{self.name} has shape {block.shape} and type {block.dtype}, but its Dask array "
                f"declares {self.shape} and {self.dtype}. Give the true `chunks` and `dtype` where "
                "the array is made, and make sure that its source does not change."
            )
        return block.astype(self.dtype, copy=False)

    def _holds(self, block: Any) -> bool:
        """Whether the declared type keeps every value."""
        if block.size == 0 or block.dtype == self.dtype:
            return True
        if block.dtype.kind not in "biuf":
            return False
        with np.errstate(invalid="ignore", over="ignore"):
            return bool(np.array_equal(block.astype(self.dtype), block, equal_nan=True))


def checked(array: Any, name: str) -> Any:
    """The same Dask array, whose blocks raise if they are not as it declares."""
    import dask.array as da
    from dask.base import tokenize
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import Task, TaskRef

    label = f"kmeans-checked-{tokenize(array.name, array.chunks, array.dtype, name)}"
    claims = {}
    for place in np.ndindex(array.numblocks):
        shape = tuple(int(side[i]) for side, i in zip(array.chunks, place, strict=True))
        claims[place] = _Claim(f"Block {place} of {name}", shape, array.dtype)
    # Nothing reads a block that is said to be empty, so the first with values waits for those.
    empty = [TaskRef((label, *place)) for place, claim in claims.items() if 0 in claim.shape]
    first = next((place for place, claim in claims.items() if 0 not in claim.shape), None)
    tasks = {}
    for place, claim in claims.items():
        key, before = (label, *place), empty if place == first else []
        tasks[key] = Task(key, claim.confirm, TaskRef((array.name, *place)), *before)
    graph = HighLevelGraph.from_collections(label, tasks, dependencies=[array])
    return da.Array(graph, label, array.chunks, dtype=array.dtype)


def frame_as_array(frame: Any, name: str) -> Any:
    """A Dask frame or series in one type of NumPy's, with NaN for a missing value."""
    if frame.ndim == 1:
        return frame_as_array(frame.to_frame(), name)[:, 0]
    dtypes = [_numpy_type(dtype, name, column) for column, dtype in frame.dtypes.items()]
    dtype = working_dtype(np.result_type(np.uint8, *dtypes))
    meta = frame._meta.astype(dtype)
    plain = frame.map_partitions(_plain_partition, meta, name, meta=meta, enforce_metadata=False)
    return _as_array(plain)


def _as_array(frame: Any) -> Any:
    """One block for each partition, so that the labels can be assigned to the caller's frame."""
    import dask

    # Tuning joins the reads of small Parquet files, and so changes the number of partitions.
    with dask.config.set({"optimization.tune.active": False}):
        array = frame.to_dask_array()
    return array.compute_chunk_sizes()


def vectors_as_array(frame: Any, request: Request) -> Any:
    """A Dask frame's column of vectors, or None. Its first rows show whether it has one."""
    from kmeans_dask.data.formats.arrow_frames import may_hold_vectors, vector_column

    frame = frame.to_frame() if frame.ndim == 1 else frame
    names = [name for name, dtype in frame.dtypes.items() if may_hold_vectors(dtype)]
    names = [name for name in names if name in (request.columns or names)]
    head = _head(frame[names]) if names else {}
    n_numeric = sum(dtype.kind in "iuf" for dtype in frame.dtypes)
    if not (found := vector_column({name: head[name] for name in names}, n_numeric, request)):
        return None
    import pandas

    name, length = found
    meta = pandas.DataFrame(np.empty((0, length)))
    rows = frame[name].map_partitions(_vector_partition, length, meta=meta, enforce_metadata=False)
    return _as_array(rows)


def _head(frame: Any) -> Any:
    """The first rows of the first partition that a filter has not emptied."""
    partitions = (delayed.compute() for delayed in frame.to_delayed())
    return next(filter(len, partitions), frame._meta)[:_HEAD_ROWS]


def _vector_partition(cells: Any, length: int) -> Any:
    import pandas

    from kmeans_dask.data.formats.arrow_frames import vectors_in

    rows = vectors_in(cells, f"A partition of X, column {cells.name!r}", length)
    return pandas.DataFrame(rows.astype(np.float64, copy=False), copy=False)


def _plain_partition(partition: Any, meta: Any, name: str) -> Any:
    import pandas

    if len(partition) == 0:
        return meta
    if not partition.columns.equals(meta.columns):
        if absent := [column for column in meta.columns if column not in partition.columns]:
            raise DataError(f"A partition of {name} lacks the columns {absent}. Correct `meta`.")
        partition = partition[meta.columns]
    dtypes = [_numpy_type(dtype, name, column) for column, dtype in partition.dtypes.items()]
    # A type that is wider than declared is kept, for the check of the block to find.
    dtype = np.result_type(*meta.dtypes, *dtypes)
    gap = {"na_value": np.nan} if dtype.kind == "f" else {}
    return pandas.DataFrame(partition.to_numpy(dtype, **gap), columns=meta.columns, copy=False)


def _numpy_type(dtype: Any, name: str, column: Any) -> np.dtype[Any]:
    """A type that holds a column's values and gaps."""
    values = dtype.categories.dtype if dtype == "category" else dtype
    values = getattr(values, "numpy_dtype", values)
    if not isinstance(values, np.dtype) or values.kind not in "biuf":
        raise DataError(
            f"{name} has the column {column!r} of type {dtype}. Only real numbers can be "
            "clustered: convert it, or leave it out with `columns`."
        )
    return values if isinstance(dtype, np.dtype) else np.result_type(values, np.float32)
