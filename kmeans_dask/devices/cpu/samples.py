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


def best_candidates(
    candidates: Array, costs: Array, least: Array, weights: Array, count: int
) -> list[int]:
    given = frozen(candidates, np.int64), frozen(costs), frozen(weights, np.float64)
    chosen = np.empty(count, np.int64)
    n_chosen = _best_candidates(*given, least, np.empty(len(candidates)), chosen)
    return list(chosen[:n_chosen].tolist())


@compiled
def _best_candidates(
    candidates: Array, costs: Array, weights: Array, least: Array, totals: Array, chosen: Array
) -> int:
    for turn in range(len(chosen)):
        for column in range(len(totals)):
            totals[column] = 0
        for i in range(len(costs)):
            cap, weight = least[i], weights[i]
            for column in range(len(totals)):
                totals[column] += weight * (costs[i, column] if costs[i, column] < cap else cap)
        best, first_fresh = 0, -1
        for column in range(len(totals)):
            best = column if totals[column] < totals[best] else best
            if first_fresh < 0 and least[candidates[column]] > 0:
                first_fresh = column
        if first_fresh < 0:
            return turn
        gain_shows = least[candidates[best]] > 0
        best = best if gain_shows else first_fresh
        chosen[turn] = candidates[best]
        for i in range(len(costs)):
            least[i] = min(least[i], costs[i, best])
        if not gain_shows:
            return turn + 1
    return len(chosen)
