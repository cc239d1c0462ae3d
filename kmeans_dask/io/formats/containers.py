"""The formats of the caller's own objects: plain matrices, xarray objects and AnnData.

An xarray object or an AnnData is reduced to a plain matrix, which `in_memory` or `dask_collections`
then opens. It gives the same values as its file does when opened by path.
"""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import AmbiguousInputError, DataError, did_you_mean
from kmeans_dask.io.cf import (
    MASKING,
    RANGES,
    SCALING,
    Coordinates,
    InMemoryCoordinate,
    Packing,
    matching_names,
    window_of,
    without_nodata,
)
from kmeans_dask.io.columns import Column, ColumnLookup
from kmeans_dask.io.filesystems import absolute
from kmeans_dask.io.formats import dask_collections, in_memory
from kmeans_dask.io.formats.anndata import open_h5ad, unique_names
from kmeans_dask.io.formats.base import (
    ARRAY_SETTINGS,
    GROUP_SETTINGS,
    Format,
    Opened,
    is_instance,
    refuse_column,
)
from kmeans_dask.io.grids import FeatureMaps, check_stacking, feature_axes, picked_columns
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import Source, names_from


def _open_matrix_column(
    data: Any, role: str, shape: tuple[int, ...], options: ReadOptions
) -> Source:
    """Open an array or series with one weight or reference label for each row of the input.

    `role` is "weights" or "reference". `shape` is the shape of the input's rows, to which a single
    number is broadcast. Sparse data is refused.
    """
    if in_memory.is_scipy_sparse(data) or dask_collections.is_dask_sparse(data):
        return refuse_column(data, role, shape, options)
    name = "sample_weight" if role == "weights" else role
    if dask_collections.is_dask(data):
        return dask_collections.open_dask_column(data, name, shape)
    return in_memory.open_array_column(data, name, shape)


#: Objects that stand for a query or for files, each with what to pass in its place.
_QUERIES = {
    ("polars", "LazyFrame"): "the path of its files, or of the Parquet file from `X.sink_parquet`",
    ("duckdb", "DuckDBPyRelation"): "the path of the Parquet file from `X.write_parquet`",
    ("pyarrow.dataset", "Dataset"): "the path of its folder, or the list `X.files`",
}


def _open_matrix(data: Any, options: ReadOptions) -> Source:
    """Return the rows of any array or frame."""
    if type(data) is not np.ndarray:  # These checks would slow a small `predict`.
        for (module, kind), remedy in _QUERIES.items():
            if is_instance(data, module, kind):
                raise DataError(
                    f"X is a {module}.{kind}, whose rows cannot be read again in ranges. "
                    f"Pass {remedy}, which workers read past memory. To filter it, set `where`."
                )
        if in_memory.is_scipy_sparse(data):
            return in_memory.open_scipy_sparse(data, options)
        if dask_collections.is_dask_sparse(data):
            return dask_collections.open_dask_sparse(data, options)
        if dask_collections.is_dask(data):
            return dask_collections.open_dask(data, options)
        if in_memory.needs_arrow(data):
            return in_memory.open_through_arrow(data, options)
    return in_memory.open_array(data, options)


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
    is_encoded = "dtype" in data.encoding or data.attrs.keys() & {*MASKING, *SCALING}
    return data.ndim != 2 or bool(is_encoded)


def _open_cube(data: Any, options: ReadOptions) -> Opened:
    """Open an xarray object, decoded by the CF conventions. Results get its coordinates."""
    import xarray

    held = {
        name: InMemoryCoordinate(c.dims, c, c.attrs)
        for name, c in data.coords.items()
        if c.ndim == 1
    }
    window = window_of(held, options.select or {}, "X")
    data = data.isel({dim: slice(own.start, own.stop) for dim, own in window.items()})
    cube, is_masked, options = _one_array(data, options)
    if is_instance(data, "xarray", "DataArray") and data.ndim == 2:
        source = _open_matrix(cube, replace(options, nodata=None))
        source.masked, source.window = is_masked, window
        return Opened(source)
    axes = feature_axes("X", cube.ndim, cube.dims, cube.coords, options)
    dims = [cube.dims[axis] for axis in axes]
    grid = {dim: side for dim, side in cube.sizes.items() if dim not in dims}
    matrix = cube.transpose(*grid, *dims).data.reshape(math.prod(grid.values()), -1)
    maps = None
    taken: Any
    names: tuple[str, ...] | None
    if dims[1:]:
        may_drop = (options.skip_missing or is_masked) and cube.dtype.kind == "f"
        find = (lambda: np.asarray(~np.isnan(matrix).all(axis=0))) if may_drop else None
        sides = {dim: cube.sizes[dim] for dim in dims}
        maps = FeatureMaps(
            "X",
            sides,
            Coordinates(
                {
                    d: InMemoryCoordinate((d,), cube[d], cube[d].attrs)
                    for d in dims
                    if d in cube.coords
                }
            ),
            options,
            find,
        )
        taken, names = maps.cells, maps.names
    else:
        bands = names_from(cube[dims[0]].to_numpy()) if dims else None
        bands = matching_names(options.columns, bands, _descriptions(cube, bands))
        taken, names = picked_columns(bands, options, "X")
    plain = replace(options, columns=None, feature_dim=None, nodata=None)
    source = _open_matrix(matrix if taken is None else matrix[:, taken], plain)
    source.feature_names, source.maps, source.masked, source.window = names, maps, is_masked, window
    coordinates = cube.isel(dict.fromkeys(dims, 0), drop=True).coords
    source.cube = xarray.DataArray(
        np.broadcast_to(0, tuple(grid.values())), coordinates, tuple(grid)
    )
    return Opened(source)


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
        known = matching_names(options.columns, own, described, numbers) or own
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
    check_stacking(options, "X", data[names[0]].dims)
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
    scaling = {name: attributes.pop(name) for name in SCALING if name in attributes}
    is_by_band = is_as_read and attributes.keys() & _BY_BAND and "band" in array.coords
    changes = (scaling.get("scale_factor", 1), scaling.get("add_offset", 0)) != (1, 0)
    attributes |= scaling if is_as_read and changes and not is_by_band else {}

    is_netcdf = "dtype" in encoding and not encoding.keys() & {"chunks", "rasterio_dtype"}
    lacks_fill = encoding.get("_FillValue") is None or np.isnan(encoding["_FillValue"]).any()
    applied = {name: encoding[name] for name in (*SCALING, "_Unsigned") if name in encoding}
    stored = np.dtype(encoding.get("dtype", array.dtype))
    is_unpacked = not changes and (applied or stored != array.dtype)
    packing = Packing(
        stored if is_unpacked else array.dtype,
        attributes | applied,
        is_netcdf=lacks_fill and (is_netcdf or array.dtype.kind == "f"),
    )
    decode = packing.mask_unpacked if is_unpacked else packing.decode
    work = functools.partial(_decode_block, decode, nodata)
    values = work(array.data) if array.chunks is None else array.data.map_blocks(work)
    decoded = array.copy(deep=False, data=values)
    if is_by_band:
        scales, offsets = (
            array["band"].copy(data=np.take(attributes[each], array["band"] - 1))
            if each in attributes
            else scaling[common]
            for each, common in zip(_BY_BAND, SCALING, strict=True)
        )
        decoded = (decoded * scales + offsets).assign_attrs(attributes)
    declares = any((attributes | encoding).get(name) is not None for name in MASKING)
    return decoded, declares or nodata is not None or (is_netcdf and packing.masked)


def _decode_block(decode: Any, nodata: float | None, values: Array) -> Array:
    """Return `decode(values)`, with NaN wherever the undecoded value equals `nodata`."""
    return without_nodata(values, nodata, decode(values))


def _check_range_holds(array: Any) -> None:
    """Raise if an xarray array has values outside its `valid_range`, `valid_min` or `valid_max`.

    It is for arrays that were changed after they were read from a file. Such values may be invalid,
    or arithmetic may have changed their units. There is no way to tell.
    """
    if not (limits := {name: array.attrs[name] for name in RANGES if name in array.attrs}):
        return
    either = limits.get("valid_min", -np.inf), limits.get("valid_max", np.inf)
    low, high = limits.get("valid_range", either)
    if ((array < low) | (array > high)).any():
        raise DataError(
            f"X has values outside its attributes {limits}. It is not as it was read from a file, "
            "so those may be out of date. Mask the invalid values with `where` and set "
            "`missing='skip'`, or remove the attributes with `drop_attrs`."
        )


class _ObsColumn(Column):
    """A column of an AnnData's `obs`, held as Arrow so that integers can have missing values."""

    origin = "the AnnData"

    def __init__(self, name: str, values: Any) -> None:
        from kmeans_dask.io.tables.cells import plain

        self.name, self.shape, self._cells = name, values.shape, plain(in_memory.in_arrow(values))

    def reader(self) -> Callable[[slice], Any]:
        return self._cells.__getitem__


class _ObsTable(ColumnLookup):
    """The columns of an AnnData's `obs` table. Its index is the column "id"."""

    own_ids = "id"

    def __init__(self, table: Any) -> None:
        super().__init__(_ObsColumn.origin)
        self._table = table

    def column(self, name: str) -> Column:
        name = name.removeprefix("obs/")
        if name not in self._table and name != self.own_ids:
            raise DataError(f"X.obs has no column {name!r}. {did_you_mean(name, self._table)}")
        return _ObsColumn(name, self._table.get(name, self._table.index.to_series()))


def _is_anndata(data: Any) -> bool:
    """Return whether data is an AnnData object, in memory or backed by a file."""
    return is_instance(data, "anndata", "AnnData")


def _open_anndata(data: Any, options: ReadOptions) -> Opened:
    """Open an AnnData object. Its rows are the matrix that `array` names, by default `X`."""
    path = (options.array or "X").strip("/")
    known = ["X", *["raw/X"] * (data.raw is not None)]
    known += [f"{group}/{name}" for group in ("layers", "obsm") for name in getattr(data, group)]
    is_stored = data.isbacked and path in ("X", "raw/X")
    if path not in known or (not is_stored and _matrix_of(data, path) is None):
        raise DataError(f"The AnnData has no {path}. Name one of {known} with `array`.")
    return Opened(_rows_of(data, path, options), _ObsTable(data.obs))


def _rows_of(data: Any, path: str, options: ReadOptions) -> Source:
    """Return the rows of the AnnData's matrix at a path such as "X" or "obsm/X_pca".

    Only the matrix of a backed AnnData is read from its file: the caller may have edited the rest.
    """
    if path.startswith("obsm/"):
        return _open_matrix(_matrix_of(data, path), options)
    variables = unique_names((data.raw if path == "raw/X" else data).var_names)
    if data.isbacked and path in ("X", "raw/X"):
        if data.is_view:
            raise DataError("X is a view of a backed AnnData. Pass its `.to_memory()`.")
        manifest = Manifest.of_paths(absolute(data.filename), "h5ad", [absolute(data.filename)])
        return open_h5ad(manifest, options).rows(path, variables)
    matrix, (taken, names) = _matrix_of(data, path), picked_columns(variables, options, "X")
    rows = _open_matrix(
        matrix if taken is None else matrix[:, taken], replace(options, columns=None)
    )
    rows.feature_names = names
    return rows


def _matrix_of(data: Any, path: str) -> Any:
    """Return an AnnData's matrix at a path such as "X", "raw/X" or "layers/counts"."""
    group, _, name = path.partition("/")
    return (data.raw if name else data).X if group in ("X", "raw") else getattr(data, group)[name]


#: An array or a frame: dense or sparse, in memory or in Dask. It is tried last, for any object.
MATRIX = Format(
    None,
    lambda data: True,
    lambda data, options: Opened(_open_matrix(data, options)),
    ARRAY_SETTINGS,
    has_columns=False,
    coded=in_memory.coded_frame,
    open_column=_open_matrix_column,
)


CUBE = Format(None, _is_cube, _open_cube, ARRAY_SETTINGS | {"array"}, has_columns=False)


ANNDATA = Format(None, _is_anndata, _open_anndata, GROUP_SETTINGS - {"feature_dim"})
