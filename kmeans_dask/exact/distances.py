"""The definition of the answer. Every faster path is tested against it."""

from typing import Literal

import numpy as np

from kmeans_dask.exact.arrays import Array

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
