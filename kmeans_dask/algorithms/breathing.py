"""Escaping local optima on a sample, by breathing k-means (Fritzke, 2020).

A breath adds centres where the error is largest, descends, removes as many where they help least,
and descends again. After a breath that gains nothing, the next is shallower.
"""

import numpy as np

from kmeans_dask.algorithms.geometry import Geometry
from kmeans_dask.algorithms.lloyd import descend_sample
from kmeans_dask.chunked.opening import sample_points
from kmeans_dask.chunked.sampling import Picks
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook
from kmeans_dask.numerics.draws import derive, uniforms

#: Fritzke's depth. Large k starts deeper, and halves down to it.
_DEPTH = 5
#: No breath begins after this many rows × centres × features × iterations, or this many breaths.
_WORK, _MOST_BREATHS = 2**36, 40
#: A gain below this share of one cluster's cost is Lloyd's polish, and not a better optimum.
_LEAST_GAIN = 0.02


def breathe(sample: Picks, geometry: Geometry, centres: Array, seed: int, effort: float) -> Array:
    (n, d), k = sample.rows.shape, len(centres)
    iterations = effort * _WORK / (n * (k + 64) * (d + 16))
    with sample_points(sample.rows, sample.weights, k) as points:
        best, least, spent = descend_sample(points, geometry, centres)
        depth = min(max(_DEPTH, k // 8), k, n - k) if k > 1 else 0
        for breath in range(_MOST_BREATHS):
            if depth <= 0 or least == 0 or spent > iterations:
                break
            grown = _grow(sample, geometry, best, depth, derive(seed, breath))
            grown, _, inwards = descend_sample(points, geometry, grown)
            shrunk = _shrink(sample, geometry, grown, k)
            centres, cost, outwards = descend_sample(points, geometry, shrunk)
            spent += inwards + outwards
            if cost > least * (1 - _LEAST_GAIN / k):
                depth = max(_DEPTH, depth // 2) if depth > _DEPTH else depth - 1
            if cost < least:
                best, least = centres, cost
    return best


def _grow(sample: Picks, geometry: Geometry, centres: Array, count: int, seed: int) -> Array:
    """Add a row from each of the costliest clusters, drawn in proportion to its cost."""
    book = Codebook(centres)
    labels = geometry.assign(book, sample.rows)
    costs = geometry.costs(book, sample.rows, labels) * sample.weights
    errors = np.bincount(labels, costs, len(centres))
    chances = costs / uniforms(seed, sample.indices)
    worst = np.argsort(-errors, kind="stable")[: min(count, np.count_nonzero(errors))]
    rows = [np.where(labels == cluster, chances, -1).argmax() for cluster in worst]
    return np.concatenate([centres, sample.rows[rows]])


def _shrink(sample: Picks, geometry: Geometry, centres: Array, k: int) -> Array:
    """Drop the centres whose rows would lose least. Each one's neighbour must then stay."""
    labels, costs = geometry.two_nearest(Codebook(centres), sample.rows)
    utility = np.bincount(labels, (costs[:, 1] - costs[:, 0]) * sample.weights, len(centres))
    kept, spared = np.ones(len(centres), bool), set[int]()
    for centre in np.argsort(utility, kind="stable"):
        if kept.sum() > k and centre not in spared:
            kept[centre] = False
            gaps = geometry.distances(centres[centre, None], centres)[:, 0]
            spared.add(int(np.where(kept, gaps, np.inf).argmin()))
    return centres[kept]
