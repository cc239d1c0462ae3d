"""Labels as a Zarr group that xarray opens.

Labels as a table, a GeoTIFF or a NetCDF file. Workers write them.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kmeans_dask.analysis.drift import plan_column_statistics
from kmeans_dask.analysis.scores import SumDistances
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.engine.points import Points, on_workers
from kmeans_dask.engine.row_results import Output, PerRow, WriteRows
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer, nearest_results
from kmeans_dask.events import Listener
from kmeans_dask.io.columns import Column, ColumnLookup
from kmeans_dask.io.exports import Export, exporter_for
from kmeans_dask.io.filesystems import Location, absolute
from kmeans_dask.io.formats import resolve
from kmeans_dask.io.grids import FeatureMaps
from kmeans_dask.io.opening import exported_columns
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import StoredSource
from kmeans_dask.io.zarr.writing import RESULTS, copy_coordinates, create_array, new_group
from kmeans_dask.model.assigners import Labels, OwnDistances
from kmeans_dask.model.model import Model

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
    with points as raw, label_writing(fitted, results, points, path) as writing:
        features = raw.through(*fitted.transforms)
        if raw.will_be_reused:  # A check for drift usually follows, and then needs no scan.
            plan_column_statistics(features)
            features.plan(SumDistances(fitted.assigner))
        return features.run(writing)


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


def export_labels(
    labels: Location,
    path: Location,
    *,
    data: Any = None,
    id_column: str | None = None,
    carry: Sequence[str] = (),
    partition_by_cluster: bool = False,
    escape_formulas: bool = True,
) -> None:
    """Write what `write_labels` wrote to a new .parquet, .csv, .tif or .nc file.

    A table has id, label, distance and any other results, in the input's order, and needs
    `write_labels(distances=True)`. Its ids are the array or column `id_column` of `data`, or the
    ids that the data brings. Otherwise they count rows. `carry` names further columns of `data`,
    which is a path, or points that were opened with those two settings. `partition_by_cluster`
    makes a folder, with one of the name label=N in it for each cluster. In CSV, text that a
    spreadsheet would run as a formula gets a leading `'`, unless `escape_formulas` is false.
    """
    ids, carried = _columns_of(data, ReadOptions(id_column=id_column, carry=tuple(carry)))
    listener = data.listener if isinstance(data, Points) else Listener()
    export = Export(
        absolute(path), on_workers, listener, ids, carried, partition_by_cluster, escape_formulas
    )
    exporter_for(export.path).write(labels, export)


def export_sample(labels: Location, path: Location, points: Points) -> None:
    """Write the rows that `assess` sampled, with their features as stored, to a new Parquet file.

    The labels need `distances` and `n_sampled`. It reads the points once more.
    """
    dataset, rows = points.dataset, points.source
    if not isinstance(rows, StoredSource) or len(rows.shape) > 1 or rows.is_sparse:
        raise SettingError(
            f"A sample is exported from stored, dense rows, and {rows.name} is not such. Use the "
            "labels' `sampled` instead."
        )
    # A category's code would mean nothing to a reader.
    carried = {column.name: column for column in dataset.carried} | dataset.categories
    columns = dataset.ids, tuple(carried.values())
    export = Export(absolute(path), on_workers, points.listener, *columns, sampled_from=rows)
    exporter_for(".parquet").write(labels, export)


def check_export(points: Points, path: Location | None) -> None:
    """Raise what an export of these points would, before they are fitted. Only the ending counts.

    A repeated id gets a warning. So does a missing one, if `path` is None and nothing is exported.
    """
    from kmeans_dask.io.exports.ids import check_ids

    dataset = points.dataset
    if path is not None:
        export = Export(absolute(path), on_workers, points.listener, dataset.ids, dataset.carried)
        exporter_for(export.path).check(points.source, export, points.listener)
    elif dataset.ids:
        check_ids(dataset.ids, on_workers, points.listener, are_needed=False)


def _columns_of(data: Any, options: ReadOptions) -> tuple[Column | None, tuple[Column, ...]]:
    if data is None:
        return exported_columns(ColumnLookup(str(data)), options)
    if not isinstance(data, Points):
        format_, listed = resolve(data)
        members = format_.members(listed, options)
        return exported_columns(members or ColumnLookup(str(data)), options)
    if options.id_column or options.carry:
        raise SettingError("`data` comes from open_points: give id_column and carry there.")
    return data.dataset.ids, data.dataset.carried
