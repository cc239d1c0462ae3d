"""The steps of a nearest-centre search over a batch of rows. Strategies combine them.

A strategy picks rows, `pack`s them, `scan`s them against the groups of centres that might win,
and `settle`s them. Bounds are distances, not squares, in the layout's frame. `lower` is always a
(groups, rows) array of lower bounds on the distance to any centre of a group but the row's own.
"""

import math
from typing import NamedTuple

import numpy as np

from kmeans_dask.devices.cpu.cluster_sums import move_row
from kmeans_dask.devices.cpu.codebook import Packed, aligned
from kmeans_dask.devices.cpu.compiler import inlined, inner
from kmeans_dask.devices.cpu.direct import squared_panel
from kmeans_dask.devices.cpu.precision import low_and_slack, to_float32, to_int16
from kmeans_dask.devices.cpu.tiles import dot_product, scan_float32_tile, scan_int16_tile
from kmeans_dask.devices.cpu.vectors import LANES, TILE_ROWS, flagged, prefetch
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums

#: Factors that round a float32 result outwards, with room for a few roundings before it.
UP, DOWN = np.float32(1 + 2.0**-21), np.float32(1 - 2.0**-21)
_ZERO, _INFINITY = np.float32(0), np.float32(np.inf)
NOT_PICKED = np.uint32(2**32 - 1)
#: A batch's packed rows should stay in the L2 cache while the panels pass through it.
_BATCH_BYTES = 2**19
#: Picked rows are scattered, so each is asked for this early: about one wait for main memory.
_PREFETCH_ROWS = 16
#: More rows than this no longer shorten a batch's fixed costs.
_MOST_BATCH_ROWS = 1024


class Batch(NamedTuple):
    """Working memory. Arrays are by row of the batch, unless they say otherwise."""

    words: Array  #: Packed rows.
    shorts: Array  #: The same memory as int16.
    row_unit: Array
    row_low: Array
    row_slack: Array
    flags: Array  #: Which rows to pick, or to queue.
    picked: Array  #: A list of the rows under search.
    queue: Array  #: A list of the rows to scan against one group.
    first: Array  #: By place in the queue, as the next two are: the tiles' output.
    second: Array
    slot: Array
    best: Array  #: The smallest squared lower bound so far,
    winner: Array  #: its slot,
    runner: Array  #: the next smallest in the winner's group,
    rival: Array  #: and the next smallest in any group.
    upper: Array  #: An upper bound on the distance to the nearest centre.
    home: Array  #: The group that has been scanned first, or `NOT_PICKED`.
    lower: Array  #: For strategies that keep no bounds by group.
    scans: Array  #: One number: how often a row has been scanned against a group.
    floats: Array  #: Scratch space for one row, as the next two are.
    rest: Array
    costs: Array


def batch_rows(book: Packed) -> int:
    """Rows in a batch: a multiple of a cache line of bounds, but never a power of two.

    With a power of two, one row's bounds in different groups would evict each other.
    """
    fitting = _BATCH_BYTES // (4 * (book.panels.shape[1] + book.n_groups))
    return (min(fitting, _MOST_BATCH_ROWS) // LANES | 1) * LANES


def new_batch(book: Packed) -> Batch:
    size, d = batch_rows(book), len(book.origin)
    words = aligned((size, book.panels.shape[1]), np.float32)
    indices = ("picked", "queue", "slot", "winner", "home")
    values = ("row_unit", "row_low", "row_slack", "first", "second")
    bounds = ("best", "runner", "rival", "upper")
    return Batch(
        **{name: np.empty(size + LANES, np.uint32) for name in indices},
        **{name: np.empty(size + LANES, np.float32) for name in values + bounds},
        flags=np.empty(size + LANES, np.uint8),
        words=words,
        shorts=words.view(np.int16),
        lower=np.empty((book.n_groups, size), np.float32),
        scans=np.zeros(1, np.int64),
        floats=aligned((d,), np.float32),
        rest=aligned((d + 1,), np.float64),
        costs=np.empty(LANES),
    )


@inner
def pack(book: Packed, batch: Batch, rows: Array, count: int) -> None:
    """Convert the first `count` picked rows for the filter, and start their searches.

    They must be in rising order, because writing a row overhangs the next.
    """
    d, line = rows.shape[1], 64 // rows.itemsize
    for place in range(-_PREFETCH_ROWS, count):
        if place + _PREFETCH_ROWS < count:
            ahead = batch.picked[np.uint64(place + _PREFETCH_ROWS)]
            for j in range(0, min(d + line - 1, 8 * line) if d >= line else 1, line):
                prefetch(rows, ahead * d + j)
        if place >= 0:
            i = batch.picked[place]
            floats = batch.floats if book.pairs else batch.words[i]
            norm = to_float32(rows[i], book.origin, book.scale, floats)
            if book.pairs:
                batch.row_unit[i] = to_int16(floats, norm, batch.shorts[i])
            low, slack = low_and_slack(norm, book.error)
            batch.row_low[i] = low - book.underflow
            batch.row_slack[i] = slack + 3 * book.underflow
            batch.best[i] = batch.rival[i] = batch.upper[i] = _INFINITY


@inner
def pack_all(book: Packed, batch: Batch, rows: Array) -> None:
    """Pick every row, and pack it."""
    for place in range(len(rows)):
        batch.picked[place] = place
    pack(book, batch, rows, len(rows))


@inlined
def smaller(a: np.float32, b: np.float32) -> np.float32:
    """One instruction, where `min` takes several to handle NaN."""
    return a if a < b else b


@inlined
def _root_down(square: np.float32) -> np.float32:
    return np.sqrt(square if square > _ZERO else _ZERO) * DOWN


@inlined
def _scan_few(book: Packed, batch: Batch, at: int) -> None:
    first = second = _INFINITY
    for slot in range(len(book.few)):
        value = dot_product(batch.words[batch.queue[at]], book.few[slot]) + book.bias[slot]
        if value < first:
            first, value, batch.slot[at] = value, first, slot
        second = smaller(second, value)
    batch.first[at], batch.second[at] = first, second


@inner
def scan(book: Packed, batch: Batch, group: int, count: int, lower: Array) -> None:
    """Filter the first `count` queued rows against one group."""
    if count == 0:
        return
    batch.scans[0] += count
    for spare in range(TILE_ROWS):
        batch.queue[count + spare] = batch.queue[0]
    start = group * book.group_panels
    stop = min(start + book.group_panels, len(book.panels))
    for at in range(count if len(book.few) else 0):
        _scan_few(book, batch, at)
    for at in range(0, 0 if len(book.few) else count, TILE_ROWS):
        if book.pairs:
            scan_int16_tile(book, batch, at, start, stop)
        else:
            scan_float32_tile(book, batch, at, start, stop)
    bounds = lower[group]
    for at in range(count):
        i = batch.queue[at]
        first = batch.first[at] + batch.row_low[i]
        bounds[i] = _root_down(first)
        if first < batch.best[i]:
            second = batch.second[at] + batch.row_low[i]
            batch.rival[i] = smaller(batch.best[i], second)
            batch.best[i], batch.runner[i], batch.winner[i] = first, second, batch.slot[at]
        else:
            batch.rival[i] = smaller(batch.rival[i], first)


@inner
def scan_all(book: Packed, batch: Batch, count: int, lower: Array) -> None:
    """Filter every picked row against every group."""
    for place in range(count):
        batch.queue[place] = batch.picked[place]
    for group in range(book.n_groups):
        scan(book, batch, group, count, lower)


@inlined
def tighten(book: Packed, batch: Batch, i: int) -> np.float32:
    """Bring a row's upper bound down to what its winner so far proves, and return that squared."""
    square = batch.best[i] + batch.row_slack[i] + book.centre_slack[batch.winner[i]]
    batch.upper[i] = smaller(np.sqrt(square) * UP, batch.upper[i])
    return square


@inner
def scan_homes(book: Packed, batch: Batch, count: int, size: int, lower: Array) -> None:
    """Filter each picked row, among the batch's `size` rows, against its home group."""
    home, flags = batch.home, batch.flags
    for group in range(book.n_groups):
        for i in range(size):
            flags[i] = home[i] == np.uint32(group)
        scan(book, batch, group, flagged(flags, size, batch.queue), lower)
    for i in batch.picked[:count]:
        tighten(book, batch, i)


@inner
def scan_others(book: Packed, batch: Batch, size: int, lower: Array) -> None:
    """Then filter it against each other group that its bounds do not rule out."""
    home, flags, upper = batch.home, batch.flags, batch.upper
    for group in range(book.n_groups):
        bounds = lower[group]
        for i in range(size):
            other = (home[i] != np.uint32(group)) & (home[i] != NOT_PICKED)
            flags[i] = other & (not bounds[i] > upper[i])
        scan(book, batch, group, flagged(flags, size, batch.queue), lower)


@inner
def recheck(book: Packed, batch: Batch, row: Array, index: int, lower: Array) -> int:
    """Apply the definition to every group that the bounds cannot rule out."""
    label = len(book.members)
    best = runner = math.inf
    for group in range(book.n_groups):
        if lower[group, index] > batch.upper[index]:
            continue
        first = second = math.inf
        member, start = len(book.members), group * book.group_panels
        for panel in range(start, min(start + book.group_panels, len(book.panels))):
            squared_panel(row, book.exact[panel], batch.costs)
            for lane in range(min(LANES, len(book.group_of) - panel * LANES)):
                cost, centre = batch.costs[lane], book.members[panel * LANES + lane]
                second = min(second, max(first, cost))
                if cost < first or (cost == first and centre < member):
                    first, member = cost, centre
        lower[group, index] = _framed_down(book, first)
        if first < best or (first == best and member < label):
            best, runner, label = first, second, member
    lower[book.group_of[label], index] = _framed_down(book, runner)
    batch.upper[index] = math.sqrt(best * book.scale * book.scale + 2 * book.underflow) * UP
    return label


@inner
def _framed_down(book: Packed, cost: float) -> np.float32:
    return _root_down(np.float32(min(cost * book.scale * book.scale, 1e37) - book.underflow))


@inner
def settle(
    book: Packed,
    batch: Batch,
    rows: Array,
    weights: Array,
    count: int,
    lower: Array,
    labels: Array,
    sums: ClusterSums,
) -> None:
    """Label the picked rows, and move those that changed between sums while they are in cache.

    The filter's winner stands if every rival's lower bound is above its upper bound.
    """
    for place in range(count):
        index = batch.picked[place]
        if batch.rival[index] > tighten(book, batch, index):
            label = book.members[batch.winner[index]]
            lower[book.group_of[np.uint32(label)], index] = _root_down(batch.runner[index])
        else:
            label = recheck(book, batch, rows[index], index, lower)
        if len(sums.counts) and label != labels[index]:
            weight = weights[index] if len(weights) else 1.0
            move_row(sums, rows[index], weight, labels[index], label, batch.rest)
        labels[index] = label
