"""Mini-batch k-means (Sculley, 2010): each centre is the running mean of the rows it has met."""

from collections.abc import Iterator

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.interface import Backend, CentreIndex
from kmeans_dask.backends.reference.arrays import Array, ceil_div, derive, weight_by_label
from kmeans_dask.backends.reference.sparse import dense
from kmeans_dask.engine.points import Points
from kmeans_dask.model.assigners import Assigner, Metric, NearestCentre
from kmeans_dask.model.state import SolverState
from kmeans_dask.solvers.assignment import SumClusters
from kmeans_dask.solvers.coreset import CANDIDATES, build_coreset
from kmeans_dask.solvers.lloyd import Updater
from kmeans_dask.solvers.sampling import Draw, Sample, draw
from kmeans_dask.solvers.statistics import CollectStatistics, splitters

#: A round's means then miss by about 0.2% of the inertia. Its rows stay within 256 MB.
_ROWS_PER_CLUSTER, _FEWEST_BATCHES, _MOST_VALUES = 512, 8, 2**25
#: A centre starts each round as if it had met this many rows, so one batch cannot throw it far.
_HEAD_START = 16
#: A round that lowers the held-out cost by less than this share is the last: that is its noise.
_LEAST_GAIN = 2e-3
#: Pairs of centres that are compared at once: 8 MB.
_MOST_PAIRS = 2**20


def round_rows(k: int, n_features: int, batch_size: int) -> int:
    wanted = max(_ROWS_PER_CLUSTER * k, _FEWEST_BATCHES * batch_size)
    return max(min(wanted, _MOST_VALUES // n_features), 2 * batch_size)


def minibatch(
    updater: Updater,
    solver_state: SolverState,
    max_iter: int,
    least_shift: float,
    batch_size: int,
    seed: int,
    idle_batches: int | None,
) -> Iterator[SolverState]:
    """Yield the descent after each round.

    A round draws its batches from all the rows in one pass, so their stored order cannot matter.
    It depends on the earlier rounds through the descent alone, so it can be resumed. It ends after
    about `idle_batches` that gain nothing.
    """
    view, metric, (k, d) = updater.view, updater.metric, solver_state.centres.shape
    size = round_rows(k, d, batch_size)
    search = view.backend.search(solver_state.centres)

    def cost_on(sample: Sample, centres: Array) -> float:
        assigner = NearestCentre(centres, metric, search.moved_to(centres))
        return float((assigner.least_costs(sample.rows, view.backend) * sample.weights).sum())

    while not solver_state.finished:
        sample = draw(view, Draw.uniform(view, size, derive(seed, "round", solver_state.iteration)))
        held_out = sample.take(slice(min(batch_size, len(sample.rows) // 2)))
        centres, head_start = solver_state.centres, _HEAD_START * sample.weights.mean()
        masses = np.full(k, head_start)
        for start in range(len(held_out.rows), len(sample.rows), batch_size):
            batch = sample.take(slice(start, start + batch_size))
            centres, masses = _learn(batch, search.moved_to(centres), masses, metric)
        # Only all the rows can tell a small cluster from an empty one.
        if (masses == head_start).any():
            centres = updater.update(centres).centres
        before, after = cost_on(held_out, solver_state.centres), cost_on(held_out, centres)
        inertia = after * sample.weights.sum() / (held_out.weights.sum() or 1)
        shift = float(np.square(centres - solver_state.centres).sum())
        inertias = [*(entry.inertia for entry in solver_state.history), inertia]
        has_stalled = after >= before * (1 - _LEAST_GAIN) and _is_idle(inertias, idle_batches)
        settled = shift <= least_shift or has_stalled
        finished = settled or solver_state.iteration + 1 >= max_iter
        solver_state = solver_state.advance(centres, inertia, shift, finished)
        yield solver_state


def _is_idle(inertias: list[float], idle_batches: int | None) -> bool:
    """Whether enough rounds have followed the best one. One idle round shows by itself."""
    if idle_batches is None:
        return False
    rounds = ceil_div(idle_batches, defaults.IDLE_BATCHES)
    return rounds <= 1 or len(inertias) - 1 - int(np.argmin(inertias)) >= rounds


def _learn(
    batch: Sample, search: CentreIndex, masses: Array, metric: Metric
) -> tuple[Array, Array]:
    labels, k = search.nearest(batch.rows), len(masses)
    sums = search.backend.sample_sums(batch.rows, batch.weights, labels, k)
    return _blend(metric, search.centres, masses, sums, weight_by_label(labels, batch.weights, k))


def _blend(
    metric: Metric, centres: Array, masses: Array, sums: Array, gained: Array
) -> tuple[Array, Array]:
    masses = masses + gained
    pull = (sums - gained[:, None] * centres) / np.where(masses > 0, masses, 1)[:, None]
    return metric.project(centres + pull, centres), masses


def absorb(view: Points, assigner: Assigner, masses: Array, seed: int) -> tuple[Array, Array]:
    """One step with all of `view` as the batch. `masses` is what each centre has met so far."""
    metric = assigner.metric
    view.plan(CollectStatistics.of(view))
    summary = build_coreset(view, metric, assigner.n_clusters, seed)
    centres, masses = _make_room(summary, assigner, masses, seed, view.backend)
    sums, _ = view.run(SumClusters(NearestCentre(centres, metric), splitters(view)))
    gained = sums.weights()
    totals = view.backend.means(sums, centres) * gained[:, None]
    return _blend(metric, centres, masses, totals, gained)


def _make_room(
    sample: Sample, assigner: Assigner, masses: Array, seed: int, backend: Backend
) -> tuple[Array, Array]:
    """Merge two centres and free one for a new group, for as long as that clearly pays.

    Without it, a stream that is sorted by cluster would spend every centre on its first cluster.
    """
    centres, masses = assigner.centres.copy(), masses.copy()
    for turn in range(len(centres) - 1):
        labels = backend.search(centres).nearest(sample.rows)
        costs = backend.own_costs(sample.rows, centres, labels)
        chances = costs * sample.weights / backend.uniforms(derive(seed, turn), sample.indices)
        offers = sample.rows[np.argsort(-chances, kind="stable")[:CANDIDATES]]
        savings = np.maximum(costs[:, None] - backend.costs(sample.rows, offers), 0)
        gains = (savings * sample.weights[:, None]).sum(axis=0)
        # The tiny term keeps a centre that has met no rows from dividing by zero.
        held = masses + weight_by_label(labels, sample.weights, len(centres)) + 1e-100
        loss, pair = _cheapest_merge(centres, held, backend)
        if gains.max() <= 2 * loss:
            break
        stays, freed = pair[np.argsort(-held[pair], kind="stable")]
        merged = np.average(centres[pair], axis=0, weights=held[pair])[None]
        centres[stays] = assigner.metric.project(merged, centres[stays, None])[0]
        centres[freed] = dense(offers[[gains.argmax()]])[0]
        masses[stays], masses[freed] = masses[pair].sum(), 0
    return centres, masses


def _cheapest_merge(centres: Array, masses: Array, backend: Backend) -> tuple[float, Array]:
    """By Ward's criterion: the least inertia that joining two centres adds, and which they are."""
    k, best = len(centres), (np.inf, 0, 1)
    step = max(1, _MOST_PAIRS // k)
    for start in range(0, k, step):
        here = slice(start, start + step)
        losses = backend.costs(centres[here], centres) / (1 / masses + 1 / masses[here, None])
        np.fill_diagonal(losses[:, start:], np.inf)
        first, second = divmod(int(losses.argmin()), k)
        best = min(best, (losses[first, second], start + first, second))
    return best[0], np.array(best[1:])
