"""Stored arrays of any rank, with the features along one axis or in one array each."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from kmeans_dask.data.request import Request
from kmeans_dask.data.source import (
    BlockSizes,
    Coordinates,
    Region,
    StoredSource,
    check_numbers,
    region_shape,
    regular_blocks,
)
from kmeans_dask.errors import AmbiguousInputError, DataError
from kmeans_dask.exact.arrays import Array, ceil_div

_MAP_AXES = ({"y", "x"}, {"lat", "lon"}, {"latitude", "longitude"})


class Layer(ABC):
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

    @abstractmethod
    def fingerprint(self, content: bool) -> str: ...

    def names_along(self, axis: int) -> tuple[str, ...] | None:
        return None

    def coordinates(self, dims: tuple[str, ...]) -> Coordinates:
        return Coordinates()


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

    def take(self, names: tuple[str, ...]) -> None:
        """Keep these of the named features along the feature axis, in this order."""
        places = {name: i for i, name in enumerate(self.feature_names or ())}
        if absent := [name for name in names if name not in places]:
            raise DataError(f"{self.name} lacks the columns {absent}. It has {list(places)[:50]}.")
        if names == self.feature_names:
            return
        self._taken = np.array([places[name] for name in names])
        # Picking by index is the slower way, so it must spare most of the bands.
        if 2 * len(names) <= self.n_features:
            self._bands, self._taken = np.unique(self._taken, return_inverse=True)
            self.lies_ready = False
        self.feature_names, self.n_features = names, len(names)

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

    def fingerprint(self, content: bool) -> list[str]:
        # Labels carry a copy of the coordinates.
        arrays = (*self.layers, *self._coordinates.arrays.values())
        return [array.fingerprint(content) for array in arrays]

    def coordinates(self) -> Coordinates:
        return self._coordinates

    def probe(self) -> None:
        for layer in self.layers:
            layer.probe()


def source_of(layer: Layer, request: Request) -> GridSource:
    """The rows of one array, with the requested features."""
    axis = _feature_axis(layer, request)
    names = None if axis is None else layer.names_along(axis)
    source = GridSource(layer.name, [layer], axis, names)
    if request.columns and names:
        source.take(request.columns)
    elif request.columns and not request.positional:
        raise DataError(f"The features of {layer.name} have no names. Leave `columns` out.")
    return source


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


def _feature_axis(layer: Layer, request: Request) -> int | None:
    wanted, rank, dims = request.feature_dim, len(layer.shape), layer.dims or ()
    if rank == 0:
        raise DataError(f"{layer.name} is a single number, not an array of points.")
    if wanted is None and {name.lower() for name in dims[-2:]} in _MAP_AXES:
        if rank > 3:
            raise AmbiguousInputError(
                f"{layer.name} has the dimensions {dims}. Name the features with `feature_dim`.",
                {"feature_dim": dims[-3]},
            )
        features = f"features along {dims[0]!r}" if rank == 3 else "one band"
        request.listener.notice(f"{layer.name} is a map, with {features}.")
        return 0 if rank == 3 else None
    if wanted is None:
        return rank - 1 if rank > 1 else None
    if rank > 1 and (wanted in dims or wanted in range(-rank, rank)):
        return dims.index(wanted) if isinstance(wanted, str) else wanted % rank
    has = f"the dimensions {dims}" if dims else f"{rank} dimensions without names, counted from 0"
    raise DataError(f"feature_dim is {wanted!r}, but {layer.name} has {has}.")
