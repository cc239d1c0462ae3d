"""Landmarks: the few rows through which every row's kernel features are found."""

import numpy as np

from kmeans_dask.algorithms.euclidean import Euclidean
from kmeans_dask.algorithms.lloyd import descend_sample
from kmeans_dask.chunked.opening import sample_points
from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.sampling import Picks, draw
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.draws import derive
from kmeans_dask.numerics.greedy import greedy_rows

_MOST_ROWS, _MOST_VALUES, _ROWS_PER_LANDMARK = 100_000, 2**23, 20
#: m × m matrices of float64 that a fit holds at once.
_MATRICES = 8


def sample_for(points: Points, n_landmarks: int, seed: int) -> Picks:
    """Rows to place landmarks on. It first refuses a number that cannot fit in memory."""
    m = min(n_landmarks, points.n_rows)
    purpose = f"A kernel on {m:,} landmarks"
    points.engine.memory.require(8 * _MATRICES * m * m, purpose, "lower n_components")
    size = max(min(_MOST_ROWS, _MOST_VALUES // points.n_features), 8 * m)
    return draw(points, size, derive(seed, "landmarks"))


def distinct(sample: Picks, n_landmarks: int) -> tuple[Array, Array]:
    """Enough of the sample's rows to place landmarks on, each once, with their total weights."""
    sample = sample.take(slice(_ROWS_PER_LANDMARK * n_landmarks))
    rows = np.ascontiguousarray(sample.rows + 0)  # Adding zero drops the sign of -0.
    keys = rows.view(f"V{rows[0].nbytes}").ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return rows[first[order]], np.bincount(inverse, sample.weights)[order]


def spread_over(rows: Array, weights: Array, count: int, seed: int) -> Array:
    """Landmarks from a short k-means, which cover the rows more evenly than a draw does."""
    if count >= len(rows):
        return rows.astype(np.float64)
    start = greedy_rows(rows, weights, count, derive(seed, "spread"), per_round=4)
    with sample_points(rows, weights, count) as sample:
        return descend_sample(sample, Euclidean(), rows[start].astype(np.float64), 10)[0]
