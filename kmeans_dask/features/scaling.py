"""Standard scaling."""

import numpy as np

from kmeans_dask.algorithms.profile import profile
from kmeans_dask.model.steps.scaling import Scaling
from kmeans_dask.runtime.view import View


def fit_scaling(view: View) -> Scaling:
    """Zero mean and unit variance, with weights. A column that is constant is only centred.

    Sparse rows are only divided: centring would make them dense.
    """
    moments = profile(view).weighted
    spread = np.sqrt(moments.variance)
    # A spread within a few roundings of the mean is noise in the last bits.
    constant = spread <= 4 * np.finfo(float).eps * np.abs(moments.mean)
    mean = np.zeros(view.n_features) if view.dataset.rows.is_sparse else moments.mean
    return Scaling(mean, np.where(constant, 1.0, spread))
