"""Copying an input's coordinates beside its labels, so that xarray places them alike."""

import base64
import struct
import warnings
from typing import Any

from kmeans_dask.data.coordinates import Coordinate, Coordinates
from kmeans_dask.data.source import regions, regular_blocks
from kmeans_dask.data.writers.groups import create_array

#: Values in a chunk of a copy: 2 MB of float64.
_CHUNK_VALUES = 2**18


def copy_coordinates(
    found: Coordinates, dims: tuple[str, ...], group: Any, taken: set[str]
) -> dict[str, str]:
    """Returns the attributes that tie an array to them. Names that are `taken` are left out."""
    arrays = {n: array for n, array in found.arrays.items() if n not in taken and all(array.shape)}
    for name, array in arrays.items():
        if name not in group:
            _copy(array, group, name)
    on_grid = [name for name, array in arrays.items() if set(array.dims or ()) <= set(dims)]
    attributes = {
        "coordinates": " ".join(name for name in on_grid if name not in dims),
        "grid_mapping": found.grid_mapping,
    }
    return {name: value for name, value in attributes.items() if value}


def _copy(array: Coordinate, group: Any, name: str) -> None:
    attributes = dict(array.attributes)
    if array.dtype.kind in "iuf" and (fill := attributes.get("_FillValue")) is not None:
        as_text = base64.b64encode(struct.pack("<d", fill)).decode()
        attributes["_FillValue"] = as_text if array.dtype.kind == "f" else int(fill)
    text = array.dtype.kind in "OSTU"
    sizes = regular_blocks(array.shape, array.unit, _CHUNK_VALUES)
    with warnings.catch_warnings(action="ignore"):  # Zarr warns of types outside its standard.
        copy = create_array(
            group,
            name,
            array.shape,
            str if text else array.dtype.newbyteorder("="),
            tuple(side[0] for side in sizes),
            dimension_names=array.dims or None,
            attributes=attributes,
        )
        for region in regions(sizes):
            values = array.read(region)
            copy[region] = values.astype(str) if values.dtype.kind == "S" else values
