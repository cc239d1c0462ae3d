"""Stored arrays of any rank, with the features along one axis or in one array each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_dask.errors import DataError
from kmeans_dask.locations import filesystem
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.storage.conventions import coordinates_of
from kmeans_dask.storage.source import BlockSizes, Region, StoredSource, regular_blocks


@dataclass(frozen=True)
class Layer:
    """One stored array."""

    values: Any  #: Takes a tuple of slices. It must pickle without its data.
    name: str
    unit: tuple[int, ...]  #: The shape of the smallest read.
    location: str | None  #: Its folder or file, unless it lives in memory.
    raw: Any = None  #: The Zarr array underneath, if there is one.
    dims: tuple[str, ...] | None = None
    masked: bool = False
    group: Any = None  #: The Zarr group around it, which may hold its coordinates.


def check_numbers(dtype: Any, name: str) -> None:
    if np.dtype(dtype).kind not in "biuf":
        raise DataError(f"{name} holds {dtype} values. Only real numbers can be clustered.")


class GridSource(StoredSource):
    def __init__(
        self,
        name: str,
        layers: Sequence[Layer],
        feature_axis: int | None,
        feature_names: tuple[str, ...] | None = None,
    ) -> None:
        self.name, self.layers, self.feature_axis = name, layers, feature_axis
        first = layers[0]
        for layer in layers:
            check_numbers(layer.values.dtype, layer.name)
            if layer.dims and first.dims and layer.dims != first.dims:
                raise DataError(
                    f"{first.name} has the dimensions {first.dims} and {layer.name} has "
                    f"{layer.dims}. Arrays that are used together need the same, in one order."
                )
            if layer.values.shape != first.values.shape:
                raise DataError(
                    f"{first.name} has shape {first.values.shape} and {layer.name} has shape "
                    f"{layer.values.shape}. Arrays that are used together need one shape."
                )
        self.shape, self.feature_names = self._on_grid(first.values.shape), feature_names
        self.dims = self._on_grid(first.dims) if first.dims else None
        self.n_features = len(layers) if feature_axis is None else first.values.shape[feature_axis]
        self.dtype = np.result_type(*(layer.values.dtype for layer in layers))
        self.masked = any(layer.masked for layer in layers)
        self._taken: list[int] | None = None

    def take(self, names: tuple[str, ...]) -> None:
        """Keep these of the named features along the feature axis, in this order."""
        places = {name: i for i, name in enumerate(self.feature_names or ())}
        if absent := [name for name in names if name not in places]:
            raise DataError(f"{self.name} lacks the columns {absent}. It has {list(places)[:50]}.")
        if names != self.feature_names:
            self._taken, self.n_features = [places[name] for name in names], len(names)
            self.feature_names = names

    def _on_grid(self, by_axis: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(value for axis, value in enumerate(by_axis) if axis != self.feature_axis)

    def block_sizes(self, rows: int) -> BlockSizes:
        return regular_blocks(self.shape, self._on_grid(self.layers[0].unit), rows)

    def read(self, region: Region) -> Array:
        n_rows = math.prod(side.stop - side.start for side in region)
        if self.feature_axis is None:
            columns = [_read(layer, region).reshape(n_rows) for layer in self.layers]
            return np.stack(columns, axis=1)
        axis, layer = self.feature_axis, self.layers[0]
        every = slice(0, layer.values.shape[axis])
        values = np.moveaxis(_read(layer, (*region[:axis], every, *region[axis:])), axis, -1)
        values = values if self._taken is None else values[..., self._taken]
        return values.reshape(n_rows, self.n_features)

    def locations(self) -> list[str]:
        return [layer.location for layer in self.layers if layer.location]

    def coordinates(self) -> dict[str, Any]:
        """The Zarr arrays that place the rows."""
        first = self.layers[0]
        if first.group is None or not self.dims:
            return {}
        return coordinates_of(first.raw, first.group, self.dims)

    def probe(self) -> None:
        # Zarr reads a store that it cannot see as fill values, without complaint.
        for location in self.locations():
            fs, path = filesystem(location)
            if not fs.exists(path):
                raise FileNotFoundError(f"{location} does not exist there")


def _read(layer: Layer, region: Region) -> Array:
    try:
        return np.asarray(layer.values[region])
    except (MemoryError, ConnectionError, TimeoutError):
        raise
    except Exception as error:  # Each codec has its own exceptions.
        where = _damaged_chunk(layer.raw, region) if layer.raw is not None else "part"
        raise DataError(
            f"Cannot read {where} of {layer.name}: {error}. Restore or rewrite it."
        ) from error


def _damaged_chunk(array: Any, region: Region) -> str:
    unit = array.shards or array.chunks
    sides = [range(s.start // n, -(-s.stop // n)) for s, n in zip(region, unit, strict=True)]
    for place in np.ndindex(*map(len, sides)):
        chunk = tuple(side[i] for side, i in zip(sides, place, strict=True))
        try:
            array[tuple(slice(i * n, (i + 1) * n) for i, n in zip(chunk, unit, strict=True))]
        except Exception:
            return f"chunk {array.metadata.encode_chunk_key(chunk)}"
    return "a chunk"
