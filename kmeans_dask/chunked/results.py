"""Results with a value for every row: in memory, lazy, or written to a store."""

import functools
import math
import operator
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task

from kmeans_dask.chunked.chunks import Chunk, Reader, Span
from kmeans_dask.chunked.engine import supplies
from kmeans_dask.chunked.parts import Steps, Visit
from kmeans_dask.chunked.points import Points
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.storage.source import Region, region_shape, regions
from kmeans_dask.storage.supplied import LazySource

_OVERVIEW_SIDE = 800


@dataclass(frozen=True)
class PerRow:
    """A function of rows, and the form of what it gives for each. Skipped rows get -1 or NaN."""

    function: Callable[[Array], Array]
    dtype: Any
    shape: tuple[int, ...] = ()

    @property
    def gap(self) -> float:
        return _gap(self.dtype)


def _gap(dtype: Any) -> float:
    return -1 if np.dtype(dtype).kind == "i" else np.nan


def _of_block(results: list[PerRow], region: Region, chunks: Iterable[Chunk]) -> list[Array]:
    shape = region_shape(region)
    outs = [np.full((math.prod(shape), *r.shape), r.gap, r.dtype) for r in results]
    for chunk in chunks:
        for out, result in zip(outs, results, strict=True):
            out[_within_block(chunk)] = result.function(chunk.rows)
    return [out.reshape(*shape, *out.shape[1:]) for out in outs]


def _within_block(chunk: Chunk) -> slice | Array:
    return slice(chunk.span.start, chunk.span.stop) if chunk.kept is None else chunk.kept


def within_table(chunk: Chunk) -> slice | Array:
    """Where a chunk's rows lie in a one-dimensional input."""
    first = chunk.span.region[0].start
    whole = slice(first + chunk.span.start, first + chunk.span.stop)
    return whole if chunk.kept is None else chunk.indices


def assemble(n_rows: int, pieces: list[tuple[slice | Array, Array]]) -> Array:
    if all(isinstance(where, slice) for where, _ in pieces):
        return np.concatenate([values for _, values in pieces])
    first = pieces[0][1]
    out = np.full((n_rows, *first.shape[1:]), _gap(first.dtype), first.dtype)
    for where, values in pieces:
        out[where] = values
    return out


def _pieces(result: PerRow, chunks: Visit) -> list[tuple[slice | Array, Array]]:
    return [(within_table(chunk), result.function(chunk.rows)) for chunk in chunks]


def map_rows(points: Points, result: PerRow) -> Any:
    """A NumPy array for points in memory, and otherwise a lazy Dask array."""
    if not points.in_memory:
        return _lazy(points, result)
    with points:
        gaps = points.reader.skip_missing or points.source.masked
        if gaps or not points.engine.backend.in_process:
            pieces = points.by_part(functools.partial(_pieces, result), operator.add)
            return assemble(points.n_rows, pieces)
        out = np.empty((points.n_rows, *result.shape), result.dtype)
        points.by_part(functools.partial(_fill, result, out), operator.add)
    return out


def _fill(result: PerRow, out: Array, chunks: Visit) -> int:
    for chunk in chunks:
        out[within_table(chunk)] = result.function(chunk.rows)
    return 0


def _one_block(
    work: tuple[Reader, Steps, PerRow, int], region: Region, roles: list[str], *values: Array
) -> Array:
    reader, steps, result, chunk_rows = work
    block = reader.read(region, dict(zip(roles, values, strict=True)))
    rows = math.prod(region_shape(region))
    spans = (Span(0, 0, region, i, min(i + chunk_rows, rows)) for i in range(0, rows, chunk_rows))
    chunks = (reader.transform(reader.decode(span, block), steps) for span in spans)
    return _of_block([result], region, (chunk for run in chunks for chunk in run))[0]


def _lazy(points: Points, result: PerRow) -> Any:
    import dask.array as da

    reader = Reader({"rows": points.source}, points.reader.skip_missing)
    sizes = points.block_sizes
    if len(sizes) == 1 and result.shape:  # A wide result gets short blocks.
        rows = max(1, 2**24 // math.prod(result.shape))
        sizes = (tuple(min(rows, n - i) for n in sizes[0] for i in range(0, n, rows)),)
    graph, blocks = supplies(reader, sizes)
    # A new name each time: a cluster must not answer from a store that has since been rewritten.
    name = f"kmeans-rows-{uuid.uuid4().hex}"
    work = DataNode(f"model-{name}", (reader, points.steps, result, points.chunk_rows))
    graph[work.key] = work
    places = np.ndindex(*map(len, sizes), *(1 for _ in result.shape))
    for i, (place, region) in enumerate(zip(places, regions(sizes), strict=True)):
        values, key = (blocks[role][i] for role in blocks), (name, *place)
        graph[key] = Task(key, _one_block, work.ref(), region, list(blocks), *values)
    chunks = (*sizes, *((n,) for n in result.shape))
    array = da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), result.dtype))
    if isinstance(points.source, LazySource) and not result.shape:
        return array.rechunk((tuple(filter(None, points.source.array.chunks[0])),))
    return array


def _write(
    outputs: list[tuple[PerRow, Any]], chunk_rows: int, stride: int, visit: Visit
) -> list[tuple[Region, Array]]:
    seen = []
    for region, chunks in visit.whole_blocks(chunk_rows):
        blocks = _of_block([result for result, _ in outputs], region, chunks)
        for (_, target), block in zip(outputs, blocks, strict=True):
            target[region] = block
        if len(region) > 1 and not any(side.start for side in region[:-2]):
            y, x = (slice(-side.start % stride, None, stride) for side in region[-2:])
            place = tuple(slice(-(-s.start // stride), -(-s.stop // stride)) for s in region[-2:])
            seen.append((place, blocks[0][(0,) * (len(region) - 2)][y, x].copy()))
    return seen


def write_rows(points: Points, outputs: list[tuple[PerRow, Any]]) -> Array | None:
    """Fill Zarr arrays whose chunks are the input's blocks. One task writes each, and whole.

    For a raster, returns the first output at evenly spaced cells of its first plane.
    """
    stride = -(-max(points.shape[-2:]) // _OVERVIEW_SIDE)
    write = functools.partial(_write, outputs, points.chunk_rows, stride)
    pieces = points.by_part(write, operator.add)
    if not pieces:
        return None
    overview = np.empty([-(-side // stride) for side in points.shape[-2:]], outputs[0][0].dtype)
    for place, values in pieces:
        overview[place] = values
    return overview
