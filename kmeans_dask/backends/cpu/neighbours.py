"""The few nearest centres of each row, by the definition, with the filter ruling out the rest.

A row first measures the centres with the least lower bounds, at least as many as it wants. The
farthest that it keeps sets a reach, and it then measures every other centre whose bound is within.

Each row's first other row within a distance, with the filter ruling out nearly all.

The nearest centres among a few families of them, which is one level of a tree.

Each family is a group of panels. The pairs of a row and a family are sorted by family, so that they
run as dense tiles.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.backends.cpu.batch import (
    INFINITY,
    Batch,
    begin,
    framed_up,
    new_batch,
    note_scan,
    pack,
    pick_all,
    recheck,
    scan_tiles,
    tighten,
    upper_square,
)
from kmeans_dask.backends.cpu.codebook import Codebook, family_layout, ordered_layout
from kmeans_dask.backends.cpu.compiler import compiled, inlined, inner
from kmeans_dask.backends.cpu.distances import four_costs, is_within, precedes, rough_cost
from kmeans_dask.backends.cpu.rows import Packed, Rows, as_rows, some_rows, widen
from kmeans_dask.backends.cpu.simd import (
    F32,
    I32,
    I64,
    LANES,
    TILE_ROWS,
    Vectors,
    at_most,
    lowest_bit,
)
from kmeans_dask.backends.cpu.tiles import bounds_of_row, bounds_of_tile
from kmeans_dask.backends.interface import InvertedLists
from kmeans_dask.backends.reference.arrays import Array, frozen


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


def first_within(rows: Array, others: Array, stops: Array, most_cost: float) -> Array:
    others = frozen(others, np.float64)
    book = Codebook(others, ordered_layout(others)).packed
    tile, found = np.empty((TILE_ROWS, len(book.members)), np.float32), np.full(len(rows), -1)
    batch, stops = new_batch(book, len(rows)), frozen(stops, np.int64)
    _first_within(book, batch, as_rows(rows), stops, most_cost, tile, found)
    return found


@compiled
def _first_within(
    book: Packed,
    batch: Batch,
    rows: Rows,
    stops: Array,
    most_cost: float,
    tile: Array,
    found: Array,
) -> None:
    size, reach = len(batch.packed), framed_up(book, most_cost)
    for start in range(0, rows.n_rows, size):
        here = some_rows(rows, start, size)
        pick_all(batch, here.n_rows)
        pack(book, batch, here, here.n_rows, batch.packed)
        begin(book, batch, here.n_rows, batch.packed)
        for i in range(here.n_rows):
            if i % TILE_ROWS == 0:
                last = 0
                for stop in stops[start + i : start + i + TILE_ROWS]:
                    last = max(last, stop)
                bounds_of_tile(book, batch.packed, batch, i, 0, (last + LANES - 1) // LANES, tile)
            for first_slot in range(0, stops[start + i], LANES):
                candidates = at_most(tile[i % TILE_ROWS], first_slot, reach)
                while candidates and found[start + i] < 0:
                    other = first_slot + lowest_bit(candidates)
                    candidates &= candidates - 1
                    if other < stops[start + i] and is_within(
                        here, i, book.centres[other], most_cost, batch.rest
                    ):
                        found[start + i] = other


#: A batch gives each family about so many rows, or the last tile of each would be mostly empty.
_ROWS_PER_FAMILY = 48
_FEWEST_BATCH_ROWS = 512


class _Scratch(NamedTuple):
    ends: Array  #: By family, where its pairs end in `pairs`.
    pairs: Array
    bounds: Array  #: Those of one row's families, side by side,
    slots: Array  #: and their slots, or -1 where one is empty.
    listed: Array  #: The slots that are candidates.
    costs: Array  #: Of the centres that the row has kept.


class PackedInvertedLists(InvertedLists):
    def __init__(
        self, centres: Array, parents: Array, n_probe: int, book: Codebook | None = None
    ) -> None:
        super().__init__(centres, parents, n_probe)
        self._book = book or Codebook(self.centres, family_layout(self.centres, parents, n_probe))
        self.centres = self._book.centres  # One array, so that it is pickled once.

    def moved_to(self, centres: Array) -> "PackedInvertedLists":
        book = Codebook(centres, self._book.layout)
        return PackedInvertedLists(book.centres, self.parents, self.n_probe, book)

    def nearest_among(self, rows: Array, probes: Array, count: int) -> Array:
        book, width = self._book.packed, probes.shape[1]
        size = min(max(_ROWS_PER_FAMILY * book.n_groups // width, _FEWEST_BATCH_ROWS), len(rows))
        slots = LANES * int(np.sort(np.diff(book.starts))[-width:].sum())
        batch = new_batch(book, size, width)
        scratch = _Scratch(
            np.empty(book.n_groups + 1, np.int64),
            np.empty(len(batch.packed) * width, np.uint32),
            np.empty(slots, np.float32),
            np.empty(slots, np.int32),
            np.empty(slots + 1, np.uint32),
            np.empty(count),
        )
        found = np.full((len(rows), count), -1, np.int32)
        _nearest_among(book, batch, as_rows(rows), frozen(probes, np.int32), scratch, found)
        return found


@inner
def _sort_pairs(probes: Array, ends: Array, pairs: Array) -> None:
    """A pair is its place in the flat `probes`."""
    for family in range(len(ends)):
        ends[family] = 0
    for family in probes:
        ends[family + 1] += family >= 0
    for family in range(1, len(ends)):
        ends[family] += ends[family - 1]
    for pair in range(len(probes)):
        if probes[pair] >= 0:
            pairs[ends[probes[pair]]] = pair
            ends[probes[pair]] += 1


@inlined
def _gather_bounds(
    book: Packed, batch: Batch, i: int, inverted_lists: Array, scratch: _Scratch
) -> int:
    n_slots = 0
    for family in inverted_lists:
        if family < 0:
            continue
        start, stop = book.starts[family], book.starts[family + 1]
        bounds_of_row(book, batch.packed, batch, i, start, stop, batch.bounds)
        own_bounds, members = batch.bounds[0, start * LANES :], book.members[start * LANES :]
        bounds, slots = scratch.bounds[n_slots:], scratch.slots[n_slots:]
        for at in range((stop - start) * LANES):
            bounds[at], slots[at] = own_bounds[at], start * LANES + at if members[at] >= 0 else -1
        n_slots += (stop - start) * LANES
    return n_slots


@inlined
def _sort_by_bound(slots: Array, bounds: Array) -> None:
    for end in range(1, len(slots)):
        slot, place = slots[end], np.uint64(end)
        while place and bounds[slot] < bounds[slots[place - np.uint64(1)]]:
            slots[place], place = slots[place - np.uint64(1)], place - np.uint64(1)
        slots[place] = slot


@inner
def _keep_nearest(
    book: Packed, batch: Batch, rows: Rows, i: int, slots: Array, kept: Array, costs: Array
) -> None:
    """Merge these centres into those that a row has kept, whose `costs` are in order."""
    for slot in slots:
        if batch.bounds[0, slot] > framed_up(book, costs[-1]):
            continue
        centre, place = np.uint32(book.members[slot]), len(kept)
        ours = rough_cost(rows, i, book.centres[centre]), centre
        while place:
            theirs = costs[place - 1], np.uint32(kept[place - 1])
            if kept[place - 1] >= 0 and not precedes(
                rows, i, book.centres, ours, theirs, batch.rest
            ):
                break
            if place < len(kept):
                costs[place], kept[place] = theirs
            place -= 1
        if place < len(kept):
            costs[place], kept[place] = ours


@inner
def _choose_several(
    book: Packed, batch: Batch, rows: Rows, probes: Array, scratch: _Scratch, found: Array
) -> None:
    """One row at a time. Only the last places are in doubt, so only their rivals are measured.

    A centre is certain if its upper bound is below the lower bounds of all but the wanted number.
    """
    lower, listed, wanted = batch.bounds[0], scratch.listed, found.shape[1]
    for i in range(rows.n_rows):
        bounds = scratch.bounds[: _gather_bounds(book, batch, i, probes[i], scratch)]
        limit = first_limit(bounds, wanted) if wanted <= len(bounds) else INFINITY
        count = take_candidates(bounds, scratch.slots, limit, listed)
        _sort_by_bound(listed[:count], lower)
        beyond, n_certain = lower[listed[wanted]] if count > wanted else limit, 0
        for slot in listed[: min(count, wanted)]:
            if not upper_square(book, batch, batch.packed, i, slot, lower[slot]) < beyond:
                break
            found[i, n_certain] = book.members[slot]
            n_certain += 1
        if n_certain < wanted:
            kept, costs = found[i, n_certain:], scratch.costs[n_certain:]
            for place in range(len(costs)):
                costs[place] = np.inf
            _keep_nearest(book, batch, rows, i, listed[n_certain:count], kept, costs)
            count = take_candidates(bounds, scratch.slots, framed_up(book, costs[-1]), listed)
            _keep_nearest(book, batch, rows, i, listed[:count], kept, costs)


@compiled
def _nearest_among(
    book: Packed, batch: Batch, rows: Rows, probes: Array, scratch: _Scratch, found: Array
) -> None:
    size, width = len(batch.packed), np.uint32(probes.shape[1])
    for start in range(0, rows.n_rows, size):
        here, own_probes = some_rows(rows, start, size), probes[start : start + size]
        count = here.n_rows
        pick_all(batch, count)
        pack(book, batch, here, count, batch.packed)
        begin(book, batch, count, batch.packed)
        if found.shape[1] > 1:
            _choose_several(book, batch, here, own_probes, scratch, found[start:])
            continue
        _sort_pairs(own_probes.reshape(-1), scratch.ends, scratch.pairs)
        for family in range(book.n_groups):
            pairs = scratch.pairs[scratch.ends[family - 1] if family else 0 : scratch.ends[family]]
            for at in range(len(pairs)):
                batch.queue[at] = pairs[at] // width
            scan_tiles(book, batch, batch.packed, family, len(pairs))
            for at in range(len(pairs)):
                note_scan(batch, batch.packed, at, pairs[at] - batch.queue[at] * width, batch.lower)
        n_doubtful = 0
        for i in range(count):
            batch.label[i], batch.queue[n_doubtful] = book.members[batch.winner[i]], i
            n_doubtful += not batch.rival[i] > tighten(book, batch, batch.packed, i)
        recheck(book, batch, here, batch.packed, n_doubtful, batch.lower, own_probes)
        for i in range(count):
            found[start + i, 0] = batch.label[i]
