"""`ingest`: tables to Zarr, on Dask's current scheduler."""

import os
from collections.abc import Sequence
from typing import Any

from kmeans_dask.data.formats import format_of, manifest_of
from kmeans_dask.data.formats.parquet import ParquetFormat
from kmeans_dask.data.manifest import Manifest
from kmeans_dask.data.request import Request
from kmeans_dask.data.writers.ingest import Ingested, write_store
from kmeans_dask.errors import SettingError
from kmeans_dask.events import Listener
from kmeans_dask.locations import Location, absolute, filesystem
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
    version: int | None = None,
    **dialect: Any,
) -> Ingested:
    """Write CSV, Parquet, Delta or Iceberg tables as one Zarr group, with rows in their order.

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
    manifests = [_manifest_of_table(pattern, format, version) for pattern in patterns]
    if all(manifest.format != "csv" for manifest in manifests):
        ParquetFormat.warn_of_dialect(request)
    return write_store(manifests, absolute(path), request, limit)


def _manifest_of_table(pattern: Location, format: str | None, version: int | None) -> Manifest:
    """A single file whose ending does not name a table format is taken to be text."""
    fs, path = filesystem(pattern)
    if not format_of(pattern, format, may_list=False).is_table and fs.isfile(path):
        format = format or "csv"
    manifest = manifest_of(pattern, format, version)
    if not format_of(manifest).is_table:
        raise SettingError(f"ingest converts tables, and {pattern} is {manifest.format}.")
    return manifest
