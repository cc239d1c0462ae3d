"""A bound per row and group of nearby centres (Yinyang k-means; Ding and others, 2015).

Each row keeps an upper bound on the distance to its own centre, and per group a lower bound on
the distance to that group's other centres. By the triangle inequality, the first rises by at
most its centre's drift, and the second falls by at most the group's largest drift. A group
whose bound stays above the upper bound cannot win. A row with any other group is first scanned
against its own, which tightens the upper bound, and then against those that remain.
"""

import numpy as np

from kmeans_dask.devices.cpu.batch import (
    DOWN,
    NOT_PICKED,
    UP,
    Batch,
    batch_rows,
    pack,
    scan_homes,
    scan_others,
    settle,
    smaller,
)
from kmeans_dask.devices.cpu.codebook import Codebook, Packed
from kmeans_dask.devices.cpu.compiler import compiled, inner
from kmeans_dask.devices.cpu.layout import Layout
from kmeans_dask.devices.cpu.strategies.base import Strategy
from kmeans_dask.devices.cpu.vectors import flagged
from kmeans_dask.exact.arrays import Array, ceil_div
from kmeans_dask.exact.cluster_sums import ClusterSums


class Yinyang(Strategy):
    def __init__(self, n_rows: int, book: Packed) -> None:
        super().__init__(n_rows, book)
        size = batch_rows(book)
        self.upper = np.zeros(n_rows, np.float32)
        self.lower = np.zeros((ceil_div(n_rows, size), book.n_groups, size), np.float32)

    @staticmethod
    def row_bytes(layout: Layout) -> int:
        return Yinyang.bytes_for(layout.n_groups)

    @staticmethod
    def bytes_for(n_groups: int) -> int:
        return 8 + 4 * n_groups  # A label, an upper bound, and the lower bounds.

    @staticmethod
    def most_groups(row_bytes: int) -> int:
        return (row_bytes - 8) // 4

    def assign(
        self,
        book: Codebook,
        batch: Batch,
        rows: Array,
        weights: Array,
        drift: Array,
        sums: ClusterSums,
    ) -> None:
        kept = self.labels, self.upper, self.lower
        group_drift = np.zeros(book.layout.n_groups, np.float32)
        _assign(book.packed, batch, rows, weights, drift, group_drift, kept, sums)


@inner
def _pick(
    batch: Batch, drift: Array, group_drift: Array, labels: Array, upper: Array, lower: Array
) -> int:
    """Loosen the bounds, and pick the rows whose label they no longer prove."""
    least = batch.first
    for i in range(len(labels)):
        least[i], batch.second[i] = np.inf, drift[np.uint32(max(labels[i], 0))]
    for group in range(len(lower)):
        bounds, moved = lower[group], group_drift[group]
        for i in range(len(labels)):
            bound = (bounds[i] - moved) * DOWN
            bounds[i], least[i] = bound, smaller(least[i], bound)
    for i in range(len(labels)):
        own = (upper[i] + batch.second[i]) * UP
        upper[i], batch.flags[i] = own, not least[i] > own
    return flagged(batch.flags, len(labels), batch.picked)


@inner
def _search(book: Packed, batch: Batch, count: int, labels: Array, lower: Array) -> None:
    for i in range(len(labels)):
        batch.home[i] = NOT_PICKED
    for i in batch.picked[:count]:
        batch.home[i] = book.group_of[np.uint32(max(labels[i], 0))]
    scan_homes(book, batch, count, len(labels), lower)
    scan_others(book, batch, len(labels), lower)


@compiled
def _assign(
    book: Packed,
    batch: Batch,
    rows: Array,
    weights: Array,
    drift: Array,
    group_drift: Array,
    kept: tuple[Array, Array, Array],
    sums: ClusterSums,
) -> None:
    for c in range(len(drift)):
        # Finite, so that subtracting it from an infinite bound gives a number.
        group_drift[book.group_of[c]] = min(max(group_drift[book.group_of[c]], drift[c]), 3e38)
    size = len(batch.words)
    for start in range(0, len(rows), size):
        here = slice(start, start + size)
        labels, upper, lower = kept[0][here], kept[1][here], kept[2][start // size]
        count = _pick(batch, drift, group_drift, labels, upper, lower)
        if count:
            pack(book, batch, rows[here], count)
            _search(book, batch, count, labels, lower)
            settle(book, batch, rows[here], weights[here], count, lower, labels, sums)
            for i in batch.picked[:count]:
                upper[i] = batch.upper[i]
