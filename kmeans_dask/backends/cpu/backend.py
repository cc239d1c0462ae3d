"""The CPU backend for dense rows, with its centre indexes. `backends.interface` defines them."""

import functools

import numpy as np

from kmeans_dask.backends.cpu import codebook, distances, neighbours, rows, strategies, sums, tiles
from kmeans_dask.backends.cpu.batch import new_batch
from kmeans_dask.backends.cpu.codebook import CodebookLayout
from kmeans_dask.backends.cpu.compiler import cache_of, compiled
from kmeans_dask.backends.cpu.filters import float32_filter
from kmeans_dask.backends.cpu.rows import as_rows
from kmeans_dask.backends.cpu.simd import LANES
from kmeans_dask.backends.cpu.strategies import ELKAN, Plan, RowBounds, choose_strategy, label_rows
from kmeans_dask.backends.interface import Backend, CentreIndex, ClusterAccumulator
from kmeans_dask.backends.reference import transport
from kmeans_dask.backends.reference.arrays import UNWEIGHTED, Array, frozen
from kmeans_dask.backends.reference.distances import Norm
from kmeans_dask.backends.reference.sums import ClusterSums

#: With fewer rows × centres × features, choosing a filter takes longer than any filter would.
_WORTH_CHOOSING = 2**23
#: Regrouping loosens the bounds for one iteration, so the wait for the next time doubles.
_REGROUPING_ITERATIONS = [3 * 2**n for n in range(8)]
#: Passed in place of the cluster sums when only labels are wanted.
_NO_SUMS = ClusterSums.zeros(0, np.empty((0, 0)))


def _packed_row_bytes(n_words: int) -> int:
    """Return the size of one row that is packed for a filter with `n_words` words."""
    return 4 * (tiles.WORDS + n_words)


class DirectIndex(CentreIndex):
    """An index that computes every row-to-centre cost in float64, as Manhattan distance needs."""

    @functools.cached_property
    def _panels(self) -> Array:
        return distances.as_panels(self.centres)

    def __getstate__(self) -> dict[str, object]:
        """Leave out the cached properties, which each process computes from the centres."""
        return {name: value for name, value in vars(self).items() if not hasattr(type(self), name)}

    def costs(self, rows: Array) -> Array:
        return distances.all_sums(rows, self._panels, len(self.centres), distances.TERMS[self.norm])

    def least_of(self, costs: Array, count: int) -> Array:
        if count > 2:
            return super().least_of(costs, count)
        indices = np.empty((len(costs), 2), np.int32)
        _two_smallest(frozen(costs), indices)
        return indices[:, :count]


@compiled
def _two_smallest(costs: Array, indices: Array) -> None:
    """Write the columns of the two smallest values in each row of `costs` to `indices`."""
    for i in range(len(costs)):
        nearest = runner_up = 0
        first = second = np.inf
        for centre in range(costs.shape[1]):
            cost = costs[i, centre]
            runner_up = nearest if cost < first else centre if cost < second else runner_up
            nearest = centre if cost < first else nearest
            first, second = min(first, cost), min(second, max(first, cost))
        indices[i, 0], indices[i, 1] = nearest, runner_up


class FilteredIndex(DirectIndex):
    """An index for squared distances, in which a filter rejects most centres cheaply.

    Its accumulators may keep `bytes_per_row` of memory for each row between iterations.
    """

    def __init__(
        self, backend: Backend, centres: Array, layout: CodebookLayout, bytes_per_row: int = 0
    ) -> None:
        super().__init__(backend, centres, "squared")
        self.layout, self._bytes_per_row = layout, bytes_per_row
        self._iteration = 0  #: How many calls of `moved_to` led to this index.
        self._rows_labelled = 0

    @functools.cached_property
    def book(self) -> tiles.Codebook:
        return codebook.pack_codebook(self.centres, self.layout)

    @functools.cached_property
    def _centre_gaps(self) -> Plan:
        """Elkan's plan. Its table bounds from below the distance from each centre to each group.

        A centre's distance to itself is left out. The table is found by labelling the centres as if
        they were rows.
        """
        state = self._label(self.centres, strategies.YINYANG, UNWEIGHTED, _NO_SUMS)
        by_group = state.group_bounds.swapaxes(0, 1).reshape(self.layout.n_groups, -1)
        # The bounds leave out the row's label. For a copy of an earlier centre, that label is the
        # earlier centre, which may lie in another group.
        copies = np.flatnonzero(state.labels != np.arange(len(self.centres)))
        by_group[:, copies] = 0
        return Plan(ELKAN, self.book, table=np.ascontiguousarray(by_group))

    def _label(self, rows: Array, strategy: int, weights: Array, sums: ClusterSums) -> RowBounds:
        """Return the rows' labels and distance bounds, without using bounds from an earlier call.

        `strategy` is one of the constants in `strategies`, such as `HAMERLY`. Unless `sums` is
        empty, each row is added to its cluster's sum in place, with its entry of `weights`.
        """
        self._rows_labelled += len(rows)
        if strategy == ELKAN and self._rows_labelled < len(self.centres):
            strategy = strategies.EXHAUSTIVE  # Elkan's table costs as much as labelling k rows.
        plan = self._centre_gaps if strategy == ELKAN else strategies.new_plan(strategy, self.book)
        state = strategies.new_row_bounds(plan, len(rows))
        label_rows(plan, new_batch(self.book, len(rows)), as_rows(rows), weights, state, sums)
        return state

    def nearest(self, rows: Array) -> Array:
        return self.assign(rows, UNWEIGHTED, _NO_SUMS)

    def assign(self, rows: Array, weights: Array, sums: ClusterSums) -> Array:
        """Label the rows, and add each to its cluster's sum while it is still in the CPU cache."""
        return self._label(rows, choose_strategy(self.layout, bounded=False), weights, sums).labels

    def nearest_few(self, rows: Array, count: int) -> tuple[Array, Array]:
        return neighbours.nearest_few(rows, self.book, count)

    def moved_to(self, centres: Array) -> "FilteredIndex":
        moved = FilteredIndex(self.backend, centres, self.layout, self._bytes_per_row)
        moved._iteration = self._iteration + 1
        if moved._iteration in _REGROUPING_ITERATIONS:
            moved.layout = codebook.regrouped(self.layout, centres, self.centres)
        return moved

    def accumulator(self, splitters: Array, keep: bool) -> ClusterAccumulator:
        if not keep:
            return super().accumulator(splitters, keep)
        strategy = choose_strategy(self.layout, bounded=True)
        return BoundedAccumulator(self, splitters, strategy, self._packed_bytes(strategy) > 0)

    def accumulator_bytes(self, n_rows: int) -> int:
        strategy, n_groups = choose_strategy(self.layout, bounded=True), self.layout.n_groups
        return n_rows * (strategies.bound_bytes(strategy, n_groups) + self._packed_bytes(strategy))

    def _packed_bytes(self, strategy: int) -> int:
        """Return the size of a row in the filter's format, or 0 if such rows are not kept.

        They are kept between iterations if the filter is not the float32 one, and if they take at
        most half of the memory per row that the labels and the bounds of `strategy` leave.
        """
        n_bytes = _packed_row_bytes(self.layout.filter.words)
        spare = self._bytes_per_row - strategies.bound_bytes(strategy, self.layout.n_groups)
        return n_bytes if self.layout.filter.kind != tiles.FLOAT32 and 2 * n_bytes <= spare else 0


class BoundedAccumulator(ClusterAccumulator):
    """An accumulator of cluster sums that keeps labels and distance bounds between iterations.

    It updates the sums only for rows that change cluster. `strategy` is one of the constants in
    `strategies`. With `keeps_rows`, it also keeps the rows in the filter's format.
    """

    index: FilteredIndex

    def __init__(
        self, index: FilteredIndex, splitters: Array, strategy: int, keeps_rows: bool
    ) -> None:
        super().__init__(index, splitters)
        self._plan = strategies.new_plan(strategy, index.book)
        self._batch, self._keeps_rows = new_batch(index.book), keeps_rows

    def can_follow(self, index: CentreIndex) -> bool:
        return isinstance(index, FilteredIndex) and index.layout.token == self.index.layout.token

    def restart(self, index: CentreIndex) -> None:
        assert isinstance(index, FilteredIndex)
        drift = codebook.centre_drift(index.book, self.index.centres)
        self._plan = strategies.new_plan(self._plan.strategy, index.book, drift)
        if not np.array_equal(index.layout.ids, self.index.layout.ids):
            for state in self._by_chunk:  # Only a row's least bound holds for every new group.
                state.group_bounds[:] = state.group_bounds.min(1, keepdims=True, initial=np.inf)
        self.index, self._next_chunk = index, 0

    def assign(self, rows: Array, weights: Array) -> Array:
        if self._next_chunk == len(self._by_chunk):
            new = strategies.new_row_bounds(self._plan, len(rows), self._keeps_rows)
            self._by_chunk.append(new)
        state = self._by_chunk[self._next_chunk]
        self._next_chunk += 1
        label_rows(self._plan, self._batch, as_rows(rows), weights, state, self.sums)
        return state.labels


#: With fewer pairs of rows × features, packing the rows takes longer than computing every cost.
_WORTH_FILTERING = 2**19


class CpuBackend(Backend):
    """The default backend. `Backend` documents each method, and defines its result.

    A function in `distances`, `rows` or `sums` overrides the static method of its name.
    """

    solve_flow = staticmethod(compiled(transport.solve_flow, transport.CALLEES))
    relabel = staticmethod(neighbours.relabel)
    inverted_lists = staticmethod(neighbours.PackedInvertedLists)

    def centre_index(
        self, centres: Array, norm: Norm = "squared", **hints: int | None
    ) -> CentreIndex:
        if norm == "absolute":
            return DirectIndex(self, centres, norm)
        centres = frozen(centres, np.float64)
        bytes_per_row, n_rows = hints.get("bytes_per_row"), hints.get("n_rows")
        is_small = n_rows is not None and n_rows * centres.size < _WORTH_CHOOSING
        most_groups = 1 if is_small else None  # A small search does not repay forming groups.
        if bytes_per_row is not None:
            most_groups = (bytes_per_row - strategies.bound_bytes(strategies.YINYANG, 0)) // 4
        keeps_rows = (bytes_per_row or 0) > 2 * _packed_row_bytes(centres.shape[1] // 4)
        filter_ = float32_filter(centres.shape[1]) if is_small else None
        layout = codebook.plan_layout(centres, most_groups, keeps_rows, filter_)
        return FilteredIndex(self, centres, layout, bytes_per_row or 0)

    def first_within(
        self, rows: Array, others: Array, stops: Array, most_cost: float, norm: Norm = "squared"
    ) -> Array:
        if norm == "absolute" or len(rows) * others.size < _WORTH_FILTERING:
            return super().first_within(rows, others, stops, most_cost, norm)
        return neighbours.first_within(rows, others, stops, most_cost)

    def most_accumulator_bytes_per_row(self, n_clusters: int, n_features: int) -> int:
        n_groups = codebook.usual_groups(n_clusters, n_features)
        bounds = strategies.bound_bytes(strategies.YINYANG, n_groups)
        return bounds + _packed_row_bytes(n_features // 4) * (n_features >= LANES)


for _name, _function in (vars(distances) | vars(rows) | vars(sums)).items():
    if isinstance(vars(Backend).get(_name), staticmethod):
        setattr(CpuBackend, _name, staticmethod(_function))


def compile_search() -> None:
    """Compile the nearest-centre search, which nearly every fit and prediction needs."""
    CpuBackend().centre_index(np.eye(2), n_rows=2).nearest(np.eye(2))


#: The disk cache of the nearest-centre search, or None if no folder is writable.
SEARCH_CACHE = cache_of(label_rows)
