"""Rows as directions, for the cosine distance."""

from dataclasses import dataclass

from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.runtime.steps import Step


@dataclass(frozen=True, eq=False)
class UnitLength(Step):
    complaint = "is all zeros, and so has no direction for the cosine distance"
    is_quick = True

    def apply(self, rows: Array, device: Device) -> Array:
        return device.unit_rows(rows)

    def invert(self, rows: Array, device: Device) -> Array:
        return rows
