"""Pairing a new model's clusters with an old one's, in memory that grows only with k."""

import numpy as np
import scipy.optimize
import scipy.sparse

from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array

#: Gains are small whole numbers, on which the sparse solver is sure to end. Overlap counts in
#: sixteenths of an average row, and nearness in this many levels below that.
_UNITS_PER_ROW, _NEARNESS_LEVELS = 16, 64
#: Pairs of clusters that are compared at once: 8 MB.
_MOST_PAIRS = 2**20
#: With more pairs left, the best pairing takes too long, and rounds of near ones come first.
_MOST_FOR_BEST_PAIRING = 2**26
#: A round in which each has so many choices usually pairs half, and the next costs a quarter.
_CHOICES, _LEAST_PAIRED = 8, 1 / 8


def partners_of(
    new: Array, old: Array, weights: Array, places: Array, old_places: Array, device: Device
) -> Array:
    """Each new cluster's old one, or -1, from the labels that both give to a sample.

    Most rows keep their number. Nearness decides where the sample does not.
    """
    partners = np.full(len(places), -1)
    if len(new):
        partners = _by_overlap(new, old, weights, places, old_places, device)
    single = np.flatnonzero(partners < 0)
    free = np.setdiff1d(np.arange(len(old_places)), partners)
    while len(single) * len(free) > _MOST_FOR_BEST_PAIRING:
        found, matched = _near_pairs(places[single], old_places[free], device)
        partners[single[found]] = free[matched]
        single, free = np.delete(single, found), np.delete(free, matched)
    while len(single) and len(free):
        batch, single = np.split(single, [max(1, _MOST_PAIRS // len(free))])
        gaps = np.sqrt(device.costs(places[batch], old_places[free]))
        found, matched = scipy.optimize.linear_sum_assignment(gaps)
        partners[batch[found]] = free[matched]
        free = np.delete(free, matched)
    return partners


def _near_pairs(places: Array, old_places: Array, device: Device) -> tuple[Array, Array]:
    """Each takes the first of its nearest few that is free. Nearer ones choose first."""
    nearest, costs = device.search(old_places).nearest_few(places, min(_CHOICES, len(old_places)))
    partners, is_free = np.full(len(places), -1), np.ones(len(old_places), bool)
    for wanted, gaps in zip(nearest.T, costs.T, strict=True):
        asking = np.flatnonzero((partners < 0) & is_free[wanted])
        asking = asking[np.argsort(gaps[asking], kind="stable")]
        taken, first = np.unique(wanted[asking], return_index=True)
        partners[asking[first]], is_free[taken] = taken, False
    if np.count_nonzero(partners >= 0) < _LEAST_PAIRED * min(len(places), len(old_places)):
        # All want the same few, so nearness says little.
        single, free = np.flatnonzero(partners < 0), np.flatnonzero(is_free)
        partners[single[: len(free)]] = free[: len(single)]
    return np.flatnonzero(partners >= 0), partners[partners >= 0]


def _by_overlap(
    new: Array, old: Array, weights: Array, places: Array, old_places: Array, device: Device
) -> Array:
    """The best pairing among clusters that share a row."""
    k, k_old = len(places), len(old_places)
    pairs, pair_of_row = np.unique(new.astype(np.int64) * k_old + old, return_inverse=True)
    ours, theirs = np.divmod(pairs, k_old)
    overlap = np.ceil(np.bincount(pair_of_row, weights / weights.mean()) * _UNITS_PER_ROW)
    gaps = np.empty(len(pairs))
    step = max(1, _MOST_PAIRS // places.shape[1])
    for here in (slice(start, start + step) for start in range(0, len(pairs), step)):
        gaps[here] = device.own_costs(places[ours[here]], old_places, theirs[here])
    nearness = np.argsort(np.argsort(-gaps, kind="stable")) * _NEARNESS_LEVELS // len(gaps)
    # Each new cluster may also stay single, in a column of its own, for the least gain.
    gains = np.append(overlap * _NEARNESS_LEVELS + nearness, np.ones(k))
    rows = np.append(ours, np.arange(k))
    columns = np.append(theirs, k_old + np.arange(k))
    edges = rows.astype(np.int32), columns.astype(np.int32)
    graph = scipy.sparse.csr_array((gains, edges), (k, k_old + k))
    _, matched = scipy.sparse.csgraph.min_weight_full_bipartite_matching(graph, maximize=True)
    return np.where(matched < k_old, matched, -1).astype(np.int64)
