"""The definition of the answer. Every faster path is tested against it.

Products, lengths, exponentials and logarithms with the same bits on every CPU.

BLAS and NumPy's `exp` choose their code by the CPU, so workers of two kinds would disagree.

A row's code: shares of its nearest landmarks, which sum to 1.
"""

import functools
import math
from typing import Literal

import numpy as np

from kmeans_dask.backends.reference.arrays import Array

#: What a cost adds up over the features: squared differences, or absolute ones.
Norm = Literal["squared", "absolute"]
#: A bound on a distance leaves this share for the definition's rounding, which is under 2⁻³² even
#: with the most features.
SLACK = 2.0**-21
#: Squares of smaller differences underflow. With the most features they add up to under its square.
SMALLEST_DISTANCE = 1e-150


def paired_costs(rows: Array, centres: Array, norm: Norm = "squared") -> Array:
    """Costs between arrays that broadcast, in float64 and summed feature by feature."""
    total = np.zeros(np.broadcast_shapes(rows.shape, centres.shape)[:-1])
    for feature in range(rows.shape[-1]):
        difference = rows[..., feature].astype(np.float64) - centres[..., feature]
        total += np.abs(difference) if norm == "absolute" else difference * difference
    return total


def costs(rows: Array, centres: Array, norm: Norm = "squared") -> Array:
    """The rows × centres matrix of costs."""
    return paired_costs(rows[:, None], centres[None], norm)


def nearest(rows: Array, centres: Array, norm: Norm = "squared") -> Array:
    """Each row's nearest centre: the lowest index on a tie."""
    return costs(rows, centres, norm).argmin(axis=1).astype(np.int32)


#: exp's series, highest power first. Thirteen powers reach float64's precision within ln 2 / 2.
TAYLOR = tuple(1 / math.factorial(n) for n in range(13, -1, -1))
#: ln 2 in two parts. The first is short, so that its multiples are exact.
LN2_HIGH, LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
#: exp(-700) is near the smallest normal float64.
LARGEST_EXPONENT = 700.0
#: The rounding error of a smaller product could underflow, and so it counts as zero.
SMALLEST_EXACT_PRODUCT = 2.0**-900
#: atanh(s) / s in powers of s², highest first. Eleven reach float64's precision for |s| < 0.172.
ATANH = tuple(1 / n for n in range(21, 0, -2))
_NUMPY_BUFFER = 8192


def products(rows: Array, others: Array) -> Array:
    """`rows @ others.T`, summed feature by feature."""
    total = np.zeros((len(rows), len(others)))
    with np.errstate(over="ignore", invalid="ignore"):
        for feature in range(rows.shape[1]):
            total += rows[:, feature, None].astype(np.float64) * others[:, feature]
    return total


def decay(values: Array) -> Array:
    """exp(-values), for values of zero or more. It levels off at 1e-304."""
    values = np.fmin(values, LARGEST_EXPONENT)
    halvings = np.floor(values * (1 / math.log(2)) + 0.5)
    rest = (halvings * LN2_HIGH - values) + halvings * LN2_LOW
    total = np.zeros(values.shape)
    for coefficient in TAYLOR:
        total = total * rest + coefficient
    return np.ldexp(total, -halvings.astype(int))


def signed_log(values: Array) -> Array:
    """log(1 + x), mirrored for a negative x. It is for finite values."""
    size = np.abs(values, dtype=np.float64)
    whole = 1 + size
    exponent = np.frexp(whole * math.sqrt(0.5))[1]
    fraction = np.ldexp(whole, -exponent)  # Between √½ and √2.
    s, total = (fraction - 1) / (fraction + 1), np.zeros(values.shape)
    for coefficient in ATANH:
        total = total * (s * s) + coefficient
    lost = (size - (whole - 1)) / whole  # What adding 1 rounded away.
    return np.copysign(exponent * LN2_HIGH + (2 * s * total + (exponent * LN2_LOW + lost)), values)


def unit_rows(rows: Array) -> Array:
    """Rows scaled to length 1. A row of zeros becomes NaN."""
    rows = rows.astype(np.float64, order="C")
    with np.errstate(invalid="ignore", divide="ignore", under="ignore"):
        squares = _pairwise_sums(np.square(rows))
        if (extreme := are_extreme(squares)).any():
            rows[extreme] /= np.abs(rows[extreme]).max(axis=1, keepdims=True)
            squares[extreme] = _pairwise_sums(np.square(rows[extreme]))
        return np.divide(rows, np.sqrt(squares)[:, None], out=rows)


def _pairwise_sums(terms: Array) -> Array:
    """Of each row, halved as NumPy halves it. Its older versions do so only within their buffer."""
    if terms.shape[1] <= _NUMPY_BUFFER:
        return terms.sum(axis=1)
    half = terms.shape[1] // 16 * 8
    return _pairwise_sums(terms[:, :half]) + _pairwise_sums(terms[:, half:])


def are_extreme(squares: Array) -> Array:
    """Squares this near the ends of float64's range may have lost bits."""
    return ~((squares > 1e-200) & (squares < 1e300))


def two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """`a * b` as it rounds, and the exact error of that rounding (Dekker, 1971)."""
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        product = a * b
        a_high, a_low = _halves(a)
        b_high, b_low = _halves(b)
        error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    return product, np.where(np.abs(product) >= SMALLEST_EXACT_PRODUCT, error, 0.0)


def _halves(values: Array) -> tuple[Array, Array]:
    """Two parts of 26 bits each, whose products with one another do not round."""
    stretched = values * (2.0**27 + 1)
    high = stretched - (stretched - values)
    return high, values - high


#: Stands in for the bandwidth of a row that lies on all of its landmarks.
LEAST_BANDWIDTH = 1e-300
#: Values next to zero would make exact sums need many limbs, so features round to this grid.
GRID = 2.0**-30


def shares(costs: Array, bandwidth: float) -> Array:
    """exp(-(D - D₁) / h), normalised. Each row has its own h: `bandwidth` × its mean D."""
    rates = costs.shape[1] / np.maximum(bandwidth * _row_totals(costs), LEAST_BANDWIDTH)
    weights = decay((costs - costs[:, :1]) * rates)
    return weights * (1 / _row_totals(weights))


def blend(indices: Array, shares: Array, vectors: Array) -> Array:
    """Each row's mix of its landmarks' vectors, at unit length."""
    mix = np.zeros((len(indices), vectors.shape[1]))
    for neighbour in range(indices.shape[1]):
        mix += shares[:, neighbour, None] * vectors[indices[:, neighbour]]
    lengths = np.sqrt(_row_totals(mix * mix))
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(lengths > 0, np.rint(mix / lengths / GRID) * GRID, mix)


def _row_totals(values: Array) -> Array:
    """From left to right, as a column."""
    return functools.reduce(np.add, values.T)[:, None]
