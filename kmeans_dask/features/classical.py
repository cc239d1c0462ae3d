"""Fitting the classical Nyström map."""

import numpy as np
import scipy.linalg

from kmeans_dask.devices.interface import Device
from kmeans_dask.errors import SettingError
from kmeans_dask.exact.arrays import Array
from kmeans_dask.features.lapack import one_thread
from kmeans_dask.model.steps.kernel_map import Kernel, KernelMap, norm_of


def typical_gamma(kernel: str, landmarks: Array, device: Device) -> float:
    """One over the median distance between landmarks or, for a polynomial, their squared length."""
    if kernel == "polynomial":
        sizes = np.square(landmarks).sum(axis=1)
    else:
        sizes = device.costs(landmarks, landmarks, norm_of(kernel))
    return 1 / float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0


def fit_map(kernel: Kernel, device: Device) -> KernelMap:
    """Eigenvalues within rounding of zero are dropped, so a repeated landmark changes nothing."""
    matrix = kernel.against_landmarks(kernel.landmarks, device)
    if not np.isfinite(matrix).all():
        raise SettingError("The polynomial kernel overflows. Lower gamma or degree.")
    with one_thread():
        values, vectors = scipy.linalg.eigh(matrix)
    kept = values > len(values) * np.finfo(float).eps * max(values[-1], 0)
    root = device.products(vectors[:, kept] / np.sqrt(values[kept]), vectors[:, kept])
    return KernelMap(**vars(kernel), normalisation=np.ascontiguousarray(root))
