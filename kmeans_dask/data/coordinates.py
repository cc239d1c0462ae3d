"""What places a grid's cells, as the CF conventions store it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kmeans_dask.exact.arrays import Array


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

    def fingerprint(self, content: bool) -> str:
        """Of its own files, if it has any."""
        return ""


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
