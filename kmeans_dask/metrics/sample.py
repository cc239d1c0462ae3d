"""The one sample behind the silhouette, the matching of clusters and the plots."""

from dataclasses import dataclass

import numpy as np

from kmeans_dask.chunked.chunks import through
from kmeans_dask.chunked.parts import Steps
from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.sampling import Picks, draw
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.draws import derive
from kmeans_dask.numerics.portable import sums_by_label

_FEWEST_ROWS, _MOST_ROWS, _ROWS_PER_CLUSTER = 4096, 20_000, 20


@dataclass(frozen=True)
class _Draw:
    size: int
    seed: int

    def __call__(self, points: Points) -> Picks:
        return draw(points, self.size, derive(self.seed, "scores"))


def sample_of(points: Points, k: int, seed: int) -> tuple[Picks, Picks]:
    """The same rows in the input's units and as features. Open points draw them only once."""
    size = min(max(_FEWEST_ROWS, _ROWS_PER_CLUSTER * k), _MOST_ROWS)
    sample = points.raw.remember(_Draw(size, seed))
    usable, features = features_of(points.steps, sample.rows)
    sample = sample.take(usable)
    return sample, sample._replace(rows=features)


def features_of(steps: Steps, rows: Array) -> tuple[Array, Array]:
    """Which rows have features, and those features."""
    features = through(steps, rows)
    usable = np.asarray(np.isfinite(features).all(axis=1))
    return usable, features[usable]


def means_of(sample: Picks, labels: Array, fallback: Array) -> Array:
    """Each cluster's mean in the sample, or its row of `fallback` if it has no rows there."""
    masses = np.bincount(labels, sample.weights, len(fallback))[:, None]
    sums = sums_by_label(sample.rows, sample.weights, labels, len(fallback))
    return np.divide(sums, masses, out=fallback.astype(float), where=masses > 0)
