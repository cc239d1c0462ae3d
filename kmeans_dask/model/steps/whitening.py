"""Linear maps that are learnt from the covariance."""

from dataclasses import dataclass

from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.runtime.steps import Step


@dataclass(frozen=True, eq=False)
class Whitening(Step):
    """After it, Euclidean distance is Mahalanobis distance."""

    mean: Array
    forward: Array  #: (rank, features)
    backward: Array  #: (features, rank)
    keeps_means = True

    def apply(self, rows: Array, device: Device) -> Array:
        return device.products(rows - self.mean, self.forward)

    def width(self, n_features: int) -> int:
        return len(self.forward)

    def invert(self, rows: Array, device: Device) -> Array:
        return device.products(rows, self.backward) + self.mean


class Components(Whitening):
    """The first principal components, each at its own variance."""

    keeps_means = False
