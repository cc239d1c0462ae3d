"""An array of ids. Times and packed numbers are decoded as xarray would."""

import warnings
from typing import Any

import numpy as np

from kmeans_dask.data.request import Request
from kmeans_dask.data.stores.chunk_grid import smallest_read
from kmeans_dask.data.stores.confirmed import ConfirmedArray
from kmeans_dask.data.stores.conventions import encoding_of
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import Array


class IdArray:
    def __init__(self, array: Any, request: Request) -> None:
        self._stored = ConfirmedArray(array, request.fingerprint != "content")
        self._encoding = _encoding_of_ids(array)
        self.shape = array.shape
        self.dtype = self._decode(np.zeros(1, array.dtype)).dtype
        absent = self._stored.inventory.first_absent
        # Zarr does not store a lone id of 0, such as the first day of a series.
        if absent and request.absent_chunks != "fill" and max(smallest_read(array)) > 1:
            request.listener.warning(
                f"{self._stored.name} lacks the chunk {absent[0]}, so all of its rows get the id "
                f"{array.fill_value!r}. If data was lost, restore it."
            )

    def __getitem__(self, rows: slice) -> Array:
        region = (slice(*rows.indices(self.shape[0])[:2]), *(slice(0, n) for n in self.shape[1:]))
        return self._decode(self._stored.read(region))

    def _decode(self, values: Array) -> Array:
        if not self._encoding:
            return values
        import xarray

        packed = xarray.Dataset({"ids": ("row", values.reshape(-1), self._encoding)})
        try:
            with warnings.catch_warnings(action="ignore"):  # It warns when it turns to cftime.
                ids = xarray.decode_cf(packed)["ids"].to_numpy().reshape(values.shape)
        except (ValueError, OverflowError, ImportError) as error:
            raise DataError(
                f"Cannot decode the times in {self._stored.name}, which has {self._encoding}. "
                "Other calendars and distant years need the package cftime. Install it, or name "
                "another `id_column`."
            ) from error
        return ids.astype(str) if ids.dtype.kind == "O" else ids


def _encoding_of_ids(array: Any) -> dict[str, Any]:
    """Masking alone would turn whole numbers into floats, and round large ones."""
    attributes, encoding = array.attrs, encoding_of(array) if array.dtype.kind in "iuf" else {}
    is_time = " since " in str(attributes.get("units"))
    is_duration = str(attributes.get("dtype")).startswith("timedelta64")
    if array.dtype.kind in "iuf" and (is_time or is_duration):
        names = ("units", "calendar", "dtype")
        return encoding | {name: attributes[name] for name in names if name in attributes}
    return encoding if encoding.keys() & {"scale_factor", "add_offset", "_Unsigned"} else {}
