"""The classical Nyström map (Williams and Seeger, 2001): x ↦ K(x, L) K(L, L)^(-½)."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
from threadpoolctl import threadpool_limits

from kmeans_dask.chunked.chunks import Step
from kmeans_dask.errors import SettingError
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.direct import all_costs
from kmeans_dask.numerics.portable import decay, products

KERNELS = ("rbf", "laplacian", "polynomial")


@dataclass(frozen=True, eq=False)
class Kernel:
    kernel: str
    gamma: float
    degree: int
    coef0: float
    landmarks: Array

    def against_landmarks(self, rows: Array) -> Array:
        with np.errstate(over="ignore"):
            if self.kernel != "polynomial":
                costs = all_costs(rows, self.landmarks, manhattan=self.kernel == "laplacian")
                return decay(self.gamma * costs)
            power = base = self.gamma * products(rows, self.landmarks) + self.coef0
            for _ in range(self.degree - 1):  # `pow` rounds differently from one CPU to another.
                power = power * base
            return power


@dataclass(frozen=True, eq=False)
class KernelMap(Kernel, Step):
    normalisation: Array

    def __call__(self, rows: Array) -> Array:
        return products(self.against_landmarks(rows), self.normalisation)

    def width(self, n_features: int) -> int:
        return len(self.landmarks)


def typical_gamma(kernel: str, landmarks: Array) -> float:
    """One over the median distance between landmarks or, for a polynomial, their squared length."""
    if kernel == "polynomial":
        sizes = np.square(landmarks).sum(axis=1)
    else:
        sizes = all_costs(landmarks, landmarks, manhattan=kernel == "laplacian")
    return 1 / float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0


def fit_map(kernel: Kernel) -> KernelMap:
    """Eigenvalues within rounding of zero are dropped, so a repeated landmark changes nothing."""
    matrix = kernel.against_landmarks(kernel.landmarks)
    if not np.isfinite(matrix).all():
        raise SettingError("The polynomial kernel overflows. Lower gamma or degree.")
    with threadpool_limits(1):  # LAPACK's bits depend on its thread count.
        values, vectors = scipy.linalg.eigh(matrix)
    kept = values > len(values) * np.finfo(float).eps * max(values[-1], 0)
    root = products(vectors[:, kept] / np.sqrt(values[kept]), vectors[:, kept])
    return KernelMap(**vars(kernel), normalisation=np.ascontiguousarray(root))
