"""A weighted sample that stands for all the rows, and cannot miss a small far group.

A row's chance follows its sensitivity (Feldman and Langberg, 2011): its share of the cost of a
rough clustering, plus an equal share of its rough cluster. A far group that the rough clustering
missed carries most of that cost, and so it is drawn with certainty.
"""

import functools

import numpy as np

from kmeans_dask.algorithms.geometry import Geometry
from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.profile import profile
from kmeans_dask.chunked.sampling import Picks, draw
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook
from kmeans_dask.numerics.draws import derive
from kmeans_dask.numerics.greedy import greedy_rows, rounds_within
from kmeans_dask.numerics.tally import weight_by_label

_LEAST_ROWS = 2**13
_ROWS_PER_CLUSTER = 128
#: Wide rows get fewer per cluster, down to the second number.
_MOST_VALUES, _FEWEST_PER_CLUSTER = 2**24, 8
#: A rough clustering only needs to find the far groups.
_MOST_ROUGH_CENTRES = 128
#: Rows × features × rounds of greedy seeding: about half a second.
_GREEDY_WORK = 2**29


def summary_rows(k: int, n_features: int) -> int:
    wanted = max(_LEAST_ROWS, _ROWS_PER_CLUSTER * k)
    return max(min(wanted, _MOST_VALUES // n_features), _FEWEST_PER_CLUSTER * k)


def _sensitivity(
    geometry: Geometry, book: Codebook, cost: float, shares: Array, rows: Array
) -> Array:
    labels = geometry.assign(book, rows)
    return geometry.costs(book, rows, labels) / cost + shares[labels]


def summarise(points: Points, geometry: Geometry, k: int, seed: int) -> Picks:
    """In two passes; or all the rows, in one, if they are few."""
    size = summary_rows(k, points.n_features)
    if profile(points).n_rows <= size:
        return draw(points, size, derive(seed, "all"))
    rough_k = min(k, _MOST_ROUGH_CENTRES)
    sample = draw(points, min(size, 32 * rough_k + 1024), derive(seed, "uniform"))
    book = Codebook(greedy_centres(sample, geometry, rough_k, derive(seed, "rough")))
    labels = geometry.assign(book, sample.rows)
    cost = float((geometry.costs(book, sample.rows, labels) * sample.weights).sum())
    masses = weight_by_label(labels, sample.weights, rough_k)
    shares = 1 / (np.count_nonzero(masses) * np.where(masses > 0, masses, masses.max()))
    score = functools.partial(_sensitivity, geometry, book, cost or 2.0**-500, shares)
    return draw(points, size, derive(seed, "sensitive"), score, least_total=1.0)


def greedy_centres(sample: Picks, geometry: Geometry, k: int, seed: int) -> Array:
    """Greedy k-means++ with bounded effort. Any first part of a sample is itself a sample."""
    d = sample.rows.shape[1]
    if len(sample.rows) > (size := max(4 * k, 2 * _GREEDY_WORK // (k * d))):
        sample = sample.take(slice(size))
    per_round = rounds_within(_GREEDY_WORK, len(sample.rows), d, k)
    chosen = greedy_rows(sample.rows, sample.weights, k, seed, geometry.manhattan, per_round)
    return sample.rows[chosen].astype(np.float64)
