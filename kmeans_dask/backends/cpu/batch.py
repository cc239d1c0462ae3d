"""The steps of a nearest-centre search over a batch of rows. Strategies combine them.

A strategy picks rows, `pack`s them, `scan`s them against the groups of centres that might win,
and `settle`s them. Bounds are distances, not squares, in the layout's frame. `lower` is always a
(groups, rows) array of lower bounds on the distance to any centre of a group but the row's own.

The last steps of a search: measuring the centres that the filter cannot rule out.

Only those are measured, so a row that the filter serves badly costs no other row anything.
"""

from typing import NamedTuple

import numpy as np

from kmeans_dask.backends.cpu.compiler import Index, inlined, inner, merged
from kmeans_dask.backends.cpu.distances import precedes, rough_cost
from kmeans_dask.backends.cpu.filters import (
    UP,
    doubt_of,
    low_and_slack,
    root_down,
    row_to_int8,
    smaller,
    to_components,
    to_frame,
    to_int16,
)
from kmeans_dask.backends.cpu.rows import (
    FLOAT32,
    INT8,
    INT16,
    LEADING,
    LOW,
    SLACK,
    UNIT,
    WORDS,
    Packed,
    Rows,
    aligned,
    prefetch_listed,
    rows_ahead,
)
from kmeans_dask.backends.cpu.simd import (
    LANES,
    TILE_ROWS,
    at_most,
    flagged,
    least_of,
    lowest_bit,
    prefetch,
)
from kmeans_dask.backends.cpu.sums import move_row
from kmeans_dask.backends.cpu.tiles import bounds_of_row, scan_tile
from kmeans_dask.backends.reference.arrays import Array, frozen
from kmeans_dask.backends.reference.sums import ClusterSums

INFINITY = np.float32(np.inf)
NOT_PICKED = np.uint32(2**32 - 1)
#: A batch's packed rows should stay in the L2 cache while the panels pass through it.
_BATCH_BYTES = 2**19
#: Of a packed row's words, so many are asked for before its tile. The CPU then fetches the rest.
_WORDS_AHEAD = 64
#: More rows than this no longer shorten a batch's fixed costs.
_MOST_BATCH_ROWS = 1024
#: Steps work on whole vectors of rows, up to four at once.
_OVERHANG = 4 * LANES


class Batch(NamedTuple):
    """Working memory. Arrays are by row of the batch, unless they say otherwise."""

    picked: Array  #: A list of the rows under search.
    queue: Array  #: A list of the rows for one step, such as a scan against one group.
    slot: Array  #: By place in the queue, as `first` and `second` are: the tiles' output.
    winner: Array  #: The slot with the smallest lower bound so far.
    home: Array  #: The group that has been scanned first, or `NOT_PICKED`.
    label: Array
    first: Array
    second: Array
    best: Array  #: The winner's squared lower bound,
    runner: Array  #: the next smallest in its group,
    rival: Array  #: and the next smallest in any group.
    upper: Array  #: An upper bound on the distance to the nearest centre.
    doubt: Array  #: int8's share of the bounds.
    flags: Array  #: Which rows to pick, or to queue.
    packed: Array  #: For strategies that keep no packed rows.
    lower: Array  #: For strategies that keep no bounds by group.
    group_slot: Array  #: By group that the row has been scanned against: the best slot there,
    group_second: Array  #: and the next smallest squared lower bound.
    scans: Array  #: One number: how often a row has been scanned against a group.
    bounds: Array  #: Scratch space by slot, for one row.
    floats: Array  #: Scratch space by feature, as `rest` is.
    rest: Array


def batch_rows(n_words: int, n_groups: int) -> int:
    """Rows in a batch: a multiple of a cache line of bounds, but never a power of two.

    With a power of two, one row's bounds in different groups would evict each other.
    """
    fitting = _BATCH_BYTES // (4 * (WORDS + n_words + n_groups))
    return (min(fitting, _MOST_BATCH_ROWS) // LANES | 1) * LANES


def new_batch(book: Packed, n_rows: int | None = None, n_probes: int | None = None) -> Batch:
    """For a search of `n_rows`. If each has only so many groups, it holds them all at once."""
    n_words, d, n_groups = book.panels.shape[1], len(book.origin), n_probes or book.n_groups + 1
    size = usual = batch_rows(n_words, book.n_groups)
    if n_rows is not None:
        size = (n_rows // LANES + 1) * LANES
    size = size if n_probes else min(size, usual)
    indices = np.empty((6, size + _OVERHANG), np.uint32)
    values = np.zeros((7, size + _OVERHANG), np.float32)
    return Batch._make(
        (
            *indices,
            *values,
            np.empty(size + _OVERHANG, np.uint8),
            aligned((size, WORDS + n_words), np.float32),
            np.empty((n_groups, size), np.float32),
            np.empty((n_groups, size), np.uint32),
            np.empty((n_groups, size), np.float32),
            np.zeros(1, np.int64),
            np.empty((1, len(book.bias)), np.float32),
            aligned((d,), np.float32),
            aligned((d + 1,), np.float64),
        )
    )


@inner
def pack(book: Packed, batch: Batch, rows: Rows, count: int, packed: Array) -> None:
    """Convert the first `count` picked rows for the filter.

    They must be in rising order, because writing a row overhangs the next.
    """
    ahead = rows_ahead(rows)
    for place in range(-ahead, count):
        prefetch_listed(rows, batch.picked, place + ahead, count)
        if place < 0:
            continue
        i = batch.picked[np.uint64(place)]
        row, words = packed[i], packed[i, WORDS:]
        floats = words if book.filter == FLOAT32 else batch.floats
        norm = to_frame(rows, i, book.origin, book.scale, floats)
        low, slack = low_and_slack(norm, book.error)
        row[LOW], row[SLACK] = low - book.underflow, slack + 3 * book.underflow
        if book.filter == INT8:
            row_to_int8(floats, norm, row)
        elif book.filter == INT16:
            row[UNIT] = to_int16(floats, norm, words)
        elif book.filter == LEADING:
            to_components(book, floats, norm, words)
            row[SLACK] = INFINITY


@inlined
def pick_all(batch: Batch, count: int) -> None:
    for place in range(count):
        batch.picked[place] = place


@inner
def begin(book: Packed, batch: Batch, count: int, packed: Array) -> None:
    """Start the picked rows' searches."""
    for place in range(count):
        i = batch.picked[place]
        batch.best[i] = batch.rival[i] = batch.upper[i] = INFINITY
        batch.doubt[i] = doubt_of(book, packed[i]) if book.filter == INT8 else 0


@inner
def scan_tiles(book: Packed, batch: Batch, packed: Array, group: int, count: int) -> None:
    """Filter the first `count` queued rows against one group."""
    batch.scans[0] += count
    for spare in range(TILE_ROWS):
        batch.queue[count + spare] = batch.queue[0]
    width = packed.shape[1]
    for at in range(0, count, TILE_ROWS):
        for coming in range(at + 2 * TILE_ROWS, min(at + 3 * TILE_ROWS, count)):
            for word in range(0, min(width + LANES - 1, _WORDS_AHEAD), LANES):
                prefetch(packed, batch.queue[np.uint64(coming)] * width + word)
        scan_tile(book, packed, batch, at, book.starts[group], book.starts[group + 1])


@merged
def scan(book: Packed, batch: Batch, packed: Array, group: int, count: int, lower: Array) -> None:
    scan_tiles(book, batch, packed, group, count)
    _note_scans(batch, packed, group, count, lower)


@inlined
def note_scan(batch: Batch, packed: Array, at: int, probe: Index, lower: Array) -> None:
    """Take in the tiles' output at one place of the queue, as the row's bound number `probe`."""
    i = batch.queue[at]
    first, second = batch.first[at] + packed[i, LOW], batch.second[at] + packed[i, LOW]
    lower[probe, i] = root_down(first)
    batch.group_slot[probe, i], batch.group_second[probe, i] = batch.slot[at], second
    if first < batch.best[i]:
        batch.rival[i] = smaller(batch.best[i], second)
        batch.best[i], batch.runner[i], batch.winner[i] = first, second, batch.slot[at]
    else:
        batch.rival[i] = smaller(batch.rival[i], first)


@inner
def _note_scans(batch: Batch, packed: Array, group: int, count: int, lower: Array) -> None:
    for at in range(count):
        note_scan(batch, packed, at, np.uint64(group), lower)


@merged
def scan_picked(
    book: Packed, batch: Batch, packed: Array, groups: tuple[Index, int], count: int, lower: Array
) -> None:
    """Filter every picked row against a range of groups."""
    for place in range(count):
        batch.queue[place] = batch.picked[place]
    for group in range(groups[0], groups[1]):
        scan(book, batch, packed, group, count, lower)


@inlined
def upper_square(
    book: Packed, batch: Batch, packed: Array, i: int, slot: Index, lower_square: float
) -> np.float32:
    """The squared upper bound that goes with a row's lower bound for one centre."""
    doubt = np.float32(-2) * book.centre_unit[slot] * batch.doubt[i]
    return lower_square + packed[i, SLACK] + (book.centre_slack[slot] + doubt)


@inlined
def tighten(book: Packed, batch: Batch, packed: Array, i: int) -> np.float32:
    """Bring a row's upper bound down to what its winner so far proves, and return that squared."""
    square = upper_square(book, batch, packed, i, batch.winner[i], batch.best[i])
    batch.upper[i] = smaller(np.sqrt(square) * UP, batch.upper[i])
    return square


@inlined
def _queue_home(batch: Batch, group: int, size: int) -> int:
    for i in range(size):
        batch.flags[i] = batch.home[i] == np.uint32(group)
    return flagged(batch.flags, size, batch.queue)


@inlined
def _queue_others(batch: Batch, group: int, size: int, bounds: Array) -> int:
    for i in range(size):
        other = (batch.home[i] != np.uint32(group)) & (batch.home[i] != NOT_PICKED)
        batch.flags[i] = other & (not bounds[i] > batch.upper[i])
    return flagged(batch.flags, size, batch.queue)


@merged
def scan_homes(book: Packed, batch: Batch, packed: Array, size: int, lower: Array) -> None:
    """Filter each picked row, among the batch's `size` rows, against its home group."""
    for group in range(book.n_groups):
        count = _queue_home(batch, group, size)
        if count:
            scan(book, batch, packed, group, count, lower)


@merged
def scan_others(book: Packed, batch: Batch, packed: Array, size: int, lower: Array) -> None:
    """Then filter it against each other group that its bounds do not rule out."""
    for group in range(book.n_groups):
        count = _queue_others(batch, group, size, lower[group])
        if count:
            scan(book, batch, packed, group, count, lower)


_EVERY_GROUP = frozen(np.empty((0, 0)), np.int32)


@inlined
def framed_up(book: Packed, cost: float) -> np.float32:
    """A centre whose squared lower bound is above this is farther than one with this cost."""
    return np.float32(cost * book.scale * book.scale + 2 * book.underflow) * UP


@inlined
def _framed_down(book: Packed, cost: float) -> np.float32:
    return np.float32(min(cost * book.scale * book.scale, 1e37) - book.underflow)


@inner
def bound_above(book: Packed, batch: Batch, rows: Rows, packed: Array, count: int) -> None:
    """Give each picked row the upper bound that its winner so far proves."""
    ahead = rows_ahead(rows)
    for place in range(count):
        i = batch.picked[place]
        if book.filter == LEADING:
            prefetch_listed(rows, batch.picked, place + ahead, count)
            cost = rough_cost(rows, i, book.centres[np.uint32(book.members[batch.winner[i]])])
            batch.upper[i] = smaller(np.sqrt(framed_up(book, cost)) * UP, batch.upper[i])
        else:
            tighten(book, batch, packed, i)


@inner
def recheck(
    book: Packed, batch: Batch, rows: Rows, packed: Array, count: int, lower: Array, probes: Array
) -> None:
    """Label the queued rows. Each measures its winner, and then the centres that come as near.

    A group that has not been scanned lies beyond the row's upper bound, which only ever falls. If
    there are `probes`, each row has those groups alone, and its bounds are by probe.
    """
    bounds, ahead = batch.bounds[0], rows_ahead(rows)
    for place in range(count):
        prefetch_listed(rows, batch.queue, place + ahead, count)
        i = batch.queue[place]
        winner = own = np.int64(batch.winner[i])
        label = np.uint32(book.members[winner])
        best = winners_cost = rough_cost(rows, i, book.centres[label])
        reach = framed_up(book, best)
        upper = smaller(np.sqrt(reach) * UP, batch.upper[i])
        left_out_of = -1  # The bound that has been renewed without the best so far.
        for probe in range(probes.shape[1] if len(probes) else book.n_groups):
            group = probes[i, probe] if len(probes) else probe
            if group < 0 or lower[probe, i] > upper:
                continue
            start, stop = book.starts[group] * LANES, book.starts[group + 1] * LANES
            rest = batch.group_second[probe, i]
            if rest > reach:  # The scan has already named the group's one candidate.
                start = np.int64(batch.group_slot[probe, i])
                stop = start + 1
            else:
                bounds_of_row(book, packed, batch, i, start // LANES, stop // LANES, batch.bounds)
            for first_slot in range(start, stop, LANES):
                candidates = at_most(bounds, first_slot, reach) if stop > start + 1 else 1
                while candidates:
                    slot = first_slot + lowest_bit(candidates)
                    candidates &= candidates - 1
                    centre = np.uint32(book.members[np.uint64(slot)])
                    if slot == winner or book.members[np.uint64(slot)] < 0:
                        continue
                    cost = rough_cost(rows, i, book.centres[centre])
                    bounds[np.uint64(slot)] = _framed_down(book, cost)
                    if precedes(rows, i, book.centres, (cost, centre), (best, label), batch.rest):
                        if left_out_of >= 0:
                            passed = root_down(_framed_down(book, best))
                            lower[left_out_of, i] = smaller(lower[left_out_of, i], passed)
                        best, label, own, left_out_of = cost, centre, slot, -1
                        reach = framed_up(book, best)
                        upper = smaller(np.sqrt(reach) * UP, upper)
            bounds[winner], bounds[own] = _framed_down(book, winners_cost), INFINITY
            if stop > start + 1:
                lower[probe, i] = root_down(least_of(bounds, start, stop))
            else:
                lower[probe, i] = root_down(smaller(bounds[start], rest))
            left_out_of = probe if start <= own < stop else left_out_of
        batch.label[i], batch.upper[i] = label, upper


@inner
def _accept(book: Packed, batch: Batch, packed: Array, count: int, lower: Array) -> int:
    """A winner stands if every rival's lower bound is above its upper. Other rows are queued."""
    n_doubtful = 0
    for place in range(count):
        i = batch.picked[place]
        if batch.rival[i] > tighten(book, batch, packed, i):
            label = batch.label[i] = np.uint32(book.members[batch.winner[i]])
            lower[book.group_of[label], i] = root_down(batch.runner[i])
        else:
            batch.queue[n_doubtful] = i
            n_doubtful += 1
    return n_doubtful


@merged
def settle(book: Packed, batch: Batch, rows: Rows, packed: Array, count: int, lower: Array) -> None:
    """Label the picked rows."""
    n_doubtful = _accept(book, batch, packed, count, lower)
    recheck(book, batch, rows, packed, n_doubtful, lower, _EVERY_GROUP)


@inner
def adopt(
    batch: Batch, rows: Rows, weights: Array, count: int, labels: Array, sums: ClusterSums
) -> None:
    """Give the picked rows their new labels, and move those that change between the sums."""
    if not len(sums.counts):
        for place in range(count):
            labels[batch.picked[place]] = batch.label[batch.picked[place]]
        return
    n_changed = 0
    for place in range(count):
        i = batch.queue[np.uint64(n_changed)] = batch.picked[place]
        n_changed += np.int32(batch.label[i]) != labels[i]
    ahead = rows_ahead(rows)
    for place in range(-ahead, n_changed):
        prefetch_listed(rows, batch.queue, place + ahead, n_changed)
        if place >= 0:
            i = batch.queue[np.uint64(place)]
            weight = weights[i] if len(weights) else 1.0
            move_row(sums, rows, i, weight, labels[i], np.int32(batch.label[i]))
            labels[i] = batch.label[i]
