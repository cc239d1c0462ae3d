"""What places a grid's cells, as the CF conventions store it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kmeans_dask.data.packing import Packing
from kmeans_dask.exact.arrays import Array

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
