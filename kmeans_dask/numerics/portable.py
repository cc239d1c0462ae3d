"""Products, lengths and exponentials with the same bits on every CPU.

BLAS and NumPy's `exp` choose their code by the CPU, so workers of two kinds would disagree.
"""

import math

import numpy as np

from kmeans_dask.numerics.arrays import Array, frozen
from kmeans_dask.numerics.compiler import compiled, inner
from kmeans_dask.numerics.direct import as_panels, product_panel
from kmeans_dask.numerics.vectors import LANES

#: Rows that meet a panel while it is in the L1 cache.
_BLOCK = 32
_TAYLOR = tuple(1 / math.factorial(n) for n in range(13, -1, -1))
#: ln 2 in two parts. The first is short, so that its multiples are exact.
_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10


def products(rows: Array, others: Array) -> Array:
    """`rows @ others.T`."""
    panels = as_panels(others)
    out = np.empty((len(rows), len(panels), LANES))
    _products(frozen(rows, np.float64), panels, out)
    return out.reshape(len(rows), len(panels) * LANES)[:, : len(others)]


@compiled
def _products(rows: Array, panels: Array, out: Array) -> None:
    for start in range(0, len(rows), _BLOCK):
        for p in range(len(panels)):
            for i in range(start, min(start + _BLOCK, len(rows))):
                product_panel(rows[i], panels[p], out[i, p])


def unit_rows(rows: Array) -> Array:
    """Rows scaled to length 1. A row of zeros becomes NaN."""
    rows = rows.astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore", under="ignore"):
        squares = np.square(rows).sum(axis=1)
        if (extreme := ~((squares > 1e-200) & (squares < 1e300))).any():
            rows[extreme] /= np.abs(rows[extreme]).max(axis=1, keepdims=True)
            squares[extreme] = np.square(rows[extreme]).sum(axis=1)
        return np.divide(rows, np.sqrt(squares)[:, None], out=rows)


@inner
def _decay(x: float) -> float:
    x = x if x < 700.0 else 700.0
    halvings = np.floor(x * (1 / math.log(2)) + 0.5)
    rest, total = (halvings * _LN2_HIGH - x) + halvings * _LN2_LOW, 0.0
    for coefficient in _TAYLOR:
        total = total * rest + coefficient
    return total * np.int64((1023 - np.int64(halvings)) << 52).view(np.float64)


def decay(values: Array) -> Array:
    """exp(-values), for values of zero or more. It levels off at 1e-304."""
    out = np.empty(values.shape)
    _decay_all(frozen(values, np.float64).reshape(-1), out.reshape(-1))
    return out


@compiled
def _decay_all(values: Array, out: Array) -> None:
    for i in range(len(values)):
        out[i] = _decay(values[i])


def sums_by_label(rows: Array, weights: Array, labels: Array, n_labels: int) -> Array:
    """Each label's weighted rows, added in order."""
    out = np.zeros((n_labels, rows.shape[1]))
    _sums_by_label(frozen(rows), frozen(weights, np.float64), frozen(labels, np.int32), out)
    return out


@compiled
def _sums_by_label(rows: Array, weights: Array, labels: Array, out: Array) -> None:
    for i in range(len(rows)):
        row, total, weight = rows[i], out[labels[i]], weights[i] if len(weights) else 1.0
        for j in range(len(row)):
            total[j] += weight * row[j]
