"""Chunks: the runs of rows that a pass works on, one at a time.

The interface of a step, which rows pass through as they are read.

From a block as it is stored to checked chunks that a device can take.
"""

import collections
import dataclasses
import functools
import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import LARGEST_VALUE, UNWEIGHTED, Array, ceil_div, frozen
from kmeans_dask.backends.reference.sparse import all_in_row, arrays_of, as_rows, dense
from kmeans_dask.errors import DataError
from kmeans_dask.io.dataset import Dataset, most_chunk_rows
from kmeans_dask.io.source import Region, RowSizes, Source, StoredSource, region_shape, row_indices


class RowRange(NamedTuple):
    """Where a chunk lies: rows `start` to `stop` of a block, in C order."""

    block: int
    region: Region
    start: int
    stop: int

    @property
    def n_rows(self) -> int:
        return self.stop - self.start


def spans_of(block: int, region: Region, chunk_rows: int) -> Iterator[RowRange]:
    """As few as hold the block, of nearly equal size."""
    n_rows = math.prod(region_shape(region))
    count = ceil_div(n_rows, chunk_rows)
    for i in range(count):
        yield RowRange(block, region, n_rows * i // count, n_rows * (i + 1) // count)


@dataclass(frozen=True, eq=False)
class Chunk:
    """A span's usable rows, or some of them."""

    source: Source
    span: RowRange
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


def divide(spans: list[RowRange], count: int, row_sizes: RowSizes | None) -> list[list[RowRange]]:
    """Up to `count` runs of about equal bytes. A block is shared only if blocks are few."""

    def size_of(span: RowRange) -> int:
        if row_sizes is None:
            return span.n_rows
        first = span.region[0].start
        start, stop = row_sizes.bytes_before([first + span.start, first + span.stop])
        return math.ceil(stop - start)

    by_block = spans[-1].block + 1 >= 2 * count
    groups = itertools.groupby(spans, lambda span: span.block if by_block else span)
    units = [list(group) for _, group in groups]
    sizes = [sum(map(size_of, unit)) for unit in units]
    runs: dict[int, list[RowRange]] = {}
    before, total = 0, sum(sizes)
    for unit, size in zip(units, sizes, strict=True):
        twice_the_middle = 2 * before + size
        runs.setdefault(twice_the_middle * count // (2 * total), []).extend(unit)
        before += size
    return list(runs.values())


@dataclasses.dataclass(frozen=True, eq=False)
class Transform(ABC):
    """A fitted map from rows to float64 rows. A row's image depends on that row alone."""

    #: Why a row might have no image. The step then gives it NaN.
    complaint: ClassVar[str] = "is too large to transform"
    #: Whether it takes a few operations a value, so that rows are better kept without it.
    is_quick: ClassVar[bool] = False
    #: Whether its images are still in the input's units, where centres are given and reported.
    encodes: ClassVar[bool] = False
    #: Whether `invert` takes the mean of some images to the mean of their rows.
    keeps_means: ClassVar[bool] = False

    @abstractmethod
    def apply(self, rows: Array, backend: Backend) -> Array: ...

    def width(self, n_features: int) -> int:
        return n_features

    def invert(self, rows: Array, backend: Backend) -> Array | None:
        """Rows with these images, if the step can tell."""
        return None

    @functools.cached_property
    def digest(self) -> str:
        """Equal for equal steps, so that they share what is cached."""
        fields = (getattr(self, field.name) for field in dataclasses.fields(self))
        return digest_of(type(self).__name__, *fields)


Transforms = tuple[Transform, ...]


def digest_of(*values: object) -> str:
    total = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            total.update(repr((value.shape, value.dtype)).encode())
            total.update(np.ascontiguousarray(value).data)
        else:
            total.update(repr(value).encode())
    return total.hexdigest()


def digests(transforms: Transforms) -> tuple[str, ...]:
    return tuple(transform.digest for transform in transforms)


def begins_with(chain: tuple[str, ...], start: tuple[str, ...]) -> bool:
    return chain[: len(start)] == start


def split_encoding(transforms: Transforms) -> tuple[Transforms, Transforms]:
    """Those that keep the input's units, which come first, and the rest."""
    count = sum(transform.encodes for transform in transforms)
    return transforms[:count], transforms[count:]


def apply_transforms(transforms: Transforms, rows: Array, backend: Backend) -> Array:
    for transform in transforms:
        rows = transform.apply(rows, backend)
    return rows


def width_after(transforms: Transforms, n_features: int) -> int:
    for transform in transforms:
        n_features = transform.width(n_features)
    return n_features


#: One block's values, by role.
Block = dict[str, Array]
#: By block, the values that come as a task's arguments.
Supplied = dict[int, Block]


@dataclass(frozen=True)
class Reader:
    dataset: Dataset
    backend: Backend

    def _begin(self) -> Callable[[Region, Block], Block]:
        """For regions in their order, each with the values that came as a task's arguments."""
        sources = self.dataset.sources.items()
        stored = {role: s.reader() for role, s in sources if isinstance(s, StoredSource)}
        return lambda region, supplied: supplied | {r: read(region) for r, read in stored.items()}

    def blocks(self, regions: dict[int, Region], supplied: Supplied, ahead: int) -> Iterator[Block]:
        """In their order. So many are being read while the one before them is worked on."""
        requests = ((region, supplied.get(block, {})) for block, region in regions.items())
        read = self._begin()
        if not ahead or len(regions) == 1 or not isinstance(self.dataset.rows, StoredSource):
            yield from itertools.starmap(read, requests)
            return
        with ThreadPoolExecutor(ahead, "kmeans-dask-read") as pool:
            begun = (pool.submit(read, *options) for options in requests)
            coming = collections.deque(itertools.islice(begun, ahead))
            while coming:
                block = coming.popleft().result()
                coming.extend(itertools.islice(begun, 1))
                yield block

    def decode(self, span: RowRange, values: Block) -> Chunk:
        """`values` are the span's own."""
        sources = self.dataset.sources
        weights = frozen(values.get("weights", UNWEIGHTED).reshape(-1), np.float64)
        reference = values["reference"].reshape(-1) if "reference" in values else None
        chunk = Chunk(sources["rows"], span, frozen(values["rows"]), weights, reference)
        if not self.backend.all_usable(chunk.rows):
            chunk = self._checked(chunk)
        if len(chunk.weights) and not self.backend.all_usable(chunk.weights):
            chunk = self._without_gaps(chunk, chunk.weights[:, None], sources["weights"])
        if len(chunk.weights) and chunk.weights.min() < 0:
            row = chunk.weights.argmin()
            raise DataError(
                f"{sources['weights'].name} has the negative weight {chunk.weights[row]:g} "
                f"at {chunk.source.locate(chunk.indices[row])}. Weights must be zero or more."
            )
        return chunk

    def checksum(self, chunk: Chunk) -> int:
        """Of a decoded chunk. Arrays that the caller holds in memory are taken on trust."""
        if all(source.in_memory for source in self.dataset.sources.values()):
            return 0
        arrays = (*arrays_of(chunk.rows), chunk.weights, chunk.reference, chunk.kept)
        sums = (self.backend.checksum(a) for a in arrays if a is not None and a.size)
        return hash((chunk.span.block, chunk.span.start, *sums))

    def changed(self, first: RowRange, last: RowRange) -> DataError:
        """The error for rows in these spans that differ from an earlier read."""
        rows = self.dataset.rows
        start = row_indices(rows.shape, first.region, np.array([first.start]))[0]
        end = row_indices(rows.shape, last.region, np.array([last.stop - 1]))[0]
        where = f"between {rows.locate(start)} and {rows.locate(end)}"
        if all(isinstance(s, StoredSource) or s.in_memory for s in self.dataset.sources.values()):
            return DataError(
                f"{rows.name} changed {where} while it was in use. Try again when it is complete."
            )
        return DataError(
            f"{rows.name} gave other values or another order of rows {where} when it was computed "
            "again, as a shuffle or a query without ORDER BY does. Store it first, such as with "
            "`to_zarr`, and pass the path."
        )

    def _checked(self, chunk: Chunk) -> Chunk:
        """Gaps that are to be filled in stay, but a row that may be skipped needs one value."""
        if not self.dataset.keep_gaps:
            return self._without_gaps(chunk, chunk.rows, chunk.source)
        gaps = np.isnan(chunk.rows)
        if self.dataset.skip_missing or chunk.source.masked:
            gaps &= ~gaps.all(axis=1, keepdims=True)
        filled = np.where(gaps, 0, chunk.rows)
        if self.backend.all_usable(filled):
            return chunk
        return self._without_gaps(chunk, filled, chunk.source)

    def _without_gaps(self, chunk: Chunk, values: Array, source: Source) -> Chunk:
        if self.dataset.skip_missing or source.masked:
            present = all_in_row(values, lambda some: ~np.isnan(some))
            chunk, values = chunk.select(present), values[present]
        if self.backend.all_usable(values):
            return chunk
        row = all_in_row(values, _are_usable).argmin()
        [spoilt] = dense(values[[row]])
        column = int(_are_usable(spoilt).argmin())
        value, where = spoilt[column], source.locate(chunk.indices[row], column)
        if np.isnan(value):
            impute = " `impute` fills it in for you." if source is chunk.source else ""
            raise DataError(
                f"{source.name} has a missing value (NaN) at {where}. Fill it in, "
                f"or set `missing: skip` to give such rows the label -1.{impute}"
            )
        raise DataError(
            f"{source.name} has {'infinity' if np.isinf(value) else value} at {where}. "
            f"Values must be finite and at most {LARGEST_VALUE:g} in size: correct or rescale it."
        )

    def apply(
        self, transform: Transform, chunk: Chunk, has_passed: bool = False
    ) -> Iterator[Chunk]:
        """A step that widens the rows does so in slices, to bound its memory.

        `has_passed` says that each of these very rows has had an image before.
        """
        n_rows, n_features = chunk.rows.shape
        width = transform.width(n_features)
        size = most_chunk_rows(width) if width > n_features else n_rows
        if size >= n_rows:
            yield self._mapped(transform, chunk, has_passed)
            return
        for start in range(0, n_rows, size):
            yield self._mapped(transform, chunk.select(slice(start, start + size)), has_passed)

    def chunks(self, region: Region, supplied: Block, transforms: Transforms) -> Iterator[Chunk]:
        """Of one block, for work that keeps nothing."""
        read = self._begin()
        block = supplied if self.dataset.rows.reads_in_order else read(region, supplied)
        for span in spans_of(0, region, self.dataset.chunk_rows):
            values = cut(block, span)
            if self.dataset.rows.reads_in_order:  # Its regions can be far longer than a chunk.
                first = region[0].start
                values = read((slice(first + span.start, first + span.stop),), values)
            yield from self.apply_all(transforms, self.decode(span, values))

    def apply_all(self, transforms: Transforms, chunk: Chunk) -> Iterator[Chunk]:
        if not transforms:
            yield chunk
            return
        for piece in self.apply(transforms[0], chunk):
            yield from self.apply_all(transforms[1:], piece)

    def _mapped(self, transform: Transform, chunk: Chunk, has_passed: bool) -> Chunk:
        chunk = replace(chunk, rows=frozen(transform.apply(chunk.rows, self.backend)))
        if has_passed or self.backend.all_usable(chunk.rows):
            return chunk
        usable = all_in_row(chunk.rows, _are_usable)
        if not self.dataset.skip_missing:
            where = chunk.source.locate(chunk.indices[usable.argmin()])
            raise DataError(
                f"{chunk.source.name}: {where} {transform.complaint}. "
                "Remove it, or set `missing: skip` to label it -1."
            )
        return chunk.select(usable)


def _are_usable(values: Array) -> Array:
    return np.abs(values) <= np.float64(LARGEST_VALUE)


def cut(block: Block, span: RowRange) -> Block:
    return {role: _unmasked(array[span.start : span.stop]) for role, array in block.items()}


def _unmasked(values: Array) -> Array:
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
    return as_rows(values)
