"""Labels as a Zarr group that xarray opens."""

from typing import Any

from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.results import write_rows
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.locations import Location
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.storage.conventions import copy_coordinate, dims_of
from kmeans_dask.storage.grids import GridSource
from kmeans_dask.storage.outputs import create_array, new_group

LABELS = "labels"


def write_labels(
    model: Clusterer, X: Any, path: Location, *, distances: bool = False
) -> Array | None:
    """Write `labels` in the shape of X's rows, and on request each row's `distance` to its centre.

    Each worker writes its own blocks. Only labels written by this function are ever replaced.
    For a raster, it returns a small overview of the labels.
    """
    points, fitted = model._view(X), model._fitted
    blocks = tuple(side[0] for side in points.block_sizes)
    if any(len({*side[:-1], max(side)}) > 1 for side in points.block_sizes):
        raise SettingError("X has chunks of unequal size. Rechunk it, or store `predict(X)`.")
    dims = getattr(points.source, "dims", None) or _default_dims(len(points.shape))
    results = {"labels": fitted.labels} | ({"distance": fitted.own_distances} if distances else {})
    with points, new_group(path, LABELS, consolidate=True) as group:
        attributes = _copy_coordinates(points, group, set(results))
        options = {"dimension_names": dims, "attributes": attributes}
        targets = [
            create_array(group, name, points.shape, r.dtype, blocks, fill_value=r.gap, **options)
            for name, r in results.items()
        ]
        return write_rows(points, list(zip(results.values(), targets, strict=True)))


def _copy_coordinates(points: Points, group: Any, taken: set[str]) -> dict[str, str]:
    """Returns the attributes that tie an array to them."""
    source = points.source
    if not isinstance(source, GridSource) or not source.dims:
        return {}
    layer, found = source.layers[0], source.coordinates()
    found = {name: array for name, array in found.items() if name not in taken and array.size}
    for name, array in found.items():
        copy_coordinate(array, group, name)
    on_grid = [name for name, a in found.items() if set(dims_of(a) or ()) <= set(source.dims)]
    attributes = {
        "coordinates": " ".join(name for name in on_grid if name not in source.dims),
        "grid_mapping": layer.raw.attrs.get("grid_mapping"),
    }
    return {name: value for name, value in attributes.items() if value}


def _default_dims(rank: int) -> tuple[str, ...]:
    return ("row",) if rank == 1 else tuple(f"dim_{axis}" for axis in range(rank))
