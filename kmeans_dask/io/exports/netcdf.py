"""Exporting labels.zarr as one compressed NetCDF-4 file, with its coordinates."""

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from kmeans_dask import events, progress
from kmeans_dask.io import atomic, filesystems, source
from kmeans_dask.io.exports import Export, new_export, with_all_chunks
from kmeans_dask.io.formats.netcdf import engine_for_version_4
from kmeans_dask.io.zarr.arrays import ConfirmedArray

#: Values that are copied at once: at most 32 MB.
_BLOCK_VALUES = 2**22


def check(rows: source.Source, export: Export, listener: events.Listener) -> None:
    """Raise if the package that writes NetCDF-4 is not installed."""
    engine_for_version_4(export.path)


def write(labels: filesystems.Location, export: Export) -> None:
    """Write all arrays of the group of labels to one NetCDF file, in one task."""
    with new_export(labels, export) as (group, target, task):
        arrays = {name: with_all_chunks(array) for name, array in sorted(group.arrays())}
        export.run(functools.partial(_write_file, arrays, task), [target])


def _write_file(arrays: dict[str, ConfirmedArray], task: progress.Task, target: str) -> None:
    """Copy the arrays to a new NetCDF file, a block at a time."""
    engine_for_version_4(target)
    import h5netcdf

    with (
        atomic.new_file(target) as path,
        filesystems.deferred_errors() as errors,
        filesystems.GuardedFile(Path(path).open("w+b", buffering=0), errors) as draft,
        h5netcdf.File(draft, "w") as file,
    ):
        file.attrs["Conventions"] = "CF-1.8"
        sides = (zip(array.dims or (), array.shape, strict=True) for array in arrays.values())
        file.dimensions = dict(itertools.chain.from_iterable(sides))
        for name, array in arrays.items():
            variable, dtype = _create_variable(array, name, file)
            blocks = source.regions(source.regular_blocks(array.shape, array.unit, _BLOCK_VALUES))
            for block in itertools.takewhile(lambda _: not errors, blocks):
                variable[block] = values = array.read(block).astype(dtype)
                task.advance(values.size * (name == "labels"))


def _create_variable(array: ConfirmedArray, name: str, file: Any) -> tuple[Any, Any]:
    """Create an empty NetCDF variable for a Zarr array. Return it and the type of its values."""
    import h5py

    attributes, dtype = dict(array.attributes), array.dtype
    options: dict[str, Any] = {"fillvalue": attributes.pop("_FillValue", None)}
    if dtype.kind in "OSTU":
        dtype, options = h5py.string_dtype(), {}
    elif array.shape:
        chunks = tuple(map(min, array.unit, array.shape))
        options |= {"chunks": chunks, "compression": "gzip", "shuffle": True}
    if dtype.kind == "b":  # NetCDF has no boolean type. xarray stores int8 with this attribute.
        dtype, attributes["dtype"] = np.dtype(np.int8), "bool"
    variable = file.create_variable(name, array.dims or (), dtype, **options)
    for key, value in attributes.items():
        variable.attrs[key] = value if np.asarray(value).dtype.kind in "iufU" else str(value)
    return variable, dtype
