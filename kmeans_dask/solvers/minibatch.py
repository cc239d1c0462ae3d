"""Mini-batch k-means (Sculley, 2010), for `MiniBatchKMeans.fit` and `partial_fit`.

Each centre is the running mean of the rows that were assigned to it.
"""

import functools
from dataclasses import dataclass

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends import Array, Backend, CentreIndex, ceil_div, dense, derive
from kmeans_dask.engine.points import Points
from kmeans_dask.io.resources import slices
from kmeans_dask.model.assigners import Assigner, Metric, NearestCentre
from kmeans_dask.model.state import SolverState
from kmeans_dask.solvers import assignment, lloyd, sample_sizes, sampling, statistics
from kmeans_dask.solvers.coreset import build_coreset
from kmeans_dask.solvers.sample_fit import GREEDY_CANDIDATES

#: A centre starts each iteration with the weight of this many rows, so no batch moves it far.
_PRIOR_ROWS = 16
#: A gain in the held-out inertia below this fraction is within the noise of that inertia.
_LEAST_GAIN = 2e-3
#: The pairs of centres that are compared at once: 8 MB.
_MOST_PAIRS = 2**20


@dataclass(eq=False)
class MiniBatchSolver(lloyd.Solver):
    """Mini-batch k-means, in which one iteration draws a sample and learns from it batch by batch.

    The sample comes from all the rows in one scan, so their stored order cannot matter. An input of
    two batches or less is fitted by Lloyd's algorithm instead.
    """

    batch_size: int
    idle_batches: int | None  #: The fit stalls after about this many batches without a gain.
    seed: int

    def __post_init__(self) -> None:
        self._lloyd = lloyd.lloyd_solver(self.points, self.metric)
        self._index: CentreIndex | None = None

    @functools.cached_property
    def may_stall(self) -> bool:  # type: ignore[override]
        """Whether the input has more than two batches. If not, Lloyd's algorithm fits it."""
        return statistics.column_statistics(self.points).n_rows > 2 * self.batch_size

    def step(self, state: SolverState) -> lloyd.SolverStep:
        if not self.may_stall:
            return self._lloyd.step(state)
        points, centres, (k, d) = self.points, state.centres, state.centres.shape
        index = self._index = self._index or points.backend.centre_index(centres)
        size = sample_sizes.minibatch_rows(k, d, self.batch_size)
        sample = sampling.uniform_sample(points, size, derive(self.seed, "round", state.iteration))
        held_out = sample.take(slice(min(self.batch_size, len(sample.rows) // 2)))
        prior_weight = _PRIOR_ROWS * sample.weights.mean()
        weights = np.full(k, prior_weight)
        for first in range(len(held_out.rows), len(sample.rows), self.batch_size):
            batch = sample.take(slice(first, first + self.batch_size))
            labels = index.moved_to(centres).nearest(batch.rows)
            sums = points.backend.sample_sums(batch.rows, batch.weights, labels, k)
            gained = np.bincount(labels, batch.weights, k)
            weights += gained
            centres = _running_means(self.metric, centres, weights, sums, gained)
        # Only a scan of all the rows can tell a small cluster from an empty one.
        if (weights == prior_weight).any():
            centres = self._lloyd.update(centres).centres
        before = self._inertia(held_out, index.moved_to(state.centres))
        after = self._inertia(held_out, index.moved_to(centres))
        inertia = after * sample.weights.sum() / (held_out.weights.sum() or 1)
        has_stalled = after >= before * (1 - _LEAST_GAIN) and self._is_idle(state, inertia)
        return lloyd.SolverStep(centres, inertia, has_stalled)

    def finalize(self, state: SolverState) -> lloyd.FinalResult:
        return self._lloyd.finalize(state)

    def _inertia(self, sample: sampling.Sample, index: CentreIndex) -> float:
        assigner = NearestCentre.of_index(index, self.metric)
        return float((assigner.least_costs(sample.rows, index.backend) * sample.weights).sum())

    def _is_idle(self, state: SolverState, inertia: float) -> bool:
        """Return whether the inertia has failed to improve for as long as `idle_batches` allows.

        `inertia` is that of the current iteration, which `state` does not hold yet. The result is
        always False if `idle_batches` is None. It is always True if one iteration without a gain is
        enough to stop, because the caller tests that itself on held-out rows.
        """
        if self.idle_batches is None:
            return False
        patience = ceil_div(self.idle_batches, defaults.IDLE_BATCHES)
        inertias = [*(entry.inertia for entry in state.history), inertia]
        return patience <= 1 or len(state.history) - int(np.argmin(inertias)) >= patience


def _running_means(metric: Metric, old: Array, weights: Array, sums: Array, gained: Array) -> Array:
    """Return the centres `old` after each has been updated as a running mean.

    By cluster, `sums` is the weighted sum of the new rows, `gained` is their total weight, and
    `weights` is the total weight of all the rows so far, with the new ones.
    """
    moves = (sums - gained[:, None] * old) / np.where(weights > 0, weights, 1)[:, None]
    return metric.project(old + moves, old)


def partial_fit_step(
    points: Points, assigner: Assigner, weights: Array, seed: int
) -> tuple[Array, Array]:
    """Return the centres and their total weights after one batch that consists of all the points.

    `weights` is the total weight of the rows that each centre has been given so far.
    """
    metric = assigner.metric
    points.plan(statistics.CollectStatistics.of(points))
    coreset = build_coreset(points, metric, assigner.n_clusters, seed)
    centres, weights = _reassign_centres(coreset, assigner, weights, seed, points.backend)
    splitters = statistics.splitters(points)
    sums = points.run(assignment.SumClusters(NearestCentre(centres, metric), splitters))
    gained = sums.weights()
    totals = points.backend.means(sums, centres) * gained[:, None]
    return _running_means(metric, centres, weights + gained, totals, gained), weights + gained


def _reassign_centres(
    sample: sampling.Sample, assigner: Assigner, weights: Array, seed: int, backend: Backend
) -> tuple[Array, Array]:
    """Move centres from where they are least needed to rows of the sample that lack one.

    Each move merges two centres and puts the freed one on a sampled row. Moves go on while one
    saves more than twice the inertia that its merge adds. Without this, a stream that is sorted by
    cluster would spend every centre on its first cluster.

    `weights` is the total weight of the rows that each centre has been given so far. Return the new
    centres and their total weights.
    """
    centres, weights = assigner.centres.copy(), weights.copy()
    for attempt in range(len(centres) - 1):
        labels = backend.centre_index(centres).nearest(sample.rows)
        costs = backend.own_costs(sample.rows, centres, labels)
        draws = backend.uniforms(derive(seed, attempt), sample.indices)
        priorities = costs * sample.weights / draws
        candidates = sample.rows[np.argsort(-priorities, kind="stable")[:GREEDY_CANDIDATES]]
        savings = np.maximum(costs[:, None] - backend.costs(sample.rows, candidates), 0)
        gains = (savings * sample.weights[:, None]).sum(axis=0)
        # The tiny term prevents a division by zero for a centre that has no rows.
        totals = weights + np.bincount(labels, sample.weights, len(centres)) + 1e-100
        loss, pair = _cheapest_merge(centres, totals, backend)
        if gains.max() <= 2 * loss:
            break
        kept, freed = pair[np.argsort(-totals[pair], kind="stable")]
        merged = np.average(centres[pair], axis=0, weights=totals[pair])[None]
        centres[kept] = assigner.metric.project(merged, centres[kept, None])[0]
        centres[freed] = dense(candidates[[gains.argmax()]])[0]
        weights[kept], weights[freed] = weights[pair].sum(), 0
    return centres, weights


def _cheapest_merge(centres: Array, weights: Array, backend: Backend) -> tuple[float, Array]:
    """Return the least inertia that merging two centres adds (Ward's criterion), and that pair."""
    k, best = len(centres), (np.inf, 0, 1)
    for here in slices(slice(0, k), max(1, _MOST_PAIRS // k)):
        losses = backend.costs(centres[here], centres) / (1 / weights + 1 / weights[here, None])
        np.fill_diagonal(losses[:, here], np.inf)
        first, second = divmod(int(losses.argmin()), k)
        best = min(best, (losses[first, second], here.start + first, second))
    return best[0], np.array(best[1:])
