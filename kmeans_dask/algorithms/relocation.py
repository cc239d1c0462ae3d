"""Where the centre of an empty cluster goes."""

from dataclasses import dataclass

import numpy as np

from kmeans_dask.algorithms.sampling import LowestRows
from kmeans_dask.exact.arrays import Array
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.model.results import Costs, Labels
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.passes import Workspace

#: A weighted mean of equal rows may miss them by this fraction of their squared length.
_ROUNDING = 2.0**-100


@dataclass(frozen=True, eq=False)
class FarthestRows(LowestRows):
    """Up to `count` rows that are farthest from their centres, and do not lie on them."""

    assigner: Assigner
    count: int

    def keys(self, chunk: Chunk, workspace: Workspace) -> Array:
        centres = self.assigner.centres
        labels = Labels(self.assigner).of(chunk, workspace)
        lengths = np.square(centres).sum(axis=1)[labels]
        apart = workspace.device.own_costs(chunk.rows, centres, labels) > _ROUNDING * lengths
        if len(chunk.weights):
            apart &= chunk.weights > 0
        return np.where(apart, -Costs(self.assigner).of(chunk, workspace), np.inf)
