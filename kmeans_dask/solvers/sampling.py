"""Picking rows in one pass. Every pick depends on the seed and the rows, never on the chunks.

A pass that keeps the rows with the lowest keys in each of many groups.

Where the centre of an empty cluster goes.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, derive, uniforms
from kmeans_dask.backends.reference.sparse import all_in_row, take_from_all
from kmeans_dask.engine.chunks import Chunk, Transforms, apply_transforms
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import Accumulator, Reduction, Workspace
from kmeans_dask.io.dataset import Dataset
from kmeans_dask.model.assigners import Assigner, Costs, Labels
from kmeans_dask.solvers.statistics import profile

#: A positive number for each row, by which its chance is multiplied.
Score = Callable[[Array, Backend], Array]
#: Rows pile up to this many times the wanted number before the best are sorted out.
_SURPLUS = 1.5


class Sample(NamedTuple):
    """Rows in the order of their keys, and of their indices on a tie."""

    keys: Array
    indices: Array
    rows: Array
    weights: Array

    @classmethod
    def of(cls, rows: Array, weights: Array) -> "Sample":
        return cls(np.arange(len(rows)), np.arange(len(rows)), rows, weights)

    def take(self, which: Array | slice) -> "Sample":
        return Sample(*(values[which] for values in self))

    def means(self, labels: Array, fallback: Array, backend: Backend) -> Array:
        """Each cluster's mean, or its row of `fallback` if it has no rows here."""
        masses = np.bincount(labels, self.weights, len(fallback))[:, None]
        sums = backend.sample_sums(self.rows, self.weights, labels, len(fallback))
        return np.divide(sums, masses, out=fallback.astype(float), where=masses > 0)

    def images(self, transforms: Transforms, backend: Backend) -> tuple[Array, "Sample"]:
        """Which rows have an image under the steps, and the sample of those images."""
        mapped = self._replace(rows=apply_transforms(transforms, self.rows, backend))
        usable = all_in_row(mapped.rows, np.isfinite)
        return usable, mapped if usable.all() else mapped.take(usable)


class Picked(NamedTuple):
    sample: Sample
    n_rows: int  #: From how many.


class _Pile(NamedTuple):
    """Rows that may be among the lowest. They are copied into one sample only at the end."""

    pieces: list[Sample]
    n_rows: int

    @property
    def size(self) -> int:
        return sum(len(piece.keys) for piece in self.pieces)

    def thin_out(self, count: int) -> float:
        """Keep the `count` lowest, in place and piece by piece. Returns the highest key left."""
        keys = np.concatenate([piece.keys for piece in self.pieces])
        indices = np.concatenate([piece.indices for piece in self.pieces])
        last = np.lexsort((indices, keys))[count - 1]
        for place, piece in enumerate(self.pieces):
            is_tied = piece.keys == keys[last]
            stays = (piece.keys < keys[last]) | (is_tied & (piece.indices <= indices[last]))
            self.pieces[place] = piece if stays.all() else piece.take(stays)
        self.pieces[:] = [piece for piece in self.pieces if len(piece.keys)]
        return float(keys[last])


class LowestRows(Reduction[_Pile, Picked]):
    """The `count` rows with the lowest keys, or fewer if fewer have a key below `cap`."""

    count: int
    cap: float = math.inf

    @abstractmethod
    def keys(self, chunk: Chunk, workspace: Workspace) -> Array: ...

    def start(self, workspace: Workspace) -> Accumulator[_Pile]:
        return _Picker(self, workspace)

    def merge(self, a: _Pile, b: _Pile) -> _Pile:
        pile = _Pile(a.pieces + b.pieces, a.n_rows + b.n_rows)
        if pile.size > _SURPLUS * self.count:
            pile.thin_out(self.count)
        return pile

    def finish(self, partial: _Pile) -> Picked:
        return Picked(_lowest_of(self.count, partial.pieces), partial.n_rows)

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return draw_memory(self.count, load, self.cap < math.inf)


def rows_bytes(n_rows: int, load: Workload, is_scored: bool = False) -> int:
    """The bytes of a sample's rows. Scores and weights may favour the rows with the most values."""
    if load.row_sizes and (is_scored or load.has_weights):
        return load.row_sizes.longest_rows(n_rows)
    return n_rows * load.row_bytes


def sample_bytes(n_rows: int, load: Workload, is_scored: bool = False) -> int:
    return rows_bytes(n_rows, load, is_scored) + n_rows * 3 * 8


def draw_memory(
    n_rows: int, load: Workload, is_capped: bool, is_scored: bool = False
) -> MemoryEstimate:
    """Under a cap the threads find the rows between them. Without, each finds a whole sample."""
    copies = 3 if is_capped else load.threads * _SURPLUS + 1
    n_bytes = int(copies * sample_bytes(n_rows, load, is_scored))
    purpose = f"A sample of {n_rows:,} rows of {load.n_features:,} features"
    return MemoryEstimate(n_bytes, purpose, "ask for fewer clusters")


def all_count_once(dataset: Dataset) -> bool:
    return not dataset.may_skip_rows and "weights" not in dataset.sources


def _lowest_of(count: int, samples: list[Sample]) -> Sample:
    keys = np.concatenate([sample.keys for sample in samples])
    indices = np.concatenate([sample.indices for sample in samples])
    weights = np.concatenate([sample.weights for sample in samples])
    order = np.lexsort((indices, keys))[:count]
    rows = take_from_all([sample.rows for sample in samples], order)
    return Sample(keys[order], indices[order], rows, weights[order])


class _Picker(Accumulator[_Pile]):
    def __init__(self, reduction: LowestRows, workspace: Workspace) -> None:
        self._reduction = reduction
        self._workspace = workspace
        self._cap = reduction.cap
        self._pile = _Pile([], 0)
        self._size = 0

    def add(self, chunk: Chunk) -> None:
        count, keys = self._reduction.count, self._reduction.keys(chunk, self._workspace)
        places = np.flatnonzero(keys < self._cap)
        if len(places) > count:
            passed = keys[places]
            places = places[passed <= np.partition(passed, count - 1)[count - 1]]
        chosen = chunk.select(places)
        weights = chosen.weighted(np.ones(len(places)))
        if len(places) or not self._pile.pieces:  # The first says how wide the rows are.
            self._pile.pieces.append(Sample(keys[places], chosen.indices, chosen.rows, weights))
        self._pile = self._pile._replace(n_rows=self._pile.n_rows + len(keys))
        self._size += len(places)
        if self._size > _SURPLUS * count:
            self._cap = np.nextafter(self._pile.thin_out(count), np.inf)
            self._size = count

    def result(self) -> _Pile:
        return self._pile


@dataclass(frozen=True)
class Draw(LowestRows):
    """Up to `size` rows, with chances in proportion to weight × score, and no row twice.

    This is priority sampling (Duffield, Lund and Thorup, 2007). A row's key is a uniform number
    over its weight × score. With τ the first key left out, a row was picked with chance
    min(1, weight × score × τ), and its weight is divided by that, so weighted sums are unbiased.
    """

    size: int
    seed: int
    score: Score | None = None
    #: A lower bound on the total of weight × score. It lets a task drop hopeless rows unsent.
    least_total: float = 0.0
    reusable: bool = field(default=False, compare=False)
    #: Whether the result is left for `first`, with one row more and the rows' own weights.
    is_nested: bool = False

    @classmethod
    def uniform(cls, view: Points, size: int, seed: int, reusable: bool = False) -> "Draw":
        """With chances in proportion to the weights alone."""
        least_total = view.n_rows if all_count_once(view.dataset) else 0
        return cls(min(size, view.n_rows), seed, None, least_total, reusable)

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.size + 1

    @property
    def cap(self) -> float:  # type: ignore[override]
        # The number of keys below it is about Poisson: leave eight standard deviations to spare.
        ample = self.count + 8 * math.sqrt(self.count) + 16
        return ample / self.least_total if self.least_total else math.inf

    def keys(self, chunk: Chunk, workspace: Workspace) -> Array:
        keys = workspace.backend.uniforms(self.seed, chunk.indices)
        if self.score is None and not len(chunk.weights):
            return keys
        with np.errstate(divide="ignore", over="ignore"):
            if self.score is None:
                return keys / chunk.weights
            return keys / chunk.weighted(self.score(chunk.rows, workspace.backend))

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return draw_memory(self.count, load, self.cap < math.inf, is_scored=self.score is not None)

    def finish(self, partial: _Pile) -> Picked:
        lowest = super().finish(partial)
        return lowest if self.is_nested else Picked(self.first(self.size, lowest), lowest.n_rows)

    def first(self, size: int, lowest: Picked) -> Sample:
        """What a draw of this size or a smaller one gives."""
        keys = lowest.sample.keys
        threshold = keys[size] if len(keys) > size else self.cap
        sample = lowest.sample.take(slice(size))
        chances = np.minimum(1, uniforms(self.seed, sample.indices) / sample.keys * threshold)
        return sample._replace(weights=sample.weights / chances)


def draw(view: Points, reduction: Draw) -> Sample:
    sample = view.run(reduction).sample
    if not len(sample.rows):
        profile(view)  # It says why, if no row could be drawn at all.
    return sample


Result = TypeVar("Result")
#: An entry's numbers, in the ten or so arrays through which it is merged and sorted.
_BYTES_PER_ENTRY = 100


def ranks_within(groups: Array) -> Array:
    """Each entry's place in its own group, from 0. `groups` is sorted."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


class Entries(NamedTuple):
    groups: Array
    keys: Array
    indices: Array
    rows: Array  #: Without features, unless the pass keeps them.

    def take(self, which: Array) -> "Entries":
        return Entries(*(values[which] for values in self))


class LowestByGroup(Reduction[Entries, Result]):
    """Its partial result is ordered by group, then key, then the row's index."""

    quotas: Array  #: By group.
    keeps_rows = False

    @abstractmethod
    def entries(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array, Array]:
        """Places in the chunk, with a group and a key for each."""

    def start(self, workspace: Workspace) -> Accumulator[Entries]:
        return _Keeper(self, workspace)

    def merge(self, a: Entries, b: Entries) -> Entries:
        return self.lowest_of([a, b])

    def lowest_of(self, found: list[Entries]) -> Entries:
        every = Entries(*map(np.concatenate, zip(*found, strict=True)))
        order = np.lexsort((every.indices, every.keys, every.groups))
        groups = every.groups[order]
        return every.take(order[ranks_within(groups) < self.quotas[groups]])

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        row_bytes = 4 * load.n_features * load.itemsize * self.keeps_rows
        return MemoryEstimate(
            load.threads * int(self.quotas.sum()) * (_BYTES_PER_ENTRY + row_bytes)
        )


class _Keeper(Accumulator[Entries]):
    def __init__(self, reduction: LowestByGroup[Result], workspace: Workspace) -> None:
        self._reduction = reduction
        self._workspace = workspace
        self._found: list[Entries] = []
        self._n_unsorted = 0
        self._room = int(reduction.quotas.sum())
        #: What a key must not exceed, in each group that has its quota.
        self._worst = np.where(reduction.quotas > 0, np.inf, -np.inf)

    def add(self, chunk: Chunk) -> None:
        places, groups, keys = self._reduction.entries(chunk, self._workspace)
        near = np.flatnonzero(keys <= self._worst[groups])
        places = places[near]
        rows = chunk.rows[places] if self._reduction.keeps_rows else np.empty((len(near), 0))
        self._found.append(Entries(groups[near], keys[near], chunk.indices_at(places), rows))
        self._n_unsorted += len(near)
        if self._n_unsorted > self._room:
            self.result()

    def result(self) -> Entries:
        best = self._reduction.lowest_of(self._found)
        self._found, self._n_unsorted = [best], 0
        last = ranks_within(best.groups) == self._reduction.quotas[best.groups] - 1
        self._worst[best.groups[last]] = best.keys[last]
        return best


#: A weighted mean of equal rows may miss them by this fraction of their squared length.
_ROUNDING = 2.0**-100


@dataclass(frozen=True, eq=False)
class FarthestRows(LowestRows):
    """Up to `count` rows that are farthest from their centres, and do not lie on them."""

    assigner: Assigner
    count: int

    def keys(self, chunk: Chunk, workspace: Workspace) -> Array:
        centres = self.assigner.centres
        labels = Labels(self.assigner).of(chunk, workspace)
        lengths = np.square(centres).sum(axis=1)[labels]
        apart = workspace.backend.own_costs(chunk.rows, centres, labels) > _ROUNDING * lengths
        if len(chunk.weights):
            apart &= chunk.weights > 0
        return np.where(apart, -Costs(self.assigner).of(chunk, workspace), np.inf)


#: The mean silhouette of 4,096 rows is accurate to about 0.01, and its time grows with the square
#: of the rows. The sample for scores has 20 rows for each cluster, within these bounds.
_FEWEST_SCORE_ROWS, _MOST_SCORE_ROWS, _SCORE_ROWS_PER_CLUSTER = 4096, 20_000, 20
#: Wide rows get a smaller sample, which stays within 64 MB but still meets every cluster.
_MOST_SCORE_VALUES, _FEWEST_WIDE_ROWS = 2**23, 256
#: This many rows give a mean square to within 1%. Wide rows get fewer, to stay within 8 MB.
_MOST_INPUT_ROWS, _MOST_INPUT_VALUES = 2**16, 2**20


def score_rows(k: int, n_features: int) -> int:
    """Return the size of the sample for the silhouette, for matching clusters and for plots."""
    wanted = min(max(_FEWEST_SCORE_ROWS, _SCORE_ROWS_PER_CLUSTER * k), _MOST_SCORE_ROWS)
    return min(wanted, max(_MOST_SCORE_VALUES // n_features, _FEWEST_WIDE_ROWS, 2 * k))


def input_rows(k: int, n_features: int) -> int:
    """Return the size of the sample on which a kernel model is scored in the input's space."""
    return max(score_rows(k, n_features), min(_MOST_INPUT_ROWS, _MOST_INPUT_VALUES // n_features))


def sample_seed(seed: int) -> int:
    """Return the seed of the samples for scores, given the user's seed."""
    return derive(seed, "scores")


def score_draw(raw: Points, k: int, seed: int) -> Draw:
    """Return the reduction that draws the sample of `score_rows` rows."""
    return Draw.uniform(raw, score_rows(k, raw.n_features), sample_seed(seed), reusable=True)


def input_draw(raw: Points, k: int, seed: int) -> Draw:
    """Return the reduction that draws `input_rows` rows. The first are those of `score_draw`."""
    return Draw.uniform(raw, input_rows(k, raw.n_features), sample_seed(seed), reusable=True)


def evaluation_draws(raw: Points, k: int, seed: int, has_kernel: bool) -> list[Draw]:
    """Return the reductions that scoring a model will run on the raw rows."""
    return [score_draw(raw, k, seed), *([input_draw(raw, k, seed)] if has_kernel else [])]
