"""Hierarchical k-means: the initial centres become the leaves of a tree, and are then refined.

The nodes are found from the top. A small k-means on the leaves under a node gives its children. A
row searches the leaves under several nodes, so a leaf can gain rows from a neighbouring node.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from kmeans_dask.backends import Array, Backend, derive
from kmeans_dask.model.assigners import Tree
from kmeans_dask.model.state import SolverState
from kmeans_dask.solvers.lloyd import MeanSolver, SolverStep
from kmeans_dask.solvers.sample_fit import SampleFit
from kmeans_dask.solvers.sample_sizes import PROBE_TRIAL_ROWS
from kmeans_dask.solvers.sampling import Draw, Sample, draw, positions_by_label

#: With `branching="auto"`, levels are added until a node has at most about this many children.
_MOST_CHILDREN = 160
#: The iterations that place a node's children.
_NODE_ITERATIONS = 6
#: `n_probe="auto"` takes the lowest of these whose inertia is within 0.2% of that of the highest.
_PROBES, _PROBE_LOSS = (3, 4, 6, 8, 12, 16), 0.002
#: Up to this many leaves, comparing a row with all of them is quicker than a search through nodes.
_MOST_FLAT_LEAVES = 1024


@dataclass(eq=False)
class TreeSolver(MeanSolver):
    """Lloyd's algorithm for the k leaves of a tree. The nodes do not move."""

    k: int
    branching: int | None  #: The most children of a node. None for "auto".
    n_probe: int | None  #: The nodes of each level that a row searches. None for "auto".
    seed: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tree: Tree | None = None  #: The assigner of the last iteration.
        #: Whether the tree gets so few nodes that a row searches all of them.
        self._searches_all = not (self.branching or self.n_probe) and self.k <= _MOST_FLAT_LEAVES
        self.first_bounded *= self._searches_all
        #: It draws the rows on which values of `n_probe` are tried, in the initialisation's scan.
        self._trial = Draw.uniform(self.points, PROBE_TRIAL_ROWS, derive(self.seed, "probes"))
        if not self.n_probe:
            self.points.plan(self._trial)

    def init(self, centres: Array) -> SolverState:
        """Build the tree whose leaves are these centres."""
        root = Tree.structure_of([], [np.zeros(self.k, np.int32)], self.n_probe or _PROBES[-1])
        tree = self._completed(Tree(centres, self.metric, root))
        if not (self.n_probe or self._searches_all):
            tree = _with_enough_probes(tree, draw(self.points, self._trial), self.points.backend)
        return SolverState(centres, centres, structure=tree.structure)

    def step(self, state: SolverState) -> SolverStep:
        result = super().step(state)
        if not (moved := list(result.relocated)):
            return result
        # A leaf that has moved to a far row joins the node under which that row found its leaf.
        # New nodes for all the leaves would cut other rows off from theirs.
        old, self._tree = self._tree, None
        assert old
        parents = old.parents[-1].copy()
        parents[moved] = parents[old.labels(result.centres[moved], self.points.backend)]
        structure = Tree.structure_of(old.nodes, [*old.parents[:-1], parents], old.n_probe)
        tree = self._completed(Tree(result.centres, self.metric, structure))
        return result._replace(structure=tree.structure)

    def _assigner(self, state: SolverState) -> Tree:
        tree = self._tree or Tree(state.centres, self.metric, state.structure)
        self._tree = tree.with_centres(state.centres)
        self._tree.labeller(self.points.backend)  # Build the index once, for all the partitions.
        return self._tree

    def _completed(self, tree: Tree) -> Tree:
        """Return the tree without nodes that have no leaf, and deeper if a node has too many."""
        leaves, nodes = tree.centres, list(tree.nodes)
        parents: list[Array] = list(tree.parents)
        for depth in reversed(range(len(nodes))):
            used, parents[depth + 1] = np.unique(parents[depth + 1], return_inverse=True)
            nodes[depth], parents[depth] = nodes[depth][used], parents[depth][used]
        level = positions_by_label(parents.pop())  # Each node is the list of its leaves.
        for depth in itertools.count(len(nodes)):
            counts = [self._n_children(len(own), depth) for own in level]
            if sum(counts) == self.k:
                break
            seeds = (derive(self.seed, depth, number) for number in range(len(level)))
            splits = list(map(self._split, (leaves[own] for own in level), counts, seeds))
            nodes.append(np.concatenate([centres for centres, _ in splits]))
            parents.append(_owners([len(centres) for centres, _ in splits]))
            pairs = zip(level, splits, strict=True)
            level = [own[group] for own, (_, groups) in pairs for group in groups]
        parents.append(_owners(list(map(len, level)))[np.concatenate(level).argsort()])
        parents = [own.astype(np.int32) for own in parents]
        return Tree(leaves, self.metric, Tree.structure_of(nodes, parents, tree.n_probe))

    def _n_children(self, n_leaves: int, depth: int) -> int:
        """Return the number of children of a node at this depth, with `n_leaves` under it."""
        if branching := self.branching:
            # Uneven splits make a tree deeper than an even one, but must not make it a chain.
            most_levels = 2 * _levels_for(self.k, branching) + 2
        else:
            most_levels = max(2 if self.k >= 4 else 1, _levels_for(self.k, _MOST_CHILDREN))
        if depth >= most_levels - 1:
            return n_leaves
        if branching and depth == 0:
            return min(n_leaves, branching)
        levels_left = _levels_for(n_leaves, branching) if branching else most_levels - depth
        root = round(n_leaves ** (1 / levels_left))
        count = root + (root**levels_left < n_leaves)
        return min(count, _PROBES[-1]) if self._searches_all else count

    def _split(self, leaves: Array, count: int, seed: int) -> tuple[Array, list[Array]]:
        """Cluster the leaves under a node. Return `count` centres, and their leaves' positions.

        The initial centres are drawn evenly, so that the groups have similar sizes.
        """
        if count == len(leaves):
            return leaves, list(np.arange(count)[:, None])
        backend, sample = self.points.backend, Sample.of(leaves, np.ones(len(leaves)))
        drawn = backend.uniforms(seed, sample.indices).argsort(kind="stable")[:count]
        centres = SampleFit(sample, leaves[drawn], self.metric, backend).iterate(_NODE_ITERATIONS)
        labels = backend.centre_index(centres, n_rows=len(leaves)).nearest(leaves)
        used, labels = np.unique(labels, return_inverse=True)
        if len(used) > 1:
            return centres[used], positions_by_label(labels)
        return centres, np.array_split(sample.indices, count)  # The leaves are all equal.


def _levels_for(k: int, branching: int) -> int:
    """Return the depth of an even tree that has at least k leaves."""
    return next(depth for depth in itertools.count(1) if branching**depth >= k)


def _owners(counts: list[int]) -> Array:
    """Return the parent of each node of a level, given each parent's number of children."""
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts)


def _with_enough_probes(tree: Tree, sample: Sample, backend: Backend) -> Tree:
    """Return the tree with the lowest `n_probe` whose inertia on the sample is nearly the best.

    The values in `_PROBES` are tried, and compared with the highest of them.
    """

    def inertia(trial: Tree) -> float:
        return float(backend.total(trial.least_costs(sample.rows, backend) * sample.weights))

    enough = inertia(tree) * (1 + _PROBE_LOSS)
    return next(trial for trial in map(tree.probing, _PROBES) if inertia(trial) <= enough)
