"""Descents on a sample that stop as soon as they gain little. Starts are compared by these.

Escaping local optima on a sample, by breathing k-means (Fritzke, 2020).

A breath adds centres where the error is largest and at far rows, descends, removes as many where
they help least, and descends again. After a breath that gains nothing, the next is shallower.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import UNWEIGHTED, Array, derive
from kmeans_dask.backends.reference.sparse import as_array, dense
from kmeans_dask.backends.reference.sums import Magnitudes
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points, sample_view
from kmeans_dask.model.assigners import Metric
from kmeans_dask.model.state import SolverState
from kmeans_dask.solvers.assignment import USUAL_LIMBS, centres_memory
from kmeans_dask.solvers.coreset import greedy_centres
from kmeans_dask.solvers.lloyd import lloyd, updater_for
from kmeans_dask.solvers.sampling import Sample, sample_bytes
from kmeans_dask.solvers.statistics import splitters_for

#: An iteration that gains less than this share of one cluster's cost is the last.
_GAIN, _MOST_ITERATIONS = 0.01, 30
#: Rows × centres × features, up to which computing every distance takes less time than the
#: runtime's own work for one pass.
_SMALL_WORK = 2**21


class RoughFit(NamedTuple):
    centres: Array
    inertia: float
    iterations: int


@contextlib.contextmanager
def rough_fitter(
    sample: Sample, metric: Metric, k: int, backend: Backend, cache_bytes: int | None = None
) -> Iterator["RoughFitter"]:
    """For about k centres. For `cache_bytes`, see `sample_view`."""
    is_small = metric.norm == "squared" and sample.rows.size * k <= _SMALL_WORK
    with contextlib.ExitStack() as stack:
        view = functools.cache(
            lambda: stack.enter_context(
                sample_view(sample.rows, sample.weights, k, backend, cache_bytes)
            )
        )
        yield (_SmallFitter if is_small else RoughFitter)(view, sample, metric, backend)


def _gains_little(inertia: float, before: float, k: int) -> bool:
    return inertia > before * (1 - _GAIN / k)


class RoughFitter:
    def __init__(
        self, view: Callable[[], Points], sample: Sample, metric: Metric, backend: Backend
    ) -> None:
        self.view = view
        self.sample = sample
        self.metric = metric
        self.backend = backend

    def descend(self, centres: Array, max_iter: int = _MOST_ITERATIONS) -> RoughFit:
        updater, inertia = updater_for(self.view(), self.metric), math.inf
        for solver_state in lloyd(updater, SolverState(centres, centres), max_iter, 0):
            before, inertia = inertia, solver_state.history[-1].inertia
            if _gains_little(inertia, before, len(centres)):
                break
        outcome = updater.outcome(solver_state.centres, with_labels=False)
        return RoughFit(solver_state.centres, outcome.inertia, solver_state.iteration)

    def polish(self, centres: Array) -> Array:
        """The last small moves, if they cost less here than in the passes that follow."""
        return centres

    def least_costs(self, centres: Array, count: int) -> tuple[Array, Array]:
        """Each row's label, and its one or two least costs in the device's units."""
        search, rows = self.backend.search(centres, self.metric.norm), self.sample.rows
        if count == 2:
            nearest, costs = search.nearest_few(rows, 2)
            return nearest[:, 0], costs
        labels = search.nearest(rows)
        return labels, self.backend.own_costs(rows, centres, labels, self.metric.norm)[:, None]


class _SmallFitter(RoughFitter):
    """The same descents, without the runtime."""

    def __init__(
        self, view: Callable[[], Points], sample: Sample, metric: Metric, backend: Backend
    ) -> None:
        super().__init__(view, sample, metric, backend)
        weights = sample.weights if (sample.weights != sample.weights[0]).any() else UNWEIGHTED
        of_weights = Magnitudes.of(weights[:, None]) if len(weights) else None
        rows = as_array(sample.rows)
        splitters = splitters_for(Magnitudes.of(rows), of_weights, rows.dtype, len(rows))
        self._small = backend.small_sample(rows, weights, splitters)

    def descend(self, centres: Array, max_iter: int = _MOST_ITERATIONS) -> RoughFit:
        start, inertia, backend, iterations = centres, math.inf, self.backend, 0
        while iterations < max_iter:
            before, earlier, iterations = inertia, centres, iterations + 1
            means, masses, inertia = self._small.step(centres)
            if not masses.all():  # Only the general way relocates a cluster that is empty.
                return super().descend(start, max_iter)
            centres = self.metric.project(means, earlier)
            if centres is not means:
                inertia += (masses * backend.own_costs(means, centres, np.arange(len(means)))).sum()
            if _gains_little(inertia, before, len(centres)) or (centres == earlier).all():
                break
        costs = self.metric.scaled(self.least_costs(centres, 1)[1][:, 0])
        weights = self._small.weights
        total = backend.total(costs * weights if len(weights) else costs)
        return RoughFit(centres, float(total), iterations)

    def polish(self, centres: Array) -> Array:
        for _ in range(_MOST_ITERATIONS):
            earlier = centres
            centres = self.metric.project(self._small.step(centres)[0], centres)
            if (centres == earlier).all():
                break
        return centres

    def least_costs(self, centres: Array, count: int) -> tuple[Array, Array]:
        return self._small.two_least(centres)


#: Fritzke's depth. Large k starts deeper, and halves down to it.
_DEPTH = 5
#: No breath begins after this many rows × centres × features × iterations, or this many breaths:
#: a few seconds.
_WORK, _MOST_BREATHS = 2**36, 40
#: A gain below this share of one cluster's cost is Lloyd's polish, and not a better optimum.
_LEAST_GAIN = 0.02
#: While each breath gains this share of one cluster's cost, this many more iterations may follow.
_CLEAR_GAIN, _OVERTIME = 0.25, 100
#: Far rows are chosen from among this many times as many of the costliest.
_POOL = 16
#: Among few rows, optima differ by single rows, which no breath moves. Restarts are cheap there.
_RESTART_ROWS, _MOST_RESTARTS = 512, 16
#: Labels, costs, chances and the like, which a breath holds for each row at once.
_NUMBERS_PER_ROW = 8


def breathing_memory(k: int, n_rows: int, load: Workload) -> MemoryEstimate:
    most_centres = k + 2 * max(_DEPTH, k // 8)
    per_row = sample_bytes(n_rows, load, is_scored=True) + 8 * _NUMBERS_PER_ROW * n_rows
    return centres_memory(most_centres, load, USUAL_LIMBS).plus(per_row)


@contextlib.contextmanager
def breathing_on(
    sample: Sample, metric: Metric, k: int, backend: Backend, cache_bytes: int | None = None
) -> Iterator["Breathing"]:
    """For about k centres. For `cache_bytes`, see `sample_view`."""
    with rough_fitter(sample, metric, k, backend, cache_bytes) as fitter:
        yield Breathing(sample, metric, backend, fitter)


@dataclass(frozen=True, eq=False)
class Breathing:
    sample: Sample
    metric: Metric
    backend: Backend
    fitter: RoughFitter

    def improve(self, centres: Array, seed: int, effort: float, warm: bool = False) -> Array:
        """Centres that are `warm` come from a good optimum, so one breath without gain ends it."""
        (n, d), k = self.sample.rows.shape, len(centres)
        # The constants stand for the work on each row and each distance besides the products.
        allowed = effort * _WORK / (n * (k + 64) * (d + 16))
        best = self.fitter.descend(centres)
        spent, is_paying = best.iterations, True
        best = self._best_of_restarts(best, seed)
        depth = min(max(_DEPTH, k // 8), k, n - k) if k > 1 else 0
        for breath in range(_MOST_BREATHS):
            overtime = effort * _OVERTIME if is_paying else 0
            if depth <= 0 or best.inertia == 0 or spent > allowed + overtime:
                break
            found = self._breathe(best.centres, depth, derive(seed, breath))
            spent += found.iterations
            is_paying = found.inertia < best.inertia * (1 - _CLEAR_GAIN / k)
            if found.inertia > best.inertia * (1 - _LEAST_GAIN / k):
                depth = 0 if warm else _shallower(depth)
            if found.inertia < best.inertia:
                best = found
        return best.centres

    def thin(self, centres: Array, k: int) -> tuple[Array, int]:
        """The k centres that help most, and the rounds that it took to find them."""
        rounds = 0
        while len(centres) > k:
            centres, rounds = self._shrink(centres, k), rounds + 1
        return centres, rounds

    def _best_of_restarts(self, best: RoughFit, seed: int) -> RoughFit:
        n, k = len(self.sample.rows), len(best.centres)
        for again in range(min(_MOST_RESTARTS, _RESTART_ROWS // n) if 1 < k < n else 0):
            own_seed = derive(seed, "again", again)
            start = greedy_centres(self.sample, self.metric.norm, k, own_seed, self.backend)
            best = min(best, self.fitter.descend(start), key=lambda fit: fit.inertia)
        return best

    def _breathe(self, centres: Array, depth: int, seed: int) -> RoughFit:
        breath_in = self.fitter.descend(self._grow(centres, depth, seed))
        thinned, rounds = self.thin(breath_in.centres, len(centres))
        breath_out = self.fitter.descend(thinned)
        return breath_out._replace(iterations=breath_in.iterations + rounds + breath_out.iterations)

    def _grow(self, centres: Array, count: int, seed: int) -> Array:
        """Add a row from each of the costliest clusters, drawn in proportion to its cost.

        With many features, a large cluster's noise outweighs a small group that has no centre. Such
        a group shows only in how far its rows are, so all but the shallowest breath add far rows.
        """
        sample, (labels, least) = self.sample, self.fitter.least_costs(centres, 1)
        costs = self.metric.scaled(least[:, 0])
        errors = np.bincount(labels, costs * sample.weights, len(centres))
        chances = costs * sample.weights / self.backend.uniforms(seed, sample.indices)
        worst = np.argsort(-errors, kind="stable")[: min(count, np.count_nonzero(errors))]
        drawn = [np.where(labels == cluster, chances, -1).argmax() for cluster in worst.tolist()]
        room = min(len(centres), len(costs) - len(centres)) - count
        far = self._far_rows(costs, min(count - 1, room))
        chosen = np.array(list(dict.fromkeys([*drawn, *far])), int)
        # A row's own noise can put it farther from its group than the old centre. Halfway is not.
        old, rows = centres[labels[chosen]], dense(sample.rows[chosen])
        return np.concatenate([centres, self.metric.project((old + rows) / 2, old)])

    def _far_rows(self, costs: Array, count: int) -> list[int]:
        """Each is the farthest from the centres and from those before it."""
        if count <= 0:
            return []
        size = min(_POOL * count, len(costs))
        pool = np.flatnonzero(costs >= np.partition(costs, -size)[-size])
        pool = pool[np.argsort(-costs[pool], kind="stable")[:size]]
        rows, gaps = self.sample.rows[pool], self.metric.as_distance(costs[pool])
        chosen: list[int] = []
        while len(chosen) < count and gaps.max() > 0:
            farthest = gaps.argmax()
            chosen.append(pool[farthest])
            gaps = np.minimum(gaps, self._distances(rows, farthest))
        return chosen

    def _shrink(self, centres: Array, k: int) -> Array:
        """Drop up to the surplus over k, from the centres whose rows would lose least.

        Each one's neighbour must stay, until its worth has been measured again.
        """
        labels, costs = self.fitter.least_costs(centres, 2)
        losses = (costs[:, 1] - costs[:, 0]) * self.sample.weights
        utility = np.bincount(labels, losses, len(centres))
        kept, spared = np.ones(len(centres), bool), set[int]()
        for centre in np.argsort(utility, kind="stable")[: len(centres) - k]:
            if centre not in spared:
                kept[centre] = False
                gaps = self._distances(centres, centre)
                spared.add(int(np.where(kept, gaps, np.inf).argmin()))
        return centres[kept]

    def _distances(self, rows: Array, place: Any) -> Array:
        """From the row at that place."""
        own, metric = np.zeros(len(rows), np.int32), self.metric
        return metric.as_distance(
            metric.scaled(self.backend.own_costs(rows, rows[[place]], own, metric.norm))
        )


def _shallower(depth: int) -> int:
    return max(_DEPTH, depth // 2) if depth > _DEPTH else depth - 1
