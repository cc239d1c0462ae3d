"""Metrics, the assigners that give each transformed row its cluster, and their results per row.

There are three assigners: `NearestCentre` for ordinary k-means, `Tree` for hierarchical k-means and
`Offsets` for balanced k-means. The `PerRow` classes at the end give their labels and distances to
the engine. Reductions that share a scan compute each of those once per chunk.
"""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from kmeans_dask.backends.interface import Backend, CentreIndex, ClusterAccumulator, InvertedLists
from kmeans_dask.backends.reference.arrays import Array, frozen
from kmeans_dask.backends.reference.distances import Norm, unit_rows
from kmeans_dask.engine.chunks import Chunk, Transform, digest_of
from kmeans_dask.engine.reductions import Workspace
from kmeans_dask.engine.row_results import PerRow


class Metric(NamedTuple):
    """A way to measure a row's cost at a centre. The cost is the row's term of the inertia."""

    name: str
    norm: Norm  #: Whether the backend sums squared or absolute differences.
    cost_factor: float = 1.0  #: The cost is this multiple of the backend's sum.
    cost_is_squared: bool = False  #: Whether the cost is the square of the distance that users see.
    has_unit_centres: bool = False  #: Whether centres must have length 1.

    def scaled(self, backend_costs: Array) -> Array:
        """Convert the backend's sums of differences to costs in this metric."""
        return backend_costs if self.cost_factor == 1 else backend_costs * self.cost_factor

    def as_distance(self, costs: Array) -> Array:
        """Convert costs to the distances that are reported to users."""
        return np.sqrt(costs) if self.cost_is_squared else costs

    def project(self, centres: Array, fallback: Array) -> Array:
        """Return the centres, rescaled to length 1 if this metric requires that.

        A centre of length 0 is replaced by its row of `fallback`. A centre that equals that row is
        not rescaled again, which could change its last bits.
        """
        if not self.has_unit_centres:
            return centres
        units = unit_rows(centres)
        unmoved = (centres == fallback).all(axis=1, keepdims=True)
        return np.where(np.isnan(units) | unmoved, fallback, units)


EUCLIDEAN = Metric("euclidean", "squared", cost_is_squared=True)
#: Between rows of length 1, the cosine distance 1 - cos is half the squared Euclidean distance.
COSINE = Metric("cosine", "squared", cost_factor=0.5, has_unit_centres=True)
MANHATTAN = Metric("manhattan", "absolute")
#: The metrics, by the names under which models store them.
METRICS = {metric.name: metric for metric in (EUCLIDEAN, COSINE, MANHATTAN)}

#: A block of this many distances stays in the L2 cache until it is written. A block still has a
#: minimum of rows, so that a large k does not cost one call for each row.
_DISTANCES_PER_BLOCK, _MIN_BLOCK_ROWS = 2**16, 32


#: The named arrays of a tree or of offsets.
Structure = dict[str, Array]


class Assigner:
    """Immutable centres and a metric, with a rule that gives each transformed row its cluster.

    The rule is the nearest centre, unless a subclass has another. `structure` holds the arrays that
    models and checkpoints store for such a rule, besides the centres.
    """

    #: The name under which a model stores this type of assigner.
    kind: ClassVar[str]

    def __init__(self, centres: Array, metric: Metric, structure: Structure | None = None) -> None:
        self.centres = frozen(centres, np.float64)
        self.metric, self.n_clusters = metric, len(centres)
        self.structure = dict(structure or {})
        #: Whether the centres alone decide the labels, so that a user may replace them.
        self.needs_only_centres = not structure
        #: For each tree level from the top, each node's parent. The top level has the parent 0.
        #: An assigner without a tree has only that level.
        self.parents = [np.zeros(len(centres), np.int32)]
        self._index: CentreIndex | None = None

    @functools.cached_property
    def digest(self) -> str:
        """A hash of everything that decides the labels."""
        return digest_of(self.centres, self.metric.name)

    def labeller(self, backend: Backend) -> CentreIndex:
        """Return a centre index whose `nearest` method gives this assigner's labels."""
        return self.centre_index(backend)

    def with_centres(self, centres: Array) -> Self:
        """Return a copy of this assigner with other centres."""
        return type(self)(centres, self.metric, self.structure)

    def renumbered(self, order: Array) -> "Assigner":
        """Return a copy of this assigner in which cluster `order[i]` has the number i."""
        return self.with_centres(self.centres[order])

    def flat_rule(self) -> tuple[Array, Array] | None:
        """Return the rule as one comparison of all centres, or None if it is no such thing.

        The result is the clusters in the order in which they win ties, and for each of them the
        number that is added to a row's sum of differences.
        """
        return np.arange(self.n_clusters), np.zeros(self.n_clusters)

    def centre_index(self, backend: Backend) -> CentreIndex:
        """Return a cached index of all the centres, which ignores any tree or offsets."""
        index = self._index
        if index is None or type(index.backend) is not type(backend):
            index = self._index = backend.centre_index(self.centres, self.metric.norm)
        return index

    def labels(self, rows: Array, backend: Backend) -> Array:
        """Return the cluster number of each row."""
        return self.labeller(backend).nearest(rows)

    def costs(self, rows: Array, labels: Array, backend: Backend) -> Array:
        """Return each row's unweighted term of the inertia, at the centre that its label names."""
        return self.metric.scaled(backend.own_costs(rows, self.centres, labels, self.metric.norm))

    def least_costs(self, rows: Array, backend: Backend) -> Array:
        """Return each row's cost at the centre that this assigner gives it."""
        return self.costs(rows, self.labels(rows, backend), backend)

    def distances(self, rows: Array, backend: Backend, out: Array | None = None) -> Array:
        """Return the distance from each row to every centre, in `out` if that is given."""
        out = np.empty((len(rows), self.n_clusters)) if out is None else out
        size = max(_MIN_BLOCK_ROWS, _DISTANCES_PER_BLOCK // self.n_clusters)
        for start in range(0, len(rows), size):
            costs = self.centre_index(backend).costs(rows[start : start + size])
            out[start : start + size] = self.metric.as_distance(self.metric.scaled(costs))
        return out


class NearestCentre(Assigner):
    """The assigner of ordinary k-means: a row gets its nearest centre, and the lowest on a tie."""

    kind = "nearest"

    @classmethod
    def of_index(cls, index: CentreIndex, metric: Metric) -> Self:
        """Return the assigner of an index's centres. They share an array, which is pickled once."""
        assigner = cls(index.centres, metric)
        assigner.centres, assigner._index = index.centres, index
        return assigner


class Tree(Assigner):
    """The assigner of hierarchical k-means, whose clusters are the leaves of a tree of centres.

    A row is labelled by beam search. It keeps its `n_probe` nearest nodes of the top level, then
    the `n_probe` nearest of their children, and so on. Its label is the nearest leaf under the last
    nodes that it kept. Ties go to the lower number. `structure` comes from `structure_of`.
    """

    kind = "tree"

    def __init__(self, centres: Array, metric: Metric, structure: Structure) -> None:
        super().__init__(centres, metric, structure)
        depth = sum(name.startswith("parents_") for name in structure)
        #: The centres of the inner nodes, for each level above the leaves.
        self.nodes = [frozen(structure[f"nodes_{i}"], np.float64) for i in range(depth - 1)]
        self.parents = [frozen(structure[f"parents_{i}"], np.int32) for i in range(depth)]
        self.n_probe = int(np.ravel(structure["n_probe"])[0])
        self._tree_index: _TreeIndex | None = None

    @staticmethod
    def structure_of(nodes: list[Array], parents: list[Array], n_probe: int) -> Structure:
        """Return a tree as the named arrays that `Tree` takes as `structure`, and models store.

        Both lists have one array for each level, from the top. `nodes` holds the centres of the
        levels above the leaves. `parents` holds each node's parent, and includes the level of the
        leaves.
        """
        structure = {f"nodes_{level}": values for level, values in enumerate(nodes)}
        structure |= {f"parents_{level}": values for level, values in enumerate(parents)}
        return structure | {"n_probe": np.array([n_probe])}

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self.centres, self.metric.name, *self.nodes, *self.parents, self.n_probe)

    def labeller(self, backend: Backend) -> CentreIndex:
        if all(len(nodes) <= self.n_probe for nodes in self.nodes):  # Every leaf is searched.
            return self.centre_index(backend)
        index = self._tree_index
        if index is None or type(index.backend) is not type(backend):
            levels = zip([*self.nodes, self.centres], self.parents, strict=True)
            inverted_lists = [backend.inverted_lists(*level, self.n_probe) for level in levels]
            index = self._tree_index = _TreeIndex(backend, inverted_lists, self.n_probe)
        return index

    def flat_rule(self) -> None:
        return None

    def with_centres(self, centres: Array) -> "Tree":
        tree = Tree(centres, self.metric, self.structure)
        if self._tree_index:
            tree._tree_index = self._tree_index.moved_to(centres)
            tree.centres = tree._tree_index.centres  # A pickle then holds the centres only once.
        tree._index = self._index and self._index.moved_to(tree.centres)
        return tree

    def renumbered(self, order: Array) -> "Tree":
        parents = [*self.parents[:-1], self.parents[-1][order]]
        structure = self.structure_of(self.nodes, parents, self.n_probe)
        return Tree(self.centres[order], self.metric, structure)

    def probing(self, n_probe: int) -> "Tree":
        """Return the same tree with another `n_probe`. It shares this tree's inverted lists."""
        tree = Tree(self.centres, self.metric, self.structure_of(self.nodes, self.parents, n_probe))
        if index := self._tree_index:
            tree._tree_index = _TreeIndex(index.backend, index.levels, n_probe)
            tree.centres = index.centres
        return tree


class _TreeIndex(CentreIndex):
    """A centre index that finds leaves by beam search, with inverted lists for each tree level."""

    def __init__(self, backend: Backend, levels: list[InvertedLists], n_probe: int) -> None:
        super().__init__(backend, levels[-1].centres, "squared")
        self.centres = levels[-1].centres
        self.levels = levels
        self.n_probe = n_probe
        #: Equal for two indexes in which every row searches the same nodes.
        self.token = digest_of(n_probe, *(level.centres for level in levels[:-1]))

    def probes(self, rows: Array) -> Array:
        """Return, for each row, the nodes whose leaves are searched for its label."""
        probes = np.zeros((len(rows), 1), np.int32)
        for level in self.levels[:-1]:
            probes = level.nearest_among(rows, probes, min(self.n_probe, len(level.centres)))
        return probes

    def nearest(self, rows: Array) -> Array:
        return self.levels[-1].nearest_among(rows, self.probes(rows), 1)[:, 0]

    def moved_to(self, centres: Array) -> "_TreeIndex":
        levels = [*self.levels[:-1], self.levels[-1].moved_to(centres)]
        return _TreeIndex(self.backend, levels, self.n_probe)

    def accumulator(self, splitters: Array, keep: bool) -> ClusterAccumulator:
        return _TreeAccumulator(self, splitters) if keep else ClusterAccumulator(self, splitters)

    def accumulator_bytes(self, n_rows: int) -> int:
        return 4 * n_rows * (1 + min(self.n_probe, len(self.centres)))


class _TreeAccumulator(ClusterAccumulator):
    """An accumulator of cluster sums that remembers each row's probed nodes and label.

    Only leaves move between iterations, so the probed nodes stay valid. The sums are updated only
    for the rows whose label has changed.
    """

    index: _TreeIndex

    def can_follow(self, index: CentreIndex) -> bool:
        return isinstance(index, _TreeIndex) and index.token == self.index.token

    def restart(self, index: CentreIndex) -> None:
        assert isinstance(index, _TreeIndex)
        self.index, self._next_chunk = index, 0

    def assign(self, rows: Array, weights: Array) -> Array:
        if self._next_chunk == len(self._by_chunk):
            self._by_chunk.append((self.index.probes(rows), np.full(len(rows), -1, np.int32)))
        probes, before = self._by_chunk[self._next_chunk]
        labels = self.index.levels[-1].nearest_among(rows, probes, 1)[:, 0]
        self.index.backend.move_rows(self.sums, rows, weights, before, labels)
        self._by_chunk[self._next_chunk] = probes, labels
        self._next_chunk += 1
        return labels


def padded(rows: Array, dtype: Any = None) -> Array:
    """Return a copy of the rows with one more column, of zeros.

    `Offsets` stores the square root of each centre's offset in such a column, so a nearest-centre
    search of these rows takes the offsets into account.
    """
    return np.concatenate([rows, np.zeros((len(rows), 1), rows.dtype)], axis=1, dtype=dtype)


class Padding(Transform):
    """A transform that appends a column of zeros, for use while `Offsets` are being fitted."""

    def apply(self, rows: Array, backend: Backend) -> Array:
        return padded(rows, np.float64)

    def width(self, n_features: int) -> int:
        return n_features + 1


class Offsets(Assigner):
    """The assigner of balanced k-means: a row joins the centre with the lowest cost plus offset.

    Give each centre the square root of its offset as one more coordinate, and each row a zero
    there. The rule is then the ordinary nearest centre, so every fast centre index serves it.

    `structure["prices"]` holds the dual variables of the size bounds, which equal the offsets up to
    a constant. After a renumbering, `structure["precedence"]` lists the clusters in the order in
    which they win ties. That is the order of the fit, so renumbering changes no cluster's size.
    """

    kind = "offsets"

    def __init__(self, centres: Array, metric: Metric, structure: Structure) -> None:
        super().__init__(centres, metric, structure)
        self.duals = self.structure["prices"] = frozen(structure["prices"], np.float64)
        self.precedence = frozen(structure.get("precedence", np.arange(len(centres))), np.int32)
        duals = self.duals[: self.n_clusters]
        self._offset_roots = np.sqrt(duals - duals.min())
        #: Each cluster's offset, in the units of the inertia. The smallest is zero.
        self.offsets = metric.scaled(self._offset_roots**2)
        augmented = np.column_stack([self.centres, self._offset_roots])
        #: The centres with their extra coordinate, in the order of `precedence`.
        self.augmented = NearestCentre(augmented[self.precedence], metric)

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self.kind, self.augmented.digest, self.precedence)

    def labeller(self, backend: Backend) -> CentreIndex:
        return _OffsetIndex(self.centres, self.augmented.centre_index(backend), self.precedence)

    def flat_rule(self) -> tuple[Array, Array]:
        return self.precedence, self._offset_roots[self.precedence] ** 2

    def renumbered(self, order: Array) -> "Offsets":
        duals = np.append(self.duals[order], self.duals[self.n_clusters :])
        structure = {"prices": duals, "precedence": np.argsort(order)[self.precedence]}
        return Offsets(self.centres[order], self.metric, structure)


class _OffsetIndex(CentreIndex):
    """A centre index that labels rows by searching the centres with their extra coordinate."""

    def __init__(self, centres: Array, augmented: CentreIndex, precedence: Array) -> None:
        super().__init__(augmented.backend, centres, "squared")
        self._augmented = augmented
        self._precedence = precedence

    def nearest(self, rows: Array) -> Array:
        return self._precedence[self._augmented.nearest(padded(rows))]


@dataclass(frozen=True)
class Labels(PerRow):
    """Each row's cluster, or the node of the tree that is `levels_up` levels above that cluster."""

    assigner: Assigner
    levels_up: int = 0
    dtype = np.int32

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        if self.levels_up:
            children = Labels(self.assigner, self.levels_up - 1).of(chunk, workspace)
            return self.assigner.parents[-self.levels_up][children]
        return workspace.once(self, lambda: self.assigner.labels(chunk.rows, workspace.backend))


@dataclass(frozen=True)
class Costs(PerRow):
    """Each row's term of the inertia, before it is multiplied by the row's weight."""

    assigner: Assigner

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        labels, backend = Labels(self.assigner).of(chunk, workspace), workspace.backend
        return workspace.once(self, lambda: self.assigner.costs(chunk.rows, labels, backend))


class OwnDistances(Costs):
    """Each row's cost, converted to its distance to the centre of its own cluster."""

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        return self.assigner.metric.as_distance(Costs(self.assigner).of(chunk, workspace))


class AllDistances(PerRow):
    """Each row's distance to every centre."""

    def __init__(self, assigner: Assigner) -> None:
        self.assigner = assigner
        self.shape = (assigner.n_clusters,)

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        return self.assigner.distances(chunk.rows, workspace.backend)

    def fill(self, chunk: Chunk, workspace: Workspace, out: Array) -> None:
        self.assigner.distances(chunk.rows, workspace.backend, out)


class NearestFew(PerRow):
    """The numbers of each row's `count` nearest centres or, if `distances`, their distances."""

    def __init__(self, assigner: Assigner, count: int, *, distances: bool) -> None:
        self.assigner = assigner
        self.distances = distances
        self.shape = (count,)
        self.dtype = np.float64 if distances else np.int32

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        index, metric = self.assigner.centre_index(workspace.backend), self.assigner.metric
        find = functools.partial(index.nearest_few, chunk.rows, self.shape[0])
        labels, costs = workspace.once((self.assigner, self.shape), find)
        return metric.as_distance(metric.scaled(costs)) if self.distances else labels


class TransformedRows(PerRow):
    """Each row's own values after the transforms, which give `width` columns."""

    def __init__(self, width: int) -> None:
        self.shape = (width,)

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        return chunk.rows
