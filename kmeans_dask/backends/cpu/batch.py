"""The steps of a nearest-centre search on a batch of about a thousand rows.

A search *picks* some of the batch's rows, packs them for the filter, filters them against the
groups of centres that could be nearest, and decides their labels. A row's *winner* is the centre
with the smallest lower bound. If the bounds do not prove that the winner is nearest, the centres
that the filter could not reject are rechecked in float64. That happens row by row, so a row with
loose bounds slows no other row.

Bounds are in the filter's scaled units. They are on distances, unless they are called squared.
`batch.lower[group, row]` is a lower bound on the row's distance to every centre of the group except
the row's own centre.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.cpu import filters, simd, tiles
from kmeans_dask.backends.cpu import rows as raw
from kmeans_dask.backends.cpu.compiler import Index, inlined, inner
from kmeans_dask.backends.cpu.distances import precedes, rough_cost
from kmeans_dask.backends.cpu.filters import UP, int8_error, root_down, smaller
from kmeans_dask.backends.cpu.rows import RawRows, aligned, as_rows, prefetch_listed, rows_ahead
from kmeans_dask.backends.cpu.simd import F32, I32, I64, LANES, TILE_ROWS, Int, Vectors, prefetch
from kmeans_dask.backends.cpu.sums import move_row
from kmeans_dask.backends.cpu.tiles import BIAS, FLOAT32, INT8, INT16, PCA, SLACK, WORDS, Codebook
from kmeans_dask.backends.reference.arrays import Array, frozen
from kmeans_dask.backends.reference.sums import ClusterSums

INFINITY = np.float32(np.inf)
NOT_PICKED = np.uint32(2**32 - 1)
#: A batch's packed rows should stay in the L2 cache while the panels pass through it.
_BATCH_BYTES = 2**19
#: This many words of a packed row are prefetched. The CPU's own prefetcher then fetches the rest.
_WORDS_AHEAD = 64
#: With this many rows, a batch's fixed costs are already negligible.
_MOST_BATCH_ROWS = 1024
#: Spare elements in each buffer, because some steps write up to four whole SIMD vectors of rows.
_OVERHANG = 4 * LANES
#: Rows that the transposed filter takes at once. Each vector of `LANES` rows takes five registers.
TRANSPOSED_ROWS = LANES * (4 if TILE_ROWS == 8 else 1)


class Batch(NamedTuple):
    """Some rows, and one thread's memory to search them. Arrays are by row, unless they say so."""

    rows: RawRows  #: Empty until `simd.replaced` sets it, alone or with the next two fields.
    packed: Array  #: The rows in the filter's format, as `pack_rows` writes them.
    lower: Array  #: By group and row: the lower bounds.
    picked: Array  #: A list of the rows that are being searched.
    queue: Array  #: A list of the rows for one step, such as filtering against one group.
    slot: Array  #: Like `first` and `second`: a filter's output, by place in its list of rows.
    winner: Array  #: The slot with the smallest lower bound so far.
    home: Array  #: The group that the row is filtered against first, or `NOT_PICKED`.
    label: Array
    first: Array
    second: Array
    best: Array  #: The winner's squared lower bound.
    runner_up: Array  #: The next smallest squared lower bound in the winner's group.
    rival: Array  #: The next smallest squared lower bound in any group.
    upper: Array  #: An upper bound on the distance to the nearest centre.
    int8_error: Array  #: The row's measured error bound under the int8 filter, or else 0.
    flags: Array  #: Whether to pick the row, or to queue it.
    group_slot: Array  #: By group and row: the group's slot with the smallest lower bound.
    group_second: Array  #: By group and row: the group's second smallest squared lower bound.
    bounds: Array  #: Scratch space for the squared lower bounds of one row or of a tile, by slot.
    columns: Array  #: By feature: scratch space for `TRANSPOSED_ROWS` scaled rows.
    scaled: Array  #: By feature: scratch space for one scaled row.


def batch_rows(n_words: int, n_groups: int) -> int:
    """Return the number of rows in a batch, so that its working data fits in the L2 cache.

    `n_words` is the number of 32-bit words in a row that is packed for the filter, and `n_groups`
    is the number of groups of centres. The result is an odd multiple of 16. With a power of two,
    one row's bounds for different groups would evict each other from the cache.
    """
    fitting = _BATCH_BYTES // (4 * (WORDS + n_words + n_groups))
    return (min(fitting, _MOST_BATCH_ROWS) // LANES | 1) * LANES


def new_batch(book: Codebook, n_rows: int = _MOST_BATCH_ROWS, n_probes: int = 0) -> Batch:
    """Allocate the buffers for a nearest-centre search, no larger than `n_rows` rows need.

    `n_probes` is for a search of inverted lists. Each row is then filtered against only that many
    groups of centres, and all `n_rows` form one batch.
    """
    n_words, d, n_groups = book.panels.shape[1], len(book.origin), n_probes or book.n_groups + 1
    size = (n_rows // LANES + 1) * LANES
    size = size if n_probes else min(size, batch_rows(n_words, book.n_groups))
    indices = np.empty((6, size + _OVERHANG), np.uint32)
    values = np.zeros((7, size + _OVERHANG), np.float32)
    return Batch(  # type: ignore[misc]
        as_rows(book.centres[:0]),
        aligned((size, WORDS + n_words), np.float32),
        np.empty((n_groups, size), np.float32),
        *indices,  # From `picked` to `label`.
        *values,  # From `first` to `int8_error`.
        flags=np.empty(size + _OVERHANG, np.uint8),
        group_slot=np.empty((n_groups, size), np.uint32),
        group_second=np.empty((n_groups, size), np.float32),
        bounds=np.empty((1, len(book.bias)), np.float32),
        columns=aligned((d * book.is_transposed, TRANSPOSED_ROWS), np.float32),
        scaled=aligned((d,), np.float32),
    )


@inner
def pack_rows(book: Codebook, batch: Batch, count: int) -> None:
    """Convert the first `count` rows listed in `batch.picked` to the filter's number format.

    Row i is written to `batch.packed[i]`, with its terms of the error bounds. The list must be in
    rising order, because writing one row can overwrite the next.
    """
    ahead = rows_ahead(batch.rows)
    for place in range(-ahead, count):
        prefetch_listed(batch.rows, batch.picked, place + ahead, count)
        if place < 0:
            continue
        i = batch.picked[np.uint64(place)]
        row, words = batch.packed[i], batch.packed[i, WORDS:]
        scaled = words if book.filter == FLOAT32 else batch.scaled
        norm = filters.shift_and_scale(batch.rows, i, book, scaled)
        bias, slack = filters.bias_and_slack(norm, book.error)
        row[BIAS], row[SLACK] = bias - book.underflow, slack + 3 * book.underflow
        if book.filter == INT8:
            step, residual = filters.to_int8(scaled, words)
            row[tiles.STEP], row[tiles.RESIDUAL] = step, step * np.sqrt(residual)
            row[tiles.LENGTH] = np.sqrt(np.float32(norm))
        elif book.filter == INT16:
            row[tiles.STEP] = filters.to_int16(scaled, norm, words)
        elif book.filter == PCA:
            tiles.to_components(book, scaled, norm, words)
            row[SLACK] = INFINITY


@inlined
def pick_all(batch: Batch) -> int:
    """Select all rows for a search, by listing them in `batch.picked`. Return their count."""
    for place in range(batch.rows.n_rows):
        batch.picked[place] = place
    return batch.rows.n_rows


@inner
def reset_bounds(book: Codebook, batch: Batch, count: int) -> None:
    """Prepare the first `count` rows listed in `batch.picked` for a new search.

    They must be packed. Their best bounds so far become infinite, and `batch.int8_error` is set.
    """
    for i in batch.picked[:count]:
        batch.best[i] = batch.rival[i] = batch.upper[i] = INFINITY
        batch.int8_error[i] = int8_error(book, batch.packed[i]) if book.filter == INT8 else 0


@inlined
def prepared(book: Codebook, buffers: Batch, rows: RawRows) -> Batch:
    """Return a batch of `rows` in `buffers`, all picked, packed and reset for a new search."""
    batch: Batch = simd.replaced(buffers, rows)
    pack_rows(book, batch, pick_all(batch))
    reset_bounds(book, batch, rows.n_rows)
    return batch


@inlined
def filter_tiles(book: Codebook, batch: Batch, group: int, count: int) -> None:
    """Filter the first `count` rows listed in `batch.queue` against one group of centres.

    Each row's two smallest bounds and best slot go to `batch.first`, `batch.second` and
    `batch.slot`, at the row's position in the queue.
    """
    for spare in range(TILE_ROWS):
        batch.queue[count + spare] = batch.queue[0]
    width = batch.packed.shape[1]
    for at in range(0, count, TILE_ROWS):
        for coming in range(at + 2 * TILE_ROWS, min(at + 3 * TILE_ROWS, count)):
            for word in range(0, min(width + LANES - 1, _WORDS_AHEAD), LANES):
                prefetch(batch.packed, batch.queue[np.uint64(coming)] * width + word)
        tiles.best_of_tile(book, batch, at, book.starts[group], book.starts[group + 1])


@inlined
def record_best(batch: Batch, at: int, probe: Index) -> None:
    """Update one row's best centre and bounds so far, from the output of `filter_tiles`.

    The row is `batch.queue[at]`. A lower bound on its distance to the group of centres that was
    just filtered goes to `batch.lower[probe, row]`. `probe` is the group's index or, for inverted
    lists, its position among the lists that the row searches.
    """
    i = batch.queue[at]
    bias = batch.packed[i, BIAS]
    first, second = batch.first[at] + bias, batch.second[at] + bias
    batch.lower[probe, i] = root_down(first)
    batch.group_slot[probe, i], batch.group_second[probe, i] = batch.slot[at], second
    if first < batch.best[i]:
        batch.rival[i] = smaller(batch.best[i], second)
        batch.best[i], batch.runner_up[i], batch.winner[i] = first, second, batch.slot[at]
    else:
        batch.rival[i] = smaller(batch.rival[i], first)


@inlined
def _filter_group(book: Codebook, batch: Batch, group: int, count: int) -> None:
    """Filter the first `count` rows listed in `batch.queue` against one group of centres.

    It updates each row's best centre so far, and its entry of `batch.lower[group]`.
    """
    filter_tiles(book, batch, group, count)
    for at in range(count):
        record_best(batch, at, np.uint64(group))


@inner
def filter_picked(book: Codebook, batch: Batch, groups: range, count: int) -> None:
    """Filter the first `count` rows listed in `batch.picked` against each of `groups`.

    It updates each row's best centre so far, and its entries of `batch.lower`.
    """
    for place in range(count):
        batch.queue[place] = batch.picked[place]
    for group in groups:
        _filter_group(book, batch, group, count)


@inlined
def upper_square(book: Codebook, batch: Batch, i: int, slot: Index, square: float) -> np.float32:
    """Return an upper bound on the squared distance from row `i` to the centre in `slot`.

    `square` is the filter's lower bound on that squared distance.
    """
    quantisation = np.float32(-2) * book.steps[slot] * batch.int8_error[i]
    return square + batch.packed[i, SLACK] + (book.slack[slot] + quantisation)


@inlined
def _tighten(book: Codebook, batch: Batch, i: int) -> np.float32:
    """Return an upper bound on the squared distance from row `i` to its best centre so far.

    It also lowers `batch.upper[i]` to the square root of that bound, if the root is smaller.
    """
    square = upper_square(book, batch, i, batch.winner[i], batch.best[i])
    batch.upper[i] = smaller(np.sqrt(square) * UP, batch.upper[i])
    return square


@inner
def filter_groups(book: Codebook, batch: Batch, at_home: bool) -> None:
    """Filter each row that is being searched against some groups of centres.

    With `at_home`, that is its most likely group, `batch.home`. Otherwise it is each other group
    that could be nearest, since `batch.lower[group, row]` is not above the row's upper bound. That
    entry and the row's best centre so far are updated.
    """
    for group in range(book.n_groups):
        for i in range(batch.rows.n_rows):
            is_home = batch.home[i] == np.uint32(group)
            is_near = (batch.home[i] != NOT_PICKED) & (not batch.lower[group, i] > batch.upper[i])
            batch.flags[i] = is_home if at_home else is_near & (not is_home)
        count = simd.flagged(batch.flags, batch.rows.n_rows, batch.queue)
        if count:
            _filter_group(book, batch, group, count)


#: Pass this as `probes` to make `decide` consider every group of centres for every row.
EVERY_GROUP = frozen(np.empty((0, 0)), np.int32)


@inlined
def scaled_cost_up(book: Codebook, cost: float) -> np.float32:
    """Convert a squared distance to the filter's scaled units, rounding up.

    A centre whose squared lower bound is above the result is strictly farther than `cost`.
    """
    return np.float32(cost * book.scale * book.scale + 2 * book.underflow) * UP


@inlined
def _scaled_cost_down(book: Codebook, cost: float) -> np.float32:
    """Convert a squared distance to the filter's scaled units, rounding down."""
    return np.float32(min(cost * book.scale * book.scale, 1e37) - book.underflow)


@inner
def bound_above(book: Codebook, batch: Batch, count: int) -> None:
    """Lower each row's `batch.upper` to an upper bound on the distance to its best centre so far.

    This applies to the first `count` rows listed in `batch.picked`. The PCA filter gives no upper
    bounds, so for it the distance is computed in float64.
    """
    rows, ahead = batch.rows, rows_ahead(batch.rows)
    for place in range(count):
        i = batch.picked[place]
        if book.filter == PCA:
            prefetch_listed(rows, batch.picked, place + ahead, count)
            cost = rough_cost(rows, i, book.centres[np.uint32(book.ids[batch.winner[i]])])
            batch.upper[i] = smaller(np.sqrt(scaled_cost_up(book, cost)) * UP, batch.upper[i])
        else:
            _tighten(book, batch, i)


@inner
def _recheck(book: Codebook, batch: Batch, count: int, probes: Array) -> None:
    """Label the first `count` rows listed in `batch.queue`, by their distances in float64.

    It writes `batch.label` and `batch.upper`, and renews `batch.lower`. Unless `probes` is empty,
    it lists the only groups that each row searches, and `batch.lower` is indexed by position in
    that list.

    Each row computes the distance to the filter's best centre, and then to every centre whose lower
    bound is within the best distance so far. A group that was not filtered can be skipped, because
    it lay beyond the row's upper bound, which only falls.
    """
    rows, lower, bounds, ahead = batch.rows, batch.lower, batch.bounds[0], rows_ahead(batch.rows)
    for place in range(count):
        prefetch_listed(rows, batch.queue, place + ahead, count)
        i = batch.queue[place]
        winner = own = np.int64(batch.winner[i])
        label = np.uint32(book.ids[winner])
        best = winners_cost = rough_cost(rows, i, book.centres[label])
        threshold = scaled_cost_up(book, best)
        upper = smaller(np.sqrt(threshold) * UP, batch.upper[i])
        left_out_of = -1  # The probe whose new lower bound leaves out the best centre so far.
        for probe in range(probes.shape[1] if len(probes) else book.n_groups):
            group = probes[i, probe] if len(probes) else probe
            if group < 0 or lower[probe, i] > upper:
                continue
            start, stop = book.starts[group] * LANES, book.starts[group + 1] * LANES
            rest = batch.group_second[probe, i]
            has_one = rest > threshold  # The filter has already found the group's only candidate.
            if has_one:
                start = np.int64(batch.group_slot[probe, i])
                stop = start + 1
            else:
                tiles.bounds_of_row(book, batch, i, start // LANES, stop // LANES)
            for first_slot in range(start, stop, LANES):
                candidates = 1 if has_one else simd.at_most(bounds, first_slot, threshold)
                while candidates:
                    slot = first_slot + simd.lowest_bit(candidates)
                    candidates &= candidates - 1
                    centre = np.uint32(book.ids[np.uint64(slot)])
                    if slot == winner or book.ids[np.uint64(slot)] < 0:
                        continue
                    cost = rough_cost(rows, i, book.centres[centre])
                    bounds[np.uint64(slot)] = _scaled_cost_down(book, cost)
                    if precedes(rows, i, book.centres, (cost, centre), (best, label)):
                        if left_out_of >= 0:
                            passed = root_down(_scaled_cost_down(book, best))
                            lower[left_out_of, i] = smaller(lower[left_out_of, i], passed)
                        best, label, own, left_out_of = cost, centre, slot, -1
                        threshold = scaled_cost_up(book, best)
                        upper = smaller(np.sqrt(threshold) * UP, upper)
            bounds[winner], bounds[own] = _scaled_cost_down(book, winners_cost), INFINITY
            least = smaller(bounds[start], rest) if has_one else simd.minimum(bounds, start, stop)
            lower[probe, i] = root_down(least)
            left_out_of = probe if start <= own < stop else left_out_of
        batch.label[i], batch.upper[i] = label, upper


@inner
def measure_all(book: Codebook, batch: Batch, count: int) -> None:
    """Do as `decide` without a filter, for centres that form one group: measure every distance."""
    rows, ahead = batch.rows, rows_ahead(batch.rows)
    for place in range(count):
        prefetch_listed(rows, batch.picked, place + ahead, count)
        i, label, second = batch.picked[place], np.uint32(0), np.inf
        best = rough_cost(rows, i, book.centres[0])
        for other in range(1, len(book.centres)):
            cost, centre = rough_cost(rows, i, book.centres[other]), np.uint32(other)
            if precedes(rows, i, book.centres, (cost, centre), (best, label)):
                best, cost, label = cost, best, centre
            second = min(second, cost)
        batch.label[i], batch.upper[i] = label, np.sqrt(scaled_cost_up(book, best)) * UP
        batch.lower[0, i] = root_down(_scaled_cost_down(book, second))


@inner
def decide(book: Codebook, batch: Batch, count: int, probes: Array) -> None:
    """Set `batch.label` for the first `count` rows listed in `batch.picked`, after filtering.

    A centre is proven to be nearest if its upper bound is below the lower bound of every other
    centre. The other rows are rechecked in float64. `probes` is as for `_recheck`. If it is empty,
    `batch.lower` afterwards leaves out each row's own centre.
    """
    n_undecided = 0
    for i in batch.picked[:count]:
        if batch.rival[i] > _tighten(book, batch, i):
            label = batch.label[i] = np.uint32(book.ids[batch.winner[i]])
            if not len(probes):
                batch.lower[book.group_of[label], i] = root_down(batch.runner_up[i])
        else:
            batch.queue[n_undecided] = i
            n_undecided += 1
    _recheck(book, batch, n_undecided, probes)


@inner
def set_labels(batch: Batch, weights: Array, count: int, labels: Array, sums: ClusterSums) -> None:
    """Copy `batch.label` to `labels`, for the first `count` rows listed in `batch.picked`.

    Unless `sums` is empty, each row whose label changes is also moved from its old cluster's sum to
    its new one's, in place. Empty `weights` mean that every row has weight 1.
    """
    if not len(sums.counts):
        for place in range(count):
            labels[batch.picked[place]] = batch.label[batch.picked[place]]
        return
    n_changed = 0
    for place in range(count):
        i = batch.queue[np.uint64(n_changed)] = batch.picked[place]
        n_changed += np.int32(batch.label[i]) != labels[i]
    rows, ahead = batch.rows, rows_ahead(batch.rows)
    for place in range(-ahead, n_changed):
        prefetch_listed(rows, batch.queue, place + ahead, n_changed)
        if place >= 0:
            i = batch.queue[np.uint64(place)]
            weight = weights[i] if len(weights) else 1.0
            move_row(sums, rows, i, weight, labels[i], np.int32(batch.label[i]))
            labels[i] = batch.label[i]


# The transposed filter: float32 for few features and few centres, with rows in the SIMD lanes
#
# There a row's dot products cost less than packing it and comparing across lanes would. So rows are
# transposed, and one is handled alone only if the filter cannot prove its label.

#: Centres that share each load of the rows. With one, the loads take longer than the products.
_CENTRES_AT_ONCE = 4


@inner
def label_most(book: Codebook, batch: Batch, count: int, gaps: Array) -> int:
    """Set `batch.label` for the first `count` rows in `batch.picked`, where the filter proves it.

    Their Hamerly's gaps go to `gaps`, unless that is empty. The undecided rows move to the front of
    `batch.picked`, in their order, and their count is returned.
    """
    picked, row_bytes = batch.picked, batch.rows.n_features * batch.rows.itemsize
    for spare in range(TRANSPOSED_ROWS):
        picked[count + spare] = picked[0]
    for place in range(0, count, TRANSPOSED_ROWS):
        for i in picked[place + TRANSPOSED_ROWS : min(place + 2 * TRANSPOSED_ROWS, count)]:
            prefetch(batch.rows.raw, i * row_bytes)
        _transpose(book, batch, place)
        _filter_columns(book, batch, place)
    n_undecided = 0
    for place in range(count):
        i, gap = picked[place], batch.first[place]
        batch.label[i] = batch.slot[place]
        if len(gaps):
            gaps[i] = gap
        if not gap > 0:
            picked[place], picked[n_undecided] = picked[n_undecided], i
            n_undecided += 1
    return n_undecided


@simd.vector_code
def _transpose(v: Vectors, book: Any, batch: Any, place: Int) -> None:
    """Scale the rows that `batch.picked` lists from `place` on into `batch.columns`."""
    d = batch.rows.n_features
    for data in raw.each_dtype(v, batch.rows):
        with v.loop(0, TRANSPOSED_ROWS, 8) as first:
            picked = batch.picked.data + place + first
            starts = [picked[r].cast("zext", I64) * d for r in range(8)]
            with v.loop(0, d) as j:
                x = v.as_doubles(v.joined([v.load(data + (start + j), 1) for start in starts]))
                x = filters.scaled_lanes(v, x, book.origin.data[j], book.scale, clip=True)
                v.store(x.cast("fptrunc", F32), batch.columns.data + j * TRANSPOSED_ROWS + first)


@simd.vector_code
def _filter_columns(v: Vectors, book: Any, batch: Any, place: Int) -> None:
    """Filter the rows in `batch.columns` against every centre.

    From `place` on, `batch.slot` gets each row's best centre, and `batch.first` a lower bound on
    how much farther every other centre is. The bounds are those of `filters`. Here ‖x‖² is summed
    in float32, and its error takes one more ε‖x‖² on each side.
    """
    d, each_lane = book.origin.shape[0], functools.partial(v.broadcast, lanes=TRANSPOSED_ROWS)

    def sums_over_features(initial: list[Any], factor: Any) -> list[Any]:
        totals = [v.variable(each_lane(value)) for value in initial]
        with v.loop(0, d) as j:
            x = v.load(batch.columns.data + j * TRANSPOSED_ROWS, TRANSPOSED_ROWS)
            for n, total in enumerate(totals):
                v.add_product(total, x, factor(n, j, x))
        return [total.value for total in totals]

    first, second, slack = (v.variable(each_lane(F32(np.inf))) for _ in range(3))
    label = v.variable(each_lane(I32(0)))
    with v.loop(0, book.group_of.shape[0], _CENTRES_AT_ONCE) as start:
        centres = book.panels.data + (start & -LANES) * d + (start & LANES - 1)
        biases = [book.bias.data[start + n] for n in range(_CENTRES_AT_ONCE)]
        values = sums_over_features(biases, lambda n, j, _: (centres + j * LANES)[n])
        for n, value in enumerate(values):
            for kept, array in ((label, book.ids), (slack, book.slack)):
                new = each_lane(array.data[start + n])
                kept.value = v.select(value < first.value, new, kept.value)
            second.value = v.smaller(v.larger(value, first.value), second.value)
            first.value = v.smaller(value, first.value)

    [norm] = sums_over_features([F32(0)], lambda _, __, x: x)
    error, underflow = (x.cast("fptrunc", F32) for x in (book.error, book.underflow))
    margin = v.multiply_add(norm, error, underflow) * 2
    up, down = float(filters.UP), float(filters.DOWN)
    lower = v.math("sqrt", v.larger(second.value + (norm - margin), 0)) * down
    upper = v.math("sqrt", v.larger(first.value + (norm + margin) + slack.value, 0)) * up
    gap = v.select(norm < filters.INSIDE / 2, (lower - upper) * down, each_lane(F32(0)))
    v.store(label.value, batch.slot.data + place)
    v.store(gap, batch.first.data + place)
