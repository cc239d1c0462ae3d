"""The search for squared distances: it picks a strategy, and keeps its bounds in a tally."""

from typing import Any

import numpy as np

from kmeans_dask.devices.cpu.batch import new_batch
from kmeans_dask.devices.cpu.cluster_sums import NO_SUMS
from kmeans_dask.devices.cpu.codebook import Codebook
from kmeans_dask.devices.cpu.direct import DirectSearch
from kmeans_dask.devices.cpu.filters.float32 import Float32
from kmeans_dask.devices.cpu.layout import Layout, plan_layout, regrouped
from kmeans_dask.devices.cpu.neighbours import nearest_few
from kmeans_dask.devices.cpu.packed import FLOAT32, WORDS
from kmeans_dask.devices.cpu.rows import as_rows
from kmeans_dask.devices.cpu.strategies.base import Hints, Kept, Strategy
from kmeans_dask.devices.cpu.strategies.dispatch import label_rows
from kmeans_dask.devices.cpu.strategies.elkan import Elkan
from kmeans_dask.devices.cpu.strategies.hamerly import Exhaustive, Hamerly
from kmeans_dask.devices.cpu.strategies.lanes import Lanes
from kmeans_dask.devices.cpu.strategies.yinyang import Yinyang
from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.devices.interface import Device, Search, Tally
from kmeans_dask.exact.arrays import UNWEIGHTED, Array, frozen

#: Vector operations per 16 rows, up to which `Lanes` was measured to beat a search with bounds,
#: and one without.
_LANES_WORK_WITH_BOUNDS, _LANES_WORK_WITHOUT = 600, 2000
#: `Lanes` filters a row in doubt twice, and keeps no bound that would spare it the next time.
_LANES_MOST_DOUBT = 0.1
#: Rows × centres × features, below which choosing a filter takes longer than any filter would.
_WORTH_CHOOSING = 2**23
#: Nearly every centre moves in the first iteration, so it says nothing about which stand still.
_FIRST_REGROUPING = 2


def strategy_for(layout: Layout, bounded: bool) -> type[Strategy]:
    """The fastest strategy. `bounded` says whether bounds could be kept for a later call."""
    k, d = np.count_nonzero(layout.members >= 0), len(layout.origin)
    # Each centre takes d products and six comparisons. Transposing the rows takes the rest.
    lanes_work = k * (d + 6) + 3 * LANES * d
    most_work = _LANES_WORK_WITH_BOUNDS if bounded else _LANES_WORK_WITHOUT
    suits_lanes = layout.filter.code == FLOAT32 and layout.doubtful_share < _LANES_MOST_DOUBT
    if suits_lanes and lanes_work <= most_work:
        return Lanes
    if not bounded:
        return Elkan if len(layout.guides) else Exhaustive
    return Hamerly if layout.n_groups == 1 else Yinyang


def packed_row_bytes(n_words: int) -> int:
    return 4 * (WORDS + n_words)


class FilteredSearch(DirectSearch):
    def __init__(
        self,
        device: Device,
        book: Codebook,
        bytes_per_row: int = 0,
        iteration: int = 0,
        regroup_at: int = _FIRST_REGROUPING,
    ) -> None:
        super().__init__(device, book.centres, "squared")
        self.book = book
        self.centres = book.centres  # One array, so that it is pickled once.
        self._bytes_per_row = bytes_per_row
        self._iteration = iteration
        self._regroup_at = regroup_at
        self._rows_met = 0
        self._gaps: Hints | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_gaps": None}

    @classmethod
    def planned(
        cls, device: Device, centres: Array, bytes_per_row: int | None, n_rows: int | None
    ) -> "FilteredSearch":
        centres = frozen(centres, np.float64)
        most_groups = None if bytes_per_row is None else Yinyang.most_groups(bytes_per_row)
        keeps_rows = (bytes_per_row or 0) > 2 * packed_row_bytes(centres.shape[1] // 4)
        is_small = n_rows is not None and n_rows * centres.size < _WORTH_CHOOSING
        filter_ = Float32(centres.shape[1]) if is_small else None
        if is_small and bytes_per_row is None:  # Nor would ruling out groups repay forming them.
            most_groups = 1
        layout = plan_layout(centres, most_groups, keeps_rows, filter_)
        return cls(device, Codebook(centres, layout), bytes_per_row or 0)

    def nearest(self, rows: Array) -> Array:
        return self.label_once(rows, strategy_for(self.book.layout, bounded=False)).labels

    def label_once(
        self,
        rows: Array,
        strategy: type[Strategy],
        weights: Array = UNWEIGHTED,
        sums: Any = NO_SUMS,
    ) -> Kept:
        """A search that builds on none before it."""
        book = self.book.packed
        self._rows_met += len(rows)
        if strategy is not Elkan:
            hints = strategy.hints(book, np.zeros(len(self.centres), np.float32))
        elif self._rows_met < len(self.centres):  # Finding the gaps costs as much as k rows.
            strategy, hints = Exhaustive, Hints()
        else:
            hints = self._gaps = self._gaps or self._find_gaps()
        kept, batch = strategy.kept(len(rows), self.book.layout, False), new_batch(book, len(rows))
        label_rows(strategy.code, book, batch, as_rows(rows), weights, kept, hints, sums)
        return kept

    def _find_gaps(self) -> Hints:
        """A centre's gaps from the groups are the bounds that it would have as a row."""
        kept = self.label_once(self.centres, Yinyang)
        by_group = kept.group_bounds.swapaxes(0, 1).reshape(self.book.layout.n_groups, -1)
        # A bound leaves out the row's label, which for a twin lies in another group.
        twins = np.flatnonzero(kept.labels != np.arange(len(self.centres)))
        by_group[:, twins] = 0
        return Hints(table=np.ascontiguousarray(by_group))

    def nearest_few(self, rows: Array, count: int) -> tuple[Array, Array]:
        return nearest_few(rows, self.book.packed, count)

    def margins(self, rows: Array) -> tuple[Array, Array]:
        kept = self.label_once(rows, Hamerly)
        return kept.labels, kept.bounds / np.float64(self.book.layout.scale)

    def moved_to(self, centres: Array, work_per_row: float | None = None) -> "FilteredSearch":
        layout, regroup_at = self.book.layout, self._regroup_at
        iteration = self._iteration + (work_per_row is not None)
        if work_per_row is not None and iteration >= regroup_at:
            layout = regrouped(layout, centres, self.centres, work_per_row / layout.n_groups)
        if layout is not self.book.layout:
            # A new layout costs a pass without bounds, so the wait for the next one doubles.
            regroup_at = 2 * iteration + 1
        book = Codebook(centres, layout)
        return FilteredSearch(self.device, book, self._bytes_per_row, iteration, regroup_at)

    def tally(self, splitters: Array, keep: bool) -> Tally:
        strategy = strategy_for(self.book.layout, keep)
        if not keep:
            return _FreshTally(self, splitters, strategy)
        return BoundedTally(self, splitters, strategy, self._packed_bytes(strategy) > 0)

    def tally_bytes(self, n_rows: int) -> int:
        strategy = strategy_for(self.book.layout, bounded=True)
        return n_rows * (strategy.row_bytes(self.book.layout) + self._packed_bytes(strategy))

    def _packed_bytes(self, strategy: type[Strategy]) -> int:
        """Rows are kept packed if that shrinks them, and they take at most half the spare room."""
        layout = self.book.layout
        n_bytes = packed_row_bytes(layout.filter.words)
        spare = self._bytes_per_row - strategy.row_bytes(layout)
        is_kept = strategy.can_keep_rows and layout.filter.code != FLOAT32 and 2 * n_bytes <= spare
        return n_bytes if is_kept else 0


class _FreshTally(Tally):
    search: FilteredSearch

    def __init__(self, search: FilteredSearch, splitters: Array, strategy: type[Strategy]) -> None:
        super().__init__(search, splitters)
        self._strategy = strategy

    def can_follow(self, search: Search) -> bool:
        return False

    def assign(self, rows: Array, weights: Array) -> Array:
        return self.search.label_once(rows, self._strategy, weights, self.sums).labels


class BoundedTally(Tally):
    """It moves only the rows that change cluster."""

    search: FilteredSearch

    def __init__(
        self, search: FilteredSearch, splitters: Array, strategy: type[Strategy], keeps_rows: bool
    ) -> None:
        super().__init__(search, splitters)
        self._strategy = strategy
        self._keeps_rows = keeps_rows
        self._by_chunk: list[Kept] = []
        self._next_chunk = 0
        self._batch = new_batch(search.book.packed)
        self._hints = strategy.hints(search.book.packed, np.zeros(len(search.centres), np.float32))

    def can_follow(self, search: Search) -> bool:
        ours = self.search.book.layout.token
        return isinstance(search, FilteredSearch) and search.book.layout.token == ours

    def restart(self, search: Search) -> None:
        assert isinstance(search, FilteredSearch)
        drift = search.book.drift_from(self.search.centres)
        self._hints = self._strategy.hints(search.book.packed, drift)
        if not np.array_equal(search.book.layout.members, self.search.book.layout.members):
            for kept in self._by_chunk:
                kept.group_bounds.fill(0)
        self.search = search
        self._next_chunk = 0
        self._batch.scans[0] = 0

    def assign(self, rows: Array, weights: Array) -> Array:
        book, strategy = self.search.book, self._strategy
        if self._next_chunk == len(self._by_chunk):
            self._by_chunk.append(strategy.kept(len(rows), book.layout, self._keeps_rows))
        kept, batch = self._by_chunk[self._next_chunk], self._batch
        self._next_chunk += 1
        label_rows(
            strategy.code, book.packed, batch, as_rows(rows), weights, kept, self._hints, self.sums
        )
        # The pairs of a row and a group that the bounds did not spare.
        self.work = int(batch.scans[0])
        return kept.labels
