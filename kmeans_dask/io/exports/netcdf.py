"""The group of labels as one compressed NetCDF-4 file, with its coordinates."""

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from kmeans_dask.events import Listener
from kmeans_dask.io.atomic import new_file
from kmeans_dask.io.exports import Export, Exporter, whole
from kmeans_dask.io.formats.netcdf import engine_for_version_4
from kmeans_dask.io.guarded_files import GuardedFile, deferred_errors
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import Source, regions, regular_blocks
from kmeans_dask.io.zarr.arrays import ZarrCoordinate

#: Values that are copied at once.
_BLOCK_VALUES = 2**22


class _Netcdf(Exporter):
    def check(self, rows: Source, export: Export, listener: Listener) -> None:
        engine_for_version_4(export.path)

    def fill(self, group: Any, export: Export, target: str, scratch: str) -> None:
        stored = {name: whole(array).array for name, array in sorted(group.arrays())}
        arrays = {name: ZarrCoordinate(array, ReadOptions()) for name, array in stored.items()}
        export.run(functools.partial(_write, arrays), [target])


def _write(arrays: dict[str, ZarrCoordinate], target: str) -> None:
    engine_for_version_4(target)
    import h5netcdf

    with (
        new_file(target) as path,
        deferred_errors() as errors,
        GuardedFile(Path(path).open("w+b", buffering=0), errors) as draft,
        h5netcdf.File(draft, "w") as file,
    ):
        file.attrs["Conventions"] = "CF-1.8"
        for array in arrays.values():
            for dim, side in zip(array.dims or (), array.shape, strict=True):
                if dim not in file.dimensions:
                    file.dimensions[dim] = side
        for name, array in arrays.items():
            variable, dtype = _create(array, name, file)
            blocks = regions(regular_blocks(array.shape, array.unit, _BLOCK_VALUES))
            for block in itertools.takewhile(lambda _: not errors, blocks):
                variable[block] = array.read(block).astype(dtype)


def _create(array: ZarrCoordinate, name: str, file: Any) -> tuple[Any, Any]:
    """An empty variable for the array, and the type of its values."""
    import h5py

    attributes, kind = dict(array.attributes), array.dtype.kind
    options: dict[str, Any] = {"fillvalue": attributes.pop("_FillValue", None)}
    dtype = array.dtype
    if kind in "OSTU":
        dtype, options = h5py.string_dtype(), {}
    elif array.shape:
        chunks = tuple(map(min, array.unit, array.shape))
        options |= {"chunks": chunks, "compression": "gzip", "shuffle": True}
    if kind == "b":  # NetCDF has no such type, and this is how xarray marks one.
        dtype, attributes["dtype"] = np.dtype(np.int8), "bool"
    variable = file.create_variable(name, array.dims or (), dtype, **options)
    for key, value in attributes.items():
        variable.attrs[key] = value if np.asarray(value).dtype.kind in "iufU" else str(value)
    return variable, dtype


NETCDF = _Netcdf()
