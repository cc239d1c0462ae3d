"""A pass that finds each cluster's most typical rows: those nearest to its centre."""

import numpy as np

from kmeans_dask.algorithms.lowest import Entries, LowestByGroup
from kmeans_dask.exact.arrays import Array
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.model.results import Costs, Labels
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.passes import Workspace

#: Enough to give a cluster a title by.
_ROWS_PER_CLUSTER = 3


class TypicalRows(LowestByGroup[list[Array]]):
    def __init__(self, assigner: Assigner) -> None:
        self.assigner = assigner
        self.quotas = np.full(assigner.n_clusters, _ROWS_PER_CLUSTER)

    def entries(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array, Array]:
        labels = Labels(self.assigner).of(chunk, workspace)
        return np.arange(len(labels)), labels, Costs(self.assigner).of(chunk, workspace)

    def finish(self, partial: Entries) -> list[Array]:
        ends = np.searchsorted(partial.groups, np.arange(1, self.assigner.n_clusters))
        return np.split(partial.indices, ends)
