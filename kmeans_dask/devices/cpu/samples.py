"""Sums over a sample, added in the order of its rows."""

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.devices.cpu.rows import Rows, as_rows, widen
from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.exact.arrays import Array, frozen


def sample_sums(rows: Array, weights: Array, labels: Array, n_labels: int) -> Array:
    out = np.zeros((n_labels, rows.shape[1]))
    weights, row = frozen(weights, np.float64), np.empty(rows.shape[1] + LANES)
    _sample_sums(as_rows(rows), weights, frozen(labels, np.int32), row, out)
    return out


@compiled
def _sample_sums(rows: Rows, weights: Array, labels: Array, row: Array, out: Array) -> None:
    for i in range(rows.n_rows):
        widen(rows, i * rows.n_features, rows.n_features, row)
        total, weight = out[labels[i]], weights[i]
        for j in range(len(total)):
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
