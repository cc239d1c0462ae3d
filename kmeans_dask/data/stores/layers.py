"""A Zarr array as a layer of a grid."""

from typing import Any

import numpy as np

from kmeans_dask.data.coordinates import Coordinate, Coordinates
from kmeans_dask.data.grids import coordinate_names
from kmeans_dask.data.layers import Layer
from kmeans_dask.data.packing import Packing
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import check_numbers
from kmeans_dask.data.stores.absence import check_chunks
from kmeans_dask.data.stores.chunk_grid import is_rectilinear, smallest_read
from kmeans_dask.data.stores.confirmed import ConfirmedArray
from kmeans_dask.data.stores.conventions import ZarrCoordinate, coordinates_of, dims_of, encoding_of
from kmeans_dask.data.stores.resolving import group_around, name_of
from kmeans_dask.exact.arrays import Array


class ZarrLayer(Layer):
    def __init__(self, array: Any, request: Request) -> None:
        self.name = name_of(array)
        check_numbers(array.dtype, self.name)
        # The coordinates are opened later, and the caller's listener may not pickle.
        self._request = Request(fingerprint=request.fingerprint, digests=request.digests)
        self.array = array
        self._stored = ConfirmedArray.of_input(array, request)
        self._columns = request.columns
        self._packing = Packing(array.dtype, {**array.attrs, **encoding_of(array)}, request.nodata)
        check_chunks(self._stored, self._packing, request)
        self.shape = array.shape
        self.unit = smallest_read(array)
        self.is_regular = not is_rectilinear(array)
        self.dtype = self._packing.dtype
        self.masked = self._packing.masked
        is_one_column_of_chunks = self.unit[1:] == self.shape[1:]
        is_plain = self._stored.reads_in_place and self.dtype == array.dtype
        self.decodes = self.masked or not (is_plain and is_one_column_of_chunks)
        self.lies_ready = not self.decodes
        self.is_remote = array.store.is_remote
        self.dims = dims_of(array)
        self._group = group_around(array) if self.dims else None

    def read(self, selection: tuple[Any, ...]) -> Array:
        return np.asarray(self._packing.decode(self._stored.read(selection)))

    def probe(self) -> None:
        self._stored.confirm_layout()

    def names_along(self, axis: int) -> tuple[str, ...] | None:
        if self._group is None or not self.dims:
            return None
        labels = self._group.get(self.dims[axis])
        if getattr(labels, "shape", None) != (self.shape[axis],):
            return None
        return coordinate_names(ZarrCoordinate(labels, self._request), self._columns)

    def coordinates(self, dims: tuple[str, ...]) -> Coordinates:
        arrays = {} if self._group is None else coordinates_of(self.array, self._group, dims)
        found: dict[str, Coordinate]
        found = {name: ZarrCoordinate(array, self._request) for name, array in arrays.items()}
        return Coordinates(found, self.array.attrs.get("grid_mapping"))
