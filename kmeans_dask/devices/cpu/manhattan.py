"""The search for absolute distances, and `exact.histograms`, compiled."""

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled, inner
from kmeans_dask.devices.cpu.direct import DirectSearch
from kmeans_dask.devices.cpu.rows import Rows, as_rows, widen
from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.exact.histograms import Histogram


class ManhattanSearch(DirectSearch):
    def least_of(self, costs: Array, count: int) -> Array:
        if count > 2:
            return super().least_of(costs, count)
        indices = np.empty((len(costs), 2), np.int32)
        _two_least(frozen(costs), indices)
        return indices[:, :count]


@compiled
def _two_least(costs: Array, indices: Array) -> None:
    for i in range(len(costs)):
        nearest = runner_up = 0
        first = second = np.inf
        for centre in range(costs.shape[1]):
            cost = costs[i, centre]
            runner_up = nearest if cost < first else centre if cost < second else runner_up
            nearest = centre if cost < first else nearest
            first, second = min(first, cost), min(second, max(first, cost))
        indices[i, 0], indices[i, 1] = nearest, runner_up


def count_values(
    histogram: Histogram, rows: Array, masses: Array, labels: Array, bounds: Array, by_rank: bool
) -> None:
    masses, labels = frozen(masses, np.int64), frozen(labels, np.int32)
    row = np.empty(rows.shape[1] + LANES)
    _count(histogram, as_rows(rows), masses, labels, frozen(bounds), by_rank, row)


@inner
def _rank(value: float) -> int:
    bits = np.float64(abs(value)).view(np.int64) >> 1
    return int(bits if value > 0 else -bits)


@compiled
def _count(
    out: Histogram,
    rows: Rows,
    masses: Array,
    labels: Array,
    bounds: Array,
    by_rank: bool,
    row: Array,
) -> None:
    bins, d = out.mass.shape[2], rows.n_features
    for i in range(rows.n_rows):
        widen(rows, i * d, d, row)
        c, mass = labels[i], masses[i] if len(masses) else 1
        for j in range(d if mass else 0):
            value, low, high = row[j], bounds[c, j, 0], bounds[c, j, 1]
            if low <= value <= high:
                share = (value - low) / (high - low)
                if by_rank and _rank(high) > _rank(low):
                    share = (_rank(value) - _rank(low)) / (_rank(high) - _rank(low))
                b = int(share * bins) if share < 1 else bins - 1
                out.mass[c, j, b] += mass
                out.least[c, j, b] = min(out.least[c, j, b], value)
                out.most[c, j, b] = max(out.most[c, j, b], value)
