"""Writing labels as a Zarr group, and exporting that as a table, a GeoTIFF or a NetCDF file."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kmeans_dask.analysis import drift, scores
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.engine.points import Points, on_workers
from kmeans_dask.engine.row_results import PerRow, RowOutput, WriteRows
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators.base import model_of
from kmeans_dask.estimators.clusterer import Clusterer, nearest_results
from kmeans_dask.estimators.opening import open_like_fit
from kmeans_dask.events import Listener
from kmeans_dask.io import formats, grids, source
from kmeans_dask.io.columns import ColumnLookup
from kmeans_dask.io.exports import Export, exporter_for
from kmeans_dask.io.filesystems import Location, absolute
from kmeans_dask.io.opening import exported_columns
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.zarr.writing import RESULTS, copy_coordinates, create_array, new_group
from kmeans_dask.model.assigners import Labels, OwnDistances
from kmeans_dask.model.model import Model

#: The mark of a Zarr group of labels, by which a later write knows that it may replace the group.
LABELS = "labels"
#: Zarr takes a millisecond for each chunk, which is little beside labelling this many rows.
_TABLE_CHUNK_ROWS = 2**18


def write_labels(
    model: Clusterer, X: Any, path: Location, *, distances: bool = False, n_nearest: int = 1
) -> Array | None:
    """Write each row's label to a Zarr group that xarray opens. Workers write their own blocks.

    Parameters
    ----------
    model : estimator
        A fitted clustering estimator.
    X : array-like, path or Points
        The rows. The array `labels` gets their shape, and a raster's coordinates.
    path : path
        Where to write. Only a group that this function wrote is ever replaced.
    distances : bool, default=False
        Whether to add `distance`, which is each row's distance to its centre.
    n_nearest : int, default=1
        Above 1, add `nearest` and `nearest_distance`, as from `model.nearest`.

    Returns
    -------
    ndarray or None
        For a raster, a small overview of the labels.

    Examples
    --------
    >>> import zarr
    >>> from kmeans_dask import KMeans, write_labels
    >>> write_labels(KMeans.from_centers([[0.0], [10.0]]), [[1.0], [9.0]], "labels.zarr")
    >>> zarr.open_group("labels.zarr")["labels"][:].tolist()
    [0, 1]
    """
    fitted, raw = model_of(model), open_like_fit(model, X)
    results = label_results(fitted, distances, n_nearest)
    with raw, label_writing(fitted, results, raw, path) as writing:
        features = raw.through(*fitted.transforms)
        if raw.will_be_reused:  # A check for drift usually follows, and then needs no scan.
            drift.plan_column_statistics(features)
            features.plan(scores.SumDistances(fitted.assigner))
        return features.run(writing)


def label_results(model: Model, distances: bool, n_nearest: int) -> dict[str, PerRow]:
    """Return what is to be written for each row, by the name of its array.

    There is always `labels`. `distances` adds `distance`, and an `n_nearest` above 1 adds `nearest`
    and `nearest_distance`.
    """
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
    """Create a Zarr group with one array per result, and yield the reduction that fills it.

    The caller must run that reduction. The group is published at `path` when the `with` block ends.
    """
    if points.source.cube is not None:
        raise SettingError("X has coordinates, which `predict(X)` keeps. Store that with xarray.")
    if any(len({*side[:-1], max(side)}) > 1 for side in points.block_sizes):
        raise SettingError("X has chunks of unequal size. Rechunk it, or store `predict(X)`.")
    chunks = tuple(side[0] for side in points.block_sizes)
    if points.source.reads_in_order:  # Its blocks are not stored ones, so none has to be matched.
        width = max(math.prod(result.shape) for result in results.values())
        n_blocks = min(_TABLE_CHUNK_ROWS // width // chunks[0], len(points.block_sizes[0]))
        chunks = (chunks[0] * max(1, n_blocks),)
    axes = range(len(points.shape))
    dims = points.source.dims or tuple(f"dim_{axis}" if len(axes) > 1 else "row" for axis in axes)
    with new_group(path, LABELS, consolidate=True) as group:
        attributes = copy_coordinates(points.source.coordinates(), dims, group, set(results))
        if maps := points.source.maps:
            _write_centres(model, maps, group)
        if extras := [name for name in results if name not in ("labels", "distance")]:
            group.attrs[RESULTS] = " ".join(extras)
        outputs = []
        for name, result in results.items():
            shape, own_chunks = (*points.shape, *result.shape), (*chunks, *result.shape)
            options = {"fill_value": result.fill_value, "attributes": attributes}
            options["dimension_names"] = (*dims, "nearest_rank") if result.shape else dims
            target = create_array(group, name, shape, result.dtype, own_chunks, **options)
            outputs.append(RowOutput(result, target))
        yield WriteRows(tuple(outputs))


def _write_centres(model: Model, maps: grids.FeatureMaps, group: Any) -> None:
    """Write the centres to the Zarr group as `centres`, each reshaped to a spatial grid.

    This is for an input in which each row is a whole map, and each feature is one of its cells.
    """
    attributes = copy_coordinates(maps.coordinates, maps.dims, group, {"centres"})
    shape, dims = (model.n_clusters, *maps.shape), ("cluster", *maps.dims)
    options = {"fill_value": np.nan, "dimension_names": dims, "attributes": attributes}
    centres = create_array(group, "centres", shape, np.float64, (1, *maps.shape), **options)
    for cluster, centre in enumerate(model.prototypes):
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
    """Export what `write_labels` wrote as a table, a GeoTIFF or a NetCDF file.

    A table has the columns id, label and distance, and any other results, in the input's order.

    Parameters
    ----------
    labels : path
        The group of labels. For a table, it must have been written with `distances=True`.
    path : path
        The new file, ending in .parquet, .csv, .tif or .nc. It must not exist yet.
    data : path, Points or None, default=None
        The input, from which ids and carried columns are read. Without ids, rows count from 0.
    id_column : str or None, default=None
        The column or array of `data` that holds the ids. For `Points`, give it to `open_points`.
    carry : sequence of str, default=()
        Further columns of `data` to copy. For `Points`, give them to `open_points`.
    partition_by_cluster : bool, default=False
        Whether to write a folder with one subfolder, label=N, for each cluster.
    escape_formulas : bool, default=True
        Whether text that a spreadsheet would run as a formula gets a leading `'` in CSV.

    Examples
    --------
    >>> import pandas as pd
    >>> from kmeans_dask import KMeans, export_labels, write_labels
    >>> model = KMeans.from_centers([[0.0], [10.0]])
    >>> write_labels(model, [[1.0], [9.0]], "labels.zarr", distances=True)
    >>> export_labels("labels.zarr", "labels.parquet")
    >>> pd.read_parquet("labels.parquet")["label"].tolist()
    [0, 1]
    """
    options = ReadOptions(id_column=id_column, carry=tuple(carry))
    if isinstance(data, Points):
        if options.id_column or options.carry:
            raise SettingError("`data` comes from open_points: give id_column and carry there.")
        listener, columns = data.listener, (data.dataset.ids, data.dataset.carried)
    else:
        lookup = None
        if data is not None:
            format_, listed = formats.resolve(data)
            lookup = format_.columns(listed, options)
        listener, columns = Listener(), exported_columns(lookup or ColumnLookup(str(data)), options)
    layout = partition_by_cluster, escape_formulas
    export = Export(absolute(path), on_workers, listener, *columns, *layout)
    exporter_for(export.path).write(labels, export)


def export_sample(labels: Location, path: Location, points: Points) -> None:
    """Write the rows that `assess` sampled, with their features as stored, to a Parquet file.

    Parameters
    ----------
    labels : path
        A group that `assess` wrote with `distances=True` and `n_sampled`.
    path : path
        The new file. It must not exist yet.
    points : Points
        The stored, dense input of those labels. It is scanned once more.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from kmeans_dask import KMeans, assess, export_sample, open_points
    >>> np.save("rows.npy", [[0.0], [1.0], [9.0], [10.0]])
    >>> points = open_points("rows.npy")
    >>> found = assess(KMeans(2).fit(points), points, "labels.zarr", distances=True, n_sampled=2)
    >>> export_sample("labels.zarr", "sample.parquet", points)
    >>> len(pd.read_parquet("sample.parquet"))
    2
    """
    dataset, rows = points.dataset, points.source
    rows.require_dense("export_sample")
    if not isinstance(rows, source.StoredSource) or len(rows.shape) > 1:
        raise SettingError(
            f"export_sample needs a stored table or matrix, but {rows.name} is in memory or is a "
            "grid. Select the rows with the array `sampled` of the labels instead."
        )
    # Categories are exported as their text, since their codes would mean nothing to a reader.
    carried = {column.name: column for column in dataset.carried} | dataset.categories
    columns = dataset.ids, tuple(carried.values())
    export = Export(absolute(path), on_workers, points.listener, *columns, sampled_from=rows)
    exporter_for(".parquet").write(labels, export)


def check_export(points: Points, path: Location | None) -> None:
    """Raise now the errors that exporting the labels of these points would raise after a fit.

    A repeated id gets a warning. So does a missing id, if nothing is to be exported.

    Parameters
    ----------
    points : Points
        The input.
    path : path or None
        The export, of which only the ending counts. With None, only the ids are checked.

    Examples
    --------
    >>> from kmeans_dask import check_export, open_points
    >>> check_export(open_points([[0.0], [1.0]]), "labels.csv")
    """
    from kmeans_dask.io.exports.ids import check_ids

    dataset = points.dataset
    if path is not None:
        export = Export(absolute(path), on_workers, points.listener, dataset.ids, dataset.carried)
        exporter_for(export.path).check(points.source, export, points.listener)
    elif dataset.ids:
        check_ids(dataset.ids, on_workers, points.listener, are_needed=False)
