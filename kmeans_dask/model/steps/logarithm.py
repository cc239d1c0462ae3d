"""log(1 + x) in some columns."""

from dataclasses import dataclass

import numpy as np

from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.runtime.steps import Step


@dataclass(frozen=True, eq=False)
class Logarithm(Step):
    """A negative x gives -log(1 - x), so a refund in a later input is no error."""

    columns: Array

    def apply(self, rows: Array, device: Device) -> Array:
        images = np.array(rows, np.float64)
        values = images[:, self.columns]
        images[:, self.columns] = np.where(np.isfinite(values), device.signed_log(values), values)
        return images

    def invert(self, rows: Array, device: Device) -> Array:
        inverted, images = np.array(rows, np.float64), rows[:, self.columns]
        inverted[:, self.columns] = np.copysign(np.expm1(np.abs(images)), images)
        return inverted
