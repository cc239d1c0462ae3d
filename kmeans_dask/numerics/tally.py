"""Labels and sums for a run of chunks, kept up to date as the centres move."""

from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

import numpy as np

from kmeans_dask.numerics.arrays import UNWEIGHTED, Array, frozen
from kmeans_dask.numerics.codebook import Codebook
from kmeans_dask.numerics.layout import Layout
from kmeans_dask.numerics.search import new_batch
from kmeans_dask.numerics.strategies.base import Strategy
from kmeans_dask.numerics.strategies.elkan import Elkan
from kmeans_dask.numerics.strategies.exhaustive import Exhaustive
from kmeans_dask.numerics.strategies.hamerly import Hamerly
from kmeans_dask.numerics.strategies.lanes import Lanes
from kmeans_dask.numerics.strategies.yinyang import Yinyang
from kmeans_dask.numerics.sums import NO_SUMS, Sums
from kmeans_dask.numerics.vectors import LANES


class _Rows(Protocol):
    @property
    def rows(self) -> Array: ...
    @property
    def weights(self) -> Array: ...


C = TypeVar("C", bound=_Rows)


#: Vector operations per 16 rows, up to which `Lanes` beats a search with bounds, and one without.
_LANES_WORK = {True: 600, False: 2000}


def strategy_for(layout: Layout, bounded: bool) -> type[Strategy]:
    """The fastest strategy. `bounded` says whether bounds could be kept for a later call."""
    k, d = np.count_nonzero(layout.members >= 0), len(layout.origin)
    if not layout.pairs and k * (d + 6) + 3 * LANES * d <= _LANES_WORK[bounded]:
        return Lanes
    if not bounded:
        return Elkan if layout.distant_groups else Exhaustive
    return Hamerly if layout.n_groups == 1 else Yinyang


def nearest(rows: Array, book: Codebook) -> Array:
    """Each row's nearest centre."""
    search = strategy_for(book.layout, bounded=False)(len(rows), book.packed)
    batch = new_batch(book.packed)
    search.assign(book, batch, frozen(rows), UNWEIGHTED, UNWEIGHTED, NO_SUMS)
    return search.labels


class Tally:
    """Its results are those of a new tally, whatever centres it has seen before."""

    def __init__(
        self, book: Codebook, splitters: Array, strategy: type[Strategy], keep: bool
    ) -> None:
        self.sums = Sums.zeros(len(book.centres), splitters)
        self._strategy, self._keep, self._centres = strategy, keep, book.centres
        self._searches: list[Strategy] = []
        self._batch = new_batch(book.packed)

    @property
    def scans(self) -> int:
        """The pairs of a row and a group that kept bounds did not spare in the last update."""
        return int(self._batch.scans[0]) if self._keep else 0

    def update(self, book: Codebook, chunks: Iterable[C]) -> Iterator[tuple[C, Array]]:
        """Take the same chunks at every call, and yield each with its labels.

        Without `keep`, a tally holds nothing per row, and serves for one call.
        """
        drift, self._centres = book.drift_from(self._centres), book.centres
        self._batch.scans[0] = 0
        for place, chunk in enumerate(chunks):
            rows, weights = chunk.rows, chunk.weights
            if place < len(self._searches):
                search = self._searches[place]
            else:
                search = self._strategy(len(rows), book.packed)
                if self._keep:
                    self._searches.append(search)
            search.assign(book, self._batch, rows, weights, drift, self.sums)
            yield chunk, search.labels


def weight_by_label(labels: Array, weights: Array, n_clusters: int) -> Array:
    return np.bincount(labels, weights if len(weights) else None, n_clusters).astype(float)
