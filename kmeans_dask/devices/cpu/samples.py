"""Sums over a sample, added in the order of its rows."""

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.exact.arrays import Array, frozen


def sample_sums(rows: Array, weights: Array, labels: Array, n_labels: int) -> Array:
    out = np.zeros((n_labels, rows.shape[1]))
    _sample_sums(frozen(rows), frozen(weights, np.float64), frozen(labels, np.int32), out)
    return out


@compiled
def _sample_sums(rows: Array, weights: Array, labels: Array, out: Array) -> None:
    for i in range(len(rows)):
        row, total, weight = rows[i], out[labels[i]], weights[i]
        for j in range(len(row)):
            total[j] += weight * row[j]


def capped_totals(costs: Array, caps: Array, weights: Array) -> Array:
    totals = np.zeros(costs.shape[1])
    _capped_totals(frozen(costs), frozen(caps), frozen(weights, np.float64), totals)
    return totals


@compiled
def _capped_totals(costs: Array, caps: Array, weights: Array, totals: Array) -> None:
    for i in range(len(costs)):
        cap, weight = caps[i], weights[i]
        for column in range(costs.shape[1]):
            totals[column] += weight * (costs[i, column] if costs[i, column] < cap else cap)
