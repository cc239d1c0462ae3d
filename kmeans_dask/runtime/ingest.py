"""`ingest`: tables to Zarr, on Dask's current scheduler."""

import os
from collections.abc import Sequence
from typing import Any

from kmeans_dask.data.formats import format_of
from kmeans_dask.data.formats.parquet import ParquetFormat
from kmeans_dask.data.formats.text import TextFormat
from kmeans_dask.data.listing import Snapshot
from kmeans_dask.data.request import Request
from kmeans_dask.data.writers.ingest import Ingested, write_store
from kmeans_dask.errors import SettingError
from kmeans_dask.events import Listener
from kmeans_dask.locations import Location, absolute
from kmeans_dask.runtime.spreading import on_workers


def ingest(
    tables: Location | Sequence[Location],
    path: Location,
    *,
    columns: Sequence[str] | None = None,
    id_column: str | None = None,
    weights: str | None = None,
    reference: str | None = None,
    limit: int | None = None,
    listener: Listener | None = None,
    format: str | None = None,
    null_values: Sequence[str] | None = None,
    **dialect: Any,
) -> Ingested:
    """Write CSV or Parquet files, or globs of them, as one Zarr group, with rows in their order.

    The settings are those of a job's `input`. `limit` stops after so many rows.
    """
    patterns = [tables] if isinstance(tables, str | os.PathLike) else list(tables)
    if not patterns or (limit is not None and limit < 1):
        raise SettingError("There is nothing to convert. Give a table, and a limit of 1 or more.")
    special = {"weights": weights, "reference": reference}
    request = Request.of(
        columns,
        id_column=id_column,
        named={role: name for role, name in special.items() if name is not None},
        null_values=null_values,
        listener=listener,
        spread=map if limit else on_workers,
        **dialect,
    )
    parquet: set[str] = set()

    def list_files() -> list[str]:
        files = []
        for pattern in patterns:
            kind = format_of(pattern, format)
            own = (kind if kind.is_table else TextFormat()).files(pattern)
            files += own
            if isinstance(kind, ParquetFormat):
                parquet.update(own)
        return files

    snapshot = Snapshot.take(absolute(patterns[0]), list_files)
    if parquet.issuperset(snapshot.files):
        ParquetFormat.warn_of_dialect(request)
    return write_store(snapshot, parquet.__contains__, absolute(path), request, limit)
