"""What xarray writes beside an array: dimension names, packing, nodata and coordinates."""

import base64
import struct
from typing import Any

import numpy as np

from kmeans_dask.data.stores.confirmed import ENCODING, ConfirmedArray
from kmeans_dask.exact.arrays import Array

V2_DIMS = "_ARRAY_DIMENSIONS"
_NODATA = ("_FillValue", "missing_value")


def dims_of(array: Any) -> tuple[str, ...] | None:
    dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get(V2_DIMS)
    return tuple(dims) if dims and all(dims) and len(dims) == array.ndim else None


def encoding_of(array: Any) -> dict[str, Any]:
    found = {name: array.attrs[name] for name in ENCODING if array.attrs.get(name) is not None}
    if V2_DIMS in array.attrs and array.metadata.zarr_format == 2 and array.fill_value is not None:
        found["_FillValue"] = array.fill_value
    if isinstance(text := found.get("_FillValue"), str):  # Version 3 holds a float as base64.
        packed = text.endswith("=")
        found["_FillValue"] = (
            struct.unpack("<d", base64.b64decode(text))[0] if packed else float(text)
        )
    return found


class Decoded:
    """A Zarr array that xarray unpacks and masks, a block at a time."""

    def __init__(self, stored: ConfirmedArray) -> None:
        self.stored, array = stored, stored.array
        self._encoding = encoding_of(array)
        # The Open Data Cube's convention, which xarray passes over.
        nodata = array.attrs.get("nodata")
        self._nodata = nodata if type(nodata) in (int, float) else None
        self.masked = self._nodata is not None or any(name in self._encoding for name in _NODATA)
        if array.dtype.kind == "f" and np.isnan(self._encoding.get("_FillValue", 0)):
            del self._encoding["_FillValue"]  # It is NaN already.
        self.dtype = self.decode(np.zeros(1, array.dtype)).dtype

    def decode(self, values: Array) -> Array:
        if self._nodata is None:
            return self._unpack(values)
        return np.where(values == self._nodata, np.float32(np.nan), self._unpack(values))

    def _unpack(self, values: Array) -> Array:
        if not self._encoding:
            return values
        import xarray

        packed = xarray.Dataset({"values": ("cell", values.reshape(-1), self._encoding)})
        return xarray.decode_cf(packed)["values"].to_numpy().reshape(values.shape)

    def __getitem__(self, selection: tuple[Any, ...]) -> Array:
        return self.decode(self.stored.read(selection))


def coordinates_of(array: Any, group: Any, dims: tuple[str, ...]) -> dict[str, Any]:
    """The group's arrays that place the cells of `array` along `dims`, with their bounds."""
    listed = (array.attrs.get("coordinates"), array.attrs.get("grid_mapping"))
    words = " ".join(filter(None, (*listed, group.attrs.get("coordinates")))).replace(":", " ")
    found = {name: group.get(name) for name in (*dims, *words.split())}
    found = {name: node for name, node in found.items() if hasattr(node, "shape")}
    found = {n: a for n, a in found.items() if not a.ndim or set(dims_of(a) or "?") <= set(dims)}
    bounds = [node.attrs.get("bounds") for node in found.values()]
    return found | {name: group[name] for name in bounds if name and name in group}
