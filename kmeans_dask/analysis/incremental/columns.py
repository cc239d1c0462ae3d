"""The ids and the carried columns of each file, which a shard keeps for the export."""

import itertools

from kmeans_dask.analysis.incremental import shards
from kmeans_dask.analysis.incremental.shards import Layout
from kmeans_dask.data.dataset import Dataset
from kmeans_dask.data.members import Column
from kmeans_dask.data.spreading import slices
from kmeans_dask.data.stored_files import new_file

#: Rows of ids or of carried text that are copied at once.
_COLUMN_ROWS = 2**16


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
    import pyarrow as pa
    import pyarrow.parquet as pq

    readers = {column.name: column.reader() for column in columns}
    blocks = (
        pa.table({name: read(rows) for name, read in readers.items()})
        for rows in slices(slice(0, n_rows), _COLUMN_ROWS)
    )
    first = next(blocks)
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with new_file(target) as path, pq.ParquetWriter(path, first.schema, **options) as writer:
        for block in itertools.chain([first], blocks):
            writer.write_table(block)


def kept_columns(name: str, folders: list[str], layout: Layout) -> list[Column]:
    if not layout.former_types:
        return []
    from kmeans_dask.data.tables.parquet_files import ParquetFiles

    files = ParquetFiles(name, [f"{folder}/{shards.COLUMNS}" for folder in folders])
    names = layout.carried if layout.id_name is None else [layout.id_name, *layout.carried]
    columns = [files.column(own) for own in names]
    for column, former_type in zip(columns, layout.former_types, strict=True):
        column.former_type = former_type
    return columns
