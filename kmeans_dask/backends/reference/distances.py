"""The reference definitions of distances, and of the arithmetic in transforms.

Every faster implementation is tested against these functions. They avoid BLAS and NumPy's `exp` and
`log`, which choose their code by the CPU, so that workers with different CPUs get the same bits.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from kmeans_dask.backends.reference.arrays import Array

#: What a cost adds up over the features: squared differences, or absolute ones.
Norm = Literal["squared", "absolute"]
#: A bound on a distance allows this relative error for the rounding in `paired_costs`, which is
#: under 2⁻³² even with `MOST_FEATURES`.
SLACK = 2.0**-21
#: A bound on a distance allows this absolute error for underflow. Even with `MOST_FEATURES`, the
#: squared differences that underflow add up to less than its square.
SMALLEST_DISTANCE = 1e-150


def paired_costs(rows: Array, centres: Array, norm: Norm = "squared") -> Array:
    """Return the cost between each row and the centre at the same position.

    The last axis holds the features, and the other axes broadcast. This is the definition of a
    cost: it is computed in float64, and summed in the order of the features.
    """
    total, term = np.zeros((2, *np.broadcast_shapes(rows.shape, centres.shape)[:-1]))
    for row, centre in zip(_by_feature(rows), _by_feature(centres), strict=True):
        np.subtract(row, centre, out=term)
        total += np.abs(term, out=term) if norm == "absolute" else np.square(term, out=term)
    return total


def _by_feature(values: Array) -> Array:
    """Return the values in float64, with the last axis first."""
    return np.moveaxis(values, -1, 0).astype(np.float64, order="C")


def costs(rows: Array, centres: Array, norm: Norm = "squared") -> Array:
    """Return the rows × centres matrix of costs."""
    if len(centres) < len(rows):  # NumPy is quicker along the longer axis.
        return np.ascontiguousarray(paired_costs(rows[None], centres[:, None], norm).T)
    return paired_costs(rows[:, None], centres[None], norm)


def own_costs(rows: Array, centres: Array, labels: Array, norm: Norm = "squared") -> Array:
    """Return each row's cost at the centre that its label names."""
    return paired_costs(rows, centres[labels], norm)


def nearest(rows: Array, centres: Array, norm: Norm = "squared") -> Array:
    """Return the index of each row's nearest centre. A tie goes to the lowest index."""
    return costs(rows, centres, norm).argmin(axis=1).astype(np.int32)


#: Scaled values are clipped to ±BOX. Even with `MOST_FEATURES`, squared norms then fit float32.
BOX = 2.0**40
#: Adding and subtracting this rounds a float32 to a multiple of 2⁻⁶⁰, so no product underflows.
OFFSET_GRID = 1.5 * 2.0**-37
#: The bits of a float32 that leave it 12 significant ones, so that a product of two is exact.
OFFSET_BITS = -(2**12)


def short_offsets(rows: Array, origins: Array, scale: float) -> Array:
    """Return `(rows - origins) × scale` as float32 values whose products do not round.

    A sum of such products has the same bits with and without fused multiply-add.
    """
    with np.errstate(over="ignore", under="ignore"):
        offsets = ((rows - origins) * scale).astype(np.float32)
    offsets = ((offsets + OFFSET_GRID) - OFFSET_GRID).clip(-BOX, BOX)
    return (offsets.view(np.int32) & OFFSET_BITS).view(np.float32)


#: The `centres`, `candidates`, `corrections` and `scale` that `relabel` describes.
Search = tuple[Array, Array, Array, float]
#: A function that acts as `map` and may use threads, and the number of tasks to give it.
Tasks = tuple[Callable[..., Any], int]


def relabel(rows: Array, labels: Array, search: Search, tasks: Tasks) -> tuple[Array, Array]:
    """Return each row's nearest centre among a few, and how much more the second nearest costs.

    The rows with the label c are compared with the centres `candidates[c]`, and `corrections[c]` is
    added to those costs. A tie goes to the first candidate. Squared distances are computed in
    float32, from `short_offsets` to the row's own centre, so they are in units of 1 / `scale`².

    A faster backend may divide the work into `tasks`.
    """
    centres, candidates, corrections, scale = search
    offsets = short_offsets(rows, centres[labels], scale)
    others = short_offsets(centres[candidates], centres[:, None], scale)
    squares, costs = np.zeros_like(corrections), np.zeros_like(corrections[labels])
    for offset, other in zip(offsets.T, np.moveaxis(others, 2, 0), strict=True):
        squares += other * other
        costs += offset[:, None] * (-2 * other)[labels]
    costs += (squares + corrections)[labels]
    least = np.sort(costs)
    margins = least[:, 1] - least[:, 0] if least.shape[1] > 1 else np.full_like(least[:, 0], np.inf)
    return candidates[labels, costs.argmin(axis=1)], margins


#: The Taylor series of exp(x), highest power first. It has float64's precision for |x| ≤ ln 2 / 2.
TAYLOR = tuple(1 / math.factorial(n) for n in range(13, -1, -1))
#: ln 2 as a sum of two floats. The first has few bits, so that its integer multiples are exact.
LN2_HIGH, LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
#: exp(-700) is near the smallest normal float64.
LARGEST_EXPONENT = 700.0
#: The rounding error of a smaller product could underflow, so `two_product` reports it as zero.
SMALLEST_EXACT_PRODUCT = 2.0**-900
#: atanh(s) / s as a series in s², highest power first. It has float64's precision for |s| < 0.172.
ATANH = tuple(1 / n for n in range(21, 0, -2))
#: Older versions of NumPy sum pairwise only within buffers of this many values.
_NUMPY_BUFFER = 8192


def scaled(rows: Array, mean: Array, scale: Array) -> Array:
    """Return `(rows - mean) / scale`. A value that overflows becomes infinite without a warning."""
    with np.errstate(over="ignore"):
        return (rows - mean) / scale


def products(rows: Array, others: Array) -> Array:
    """Return `rows @ others.T` in float64, summed in the order of the features."""
    total = np.zeros((len(rows), len(others)))
    with np.errstate(over="ignore", invalid="ignore"):
        for feature in range(rows.shape[1]):
            total += rows[:, feature, None].astype(np.float64) * others[:, feature]
    return total


def decay(values: Array) -> Array:
    """Return exp(-values), for values of zero or more. The result is never below 1e-304."""
    values = np.fmin(values, LARGEST_EXPONENT)
    halvings = np.floor(values * (1 / math.log(2)) + 0.5)
    rest = (halvings * LN2_HIGH - values) + halvings * LN2_LOW
    return np.ldexp(np.polyval(TAYLOR, rest), -halvings.astype(int))


def signed_log(values: Array) -> Array:
    """Return sign(x) × log(1 + |x|) for each value x, which must be finite."""
    size = np.abs(values, dtype=np.float64)
    whole = 1 + size
    exponent = np.frexp(whole * math.sqrt(0.5))[1]
    fraction = np.ldexp(whole, -exponent)  # Between √½ and √2.
    s = (fraction - 1) / (fraction + 1)
    total = np.polyval(ATANH, s * s)
    lost = (size - (whole - 1)) / whole  # The correction for the rounding of 1 + |x|.
    return np.copysign(exponent * LN2_HIGH + (2 * s * total + (exponent * LN2_LOW + lost)), values)


def unit_rows(rows: Array) -> Array:
    """Return the rows scaled to length 1, in float64. A row of zeros becomes NaN."""
    rows = rows.astype(np.float64, order="C")
    with np.errstate(invalid="ignore", divide="ignore", under="ignore"):
        squares = _pairwise_sums(np.square(rows))
        if (extreme := are_extreme(squares)).any():
            rows[extreme] /= np.abs(rows[extreme]).max(axis=1, keepdims=True)
            squares[extreme] = _pairwise_sums(np.square(rows[extreme]))
        return np.divide(rows, np.sqrt(squares)[:, None], out=rows)


def _pairwise_sums(terms: Array) -> Array:
    """Return each row's sum, in the order of NumPy's pairwise summation on any version."""
    if terms.shape[1] <= _NUMPY_BUFFER:
        return terms.sum(axis=1)
    half = terms.shape[1] // 16 * 8
    return _pairwise_sums(terms[:, :half]) + _pairwise_sums(terms[:, half:])


def are_extreme(squares: Array) -> Array:
    """Return a mask of the sums of squares that may have overflowed or underflowed in float64."""
    return ~((squares > 1e-200) & (squares < 1e300))


def two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the rounded product `a * b`, and its exact rounding error (Dekker, 1971)."""
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        product = a * b
        a_high, a_low = _halves(a)
        b_high, b_low = _halves(b)
        error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    return product, np.where(np.abs(product) >= SMALLEST_EXACT_PRODUCT, error, 0.0)


def _halves(values: Array) -> tuple[Array, Array]:
    """Split each value into a high and a low part of 26 bits, whose products do not round."""
    stretched = values * (2.0**27 + 1)
    high = stretched - (stretched - values)
    return high, values - high


#: Replaces a bandwidth of zero, which a row gets if it coincides with all its nearest landmarks.
LEAST_BANDWIDTH = 1e-300
#: `blend` rounds to multiples of this. Tiny values would make exact sums need many more limbs.
GRID = 2.0**-30


def landmark_weights(costs: Array, bandwidth: float) -> Array:
    """Return each row's weights for its nearest landmarks, which sum to 1.

    Each row of `costs` holds one row's costs at its nearest landmarks, smallest first. A weight is
    proportional to exp(-(cost - smallest cost) / h), where h is `bandwidth` times the mean of that
    row's costs.
    """
    rates = costs.shape[1] / np.maximum(bandwidth * _row_totals(costs), LEAST_BANDWIDTH)
    weights = decay((costs - costs[:, :1]) * rates)
    return weights * (1 / _row_totals(weights))


def blend(indices: Array, weights: Array, vectors: Array) -> Array:
    """Return each row's weighted sum of its landmarks' `vectors`, scaled to length 1.

    `vectors` has one row for each landmark. `indices[i]` are the numbers of row i's nearest
    landmarks, and `weights[i]` their weights. The result is rounded to multiples of 2⁻³⁰, and a sum
    of zero stays zero.
    """
    terms = (weights[:, n, None] * vectors[indices[:, n]] for n in range(indices.shape[1]))
    mix = sum(terms, np.zeros((len(indices), vectors.shape[1])))
    lengths = np.sqrt(_row_totals(mix * mix))
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(lengths > 0, np.rint(mix / lengths / GRID) * GRID, mix)


def _row_totals(values: Array) -> Array:
    """Return each row's sum, added from left to right, as a column."""
    return np.cumsum(values, axis=1)[:, -1:]
