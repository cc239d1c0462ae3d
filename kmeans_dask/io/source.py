"""`Source`, the interface through which the engine reads an input's rows.

A source's rows lie on a grid, which has one dimension for a table and several for a raster. They
are read in rectangular blocks. A row's index is its position in the whole grid, in C order,
whatever the blocks are.
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.backends.reference.rows import BYTES_PER_ROW, BYTES_PER_VALUE, SparseRows
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.io import cf, copies

if TYPE_CHECKING:
    from kmeans_dask.io.grids import FeatureMaps


#: `RowSizes` has a mark after this many bytes of rows, a quarter of a chunk. It then takes 16 kB
#: for each GB of rows.
_BYTES_BETWEEN_MARKS = 2**21
#: Row lengths to summarise at once. This many take about 12 MB.
LENGTHS_AT_ONCE = 2**18
#: The bins of the histogram of row sizes: one for each power of two.
_BINS = 64


class RowSizes(NamedTuple):
    """A summary of the sizes of sparse rows in bytes, small enough to send with each task.

    It is used to cut blocks of equal size, and to estimate memory.
    """

    marks: Array  #: Rising row numbers, from 0 to the number of rows.
    totals: Array  #: The bytes before each mark. Between two marks they are interpolated.
    bin_rows: Array  #: A histogram of the rows' sizes, with a bin for each power of two.
    bin_bytes: Array  #: The total bytes of the rows in each bin.

    @classmethod
    def of(cls, lengths: Array) -> "RowSizes":
        """Summarise rows, given the number of stored values in each."""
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
        """Join the summaries of consecutive row ranges into one."""
        marks, totals, bin_rows, bin_bytes = zip(*pieces, strict=True)
        # The sums are floats, so that `np.interp` need not convert them on each call.
        all_marks = np.cumsum(np.concatenate([[0.0], *map(np.diff, marks)]))
        all_totals = np.cumsum(np.concatenate([[0.0], *map(np.diff, totals)]))
        return cls(all_marks, all_totals, np.sum(bin_rows, axis=0), np.sum(bin_bytes, axis=0))

    def bytes_before(self, rows: Any) -> Array:
        """Estimate the total bytes of all rows before each given row number."""
        return np.interp(rows, self.marks, self.totals)

    def largest_block(self, sizes: Any) -> int:
        """Estimate the bytes of the largest block, given the number of rows in each block."""
        return int(np.diff(self.bytes_before(np.cumsum([0, *sizes]))).max())

    def split(self, rows: slice, n_bytes: int) -> list[int]:
        """Cut a row range into blocks of about `n_bytes` or less, and return their row counts."""
        first, last = self.bytes_before([rows.start, rows.stop])
        cuts = np.interp(np.arange(first, last, n_bytes)[1:], self.totals, self.marks)
        return np.diff(np.unique([rows.start, *cuts.astype(int), rows.stop])).tolist()

    def longest_rows(self, count: int) -> int:
        """Estimate the total bytes of the `count` longest rows."""
        rows, totals = (np.cumsum([0, *bins[::-1]]) for bins in (self.bin_rows, self.bin_bytes))
        return int(np.interp(count, rows, totals))


#: A rectangular block of a grid: one slice for each dimension.
Region = tuple[slice, ...]
#: The blocks' lengths along each dimension, as Dask writes chunks.
BlockSizes = tuple[tuple[int, ...], ...]


class Source:
    """A description of an input's rows, or of their weights or reference labels.

    A `StoredSource` is read by each worker, and a `SuppliedSource` is an array in the caller's
    process. Both pickle without their values.
    """

    name: str  #: The input's name in messages.
    shape: tuple[int, ...]  #: The shape of the grid of rows, without the feature axis.
    n_features: int
    dtype: np.dtype[Any]
    feature_names: cf.Names = None
    #: Whether the input declares a nodata value. That value is read as NaN, and rows that have it
    #: are always skipped.
    masked: bool = False
    dims: tuple[str, ...] | None = None  #: The names of the grid's dimensions.
    #: Whether the caller holds all rows in memory, and so has room for all their labels.
    in_memory: bool = False
    #: Whether a read briefly holds a second form of the block, such as its compressed bytes.
    decodes: bool = True
    is_remote: bool = False  #: Whether each read waits for another machine.
    #: Whether the rows lie uncompressed in memory or in local files, so that a cached copy would be
    #: no faster to read.
    lies_ready: bool = False
    copy: copies.Copy | None = None  #: The converted copy that is read instead of a text table.
    sparse_row_bytes: int | None = None  #: The mean bytes of a sparse row. None for dense rows.
    maps: "FeatureMaps | None" = None  #: The map's layout, if each row is a flattened map.
    #: An xarray object with the rows' coordinates, if the caller passed xarray data.
    cube: Any = None
    #: Whether a reader continues fast from where it stopped, and is slow to seek elsewhere.
    reads_in_order: bool = False
    reader_bytes: int = 0  #: The bytes that each reader holds, besides its blocks.
    resident_bytes: int = 0  #: The bytes that the source holds once in each process.
    #: The part of the stored grid that `select` chose. It is never changed in place.
    window: cf.Window = {}  # noqa: RUF012
    grid: cf.Coordinates = cf.Coordinates()  #: What `coordinates` returns.

    @functools.cached_property
    def is_raster(self) -> bool:
        """Whether the rows are cells of one or more grids. A source that joins grids sets it."""
        return len(self.shape) > 1

    @property
    def n_rows(self) -> int:
        """The number of rows, which for a raster is the number of cells."""
        return math.prod(self.shape)

    @property
    def bytes_read_per_row(self) -> int:
        """The bytes that a read holds per row, including unused values in the same chunks."""
        return self.row_bytes(self.dtype.itemsize)

    @property
    def is_sparse(self) -> bool:
        return self.sparse_row_bytes is not None

    @property
    def can_be_centred(self) -> bool:
        """Whether the mean can be subtracted from the rows. It would make sparse rows dense."""
        return not self.is_sparse

    @functools.cached_property
    def row_sizes(self) -> RowSizes | None:
        """The sizes of sparse rows, or None for dense ones. The first use may read the input."""
        return RowSizes.joined(map(RowSizes.of, self.row_lengths())) if self.is_sparse else None

    def row_lengths(self) -> Iterable[Array]:
        """Yield the number of stored values in each sparse row, for one row range at a time."""
        raise NotImplementedError

    def row_bytes(self, itemsize: int) -> int:
        """Return the mean bytes of a row. `itemsize` is the size of a value in a dense row."""
        return self.sparse_row_bytes or self.n_features * itemsize

    def require_dense(self, what: str) -> None:
        """Raise if the rows are sparse. `what` names the setting that needs dense rows."""
        if self.is_sparse:
            raise SettingError(
                f"{what} cannot work on sparse rows, and {self.name} is sparse. Sparse rows "
                "work with Lloyd's algorithm or mini-batches, and the Euclidean or cosine "
                "distance. For anything else, reduce them to dense rows first, such as by "
                "truncated SVD."
            )

    def block_sizes(self, rows: int) -> BlockSizes:
        """Return block sizes that are cheap to read, with about `rows` rows if possible."""
        return regular_blocks(self.shape, (1,), rows)

    def own_blocks(self) -> tuple[int, ...] | None:
        """Return the number of rows in each chunk of the caller's Dask array, or None.

        Lazy results, such as labels, get the same chunks. None means that there are none to match.
        """
        return None

    def task_cuts(self) -> list[int] | None:
        """Return the row numbers at which a new reader can start without reading earlier rows.

        None means that it can start at any row.
        """
        return None

    def placed(self, result: Any) -> Any:
        """Give a per-row result the shape and coordinates of the caller's xarray input, if any."""
        if self.cube is None:
            return result
        import xarray

        dims = (*self.cube.dims, "column")[: self.cube.ndim + result.ndim - 1]
        values = result.reshape(*self.cube.shape, *result.shape[1:])
        return xarray.DataArray(values, self.cube.coords, dims).rename(None)

    def flattened(self, numbers: Any) -> Any:
        """Flatten weights or labels that are shaped like the caller's xarray input, if any."""
        if self.cube is None:
            return numbers
        if hasattr(numbers, "broadcast_like"):
            numbers = numbers.broadcast_like(self.cube).reindex_like(self.cube)
            numbers = numbers.transpose(*self.cube.dims, ...).data
        return numbers.reshape(-1) if getattr(numbers, "shape", 0) == self.cube.shape else numbers

    def coordinates(self) -> cf.Coordinates:
        """Return the coordinates of the grid, such as a raster's x and y."""
        return self.grid

    def cropped(self, window: cf.Window) -> "Source":
        """Return the rows within a window, if the source has dimensions with those names."""
        return self

    def locate(self, row: int, column: int | None = None) -> str:
        """Describe a row or one of its values for a message, as in "row 7, column 'age'"."""
        place = f"row {row}"
        if len(self.shape) > 1:
            place = f"cell {tuple(int(i) for i in np.unravel_index(row, self.shape))}"
        if column is None:
            return place
        return f"{place}, column {self.feature_names[column] if self.feature_names else column!r}"


class StoredSource(Source, ABC):
    """A source in files or an object store, which each worker reads for itself.

    A subclass defines `read`, or else `reader` if it keeps something from one read to the next.
    """

    def read(self, region: Region) -> Array:
        """Return the values of a block, with shape (rows, features)."""
        return self.reader()(region)

    def reader(self) -> Callable[[Region], Array]:
        """Return a function like `read`, for one thread that mostly reads consecutive blocks."""
        return self.read

    @abstractmethod
    def probe(self) -> None:
        """Raise if this process cannot see the data."""


class SuppliedSource(Source, ABC):
    """A source that is the caller's own array. Tasks receive its blocks as arguments."""

    def __init__(self, array: Any, name: str, feature_names: cf.Names = None) -> None:
        self.array, self.name, self.feature_names = array, name, feature_names
        self.shape, self.n_features = array.shape[:1], array.shape[1]
        self.dtype = np.dtype(np.float32) if is_bfloat16(array.dtype) else array.dtype
        if isinstance(array, SparseRows):
            self.sparse_row_bytes = sparse_row_bytes(len(array.values), len(array))

    def __getstate__(self) -> dict[str, Any]:
        """Leave the array's values out when the source is pickled for a worker."""
        return {**vars(self), "array": None, "cube": None}

    def row_lengths(self) -> Iterable[Array]:
        for (rows,) in regions(regular_blocks(self.shape, (1,), LENGTHS_AT_ONCE)):
            yield np.diff(self.array.starts[rows.start : rows.stop + 1])

    @abstractmethod
    def supply(self, sizes: BlockSizes) -> tuple[dict[Any, Any], list[Any]]:
        """Return a Dask graph, and a list with one item for each block that `sizes` describes.

        Each item is the block's values, or a reference to the task in that graph that yields them.
        """


def sparse_row_bytes(n_values: int, n_rows: int) -> int:
    """Return the mean bytes of a sparse row, rounded up.

    `n_values` is the number of stored values in all `n_rows` rows together.
    """
    return BYTES_PER_ROW + ceil_div(n_values * BYTES_PER_VALUE, max(n_rows, 1))


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    """Return whether a dtype is the bfloat16 of ml_dtypes, without importing that package."""
    return dtype.kind == "V" and dtype.name == "bfloat16"


def check_numbers(dtype: Any, name: str) -> None:
    """Raise unless the dtype is boolean, integer or floating. `name` is the array's name."""
    if np.dtype(dtype).kind not in "biuf" and not is_bfloat16(dtype):
        rule = "Only real numbers can be clustered, or be an array of weights or known labels"
        raise DataError(f"{name} holds {dtype} values. {rule}.")


def regular_blocks(shape: tuple[int, ...], unit: tuple[int, ...], rows: int) -> BlockSizes:
    """Return the sizes of blocks of about `rows` rows that cover a grid.

    Each block is a whole multiple of `unit`, the shape of a stored chunk. Blocks grow along the
    last dimension first.
    """
    block = [min(side, length) for side, length in zip(unit, shape, strict=True)]
    for axis in reversed(range(len(shape))):
        block[axis] = min(shape[axis], block[axis] * max(1, rows // math.prod(block)))
    return tuple(
        tuple(min(side, length - start) for start in range(0, length, side))
        for side, length in zip(block, shape, strict=True)
    )


def regions(sizes: BlockSizes) -> list[Region]:
    """Return the slices of every block, in C order."""
    edges = (itertools.pairwise((0, *itertools.accumulate(side))) for side in sizes)
    return list(itertools.product(*([slice(*ends) for ends in side] for side in edges)))


def region_shape(region: Region) -> tuple[int, ...]:
    """Return the length of a block along each dimension."""
    return tuple(side.stop - side.start for side in region)


def row_indices(shape: tuple[int, ...], region: Region, places: Array) -> Array:
    """Convert row positions within a block to row indices in the whole grid.

    `shape` is the grid's shape, and `region` is the block. `places` and the result are both flat
    indices, in C order.
    """
    if len(shape) == 1:
        return places + region[0].start
    within = np.unravel_index(places, region_shape(region))
    cells = [index + side.start for index, side in zip(within, region, strict=True)]
    return np.asarray(np.ravel_multi_index(cells, shape))


def names_from(coordinate: Array) -> cf.Names:
    """Return a coordinate's values as feature names, or None if they repeat or are 0, 1, 2 ..."""
    values = coordinate.tolist()
    if coordinate.dtype.kind not in "OSTUiuf" or values == list(range(len(values))):
        return None
    if coordinate.dtype.kind == "f":
        values = [f"{value:g}" for value in values]
    names = tuple(v.decode() if isinstance(v, bytes) else str(v) for v in values)
    return names if len(set(names)) == len(names) else None


def positions_of(wanted: tuple[Any, ...], names: tuple[Any, ...] | None, source: str) -> Array:
    """Return each wanted column's position in `names`. Raise if one is absent or occurs twice.

    `source` is the input's name in messages.
    """
    places, counts = {name: i for i, name in enumerate(names or ())}, Counter(names or ())
    if absent := [name for name in wanted if name not in places]:
        raise DataError(f"{source} lacks the columns {absent[:50]}. It has {list(places)[:50]}.")
    if repeated := [name for name in wanted if counts[name] > 1]:
        raise DataError(f"{source} has several columns named {repeated[0]!r}. Rename all but one.")
    return np.array([places[name] for name in wanted])
