"""Reductions that pick rows in one scan. A pick depends on the seed and the rows, never on chunks.

Each gives every row a key and keeps the rows with the lowest keys. `LowestRows` does so over the
whole input, for random samples (`Draw`) and for `FarthestRows`. `LowestByGroup` does so within each
of many groups. `sample_sizes.py` says how large the samples are.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, derive, uniforms
from kmeans_dask.backends.reference.distances import SLACK
from kmeans_dask.backends.reference.rows import all_in_row, take, take_from_all
from kmeans_dask.engine.chunks import Chunk, Transforms, apply_transforms
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import Accumulator, Reduction, Result, Workspace
from kmeans_dask.io.dataset import Dataset
from kmeans_dask.model.assigners import Assigner, Costs, Labels, NearestCentre
from kmeans_dask.solvers.sample_sizes import input_rows, score_rows
from kmeans_dask.solvers.statistics import column_statistics

#: Candidates are sorted and cut only at this many times the wanted number, so that is done seldom.
_SURPLUS = 1.5
#: Bounds on the scores reject enough rows to save time if at most this fraction of them is drawn.
_MOST_SCREENED = 1 / 16
#: A weighted mean of equal rows may miss them by this fraction of their squared length.
_ROUNDING = 2.0**-100
#: The bytes per row of `RowsByGroup`, over the ten or so arrays in which it is merged and sorted.
_BYTES_PER_ENTRY = 100


class Sample(NamedTuple):
    """Rows picked from the input, with their weights and their indices in the input.

    Each row has a key, the number by which it was picked: the lowest keys win. Rows are sorted by
    key, and then by index. So the first rows of a random sample are a random sample too.
    """

    keys: Array
    indices: Array
    rows: Array
    weights: Array

    @classmethod
    def of(cls, rows: Array, weights: Array) -> "Sample":
        """Return a sample that holds the given rows, in their order."""
        return cls(np.arange(len(rows)), np.arange(len(rows)), rows, weights)

    def take(self, which: Array | slice) -> "Sample":
        """Return the rows that a slice, a mask or an array of positions selects."""
        return Sample(*(take(values, which) for values in self))

    def means(self, labels: Array, fallback: Array, backend: Backend) -> Array:
        """Return each cluster's weighted mean, or its row of `fallback` if it has no rows here."""
        weights = np.bincount(labels, self.weights, len(fallback))[:, None]
        sums = backend.sample_sums(self.rows, self.weights, labels, len(fallback))
        return np.divide(sums, weights, out=fallback.astype(float), where=weights > 0)

    def after_transforms(self, transforms: Transforms, backend: Backend) -> tuple[Array, "Sample"]:
        """Return a mask of the rows that are finite after the transforms, and a sample of them.

        The returned sample holds the transformed values.
        """
        mapped = self._replace(rows=apply_transforms(transforms, self.rows, backend))
        usable = all_in_row(mapped.rows, np.isfinite)
        return usable, mapped if usable.all() else mapped.take(usable)


@dataclass(frozen=True, eq=False)
class RowScore:
    """A number for each row, which multiplies its probability of being drawn.

    It is the row's cost under a rough clustering, divided by `inertia`, plus the entry of
    `fractions` for the row's rough cluster.
    """

    rough: NearestCentre
    fractions: Array
    inertia: float = 1.0
    middle: int = 0  #: The rough centre that gives the upper bounds. A central one gives the best.

    def of_rows(self, rows: Array, backend: Backend) -> Array:
        """Return each row's score."""
        labels = self.rough.labels(rows, backend)
        return self.rough.costs(rows, labels, backend) / self.inertia + self.fractions[labels]

    def upper_bounds(self, rows: Array, backend: Backend) -> Array:
        """Return upper bounds on the scores, which are much quicker to compute."""
        middle = self.rough.with_centres(self.rough.centres[[self.middle]])
        costs = middle.costs(rows, np.zeros(len(rows), np.int32), backend)
        return costs * ((1 + SLACK) / self.inertia) + self.fractions.max() * (1 + SLACK)


def rows_bytes(n_rows: int, workload: Workload, is_scored: bool = False) -> int:
    """Return the bytes of the values in a sample of `n_rows`.

    `is_scored` says that a `RowScore` sets the rows' chances. Such a score, or weights, may favour
    the rows that store the most values, so the result then assumes those.
    """
    if workload.row_sizes and (is_scored or workload.has_weights):
        return workload.row_sizes.longest_rows(n_rows)
    return n_rows * workload.row_bytes


def sample_bytes(n_rows: int, workload: Workload, is_scored: bool = False) -> int:
    """Return the bytes of a `Sample`: its rows, and a key, an index and a weight for each.

    `is_scored` says that a `RowScore` sets the rows' chances, which may favour the largest rows.
    """
    return rows_bytes(n_rows, workload, is_scored) + n_rows * 3 * 8


def draw_memory(
    n_rows: int, workload: Workload, is_capped: bool, is_scored: bool = False
) -> MemoryEstimate:
    """Estimate the memory of picking a sample of `n_rows` rows in one scan.

    `is_capped` says that a limit on the rows' random keys is known before the scan, so that the
    threads together hold about one sample. Otherwise each thread holds one. `is_scored` says that a
    `RowScore` sets the rows' chances, which may favour the largest rows.
    """
    copies = 2.5 if is_capped else workload.threads * _SURPLUS + 1
    n_bytes = int(copies * sample_bytes(n_rows, workload, is_scored))
    purpose = f"A sample of {n_rows:,} rows of {workload.n_features:,} features"
    return MemoryEstimate(n_bytes, purpose, "ask for fewer clusters")


def all_count_once(dataset: Dataset) -> bool:
    """Return whether every row has the weight 1: there are no weights, and no row is skipped."""
    return not dataset.may_skip_rows and "weights" not in dataset.sources


def _lowest(samples: list[Sample], count: int) -> tuple[Array, Array, Array]:
    """Return the `count` lowest keys, and their rows' indices in the input and in the samples."""
    keys = np.concatenate([sample.keys for sample in samples])
    indices = np.concatenate([sample.indices for sample in samples])
    order = keys.argsort()  # Without ties, this far quicker sort gives the right order.
    order = (order if np.diff(keys[order]).all() else np.lexsort((indices, keys)))[:count]
    return keys[order], indices[order], order


def _thin_out(samples: list[Sample], count: int) -> float:
    """Keep the `count` rows with the lowest keys, in place. Return the highest key left."""
    key, index, _ = (values[-1] for values in _lowest(samples, count))
    for position, sample in enumerate(samples):  # One at a time, to bound the memory.
        stays = (sample.keys < key) | ((sample.keys == key) & (sample.indices <= index))
        samples[position] = sample if stays.all() else sample.take(stays)
    samples[:] = [sample for sample in samples if len(sample.keys)]
    return float(key)


class LowestRows(Reduction[list[Sample], Sample]):
    """A reduction that picks the `count` rows with the lowest keys, among keys below `cap`.

    Its partial result lists samples of candidate rows, which are joined only at the end.
    """

    count: int
    cap: float = math.inf

    @abstractmethod
    def keys(self, chunk: Chunk, workspace: Workspace) -> Array:
        """Return a number for each row of the chunk. The rows with the lowest are picked."""

    def start(self, workspace: Workspace) -> Accumulator[list[Sample]]:
        """Return an accumulator that lowers its cap on the keys as it finds better rows."""
        samples: list[Sample] = []
        count, cap, n_kept = self.count, self.cap, 0

        def add(chunk: Chunk) -> None:
            nonlocal cap, n_kept
            keys = self.keys(chunk, workspace)
            positions = np.flatnonzero(keys < cap)
            if len(positions) > count:
                passed = keys[positions]
                positions = positions[passed <= np.partition(passed, count - 1)[count - 1]]
            chosen = chunk.select(positions)
            weights = chosen.weighted(np.ones(len(positions)))
            if len(positions) or not samples:  # Even an empty sample gives the rows' width.
                samples.append(Sample(keys[positions], chosen.indices, chosen.rows, weights))
            n_kept += len(positions)
            if n_kept > _SURPLUS * count:
                cap, n_kept = np.nextafter(_thin_out(samples, count), np.inf), count

        return Accumulator(add, lambda: samples)

    def merge(self, a: list[Sample], b: list[Sample]) -> list[Sample]:
        both = a + b
        if sum(len(sample.keys) for sample in both) > _SURPLUS * self.count:
            _thin_out(both, self.count)
        return both

    def finish(self, partial: list[Sample]) -> Sample:
        keys, indices, order = _lowest(partial, self.count)
        rows = take_from_all([sample.rows for sample in partial], order)
        weights = np.concatenate([sample.weights for sample in partial])[order]
        return Sample(keys, indices, rows, weights)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return draw_memory(self.count, workload, self.cap < math.inf)


@dataclass(frozen=True)
class Draw(LowestRows):
    """A reduction that draws up to `size` distinct rows, in proportion to weight × score.

    This is priority sampling (Duffield, Lund and Thorup, 2007). A row's key is a uniform number
    over its weight × score. With τ the first key left out, a row was picked with probability
    min(1, weight × score × τ), and its weight is divided by that, so weighted sums are unbiased.
    """

    size: int
    seed: int
    score: RowScore | None = None
    #: A lower bound on the total of weight × score. With it, a task drops most rows at once.
    least_total: float = 0.0
    reusable: bool = field(default=False, compare=False)
    #: If True, the result has one more row and the rows' own weights. Pass it to `first`.
    is_nested: bool = False
    takes_all: bool = field(default=False, compare=False)  #: Whether no more rows exist.

    @classmethod
    def uniform(cls, points: Points, size: int, seed: int, reusable: bool = False) -> "Draw":
        """Return a draw of up to `size` rows, with chances in proportion to their weights alone.

        If `reusable`, the result is remembered, so running an equal draw again takes no scan.
        """
        least_total = points.n_rows if all_count_once(points.dataset) else 0
        size = min(size, points.n_rows)
        return cls(size, seed, None, least_total, reusable, takes_all=size == points.n_rows)

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.size + 1

    @property
    def cap(self) -> float:  # type: ignore[override]
        # The number of keys below the cap is about Poisson. Eight standard deviations are spare.
        ample = self.count + 8 * math.sqrt(self.count) + 16
        return ample / self.least_total if self.least_total else math.inf

    def keys(self, chunk: Chunk, workspace: Workspace) -> Array:
        backend = workspace.backend
        keys = backend.uniforms(self.seed, chunk.indices)
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            if self.score is None:
                return keys / chunk.weights if len(chunk.weights) else keys
            if self.cap > _MOST_SCREENED * chunk.source.n_rows:
                return keys / chunk.weighted(self.score.of_rows(chunk.rows, backend))
            # Most rows cannot get below the cap, whatever their score is.
            bounds = chunk.weighted(self.score.upper_bounds(chunk.rows, backend))
            hopeful, found = np.flatnonzero(keys <= self.cap * bounds), np.full(len(keys), np.inf)
            if len(hopeful):
                some = chunk.select(hopeful)
                scores = some.weighted(self.score.of_rows(some.rows, backend))
                found[hopeful] = keys[hopeful] / scores
            return found

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        is_capped = self.takes_all or self.cap < math.inf
        return draw_memory(self.count, workload, is_capped, is_scored=self.score is not None)

    def finish(self, partial: list[Sample]) -> Sample:
        lowest = super().finish(partial)
        return lowest if self.is_nested else self.first(self.size, lowest)

    def first(self, size: int, lowest: Sample) -> Sample:
        """Return the sample that this draw would give if it had only `size` rows.

        `lowest` is this draw's result with the rows' own weights, as `is_nested` gives it. The
        returned weights are divided by each row's probability of being picked.
        """
        threshold = lowest.keys[size] if len(lowest.keys) > size else self.cap
        sample = lowest.take(slice(size))
        probabilities = self.probabilities(sample.indices, sample.keys, threshold)
        return sample._replace(weights=sample.weights / probabilities)

    def probabilities(self, indices: Array, keys: Array, threshold: float) -> Array:
        """Return the chance that each of these rows had of getting a key below `threshold`."""
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            return np.fmin(1, uniforms(self.seed, indices) / keys * threshold)


def draw(points: Points, reduction: Draw) -> Sample:
    """Run a draw and return its sample. Raise if every row is skipped or has the weight zero."""
    sample = points.run(reduction)
    if not len(sample.rows):
        column_statistics(points)  # This raises the error that says why no row could be drawn.
    return sample


def uniform_sample(points: Points, size: int, seed: int) -> Sample:
    """Draw up to `size` rows, with chances in proportion to their weights alone."""
    return draw(points, Draw.uniform(points, size, seed))


def sample_seed(seed: int) -> int:
    """Return the seed of the samples for scores, given the user's seed."""
    return derive(seed, "scores")


def score_draw(raw: Points, k: int, seed: int) -> Draw:
    """Return the reduction that draws the uniform sample on which k clusters are scored."""
    return Draw.uniform(raw, score_rows(k, raw.n_features), sample_seed(seed), reusable=True)


def input_draw(raw: Points, k: int, seed: int) -> Draw:
    """Return the reduction that draws the sample for a kernel model's scores without the kernel.

    It has `input_rows` rows, of which the first are those of `score_draw`.
    """
    return Draw.uniform(raw, input_rows(k, raw.n_features), sample_seed(seed), reusable=True)


def evaluation_draws(raw: Points, k: int, seed: int, has_kernel: bool) -> list[Draw]:
    """Return the reductions that scoring a model will run on the raw rows."""
    return [score_draw(raw, k, seed), *([input_draw(raw, k, seed)] if has_kernel else [])]


@dataclass(frozen=True, eq=False)
class FarthestRows(LowestRows):
    """A reduction that picks up to `count` rows that are farthest from their centres.

    Empty clusters move to these rows. A row that lies on its centre, or has no weight, is left out.
    """

    assigner: Assigner
    count: int

    def keys(self, chunk: Chunk, workspace: Workspace) -> Array:
        centres = self.assigner.centres
        labels = Labels(self.assigner).of(chunk, workspace)
        lengths = np.square(centres).sum(axis=1)[labels]
        apart = workspace.backend.own_costs(chunk.rows, centres, labels) > _ROUNDING * lengths
        return np.where(chunk.weighted(apart), -Costs(self.assigner).of(chunk, workspace), np.inf)


def ranks_within(groups: Array) -> Array:
    """Return each entry's position within its own group, from 0. `groups` must be sorted."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def positions_by_label(labels: Array, k: int = 0) -> list[Array]:
    """Return the ascending positions of each label, from 0 to the highest or at least to k - 1."""
    return np.split(labels.argsort(kind="stable"), np.bincount(labels, minlength=k).cumsum()[:-1])


class RowsByGroup(NamedTuple):
    """Rows that `LowestByGroup` picked, ordered by group, then key, then index in the input."""

    groups: Array
    keys: Array
    indices: Array
    rows: Array  #: They have no columns unless the reduction sets `keeps_rows`.


class LowestByGroup(Reduction[RowsByGroup, Result]):
    """A reduction that picks the rows with the lowest keys in each of many groups."""

    quotas: Array  #: The number of rows to pick in each group.
    keeps_rows = False  #: Whether the rows' values are returned, and not only their indices.

    @abstractmethod
    def entries(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array, Array]:
        """Return the chunk's candidates as three arrays: row positions, groups and keys.

        Each group keeps its candidates with the lowest keys. A row may be listed for several
        groups.
        """

    def start(self, workspace: Workspace) -> Accumulator[RowsByGroup]:
        """Return an accumulator that sorts only when enough new entries have arrived."""
        found: list[RowsByGroup] = []
        n_unsorted, total_quota = 0, int(self.quotas.sum())
        caps = np.where(self.quotas > 0, np.inf, -np.inf)  # The highest keys that can be picked.

        def add(chunk: Chunk) -> None:
            nonlocal found, n_unsorted
            positions, groups, keys = self.entries(chunk, workspace)
            kept = np.flatnonzero(keys <= caps[groups])
            positions = positions[kept]
            rows = chunk.rows[positions] if self.keeps_rows else np.empty((len(kept), 0))
            found.append(RowsByGroup(groups[kept], keys[kept], chunk.indices_at(positions), rows))
            n_unsorted += len(kept)
            if n_unsorted > total_quota:
                found, n_unsorted = [best := self.lowest_of(found)], 0
                last = ranks_within(best.groups) == self.quotas[best.groups] - 1
                caps[best.groups[last]] = best.keys[last]

        return Accumulator(add, lambda: self.lowest_of(found))

    def merge(self, a: RowsByGroup, b: RowsByGroup) -> RowsByGroup:
        return self.lowest_of([a, b])

    def lowest_of(self, found: list[RowsByGroup]) -> RowsByGroup:
        """Join the lists of picked rows, and keep the `quotas[g]` lowest keys of each group g."""
        every = RowsByGroup(*map(np.concatenate, zip(*found, strict=True)))
        order = np.lexsort((every.indices, every.keys, every.groups))
        groups = every.groups[order]
        kept = order[ranks_within(groups) < self.quotas[groups]]
        return RowsByGroup(*(values[kept] for values in every))

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        row_bytes = workload.n_features * workload.itemsize * self.keeps_rows
        entry_bytes = _BYTES_PER_ENTRY + 4 * row_bytes
        return MemoryEstimate(workload.threads * int(self.quotas.sum()) * entry_bytes)
