"""The search for absolute distances, and `exact.histograms`, compiled."""

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled, inner
from kmeans_dask.devices.cpu.direct import as_panels, manhattan_panel
from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.devices.interface import Search
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.exact.histograms import Histogram


class ManhattanSearch(Search):
    def nearest_few(self, rows: Array, count: int) -> tuple[Array, Array]:
        if count > 2:
            return super().nearest_few(rows, count)
        indices, costs = np.empty((len(rows), 2), np.int32), np.empty((len(rows), 2))
        panels = as_panels(self.centres)
        _two_nearest(frozen(rows), panels, len(self.centres), np.empty(LANES), indices, costs)
        return indices[:, :count], costs[:, :count]


@compiled
def _two_nearest(
    rows: Array, panels: Array, k: int, lanes: Array, indices: Array, costs: Array
) -> None:
    for i in range(len(rows)):
        nearest = runner_up = 0
        first = second = np.inf
        for p in range(len(panels)):
            manhattan_panel(rows[i], panels[p], lanes)
            for lane in range(min(LANES, k - p * LANES)):
                cost, centre = lanes[lane], p * LANES + lane
                runner_up = nearest if cost < first else centre if cost < second else runner_up
                nearest = centre if cost < first else nearest
                first, second = min(first, cost), min(second, max(first, cost))
        indices[i, 0], indices[i, 1] = nearest, runner_up
        costs[i, 0], costs[i, 1] = first, second


def count_values(
    histogram: Histogram, rows: Array, masses: Array, labels: Array, bounds: Array, by_rank: bool
) -> None:
    masses, labels = frozen(masses, np.int64), frozen(labels, np.int32)
    _count(histogram, frozen(rows), masses, labels, frozen(bounds), by_rank)


@inner
def _rank(value: float) -> int:
    bits = np.float64(abs(value)).view(np.int64) >> 1
    return int(bits if value > 0 else -bits)


@compiled
def _count(
    out: Histogram, rows: Array, masses: Array, labels: Array, bounds: Array, by_rank: bool
) -> None:
    bins = out.mass.shape[2]
    for i in range(len(rows)):
        c, mass = labels[i], masses[i] if len(masses) else 1
        for j in range(rows.shape[1] if mass else 0):
            value, low, high = np.float64(rows[i, j]), bounds[c, j, 0], bounds[c, j, 1]
            if low <= value <= high:
                share = (value - low) / (high - low)
                if by_rank and _rank(high) > _rank(low):
                    share = (_rank(value) - _rank(low)) / (_rank(high) - _rank(low))
                b = int(share * bins) if share < 1 else bins - 1
                out.mass[c, j, b] += mass
                out.least[c, j, b] = min(out.least[c, j, b], value)
                out.most[c, j, b] = max(out.most[c, j, b], value)
