"""The adaptive kernel's features: a mix of the vectors of a row's nearest landmarks."""

import functools
from dataclasses import dataclass

from kmeans_dask.devices.interface import Device, Search
from kmeans_dask.exact.arrays import Array
from kmeans_dask.runtime.steps import Step


@dataclass(frozen=True, eq=False)
class Embedding(Step):
    landmarks: Array
    neighbours: int
    bandwidth: float
    vectors: Array  #: One row per landmark.

    @functools.cached_property
    def _searches(self) -> dict[type[Device], Search]:
        return {}

    def apply(self, rows: Array, device: Device) -> Array:
        if type(device) not in self._searches:
            self._searches[type(device)] = device.search(self.landmarks)
        indices, costs = self._searches[type(device)].nearest_few(rows, self.neighbours)
        return device.blend(indices, device.shares(costs, self.bandwidth), self.vectors)

    def width(self, n_features: int) -> int:
        return self.vectors.shape[1]
