"""Standard and robust scaling."""

import numpy as np

from kmeans_dask.algorithms.profile import profile
from kmeans_dask.exact.arrays import Array
from kmeans_dask.model.steps.scaling import Scaling
from kmeans_dask.runtime.view import View


def fit_scaling(view: View) -> Scaling:
    """Zero mean and unit variance, with weights. A column that is constant is only centred.

    Sparse rows are only divided: centring would make them dense.
    """
    moments = profile(view).weighted
    mean = np.zeros(view.n_features) if view.dataset.rows.is_sparse else moments.mean
    return Scaling(mean, _divisors(np.sqrt(moments.variance), moments.mean))


def robust_scaling(quartiles: Array) -> Scaling:
    """By the median and the interquartile range. Where that is zero, a column is only centred."""
    lower, median, upper = quartiles
    return Scaling(median, _divisors(upper - lower, median))


def _divisors(spreads: Array, middles: Array) -> Array:
    # A spread within a few roundings of the middle is noise in the last bits.
    return np.where(spreads <= 4 * np.finfo(float).eps * np.abs(middles), 1.0, spreads)
