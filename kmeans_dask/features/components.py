"""Principal components."""

import numpy as np
import scipy.linalg

from kmeans_dask.exact.arrays import Array
from kmeans_dask.features.lapack import one_thread
from kmeans_dask.model.steps.scaling import Scaling
from kmeans_dask.model.steps.whitening import Components


def fit_components(
    mean: Array, covariance: Array, scaling: Scaling | None, count: int
) -> Components:
    """Of the scaled rows, from the mean and the covariance that they had before."""
    if scaling:
        mean = (mean - scaling.mean) / scaling.scale
        covariance = covariance / scaling.scale / scaling.scale[:, None]
    with one_thread():
        _, vectors = scipy.linalg.eigh(
            covariance, subset_by_index=(len(mean) - count, len(mean) - 1)
        )
    axes = vectors.T[::-1]
    # As in scikit-learn, each one's largest loading is positive.
    axes = axes * np.sign(axes[np.arange(count), np.abs(axes).argmax(axis=1)])[:, None]
    return Components(mean, np.ascontiguousarray(axes), np.ascontiguousarray(axes.T))
