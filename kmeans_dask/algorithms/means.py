"""Lloyd's update for squared distances, where the best centre is the mean."""

from typing import NamedTuple

import numpy as np

from kmeans_dask.algorithms.outcomes import Outcome, SumCosts, outcome_of
from kmeans_dask.algorithms.profile import profile, splitters
from kmeans_dask.algorithms.relocation import FarthestRows
from kmeans_dask.algorithms.sampling import Sample
from kmeans_dask.algorithms.tallying import SumClusters
from kmeans_dask.algorithms.updates import Update, Updater
from kmeans_dask.devices.interface import Search
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums
from kmeans_dask.model.assigners import Assigner, NearestCentre
from kmeans_dask.model.metrics import Metric
from kmeans_dask.runtime.view import View

#: The share of an iteration's inertia that rounding may take. It leaves eight digits.
_MOST_ROUNDING = 2.0**-27


class _Relocation(NamedTuple):
    rows: Sample
    homes: Array  #: The clusters that they left.


class MeanUpdater(Updater):
    #: Whether a cluster without rows takes the farthest row.
    relocates = True

    def __init__(self, view: View, metric: Metric) -> None:
        super().__init__(view, metric)
        self._moments = profile(view).weighted
        self._splitters = splitters(view)
        self._state = view.executor.new_state_key()
        self._search: Search | None = None
        self._work_per_row: float | None = None
        self.sizes = np.empty(0, np.int64)  #: Of the last update's clusters.

    def assigner_for(self, centres: Array, work_per_row: float | None = None) -> Assigner:
        """Prepared so that the parts can follow it from the one before."""
        view = self.view
        if self._search is None:
            spare = int(view.executor.keeping(view.steps).state_bytes_per_row)
            self._search = view.device.search(centres, bytes_per_row=spare, n_rows=view.n_rows)
        else:
            self._search = self._search.moved_to(centres, work_per_row)
        return NearestCentre(centres, self.metric, self._search)

    def update(self, centres: Array) -> Update:
        view, assigner = self.view, self.assigner_for(centres, self._work_per_row)
        sums, relocation = self._sums_by(assigner), None
        self.sizes = sums.counts
        if self.relocates and not sums.weights().all():
            sums = sums.copy()
            relocation = self._relocate(sums, assigner)
        means = view.device.means(sums, centres)
        moved = self.metric.project(means, centres)
        inertia = self._inertia_by_difference(sums.weights(), means, moved)
        if inertia is None:
            inertia = self._inertia_by_reading(assigner, moved, relocation)
        return Update(moved, inertia)

    def _sums_by(self, assigner: Assigner) -> ClusterSums:
        sums, work = self.view.run(SumClusters(assigner, self._splitters, self._state.name))
        self._work_per_row = work / self.view.n_rows
        return sums

    @property
    def _bounds(self) -> str | None:
        """The name of the parts' bounds, if a pass has left any."""
        return None if self._work_per_row is None else self._state.name

    def _relocate(self, sums: ClusterSums, assigner: Assigner) -> _Relocation:
        """Move the farthest rows into the empty clusters of `sums`, in place."""
        device, empty = self.view.device, np.flatnonzero(sums.weights() == 0)
        far = self.view.run(FarthestRows(assigner, len(empty))).sample
        homes = assigner.labels(far.rows, device)
        device.move_rows(sums, far.rows, far.weights, homes, empty[: len(far.rows)])
        return _Relocation(far, homes)

    def _inertia_by_difference(self, weights: Array, means: Array, centres: Array) -> float | None:
        """The total sum of squares less that between clusters, unless rounding would swamp that."""
        device, moments, k = self.view.device, self._moments, len(means)
        with np.errstate(over="ignore", invalid="ignore"):
            between = device.own_costs(means, moments.mean[None], np.zeros(k, np.int32))
            if centres is not means:
                between -= device.own_costs(means, centres, np.arange(k))
            total = moments.squares.sum()
            within = total - (weights * between).sum()
            # Both terms round, and so do the means, in proportion to their distance from zero.
            offset = np.sqrt(moments.weight * np.square(moments.mean).sum())
            rounding = np.finfo(float).eps * (total + np.sqrt(total) * offset)
        if not rounding <= _MOST_ROUNDING * within:
            return None
        return float(within) * self.metric.cost_factor

    def _inertia_by_reading(
        self, assigner: Assigner, centres: Array, relocation: _Relocation | None
    ) -> float:
        """For clusters that are tiny beside the gaps between them."""
        view, about = self.view, NearestCentre(centres, self.metric)
        # The parts' bounds give the labels again at no cost, if they have kept any.
        again = [SumClusters(assigner, self._splitters, self._bounds)] if self._bounds else []
        inertia = view.run_together(*again, SumCosts(assigner, about))[-1].inertia
        if relocation:  # Each of those rows is now its cluster's centre, and costs nothing.
            far, homes = relocation
            inertia += view.device.total(-far.weights * about.costs(far.rows, homes, view.device))
        return float(inertia)

    def outcome(self, centres: Array, with_labels: bool = True) -> Outcome:
        return outcome_of(self.view, self.assigner_for(centres), self._bounds, with_labels)
