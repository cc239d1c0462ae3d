"""The reductions that assign rows to centres: each cluster's sum, its size, and the inertia.

`SumClusters` is the scan of one Lloyd iteration. Between iterations, a partition keeps distance
bounds for its rows if there is room.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.backends.reference.sums import ClusterSums, ExactSum
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import Accumulator, ChunkReduction, Reduction, Workspace
from kmeans_dask.engine.row_results import RowValues
from kmeans_dask.model.assigners import Assigner, Labels
from kmeans_dask.solvers.statistics import splitters

#: The arrays the size of the centres that an iteration holds: the backend's forms of this
#: iteration's centres and the last's, and the temporaries for the next.
_COPIES_OF_CENTRES = 6
#: Exact sums of float32 rows take two or three limbs, and those of scaled rows three.
USUAL_LIMBS = 3


def centres_memory(n_clusters: int, workload: Workload, n_limbs: int = 0) -> MemoryEstimate:
    """Estimate the memory that one iteration needs for the centres and the clusters' sums.

    `n_limbs` is the number of limbs in each exact sum. With 0, the sums are not counted.
    """
    # Each thread holds sums in its accumulator and in its result, and these merge into one more.
    copies = _COPIES_OF_CENTRES + n_limbs * (2 * workload.threads + 1)
    n_bytes = 8 * n_clusters * (workload.n_features + 1) * copies
    purpose = f"Working with {n_clusters:,} centres of {workload.n_features:,} features"
    return MemoryEstimate(n_bytes, purpose, "ask for fewer clusters")


@dataclass(frozen=True, eq=False)
class SumClusters(Reduction[ClusterSums, ClusterSums]):
    """A reduction that labels the rows, and adds up each cluster's rows and weights exactly.

    The reductions that follow it in the same scan reuse its labels.
    """

    assigner: Assigner
    splitters: Array
    state: str | None = None  #: The key under which partitions keep distance bounds.
    #: True after the last iteration. The result is then remembered, for the scores to use.
    reusable: bool = False

    @property
    def key(self) -> Hashable:
        return self.assigner.digest if self.reusable else self

    @property
    def delta_key(self) -> str | None:  # type: ignore[override]
        return None if self.reusable else self.state

    def start(self, workspace: Workspace) -> Accumulator[ClusterSums]:
        """Return an accumulator that keeps the backend's own between scans, if there is room."""
        index, key = self.assigner.labeller(workspace.backend), self.delta_key
        labeller, reservation = workspace.states.pop(self.state or "", (None, None))
        if labeller and labeller.can_follow(index):
            labeller.restart(index)
        else:
            del labeller, reservation  # Free their memory before reserving more.
            for_sums = len(index.centres) * self.splitters.nbytes
            n_bytes = index.accumulator_bytes(workspace.n_rows) + for_sums
            reservation = workspace.reserve(n_bytes) if key else None
            labeller = index.accumulator(self.splitters, keep=reservation is not None)

        def add(chunk: Chunk) -> None:
            workspace.shared[Labels(self.assigner)] = labeller.assign(chunk.rows, chunk.weights)

        def result() -> ClusterSums:
            sums = labeller.sums
            if key and reservation:
                sums, workspace.states[key] = sums.copy(), (labeller, reservation)
            return sums

        return Accumulator(add, result)

    def merge(self, a: ClusterSums, b: ClusterSums) -> ClusterSums:
        return a.plus(b)

    def minus(self, new: ClusterSums, old: ClusterSums) -> ClusterSums:
        return new.minus(old)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return centres_memory(self.assigner.n_clusters, workload, len(self.splitters))


class InertiaAndSizes(NamedTuple):
    """The result of `SumCosts`: the exact inertia, and the number of rows in each cluster."""

    inertia: ExactSum
    sizes: Array


@dataclass(frozen=True, eq=False)
class SumCosts(ChunkReduction[InertiaAndSizes, InertiaAndSizes]):
    """A reduction that adds up the rows' weighted costs, and counts the rows of each cluster."""

    assigner: Assigner
    #: The centres to measure the costs from, if not those that label the rows.
    about: Assigner | None = None

    def compute(self, chunk: Chunk, workspace: Workspace) -> InertiaAndSizes:
        # Labels are reused but never stored: one scan may score many assigners, as `choose_k` does.
        labels = workspace.shared.get(Labels(self.assigner))
        if labels is None:
            labels = self.assigner.labels(chunk.rows, workspace.backend)
        costs = (self.about or self.assigner).costs(chunk.rows, labels, workspace.backend)
        sizes = np.bincount(labels, minlength=self.assigner.n_clusters)
        return InertiaAndSizes(workspace.backend.total(chunk.weighted(costs)), sizes)

    def merge(self, a: InertiaAndSizes, b: InertiaAndSizes) -> InertiaAndSizes:
        return InertiaAndSizes(a.inertia + b.inertia, a.sizes + b.sizes)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return centres_memory(self.assigner.n_clusters, workload)


@dataclass(frozen=True, eq=False)
class SumWeights(ChunkReduction[ExactSum, ExactSum]):
    """A reduction that adds up the weights of each cluster's rows."""

    assigner: Assigner

    def compute(self, chunk: Chunk, workspace: Workspace) -> ExactSum:
        labels = self.assigner.labels(chunk.rows, workspace.backend)
        weights = chunk.weighted(np.ones(len(labels)))
        return workspace.backend.totals_by_label(weights, labels, self.assigner.n_clusters)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return centres_memory(self.assigner.n_clusters, workload)


class FinalAssignment(NamedTuple):
    """The inertia, cluster sizes and labels that a fit's final centres give."""

    inertia: float
    sizes: Array  #: The number of rows in each cluster.
    labels: Array | None  #: None unless the input is in memory.


def final_sums(points: Points, assigner: Assigner, state: str | None = None) -> SumClusters:
    """Return the reduction that adds up each cluster's rows under a fit's final assigner.

    Its result is remembered, so that scoring does not compute it again. `state` is the key under
    which the partitions kept distance bounds in the last iteration, if they did.
    """
    return SumClusters(assigner, splitters(points), state, reusable=True)


def final_assignment(points: Points, assigner: Assigner, key: str | None = None) -> FinalAssignment:
    """Run a fit's last scan, and return the inertia, cluster sizes and labels under the assigner.

    The labels are None unless the input is in memory. `key` is that under which the partitions keep
    distance bounds, if they do. The scan also computes the clusters' sums for later scores, if
    those bounds make that free, or if the input would otherwise be read again.
    """
    in_memory = points.source.in_memory
    sums = [final_sums(points, assigner, key)] if key or not in_memory else []
    labels = [RowValues(points, Labels(assigner))] if in_memory else []
    *others, costs = points.run_together(*sums, *labels, SumCosts(assigner))
    return FinalAssignment(float(costs.inertia), costs.sizes, others[-1] if labels else None)
