"""Whitening by the data's covariance, after which Euclidean distance is Mahalanobis distance."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.chunked.chunks import Chunk, Step
from kmeans_dask.chunked.points import Points
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.columns import Columns, describe
from kmeans_dask.numerics.portable import products

#: A column is dependent if the others leave less than this share of its variance unexplained.
_DEPENDENT = 1e-13


@dataclass(frozen=True, eq=False)
class Whitening(Step):
    mean: Array
    forward: Array  #: (rank, features)
    backward: Array  #: (features, rank)

    def __call__(self, rows: Array) -> Array:
        return products(rows - self.mean, self.forward)

    def width(self, n_features: int) -> int:
        return len(self.forward)

    def invert(self, rows: Array) -> Array:
        return products(rows, self.backward) + self.mean


class _Moments(NamedTuple):
    columns: Columns
    scatter: Array

    def plus(self, other: "_Moments") -> "_Moments":
        a, b = self.columns, other.columns
        step, harmonic = b.mean - a.mean, a.weight * b.weight / (a.weight + b.weight or 1)
        return _Moments(a.plus(b), self.scatter + other.scatter + harmonic * np.outer(step, step))


def _moments(chunk: Chunk) -> _Moments:
    columns = describe(chunk.rows, chunk.weights)
    centred = (chunk.rows - columns.mean).T
    return _Moments(columns, products(chunk.weighted(centred), centred))


def fit_whitening(points: Points) -> Whitening:
    """One pass, and a pivoted Cholesky factorisation that leaves out dependent columns."""
    d, engine = points.n_features, points.engine
    threads = -(-engine.backend.threads // engine.backend.processes)
    engine.memory.require(64 * threads * d * d, f"A covariance of {d:,} features", "use fewer")
    columns, scatter = points.map_reduce(_moments, _Moments.plus)
    left = scatter / (columns.weight or 1)
    stored: Any = points.source.dtype if points.source.dtype.kind == "f" else np.dtype(float)
    # What the stored type's rounding leaves unexplained is no independent direction either.
    rounding = min(float(np.finfo(stored).eps), 2.0**-23) * columns.largest
    floor = np.fmax(_DEPENDENT * d * left.diagonal() + np.square(rounding), 1e-300)
    residuals, forward, backward = np.eye(d), [], []
    while (shares := left.diagonal() / floor).max() > 1:
        pivot = shares.argmax()
        spread = np.sqrt(left[pivot, pivot])
        backward.append(left[:, pivot] / spread)
        forward.append(residuals[pivot] / spread)
        left -= np.outer(backward[-1], backward[-1])
        residuals -= np.outer(backward[-1], forward[-1])
    if not forward:  # Every column is constant.
        return Whitening(columns.mean, np.zeros((1, d)), np.zeros((d, 1)))
    return Whitening(columns.mean, np.array(forward), np.array(backward).T)
