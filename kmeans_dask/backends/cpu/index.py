"""The search for squared distances: it picks a strategy, and keeps its bounds in a tally.

A small sample in the lanes, where every distance costs less than preparing a filter.
"""

from typing import Any

import numpy as np

from kmeans_dask.backends.cpu.batch import new_batch
from kmeans_dask.backends.cpu.codebook import Codebook, Layout, plan_layout, regrouped
from kmeans_dask.backends.cpu.compiler import compiled
from kmeans_dask.backends.cpu.distances import ABREAST, DirectIndex, as_panels, squared_tile
from kmeans_dask.backends.cpu.filters import Float32
from kmeans_dask.backends.cpu.neighbours import nearest_few
from kmeans_dask.backends.cpu.rows import FLOAT32, WORDS, Rows, as_rows
from kmeans_dask.backends.cpu.simd import LANES
from kmeans_dask.backends.cpu.strategies import (
    Elkan,
    Exhaustive,
    Hamerly,
    Hints,
    Kept,
    Lanes,
    Strategy,
    Yinyang,
    label_rows,
)
from kmeans_dask.backends.cpu.sums import NO_SUMS, divide, move_row
from kmeans_dask.backends.interface import Backend, CentreIndex, ClusterAccumulator, SmallSample
from kmeans_dask.backends.reference.arrays import UNWEIGHTED, Array, frozen
from kmeans_dask.backends.reference.sums import ClusterSums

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


class FilteredIndex(DirectIndex):
    def __init__(
        self,
        backend: Backend,
        book: Codebook,
        bytes_per_row: int = 0,
        iteration: int = 0,
        regroup_at: int = _FIRST_REGROUPING,
    ) -> None:
        super().__init__(backend, book.centres, "squared")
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
        cls, backend: Backend, centres: Array, bytes_per_row: int | None, n_rows: int | None
    ) -> "FilteredIndex":
        centres = frozen(centres, np.float64)
        most_groups = None if bytes_per_row is None else Yinyang.most_groups(bytes_per_row)
        keeps_rows = (bytes_per_row or 0) > 2 * packed_row_bytes(centres.shape[1] // 4)
        is_small = n_rows is not None and n_rows * centres.size < _WORTH_CHOOSING
        filter_ = Float32(centres.shape[1]) if is_small else None
        if is_small and bytes_per_row is None:  # Nor would ruling out groups repay forming them.
            most_groups = 1
        layout = plan_layout(centres, most_groups, keeps_rows, filter_)
        return cls(backend, Codebook(centres, layout), bytes_per_row or 0)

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

    def moved_to(self, centres: Array, work_per_row: float | None = None) -> "FilteredIndex":
        layout, regroup_at = self.book.layout, self._regroup_at
        iteration = self._iteration + (work_per_row is not None)
        if work_per_row is not None and iteration >= regroup_at:
            layout = regrouped(layout, centres, self.centres, work_per_row / layout.n_groups)
        if layout is not self.book.layout:
            # A new layout costs a pass without bounds, so the wait for the next one doubles.
            regroup_at = 2 * iteration + 1
        book = Codebook(centres, layout)
        return FilteredIndex(self.backend, book, self._bytes_per_row, iteration, regroup_at)

    def accumulator(self, splitters: Array, keep: bool) -> ClusterAccumulator:
        strategy = strategy_for(self.book.layout, keep)
        if not keep:
            return _UnboundedAccumulator(self, splitters, strategy)
        return BoundedAccumulator(self, splitters, strategy, self._packed_bytes(strategy) > 0)

    def accumulator_bytes(self, n_rows: int) -> int:
        strategy = strategy_for(self.book.layout, bounded=True)
        return n_rows * (strategy.row_bytes(self.book.layout) + self._packed_bytes(strategy))

    def _packed_bytes(self, strategy: type[Strategy]) -> int:
        """Rows are kept packed if that shrinks them, and they take at most half the spare room."""
        layout = self.book.layout
        n_bytes = packed_row_bytes(layout.filter.words)
        spare = self._bytes_per_row - strategy.row_bytes(layout)
        is_kept = strategy.can_keep_rows and layout.filter.code != FLOAT32 and 2 * n_bytes <= spare
        return n_bytes if is_kept else 0


class _UnboundedAccumulator(ClusterAccumulator):
    search: FilteredIndex

    def __init__(self, search: FilteredIndex, splitters: Array, strategy: type[Strategy]) -> None:
        super().__init__(search, splitters)
        self._strategy = strategy

    def can_follow(self, search: CentreIndex) -> bool:
        return False

    def assign(self, rows: Array, weights: Array) -> Array:
        return self.search.label_once(rows, self._strategy, weights, self.sums).labels


class BoundedAccumulator(ClusterAccumulator):
    """It moves only the rows that change cluster."""

    search: FilteredIndex

    def __init__(
        self, search: FilteredIndex, splitters: Array, strategy: type[Strategy], keeps_rows: bool
    ) -> None:
        super().__init__(search, splitters)
        self._strategy = strategy
        self._keeps_rows = keeps_rows
        self._by_chunk: list[Kept] = []
        self._next_chunk = 0
        self._batch = new_batch(search.book.packed)
        self._hints = strategy.hints(search.book.packed, np.zeros(len(search.centres), np.float32))

    def can_follow(self, search: CentreIndex) -> bool:
        ours = self.search.book.layout.token
        return isinstance(search, FilteredIndex) and search.book.layout.token == ours

    def restart(self, search: CentreIndex) -> None:
        assert isinstance(search, FilteredIndex)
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


class PanelSample(SmallSample):
    def __init__(self, backend: Backend, rows: Array, weights: Array, splitters: Array) -> None:
        super().__init__(backend, rows, weights, splitters)
        self._rows, self._panels = as_rows(rows), as_panels(rows)
        width = len(self._panels) * LANES
        self._padded = np.empty((0, 0))  #: The centres, and more to fill the last tile.
        self._tile = np.empty((ABREAST, width))
        self._labels, self._least = np.empty(width, np.int32), np.empty((2, width))
        # Sums are exact, so those of one call serve the next, whatever its centres.
        self._summed = np.full(len(rows), -1, np.int32)
        self._sums = ClusterSums.zeros(0, splitters)

    def _search(self, centres: Array) -> None:
        if len(self._padded) < len(centres) + ABREAST:
            self._padded = np.zeros((2 * len(centres) + ABREAST, centres.shape[1]))
        self._padded[: len(centres)] = centres
        found = self._tile, self._labels, self._least
        _two_least(self._padded, len(centres), self._panels, 1.0, *found)

    def two_least(self, centres: Array) -> tuple[Array, Array]:
        self._search(centres)
        return self._labels[: len(self.rows)].copy(), self._least[:, : len(self.rows)].T.copy()

    def step(self, centres: Array) -> tuple[Array, Array, float]:
        if len(self._sums.counts) != len(centres):
            self._sums = ClusterSums.zeros(len(centres), self.splitters)
            self._summed.fill(-1)
        self._search(centres)
        means, masses = np.empty(centres.shape), np.empty(len(centres))
        state = self._labels, self._least, self._summed
        found = _step(self._rows, self.weights, state, self._sums, self._padded, means, masses)
        return means, masses, found


@compiled
def _two_least(
    centres: Array, k: int, panels: Array, one: float, tile: Array, labels: Array, least: Array
) -> None:
    first, second = least[0], least[1]
    for i in range(len(labels)):
        first[i] = second[i] = np.inf
    for start in range(0, k, ABREAST):
        for p in range(len(panels)):
            squared_tile(centres[start:], 0, panels[p], one, tile, p * LANES)
        for centre in range(start, min(start + ABREAST, k)):
            costs = tile[centre - start]
            for i in range(len(labels)):
                cost, best, runner = costs[i], first[i], second[i]
                labels[i] = centre if cost < best else labels[i]
                first[i] = cost if cost < best else best
                second[i] = best if cost < best else cost if cost < runner else runner


@compiled
def _step(
    rows: Rows,
    weights: Array,
    state: tuple[Array, Array, Array],
    sums: ClusterSums,
    centres: Array,
    means: Array,
    masses: Array,
) -> float:
    (labels, least, summed), inertia = state, 0.0
    for i in range(rows.n_rows):
        weight = weights[i] if len(weights) else 1.0
        inertia += weight * least[0, i]
        if labels[i] != summed[i]:
            move_row(sums, rows, i, weight, summed[i], labels[i])
            summed[i] = labels[i]
    for c in range(len(means)):
        masses[c] = 0
        for limb in range(len(sums.splitters) - 1, -1, -1):
            masses[c] += sums.limbs[c, limb, -1]
    divide(sums.limbs, masses, centres, means)
    for c in range(len(means)):
        shift = 0.0
        for j in range(rows.n_features):
            shift += (means[c, j] - centres[c, j]) * (means[c, j] - centres[c, j])
        inertia -= masses[c] * shift
    return inertia
