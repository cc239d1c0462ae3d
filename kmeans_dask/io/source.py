"""The sizes of sparse rows, by which blocks are cut and memory is planned.

The interface of an input: a grid of rows, read in rectangular blocks.

A table's grid has one dimension and a raster's has several. A row's index is its place in the
whole grid, in C order, whatever the blocks are.
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.backends.reference.sparse import BYTES_PER_ROW, BYTES_PER_VALUE, SparseRows
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.io.cf import Coordinates
from kmeans_dask.io.copies import Copy

if TYPE_CHECKING:
    from kmeans_dask.io.grids import FeatureMaps


#: A quarter of a chunk. The summary then takes 16 kB for each GB of rows.
_BYTES_BETWEEN_MARKS = 2**21
#: Summarising so many lengths takes about 12 MB.
LENGTHS_AT_ONCE = 2**18
#: Rows are also counted by their size, in a bin for each power of two.
_BINS = 64


class RowSizes(NamedTuple):
    """A summary of each row's bytes, small enough to travel with a task."""

    marks: Array  #: Rising row numbers, from 0 to the number of rows.
    totals: Array  #: The bytes before each mark. Between two marks they are interpolated.
    bin_rows: Array
    bin_bytes: Array

    @classmethod
    def of(cls, lengths: Array) -> "RowSizes":
        """`lengths` is each row's number of values."""
        sizes = BYTES_PER_ROW + BYTES_PER_VALUE * lengths.astype(np.int64)
        totals = np.append(0, np.cumsum(sizes))
        crossing = np.flatnonzero(np.diff(totals // _BYTES_BETWEEN_MARKS))
        # With a mark on both sides, a very long row's bytes are not spread over other rows.
        marks = np.unique([0, *crossing, *crossing + 1, len(sizes)])
        bins = np.frexp(sizes)[1]
        histogram = np.bincount(bins, minlength=_BINS), np.bincount(bins, sizes, _BINS)
        return cls(marks, totals[marks], *histogram)

    @classmethod
    def joined(cls, pieces: Iterable["RowSizes"]) -> "RowSizes":
        """The summary of consecutive runs of rows."""
        marks, totals, bin_rows, bin_bytes = zip(*pieces, strict=True)
        # As floats, which `np.interp` need not convert on each call.
        return cls(
            np.cumsum(np.concatenate([[0.0], *map(np.diff, marks)])),
            np.cumsum(np.concatenate([[0.0], *map(np.diff, totals)])),
            np.sum(bin_rows, axis=0),
            np.sum(bin_bytes, axis=0),
        )

    def bytes_before(self, rows: Any) -> Array:
        return np.interp(rows, self.marks, self.totals)

    def largest_block(self, sizes: Any) -> int:
        """The bytes of the largest block, if the rows are cut into blocks of these sizes."""
        return int(np.diff(self.bytes_before(np.cumsum([0, *sizes]))).max())

    def split(self, rows: slice, n_bytes: int) -> list[int]:
        """The sizes of blocks that divide these rows, with about `n_bytes` or less in each."""
        first, last = self.bytes_before([rows.start, rows.stop])
        cuts = np.interp(np.arange(first, last, n_bytes)[1:], self.totals, self.marks)
        return np.diff(np.unique([rows.start, *cuts.astype(int), rows.stop])).tolist()

    def longest_rows(self, count: int) -> int:
        """The bytes of the `count` longest rows."""
        rows, totals = (np.cumsum([0, *bins[::-1]]) for bins in (self.bin_rows, self.bin_bytes))
        return int(np.interp(count, rows, totals))


Region = tuple[slice, ...]
#: The blocks' lengths along each dimension, as Dask writes chunks.
BlockSizes = tuple[tuple[int, ...], ...]


class Source(ABC):
    name: str  #: What messages call it.
    shape: tuple[int, ...]  #: Of the grid, without the features.
    n_features: int
    dtype: np.dtype[Any]
    feature_names: tuple[str, ...] | None = None
    #: Whether it declares a nodata value. That is read as NaN, and such rows are always skipped.
    masked: bool = False
    dims: tuple[str, ...] | None = None  #: The names of the grid's dimensions.
    in_memory: bool = False  #: Whether the caller holds it whole, and so can take whole results.
    #: Whether a read holds the block in a second form for a while, such as compressed.
    decodes: bool = True
    is_remote: bool = False  #: Whether each read waits for another machine.
    #: Whether it lies uncompressed in memory or in files, so that a copy would be no quicker.
    lies_ready: bool = False
    copy: Copy | None = None  #: The folder that is read in its place, if it was converted.
    sparse_row_bytes: int | None = None  #: On average, if its blocks are `SparseRows`.
    maps: "FeatureMaps | None" = None  #: If each row is a map.
    cube: Any = None  #: An xarray object with the rows' coordinates, if the caller's had any.
    #: Whether a reader goes on from where it stopped, and takes longer to begin elsewhere.
    reads_in_order: bool = False
    reader_bytes: int = 0  #: What each reader holds, besides the blocks that it gives.
    resident_bytes: int = 0  #: What each process holds.

    @property
    def n_rows(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes_read_per_row(self) -> int:
        """What a read holds for each row that it gives, with all that shares its stored chunks."""
        return self.row_bytes(self.dtype.itemsize)

    @property
    def is_sparse(self) -> bool:
        return self.sparse_row_bytes is not None

    @functools.cached_property
    def row_sizes(self) -> RowSizes | None:
        """The sizes of sparse rows, or None for dense ones. The first use may read the input."""
        return RowSizes.joined(map(RowSizes.of, self._row_lengths())) if self.is_sparse else None

    def _row_lengths(self) -> Iterable[Array]:
        """The number of values in each sparse row, some rows at a time."""
        raise NotImplementedError

    def row_bytes(self, itemsize: int) -> int:
        return self.sparse_row_bytes or self.n_features * itemsize

    def refuse_sparse(self, what: str) -> None:
        if self.is_sparse:
            raise SettingError(
                f"{what} cannot work on sparse rows, and {self.name} is sparse. Those take Lloyd's "
                "algorithm or mini-batches, with the Euclidean or the cosine distance. For the "
                "rest, reduce them to dense rows first, such as by truncated SVD."
            )

    @abstractmethod
    def block_sizes(self, rows: int) -> BlockSizes:
        """Blocks that are cheap to read, of about `rows` rows where there is a choice."""

    def own_blocks(self) -> tuple[int, ...] | None:
        """The caller's blocks along the rows, if a lazy result should have the same."""
        return None

    def task_cuts(self) -> list[int] | None:
        """The rows at which a reader begins quickly, if it `reads_in_order`."""
        return None

    def placed(self, result: Any) -> Any:
        """A result for each row, in the form in which the caller gave the rows."""
        return result

    def flattened(self, numbers: Any) -> Any:
        """The caller's number for each row, from that form."""
        return numbers

    def coordinates(self) -> Coordinates:
        return Coordinates()

    def locate(self, row: int, column: int | None = None) -> str:
        """A row or a value, in the words of a message."""
        place = f"row {row}"
        if len(self.shape) > 1:
            place = f"cell {tuple(int(i) for i in np.unravel_index(row, self.shape))}"
        if column is None:
            return place
        return f"{place}, column {self.feature_names[column] if self.feature_names else column!r}"


class StoredSource(Source):
    """A source that each worker reads for itself."""

    @abstractmethod
    def read(self, region: Region) -> Array:
        """The region's values, as (rows, features)."""

    def reader(self) -> Callable[[Region], Array]:
        """As `read`, for one thread and regions that mostly follow one another."""
        return self.read

    @abstractmethod
    def probe(self) -> None:
        """Raise if this process cannot see the data."""


class SuppliedSource(Source):
    """An array of the caller's, whose blocks reach a task as its arguments."""

    def __init__(self, array: Any, name: str, feature_names: tuple[str, ...] | None = None) -> None:
        self.array = array
        self.name = name
        self.feature_names = feature_names
        self.shape = array.shape[:1]
        self.n_features = array.shape[1]
        self.dtype = np.dtype(np.float32) if is_bfloat16(array.dtype) else array.dtype
        if isinstance(array, SparseRows):
            self.sparse_row_bytes = sparse_row_bytes(len(array.values), len(array))

    def __getstate__(self) -> dict[str, Any]:
        """Only the description travels with a task."""
        return {**vars(self), "array": None, "cube": None}

    def _row_lengths(self) -> Iterable[Array]:
        for (rows,) in regions(regular_blocks(self.shape, (1,), LENGTHS_AT_ONCE)):
            yield np.diff(self.array.starts[rows.start : rows.stop + 1])

    def placed(self, result: Any) -> Any:
        if self.cube is None:
            return result
        import xarray

        dims = (*self.cube.dims, "column")[: self.cube.ndim + result.ndim - 1]
        values = result.reshape(*self.cube.shape, *result.shape[1:])
        return xarray.DataArray(values, self.cube.coords, dims).rename(None)

    def flattened(self, numbers: Any) -> Any:
        if self.cube is None:
            return numbers
        if hasattr(numbers, "broadcast_like"):
            numbers = numbers.broadcast_like(self.cube).reindex_like(self.cube)
            numbers = numbers.transpose(*self.cube.dims, ...).data
        return numbers.reshape(-1) if getattr(numbers, "shape", 0) == self.cube.shape else numbers

    @abstractmethod
    def supply(self, sizes: BlockSizes) -> tuple[dict[Any, Any], list[Any]]:
        """A Dask graph, and per block its values or a reference into that graph."""


def sparse_row_bytes(n_values: int, n_rows: int) -> int:
    return BYTES_PER_ROW + ceil_div(n_values * BYTES_PER_VALUE, max(n_rows, 1))


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "V" and dtype.name == "bfloat16"


def check_numbers(dtype: Any, name: str) -> None:
    if np.dtype(dtype).kind not in "biuf" and not is_bfloat16(dtype):
        raise DataError(f"{name} holds {dtype} values. Only real numbers can be clustered.")


def regular_blocks(shape: tuple[int, ...], unit: tuple[int, ...], rows: int) -> BlockSizes:
    """Blocks of whole `unit`s, grown from the last dimension until they hold about `rows`."""
    block = [min(side, length) for side, length in zip(unit, shape, strict=True)]
    for axis in reversed(range(len(shape))):
        block[axis] = min(shape[axis], block[axis] * max(1, rows // math.prod(block)))
    return tuple(
        tuple(min(side, length - start) for start in range(0, length, side))
        for side, length in zip(block, shape, strict=True)
    )


def regions(sizes: BlockSizes) -> list[Region]:
    edges = (itertools.pairwise((0, *itertools.accumulate(side))) for side in sizes)
    return list(itertools.product(*([slice(*ends) for ends in side] for side in edges)))


def region_shape(region: Region) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in region)


def row_indices(shape: tuple[int, ...], region: Region, places: Array) -> Array:
    """The indices in the whole grid of a region's rows at `places`."""
    if len(shape) == 1:
        return places + region[0].start
    within = np.unravel_index(places, region_shape(region))
    cells = [index + side.start for index, side in zip(within, region, strict=True)]
    return np.asarray(np.ravel_multi_index(cells, shape))


def names_from(coordinate: Array) -> tuple[str, ...] | None:
    """A coordinate's values as names of features, unless they repeat or only count from 0."""
    values = coordinate.tolist()
    if coordinate.dtype.kind not in "OSTUiuf" or values == list(range(len(values))):
        return None
    if coordinate.dtype.kind == "f":
        values = [f"{value:g}" for value in values]
    names = tuple(v.decode() if isinstance(v, bytes) else str(v) for v in values)
    return names if len(set(names)) == len(names) else None


def places_of(wanted: tuple[str, ...], names: tuple[str, ...] | None, source: str) -> Array:
    places = {name: i for i, name in enumerate(names or ())}
    if absent := [name for name in wanted if name not in places]:
        raise DataError(f"{source} lacks the columns {absent[:50]}. It has {list(places)[:50]}.")
    return np.array([places[name] for name in wanted])
