"""NetCDF files, read through xarray: the classic format by SciPy, and version 4 by h5netcdf."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.io import grids, joining, manifest
from kmeans_dask.io.cf import Coordinates, InMemoryCoordinate, Packing, listed_names
from kmeans_dask.io.columns import ArrayColumn, Column, ColumnLookup
from kmeans_dask.io.formats.base import GROUP_SETTINGS, Format, Opened, has_ending
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import Source, check_numbers

#: One thread reads NetCDF at a time. HDF5 allows no more anyway, and h5netcdf opens a file in many
#: steps that must not interleave.
_LOCK = threading.RLock()


def engine_for_version_4(location: str) -> str:
    """Return the name of xarray's engine for NetCDF-4. Raise if its packages are missing.

    `location` is the file that needs them, for the error.
    """
    for module in ("h5py", "h5netcdf"):
        manifest.import_extra(module, "netcdf", location)
    return "h5netcdf"


class _Group(ColumnLookup):
    """The NetCDF group around `options.array`, or the root. Its variables can serve as columns."""

    def __init__(self, data: manifest.Manifest, options: ReadOptions) -> None:
        self.file = file = data.single_file("NetCDF", options.trusts_marks)
        self._group = (options.array or "").strip("/").rpartition("/")[0] or None
        super().__init__(file.name)
        with file.reading():
            signature = file.read(0, 4)
        if signature == b"CDF\x05":
            raise DataError(
                f"{file.name} is NetCDF in the format CDF-5 (64-bit data), which is not supported. "
                "Convert it to NetCDF-4, such as with `nccopy -k nc4`."
            )
        self._is_classic = signature.startswith(b"CDF")
        if self._is_classic and (file.is_remote or self._group):
            raise DataError(
                f"{file.name} is classic NetCDF, which has no groups, and is read only from a file "
                "system. Copy it there, or convert it to NetCDF-4 or Zarr."
            )

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """Yield the group as an undecoded xarray dataset.

        The file is opened anew for each read, so that no file lock or stale handle outlives the
        read.
        """
        import xarray

        options: dict[str, Any] = {"engine": "scipy", "decode_cf": False, "cache": False}
        options["create_default_indexes"] = False
        if not self._is_classic:
            engine = engine_for_version_4(self.origin)
            options |= {"engine": engine, "group": self._group, "phony_dims": "sort"}
        with _LOCK, self.file.for_library() as file, xarray.open_dataset(file, **options) as found:
            yield found

    def column(self, name: str) -> Column:
        return ArrayColumn(name, self.origin, _Variable(self, name))

    def numbers(self, name: str, role: str, shape: tuple[int, ...]) -> Source:
        return grids.column_source(_Variable(self, name, ReadOptions()), shape)


class _Variable(grids.ArrayReader):
    """A NetCDF variable. Without `options`, it may be of any type, and is read as it is stored.

    With the input's `options`, it must hold numbers. They are unpacked, and NaN where missing.
    """

    def __init__(self, group: _Group, name: str, options: ReadOptions | None = None) -> None:
        self._group, self._key = group, name
        self.name, self.is_remote = f"{group.origin}/{name}", group.file.is_remote
        with group.opened() as dataset:
            if name not in dataset.variables:
                known = list(dataset.variables)[:50]
                raise DataError(f"{group.origin} has no variable {name!r}. Name one of {known}.")
            variable = dataset.variables[name]
            self.dims, self.shape, self.dtype = variable.dims, variable.shape, variable.dtype
            self.unit = tuple(variable.encoding.get("chunksizes") or (1,) * variable.ndim)
            self.attributes = dict(variable.attrs)
        self._packing, self._columns = None, options.columns if options else None
        if options:
            check_numbers(self.dtype, self.name)
            native = self.dtype.newbyteorder("=")
            self._packing = Packing(native, self.attributes, options.nodata, is_netcdf=True)
            self.dtype, self.masked = self._packing.dtype, self._packing.masked

    def read(self, selection: tuple[Any, ...]) -> Array:
        with self._group.opened() as dataset:
            values = dataset.variables[self._key][selection].to_numpy()
            dtype = values.dtype.newbyteorder("=") if values.dtype.kind in "iuf" else values.dtype
            values = values.astype(dtype)  # This copies them out of a memory-mapped file.
        return self._packing.decode(values) if self._packing else values

    def probe(self) -> None:
        with self._group.opened():
            pass

    def names_along(self, axis: int) -> tuple[str, ...] | None:
        dim = (self.dims or ())[axis]
        return grids.coordinate_names(self.coordinates((dim,)).arrays.get(dim), self._columns)

    def coordinates(self, dims: tuple[str, ...]) -> Coordinates:
        with self._group.opened() as dataset:
            every = dataset.variables
            names = [*dims, *listed_names(self.attributes, dataset.attrs)]
            found = {n: every[n] for n in names if n in every and set(every[n].dims) <= set(dims)}
            bounds = [variable.attrs.get("bounds") for variable in found.values()]
            found |= {name: every[name] for name in bounds if name in every}
            arrays = {n: InMemoryCoordinate(v.dims, np.array(v), v.attrs) for n, v in found.items()}
        return Coordinates(arrays, self.attributes.get("grid_mapping"))


def _only_candidate(group: _Group) -> str:
    """Return the name of the one variable that could hold the rows, or raise if unclear."""
    from kmeans_dask.io.zarr.groups import ambiguity, candidates_among

    with group.opened() as dataset:
        if len(candidates := candidates_among(dict(dataset.variables))) == 1:
            return next(iter(candidates))
        shapes = ", ".join(f"{name} {v.dims}" for name, v in list(dataset.variables.items())[:30])
        holds = f"{group.origin} holds {shapes or 'no variables at its top'}."
        raise ambiguity(holds, dataset, candidates)


def _open(data: manifest.Manifest, options: ReadOptions) -> Opened:
    """Open NetCDF files, which are joined along time. One file also gives its other variables.

    If `options.columns` names variables, each is one feature. Otherwise one variable holds all the
    features: `options.array`, or the only one that could.
    """
    if options.files_are not in (None, "dates"):
        raise SettingError(f"NetCDF files cannot be {options.files_are}. Leave `files_are` out.")
    groups = [_Group(data.only(entry), options) for entry in data.files]
    group, columns = groups[0], options.columns or ()

    def variable(name: str) -> grids.ArrayReader:
        return joining.join_arrays(data.name, [_Variable(own, name, options) for own in groups])

    with group.opened() as dataset:
        are_variables = not options.array and any(name in dataset.variables for name in columns)
    if are_variables:
        arrays = list(map(variable, columns))
        grids.check_stacking(options, data.name, arrays[0].dims or ())
        rows = grids.stack_of(data.name, arrays, columns, options)
    else:
        name = options.array.rpartition("/")[2] if options.array else _only_candidate(group)
        rows = grids.source_of(variable(name), options)
    return Opened(rows, None if groups[1:] else group)


_SETTINGS = GROUP_SETTINGS | {"files_are"}
NETCDF = Format("netcdf", has_ending("nc4?|netcdf"), _open, _SETTINGS, open_columns=_Group)
