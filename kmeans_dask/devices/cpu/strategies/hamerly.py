"""One bound per row (Hamerly, 2010), kept as a single gap.

Let gap = (a lower bound on the distance to any other centre) - (an upper bound on the distance
to the row's own). By the triangle inequality, when the centres move, the first falls by at most
the largest drift of another centre, and the second rises by at most its own centre's drift.
While the gap stays positive the label stands, and the row is not read.
"""

import numpy as np

from kmeans_dask.devices.cpu.batch import DOWN, UP, Batch, pack, scan_all, settle
from kmeans_dask.devices.cpu.codebook import Codebook, Packed
from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.devices.cpu.layout import Layout
from kmeans_dask.devices.cpu.strategies.base import Strategy
from kmeans_dask.devices.cpu.vectors import flagged
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums


class Hamerly(Strategy):
    def __init__(self, n_rows: int, book: Packed) -> None:
        super().__init__(n_rows, book)
        self.gaps = np.zeros(n_rows, np.float32)

    @staticmethod
    def row_bytes(layout: Layout) -> int:
        return 8

    def assign(
        self,
        book: Codebook,
        batch: Batch,
        rows: Array,
        weights: Array,
        drift: Array,
        sums: ClusterSums,
    ) -> None:
        losses = np.zeros(len(drift) + 1, np.float32)
        _assign(book.packed, batch, rows, weights, drift, losses, self.labels, self.gaps, sums)


@compiled
def _assign(
    book: Packed,
    batch: Batch,
    rows: Array,
    weights: Array,
    drift: Array,
    losses: Array,
    labels: Array,
    gaps: Array,
    sums: ClusterSums,
) -> None:
    most = next_most = np.float32(0)
    for moved in drift:
        most, next_most = max(most, moved), max(next_most, min(most, moved))
    for c in range(len(drift)):  # Entry 0 is for rows that have no label yet.
        losses[c + 1] = (drift[c] + (next_most if drift[c] == most else most)) * UP

    size = len(batch.words)
    for start in range(0, len(rows), size):
        here = slice(start, start + size)
        label, gap = labels[here], gaps[here]
        for i in range(len(gap)):
            batch.first[i] = losses[np.uint32(label[i] + 1)]
        for i in range(len(gap)):
            left = (gap[i] - batch.first[i]) * DOWN
            gap[i], batch.flags[i] = left, not left > 0
        count = flagged(batch.flags, len(gap), batch.picked)
        pack(book, batch, rows[here], count)
        scan_all(book, batch, count, batch.lower)
        settle(book, batch, rows[here], weights[here], count, batch.lower, label, sums)
        for place in range(count):
            index = batch.picked[place]
            others = batch.lower[0, index]
            for group in range(1, book.n_groups):
                others = min(others, batch.lower[group, index])
            gap[index] = (others - batch.upper[index]) * DOWN
