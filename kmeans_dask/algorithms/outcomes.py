"""A fit's last read: each cluster's rows, and what they cost."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.algorithms.needs import centres_need
from kmeans_dask.algorithms.profile import splitters
from kmeans_dask.algorithms.tallying import SumClusters
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.sums import ExactSum
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.model.results import Labels
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import ChunkPass, Workspace
from kmeans_dask.runtime.per_row import RowValues
from kmeans_dask.runtime.view import View


class Costed(NamedTuple):
    inertia: ExactSum
    sizes: Array


@dataclass(frozen=True, eq=False)
class SumCosts(ChunkPass[Costed, Costed]):
    assigner: Assigner
    #: Centres to measure from, if not those that assign the rows.
    about: Assigner | None = None

    def compute(self, chunk: Chunk, workspace: Workspace) -> Costed:
        # It only borrows labels: with many candidates in one read, keeping each's would add up.
        labels = workspace.shared.get(Labels(self.assigner))
        if labels is None:
            labels = self.assigner.labels(chunk.rows, workspace.device)
        costs = (self.about or self.assigner).costs(chunk.rows, labels, workspace.device)
        sizes = np.bincount(labels, minlength=self.assigner.n_clusters)
        return Costed(workspace.device.total(chunk.weighted(costs)), sizes)

    def merge(self, a: Costed, b: Costed) -> Costed:
        return Costed(a.inertia + b.inertia, a.sizes + b.sizes)

    def finish(self, partial: Costed) -> Costed:
        return partial

    def need(self, load: Load) -> Need:
        return centres_need(self.assigner.n_clusters, load)


class Outcome(NamedTuple):
    inertia: float
    sizes: Array  #: Rows in each cluster.
    labels: Array | None  #: Only for an input in memory.


def final_sums(view: View, assigner: Assigner, state: str | None = None) -> SumClusters:
    return SumClusters(assigner, splitters(view), state, reusable=True)


def outcome_of(
    view: View, assigner: Assigner, state: str | None = None, with_labels: bool = True
) -> Outcome:
    """A fit's last read. It takes the sums too where they come free, or would cost another read."""
    in_memory = view.dataset.rows.in_memory
    sums = [final_sums(view, assigner, state)] if state or not in_memory else []
    labels = [RowValues(view, Labels(assigner))] if with_labels and in_memory else []
    results: list[Any] = view.run_together(*sums, *labels, SumCosts(assigner))
    costed = results[-1]
    return Outcome(float(costed.inertia), costed.sizes, results[-2] if labels else None)
