"""An assigner gives each row, after the steps, its cluster."""

import functools
from abc import ABC, abstractmethod

import numpy as np

from kmeans_dask.devices.interface import Device, Search
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.model.metrics import Metric
from kmeans_dask.runtime.steps import digest_of


class Assigner(ABC):
    def __init__(self, centres: Array, metric: Metric) -> None:
        self.centres = frozen(centres, np.float64)
        self.metric = metric

    @property
    def n_clusters(self) -> int:
        return len(self.centres)

    @abstractmethod
    def labels(self, rows: Array, device: Device) -> Array: ...

    @abstractmethod
    def renumbered(self, order: Array) -> "Assigner":
        """The same, but that cluster `order[i]` has the number i."""

    def costs(self, rows: Array, labels: Array, device: Device) -> Array:
        """What each row adds to the inertia."""
        return self.metric.scaled(device.own_costs(rows, self.centres, labels, self.metric.norm))

    def distances(self, rows: Array, device: Device) -> Array:
        """From each row to every centre."""
        costs = self.metric.scaled(device.costs(rows, self.centres, self.metric.norm))
        return self.metric.as_distance(costs)


class NearestCentre(Assigner):
    """A row belongs to its nearest centre, and to the lowest-numbered one on a tie."""

    def __init__(self, centres: Array, metric: Metric, search: Search | None = None) -> None:
        """`search` has these centres prepared already."""
        super().__init__(centres, metric)
        self._search = search
        if search is not None:
            self.centres = search.centres  # One array, so that it is pickled once.

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self.centres, self.metric.name)

    def search(self, device: Device) -> Search:
        search = self._search
        if search is None or type(search.device) is not type(device):
            search = self._search = device.search(self.centres, self.metric.norm)
        return search

    def labels(self, rows: Array, device: Device) -> Array:
        return self.search(device).nearest(rows)

    def least_costs(self, rows: Array, device: Device) -> Array:
        return self.costs(rows, self.labels(rows, device), device)

    def renumbered(self, order: Array) -> "NearestCentre":
        return NearestCentre(self.centres[order], self.metric)
