"""The adaptive kernel's step where plain k-means wins: the features are the rows themselves."""

from dataclasses import dataclass

import numpy as np

from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.runtime.steps import Step


@dataclass(frozen=True, eq=False)
class Linear(Step):
    landmarks: Array  #: No label depends on them. They tell where the fit's rows lay.

    is_quick = True

    def apply(self, rows: Array, device: Device) -> Array:
        return rows.astype(np.float64)
