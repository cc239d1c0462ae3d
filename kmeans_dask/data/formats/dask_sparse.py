"""Dask arrays whose blocks are sparse matrices."""

import itertools
import uuid
from typing import Any

import numpy as np

from kmeans_dask.data.formats.base import Format, Opened, is_instance
from kmeans_dask.data.grids import is_transposed, picked_columns
from kmeans_dask.data.request import Request
from kmeans_dask.data.row_sizes import RowSizes
from kmeans_dask.data.source import BlockSizes, SuppliedSource, regions
from kmeans_dask.data.sparse_sources import sparse_rows
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import ceil_div
from kmeans_dask.exact.sparse import SparseRows, joined


def _joined_blocks(number: int, shape: tuple[int, int], dtype: Any, *blocks: Any) -> Any:
    """The blocks that share some rows, as CSR. Dask does not enforce what it declares of them."""
    import scipy.sparse

    blocks = tuple(b.tocsr() if hasattr(b, "tocsr") else scipy.sparse.csr_array(b) for b in blocks)
    matrix = scipy.sparse.hstack(blocks, "csr") if blocks[1:] else blocks[0]
    if matrix.shape != shape or not np.can_cast(matrix.dtype, dtype):
        raise DataError(
            f"Block {number} of X has shape {matrix.shape} and type {matrix.dtype}, but its Dask "
            f"array declares {shape} and {dtype}. Give the true `chunks` and `dtype` where the "
            "array is made."
        )
    return matrix


def _band(number: int, *arguments: Any) -> SparseRows:
    return sparse_rows(_joined_blocks(number, *arguments), f"Block {number} of X")


def _sizes_of_band(*arguments: Any) -> RowSizes:
    return RowSizes.of(np.diff(_joined_blocks(*arguments).indptr))


def _cut(rows: slice, *bands: SparseRows) -> SparseRows:
    return (joined(bands) if bands[1:] else bands[0])[rows]


class DaskSparseSource(SuppliedSource):
    def __init__(self, array: Any) -> None:
        """It computes every block, to learn how long the rows are. No one block can tell that."""
        import dask

        super().__init__(array, "X")
        self._chunks = array.chunks[0]
        pieces = (
            dask.delayed(_sizes_of_band)(i, (size, self.n_features), self.dtype, *blocks)
            for i, (size, blocks) in enumerate(zip(self._chunks, array.to_delayed(), strict=True))
        )
        self.row_sizes = sizes = RowSizes.joined(dask.compute(*pieces))
        self.sparse_row_bytes = ceil_div(int(sizes.totals[-1]), max(self.n_rows, 1))

    def block_sizes(self, rows: int) -> BlockSizes:
        return (self.own_blocks(),)

    def own_blocks(self) -> tuple[int, ...]:
        return tuple(filter(None, self._chunks))

    def supply(self, sizes: BlockSizes) -> tuple[dict[Any, Any], list[Any]]:
        from dask.task_spec import Task, TaskRef

        # See `DaskSource.supply` for why the blocks get a name of their own.
        name, array = f"kmeans-supply-{uuid.uuid4().hex}", self.array
        array = array.map_blocks(_same, name=f"{name}-blocks", meta=array._meta)
        keys = array.__dask_keys__()
        graph = dict(array.__dask_optimize__(array.__dask_graph__(), keys))
        for i, size in enumerate(self._chunks):
            claim = (i, (size, self.n_features), self.dtype)
            blocks = map(TaskRef, keys[i])
            graph[f"{name}-band", i] = Task((f"{name}-band", i), _band, *claim, *blocks)
        edges = [0, *itertools.accumulate(self._chunks)]
        for i, (rows,) in enumerate(regions(sizes)):
            first, stop = np.searchsorted(edges, [rows.start + 1, rows.stop]).tolist()
            own = slice(rows.start - edges[first - 1], rows.stop - edges[first - 1])
            bands = (TaskRef((f"{name}-band", band)) for band in range(first - 1, stop))
            graph[name, i] = Task((name, i), _cut, own, *bands)
        return graph, [TaskRef((name, i)) for i in range(len(sizes[0]))]


def _same(block: Any) -> Any:
    return block


class DaskSparseFormat(Format):
    def recognises(self, data: Any) -> bool:
        return is_instance(data, "dask.array", "Array") and hasattr(data._meta, "tocsr")

    def open(self, data: Any, request: Request) -> Opened:
        picked_columns(None, request, "X")
        if data.ndim != 2:
            raise DataError(f"X has shape {data.shape}. Reshape it to (rows, features).")
        if np.isnan(data.shape).any():
            data = data.copy().compute_chunk_sizes()
        return Opened(DaskSparseSource(data.T if is_transposed(request, "X") else data))
