"""Balanced k-means: Lloyd's algorithm under bounds on the clusters' sizes.

Each cluster has an offset, and a row belongs to the centre whose cost plus offset is lowest. The
offsets are the dual variables of a min-cost flow from the rows to the clusters. `Offsets.duals`
holds them, up to a constant. "Padded" rows have one more column of zeros, so that a plain search of
`Offsets.augmented` finds their labels.

After each iteration the flow is solved on a fixed sample. The exact sizes from the scan correct the
sample's sizes, so the only error comes from the rows that change cluster. A small input is its own
sample. For a large one, the final offsets come from the rows nearest to the clusters' boundaries.

Equal rows always share a label, though the flow may split them. Keeping them together is a packing
problem, for which there are two searches: `auction`, which is quick where the bounds leave room,
and `local_search`, which also moves the centres.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kmeans_dask.backends import UNWEIGHTED, Array, Backend, ceil_div, derive, frozen
from kmeans_dask.backends.reference import arrays, distances
from kmeans_dask.backends.reference.transport import FlowProblem
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points, open_sample
from kmeans_dask.engine.reductions import ChunkReduction, Workspace
from kmeans_dask.errors import DataError
from kmeans_dask.model.assigners import Offsets, Padding, padded
from kmeans_dask.model.state import SolverState
from kmeans_dask.solvers import lloyd, sampling
from kmeans_dask.solvers.assignment import FinalAssignment, final_assignment
from kmeans_dask.solvers.sample_sizes import boundary_rows_per_cluster, flow_rows

#: By cluster, the fewest and the most rows of a sample that it may take.
SizeTargets = tuple[Array, Array]


class SizeBounds(NamedTuple):
    """The fewest and the most rows that any cluster may have."""

    least: int
    most: int

    def excess(self, sizes: Array) -> int:
        """Return the most rows by which any size is outside the bounds, or 0 if none is."""
        return int(max(self.least - sizes.min(), sizes.max() - self.most, 0))

    def errors(self, sizes: Array) -> Array:
        """Return, for each cluster size, the square of the number of rows outside the bounds."""
        return np.square(sizes - np.clip(sizes, self.least, self.most), dtype=float)

    def for_sample(self, sampled: Array, actual: Array, stride: float) -> SizeTargets:
        """Return the sizes in a sample that should bring the sizes of all the rows within bounds.

        `sampled` and `actual` are the clusters' sizes in the sample and in all the rows, under the
        same assigner. Each sampled row stands for `stride` rows.
        """
        total = int(sampled.sum())
        ideal = [np.clip(sampled + (bound - actual) / stride, 0, total) for bound in self]
        least, most = (np.rint(sizes).astype(int) for sizes in ideal)
        while (surplus := least.sum() - total) > 0:
            order = np.argsort(ideal[0] - least, kind="stable")
            least[order[least[order] > 0][:surplus]] -= 1
        while (lack := total - most.sum()) > 0:
            most[np.argsort(most - ideal[1], kind="stable")[:lack]] += 1
        return least, most


# Offsets from a min-cost flow

#: The nearest clusters that a row may go to in the flow. Few rows go beyond their third.
_CANDIDATES = 6
#: The candidates double whenever a row prefers another cluster, as long as all the rows' lists stay
#: within about 150 MB, for up to 20 flows.
_MOST_LISTED, _MOST_FLOWS = 2**21, 20
#: A row on a boundary ends this fraction of a typical cost inside it: far more than rounding.
_CLEARANCE = 2.0**-40


def solve_offsets(
    assigner: Offsets, rows: Array, targets: SizeTargets, backend: Backend
) -> tuple[Offsets, bool]:
    """Find the offsets under which the clusters' sizes in `rows` come closest to the targets.

    `rows` have one more column of zeros. The search is a min-cost flow, which begins at the
    assigner's own offsets and keeps its centres.

    Return the new assigner, and a flag. The flag is True if the flow met the targets by sending
    tied rows, such as equal ones, to different clusters. No offsets can do that.
    """
    k, count = assigner.n_clusters, _CANDIDATES
    for _ in range(_MOST_FLOWS):
        index = backend.centre_index(assigner.augmented.centres, n_rows=len(rows))
        candidates, totals = index.nearest_few(rows, min(count, k))
        offsets = assigner.duals - assigner.duals[:k].min()
        flow = FlowProblem.of(candidates, totals - offsets[candidates], offsets, *targets)
        is_solved = backend.solve_flow(flow)
        offsets = _break_ties(flow) if is_solved else _raise_blocked(assigner, flow, rows, backend)
        assigner = _with_offsets(assigner, offsets)
        if is_solved:
            chosen = candidates[np.arange(len(rows)), flow.choices]
            best = index.moved_to(assigner.augmented.centres).nearest(rows)
            differs = np.flatnonzero(best != chosen)
            # A row may tie with one of its candidates, but must not prefer any other cluster.
            if (candidates[differs] == best[differs, None]).any(axis=1).all():
                return assigner, len(differs) > 0
        count = max(count, min(2 * count, _MOST_LISTED // len(rows)))
    return assigner, False


def _with_offsets(assigner: Offsets, offsets: Array) -> Offsets:
    return Offsets(assigner.centres, assigner.metric, {"prices": offsets})


def _break_ties(flow: FlowProblem) -> Array:
    """Return a solved flow's offsets, nudged so that no row lies exactly on a boundary.

    The flow leaves a row on each boundary that it moved. If the ties form a cycle, as equal rows
    do, the offsets are returned unchanged.
    """
    rows, k = np.arange(len(flow.costs)), len(flow.flow)
    labels = flow.candidates[rows, flow.choices]
    totals = flow.costs + flow.duals[flow.candidates]
    own = totals[rows, flow.choices]
    typical = np.abs(own).mean() + np.ptp(flow.duals[:k])
    clearance = _CLEARANCE * (typical or np.abs(totals).mean())
    slack = totals - own[:, None]
    slack[rows, flow.choices] = np.inf
    tight, choices = np.nonzero(slack < (k + 1) * clearance)
    sources, targets = labels[tight], flow.candidates[tight, choices]
    needed, nudges = clearance - slack[tight, choices], np.zeros(k + 1)
    for _ in range(k + 1):  # Bellman-Ford: only a cycle of ties takes more rounds.
        before = nudges.copy()
        np.maximum.at(nudges, targets, nudges[sources] + needed)
        if (nudges == before).all():
            return flow.duals + nudges
    return flow.duals


def _raise_blocked(assigner: Offsets, flow: FlowProblem, rows: Array, backend: Backend) -> Array:
    """Return new offsets after a min-cost flow could not move rows out of some full clusters.

    The flow lets a row go only to its few nearest clusters, and for these rows all of those were
    full. The full clusters' offsets are raised until enough of their rows prefer another cluster.
    """
    blocked = flow.reached[:-1]
    centres = _with_offsets(assigner, flow.duals).augmented.centres
    labels = flow.candidates[np.arange(len(rows)), flow.choices]
    if blocked.all() or not blocked[labels].any():
        return flow.duals
    own = rows[blocked[labels]]
    outside = backend.centre_index(centres[~blocked], n_rows=len(own)).nearest_few(own, 1)[1][:, 0]
    margins = np.sort(outside - backend.own_costs(own, centres, labels[blocked[labels]]))
    leaving = min(flow.excess[flow.reached].sum(), len(margins))
    return flow.duals + flow.reached * max(margins[leaving - 1], 0)


# Offsets that keep equal rows together: the auction

#: Where the bounds leave room for a group of equal rows, a few bids per cluster are enough.
_BIDS_PER_CLUSTER = 40
#: Offsets first move by up to this fraction of the costs, far above rounding, to break every tie.
_NOISE = 2.0**-30


def auction(
    assigner: Offsets, rows: Array, targets: SizeTargets, seed: int, backend: Backend
) -> Offsets | None:
    """Search for offsets that give `rows` the target sizes and keep equal rows together.

    Return the assigner with those offsets, or None if the search fails. `rows` have one more column
    of zeros.

    In each step (a bid), a cluster that misses its target moves its offset just past the groups of
    equal rows that must leave or join it, and a random way on towards the next group.
    """
    k, (least, most) = assigner.n_clusters, targets
    index = backend.centre_index(assigner.augmented.centres, n_rows=len(rows))
    candidates, totals = index.nearest_few(rows, min(_CANDIDATES, k))
    draws = arrays.uniforms(seed, np.arange(2 * k * (1 + _BIDS_PER_CLUSTER))).reshape(-1, 2)
    rises = draws[:k, 0] * _NOISE * float(backend.total(totals[:, -1])) / len(rows)
    rows_near = _rows_by_candidate(candidates, k)

    def labels_of(which: Array) -> Array:
        return candidates[which, (totals[which] + rises[candidates[which]]).argmin(axis=1)]

    labels = labels_of(np.arange(len(rows)))
    sizes = np.bincount(labels, minlength=k)
    for pick, fraction in draws[k:]:
        outside = np.flatnonzero((sizes < least) | (sizes > most))
        if not len(outside):
            return _with_offsets(assigner, assigner.duals + np.append(rises, 0))
        cluster = outside[int(pick * len(outside))]
        near = rows_near[cluster]
        is_own = candidates[near] == cluster
        best_other = np.where(is_own, np.inf, totals[near] + rises[candidates[near]]).min(axis=1)
        wanted = int(np.clip(sizes[cluster], least[cluster], most[cluster]))
        rise = _bid(best_other - totals[near][is_own], wanted, wanted > sizes[cluster], fraction)
        if rise is not None:
            rises[cluster], before = rise, labels[near]
            labels[near] = labels_of(near)
            sizes += np.bincount(labels[near], minlength=k) - np.bincount(before, minlength=k)
    return None


def _bid(limits: Array, wanted: int, is_growing: bool, fraction: float) -> float | None:
    """Return how much to add to a cluster's offset so that it has `wanted` rows.

    A row is in the cluster while the amount is below the row's entry in `limits`. If equal limits
    rule out the exact size, the cluster gets the next larger size if `is_growing`, and otherwise
    the next smaller. `fraction`, from 0 to 1, places the amount between the two neighbouring
    limits. Return None if all the limits are equal.
    """
    distinct, counts = np.unique(limits, return_counts=True)
    if len(distinct) < 2:
        return None
    sizes = (len(limits) - counts.cumsum())[:-1]  # For a rise in each gap between two limits.
    gap = np.count_nonzero(sizes >= wanted) - 1 if is_growing else np.count_nonzero(sizes > wanted)
    low, high = distinct[np.clip(gap, 0, len(sizes) - 1) :][:2]
    return float(low + (high - low) * fraction)


def _rows_by_candidate(candidates: Array, k: int) -> list[Array]:
    """Return, for each of the k clusters, the positions of the rows that may join it.

    `candidates` lists, for each row, the numbers of its few nearest clusters.
    """
    return [at // candidates.shape[1] for at in sampling.positions_by_label(candidates.ravel(), k)]


# Offsets that keep equal rows together: the local search

#: The most scans in the search, and the most consecutive ones without a gain.
_MOST_SCANS, _MOST_IDLE_SCANS = 16, 3
#: The moves of each cluster between two scans. A scan also corrects the errors of the sample.
_MOVES_PER_CLUSTER = 30
#: The groups of equal rows that a scan keeps for each cluster.
_GROUPS_PER_CLUSTER = 256
#: One move tilts a boundary past up to this many groups, of which some leave and others join.
_GROUPS_PER_MOVE = 16
#: A centre stays within this fraction of a cluster's radius from where the fit left it. So moving
#: it adds about 4% to the inertia at most. One move goes up to a third of that way.
_LARGEST_MOVE = 0.2
#: Within this fraction, which adds 0.1%, a move with no gain is kept too. That passes a surplus on
#: from cluster to cluster, until it meets a deficit.
_FREE_MOVE = 0.03


class _Groups(NamedTuple):
    """Groups of equal rows, with one entry for each group in each array."""

    rows: Array
    counts: Array
    candidates: Array  #: The nearest clusters, of which the first is the group's own.
    margins: Array  #: How much more the second cluster costs than the first, with the offsets.
    draws: Array  #: A random number that depends only on the row's values.


#: A sample of the groups, and the number of all the rows in each cluster.
_Survey = tuple[_Groups, Array]


@dataclass(frozen=True, eq=False)
class _SampleGroups(ChunkReduction[_Survey, _Survey]):
    """A reduction that samples each cluster's groups of equal rows, and counts each cluster's rows.

    This priority sample keeps all groups near a boundary, and fewer the farther they are. Each
    group's count is scaled up to stand for the groups that were left out.
    """

    assigner: Offsets
    n_rows: int
    seed: int

    def compute(self, chunk: Chunk, workspace: Workspace) -> _Survey:
        k, backend, rows = self.assigner.n_clusters, workspace.backend, chunk.rows
        index = self.assigner.augmented.centre_index(backend)
        candidates, totals = index.nearest_few(padded(rows), min(_CANDIDATES, k))
        # Only equal rows are equally far from a random point, and from their centre.
        point = arrays.uniforms(self.seed, np.arange(rows.shape[1]))[None]
        hashes = backend.costs(rows, point)[:, 0].view(np.int64) + totals[:, 0].view(np.int64)
        margins, draws = totals[:, 1] - totals[:, 0], arrays.uniforms(self.seed, hashes)
        groups = _Groups(rows, np.ones(len(rows)), candidates, margins, draws)
        return self._lowest(groups), np.bincount(candidates[:, 0], minlength=k)

    def merge(self, a: _Survey, b: _Survey) -> _Survey:
        both = _Groups(*map(np.concatenate, zip(a[0], b[0], strict=True)))
        return self._lowest(both), a[1] + b[1]

    def _lowest(self, groups: _Groups) -> _Groups:
        """Merge the entries for equal rows, and return a fixed number of groups per cluster.

        The groups that stay have the lowest `margins` × `draws`, so those near a boundary are
        favoured. A group that is kept at the end was kept in every chunk, so its count is exact.
        """
        labels = groups.candidates[:, 0]
        order = np.lexsort((groups.draws, groups.margins * groups.draws, labels))
        starts = np.flatnonzero(np.diff(groups.draws[order], prepend=-1))
        counts = np.add.reduceat(groups.counts[order], starts)
        is_kept = sampling.ranks_within(labels[order[starts]]) < _GROUPS_PER_CLUSTER
        kept = order[starts[is_kept]]
        return _Groups(*(values[kept] for values in groups))._replace(counts=counts[is_kept])

    def finish(self, partial: _Survey) -> _Survey:
        groups, sizes = partial
        labels, priorities = groups.candidates[:, 0], groups.margins * groups.draws
        is_last = (sampling.ranks_within(labels) == _GROUPS_PER_CLUSTER - 1) & (priorities > 0)
        cutoffs = np.full(len(sizes), np.inf)
        cutoffs[labels[is_last]] = priorities[is_last]
        factors = np.maximum(groups.margins / cutoffs[labels], 1)
        return groups._replace(counts=np.rint(groups.counts * factors)), sizes

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        # A merge holds two samples, both of them joined, and its result.
        n_groups = workload.threads * self.assigner.n_clusters * _GROUPS_PER_CLUSTER
        group_bytes = workload.row_bytes + 8 * _CANDIDATES
        return MemoryEstimate(5 * min(n_groups, self.n_rows) * group_bytes)


def local_search(points: Points, assigner: Offsets, bounds: SizeBounds, seed: int) -> Offsets:
    """Move the centres and offsets in small random steps, to bring the sizes within the bounds.

    Return the best assigner that any scan measured: the one with the lowest total of
    `SizeBounds.errors`. It may still miss the bounds.
    """
    anchors = assigner.centres
    best, lowest, best_scan = assigner, math.inf, 0
    for scan in range(_MOST_SCANS):
        reduction = _SampleGroups(assigner, points.n_rows, derive(seed, "groups", scan))
        groups, sizes = points.run(reduction)
        if (error := bounds.errors(sizes).sum()) < lowest:
            best, lowest, best_scan = assigner, error, scan
        if lowest == 0 or scan - best_scan == _MOST_IDLE_SCANS:
            break
        if sizes.min() == 0 and (filled := _fill_empty_clusters(assigner, groups, sizes)):
            anchors, assigner, best_scan = filled.centres, filled, scan
        else:
            own_seed, backend = derive(seed, "steps", scan), points.backend
            assigner = _move_centres(assigner, anchors, (groups, sizes), bounds, own_seed, backend)
    return best


def _fill_empty_clusters(assigner: Offsets, groups: _Groups, sizes: Array) -> Offsets | None:
    """Return an assigner in which empty clusters take over rows from the largest clusters.

    Each empty cluster's centre moves to the group of equal rows that is farthest from the centre of
    one large cluster, and gets that cluster's offset. Return None if no cluster has more than one
    group.
    """
    labels = groups.candidates[:, 0]
    centres, offsets = assigner.centres.copy(), assigner.duals.copy()
    donors = np.argsort(-sizes, kind="stable")
    donors = donors[np.bincount(labels, minlength=len(sizes))[donors] > 1]
    for empty, donor in zip(np.flatnonzero(sizes == 0), donors, strict=False):
        rows = groups.rows[labels == donor]
        centres[empty] = rows[distances.paired_costs(rows, centres[donor]).argmax()]
        offsets[empty] = offsets[donor]
    return Offsets(centres, assigner.metric, {"prices": offsets}) if len(donors) else None


def _move_centres(
    start: Offsets, anchors: Array, survey: _Survey, bounds: SizeBounds, seed: int, backend: Backend
) -> Offsets:
    """Return the assigner after many small random moves, each of one centre and its offset.

    `survey` has the clusters' sizes under `start`, and groups of equal rows that show how a move
    changes them. `anchors` are the centres from which the search began, and no centre goes far from
    its own. A move is kept if it brings the sizes closer to the bounds, or if it leaves them as
    close and the centre stays very near its anchor.
    """
    (rows, counts, candidates, margins, _), sizes = survey
    k, d = anchors.shape
    centres, offsets = start.centres.copy(), start.duals - start.duals[:k].min()
    rows_near, labels = _rows_by_candidate(candidates, k), candidates[:, 0].copy()
    costs = np.column_stack([backend.own_costs(rows, centres, own) for own in candidates.T])
    radius = math.sqrt(np.average(costs[:, 0], weights=counts))
    margin = np.sort(margins)[: _GROUPS_PER_MOVE * k][-1]
    longest_move = min(margin / (radius or 1), _LARGEST_MOVE * radius / 3) * math.sqrt(3 / d)
    for move in range(k * _MOVES_PER_CLUSTER):
        cluster, draws = move % k, arrays.uniforms(derive(seed, move), np.arange(d + 3))
        before, near = centres[cluster, None], rows_near[cluster]
        shift = longest_move * draws[0] ** 2 * (2 * draws[3:] - 1)
        centre = start.metric.project(before + shift, before)
        away, away_before = backend.costs(np.vstack([centre, before]), anchors[cluster, None])[:, 0]
        if not len(near) or away > max((_LARGEST_MOVE * radius) ** 2, away_before):
            continue
        own_costs, is_own = backend.costs(rows[near], centre)[:, 0], candidates[near] == cluster
        totals = np.where(is_own, np.inf, costs[near] + offsets[candidates[near]])
        # At an offset below its limit a group is in the cluster, and else in its best other one.
        limits = totals.min(axis=1) - own_costs
        order = np.argsort(-limits, kind="stable")
        others = candidates[near, totals.argmin(axis=1)][order]
        ranked, limits, moved = near[order], limits[order], counts[near[order]]
        without = sizes + np.bincount(others, moved, k) - np.bincount(labels[ranked], moved, k)
        # The error as the offset falls, and the cluster takes one group after another.
        left = without[others] - _running_totals(moved, others)
        errors = (bounds.errors(left) - bounds.errors(left + moved)).cumsum()
        errors += bounds.errors(without[cluster] + moved.cumsum())
        errors += np.delete(bounds.errors(without), cluster).sum()
        errors[np.diff(limits, append=limits[-1]) == 0] = np.inf  # No offset splits equal limits.
        best = np.flatnonzero(errors == errors.min())
        last, gain = best[int(draws[2] * len(best))], bounds.errors(sizes).sum() - errors.min()
        if gain > 0 or (gain == 0 and away <= max(away_before, (_FREE_MOVE * radius) ** 2)):
            centres[cluster] = centre[0]
            costs[near, is_own.argmax(axis=1)] = own_costs
            offsets[cluster] = limits[last + 1] + draws[1] * (limits[last] - limits[last + 1])
            labels[ranked] = np.where(np.arange(len(near)) <= last, cluster, others)
            sizes = without + np.bincount(labels[ranked], moved, k) - np.bincount(others, moved, k)
    return Offsets(centres, start.metric, {"prices": offsets})


def _running_totals(values: Array, labels: Array) -> Array:
    """Return the cumulative sum of the values, separately for each label."""
    order = np.argsort(labels, kind="stable")
    totals, result = values[order].cumsum(), np.empty(len(values))
    firsts = np.searchsorted(labels[order], labels[order])
    result[order] = totals - (totals - values[order])[firsts]
    return result


# The solver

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
        is_noisy = self._stride > 1 and bool(state.history)  # Noise keeps the centres moving.
        has_stalled = is_noisy and abs(state.history[-1].inertia - inertia) <= self.tol * inertia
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
        point = arrays.uniforms(self.seed, np.arange(rows.shape[1]))[None]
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
        deviations = np.sqrt(backend.describe(self._rows, UNWEIGHTED)[0].variance[:-1])
        sample = sampling.Sample.of(frozen(rows[:, :-1]), np.ones(len(rows)))
        for number in range(_MOST_AUCTIONS):
            centres, own_seed = tied.centres, derive(seed, "whole", number)
            draws = arrays.uniforms(own_seed, np.arange(centres.size)).reshape(centres.shape)
            moved = self.metric.project(centres + _JITTER * deviations * (2 * draws - 1), centres)
            found = auction(tied.with_centres(moved), rows, targets, own_seed, backend)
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
        assigner = local_search(self.points, fitted, self.bounds, derive(self.seed, "even"))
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
        self._list_of = 1 + (arrays.uniforms(seed, np.arange(k)).argsort().argsort() % _LISTS)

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
