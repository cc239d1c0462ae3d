"""A stored array as a column. Times and packed numbers are decoded as xarray would."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from kmeans_dask.data.cgroups import return_freed_memory
from kmeans_dask.data.coordinates import Coordinate, holds_times
from kmeans_dask.data.members import Column
from kmeans_dask.data.packing import encoding_in
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import Array


class ArrayColumn(Column):
    def __init__(self, name: str, origin: str, array: Coordinate) -> None:
        self.name, self.origin, self.shape = name, origin, array.shape
        self._array = array
        self._encoding = _encoding_of(array)
        self._decode(np.zeros(1, array.dtype))

    def reader(self) -> Callable[[slice], Any]:
        """The reader keeps the chunks that it read last, so short slices decode each only once."""
        import pyarrow as pa

        held, values = range(0), np.zeros(0)
        unit, sides = self._array.unit[0], [slice(0, side) for side in self.shape[1:]]

        def read(rows: slice) -> Any:
            nonlocal held, values
            pieces = []
            if rows.start in held:
                pieces.append(
                    self._in_arrow(values[rows.start - held.start : rows.stop - held.start])
                )
                rows = slice(held.stop, rows.stop)
            if rows.start < rows.stop or not pieces:
                held = range(rows.start, min(rows.stop + -rows.stop % unit, self.shape[0]))
                values = np.zeros(0)
                if self._array.dtype.kind in "OT":
                    return_freed_memory()  # Each of Zarr's threads would keep a chunk's worth.
                values = self._array.read((slice(held.start, held.stop), *sides))
                pieces.append(self._in_arrow(values[: rows.stop - held.start]))
            return pa.concat_arrays(pieces)

        return read

    def _in_arrow(self, stored: Array) -> Any:
        import pyarrow as pa

        values = self._decode(stored.reshape(-1))
        if values.dtype.kind in "OSTU":
            return pa.array(values.astype(object), from_pandas=True).cast(pa.string())
        return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))

    def _decode(self, values: Array) -> Array:
        if not self._encoding:
            return values
        import xarray

        packed = xarray.Dataset({"ids": ("row", values, self._encoding)})
        try:
            with warnings.catch_warnings(action="ignore"):  # It warns when it turns to cftime.
                decoded = xarray.decode_cf(packed)["ids"].to_numpy()
        except (ValueError, OverflowError, ImportError) as error:
            raise DataError(
                f"Cannot decode the times in {self.name!r} of {self.origin}, which has "
                f"{self._encoding}. Other calendars and distant years need the package cftime. "
                "Install it, or name another `id_column`."
            ) from error
        return decoded.astype(str) if decoded.dtype.kind == "O" else decoded


def _encoding_of(array: Coordinate) -> dict[str, Any]:
    """Masking alone would turn whole numbers into floats, and round large ones."""
    if array.dtype.kind not in "iuf":
        return {}
    attributes, encoding = array.attributes, encoding_in(array.attributes)
    if holds_times(attributes) or str(attributes.get("dtype")).startswith("timedelta64"):
        names = ("units", "calendar", "dtype")
        return encoding | {name: attributes[name] for name in names if name in attributes}
    return encoding if encoding.keys() & {"scale_factor", "add_offset", "_Unsigned"} else {}
