"""The compiled version of `reference.distances.relabel`, which searches near each row's centre.

The rows are visited cluster by cluster. So a cluster's candidates are packed in panels once, and
its rows then pass through the float32 tiles of `tiles.py`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from kmeans_dask.backends.cpu import tiles
from kmeans_dask.backends.cpu.compiler import compiled
from kmeans_dask.backends.cpu.rows import (
    RawRows,
    RowReader,
    aligned,
    as_rows,
    prefetch_listed,
    sort_by_label,
)
from kmeans_dask.backends.cpu.simd import (
    F32,
    F64,
    I32,
    I64,
    LANES,
    TILE_ROWS,
    Double,
    Int,
    Vectors,
    vector_code,
)
from kmeans_dask.backends.cpu.tiles import WORDS
from kmeans_dask.backends.reference.arrays import Array, ceil_div, frozen
from kmeans_dask.backends.reference.distances import BOX, OFFSET_BITS, OFFSET_GRID


class _Candidates(NamedTuple):
    """One cluster's candidates in the form of a `Codebook`, and what the tiles find among them."""

    panels: Array
    bias: Array
    first: Array
    second: Array
    slot: Array


def relabel(
    rows: Array,
    labels: Array,
    centres: Array,
    candidates: Array,
    corrections: Array,
    scale: float,
    run_tasks: Callable[..., Any] = map,
    n_tasks: int = 1,
) -> tuple[Array, Array]:
    (k, width), (n, d) = candidates.shape, rows.shape
    order, starts = np.empty(n, np.uint32), np.zeros(k + 2, np.int64)
    sort_by_label(frozen(labels, np.int32), starts[1:], order)
    centres, lists = frozen(centres, np.float64), frozen(candidates, np.int32)
    given = as_rows(rows), order, starts, centres, as_rows(centres), lists, frozen(corrections)
    found = np.empty(n, np.int32), np.empty(n, np.float32)
    n_panels, padded = ceil_div(width, LANES), ceil_div(d, LANES) * LANES

    def run(first: int, stop: int) -> None:
        best = np.empty(LANES, np.float32), np.empty(LANES, np.float32), np.empty(LANES, np.int32)
        panels = aligned((n_panels, d, LANES), np.float32)
        book = _Candidates(panels, np.empty(n_panels * LANES, np.float32), *best)
        block = aligned((LANES, padded + LANES), np.float32)
        _relabel(*given, scale, first, stop, book, block, *found)

    cuts = np.searchsorted(starts[:-1], np.arange(n_tasks + 1) * n // n_tasks).tolist()
    list(run_tasks(run, cuts[:-1], cuts[1:]))
    return found


@vector_code
def _write_offset(
    v: Vectors, rows: Any, index: Int, origin: Any, scale: Double, block: Any, place: Int
) -> None:
    """Write `short_offsets` of row `index` to `block[place, WORDS:]`."""
    build, d, grid = v.builder, origin.shape[0], v.broadcast(F32(OFFSET_GRID))
    out = v.at(v.at(block.data, place, block.shape[1]), WORDS)

    def convert(lanes: Any, start: Any, count: Any) -> None:
        at = v.at(origin.data, start)
        lanes = build.fsub(lanes, v.load(at, F64) if count is None else v.load_some(at, F64, count))
        lanes = build.fptrunc(build.fmul(lanes, v.broadcast(scale)), grid.type)
        lanes = build.fsub(build.fadd(lanes, grid), grid)
        lanes = v.larger(v.smaller(lanes, v.broadcast(F32(BOX))), v.broadcast(F32(-BOX)))
        bits = build.bitcast(lanes, ir.VectorType(I32, LANES))
        v.store(build.and_(bits, v.broadcast(I32(OFFSET_BITS))), v.at(out, start))

    RowReader(v, rows, build.mul(index, d)).each_vector(d, convert)


@vector_code
def _pack_panel(v: Vectors, block: Any, book: Any, panel: Int) -> None:
    """Transpose the sixteen offsets in `block` into a panel of `book`, and set their `bias`.

    The panel holds -2 × the offsets, and the bias is their squared length.
    """
    build, d = v.builder, book.panels.shape[1]
    out, squares = v.at(book.panels.data, panel, d, LANES), v.variable(v.broadcast(F32(0)))
    with v.loop(0, d, LANES) as start:
        first = v.at(v.at(block.data, start), WORDS)
        lines = [v.load(v.at(first, r, block.shape[1]), F32) for r in range(LANES)]
        for j, column in enumerate(v.transposed(lines)):
            feature = build.add(start, I64(j))
            with build.if_then(build.icmp_signed("<", feature, d), likely=True):
                v.add_product(squares, column, column)
                v.store(build.fmul(column, v.broadcast(F32(-2))), v.at(out, feature, LANES))
    v.store(build.load(squares), v.at(book.bias.data, panel, LANES))


@compiled
def _relabel(
    rows: RawRows,
    order: Array,
    starts: Array,
    centres: Array,
    centre_rows: RawRows,
    candidates: Array,
    corrections: Array,
    scale: float,
    first: int,
    stop: int,
    book: _Candidates,
    block: Array,
    labels: Array,
    margins: Array,
) -> None:
    """Write the new `labels` and the `margins` of the rows of clusters `first` to `stop`."""
    n_panels, width = len(book.panels), candidates.shape[1]
    for cluster in range(first, stop):
        origin, listed, end = centres[cluster], candidates[cluster], starts[cluster + 1]
        # A tie goes to the lowest lane, and then to the lowest panel. So that is the list's order.
        for panel in range(n_panels):
            for lane in range(LANES):
                centre = listed[min(lane * n_panels + panel, width - 1)]
                _write_offset(centre_rows, centre, origin, scale, block, lane)
            _pack_panel(block, book, panel)
        for place in range(n_panels * LANES):
            slot = place % n_panels * LANES + place // n_panels
            book.bias[slot] += corrections[cluster, place] if place < width else np.inf
        for at in range(starts[cluster], end, TILE_ROWS):
            count = min(TILE_ROWS, end - at)
            for r in range(count):
                prefetch_listed(rows, order, at + r + TILE_ROWS, len(order))
                _write_offset(rows, order[np.uint64(at + r)], origin, scale, block, r)
            tiles.best_of_block(book, block)
            for r in range(count):
                i, best = order[np.uint64(at + r)], np.uint32(book.slot[r])
                labels[i] = listed[np.uint32(best % LANES * n_panels + best // LANES)]
                margins[i] = book.second[r] - book.first[r]
