"""Labels as a Zarr group that xarray opens."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from kmeans_dask.data.feature_maps import FeatureMaps
from kmeans_dask.data.writers.coordinates import copy_coordinates
from kmeans_dask.data.writers.groups import RESULTS, create_array, new_group
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer, nearest_results
from kmeans_dask.exact.arrays import Array
from kmeans_dask.locations import Location
from kmeans_dask.model.model import Model
from kmeans_dask.model.results import Labels, OwnDistances
from kmeans_dask.runtime.per_row import PerRow
from kmeans_dask.runtime.points import Points
from kmeans_dask.runtime.writing import Output, WriteRows

#: The kind of Zarr group.
LABELS = "labels"


def write_labels(
    model: Clusterer, X: Any, path: Location, *, distances: bool = False, n_nearest: int = 1
) -> Array | None:
    """Write `labels` in the shape of X's rows, and on request each row's `distance` to its centre.

    `n_nearest` above 1 adds `nearest` and `nearest_distance`, as from `model.nearest`. Each worker
    writes its own blocks. Only labels written by this function are ever replaced. For a raster, it
    returns a small overview of the labels.
    """
    fitted, points = model_of(model), open_like_fit(model, X)
    results = label_results(fitted, distances, n_nearest)
    with points.view() as raw, label_writing(fitted, results, points, path) as writing:
        return raw.through(*fitted.steps).run(writing)


def label_results(model: Model, distances: bool, n_nearest: int) -> dict[str, PerRow]:
    """By the names of their arrays."""
    results: dict[str, PerRow] = {"labels": Labels(model.assigner)}
    if distances:
        results["distance"] = OwnDistances(model.assigner)
    nearest = nearest_results(model, "n_nearest", n_nearest)
    if n_nearest > 1:
        results["nearest"], results["nearest_distance"] = nearest
    return results


@contextlib.contextmanager
def label_writing(
    model: Model, results: dict[str, PerRow], points: Points, path: Location
) -> Iterator[WriteRows]:
    """The pass that fills a new group. The group appears when the `with` block ends."""
    if points.source.cube is not None:
        raise SettingError("X has coordinates, which `predict(X)` keeps. Store that with xarray.")
    if any(len({*side[:-1], max(side)}) > 1 for side in points.block_sizes):
        raise SettingError("X has chunks of unequal size. Rechunk it, or store `predict(X)`.")
    chunks = tuple(side[0] for side in points.block_sizes)
    dims = points.source.dims or _default_dims(len(points.shape))
    with new_group(path, LABELS, consolidate=True) as group:
        attributes = copy_coordinates(points.source.coordinates(), dims, group, set(results))
        if maps := points.source.maps:
            _write_centres(model, maps, group)
        if extras := [name for name in results if name not in ("labels", "distance")]:
            group.attrs[RESULTS] = " ".join(extras)
        outputs = []
        for name, result in results.items():
            target = create_array(
                group,
                name,
                (*points.shape, *result.shape),
                result.dtype,
                (*chunks, *result.shape),
                fill_value=result.gap,
                dimension_names=(*dims, "nearest_rank") if result.shape else dims,
                attributes=attributes,
            )
            outputs.append(Output(result, target))
        yield WriteRows(tuple(outputs))


def _default_dims(rank: int) -> tuple[str, ...]:
    return ("row",) if rank == 1 else tuple(f"dim_{axis}" for axis in range(rank))


def _write_centres(model: Model, maps: FeatureMaps, group: Any) -> None:
    attributes = copy_coordinates(maps.coordinates, maps.dims, group, {"centres"})
    shape, dims = (model.n_clusters, *maps.shape), ("cluster", *maps.dims)
    options = {"fill_value": np.nan, "dimension_names": dims, "attributes": attributes}
    centres = create_array(group, "centres", shape, np.float64, (1, *maps.shape), **options)
    for cluster, centre in enumerate(model.places):
        centres[cluster] = maps.of(centre[None])[0]
