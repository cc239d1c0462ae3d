"""Lloyd's update for squared distances, where the best centre is the mean."""

import numpy as np

from kmeans_dask.algorithms.outcomes import Outcome, SumClusters, outcome_of
from kmeans_dask.algorithms.profile import profile, splitters
from kmeans_dask.algorithms.relocation import FarthestRows
from kmeans_dask.algorithms.updates import Update, Updater
from kmeans_dask.devices.interface import Search
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums
from kmeans_dask.model.assigners import NearestCentre
from kmeans_dask.model.metrics import Metric
from kmeans_dask.runtime.view import View


class MeanUpdater(Updater):
    def __init__(self, view: View, metric: Metric) -> None:
        super().__init__(view, metric)
        self._moments = profile(view).weighted
        self._splitters = splitters(view)
        self._state = view.executor.new_state_key()
        self._search: Search | None = None
        self._work_per_row = 0.0

    def update(self, centres: Array) -> Update:
        view = self.view
        if self._search is None:
            spare = view.executor.spare_bytes(view.steps) // view.n_rows
            self._search = view.device.search(centres, bytes_per_row=spare)
        else:
            self._search = self._search.moved_to(centres, self._work_per_row)
        assigner = NearestCentre(centres, self.metric, self._search)
        sums, work = view.run(SumClusters(assigner, self._splitters, self._state.name))
        self._work_per_row = work / view.n_rows
        sums = self._without_empty_clusters(sums, assigner)
        means = view.device.means(sums, centres)
        moved = self.metric.project(means, centres)
        return Update(moved, self._inertia(sums.weights(), means, moved))

    def _without_empty_clusters(self, sums: ClusterSums, assigner: NearestCentre) -> ClusterSums:
        empty = np.flatnonzero(sums.weights() == 0)
        if len(empty):
            device, sums = self.view.device, sums.copy()
            far = self.view.run(FarthestRows(assigner, len(empty))).sample
            homes = assigner.labels(far.rows, device)
            device.move_rows(sums, far.rows, far.weights, homes, empty[: len(far.rows)])
        return sums

    def _inertia(self, weights: Array, means: Array, centres: Array) -> float:
        """The total sum of squares less that between clusters. It needs no further pass."""
        device, k = self.view.device, len(means)
        with np.errstate(over="ignore", invalid="ignore"):
            between = device.own_costs(means, self._moments.mean[None], np.zeros(k, np.int32))
            if centres is not means:
                between -= device.own_costs(means, centres, np.arange(k))
            within = self._moments.squares.sum() - (weights * between).sum()
        return float(np.fmax(within, 0)) * self.metric.cost_factor

    def outcome(self, centres: Array, with_labels: bool = True) -> Outcome:
        if self._search is None:
            return super().outcome(centres, with_labels)
        assigner = NearestCentre(centres, self.metric, self._search.moved_to(centres))
        return outcome_of(self.view, assigner, self._state.name, with_labels)
