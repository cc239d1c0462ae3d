"""Results with a value for every row: in memory, or lazy.

A pass that writes a value for every row into stored arrays, a whole block at a time.
"""

import itertools
import math
import operator
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.engine import config
from kmeans_dask.engine.chunks import Chunk, Reader, RowRange, Transforms
from kmeans_dask.engine.executor import Supply
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import Accumulator, ChunkReduction, Reduction, Workspace
from kmeans_dask.io.source import BlockSizes, Region, SuppliedSource, region_shape, regions

#: Values in a block of a wide lazy result: 128 MB, which is Dask's own default.
_LAZY_BLOCK_VALUES = 2**24


class PerRow(ABC):
    """A function of rows, and the form of what it gives for each."""

    dtype: Any = np.float64
    shape: tuple[int, ...] = ()

    @abstractmethod
    def of(self, chunk: Chunk, workspace: Workspace) -> Array: ...

    def fill(self, chunk: Chunk, workspace: Workspace, out: Array) -> None:
        out[:] = self.of(chunk, workspace)

    @property
    def gap(self) -> float:
        """The value of a row that is skipped."""
        return {"i": -1, "b": False}.get(np.dtype(self.dtype).kind, np.nan)

    def gaps(self, n_rows: int) -> Array:
        return np.full((n_rows, *self.shape), self.gap, self.dtype)


def map_rows(points: Points, transforms: Transforms, result: PerRow) -> Any:
    """A NumPy array for points in memory, or else a lazy one. Those of a cube have coordinates."""
    return map_together(points, transforms, (result,))[0]


def map_together(points: Points, transforms: Transforms, results: tuple[PerRow, ...]) -> list[Any]:
    """As `map_rows`, for results that share their work."""
    return list(map(points.source.placed, _mapped(points, transforms, results)))


def _mapped(points: Points, transforms: Transforms, results: tuple[PerRow, ...]) -> list[Any]:
    if not points.in_memory:
        return _lazy(points, transforms, results)
    source, is_alone = points.source, len(points.dataset.sources) == 1
    if points.n_rows <= points.chunk_rows and is_alone and isinstance(source, SuppliedSource):
        # One chunk has nothing to share out, and planning would take longer than the work.
        reader = Reader(points.dataset, config.current_backend(source))
        function = _BlockFunction(reader, transforms, results, ("rows",))
        return function.apply((slice(0, points.n_rows),), source.array)
    with points as raw:
        view = raw.through(*transforms)
        return view.run_together(*(RowValues(view, result) for result in results))


class _Piece(NamedTuple):
    where: slice | Array
    values: Array


class RowValues(ChunkReduction[list[_Piece], Array]):
    """A result for each row of an input in memory. Threads write it in place."""

    def __init__(self, view: Points, result: PerRow) -> None:
        self._result = result
        self._in_place = view.executor.shares_memory
        if view.dataset.may_skip_rows:
            self._out = result.gaps(view.n_rows)
        else:
            self._out = np.empty((view.n_rows, *result.shape), result.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_out": None}

    def compute(self, chunk: Chunk, workspace: Workspace) -> list[_Piece]:
        first = chunk.span.region[0].start
        whole_span = slice(first + chunk.span.start, first + chunk.span.stop)
        if self._in_place and chunk.kept is None:
            self._result.fill(chunk, workspace, self._out[whole_span])
            return []
        where = whole_span if chunk.kept is None else chunk.indices
        piece = _Piece(where, self._result.of(chunk, workspace))
        if not self._in_place:
            return [piece]
        self._out[piece.where] = piece.values
        return []

    def merge(self, a: list[_Piece], b: list[_Piece]) -> list[_Piece]:
        return a + b

    def finish(self, partial: list[_Piece]) -> Array:
        for piece in partial:
            self._out[piece.where] = piece.values
        return self._out

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return MemoryEstimate(0)  # The result is the caller's, as the input is.


@dataclass(frozen=True)
class _BlockFunction:
    reader: Reader
    transforms: Transforms
    results: tuple[PerRow, ...]
    roles: tuple[str, ...]

    def apply(self, region: Region, *supplied: Array) -> list[Array]:
        shape = region_shape(region)
        given = dict(zip(self.roles, supplied, strict=True))
        outs = [result.gaps(math.prod(shape)) for result in self.results]
        for chunk in self.reader.chunks(region, given, self.transforms):
            workspace = Workspace(self.reader.backend)
            for result, out in zip(self.results, outs, strict=True):
                out[chunk.within_block] = result.of(chunk, workspace)
        return [out.reshape(*shape, *out.shape[1:]) for out in outs]


def _lazy(points: Points, transforms: Transforms, results: tuple[PerRow, ...]) -> list[Any]:
    import dask.array as da

    # A missing weight skips its row, but known labels change nothing.
    dataset = points.dataset.without("reference")
    sizes = _lazy_blocks(dataset.task_sizes(), results[0])
    graph, blocks = Supply.of(dataset, sizes)
    reader = Reader(dataset, config.current_backend(dataset.rows))
    # A new name each time: a cluster must not answer from a store that has since been rewritten.
    name = f"kmeans-rows-{uuid.uuid4().hex}"
    function = DataNode(f"model-{name}", _BlockFunction(reader, transforms, results, tuple(blocks)))
    graph[function.key] = function
    for i, region in enumerate(regions(sizes)):
        supplied = (values[i] for values in blocks.values())
        graph[name, i] = Task((name, i), _BlockFunction.apply, function.ref(), region, *supplied)
    arrays = []
    for number, result in enumerate(results):
        own_name, chunks = f"{name}-{number}", (*sizes, *((n,) for n in result.shape))
        places = itertools.product(*(range(len(side)) for side in chunks))
        picks = (
            Task((own_name, *place), operator.getitem, TaskRef((name, i)), number)
            for i, place in enumerate(places)
        )
        meta = np.empty((0,) * len(chunks), result.dtype)
        array = da.Array(graph | {task.key: task for task in picks}, own_name, chunks, meta=meta)
        callers_blocks = None if result.shape else points.source.own_blocks()
        arrays.append(array.rechunk((callers_blocks,)) if callers_blocks else array)
    return arrays


def _lazy_blocks(sizes: BlockSizes, result: PerRow) -> BlockSizes:
    """A wide result of a table gets short blocks."""
    if len(sizes) > 1 or not result.shape:
        return sizes
    most = max(1, _LAZY_BLOCK_VALUES // math.prod(result.shape))
    return (tuple(min(most, size - start) for size in sizes[0] for start in range(0, size, most)),)


#: Cells along the longer side of a raster's overview: about a page's width in pixels.
_OVERVIEW_SIDE = 800


class Output(NamedTuple):
    result: PerRow
    target: Any  #: A Zarr array whose chunks are the input's blocks, before any is cut up.


class _Stretch(NamedTuple):
    """Each output's values for a run of one block's rows."""

    span: RowRange
    values: list[Array]


class _Written(NamedTuple):
    unfinished: list[_Stretch]  #: Of blocks that other parts share.
    overview: list[tuple[Region, Array]]


@dataclass(frozen=True, eq=False)
class WriteRows(Reduction[_Written, Array | None]):
    """For a raster, its result is the first output at evenly spaced cells of the first plane.

    A block that parts share is written by the merge that completes it.
    """

    outputs: tuple[Output, ...]

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.outputs[0].target.shape

    @property
    def _stride(self) -> int:
        return ceil_div(max(self._shape[-2:]), _OVERVIEW_SIDE)

    def placed(self, span: RowRange) -> RowRange:
        """A span's place in the target's chunks. A table's chunk may hold several blocks."""
        if len(span.region) > 1:
            return span
        side = self.outputs[0].target.chunks[0]
        block, offset = divmod(span.region[0].start, side)
        rows = slice(block * side, min((block + 1) * side, self._shape[0]))
        return RowRange(block, (rows,), offset + span.start, offset + span.stop)

    def start(self, workspace: Workspace) -> Accumulator[_Written]:
        return _BlockWriter(self, workspace)

    def merge(self, a: _Written, b: _Written) -> _Written:
        merged = _Written([], a.overview + b.overview)
        unfinished = a.unfinished + b.unfinished
        for stretch in sorted(unfinished, key=lambda s: (s.span.block, s.span.start)):
            if merged.unfinished and _adjoin(merged.unfinished[-1].span, stretch.span):
                stretch = _joined(merged.unfinished.pop(), stretch)
            self.write_if_whole(stretch, merged)
        return merged

    def write_if_whole(self, stretch: _Stretch, written: _Written) -> None:
        region = stretch.span.region
        shape = region_shape(region)
        if stretch.span.n_rows < math.prod(shape):
            written.unfinished.append(stretch)
            return
        for output, values in zip(self.outputs, stretch.values, strict=True):
            output.target[region] = values.reshape(*shape, *output.result.shape)
        if len(region) > 1 and not any(side.start for side in region[:-2]):
            plane, stride = stretch.values[0].reshape(-1, *shape[-2:])[0], self._stride
            cells = tuple(slice(-side.start % stride, None, stride) for side in region[-2:])
            place = (
                slice(ceil_div(s.start, stride), ceil_div(s.stop, stride)) for s in region[-2:]
            )
            written.overview.append((tuple(place), plane[cells].copy()))

    def finish(self, partial: _Written) -> Array | None:
        assert not partial.unfinished
        if not partial.overview:
            return None
        sides = [ceil_div(side, self._stride) for side in self._shape[-2:]]
        overview = np.empty(sides, self.outputs[0].result.dtype)
        for place, values in partial.overview:
            overview[place] = values
        return overview

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        block_rows = math.prod(self.outputs[0].target.chunks)
        row_bytes = sum(output.result.gaps(1).nbytes for output in self.outputs)
        # The block, and the two copies through which Zarr encodes it.
        return MemoryEstimate(
            3 * load.threads * block_rows * row_bytes,
            "Writing labels",
            "store the input in smaller chunks",
        )


def _adjoin(before: RowRange, after: RowRange) -> bool:
    return before.block == after.block and before.stop == after.start


def _joined(before: _Stretch, after: _Stretch) -> _Stretch:
    values = [np.concatenate(pair) for pair in zip(before.values, after.values, strict=True)]
    return _Stretch(before.span._replace(stop=after.span.stop), values)


class _BlockWriter(Accumulator[_Written]):
    def __init__(self, reduction: WriteRows, workspace: Workspace) -> None:
        self._reduction = reduction
        self._workspace = workspace
        self._written = _Written([], [])
        self._covered: RowRange | None = None
        self._blocks: list[Array] = []

    def add(self, chunk: Chunk) -> None:
        span, results = (
            self._reduction.placed(chunk.span),
            [out.result for out in self._reduction.outputs],
        )
        if self._covered is None or self._covered.block != span.block:
            self._flush()
            self._covered = span
            self._blocks = [result.gaps(math.prod(region_shape(span.region))) for result in results]
        self._covered = self._covered._replace(stop=span.stop)
        for block, result in zip(self._blocks, results, strict=True):
            block[span.start - chunk.span.start :][chunk.within_block] = result.of(
                chunk, self._workspace
            )

    def _flush(self) -> None:
        if span := self._covered:
            values = [block[span.start : span.stop] for block in self._blocks]
            self._reduction.write_if_whole(_Stretch(span, values), self._written)

    def result(self) -> _Written:
        self._flush()
        return self._written
