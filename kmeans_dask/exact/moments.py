"""Each column's range, mean and variance."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.functions import two_product
from kmeans_dask.exact.sums import LIMB_BITS, ExactSum, ratios


class Magnitudes(NamedTuple):
    largest: Array
    smallest: Array  #: Of those that are not zero, or else infinity.

    @classmethod
    def of(cls, rows: Array) -> "Magnitudes":
        sizes = np.abs(rows.astype(np.float64))
        return cls(sizes.max(axis=0, initial=0), sizes.min(axis=0, initial=np.inf, where=sizes > 0))

    def plus(self, other: "Magnitudes") -> "Magnitudes":
        largest = np.maximum(self.largest, other.largest)
        return Magnitudes(largest, np.minimum(self.smallest, other.smallest))


@dataclass(frozen=True, eq=False)
class Moments:
    """Σ w, Σ w x and Σ w x². Terms keep 104 bits or more, so a large offset costs nothing."""

    weights: ExactSum
    firsts: ExactSum
    seconds: ExactSum

    @classmethod
    def of(cls, rows: Array, weights: Array) -> "Moments":
        values = rows.astype(np.float64)
        weights = weights if len(weights) else np.ones(len(rows))
        first, first_error = two_product(weights[:, None], values)
        second, second_error = two_product(first, values)
        with np.errstate(over="ignore", invalid="ignore", under="ignore"):
            second_error += first_error * values
        return cls(
            ExactSum.of(weights),
            ExactSum.of(np.concatenate([first, first_error])),
            ExactSum.of(np.concatenate([second, second_error])),
        )

    def plus(self, other: "Moments") -> "Moments":
        return Moments(
            self.weights + other.weights, self.firsts + other.firsts, self.seconds + other.seconds
        )

    @functools.cached_property
    def weight(self) -> float:
        return float(self.weights)

    @functools.cached_property
    def mean(self) -> Array:
        place = min(self.weights.lowest, self.firsts.lowest)
        weight = self.weights.in_units_of(place).item()
        return ratios(self.firsts.in_units_of(place), weight or 1)

    @functools.cached_property
    def squares(self) -> Array:
        """The weighted sum of squared distances from the mean: Σ w x² - (Σ w x)² / Σ w."""
        sums = (self.weights, self.firsts, self.seconds)
        place = min(0, *(total.lowest for total in sums))
        weights, firsts, seconds = (total.in_units_of(place) for total in sums)
        weight, one = weights.item(), 2 ** (LIMB_BITS * -place)
        squares = ratios(seconds * weight - firsts * firsts, weight * one or 1)
        return np.where(self.seconds.infinite, np.inf, np.maximum(squares, 0))

    @property
    def variance(self) -> Array:
        return self.squares / self.weight
