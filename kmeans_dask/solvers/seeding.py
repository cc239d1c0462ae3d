"""Greedy k-means++ (Arthur and Vassilvitskii, 2007), which picks centres among a sample's rows."""

import numpy as np

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, ceil_div, frozen, uniforms
from kmeans_dask.backends.reference.distances import Norm
from kmeans_dask.backends.reference.rows import dense
from kmeans_dask.solvers import sample_sizes
from kmeans_dask.solvers.sampling import Sample

#: The candidates in one round of k-means++. A CPU measures sixteen as quickly as one.
CANDIDATES = 16


def greedy_centres(sample: Sample, norm: Norm, k: int, seed: int, backend: Backend) -> Array:
    """Return k centres chosen from the sample's rows by greedy k-means++.

    To limit the time, only the first rows of a large sample are used, and one round may choose
    several centres.
    """
    d = sample.rows.shape[1]
    sample = sample.take(slice(sample_sizes.seeding_rows(k, d)))
    per_round = min(CANDIDATES // 2, ceil_div(len(sample.rows) * d * k, sample_sizes.SEEDING_WORK))
    return dense(sample.rows[greedy_rows(sample, norm, k, seed, backend, per_round)])


def greedy_rows(
    sample: Sample, norm: Norm, k: int, seed: int, backend: Backend, per_round: int
) -> Array:
    """Return the positions in the sample of k rows chosen by greedy k-means++.

    Each round draws candidates in proportion to their current cost, and keeps the `per_round` that
    lower the inertia most. Positions repeat only if fewer than k rows are distinct. The distances
    are exact, so every CPU picks the same rows.
    """
    rows, weights = sample.rows, frozen(sample.weights, np.float64)
    draws = uniforms(seed, np.arange(k * CANDIDATES).reshape(k, CANDIDATES))
    chosen = [int(_weighted_choice(weights, draws[0, :1])[0])]
    least = backend.costs(rows, rows[chosen], norm)[:, 0].copy()
    while len(chosen) < k and (weighted_costs := weights * least).any():
        candidates = _weighted_choice(weighted_costs, draws[len(chosen)])
        costs = backend.costs(rows, rows[candidates], norm)
        count = min(per_round, k - len(chosen))
        chosen += backend.best_candidates(candidates, costs, least, weights, count)
    return np.array(chosen + chosen[:1] * (k - len(chosen)))


def _weighted_choice(weights: Array, draws: Array) -> Array:
    """Return a position for each uniform draw, with probabilities in proportion to the weights."""
    running = np.cumsum(weights / weights.max())
    last = np.searchsorted(running, running[-1])
    return np.minimum(np.searchsorted(running, draws * running[-1], side="right"), last)
