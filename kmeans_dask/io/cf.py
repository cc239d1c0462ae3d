"""The CF (Climate and Forecast) conventions, which NetCDF files and xarray's Zarr stores follow.

They say which coordinates place a grid's cells, how numbers are packed with a scale and an offset,
and which stored values mean missing.
"""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import DataError, EmptyInputError, SettingError, did_you_mean

#: Patterns for the name, `axis`, `standard_name` or `units` of a map's y and x coordinates.
MAP_AXES = (
    "y|r?lat|(grid_)?latitude|northing|projection_y_(angular_)?coordinate|degrees?_?n(orth)?",
    "x|r?lon|(grid_)?longitude|easting|projection_x_(angular_)?coordinate|degrees?_?e(ast)?",
)


class LazyArray(ABC):
    """An array of any type that is read in parts, such as a coordinate or the ids.

    Its values are as stored, and its CF attributes say how to decode them. The subclass
    `ArrayReader`, for an input's numbers, decodes them as it reads.
    """

    dims: tuple[str, ...] | None = None
    shape: tuple[int, ...]
    unit: tuple[int, ...]  #: The shape of a stored chunk, which is the smallest read.
    dtype: np.dtype[Any]
    attributes: dict[str, Any] = {}  # noqa: RUF012  It is never changed in place.

    @abstractmethod
    def read(self, selection: tuple[Any, ...]) -> Array:
        """Read part of the array. Raise if it is damaged, or its shape or type has changed.

        `selection` has a slice for each axis. One axis may have a sorted array of indices instead.
        """

    def whole(self) -> Array:
        """Return all the stored values."""
        return self.read(tuple(slice(0, side) for side in self.shape))

    def decoded(self) -> Array:
        """Return all the values, with any scale and offset applied. Nothing is masked."""
        if self.dtype.kind not in "iuf":
            return self.whole()
        names = self.attributes.keys() & PACKING
        return Packing(self.dtype, {n: self.attributes[n] for n in names}).decode(self.whole())

    def variable(self) -> Any:
        """Return the values as an xarray variable, with times decoded too."""
        stored = self.whole()
        with warnings.catch_warnings(action="ignore"):  # It warns when it turns to cftime.
            return decode_cf(self.dims or (), stored, self.attributes, decode_timedelta=False)


class InMemoryCoordinate(LazyArray):
    """A coordinate whose values are in memory."""

    def __init__(self, dims: tuple[str, ...], values: Any, attributes: dict[str, Any]) -> None:
        self._values = np.asarray(values)
        self.shape, self.dtype = self._values.shape, self._values.dtype
        self.dims, self.unit = dims, (1,) * len(dims)
        self.attributes = {name: _plain(value) for name, value in attributes.items()}

    def read(self, selection: tuple[Any, ...]) -> Array:
        return np.asarray(self._values[selection])


def decode_cf(dims: Sequence[str], values: Array, attrs: dict[str, Any], **options: Any) -> Any:
    """Return the variable that xarray decodes from stored values. `options` are xarray's own."""
    import xarray

    stored = xarray.Dataset({"values": (dims, values, attrs)})
    return xarray.decode_cf(stored, **options).variables["values"].load()


def listed_names(attributes: Mapping[str, Any], of_group: Mapping[str, Any]) -> list[str]:
    """Return the names in an array's CF attributes `coordinates` and `grid_mapping`.

    `of_group` holds the attributes of the group around the array. The names in its `coordinates`
    are included too.
    """
    listed = (*map(attributes.get, ("coordinates", "grid_mapping")), of_group.get("coordinates"))
    return " ".join(filter(None, listed)).replace(":", " ").split()


def is_described_as(pattern: str, name: Any, attributes: Mapping[str, Any]) -> bool:
    """Return whether a coordinate's name, `axis`, `standard_name` or `units` matches a pattern."""
    words = (name, *map(attributes.get, ("axis", "standard_name", "units")))
    return any(re.fullmatch(pattern, str(word), re.IGNORECASE) for word in words)


def map_dims(dims: Sequence[Any], coordinates: Mapping[Any, Any]) -> tuple[Any, Any] | None:
    """Return the two of `dims` that are a map's (y, x), judged by names and attributes, or None.

    The values of `coordinates` are `LazyArray` objects or xarray's. If latitude and longitude each
    span two dimensions, as on a curvilinear grid, those two are returned.
    """
    described: list[tuple[Any, Any, Any]] = [(dim, (dim,), {}) for dim in dims]
    for name, array in coordinates.items():
        attributes = array.attributes if isinstance(array, LazyArray) else array.attrs
        if array.dims and set(array.dims) <= set(dims):
            described.append((name, array.dims, attributes))
    described.sort(key=lambda entry: len(entry[1]))

    def dims_of(axis: str) -> Sequence[Any]:
        return next((own for key, own, attrs in described if is_described_as(axis, key, attrs)), ())

    y, x = map(dims_of, MAP_AXES)
    if len(y) == len(x) == 1 and y != x:
        return y[0], x[0]
    return (y[0], y[1]) if len(y) == 2 and set(y) == set(x) else None


#: The names of an input's features, or None if they have none.
Names = tuple[str, ...] | None


def matching_names(wanted: Names, *choices: Names) -> Names:
    """Return the first of `choices` that contains all the `wanted` names.

    Each choice is one way to name the same features. If none matches, or `wanted` is empty or None,
    return the first choice.
    """
    return next((c for c in choices if wanted and set(wanted) <= set(c or ())), choices[0])


def holds_times(attributes: Mapping[str, Any]) -> bool:
    """Return whether an array's units are those of CF times, such as "days since 2000-01-01"."""
    return " since " in str(attributes.get("units"))


def _plain(value: Any) -> Any:
    """Convert an attribute's value to plain Python values, which JSON can store."""
    value = np.asarray(value).tolist()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class Coordinates(NamedTuple):
    """The coordinates of a grid, by name."""

    arrays: Mapping[str, LazyArray] = {}
    grid_mapping: str | None = None  #: The name of the array with the coordinate reference system.


#: A range of positions along some dimensions of a grid, by their names.
Window = dict[str, range]


def window_of(arrays: Mapping[Any, LazyArray], select: Mapping[str, Any], name: str) -> Window:
    """Return the positions at which coordinate `arrays` lie within `select`'s inclusive ranges.

    As in xarray, a date stands for its whole day, month or year. `name` is the input's name.
    """
    window: Window = {}
    along = {key: array for key, array in arrays.items() if len(array.dims or ()) == 1}
    for key, ends in select.items():
        if key not in along:
            hint = did_you_mean(key, map(str, along))
            raise SettingError(f"select: {name} has no 1-D coordinate {key!r}. {hint}")
        index, dim = along[key].variable().to_index(), (along[key].dims or ())[0]
        step = 1 if index.is_monotonic_increasing else -1
        if not (index := index[::step]).is_monotonic_increasing:
            raise DataError(f"select: the values of {key!r} in {name} are not sorted. Sort them.")
        kind = {"f": index.dtype.type, "i": float, "u": float}.get(index.dtype.kind, str)
        try:
            ends = [e if e is None or (kind is float and type(e) is int) else kind(e) for e in ends]
            found = range(len(index))[::step][index.slice_indexer(*ends)]
            if not found and None not in ends:
                found = range(len(index))[::step][index.slice_indexer(*ends[::-1])]
        except (TypeError, ValueError, KeyError) as error:
            raise SettingError(
                f"select: {ends} is no range of {key!r}, which has values such as {index[0]}."
            ) from error
        found, earlier = found[::step], window.get(dim, range(len(index)))
        window[dim] = range(max(found.start, earlier.start), min(found.stop, earlier.stop))
        if not window[dim]:
            raise EmptyInputError(
                f"select: no {key!r} of {name} lies within {select[key]}. Its values run from "
                f"{index[0]} to {index[-1]}."
            )
    return window


SCALING = ("scale_factor", "add_offset")
#: The attributes that make a stored number stand for another number.
PACKING = (*SCALING, "_Unsigned")
RANGES = ("valid_range", "valid_min", "valid_max")
#: The attributes that declare missing values. `nodata` is the Open Data Cube's.
MASKING = ("_FillValue", "missing_value", "nodata", *RANGES)
#: The attributes that xarray applies when it decodes numbers.
ENCODING = ("_FillValue", "missing_value", *PACKING)
#: What netCDF stores in a cell that was never written, by type. Readers assume none for bytes.
_DEFAULT_FILLS = dict.fromkeys(("float32", "float64"), 9.969209968386869e36)
_DEFAULT_FILLS |= {"int16": -(2**15) + 1, "int32": -(2**31) + 1, "int64": -(2**63) + 2}
_DEFAULT_FILLS |= {"uint16": 2**16 - 1, "uint32": 2**32 - 1, "uint64": 2**64 - 2}


def encoding_in(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes that say how an array's numbers are packed or marked missing."""
    return {name: attributes[name] for name in ENCODING if attributes.get(name) is not None}


def without_nodata(values: Array, nodata: float | None, decoded: Array | None = None) -> Array:
    """Return `values` with NaN where they equal `nodata`, compared in their stored type.

    If `decoded` is given, the result is that array instead, with NaN in the same positions.
    """
    decoded = values if decoded is None else decoded
    if nodata is None:
        return decoded
    with np.errstate(over="ignore"):
        is_missing = values == (float(nodata) if values.dtype.kind == "f" else nodata)
    return np.where(is_missing, np.float32(np.nan), decoded)


class Packing:
    """A decoder of one array's stored numbers, as its CF attributes prescribe.

    `stored` is the type of the numbers in the file. xarray applies the scale and offset. Missing
    values become NaN, by the rules of netCDF4-python, which also applies valid ranges. `nodata` is
    one more stored value that means missing. With `is_netcdf`, netCDF's default fill value means
    missing if the array declares no `_FillValue`.
    """

    def __init__(
        self,
        stored: np.dtype[Any],
        attributes: Mapping[str, Any],
        nodata: float | None = None,
        is_netcdf: bool = False,
    ) -> None:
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
        #: A stored value means missing if `compare(value, number)` holds for one of these pairs.
        self._tests = [(np.equal, number) for given in declared for number in self._numbers(given)]
        self._tests += self._range_tests(attributes)
        self.masked = any(given is not None for given in (*declared, *map(attributes.get, RANGES)))
        self.dtype = self.decode(np.zeros(1, stored)).dtype

    def _numbers(self, attribute: Any) -> Array:
        """Convert an attribute's value to a 1-D array of the stored numbers' type.

        The result is empty if the value is not numeric, or if the type is an integer or boolean one
        that cannot hold it exactly.
        """
        given = np.ravel(attribute)
        if given.dtype.kind in "iuf":
            with np.errstate(over="ignore", invalid="ignore"):
                cast = given.astype(self._type)
            fits = (cast == given) | (cast.view(self._stored) == given)
            if self._type.kind not in "biu" or fits.all():
                return cast
        return np.empty(0, self._type)

    def _range_tests(self, attributes: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        """Return a pair (comparison, limit) for each declared end of the valid stored values."""
        limits = np.ravel(attributes.get("valid_range", ()))
        low, high = limits if len(limits) == 2 else map(attributes.get, RANGES[1:])
        are_floats = any(isinstance(limit, float | np.floating) for limit in (low, high))
        if are_floats and self._scaling and self._type.kind in "iu":
            # Floating limits on packed integers are in unpacked units, as in Unidata's netCDF-Java.
            low, high = (None if limit is None else self._pack(limit) for limit in (low, high))
            if self._scaling.get("scale_factor", 1) < 0:
                low, high = high, low
        ends = (np.less, low), (np.greater, high)
        return [(compare, limit) for compare, end in ends for limit in self._numbers(end)[:1]]

    def decode(self, values: Array) -> Array:
        """Unpack stored values, and replace the missing ones by NaN."""
        if self._type != self._stored:
            values = values.astype(self._type)
        if not self._scaling:
            return self._mask(values, values)
        # xarray applies the scale and offset, so that the bits equal xarray's own.
        unpacked = decode_cf(["cell"], values.ravel(), self._scaling).to_numpy()
        return self._mask(values, unpacked.reshape(values.shape))

    def mask_unpacked(self, values: Array) -> Array:
        """Replace missing values by NaN, in values that xarray has already unpacked."""
        return self._mask(self._pack(values), values)

    def _mask(self, stored: Array, unpacked: Array) -> Array:
        """Return `unpacked`, with NaN wherever the `stored` value means missing."""
        if not self.masked:
            return unpacked
        is_missing = np.zeros(stored.shape, bool)
        for compare, number in self._tests:
            is_missing |= compare(stored, number)
        unpacked = unpacked.astype(np.result_type(unpacked, np.float32), copy=False)
        return np.where(is_missing, np.nan, unpacked) if is_missing.any() else unpacked

    def _pack(self, values: Any) -> Array:
        """Undo the scale and offset, and return the values as they were stored."""
        if not self._scaling:
            return np.asarray(values)
        scale, offset = self._scaling.get("scale_factor", 1), self._scaling.get("add_offset", 0)
        packed = (np.asarray(values, float) - offset) / scale
        return packed.astype(self._type) if self._type.kind == "f" else np.rint(packed)
