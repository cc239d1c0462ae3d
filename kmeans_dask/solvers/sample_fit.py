"""Quick k-means on a sample in memory, in which centres can be added and removed, and its seeding.

An iteration compares a row only with the centres that are nearest to the row's own centre, in low
precision. So its time does not grow with k. It has the same result on any CPU and with any number
of threads. Sparse rows and Manhattan distances are compared with every centre instead. A centre is
always a mean here, also with Manhattan distances.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from kmeans_dask.backends import Backend, Norm, arrays_of, dense
from kmeans_dask.backends.reference.arrays import Array, ceil_div, frozen, uniforms
from kmeans_dask.backends.reference.sums import ClusterSums, plan_splitters
from kmeans_dask.engine import config
from kmeans_dask.io.resources import return_freed_memory
from kmeans_dask.model.assigners import Metric
from kmeans_dask.model.state import SolverState
from kmeans_dask.settings import thread_pool
from kmeans_dask.solvers.lloyd import SolverStep, StoppingRule, converge, with_momentum
from kmeans_dask.solvers.sample_sizes import SEEDING_WORK, seeding_rows
from kmeans_dask.solvers.sampling import Sample, ranks_within

#: The centres that a row is compared with, and those in the last iterations. Half as many leave
#: the inertia of embeddings and tables 0.1 to 0.5% higher.
_CANDIDATES, _LAST_CANDIDATES = 32, 64
#: The work on a row besides its features takes as long as this many features do.
ROW_OVERHEAD = 25
#: The work on a centre and its neighbours takes as long as that on this many rows.
_ROWS_PER_CENTRE = 100
#: A task has at least this many rows × features, which take longer than handing it to a thread.
_TASK_WORK = 2**19
#: Up to this many centres, neighbours are found among all of them. Beyond it, the centres are
#: grouped around pivots, and about as many are searched in the nearest groups.
_MOST_UNGROUPED = 512
#: A larger group, as of equal centres, is cut into parts. This bounds a search to about 50 MB.
_MOST_IN_GROUP = 1024
#: Narrower rows are sorted by their first label. Read in sequence, they take a third of the time.
_MOST_SORTED_FEATURES = 128
#: The sums keep this many bits below the usual distance between two rows, which is estimated from
#: this many rows.
_SUM_BITS, _PROBED_ROWS = 30, 32
#: Above this size, freed copies of the centres are returned to the operating system. Smaller ones
#: stay well within the headroom below a memory limit.
_LARGE_CENTRES_BYTES = 2**22


class SampleFit:
    """Centres on a sample, with each row's label and each cluster's sum. Rows may be reordered."""

    def __init__(self, sample: Sample, centres: Array, metric: Metric, backend: Backend) -> None:
        self.metric, self.backend, self.centres = metric, backend, centres
        n_rows, n_features = sample.rows.shape
        work = n_rows * (n_features + ROW_OVERHEAD)
        self._n_tasks = min(config.threads(), ceil_div(work, _TASK_WORK))
        self._map: Any = thread_pool(self._n_tasks).map if self._n_tasks > 1 else map
        self._is_local = metric.norm == "squared" and isinstance(sample.rows, np.ndarray)
        self.labels = np.zeros(n_rows, np.int32)
        #: For each centre, itself and then its nearest others, once they are known.
        self._neighbours: Any = None
        if len(centres) > 1:
            index = backend.centre_index(centres, metric.norm, n_rows=n_rows)
            self.labels = self._by_slices(lambda some: index.nearest(sample.rows[some]))
            if n_features < _MOST_SORTED_FEATURES:
                order = self.labels.astype(np.min_scalar_type(len(centres))).argsort(kind="stable")
                sample, self.labels = sample.take(order), self.labels[order]
        self.sample, self._weights = sample, frozen(sample.weights, np.float64)
        self._scale, splitters = _scale_and_splitters(sample, backend)
        self._sums = ClusterSums.zeros(len(centres), splitters)
        backend.move_rows(self._sums, sample.rows, self._weights, np.full(n_rows, -1), self.labels)
        if len(centres) == 1:
            self.centres = metric.project(backend.means(self._sums, centres), centres)

    @property
    def work(self) -> int:
        """The cost of an iteration, in rows × features."""
        k, n_features = self.centres.shape
        return (len(self.labels) + _ROWS_PER_CENTRE * k) * (n_features + ROW_OVERHEAD)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._sums = self._sums.copy()
        return twin

    def _by_slices(self, function: Callable[[slice], Array]) -> Array:
        """Return `function` of the slice of all rows, computed in parts on the threads."""
        if not self._is_local and self.centres.nbytes > _LARGE_CENTRES_BYTES:
            return_freed_memory()  # Each thread has made and freed its own copies of the centres.
        cuts = sorted({len(self.labels) * i // self._n_tasks for i in range(self._n_tasks + 1)})
        return np.concatenate(list(self._map(function, map(slice, cuts, cuts[1:]))))

    def costs(self) -> Array:
        """Return each row's cost at its own centre, before weights and `Metric.cost_factor`."""
        rows, centres, labels, norm = self.sample.rows, self.centres, self.labels, self.metric.norm
        return self._by_slices(lambda i: self.backend.own_costs(rows[i], centres, labels[i], norm))

    def inertia(self) -> float:
        with np.errstate(over="ignore"):
            return float((self.costs() * self._weights).sum())

    def iterate(self, max_iter: int, is_last: bool = False) -> Array:
        """Run up to `max_iter` iterations with momentum, and return the new centres.

        `is_last` is for the iterations that end a search. They compare a row with more centres, and
        apply Hartigan's correction.
        """
        if self._is_local:
            if is_last or self._neighbours is None:
                self._neighbours = self._nearest_centres()
            # Removals leave -1 at the end of a list, and such a candidate must never win.
            listed = self._neighbours[:, : _LAST_CANDIDATES if is_last else _CANDIDATES]
            self._candidates = frozen(listed.clip(0), np.int32)
            corrections = self._hartigan_corrections() if is_last else 0
            self._corrections = frozen(np.where(listed < 0, np.inf, corrections), np.float32)
        step = with_momentum(self._step, self.metric)
        self.centres = converge(step, self.centres, StoppingRule(max_iter)).centres
        return self.centres

    def _hartigan_corrections(self) -> Array:
        """Return what to add to each candidate's cost, with a cluster's mean cost for a row's own.

        A row has pulled the mean of its n rows towards itself. So leaving saves n / (n - 1) times
        its cost, and joining another cluster adds only n / (n + 1) times. Without this, Lloyd's
        algorithm stalls early where clusters have few rows and many features.
        """
        sizes = self._sums.counts
        with np.errstate(over="ignore"):
            costs = np.minimum(self.costs() * self._scale * self._scale, 2.0**80)
        means = np.bincount(self.labels, costs, len(sizes)) / np.maximum(sizes, 1)
        corrections = -means[:, None] / (sizes[self._candidates] + 1)
        corrections[:, 0] = means / np.maximum(sizes, 2)
        return corrections

    def _step(self, state: SolverState) -> SolverStep:
        rows, centres, backend = self.sample.rows, state.centres, self.backend
        if self._is_local:
            search = centres, self._candidates, self._corrections, self._scale
            tasks = self._map, self._n_tasks
            labels, self._margins = backend.relabel(rows, self.labels, search, tasks)
        else:
            index, count = backend.centre_index(centres, self.metric.norm), min(2, len(centres))
            both = self._by_slices(lambda i: np.hstack(index.nearest_few(rows[i], count)))
            labels, self._margins = both[:, 0].astype(np.int32), both[:, -1] - both[:, count]
        self._move_rows(labels)
        means = backend.means(self._sums, centres)
        return SolverStep(self.metric.project(means, centres), inertia=math.nan)

    def _move_rows(self, labels: Array) -> None:
        self.backend.move_rows(self._sums, self.sample.rows, self._weights, self.labels, labels)
        self.labels = labels

    def _nearest_centres(self) -> Array:
        """Return, for each centre, its own number and then those of its nearest other centres.

        With many centres, a near one is sometimes missed.
        """
        centres, k = self.centres, len(self.centres)
        count, bits = min(_LAST_CANDIDATES, k), k.bit_length()
        if k > _MOST_UNGROUPED:
            pivots = centres[:: math.isqrt(k) // 2]
            homes = self.backend.centre_index(pivots, n_rows=k).nearest(centres)
            order = homes.argsort(kind="stable")
            starts = np.flatnonzero(ranks_within(homes[order]) % _MOST_IN_GROUP == 0)
            members, sizes = np.split(order, starts[1:]), np.diff(starts, append=k)
            pivots = pivots[homes[order[starts]]]
            gaps = self.backend.costs(pivots, pivots)
            np.fill_diagonal(gaps, -1)
            groups = []
            for own, near in zip(members, gaps.argsort(kind="stable"), strict=True):
                enough = 1 + sizes[near].cumsum().searchsorted(len(own) + _MOST_UNGROUPED)
                groups.append((own, np.concatenate([members[pivot] for pivot in near[:enough]])))
        else:
            groups = [(own, np.arange(k)) for own in np.array_split(np.arange(k), self._n_tasks)]
        found = np.empty((k, count), np.int32)

        def search(own: Array, others: Array) -> None:
            costs = self.backend.costs(centres[others], centres[own]).T
            # With the centres' numbers in their last bits, no costs tie, and every sort agrees.
            keys = ((np.ascontiguousarray(costs).view(np.int64) >> bits) + 1) << bits
            keys[own[:, None] == others] = 0
            keys |= others
            found[own] = np.sort(keys)[:, :count] & (2**bits - 1)

        list(self._map(search, *zip(*(group for group in groups if len(group[0])), strict=True)))
        return found

    def add_centres(self, new: Array, parents: Array) -> None:
        """Add centres, which get their rows in the next iteration.

        `parents` has the cluster whose rows each new centre is meant for. Those rows are compared
        with it even if it lies beyond their other candidates.
        """
        children = len(self.centres) + np.arange(len(new))
        self.centres = np.concatenate([self.centres, new])
        if self._is_local:
            lists = self._neighbours = self._nearest_centres()
            is_missing = (lists[parents, :_CANDIDATES] != children[:, None]).all(axis=1)
            # A far row's centre comes last, and is kept if a cluster has two missing ones.
            for parent, child in zip(parents[is_missing], children[is_missing], strict=True):
                lists[parent, _CANDIDATES - 1 :] = -1
                lists[parent, _CANDIDATES - 1] = child
        old, empty = self._sums, ClusterSums.zeros(len(new), self._sums.splitters)
        limbs, counts = (np.concatenate(pair) for pair in zip(old[:2], empty[:2], strict=True))
        self._sums = ClusterSums(limbs, counts, old.splitters)

    def remove_centres(self, count: int) -> None:
        """Remove up to `count` centres whose loss adds least inertia, as the last iteration found.

        A removed centre's rows go to its nearest neighbour. That one stays, because the estimate of
        its own loss is then out of date. So fewer centres may be removed, but at least one.
        """
        k, heirs = len(self.centres), np.arange(len(self.centres), dtype=np.int32)
        losses = np.bincount(self.labels, self._margins * self._weights, k)
        least_useful = losses.argsort(kind="stable")[: count + count // 2]
        if self._is_local:
            pairs = self._neighbours[least_useful, :2]
        else:
            index = self.backend.centre_index(self.centres, self.metric.norm)
            pairs = index.nearest_few(self.centres[least_useful], 2)[0]
        removed, protected = set[int](), set[int]()
        for centre, (first, second) in zip(least_useful.tolist(), pairs.tolist(), strict=True):
            heir = second if first == centre else first
            if len(removed) < count and centre not in protected and heir not in removed:
                removed.add(centre)
                protected.add(heir)
                heirs[centre] = heir
        self._move_rows(heirs[self.labels])
        kept, sums = heirs == np.arange(k), self._sums
        numbers = kept.cumsum(dtype=np.int32) - 1
        self.labels = numbers[self.labels]
        self._sums = ClusterSums(sums.limbs[kept], sums.counts[kept], sums.splitters)
        self.centres = self.centres[kept]
        if self._is_local:
            lists = np.append(np.where(kept, numbers, -1), -1)[self._neighbours[kept]]
            lists = np.take_along_axis(lists, (lists < 0).argsort(kind="stable"), axis=1)
            n_left = np.count_nonzero(lists >= 0, axis=1)
            is_enough = n_left.min() > 1 and n_left.mean() >= _CANDIDATES
            self._neighbours = lists if is_enough else None


def _scale_and_splitters(sample: Sample, backend: Backend) -> tuple[float, Array]:
    """Return a power of two that brings the usual distance near 1, and the splitters of the sums.

    The sums drop the last bits of small values. They still do not depend on the order of the rows.
    """
    rows, weights = sample.rows, sample.weights
    values = arrays_of(rows)[0]
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    probed = rows[:: ceil_div(len(rows), _PROBED_ROWS)]
    squares = backend.own_costs(probed, dense(probed[-1:]), np.zeros(len(probed), np.int32))
    squares = np.sort(squares[squares > 0])
    usual = math.sqrt(squares[len(squares) // 4]) if len(squares) else largest
    sizes = np.ones((2, rows.shape[1] + 1))
    sizes[:, :-1] = [[largest], [usual]]
    top, least = np.frexp(sizes)[1] + np.frexp([[weights.max()], [weights.min()]])[1]
    scale = 2.0 ** -max(math.frexp(usual)[1], -500)
    return scale, plan_splitters(top, least - _SUM_BITS, len(rows))


# Greedy k-means++ (Arthur and Vassilvitskii, 2007), which picks centres among a sample's rows

#: The candidates in one round of k-means++. A CPU measures sixteen as quickly as one.
GREEDY_CANDIDATES = 16


def greedy_centres(sample: Sample, norm: Norm, k: int, seed: int, backend: Backend) -> Array:
    """Return k centres chosen from the sample's rows by greedy k-means++.

    To limit the time, only the first rows of a large sample are used, and one round may choose
    several centres.
    """
    sample = sample.take(slice(seeding_rows(k, sample.rows.shape[1])))
    per_round = min(GREEDY_CANDIDATES // 2, ceil_div(sample.rows.size * k, SEEDING_WORK))
    return dense(sample.rows[greedy_rows(sample, norm, k, seed, backend, per_round)])


def greedy_rows(
    sample: Sample, norm: Norm, k: int, seed: int, backend: Backend, per_round: int
) -> Array:
    """Return the positions in the sample of k rows chosen by greedy k-means++.

    Each round draws candidates in proportion to their current cost, and keeps the `per_round` that
    lower the inertia most. Positions repeat only if fewer than k rows are distinct. The distances
    are exact, so every CPU picks the same rows.
    """
    rows, weights = sample.rows, frozen(sample.weights, np.float64)
    draws = uniforms(seed, np.arange(k * GREEDY_CANDIDATES).reshape(k, GREEDY_CANDIDATES))
    chosen = [int(_weighted_choice(weights, draws[0, :1])[0])]
    least = backend.costs(rows, rows[chosen], norm)[:, 0].copy()
    while len(chosen) < k and (weighted_costs := weights * least).any():
        candidates = _weighted_choice(weighted_costs, draws[len(chosen)])
        costs = backend.costs(rows, rows[candidates], norm)
        count = min(per_round, k - len(chosen))
        chosen += backend.best_candidates(candidates, costs, least, weights, count)
    return np.array(chosen + chosen[:1] * (k - len(chosen)))


def _weighted_choice(weights: Array, draws: Array) -> Array:
    """Return a position for each uniform draw, with probabilities in proportion to the weights."""
    running = np.cumsum(weights / weights.max())
    last = np.searchsorted(running, running[-1])
    return np.minimum(np.searchsorted(running, draws * running[-1], side="right"), last)
