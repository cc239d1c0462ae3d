"""The compiled version of `reference.distances.relabel`, which searches near each row's centre.

The rows are visited cluster by cluster. So a cluster's candidates are packed in panels once, and
its rows then pass through the float32 tiles of `tiles.py`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.cpu import rows as raw
from kmeans_dask.backends.cpu import simd, tiles
from kmeans_dask.backends.cpu.compiler import compiled
from kmeans_dask.backends.cpu.rows import RawRows, aligned, as_rows
from kmeans_dask.backends.cpu.simd import F32, I32, LANES, TILE_ROWS, Double, Int, Vectors
from kmeans_dask.backends.reference.arrays import Array, ceil_div, frozen
from kmeans_dask.backends.reference.distances import BOX, OFFSET_BITS, OFFSET_GRID

#: What every task reads: the rows, their order by cluster, each cluster's start in that order, the
#: centres as an array and as rows, and the `candidates`, `corrections` and `scale` of `relabel`.
_Given = tuple[RawRows, Array, Array, Array, RawRows, Array, Array, float]


class _Block(NamedTuple):
    """One task's working memory. Its fields are those of a `Codebook` and a `Batch`."""

    panels: Array  #: Like `bias`: one cluster's candidates.
    bias: Array
    packed: Array  #: The offsets of a tile of rows, or of a panel of candidates.
    first: Array  #: Like `second` and `slot`: what the tiles find for those rows.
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
    raw.sort_by_label(frozen(labels, np.int32), starts[1:], order)
    centres, lists = frozen(centres, np.float64), frozen(candidates, np.int32)
    given = as_rows(rows), order, starts, centres, as_rows(centres), lists, frozen(corrections)
    found = np.empty(n, np.int32), np.empty(n, np.float32)
    n_panels, padded = ceil_div(width, LANES), ceil_div(d, LANES) * LANES

    def run(first: int, stop: int) -> None:
        best = np.empty(LANES, np.float32), np.empty(LANES, np.float32), np.empty(LANES, np.int32)
        panels = aligned((n_panels, d, LANES), np.float32)
        packed = aligned((LANES, padded + LANES), np.float32)
        block = _Block(panels, np.empty(n_panels * LANES, np.float32), packed, *best)
        _relabel((*given, scale), np.arange(first, stop), block, *found)

    cuts = np.searchsorted(starts[:-1], np.arange(n_tasks + 1) * n // n_tasks).tolist()
    list(run_tasks(run, cuts[:-1], cuts[1:]))
    return found


@simd.vector_code
def _write_offset(v: Vectors, rows: Any, i: Int, origin: Any, scale: Double, out: Any) -> None:
    """Write `short_offsets` of row `i` to the words of the packed row `out`."""
    for lanes, start, count in raw.each_vector(v, rows, i * origin.shape[0], origin.shape[0]):
        lanes = ((lanes - v.load(origin.data + start, count=count)) * scale).cast("fptrunc", F32)
        lanes = v.larger(v.smaller((lanes + OFFSET_GRID) - OFFSET_GRID, BOX), -BOX)
        v.store(lanes.cast("bitcast", I32) & OFFSET_BITS, out.data + tiles.WORDS + start)


@simd.vector_code
def _pack_panel(v: Vectors, block: Any, panel: Int) -> None:
    """Transpose the sixteen offsets in `block.packed` into one of its panels, and set their `bias`.

    The panel holds -2 × the offsets, and the bias is their squared length.
    """
    d, packed, squares = block.panels.shape[1], block.packed, v.variable(v.broadcast(F32(0)))
    with v.loop(0, d, LANES) as start:
        first = packed.data + start + tiles.WORDS
        lines = [v.load(first + packed.shape[1] * r) for r in range(LANES)]
        for j, column in enumerate(v.transposed(lines)):
            with v.if_then(start + j < d, likely=True):
                v.add_product(squares, column, column)
                v.store(column * -2, block.panels.data + panel * d * LANES + (start + j) * LANES)
    v.store(squares.value, block.bias.data + panel * LANES)


@compiled
def _relabel(given: _Given, clusters: Array, block: _Block, labels: Array, margins: Array) -> None:
    """Write the new labels and the margins of the rows of these `clusters`."""
    rows, order, starts, centres, centre_rows, candidates, corrections, scale = given
    n_panels, width = len(block.panels), candidates.shape[1]
    for cluster in clusters:
        origin, listed, end = centres[cluster], candidates[cluster], starts[cluster + 1]
        # A tie goes to the lowest lane, and then to the lowest panel. So that is the list's order.
        for panel in range(n_panels):
            for lane in range(LANES):
                centre = listed[min(lane * n_panels + panel, width - 1)]
                _write_offset(centre_rows, centre, origin, scale, block.packed[lane])
            _pack_panel(block, panel)
        for place in range(n_panels * LANES):
            slot = place % n_panels * LANES + place // n_panels
            block.bias[slot] += corrections[cluster, place] if place < width else np.inf
        for at in range(starts[cluster], end, TILE_ROWS):
            count = min(TILE_ROWS, end - at)
            for r in range(count):
                raw.prefetch_listed(rows, order, at + r + TILE_ROWS, len(order))
                _write_offset(rows, order[np.uint64(at + r)], origin, scale, block.packed[r])
            tiles.best_of_block(block, 0, n_panels)
            for r in range(count):
                i, best = order[np.uint64(at + r)], np.uint32(block.slot[r])
                labels[i] = listed[np.uint32(best % LANES * n_panels + best // LANES)]
                margins[i] = block.second[r] - block.first[r]
