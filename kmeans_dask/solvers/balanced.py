"""Lloyd's algorithm under bounds on the clusters' sizes.

After each pass the centres move, and the offsets are solved for on a fixed sample. The pass's exact
sizes correct the sample's, so its error is only that of the rows that change cluster. A small input
is its own sample. For a large one, the last offsets come from the rows nearest to the borders.
Equal rows share a label, so where they lie on a border, `parting.py` searches for other offsets.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import (
    UNWEIGHTED,
    Array,
    ceil_div,
    derive,
    frozen,
    uniforms,
)
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points, sample_view
from kmeans_dask.engine.reductions import Workspace
from kmeans_dask.errors import DataError
from kmeans_dask.model.assigners import Metric, Offsets, Padding, padded
from kmeans_dask.model.state import SolverState
from kmeans_dask.solvers.assignment import Outcome, outcome_of
from kmeans_dask.solvers.lloyd import MeanUpdater
from kmeans_dask.solvers.offsets import Sizes, most_even, price, with_groups_whole
from kmeans_dask.solvers.sampling import (
    Draw,
    Entries,
    LowestByGroup,
    Sample,
    draw,
    draw_memory,
    ranks_within,
)
from kmeans_dask.solvers.statistics import profile

#: The solver takes some hundredths of a second on so many rows.
_SAMPLE_ROWS, _SAMPLE_ROWS_PER_CLUSTER = 2**15, 32
#: A cold start is first solved on so small a share of the sample, which leaves little to move.
_FIRST_SHARE = 8
#: Iterations on the sample, before those on all the rows.
_SAMPLE_ITERATIONS = 50
#: A cluster's rows nearest to any border. With fewer, a pass would not halve the sizes' error.
_FEWEST_BORDER_ROWS = 128
#: Border rows stand for so many times the rows that must move.
_BORDER_COVER = 4
#: A border that few rows are near must show too. So a row's next clusters are hashed into so many
#: lists of its own cluster, each of a few rows.
_NEXT_CLUSTERS, _LISTS, _ROWS_PER_LIST = 3, 16, 8
#: Passes that may go into the last offsets.
_MOST_ATTEMPTS = 60
#: A pass usually halves the error. Sizes that so many did not improve will not come within one.
_MOST_IDLE_ATTEMPTS = 8
#: When equal rows lie on a border: searches for one pass, and the passes in which they may fail.
_MOST_SEARCHES, _MOST_FAILURES = 8, 3
#: Centres then move by this share of the rows' spread, so that a border meets one group at a time.
_JOSTLE = 2.0**-14
#: An offset of this many times the rows' squared spread leaves a distance only 22 of its 52 bits,
#: which cannot tell a cluster's rows apart.
_LARGEST_OFFSET = 2.0**30
#: Bytes for a sampled row in the solver: its candidates in several forms, and their heaps.
_SOLVER_BYTES = 900


class Bounds(NamedTuple):
    least: int
    most: int

    @classmethod
    def of(cls, size_min: int | None, size_max: int | None, k: int, n_rows: int) -> "Bounds":
        if size_min is None and size_max is None:
            return cls(n_rows // k, ceil_div(n_rows, k))
        return cls(size_min or 0, min(size_max or n_rows, n_rows))

    def check(self, k: int, n_rows: int, name: str) -> None:
        if k * self.least > n_rows:
            raise DataError(
                f"{k:,} clusters of at least size_min={self.least} need {k * self.least:,} rows, "
                f"but {name} has {n_rows:,}. Lower size_min to {n_rows // k} or less."
            )
        if k * self.most < n_rows:
            raise DataError(
                f"{k:,} clusters of at most size_max={self.most} hold {k * self.most:,} rows, but "
                f"{name} has {n_rows:,}. Raise size_max to {ceil_div(n_rows, k)} or more."
            )

    def excess(self, sizes: Array) -> int:
        return int(max(self.least - sizes.min(), sizes.max() - self.most, 0))

    def errors(self, sizes: Array) -> Array:
        return np.square(sizes - np.clip(sizes, self.least, self.most), dtype=float)

    def for_sample(self, sampled: Array, actual: Array, stride: float) -> Sizes:
        """Each sampled row stands for `stride` rows. The sizes are those under one assigner."""
        total = int(sampled.sum())
        ideal = [np.clip(sampled + (bound - actual) / stride, 0, total) for bound in self]
        least, most = (np.rint(sizes).astype(int) for sizes in ideal)
        while (surplus := least.sum() - total) > 0:
            order = np.argsort(ideal[0] - least, kind="stable")
            least[order[least[order] > 0][:surplus]] -= 1
        while (lack := total - most.sum()) > 0:
            most[np.argsort(most - ideal[1], kind="stable")[:lack]] += 1
        return Sizes(least, most)


def _sample_rows(k: int) -> int:
    return max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_CLUSTER * k)


def _border_rows(k: int) -> int:
    return max(_SAMPLE_ROWS // k, _FEWEST_BORDER_ROWS)


def balance_memory(k: int, n_rows: int, load: Workload) -> MemoryEstimate:
    size, wide = min(_sample_rows(k), n_rows), load._replace(itemsize=8)
    border = min(k * (_border_rows(k) + _LISTS * _ROWS_PER_LIST), n_rows) * (size < n_rows)
    estimate = draw_memory(size + border * load.threads, wide, is_capped=True)
    return estimate.plus(_SOLVER_BYTES * max(size, border))


class _LiftedUpdater(MeanUpdater):
    relocates = False  # A lower bound fills an empty cluster, and without one it may stay so.


@dataclass(frozen=True, eq=False)
class Balancer:
    view: Points
    metric: Metric
    bounds: Bounds
    k: int
    seed: int
    is_strict: bool  #: Whether the caller gave the bounds, so that missing them is an error.
    is_on_sample: bool = False  #: Whether the view holds another balancer's `_rows`.

    @functools.cached_property
    def _sample(self) -> Array:
        """The sampled rows, padded."""
        wanted = Draw.uniform(self.view, _sample_rows(self.k), derive(self.seed, "balance"))
        return padded(draw(self.view, wanted).rows)

    @functools.cached_property
    def _rows(self) -> Array:
        """The sample, in which a group of equal rows is cut down to the size of one cluster."""
        rows, stride = self._sample, profile(self.view).n_rows / len(self._sample)
        direction = uniforms(self.seed, np.arange(rows.shape[1]))[None]
        marks = self.view.backend.costs(rows, direction)[:, 0]
        values, counts = np.unique(marks, return_counts=True)
        same = rows[marks == values[counts.argmax()]]
        count = np.count_nonzero((same == same[0]).all(axis=1))
        # Five standard deviations of the sample's count.
        surely = count if stride == 1 else (count - 5 * math.sqrt(count)) * stride
        if surely <= self.bounds.most or self.is_on_sample:
            return rows
        if self.is_strict:
            raise self._cannot_part(f"about {round(count * stride):,} rows are equal")
        if len(counts) < self.k:
            raise self._cannot_part(
                f"{len(rows):,} sampled rows have {len(counts):,} distinct values"
            )
        # The largest groups take one cluster each, and the other clusters share the rest.
        largest = np.sort(counts)[::-1][: self.k]
        size = ((len(rows) - largest.cumsum() + largest) // np.arange(self.k, 0, -1)).min()
        order = np.argsort(marks, kind="stable")
        return rows[np.sort(order[ranks_within(marks[order]) < size])]

    @property
    def _has_oversized_group(self) -> bool:
        return len(self._rows) < len(self._sample)

    @property
    def _stride(self) -> float:
        return profile(self.view).n_rows / len(self._rows)

    def begin(self, centres: Array) -> SolverState:
        assigner = Offsets(centres, self.metric, {"prices": np.zeros(self.k + 1)})
        for rows in (self._rows[: ceil_div(len(self._rows), _FIRST_SHARE)], self._rows):
            assigner = price(assigner, rows, self._sizes_for(rows), self.view.backend).assigner
        solver_state = SolverState(centres, centres, structure=assigner.structure)
        if self._stride > 1:
            rows, cache = self._rows[:, :-1], self.view.executor.memory.cache
            with sample_view(rows, np.ones(1), self.k, self.view.backend, cache) as view:
                bounds = self._bounds_for(len(rows))
                on_sample = replace(self, view=view, bounds=bounds, is_on_sample=True)
                *_, last = on_sample.descend(solver_state, _SAMPLE_ITERATIONS, 0, 0)
            solver_state = SolverState(last.centres, last.centres, structure=last.structure)
        return solver_state

    def _bounds_for(self, n_rows: int) -> Bounds:
        whole = profile(self.view).n_rows
        return Bounds(
            self.bounds.least * n_rows // whole, ceil_div(self.bounds.most * n_rows, whole)
        )

    def _sizes_for(self, rows: Array) -> Sizes:
        return Sizes(*(np.full(self.k, bound) for bound in self._bounds_for(len(rows))))

    def _cannot_part(self, cause: str) -> DataError:
        remedy = "Widen size_min and size_max" if self.is_strict else "Ask for fewer clusters"
        return DataError(
            f"No {self.k:,} clusters of {self.view.source.name} were found with "
            f"{self.bounds.least:,} to {self.bounds.most:,} rows each: {cause}, and equal rows "
            f"cannot be parted. {remedy}, or remove the duplicates."
        )

    def descend(
        self, solver_state: SolverState, max_iter: int, least_shift: float, tol: float
    ) -> Iterator[SolverState]:
        updater = _LiftedUpdater(self.view.through(Padding()), self.metric)
        while not solver_state.finished:
            before = Offsets(solver_state.centres, self.metric, solver_state.structure)
            means, inertia = updater.update(before.lifted.centres)
            moved = before.with_centres(np.ascontiguousarray(means[:, :-1]))
            targets = self._targets(before, updater.sizes, self._rows, self._stride)
            assigner = price(moved, self._rows, targets, self.view.backend).assigner
            shift = float(np.square(assigner.centres - solver_state.centres).sum())
            finished = shift <= least_shift or solver_state.iteration + 1 >= max_iter
            if (
                self._stride > 1 and solver_state.history
            ):  # The sample's noise never lets centres rest.
                finished |= abs(solver_state.history[-1].inertia - inertia) <= tol * inertia
            solver_state = solver_state.advance(assigner.centres, inertia, shift, finished)
            solver_state = replace(solver_state, structure=assigner.structure)
            yield solver_state

    def _targets(self, counted: Offsets, sizes: Array, rows: Array, stride: float) -> Sizes:
        """For some of the rows. `sizes` are those of all the rows under `counted`."""
        if self._has_oversized_group:  # The bounds cannot hold, so exact sizes correct nothing.
            return self._sizes_for(rows)
        search = self.view.backend.search(counted.lifted.centres, n_rows=len(rows))
        sampled = np.bincount(search.nearest(rows), minlength=self.k)
        return self.bounds.for_sample(sampled, sizes, stride)

    def conclude(self, solver_state: SolverState) -> tuple[SolverState, Outcome]:
        """With offsets that meet the bounds or, unless those are strict, come nearest to them."""
        start = Offsets(solver_state.centres, self.metric, solver_state.structure)
        found = None if self._has_oversized_group else self._within_bounds(start)
        assigner, outcome = found or self._most_even(start)
        return replace(
            solver_state, centres=assigner.centres, structure=assigner.structure
        ), outcome

    def _within_bounds(self, assigner: Offsets) -> tuple[Offsets, Outcome] | None:
        n_failures, excesses = 0, []
        for attempt in range(_MOST_ATTEMPTS):
            outcome = outcome_of(self.view, assigner)
            if not (excess := self.bounds.excess(outcome.sizes)):
                return assigner, outcome
            excesses.append(excess)
            if not self.is_strict and attempt - np.argmin(excesses) == _MOST_IDLE_ATTEMPTS:
                break
            rows, stride, seed = self._rows, 1, derive(self.seed, "border", attempt)
            if self._stride > 1:
                stride = ceil_div(_BORDER_COVER * excess, _border_rows(self.k))
                rows = self.view.run(_BorderRows(assigner, stride, seed))
            targets = self._targets(assigner, outcome.sizes, rows, stride)
            assigner, has_ties = price(assigner, rows, targets, self.view.backend)
            # With a stride, the targets are too rough for one group to matter.
            if has_ties and stride == 1:
                whole = self._without_ties(assigner, rows, targets, seed)
                assigner, n_failures = whole or assigner, n_failures + (whole is None)
            if n_failures == _MOST_FAILURES:
                break
        return None

    def _most_even(self, start: Offsets) -> tuple[Offsets, Outcome]:
        assigner = most_even(self.view, start, self.bounds.errors, derive(self.seed, "even"))
        outcome = outcome_of(self.view, assigner)
        if self.bounds.excess(outcome.sizes):
            squares = self.view.backend.costs(self._rows, np.median(self._rows, axis=0)[None])
            if 0 < _LARGEST_OFFSET * np.median(np.unique(squares)) < np.ptp(start.prices[:-1]):
                raise DataError(
                    f"{self.view.source.name} has an outlier so far from the other rows that "
                    "float64 cannot balance the cluster that holds it. Remove the outlier, or "
                    "take the logarithm of its column with `log`."
                )
            if self.is_strict:
                raise self._cannot_part(
                    f"the most even sizes were {outcome.sizes.min():,} to {outcome.sizes.max():,}"
                )
        return assigner, outcome

    def _without_ties(self, tied: Offsets, rows: Array, sizes: Sizes, seed: int) -> Offsets | None:
        """If `rows` are all the rows, each search starts from the last one's means."""
        backend, best, least = self.view.backend, None, math.inf
        spread = np.sqrt(backend.describe(self._rows, UNWEIGHTED)[0].variance[:-1])
        sample = Sample.of(frozen(rows[:, :-1]), np.ones(len(rows)))
        for search in range(_MOST_SEARCHES):
            centres, own_seed = tied.centres, derive(seed, "whole", search)
            draws = uniforms(own_seed, np.arange(centres.size)).reshape(centres.shape)
            jostled = self.metric.project(centres + _JOSTLE * spread * (2 * draws - 1), centres)
            found = with_groups_whole(tied.with_centres(jostled), rows, sizes, own_seed, backend)
            if found is None:
                break
            if self._stride > 1:
                return found
            labels = found.labels(sample.rows, backend)
            if (inertia := float(backend.total(found.costs(sample.rows, labels, backend)))) < least:
                best, least = found, inertia
            means = self.metric.project(sample.means(labels, centres, backend), centres)
            tied = price(found.with_centres(means), rows, sizes, backend).assigner
        return best


class _BorderRows(LowestByGroup[Array]):
    """Of one row in `stride`, those that would be the first to change cluster. They come padded."""

    keeps_rows = True

    def __init__(self, assigner: Offsets, stride: int, seed: int) -> None:
        self.assigner = assigner
        self.stride = stride
        self.seed = seed
        k = assigner.n_clusters
        self.quotas = np.tile([_border_rows(k)] + [_ROWS_PER_LIST] * _LISTS, k)
        self._list_of = 1 + (uniforms(seed, np.arange(k)).argsort().argsort() % _LISTS)

    def entries(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array, Array]:
        backend = workspace.backend
        count = min(_NEXT_CLUSTERS + 1, self.assigner.n_clusters)
        places = np.flatnonzero(backend.uniforms(self.seed, chunk.indices) * self.stride < 1)
        search = self.assigner.lifted.search(backend)
        nearest, costs = search.nearest_few(padded(chunk.rows[places]), count)
        lists = np.column_stack([np.zeros(len(places), int), self._list_of[nearest[:, 1:]]])
        margins = np.column_stack([costs[:, 1], costs[:, 1:]]) - costs[:, :1]
        groups = nearest[:, :1] * (1 + _LISTS) + lists
        return places.repeat(count), groups.ravel(), margins.ravel()

    def finish(self, partial: Entries) -> Array:
        return padded(partial.rows[np.unique(partial.indices, return_index=True)[1]])
