"""Products, lengths, exponentials and logarithms with the same bits on every CPU.

BLAS and NumPy's `exp` choose their code by the CPU, so workers of two kinds would disagree.
"""

import math

import numpy as np

from kmeans_dask.exact.arrays import Array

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
