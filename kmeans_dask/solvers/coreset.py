"""Coresets: weighted samples that stand for all the rows, and cannot miss a small far group.

A row's probability follows its sensitivity (Feldman and Langberg, 2011): its fraction of the
inertia of a rough clustering, plus an equal fraction of its rough cluster. A far group that the
rough clustering missed carries most of that inertia, and so it is drawn with certainty.

The rough clustering uses a uniform sample. That is drawn from the raw rows, in the scan that fits
the transforms, so a coreset takes only one more scan. It takes a second if the far rows that the
rough clustering missed are so many that they nearly fill the coreset.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kmeans_dask.backends import Backend, dense, derive
from kmeans_dask.engine.points import Points, open_sample
from kmeans_dask.model.assigners import Metric, NearestCentre
from kmeans_dask.solvers import breathing, sample_fit, sample_sizes
from kmeans_dask.solvers.sampling import Draw, RowScore, Sample, draw

#: This replaces a rough inertia of zero. Every row that is not on a rough centre is then drawn.
_TINY_INERTIA = 2.0**-500
#: The rows' fractions of the inertia add up to about 1, and so do those of their rough clusters.
TOTAL_SENSITIVITY = 2.0
#: A draw allows for a total that is this much lower. Below that, its sample is only a bit smaller.
_LEAST_TOTAL = 0.8 * TOTAL_SENSITIVITY
#: Above this total, far rows that the rough clustering missed take three quarters of a sample.
_MOST_TOTAL = 4 * TOTAL_SENSITIVITY


class Coreset(NamedTuple):
    """A drawn coreset. Its first rows are a smaller coreset, once they have other weights."""

    reduction: Draw
    lowest: Sample  #: What the nested draw gave: one more row, and the rows' own weights.

    def sample(self, size: int | None = None) -> Sample:
        """Return the coreset, or a smaller one of `size` rows."""
        n_rows = min(self.reduction.size, len(self.lowest.rows))
        return self.reduction.first(min(size or n_rows, n_rows), self.lowest)

    def is_crowded(self, size: int) -> bool:
        """Return whether far rows leave too little room for others among the first `size` rows."""
        keys, score = self.lowest.keys, self.reduction.score
        return bool(score and len(keys) > size and keys[size] * _MOST_TOTAL < size)

    def redrawn(self, points: Points, size: int) -> "Coreset":
        """Return a new coreset of `points`, in which such far rows get about half the room.

        Their costs become the rough inertia. Rows that are farther still stay certain to be drawn.
        """
        score, sample = self.reduction.score, self.sample()
        assert score
        costs = score.rough.least_costs(sample.rows, points.backend)
        with np.errstate(over="ignore"):
            inertia = float((sample.weights * np.minimum(costs, np.median(costs[:size]))).sum())
        score = replace(score, inertia=max(inertia, score.inertia))
        again = replace(self.reduction, score=score, seed=derive(self.reduction.seed, "again"))
        if points.n_rows <= again.size:
            again = replace(again, least_total=0, takes_all=True)
        return Coreset(again, draw(points, again))


def coreset_draws(raw: Points, k: int, seed: int) -> list[Draw]:
    """Return the reductions that `coreset_draw` may run on the raw rows, for an earlier scan."""
    size = sample_sizes.rough_clustering_rows(k, raw.n_features)
    return [Draw.uniform(raw, size, derive(seed, "uniform"))]


def coreset_draw(points: Points, metric: Metric, k: int, seed: int, size: int) -> Draw:
    """Return the reduction that draws a coreset of `size` rows for k clusters."""
    everyone = replace(Draw.uniform(points, size, derive(seed, "all")), is_nested=True)
    if everyone.takes_all and everyone.size <= sample_sizes.fewest_search_rows(k):
        return everyone
    raw_sample = points.raw.run(*coreset_draws(points.raw, k, seed))
    _, rough = raw_sample.after_transforms(points.transforms, points.backend)
    if not len(rough.rows):
        return everyone
    score = _sensitivity(rough, metric, k, derive(seed, "rough"), points.backend)
    return replace(everyone, score=score, least_total=0 if everyone.takes_all else _LEAST_TOTAL)


def draw_coreset(points: Points, reduction: Draw) -> Coreset:
    """Run a reduction from `coreset_draw`. Raise if every row is skipped or has the weight zero."""
    coreset = Coreset(reduction, draw(points, reduction))
    if coreset.is_crowded(reduction.size):
        coreset = coreset.redrawn(points, reduction.size)
    if coreset.is_crowded(few := sample_sizes.FEWEST_SEARCH_ROWS):  # Only its order must change.
        _, _, rows, weights = coreset.sample()
        with open_sample(rows, weights, 1, points.backend, points.executor.memory.cache) as held:
            coreset = coreset.redrawn(held, few)
    return coreset


def build_coreset(points: Points, metric: Metric, k: int, seed: int) -> Sample:
    """Return a coreset of the usual size for k clusters. A small input gives all its rows."""
    size = sample_sizes.coreset_rows(k, points.n_features)
    return draw_coreset(points, coreset_draw(points, metric, k, seed, size)).sample()


def _sensitivity(sample: Sample, metric: Metric, k: int, seed: int, backend: Backend) -> RowScore:
    """Cluster the sample roughly, and return the score that is each row's sensitivity.

    A row's fraction of its rough cluster is 1 / (number of clusters × that cluster's weight).
    """
    fit = sample_fit.SampleFit(sample, dense(sample.rows[:1]), metric, backend)
    breathing.grow(fit, min(k, sample_sizes.MOST_ROUGH_CENTRES), seed)
    weights = np.bincount(fit.labels, sample.weights, len(fit.centres))
    fractions = 1 / (np.count_nonzero(weights) * np.where(weights > 0, weights, weights.max()))
    inertia = metric.cost_factor * fit.inertia() or _TINY_INERTIA
    mean = ((weights / weights.sum())[:, None] * fit.centres).sum(axis=0, keepdims=True)
    middle = int(backend.costs(fit.centres, mean).argmin())
    return RowScore(NearestCentre(fit.centres, metric), fractions, inertia, middle)
