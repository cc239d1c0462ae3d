"""The other searches: the k nearest centres, a radius, inverted lists, and a few candidates.

Each search gives the reference's result. In all but the last, a filter rejects most centres, and
the others are rechecked in float64.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.cpu import batch as steps
from kmeans_dask.backends.cpu import codebook, simd, tiles
from kmeans_dask.backends.cpu import rows as raw
from kmeans_dask.backends.cpu.batch import INFINITY, Batch, new_batch, scaled_cost_up
from kmeans_dask.backends.cpu.compiler import compiled, inlined, inner
from kmeans_dask.backends.cpu.distances import PAIRS, is_within, listed_costs, precedes, rough_cost
from kmeans_dask.backends.cpu.rows import RawRows, aligned, as_rows, some_rows
from kmeans_dask.backends.cpu.simd import F32, I32, LANES, TILE_ROWS, Double, Int, Vectors
from kmeans_dask.backends.cpu.tiles import Codebook
from kmeans_dask.backends.interface import InvertedLists
from kmeans_dask.backends.reference.arrays import Array, ceil_div, frozen
from kmeans_dask.backends.reference.distances import BOX, OFFSET_BITS, OFFSET_GRID, Search, Tasks

#: The indices of some centres, and their costs.
_Listed = tuple[Array, Array]


def _batch_with_tile(book: Codebook, n_rows: int) -> Batch:
    """Allocate a batch whose `bounds` have room for a whole tile of rows."""
    return new_batch(book, n_rows)._replace(bounds=np.empty((TILE_ROWS, len(book.ids)), np.float32))


def nearest_few(rows: Array, book: Codebook, count: int) -> tuple[Array, Array]:
    """Return the indices and squared distances of each row's `count` nearest centres.

    A row first rechecks at least `count` centres with the smallest lower bounds. The farthest of
    the `count` nearest among them sets a threshold. The row then rechecks every other centre whose
    lower bound is within the threshold.
    """
    nearest = np.empty((len(rows), count), np.int32), np.empty((len(rows), count))
    size = len(book.ids) + count + PAIRS
    scratch = np.empty(size, np.uint32), np.empty(size)
    _nearest_few(book, _batch_with_tile(book, len(rows)), as_rows(rows), scratch, nearest)
    return nearest


@inlined
def first_limit(bounds: Array, count: int) -> np.float32:
    """Return a value that at least `count` of `bounds` do not exceed, and usually few more.

    It is a quick upper bound on the `count`-th smallest value. For a count above `LANES`, the
    panels are divided round-robin into parts, and each part supplies an equal share of the count.
    Adjacent panels hold nearby centres, so a part of adjacent panels could lie far from the row.
    """
    if count <= LANES:
        return simd.limit_of_smallest(bounds, 0, LANES, count)
    n_parts, limit = min(2 * count, len(bounds)) // LANES, -INFINITY
    step, share = n_parts * LANES, (count + n_parts - 1) // n_parts
    for start in range(0, step, LANES):
        limit = max(limit, simd.limit_of_smallest(bounds, start, step, share))
    return limit


@inlined
def take_candidates(bounds: Array, ids: Array, limit: np.float32, out: Array) -> int:
    """Write each `ids[i]` whose `bounds[i]` is at most `limit` to `out`, and return their count.

    Negative ids mark empty slots, and are left out. The bounds that were taken become NaN in place,
    so that no later call lists them again.
    """
    count = 0
    for first_slot in range(0, len(bounds), LANES):
        found = simd.at_most(bounds, first_slot, limit)
        while found:
            slot = np.uint64(first_slot + simd.lowest_bit(found))
            found &= found - 1
            out[np.uint64(count)], bounds[slot] = ids[slot], np.nan
            count += ids[slot] >= 0
    return count


#: Candidate centres are ranked in sets of at least this size. Ranking compares every pair in a set,
#: which needs no branch, so its time grows with the square of the size.
_RANKED_AT_ONCE = 32


@inner
def _measure(rows: RawRows, i: int, centres: Array, ids: Array, found: Array, count: int) -> None:
    """Write the exact squared distances from row `i` to the centres `ids[:count]` to `found`.

    Both arrays need `PAIRS` spare elements.
    """
    for spare in range(PAIRS):
        ids[count + spare] = ids[0]
    for first in range(0, count, PAIRS):
        listed_costs(rows, i, centres, ids[first:], found[first:])


@inner
def _keep_best(listed: Array, found: Array, count: int, indices: Array, costs: Array) -> None:
    """Write the nearest of the centres `listed[:count]` to `indices` and `costs`, nearest first.

    The centres must be distinct, and at least as many as are wanted. `found` holds their costs.
    Both lists then start with the nearest too.
    """
    wanted = len(costs)
    step = max(wanted, _RANKED_AT_ONCE)
    for start in range(0, max(count - wanted, 1), step):
        stop = min(start + wanted + step, count)
        ids, values = listed[start:stop], found[start:stop]
        for a in range(len(ids)):
            rank = 0
            for b in range(len(ids)):
                rank += (values[b] < values[a]) | (values[b] == values[a]) & (ids[b] < ids[a])
            if rank < wanted:
                indices[rank], costs[rank] = ids[a], values[a]
        kept = 0 if stop == count else start + step
        for rank in range(wanted):
            listed[kept + rank], found[kept + rank] = indices[rank], costs[rank]


@compiled
def _nearest_few(
    book: Codebook, buffers: Batch, rows: RawRows, scratch: _Listed, nearest: _Listed
) -> None:
    (listed, found), (indices, costs) = scratch, nearest
    size, wanted = len(buffers.packed), indices.shape[1]
    for start in range(0, rows.n_rows, size):
        batch = steps.prepared(book, buffers, some_rows(rows, start, size))
        for i in range(batch.rows.n_rows):
            if i % TILE_ROWS == 0:
                tiles.bounds_of_tile(book, batch, i, 0, book.starts[book.n_groups])
            bounds, best, which = batch.bounds[i % TILE_ROWS], costs[start + i], indices[start + i]
            limit = first_limit(bounds, wanted)
            for n_old in range(0, wanted + 1, wanted):
                n_new = take_candidates(bounds, book.ids, limit, listed[n_old:])
                if n_new:
                    _measure(batch.rows, i, book.centres, listed[n_old:], found[n_old:], n_new)
                    _keep_best(listed, found, n_old + n_new, which, best)
                limit = scaled_cost_up(book, best[-1])


def first_within(rows: Array, others: Array, stops: Array, most_cost: float) -> Array:
    """Return, for each row, the index of the first of `others` that is close to it, or -1.

    Close means a squared distance of at most `most_cost`. Row i searches only `others[:stops[i]]`.
    """
    others = frozen(others, np.float64)
    book = codebook.pack_codebook(others, codebook.ordered_layout(others))
    batch, found = _batch_with_tile(book, len(rows)), np.full(len(rows), -1)
    _first_within(book, batch, as_rows(rows), frozen(stops, np.int64), most_cost, found)
    return found


@compiled
def _first_within(
    book: Codebook, buffers: Batch, rows: RawRows, stops: Array, most_cost: float, found: Array
) -> None:
    size, threshold = len(buffers.packed), scaled_cost_up(book, most_cost)
    for start in range(0, rows.n_rows, size):
        batch = steps.prepared(book, buffers, some_rows(rows, start, size))
        for i in range(batch.rows.n_rows):
            if i % TILE_ROWS == 0:
                last = max(stops[start + i : start + i + TILE_ROWS])
                tiles.bounds_of_tile(book, batch, i, 0, (last + LANES - 1) // LANES)
            bounds, end = batch.bounds[i % TILE_ROWS], stops[start + i]
            for first_slot in range(0, end, LANES):
                candidates = simd.at_most(bounds, first_slot, threshold)
                while candidates and found[start + i] < 0:
                    other = first_slot + simd.lowest_bit(candidates)
                    candidates &= candidates - 1
                    if other < end and is_within(batch.rows, i, book.centres[other], most_cost):
                        found[start + i] = other


#: A batch gives each inverted list about this many rows, so that few of its tiles are partly empty.
_ROWS_PER_LIST = 48
#: With fewer rows, a batch's fixed costs would matter.
_FEWEST_BATCH_ROWS = 512


class _Scratch(NamedTuple):
    """Working memory for a search of inverted lists, in addition to `Batch`."""

    ends: Array  #: By list: where its entries in `pairs` end.
    pairs: Array  #: The (row, probe) pairs, sorted by list.
    bounds: Array  #: One row's squared lower bounds, for its probed lists one after another.
    slots: Array  #: The slot of each entry in `bounds`, or -1 if the slot is empty.
    listed: Array  #: The slots of the row's candidates.
    costs: Array  #: The costs of the row's nearest centres so far.


class PackedInvertedLists(InvertedLists):
    """Inverted lists of centres, packed so that a filter can search one list at a time.

    `parents` gives each centre's list, and a row searches `n_probe` lists. Moved centres keep the
    layout that was planned for the first ones.
    """

    def __init__(self, centres: Array, parents: Array, n_probe: int) -> None:
        super().__init__(centres, parents, n_probe)
        self._layout = codebook.inverted_list_layout(self.centres, parents, n_probe)

    @functools.cached_property
    def _book(self) -> Codebook:
        return codebook.pack_codebook(self.centres, self._layout)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the codebook, which each process packs from the centres."""
        return {name: value for name, value in vars(self).items() if name != "_book"}

    def nearest_among(self, rows: Array, probes: Array, count: int) -> Array:
        book, width = self._book, probes.shape[1]
        size = min(max(_ROWS_PER_LIST * book.n_groups // width, _FEWEST_BATCH_ROWS), len(rows))
        slots = LANES * int(np.sort(np.diff(book.starts))[-width:].sum())
        batch = new_batch(book, size, width)
        ends, pairs = np.empty(book.n_groups + 1, np.int64), np.empty(batch.lower.size, np.uint32)
        by_slot = np.empty(slots, np.float32), np.empty(slots, np.int32)
        scratch = _Scratch(ends, pairs, *by_slot, np.empty(slots + 1, np.uint32), np.empty(count))
        found = np.full((len(rows), count), -1, np.int32)
        _nearest_among(book, batch, as_rows(rows), frozen(probes, np.int32), scratch, found)
        return found


@inlined
def _gather_bounds(book: Codebook, batch: Batch, i: int, probes: Array, scratch: _Scratch) -> int:
    """Compute row `i`'s squared lower bounds for the inverted lists `probes`. Return their count.

    The bounds go one after another to `scratch.bounds`, and their slots to `scratch.slots`. They
    are also left in `batch.bounds`, by slot. Negative entries of `probes` are skipped.
    """
    n_slots = 0
    for group in probes:
        if group < 0:
            continue
        start, stop = book.starts[group], book.starts[group + 1]
        tiles.bounds_of_row(book, batch, i, start, stop)
        own_bounds, ids = batch.bounds[0, start * LANES :], book.ids[start * LANES :]
        bounds, slots = scratch.bounds[n_slots:], scratch.slots[n_slots:]
        for at in range((stop - start) * LANES):
            bounds[at], slots[at] = own_bounds[at], start * LANES + at if ids[at] >= 0 else -1
        n_slots += (stop - start) * LANES
    return n_slots


@inner
def _keep_nearest(book: Codebook, batch: Batch, i: int, slots: Array, nearest: _Listed) -> None:
    """Recheck the centres in `slots` in float64, and add the nearest to row `i`'s list, in place.

    `nearest` holds the row's nearest centres so far, nearest first, and their squared distances. An
    unused entry has the index -1 and an infinite cost.
    """
    kept, costs = nearest
    for slot in slots:
        if batch.bounds[0, slot] > scaled_cost_up(book, costs[-1]):
            continue
        centre, place = np.uint32(book.ids[slot]), len(kept)
        ours = rough_cost(batch.rows, i, book.centres[centre]), centre
        while place:
            theirs = costs[place - 1], np.uint32(kept[place - 1])
            if kept[place - 1] >= 0 and not precedes(batch.rows, i, book.centres, ours, theirs):
                break
            if place < len(kept):
                costs[place], kept[place] = theirs
            place -= 1
        if place < len(kept):
            costs[place], kept[place] = ours


@inner
def _choose_few(book: Codebook, batch: Batch, probes: Array, scratch: _Scratch, out: Array) -> None:
    """Write the indices of each row's n nearest centres to its row of `out`, in any order.

    n is the width of `out`. Row i searches only the inverted lists `probes[i]`. A centre is
    certainly among the n nearest if its upper bound is below the (n + 1)-th smallest lower bound.
    So only the candidates for the last places are rechecked in float64.
    """
    lower, listed, wanted = batch.bounds[0], scratch.listed, out.shape[1]
    for i in range(batch.rows.n_rows):
        bounds = scratch.bounds[: _gather_bounds(book, batch, i, probes[i], scratch)]
        limit = first_limit(bounds, wanted) if wanted <= len(bounds) else INFINITY
        count = take_candidates(bounds, scratch.slots, limit, listed)
        for end in range(1, count):
            raw.insert_sorted(listed, end, listed[end], lower)
        beyond, n_certain = lower[listed[wanted]] if count > wanted else limit, 0
        for slot in listed[: min(count, wanted)]:
            if not steps.upper_square(book, batch, i, slot, lower[slot]) < beyond:
                break
            out[i, n_certain] = book.ids[slot]
            n_certain += 1
        if n_certain < wanted:
            kept, costs = out[i, n_certain:], scratch.costs[n_certain:]
            costs[:] = np.inf
            _keep_nearest(book, batch, i, listed[n_certain:count], (kept, costs))
            count = take_candidates(bounds, scratch.slots, scaled_cost_up(book, costs[-1]), listed)
            _keep_nearest(book, batch, i, listed[:count], (kept, costs))


@compiled
def _nearest_among(
    book: Codebook, buffers: Batch, rows: RawRows, probes: Array, scratch: _Scratch, found: Array
) -> None:
    """Write the indices of each row's nearest centres to `found`, as many as it has columns.

    Row i searches only the inverted lists `probes[i]`. If one centre is wanted, the (row, list)
    pairs are sorted by list, so that each list is filtered against several rows at once.
    """
    size, width = len(buffers.packed), np.uint32(probes.shape[1])
    for start in range(0, rows.n_rows, size):
        batch = steps.prepared(book, buffers, some_rows(rows, start, size))
        count, own_probes = batch.rows.n_rows, probes[start : start + size]
        if found.shape[1] > 1:
            _choose_few(book, batch, own_probes, scratch, found[start:])
            continue
        raw.sort_by_label(own_probes.reshape(-1), scratch.ends, scratch.pairs)
        for group in range(book.n_groups):
            pairs = scratch.pairs[scratch.ends[group - 1] if group else 0 : scratch.ends[group]]
            for at in range(len(pairs)):
                batch.queue[at] = pairs[at] // width
            steps.filter_tiles(book, batch, group, len(pairs))
            for at in range(len(pairs)):
                steps.record_best(batch, at, pairs[at] - batch.queue[at] * width)
        steps.decide(book, batch, count, own_probes)
        for i in range(count):
            found[start + i, 0] = batch.label[i]


# The compiled version of `reference.distances.relabel`, which searches near each row's centre
#
# The rows are visited cluster by cluster. So a cluster's candidates are packed in panels once, and
# its rows then pass through the float32 tiles of `tiles.py`.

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


def relabel(rows: Array, labels: Array, search: Search, tasks: Tasks) -> tuple[Array, Array]:
    (centres, candidates, corrections, scale), (run_tasks, n_tasks) = search, tasks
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
