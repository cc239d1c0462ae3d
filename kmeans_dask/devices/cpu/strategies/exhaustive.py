"""Filter every row against every centre, and keep no bounds."""

from kmeans_dask.devices.cpu.batch import Batch, pack_all, scan_all, settle
from kmeans_dask.devices.cpu.codebook import Codebook, Packed
from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.devices.cpu.layout import Layout
from kmeans_dask.devices.cpu.strategies.base import Strategy
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums


class Exhaustive(Strategy):
    @staticmethod
    def row_bytes(layout: Layout) -> int:
        return 4

    def assign(
        self,
        book: Codebook,
        batch: Batch,
        rows: Array,
        weights: Array,
        drift: Array,
        sums: ClusterSums,
    ) -> None:
        _assign(book.packed, batch, rows, weights, self.labels, sums)


@compiled
def _assign(
    book: Packed, batch: Batch, rows: Array, weights: Array, labels: Array, sums: ClusterSums
) -> None:
    size = len(batch.words)
    for start in range(0, len(rows), size):
        here, count = slice(start, start + size), min(size, len(rows) - start)
        pack_all(book, batch, rows[here])
        scan_all(book, batch, count, batch.lower)
        settle(book, batch, rows[here], weights[here], count, batch.lower, labels[here], sums)
