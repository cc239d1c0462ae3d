"""`exact.cluster_sums`, compiled. Searches move a row as soon as they change its label."""

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled, inlined, inner
from kmeans_dask.devices.cpu.vectors import fused_multiply_add
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.exact.cluster_sums import ClusterSums

#: Below this many features, loops over them are too short to fill vectors.
_NARROW = 8
#: For a search that wants labels alone.
NO_SUMS = ClusterSums.zeros(0, np.empty((0, 0)))


def move_rows(
    sums: ClusterSums, rows: Array, weights: Array, sources: Array, targets: Array
) -> None:
    sources, targets = frozen(sources, np.int32), frozen(targets, np.int32)
    _move_all(sums, frozen(rows), frozen(weights), sources, targets, np.empty(rows.shape[1] + 1))


def means(sums: ClusterSums, fallback: Array) -> Array:
    found = fallback.copy()
    _divide(frozen(sums.limbs), sums.weights(), found)
    return found


@inlined
def move_row(
    sums: ClusterSums, row: Array, weight: float, source: int, target: int, rest: Array
) -> None:
    """Add a row to cluster `target`, and take it from `source` unless that is negative."""
    sums.counts[target] += 1
    if source >= 0:
        sums.counts[source] -= 1
    if len(row) >= _NARROW:
        _move_wide(sums, row, weight, source, target, rest)
        return
    for j in range(len(row) + 1):
        value = weight * row[j] if j < len(row) else weight
        for limb in range(len(sums.splitters)):
            part = (value + sums.splitters[limb, j]) - sums.splitters[limb, j]
            value -= part
            sums.limbs[np.uint32(target), limb, j] += part
            if source >= 0:
                sums.limbs[np.uint32(source), limb, j] -= part


@inner
def _move_wide(
    sums: ClusterSums, row: Array, weight: float, source: int, target: int, rest: Array
) -> None:
    for j in range(len(row)):
        rest[j] = weight * row[j]
    rest[len(row)] = weight
    for limb in range(len(sums.splitters)):
        splitters, gains = sums.splitters[limb], sums.limbs[target, limb]
        losses = sums.limbs[max(source, 0), limb]
        for j in range(len(rest)):
            part = (rest[j] + splitters[j]) - splitters[j]
            rest[j] -= part
            gains[j] += part
            if source >= 0:
                losses[j] -= part


@compiled
def _move_all(
    sums: ClusterSums, rows: Array, weights: Array, sources: Array, targets: Array, rest: Array
) -> None:
    for i in range(len(rows)):
        move_row(sums, rows[i], weights[i] if len(weights) else 1.0, sources[i], targets[i], rest)


@compiled
def _divide(limbs: Array, weights: Array, means: Array) -> None:
    for c in range(len(limbs)):
        if weights[c] > 0:
            for j in range(means.shape[1]):
                total = error = 0.0
                for limb in range(limbs.shape[1]):
                    part, before = limbs[c, limb, j], total
                    total += part
                    added = total - before
                    error += (before - (total - added)) + (part - added)
                mean = total / weights[c]
                remainder = fused_multiply_add(-mean, weights[c], total) + error
                means[c, j] = mean + remainder / weights[c]
