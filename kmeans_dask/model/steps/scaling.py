"""A shift and a scale for each column."""

from dataclasses import dataclass

import numpy as np

from kmeans_dask.devices.interface import Device
from kmeans_dask.errors import SettingError
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.sparse import SparseRows
from kmeans_dask.runtime.steps import Step


@dataclass(frozen=True, eq=False)
class Scaling(Step):
    mean: Array
    scale: Array
    is_quick = keeps_means = True

    def apply(self, rows: Array, device: Device) -> Array:
        if not isinstance(rows, SparseRows):
            return device.scaled(rows, self.mean, self.scale)
        if self.mean.any():
            raise SettingError(
                "A model that was scaled on dense rows centres them, which would make sparse rows "
                "dense. Give it dense rows, or fit afresh on the sparse ones."
            )
        with np.errstate(over="ignore"):
            return rows.with_values(rows.values / self.scale[rows.columns])

    def invert(self, rows: Array, device: Device) -> Array:
        if isinstance(rows, SparseRows):
            return rows.with_values(rows.values * self.scale[rows.columns])
        return rows * self.scale + self.mean
