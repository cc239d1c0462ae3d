"""Labels as a table, a GeoTIFF or a NetCDF file. Workers write them."""

from collections.abc import Sequence
from typing import Any

from kmeans_dask.data.formats import resolve
from kmeans_dask.data.members import Column, Members
from kmeans_dask.data.opening import exported_columns
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import StoredSource
from kmeans_dask.data.writers.exports import exporter_for
from kmeans_dask.data.writers.exports.base import Export
from kmeans_dask.errors import SettingError
from kmeans_dask.events import Listener
from kmeans_dask.locations import Location, absolute
from kmeans_dask.runtime.points import Points
from kmeans_dask.runtime.spreading import on_workers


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
    ids, carried = _columns_of(data, Request(id_column=id_column, carry=tuple(carry)))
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
    from kmeans_dask.data.writers.exports.ids import check_ids

    dataset = points.dataset
    if path is not None:
        export = Export(absolute(path), on_workers, points.listener, dataset.ids, dataset.carried)
        exporter_for(export.path).check(points.source, export, points.listener)
    elif dataset.ids:
        check_ids(dataset.ids, on_workers, points.listener, are_needed=False)


def _columns_of(data: Any, request: Request) -> tuple[Column | None, tuple[Column, ...]]:
    if data is None:
        return exported_columns(Members(str(data)), request)
    if not isinstance(data, Points):
        format_, listed = resolve(data)
        members = format_.members(listed, request)
        return exported_columns(members or Members(str(data)), request)
    if request.id_column or request.carry:
        raise SettingError("`data` comes from open_points: give id_column and carry there.")
    return data.dataset.ids, data.dataset.carried
