"""Offsets under which some rows fall into clusters of bounded sizes, at the least cost.

Offsets that keep equal rows together, where the best assignment would part them.

That is a packing problem, so there are two searches. `with_groups_whole` is an auction, which is
quick where the bounds leave room: a cluster outside them moves its price just past the groups that
must go or come, and a random way on towards the next. Where it fails, `most_even` lowers the sum of
the squared distances of the sizes from their bounds, by a local search that also moves the centres.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, derive, uniforms
from kmeans_dask.backends.reference.distances import paired_costs
from kmeans_dask.backends.reference.transport import FlowProblem
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import ChunkReduction, Workspace
from kmeans_dask.model.assigners import Offsets, padded
from kmeans_dask.solvers.sampling import ranks_within

#: A row's nearest clusters, of which the solver knows. Few rows go beyond their third.
CANDIDATES = 6
#: They double whenever a row wanted another, while all the rows' lists stay within about 150 MB.
_MOST_LISTED = 2**21
_MOST_ROUNDS = 20
#: A row on a border is left this share of the costs' size inside it: far more than rounding.
_CLEARANCE = 2.0**-40


class Sizes(NamedTuple):
    least: Array
    most: Array


class Priced(NamedTuple):
    assigner: Offsets
    has_ties: bool  #: Whether rows that no offsets can part would have to go separate ways.


def price(assigner: Offsets, rows: Array, sizes: Sizes, backend: Backend) -> Priced:
    """`rows` are padded. It starts from the assigner's own prices, and keeps its centres."""
    k, count = assigner.n_clusters, CANDIDATES
    for _ in range(_MOST_ROUNDS):
        search = backend.search(assigner.lifted.centres, n_rows=len(rows))
        candidates, totals = search.nearest_few(rows, min(count, k))
        prices = assigner.prices - assigner.prices[:k].min()
        market = FlowProblem.of(candidates, totals - prices[candidates], prices, *sizes)
        is_cleared = backend.solve_flow(market)
        prices = (
            _cleared_of_ties(market) if is_cleared else _raised(assigner, market, rows, backend)
        )
        assigner = _priced_at(assigner, market.prices if prices is None else prices)
        if is_cleared:
            chosen = candidates[np.arange(len(rows)), market.choices]
            lifted = assigner.lifted.centres
            best = search.moved_to(lifted).nearest(rows)
            other = np.flatnonzero(best != chosen)
            # A row may tie with one of its own candidates, but must not prefer a stranger.
            if (candidates[other] == best[other, None]).any(axis=1).all():
                return Priced(assigner, len(other) > 0)
        count = max(count, min(2 * count, _MOST_LISTED // len(rows)))
    return Priced(assigner, False)


def _priced_at(assigner: Offsets, prices: Array) -> Offsets:
    return Offsets(assigner.centres, assigner.metric, {"prices": prices})


def _cleared_of_ties(market: FlowProblem) -> Array | None:
    """The solver leaves a row on each border that it moved. Nudge the prices until none is."""
    rows, k = np.arange(len(market.costs)), len(market.flow)
    homes = market.candidates[rows, market.choices]
    totals = market.costs + market.prices[market.candidates]
    own = totals[rows, market.choices]
    size = np.abs(own).mean() + np.ptp(market.prices[:k])
    clearance = _CLEARANCE * (size or np.abs(totals).mean())
    slack = totals - own[:, None]
    slack[rows, market.choices] = np.inf
    tight, choices = np.nonzero(slack < (k + 1) * clearance)
    sources, targets = homes[tight], market.candidates[tight, choices]
    needed, nudges = clearance - slack[tight, choices], np.zeros(k + 1)
    for _ in range(k + 1):  # Bellman and Ford: only a cycle of ties goes on for longer.
        before = nudges.copy()
        np.maximum.at(nudges, targets, nudges[sources] + needed)
        if (nudges == before).all():
            return market.prices + nudges
    return None


def _raised(assigner: Offsets, market: FlowProblem, rows: Array, backend: Backend) -> Array:
    """No candidate leads out of the clusters that were reached. Make enough rows prefer another."""
    inside = market.reached[:-1]
    now = _priced_at(assigner, market.prices).lifted.centres
    homes = market.candidates[np.arange(len(rows)), market.choices]
    if inside.all() or not inside[homes].any():
        return market.prices
    own = rows[inside[homes]]
    outside = backend.search(now[~inside], n_rows=len(own)).nearest_few(own, 1)[1][:, 0]
    gaps = np.sort(outside - backend.own_costs(own, now, homes[inside[homes]]))
    leaving = min(market.excess[market.reached].sum(), len(gaps))
    return market.prices + market.reached * max(gaps[leaving - 1], 0)


#: Each size's squared distance from the bounds.
Errors = Callable[[Array], Array]
#: Where the bounds leave room for a group, a few bids of each cluster are enough.
_BIDS_PER_CLUSTER = 40
#: Prices first move by up to this share of the costs, far above rounding, to break every tie.
_NOISE = 2.0**-30
#: Scans that `most_even` may take, and how many in a row may bring no gain.
_MOST_SCANS, _MOST_IDLE_SCANS = 16, 3
#: Steps of each cluster between two scans. A scan also corrects the errors of the sample.
_STEPS_PER_CLUSTER = 30
#: Groups that a scan keeps of each cluster.
_GROUPS_PER_CLUSTER = 256
#: A step tilts a border past up to so many groups, of which some go and others come.
_GROUPS_PER_STEP = 16
#: A centre stays within this fraction of a cluster's radius from where the fit left it. So its own
#: move adds about 4% to the inertia at most. One step takes up to a third of that way.
_LARGEST_MOVE = 0.2
#: Within this fraction, which adds 0.1%, a centre also moves for no gain. That passes a surplus on
#: from cluster to cluster, until it meets a deficit.
_FREE_MOVE = 0.03


def with_groups_whole(
    assigner: Offsets, rows: Array, sizes: Sizes, seed: int, backend: Backend
) -> Offsets | None:
    """`rows` are padded. None if the search finds no offsets that meet the sizes."""
    k = assigner.n_clusters
    search = backend.search(assigner.lifted.centres, n_rows=len(rows))
    candidates, totals = search.nearest_few(rows, min(CANDIDATES, k))
    draws = uniforms(seed, np.arange(2 * k * (1 + _BIDS_PER_CLUSTER))).reshape(-1, 2)
    rises = draws[:k, 0] * _NOISE * float(backend.total(totals[:, -1])) / len(rows)
    listing = _rows_by_candidate(candidates, k)

    def homes_of(which: Array) -> Array:
        return candidates[which, (totals[which] + rises[candidates[which]]).argmin(axis=1)]

    homes = homes_of(np.arange(len(rows)))
    counts = np.bincount(homes, minlength=k)
    for pick, share in draws[k:]:
        outside = np.flatnonzero((counts < sizes.least) | (counts > sizes.most))
        if not len(outside):
            prices = assigner.prices + np.append(rises, 0)
            return Offsets(assigner.centres, assigner.metric, {"prices": prices})
        cluster = outside[int(pick * len(outside))]
        near = listing[cluster]
        is_own = candidates[near] == cluster
        best_other = np.where(is_own, np.inf, totals[near] + rises[candidates[near]]).min(axis=1)
        wanted = int(np.clip(counts[cluster], sizes.least[cluster], sizes.most[cluster]))
        rise = _bid(best_other - totals[near][is_own], wanted, wanted > counts[cluster], share)
        if rise is not None:
            rises[cluster], before = rise, homes[near]
            homes[near] = homes_of(near)
            counts += np.bincount(homes[near], minlength=k) - np.bincount(before, minlength=k)
    return None


def _bid(limits: Array, wanted: int, is_growing: bool, share: float) -> float | None:
    """A rise that gives the wanted size or the next beyond. Below its limit, a row stays."""
    distinct, counts = np.unique(limits, return_counts=True)
    if len(distinct) < 2:
        return None
    sizes = (len(limits) - counts.cumsum())[:-1]  # In each gap between two steps.
    gap = np.count_nonzero(sizes >= wanted) - 1 if is_growing else np.count_nonzero(sizes > wanted)
    low, high = distinct[np.clip(gap, 0, len(sizes) - 1) :][:2]
    return float(low + (high - low) * share)


def _rows_by_candidate(candidates: Array, k: int) -> list[Array]:
    rows = np.argsort(candidates.ravel(), kind="stable") // candidates.shape[1]
    return np.split(rows, np.bincount(candidates.ravel(), minlength=k).cumsum()[:-1])


class _Groups(NamedTuple):
    """Groups of equal rows."""

    rows: Array
    counts: Array
    candidates: Array  #: The nearest clusters, of which the first is the group's own.
    margins: Array  #: How much more the second costs than the first, with the offsets.
    draws: Array  #: A random number that depends only on the row's values.

    def take(self, which: Array) -> "_Groups":
        return _Groups(*(values[which] for values in self))


@dataclass(frozen=True, eq=False)
class _SampleGroups(ChunkReduction[tuple[_Groups, Array], tuple[_Groups, Array]]):
    """A priority sample of each cluster's groups, and the exact sizes of the clusters.

    It keeps all groups near a border, and fewer the farther they are. Each count is scaled up to
    stand for the groups that were left out.
    """

    assigner: Offsets
    n_rows: int
    seed: int

    def compute(self, chunk: Chunk, workspace: Workspace) -> tuple[_Groups, Array]:
        k, backend, rows = self.assigner.n_clusters, workspace.backend, chunk.rows
        search = self.assigner.lifted.search(backend)
        candidates, totals = search.nearest_few(padded(rows), min(CANDIDATES, k))
        # Only equal rows are equally far from a random point, and from their centre.
        point = uniforms(self.seed, np.arange(rows.shape[1]))[None]
        marks = backend.costs(rows, point)[:, 0].view(np.int64) + totals[:, 0].view(np.int64)
        margins, draws = totals[:, 1] - totals[:, 0], uniforms(self.seed, marks)
        groups = _Groups(rows, np.ones(len(rows)), candidates, margins, draws)
        return self._lowest(groups), np.bincount(candidates[:, 0], minlength=k)

    def merge(self, a: tuple[_Groups, Array], b: tuple[_Groups, Array]) -> tuple[_Groups, Array]:
        both = _Groups(*map(np.concatenate, zip(a[0], b[0], strict=True)))
        return self._lowest(both), a[1] + b[1]

    def _lowest(self, groups: _Groups) -> _Groups:
        """A group that is kept at the end was kept in every chunk, so its count is exact."""
        homes = groups.candidates[:, 0]
        order = np.lexsort((groups.draws, groups.margins * groups.draws, homes))
        starts = np.flatnonzero(np.diff(groups.draws[order], prepend=-1))
        counts = np.add.reduceat(groups.counts[order], starts)
        is_kept = ranks_within(homes[order[starts]]) < _GROUPS_PER_CLUSTER
        return groups.take(order[starts[is_kept]])._replace(counts=counts[is_kept])

    def finish(self, partial: tuple[_Groups, Array]) -> tuple[_Groups, Array]:
        groups, sizes = partial
        homes, priorities = groups.candidates[:, 0], groups.margins * groups.draws
        is_last = (ranks_within(homes) == _GROUPS_PER_CLUSTER - 1) & (priorities > 0)
        cutoffs = np.full(len(sizes), np.inf)
        cutoffs[homes[is_last]] = priorities[is_last]
        factors = np.maximum(groups.margins / cutoffs[homes], 1)
        return groups._replace(counts=np.rint(groups.counts * factors)), sizes

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        # A merge holds two samples, both of them joined, and its result.
        n_groups = load.threads * self.assigner.n_clusters * _GROUPS_PER_CLUSTER
        return MemoryEstimate(5 * min(n_groups, self.n_rows) * (load.row_bytes + 8 * CANDIDATES))


def most_even(view: Points, assigner: Offsets, errors_of: Errors, seed: int) -> Offsets:
    """The centres and offsets under which the sizes came nearest to the bounds."""
    start = assigner.centres
    best, lowest, best_scan = assigner, math.inf, 0
    for scan in range(_MOST_SCANS):
        groups, sizes = view.run(_SampleGroups(assigner, view.n_rows, derive(seed, "groups", scan)))
        if (error := errors_of(sizes).sum()) < lowest:
            best, lowest, best_scan = assigner, error, scan
        if lowest == 0 or scan - best_scan == _MOST_IDLE_SCANS:
            break
        if sizes.min() == 0 and (filled := _with_empty_moved(assigner, groups, sizes)):
            start, assigner, best_scan = filled.centres, filled, scan
        else:
            own_seed = derive(seed, "steps", scan)
            assigner = _improved(assigner, start, groups, sizes, errors_of, own_seed, view.backend)
    return best


def _with_empty_moved(assigner: Offsets, groups: _Groups, sizes: Array) -> Offsets | None:
    """Each empty cluster takes the outermost group of one of the largest that have several."""
    homes, centres, prices = (
        groups.candidates[:, 0],
        assigner.centres.copy(),
        assigner.prices.copy(),
    )
    donors = np.argsort(-sizes, kind="stable")
    donors = donors[np.bincount(homes, minlength=len(sizes))[donors] > 1]
    for empty, donor in zip(np.flatnonzero(sizes == 0), donors, strict=False):
        rows = groups.rows[homes == donor]
        centres[empty] = rows[paired_costs(rows, centres[donor]).argmax()]
        prices[empty] = prices[donor]
    return Offsets(centres, assigner.metric, {"prices": prices}) if len(donors) else None


def _improved(
    assigner: Offsets,
    start: Array,
    groups: _Groups,
    sizes: Array,
    errors_of: Errors,
    seed: int,
    backend: Backend,
) -> Offsets:
    """Each step moves one centre a little, and then finds the best price for it.

    A step is kept if it lowers the error, or leaves it and keeps the centre near `start`.
    """
    (k, d), (rows, counts, candidates, margins, _) = start.shape, groups
    centres, prices = assigner.centres.copy(), assigner.prices - assigner.prices[:k].min()
    listing, homes = _rows_by_candidate(candidates, k), candidates[:, 0].copy()
    costs = np.column_stack([backend.own_costs(rows, centres, own) for own in candidates.T])
    radius = math.sqrt(np.average(costs[:, 0], weights=counts))
    margin = np.sort(margins)[: _GROUPS_PER_STEP * k][-1]
    longest_step = min(margin / (radius or 1), _LARGEST_MOVE * radius / 3) * math.sqrt(3 / d)
    for step in range(k * _STEPS_PER_CLUSTER):
        cluster, draws = step % k, uniforms(derive(seed, step), np.arange(d + 3))
        before, near = centres[cluster, None], listing[cluster]
        shift = longest_step * draws[0] ** 2 * (2 * draws[3:] - 1)
        centre = assigner.metric.project(before + shift, before)
        away, away_before = backend.costs(np.vstack([centre, before]), start[cluster, None])[:, 0]
        if not len(near) or away > max((_LARGEST_MOVE * radius) ** 2, away_before):
            continue
        own_costs, is_own = backend.costs(rows[near], centre)[:, 0], candidates[near] == cluster
        totals = np.where(is_own, np.inf, costs[near] + prices[candidates[near]])
        # At a price below its limit a group is in the cluster, and else in its best other one.
        limits = totals.min(axis=1) - own_costs
        order = np.argsort(-limits, kind="stable")
        others = candidates[near, totals.argmin(axis=1)][order]
        ranked, limits, moved = near[order], limits[order], counts[near[order]]
        without = sizes + np.bincount(others, moved, k) - np.bincount(homes[ranked], moved, k)
        # The error as the price falls, and the cluster takes one group after another.
        left = without[others] - _running_totals(moved, others)
        errors = (errors_of(left) - errors_of(left + moved)).cumsum()
        errors += errors_of(without[cluster] + moved.cumsum())
        errors += np.delete(errors_of(without), cluster).sum()
        errors[np.diff(limits, append=limits[-1]) == 0] = np.inf  # No price parts equal limits.
        best = np.flatnonzero(errors == errors.min())
        last, gain = best[int(draws[2] * len(best))], errors_of(sizes).sum() - errors.min()
        if gain > 0 or (gain == 0 and away <= max(away_before, (_FREE_MOVE * radius) ** 2)):
            centres[cluster] = centre[0]
            costs[near, is_own.argmax(axis=1)] = own_costs
            prices[cluster] = limits[last + 1] + draws[1] * (limits[last] - limits[last + 1])
            homes[ranked] = np.where(np.arange(len(near)) <= last, cluster, others)
            sizes = without + np.bincount(homes[ranked], moved, k) - np.bincount(others, moved, k)
    return Offsets(centres, assigner.metric, {"prices": prices})


def _running_totals(values: Array, labels: Array) -> Array:
    """The cumulative sum of the values, separately for each label."""
    order = np.argsort(labels, kind="stable")
    totals, found = values[order].cumsum(), np.empty(len(values))
    firsts = np.searchsorted(labels[order], labels[order])
    found[order] = totals - (totals - values[order])[firsts]
    return found
