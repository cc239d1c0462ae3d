"""The definition of the answer, in plain NumPy. Every compiled path is tested against it."""

import numpy as np

from kmeans_dask.numerics.arrays import Array


def costs(rows: Array, centres: Array, manhattan: bool = False) -> Array:
    """Squared Euclidean (or Manhattan) distances in float64, summed feature by feature."""
    total = np.zeros((len(rows), len(centres)))
    for column, centre_column in zip(rows.T, centres.T, strict=True):
        difference = column.astype(np.float64)[:, None] - centre_column
        total += np.abs(difference) if manhattan else difference * difference
    return total


def nearest(rows: Array, centres: Array, manhattan: bool = False) -> Array:
    """Each row's nearest centre: the lowest index on a tie."""
    return costs(rows, centres, manhattan).argmin(axis=1).astype(np.int32)
