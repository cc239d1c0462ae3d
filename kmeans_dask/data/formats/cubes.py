"""xarray's datasets, and its arrays that are no plain matrix. Results get their coordinates."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask.data.coordinates import Coordinates, HeldCoordinate
from kmeans_dask.data.feature_maps import FeatureMaps
from kmeans_dask.data.formats.base import Format, Opened, is_instance
from kmeans_dask.data.formats.frames import NODATA_ATTRIBUTES, declared_nodata, nodata_of
from kmeans_dask.data.formats.matrices import open_matrix
from kmeans_dask.data.grids import check_stacking, feature_axes, picked_columns
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import names_from
from kmeans_dask.errors import AmbiguousInputError, DataError

_STACKED = "kmeans_dask_variable"


class CubeFormat(Format):
    settings = Format.settings | {"array"}

    def recognises(self, data: Any) -> bool:
        is_array = is_instance(data, "xarray", "DataArray")
        return is_instance(data, "xarray", "Dataset") or (is_array and data.ndim != 2)

    def open(self, data: Any, request: Request) -> Opened:
        import xarray

        cube, request = _one_array(data, request)
        is_masked = _declares_nodata(cube) or request.nodata is not None
        cube = _without_nodata(cube, nodata_of(cube, request))
        dims = [cube.dims[axis] for axis in feature_axes("X", cube.ndim, cube.dims, request)]
        grid = {dim: side for dim, side in cube.sizes.items() if dim not in dims}
        matrix = cube.transpose(*grid, *dims).data.reshape(math.prod(grid.values()), -1)
        maps = None
        taken: Any
        names: tuple[str, ...] | None
        if dims[1:]:
            may_drop = (request.skip_missing or is_masked) and cube.dtype.kind == "f"
            find = (lambda: np.asarray(~np.isnan(matrix).all(axis=0))) if may_drop else None
            held = {
                d: HeldCoordinate((d,), cube[d], cube[d].attrs) for d in dims if d in cube.coords
            }
            sides = {dim: cube.sizes[dim] for dim in dims}
            maps = FeatureMaps("X", sides, Coordinates(dict(held)), request, find)
            taken, names = maps.cells, maps.names
        else:
            bands = names_from(cube[dims[0]].to_numpy()) if dims else None
            taken, names = picked_columns(bands, request, "X")
        plain = replace(request, columns=None, feature_dim=None, nodata=None)
        source = open_matrix(matrix if taken is None else matrix[:, taken], plain)
        source.feature_names, source.maps, source.masked = names, maps, is_masked
        coordinates = cube.isel(dict.fromkeys(dims, 0), drop=True).coords
        source.cube = xarray.DataArray(
            np.broadcast_to(0, tuple(grid.values())), coordinates, tuple(grid)
        )
        return Opened(source)


def _one_array(data: Any, request: Request) -> tuple[Any, Request]:
    """A dataset's variables become the features of one array."""
    if not is_instance(data, "xarray", "Dataset"):
        if request.array:
            raise DataError("X is a single array. Leave `array` out.")
        return data, request
    are_variables = any(name in data.data_vars for name in request.columns or ())
    wanted = request.columns if are_variables else [n for n, v in data.data_vars.items() if v.ndim]
    names = [request.array] if request.array else list(wanted or ())
    if absent := [name for name in names if name not in data]:
        raise DataError(f"X has no variable {absent[0]!r}. It has {list(data.data_vars)[:50]}.")
    if len(names) == 1 and (request.array or not are_variables):
        return data[names[0]], request
    if len({frozenset(data[name].dims) for name in names}) != 1:
        shapes = {name: data[name].dims for name in names}
        raise AmbiguousInputError(
            f"X holds {shapes}. Name the points with `array`, or one variable per feature with "
            "`columns`."
        )
    check_stacking(request, "X", data[names[0]].dims)
    cube = data[names].map(_without_nodata).to_dataarray(_STACKED)
    if any(_declares_nodata(data[name]) for name in names):
        cube.encoding["_FillValue"] = np.nan
    return cube, replace(request, feature_dim=_STACKED)


def _declares_nodata(cube: Any) -> bool:
    return any(name in cube.attrs | cube.encoding for name in NODATA_ATTRIBUTES)


def _without_nodata(cube: Any, values: list[Any] | None = None) -> Any:
    stored = cube
    for value in declared_nodata(cube) if values is None else values:
        cube = cube.astype(np.result_type(cube.dtype, np.float32)).where(stored != value)
    return cube
