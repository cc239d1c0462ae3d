"""Stored numbers that are scaled, or that stand for a missing value, as the CF conventions say."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kmeans_dask.exact.arrays import Array

ENCODING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
_NODATA = ("_FillValue", "missing_value")


def encoding_in(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: attributes[name] for name in ENCODING if attributes.get(name) is not None}


def without_nodata(values: Array, nodata: float | None, decoded: Array | None = None) -> Array:
    """`values`, or what they decode to, with NaN where they are `nodata` in their own type."""
    decoded = values if decoded is None else decoded
    if nodata is None:
        return decoded
    with np.errstate(over="ignore"):
        is_gap = values == (float(nodata) if values.dtype.kind == "f" else nodata)
    return np.where(is_gap, np.float32(np.nan), decoded)


class Packing:
    """xarray unpacks and masks, a block at a time."""

    def __init__(self, stored: np.dtype[Any], encoding: dict[str, Any], *nodata: Any) -> None:
        """`nodata` are further values that mean missing. Those that are no numbers do not count."""
        self._encoding = dict(encoding)
        self._nodata: list[Any] = [
            value for value in nodata if isinstance(value, int | float | np.number)
        ]
        self.masked = bool(self._nodata) or any(name in encoding for name in _NODATA)
        if stored.kind == "f" and np.isnan(encoding.get("_FillValue", 0)).all():
            del self._encoding["_FillValue"]  # It is NaN already.
        self.dtype = self.decode(np.zeros(1, stored)).dtype

    def decode(self, values: Array) -> Array:
        decoded = self._unpack(values)
        for nodata in self._nodata:
            decoded = without_nodata(values, nodata, decoded)
        return decoded

    def _unpack(self, values: Array) -> Array:
        if not self._encoding:
            return values
        import xarray

        packed = xarray.Dataset({"values": ("cell", values.reshape(-1), self._encoding)})
        return xarray.decode_cf(packed)["values"].to_numpy().reshape(values.shape)
