"""A row's code: shares of its nearest landmarks, which sum to 1."""

import functools

import numpy as np

from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.functions import decay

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
