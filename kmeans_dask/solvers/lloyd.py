"""The interface of one iteration of Lloyd's algorithm.

Lloyd's update for squared distances, where the best centre is the mean.

Lloyd's update for sparse rows.

Their sums are dense, and often larger than all the rows. So one copy is kept from iteration to
iteration, and a pass brings only the rows that change cluster.

Lloyd's update for absolute distances, where the best centre is the median of each feature.

A pass counts each cluster's values into bins, and the next looks only inside the bin that holds
the median. Bins remember their least and greatest value, so a few passes end on the exact one.

Lloyd's algorithm.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.interface import Backend, CentreIndex
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.backends.reference.distances import Norm
from kmeans_dask.backends.reference.sums import ClusterSums, Histogram
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Reservation, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import Accumulator, Reduction, Workspace
from kmeans_dask.model.assigners import Assigner, Labels, Metric, NearestCentre
from kmeans_dask.model.state import SolverState
from kmeans_dask.solvers.assignment import (
    Outcome,
    SumClusters,
    SumCosts,
    centres_memory,
    outcome_of,
)
from kmeans_dask.solvers.sampling import FarthestRows, Sample
from kmeans_dask.solvers.statistics import profile, splitters


class Update(NamedTuple):
    centres: Array
    inertia: float  #: Of the assignment, about the new means or the old medians.


class Updater(ABC):
    """It serves one descent. What it keeps between calls changes only the speed."""

    def __init__(self, view: Points, metric: Metric) -> None:
        self.view = view
        self.metric = metric

    @abstractmethod
    def update(self, centres: Array) -> Update:
        """Assign every row, and find each cluster's best centre."""

    def outcome(self, centres: Array, with_labels: bool = True) -> Outcome:
        return outcome_of(self.view, NearestCentre(centres, self.metric), None, with_labels)


#: The share of an iteration's inertia that rounding may take. It leaves eight digits.
_MOST_ROUNDING = 2.0**-27


class _Relocation(NamedTuple):
    rows: Sample
    homes: Array  #: The clusters that they left.


class MeanUpdater(Updater):
    #: Whether a cluster without rows takes the farthest row.
    relocates = True

    def __init__(self, view: Points, metric: Metric) -> None:
        super().__init__(view, metric)
        self._moments = profile(view).weighted
        self._splitters = splitters(view)
        self._state = view.executor.new_state_key()
        self._search: CentreIndex | None = None
        self._work_per_row: float | None = None
        self.sizes = np.empty(0, np.int64)  #: Of the last update's clusters.

    def assigner_for(self, centres: Array, work_per_row: float | None = None) -> Assigner:
        """Prepared so that the parts can follow it from the one before."""
        view = self.view
        if self._search is None:
            spare = int(view.executor.cache_policy(view.transforms).state_bytes_per_row)
            self._search = view.backend.search(centres, bytes_per_row=spare, n_rows=view.n_rows)
        else:
            self._search = self._search.moved_to(centres, work_per_row)
        return NearestCentre(centres, self.metric, self._search)

    def update(self, centres: Array) -> Update:
        view, assigner = self.view, self.assigner_for(centres, self._work_per_row)
        sums, relocation = self._sums_by(assigner), None
        self.sizes = sums.counts
        if self.relocates and not sums.weights().all():
            sums = sums.copy()
            relocation = self._relocate(sums, assigner)
        means = view.backend.means(sums, centres)
        moved = self.metric.project(means, centres)
        inertia = self._inertia_by_difference(sums.weights(), means, moved)
        if inertia is None:
            inertia = self._inertia_by_reading(assigner, moved, relocation)
        return Update(moved, inertia)

    def _sums_by(self, assigner: Assigner) -> ClusterSums:
        sums, work = self.view.run(SumClusters(assigner, self._splitters, self._state.name))
        self._work_per_row = work / self.view.n_rows
        return sums

    @property
    def _bounds(self) -> str | None:
        """The name of the parts' bounds, if a pass has left any."""
        return None if self._work_per_row is None else self._state.name

    def _relocate(self, sums: ClusterSums, assigner: Assigner) -> _Relocation:
        """Move the farthest rows into the empty clusters of `sums`, in place."""
        backend, empty = self.view.backend, np.flatnonzero(sums.weights() == 0)
        far = self.view.run(FarthestRows(assigner, len(empty))).sample
        homes = assigner.labels(far.rows, backend)
        backend.move_rows(sums, far.rows, far.weights, homes, empty[: len(far.rows)])
        return _Relocation(far, homes)

    def _inertia_by_difference(self, weights: Array, means: Array, centres: Array) -> float | None:
        """The total sum of squares less that between clusters, unless rounding would swamp that."""
        backend, moments, k = self.view.backend, self._moments, len(means)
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

    def _inertia_by_reading(
        self, assigner: Assigner, centres: Array, relocation: _Relocation | None
    ) -> float:
        """For clusters that are tiny beside the gaps between them."""
        view, about = self.view, NearestCentre(centres, self.metric)
        # The parts' bounds give the labels again at no cost, if they have kept any.
        again = [SumClusters(assigner, self._splitters, self._bounds)] if self._bounds else []
        inertia = view.run_together(*again, SumCosts(assigner, about))[-1].inertia
        if relocation:  # Each of those rows is now its cluster's centre, and costs nothing.
            far, homes = relocation
            inertia += view.backend.total(-far.weights * about.costs(far.rows, homes, view.backend))
        return float(inertia)

    def outcome(self, centres: Array, with_labels: bool = True) -> Outcome:
        return outcome_of(self.view, self.assigner_for(centres), self._bounds, with_labels)


class _Moved(NamedTuple):
    rows: Array
    weights: Array
    sources: Array
    targets: Array


class _Changes(NamedTuple):
    moves: list[_Moved]
    folded: ClusterSums | None = None  #: Moves that would have taken more room than their sums.

    def applied_to(self, sums: ClusterSums, backend: Backend) -> ClusterSums:
        """It may change `sums` in place."""
        sums = sums if self.folded is None else sums.plus(self.folded)
        for moved in self.moves:
            backend.move_rows(sums, *moved)
        return sums


class _Kept(NamedTuple):
    turn: int
    labels: list[Array]  #: By chunk.
    reservation: Reservation


@dataclass(frozen=True, eq=False)
class _FindChanges(Reduction[_Changes, _Changes]):
    """A part that has lost the last turn's labels finds them again, by `before`."""

    assigner: Assigner
    before: Assigner | None
    splitters: Array
    backend: Backend
    state: str
    turn: int

    def start(self, workspace: Workspace) -> Accumulator[_Changes]:
        return _Comparing(self, workspace)

    def merge(self, a: _Changes, b: _Changes) -> _Changes:
        moves, k = a.moves + b.moves, self.assigner.n_clusters
        if a.folded and b.folded:
            return _Changes(moves, a.folded.plus(b.folded))
        both = _Changes(moves, a.folded or b.folded)
        if sum(moved.rows.nbytes for moved in moves) <= k * self.splitters.nbytes:
            return both
        return _Changes([], both.applied_to(ClusterSums.zeros(k, self.splitters), self.backend))

    def finish(self, partial: _Changes) -> _Changes:
        return partial

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return centres_memory(self.assigner.n_clusters, load, len(self.splitters))


class _Comparing(Accumulator[_Changes]):
    def __init__(self, reduction: _FindChanges, workspace: Workspace) -> None:
        self._reduction = reduction
        self._workspace = workspace
        kept = workspace.states.pop(reduction.state, None)
        self._earlier = iter(kept.labels if kept and kept.turn == reduction.turn - 1 else ())
        self._reservation = kept.reservation if kept else workspace.reserve(4 * workspace.n_rows)
        self._labels: list[Array] = []
        self._changes = _Changes([])

    def add(self, chunk: Chunk) -> None:
        reduction, backend = self._reduction, self._workspace.backend
        labels = reduction.assigner.labels(chunk.rows, backend)
        if reduction.before is None:
            moved = _Moved(chunk.rows, chunk.weights, np.full(len(labels), -1), labels)
        else:
            if (earlier := next(self._earlier, None)) is None:
                earlier = reduction.before.labels(chunk.rows, backend)
            places = np.flatnonzero(earlier != labels)
            movers = chunk.select(places)
            moved = _Moved(movers.rows, movers.weights, earlier[places], labels[places])
        self._changes = reduction.merge(self._changes, _Changes([moved]))
        if self._reservation:
            self._labels.append(labels)

    def result(self) -> _Changes:
        if self._reservation:
            kept = _Kept(self._reduction.turn, self._labels, self._reservation)
            self._workspace.states[self._reduction.state] = kept
        return self._changes


class SparseMeanUpdater(MeanUpdater):
    def __init__(self, view: Points, metric: Metric) -> None:
        super().__init__(view, metric)
        self._turn = 0
        self._last: tuple[Assigner, ClusterSums] | None = None

    def _sums_by(self, assigner: Assigner) -> ClusterSums:
        backend, self._turn = self.view.backend, self._turn + 1
        before, sums = self._last or (None, ClusterSums.zeros(assigner.n_clusters, self._splitters))
        reduction = _FindChanges(
            assigner, before, self._splitters, backend, self._state.name, self._turn
        )
        sums = self.view.run(reduction).applied_to(sums, backend)
        self._last = NearestCentre(assigner.centres, self.metric), sums
        return sums


#: A histogram of this many cells takes 6 MB. More bins than the most save few passes.
_CELLS, _FEWEST_BINS, _MOST_BINS = 2**18, 4, 256
#: Bins of equal width suit most data. After so many passes, bins by rank bound the worst case.
_EQUAL_WIDTH_PASSES = 5
#: Weights become integers whose total has this many bits, so that twice it fits in an int64.
_MASS_BITS = 61


@dataclass(frozen=True, eq=False)
class _CountValues(Reduction[Histogram, Histogram]):
    assigner: NearestCentre
    state: str  #: Under this name, parts keep the rows' labels for the passes that follow.
    weight_shift: int  #: The power of two by which weights become integers.
    bounds: Array
    n_bins: int = 1
    by_rank: bool = False

    def start(self, workspace: Workspace) -> Accumulator[Histogram]:
        return _Counter(self, workspace)

    def merge(self, a: Histogram, b: Histogram) -> Histogram:
        return a.plus(b)

    def finish(self, partial: Histogram) -> Histogram:
        return partial

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return medians_memory(self.assigner.n_clusters, load)


def medians_memory(n_clusters: int, load: Workload) -> MemoryEstimate:
    cells = max(_CELLS, _FEWEST_BINS * n_clusters * load.n_features)
    # A histogram's three arrays: on each thread, merged, from the last pass, and being searched.
    n_bytes = 3 * 8 * cells * (load.threads + 3)
    return MemoryEstimate(n_bytes, f"The medians of {n_clusters:,} clusters", "ask for fewer")


class _Counter(Accumulator[Histogram]):
    def __init__(self, reduction: _CountValues, workspace: Workspace) -> None:
        self._reduction = reduction
        self._workspace = workspace
        self._histogram = Histogram.empty((*reduction.assigner.centres.shape, reduction.n_bins))
        self._labels, reservation = workspace.states.pop(reduction.state, ([], None))
        self._reservation = reservation or workspace.reserve(4 * workspace.n_rows)
        self._chunk_numbers = itertools.count()

    def add(self, chunk: Chunk) -> None:
        reduction, number = self._reduction, next(self._chunk_numbers)
        if number < len(self._labels):
            labels = self._labels[number]
        else:
            labels = Labels(reduction.assigner).of(chunk, self._workspace)
            self._labels += [labels] if self._reservation else []
        masses = np.ceil(np.ldexp(chunk.weights, reduction.weight_shift)).astype(np.int64)
        self._workspace.backend.count_values(
            self._histogram, chunk.rows, masses, labels, reduction.bounds, reduction.by_rank
        )

    def result(self) -> Histogram:
        self._workspace.states[self._reduction.state] = self._labels, self._reservation
        return self._histogram


class _Middle(NamedTuple):
    """By cluster and feature, what a histogram says about the median."""

    low: Array  #: It is at least this,
    high: Array  #: and at most this unless it `is_known`.
    is_known: Array
    median: Array
    mass_below: Array  #: Of the values under `low`.


def _middle_of(found: Histogram, mass_below: Array, total: Array) -> _Middle:
    def at(values: Array, bins: Array) -> Array:
        return np.take_along_axis(values, bins[..., None], -1)[..., 0]

    running = mass_below[..., None] + found.mass.cumsum(axis=-1)
    lower = (2 * running >= total[..., None]).argmax(axis=-1)
    upper = (2 * running > total[..., None]).argmax(axis=-1)
    low, high = at(found.least, lower), at(found.most, lower)
    # With half the mass on each side of a gap, the median is the middle of that gap.
    is_known = (lower != upper) | (low == high)
    with np.errstate(invalid="ignore"):
        median = (high + at(found.least, upper)) / 2
    return _Middle(low, high, is_known, median, at(running, lower) - at(found.mass, lower))


class MedianUpdater(Updater):
    def update(self, centres: Array) -> Update:
        view, assigner = self.view, NearestCentre(centres, self.metric)
        state = view.executor.new_state_key()
        everything = np.tile([-np.inf, np.inf], (*centres.shape, 1))
        counting = _CountValues(assigner, state.name, self._weight_shift(), everything)
        whole, costed = view.run_together(counting, SumCosts(assigner))
        medians = self._medians(counting, whole)
        empty = np.flatnonzero(whole.mass[:, 0, 0] == 0)
        if len(empty):
            far = view.run(FarthestRows(assigner, len(empty))).sample
            medians[empty] = centres[empty]
            medians[empty[: len(far.rows)]] = far.rows
        return Update(medians, float(costed.inertia))

    def _weight_shift(self) -> int:
        weights = profile(self.view).weight_magnitudes
        heaviest = int(np.frexp(weights.largest[0])[1]) if weights else 0
        return _MASS_BITS - self.view.n_rows.bit_length() - heaviest

    def _medians(self, counting: _CountValues, found: Histogram) -> Array:
        total = found.mass.sum(axis=-1)
        medians = np.zeros(total.shape)
        mass_below = np.zeros_like(total)
        pending = total > 0
        rows_per_cluster = self.view.n_rows // len(medians)
        n_bins = max(_FEWEST_BINS, min(_MOST_BINS, _CELLS // medians.size, rows_per_cluster // 4))
        for turn in itertools.count():
            middle = _middle_of(found, mass_below, total)
            medians = np.where(pending & middle.is_known, middle.median, medians)
            pending, mass_below = pending & ~middle.is_known, middle.mass_below
            if not pending.any():
                break
            bounds = np.stack([np.where(pending, middle.low, np.inf), middle.high], axis=-1)
            by_rank = turn >= _EQUAL_WIDTH_PASSES
            found = self.view.run(replace(counting, bounds=bounds, n_bins=n_bins, by_rank=by_rank))
        return medians + 0.0  # Whether a zero is negative could depend on the order of the rows.


_UPDATERS: dict[Norm, type[Updater]] = {"squared": MeanUpdater, "absolute": MedianUpdater}
#: A sample settles well within the usual `tol`, unless its centres creep on and on. The fit's own
#: `tol` has no say, so that a fit can be resumed with another.
_SETTLED, _MOST_SETTLING = defaults.TOL / 10, 100


def lloyd(
    updater: Updater, solver_state: SolverState, max_iter: int, least_shift: float
) -> Iterator[SolverState]:
    """Yield the descent after each iteration.

    Sums are exact, so unchanged labels give a shift of exactly zero and need no test of their own.
    """
    while not solver_state.finished:
        centres, inertia = updater.update(solver_state.centres)
        moves = centres - solver_state.centres
        shift = float(np.square(moves, out=moves).sum())
        finished = shift <= least_shift or solver_state.iteration + 1 >= max_iter
        solver_state = solver_state.advance(centres, inertia, shift, finished)
        yield solver_state


def updater_for(view: Points, metric: Metric) -> Updater:
    kind = SparseMeanUpdater if view.source.is_sparse else _UPDATERS[metric.norm]
    return kind(view, metric)


def tolerance(view: Points, tol: float) -> float:
    """`tol` is relative to the mean variance of the features, as in scikit-learn."""
    return tol and tol * float(profile(view).plain.variance.mean())


def settle_on_sample(view: Points, metric: Metric, centres: Array, effort: float) -> Array:
    """A descent that leaves the full passes little to do."""
    solver_state, max_iter = SolverState(centres, centres), math.ceil(effort * _MOST_SETTLING)
    for state in lloyd(
        updater_for(view, metric), solver_state, max_iter, tolerance(view, _SETTLED)
    ):
        centres = state.centres
    return centres
