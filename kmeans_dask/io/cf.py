"""What places a grid's cells, as the CF conventions store it.

Stored numbers that are scaled, or that stand for a missing value, as the CF conventions say.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import Array

#: For a map's y and x: what the name, `axis`, `standard_name` or `units` of a coordinate may be.
MAP_AXES = (
    "y|r?lat|(grid_)?latitude|northing|projection_y_(angular_)?coordinate|degrees?_?n(orth)?",
    "x|r?lon|(grid_)?longitude|easting|projection_x_(angular_)?coordinate|degrees?_?e(ast)?",
)


class Coordinate(ABC):
    """Its values are as they are stored, and its attributes say how to decode them."""

    dims: tuple[str, ...] | None
    shape: tuple[int, ...]
    unit: tuple[int, ...]  #: The shape of the smallest read.
    dtype: np.dtype[Any]
    attributes: dict[str, Any]

    @abstractmethod
    def read(self, region: tuple[slice, ...]) -> Array: ...

    def whole(self) -> Array:
        return self.read(tuple(slice(0, side) for side in self.shape))

    def decoded(self) -> Array:
        """All its values, unpacked if they are packed."""
        if self.dtype.kind not in "iuf":
            return self.whole()
        names = self.attributes.keys() & {"scale_factor", "add_offset", "_Unsigned"}
        return Packing(self.dtype, {n: self.attributes[n] for n in names}).decode(self.whole())


class HeldCoordinate(Coordinate):
    def __init__(self, dims: tuple[str, ...], values: Any, attributes: dict[str, Any]) -> None:
        self._values = np.asarray(values)
        self.dims = dims
        self.shape = self._values.shape
        self.unit = (1,) * len(dims)
        self.dtype = self._values.dtype
        self.attributes = {name: _plain(value) for name, value in attributes.items()}

    def read(self, region: tuple[slice, ...]) -> Array:
        return np.asarray(self._values[region])


def listed_names(attributes: Mapping[str, Any], of_group: Mapping[str, Any]) -> list[str]:
    """The coordinates and the grid mapping that an array's attributes or its group's name."""
    listed = (
        attributes.get("coordinates"),
        attributes.get("grid_mapping"),
        of_group.get("coordinates"),
    )
    return " ".join(filter(None, listed)).replace(":", " ").split()


def is_described_as(pattern: str, name: Any, attributes: Mapping[str, Any]) -> bool:
    """Whether a coordinate's name, `axis`, `standard_name` or `units` matches a pattern."""
    words = (name, *map(attributes.get, ("axis", "standard_name", "units")))
    return any(re.fullmatch(pattern, str(word), re.IGNORECASE) for word in words)


def map_dims(dims: Sequence[Any], coordinates: Mapping[Any, Any]) -> tuple[Any, Any] | None:
    """The dimensions (y, x) of a map, if names or CF attributes mark two of `dims` as such.

    The coordinates are ours or xarray's. Where latitude and longitude each span two dimensions,
    as on a curvilinear grid, those are the map's.
    """
    described: list[tuple[Any, Any, Any]] = [(dim, (dim,), {}) for dim in dims]
    for name, array in coordinates.items():
        attributes = array.attributes if isinstance(array, Coordinate) else array.attrs
        if array.dims and set(array.dims) <= set(dims):
            described.append((name, array.dims, attributes))
    described.sort(key=lambda entry: len(entry[1]))
    y: Any
    x: Any
    y, x = (
        next((own for name, own, found in described if is_described_as(axis, name, found)), [])
        for axis in MAP_AXES
    )
    if len(y) == len(x) == 1 and y != x:
        return y[0], x[0]
    return (y[0], y[1]) if len(y) == 2 and set(y) == set(x) else None


def matching_names(
    wanted: tuple[str, ...] | None, *choices: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    """Of several ways to name the same features, the first that has all the wanted names."""
    return next((c for c in choices if wanted and set(wanted) <= set(c or ())), choices[0])


def holds_times(attributes: Mapping[str, Any]) -> bool:
    return " since " in str(attributes.get("units"))


def _plain(value: Any) -> Any:
    """As JSON takes it."""
    value = np.asarray(value).tolist()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


@dataclass(frozen=True)
class Coordinates:
    arrays: dict[str, Coordinate] = field(default_factory=dict)
    grid_mapping: str | None = None  #: The array that holds the reference system.


SCALING = ("scale_factor", "add_offset")
RANGES = ("valid_range", "valid_min", "valid_max")
#: The attributes that declare missing values. `nodata` is the Open Data Cube's.
MASKING = ("_FillValue", "missing_value", "nodata", *RANGES)
ENCODING = ("_FillValue", "missing_value", *SCALING, "_Unsigned")
#: What netCDF stores in a cell that was never written, by type. Readers assume none for bytes.
_DEFAULT_FILLS = {
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}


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
    """Decodes an array's blocks: xarray unpacks them, and they are masked as netCDF4 masks them."""

    def __init__(
        self,
        stored: np.dtype[Any],
        attributes: Mapping[str, Any],
        nodata: float | None = None,
        is_netcdf: bool = False,
    ) -> None:
        """`nodata` is one more stored value that means missing."""
        encoding = encoding_in(attributes)
        self._scaling = {name: encoding[name] for name in SCALING if name in encoding}
        self._stored = self._type = stored.newbyteorder("=")
        if stored.kind in "iu" and "_Unsigned" in encoding:
            kind = "u" if str(encoding["_Unsigned"]).lower() == "true" else "i"
            self._type = np.dtype(f"{kind}{stored.itemsize}")
        fill = encoding.get("_FillValue", _DEFAULT_FILLS.get(stored.name) if is_netcdf else None)
        if stored.kind == "f" and np.isnan(self._numbers(fill)).any():
            # xarray declares NaN when it copies a variable, and leaves default fills in the data.
            fill = _DEFAULT_FILLS.get(stored.name, fill)
        declared = (fill, attributes.get("missing_value"), attributes.get("nodata"), nodata)
        self._markers = np.concatenate([self._numbers(values) for values in declared])
        self._lowest, self._highest = self._valid_range(attributes)
        self.masked = any(given is not None for given in (*declared, *map(attributes.get, RANGES)))
        self.dtype = self.decode(np.zeros(1, stored)).dtype

    def _numbers(self, attribute: Any) -> Array:
        """An attribute's numbers in the array's type. There are none if that cannot hold them."""
        given = np.ravel(attribute)
        if given.dtype.kind in "iuf":
            with np.errstate(over="ignore", invalid="ignore"):
                cast = given.astype(self._type)
            fits = (cast == given) | (cast.view(self._stored) == given)
            if self._type.kind not in "biu" or fits.all():
                return cast
        return np.empty(0, self._type)

    def _valid_range(self, attributes: Mapping[str, Any]) -> tuple[Array, Array]:
        """The lowest and the highest valid stored value. Each is an array of one number or none."""
        limits = np.ravel(attributes.get("valid_range", ()))
        low, high = limits if len(limits) == 2 else map(attributes.get, RANGES[1:])
        are_floats = any(isinstance(limit, float | np.floating) for limit in (low, high))
        if are_floats and self._scaling and self._type.kind in "iu":
            # Such limits of packed integers are in unpacked units, as Unidata's Java library says.
            low, high = (None if limit is None else self._pack(limit) for limit in (low, high))
            if self._scaling.get("scale_factor", 1) < 0:
                low, high = high, low
        return self._numbers(low)[:1], self._numbers(high)[:1]

    def decode(self, values: Array) -> Array:
        """Stored values, unpacked and with NaN for the missing ones."""
        if self._type != self._stored:
            values = values.astype(self._type)
        return self._mask(values, self._unpack(values))

    def mask_unpacked(self, values: Array) -> Array:
        """Values that xarray has unpacked already, with NaN for the missing ones."""
        return self._mask(self._pack(values), values)

    def _mask(self, stored: Array, unpacked: Array) -> Array:
        if not self.masked:
            return unpacked
        is_missing = np.zeros(stored.shape, bool)
        for marker in self._markers:
            is_missing |= stored == marker
        for limit in self._lowest:
            is_missing |= stored < limit
        for limit in self._highest:
            is_missing |= stored > limit
        unpacked = unpacked.astype(np.result_type(unpacked, np.float32), copy=False)
        return np.where(is_missing, np.nan, unpacked) if is_missing.any() else unpacked

    def _unpack(self, values: Array) -> Array:
        if not self._scaling:
            return values
        import xarray

        packed = xarray.Dataset({"values": ("cell", values.reshape(-1), self._scaling)})
        return xarray.decode_cf(packed)["values"].to_numpy().reshape(values.shape)

    def _pack(self, values: Any) -> Array:
        """The stored values from which these were unpacked."""
        if not self._scaling:
            return np.asarray(values)
        scale, offset = self._scaling.get("scale_factor", 1), self._scaling.get("add_offset", 0)
        packed = (np.asarray(values, float) - offset) / scale
        return packed.astype(self._type) if self._type.kind == "f" else np.rint(packed)
