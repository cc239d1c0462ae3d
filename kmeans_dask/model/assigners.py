"""How a row's cost at a centre is measured, and where centres may lie.

An assigner gives each row, after the steps, its cluster.

Leaves under a tree of nodes.

A row keeps its `n_probe` nearest nodes of the top level, then the nearest as many among their
children, and so on. Its label is the nearest leaf under the last that it kept. Ties go to the lower
number.

Centres with offsets: a row belongs to the one whose squared distance plus offset is least.

An offset is the square of a lift. With the lift as one more coordinate of the centre, and a zero
there in the row, this is the plain nearest centre, so every fast search serves it.

A tie goes to the cluster that had the lower number in the fit, so renumbering changes no size.

What a model gives for each row. Passes that are fused work each of these out once.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from kmeans_dask.backends.interface import Backend, CentreIndex, ClusterAccumulator, InvertedLists
from kmeans_dask.backends.reference.arrays import Array, frozen
from kmeans_dask.backends.reference.distances import Norm, unit_rows
from kmeans_dask.engine.chunks import Chunk, Transform, digest_of
from kmeans_dask.engine.reductions import Workspace
from kmeans_dask.engine.row_results import PerRow


class Metric:
    """A cost is what a row adds to the inertia: `cost_factor` × a device's cost in `norm`."""

    name: str
    norm: Norm
    cost_factor = 1.0

    def scaled(self, backend_costs: Array) -> Array:
        return backend_costs if self.cost_factor == 1 else backend_costs * self.cost_factor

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


#: Distances that are worked out at once stay in the L2 cache until they are written.
_MOST_DISTANCES, _FEWEST_ROWS = 2**16, 32


class Assigner(ABC):
    #: The name under which it is saved.
    kind: ClassVar[str]
    #: What it has besides the centres, as named arrays.
    structure: dict[str, Array]
    digest: Any  #: Equal for assigners that give equal labels.

    def __init__(self, centres: Array, metric: Metric, search: CentreIndex | None = None) -> None:
        """`search` has these centres prepared already."""
        # One array, so that it is pickled once.
        self.centres = frozen(centres, np.float64) if search is None else search.centres
        self.metric = metric
        self.structure = {}
        #: By level of its tree, from the top, where the one parent is 0.
        self.parents = [np.zeros(len(centres), np.int32)]
        self._search = search

    @property
    def n_clusters(self) -> int:
        return len(self.centres)

    @abstractmethod
    def labeller(self, backend: Backend) -> CentreIndex:
        """The search whose `nearest` gives the labels."""

    @abstractmethod
    def with_centres(self, centres: Array) -> "Assigner":
        """The same, but that the centres have moved."""

    def labels(self, rows: Array, backend: Backend) -> Array:
        return self.labeller(backend).nearest(rows)

    @abstractmethod
    def renumbered(self, order: Array) -> "Assigner":
        """The same, but that cluster `order[i]` has the number i."""

    def search(self, backend: Backend) -> CentreIndex:
        """The centres are prepared once, for every later call."""
        search = self._search
        if search is None or type(search.backend) is not type(backend):
            search = self._search = backend.search(self.centres, self.metric.norm)
        return search

    def costs(self, rows: Array, labels: Array, backend: Backend) -> Array:
        """What each row adds to the inertia."""
        return self.metric.scaled(backend.own_costs(rows, self.centres, labels, self.metric.norm))

    def distances(self, rows: Array, backend: Backend, out: Array | None = None) -> Array:
        """From each row to every centre."""
        out = np.empty((len(rows), self.n_clusters)) if out is None else out
        step = max(_FEWEST_ROWS, _MOST_DISTANCES // self.n_clusters)
        for start in range(0, len(rows), step):
            costs = self.search(backend).costs(rows[start : start + step])
            out[start : start + step] = self.metric.as_distance(self.metric.scaled(costs))
        return out

    def nearest(self, rows: Array, count: int, backend: Backend) -> tuple[Array, Array]:
        """Each row's nearest centres and its distances from them."""
        labels, costs = self.search(backend).nearest_few(rows, count)
        return labels, self.metric.as_distance(self.metric.scaled(costs))


class NearestCentre(Assigner):
    """A row belongs to its nearest centre, and to the lowest-numbered one on a tie."""

    kind = "nearest"

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self.centres, self.metric.name)

    def labeller(self, backend: Backend) -> CentreIndex:
        return self.search(backend)

    def with_centres(self, centres: Array) -> "NearestCentre":
        return NearestCentre(centres, self.metric)

    def least_costs(self, rows: Array, backend: Backend) -> Array:
        return self.costs(rows, self.labels(rows, backend), backend)

    def renumbered(self, order: Array) -> "NearestCentre":
        return NearestCentre(self.centres[order], self.metric)


class Tree(Assigner):
    kind = "tree"

    def __init__(
        self,
        centres: Array,
        metric: Metric,
        structure: Mapping[str, Any],
        descender: "_TreeIndex | None" = None,
    ) -> None:
        """`structure` is as from `structure_of`."""
        super().__init__(centres, metric)
        self.structure = dict(structure)
        depth = sum(name.startswith("parents_") for name in structure)
        self.nodes = [frozen(structure[f"nodes_{i}"], np.float64) for i in range(depth - 1)]
        self.parents = [frozen(structure[f"parents_{i}"], np.int32) for i in range(depth)]
        self.n_probe = int(np.ravel(structure["n_probe"])[0])
        self._descender = descender
        if descender:
            self.centres = descender.centres  # One array, so that it is pickled once.

    @staticmethod
    def structure_of(nodes: list[Array], parents: list[Array], n_probe: int) -> dict[str, Array]:
        """`nodes` has one level fewer than `parents`: it lacks the leaves."""
        return (
            {f"nodes_{level}": values for level, values in enumerate(nodes)}
            | {f"parents_{level}": values for level, values in enumerate(parents)}
            | {"n_probe": np.array([n_probe])}
        )

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self.centres, self.metric.name, *self.nodes, *self.parents, self.n_probe)

    def labeller(self, backend: Backend) -> "_TreeIndex":
        found = self._descender
        if found is None or type(found.backend) is not type(backend):
            levels = zip([*self.nodes, self.centres], self.parents, strict=True)
            inverted_lists = [backend.inverted_lists(*level, self.n_probe) for level in levels]
            found = self._descender = _TreeIndex(backend, inverted_lists, self.n_probe)
        return found

    def with_centres(self, centres: Array) -> "Tree":
        moved = self._descender and self._descender.moved_to(centres)
        return Tree(centres, self.metric, self.structure, moved)

    def probing(self, n_probe: int) -> "Tree":
        found = self._descender
        structure = self.structure_of(self.nodes, self.parents, n_probe)
        found = found and _TreeIndex(found.backend, found.levels, n_probe)
        return Tree(self.centres, self.metric, structure, found)

    def renumbered(self, order: Array) -> "Tree":
        parents = [*self.parents[:-1], self.parents[-1][order]]
        structure = self.structure_of(self.nodes, parents, self.n_probe)
        return Tree(self.centres[order], self.metric, structure)

    def ancestors(self, level: int) -> Array:
        """Each leaf's node at a level."""
        nodes = np.arange(self.n_clusters, dtype=np.int32)
        for parents in self.parents[:level:-1]:
            nodes = parents[nodes]
        return nodes


class _TreeIndex(CentreIndex):
    def __init__(self, backend: Backend, levels: list[InvertedLists], n_probe: int) -> None:
        super().__init__(backend, levels[-1].centres, "squared")
        self.centres = levels[-1].centres
        self.levels = levels
        self.n_probe = n_probe

    def probes(self, rows: Array) -> Array:
        """The nodes under which each row's leaf is sought."""
        probes = np.zeros((len(rows), 1), np.int32)
        for level in self.levels[:-1]:
            probes = level.nearest_among(rows, probes, min(self.n_probe, len(level.centres)))
        return probes

    def nearest(self, rows: Array) -> Array:
        return self.levels[-1].nearest_among(rows, self.probes(rows), 1)[:, 0]

    def margins(self, rows: Array) -> tuple[Array, Array]:
        return self.nearest(rows), np.zeros(len(rows))

    def moved_to(self, centres: Array, work_per_row: float | None = None) -> "_TreeIndex":
        return _TreeIndex(
            self.backend, [*self.levels[:-1], self.levels[-1].moved_to(centres)], self.n_probe
        )

    def accumulator(self, splitters: Array, keep: bool) -> ClusterAccumulator:
        return _TreeAccumulator(self, splitters) if keep else ClusterAccumulator(self, splitters)

    def accumulator_bytes(self, n_rows: int) -> int:
        return 4 * n_rows * (1 + min(self.n_probe, len(self.centres)))


class _TreeAccumulator(ClusterAccumulator):
    """Only leaves move, so a row keeps its probes. It moves between sums if its label changes."""

    search: _TreeIndex

    def __init__(self, search: _TreeIndex, splitters: Array) -> None:
        super().__init__(search, splitters)
        self._by_chunk: list[tuple[Array, Array]] = []
        self._next_chunk = 0

    def restart(self, search: CentreIndex) -> None:
        assert isinstance(search, _TreeIndex)
        self.search, self._next_chunk = search, 0

    def assign(self, rows: Array, weights: Array) -> Array:
        if self._next_chunk == len(self._by_chunk):
            self._by_chunk.append((self.search.probes(rows), np.full(len(rows), -1, np.int32)))
        probes, before = self._by_chunk[self._next_chunk]
        labels = self.search.levels[-1].nearest_among(rows, probes, 1)[:, 0]
        self.search.backend.move_rows(self.sums, rows, weights, before, labels)
        self._by_chunk[self._next_chunk] = probes, labels
        self._next_chunk += 1
        return labels


def padded(rows: Array, dtype: Any = None) -> Array:
    out = np.zeros((len(rows), rows.shape[1] + 1), dtype or rows.dtype)
    out[:, :-1] = rows
    return out


@dataclass(frozen=True, eq=False)
class Padding(Transform):
    is_quick = True

    def apply(self, rows: Array, backend: Backend) -> Array:
        return padded(rows, np.float64)

    def width(self, n_features: int) -> int:
        return n_features + 1


class Offsets(Assigner):
    kind = "offsets"

    def __init__(self, centres: Array, metric: Metric, structure: Mapping[str, Any]) -> None:
        """`structure` holds `prices`: the offsets, but for a constant. After a renumbering it
        also holds `precedence`: the clusters in the order in which they win ties.
        """
        super().__init__(centres, metric)
        self.prices = frozen(structure["prices"], np.float64)
        self.structure = {**structure, "prices": self.prices}
        self.precedence = frozen(structure.get("precedence", np.arange(len(centres))), np.int32)
        own = self.prices[: self.n_clusters]
        self.lifts = np.sqrt(own - own.min())
        self.lifted = NearestCentre(
            np.column_stack([self.centres, self.lifts])[self.precedence], metric
        )

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self.kind, self.lifted.digest, self.precedence)

    def labeller(self, backend: Backend) -> CentreIndex:
        return _OffsetIndex(self.centres, self.lifted.search(backend), self.precedence)

    def with_centres(self, centres: Array) -> "Offsets":
        return Offsets(centres, self.metric, self.structure)

    def renumbered(self, order: Array) -> "Offsets":
        prices = np.append(self.prices[order], self.prices[self.n_clusters :])
        precedence = np.argsort(order)[self.precedence]
        return Offsets(
            self.centres[order], self.metric, {"prices": prices, "precedence": precedence}
        )


class _OffsetIndex(CentreIndex):
    def __init__(self, centres: Array, lifted: CentreIndex, numbers: Array) -> None:
        super().__init__(lifted.backend, centres, "squared")
        self._lifted = lifted
        self._numbers = numbers

    def nearest(self, rows: Array) -> Array:
        return self._numbers[self._lifted.nearest(padded(rows))]


@dataclass(frozen=True)
class Labels(PerRow):
    assigner: Assigner
    dtype = np.int32

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        return workspace.once(self, lambda: self.assigner.labels(chunk.rows, workspace.backend))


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
            self, lambda: self.assigner.costs(chunk.rows, labels, workspace.backend)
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
        return self.assigner.distances(chunk.rows, workspace.backend)

    def fill(self, chunk: Chunk, workspace: Workspace, out: Array) -> None:
        self.assigner.distances(chunk.rows, workspace.backend, out)


class _OfNearest(PerRow):
    def __init__(self, assigner: Assigner, count: int) -> None:
        self.assigner = assigner
        self.shape = (count,)

    def _found(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array]:
        return workspace.once(
            (self.assigner, self.shape),
            lambda: self.assigner.nearest(chunk.rows, self.shape[0], workspace.backend),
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
