"""The few nearest centres of each row, by the definition, with the filter ruling out the rest.

A row first measures the centres with the least lower bounds, at least as many as it wants. The
farthest that it keeps sets a reach, and it then measures every other centre whose bound is within.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.devices.cpu.batch import INFINITY, Batch, begin, new_batch, pack, pick_all
from kmeans_dask.devices.cpu.compiler import compiled, inlined, inner
from kmeans_dask.devices.cpu.direct import four_costs
from kmeans_dask.devices.cpu.packed import Packed
from kmeans_dask.devices.cpu.rows import Rows, as_rows, some_rows, widen
from kmeans_dask.devices.cpu.settling import framed_up
from kmeans_dask.devices.cpu.tiles import bounds_of_tile
from kmeans_dask.devices.cpu.vectors import (
    F32,
    I32,
    I64,
    LANES,
    TILE_ROWS,
    Vectors,
    at_most,
    lowest_bit,
)
from kmeans_dask.exact.arrays import Array


def nearest_few(rows: Array, book: Packed, count: int) -> tuple[Array, Array]:
    """Indices and squared distances of `count` centres per row: nearest, then lowest, first."""
    indices, costs = np.empty((len(rows), count), np.int32), np.empty((len(rows), count))
    slots = len(book.members)
    scratch = np.empty((TILE_ROWS, slots), np.float32), np.empty(slots + 3, np.uint32)
    _nearest_few(book, new_batch(book, len(rows)), as_rows(rows), *scratch, indices, costs)
    return indices, costs


@intrinsic
def least_few(_: Any, values: Any, start: Any, stop: Any, count: Any) -> Any:
    """A limit that `count` of the values reach, and not many more. `count` is at most `LANES`.

    It is the `count`-th smallest of the lanes' minima, found without a branch.
    """

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        v = Vectors(context, build)
        source, nothing = v.data(values, arguments[0]), v.spread(F32(np.inf))
        least = v.variable(nothing)
        with cgutils.for_range_slice(build, *arguments[1:3], I64(LANES)) as (place, _):
            build.store(v.smaller(v.load(v.at(source, place), F32), build.load(least)), least)
        minima, ranks = build.load(least), v.spread(I32(0))
        for lane in range(LANES):
            reached = build.fcmp_ordered("<=", v.shuffle(minima, minima, [lane] * LANES), minima)
            ranks = build.add(ranks, build.zext(reached, ir.VectorType(I32, LANES)))
        enough = build.icmp_signed(">=", ranks, v.spread(build.trunc(arguments[3], I32)))
        return v.fold_lanes(build.select(enough, minima, nothing), v.smaller)

    return types.float32(values, types.int64, types.int64, types.int64), generate


@inlined
def first_limit(bounds: Array, count: int) -> np.float32:
    """More than `LANES` values are found as equal shares of several runs of panels."""
    if count <= LANES:
        return least_few(bounds, 0, len(bounds), count)
    panels = len(bounds) // LANES
    runs, limit = min(2 * count // LANES, panels), -INFINITY
    for run in range(runs):
        start, stop = panels * run // runs * LANES, panels * (run + 1) // runs * LANES
        limit = max(limit, least_few(bounds, start, stop, (count + runs - 1) // runs))
    return limit


@inlined
def take_candidates(bounds: Array, members: Array, limit: np.float32, out: Array) -> int:
    """List the centres whose bounds are within `limit`, so that no later call lists them again."""
    count = 0
    for first_slot in range(0, len(bounds), LANES):
        found = at_most(bounds, first_slot, limit)
        while found:
            slot = np.uint64(first_slot + lowest_bit(found))
            found &= found - 1
            out[np.uint64(count)], bounds[slot] = members[slot], np.nan
            count += members[slot] >= 0
    return count


@inlined
def _insert(cost: float, centre: int, costs: Array, indices: Array, n_kept: int) -> None:
    place = n_kept
    while place and (
        cost < costs[place - 1] or (cost == costs[place - 1] and centre < indices[place - 1])
    ):
        if place < len(costs):
            costs[place], indices[place] = costs[place - 1], indices[place - 1]
        place -= 1
    if place < len(costs):
        costs[place], indices[place] = cost, centre


@inner
def _measure(
    row: Array, centres: Array, listed: Array, count: int, costs: Array, indices: Array, n_kept: int
) -> int:
    """Merge the listed centres into those that a row has kept, and return how many it now has."""
    listed[count] = listed[count + 1] = listed[count + 2] = 0
    for first in range(0, count, 4):
        four = listed[first:]
        found = four_costs(
            (row, row, row, row),
            (centres[four[0]], centres[four[1]], centres[four[2]], centres[four[3]]),
        )
        for place in range(min(4, count - first)):
            _insert(found[place], four[place], costs, indices, n_kept)
            n_kept = min(n_kept + 1, len(costs))
    return n_kept


@compiled
def _nearest_few(
    book: Packed, batch: Batch, rows: Rows, tile: Array, listed: Array, indices: Array, costs: Array
) -> None:
    size, d, row = len(batch.packed), rows.n_features, batch.rest
    for start in range(0, rows.n_rows, size):
        here = some_rows(rows, start, size)
        pick_all(batch, here.n_rows)
        pack(book, batch, here, here.n_rows, batch.packed)
        begin(book, batch, here.n_rows, batch.packed)
        for i in range(here.n_rows):
            if i % TILE_ROWS == 0:
                bounds_of_tile(book, batch.packed, batch, i, 0, book.starts[book.n_groups], tile)
            bounds, best, which = tile[i % TILE_ROWS], costs[start + i], indices[start + i]
            widen(here, i * d, d, row)
            count = take_candidates(bounds, book.members, first_limit(bounds, len(best)), listed)
            n_kept = _measure(row, book.centres, listed, count, best, which, 0)
            count = take_candidates(bounds, book.members, framed_up(book, best[-1]), listed)
            if count:
                _measure(row, book.centres, listed, count, best, which, n_kept)
