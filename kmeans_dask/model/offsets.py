"""Centres with offsets: a row belongs to the one whose squared distance plus offset is least.

An offset is the square of a lift. With the lift as one more coordinate of the centre, and a zero
there in the row, this is the plain nearest centre, so every fast search serves it.

A tie goes to the cluster that had the lower number in the fit, so renumbering changes no size.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_dask.devices.interface import Device, Search
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.model.assigners import Assigner, NearestCentre
from kmeans_dask.model.metrics import Metric
from kmeans_dask.runtime.steps import Step, digest_of


def padded(rows: Array, dtype: Any = None) -> Array:
    out = np.zeros((len(rows), rows.shape[1] + 1), dtype or rows.dtype)
    out[:, :-1] = rows
    return out


@dataclass(frozen=True, eq=False)
class Padding(Step):
    is_quick = True

    def apply(self, rows: Array, device: Device) -> Array:
        return padded(rows, np.float64)

    def width(self, n_features: int) -> int:
        return n_features + 1


class Offsets(Assigner):
    kind = "offsets"

    def __init__(self, centres: Array, metric: Metric, structure: Mapping[str, Any]) -> None:
        """`structure` holds `prices`: the offsets, but for a constant. After a renumbering it
        also holds `precedence`: the clusters in the order in which they win ties.
        """
        super().__init__(centres, metric)
        self.prices = frozen(structure["prices"], np.float64)
        self.structure = {**structure, "prices": self.prices}
        self.precedence = frozen(structure.get("precedence", np.arange(len(centres))), np.int32)
        own = self.prices[: self.n_clusters]
        self.lifts = np.sqrt(own - own.min())
        self.lifted = NearestCentre(
            np.column_stack([self.centres, self.lifts])[self.precedence], metric
        )

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self.kind, self.lifted.digest, self.precedence)

    def labeller(self, device: Device) -> Search:
        return _LiftedSearch(self.centres, self.lifted.search(device), self.precedence)

    def with_centres(self, centres: Array) -> "Offsets":
        return Offsets(centres, self.metric, self.structure)

    def renumbered(self, order: Array) -> "Offsets":
        prices = np.append(self.prices[order], self.prices[self.n_clusters :])
        precedence = np.argsort(order)[self.precedence]
        return Offsets(
            self.centres[order], self.metric, {"prices": prices, "precedence": precedence}
        )


class _LiftedSearch(Search):
    def __init__(self, centres: Array, lifted: Search, numbers: Array) -> None:
        super().__init__(lifted.device, centres, "squared")
        self._lifted = lifted
        self._numbers = numbers

    def nearest(self, rows: Array) -> Array:
        return self._numbers[self._lifted.nearest(padded(rows))]
