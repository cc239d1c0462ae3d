"""Copying an input's coordinates beside its labels, so that xarray places them alike."""

import base64
import struct
import warnings
from typing import Any

import numpy as np

from kmeans_dask.data.source import Source, regions, regular_blocks
from kmeans_dask.data.stores.chunk_grid import smallest_read
from kmeans_dask.data.stores.confirmed import ConfirmedArray
from kmeans_dask.data.stores.conventions import V2_DIMS, dims_of, encoding_of
from kmeans_dask.data.writers.groups import create_array

#: Values in a chunk of a copy: 2 MB of float64.
_CHUNK_VALUES = 2**18


def copy_coordinates(source: Source, group: Any, taken: set[str]) -> dict[str, str]:
    """Returns the attributes that tie an array to them. Names that are `taken` are left out."""
    found, dims = source.coordinates(), set(source.dims or ())
    arrays = {name: stored.array for name, stored in found.arrays.items()}
    arrays = {name: array for name, array in arrays.items() if name not in taken and array.size}
    for name in arrays:
        _copy(found.arrays[name], group, name)
    on_grid = [name for name, array in arrays.items() if set(dims_of(array) or ()) <= dims]
    attributes = {
        "coordinates": " ".join(name for name in on_grid if name not in dims),
        "grid_mapping": found.grid_mapping,
    }
    return {name: value for name, value in attributes.items() if value}


def _copy(stored: ConfirmedArray, group: Any, name: str) -> None:
    array = stored.array
    attributes = {key: value for key, value in array.attrs.items() if key != V2_DIMS}
    fill = encoding_of(array).get("_FillValue") if array.dtype.kind in "iuf" else None
    if fill is not None:
        as_text = base64.b64encode(struct.pack("<d", fill)).decode()
        attributes["_FillValue"] = as_text if array.dtype.kind == "f" else int(fill)
    text = array.dtype.kind in "OSTU"
    sizes = regular_blocks(array.shape, smallest_read(array), _CHUNK_VALUES)
    with warnings.catch_warnings(action="ignore"):  # Zarr warns of types outside its standard.
        copy = create_array(
            group,
            name,
            array.shape,
            str if text else array.dtype.newbyteorder("="),
            tuple(side[0] for side in sizes),
            dimension_names=dims_of(array),
            attributes=attributes,
        )
        for region in regions(sizes):
            values = np.asarray(stored.read(region))
            copy[region] = values.astype(str) if values.dtype.kind == "S" else values
