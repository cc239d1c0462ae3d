"""Filter every row against every centre, and keep no bounds."""

from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook, Packed
from kmeans_dask.numerics.compiler import compiled
from kmeans_dask.numerics.layout import Layout
from kmeans_dask.numerics.search import Batch, pack, scan_all, settle
from kmeans_dask.numerics.strategies.base import Strategy
from kmeans_dask.numerics.sums import Sums


class Exhaustive(Strategy):
    @staticmethod
    def row_bytes(layout: Layout) -> int:
        return 4

    def assign(
        self, book: Codebook, batch: Batch, rows: Array, weights: Array, drift: Array, sums: Sums
    ) -> None:
        _assign(book.packed, batch, rows, weights, self.labels, sums)


@compiled
def _assign(
    book: Packed, batch: Batch, rows: Array, weights: Array, labels: Array, sums: Sums
) -> None:
    size = len(batch.words)
    for place in range(size):
        batch.picked[place] = place
    for start in range(0, len(rows), size):
        here, count = slice(start, start + size), min(size, len(rows) - start)
        pack(book, batch, rows[here], count)
        scan_all(book, batch, count, batch.lower)
        settle(book, batch, rows[here], weights[here], count, batch.lower, labels[here], sums)
