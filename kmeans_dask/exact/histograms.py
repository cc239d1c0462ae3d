"""The histograms from which medians are found."""

from typing import NamedTuple

import numpy as np

from kmeans_dask.exact.arrays import Array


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


def count_values(
    histogram: Histogram, rows: Array, masses: Array, labels: Array, bounds: Array, by_rank: bool
) -> None:
    """Add the values within `bounds`, which is (clusters, features, 2).

    Bins are of equal width or, `by_rank`, hold equally many of float64's values.
    """
    masses = masses if len(masses) else np.ones(len(rows), np.int64)
    inside = (bounds[labels, :, 0] <= rows) & (rows <= bounds[labels, :, 1])
    row, feature = np.nonzero(inside & (masses > 0)[:, None])
    values = rows[row, feature].astype(np.float64)
    low, high = bounds[labels[row], feature].T
    with np.errstate(invalid="ignore", divide="ignore"):
        shares = (values - low) / (high - low)
        if by_rank:
            span = _rank(high) - _rank(low)
            shares = np.where(span > 0, (_rank(values) - _rank(low)) / span, shares)
    n_bins = histogram.mass.shape[2]
    cells = labels[row], feature, np.where(shares < 1, shares * n_bins, n_bins - 1).astype(int)
    np.add.at(histogram.mass, cells, masses[row])
    np.minimum.at(histogram.least, cells, values)
    np.maximum.at(histogram.most, cells, values)


def _rank(values: Array) -> Array:
    """Half of each value's place among all floats, so that differences do not overflow."""
    bits = np.abs(values).view(np.int64) >> 1
    return np.where(values > 0, bits, -bits)
