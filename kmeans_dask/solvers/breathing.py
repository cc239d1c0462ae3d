"""Quick fits on a sample, and breathing k-means (Fritzke, 2020) to escape their local optima.

One breath adds centres where the error is largest and at far rows, runs a quick fit, removes as
many centres where they help least, and fits again. Its depth is the number of centres that it adds.
After a breath that gains nothing, the next is shallower.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.backends.interface import Backend, SmallSample
from kmeans_dask.backends.reference.arrays import UNWEIGHTED, Array, derive
from kmeans_dask.backends.reference.rows import as_array, dense
from kmeans_dask.backends.reference.sums import Magnitudes
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points, open_sample
from kmeans_dask.model.assigners import Metric
from kmeans_dask.model.state import SolverState
from kmeans_dask.solvers.assignment import USUAL_LIMBS, centres_memory
from kmeans_dask.solvers.coreset import greedy_centres
from kmeans_dask.solvers.lloyd import SolverStep, converge, lloyd_solver
from kmeans_dask.solvers.sampling import Sample, sample_bytes
from kmeans_dask.solvers.statistics import splitters_for

#: A quick fit stops when an iteration gains less than this fraction of one cluster's inertia.
_LEAST_ITERATION_GAIN, _MOST_ITERATIONS = 0.01, 30
#: Up to this many rows × centres × features, computing every distance takes less time than the
#: engine's overhead for one scan.
_SMALL_WORK = 2**21
#: The depth of a breath in Fritzke's paper. A large k begins deeper, and halves down to it.
_DEPTH = 5
#: No breath begins after this many rows × centres × features × iterations, or this many breaths:
#: a few seconds.
_WORK, _MOST_BREATHS = 2**36, 40
#: A breath that gains less than this fraction of one cluster's inertia has not found a better
#: optimum. It has only converged further.
_LEAST_BREATH_GAIN = 0.02
#: While each breath gains this fraction of one cluster's inertia, this many more iterations follow.
_CLEAR_GAIN, _EXTRA_ITERATIONS = 0.25, 100
#: Far rows are chosen from this many times as many of the rows with the highest cost.
_POOL = 16
#: Among few rows, optima differ by single rows, which no breath moves. Restarts are cheap there.
_RESTART_ROWS, _MOST_RESTARTS = 512, 16
#: The labels, costs, priorities and similar numbers that a breath holds for each row at once.
_NUMBERS_PER_ROW = 8


def breathing_memory(k: int, n_rows: int, workload: Workload) -> MemoryEstimate:
    """Estimate the memory of `SampleFitter.improve` for k clusters, on a sample of `n_rows`."""
    most_centres = k + 2 * max(_DEPTH, k // 8)
    for_rows = sample_bytes(n_rows, workload, is_scored=True) + 8 * _NUMBERS_PER_ROW * n_rows
    return centres_memory(most_centres, workload, USUAL_LIMBS).plus(for_rows)


@contextlib.contextmanager
def sample_fitter(
    sample: Sample, metric: Metric, k: int, backend: Backend, cache_bytes: int | None = None
) -> Iterator["SampleFitter"]:
    """Yield a `SampleFitter` that fits about k centres to the sample.

    `cache_bytes` is passed to `open_sample`, and limits the memory of the sample's cache.
    """
    small = None
    if metric.norm == "squared" and sample.rows.size * k <= _SMALL_WORK:
        weights = sample.weights if (sample.weights != sample.weights[0]).any() else UNWEIGHTED
        weight_magnitudes = Magnitudes.of(weights[:, None]) if len(weights) else None
        rows = as_array(sample.rows)
        splitters = splitters_for(Magnitudes.of(rows), weight_magnitudes, rows.dtype, len(rows))
        small = backend.small_sample(rows, weights, splitters)
    with contextlib.ExitStack() as stack:
        unopened = open_sample(sample.rows, sample.weights, k, backend, cache_bytes)
        points = functools.cache(lambda: stack.enter_context(unopened))
        yield SampleFitter(sample, metric, backend, points, small)


class SampleFit(NamedTuple):
    """The result of a quick fit on a sample."""

    centres: Array
    inertia: float
    iterations: int


@dataclass(frozen=True, eq=False)
class SampleFitter:
    """Runs many quick fits on one sample, to compare and improve initial centres."""

    sample: Sample
    metric: Metric
    backend: Backend
    points: Callable[[], Points]  #: Returns the sample as `Points`, which are opened on first use.
    small: SmallSample | None  #: If the sample is small, the form that iterates without a scan.

    def quick_fit(self, centres: Array, max_iter: int = _MOST_ITERATIONS) -> SampleFit:
        """Run Lloyd's algorithm on the sample from these centres, until it gains little."""
        min_improvement = _LEAST_ITERATION_GAIN / len(centres)
        if self.small and (fit := self._fit_small(self.small, centres, max_iter, min_improvement)):
            return fit
        solver = lloyd_solver(self.points(), self.metric)
        state = converge(solver.step, centres, max_iter, 0, min_improvement)
        _, outcome = solver.finalize(state, with_labels=False)
        return SampleFit(state.centres, outcome.inertia, state.iteration)

    def _fit_small(
        self, small: SmallSample, centres: Array, max_iter: int, min_improvement: float
    ) -> SampleFit | None:
        """Do the work of `quick_fit` on a small sample, without the overhead of scans.

        The fit stops when the inertia falls by less than the fraction `min_improvement`. Return
        None if a cluster becomes empty, because only `MeanSolver` can refill it.
        """
        has_empty = False

        def step(state: SolverState) -> SolverStep:
            nonlocal has_empty
            means, weights, inertia = small.step(state.centres)
            has_empty = int(np.count_nonzero(weights)) < len(weights)  # Quicker than `all`.
            moved = self.metric.project(means, state.centres)
            if moved is not means:
                own = np.arange(len(means))
                inertia += (weights * self.backend.own_costs(means, moved, own)).sum()
            return SolverStep(moved, inertia, has_empty)

        state = converge(step, centres, max_iter, min_improvement=min_improvement)
        if has_empty:
            return None
        costs = self.metric.scaled(small.two_least(state.centres)[1][:, 0])
        inertia = self.backend.total(costs * small.weights if len(small.weights) else costs)
        return SampleFit(state.centres, float(inertia), state.iteration)

    def polish(self, centres: Array) -> Array:
        """Return the centres after Lloyd's algorithm has run on the sample until they stop moving.

        The iterations are limited to `_MOST_ITERATIONS`. They save time later only if the sample is
        small, so for any other sample the centres are returned unchanged.
        """
        if (small := self.small) is None:
            return centres

        def step(state: SolverState) -> SolverStep:
            means, _, inertia = small.step(state.centres)
            return SolverStep(self.metric.project(means, state.centres), inertia)

        return converge(step, centres, _MOST_ITERATIONS).centres

    def improve(self, centres: Array, seed: int, effort: float, warm: bool = False) -> Array:
        """Return the best centres that breathing k-means finds, starting from `centres`.

        `effort` multiplies the usual limit on the work. Set `warm` if the centres are already a
        good solution: the search then ends after the first breath that gains nothing.
        """
        (n, d), k = self.sample.rows.shape, len(centres)
        # The constants stand for the work on each row and each distance besides the products.
        allowed = effort * _WORK / (n * (k + 64) * (d + 16))
        best = self.quick_fit(centres)
        spent, gains_clearly = best.iterations, True
        best = self._best_of_restarts(best, seed)
        depth = min(max(_DEPTH, k // 8), k, n - k) if k > 1 else 0
        for breath in range(_MOST_BREATHS):
            extra = effort * _EXTRA_ITERATIONS if gains_clearly else 0
            if depth <= 0 or best.inertia == 0 or spent > allowed + extra:
                break
            fit = self._breathe(best.centres, depth, derive(seed, breath))
            spent += fit.iterations
            gains_clearly = fit.inertia < best.inertia * (1 - _CLEAR_GAIN / k)
            if fit.inertia > best.inertia * (1 - _LEAST_BREATH_GAIN / k):
                shallower = max(_DEPTH, depth // 2) if depth > _DEPTH else depth - 1
                depth = 0 if warm else shallower
            if fit.inertia < best.inertia:
                best = fit
        return best.centres

    def thin(self, centres: Array, k: int) -> tuple[Array, int]:
        """Remove the centres whose loss adds the least inertia, until k remain.

        Return those k, and the number of rounds of removal. Each round labels the whole sample
        once.
        """
        rounds = 0
        while len(centres) > k:
            centres, rounds = self._remove_centres(centres, k), rounds + 1
        return centres, rounds

    def _best_of_restarts(self, best: SampleFit, seed: int) -> SampleFit:
        """Return `best`, or a better fit from a new k-means++. Only tiny samples get restarts."""
        n, k = len(self.sample.rows), len(best.centres)
        for restart in range(min(_MOST_RESTARTS, _RESTART_ROWS // n) if 1 < k < n else 0):
            own_seed = derive(seed, "again", restart)
            centres = greedy_centres(self.sample, self.metric.norm, k, own_seed, self.backend)
            best = min(best, self.quick_fit(centres), key=lambda fit: fit.inertia)
        return best

    def _breathe(self, centres: Array, depth: int, seed: int) -> SampleFit:
        """Run one breath: add centres, fit, remove as many, fit again, and return that last fit.

        `depth` is the number of clusters that get a second centre. The result's `iterations` counts
        both fits and the rounds of removal.
        """
        breath_in = self.quick_fit(self._add_centres(centres, depth, seed))
        thinned, rounds = self.thin(breath_in.centres, len(centres))
        breath_out = self.quick_fit(thinned)
        return breath_out._replace(iterations=breath_in.iterations + rounds + breath_out.iterations)

    def _add_centres(self, centres: Array, count: int, seed: int) -> Array:
        """Return the centres, and a new one in each of the `count` clusters with the most inertia.

        Each new centre lies halfway from the old one to a row that is drawn in proportion to its
        cost.

        Up to `count - 1` more centres are added towards the farthest rows. With many features, a
        large cluster's noise outweighs a small group that has no centre, and such a group shows
        only in how far its rows are.
        """
        sample, (labels, least) = self.sample, self._least_costs(centres, 1)
        costs = self.metric.scaled(least[:, 0])
        errors = np.bincount(labels, costs * sample.weights, len(centres))
        priorities = costs * sample.weights / self.backend.uniforms(seed, sample.indices)
        worst = (-errors).argsort(kind="stable")[: min(count, np.count_nonzero(errors))]
        drawn = [np.where(labels == label, priorities, -1).argmax() for label in worst.tolist()]
        room = min(len(centres), len(costs) - len(centres)) - count
        far = self._far_rows(costs, min(count - 1, room))
        chosen = np.array(list(dict.fromkeys([*drawn, *far])), int)
        # A row's noise can put it farther from its group than the old centre is. The midpoint of
        # the two is always nearer.
        old, rows = centres[labels[chosen]], dense(sample.rows[chosen])
        return np.concatenate([centres, self.metric.project((old + rows) / 2, old)])

    def _far_rows(self, costs: Array, count: int) -> list[int]:
        """Return the sample positions of up to `count` rows far from the centres and each other.

        `costs` holds each row's cost at its nearest centre. Among the rows with the highest costs,
        each choice is the farthest from the centres and from the earlier choices.
        """
        if count <= 0:
            return []
        size = min(_POOL * count, len(costs))
        pool = np.flatnonzero(costs >= np.partition(costs, -size)[-size])
        pool = pool[(-costs[pool]).argsort(kind="stable")[:size]]
        rows, distances = self.sample.rows[pool], self.metric.as_distance(costs[pool])
        chosen: list[int] = []
        while distances[farthest := int(distances.argmax())] > 0:
            chosen.append(pool[farthest])
            if len(chosen) == count:
                break
            distances = np.minimum(distances, self._distances(rows, farthest))
        return chosen

    def _remove_centres(self, centres: Array, k: int) -> Array:
        """Run one round of removing the centres whose loss adds the least inertia. Return the rest.

        At least k remain, and there may be more. The nearest neighbour of a removed centre stays in
        this round, because the estimate of its loss is now out of date.
        """
        labels, costs = self._least_costs(centres, 2)
        losses = (costs[:, 1] - costs[:, 0]) * self.sample.weights
        utility = np.bincount(labels, losses, len(centres))
        kept, protected = np.ones(len(centres), bool), set[int]()
        for centre in utility.argsort(kind="stable")[: len(centres) - k].tolist():
            if centre not in protected:
                kept[centre] = False
                distances = self._distances(centres, centre)
                protected.add(int(np.where(kept, distances, np.inf).argmin()))
        return centres[kept]

    def _least_costs(self, centres: Array, count: int) -> tuple[Array, Array]:
        """Return each sampled row's label, and its costs at its `count` (1 or 2) nearest centres.

        The costs have one column for each of those centres, and two always for a small sample. They
        are not yet multiplied by `Metric.cost_factor`.
        """
        if self.small:
            return self.small.two_least(centres)
        index, rows = self.backend.centre_index(centres, self.metric.norm), self.sample.rows
        if count == 2:
            nearest, costs = index.nearest_few(rows, 2)
            return nearest[:, 0], costs
        labels = index.nearest(rows)
        return labels, self.backend.own_costs(rows, centres, labels, self.metric.norm)[:, None]

    def _distances(self, rows: Array, position: int) -> Array:
        """Return the distance from each row to the row at the given position."""
        zeros = np.zeros(len(rows), np.int32)
        costs = self.backend.own_costs(rows, rows[position : position + 1], zeros, self.metric.norm)
        return self.metric.as_distance(self.metric.scaled(costs))
