"""Balanced k-means: Lloyd's algorithm under bounds on the clusters' sizes.

Each cluster has an offset, and a row belongs to the centre whose cost plus offset is lowest. The
offsets are the dual variables of a min-cost flow from the rows to the clusters. `Offsets.duals`
holds them, up to a constant. "Padded" rows have one more column of zeros, so that a plain search of
`Offsets.augmented` finds their labels.

After each iteration the flow is solved on a fixed sample. The exact sizes from the scan correct the
sample's sizes, so the only error comes from the rows that change cluster. A small input is its own
sample. For a large one, the final offsets come from the rows nearest to the clusters' boundaries.

`offsets.py` has the searches for the offsets.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from kmeans_dask.backends.reference import arrays
from kmeans_dask.backends.reference.arrays import Array, ceil_div, derive, uniforms
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import open_sample
from kmeans_dask.engine.reductions import Workspace
from kmeans_dask.errors import DataError
from kmeans_dask.model.assigners import Offsets, Padding, padded
from kmeans_dask.model.state import SolverState
from kmeans_dask.solvers import lloyd, offsets, sampling
from kmeans_dask.solvers.assignment import FinalAssignment, final_assignment
from kmeans_dask.solvers.offsets import SizeBounds, SizeTargets, solve_offsets
from kmeans_dask.solvers.sample_sizes import boundary_rows_per_cluster, flow_rows

#: The first offsets are solved on an eighth of the sample, which leaves few rows to move later.
_FIRST_DIVISOR = 8
#: The most iterations on the sample, before those on all the rows.
_SAMPLE_ITERATIONS = 50
#: The boundary rows of one scan stand for this many times the rows that must change cluster.
_BOUNDARY_COVER = 4
#: A boundary that few rows are near must be sampled too. So each cluster also keeps 16 lists of 8
#: rows, and a row enters the lists to which its next 3 nearest clusters hash.
_NEXT_CLUSTERS, _LISTS, _ROWS_PER_LIST = 3, 16, 8
#: The most attempts at the final offsets. Each takes a scan or two.
_MOST_ATTEMPTS = 60
#: An attempt usually halves the error. After this many without a gain, the bounds will not be met.
_MOST_IDLE_ATTEMPTS = 8
#: When equal rows lie on a boundary: the auctions in one attempt, and the attempts that may fail.
_MOST_AUCTIONS, _MOST_FAILURES = 8, 3
#: Before an auction, centres move by up to this many standard deviations, so that a boundary meets
#: one group of equal rows at a time.
_JITTER = 2.0**-14
#: An offset of this many times the rows' typical squared distance leaves a cost only 22 of its 52
#: bits, which cannot tell a cluster's rows apart.
_LARGEST_OFFSET = 2.0**30
#: The bytes for each row of a min-cost flow: its candidates in several forms, and their heaps.
_FLOW_BYTES_PER_ROW = 900


def balance_memory(k: int, n_rows: int, workload: Workload) -> MemoryEstimate:
    """Estimate the memory of a `BalancedSolver`'s sample, boundary rows and min-cost flow."""
    size = min(flow_rows(k), n_rows)
    per_cluster = boundary_rows_per_cluster(k) + _LISTS * _ROWS_PER_LIST
    n_boundary = min(k * per_cluster, n_rows) if size < n_rows else 0
    n_held = size + n_boundary * workload.threads
    estimate = sampling.draw_memory(n_held, workload._replace(itemsize=8), is_capped=True)
    return estimate.plus(_FLOW_BYTES_PER_ROW * max(size, n_boundary))


@dataclass(eq=False)
class BalancedSolver(lloyd.Solver):
    """Lloyd's algorithm with an offset for each cluster, which keeps its size within bounds."""

    k: int
    n_rows: int  #: The rows that are not skipped.
    bounds: SizeBounds
    tol: float
    seed: int
    is_strict: bool  #: Whether the user gave the bounds, so that missing them is an error.
    is_sample: bool = False  #: Whether the points are another `BalancedSolver`'s sample.
    may_stall = True

    def __post_init__(self) -> None:
        # A lower bound fills an empty cluster. Without such a bound, the cluster may stay empty.
        self._lloyd = lloyd.MeanSolver(self.points.through(Padding()), self.metric, relocates=False)

    def init(self, centres: Array) -> SolverState:
        """Solve for the centres' offsets. For a large input, fit the sample first."""
        backend = self.points.backend
        assigner = Offsets(centres, self.metric, {"prices": np.zeros(self.k + 1)})
        for rows in (self._rows[: ceil_div(len(self._rows), _FIRST_DIVISOR)], self._rows):
            assigner, _ = solve_offsets(assigner, rows, self._scaled_targets(rows), backend)
        state = SolverState(centres, centres, structure=assigner.structure)
        if self._stride <= 1:
            return state
        rows, cache_bytes = self._rows[:, :-1], self.points.executor.memory.cache
        with open_sample(rows, np.ones(1), self.k, backend, cache_bytes) as sampled:
            bounds = self._scaled_bounds(len(rows))
            solver = replace(self, points=sampled, n_rows=len(rows), bounds=bounds, is_sample=True)
            *_, last = lloyd.iterate(solver.step, state, lloyd.StoppingRule(_SAMPLE_ITERATIONS))
        return SolverState(last.centres, last.centres, structure=last.structure)

    def step(self, state: SolverState) -> lloyd.SolverStep:
        before = Offsets(state.centres, self.metric, state.structure)
        means, inertia, *_ = self._lloyd.update(before.augmented.centres)
        moved = before.with_centres(np.ascontiguousarray(means[:, :-1]))
        targets = self._targets(before, self._lloyd.sizes, self._rows, self._stride)
        assigner, _ = solve_offsets(moved, self._rows, targets, self.points.backend)
        has_stalled = False
        if self._stride > 1 and state.history:  # Sampling noise keeps the centres moving.
            has_stalled = abs(state.history[-1].inertia - inertia) <= self.tol * inertia
        return lloyd.SolverStep(assigner.centres, inertia, has_stalled, assigner.structure)

    def finalize(self, state: SolverState) -> lloyd.FinalResult:
        """Adjust the offsets until the sizes meet the bounds. Return the state and its assignment.

        If equal rows prevent that, the centres may move a little too. If the bounds are still not
        met, raise `DataError` when the user gave them, and otherwise return the most even sizes
        that were found.
        """
        del self._lloyd  # This frees the distance bounds that the partitions keep.
        fitted = Offsets(state.centres, self.metric, state.structure)
        found = None if self._has_oversized_group else self._within_bounds(fitted)
        assigner, outcome = found or self._nearest_to_bounds(fitted)
        return replace(state, centres=assigner.centres, structure=assigner.structure), outcome

    @functools.cached_property
    def _sample(self) -> Array:
        """A uniform sample of the rows, with one more column of zeros."""
        seed = derive(self.seed, "balance")
        return padded(sampling.uniform_sample(self.points, flow_rows(self.k), seed).rows)

    @functools.cached_property
    def _rows(self) -> Array:
        """The sampled rows on which the offsets are solved, with one more column of zeros.

        This is usually all of `_sample`. If a group of equal rows is larger than a cluster may be,
        each such group is cut down to the size of one cluster. `DataError` is raised instead if the
        user gave the bounds, or if fewer than k sampled rows are distinct.
        """
        rows, stride = self._sample, self.n_rows / len(self._sample)
        # The cost at a random point serves as a hash: it is equal for equal rows, and seldom else.
        point = uniforms(self.seed, np.arange(rows.shape[1]))[None]
        hashes = self.points.backend.costs(rows, point)[:, 0]
        values, counts = np.unique(hashes, return_counts=True)
        same = rows[hashes == values[counts.argmax()]]
        count = np.count_nonzero((same == same[0]).all(axis=1))
        # The largest group's size in all the rows, less five standard deviations of the estimate.
        at_least = count if stride == 1 else (count - 5 * math.sqrt(count)) * stride
        if at_least <= self.bounds.most or self.is_sample:
            return rows
        if self.is_strict:
            raise self._cannot_split(f"about {round(count * stride):,} rows are equal")
        if len(counts) < self.k:
            cause = f"{len(rows):,} sampled rows have {len(counts):,} distinct values"
            raise self._cannot_split(cause)
        # The largest groups take one cluster each, and the other clusters share the rest.
        largest = np.sort(counts)[::-1][: self.k]
        size = ((len(rows) - largest.cumsum() + largest) // np.arange(self.k, 0, -1)).min()
        order = np.argsort(hashes, kind="stable")
        return rows[np.sort(order[sampling.ranks_within(hashes[order]) < size])]

    @property
    def _has_oversized_group(self) -> bool:
        """Whether a group of equal rows is larger than a cluster may be."""
        return len(self._rows) < len(self._sample)

    @property
    def _stride(self) -> float:
        """The number of input rows for which each of `_rows` stands."""
        return self.n_rows / len(self._rows)

    def _scaled_bounds(self, n_rows: int) -> SizeBounds:
        """Return the bounds scaled down for a sample of `n_rows`, and rounded outwards."""
        least, most = self.bounds
        return SizeBounds(least * n_rows // self.n_rows, ceil_div(most * n_rows, self.n_rows))

    def _scaled_targets(self, rows: Array) -> SizeTargets:
        least, most = self._scaled_bounds(len(rows))
        return np.full(self.k, least), np.full(self.k, most)

    def _targets(self, assigner: Offsets, sizes: Array, rows: Array, stride: float) -> SizeTargets:
        """Return the fewest and the most of the sampled `rows` that each cluster should take.

        `sizes` are the clusters' exact sizes in the whole input under `assigner`, and correct the
        error of the sample. Each sampled row stands for `stride` rows of the input.
        """
        if self._has_oversized_group:  # The bounds cannot hold, so exact sizes correct nothing.
            return self._scaled_targets(rows)
        index = self.points.backend.centre_index(assigner.augmented.centres, n_rows=len(rows))
        sampled = np.bincount(index.nearest(rows), minlength=self.k)
        return self.bounds.for_sample(sampled, sizes, stride)

    def _cannot_split(self, cause: str) -> DataError:
        remedy = "Widen size_min and size_max" if self.is_strict else "Ask for fewer clusters"
        return DataError(
            f"No {self.k:,} clusters of {self.points.source.name} were found with "
            f"{self.bounds.least:,} to {self.bounds.most:,} rows each: {cause}, and equal rows "
            f"always share a cluster. {remedy}, or remove the duplicates."
        )

    def _within_bounds(self, assigner: Offsets) -> tuple[Offsets, FinalAssignment] | None:
        """Adjust the offsets until the clusters' sizes in the whole input meet the bounds.

        Return the adjusted assigner and its final assignment, or None if the attempts fail. Each
        attempt takes a scan or two.
        """
        n_failures, excesses = 0, []
        for attempt in range(_MOST_ATTEMPTS):
            outcome = final_assignment(self.points, assigner)
            if not (excess := self.bounds.excess(outcome.sizes)):
                return assigner, outcome
            excesses.append(excess)
            if not self.is_strict and attempt - np.argmin(excesses) == _MOST_IDLE_ATTEMPTS:
                break
            rows, stride, seed = self._rows, 1, derive(self.seed, "border", attempt)
            if self._stride > 1:
                stride = ceil_div(_BOUNDARY_COVER * excess, boundary_rows_per_cluster(self.k))
                rows = self.points.run(_PickBoundaryRows(assigner, stride, seed))
            targets = self._targets(assigner, outcome.sizes, rows, stride)
            assigner, has_ties = solve_offsets(assigner, rows, targets, self.points.backend)
            # With a stride above 1, the targets are too rough for one group of rows to matter.
            if has_ties and stride == 1:
                untied = self._untie(assigner, rows, targets, seed)
                assigner, n_failures = untied or assigner, n_failures + (untied is None)
            if n_failures == _MOST_FAILURES:
                break
        return None

    def _untie(self, tied: Offsets, rows: Array, targets: SizeTargets, seed: int) -> Offsets | None:
        """Return an assigner under which `rows` meet the target sizes, with no row on a boundary.

        `tied` meets the targets only if equal rows on a boundary get different labels, which is
        impossible. Its centres are moved slightly, and `auction` searches for new offsets. Return
        None if it finds none.

        If `rows` are the whole input, several auctions run, each from the means of the last, and
        the one with the lowest inertia wins.
        """
        backend, best, least = self.points.backend, None, math.inf
        deviations = np.sqrt(backend.describe(self._rows, arrays.UNWEIGHTED)[0].variance[:-1])
        sample = sampling.Sample.of(arrays.frozen(rows[:, :-1]), np.ones(len(rows)))
        for number in range(_MOST_AUCTIONS):
            centres, own_seed = tied.centres, derive(seed, "whole", number)
            draws = uniforms(own_seed, np.arange(centres.size)).reshape(centres.shape)
            moved = self.metric.project(centres + _JITTER * deviations * (2 * draws - 1), centres)
            found = offsets.auction(tied.with_centres(moved), rows, targets, own_seed, backend)
            if found is None:
                break
            if self._stride > 1:
                return found
            labels = found.labels(sample.rows, backend)
            if (inertia := float(backend.total(found.costs(sample.rows, labels, backend)))) < least:
                best, least = found, inertia
            means = self.metric.project(sample.means(labels, centres, backend), centres)
            tied, _ = solve_offsets(found.with_centres(means), rows, targets, backend)
        return best

    def _nearest_to_bounds(self, fitted: Offsets) -> tuple[Offsets, FinalAssignment]:
        """Search for the centres and offsets whose cluster sizes come closest to the bounds.

        Raise if an extreme outlier prevents balancing, or if the user's own bounds are not met.
        """
        assigner = offsets.local_search(self.points, fitted, self.bounds, derive(self.seed, "even"))
        outcome = final_assignment(self.points, assigner)
        if self.bounds.excess(outcome.sizes):
            squares = self.points.backend.costs(self._rows, np.median(self._rows, axis=0)[None])
            if 0 < _LARGEST_OFFSET * np.median(np.unique(squares)) < np.ptp(fitted.duals[:-1]):
                raise DataError(
                    f"{self.points.source.name} has an outlier so far from the other rows that "
                    "float64 cannot balance the cluster that holds it. Remove the outlier, or "
                    "take the logarithm of its column with `log`."
                )
            if self.is_strict:
                sizes = f"{outcome.sizes.min():,} to {outcome.sizes.max():,}"
                raise self._cannot_split(f"the most even sizes were {sizes}")
        return assigner, outcome


class _PickBoundaryRows(sampling.LowestByGroup[Array]):
    """A reduction that returns the rows that would change cluster first if the offsets changed.

    It looks at a random one row in `stride`. The returned rows have one more column of zeros.
    """

    keeps_rows = True

    def __init__(self, assigner: Offsets, stride: int, seed: int) -> None:
        self.assigner, self.stride, self.seed = assigner, stride, seed
        k = assigner.n_clusters
        self.quotas = np.tile([boundary_rows_per_cluster(k)] + [_ROWS_PER_LIST] * _LISTS, k)
        self._list_of = 1 + (uniforms(seed, np.arange(k)).argsort().argsort() % _LISTS)

    def entries(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array, Array]:
        backend = workspace.backend
        count = min(_NEXT_CLUSTERS + 1, self.assigner.n_clusters)
        positions = np.flatnonzero(backend.uniforms(self.seed, chunk.indices) * self.stride < 1)
        index = self.assigner.augmented.centre_index(backend)
        nearest, costs = index.nearest_few(padded(chunk.rows[positions]), count)
        lists = np.column_stack([np.zeros(len(positions), int), self._list_of[nearest[:, 1:]]])
        margins = np.column_stack([costs[:, 1], costs[:, 1:]]) - costs[:, :1]
        groups = nearest[:, :1] * (1 + _LISTS) + lists
        return positions.repeat(count), groups.ravel(), margins.ravel()

    def finish(self, partial: sampling.RowsByGroup) -> Array:
        return padded(partial.rows[np.unique(partial.indices, return_index=True)[1]])
