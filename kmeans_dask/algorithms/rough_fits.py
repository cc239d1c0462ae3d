"""Descents on a sample that stop as soon as they gain little. Starts are compared by these."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kmeans_dask.algorithms.lloyd import lloyd, updater_for
from kmeans_dask.algorithms.profile import splitters_for
from kmeans_dask.algorithms.sampling import Sample
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import UNWEIGHTED, Array
from kmeans_dask.exact.moments import Magnitudes
from kmeans_dask.exact.sparse import SparseRows, dense
from kmeans_dask.model.metrics import Metric
from kmeans_dask.model.progress import Descent
from kmeans_dask.runtime.view import View, sample_view

#: An iteration that gains less than this share of one cluster's cost is the last.
_GAIN, _MOST_ITERATIONS = 0.01, 30
#: Rows × centres × features, up to which computing every distance takes less time than the
#: runtime's own work for one pass.
_SMALL_WORK = 2**21


class RoughFit(NamedTuple):
    centres: Array
    inertia: float
    iterations: int


@contextlib.contextmanager
def rough_fitter(
    sample: Sample, metric: Metric, k: int, device: Device, cache_bytes: int | None = None
) -> Iterator["RoughFitter"]:
    """For about k centres. For `cache_bytes`, see `sample_view`."""
    is_small = metric.norm == "squared" and sample.rows.size * k <= _SMALL_WORK
    with contextlib.ExitStack() as stack:
        view = functools.cache(
            lambda: stack.enter_context(
                sample_view(sample.rows, sample.weights, k, device, cache_bytes)
            )
        )
        yield (_SmallFitter if is_small else RoughFitter)(view, sample, metric, device)


def _gains_little(inertia: float, before: float, k: int) -> bool:
    return inertia > before * (1 - _GAIN / k)


class RoughFitter:
    def __init__(
        self, view: Callable[[], View], sample: Sample, metric: Metric, device: Device
    ) -> None:
        self.view = view
        self.sample = sample
        self.metric = metric
        self.device = device

    def descend(self, centres: Array, max_iter: int = _MOST_ITERATIONS) -> RoughFit:
        updater, inertia = updater_for(self.view(), self.metric), math.inf
        for descent in lloyd(updater, Descent(centres, centres), max_iter, 0):
            before, inertia = inertia, descent.history[-1].inertia
            if _gains_little(inertia, before, len(centres)):
                break
        outcome = updater.outcome(descent.centres, with_labels=False)
        return RoughFit(descent.centres, outcome.inertia, descent.iteration)

    def polish(self, centres: Array) -> Array:
        """The last small moves, if they cost less here than in the passes that follow."""
        return centres

    def least_costs(self, centres: Array, count: int) -> tuple[Array, Array]:
        """Each row's label, and its one or two least costs in the device's units."""
        search, rows = self.device.search(centres, self.metric.norm), self.sample.rows
        if count == 2:
            nearest, costs = search.nearest_few(rows, 2)
            return nearest[:, 0], costs
        labels = search.nearest(rows)
        return labels, self.device.own_costs(rows, centres, labels, self.metric.norm)[:, None]


class _SmallFitter(RoughFitter):
    """The same descents, without the runtime."""

    def __init__(
        self, view: Callable[[], View], sample: Sample, metric: Metric, device: Device
    ) -> None:
        super().__init__(view, sample, metric, device)
        weights = sample.weights if (sample.weights != sample.weights[0]).any() else UNWEIGHTED
        of_weights = Magnitudes.of(weights[:, None]) if len(weights) else None
        rows = dense(sample.rows) if isinstance(sample.rows, SparseRows) else sample.rows
        splitters = splitters_for(Magnitudes.of(rows), of_weights, rows.dtype, len(rows))
        self._small = device.small_sample(rows, weights, splitters)

    def descend(self, centres: Array, max_iter: int = _MOST_ITERATIONS) -> RoughFit:
        start, inertia, device, iterations = centres, math.inf, self.device, 0
        while iterations < max_iter:
            before, earlier, iterations = inertia, centres, iterations + 1
            means, masses, inertia = self._small.step(centres)
            if not masses.all():  # Only the general way relocates a cluster that is empty.
                return super().descend(start, max_iter)
            centres = self.metric.project(means, earlier)
            if centres is not means:
                inertia += (masses * device.own_costs(means, centres, np.arange(len(means)))).sum()
            if _gains_little(inertia, before, len(centres)) or (centres == earlier).all():
                break
        costs = self.metric.scaled(self.least_costs(centres, 1)[1][:, 0])
        weights = self._small.weights
        total = device.total(costs * weights if len(weights) else costs)
        return RoughFit(centres, float(total), iterations)

    def polish(self, centres: Array) -> Array:
        for _ in range(_MOST_ITERATIONS):
            earlier = centres
            centres = self.metric.project(self._small.step(centres)[0], centres)
            if (centres == earlier).all():
                break
        return centres

    def least_costs(self, centres: Array, count: int) -> tuple[Array, Array]:
        return self._small.two_least(centres)
