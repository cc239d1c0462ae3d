"""Manhattan distances, and the histograms from which medians are found."""

from typing import NamedTuple

import numpy as np

from kmeans_dask.numerics.arrays import Array, frozen
from kmeans_dask.numerics.compiler import compiled, inner
from kmeans_dask.numerics.direct import as_panels, manhattan_panel
from kmeans_dask.numerics.vectors import LANES


def two_nearest(rows: Array, centres: Array) -> tuple[Array, Array]:
    """Each row's nearest centre, and its distances to that and to the next nearest."""
    labels, costs = np.empty(len(rows), np.int32), np.empty((len(rows), 2))
    _two_nearest(frozen(rows), as_panels(centres), len(centres), np.empty(LANES), labels, costs)
    return labels, costs


@compiled
def _two_nearest(
    rows: Array, panels: Array, k: int, lanes: Array, labels: Array, costs: Array
) -> None:
    for i in range(len(rows)):
        label, first, second = 0, np.inf, np.inf
        for p in range(len(panels)):
            manhattan_panel(rows[i], panels[p], lanes)
            for lane in range(min(LANES, k - p * LANES)):
                label = p * LANES + lane if lanes[lane] < first else label
                first, second = min(first, lanes[lane]), min(second, max(first, lanes[lane]))
        labels[i], costs[i, 0], costs[i, 1] = label, first, second


class Histogram(NamedTuple):
    """By cluster, feature and bin. Masses are integers, so merging is exact."""

    mass: Array
    least: Array
    most: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Histogram":
        return cls(np.zeros(shape, np.int64), np.full(shape, np.inf), np.full(shape, -np.inf))

    def plus(self, other: "Histogram") -> "Histogram":
        least, most = np.minimum(self.least, other.least), np.maximum(self.most, other.most)
        return Histogram(self.mass + other.mass, least, most)

    def add(self, rows: Array, masses: Array, labels: Array, bounds: Array, by_rank: bool) -> None:
        """Add the values within `bounds`, which is (clusters, features, 2).

        Bins are of equal width or, `by_rank`, hold equally many of float64's values.
        """
        _count(
            self,
            frozen(rows),
            frozen(masses, np.int64),
            frozen(labels, np.int32),
            frozen(bounds),
            by_rank,
        )


@inner
def _rank(value: float) -> int:
    """Half of the value's place among all floats, so that differences do not overflow."""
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
