"""The interface of one iteration of Lloyd's algorithm."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from kmeans_dask.algorithms.outcomes import Outcome, outcome_of
from kmeans_dask.exact.arrays import Array
from kmeans_dask.model.assigners import NearestCentre
from kmeans_dask.model.metrics import Metric
from kmeans_dask.runtime.view import View


class Update(NamedTuple):
    centres: Array
    inertia: float  #: Of the assignment, about the new means or the old medians.


class Updater(ABC):
    """It serves one descent. What it keeps between calls changes only the speed."""

    def __init__(self, view: View, metric: Metric) -> None:
        self.view = view
        self.metric = metric

    @abstractmethod
    def update(self, centres: Array) -> Update:
        """Assign every row, and find each cluster's best centre."""

    def outcome(self, centres: Array, with_labels: bool = True) -> Outcome:
        return outcome_of(self.view, NearestCentre(centres, self.metric), None, with_labels)
