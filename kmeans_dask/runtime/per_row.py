"""Results with a value for every row: in memory, or lazy."""

import itertools
import math
import operator
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from kmeans_dask.data.source import BlockSizes, Region, SuppliedSource, region_shape, regions
from kmeans_dask.exact.arrays import Array
from kmeans_dask.runtime import settings
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.executors.graphs import Supply
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import ChunkPass, Workspace
from kmeans_dask.runtime.points import Points
from kmeans_dask.runtime.reading import Reader
from kmeans_dask.runtime.steps import Steps
from kmeans_dask.runtime.view import View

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


def map_rows(points: Points, steps: Steps, result: PerRow) -> Any:
    """A NumPy array for points in memory, or else a lazy one. Those of a cube have coordinates."""
    return map_together(points, steps, (result,))[0]


def map_together(points: Points, steps: Steps, results: tuple[PerRow, ...]) -> list[Any]:
    """As `map_rows`, for results that share their work."""
    return list(map(points.source.placed, _mapped(points, steps, results)))


def _mapped(points: Points, steps: Steps, results: tuple[PerRow, ...]) -> list[Any]:
    if not points.in_memory:
        return _lazy(points, steps, results)
    source, is_alone = points.source, len(points.dataset.sources) == 1
    if points.n_rows <= points.chunk_rows and is_alone and isinstance(source, SuppliedSource):
        # One chunk has nothing to share out, and planning would take longer than the work.
        reader = Reader(points.dataset, settings.current_device(source.is_sparse))
        function = _BlockFunction(reader, steps, results, ("rows",))
        return function.apply((slice(0, points.n_rows),), source.array)
    with points.view() as raw:
        view = raw.through(*steps)
        return view.run_together(*(RowValues(view, result) for result in results))


class _Piece(NamedTuple):
    where: slice | Array
    values: Array


class RowValues(ChunkPass[list[_Piece], Array]):
    """A result for each row of an input in memory. Threads write it in place."""

    def __init__(self, view: View, result: PerRow) -> None:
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

    def need(self, load: Load) -> Need:
        return Need(0)  # The result is the caller's, as the input is.


@dataclass(frozen=True)
class _BlockFunction:
    reader: Reader
    steps: Steps
    results: tuple[PerRow, ...]
    roles: tuple[str, ...]

    def apply(self, region: Region, *supplied: Array) -> list[Array]:
        shape = region_shape(region)
        given = dict(zip(self.roles, supplied, strict=True))
        outs = [result.gaps(math.prod(shape)) for result in self.results]
        for chunk in self.reader.chunks(region, given, self.steps):
            workspace = Workspace(self.reader.device)
            for result, out in zip(self.results, outs, strict=True):
                out[chunk.within_block] = result.of(chunk, workspace)
        return [out.reshape(*shape, *out.shape[1:]) for out in outs]


def _lazy(points: Points, steps: Steps, results: tuple[PerRow, ...]) -> list[Any]:
    import dask.array as da

    # A missing weight skips its row, but known labels change nothing.
    dataset = points.dataset.without("reference")
    sizes = _lazy_blocks(dataset.task_sizes(), results[0])
    graph, blocks = Supply.of(dataset, sizes)
    reader = Reader(dataset, settings.current_device(dataset.rows.is_sparse))
    # A new name each time: a cluster must not answer from a store that has since been rewritten.
    name = f"kmeans-rows-{uuid.uuid4().hex}"
    function = DataNode(f"model-{name}", _BlockFunction(reader, steps, results, tuple(blocks)))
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
