"""The search for squared distances: it picks a strategy, and keeps its bounds in a tally."""

import numpy as np

from kmeans_dask.devices.cpu.batch import new_batch
from kmeans_dask.devices.cpu.cluster_sums import NO_SUMS
from kmeans_dask.devices.cpu.codebook import Codebook
from kmeans_dask.devices.cpu.layout import Layout, plan_layout, regrouped
from kmeans_dask.devices.cpu.neighbours import nearest_few
from kmeans_dask.devices.cpu.strategies.base import Strategy
from kmeans_dask.devices.cpu.strategies.elkan import Elkan
from kmeans_dask.devices.cpu.strategies.exhaustive import Exhaustive
from kmeans_dask.devices.cpu.strategies.hamerly import Hamerly
from kmeans_dask.devices.cpu.strategies.lanes import Lanes
from kmeans_dask.devices.cpu.strategies.yinyang import Yinyang
from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.devices.interface import Device, Search, Tally
from kmeans_dask.exact.arrays import UNWEIGHTED, Array, frozen

#: Vector operations per 16 rows, up to which `Lanes` was measured to beat a search with bounds,
#: and one without.
_LANES_WORK_WITH_BOUNDS, _LANES_WORK_WITHOUT = 600, 2000
#: Nearly every centre moves in the first iteration, so it says nothing about which stand still.
_FIRST_REGROUPING = 2


def strategy_for(layout: Layout, bounded: bool) -> type[Strategy]:
    """The fastest strategy. `bounded` says whether bounds could be kept for a later call."""
    k, d = np.count_nonzero(layout.members >= 0), len(layout.origin)
    # Each centre takes d products and six comparisons. Transposing the rows takes the rest.
    lanes_work = k * (d + 6) + 3 * LANES * d
    most_work = _LANES_WORK_WITH_BOUNDS if bounded else _LANES_WORK_WITHOUT
    if not layout.pairs and lanes_work <= most_work:
        return Lanes
    if not bounded:
        return Elkan if layout.distant_groups else Exhaustive
    return Hamerly if layout.n_groups == 1 else Yinyang


class FilteredSearch(Search):
    def __init__(
        self,
        device: Device,
        book: Codebook,
        iteration: int = 0,
        regroup_at: int = _FIRST_REGROUPING,
    ) -> None:
        super().__init__(device, book.centres, "squared")
        self.book = book
        self.centres = book.centres  # One array, so that it is pickled once.
        self._iteration = iteration
        self._regroup_at = regroup_at

    @classmethod
    def planned(
        cls, device: Device, centres: Array, bytes_per_row: int | None, for_neighbours: bool
    ) -> "FilteredSearch":
        centres = frozen(centres, np.float64)
        most_groups = None if bytes_per_row is None else Yinyang.most_groups(bytes_per_row)
        layout = plan_layout(centres, most_groups, small_groups=for_neighbours)
        return cls(device, Codebook(centres, layout))

    def nearest(self, rows: Array) -> Array:
        book = self.book
        strategy = strategy_for(book.layout, bounded=False)(len(rows), book.packed)
        strategy.assign(book, new_batch(book.packed), frozen(rows), UNWEIGHTED, UNWEIGHTED, NO_SUMS)
        return strategy.labels

    def nearest_few(self, rows: Array, count: int) -> tuple[Array, Array]:
        return nearest_few(rows, self.book, count)

    def margins(self, rows: Array) -> tuple[Array, Array]:
        book, still = self.book, np.zeros(len(self.centres), np.float32)
        fresh = Hamerly(len(rows), book.packed)
        fresh.assign(book, new_batch(book.packed), frozen(rows), UNWEIGHTED, still, NO_SUMS)
        return fresh.labels, fresh.gaps / np.float64(book.layout.scale)

    def moved_to(self, centres: Array, work_per_row: float | None = None) -> "FilteredSearch":
        layout, regroup_at = self.book.layout, self._regroup_at
        iteration = self._iteration + (work_per_row is not None)
        if work_per_row is not None and iteration >= regroup_at:
            moved = (centres != self.centres).any(axis=1)
            layout = regrouped(layout, moved, work_per_row / layout.n_groups)
        if layout is not self.book.layout:
            # A new layout costs a pass without bounds, so the wait for the next one doubles.
            regroup_at = 2 * iteration + 1
        return FilteredSearch(self.device, Codebook(centres, layout), iteration, regroup_at)

    def tally(self, splitters: Array, keep: bool) -> Tally:
        return BoundedTally(self, splitters, strategy_for(self.book.layout, keep), keep)

    def tally_bytes(self, n_rows: int) -> int:
        layout = self.book.layout
        return n_rows * strategy_for(layout, bounded=True).row_bytes(layout)


class BoundedTally(Tally):
    """It moves only the rows that change cluster. Without `keep`, it serves for one iteration."""

    search: FilteredSearch

    def __init__(
        self, search: FilteredSearch, splitters: Array, strategy: type[Strategy], keep: bool
    ) -> None:
        super().__init__(search, splitters)
        self._strategy = strategy
        self._keep = keep
        self._by_chunk: list[Strategy] = []
        self._next_chunk = 0
        self._drift = np.zeros(len(search.centres), np.float32)
        self._batch = new_batch(search.book.packed)

    def can_follow(self, search: Search) -> bool:
        ours = self.search.book.layout.token
        return (
            self._keep and isinstance(search, FilteredSearch) and search.book.layout.token == ours
        )

    def restart(self, search: Search) -> None:
        assert isinstance(search, FilteredSearch)
        self._drift = search.book.drift_from(self.search.centres)
        self.search = search
        self._next_chunk = 0
        self._batch.scans[0] = 0

    def assign(self, rows: Array, weights: Array) -> Array:
        book = self.search.book
        if self._next_chunk < len(self._by_chunk):
            strategy = self._by_chunk[self._next_chunk]
        else:
            strategy = self._strategy(len(rows), book.packed)
        strategy.assign(book, self._batch, rows, weights, self._drift, self.sums)
        if self._keep:
            self._by_chunk[self._next_chunk : self._next_chunk + 1] = [strategy]
            self._next_chunk += 1
            # The pairs of a row and a group that the bounds did not spare.
            self.work = int(self._batch.scans[0])
        return strategy.labels
