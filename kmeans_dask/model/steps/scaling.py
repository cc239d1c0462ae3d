"""A shift and a scale for each column."""

from dataclasses import dataclass

from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.runtime.steps import Step


@dataclass(frozen=True, eq=False)
class Scaling(Step):
    mean: Array
    scale: Array
    is_quick = True

    def apply(self, rows: Array, device: Device) -> Array:
        return device.scaled(rows, self.mean, self.scale)

    def invert(self, rows: Array, device: Device) -> Array:
        return rows * self.scale + self.mean
