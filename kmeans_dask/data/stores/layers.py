"""A Zarr array as a layer of a grid."""

from typing import Any

import numpy as np
import zarr

from kmeans_dask.data.grids import Layer
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import Coordinates, Region, check_numbers, names_from
from kmeans_dask.data.stores.absence import check_chunks
from kmeans_dask.data.stores.conventions import Decoded, coordinates_of, dims_of
from kmeans_dask.data.stores.nodes import location_of, name_of
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import Array, ceil_div
from kmeans_dask.locations import absolute, zarr_store


def layer_of(array: Any, request: Request) -> "ZarrLayer":
    layer = ZarrLayer(array)
    check_chunks(layer.name, layer.values, request)
    return layer


class ZarrLayer(Layer):
    def __init__(self, array: Any) -> None:
        self.name = name_of(array)
        check_numbers(array.dtype, self.name)
        is_zipped = isinstance(array.store, zarr.storage.ZipStore)
        self.location = absolute(array.store.path) if is_zipped else location_of(array)
        self.array = array
        self.values = Decoded(array)
        self.shape = array.shape
        self.unit = array.chunks
        self.dtype = self.values.dtype
        self.masked = self.values.masked
        self.dims = dims_of(array)
        self._group = _group_around(array) if self.dims else None

    def read(self, region: Region) -> Array:
        try:
            return np.asarray(self.values[region])
        except (MemoryError, ConnectionError, TimeoutError):
            raise
        except Exception as error:  # Each codec has its own exceptions.
            where = _damaged_chunk(self.array, region)
            raise DataError(
                f"Cannot read {where} of {self.name}: {error}. Restore or rewrite it."
            ) from error

    def names_along(self, axis: int) -> tuple[str, ...] | None:
        """The dimension's coordinate, unless it holds times: later data has other ones."""
        if self._group is None or not self.dims:
            return None
        labels = self._group.get(self.dims[axis])
        if getattr(labels, "shape", None) != (self.shape[axis],):
            return None
        return None if " since " in str(labels.attrs.get("units")) else names_from(labels[...])

    def coordinates(self, dims: tuple[str, ...]) -> Coordinates:
        arrays = {} if self._group is None else coordinates_of(self.array, self._group, dims)
        locations = [place for place in map(location_of, arrays.values()) if place]
        return Coordinates(arrays, locations, self.array.attrs.get("grid_mapping"))


def _group_around(array: Any) -> Any:
    store, path = array.store, array.path.rpartition("/")[0]
    try:
        if not array.path and (location := location_of(array)):
            store = zarr_store(location.rpartition("/")[0])
        return zarr.open_group(store, path=path, mode="r", use_consolidated=False)
    except (OSError, ValueError):
        return None


def _damaged_chunk(array: Any, region: Region) -> str:
    unit = array.shards or array.chunks
    sides = [range(s.start // n, ceil_div(s.stop, n)) for s, n in zip(region, unit, strict=True)]
    for place in np.ndindex(*map(len, sides)):
        chunk = tuple(side[i] for side, i in zip(sides, place, strict=True))
        try:
            array[tuple(slice(i * n, (i + 1) * n) for i, n in zip(chunk, unit, strict=True))]
        except Exception:
            return f"chunk {array.metadata.encode_chunk_key(chunk)}"
    return "a chunk"
