"""The one way to add over rows: without rounding, so that the order cannot matter.

A float64 is a whole multiple of a power of two. So it can be cut into limbs, which are multiples
of fixed powers of two, and each limb can be added as a whole number. The total rounds once, at
the end. `cluster_sums` does the same for values whose range is known beforehand.

Exact sums of each cluster's rows, which a row can also leave.

The values' range is known, so their limbs can stay in float64: a limb is so narrow that adding it
over every row never rounds. The sums then do not depend on chunks, threads or history, and a row
that changes cluster is simply taken from one sum and added to another.

Exact sums of outer products, through ordinary matrix products (Ozaki and others, 2012).

Values are rounded to a fixed grid and cut into slices of whole numbers. Those are so small that no
product of slices, nor any sum of such products, rounds. So BLAS may add in any order.

Each column's range, mean and variance.

The histograms from which medians are found.
"""

import contextlib
import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array, ceil_div, frozen
from kmeans_dask.backends.reference.distances import two_product

#: Half of an int64, which leaves room to add 2³¹ terms before a carry.
LIMB_BITS = 32


@dataclass(frozen=True, eq=False)
class ExactSum:
    """An array of sums. Limb i counts multiples of 2 ** (LIMB_BITS × (lowest + i))."""

    limbs: Array  #: int64, of shape (limbs, *shape). The last limb only takes carries.
    lowest: int
    infinite: Array  #: Where a term was not finite.

    @classmethod
    def of(cls, terms: Array) -> "ExactSum":
        """The sums along the first axis."""
        together = cls.by_label(terms, np.zeros(len(terms), np.int32), 1)
        return cls(together.limbs[:, 0], together.lowest, together.infinite[0])

    @classmethod
    def by_label(cls, terms: Array, labels: Array, n_labels: int) -> "ExactSum":
        """For each label, the sum of its terms along the first axis."""
        shape = (n_labels, *terms.shape[1:])
        finite = np.isfinite(terms)
        infinite = np.zeros(shape, bool)
        np.logical_or.at(infinite, labels, ~finite)
        rest = np.where(finite, terms, 0).astype(np.float64)
        place = math.frexp(np.abs(rest).max(initial=0))[1] // LIMB_BITS + 1
        limbs = [np.zeros(shape, np.int64)]
        with np.errstate(under="ignore"):
            while rest.any():
                place -= 1
                multiples = np.trunc(np.ldexp(rest, -LIMB_BITS * place))
                rest -= np.ldexp(multiples, LIMB_BITS * place)
                limbs.append(np.zeros(shape, np.int64))
                np.add.at(limbs[-1], labels, multiples.astype(np.int64))
        return cls(np.array(limbs[::-1]), place, infinite)

    def __add__(self, other: "ExactSum") -> "ExactSum":
        lowest = min(self.lowest, other.lowest)
        end = max(part.lowest + len(part.limbs) for part in (self, other))
        limbs = np.zeros((end - lowest, *self.limbs.shape[1:]), np.int64)
        for part in (self, other):
            start = part.lowest - lowest
            limbs[start : start + len(part.limbs)] += part.limbs
        carries = limbs[:-1] >> LIMB_BITS
        limbs[:-1] -= carries << LIMB_BITS
        limbs[1:] += carries
        return ExactSum(limbs, lowest, self.infinite | other.infinite)

    def in_units_of(self, place: int) -> Array:
        """The sums as Python's integers, in units of the limb at `place`, or of a lower one."""
        # Carried through, each sum's limbs are the words of one number in two's complement.
        words = np.zeros((len(self.limbs) + 2, self.infinite.size), np.int64)
        words[:-2] = self.limbs.reshape(len(self.limbs), -1)
        for lower, upper in itertools.pairwise(words):
            upper += lower >> LIMB_BITS
        numbers = np.ascontiguousarray(words.T, "<u4").view(f"V{4 * len(words)}").ravel().tolist()
        shift = LIMB_BITS * (self.lowest - place)
        totals = [int.from_bytes(number, "little", signed=True) << shift for number in numbers]
        return np.array(totals, object).reshape(self.infinite.shape)

    def rounded(self) -> Array:
        """The nearest float64 to each sum."""
        place = min(self.lowest, 0)
        nearest = ratios(self.in_units_of(place), 2 ** (LIMB_BITS * -place))
        return np.where(self.infinite, np.inf, nearest)

    def __float__(self) -> float:
        return float(self.rounded())


def ratios(numerators: Array, denominator: int) -> Array:
    """The nearest float64 to each quotient of Python's integers."""

    def ratio(numerator: int) -> float:
        try:
            return numerator / denominator
        except OverflowError:
            return math.inf if numerator > 0 else -math.inf

    with contextlib.suppress(OverflowError):
        return np.array(numerators / denominator, float)
    return np.array([ratio(n) for n in numerators.flat], float).reshape(numerators.shape)


#: Bits kept below a column's largest magnitude, which bounds the limbs at about twenty. Whatever
#: is smaller rounds, the same way always.
_MOST_BITS = 600


def plan_splitters(largest: Array, finest: Array, n_rows: int) -> Array:
    """Constants M that cut values into limbs: (v + M) - M is v rounded to a multiple of q.

    Per column, every |v| is below 2**largest and a multiple of 2**finest. With M = 1.5 · 2⁵² q,
    v + M lands where float64's spacing is q. A limb of b bits, summed over n rows, needs
    b + log₂ n bits, which must not pass 53.
    """
    limb_bits = min(50, 52 - n_rows.bit_length())
    value_bits = min(int((largest - finest).max()), _MOST_BITS)
    limbs = np.arange(1, max(1, ceil_div(value_bits, limb_bits)) + 1)
    with np.errstate(under="ignore"):
        return np.ldexp(1.5, 52 + largest - limb_bits * limbs[:, None])


class ClusterSums(NamedTuple):
    limbs: Array  #: (clusters, limbs, features + 1). The last column sums the weights.
    counts: Array
    splitters: Array  #: (limbs, features + 1)

    @classmethod
    def zeros(cls, n_clusters: int, splitters: Array) -> "ClusterSums":
        limbs = np.zeros((n_clusters, *splitters.shape))
        return cls(limbs, np.zeros(n_clusters, np.int64), frozen(splitters))

    def plus(self, other: "ClusterSums") -> "ClusterSums":
        return ClusterSums(self.limbs + other.limbs, self.counts + other.counts, self.splitters)

    def minus(self, other: "ClusterSums") -> "ClusterSums":
        return ClusterSums(self.limbs - other.limbs, self.counts - other.counts, self.splitters)

    def copy(self) -> "ClusterSums":
        return ClusterSums(self.limbs.copy(), self.counts.copy(), frozen(self.splitters))

    def weights(self) -> Array:
        return self.limbs[:, ::-1, -1].sum(axis=1)


def move_rows(
    sums: ClusterSums, rows: Array, weights: Array, sources: Array, targets: Array
) -> None:
    """Move rows between clusters, in place. A source of -1 only adds."""
    rest = np.column_stack([rows.astype(np.float64), np.ones(len(rows))])
    if len(weights):
        rest *= weights[:, None]
    leaving = sources >= 0
    np.add.at(sums.counts, targets, 1)
    np.subtract.at(sums.counts, sources[leaving], 1)
    for limb, splitters in enumerate(sums.splitters):
        part = (rest + splitters) - splitters
        rest -= part
        np.add.at(sums.limbs[:, limb], targets, part)
        np.subtract.at(sums.limbs[:, limb], sources[leaving], part[leaving])


def means(sums: ClusterSums, fallback: Array) -> Array:
    """Each cluster's weighted mean, or its row of `fallback` if it has no weight.

    The rounding errors of the sum and of the quotient are carried, so equal rows give their value.
    """
    weights = sums.weights()[:, None]
    total, error = np.zeros(fallback.shape), np.zeros(fallback.shape)
    for part in sums.limbs[:, :, :-1].swapaxes(0, 1):
        before, total = total, total + part
        added = total - before
        error += (before - (total - added)) + (part - added)
    with np.errstate(invalid="ignore", divide="ignore"):
        quotient = total / weights
        product, product_error = two_product(quotient, weights)
        remainder = ((total - product) - product_error) + error
        return np.where(weights > 0, quotient + remainder / weights, fallback)


#: Three slices of 20 bits keep more of a column's largest value than float64 does.
_SLICES, _SLICE_BITS = 3, 20
#: A product of slices has 40 bits, so this many add up within float64's 53.
_MOST_ROWS = 2**12


def scatter(rows: Array) -> ExactSum:
    """Σ x xᵀ, for values between -1 and 1."""
    total = ExactSum.of(np.zeros((0, rows.shape[1], rows.shape[1])))
    for start in range(0, len(rows), _MOST_ROWS):
        slices = _slices(rows[start : start + _MOST_ROWS])
        terms = []
        for i, j in itertools.combinations_with_replacement(range(_SLICES), 2):
            product = np.ldexp(slices[i].T @ slices[j], -_SLICE_BITS * (i + j + 2))
            terms.append(product if i == j else product + product.T)
        total += ExactSum.of(np.array(terms))
    return total


def _slices(rows: Array) -> list[Array]:
    rest, slices = rows.astype(np.float64), []
    for _ in range(_SLICES):
        rest *= 2.0**_SLICE_BITS
        slices.append(np.rint(rest))
        rest -= slices[-1]
    return slices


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
