"""Hierarchical k-means: a tree is built on a coreset, and its leaves are then fitted to all rows.

The tree is built from the top, and the nodes of one level are split in parallel. Each node has a
quota: the number of leaves that will be under it. A small k-means on the node's rows splits it, and
its quota is divided among its children by their inertia.

A row searches the leaves under several nodes, so a leaf can gain rows from a neighbouring node.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, ceil_div, derive, uniforms
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.model.assigners import Assigner, Metric, Tree
from kmeans_dask.model.state import SolverState
from kmeans_dask.solvers import sample_sizes
from kmeans_dask.solvers.assignment import USUAL_LIMBS, centres_memory
from kmeans_dask.solvers.coreset import CANDIDATES, greedy_rows, nested_coresets
from kmeans_dask.solvers.lloyd import (
    InitFunction,
    MeanSolver,
    SolverStep,
    converge,
    iterate,
    tolerance,
)
from kmeans_dask.solvers.sampling import Draw, Sample, draw, draw_memory

#: With `branching="auto"`, levels are added until a node has at most about this many children.
_MOST_CHILDREN = 160
#: The iterations of a split. Leaves need few, because they are fitted to all the rows later.
_LEAF_ITERATIONS, _NODE_ITERATIONS = 2, 10
#: A task splits nodes with about this many values, so that it is worth sending and quick to send.
_TASK_VALUES = 2**20
#: `n_probe="auto"` takes the lowest of these whose inertia is within 0.2% of that of the highest.
_PROBES, _PROBE_LOSS, _USUAL_PROBES = (3, 4, 6, 8, 12, 16), 0.002, 6
#: Among many leaves some always move, so a fit also stops at a relative gain of this many `tol`.
#: With that and the probes above, embeddings end about as low as after ten flat iterations.
_LEAST_GAIN_PER_TOL = 4


@dataclass(eq=False, kw_only=True)
class TreeSolver(MeanSolver):
    """Lloyd's algorithm for the leaves of a tree. The nodes above the leaves do not move."""

    builder: "TreeBuilder"
    tol: float
    #: An empty leaf stays where it is. Moved to a far row, it might never be searched by that row.
    relocates: bool = False
    _tree: Tree | None = field(default=None, init=False)  #: The assigner of the last iteration.

    @property
    def may_stall(self) -> bool:
        return True

    def init(self, initial_centres: InitFunction | None, seed: int) -> SolverState:
        """Build the tree, whose leaves are the initial centres. `initial_centres` is not used."""
        tree = self.builder.build(self.points, self.metric, seed)
        return SolverState(tree.centres, tree.centres, structure=tree.structure)

    def step(self, state: SolverState) -> SolverStep:
        step = super().step(state)
        if not (self.tol and state.history):
            return step
        gain = state.history[-1].inertia - step.inertia
        return step._replace(has_stalled=gain <= _LEAST_GAIN_PER_TOL * self.tol * step.inertia)

    def _assigner(self, state: SolverState, work_per_row: float | None = None) -> Assigner:
        tree = self._tree or Tree(state.centres, self.metric, state.structure)
        self._tree = tree.with_centres(state.centres)
        self._tree.labeller(self.points.backend)  # Build the index once, for all the partitions.
        return self._tree


@dataclass(frozen=True)
class TreeBuilder:
    """The settings of a tree with k leaves, and the methods that build one."""

    k: int
    branching: int | None = None  #: The most children of a node. None for "auto".
    n_probe: int | None = None  #: The nodes of each level that a row searches. None for "auto".

    def estimate_memory(self, n_rows: int, workload: Workload) -> MemoryEstimate:
        """Estimate the memory that `build` takes for an input of `n_rows`."""
        size = min(sample_sizes.tree_rows(self.k, workload.n_features), n_rows)
        for_sample = draw_memory(size, workload, is_capped=True)
        return max(for_sample, centres_memory(self.k, workload, USUAL_LIMBS))

    def build(self, points: Points, metric: Metric, seed: int) -> Tree:
        """Return a tree that is built on a coreset of the points."""
        points.executor.require(self.estimate_memory(points.n_rows, points.workload))
        trial = Draw.uniform(points, sample_sizes.PROBE_TRIAL_ROWS, derive(seed, "probes"))
        if self.n_probe is None:
            points.plan(trial)
        size = sample_sizes.tree_rows(self.k, points.n_features)
        [coreset] = nested_coresets(points, metric, self.k, seed, [size])
        tree = self._split_levels(points, coreset, metric, derive(seed, "grow"))
        if self.n_probe:
            return tree
        return _with_enough_probes(tree, draw(points, trial), points.backend)

    def fitted_leaves(self, points: Points, metric: Metric, seed: int) -> Array:
        """Build and fit a tree, and return its leaves as initial centres for ordinary k-means."""
        solver = TreeSolver(points, metric, builder=self, tol=defaults.TOL)
        state = solver.init(None, seed)
        states = iterate(solver.step, state, defaults.MAX_ITER, tolerance(points, defaults.TOL))
        for state in states:
            inertia = state.history[-1].inertia
            points.listener.notice(f"The initial centres have the inertia {inertia:.8g} so far.")
        return state.centres

    def _split_levels(self, points: Points, sample: Sample, metric: Metric, seed: int) -> Tree:
        """Split the sample level by level, until a level has k nodes, and return the tree."""
        backend, n_rows = points.backend, len(sample.rows)
        # The cost at a random point serves as a hash: it is equal for equal rows, and seldom else.
        point = uniforms(seed, np.arange(points.n_features))[None]
        hashes = backend.own_costs(sample.rows, point, np.zeros(n_rows, np.int32))
        level = [_Node(sample.rows[0].astype(np.float64), np.arange(n_rows), self.k)]
        centres: list[Array] = []
        parents: list[Array] = []
        for depth in itertools.count():
            counts = [self._n_children(node.quota, depth) for node in level]
            tasks = _split_tasks(level, counts, sample, derive(seed, depth))
            results = points.executor.map(functools.partial(_run_splits, metric, backend), tasks)
            splits = list(itertools.chain.from_iterable(results))
            centres.append(np.concatenate([children.centres for children in splits]))
            parents.append(np.repeat(np.arange(len(level), dtype=np.int32), counts))
            pairs = zip(level, splits, strict=True)
            level = [child for pair in pairs for child in _child_nodes(*pair, hashes)]
            if self.k > _MOST_CHILDREN:
                points.listener.notice(
                    f"Split the sample into {len(level):,} of {self.k:,} clusters."
                )
            if len(level) >= self.k:
                break
        structure = Tree.structure_of(centres[:-1], parents, self.n_probe or _USUAL_PROBES)
        return Tree(centres[-1], metric, structure)

    def _n_children(self, quota: int, depth: int) -> int:
        """Return the number of children of a node at this depth, with `quota` leaves under it."""
        if self.branching:
            # Uneven quotas make a tree deeper than an even one, but must not make it a chain.
            most_levels = 2 * _levels_for(self.k, self.branching) + 2
        else:
            most_levels = max(2 if self.k >= 4 else 1, _levels_for(self.k, _MOST_CHILDREN))
        if depth == most_levels - 1:
            return quota
        if self.branching and depth == 0:
            return min(quota, self.branching)
        levels_left = _levels_for(quota, self.branching) if self.branching else most_levels - depth
        root = round(quota ** (1 / levels_left))
        return root + (root**levels_left < quota)


def _levels_for(k: int, branching: int) -> int:
    """Return the depth of an even tree that has at least k leaves."""
    return next(depth for depth in itertools.count(1) if branching**depth >= k)


def _with_enough_probes(tree: Tree, sample: Sample, backend: Backend) -> Tree:
    """Return the tree with the lowest `n_probe` whose inertia on the sample is nearly the best.

    The values in `_PROBES` are tried, and compared with the highest of them.
    """

    def inertia(trial: Tree) -> float:
        costs = trial.costs(sample.rows, trial.labels(sample.rows, backend), backend)
        return float(backend.total(costs * sample.weights))

    tree.labeller(backend)  # Build the index once, for all the trials.
    enough = inertia(tree.probing(_PROBES[-1])) * (1 + _PROBE_LOSS)
    return next(trial for trial in map(tree.probing, _PROBES) if inertia(trial) <= enough)


class _Node(NamedTuple):
    """A node of the level that is being split."""

    centre: Array
    rows: Array  #: The positions of its rows in the sample, in rising order.
    quota: int


class _Split(NamedTuple):
    """What a worker needs to split one node."""

    centre: Array
    sample: Sample
    n_children: int
    makes_leaves: bool
    seed: int


class _Children(NamedTuple):
    """The result of splitting one node. Leaves have only their centres."""

    centres: Array
    labels: Array | None = None  #: The child of each of the node's rows.
    inertias: Array | None = None  #: By child.


def _split_tasks(
    level: list[_Node], counts: list[int], sample: Sample, seed: int
) -> Iterator[list[_Split]]:
    """Yield the work of splitting one level's nodes, in lists that each make one task.

    `counts` gives each node's number of children. `sample` holds the rows of the whole tree.
    """
    task, n_values = [], 0
    for number, (node, count) in enumerate(zip(level, counts, strict=True)):
        own = sample if len(node.rows) == len(sample.rows) else sample.take(node.rows)
        if count == 1 and len(level) > 1:  # The only child takes the node's centre.
            own = own.take(slice(0))
        task.append(_Split(node.centre, own, count, count == node.quota, derive(seed, number)))
        n_values += own.rows.size
        if n_values >= _TASK_VALUES or number == len(level) - 1:
            yield task
            task, n_values = [], 0


def _run_splits(metric: Metric, backend: Backend, task: list[_Split]) -> list[_Children]:
    return [_split_node(split, metric, backend) for split in task]


def _split_node(split: _Split, metric: Metric, backend: Backend) -> _Children:
    """Return a node's children, from k-means++ and a few iterations on the first of its rows."""
    centre, sample, count, makes_leaves, seed = split
    if not len(sample.rows):
        centres = np.tile(centre, (count, 1))
        if makes_leaves:
            return _Children(centres)
        return _Children(centres, np.empty(0, int), np.zeros(count))
    seeding = sample.take(slice(sample_sizes.split_seeding_rows(count)))
    fitting = sample.take(slice(sample_sizes.split_fitting_rows(count)))
    per_round = min(CANDIDATES // 2, ceil_div(count, CANDIDATES // 2))
    chosen = greedy_rows(seeding, "squared", count, seed, backend, per_round)
    centres = seeding.rows[chosen].astype(float)
    index = backend.centre_index(centres, n_rows=len(sample.rows))

    def step(state: SolverState) -> SolverStep:
        nonlocal index
        index = index.moved_to(state.centres) if state.history else index
        means = fitting.means(index.nearest(fitting.rows), state.centres, backend)
        return SolverStep(metric.project(means, state.centres), inertia=math.nan)

    max_iter = _LEAF_ITERATIONS if makes_leaves and count > 2 else _NODE_ITERATIONS
    centres = converge(step, centres, max_iter).centres
    if makes_leaves:
        return _Children(centres)
    labels = index.moved_to(centres).nearest(sample.rows)
    costs = backend.own_costs(sample.rows, centres, labels)
    return _Children(centres, labels, np.bincount(labels, costs * sample.weights, count))


def _child_nodes(node: _Node, children: _Children, hashes: Array) -> list[_Node]:
    """Return a node's children as nodes, with its rows and its leaves divided among them.

    A child with more inertia gets more of the leaves that will be under the node. `hashes` has a
    value for each row of the sample, equal for equal rows. With it, no child gets more leaves than
    it has distinct rows, unless leaves are left over.
    """
    if children.labels is None or children.inertias is None:
        return [_Node(centre, node.rows[:0], 1) for centre in children.centres]
    sizes = np.bincount(children.labels, minlength=len(children.centres))
    rows = np.split(node.rows[np.argsort(children.labels, kind="stable")], sizes.cumsum()[:-1])
    n_distinct = np.array([len(np.unique(hashes[own])) for own in rows])
    # With m effective dimensions, the best quotas follow the inertia to the power m / (m + 2).
    # This uses 7 / 8, computed by square roots because those have the same bits on every CPU.
    inertias = np.minimum(children.inertias, np.finfo(float).max)
    eighth_roots = np.sqrt(np.sqrt(np.sqrt(inertias)))
    demands = np.divide(inertias, eighth_roots, np.zeros(len(rows)), where=inertias > 0)
    quotas = np.ones(len(rows), int)
    # A child first gets at most one leaf for each distinct row. Any leaves left over follow.
    for caps in (np.maximum(n_distinct, 1), np.full(len(rows), node.quota)):
        _apportion(quotas, node.quota, demands / (demands.max() or 1), caps)
    return list(map(_Node, children.centres, rows, quotas.tolist()))


def _apportion(quotas: Array, total: int, demands: Array, caps: Array) -> None:
    """Increase the integers `quotas` in place until they add up to `total`.

    They grow in proportion to `demands`. None grows past its entry in `caps`, so the sum may stay
    below `total`.
    """
    while (left := total - quotas.sum()) and (is_open := quotas < caps).any():
        weights = np.where(is_open, demands if demands[is_open].any() else 1.0, 0)
        ideal = weights / math.fsum(weights) * (left + quotas[is_open].sum())
        short = np.maximum(ideal - quotas, 0)
        gains = np.minimum((short / math.fsum(short) * left).astype(int), caps - quotas)
        if not gains.any():
            shortest = np.argsort(-short, kind="stable")[: min(left, np.count_nonzero(short))]
            gains[shortest] = 1
        quotas += gains
