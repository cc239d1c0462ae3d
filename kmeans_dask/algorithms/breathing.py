"""Escaping local optima on a sample, by breathing k-means (Fritzke, 2020).

A breath adds centres where the error is largest and at far rows, descends, removes as many where
they help least, and descends again. After a breath that gains nothing, the next is shallower.
"""

import numpy as np

from kmeans_dask.algorithms.geometry import Geometry
from kmeans_dask.algorithms.lloyd import descend_sample
from kmeans_dask.algorithms.summary import greedy_centres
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
#: While each breath gains this share of one cluster's cost, this many more iterations may follow.
_CLEAR_GAIN, _OVERTIME = 0.25, 100
#: Far rows are chosen from among this many times as many of the costliest.
_POOL = 16
#: Among few rows, optima differ by single rows, which no breath moves. Restarts are cheap there.
_RESTART_ROWS, _MOST_RESTARTS = 512, 16


def breathe(
    sample: Picks, geometry: Geometry, centres: Array, seed: int, effort: float, warm: bool = False
) -> Array:
    """Centres that are `warm` come from a good optimum, so one breath without gain ends it."""
    (n, d), k = sample.rows.shape, len(centres)
    iterations = effort * _WORK / (n * (k + 64) * (d + 16))
    with sample_points(sample.rows, sample.weights, k) as points:
        best, least, spent = descend_sample(points, geometry, centres)
        for again in range(min(_MOST_RESTARTS, _RESTART_ROWS // n) if 1 < k < n else 0):
            start = greedy_centres(sample, geometry, k, derive(seed, "again", again))
            centres, cost, _ = descend_sample(points, geometry, start)
            if cost < least:
                best, least = centres, cost
        depth = min(max(_DEPTH, k // 8), k, n - k) if k > 1 else 0
        paying = True
        for breath in range(_MOST_BREATHS):
            if depth <= 0 or least == 0 or spent > iterations + paying * effort * _OVERTIME:
                break
            grown = _grow(sample, geometry, best, depth, derive(seed, breath))
            centres, _, inwards = descend_sample(points, geometry, grown)
            while len(centres) > k:
                centres, spent = _shrink(sample, geometry, centres, k), spent + 1
            centres, cost, outwards = descend_sample(points, geometry, centres)
            spent, paying = spent + inwards + outwards, cost < least * (1 - _CLEAR_GAIN / k)
            if cost > least * (1 - _LEAST_GAIN / k):
                depth = 0 if warm else max(_DEPTH, depth // 2) if depth > _DEPTH else depth - 1
            if cost < least:
                best, least = centres, cost
    return best


def thin(sample: Picks, geometry: Geometry, centres: Array, k: int) -> Array:
    """The k centres that help most."""
    while len(centres) > k:
        centres = _shrink(sample, geometry, centres, k)
    return centres


def _grow(sample: Picks, geometry: Geometry, centres: Array, count: int, seed: int) -> Array:
    """Add a row from each of the costliest clusters, drawn in proportion to its cost.

    With many features, a large cluster's noise outweighs a small group that has no centre. Such a
    group shows only in how far its rows are, so all but the shallowest breath add far rows too.
    """
    book = Codebook(centres)
    labels = geometry.assign(book, sample.rows)
    own = geometry.costs(book, sample.rows, labels)
    costs, room = own * sample.weights, min(len(centres), len(own) - len(centres)) - count
    errors = np.bincount(labels, costs, len(centres))
    chances = costs / uniforms(seed, sample.indices)
    worst = np.argsort(-errors, kind="stable")[: min(count, np.count_nonzero(errors))]
    rows = [np.where(labels == cluster, chances, -1).argmax() for cluster in worst]
    far = _far_rows(sample.rows, geometry, own, min(count - 1, room))
    chosen = np.array(list(dict.fromkeys([*rows, *far])), int)
    # A row's own noise can put it farther from its group than the old centre is. Halfway is nearer.
    old = centres[labels[chosen]]
    return np.concatenate([centres, geometry.project((old + sample.rows[chosen]) / 2, old)])


def _far_rows(rows: Array, geometry: Geometry, costs: Array, count: int) -> list[int]:
    """Each is the farthest from the centres and from those before it."""
    pool = np.argsort(-costs, kind="stable")[: _POOL * count]
    rows, gaps, chosen = rows[pool], geometry.as_distance(costs[pool]), list[int]()
    while len(chosen) < count and gaps.max() > 0:
        chosen.append(pool[farthest := gaps.argmax()])
        row = rows[farthest, None].astype(np.float64)
        gaps = np.minimum(gaps, geometry.distances(row, rows)[:, 0])
    return chosen


def _shrink(sample: Picks, geometry: Geometry, centres: Array, k: int) -> Array:
    """Drop up to the surplus over k, from the centres whose rows would lose least.

    Each one's neighbour must stay, until its worth has been measured again.
    """
    labels, costs = geometry.two_nearest(Codebook(centres), sample.rows)
    utility = np.bincount(labels, (costs[:, 1] - costs[:, 0]) * sample.weights, len(centres))
    kept, spared = np.ones(len(centres), bool), set[int]()
    for centre in np.argsort(utility, kind="stable")[: len(centres) - k]:
        if centre not in spared:
            kept[centre] = False
            gaps = geometry.distances(centres[centre, None], centres)[:, 0]
            spared.add(int(np.where(kept, gaps, np.inf).argmin()))
    return centres[kept]
