"""Stored arrays of any rank, with the features along one axis or in one array each."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kmeans_dask.data.coordinates import (
    Coordinate,
    Coordinates,
    holds_times,
    map_dims,
    matching_names,
)
from kmeans_dask.data.feature_maps import MapsLayer
from kmeans_dask.data.layers import Layer
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import (
    BlockSizes,
    Region,
    StoredSource,
    check_numbers,
    names_from,
    places_of,
    region_shape,
    regular_blocks,
)
from kmeans_dask.errors import AmbiguousInputError, DataError, SettingError
from kmeans_dask.exact.arrays import Array, ceil_div


class GridSource(StoredSource):
    def __init__(
        self,
        name: str,
        layers: Sequence[Layer],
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

    def _cells_decoded(self, layer: Layer, block: tuple[int, ...]) -> int:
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


def source_of(layer: Layer, request: Request, names: tuple[str, ...] | None = None) -> GridSource:
    """The rows of one array, with the requested features. `names` come from beside the array."""
    dims = layer.dims or ()
    coordinates = layer.coordinates(dims).arrays if dims and request.feature_dim is None else {}
    axes = feature_axes(layer.name, len(layer.shape), dims, coordinates, request)
    if axes[1:]:
        flat = MapsLayer(layer, axes, request)
        source = GridSource(layer.name, [flat], len(flat.shape) - 1, flat.maps.names)
        source.maps = flat.maps
        return source
    axis = axes[0] if axes else None
    if axis != len(layer.shape) - 1 or names is None:
        names = None if axis is None else layer.names_along(axis)
    source = GridSource(layer.name, [layer], axis, names)
    places, picked = picked_columns(names, request, layer.name)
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
    names: tuple[str, ...] | None, request: Request, name: str
) -> tuple[Array | None, tuple[str, ...] | None]:
    """The features' places, unless all are taken, and their names."""
    if request.columns and not names and not request.positional:
        raise DataError(f"The features of {name} have no names. Leave `columns` out.")
    if not names or not request.columns or request.columns == names:
        return None, names
    return places_of(request.columns, names, name), request.columns


def is_transposed(request: Request, name: str, dims: tuple[Any, ...] = ()) -> bool:
    """Whether each row of a matrix is a feature."""
    if (wanted := request.feature_dim) is None:
        return False
    if wanted in dims:
        return dims.index(wanted) == 0
    if wanted in range(-2, 2):
        return wanted in (0, -2)
    has = f"the dimensions {dims}" if dims else "two dimensions without names, 0 and 1"
    raise SettingError(f"feature_dim is {wanted!r}, but {name} has {has}.")


def column_source(layer: Layer, shape: tuple[int, ...]) -> GridSource:
    """One number for each row of a grid, with or without a last axis of length 1."""
    return GridSource(layer.name, [layer], len(shape) if layer.shape == (*shape, 1) else None)


def _check_alike(first: Layer, layer: Layer) -> None:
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
    name: str, rank: int, dims: tuple[Any, ...], coordinates: Mapping[Any, Any], request: Request
) -> tuple[int, ...]:
    """The axes that hold the features. With none, the array holds a single feature."""
    wanted = request.feature_dim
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
        request.listener.notice(f"{name} is a map, with {features}.")
        return tuple(map(dims.index, others))
    if wanted is None:
        if rank > 2 or (rank == 2 and dims not in ((), ("row", "feature"))):
            request.listener.notice(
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


def check_stacking(request: Request, name: str, dims: tuple[Any, ...]) -> None:
    """Where each variable is a feature, `feature_dim` can only be a usual name for their stack."""
    wanted = request.feature_dim
    if wanted is None:
        return
    if wanted not in ("band", "variable") or wanted in dims:
        raise SettingError(
            f"`columns` names variables of {name}, each of which is one feature, so `feature_dim` "
            f"cannot be {wanted!r}. Leave it out, or name one variable with `array` to take the "
            "features along one of its dimensions."
        )
    request.listener.warning(
        f"The variables of {name} have no dimension {wanted!r}, so `feature_dim` is taken to be "
        "the one that they are stacked along. Leave it out."
    )
