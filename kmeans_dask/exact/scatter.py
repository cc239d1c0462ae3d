"""Exact sums of outer products, through ordinary matrix products (Ozaki and others, 2012).

Values are rounded to a fixed grid and cut into slices of whole numbers. Those are so small that no
product of slices, nor any sum of such products, rounds. So BLAS may add in any order.
"""

import itertools

import numpy as np

from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.sums import ExactSum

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
