"""Several feature dimensions: each row is a map, and each of its cells a feature."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kmeans_dask.data.coordinates import Coordinates, holds_times, matching_names
from kmeans_dask.data.layers import Layer
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import Region, names_from, places_of, regions, regular_blocks
from kmeans_dask.data.spreading import wherever_possible
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import MOST_FEATURES, Array

#: Values in a block, while the cells that are never present are sought: 32 MB of float64.
_BLOCK_VALUES = 2**22


class FeatureMaps:
    def __init__(
        self,
        name: str,
        sides: dict[str, int],
        coordinates: Coordinates,
        request: Request,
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
        if request.columns:
            # A saved model may know the values of packed coordinates as they are stored.
            names = matching_names(request.columns, names, self._names(unpack=False)) or names
            self.cells = places_of(request.columns, names, name)
        elif find_present and request.may_read_rows:
            self.cells = np.flatnonzero(find_present())
            if n_dropped := size - len(self.cells):
                request.listener.notice(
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


class MapsLayer(Layer):
    """A layer with some of its axes as one, which comes last."""

    def __init__(self, layer: Layer, axes: tuple[int, ...], request: Request) -> None:
        self._layer = layer
        self._axes = axes
        self._others = [axis for axis in range(len(layer.shape)) if axis not in axes]
        self._grid = tuple(layer.shape[axis] for axis in self._others)
        self.name, self.dtype, self.masked = layer.name, layer.dtype, layer.masked
        self.is_remote, self.is_regular = layer.is_remote, layer.is_regular
        dims = layer.dims or tuple(f"dim_{axis}" for axis in range(len(layer.shape)))
        sides = {dims[axis]: layer.shape[axis] for axis in axes}
        self.unit = (*(layer.unit[axis] for axis in self._others), math.prod(sides.values()))
        may_drop = (request.skip_missing or layer.masked) and layer.dtype.kind == "f"
        find = functools.partial(self._find_present, request) if may_drop else None
        coordinates = layer.coordinates(tuple(sides)) if layer.dims else Coordinates()
        self.maps = FeatureMaps(self.name, sides, coordinates, request, find)
        self.shape = (*self._grid, len(self.maps.cells))
        self.dims = layer.dims and (*(dims[axis] for axis in self._others), "cell")

    def _find_present(self, request: Request) -> Array:
        blocks = regions(regular_blocks(self._grid, self.unit[:-1], _BLOCK_VALUES // self.unit[-1]))
        found = wherever_possible(request.spread, self._present_in, blocks)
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
