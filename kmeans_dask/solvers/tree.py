"""Growing a tree from the top, on a sample. The nodes of a level are split side by side.

Each node has a quota of leaves. Splitting it is a small k-means on its rows, and the quota is then
shared among its children by their need.

Fitting a tree: it grows on a sample, and its leaves then descend on all the rows.

A row sees the leaves under several nodes, so leaves settle across the borders between those.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, ceil_div, derive, uniforms
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.model.assigners import Assigner, Metric, Tree
from kmeans_dask.model.state import SolverState
from kmeans_dask.solvers.assignment import USUAL_LIMBS, centres_memory
from kmeans_dask.solvers.coreset import CANDIDATES, greedy_rows, summaries
from kmeans_dask.solvers.lloyd import MeanUpdater, Updater, lloyd, tolerance
from kmeans_dask.solvers.sampling import Draw, Sample, draw, draw_memory

#: With `branching="auto"`, levels are added until nodes have at most about so many children.
_MOST_CHILDREN = 160
#: Rows for each child, on which it is seeded and then descends.
_SEEDING_ROWS, _FITTING_ROWS, _FEWEST_SPLIT_ROWS = 16, 128, 256
#: Leaves are refined on all the rows later, and nodes never are.
_LEAF_ITERATIONS, _NODE_ITERATIONS = 2, 10
#: A task takes nodes with about so many values, so that it is worth sending and quick to send.
_TASK_VALUES = 2**20


class Grown(NamedTuple):
    """By level, from the top."""

    nodes: list[Array]
    parents: list[Array]


class _Node(NamedTuple):
    centre: Array
    rows: Array  #: Their places in the sample, in order.
    quota: int


class _Split(NamedTuple):
    """A node as it travels to a worker."""

    centre: Array
    sample: Sample
    n_children: int
    makes_leaves: bool
    seed: int


class _Children(NamedTuple):
    centres: Array
    labels: Array | None = None  #: None for leaves, as the next is.
    errors: Array | None = None


def _levels_for(k: int, branching: int) -> int:
    return next(depth for depth in itertools.count(1) if branching**depth >= k)


@dataclass(frozen=True)
class _Shape:
    k: int
    branching: int | None

    @property
    def depth(self) -> int:
        """At most. Uneven shares make a tree deeper than an even one, but must not make a chain."""
        if self.branching:
            return 2 * _levels_for(self.k, self.branching) + 2
        return max(2 if self.k >= 4 else 1, _levels_for(self.k, _MOST_CHILDREN))

    def n_children(self, quota: int, level: int) -> int:
        if level == self.depth - 1:
            return quota
        if self.branching and level == 0:
            return min(quota, self.branching)
        depth = _levels_for(quota, self.branching) if self.branching else self.depth - level
        root = round(quota ** (1 / depth))
        return root + (root**depth < quota)


def grow(
    view: Points, sample: Sample, metric: Metric, k: int, branching: int | None, seed: int
) -> Grown:
    shape, grown = _Shape(k, branching), Grown([], [])
    # Equal rows have equal marks, and others almost never.
    direction = uniforms(seed, np.arange(view.n_features))[None]
    marks = view.backend.own_costs(sample.rows, direction, np.zeros(len(sample.rows), np.int32))
    level = [_Node(sample.rows[0].astype(np.float64), np.arange(len(sample.rows)), k)]
    while len(grown.nodes) == 0 or len(grown.nodes[-1]) < k:
        depth, below = len(grown.nodes), []
        counts = [shape.n_children(node.quota, depth) for node in level]
        tasks = _tasks(level, counts, sample, derive(seed, depth))
        results = view.executor.map(_Splitter(metric, view.backend), tasks)
        found = list(itertools.chain.from_iterable(results))
        grown.nodes.append(np.concatenate([children.centres for children in found]))
        grown.parents.append(np.repeat(np.arange(len(level), dtype=np.int32), counts))
        for node, children in zip(level, found, strict=True):
            below += _share_out(node, children, marks)
        level = below
        if k > _MOST_CHILDREN:
            view.listener.notice(f"Split the sample into {len(level):,} of {k:,} clusters.")
    return grown


def _tasks(
    level: list[_Node], counts: list[int], sample: Sample, seed: int
) -> Iterator[list[_Split]]:
    task, n_values = [], 0
    for number, (node, count) in enumerate(zip(level, counts, strict=True)):
        own = sample if len(node.rows) == len(sample.rows) else sample.take(node.rows)
        if count == 1 and len(level) > 1:  # It stands as it is.
            own = own.take(slice(0))
        task.append(_Split(node.centre, own, count, count == node.quota, derive(seed, number)))
        n_values += own.rows.size
        if n_values >= _TASK_VALUES or number == len(level) - 1:
            yield task
            task, n_values = [], 0


@dataclass(frozen=True)
class _Splitter:
    metric: Metric
    backend: Backend

    def __call__(self, task: list[_Split]) -> list[_Children]:
        return [self._split(*split) for split in task]

    def _split(
        self, centre: Array, sample: Sample, count: int, makes_leaves: bool, seed: int
    ) -> _Children:
        backend = self.backend
        if not len(sample.rows):
            centres = np.tile(centre, (count, 1))
            if makes_leaves:
                return _Children(centres)
            return _Children(centres, np.empty(0, int), np.zeros(count))
        # Any first part of a sample is itself a sample.
        few = sample.take(slice(max(_SEEDING_ROWS * count, _FEWEST_SPLIT_ROWS)))
        per_round = min(CANDIDATES // 2, ceil_div(count, CANDIDATES // 2))
        seeds = greedy_rows(few, "squared", count, seed, backend, per_round)
        centres = few.rows[seeds].astype(float)
        some = sample.take(slice(max(_FITTING_ROWS * count, _FEWEST_SPLIT_ROWS)))
        search = backend.search(centres, n_rows=len(sample.rows))
        for _ in range(_LEAF_ITERATIONS if makes_leaves and count > 2 else _NODE_ITERATIONS):
            labels, before = search.nearest(some.rows), centres
            centres = self.metric.project(some.means(labels, centres, backend), centres)
            if (centres == before).all():
                break
            search = search.moved_to(centres)
        if makes_leaves:
            return _Children(centres)
        labels = search.nearest(sample.rows)
        costs = backend.own_costs(sample.rows, centres, labels)
        return _Children(centres, labels, np.bincount(labels, costs * sample.weights, count))


def _share_out(node: _Node, children: _Children, marks: Array) -> list[_Node]:
    if children.labels is None or children.errors is None:
        return [_Node(centre, node.rows[:0], 1) for centre in children.centres]
    sizes = np.bincount(children.labels, minlength=len(children.centres))
    rows = np.split(node.rows[np.argsort(children.labels, kind="stable")], sizes.cumsum()[:-1])
    distinct = np.array([len(np.unique(marks[own])) for own in rows])
    # With m dimensions to speak of, the best shares follow the error to the power m / (m + 2).
    # This is 7 / 8, by roots, which have the same bits on every CPU.
    errors = np.minimum(children.errors, np.finfo(float).max)
    eighth_roots = np.sqrt(np.sqrt(np.sqrt(errors)))
    estimates = np.divide(errors, eighth_roots, np.zeros(len(rows)), where=errors > 0)
    quotas = np.ones(len(rows), int)
    # Only leaves that no distinct row calls for are left for the second round.
    for caps in (np.maximum(distinct, 1), np.full(len(rows), node.quota)):
        _apportion(quotas, node.quota, estimates / (estimates.max() or 1), caps)
    return list(map(_Node, children.centres, rows, quotas.tolist()))


def _apportion(quotas: Array, total: int, estimates: Array, caps: Array) -> None:
    """Raise the quotas towards `total`, in proportion to their needs and within their caps."""
    while (left := total - quotas.sum()) and (is_open := quotas < caps).any():
        shares = np.where(is_open, estimates if estimates[is_open].any() else 1.0, 0)
        short = np.maximum(shares / math.fsum(shares) * (left + quotas[is_open].sum()) - quotas, 0)
        gains = np.minimum((short / math.fsum(short) * left).astype(int), caps - quotas)
        if not gains.any():
            neediest = np.argsort(-short, kind="stable")[: min(left, np.count_nonzero(short))]
            gains[neediest] = 1
        quotas += gains


#: Rows of the sample for each leaf. Wide rows get fewer, to stay within 128 MB of float32.
_ROWS_PER_LEAF, _FEWEST_PER_LEAF, _MOST_VALUES, _FEWEST_ROWS = 24, 4, 2**25, 2**13
#: `n_probe="auto"` takes the fewest of these that cost at most this share more than the most do.
_PROBES, _PROBE_LOSS, _USUAL_PROBES = (3, 4, 6, 8, 12, 16), 0.002, 6
#: Trials differ only in the rows that they mislabel, so few rows tell them apart.
_TRIAL_ROWS = 2048
#: Among many leaves some always move, so a small gain is the last. With this and the probes above,
#: embeddings end about as low as after ten flat iterations.
_LEAST_GAIN_PER_TOL = 4


def sample_rows(k: int, n_features: int) -> int:
    wanted = min(max(_ROWS_PER_LEAF * k, _FEWEST_ROWS), _MOST_VALUES // n_features)
    return max(wanted, _FEWEST_PER_LEAF * k)


class TreeUpdater(MeanUpdater):
    #: A leaf that went to a far row would lie outside the nodes that the row probes.
    relocates = False

    def __init__(self, view: Points, tree: Tree) -> None:
        super().__init__(view, tree.metric)
        self._tree = tree

    def assigner_for(self, centres: Array, work_per_row: float | None = None) -> Assigner:
        self._tree = self._tree.with_centres(centres)
        self._tree.labeller(self.view.backend)
        return self._tree


def refine(
    updater: Updater, solver_state: SolverState, max_iter: int, tol: float
) -> Iterator[SolverState]:
    """Lloyd's iterations, which also end when one gains little."""
    for state in lloyd(updater, solver_state, max_iter, tolerance(updater.view, tol)):
        *earlier, last = (entry.inertia for entry in state.history[-2:])
        if earlier and earlier[0] - last <= _LEAST_GAIN_PER_TOL * tol * last and tol:
            yield replace(state, finished=True)
            return
        yield state


@dataclass(frozen=True)
class Growth:
    k: int
    branching: int | None = None  #: None to choose, as for the next.
    n_probe: int | None = None

    def estimate_memory(self, n_rows: int, load: Workload) -> MemoryEstimate:
        size = min(sample_rows(self.k, load.n_features), n_rows)
        return max(
            draw_memory(size, load, is_capped=True), centres_memory(self.k, load, USUAL_LIMBS)
        )

    def tree(self, view: Points, metric: Metric, seed: int) -> Tree:
        view.executor.require(self.estimate_memory(view.n_rows, view.load))
        trial = Draw.uniform(view, _TRIAL_ROWS, derive(seed, "probes"))
        if self.n_probe is None:
            view.plan(trial)
        [sample] = summaries(view, metric, self.k, seed, [sample_rows(self.k, view.n_features)])
        nodes, parents = grow(view, sample, metric, self.k, self.branching, derive(seed, "grow"))
        structure = Tree.structure_of(nodes[:-1], parents, self.n_probe or _USUAL_PROBES)
        tree = Tree(nodes[-1], metric, structure)
        return tree if self.n_probe else _with_enough_probes(tree, draw(view, trial), view.backend)

    def leaves(self, view: Points, metric: Metric, seed: int) -> Array:
        """A start for a flat fit."""
        tree = self.tree(view, metric, seed)
        solver_state = SolverState(tree.centres, tree.centres)
        for state in refine(TreeUpdater(view, tree), solver_state, defaults.MAX_ITER, defaults.TOL):
            solver_state = state
            view.listener.notice(f"The start has the inertia {state.history[-1].inertia:.8g}.")
        return solver_state.centres


def _with_enough_probes(tree: Tree, sample: Sample, backend: Backend) -> Tree:
    def inertia(trial: Tree) -> float:
        costs = trial.costs(sample.rows, trial.labels(sample.rows, backend), backend)
        return float(backend.total(costs * sample.weights))

    tree.labeller(backend)  # Every trial shares what this prepares.
    enough = inertia(tree.probing(_PROBES[-1])) * (1 + _PROBE_LOSS)
    return next(trial for trial in map(tree.probing, _PROBES) if inertia(trial) <= enough)
