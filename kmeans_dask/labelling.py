"""Labels as a Zarr group that xarray opens."""

from typing import Any

from kmeans_dask.chunked.results import write_rows
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.locations import Location
from kmeans_dask.storage.outputs import create_array, new_group

LABELS = "labels"


def write_labels(model: Clusterer, X: Any, path: Location, *, distances: bool = False) -> None:
    """Write `labels` in the shape of X's rows, and on request each row's `distance` to its centre.

    Each worker writes its own blocks. Only labels written by this function are ever replaced.
    """
    points, fitted = model._view(X), model._fitted
    blocks = tuple(side[0] for side in points.block_sizes)
    if any(len({*side[:-1], max(side)}) > 1 for side in points.block_sizes):
        raise SettingError("X has chunks of unequal size. Rechunk it, or store `predict(X)`.")
    dims = getattr(points.source, "dims", None) or _default_dims(len(points.shape))
    results = {"labels": fitted.labels} | ({"distance": fitted.own_distances} if distances else {})
    with points, new_group(path, LABELS, consolidate=True) as group:
        targets = [
            create_array(
                group, name, points.shape, r.dtype, blocks, dimension_names=dims, fill_value=r.gap
            )
            for name, r in results.items()
        ]
        write_rows(points, list(zip(results.values(), targets, strict=True)))


def _default_dims(rank: int) -> tuple[str, ...]:
    return ("row",) if rank == 1 else tuple(f"dim_{axis}" for axis in range(rank))
