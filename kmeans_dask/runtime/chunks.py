"""Chunks: the runs of rows that a pass works on, one at a time."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.data.row_sizes import RowSizes
from kmeans_dask.data.source import Region, Source, region_shape, row_indices
from kmeans_dask.exact.arrays import UNWEIGHTED, Array, ceil_div, frozen


class Span(NamedTuple):
    """Where a chunk lies: rows `start` to `stop` of a block, in C order."""

    block: int
    region: Region
    start: int
    stop: int

    @property
    def n_rows(self) -> int:
        return self.stop - self.start


def spans_of(block: int, region: Region, chunk_rows: int) -> Iterator[Span]:
    """As few as hold the block, of nearly equal size."""
    n_rows = math.prod(region_shape(region))
    count = ceil_div(n_rows, chunk_rows)
    for i in range(count):
        yield Span(block, region, n_rows * i // count, n_rows * (i + 1) // count)


@dataclass(frozen=True, eq=False)
class Chunk:
    """A span's usable rows, or some of them."""

    source: Source
    span: Span
    rows: Array
    weights: Array  #: Empty if every row weighs 1.
    reference: Array | None = None  #: Known labels.
    kept: Array | None = None  #: The rows' places in the block, unless they are the whole span.

    @property
    def places(self) -> Array:
        return np.arange(self.span.start, self.span.stop) if self.kept is None else self.kept

    @property
    def within_block(self) -> slice | Array:
        """`places`, as the quickest index."""
        return slice(self.span.start, self.span.stop) if self.kept is None else self.kept

    @property
    def indices(self) -> Array:
        """The rows' places in the whole input."""
        return row_indices(self.source.shape, self.span.region, self.places)

    def indices_at(self, which: Array) -> Array:
        places = self.span.start + which if self.kept is None else self.kept[which]
        return row_indices(self.source.shape, self.span.region, places)

    def weighted(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            return values * self.weights if len(self.weights) else values

    def select(self, which: Any) -> "Chunk":
        weights = frozen(self.weights[which]) if len(self.weights) else UNWEIGHTED
        reference = None if self.reference is None else self.reference[which]
        rows, kept = frozen(self.rows[which]), self.places[which]
        return Chunk(self.source, self.span, rows, weights, reference, kept)


def divide(spans: list[Span], count: int, row_sizes: RowSizes | None) -> list[list[Span]]:
    """Up to `count` runs of about equal bytes. A block is shared only if blocks are few."""

    def size_of(span: Span) -> int:
        if row_sizes is None:
            return span.n_rows
        first = span.region[0].start
        start, stop = row_sizes.bytes_before([first + span.start, first + span.stop])
        return math.ceil(stop - start)

    by_block = spans[-1].block + 1 >= 2 * count
    groups = itertools.groupby(spans, lambda span: span.block if by_block else span)
    units = [list(group) for _, group in groups]
    sizes = [sum(map(size_of, unit)) for unit in units]
    runs: dict[int, list[Span]] = {}
    before, total = 0, sum(sizes)
    for unit, size in zip(units, sizes, strict=True):
        twice_the_middle = 2 * before + size
        runs.setdefault(twice_the_middle * count // (2 * total), []).extend(unit)
        before += size
    return list(runs.values())
