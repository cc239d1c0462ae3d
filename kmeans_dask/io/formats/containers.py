"""The formats of the caller's xarray and AnnData objects.

Each is reduced to a plain matrix, which `in_memory` then opens. It gives the same values as its
file does when opened by path.
"""

import functools
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import AmbiguousInputError, DataError, did_you_mean
from kmeans_dask.io import cf, columns, filesystems, grids, source
from kmeans_dask.io.formats import in_memory
from kmeans_dask.io.formats.anndata import H5adFile, unique_names
from kmeans_dask.io.formats.base import ARRAY_SETTINGS, GROUP_SETTINGS, Format, Opened, is_instance
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.options import ReadOptions

#: The name of the dimension along which a dataset's variables are stacked as features.
_STACKED = "kmeans_dask_variable"
#: rioxarray's attributes for bands that differ in `scale_factor` or `add_offset`.
_BY_BAND = ("scales", "offsets")


def _is_cube(data: Any) -> bool:
    """Return whether data is an xarray dataset or array, other than a plain matrix.

    A plain matrix is a 2-D DataArray with no stored dtype, and no attributes for masking or
    scaling.
    """
    if not is_instance(data, "xarray", "DataArray"):
        return is_instance(data, "xarray", "Dataset")
    is_encoded = "dtype" in data.encoding or data.attrs.keys() & {*cf.MASKING, *cf.SCALING}
    return data.ndim != 2 or bool(is_encoded)


def _open_cube(data: Any, options: ReadOptions) -> Opened:
    """Open an xarray object, decoded by the CF conventions. Results get its coordinates."""
    import xarray

    window = cf.window_of(_coordinates(data, data.coords).arrays, options.select or {}, "X")
    data = data.isel({dim: slice(own.start, own.stop) for dim, own in window.items()})
    cube, is_masked, options = _one_array(data, options)
    if is_instance(data, "xarray", "DataArray") and data.ndim == 2:
        rows = in_memory.open_matrix(cube, replace(options, nodata=None))
        rows.masked, rows.window = is_masked, window
        return Opened(rows)
    axes = grids.feature_axes("X", cube.ndim, cube.dims, cube.coords, options)
    dims = [cube.dims[axis] for axis in axes]
    grid = {dim: side for dim, side in cube.sizes.items() if dim not in dims}
    matrix = cube.transpose(*grid, *dims).data.reshape(math.prod(grid.values()), -1)
    if len(dims) < 2:
        bands = source.names_from(cube[dims[0]].to_numpy()) if dims else None
        bands = cf.matching_names(options.columns, bands, _descriptions(cube, bands))
        maps, (taken, names) = None, grids.picked_columns(bands, options, "X")
    else:
        may_drop = (options.skip_missing or is_masked) and cube.dtype.kind == "f"
        find = (lambda: np.asarray(~np.isnan(matrix).all(axis=0))) if may_drop else None
        sides = {dim: cube.sizes[dim] for dim in dims}
        maps = grids.FeatureMaps("X", sides, _coordinates(cube, dims), options, find)
        taken, names = maps.cells, maps.names
    plain = replace(options, columns=None, feature_dim=None, nodata=None)
    rows = in_memory.open_matrix(matrix if taken is None else matrix[:, taken], plain)
    rows.feature_names, rows.maps, rows.masked, rows.window = names, maps, is_masked, window
    coordinates = cube.isel(dict.fromkeys(dims, 0), drop=True).coords
    zeros = np.broadcast_to(0, tuple(grid.values()))
    rows.cube = xarray.DataArray(zeros, coordinates, tuple(grid))
    return Opened(rows)


def _coordinates(data: Any, names: Iterable[str]) -> cf.Coordinates:
    """Return the 1-D coordinates of an xarray object that are among `names`."""
    found = ((name, data.coords[name]) for name in names if name in data.coords)
    arrays = {name: cf.InMemoryCoordinate(c.dims, c, c.attrs) for name, c in found if c.ndim == 1}
    return cf.Coordinates(arrays)


def _one_array(data: Any, options: ReadOptions) -> tuple[Any, bool, ReadOptions]:
    """Reduce an xarray object to one decoded array. Several variables are stacked as features.

    Return that array, whether it declares missing values, and the options with which to read it.
    """
    if not is_instance(data, "xarray", "Dataset"):
        if options.array:
            raise DataError("X is a single array. Leave `array` out.")
        return *_decoded(data, options.nodata), options
    # rioxarray can give each band of a GeoTIFF as a variable, such as band_1.
    if options.columns and all(re.fullmatch(r"band_\d+", str(name)) for name in data.data_vars):
        own = tuple(data.data_vars)
        described = tuple(str(data[name].attrs.get("long_name")) for name in own)
        numbers = tuple(name.removeprefix("band_") for name in own)
        known = cf.matching_names(options.columns, own, described, numbers) or own
        data = data.rename(dict(zip(own, known, strict=True)))
    are_variables = any(name in data.data_vars for name in options.columns or ())
    wanted = options.columns if are_variables else [n for n, v in data.data_vars.items() if v.ndim]
    names = [options.array] if options.array else list(wanted or ())
    if absent := [name for name in names if name not in data]:
        raise DataError(f"X has no variable {absent[0]!r}. It has {list(data.data_vars)[:50]}.")
    if len(names) == 1 and (options.array or not are_variables):
        return *_decoded(data[names[0]], options.nodata), options
    if len({frozenset(data[name].dims) for name in names}) != 1:
        shapes = {name: data[name].dims for name in names}
        raise AmbiguousInputError(
            f"X holds {shapes}. Name the points with `array`, or one variable per feature with "
            "`columns`."
        )
    grids.check_stacking(options, "X", data[names[0]].dims)
    arrays, are_masked = zip(*(_decoded(data[name], options.nodata) for name in names), strict=True)
    cube = data[names].assign(dict(zip(names, arrays, strict=True))).to_dataarray(_STACKED)
    return cube, any(are_masked), replace(options, feature_dim=_STACKED)


def _descriptions(cube: Any, bands: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """Return the description of each band of an xarray array that rioxarray read from a GeoTIFF.

    `bands` holds the band numbers as text, from "1". The descriptions are in the attribute
    `long_name`, and a band without one keeps its number. Return None if there are no `bands`.
    """
    described = np.ravel(cube.attrs.get("long_name", ())).tolist()
    by_number = {str(number): text for number, text in enumerate(described, 1)}
    return tuple(by_number.get(band, band) for band in bands) if bands else None


def _decoded(array: Any, nodata: float | None) -> tuple[Any, bool]:
    """Finish decoding an xarray array. Return it, and whether it declares missing values.

    The result has the values that its file gives when opened by path. xarray applies neither valid
    ranges nor netCDF's default fill values, and by default rioxarray applies neither nodata nor
    scales. Whatever they did apply has moved from `attrs` to `encoding`.
    """
    if array.dtype.kind not in "iuf":
        return array, False
    attributes, encoding = dict(array.attrs), array.encoding
    # Arithmetic drops the encoding, but keeps attributes that then describe other numbers.
    is_as_read = array.dtype.kind != "f" or bool(encoding.keys() & {"dtype", "rasterio_dtype"})
    if not is_as_read:
        _check_range_holds(array)
    scaling = {name: attributes.pop(name) for name in cf.SCALING if name in attributes}
    is_by_band = is_as_read and attributes.keys() & _BY_BAND and "band" in array.coords
    changes = (scaling.get("scale_factor", 1), scaling.get("add_offset", 0)) != (1, 0)
    attributes |= scaling if is_as_read and changes and not is_by_band else {}

    is_netcdf = "dtype" in encoding and not encoding.keys() & {"chunks", "rasterio_dtype"}
    lacks_fill = encoding.get("_FillValue") is None or np.isnan(encoding["_FillValue"]).any()
    applied = {name: encoding[name] for name in (*cf.SCALING, "_Unsigned") if name in encoding}
    stored = np.dtype(encoding.get("dtype", array.dtype))
    is_unpacked = not changes and (applied or stored != array.dtype)
    has_default_fill = lacks_fill and (is_netcdf or array.dtype.kind == "f")
    packed_type = stored if is_unpacked else array.dtype
    packing = cf.Packing(packed_type, attributes | applied, is_netcdf=has_default_fill)
    decode = packing.mask_unpacked if is_unpacked else packing.decode
    work = functools.partial(_decode_block, decode, nodata)
    values = work(array.data) if array.chunks is None else array.data.map_blocks(work)
    decoded = array.copy(deep=False, data=values)
    if is_by_band:
        for each, common in zip(_BY_BAND, cf.SCALING, strict=True):
            if each in attributes:
                by_band = np.take(attributes[each], array["band"] - 1)
                scaling[common] = array["band"].copy(data=by_band)
        scales, offsets = (scaling[name] for name in cf.SCALING)
        decoded = (decoded * scales + offsets).assign_attrs(attributes)
    declares = any((attributes | encoding).get(name) is not None for name in cf.MASKING)
    return decoded, declares or nodata is not None or (is_netcdf and packing.masked)


def _decode_block(decode: Any, nodata: float | None, values: Array) -> Array:
    """Return `decode(values)`, with NaN wherever the undecoded value equals `nodata`."""
    return cf.without_nodata(values, nodata, decode(values))


def _check_range_holds(array: Any) -> None:
    """Raise if an xarray array has values outside its `valid_range`, `valid_min` or `valid_max`.

    It is for arrays that were changed after they were read from a file. Such values may be invalid,
    or arithmetic may have changed their units. There is no way to tell.
    """
    if not (limits := {name: array.attrs[name] for name in cf.RANGES if name in array.attrs}):
        return
    either = limits.get("valid_min", -np.inf), limits.get("valid_max", np.inf)
    low, high = limits.get("valid_range", either)
    if ((array < low) | (array > high)).any():
        raise DataError(
            f"X has values outside its attributes {limits}. It is not as it was read from a file, "
            "so those may be out of date. Mask the invalid values with `where` and set "
            "`missing='skip'`, or remove the attributes with `drop_attrs`."
        )


class _ObsTable(columns.ColumnLookup):
    """The columns of an AnnData's `obs` table. Its index is the column "id"."""

    own_ids = "id"

    def __init__(self, table: Any) -> None:
        super().__init__("the AnnData")
        self._table = table

    def column(self, name: str) -> columns.Column:
        """Return a column as Arrow, so that integers can have missing values."""
        from kmeans_dask.io.tables.cells import plain

        name = name.removeprefix("obs/")
        if name not in self._table and name != self.own_ids:
            raise DataError(f"X.obs has no column {name!r}. {did_you_mean(name, self._table)}")
        cells = plain(in_memory.in_arrow(self._table.get(name, self._table.index.to_series())))
        column = in_memory.FrameColumn(name, cells, self.origin, is_sent=True)
        column.shape = (len(cells),)
        return column


def _is_anndata(data: Any) -> bool:
    """Return whether data is an AnnData object, in memory or backed by a file."""
    return is_instance(data, "anndata", "AnnData")


def _open_anndata(data: Any, options: ReadOptions) -> Opened:
    """Open an AnnData object. Its rows are the matrix that `array` names, by default `X`.

    Only the matrix of a backed AnnData is read from its file: the caller may have edited the rest.
    """
    path, obs = (options.array or "X").strip("/"), _ObsTable(data.obs)
    known = ["X", *["raw/X"] * (data.raw is not None)]
    known += [f"{group}/{name}" for group in ("layers", "obsm") for name in getattr(data, group)]
    is_stored = data.isbacked and path in ("X", "raw/X")
    if path not in known or (not is_stored and (matrix := _matrix_of(data, path)) is None):
        raise DataError(f"The AnnData has no {path}. Name one of {known} with `array`.")
    if path.startswith("obsm/"):
        return Opened(in_memory.open_matrix(matrix, options), obs)
    variables = unique_names((data.raw if path == "raw/X" else data).var_names)
    if is_stored:
        if data.is_view:
            raise DataError("X is a view of a backed AnnData. Pass its `.to_memory()`.")
        manifest = Manifest.of_paths(file := filesystems.absolute(data.filename), "h5ad", [file])
        return Opened(H5adFile(manifest, options).rows(path, variables), obs)
    taken, names = grids.picked_columns(variables, options, "X")
    matrix = matrix if taken is None else matrix[:, taken]
    rows = in_memory.open_matrix(matrix, replace(options, columns=None))
    rows.feature_names = names
    return Opened(rows, obs)


def _matrix_of(data: Any, path: str) -> Any:
    """Return an AnnData's matrix at a path such as "X", "raw/X" or "layers/counts"."""
    group, _, name = path.partition("/")
    return (data.raw if name else data).X if group in ("X", "raw") else getattr(data, group)[name]


CUBE = Format(None, _is_cube, _open_cube, ARRAY_SETTINGS | {"array"}, has_columns=False)


ANNDATA = Format(None, _is_anndata, _open_anndata, GROUP_SETTINGS - {"feature_dim"})
