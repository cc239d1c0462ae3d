"""Starting centres. Each method takes (points, geometry, k, seed)."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from kmeans_dask.algorithms.breathing import breathe
from kmeans_dask.algorithms.geometry import Geometry
from kmeans_dask.algorithms.lloyd import descend_sample
from kmeans_dask.algorithms.summary import greedy_centres, summarise
from kmeans_dask.chunked.chunks import Chunk
from kmeans_dask.chunked.opening import sample_points
from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.sampling import Picks, draw
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook
from kmeans_dask.numerics.draws import derive
from kmeans_dask.numerics.tally import weight_by_label

#: Bahmani and others (2012) found five rounds of 2k candidates enough.
_ROUNDS, _CANDIDATES_PER_CLUSTER = 5, 2


def random_rows(points: Points, geometry: Geometry, k: int, seed: int) -> Array:
    rows = draw(points, k, derive(seed, "random")).rows.astype(np.float64)
    return rows[np.arange(k) % len(rows)]


def plus_plus(points: Points, geometry: Geometry, k: int, seed: int) -> Array:
    return greedy_centres(summarise(points, geometry, k, seed), geometry, k, derive(seed, "greedy"))


def _masses(geometry: Geometry, book: Codebook, chunk: Chunk) -> Array:
    return weight_by_label(geometry.assign(book, chunk.rows), chunk.weights, len(book.centres))


def parallel(points: Points, geometry: Geometry, k: int, seed: int) -> Array:
    """k-means||: draw candidates by their cost, weigh them by their rows, and cluster them."""
    rows = draw(points, 1, derive(seed, "first")).rows
    for turn in range(_ROUNDS):
        cost = functools.partial(geometry.own_costs, Codebook(rows))
        picks = draw(points, _CANDIDATES_PER_CLUSTER * k, derive(seed, "round", turn), cost)
        rows = np.concatenate([rows, picks.rows])
    masses = points.map_reduce(functools.partial(_masses, geometry, Codebook(rows)), operator.add)
    order = np.argsort(-masses, kind="stable")[: np.count_nonzero(masses)]
    candidates = Picks(order, order, rows[order], masses[order])
    centres = greedy_centres(candidates, geometry, k, derive(seed, "greedy"))
    with sample_points(candidates.rows, candidates.weights, k) as sample:
        return descend_sample(sample, geometry, centres)[0]


def breathed(points: Points, geometry: Geometry, k: int, seed: int, effort: float = 1) -> Array:
    summary = summarise(points, geometry, k, seed)
    centres = greedy_centres(summary, geometry, k, derive(seed, "greedy"))
    return breathe(summary, geometry, centres, derive(seed, "breathe"), effort)


METHODS: dict[str, Callable[[Points, Geometry, int, int], Array]] = {
    "auto": breathed,
    "k-means++": plus_plus,
    "k-means||": parallel,
    "random": random_rows,
}
