"""What a model gives for each row. Passes that are fused work each of these out once."""

from dataclasses import dataclass

import numpy as np

from kmeans_dask.exact.arrays import Array
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.passes import Workspace
from kmeans_dask.runtime.per_row import PerRow


@dataclass(frozen=True)
class Labels(PerRow):
    assigner: Assigner
    dtype = np.int32

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        return workspace.once(self, lambda: self.assigner.labels(chunk.rows, workspace.device))


@dataclass(frozen=True, eq=False)
class Grouped(PerRow):
    """The group of each row's cluster."""

    assigner: Assigner
    groups: Array
    dtype = np.int32

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        return self.groups[Labels(self.assigner).of(chunk, workspace)]


@dataclass(frozen=True)
class Costs(PerRow):
    """What each row adds to the inertia, before its weight."""

    assigner: Assigner

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        labels = Labels(self.assigner).of(chunk, workspace)
        return workspace.once(
            self, lambda: self.assigner.costs(chunk.rows, labels, workspace.device)
        )


@dataclass(frozen=True)
class OwnDistances(PerRow):
    assigner: Assigner

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        return self.assigner.metric.as_distance(Costs(self.assigner).of(chunk, workspace))


class AllDistances(PerRow):
    def __init__(self, assigner: Assigner) -> None:
        self.assigner = assigner
        self.shape = (assigner.n_clusters,)

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        return self.assigner.distances(chunk.rows, workspace.device)

    def fill(self, chunk: Chunk, workspace: Workspace, out: Array) -> None:
        self.assigner.distances(chunk.rows, workspace.device, out)


class _OfNearest(PerRow):
    def __init__(self, assigner: Assigner, count: int) -> None:
        self.assigner = assigner
        self.shape = (count,)

    def _found(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array]:
        return workspace.once(
            (self.assigner, self.shape),
            lambda: self.assigner.nearest(chunk.rows, self.shape[0], workspace.device),
        )


class NearestLabels(_OfNearest):
    dtype = np.int32

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        return self._found(chunk, workspace)[0]


class NearestDistances(_OfNearest):
    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        return self._found(chunk, workspace)[1]


class Features(PerRow):
    def __init__(self, width: int) -> None:
        self.shape = (width,)

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        return chunk.rows
