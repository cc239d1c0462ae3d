"""An assigner gives each row, after the steps, its cluster."""

import functools
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from kmeans_dask.devices.interface import Device, Search
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.model.metrics import Metric
from kmeans_dask.runtime.steps import digest_of

#: Distances that are worked out at once stay in the L2 cache until they are written.
_MOST_DISTANCES, _FEWEST_ROWS = 2**16, 32


class Assigner(ABC):
    #: The name under which it is saved.
    kind: ClassVar[str]
    #: What it has besides the centres, as named arrays.
    structure: dict[str, Array]
    digest: Any  #: Equal for assigners that give equal labels.

    def __init__(self, centres: Array, metric: Metric, search: Search | None = None) -> None:
        """`search` has these centres prepared already."""
        # One array, so that it is pickled once.
        self.centres = frozen(centres, np.float64) if search is None else search.centres
        self.metric = metric
        self.structure = {}
        #: By level of its tree, from the top, where the one parent is 0.
        self.parents = [np.zeros(len(centres), np.int32)]
        self._search = search

    @property
    def n_clusters(self) -> int:
        return len(self.centres)

    @abstractmethod
    def labeller(self, device: Device) -> Search:
        """The search whose `nearest` gives the labels."""

    @abstractmethod
    def with_centres(self, centres: Array) -> "Assigner":
        """The same, but that the centres have moved."""

    def labels(self, rows: Array, device: Device) -> Array:
        return self.labeller(device).nearest(rows)

    @abstractmethod
    def renumbered(self, order: Array) -> "Assigner":
        """The same, but that cluster `order[i]` has the number i."""

    def search(self, device: Device) -> Search:
        """The centres are prepared once, for every later call."""
        search = self._search
        if search is None or type(search.device) is not type(device):
            search = self._search = device.search(self.centres, self.metric.norm)
        return search

    def costs(self, rows: Array, labels: Array, device: Device) -> Array:
        """What each row adds to the inertia."""
        return self.metric.scaled(device.own_costs(rows, self.centres, labels, self.metric.norm))

    def distances(self, rows: Array, device: Device, out: Array | None = None) -> Array:
        """From each row to every centre."""
        out = np.empty((len(rows), self.n_clusters)) if out is None else out
        step = max(_FEWEST_ROWS, _MOST_DISTANCES // self.n_clusters)
        for start in range(0, len(rows), step):
            costs = self.search(device).costs(rows[start : start + step])
            out[start : start + step] = self.metric.as_distance(self.metric.scaled(costs))
        return out

    def nearest(self, rows: Array, count: int, device: Device) -> tuple[Array, Array]:
        """Each row's nearest centres and its distances from them."""
        labels, costs = self.search(device).nearest_few(rows, count)
        return labels, self.metric.as_distance(self.metric.scaled(costs))


class NearestCentre(Assigner):
    """A row belongs to its nearest centre, and to the lowest-numbered one on a tie."""

    kind = "nearest"

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self.centres, self.metric.name)

    def labeller(self, device: Device) -> Search:
        return self.search(device)

    def with_centres(self, centres: Array) -> "NearestCentre":
        return NearestCentre(centres, self.metric)

    def least_costs(self, rows: Array, device: Device) -> Array:
        return self.costs(rows, self.labels(rows, device), device)

    def renumbered(self, order: Array) -> "NearestCentre":
        return NearestCentre(self.centres[order], self.metric)
