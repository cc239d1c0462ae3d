"""The first pass over the rows: their count, moments and range.

Each column's share of gaps, which the steps that fill them in would hide.

Exact order statistics of columns, in few passes (after Floyd and Rivest, 1975).

A pass samples the values in a bracket, and the sample gives a far narrower bracket around each
rank. Once a bracket's values fit in memory, all are taken. So chance decides only how many passes
it takes: two, for up to some tens of millions of rows.
"""

import array
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import UNWEIGHTED, Array, working_dtype
from kmeans_dask.backends.reference.sums import Magnitudes, Moments, plan_splitters
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import Accumulator, ChunkReduction, Reduction, Workspace
from kmeans_dask.errors import DataError, EmptyInputError

#: Five sums of about ten limbs each, held twice while they merge.
_BYTES_PER_FEATURE = 800


class Profile(NamedTuple):
    plain: Moments
    weighted: Moments
    magnitudes: Magnitudes
    weight_magnitudes: Magnitudes | None  #: If there are weights.

    @property
    def n_rows(self) -> int:
        """Rows that were not skipped."""
        return int(self.plain.weight)


@dataclass(frozen=True)
class CollectStatistics(ChunkReduction[Profile, Profile]):
    name: str = field(compare=False)  #: Of the input.
    has_weights: bool
    reusable = True

    @classmethod
    def of(cls, view: Points) -> "CollectStatistics":
        return cls(view.source.name, "weights" in view.dataset.sources)

    def compute(self, chunk: Chunk, workspace: Workspace) -> Profile:
        plain, magnitudes = workspace.backend.describe(chunk.rows, UNWEIGHTED)
        if not self.has_weights:
            return Profile(plain, plain, magnitudes, None)
        weighted, _ = workspace.backend.describe(chunk.rows, chunk.weights)
        return Profile(plain, weighted, magnitudes, Magnitudes.of(chunk.weights[:, None]))

    def merge(self, a: Profile, b: Profile) -> Profile:
        plain, magnitudes = a.plain.plus(b.plain), a.magnitudes.plus(b.magnitudes)
        if a.weight_magnitudes is None or b.weight_magnitudes is None:
            return Profile(plain, plain, magnitudes, None)
        weight_magnitudes = a.weight_magnitudes.plus(b.weight_magnitudes)
        return Profile(plain, a.weighted.plus(b.weighted), magnitudes, weight_magnitudes)

    def finish(self, partial: Profile) -> Profile:
        if partial.n_rows == 0:
            raise EmptyInputError(f"Every row of {self.name} has a missing value: none is left.")
        if partial.weighted.weight == 0:
            raise DataError("Every weight is zero. At least one row needs a weight above zero.")
        return partial

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return MemoryEstimate(_BYTES_PER_FEATURE * load.n_features * load.threads)


def profile(view: Points) -> Profile:
    return view.run(CollectStatistics.of(view))


def splitters(view: Points, found: Profile | None = None) -> Array:
    """How to cut weight × value, and the weight, into limbs that add exactly.

    `found` is the view's profile, if the caller has it.
    """
    found = found or profile(view)
    dtype = np.dtype(np.float64) if view.transforms else view.source.dtype
    return splitters_for(found.magnitudes, found.weight_magnitudes, dtype, view.n_rows)


def splitters_for(
    values: Magnitudes, weights: Magnitudes | None, dtype: np.dtype[Any], n_rows: int
) -> Array:
    largest = np.append(values.largest, 1.0)
    smallest = np.minimum(np.append(values.smallest, 1.0), largest)
    if weights:
        largest, smallest = largest * weights.largest, smallest * weights.smallest
    digits = 24 if weights is None and working_dtype(dtype) == np.float32 else 53
    finest = np.frexp(smallest)[1] - digits
    if weights is None and dtype.kind != "f":
        finest[:] = 0
    return plan_splitters(np.frexp(largest)[1], finest, n_rows)


@dataclass(frozen=True)
class CountMissing(ChunkReduction[Array, Array]):
    """By column, and then the rows themselves."""

    reusable = True

    def compute(self, chunk: Chunk, workspace: Workspace) -> Array:
        return np.append(np.isnan(chunk.rows).sum(axis=0), len(chunk.rows))

    def merge(self, a: Array, b: Array) -> Array:
        return a + b

    def finish(self, partial: Array) -> Array:
        return partial

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return MemoryEstimate(16 * load.n_features * load.threads)


def missing_counters(points: Points) -> list[CountMissing]:
    """Return the reductions that `missing_counts` will run on the raw rows."""
    return [CountMissing()] if points.dataset.keep_gaps else []


def missing_counts(view: Points) -> Array | None:
    """None unless gaps are filled in."""
    return view.raw.run(CountMissing()) if view.dataset.keep_gaps else None


def missing_fractions(view: Points) -> Array | None:
    counts = missing_counts(view)
    return None if counts is None else counts[:-1] / counts[-1]


#: A bracket reaches so many standard deviations to each side. One in 15,000 misses its rank.
_REACH = 4
#: A smaller sample would hardly narrow its bracket, and a larger first one is slow to sort.
_FEWEST_VALUES, _MOST_FIRST_VALUES = 1024, 2**20
#: A value is held where it was found, in the merged result, and in a buffer with room to grow.
_BYTES_PER_VALUE = 20
#: Of the memory that a pass may have. The rest is for those that share its read, and the caches.
_MEMORY_SHARE = 1 / 2
#: More would only be slow to gather: 256 MB of values.
_MOST_VALUES = 2**25

#: A column, and a place from 0 among its values that are not NaN.
Rank = tuple[int, int]


class _Bracket(NamedTuple):
    column: int
    low: float
    high: float
    expected: float  #: Values strictly between the two.


class _Contents(NamedTuple):
    counts: Array  #: Values below a bracket, at its low end, inside, at its high end and above.
    values: Array  #: Some or all of those inside.


#: What a pass found in each of its brackets.
Survey = list[tuple[_Bracket, _Contents]]


@dataclass(frozen=True, eq=False)
class _Narrowing(Reduction[list[_Contents], Survey]):
    brackets: list[_Bracket]  #: By column.
    chance: float
    seed: int

    def chance_in(self, bracket: _Bracket) -> float:
        return max(self.chance, _FEWEST_VALUES / max(bracket.expected, 1))

    def start(self, workspace: Workspace) -> Accumulator[list[_Contents]]:
        return _Collector(self, workspace)

    def merge(self, a: list[_Contents], b: list[_Contents]) -> list[_Contents]:
        return [
            _Contents(ours.counts + theirs.counts, np.concatenate([ours.values, theirs.values]))
            for ours, theirs in zip(a, b, strict=True)
        ]

    def finish(self, partial: list[_Contents]) -> Survey:
        ordered = (contents._replace(values=np.sort(contents.values)) for contents in partial)
        return list(zip(self.brackets, ordered, strict=True))

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        n_values = sum(b.expected * min(1, self.chance_in(b)) for b in self.brackets)
        return MemoryEstimate(
            int(_BYTES_PER_VALUE * n_values), "Finding medians", "use fewer columns"
        )


class _Collector(Accumulator[list[_Contents]]):
    def __init__(self, reduction: _Narrowing, workspace: Workspace) -> None:
        self._reduction = reduction
        self._backend = workspace.backend
        self._counts = np.zeros((len(reduction.brackets), 5), np.int64)
        self._values = [array.array("d") for _ in reduction.brackets]

    def add(self, chunk: Chunk) -> None:
        draws = self._backend.uniforms(self._reduction.seed, chunk.indices)
        brackets = enumerate(self._reduction.brackets)
        for column, own in itertools.groupby(brackets, lambda pair: pair[1].column):
            values = chunk.rows[:, column].astype(np.float64)
            n_present = len(values) - np.count_nonzero(np.isnan(values))
            for i, bracket in own:
                from_low = values >= bracket.low
                rows = np.flatnonzero(from_low & (values <= bracket.high))
                within, n_from_low = values[rows], np.count_nonzero(from_low)
                inside = (bracket.low < within) & (within < bracket.high)
                at_low = np.count_nonzero(within == bracket.low)
                n_inside = np.count_nonzero(inside)
                at_high, above = len(rows) - at_low - n_inside, n_from_low - len(rows)
                self._counts[i] += n_present - n_from_low, at_low, n_inside, at_high, above
                taken = inside & (draws[rows] < self._reduction.chance_in(bracket))
                self._values[i].frombytes(within[taken].tobytes())

    def result(self) -> list[_Contents]:
        pairs = zip(self._counts, self._values, strict=True)
        return [_Contents(counts, np.array(values)) for counts, values in pairs]


def first_survey(view: Points, columns: Iterable[int]) -> Reduction[list[_Contents], Survey]:
    """It needs no ranks yet, so it can share the read that counts the values."""
    brackets = [_Bracket(column, -math.inf, math.inf, view.n_rows) for column in sorted(columns)]
    per_column = min(_room(view) / max(len(brackets), 1), _MOST_FIRST_VALUES)
    return _Narrowing(brackets, per_column / view.n_rows, seed=0)


def order_statistics(view: Points, ranks: Iterable[Rank], first: Survey) -> dict[Rank, float]:
    surveyed = {bracket.column: (bracket, contents) for bracket, contents in first}
    found = {rank: _sought(rank[1], *surveyed[rank[0]]) for rank in ranks}
    for seed in itertools.count(1):
        pending = {rank: own for rank, own in found.items() if isinstance(own, _Bracket)}
        if not pending:
            break
        groups = list(_joined(pending))
        brackets = [bracket for bracket, _ in groups]
        chance = _room(view) / (sum(bracket.expected for bracket in brackets) + 1)
        survey = view.run(_Narrowing(brackets, chance, seed))
        for (_, members), entry in zip(groups, survey, strict=True):
            found |= {rank: _sought(rank[1], *entry) for rank in members}
    # Whether a zero is negative could depend on the order of the rows.
    return {rank: value + 0.0 for rank, value in found.items() if not isinstance(value, _Bracket)}


def _room(view: Points) -> float:
    """In values."""
    return min(_MEMORY_SHARE * view.executor.memory.spare / _BYTES_PER_VALUE, _MOST_VALUES)


def _sought(place: int, bracket: _Bracket, contents: _Contents) -> float | _Bracket:
    """The value at that place, or where to look next."""
    column, low, high, _ = bracket
    below, at_low, inside, at_high, above = map(int, contents.counts)
    place -= below + at_low
    if place < -at_low:
        return _Bracket(column, -math.inf, low, below)
    if place >= inside + at_high:
        return _Bracket(column, high, math.inf, above)
    if not 0 <= place < inside:
        return low if place < 0 else high
    if (size := len(contents.values)) == inside:
        return float(contents.values[place])
    share = (place + 0.5) / inside
    reach = _REACH * (math.sqrt(size * share * (1 - share)) + 1)
    first, last = math.floor(share * size - reach), math.ceil(share * size + reach)
    low = float(contents.values[first]) if first >= 0 else low
    high = float(contents.values[last]) if last < size else high
    return _Bracket(column, low, high, min(inside, inside * (last - first) / max(size, 1)))


def _joined(pending: dict[Rank, _Bracket]) -> Iterator[tuple[_Bracket, list[Rank]]]:
    """Neighbouring ranks, such as the two that a median lies between, share a bracket."""
    runs = itertools.groupby(enumerate(sorted(pending)), _run_of)
    for (column, _), run in runs:
        ranks = [rank for _, rank in run]
        _, lows, highs, expected = zip(*(pending[rank] for rank in ranks), strict=True)
        yield _Bracket(column, min(lows), max(highs), max(expected)), ranks


def _run_of(numbered: tuple[int, Rank]) -> tuple[int, int]:
    """Equal for ranks of one column that follow one another without a gap."""
    number, (column, place) = numbered
    return column, place - number
