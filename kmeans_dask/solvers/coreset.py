"""Coresets, and greedy k-means++ (Arthur and Vassilvitskii, 2007) on a sample.

A coreset is a weighted sample that stands for all the rows, and cannot miss a small far group. A
row's probability follows its sensitivity (Feldman and Langberg, 2011): its fraction of the inertia
of a rough clustering, plus an equal fraction of its rough cluster. A far group that the rough
clustering missed carries most of that inertia, and so it is drawn with certainty.

The rough clustering uses a uniform sample. That is drawn from the raw rows, in the scan that fits
the transforms, so the coreset takes only one more scan.
"""

import functools

import numpy as np

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import (
    Array,
    ceil_div,
    derive,
    frozen,
    uniforms,
    weight_by_label,
)
from kmeans_dask.backends.reference.distances import Norm
from kmeans_dask.backends.reference.rows import dense
from kmeans_dask.engine.points import Points
from kmeans_dask.model.assigners import Metric, NearestCentre
from kmeans_dask.solvers import sample_sizes
from kmeans_dask.solvers.sample_sizes import coreset_rows
from kmeans_dask.solvers.sampling import Draw, RowScore, Sample, draw

#: The candidates in one round of k-means++. A CPU measures sixteen as quickly as one.
CANDIDATES = 16
#: This replaces a rough inertia of zero. Every row that is not on a rough centre is then drawn.
_TINY_INERTIA = 2.0**-500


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


def coreset_draws(raw: Points, k: int, seed: int) -> list[Draw]:
    """Return the reductions that building a coreset for k clusters will run on the raw rows.

    A caller can add them to an earlier scan. The list is empty if the coreset can hold every row.
    """
    return [_rough_draw(raw, k, seed)] if raw.n_rows > coreset_rows(k, raw.n_features) else []


def build_coreset(points: Points, metric: Metric, k: int, seed: int) -> Sample:
    """Return a coreset of the usual size for k clusters. A small input gives all its rows."""
    return nested_coresets(points, metric, k, seed, [coreset_rows(k, points.n_features)])[0]


def nested_coresets(
    points: Points, metric: Metric, k: int, seed: int, sizes: list[int]
) -> list[Sample]:
    """Return coresets for k clusters, one for each of the rising `sizes`, from one scan.

    Each coreset contains the rows of the one before. If the smallest can hold every usable row, the
    list has only that one.
    """
    smallest = sizes[0]
    score = _sensitivity(points, metric, k, seed, smallest) if points.n_rows > smallest else None
    if score is None:
        return [draw(points, Draw.uniform(points, smallest, derive(seed, "all")))]
    # The rows' fractions of their rough clusters alone add up to about 1.
    nested = Draw(sizes[-1], derive(seed, "sensitive"), score, least_total=1.0, is_nested=True)
    lowest = points.run(nested)
    return [nested.first(size, lowest) for size in sizes]


def _rough_draw(raw: Points, k: int, seed: int) -> Draw:
    size = sample_sizes.rough_clustering_rows(k, raw.n_features)
    return Draw.uniform(raw, size, derive(seed, "uniform"))


def _sensitivity(points: Points, metric: Metric, k: int, seed: int, size: int) -> RowScore | None:
    """Cluster a small uniform sample, and return a function that gives each row's sensitivity.

    The sensitivity sets a row's chance of entering the coreset. It is high for a row that is far
    from the sample's centres, or in a small cluster. Return None if so many rows are skipped that a
    coreset of `size` rows can hold the rest, or if no sampled row is usable.
    """
    backend = points.backend
    raw_sample, n_usable = points.raw.run(_rough_draw(points.raw, k, seed))
    _, sample = raw_sample.after_transforms(points.transforms, backend)
    if n_usable <= size or not len(sample.rows):
        return None
    n_centres = min(k, sample_sizes.MOST_ROUGH_CENTRES)
    centres = greedy_centres(sample, metric.norm, n_centres, derive(seed, "rough"), backend)
    rough = NearestCentre(centres, metric)
    labels = rough.labels(sample.rows, backend)
    inertia = float((rough.costs(sample.rows, labels, backend) * sample.weights).sum())
    weights = weight_by_label(labels, sample.weights, n_centres)
    fractions = 1 / (np.count_nonzero(weights) * np.where(weights > 0, weights, weights.max()))
    return functools.partial(_row_sensitivities, rough, inertia or _TINY_INERTIA, fractions)


def _row_sensitivities(
    rough: NearestCentre, inertia: float, fractions: Array, rows: Array, backend: Backend
) -> Array:
    """Return each row's sensitivity, which sets its chance of entering the coreset.

    That is the row's cost under the clustering `rough`, divided by that clustering's `inertia`,
    plus its cluster's entry in `fractions`. An entry is 1 / (number of clusters × the cluster's
    weight).
    """
    labels = rough.labels(rows, backend)
    return rough.costs(rows, labels, backend) / inertia + fractions[labels]
