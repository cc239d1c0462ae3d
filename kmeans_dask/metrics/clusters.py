"""Scores over every row, in two passes: one for the clusters' means, and one about them."""

import functools
from typing import NamedTuple

import numpy as np

from kmeans_dask.algorithms.geometry import Geometry
from kmeans_dask.chunked.chunks import Chunk
from kmeans_dask.chunked.points import Points, add_each
from kmeans_dask.metrics.agreement import Contingency, count_pairs, merge_pairs
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook
from kmeans_dask.numerics.direct import all_costs, own_costs
from kmeans_dask.numerics.neighbours import nearest_members
from kmeans_dask.numerics.portable import sums_by_label
from kmeans_dask.numerics.tally import weight_by_label

_NEAREST_ROWS = 3


class Clusters(NamedTuple):
    """By cluster. Costs and distances are weighted totals, in the model's own distance."""

    sizes: Array
    weights: Array
    sums: Array
    costs: Array
    distances: Array
    nearest: Array  #: Indices of the rows nearest to the centre,
    nearest_costs: Array  #: with infinity here where a cluster has too few.
    pairs: Contingency

    def plus(self, other: "Clusters") -> "Clusters":
        nearest = np.hstack([self.nearest, other.nearest])
        costs = np.hstack([self.nearest_costs, other.nearest_costs])
        order = np.lexsort((nearest, costs))[:, :_NEAREST_ROWS]
        best = [np.take_along_axis(values, order, 1) for values in (nearest, costs)]
        totals = add_each(self[:5], other[:5])
        return Clusters._make((*totals, *best, merge_pairs(self.pairs, other.pairs)))


def _of_chunk(geometry: Geometry, book: Codebook, chunk: Chunk) -> Clusters:
    labels, k = geometry.assign(book, chunk.rows), len(book.centres)
    costs = geometry.costs(book, chunk.rows, labels)
    places, least = nearest_members(labels, costs, k, _NEAREST_ROWS)
    nearest = chunk.select(places.ravel()).indices.reshape(k, -1) if len(labels) else places
    sizes = np.bincount(labels, minlength=k)
    return Clusters(
        sizes,
        weight_by_label(labels, chunk.weights, k) if len(chunk.weights) else sizes,
        sums_by_label(chunk.rows, chunk.weights, labels, k),
        np.bincount(labels, chunk.weighted(costs), k),
        np.bincount(labels, chunk.weighted(geometry.as_distance(costs)), k),
        nearest,
        least,
        count_pairs(labels, chunk.reference),
    )


def survey(points: Points, geometry: Geometry, book: Codebook) -> Clusters:
    return points.map_reduce(functools.partial(_of_chunk, geometry, book), Clusters.plus)


def _about_means(
    geometry: Geometry, book: Codebook, means: Array, chunk: Chunk
) -> tuple[Array, float]:
    labels = geometry.assign(book, chunk.rows)
    squares = own_costs(chunk.rows, means, labels)
    distances = np.bincount(labels, chunk.weighted(np.sqrt(squares)), len(means))
    return distances, float(chunk.weighted(squares).sum())


def separation(
    points: Points, geometry: Geometry, book: Codebook, found: Clusters
) -> dict[str, float | None]:
    """Calinski-Harabasz and Davies-Bouldin. Both are Euclidean, and about the clusters' means."""
    used = found.weights > 0
    k, n, weights = int(used.sum()), int(found.sizes.sum()), found.weights[used]
    if not 1 < k < n:
        return {"calinski_harabasz": None, "davies_bouldin": None}
    means = found.sums / np.where(used, found.weights, 1)[:, None]
    about = functools.partial(_about_means, geometry, book, means)
    distances, within = points.map_reduce(about, add_each)
    means, spreads = means[used], distances[used] / weights
    middle = found.sums.sum(axis=0) / weights.sum()
    between = (weights * all_costs(means, middle[None])[:, 0]).sum()
    worst = []
    for start in range(0, k, 256):
        gaps = np.sqrt(all_costs(means[start : start + 256], means))
        ratios = (spreads[start : start + 256, None] + spreads) / np.where(gaps > 0, gaps, np.inf)
        worst.append(ratios.max(axis=1))
    return {
        "calinski_harabasz": float(between * (n - k) / (within * (k - 1))) if within else None,
        "davies_bouldin": float(np.concatenate(worst).mean()),
    }
