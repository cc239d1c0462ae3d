"""Whether rows on a line thin out between two clusters, by more than chance would have it.

The reference is any density with one mode, such as a uniform or a Gaussian one. There, a stretch
that lies between two others is at least as dense as the thinner of them. A valley's depth is how
far it falls short of that, in standard errors: the signed root of a binomial deviance.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from kmeans_dask.exact.arrays import Array

#: A Gaussian's median, and one standard deviation to each side.
_QUANTILES = np.array([0.16, 0.5, 0.84])
#: A wide valley is sought this many standard deviations from each cluster. Beside a cluster a
#: hundred times as large, it takes 4 to leave that one's tail behind.
_MARGINS = np.array([(1.5, 1.5), (2, 2), (4, 2), (2, 4), (3, 3)]).T
#: Clusters that touch are compared in three stretches, at their medians and halfway. Each reaches
#: this share of the medians' distance to each side: the first is the best for Gaussians 3 to 4
#: standard deviations apart, the second for narrow gaps between flat clusters.
_REACHES = np.array([1 / 5, 1 / 12])
#: A stretch that holds one repeated value counts as this share of the valley's width.
_NARROWEST = 1e-2


class Valley(NamedTuple):
    depth: float  #: At the best of several stretches.
    lean: float  #: At one that the clusters' spreads fix, so that many valleys' can be added.


NO_VALLEY = Valley(0.0, 0.0)


def valley_between(places: Array, is_right: Array, weights: Array, variances: Array) -> Valley:
    """A row adds its `variances` to the noise in a total of weights."""
    order = np.argsort(places, kind="stable")
    places, is_right, weights = places[order], is_right[order], weights[order]
    line = _Line(places, weights, variances[order])
    left, right = (_Core.of(places[side], weights[side]) for side in (~is_right, is_right))
    middle = (left.median + right.median) / 2
    reach = _REACHES * (right.median - left.median)
    starts = np.append(middle - reach, left.median + _MARGINS[0] * left.spread)
    ends = np.append(middle + reach, right.median - _MARGINS[1] * right.spread)
    depths = np.minimum(
        line.shortfall(starts, ends, *left.stretches(reach[0], len(starts))),
        line.shortfall(starts, ends, *right.stretches(reach[0], len(starts))),
    )
    # Clusters of a few rows each show only in a valley that is wide beside their spreads.
    lean = max(depths[0], depths[-1]) if ends[-1] - starts[-1] > 2 * reach[0] else depths[0]
    return Valley(float(depths.max()), float(lean))


class _Core(NamedTuple):
    """The middle two thirds of a cluster."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, places: Array, weights: Array) -> "_Core":
        totals = np.cumsum(weights)
        return cls(*places[totals.searchsorted(_QUANTILES * totals[-1])])

    @property
    def spread(self) -> float:
        return (self.high - self.low) / 2

    def stretches(self, reach: float, count: int) -> tuple[Array, Array]:
        """One of that reach for each of `_REACHES`, and the core itself for the rest."""
        is_fixed = np.arange(count) < len(_REACHES)
        starts = np.where(is_fixed, self.median - reach, self.low)
        return starts, np.where(is_fixed, self.median + reach, self.high)


class _Line:
    """Weighted rows, in the order of their places."""

    def __init__(self, places: Array, weights: Array, variances: Array) -> None:
        self._places = places
        self._masses = np.append(0, np.cumsum(weights))
        self._variances = np.append(0, np.cumsum(variances))

    def shortfall(self, starts: Array, ends: Array, peak_starts: Array, peak_ends: Array) -> Array:
        """Of each stretch's density from its peak's. A row on an end is the peak's."""
        find = self._places.searchsorted
        low_mass, low_variance = self._totals(find(starts, "right"), find(ends, "left"))
        peak_mass, peak_variance = self._totals(find(peak_starts, "left"), find(peak_ends, "right"))
        width, mass = ends - starts, low_mass + peak_mass
        peak_width = np.maximum(peak_ends - peak_starts, _NARROWEST * width)
        with np.errstate(divide="ignore", invalid="ignore"):
            n_rows = mass * mass / (low_variance + peak_variance)  # Kish's effective number.
            seen, expected = low_mass / mass, width / (width + peak_width)
            divergence = xlogy(seen, seen / expected) + xlogy(1 - seen, (1 - seen) / (1 - expected))
            depths = np.sign(expected - seen) * np.sqrt(2 * n_rows * np.abs(divergence))
        return np.where(np.isfinite(depths) & (width > 0), depths, 0)

    def _totals(self, first: Array, stop: Array) -> tuple[Array, Array]:
        masses = self._masses
        variances = self._variances
        stop = np.maximum(first, stop)
        return masses[stop] - masses[first], variances[stop] - variances[first]
