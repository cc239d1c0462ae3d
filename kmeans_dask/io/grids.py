"""The interface of a stored array, and several that follow one another as one.

Several feature dimensions: each row is a map, and each of its cells a feature.

Stored arrays of any rank, with the features along one axis or in one array each.
"""

import bisect
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import MOST_FEATURES, Array, ceil_div
from kmeans_dask.errors import AmbiguousInputError, DataError, SettingError
from kmeans_dask.io.cf import Coordinate, Coordinates, holds_times, map_dims, matching_names
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.resources import wherever_possible
from kmeans_dask.io.source import (
    BlockSizes,
    Region,
    StoredSource,
    check_numbers,
    names_from,
    places_of,
    region_shape,
    regions,
    regular_blocks,
)


class ArrayReader(ABC):
    """One stored array. It must pickle without its values."""

    name: str
    shape: tuple[int, ...]
    unit: tuple[int, ...]  #: The shape of the smallest read.
    is_regular: bool = True  #: Whether reads begin at multiples of `unit`.
    dtype: np.dtype[Any]
    dims: tuple[str, ...] | None = None
    masked: bool = False
    decodes: bool = True  #: See `Source`, as for the next two.
    is_remote: bool = False
    lies_ready: bool = False

    @abstractmethod
    def read(self, selection: tuple[Any, ...]) -> Array:
        """A slice along each axis, or along one of them sorted indices.

        It raises unless what is stored is whole, and still has the shape and type above.
        """

    @abstractmethod
    def probe(self) -> None: ...

    def names_along(self, axis: int) -> tuple[str, ...] | None:
        return None

    def coordinates(self, dims: tuple[str, ...]) -> Coordinates:
        return Coordinates()


class StackedLayer(ArrayReader):
    """Along the first axis, which cannot hold the features."""

    def __init__(self, name: str, layers: Sequence[ArrayReader]) -> None:
        first = layers[0]
        for layer in layers:
            if layer.shape[1:] != first.shape[1:] or not layer.shape:
                raise DataError(
                    f"{layer.name} has shape {layer.shape}, and {first.name} has {first.shape}. "
                    "Files of one input may differ only in their rows. Correct it, or leave it out."
                )
        self.name = name
        self._layers = layers
        self._starts = [0, *itertools.accumulate(layer.shape[0] for layer in layers)]
        self.shape = (self._starts[-1], *first.shape[1:])
        self.unit = first.unit
        self.dtype = np.result_type(*{layer.dtype for layer in layers})
        self.masked = any(layer.masked for layer in layers)
        self.is_remote = first.is_remote
        self.lies_ready = first.lies_ready

    def read(self, selection: tuple[Any, ...]) -> Array:
        at, stop = selection[0].start, selection[0].stop
        pieces = []
        while at < stop:
            number = bisect.bisect_right(self._starts, at) - 1
            first = self._starts[number]
            end = min(stop, self._starts[number + 1])
            own = (slice(at - first, end - first), *selection[1:])
            pieces.append(self._layers[number].read(own))
            at = end
        if len(pieces) > 1:
            return np.concatenate(pieces, dtype=self.dtype)
        return pieces[0].astype(self.dtype, copy=False)

    def probe(self) -> None:
        for layer in (self._layers[0], self._layers[-1]):
            layer.probe()


#: Values in a block, while the cells that are never present are sought: 32 MB of float64.
_BLOCK_VALUES = 2**22


class FeatureMaps:
    def __init__(
        self,
        name: str,
        sides: dict[str, int],
        coordinates: Coordinates,
        options: ReadOptions,
        find_present: Callable[[], Array] | None,
    ) -> None:
        """`find_present` says which cells have a value in some row, if the others are to go."""
        self.dims, self.shape = tuple(sides), tuple(sides.values())
        self.coordinates = coordinates
        if (size := math.prod(self.shape)) > MOST_FEATURES:
            raise DataError(
                f"{name} has maps of {size:,} cells, and the limit is {MOST_FEATURES:,} features. "
                "Coarsen them, or cut out a region."
            )
        self.cells = np.arange(size)  #: Each feature's place in the flat map.
        names = self._names(unpack=True)
        if options.columns:
            # A saved model may know the values of packed coordinates as they are stored.
            names = matching_names(options.columns, names, self._names(unpack=False)) or names
            self.cells = places_of(options.columns, names, name)
        elif find_present and options.may_read_rows:
            self.cells = np.flatnonzero(find_present())
            if n_dropped := size - len(self.cells):
                options.listener.notice(
                    f"Left out: {n_dropped:,} cells that no row has a value in."
                )
        #: By their coordinates, so that other data is matched cell by cell.
        self.names = tuple(names[cell] for cell in self.cells.tolist())

    def _names(self, unpack: bool) -> tuple[str, ...]:
        sides = []
        for dim, places in zip(self.dims, np.unravel_index(self.cells, self.shape), strict=True):
            coordinate, labels = self.coordinates.arrays.get(dim), None
            if coordinate and coordinate.dims == (dim,):
                is_decoded = unpack and not holds_times(coordinate.attributes)
                labels = names_from(coordinate.decoded() if is_decoded else coordinate.whole())
            sides.append([f"{dim}={labels[i] if labels else i}" for i in places.tolist()])
        return tuple(map(" ".join, zip(*sides, strict=True)))

    def of(self, rows: Array) -> Array:
        """With NaN in the cells that are no features."""
        maps = np.full((len(rows), math.prod(self.shape)), np.nan)
        maps[:, self.cells] = rows
        return maps.reshape(len(rows), *self.shape)


class MapsLayer(ArrayReader):
    """A layer with some of its axes as one, which comes last."""

    def __init__(self, layer: ArrayReader, axes: tuple[int, ...], options: ReadOptions) -> None:
        self._layer = layer
        self._axes = axes
        self._others = [axis for axis in range(len(layer.shape)) if axis not in axes]
        self._grid = tuple(layer.shape[axis] for axis in self._others)
        self.name, self.dtype, self.masked = layer.name, layer.dtype, layer.masked
        self.is_remote, self.is_regular = layer.is_remote, layer.is_regular
        dims = layer.dims or tuple(f"dim_{axis}" for axis in range(len(layer.shape)))
        sides = {dims[axis]: layer.shape[axis] for axis in axes}
        self.unit = (*(layer.unit[axis] for axis in self._others), math.prod(sides.values()))
        may_drop = (options.skip_missing or layer.masked) and layer.dtype.kind == "f"
        find = functools.partial(self._find_present, options) if may_drop else None
        coordinates = layer.coordinates(tuple(sides)) if layer.dims else Coordinates()
        self.maps = FeatureMaps(self.name, sides, coordinates, options, find)
        self.shape = (*self._grid, len(self.maps.cells))
        self.dims = layer.dims and (*(dims[axis] for axis in self._others), "cell")

    def _find_present(self, options: ReadOptions) -> Array:
        blocks = regions(regular_blocks(self._grid, self.unit[:-1], _BLOCK_VALUES // self.unit[-1]))
        found = wherever_possible(options.spread, self._present_in, blocks)
        return functools.reduce(np.logical_or, found, np.zeros(self.unit[-1], bool))

    def _present_in(self, region: Region) -> Array:
        return np.asarray(
            ~np.isnan(self._whole_maps(region).reshape(-1, self.unit[-1])).all(axis=0)
        )

    def _whole_maps(self, region: Region) -> Array:
        selection = [slice(0, side) for side in self._layer.shape]
        for axis, side in zip(self._others, region, strict=True):
            selection[axis] = side
        values = self._layer.read(tuple(selection)).transpose(*self._others, *self._axes)
        return values.reshape(*values.shape[: len(region)], -1)

    def read(self, selection: tuple[Any, ...]) -> Array:
        return self._whole_maps(selection[:-1]).take(self.maps.cells[selection[-1]], axis=-1)

    def probe(self) -> None:
        self._layer.probe()

    def coordinates(self, dims: tuple[str, ...]) -> Coordinates:
        return self._layer.coordinates(dims)


class GridSource(StoredSource):
    def __init__(
        self,
        name: str,
        layers: Sequence[ArrayReader],
        feature_axis: int | None,
        feature_names: tuple[str, ...] | None = None,
    ) -> None:
        first = layers[0]
        for layer in layers:
            _check_alike(first, layer)
        self.name = name
        self.layers = layers
        self.feature_axis = feature_axis
        self.feature_names = feature_names
        self.shape = self._on_grid(first.shape)
        self.dims = self._on_grid(first.dims) if first.dims else None
        self.n_features = len(layers) if feature_axis is None else first.shape[feature_axis]
        self.dtype = np.result_type(*(layer.dtype for layer in layers))
        self.decodes = len(layers) > 1 or first.decodes
        self.is_remote = any(layer.is_remote for layer in layers)
        self.lies_ready = all(layer.lies_ready for layer in layers)
        self.masked = any(layer.masked for layer in layers)
        self._coordinates = first.coordinates(self.dims) if self.dims else Coordinates()
        #: What is read along the feature axis, and the features' places in that.
        self._bands: slice | Array = slice(0, self.n_features)
        self._taken: Array | None = None

    def take(self, places: Array, names: tuple[str, ...] | None) -> None:
        """Keep these of the named features along the feature axis, in this order."""
        self._taken = places
        # Picking by index is the slower way, so it must spare most of the bands.
        if 2 * len(places) <= self.n_features:
            self._bands, self._taken = np.unique(self._taken, return_inverse=True)
            self.lies_ready = False
        self.feature_names, self.n_features = names, len(places)

    def _on_grid(self, by_axis: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(value for axis, value in enumerate(by_axis) if axis != self.feature_axis)

    @property
    def _unit(self) -> tuple[int, ...]:
        """The smallest block that no layer's chunks exceed."""
        units = (self._on_grid(layer.unit) for layer in self.layers)
        return tuple(map(max, zip(*units, strict=True)))

    @property
    def _bands_decoded(self) -> int:
        """Those that are read from a layer, and the others in their chunks."""
        if self.feature_axis is None:
            return 1
        layer = self.layers[0]
        depth, length = layer.unit[self.feature_axis], layer.shape[self.feature_axis]
        bands = np.arange(length)[self._bands]
        if not layer.is_regular:
            return min(length, len(bands) * depth)
        return depth * len(np.unique(bands // depth))

    @property
    def bytes_read_per_row(self) -> int:
        block = tuple(map(min, self._unit, self.shape))
        # Layers are read one after another.
        largest = max(self._cells_decoded(x, block) * x.dtype.itemsize for x in self.layers)
        decoded = ceil_div(largest * self._bands_decoded, math.prod(block))
        return max(decoded, super().bytes_read_per_row)

    def _cells_decoded(self, layer: ArrayReader, block: tuple[int, ...]) -> int:
        """The most that lie in the chunks which such a block touches."""
        cells = 1
        for side, chunk, length in zip(block, self._on_grid(layer.unit), self.shape, strict=True):
            is_aligned = side == length or (layer.is_regular and side % chunk == 0)
            count = min(ceil_div(side, chunk) + (not is_aligned), ceil_div(length, chunk))
            cells *= count * chunk
        return cells

    def block_sizes(self, rows: int) -> BlockSizes:
        """Bands that are decoded only to be dropped count towards a block's size."""
        if self._taken is not None:
            rows //= max(1, self._bands_decoded // self.n_features)
        return regular_blocks(self.shape, self._unit, rows)

    def read(self, region: Region) -> Array:
        n_rows = math.prod(region_shape(region))
        if self.feature_axis is None:
            return np.stack([layer.read(region).reshape(n_rows) for layer in self.layers], axis=1)
        axis, layer = self.feature_axis, self.layers[0]
        values = np.moveaxis(layer.read((*region[:axis], self._bands, *region[axis:])), axis, -1)
        values = values if self._taken is None else values[..., self._taken]
        return values.reshape(n_rows, self.n_features)

    def coordinates(self) -> Coordinates:
        return self._coordinates

    def probe(self) -> None:
        for layer in self.layers:
            layer.probe()


def source_of(
    layer: ArrayReader, options: ReadOptions, names: tuple[str, ...] | None = None
) -> GridSource:
    """The rows of one array, with the requested features. `names` come from beside the array."""
    dims = layer.dims or ()
    coordinates = layer.coordinates(dims).arrays if dims and options.feature_dim is None else {}
    axes = feature_axes(layer.name, len(layer.shape), dims, coordinates, options)
    if axes[1:]:
        flat = MapsLayer(layer, axes, options)
        source = GridSource(layer.name, [flat], len(flat.shape) - 1, flat.maps.names)
        source.maps = flat.maps
        return source
    axis = axes[0] if axes else None
    if axis != len(layer.shape) - 1 or names is None:
        names = None if axis is None else layer.names_along(axis)
    source = GridSource(layer.name, [layer], axis, names)
    places, picked = picked_columns(names, options, layer.name)
    if places is not None:
        source.take(places, picked)
    return source


def coordinate_names(
    coordinate: Coordinate | None, wanted: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    """Names of features from their coordinate, unless it holds times: later data has other ones.

    A saved model may know the values of a packed coordinate as they are stored.
    """
    if coordinate is None or holds_times(coordinate.attributes):
        return None
    return matching_names(wanted, names_from(coordinate.decoded()), names_from(coordinate.whole()))


def picked_columns(
    names: tuple[str, ...] | None, options: ReadOptions, name: str
) -> tuple[Array | None, tuple[str, ...] | None]:
    """The features' places, unless all are taken, and their names."""
    if options.columns and not names and not options.positional:
        raise DataError(f"The features of {name} have no names. Leave `columns` out.")
    if not names or not options.columns or options.columns == names:
        return None, names
    return places_of(options.columns, names, name), options.columns


def is_transposed(options: ReadOptions, name: str, dims: tuple[Any, ...] = ()) -> bool:
    """Whether each row of a matrix is a feature."""
    if (wanted := options.feature_dim) is None:
        return False
    if wanted in dims:
        return dims.index(wanted) == 0
    if wanted in range(-2, 2):
        return wanted in (0, -2)
    has = f"the dimensions {dims}" if dims else "two dimensions without names, 0 and 1"
    raise SettingError(f"feature_dim is {wanted!r}, but {name} has {has}.")


def column_source(layer: ArrayReader, shape: tuple[int, ...]) -> GridSource:
    """One number for each row of a grid, with or without a last axis of length 1."""
    return GridSource(layer.name, [layer], len(shape) if layer.shape == (*shape, 1) else None)


def _check_alike(first: ArrayReader, layer: ArrayReader) -> None:
    check_numbers(layer.dtype, layer.name)
    if layer.dims and first.dims and layer.dims != first.dims:
        raise DataError(
            f"{first.name} has the dimensions {first.dims} and {layer.name} has "
            f"{layer.dims}. Arrays that are used together need the same, in one order."
        )
    if layer.shape != first.shape:
        raise DataError(
            f"{first.name} has shape {first.shape} and {layer.name} has shape "
            f"{layer.shape}. Arrays that are used together need one shape."
        )


def feature_axes(
    name: str,
    rank: int,
    dims: tuple[Any, ...],
    coordinates: Mapping[Any, Any],
    options: ReadOptions,
) -> tuple[int, ...]:
    """The axes that hold the features. With none, the array holds a single feature."""
    wanted = options.feature_dim
    if rank == 0:
        raise DataError(f"{name} is a single number, not an array of points.")
    if wanted is None and (plane := map_dims(dims, coordinates)) and dims[-1] in plane:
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
    """Where each variable is a feature, `feature_dim` can only be a usual name for their stack."""
    wanted = options.feature_dim
    if wanted is None:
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
