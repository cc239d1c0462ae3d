"""Column statistics: moments and ranges, counts of values, and exact order statistics.

Order statistics, such as medians, take few scans (after Floyd and Rivest, 1975). A bracket is an
interval of a column's values that should hold a wanted rank. A scan samples the values in a
bracket, and the sample gives a far narrower bracket around each rank. Once a bracket's values fit
in memory, all are taken. So chance decides only the number of scans: two, for up to some tens of
millions of rows.
"""

import array
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import UNWEIGHTED, Array, working_dtype
from kmeans_dask.backends.reference.sums import Magnitudes, Moments, plan_splitters
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import Accumulator, ChunkReduction, Reduction, Workspace
from kmeans_dask.errors import DataError, EmptyInputError

#: A feature has five exact sums of about ten limbs each, and a merge holds them twice.
_BYTES_PER_FEATURE = 800


class ColumnStatistics(NamedTuple):
    """The moments and the range of every column, over all the rows."""

    plain: Moments  #: With every row counted once, whatever its weight.
    weighted: Moments
    magnitudes: Magnitudes
    weight_magnitudes: Magnitudes | None  #: None if the rows have no weights.

    @property
    def n_rows(self) -> int:
        """The number of rows that were not skipped."""
        return int(self.plain.weight)


@dataclass(frozen=True)
class CollectStatistics(ChunkReduction[ColumnStatistics, ColumnStatistics]):
    """A reduction that computes `ColumnStatistics`, and raises if no row is usable."""

    name: str = field(compare=False)  #: The input's name, for error messages.
    has_weights: bool
    reusable = True

    @classmethod
    def of(cls, points: Points) -> "CollectStatistics":
        """Return the reduction for these points."""
        return cls(points.source.name, points.has_weights)

    def compute(self, chunk: Chunk, workspace: Workspace) -> ColumnStatistics:
        plain, magnitudes = workspace.backend.describe(chunk.rows, UNWEIGHTED)
        if not self.has_weights:
            return ColumnStatistics(plain, plain, magnitudes, None)
        weighted, _ = workspace.backend.describe(chunk.rows, chunk.weights)
        return ColumnStatistics(plain, weighted, magnitudes, Magnitudes.of(chunk.weights[:, None]))

    def merge(self, a: ColumnStatistics, b: ColumnStatistics) -> ColumnStatistics:
        plain, magnitudes = a.plain.plus(b.plain), a.magnitudes.plus(b.magnitudes)
        if a.weight_magnitudes is None or b.weight_magnitudes is None:
            return ColumnStatistics(plain, plain, magnitudes, None)
        weight_magnitudes = a.weight_magnitudes.plus(b.weight_magnitudes)
        return ColumnStatistics(plain, a.weighted.plus(b.weighted), magnitudes, weight_magnitudes)

    def finish(self, partial: ColumnStatistics) -> ColumnStatistics:
        if partial.n_rows == 0:
            raise EmptyInputError(f"Every row of {self.name} has a missing value: none is left.")
        if partial.weighted.weight == 0:
            raise DataError("Every weight is zero. At least one row needs a weight above zero.")
        return partial

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return MemoryEstimate(_BYTES_PER_FEATURE * workload.n_features * workload.threads)


def column_statistics(points: Points) -> ColumnStatistics:
    """Return the points' column statistics, scanning the rows unless the result is remembered."""
    return points.run(CollectStatistics.of(points))


def splitters(points: Points, found: ColumnStatistics | None = None) -> Array:
    """Return the constants that cut weight × value, and the weight, into limbs that add exactly.

    `found` holds the points' column statistics, if the caller has them already.
    """
    found = found or column_statistics(points)
    values, weights = found.magnitudes, found.weight_magnitudes
    dtype = np.dtype(np.float64) if points.transforms else points.source.dtype
    largest = np.append(values.largest, 1.0)
    smallest = np.minimum(np.append(values.smallest, 1.0), largest)
    if weights:
        largest, smallest = largest * weights.largest, smallest * weights.smallest
    digits = 24 if weights is None and working_dtype(dtype) == np.float32 else 53
    finest = np.frexp(smallest)[1] - digits
    if weights is None and dtype.kind != "f":
        finest[:] = 0
    return plan_splitters(np.frexp(largest)[1], finest, points.n_rows)


@dataclass(frozen=True)
class CountMissing(ChunkReduction[Array, Array]):
    """A reduction that counts each column's missing values. A last entry counts the rows."""

    reusable = True

    def compute(self, chunk: Chunk, workspace: Workspace) -> Array:
        return np.append(np.isnan(chunk.rows).sum(axis=0), len(chunk.rows))

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return MemoryEstimate(16 * workload.n_features * workload.threads)


def missing_counters(points: Points) -> list[CountMissing]:
    """Return the reductions that `missing_fractions` will run on the raw rows."""
    return [CountMissing()] if points.dataset.keep_gaps else []


def missing_fractions(points: Points) -> Array | None:
    """Return each raw column's fraction of missing values, or None unless values are imputed."""
    counts = points.raw.run(CountMissing()) if points.dataset.keep_gaps else None
    return None if counts is None else counts[:-1] / counts[-1]


def add_counts(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
    """Merge two tables of counts, and return the columns of the result, sorted by its keys.

    A table's columns are its keys, then the number of rows with each key, and then the index of the
    first such row.
    """
    *keys, counts, rows = map(np.concatenate, zip(a, b, strict=True))
    order = np.lexsort(keys[::-1])
    for column in (*keys, counts, rows):
        column[:] = column[order]
    del order
    is_first = np.ones(len(counts), bool)
    is_first[1:] = np.any([key[1:] != key[:-1] for key in keys], axis=0)
    starts = np.flatnonzero(is_first)
    counts, rows = np.add.reduceat(counts, starts), np.minimum.reduceat(rows, starts)
    return [*(key[starts] for key in keys), counts, rows]


#: A bracket extends this many standard deviations to each side. One in 15,000 misses its rank.
_REACH = 4
#: A smaller sample of values would hardly narrow a bracket. A larger first one is slow to sort.
_FEWEST_VALUES, _MOST_FIRST_VALUES = 1024, 2**20
#: A value is held where it was found, in the merged result, and in a buffer with room to grow.
_BYTES_PER_VALUE = 20
#: The fraction of the spare memory for sampled values. The rest is for other reductions and caches.
_MEMORY_FRACTION = 1 / 2
#: More than 256 MB of values would only be slow to gather.
_MOST_VALUES = 2**25

#: A column, and a position from 0 in the sorted order of its values that are not NaN.
Rank = tuple[int, int]


class _Bracket(NamedTuple):
    """An interval of a column's values that should hold a wanted rank, and what a scan found."""

    column: int
    low: float
    high: float
    expected: float  #: The expected number of values strictly between `low` and `high`.
    #: The number of values below the bracket, at `low`, inside it, at `high` and above it.
    counts: Array = np.zeros(5, np.int64)
    values: Array = np.empty(0)  #: A sample of the values inside, or all of them.


#: The `counts` of all the brackets as rows of one array, and the `values` of each.
_Findings = tuple[Array, list[Array]]


@dataclass(frozen=True, eq=False)
class _SampleBrackets(Reduction[_Findings, list[_Bracket]]):
    """A reduction that looks at some intervals (brackets) of columns' values, to find ranks.

    For each interval, it counts the values below, inside and above it, and samples those inside.
    """

    brackets: list[_Bracket]  #: In the order of their columns.
    probability: float
    seed: int

    def probability_in(self, bracket: _Bracket) -> float:
        """Return the probability with which a value inside the bracket is sampled."""
        return max(self.probability, _FEWEST_VALUES / max(bracket.expected, 1))

    def start(self, workspace: Workspace) -> Accumulator[_Findings]:
        counts = np.zeros((len(self.brackets), 5), np.int64)
        buffers = [array.array("d") for _ in self.brackets]

        def add(chunk: Chunk) -> None:
            draws = workspace.backend.uniforms(self.seed, chunk.indices)
            for column, own in itertools.groupby(enumerate(self.brackets), lambda b: b[1].column):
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
                    counts[i] += n_present - n_from_low, at_low, n_inside, at_high, above
                    taken = inside & (draws[rows] < self.probability_in(bracket))
                    buffers[i].frombytes(within[taken].tobytes())

        return Accumulator(add, lambda: (counts, [np.array(values) for values in buffers]))

    def merge(self, a: _Findings, b: _Findings) -> _Findings:
        return a[0] + b[0], [np.concatenate(values) for values in zip(a[1], b[1], strict=True)]

    def finish(self, partial: _Findings) -> list[_Bracket]:
        found = zip(self.brackets, *partial, strict=True)
        return [b._replace(counts=counts, values=np.sort(values)) for b, counts, values in found]

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        n_values = sum(b.expected * min(1, self.probability_in(b)) for b in self.brackets)
        n_bytes = int(_BYTES_PER_VALUE * n_values)
        return MemoryEstimate(n_bytes, "Finding medians", "use fewer columns")


def first_brackets(points: Points, columns: Iterable[int]) -> _SampleBrackets:
    """Return the reduction that samples the columns' values, as the first scan for exact ranks.

    Pass its result to `order_statistics`. It does not depend on which ranks are wanted, so it can
    share the scan that counts each column's values.
    """
    brackets = [_Bracket(column, -math.inf, math.inf, points.n_rows) for column in sorted(columns)]
    per_column = min(_room(points) / max(len(brackets), 1), _MOST_FIRST_VALUES)
    return _SampleBrackets(brackets, per_column / points.n_rows, seed=0)


def order_statistics(points: Points, ranks: set[Rank], first: list[_Bracket]) -> dict[Rank, float]:
    """Return the exact value at each rank, such as a column's median, scanning as needed.

    A rank is a column and a position, from 0, in its sorted values without NaN. `first` is the
    result of running the reduction from `first_brackets` for those columns.
    """
    by_column = {bracket.column: bracket for bracket in first}
    found = {rank: _locate(rank[1], by_column[rank[0]]) for rank in ranks}
    seeds = itertools.count(1)
    while pending := {rank: own for rank, own in found.items() if isinstance(own, _Bracket)}:
        brackets, groups = zip(*_shared_brackets(pending), strict=True)
        probability = _room(points) / (sum(bracket.expected for bracket in brackets) + 1)
        sampled = points.run(_SampleBrackets(list(brackets), probability, next(seeds)))
        for members, bracket in zip(groups, sampled, strict=True):
            found |= {rank: _locate(rank[1], bracket) for rank in members}
    # Whether a zero is negative could depend on the order of the rows.
    return {rank: value + 0.0 for rank, value in found.items() if not isinstance(value, _Bracket)}


def _room(points: Points) -> float:
    """Return the number of sampled values that one scan may hold."""
    return min(_MEMORY_FRACTION * points.executor.memory.spare / _BYTES_PER_VALUE, _MOST_VALUES)


def _locate(position: int, bracket: _Bracket) -> float | _Bracket:
    """Return the value at `position` in a column's sorted order, or an interval to search next.

    The value is returned if what a scan counted and sampled for `bracket` shows it exactly.
    """
    column, low, high, _, counts, values = bracket
    below, at_low, inside, at_high, above = map(int, counts)
    position -= below + at_low
    if position < -at_low:
        return _Bracket(column, -math.inf, low, below)
    if position >= inside + at_high:
        return _Bracket(column, high, math.inf, above)
    if not 0 <= position < inside:
        return low if position < 0 else high
    if (size := len(values)) == inside:
        return float(values[position])
    fraction = (position + 0.5) / inside
    half_width = _REACH * (math.sqrt(size * fraction * (1 - fraction)) + 1)
    first, last = math.floor(fraction * size - half_width), math.ceil(fraction * size + half_width)
    low = float(values[first]) if first >= 0 else low
    high = float(values[last]) if last < size else high
    return _Bracket(column, low, high, min(inside, inside * (last - first) / max(size, 1)))


def _shared_brackets(pending: dict[Rank, _Bracket]) -> Iterator[tuple[_Bracket, list[Rank]]]:
    """Yield each group of consecutive ranks as one interval to search, and the list of its ranks.

    `pending` gives the interval of values in which each rank should lie. Consecutive ranks of one
    column, such as the two around a median, share an interval that covers all of theirs.
    """
    ranks: list[Rank] = []
    for column, position in sorted(pending):
        ranks.append((column, position))
        if (column, position + 1) not in pending:
            _, lows, highs, expected, *_ = zip(*(pending[rank] for rank in ranks), strict=True)
            yield _Bracket(column, min(lows), max(highs), max(expected)), ranks
            ranks = []
