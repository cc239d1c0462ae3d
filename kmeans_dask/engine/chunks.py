"""Chunks, and how stored blocks become chunks: reading, checking and transforming.

A block is what is read from the input at once. A chunk is a range of a block's rows, about a
million values, that has been decoded and checked and is ready for a backend.
"""

import functools
import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import LARGEST_VALUE, UNWEIGHTED, Array, ceil_div, frozen
from kmeans_dask.backends.reference.rows import all_in_row, arrays_of, as_rows, dense, take
from kmeans_dask.errors import DataError
from kmeans_dask.io.dataset import Dataset, most_chunk_rows
from kmeans_dask.io.source import Region, Source, StoredSource, region_shape, row_indices
from kmeans_dask.settings import thread_pool

#: The arrays of one block, by their role: "rows", and perhaps "weights" and "reference".
Block = dict[str, Array]
#: Blocks of the caller's own arrays, by block number. A task gets them as arguments.
Blocks = dict[int, Block]


class RowRange(NamedTuple):
    """The position of a chunk: rows `start` to `stop` of one block, counted in C order."""

    block: int  #: The block's number.
    region: Region  #: The block's position in the input's grid.
    start: int
    stop: int

    @property
    def n_rows(self) -> int:
        return self.stop - self.start

    @property
    def in_table(self) -> slice:
        """The same rows, counted in the whole input. The input must have one dimension of rows."""
        return slice(self.region[0].start + self.start, self.region[0].start + self.stop)


def row_ranges(blocks: list[Region], chunk_rows: int) -> Iterator[RowRange]:
    """Cut each block into the fewest ranges of at most `chunk_rows` rows, of nearly equal size."""
    for block, region in enumerate(blocks):
        n_rows = math.prod(region_shape(region))
        count = ceil_div(n_rows, chunk_rows)
        for i in range(count):
            yield RowRange(block, region, n_rows * i // count, n_rows * (i + 1) // count)


def cut(block: Block, row_range: RowRange) -> Block:
    """Return a row range of each of the block's arrays. Masked values become NaN."""
    rows = slice(row_range.start, row_range.stop)
    return {role: _unmasked(array[rows]) for role, array in block.items()}


def _unmasked(values: Array) -> Array:
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
    return as_rows(values)


@dataclass(frozen=True, eq=False)
class Chunk:
    """Checked, read-only rows from one row range. Rows that are skipped have been removed."""

    source: Source
    row_range: RowRange
    rows: Array
    weights: Array  #: The rows' weights, or an empty array if every row weighs 1.
    reference: Array | None = None  #: The rows' known labels, if the input has any.
    #: The rows' positions in the block, or None if the chunk holds its whole row range.
    kept: Array | None = None

    @property
    def positions(self) -> Array:
        """The position of each row in its block."""
        _, _, start, stop = self.row_range
        return np.arange(start, stop) if self.kept is None else self.kept

    @property
    def within_block(self) -> slice | Array:
        """An index that selects these rows from their block: a slice if possible, for speed."""
        return slice(self.row_range.start, self.row_range.stop) if self.kept is None else self.kept

    @property
    def indices(self) -> Array:
        """The index of each row in the whole input."""
        if self.kept is None and len(self.row_range.region) == 1:
            # This saves a pass in every random draw.
            return np.arange(self.row_range.in_table.start, self.row_range.in_table.stop)
        return row_indices(self.source.shape, self.row_range.region, self.positions)

    def _positions_at(self, which: Any) -> Array:
        """Return `self.positions[which]`, without listing all positions if `which` lists a few."""
        if self.kept is None and isinstance(which, np.ndarray) and which.dtype != bool:
            return self.row_range.start + which
        return self.positions[which]

    def indices_at(self, which: Array) -> Array:
        """Return `self.indices[which]`. This is quicker for a few rows."""
        return row_indices(self.source.shape, self.row_range.region, self._positions_at(which))

    def weighted(self, values: Array) -> Array:
        """Return `values`, which has one number for each row, multiplied by the rows' weights."""
        with np.errstate(over="ignore"):
            return values * self.weights if len(self.weights) else values

    def select(self, which: Any) -> "Chunk":
        """Return a chunk of the rows that a mask, a slice or an array of positions selects."""
        weights = frozen(self.weights[which]) if len(self.weights) else UNWEIGHTED
        reference = None if self.reference is None else self.reference[which]
        rows, kept = frozen(take(self.rows, which)), self._positions_at(which)
        return Chunk(self.source, self.row_range, rows, weights, reference, kept)


#: The forms of one chunk so far, by depth: the number of transforms that each has been through.
#: The deepest is the current form.
Lineage = dict[int, Chunk]


@dataclass(frozen=True, eq=False)
class Transform(ABC):
    """A fitted function from rows to float64 rows, such as scaling. It treats each row alone."""

    #: The end of the error message for a row that cannot be transformed. `apply` gives it NaN.
    complaint: ClassVar[str] = "is too large to transform"
    #: Whether its output is still in the input's units, in which centres are given and reported.
    encodes: ClassVar[bool] = False
    #: Whether `invert` turns the mean of transformed rows into the mean of the original rows.
    keeps_means: ClassVar[bool] = False

    @abstractmethod
    def apply(self, rows: Array, backend: Backend) -> Array:
        """Return the transformed rows. A row that cannot be transformed becomes NaN."""

    def width(self, n_features: int) -> int:
        """Return the number of output columns for `n_features` input columns."""
        return n_features

    def invert(self, rows: Array, backend: Backend) -> Array:
        """Return the rows that `apply` turns into `rows`. Encodings and kernels need no inverse."""
        raise NotImplementedError

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the transform's class and fields. Equal transforms share cached chunks."""
        return digest_of(type(self).__name__, *self.parameters().values())

    def parameters(self) -> dict[str, Any]:
        """Return the values of the transform's fields, by their names."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


Transforms = tuple[Transform, ...]
#: The digests of a sequence of transforms.
Digests = tuple[str, ...]


def digest_of(*values: object) -> str:
    """Return a SHA-256 hash of the values: of an array's bytes, and of any other value's `repr`."""
    total = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            total.update(repr((value.shape, value.dtype)).encode())
            total.update(np.ascontiguousarray(value).data)
        else:
            total.update(repr(value).encode())
    return total.hexdigest()


def digests(transforms: Transforms) -> Digests:
    """Return the digest of each transform."""
    return tuple(transform.digest for transform in transforms)


def begins_with(chain: Digests, prefix: Digests) -> bool:
    """Return whether the transforms of `prefix` are the first transforms of `chain`."""
    return chain[: len(prefix)] == prefix


def split_encoding(transforms: Transforms) -> tuple[Transforms, Transforms]:
    """Split the transforms into the leading imputation and one-hot encoding, and the rest.

    After the first group, the rows are still in the input's units.
    """
    count = sum(transform.encodes for transform in transforms)
    return transforms[:count], transforms[count:]


def apply_transforms(transforms: Transforms, rows: Array, backend: Backend) -> Array:
    """Return the rows after each of the transforms in turn. The result is not checked for NaN."""
    return functools.reduce(lambda rows, step: step.apply(rows, backend), transforms, rows)


def width_after(transforms: Transforms, n_features: int) -> int:
    """Return the number of columns that rows with `n_features` have after the transforms."""
    return functools.reduce(lambda width, step: step.width(width), transforms, n_features)


@dataclass(frozen=True)
class Reader:
    """Reads the blocks of a dataset and turns them into chunks. It keeps nothing between calls."""

    dataset: Dataset
    backend: Backend

    def _open(self) -> Callable[[Region, Block], Block]:
        """Open the stored arrays, and return a function `read(region, given)` that gives a block.

        The block holds that region of each stored array, together with the arrays in `given`, which
        are already in memory. Some formats continue where their last read stopped, so ask for
        regions in order.
        """
        sources = self.dataset.sources.items()
        stored = {role: s.reader() for role, s in sources if isinstance(s, StoredSource)}
        return lambda region, given: given | {role: read(region) for role, read in stored.items()}

    def blocks(self, regions: dict[int, Region], inputs: Blocks, ahead: int) -> Iterator[Block]:
        """Yield blocks in order, while background threads read up to `ahead` of the next ones.

        `regions` maps the number of each wanted block to its region. `inputs` holds, by the same
        numbers, the blocks of any arrays that the user passed, which need no reading.
        """
        requests = ((region, inputs.get(block, {})) for block, region in regions.items())
        read = self._open()
        if not ahead or len(regions) == 1 or not isinstance(self.dataset.rows, StoredSource):
            yield from itertools.starmap(read, requests)
            return
        with thread_pool(ahead) as pool:
            futures = (pool.submit(read, *request) for request in requests)
            pending = list(itertools.islice(futures, ahead))
            while pending:
                block = pending.pop(0).result()
                pending.extend(itertools.islice(futures, 1))
                yield block

    def chunks(self, region: Region, given: Block, transforms: Transforms) -> Iterator[Chunk]:
        """Yield the transformed chunks of the block at `region`, without using any cache.

        `given` holds the block's part of any arrays that the user passed. Stored arrays are read
        here. The tasks of a lazy Dask result use this method.
        """
        read, is_streamed = self._open(), self.dataset.rows.reads_in_order
        block = given if is_streamed else read(region, given)
        for row_range in row_ranges([region], self.dataset.chunk_rows):
            values = cut(block, row_range)
            if is_streamed:  # The region can be far longer than a chunk, so read it in parts.
                values = read((row_range.in_table,), values)
            forms = self.transform({0: self.decode(row_range, values)}, transforms, check=True)
            yield from (lineage[len(transforms)] for lineage in forms if len(transforms) in lineage)

    def decode(self, row_range: RowRange, values: Block) -> Chunk:
        """Check the arrays that were read for a row range, and return them as a chunk.

        Rows with a missing value are dropped, if the dataset allows that. Raise `DataError` for a
        missing value that is neither dropped nor to be imputed, an infinite or too large value, or
        a negative weight.
        """
        sources = self.dataset.sources
        weights = frozen(values.get("weights", UNWEIGHTED).reshape(-1), np.float64)
        reference = values["reference"].reshape(-1) if "reference" in values else None
        chunk = Chunk(sources["rows"], row_range, frozen(values["rows"]), weights, reference)
        if not self.backend.all_usable(chunk.rows):
            to_check = chunk.rows
            if self.dataset.keep_gaps:  # Missing values that will be imputed are checked as zeros.
                imputed = np.isnan(chunk.rows)
                if self.dataset.skip_missing or chunk.source.masked:  # An empty row is skipped.
                    imputed &= ~imputed.all(axis=1, keepdims=True)
                to_check = np.where(imputed, 0, chunk.rows)
            chunk = self._skip_or_refuse(chunk, to_check, chunk.source)
        if len(chunk.weights) and not self.backend.all_usable(chunk.weights):
            chunk = self._skip_or_refuse(chunk, chunk.weights[:, None], sources["weights"])
        if len(chunk.weights) and chunk.weights.min() < 0:
            row = chunk.weights.argmin()
            raise DataError(
                f"{sources['weights'].name} has the negative weight {chunk.weights[row]:g} "
                f"at {chunk.source.locate(chunk.indices[row])}. Weights must be zero or more."
            )
        return chunk

    def _skip_or_refuse(self, chunk: Chunk, values: Array, source: Source) -> Chunk:
        """Return the chunk without the rows that have NaN in `values`, if skipping is allowed.

        `values` are the chunk's rows or its weights, with one row for each of its rows, and
        `source` is where they came from. Raise `DataError` for a NaN that may not be skipped, and
        for an infinite or too large value.
        """
        if self.dataset.skip_missing or source.masked:
            is_complete = all_in_row(values, lambda some: ~np.isnan(some))
            if not is_complete.all():
                chunk, values = chunk.select(is_complete), values[is_complete]
        if self.backend.all_usable(values):
            return chunk
        row = all_in_row(values, _are_usable).argmin()
        [bad_row] = dense(values[[row]])
        column = int(_are_usable(bad_row).argmin())
        value, where = bad_row[column], source.locate(chunk.indices[row], column)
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

    def transform(self, lineage: Lineage, transforms: Transforms, check: bool) -> Iterator[Lineage]:
        """Yield `lineage`, and then a longer copy of it after each transform that remains.

        `lineage` maps a number of transforms to the chunk after that many, and work continues from
        its largest key. A transform that adds columns is applied to slices of the chunk, to bound
        its memory, so there is then one item for each slice.

        A row that becomes NaN or too large is dropped if the dataset skips missing values, and
        otherwise raises `DataError`. `check=False` is for rows that have already passed that check.
        """
        yield lineage
        if (depth := max(lineage)) == len(transforms):
            return
        chunk, transform = lineage[depth], transforms[depth]
        n_rows, n_features = chunk.rows.shape
        width = transform.width(n_features)
        pieces: Iterator[Chunk] = iter([chunk])
        if width > n_features and (size := most_chunk_rows(width)) < n_rows:
            pieces = (chunk.select(slice(start, start + size)) for start in range(0, n_rows, size))
        for piece in pieces:
            after = replace(piece, rows=frozen(transform.apply(piece.rows, self.backend)))
            if check and not self.backend.all_usable(after.rows):
                usable = all_in_row(after.rows, _are_usable)
                if not self.dataset.skip_missing:
                    where = piece.source.locate(piece.indices[usable.argmin()])
                    raise DataError(
                        f"{piece.source.name}: {where} {transform.complaint}. "
                        "Remove it, or set `missing: skip` to label it -1."
                    )
                after = after.select(usable)
            yield from self.transform(lineage | {depth + 1: after}, transforms, check)

    def checksum(self, chunk: Chunk) -> int:
        """Return the checksum of a decoded chunk, or 0 if the caller holds the input in memory."""
        if all(source.in_memory for source in self.dataset.sources.values()):
            return 0
        arrays = (*arrays_of(chunk.rows), chunk.weights, chunk.reference, chunk.kept)
        sums = (self.backend.checksum(a) for a in arrays if a is not None and a.size)
        return hash((chunk.row_range.block, chunk.row_range.start, *sums))

    def changed_error(self, first: RowRange, last: RowRange) -> DataError:
        """Return the error that says that the input has changed since an earlier scan.

        Its message names the rows from the start of `first` to the end of `last`.
        """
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


def _are_usable(values: Array) -> Array:
    """Return a mask of the values that are neither NaN nor too large to cluster."""
    return np.abs(values) <= np.float64(LARGEST_VALUE)
