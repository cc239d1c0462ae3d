"""Results with a value for every row, such as labels and distances.

A `PerRow` function computes the values. `map_rows` returns them as a NumPy array or a lazy Dask
array, and the reduction `WriteRows` writes them into Zarr arrays.
"""

import functools
import itertools
import math
import operator
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.engine import config, executor
from kmeans_dask.engine.chunks import Chunk, Reader, RowRange, Transforms
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import Accumulator, ChunkReduction, Reduction, Workspace
from kmeans_dask.io.columns import Column, cells_at
from kmeans_dask.io.source import Region, SuppliedSource, region_shape, regions

#: Values in a block of a wide lazy result: 128 MB, which is Dask's own default.
_LAZY_BLOCK_VALUES = 2**24
#: Cells along the longer side of a raster's overview: about a page's width in pixels.
_OVERVIEW_SIDE = 800


class PerRow(ABC):
    """A function that computes a value for each row of a chunk, such as the row's label."""

    dtype: Any = np.float64
    shape: tuple[int, ...] = ()  #: The shape of one row's value.

    @abstractmethod
    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        """Return the value of each row of the chunk."""

    def fill(self, chunk: Chunk, workspace: Workspace, out: Array) -> None:
        """Write the chunk's values into `out`. Override this to avoid a temporary array."""
        out[:] = self.of(chunk, workspace)

    @property
    def fill_value(self) -> float:
        """The value that a skipped row gets: -1, False or NaN, according to `dtype`."""
        return {"i": -1, "b": False}.get(np.dtype(self.dtype).kind, np.nan)

    def all_skipped(self, n_rows: int) -> Array:
        """Return a new result array in which every row has the value of a skipped row."""
        return np.full((n_rows, *self.shape), self.fill_value, self.dtype)


def cells_of(column: Column, chunk: Chunk, workspace: Workspace) -> Any:
    """Return a column's cells for the rows of a chunk, as an Arrow array."""
    if column not in workspace.lasting:
        workspace.lasting[column] = column.reader()
    return cells_at(column, chunk.indices, workspace.lasting[column])


def map_rows(points: Points, transforms: Transforms, result: PerRow) -> Any:
    """Apply `transforms` to every row, and return the value that the function `result` gives it.

    The values are a NumPy array if the input is in memory, and otherwise a lazy Dask array. For an
    xarray input, they are wrapped with the input's coordinates.
    """
    return map_together(points, transforms, (result,))[0]


def map_together(points: Points, transforms: Transforms, results: tuple[PerRow, ...]) -> list[Any]:
    """Return an array for each of `results`, as `map_rows` does, from one read of the rows."""
    source, only_rows = points.source, len(points.dataset.sources) == 1
    if not points.in_memory:
        arrays = _lazy_arrays(points, transforms, results)
    elif points.n_rows <= points.chunk_rows and only_rows and isinstance(source, SuppliedSource):
        # For a single chunk, starting an executor would take longer than the work.
        reader = Reader(points.dataset, config.current_backend(source))
        region = (slice(0, points.n_rows),)
        arrays = _map_block(reader, transforms, results, region, source.array)
    else:
        with points:
            transformed = points.through(*transforms)
            arrays = transformed.run_together(*(RowValues(transformed, r) for r in results))
    return list(map(source.placed, arrays))


#: An index into a larger array, and the values that belong there.
_Piece = tuple[slice | Array | Region, Array]


def _filled(out: Array, pieces: list[_Piece]) -> Array:
    for where, values in pieces:
        out[where] = values
    return out


class RowValues(ChunkReduction[list[_Piece], Array]):
    """A reduction that returns a NumPy array with a value for each row of an input in memory.

    Threads write into the array directly. Other processes send their pieces back to the caller.
    """

    def __init__(self, points: Points, result: PerRow) -> None:
        self._result = result
        self._in_place = points.executor.shares_memory
        self._out = np.empty((points.n_rows, *result.shape), result.dtype)
        if points.dataset.may_skip_rows:
            self._out.fill(result.fill_value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_out": None}

    def compute(self, chunk: Chunk, workspace: Workspace) -> list[_Piece]:
        where = chunk.row_range.in_table if chunk.kept is None else chunk.indices
        if not self._in_place:
            return [(where, self._result.of(chunk, workspace))]
        if chunk.kept is None:
            self._result.fill(chunk, workspace, self._out[where])
        else:
            self._out[where] = self._result.of(chunk, workspace)
        return []

    def finish(self, partial: list[_Piece]) -> Array:
        return _filled(self._out, partial)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return MemoryEstimate(0)  # Like the input, the result counts as the caller's memory.


def _map_block(
    reader: Reader, transforms: Transforms, results: Sequence[PerRow], region: Region, *given: Array
) -> list[Array]:
    """Read and transform the block at `region`, and return an array for each function in `results`.

    `given` has the block's part of each array that the user passed, in the order of the dataset's
    sources. Each returned array has the block's shape, followed by that of one row's value. A
    skipped row gets the function's `fill_value`.
    """
    shape, sources = region_shape(region), reader.dataset.sources
    roles = [role for role, source in sources.items() if isinstance(source, SuppliedSource)]
    outs = [result.all_skipped(math.prod(shape)) for result in results]
    for chunk in reader.chunks(region, dict(zip(roles, given, strict=True)), transforms):
        workspace = Workspace(reader.backend)
        for result, out in zip(results, outs, strict=True):
            out[chunk.within_block] = result.of(chunk, workspace)
    return [out.reshape(*shape, *out.shape[1:]) for out in outs]


def _lazy_arrays(points: Points, transforms: Transforms, results: tuple[PerRow, ...]) -> list[Any]:
    """Return a lazy Dask array for each function in `results`, of its value for every row.

    The rows go through `transforms` first. The arrays share one task for each block, so computing
    them together reads the input once.
    """
    import dask.array as da

    # A missing weight skips its row, but known labels change nothing.
    dataset = points.dataset.without("reference")
    sizes = dataset.task_sizes()
    if len(sizes) == 1 and results[0].shape:  # A table's blocks are split if their values are wide.
        most = max(1, _LAZY_BLOCK_VALUES // math.prod(results[0].shape))
        sizes = (tuple(min(most, n - start) for n in sizes[0] for start in range(0, n, most)),)
    graph, blocks = executor.InputBlocks.of(dataset, sizes)
    reader = Reader(dataset, config.current_backend(dataset.rows))
    # The name is new each time, so a cluster cannot reuse results from before a store changed.
    name = f"kmeans-rows-{uuid.uuid4().hex}"
    function = functools.partial(_map_block, reader, transforms, results)
    node = graph[f"model-{name}"] = DataNode(f"model-{name}", function)
    for i, region in enumerate(regions(sizes)):
        inputs = (values[i] for values in blocks.values())
        graph[name, i] = Task((name, i), operator.call, node.ref(), region, *inputs)
    arrays = []
    for number, result in enumerate(results):
        own_name, chunks = f"{name}-{number}", (*sizes, *((n,) for n in result.shape))
        keys = itertools.product([own_name], *(range(len(side)) for side in chunks))
        pick = operator.itemgetter(number)
        picks = {key: Task(key, pick, TaskRef((name, i))) for i, key in enumerate(keys)}
        array = da.Array(graph | picks, own_name, chunks, dtype=np.dtype(result.dtype))
        callers_blocks = None if result.shape else points.source.own_blocks()
        arrays.append(array.rechunk((callers_blocks,)) if callers_blocks else array)
    return arrays


class RowOutput(NamedTuple):
    """A per-row function, and the Zarr array that `WriteRows` fills with its values."""

    result: PerRow
    target: Any  #: Its chunks must be the input's `block_sizes`, or a multiple for a table.


#: Some rows of one Zarr chunk, and the values to write there: one array for each output array.
_Part = tuple[RowRange, list[Array]]


class _Written(NamedTuple):
    """The partial result of `WriteRows`."""

    unfinished: list[_Part]  #: Parts of blocks whose other rows are in other partitions.
    overview: list[_Piece]  #: Parts of a raster's overview, from the blocks that were written.


@dataclass(frozen=True, eq=False)
class WriteRows(Reduction[_Written, Array | None]):
    """A reduction that writes a value for every row into Zarr arrays, a whole block at a time.

    Two tasks must not write parts of one Zarr chunk. So a block that lies in several partitions is
    written by the merge that completes it.

    For a raster, the result is a small preview image: the first output at evenly spaced cells of
    the last two dimensions, at index 0 of any others. For a table it is None.
    """

    outputs: tuple[RowOutput, ...]

    @property
    def _stride(self) -> int:
        return ceil_div(max(self.outputs[0].target.shape[-2:]), _OVERVIEW_SIDE)

    def _in_target(self, row_range: RowRange) -> RowRange:
        """Return the same rows, counted within the chunk of the output Zarr arrays that holds them.

        `row_range` counts them within the block that was read. For a table, an output chunk can
        span several such blocks. For a raster the two are the same.
        """
        if len(row_range.region) > 1:
            return row_range
        side, n_rows = self.outputs[0].target.chunks[0], self.outputs[0].target.shape[0]
        block, offset = divmod(row_range.region[0].start, side)
        rows = slice(block * side, min((block + 1) * side, n_rows))
        return RowRange(block, (rows,), offset + row_range.start, offset + row_range.stop)

    def start(self, workspace: Workspace) -> Accumulator[_Written]:
        """Return an accumulator that collects one block at a time, and writes each full one."""
        written, blocks = _Written([], []), list[Array]()  # The current block of each output.
        covered: RowRange | None = None  # The rows of that block that have been seen.

        def add(chunk: Chunk) -> None:
            nonlocal covered
            row_range = self._in_target(chunk.row_range)
            if covered is None or covered.block != row_range.block:
                flush()
                covered, n_rows = row_range, math.prod(region_shape(row_range.region))
                blocks[:] = [output.result.all_skipped(n_rows) for output in self.outputs]
            covered = covered._replace(stop=row_range.stop)
            offset = row_range.start - chunk.row_range.start
            for block, output in zip(blocks, self.outputs, strict=True):
                block[offset:][chunk.within_block] = output.result.of(chunk, workspace)

        def flush() -> _Written:
            if covered:
                if covered.n_rows < len(blocks[0]):  # A view would keep the whole block alive.
                    blocks[:] = [block[covered.start : covered.stop].copy() for block in blocks]
                self._write_if_whole([(covered, blocks.copy())], written)
            return written

        return Accumulator(add, flush)

    def merge(self, a: _Written, b: _Written) -> _Written:
        merged = _Written([], a.overview + b.overview)
        parts = sorted(a.unfinished + b.unfinished, key=operator.itemgetter(0))
        for _, of_one_block in itertools.groupby(parts, lambda part: part[0].block):
            self._write_if_whole(list(of_one_block), merged)
        return merged

    def _write_if_whole(self, parts: list[_Part], written: _Written) -> None:
        """Write the sorted `parts` of a block to the Zarr arrays, if together they fill it.

        `written` is changed in place. Incomplete parts go to `written.unfinished`, for a merge. A
        complete block of a raster may add its cells of the preview image to `written.overview`.
        """
        ranges, values = zip(*parts, strict=True)
        shape = region_shape(region := ranges[0].region)
        if sum(row_range.n_rows for row_range in ranges) < math.prod(shape):
            written.unfinished.extend(parts)
            return
        blocks = values[0] if len(parts) == 1 else [*map(np.concatenate, zip(*values, strict=True))]
        for output, block in zip(self.outputs, blocks, strict=True):
            output.target[region] = block.reshape(*shape, *output.result.shape)
        if len(region) > 1 and not any(side.start for side in region[:-2]):
            plane, stride = blocks[0].reshape(-1, *shape[-2:])[0], self._stride
            sides = region[-2:]
            cells = tuple(slice(-side.start % stride, None, stride) for side in sides)
            where = tuple(slice(ceil_div(s.start, stride), ceil_div(s.stop, stride)) for s in sides)
            written.overview.append((where, plane[cells].copy()))

    def finish(self, partial: _Written) -> Array | None:
        assert not partial.unfinished
        if not partial.overview:
            return None
        result, target = self.outputs[0]
        sides = [ceil_div(side, self._stride) for side in target.shape[-2:]]
        return _filled(np.empty(sides, result.dtype), partial.overview)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        block_rows = math.prod(self.outputs[0].target.chunks)
        row_bytes = sum(output.result.all_skipped(1).nbytes for output in self.outputs)
        # Each thread holds a block, and the two copies through which Zarr encodes it.
        n_bytes = 3 * workload.threads * block_rows * row_bytes
        return MemoryEstimate(n_bytes, "Writing labels", "store the input in smaller chunks")
