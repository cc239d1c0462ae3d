"""Lloyd's algorithm: the `Solver` interface, the loop with its stopping rule, and exact solvers.

Every fit, on all the rows or on a sample, runs `iterate`. `MeanSolver` serves squared distances,
`SparseMeanSolver` does the same for sparse rows, and `MedianSolver` serves absolute distances.
"""

import collections
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kmeans_dask.backends import Array, Backend, CentreIndex
from kmeans_dask.backends.reference.sums import ClusterSums, Histogram, Moments
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import Accumulator, ChunkReduction, Reduction, Workspace
from kmeans_dask.model.assigners import Assigner, Labels, Metric, NearestCentre
from kmeans_dask.model.state import SolverState
from kmeans_dask.solvers import assignment
from kmeans_dask.solvers.assignment import SumClusters, SumCosts, final_assignment
from kmeans_dask.solvers.sampling import FarthestRows, Sample
from kmeans_dask.solvers.statistics import column_statistics, splitters


class SolverStep(NamedTuple):
    """The result of one iteration of a solver."""

    centres: Array
    inertia: float  #: For this iteration's labels, measured from the new means or the old medians.
    has_stalled: bool = False  #: Whether the solver's own test says that it gains too little.
    structure: dict[str, Array] | None = None  #: The new `SolverState.structure`, if it changed.
    relocated: tuple[int, ...] = ()  #: The empty clusters whose centres jumped to far rows.
    lookahead: Array | None = None  #: The new `SolverState.lookahead`.
    inertia_before: float = math.inf  #: The same labels' inertia at the old centres, if known.


#: A run's final state, with the inertia, sizes and labels that it gives.
FinalResult = tuple[SolverState, assignment.FinalAssignment]
#: A function that runs one iteration from a state, such as `Solver.step`.
StepFunction = Callable[[SolverState], SolverStep]


class StoppingRule(NamedTuple):
    """The limits at which a fit stops."""

    max_iter: int
    least_shift: float = 0.0  #: The total squared move of the centres at which a fit stops.
    min_improvement: float = 0.0

    def reason(self, state: SolverState) -> str | None:
        """Return why a fit stops after the state's last iteration, as a key of `STOP_REASONS`.

        Return None if it goes on. Sums are exact, so no centre moves once no label changes.
        """
        *earlier, last = state.history[-2:]
        before = earlier[0].inertia if earlier else state.initial_inertia
        if last.shift <= self.least_shift:
            return "tol" if last.shift else "converged"
        if self.min_improvement and last.inertia > before * (1 - self.min_improvement):
            return "min_improvement"
        return "max_iter" if state.iteration >= self.max_iter else None


def iterate(step: StepFunction, state: SolverState, rule: StoppingRule) -> Iterator[SolverState]:
    """Run `step` until the fit stops, and yield the state after each iteration.

    A fit stops when `rule` says so, or when the step reports that it has stalled, as mini-batch and
    balanced solvers can.
    """
    while not state.finished:
        result = step(state)
        moves = result.centres - state.centres
        state = state.advance(result.centres, result.inertia, float(np.square(moves, moves).sum()))
        if state.iteration == 1:
            state = replace(state, initial_inertia=result.inertia_before)
        finished = result.has_stalled or rule.reason(state) is not None
        structure = result.structure or state.structure
        state = replace(state, finished=finished, structure=structure, lookahead=result.lookahead)
        yield state


def converge(step: StepFunction, centres: Array, rule: StoppingRule) -> SolverState:
    """Run `iterate` from the given centres, and return only its last state."""
    return collections.deque(iterate(step, SolverState(centres, centres), rule), maxlen=1).pop()


#: The fraction of its last move by which a centre looks ahead. From 0.8 to 0.9, the iterations
#: needed are fewest: under half of those without momentum.
_MOMENTUM = 0.85


def with_momentum(step: StepFunction, metric: Metric) -> StepFunction:
    """Return a step that assigns the rows to where the centres are heading, as Nesterov's does.

    Its centres are still the means of their rows. If they have a higher inertia than before, a
    plain step replaces them. The jump of an empty cluster gives no direction to follow.
    """

    def accelerated(state: SolverState) -> SolverStep:
        result = None if state.lookahead is None else step(replace(state, centres=state.lookahead))
        if result is None or result.inertia > state.history[-1].inertia:
            result = step(state)
        if result.relocated:
            return result
        ahead = result.centres + _MOMENTUM * (result.centres - state.centres)
        return result._replace(lookahead=metric.project(ahead, result.centres))

    return accelerated


@dataclass(eq=False)
class Solver(ABC):
    """One run of a k-means algorithm: `init`, then `step` until `iterate` stops, then `finalize`.

    A resumed fit skips `init` and makes a new solver. So results may depend only on the state that
    is passed in, and whatever a solver keeps between calls may change only its speed.

    Creating a solver should not scan the rows, because the initialisation's scans bring the column
    statistics at no further cost.
    """

    points: Points
    metric: Metric
    #: Whether `step` may stop a fit for gaining too little, by setting `has_stalled`. A resumed fit
    #: needs to know this, because the history does not record such a stop.
    may_stall = False

    def init(self, centres: Array) -> SolverState:
        """Return the state before the first iteration, for the initial centres."""
        return SolverState(centres, centres)

    @abstractmethod
    def step(self, state: SolverState) -> SolverStep:
        """Run one iteration: assign the rows to the state's centres, and return better centres."""

    def finalize(self, state: SolverState) -> FinalResult:
        """Scan the rows, and return the final state with its inertia, sizes and labels."""
        return state, final_assignment(self.points, NearestCentre(state.centres, self.metric))

    def update(self, centres: Array) -> SolverStep:
        """Run one iteration from the given centres, outside any loop."""
        return self.step(SolverState(centres, centres))


def lloyd_solver(points: Points, metric: Metric, first_bounded: int = 0) -> Solver:
    """Return the solver that runs Lloyd's algorithm exactly for these rows and this metric.

    `first_bounded` is passed to `MeanSolver`.
    """
    if points.source.is_sparse:
        return SparseMeanSolver(points, metric, first_bounded=math.inf)
    if metric.norm == "absolute":
        return MedianSolver(points, metric)
    return MeanSolver(points, metric, first_bounded=first_bounded)


# Means

#: The fraction of an iteration's inertia that rounding may take. It leaves eight digits.
_MOST_ROUNDING = 2.0**-27


@dataclass(eq=False, kw_only=True)
class MeanSolver(Solver):
    """Lloyd's algorithm for squared distances, where a cluster's best centre is its mean."""

    #: Whether each empty cluster takes over one of the rows that are farthest from their centres.
    relocates: bool = True
    #: The number of iterations that run before the partitions keep distance bounds.
    first_bounded: float = 0

    def __post_init__(self) -> None:
        self.sizes = np.empty(0, np.int64)  #: The rows in each cluster in the last iteration.
        self._state_key = self.points.executor.new_state_key()
        self._index: CentreIndex | None = None
        #: The key of the distance bounds in the partitions, or None while they keep none.
        self._bounds_key: str | None = None

    @functools.cached_property
    def _moments(self) -> Moments:
        return column_statistics(self.points).weighted

    @functools.cached_property
    def _splitters(self) -> Array:
        return splitters(self.points)

    def step(self, state: SolverState) -> SolverStep:
        if state.iteration >= self.first_bounded and not self._bounds_key:
            self._bounds_key, self._index = self._state_key.hex, None
        points, assigner = self.points, self._assigner(state)
        sums = self._sum_clusters(assigner)
        self.sizes, far, empty = sums.counts, None, np.flatnonzero(sums.weights() == 0)
        if self.relocates and len(empty):  # There may be fewer far rows than empty clusters.
            far = points.run(FarthestRows(assigner, len(empty)))
            sums, empty = sums.copy(), empty[: len(far.rows)]
            labels = assigner.labels(far.rows, points.backend)
            points.backend.move_rows(sums, far.rows, far.weights, labels, empty)
        means = points.backend.means(sums, state.centres)
        centres = self.metric.project(means, state.centres)
        inertia = self._inertia_by_difference(sums.weights(), means, centres)
        if inertia is None:
            inertia = self._inertia_by_scan(assigner, centres, far)
        result = SolverStep(centres, inertia, relocated=tuple(empty) if far else ())
        if state.history or result.relocated:
            return result
        own, costs = np.arange(len(means)), functools.partial(points.backend.own_costs, means)
        with np.errstate(over="ignore", invalid="ignore"):
            gain = (sums.weights() * (costs(state.centres, own) - costs(centres, own))).sum()
        return result._replace(inertia_before=inertia + float(gain) * self.metric.cost_factor)

    def finalize(self, state: SolverState) -> FinalResult:
        return state, final_assignment(self.points, self._assigner(state), self._bounds_key)

    def _assigner(self, state: SolverState) -> Assigner:
        """Return the assigner for the state's centres.

        Its centre index is derived from the last iteration's, so that the partitions' distance
        bounds stay valid.
        """
        points, centres = self.points, state.centres
        if self._index is None:
            spare = int(points.executor.cache_policy(points.transforms).state_bytes_per_row)
            self._index = points.backend.centre_index(
                centres, bytes_per_row=spare if self._bounds_key else None, n_rows=points.n_rows
            )
        else:
            self._index = self._index.moved_to(centres)
        return NearestCentre.of_index(self._index, self.metric)

    def _sum_clusters(self, assigner: Assigner) -> ClusterSums:
        """Scan the rows, and return each cluster's sum."""
        return self.points.run(SumClusters(assigner, self._splitters, self._bounds_key))

    def _inertia_by_difference(self, weights: Array, means: Array, centres: Array) -> float | None:
        """Return the inertia about the new `centres` without a scan, or None if that is unsafe.

        `weights` and `means` are each cluster's total weight and mean. The inertia is the total sum
        of squares less that between the clusters. Rounding could spoil this difference when the
        clusters are tiny compared with the distances between them.
        """
        backend, moments, k = self.points.backend, self._moments, len(means)
        with np.errstate(over="ignore", invalid="ignore"):
            between = backend.own_costs(means, moments.mean[None], np.zeros(k, np.int32))
            if centres is not means:
                between -= backend.own_costs(means, centres, np.arange(k))
            total = moments.squares.sum()
            within = total - (weights * between).sum()
            # Both terms round, and so do the means, in proportion to their distance from zero.
            offset = np.sqrt(moments.weight * np.square(moments.mean).sum())
            rounding = np.finfo(float).eps * (total + np.sqrt(total) * offset)
        if not rounding <= _MOST_ROUNDING * within:
            return None
        return float(within) * self.metric.cost_factor

    def _inertia_by_scan(self, assigner: Assigner, centres: Array, far: Sample | None) -> float:
        """Scan the rows, and return the inertia of the assigner's labels about the new `centres`.

        `far` holds any rows that were moved into empty clusters.
        """
        backend, about = self.points.backend, NearestCentre(centres, self.metric)
        # Where the partitions have kept distance bounds, those give the labels again at no cost.
        key = self._bounds_key
        relabel = [SumClusters(assigner, self._splitters, key)] if key else []
        inertia = self.points.run_together(*relabel, SumCosts(assigner, about))[-1].inertia
        if far is not None:  # Each of these rows is now a centre, and costs nothing.
            costs = about.costs(far.rows, assigner.labels(far.rows, backend), backend)
            inertia += backend.total(-far.weights * costs)
        return float(inertia)


# Labels that are kept between scans


def _reserve_labels(workspace: Workspace, key: str) -> None:
    """If there is room, give the partition a dict under `key` in which to keep its labels.

    It holds an entry for each chunk, under `_place_of` the chunk. An entry is complete by itself,
    so a scan that fails leaves the dict valid.
    """
    if key not in workspace.states and (reservation := workspace.reserve(4 * workspace.n_rows)):
        workspace.states[key] = {"reservation": reservation}


def _place_of(chunk: Chunk) -> tuple[int, int]:
    return chunk.row_range.block, chunk.row_range.start


# Means of sparse rows


class _SumChanges(NamedTuple):
    """How the clusters' sums changed in one iteration."""

    #: By chunk, the rows that changed cluster, their weights, and their labels before and after.
    #: In the first iteration, the labels before are -1.
    moves: list[tuple[Array, Array, Array, Array]]
    summed: ClusterSums | None = None  #: Further moves, added up because that takes less memory.

    def applied_to(self, sums: ClusterSums, backend: Backend) -> ClusterSums:
        """Return `sums` after the changes. `sums` may be changed in place."""
        sums = sums if self.summed is None else sums.plus(self.summed)
        for rows, weights, old_labels, new_labels in self.moves:
            backend.move_rows(sums, rows, weights, old_labels, new_labels)
        return sums


@dataclass(frozen=True, eq=False)
class _FindChanges(ChunkReduction[_SumChanges, _SumChanges]):
    """A reduction that collects the rows whose label differs from that of the last iteration."""

    assigner: Assigner
    previous: Assigner | None  #: It gives the last iteration's labels where those were not kept.
    iteration: int
    splitters: Array
    backend: Backend
    state: str  #: The key under which partitions keep their labels.

    def start(self, workspace: Workspace) -> Accumulator[_SumChanges]:
        _reserve_labels(workspace, self.state)
        return super().start(workspace)

    def compute(self, chunk: Chunk, workspace: Workspace) -> _SumChanges:
        labels = self.assigner.labels(chunk.rows, workspace.backend)
        kept, place = workspace.states.get(self.state, {}), _place_of(chunk)
        iteration, old = kept.get(place, (None, None))
        kept[place] = self.iteration, labels
        if self.previous is None:
            moved = chunk.rows, chunk.weights, np.full(len(labels), -1), labels
        else:
            if iteration != self.iteration - 1:
                old = self.previous.labels(chunk.rows, workspace.backend)
            changed = chunk.select(positions := np.flatnonzero(old != labels))
            moved = changed.rows, changed.weights, old[positions], labels[positions]
        return self.merge(_SumChanges([]), _SumChanges([moved]))  # This adds up many moves.

    def merge(self, a: _SumChanges, b: _SumChanges) -> _SumChanges:
        moves, k = a.moves + b.moves, self.assigner.n_clusters
        if a.summed and b.summed:
            return _SumChanges(moves, a.summed.plus(b.summed))
        both = _SumChanges(moves, a.summed or b.summed)
        if sum(rows.nbytes for rows, *_ in moves) <= k * self.splitters.nbytes:
            return both
        return _SumChanges([], both.applied_to(ClusterSums.zeros(k, self.splitters), self.backend))

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return assignment.centres_memory(self.assigner.n_clusters, workload, len(self.splitters))


class SparseMeanSolver(MeanSolver):
    """Lloyd's algorithm for sparse rows.

    The clusters' sums are dense, and often larger than all the rows. So the solver keeps one copy
    of them from iteration to iteration, and a scan returns only the rows that change cluster.
    """

    _iteration = 0
    _previous: Assigner | None = None
    _sums: ClusterSums | None = None

    def _sum_clusters(self, assigner: Assigner) -> ClusterSums:
        self._iteration += 1
        backend, splitters, key = self.points.backend, self._splitters, self._state_key.hex
        finding = _FindChanges(assigner, self._previous, self._iteration, splitters, backend, key)
        changes = self.points.run(finding)
        sums = self._sums or ClusterSums.zeros(assigner.n_clusters, splitters)
        self._sums = changes.applied_to(sums, backend)
        self._previous = NearestCentre(assigner.centres, self.metric)
        return self._sums


# Medians

#: A histogram of this many cells takes 6 MB. More than 256 bins for a median save few scans.
_CELLS, _FEWEST_BINS, _MOST_BINS = 2**18, 4, 256
#: Bins of equal width suit most data. After this many scans, bins by rank bound the worst case.
_EQUAL_WIDTH_SCANS = 5
#: Weights become integers whose total has this many bits, so that twice the total fits an int64.
_TOTAL_WEIGHT_BITS = 61


def medians_memory(n_clusters: int, workload: Workload) -> MemoryEstimate:
    """Estimate the memory of the histograms with which `MedianSolver` finds medians."""
    cells = max(_CELLS, _FEWEST_BINS * n_clusters * workload.n_features)
    # A histogram has three arrays. Each thread holds one histogram, and three more are the merged
    # one, that of the last scan, and the one being searched.
    n_bytes = 3 * 8 * cells * (workload.threads + 3)
    purpose = f"The medians of {n_clusters:,} clusters"
    return MemoryEstimate(n_bytes, purpose, "ask for fewer clusters")


@dataclass(frozen=True, eq=False)
class _CountValues(Reduction[Histogram, Histogram]):
    """A reduction that makes a weighted histogram for each cluster and feature."""

    assigner: NearestCentre
    state: str  #: The key under which partitions keep their labels for the scans that follow.
    weight_exponent: int  #: Weights are multiplied by 2 to this power, and rounded up to integers.
    bounds: Array  #: By cluster and feature, the lowest and highest value to count.
    n_bins: int = 1
    by_rank: bool = False  #: Whether bins span equally many floating-point numbers, not widths.

    def start(self, workspace: Workspace) -> Accumulator[Histogram]:
        histogram = Histogram.empty((*self.assigner.centres.shape, self.n_bins))
        _reserve_labels(workspace, self.state)

        def add(chunk: Chunk) -> None:
            kept, place = workspace.states.get(self.state, {}), _place_of(chunk)
            if place not in kept:
                kept[place] = Labels(self.assigner).of(chunk, workspace)
            weights = np.ceil(np.ldexp(chunk.weights, self.weight_exponent)).astype(np.int64)
            count_values = workspace.backend.count_values
            count_values(histogram, chunk.rows, weights, kept[place], self.bounds, self.by_rank)

        return Accumulator(add, lambda: histogram)

    def merge(self, a: Histogram, b: Histogram) -> Histogram:
        return a.plus(b)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return medians_memory(self.assigner.n_clusters, workload)


class MedianSolver(Solver):
    """Lloyd's algorithm for absolute distances, where the best centre is each feature's median.

    A scan counts each cluster's values into bins, and the next scan looks only inside the bin that
    holds the median. Bins record their least and greatest value, so a few scans find the exact one.
    """

    def step(self, state: SolverState) -> SolverStep:
        points, assigner = self.points, NearestCentre(state.centres, self.metric)
        state_key = points.executor.new_state_key()
        unbounded = np.tile([-np.inf, np.inf], (*state.centres.shape, 1))
        weights = column_statistics(points).weight_magnitudes
        heaviest = int(np.frexp(weights.largest[0])[1]) if weights else 0
        exponent = _TOTAL_WEIGHT_BITS - points.n_rows.bit_length() - heaviest
        counting = _CountValues(assigner, state_key.hex, exponent, unbounded)
        histogram, costs = points.run_together(counting, SumCosts(assigner))
        medians = self._medians(counting, histogram)
        empty = np.flatnonzero(histogram.bin_weights[:, 0, 0] == 0)
        if len(empty):
            far = points.run(FarthestRows(assigner, len(empty)))
            medians[empty] = state.centres[empty]
            medians[empty[: len(far.rows)]] = far.rows
        return SolverStep(medians, float(costs.inertia))

    def _medians(self, counting: _CountValues, histogram: Histogram) -> Array:
        """Return the exact medians by cluster and feature, scanning with ever narrower bins.

        `histogram` is the result of the reduction `counting`, which covered all the values. An
        empty cluster gets zeros.
        """
        total = histogram.bin_weights.sum(axis=-1)
        medians, pending = np.zeros(total.shape), total > 0
        weight_below = np.zeros_like(total)  # Of the values below the histogram's bounds.
        rows_per_cluster = self.points.n_rows // len(medians)
        n_bins = max(_FEWEST_BINS, min(_MOST_BINS, _CELLS // medians.size, rows_per_cluster // 4))
        for scan in itertools.count():
            running = weight_below[..., None] + histogram.bin_weights.cumsum(axis=-1)
            lower = (2 * running >= total[..., None]).argmax(axis=-1)  # The lower median's bin.
            upper = (2 * running > total[..., None]).argmax(axis=-1)
            weight_below = _in_bins(running, lower) - _in_bins(histogram.bin_weights, lower)
            del running  # Free it before the next scan.
            low, high = _in_bins(histogram.least, lower), _in_bins(histogram.most, lower)
            # With half the weight on each side of a gap, the median is the middle of that gap.
            is_known = (lower != upper) | (low == high)
            with np.errstate(invalid="ignore"):
                middle = (high + _in_bins(histogram.least, upper)) / 2
            medians = np.where(pending & is_known, middle, medians)
            pending &= ~is_known
            if not pending.any():
                break
            bounds = np.stack([np.where(pending, low, np.inf), high], axis=-1)
            by_rank = scan >= _EQUAL_WIDTH_SCANS
            finer = replace(counting, bounds=bounds, n_bins=n_bins, by_rank=by_rank)
            histogram = self.points.run(finer)
        return medians + 0.0  # Whether a zero is negative could depend on the order of the rows.


def _in_bins(values: Array, bins: Array) -> Array:
    """Return, for each cluster and feature, the entry of `values` in the given bin."""
    return np.take_along_axis(values, bins[..., None], -1)[..., 0]
