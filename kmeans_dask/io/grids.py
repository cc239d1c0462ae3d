"""Stored arrays of any rank as sources of rows.

A format implements `ArrayReader` for one stored array. `GridSource` then takes the features along
one axis of an array, or from one array each. If several dimensions hold features, each row is a
map, and each cell of the map is a feature.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import MOST_FEATURES, Array, ceil_div
from kmeans_dask.errors import AmbiguousInputError, DataError, SettingError
from kmeans_dask.io import cf, source
from kmeans_dask.io.cf import Coordinates, LazyArray, Names, Window
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.resources import map_with_fallback
from kmeans_dask.io.source import BlockSizes, Region, StoredSource
from kmeans_dask.progress import tracked


class ArrayReader(LazyArray):
    """One stored array of numbers, which are read decoded. It must pickle without its values."""

    name: str
    is_regular: bool = True  #: Whether all chunks have the shape `unit`.
    # These five mean the same as in `Source`.
    window: Window = {}  # noqa: RUF012  It is never changed in place.
    masked: bool = False
    decodes: bool = True
    is_remote: bool = False
    lies_ready: bool = False

    @abstractmethod
    def probe(self) -> None:
        """Raise if this process cannot see the array."""

    def names_along(self, axis: int) -> Names:
        """Return the feature names along an axis, or None if it has none."""
        return None

    def coordinates(self, dims: tuple[str, ...]) -> Coordinates:
        """Return the coordinates that lie along the given dimensions."""
        return Coordinates()


class CroppedArray(ArrayReader):
    """The part of an array or a coordinate that lies within a window."""

    is_regular = False  # The window may begin inside a stored chunk.

    def __init__(self, array: Any, window: Window) -> None:
        self._array, self.window = array, window
        sides = zip(array.dims or (None,) * len(array.shape), array.shape, strict=True)
        self._ranges = [window.get(dim or "", range(side)) for dim, side in sides]
        self.shape = tuple(map(len, self._ranges))
        for key in ("name", "dims", "unit", "dtype", "attributes", "masked", "is_remote"):
            setattr(self, key, getattr(array, key, None))

    def read(self, selection: tuple[Any, ...]) -> Array:
        moved = (
            slice(own[side].start, own[side].stop) if isinstance(side, slice) else side + own.start
            for own, side in zip(self._ranges, selection, strict=True)
        )
        return self._array.read(tuple(moved))

    def probe(self) -> None:
        self._array.probe()

    def names_along(self, axis: int) -> Names:
        names, own = self._array.names_along(axis), self._ranges[axis]
        return names and names[own.start : own.stop]

    def coordinates(self, dims: tuple[str, ...]) -> Coordinates:
        found = self._array.coordinates(dims)
        arrays = {name: CroppedArray(array, self.window) for name, array in found.arrays.items()}
        return Coordinates(arrays, found.grid_mapping)


def _selected(array: ArrayReader, options: ReadOptions) -> ArrayReader:
    """Return the part of an array that `options.select` chooses."""
    if not options.select:
        return array
    coordinates = array.coordinates(array.dims).arrays if array.dims else {}
    return CroppedArray(array, cf.window_of(coordinates, options.select, array.name))


#: Values to read at once in the search for cells that are always missing: 32 MB of float64.
_BLOCK_VALUES = 2**22


class FeatureMaps:
    """The layout of an input in which each row is a whole map, such as one day's temperatures.

    Each cell of the map is a feature. This records which cells are used, and their names. `name` is
    the input's name in messages, and `sides` gives the length of each of the map's dimensions.
    `options.columns` selects cells by name. Without it, `find_present`, if given, returns a mask of
    the cells that have a value in some row, and the other cells are left out.
    """

    def __init__(
        self,
        name: str,
        sides: dict[str, int],
        coordinates: Coordinates,
        options: ReadOptions,
        find_present: Callable[[], Array] | None,
    ) -> None:
        self.dims, self.shape = tuple(sides), tuple(sides.values())
        self.coordinates = coordinates
        if (size := math.prod(self.shape)) > MOST_FEATURES:
            raise DataError(
                f"{name} has maps of {size:,} cells, and the limit is {MOST_FEATURES:,} features. "
                "Coarsen them, or cut out a region."
            )
        self.cells = np.arange(size)  #: Each feature's index in the flattened map.
        names = self._names(unpack=True)
        if options.columns:
            # A saved model may know the values of packed coordinates as they are stored.
            names = cf.matching_names(options.columns, names, self._names(unpack=False)) or names
            self.cells = source.positions_of(options.columns, names, name)
        elif find_present and options.may_read_rows:
            self.cells = np.flatnonzero(find_present())
            if n_empty := size - len(self.cells):
                options.listener.notice(f"Left out: {n_empty:,} cells that no row has a value in.")
        #: Features are named by their coordinates, so that other data is matched cell by cell.
        self.names = tuple(names[cell] for cell in self.cells.tolist())

    def _names(self, unpack: bool) -> tuple[str, ...]:
        """Return each cell's name, such as "lat=50 lon=8".

        With `unpack`, the CF scale and offset are applied to all coordinates but times.
        """
        sides = []
        for dim, places in zip(self.dims, np.unravel_index(self.cells, self.shape), strict=True):
            coordinate, labels = self.coordinates.arrays.get(dim), None
            if coordinate and coordinate.dims == (dim,):
                is_decoded = unpack and not cf.holds_times(coordinate.attributes)
                values = coordinate.decoded() if is_decoded else coordinate.whole()
                labels = source.names_from(values)
            sides.append([f"{dim}={labels[i] if labels else i}" for i in places.tolist()])
        return tuple(map(" ".join, zip(*sides, strict=True)))

    def of(self, rows: Array) -> Array:
        """Reshape rows to maps, with NaN in the cells that are not features."""
        maps = np.full((len(rows), math.prod(self.shape)), np.nan)
        maps[:, self.cells] = rows
        return maps.reshape(len(rows), *self.shape)


#: The axis or axes along which an array has its features, or None if it is one feature.
_Axis = int | tuple[int, ...] | None


class GridSource(StoredSource):
    """The rows of one or more stored arrays of the same shape.

    With a `feature_axis`, there is one array, and its features lie along that axis. If that is a
    tuple of axes, each row is a map, and its cells are the features. If it is None, each array is
    one feature.
    """

    def __init__(
        self, name: str, arrays: Sequence[ArrayReader], feature_axis: _Axis, names: Names = None
    ) -> None:
        first = arrays[0]
        for array in arrays:
            _check_alike(first, array)
        self.name, self.arrays = name, arrays
        self.feature_axis, self.feature_names = feature_axis, names
        axes = [] if feature_axis is None else np.ravel(feature_axis).tolist()
        #: The bands to read along each feature axis.
        self._bands: dict[int, slice | Array] = {axis: slice(0, first.shape[axis]) for axis in axes}
        self._taken: Array | None = None  #: The features' positions among the bands that are read.
        self.shape = self._on_grid(first.shape)
        self.dims = self._on_grid(first.dims) if first.dims else None
        units = (self._on_grid(array.unit) for array in arrays)
        #: The shape of the smallest block that is as large as every array's chunks.
        self._unit = tuple(map(max, zip(*units, strict=True)))
        self.n_features = len(arrays) * math.prod(first.shape[axis] for axis in axes)
        self.dtype = np.result_type(*(array.dtype for array in arrays))
        self.decodes = len(arrays) > 1 or len(axes) > 1 or first.decodes
        self.is_remote = any(array.is_remote for array in arrays)
        self.lies_ready = len(axes) <= 1 and all(array.lies_ready for array in arrays)
        self.masked = any(array.masked for array in arrays)
        self.window = first.window
        self.grid = first.coordinates(self.dims) if self.dims else Coordinates()

    def take(self, places: Array, names: Names) -> None:
        """Keep only the features at positions `places` of the feature axis, in that order.

        This changes the source in place. `names` become its feature names.
        """
        self._taken = places
        # Reading by index is slower than a slice, so it must skip at least half of the bands.
        if 2 * len(places) <= self.n_features:
            [axis] = self._bands
            self._bands[axis], self._taken = np.unique(places, return_inverse=True)
            self.lies_ready = False
        self.feature_names, self.n_features = names, len(places)

    def _on_grid(self, by_axis: Sequence[Any]) -> tuple[Any, ...]:
        """Drop the feature axes from a tuple that has one item for each axis."""
        return tuple(value for axis, value in enumerate(by_axis) if axis not in self._bands)

    @property
    def _bands_decoded(self) -> int:
        """The number of values of one array that a read must decode for each row.

        It includes unused features that share a stored chunk with used ones.
        """
        array, count = self.arrays[0], 1
        for axis, wanted in self._bands.items():
            depth, length = array.unit[axis], array.shape[axis]
            bands = np.arange(length)[wanted]
            in_chunks = depth * len(np.unique(bands // depth))
            count *= in_chunks if array.is_regular else min(length, len(bands) * depth)
        return count

    @property
    def bytes_read_per_row(self) -> int:
        block = tuple(map(min, self._unit, self.shape))
        # The arrays are read one after another, so only the largest counts.
        largest = max(self._cells_decoded(x, block) * x.dtype.itemsize for x in self.arrays)
        decoded = ceil_div(largest * self._bands_decoded, math.prod(block))
        return max(decoded, super().bytes_read_per_row)

    def _cells_decoded(self, array: ArrayReader, block: tuple[int, ...]) -> int:
        """Return the most grid cells that must be decoded to read a block of shape `block`.

        Every stored chunk of `array` that the block touches counts in full.
        """
        cells = 1
        for side, chunk, length in zip(block, self._on_grid(array.unit), self.shape, strict=True):
            is_aligned = side == length or (array.is_regular and side % chunk == 0)
            count = min(ceil_div(side, chunk) + (not is_aligned), ceil_div(length, chunk))
            cells *= count * chunk
        return cells

    def block_sizes(self, rows: int) -> BlockSizes:
        """Return the sizes of blocks of about `rows` rows, in whole stored chunks.

        Blocks get fewer rows if unused features must be decoded with the selected ones.
        """
        if self._taken is not None:
            rows //= max(1, self._bands_decoded // self.n_features)
        return source.regular_blocks(self.shape, self._unit, rows)

    def read(self, region: Region) -> Array:
        n_rows = math.prod(source.region_shape(region))
        if not (axes := list(self._bands)):
            return np.stack([array.read(region).reshape(n_rows) for array in self.arrays], axis=1)
        selection: list[slice | Array] = list(region)
        for axis in sorted(axes):
            selection.insert(axis, self._bands[axis])
        values = np.moveaxis(self.arrays[0].read(tuple(selection)), axes, range(-len(axes), 0))
        if self.maps:
            return values.reshape(n_rows, -1).take(self.maps.cells, axis=1)
        values = values if self._taken is None else values[..., self._taken]
        return values.reshape(n_rows, self.n_features)

    def cropped(self, window: Window) -> "GridSource":
        arrays = [CroppedArray(array, window) for array in self.arrays]
        return GridSource(self.name, arrays, self.feature_axis, self.feature_names)

    def probe(self) -> None:
        for array in self.arrays:
            array.probe()


def source_of(array: ArrayReader, options: ReadOptions, names: Names = None) -> GridSource:
    """Return the rows of one array, with the features that `options` selects.

    `names` are the names along its last axis, if they are stored apart from the array.
    """
    array, dims = _selected(array, options), array.dims or ()
    coordinates = array.coordinates(dims).arrays if dims and options.feature_dim is None else {}
    axes = feature_axes(array.name, len(array.shape), dims, coordinates, options)
    if axes[1:]:
        return _maps_of(array, axes, options)
    axis = axes[0] if axes else None
    if axis != len(array.shape) - 1 or names is None:
        names = None if axis is None else array.names_along(axis)
    rows = GridSource(array.name, [array], axis, names)
    places, picked = picked_columns(names, options, array.name)
    if places is not None:
        rows.take(places, picked)
    return rows


def _maps_of(array: ArrayReader, axes: tuple[int, ...], options: ReadOptions) -> GridSource:
    """Return the rows of an array in which each row is a map along the feature `axes`."""
    sides = {array.dims[axis] if array.dims else f"dim_{axis}": array.shape[axis] for axis in axes}
    coordinates = array.coordinates(tuple(sides)) if array.dims else Coordinates()
    rows = GridSource(array.name, [array], axes)
    may_drop = (options.skip_missing or array.masked) and array.dtype.kind == "f"
    find = functools.partial(_find_present, rows, options) if may_drop else None
    rows.maps = maps = FeatureMaps(array.name, sides, coordinates, options, find)
    rows.feature_names, rows.n_features = maps.names, len(maps.names)
    return rows


def _find_present(rows: GridSource, options: ReadOptions) -> Array:
    """Scan a source, and return a mask of the features that have a value in some row."""
    blocks = source.regions(rows.block_sizes(_BLOCK_VALUES // rows.n_features))
    found = map_with_fallback(options.map_on_workers, functools.partial(_present_in, rows), blocks)
    found = tracked(found, "Looking for cells with values", len(blocks), "blocks")
    return functools.reduce(np.logical_or, found, np.zeros(rows.n_features, bool))


def _present_in(rows: GridSource, region: Region) -> Array:
    """Return a mask of the features that have a value in some row of one block."""
    return np.asarray(~np.isnan(rows.read(region)).all(axis=0))


def stack_of(
    name: str, arrays: Sequence[ArrayReader], names: Names, options: ReadOptions
) -> GridSource:
    """Return the rows of an input in which each array is one feature. `names` are the features'."""
    return GridSource(name, [_selected(array, options) for array in arrays], None, names)


def coordinate_names(coordinate: LazyArray | None, wanted: Names) -> Names:
    """Return a coordinate's values as feature names, or None if it has no usable names.

    Times are not used, because later data has other times. `wanted` holds the names that the caller
    asks for, if any. The values have their CF scale and offset applied, unless `wanted` matches
    only the stored values, as a saved model's names may.
    """
    if coordinate is None or cf.holds_times(coordinate.attributes):
        return None
    choices = map(source.names_from, (coordinate.decoded(), coordinate.whole()))
    return cf.matching_names(wanted, *choices)


def picked_columns(names: Names, options: ReadOptions, name: str) -> tuple[Array | None, Names]:
    """Return the positions in `names` of the features in `options.columns`, and their names.

    `names` are the names of all the input's features, if it has any. The positions are None if all
    features are taken in their stored order. `name` is the input's name in messages.
    """
    if options.columns and not names and not options.positional:
        raise DataError(f"The features of {name} have no names. Leave `columns` out.")
    if not names or not options.columns or options.columns == names:
        return None, names
    return source.positions_of(options.columns, names, name), options.columns


def is_transposed(options: ReadOptions, name: str, dims: tuple[Any, ...] = ()) -> bool:
    """Return whether `options.feature_dim` puts a matrix's features along its first axis.

    `name` is the matrix's name in messages, and `dims` are its dimension names, if it has any.
    Raise if `feature_dim` is neither of its two dimensions.
    """
    if (wanted := options.feature_dim) is None:
        return False
    if (axis := dims.index(wanted) if wanted in dims else wanted) in range(-2, 2):
        return axis in (0, -2)
    has = f"the dimensions {dims}" if dims else "two dimensions without names, 0 and 1"
    raise SettingError(f"feature_dim is {wanted!r}, but {name} has {has}.")


def column_source(array: ArrayReader, shape: tuple[int, ...]) -> GridSource:
    """Return an array of one number per row, such as weights, as a source with one feature.

    `shape` is that of the input's grid of rows. The array may have one more axis at the end, of
    length 1.
    """
    return GridSource(array.name, [array], len(shape) if array.shape == (*shape, 1) else None)


def _check_alike(first: ArrayReader, array: ArrayReader) -> None:
    """Raise unless an array has the first array's shape and dimensions."""
    compared = {"the dimensions": (first.dims, array.dims), "shape": (first.shape, array.shape)}
    for what, (wanted, found) in compared.items():
        if wanted is not None and found not in (wanted, None):
            raise DataError(
                f"{first.name} has {what} {wanted} and {array.name} has {what} {found}. Arrays "
                "that are used together need one shape, and the same dimensions in one order."
            )


def feature_axes(
    name: str, rank: int, dims: Sequence[Any], coordinates: Mapping[Any, Any], options: ReadOptions
) -> tuple[int, ...]:
    """Return the axes that hold an array's features, or () if it is a single feature.

    `options.feature_dim` decides if it is set. Otherwise the features lie along the last axis. But
    if that is the x or y of a map, as judged from `dims` and `coordinates`, they lie along the
    dimension that is neither. `name` is the array's name in messages, and `rank` is its number of
    dimensions.
    """
    wanted = options.feature_dim
    if rank == 0:
        raise DataError(f"{name} is a single number, not an array of points.")
    if wanted is None and (plane := cf.map_dims(dims, coordinates)) and dims[-1] in plane:
        others = [dim for dim in dims if dim not in plane]
        if len(others) > 1:
            raise AmbiguousInputError(
                f"{name} has the dimensions {dims}. Name the features with `feature_dim`.",
                {"feature_dim": others[-1]},
            )
        features = f"features along {others[0]!r}" if others else "one band"
        options.listener.notice(f"{name} is a map, with {features}.")
        return tuple(map(dims.index, others))
    if wanted is None:
        if rank > 2 or (rank == 2 and dims not in ((), ("row", "feature"))):
            options.listener.notice(
                f"The features of {name} are taken along its last dimension, "
                f"{dims[-1] if dims else rank - 1!r}. To choose another, set `feature_dim`."
            )
        return (rank - 1,) if rank > 1 else ()
    each = [wanted] if isinstance(wanted, str) or not isinstance(wanted, Sequence) else wanted
    known = [dim for dim in each if dim in dims or dim in range(-rank, rank)]
    axes = tuple(dims.index(dim) if isinstance(dim, str) else dim % rank for dim in known)
    if 0 < len(set(axes)) == len(each) < rank:
        return axes
    has = f"the dimensions {dims}" if dims else f"{rank} dimensions without names, counted from 0"
    raise DataError(
        f"feature_dim is {wanted!r}, but {name} has {has}. Name some of those, each once, and "
        "leave at least one for the rows."
    )


def check_stacking(options: ReadOptions, name: str, dims: tuple[Any, ...]) -> None:
    """Raise if `feature_dim` is set for an input in which each variable is one feature.

    `name` is the input's name in messages, and `dims` are the variables' dimensions. "band" and
    "variable", the usual names for a stack of variables, get only a warning, unless they are in
    `dims`.
    """
    if (wanted := options.feature_dim) is None:
        return
    if wanted not in ("band", "variable") or wanted in dims:
        raise SettingError(
            f"`columns` names variables of {name}, each of which is one feature, so `feature_dim` "
            f"cannot be {wanted!r}. Leave it out, or name one variable with `array` to take the "
            "features along one of its dimensions."
        )
    options.listener.warning(
        f"The variables of {name} have no dimension {wanted!r}, so `feature_dim` is taken to be "
        "the one that they are stacked along. Leave it out."
    )
