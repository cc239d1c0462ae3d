"""A raster's labels as small maps with north up, one for each date."""

import contextlib
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.data.coordinates import HeldCoordinate, map_dims
from kmeans_dask.exact.arrays import Array, ceil_div
from kmeans_dask.locations import Location

#: Cells along a map's longer side: about a page's width in pixels.
_SIDE = 800
#: Over all the maps. As pictures in a page, so many take under 2 MB even if they are noise.
_MOST_CELLS = 2_000_000
#: A year of days.
_MOST_MAPS = 366


class LabelMaps(NamedTuple):
    labels: Array  #: (maps, rows from the north, columns from the west), at evenly spaced cells.
    titles: list[str]  #: Such as "time 2024-06-01". A single map's is empty.
    n_maps: int  #: Of which these are all, or evenly spaced ones.


def label_maps(labels: Location) -> LabelMaps:
    """Small maps with north up, from what `write_labels` wrote for rows on a grid.

    The grid has two or more dimensions. The result has `labels` as (maps, rows, columns), a title
    for each map in `titles`, and `n_maps`, of which those are all or evenly spaced ones.
    """
    import xarray

    from kmeans_dask.data.stores.nodes import open_node

    group = open_node(labels)
    options: dict[str, Any] = {"chunks": None, "decode_cf": False, "consolidated": False}
    cube = xarray.open_zarr(group.store, group=group.path or None, **options)["labels"]
    plane = map_dims(cube.dims, cube.coords)
    down, across = plane or cube.dims[-2:]
    others = [dim for dim in cube.dims if dim not in (down, across)]
    n_maps = math.prod(cube.sizes[dim] for dim in others)
    steps = {}
    left = _MOST_MAPS
    for dim in others:
        steps[dim] = ceil_div(cube.sizes[dim], left)
        left //= ceil_div(cube.sizes[dim], steps[dim])
    n_shown = math.prod(ceil_div(cube.sizes[dim], step) for dim, step in steps.items())
    side = min(_SIDE, math.isqrt(_MOST_CELLS // n_shown))
    steps[down] = steps[across] = ceil_div(max(cube.sizes[down], cube.sizes[across]), side)
    cube = cube.isel({dim: slice(None, None, step) for dim, step in steps.items()})
    planes = cube.load().transpose(*others, down, across).to_numpy()
    planes = planes.reshape(-1, *planes.shape[-2:])
    planes = planes[:, ::-1] if plane and _direction(cube, down) > 0 else planes
    planes = planes[:, :, ::-1] if plane and _direction(cube, across) < 0 else planes
    parts = (_titles(cube, dim, steps[dim]) for dim in others)
    return LabelMaps(planes, list(map(", ".join, itertools.product(*parts))), n_maps)


def _direction(cube: Any, dim: Any) -> float:
    """Whether a coordinate of space rises or falls. Most steps decide, as a longitude may wrap."""
    if dim not in cube.coords or cube[dim].dtype.kind not in "iuf":
        return 0
    places = HeldCoordinate((dim,), cube[dim], cube[dim].attrs).decoded()
    return float(np.sign(np.diff(places.astype(float))).sum())


def _titles(cube: Any, dim: Any, step: int) -> list[str]:
    import xarray

    if dim not in cube.coords:
        return [f"{dim} {step * i}" for i in range(cube.sizes[dim])]
    values = cube[dim].to_numpy()
    with contextlib.suppress(ValueError, OverflowError, ImportError):  # An unusual calendar.
        values = xarray.decode_cf(xarray.Dataset(coords={dim: cube[dim].variable}))[dim].to_numpy()
    if values.dtype.kind == "M":
        values = np.datetime_as_string(values, "auto")
    return [f"{dim} {value}" for value in values]
