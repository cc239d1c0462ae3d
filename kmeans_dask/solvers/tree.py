"""Hierarchical k-means: the initial centres become the leaves of a tree, and are then refined.

The nodes are found from the top. A small k-means on the leaves under a node gives its children. A
row searches the leaves under several nodes, so a leaf can gain rows from a neighbouring node.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, derive
from kmeans_dask.model.assigners import Assigner, Metric, Tree
from kmeans_dask.model.state import SolverState
from kmeans_dask.solvers.lloyd import MeanSolver, SolverStep
from kmeans_dask.solvers.sample_fit import SampleFit
from kmeans_dask.solvers.sample_sizes import PROBE_TRIAL_ROWS
from kmeans_dask.solvers.sampling import Draw, Sample, draw

#: With `branching="auto"`, levels are added until a node has at most about this many children.
_MOST_CHILDREN = 160
#: The iterations that place a node's children.
_NODE_ITERATIONS = 6
#: `n_probe="auto"` takes the lowest of these whose inertia is within 0.2% of that of the highest.
_PROBES, _PROBE_LOSS = (3, 4, 6, 8, 12, 16), 0.002
#: Up to this many leaves, comparing a row with all of them is quicker than a search through nodes.
_MOST_FLAT_LEAVES = 1024


@dataclass(frozen=True)
class TreeBuilder:
    """The settings of a tree, and the methods that build one above given leaves."""

    branching: int | None = None  #: The most children of a node. None for "auto".
    n_probe: int | None = None  #: The nodes of each level that a row searches. None for "auto".

    def searches_all(self, k: int) -> bool:
        """Return whether a tree of k leaves gets so few nodes that a row searches all of them."""
        return not (self.branching or self.n_probe) and k <= _MOST_FLAT_LEAVES

    def build(self, leaves: Array, metric: Metric, seed: int, backend: Backend) -> Tree:
        """Return a tree with these leaves. For `n_probe="auto"` it has the most probes."""
        root = Tree.structure_of([], [np.zeros(len(leaves), np.int32)], self.n_probe or _PROBES[-1])
        return self.completed(Tree(leaves, metric, root), seed, backend)

    def completed(self, tree: Tree, seed: int, backend: Backend) -> Tree:
        """Return the tree without nodes that have no leaf, and deeper if a node has too many."""
        leaves, metric, k = tree.centres, tree.metric, tree.n_clusters
        nodes = list(tree.nodes)
        parents: list[Array] = list(tree.parents)
        for depth in reversed(range(len(nodes))):
            used, parents[depth + 1] = np.unique(parents[depth + 1], return_inverse=True)
            nodes[depth], parents[depth] = nodes[depth][used], parents[depth][used]
        level = _groups(parents.pop())  # Each node is the list of its leaves.
        for depth in itertools.count(len(nodes)):
            counts = [self._n_children(len(own), depth, k) for own in level]
            if sum(counts) == k:
                break
            splits = [
                _split(leaves[own], count, metric, derive(seed, depth, number), backend)
                for number, (own, count) in enumerate(zip(level, counts, strict=True))
            ]
            nodes.append(np.concatenate([centres for centres, _ in splits]))
            parents.append(_owners([len(centres) for centres, _ in splits]))
            pairs = zip(level, splits, strict=True)
            level = [own[group] for own, (_, groups) in pairs for group in groups]
        parents.append(_owners(list(map(len, level)))[np.concatenate(level).argsort()])
        parents = [own.astype(np.int32) for own in parents]
        return Tree(leaves, metric, Tree.structure_of(nodes, parents, tree.n_probe))

    def _n_children(self, n_leaves: int, depth: int, k: int) -> int:
        """Return the number of children of a node at this depth, with `n_leaves` of k under it."""
        if self.branching:
            # Uneven splits make a tree deeper than an even one, but must not make it a chain.
            most_levels = 2 * _levels_for(k, self.branching) + 2
        else:
            most_levels = max(2 if k >= 4 else 1, _levels_for(k, _MOST_CHILDREN))
        if depth >= most_levels - 1:
            return n_leaves
        if self.branching and depth == 0:
            return min(n_leaves, self.branching)
        levels_left = (
            _levels_for(n_leaves, self.branching) if self.branching else most_levels - depth
        )
        root = round(n_leaves ** (1 / levels_left))
        count = root + (root**levels_left < n_leaves)
        return min(count, _PROBES[-1]) if self.searches_all(k) else count


def _levels_for(k: int, branching: int) -> int:
    """Return the depth of an even tree that has at least k leaves."""
    return next(depth for depth in itertools.count(1) if branching**depth >= k)


def _owners(counts: list[int]) -> Array:
    """Return the parent of each node of a level, given each parent's number of children."""
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts)


def _groups(labels: Array) -> list[Array]:
    """Return the positions of each label, from 0 to the highest."""
    return np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1])


def _split(
    leaves: Array, count: int, metric: Metric, seed: int, backend: Backend
) -> tuple[Array, list[Array]]:
    """Cluster the leaves under a node. Return `count` centres, and the positions of their leaves.

    The initial centres are drawn evenly, so that the groups have similar sizes.
    """
    if count == len(leaves):
        return leaves, list(np.arange(count)[:, None])
    drawn = backend.uniforms(seed, np.arange(len(leaves))).argsort(kind="stable")[:count]
    fit = SampleFit(Sample.of(leaves, np.ones(len(leaves))), leaves[drawn], metric, backend)
    fit.iterate(_NODE_ITERATIONS)
    labels = backend.centre_index(fit.centres, n_rows=len(leaves)).nearest(leaves)
    used, labels = np.unique(labels, return_inverse=True)
    if len(used) > 1:
        return fit.centres[used], _groups(labels)
    return fit.centres, np.array_split(np.arange(len(leaves)), count)  # The leaves are all equal.


@dataclass(eq=False, kw_only=True)
class TreeSolver(MeanSolver):
    """Lloyd's algorithm for the leaves of a tree. The nodes do not move."""

    builder: TreeBuilder
    seed: int
    _tree: Tree | None = field(default=None, init=False)  #: The assigner of the last iteration.

    def __post_init__(self) -> None:
        super().__post_init__()
        #: It draws the rows on which values of `n_probe` are tried, in the initialisation's scan.
        self._trial = Draw.uniform(self.points, PROBE_TRIAL_ROWS, derive(self.seed, "probes"))
        if not self.builder.n_probe:
            self.points.plan(self._trial)

    def init(self, centres: Array) -> SolverState:
        """Build the tree whose leaves are these centres."""
        backend = self.points.backend
        tree = self.builder.build(centres, self.metric, self.seed, backend)
        if not (self.builder.n_probe or self.builder.searches_all(len(centres))):
            tree = _with_enough_probes(tree, draw(self.points, self._trial), backend)
        return SolverState(centres, centres, structure=tree.structure)

    def step(self, state: SolverState) -> SolverStep:
        result = super().step(state)
        if not (moved := list(result.relocated)):
            return result
        # A leaf that has moved to a far row joins the node under which that row found its leaf.
        # New nodes for all the leaves would cut other rows off from theirs.
        old, backend, self._tree = self._tree, self.points.backend, None
        assert old
        parents = old.parents[-1].copy()
        parents[moved] = parents[old.labels(result.centres[moved], backend)]
        structure = Tree.structure_of(old.nodes, [*old.parents[:-1], parents], old.n_probe)
        tree = Tree(result.centres, self.metric, structure)
        return result._replace(structure=self.builder.completed(tree, self.seed, backend).structure)

    def _assigner(self, state: SolverState) -> Assigner:
        tree = self._tree or Tree(state.centres, self.metric, state.structure)
        self._tree = tree.with_centres(state.centres)
        self._tree.labeller(self.points.backend)  # Build the index once, for all the partitions.
        return self._tree


def _with_enough_probes(tree: Tree, sample: Sample, backend: Backend) -> Tree:
    """Return the tree with the lowest `n_probe` whose inertia on the sample is nearly the best.

    The values in `_PROBES` are tried, and compared with the highest of them.
    """

    def inertia(trial: Tree) -> float:
        costs = trial.costs(sample.rows, trial.labels(sample.rows, backend), backend)
        return float(backend.total(costs * sample.weights))

    enough = inertia(tree) * (1 + _PROBE_LOSS)
    return next(trial for trial in map(tree.probing, _PROBES) if inertia(trial) <= enough)
