"""Labels as a Zarr group that xarray opens, and as a table."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kmeans_dask.data.formats import format_of
from kmeans_dask.data.request import Request
from kmeans_dask.data.writers.coordinates import copy_coordinates
from kmeans_dask.data.writers.groups import create_array, new_group
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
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
    model: Clusterer, X: Any, path: Location, *, distances: bool = False
) -> Array | None:
    """Write `labels` in the shape of X's rows, and on request each row's `distance` to its centre.

    Each worker writes its own blocks. Only labels written by this function are ever replaced.
    For a raster, it returns a small overview of the labels.
    """
    fitted, points = model_of(model), open_like_fit(model, X)
    with points.view() as raw, label_writing(fitted, points, path, distances) as writing:
        return raw.through(*fitted.steps).run(writing)


@contextlib.contextmanager
def label_writing(
    model: Model, points: Points, path: Location, distances: bool
) -> Iterator[WriteRows]:
    """The pass that fills a new group. The group appears when the `with` block ends."""
    if any(len({*side[:-1], max(side)}) > 1 for side in points.block_sizes):
        raise SettingError("X has chunks of unequal size. Rechunk it, or store `predict(X)`.")
    results: dict[str, PerRow] = {"labels": Labels(model.assigner)}
    if distances:
        results["distance"] = OwnDistances(model.assigner)
    chunks = tuple(side[0] for side in points.block_sizes)
    with new_group(path, LABELS, consolidate=True) as group:
        options = {
            "dimension_names": points.source.dims or _default_dims(len(points.shape)),
            "attributes": copy_coordinates(points.source, group, set(results)),
        }
        outputs = []
        for name, result in results.items():
            target = create_array(
                group, name, points.shape, result.dtype, chunks, fill_value=result.gap, **options
            )
            outputs.append(Output(result, target))
        yield WriteRows(tuple(outputs))


def _default_dims(rank: int) -> tuple[str, ...]:
    return ("row",) if rank == 1 else tuple(f"dim_{axis}" for axis in range(rank))


def export_labels(
    labels: Location, path: Location, *, data: Location | None = None, id_column: str | None = None
) -> None:
    """Write id, label and distance to a new .parquet or .csv file, in the input's order.

    `labels` is what `write_labels(distances=True)` wrote. Ids come from the array or column
    `id_column` of `data`, or from the id column of a converted table. Otherwise they count rows.
    """
    from kmeans_dask.data.writers.export import write_table

    write_table(labels, path, format_of(data).ids(data, Request(id_column=id_column)))
