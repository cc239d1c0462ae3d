"""A small sample in the lanes, where every distance costs less than preparing a filter."""

import numpy as np

from kmeans_dask.devices.cpu.cluster_sums import divide, move_row
from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.devices.cpu.direct import ABREAST, as_panels, squared_tile
from kmeans_dask.devices.cpu.rows import Rows, as_rows
from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.devices.interface import Device, SmallSample
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums


class PanelSample(SmallSample):
    def __init__(self, device: Device, rows: Array, weights: Array, splitters: Array) -> None:
        super().__init__(device, rows, weights, splitters)
        self._rows, self._panels = as_rows(rows), as_panels(rows)
        width = len(self._panels) * LANES
        self._padded = np.empty((0, 0))  #: The centres, and more to fill the last tile.
        self._tile = np.empty((ABREAST, width))
        self._labels, self._least = np.empty(width, np.int32), np.empty((2, width))
        # Sums are exact, so those of one call serve the next, whatever its centres.
        self._summed = np.full(len(rows), -1, np.int32)
        self._sums = ClusterSums.zeros(0, splitters)

    def _search(self, centres: Array) -> None:
        if len(self._padded) < len(centres) + ABREAST:
            self._padded = np.zeros((2 * len(centres) + ABREAST, centres.shape[1]))
        self._padded[: len(centres)] = centres
        found = self._tile, self._labels, self._least
        _two_least(self._padded, len(centres), self._panels, 1.0, *found)

    def two_least(self, centres: Array) -> tuple[Array, Array]:
        self._search(centres)
        return self._labels[: len(self.rows)].copy(), self._least[:, : len(self.rows)].T.copy()

    def step(self, centres: Array) -> tuple[Array, Array, float]:
        if len(self._sums.counts) != len(centres):
            self._sums = ClusterSums.zeros(len(centres), self.splitters)
            self._summed.fill(-1)
        self._search(centres)
        means, masses = np.empty(centres.shape), np.empty(len(centres))
        state = self._labels, self._least, self._summed
        found = _step(self._rows, self.weights, state, self._sums, self._padded, means, masses)
        return means, masses, found


@compiled
def _two_least(
    centres: Array, k: int, panels: Array, one: float, tile: Array, labels: Array, least: Array
) -> None:
    first, second = least[0], least[1]
    for i in range(len(labels)):
        first[i] = second[i] = np.inf
    for start in range(0, k, ABREAST):
        for p in range(len(panels)):
            squared_tile(centres[start:], 0, panels[p], one, tile, p * LANES)
        for centre in range(start, min(start + ABREAST, k)):
            costs = tile[centre - start]
            for i in range(len(labels)):
                cost, best, runner = costs[i], first[i], second[i]
                labels[i] = centre if cost < best else labels[i]
                first[i] = cost if cost < best else best
                second[i] = best if cost < best else cost if cost < runner else runner


@compiled
def _step(
    rows: Rows,
    weights: Array,
    state: tuple[Array, Array, Array],
    sums: ClusterSums,
    centres: Array,
    means: Array,
    masses: Array,
) -> float:
    (labels, least, summed), inertia = state, 0.0
    for i in range(rows.n_rows):
        weight = weights[i] if len(weights) else 1.0
        inertia += weight * least[0, i]
        if labels[i] != summed[i]:
            move_row(sums, rows, i, weight, summed[i], labels[i])
            summed[i] = labels[i]
    for c in range(len(means)):
        masses[c] = 0
        for limb in range(len(sums.splitters) - 1, -1, -1):
            masses[c] += sums.limbs[c, limb, -1]
    divide(sums.limbs, masses, centres, means)
    for c in range(len(means)):
        shift = 0.0
        for j in range(rows.n_features):
            shift += (means[c, j] - centres[c, j]) * (means[c, j] - centres[c, j])
        inertia -= masses[c] * shift
    return inertia
