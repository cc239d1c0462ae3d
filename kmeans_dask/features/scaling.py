"""Standard scaling."""

from dataclasses import dataclass

import numpy as np

from kmeans_dask.chunked.chunks import Step
from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.profile import profile
from kmeans_dask.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class Scaling(Step):
    mean: Array
    scale: Array

    def __call__(self, rows: Array) -> Array:
        with np.errstate(over="ignore"):
            centred = rows - self.mean
            return np.divide(centred, self.scale, out=centred)

    def invert(self, rows: Array) -> Array:
        return rows * self.scale + self.mean


def fit_scaling(points: Points) -> Scaling:
    """Zero mean and unit variance, with weights. A column that is constant is only centred."""
    columns = profile(points).weighted
    spread = np.sqrt(columns.variance)
    constant = spread <= 4 * np.finfo(float).eps * np.abs(columns.mean)
    return Scaling(columns.mean, np.where(constant, 1.0, spread))
