"""The interface of an input: a grid of rows, read in rectangular blocks.

A table's grid has one dimension and a raster's has several. A row's index is its place in the
whole grid, in C order, whatever the blocks are.
"""

import itertools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.data.copies import Copy
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import Array

Region = tuple[slice, ...]
#: The blocks' lengths along each dimension, as Dask writes chunks.
BlockSizes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Coordinates:
    """What places a grid's cells."""

    arrays: dict[str, Any] = field(default_factory=dict)  #: Each a `ConfirmedArray`, by name.
    grid_mapping: str | None = None  #: The array that holds the reference system.


class Ids(NamedTuple):
    """What exported labels call each row."""

    name: str
    values: Any  #: An array in the shape of the grid, which is read a slice at a time.
    sql_type: str  #: For ids that are stored as text: the type that they had, or "" if unknown.
    copy: Copy | None = None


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
    copy: Copy | None = None  #: The store that is read in its place, if it was converted.

    @property
    def n_rows(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes_read_per_row(self) -> int:
        """What a read holds for each row that it gives, with all that shares its stored chunks."""
        return self.n_features * self.dtype.itemsize

    @abstractmethod
    def block_sizes(self, rows: int) -> BlockSizes:
        """Blocks that are cheap to read, of about `rows` rows where there is a choice."""

    def own_blocks(self) -> tuple[int, ...] | None:
        """The caller's blocks along the rows, if a lazy result should have the same."""
        return None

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

    @abstractmethod
    def probe(self) -> None:
        """Raise if this process cannot see the data."""

    @abstractmethod
    def fingerprint(self, content: bool) -> list[str]:
        """A digest of the files of each stored array, as they are now."""


class SuppliedSource(Source):
    """An array of the caller's, whose blocks reach a task as its arguments."""

    def __init__(self, array: Any, name: str, feature_names: tuple[str, ...] | None = None) -> None:
        self.array = array
        self.name = name
        self.feature_names = feature_names
        self.shape = array.shape[:1]
        self.n_features = array.shape[1]
        self.dtype = array.dtype

    def __getstate__(self) -> dict[str, Any]:
        """Only the description travels with a task."""
        return {**vars(self), "array": None}

    @abstractmethod
    def supply(self, sizes: BlockSizes) -> tuple[dict[Any, Any], list[Any]]:
        """A Dask graph, and per block its values or a reference into that graph."""


def check_numbers(dtype: Any, name: str) -> None:
    if np.dtype(dtype).kind not in "biuf":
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
