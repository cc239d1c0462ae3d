"""Exact sums over rows, whose results cannot depend on chunks, threads or the order of the rows.

Each value is cut into *limbs*, as in multi-precision arithmetic: pieces of a few dozen bits, each a
multiple of a fixed power of two. Limbs at the same position add without rounding, and the total is
rounded once, at the end. `ExactSum` has integer limbs, and takes values of any size. `ClusterSums`
is faster: its limbs stay in float64, because the range of the values is known beforehand.

The module also has the integer histograms from which medians are found, and two sums over a sample.
Those two may round, because a sample's rows have a fixed order.
"""

import contextlib
import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array, ceil_div, frozen
from kmeans_dask.backends.reference.distances import two_product

#: Bits in a limb of an `ExactSum`. The rest of the int64 has room to add 2³¹ terms before a carry.
LIMB_BITS = 32


@dataclass(frozen=True, eq=False)
class ExactSum:
    """An array of sums that have not been rounded, each stored as several integers (its limbs).

    A sum's value is the total over i of `limbs[i] * 2 ** (LIMB_BITS * (lowest + i))`.
    """

    limbs: Array  #: int64, of shape (limbs, *shape). The last limb only takes carries.
    lowest: int
    infinite: Array  #: For each sum, whether one of its terms was NaN or infinite.

    @classmethod
    def of(cls, terms: Array) -> "ExactSum":
        """Return the exact sums of `terms` along the first axis."""
        return cls.by_label(terms, np.zeros(len(terms), np.int32), 1).first()

    @classmethod
    def by_label(cls, terms: Array, labels: Array, n_labels: int) -> "ExactSum":
        """Return, for each label, the exact sum of its terms along the first axis."""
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

    def first(self) -> "ExactSum":
        """Return the sums at position 0 of the first axis, such as those of the first label."""
        return ExactSum(self.limbs[:, 0], self.lowest, self.infinite[0])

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
        """Return the sums as Python integers, in units of 2 ** (LIMB_BITS × place).

        `place` must not be above `self.lowest`, the position of the lowest limb, so that every sum
        is a whole number of units.
        """
        # Once the carries are propagated, a sum's limbs are the words of a two's complement number.
        words = np.zeros((len(self.limbs) + 2, self.infinite.size), np.int64)
        words[:-2] = self.limbs.reshape(len(self.limbs), -1)
        for lower, upper in itertools.pairwise(words):
            upper += lower >> LIMB_BITS
        numbers = np.ascontiguousarray(words.T, "<u4").view(f"V{4 * len(words)}").ravel().tolist()
        shift = LIMB_BITS * (self.lowest - place)
        totals = [int.from_bytes(number, "little", signed=True) << shift for number in numbers]
        return np.array(totals, object).reshape(self.infinite.shape)

    def rounded(self) -> Array:
        """Return the nearest float64 to each sum, or infinity if a term was not finite."""
        place = min(self.lowest, 0)
        nearest = ratios(self.in_units_of(place), 2 ** (LIMB_BITS * -place))
        return np.where(self.infinite, np.inf, nearest)

    def __float__(self) -> float:
        return float(self.rounded())


def ratios(numerators: Array, denominator: int) -> Array:
    """Divide an array of Python integers by an integer, and round each quotient to float64."""

    def ratio(numerator: int) -> float:
        try:
            return numerator / denominator
        except OverflowError:
            return math.inf if numerator > 0 else -math.inf

    with contextlib.suppress(OverflowError):
        return np.array(numerators / denominator, float)
    return np.array([ratio(n) for n in numerators.flat], float).reshape(numerators.shape)


#: `ClusterSums` keeps this many bits below a column's largest magnitude, so it has at most about
#: twenty limbs. Lower bits are rounded off each value before it is added, so the sum is still
#: independent of the order.
_MOST_BITS = 600


def plan_splitters(largest: Array, finest: Array, n_rows: int) -> Array:
    """Return the constants (splitters) that cut values into limbs, whose sums do not round.

    The result has the shape (limbs, columns). `largest` and `finest` hold an exponent for each
    column: every value must be below 2**largest in magnitude, and a multiple of 2**finest. `n_rows`
    is the most rows that will be summed.

    A splitter is M = 1.5 · 2⁵² q, for a power of two q. For a value v, the sum v + M lands where
    float64's spacing is q. So (v + M) - M is v rounded to a multiple of q. A limb of b bits, summed
    over n rows, needs b + log₂ n bits, which must not exceed float64's 53.
    """
    limb_bits = min(50, 52 - n_rows.bit_length())
    value_bits = min(int((largest - finest).max()), _MOST_BITS)
    limbs = np.arange(1, max(1, ceil_div(value_bits, limb_bits)) + 1)
    with np.errstate(under="ignore"):
        return np.ldexp(1.5, 52 + largest - limb_bits * limbs[:, None])


class ClusterSums(NamedTuple):
    """Each cluster's exact sum of weighted rows, total weight and number of rows.

    A limb is so narrow that its float64 sum over all rows never rounds. So a row that changes
    cluster can be subtracted from one sum and added to another, and the result does not depend on
    history.
    """

    limbs: Array  #: (clusters, limbs, features + 1). The last column sums the weights.
    counts: Array
    splitters: Array  #: (limbs, features + 1), from `plan_splitters`.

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
        """Return each cluster's total weight."""
        return self.limbs[:, ::-1, -1].sum(axis=1)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the sums that are not zero, so that a small change is small to send."""
        used = np.flatnonzero(self.limbs.any(axis=(1, 2)))
        sent = self.limbs if len(used) == len(self.limbs) else self.limbs[used]
        return _unpickle_sums, (used, sent, self.counts, self.splitters)


def _unpickle_sums(used: Array, limbs: Array, counts: Array, splitters: Array) -> ClusterSums:
    sums = ClusterSums(np.zeros((len(counts), *limbs.shape[1:])), counts.copy(), splitters)
    sums.limbs[used] = limbs
    return sums


def move_rows(sums: ClusterSums, rows: Array, weights: Array, old: Array, new: Array) -> None:
    """Move each row from cluster `old[i]` to `new[i]`, updating `sums` in place.

    An old label of -1 means that the row is not in any cluster yet.
    """
    moved = np.flatnonzero(old != new)
    rest, k = np.column_stack([rows[moved], np.ones(len(moved))]), len(sums.counts)
    if len(weights):
        rest *= weights[moved, None]
    # A row without a source leaves one more cluster, which is then dropped.
    sources, targets = old[moved] % (k + 1), new[moved]
    sums.counts[:] += np.bincount(targets, None, k) - np.bincount(sources, None, k + 1)[:k]
    for limb, splitters in enumerate(sums.splitters):
        part = (rest + splitters) - splitters
        rest -= part
        sums.limbs[:, limb] += _by_label(part, targets, k) - _by_label(part, sources, k + 1)[:k]


def _by_label(rows: Array, labels: Array, n_labels: int) -> Array:
    """Return each label's sum of rows, added in float64 in the order of the rows."""
    width = rows.shape[1]
    cells = labels.astype(np.intp)[:, None] * width + np.arange(width)
    return np.bincount(cells.ravel(), rows.ravel(), n_labels * width).reshape(n_labels, width) + 0.0


def means(sums: ClusterSums, fallback: Array) -> Array:
    """Return each cluster's weighted mean, or its row of `fallback` if it has no weight.

    The rounding errors of the sum and of the division are compensated, so the mean of identical
    rows is exactly that row.
    """
    weights = sums.weights()[:, None]
    total, error = np.zeros(fallback.shape), np.zeros(fallback.shape)
    for part in sums.limbs[:, :, :-1].swapaxes(0, 1):
        before, total = total, total + part
        added = total - before
        error += (before - (total - added)) + (part - added)
    with np.errstate(invalid="ignore", divide="ignore"):
        quotient = total / weights
        lift = np.where(np.abs(total) < 2.0**-800, 2.0**300, 1)  # No rounding error underflows.
        product, product_error = two_product(quotient * lift, weights)
        remainder = ((total * lift - product) - product_error) / lift + error
        return np.where(weights > 0, quotient + remainder / weights, fallback)


#: Three slices of 20 bits keep more of a column's largest value than float64 does.
_SLICES, _SLICE_BITS = 3, 20
#: A product of two slices has 40 bits, so the products of this many rows add up within 53 bits.
_MOST_ROWS = 2**12


def scatter(rows: Array) -> ExactSum:
    """Return the sum of the rows' outer products, `rows.T @ rows`, for values between -1 and 1.

    Each value is rounded to a multiple of 2⁻⁶⁰ and split into three small integers (Ozaki and
    others, 2012). No product of those rounds, nor does any sum of the products. So the result does
    not depend on the order in which BLAS adds them.
    """
    total = ExactSum.of(np.zeros((0, rows.shape[1], rows.shape[1])))
    for start in range(0, len(rows), _MOST_ROWS):
        rest, slices, terms = rows[start : start + _MOST_ROWS].astype(np.float64), [], []
        for _ in range(_SLICES):  # With slices a, b and c, the values are a/2²⁰ + b/2⁴⁰ + c/2⁶⁰.
            rest *= 2.0**_SLICE_BITS
            slices.append(np.rint(rest))
            rest -= slices[-1]
        for i, j in itertools.combinations_with_replacement(range(_SLICES), 2):
            product = np.ldexp(slices[i].T @ slices[j], -_SLICE_BITS * (i + j + 2))
            terms.append(product if i == j else product + product.T)
        total += ExactSum.of(np.array(terms))
    return total


class Magnitudes(NamedTuple):
    """Each column's largest and smallest absolute value, from which splitters are planned."""

    largest: Array
    smallest: Array  #: Zeros are left out. It is infinite if the column has only zeros.

    @classmethod
    def of(cls, rows: Array) -> "Magnitudes":
        sizes = np.abs(rows.astype(np.float64))
        return cls(sizes.max(axis=0, initial=0), sizes.min(axis=0, initial=np.inf, where=sizes > 0))

    def plus(self, other: "Magnitudes") -> "Magnitudes":
        largest = np.maximum(self.largest, other.largest)
        return Magnitudes(largest, np.minimum(self.smallest, other.smallest))


@dataclass(frozen=True, eq=False)
class Moments:
    """The sums Σ w, Σ w x and Σ w x² of each column, which give its mean and variance.

    Each term keeps at least 104 bits, so the variance is accurate even if the mean is far from
    zero.
    """

    weights: ExactSum
    firsts: ExactSum
    seconds: ExactSum

    @staticmethod
    def terms(weights: Array, values: Array) -> tuple[Array, Array, Array, Array]:
        """Return the terms of a weighted mean and variance, each with its rounding error.

        The four arrays are `weights * values`, its error, `weights * values**2`, and its error. The
        arguments broadcast against each other.
        """
        first, first_error = two_product(weights, values)
        second, second_error = two_product(first, values)
        with np.errstate(over="ignore", invalid="ignore", under="ignore"):
            second_error += first_error * values
        return first, first_error, second, second_error

    @classmethod
    def of(cls, rows: Array, weights: Array) -> "Moments":
        weights = weights if len(weights) else np.ones(len(rows))
        terms = cls.terms(weights[:, None], rows.astype(np.float64))
        firsts, seconds = (ExactSum.of(np.concatenate(pair)) for pair in (terms[:2], terms[2:]))
        return cls(ExactSum.of(weights), firsts, seconds)

    def plus(self, other: "Moments") -> "Moments":
        firsts, seconds = self.firsts + other.firsts, self.seconds + other.seconds
        return Moments(self.weights + other.weights, firsts, seconds)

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
        """Each column's weighted sum of squared deviations: Σ w x² - (Σ w x)² / Σ w."""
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
    """The total weight and the smallest and largest value, by cluster, feature and bin.

    Weights are integers, so merging two histograms is exact.
    """

    bin_weights: Array
    least: Array
    most: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Histogram":
        return cls(np.zeros(shape, np.int64), np.full(shape, np.inf), np.full(shape, -np.inf))

    def plus(self, other: "Histogram") -> "Histogram":
        least, most = np.minimum(self.least, other.least), np.maximum(self.most, other.most)
        return Histogram(self.bin_weights + other.bin_weights, least, most)


def count_values(
    histogram: Histogram, rows: Array, weights: Array, labels: Array, bounds: Array, by_rank: bool
) -> None:
    """Add each row's values to the histograms of its cluster, changing `histogram` in place.

    `labels` gives each row's cluster. `bounds[cluster, feature]` is the (low, high) range that the
    bins cover, and values outside it are left out. `weights` holds integers, or is empty if every
    row weighs 1. Bins are of equal width or, with `by_rank`, each covers equally many of the
    numbers that float64 can represent.
    """
    weights = weights if len(weights) else np.ones(len(rows), np.int64)
    inside = (bounds[labels, :, 0] <= rows) & (rows <= bounds[labels, :, 1])
    row, feature = np.nonzero(inside & (weights > 0)[:, None])
    values = rows[row, feature].astype(np.float64)
    low, high = bounds[labels[row], feature].T
    with np.errstate(invalid="ignore", divide="ignore"):
        fractions = (values - low) / (high - low)
        if by_rank:
            n_ranks = _rank(high) - _rank(low)
            fractions = np.where(n_ranks > 0, (_rank(values) - _rank(low)) / n_ranks, fractions)
    n_bins = histogram.bin_weights.shape[2]
    bins = np.where(fractions < 1, fractions * n_bins, n_bins - 1).astype(int)
    cells = labels[row], feature, bins
    np.add.at(histogram.bin_weights, cells, weights[row])
    np.minimum.at(histogram.least, cells, values)
    np.maximum.at(histogram.most, cells, values)


def _rank(values: Array) -> Array:
    """Return half of each value's position in the sorted list of all float64 numbers.

    Zero has the position 0, and negative values have negative positions. Halving lets the
    difference of any two results fit in int64.
    """
    bits = np.abs(values).view(np.int64) >> 1
    return np.where(values > 0, bits, -bits)


def sample_sums(rows: Array, weights: Array, labels: Array, n_labels: int) -> Array:
    """Return each label's sum of weighted rows, added in float64 in the order of the rows."""
    return _by_label(weights[:, None] * rows, labels, n_labels)


def best_candidates(
    candidates: Array, costs: Array, least: Array, weights: Array, count: int
) -> list[int]:
    """Choose up to `count` new centres, as greedy k-means++ does, and return their row indices.

    `candidates` are the indices of the rows to choose from, and `costs[i, j]` is row i's cost at
    candidate j. `least` holds each row's cost at its nearest centre so far, and is lowered in
    place. Each choice is the one that lowers the sum of `weights * least` most. Fewer are returned
    if no candidate lowers it further.
    """
    chosen = []
    for _ in range(count):
        totals = np.cumsum(weights[:, None] * np.minimum(costs, least[:, None]), axis=0)[-1]
        is_fresh = least[candidates] > 0
        gain_shows = is_fresh[totals.argmin()]
        if is_fresh.any():
            best = totals.argmin() if gain_shows else is_fresh.argmax()
            chosen.append(int(candidates[best]))
            np.minimum(least, costs[:, best], out=least)
        if not gain_shows:  # Rounding hides every gain, so the caller should draw new candidates.
            break
    return chosen
