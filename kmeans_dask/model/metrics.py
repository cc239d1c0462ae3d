"""How a row's cost at a centre is measured, and where centres may lie."""

import numpy as np

from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.distances import Norm
from kmeans_dask.exact.functions import unit_rows


class Metric:
    """A cost is what a row adds to the inertia: `cost_factor` × a device's cost in `norm`."""

    name: str
    norm: Norm
    cost_factor = 1.0

    def scaled(self, device_costs: Array) -> Array:
        return device_costs if self.cost_factor == 1 else device_costs * self.cost_factor

    def as_distance(self, costs: Array) -> Array:
        return costs

    def project(self, centres: Array, fallback: Array) -> Array:
        """The nearest places where a centre may lie."""
        return centres


class Euclidean(Metric):
    name = "euclidean"
    norm = "squared"

    def as_distance(self, costs: Array) -> Array:
        return np.sqrt(costs)


class Cosine(Metric):
    """For rows of unit length, between which 1 - cos is half the squared distance."""

    name = "cosine"
    norm = "squared"
    cost_factor = 0.5

    def project(self, centres: Array, fallback: Array) -> Array:
        units = unit_rows(centres)
        unmoved = (centres == fallback).all(axis=1, keepdims=True)
        return np.where(np.isnan(units) | unmoved, fallback, units)


class Manhattan(Metric):
    name = "manhattan"
    norm = "absolute"


EUCLIDEAN, COSINE, MANHATTAN = Euclidean(), Cosine(), Manhattan()
#: By the names under which they are saved.
METRICS = {metric.name: metric for metric in (EUCLIDEAN, COSINE, MANHATTAN)}
