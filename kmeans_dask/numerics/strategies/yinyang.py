"""A bound per row and group of nearby centres (Yinyang k-means; Ding and others, 2015).

Each row keeps an upper bound on the distance to its own centre, and per group a lower bound on
the distance to that group's other centres. By the triangle inequality, the first rises by at
most its centre's drift, and the second falls by at most the group's largest drift. A group
whose bound stays above the upper bound cannot win. A row with any other group is first scanned
against its own, which tightens the upper bound, and then against those that remain.
"""

import numpy as np

from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Packed
from kmeans_dask.numerics.compiler import compiled, inner
from kmeans_dask.numerics.search import DOWN, UP, Batch, batch_rows, pack, scan, settle, tighten
from kmeans_dask.numerics.strategies.base import Strategy
from kmeans_dask.numerics.sums import Sums


class Yinyang(Strategy):
    def __init__(self, n_rows: int, book: Packed) -> None:
        super().__init__(n_rows, book)
        size = batch_rows(book)
        self.upper = np.zeros(n_rows, np.float32)
        self.lower = np.zeros((-(-n_rows // size), book.n_groups, size), np.float32)

    @staticmethod
    def row_bytes(n_groups: int) -> int:
        return 8 + 4 * n_groups

    def assign(
        self, book: Packed, batch: Batch, rows: Array, weights: Array, drift: Array, sums: Sums
    ) -> None:
        size = len(batch.words)
        scratch = (
            np.zeros(book.n_groups, np.float32),
            np.empty((book.n_groups, size), np.uint32),
            np.empty(book.n_groups, np.uint64),
        )
        _assign(
            book, batch, rows, weights, drift, (self.labels, self.upper, self.lower), scratch, sums
        )


@inner
def _pick(
    batch: Batch, drift: Array, group_drift: Array, labels: Array, upper: Array, lower: Array
) -> int:
    """Loosen the bounds, and pick the rows whose label they no longer prove."""
    least, count = batch.first, 0
    for i in range(len(labels)):
        least[i] = np.inf
    for group in range(len(lower)):
        bounds, moved = lower[group], group_drift[group]
        for i in range(len(labels)):
            bound = (bounds[i] - moved) * DOWN
            bounds[i] = bound
            least[i] = least[i] if least[i] < bound else bound
    for i in range(len(labels)):
        own = (upper[i] + drift[np.uint32(max(labels[i], 0))]) * UP
        upper[i], batch.picked[np.uint64(count)] = own, i
        count += not least[i] > own
    return count


@inner
def _scan_own_groups(
    book: Packed, batch: Batch, count: int, labels: Array, lower: Array, queues: Array, ends: Array
) -> None:
    for group in range(book.n_groups):
        ends[group] = 0
    for place in range(count):
        own = book.group_of[np.uint32(max(labels[batch.picked[place]], 0))]
        queues[own, ends[own]] = place
        ends[own] += np.uint64(1)
    for group in range(book.n_groups):
        for at in range(ends[group]):
            batch.queue[at] = queues[group, at]
        scan(book, batch, group, int(ends[group]), lower)


@inner
def _scan_other_groups(
    book: Packed, batch: Batch, count: int, lower: Array, queues: Array, ends: Array
) -> None:
    for group in range(book.n_groups):
        bounds, length = lower[group], 0
        for at in range(ends[group]):  # These have been scanned: hide them from the next loop.
            place = queues[group, at]
            batch.first[at], batch.upper[place] = batch.upper[place], -np.inf
        for place in range(count):
            batch.queue[np.uint64(length)] = place
            length += not bounds[batch.picked[place]] > batch.upper[place]
        for at in range(ends[group]):
            batch.upper[queues[group, at]] = batch.first[at]
        scan(book, batch, group, length, lower)


@compiled
def _assign(
    book: Packed,
    batch: Batch,
    rows: Array,
    weights: Array,
    drift: Array,
    kept: tuple[Array, Array, Array],
    scratch: tuple[Array, Array, Array],
    sums: Sums,
) -> None:
    group_drift, queues, ends = scratch
    for c in range(len(drift)):
        # Finite, so that subtracting it from an infinite bound gives a number.
        group_drift[book.group_of[c]] = min(max(group_drift[book.group_of[c]], drift[c]), 3e38)
    size = len(batch.words)
    for start in range(0, len(rows), size):
        here = slice(start, start + size)
        labels, upper, lower = kept[0][here], kept[1][here], kept[2][start // size]
        count = _pick(batch, drift, group_drift, labels, upper, lower)
        pack(book, batch, rows[here], count)
        _scan_own_groups(book, batch, count, labels, lower, queues, ends)
        tighten(book, batch, count)
        _scan_other_groups(book, batch, count, lower, queues, ends)
        settle(book, batch, rows[here], weights[here], count, lower, labels, sums)
        for place in range(count):
            upper[batch.picked[place]] = batch.upper[place]
