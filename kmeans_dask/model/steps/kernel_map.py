"""The classical Nyström map (Williams and Seeger, 2001): x ↦ K(x, L) K(L, L)^(-½)."""

from dataclasses import dataclass

import numpy as np

from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.distances import Norm
from kmeans_dask.runtime.steps import Step

KERNELS = ("rbf", "laplacian", "polynomial")


def norm_of(kernel: str) -> Norm:
    return "absolute" if kernel == "laplacian" else "squared"


@dataclass(frozen=True, eq=False)
class Kernel:
    kernel: str
    gamma: float
    degree: int
    coef0: float
    landmarks: Array

    def against_landmarks(self, rows: Array, device: Device) -> Array:
        with np.errstate(over="ignore"):
            if self.kernel != "polynomial":
                costs = device.costs(rows, self.landmarks, norm_of(self.kernel))
                return device.decay(self.gamma * costs)
            power = base = self.gamma * device.products(rows, self.landmarks) + self.coef0
            for _ in range(self.degree - 1):  # `pow` rounds differently from one CPU to another.
                power = power * base
            return power


@dataclass(frozen=True, eq=False)
class KernelMap(Kernel, Step):
    normalisation: Array

    def apply(self, rows: Array, device: Device) -> Array:
        return device.products(self.against_landmarks(rows, device), self.normalisation)

    def width(self, n_features: int) -> int:
        return len(self.landmarks)
