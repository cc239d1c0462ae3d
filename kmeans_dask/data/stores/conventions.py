"""What xarray writes beside an array: dimension names, packing, nodata and coordinates."""

import base64
import struct
from typing import Any

import numpy as np

from kmeans_dask.data.coordinates import Coordinate, listed_names
from kmeans_dask.data.packing import encoding_in
from kmeans_dask.data.request import Request
from kmeans_dask.data.stores.chunk_grid import smallest_read
from kmeans_dask.data.stores.confirmed import ConfirmedArray
from kmeans_dask.exact.arrays import Array

V2_DIMS = "_ARRAY_DIMENSIONS"


def dims_of(array: Any) -> tuple[str, ...] | None:
    if not hasattr(array, "metadata"):  # A variable of xarray's.
        return array.dims
    dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get(V2_DIMS)
    return tuple(dims) if dims and all(dims) and len(dims) == array.ndim else None


def encoding_of(array: Any) -> dict[str, Any]:
    found = encoding_in(array.attrs)
    if V2_DIMS in array.attrs and array.metadata.zarr_format == 2 and array.fill_value is not None:
        found["_FillValue"] = array.fill_value
    if isinstance(text := found.get("_FillValue"), str):  # Version 3 holds a float as base64.
        packed = text.endswith("=")
        found["_FillValue"] = (
            struct.unpack("<d", base64.b64decode(text))[0] if packed else float(text)
        )
    return found


class ZarrCoordinate(Coordinate):
    def __init__(self, array: Any, request: Request) -> None:
        self._stored = ConfirmedArray.of_input(array, request)
        self.dims, self.shape, self.dtype = dims_of(array), array.shape, array.dtype
        self.unit = smallest_read(array)
        self.first_absent = self._stored.inventory.first_absent
        self.attributes = {name: value for name, value in array.attrs.items() if name != V2_DIMS}
        self.attributes |= encoding_of(array) if array.dtype.kind in "iuf" else {}

    def read(self, region: tuple[slice, ...]) -> Array:
        return np.asarray(self._stored.read(region))


def coordinates_of(array: Any, group: Any, dims: tuple[str, ...]) -> dict[str, Any]:
    """The group's arrays that place the cells of `array` along `dims`, with their bounds."""
    names = (*dims, *listed_names(array.attrs, group.attrs))
    found = {name: group.get(name) for name in names}
    found = {name: node for name, node in found.items() if hasattr(node, "shape")}
    found = {n: a for n, a in found.items() if not a.ndim or set(dims_of(a) or "?") <= set(dims)}
    bounds = [node.attrs.get("bounds") for node in found.values()]
    return found | {name: group[name] for name in bounds if name and name in group}
