"""What a shard keeps for each row: its results, and its id and carried columns for the export.

They are Parquet, of which a hundred small files open ten times as fast as so many Zarr arrays.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from kmeans_dask.analysis.incremental import shards
from kmeans_dask.analysis.incremental.shards import Layout
from kmeans_dask.data.dataset import Dataset
from kmeans_dask.data.manifest import Manifest
from kmeans_dask.data.members import Column, cell_blocks
from kmeans_dask.data.spreading import slices, wherever_possible
from kmeans_dask.data.stores.nodes import open_node
from kmeans_dask.locations.writing import new_file
from kmeans_dask.runtime.spreading import on_workers

#: The most rows that are copied at once.
_COLUMN_ROWS = 2**17
#: Chunks of labels that a task writes, which Zarr encodes side by side.
_TASK_CHUNKS = 4


def exported(dataset: Dataset) -> list[Column]:
    return list(filter(None, (dataset.ids, *dataset.carried)))


def layout_of(dataset: Dataset, chose_columns: bool) -> Layout:
    rows = dataset.rows
    return Layout(
        rows.dtype.str,
        list(rows.feature_names) if rows.feature_names else None,
        chose_columns,
        rows.masked,
        list(dataset.sources),
        dataset.ids.name if dataset.ids else None,
        [column.name for column in dataset.carried],
        [column.former_type for column in exported(dataset)],
    )


def copy_columns(columns: list[Column], n_rows: int, target: str) -> None:
    names = [column.name for column in columns]
    blocks = cell_blocks(columns, slice(0, n_rows), _COLUMN_ROWS)
    _write((dict(zip(names, cells, strict=True)) for _, cells in blocks), target)


def copy_results(labels: str, n_rows: int, target: str) -> None:
    """From the group that `label_writing` has filled."""
    arrays = dict(open_node(labels).arrays())
    blocks = slices(slice(0, n_rows), _COLUMN_ROWS)
    _write(({name: _cells(a, rows) for name, a in arrays.items()} for rows in blocks), target)


def _cells(array: Any, rows: slice) -> Any:
    import pyarrow as pa

    values = array[rows]
    if values.ndim == 1:
        return pa.array(values)
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def join_results(folders: list[str], targets: dict[str, Any]) -> None:
    """Fill the whole input's arrays from the shards, on the workers."""
    files = _cached_table("the cache", folders, shards.RESULTS)
    columns, [side] = list(map(files.column, targets)), targets["labels"].chunks
    tasks = slices(slice(0, files.n_rows), _TASK_CHUNKS * side)
    list(wherever_possible(on_workers, functools.partial(_fill, columns, targets), tasks))


def _cached_table(name: str, folders: list[str], file: str) -> Any:
    from kmeans_dask.data.tables.parquet_files import ParquetFiles

    return ParquetFiles(Manifest.of_paths(name, "parquet", [f"{own}/{file}" for own in folders]))


def _fill(columns: list[Column], targets: dict[str, Any], rows: slice) -> None:
    for column in columns:
        target, cells = targets[column.name], column.reader()(rows)
        values = cells.flatten() if target.ndim > 1 else cells
        target[rows] = values.to_numpy().reshape(-1, *target.shape[1:])


def _write(columns: Iterator[dict[str, Any]], target: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    blocks = map(pa.table, columns)
    first = next(blocks)
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with (
        new_file(target, sync=False) as path,
        pq.ParquetWriter(path, first.schema, **options) as writer,
    ):
        for block in itertools.chain([first], blocks):
            writer.write_table(block)


def kept_columns(name: str, folders: list[str], layout: Layout) -> list[Column]:
    if not layout.former_types:
        return []
    files = _cached_table(name, folders, shards.COLUMNS)
    names = layout.carried if layout.id_name is None else [layout.id_name, *layout.carried]
    columns = [files.column(own) for own in names]
    for column, former_type in zip(columns, layout.former_types, strict=True):
        column.former_type = former_type
    return columns
