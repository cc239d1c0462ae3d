"""Offsets that keep equal rows together, where the best assignment would part them.

That is a packing problem, so this is a search. A cluster outside its bounds moves its price just
past the groups of rows that must go or come, and a random way on towards the next. As in an
auction, that makes its neighbours pass the trouble on, and not always straight back.
"""

import numpy as np

from kmeans_dask.algorithms.pricing import CANDIDATES, Sizes
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.draws import uniforms
from kmeans_dask.model.offsets import Offsets

#: Where the bounds leave room for a group, a few bids of each cluster are enough.
_BIDS_PER_CLUSTER = 40
#: Prices first move by up to this share of the costs, far above rounding, to break every tie.
_NOISE = 2.0**-30


def with_groups_whole(
    assigner: Offsets, rows: Array, sizes: Sizes, seed: int, device: Device
) -> Offsets | None:
    """`rows` are padded. None if the search finds no offsets that meet the sizes."""
    k = assigner.n_clusters
    search = device.search(assigner.lifted.centres, n_rows=len(rows))
    candidates, totals = search.nearest_few(rows, min(CANDIDATES, k))
    draws = uniforms(seed, np.arange(2 * k * (1 + _BIDS_PER_CLUSTER))).reshape(-1, 2)
    rises = draws[:k, 0] * _NOISE * float(device.total(totals[:, -1])) / len(rows)
    by_cluster = np.argsort(candidates.ravel(), kind="stable") // candidates.shape[1]
    listing = np.split(by_cluster, np.bincount(candidates.ravel(), minlength=k).cumsum()[:-1])

    def homes_of(which: Array) -> Array:
        return candidates[which, (totals[which] + rises[candidates[which]]).argmin(axis=1)]

    homes = homes_of(np.arange(len(rows)))
    counts = np.bincount(homes, minlength=k)
    for pick, share in draws[k:]:
        outside = np.flatnonzero((counts < sizes.least) | (counts > sizes.most))
        if not len(outside):
            prices = assigner.prices + np.append(rises, 0)
            return Offsets(assigner.centres, assigner.metric, {"prices": prices})
        cluster = outside[int(pick * len(outside))]
        near = listing[cluster]
        is_own = candidates[near] == cluster
        best_other = np.where(is_own, np.inf, totals[near] + rises[candidates[near]]).min(axis=1)
        wanted = int(np.clip(counts[cluster], sizes.least[cluster], sizes.most[cluster]))
        rise = _bid(best_other - totals[near][is_own], wanted, wanted > counts[cluster], share)
        if rise is not None:
            rises[cluster], before = rise, homes[near]
            homes[near] = homes_of(near)
            counts += np.bincount(homes[near], minlength=k) - np.bincount(before, minlength=k)
    return None


def _bid(limits: Array, wanted: int, is_growing: bool, share: float) -> float | None:
    """A rise that gives the wanted size or the next beyond. Below its limit, a row stays."""
    steps, counts = np.unique(limits, return_counts=True)
    if len(steps) < 2:
        return None
    sizes = (len(limits) - counts.cumsum())[:-1]  # In each gap between two steps.
    gap = np.count_nonzero(sizes >= wanted) - 1 if is_growing else np.count_nonzero(sizes > wanted)
    low, high = steps[np.clip(gap, 0, len(sizes) - 1) :][:2]
    return float(low + (high - low) * share)
