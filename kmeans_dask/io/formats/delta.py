"""Delta Lake tables. deltalake lists the files and rows of a version, and workers read those."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from kmeans_dask.errors import DataError
from kmeans_dask.io import manifest
from kmeans_dask.io.filesystems import FileVersion, absolute, filesystem, is_url
from kmeans_dask.io.formats.tables import VERSIONED_PARQUET
from kmeans_dask.io.listing import natural_order
from kmeans_dask.io.manifest import ManifestEntry, Snapshot, TableColumn

#: The reader features of the Delta protocol that this module applies, or that change no rows.
_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "v2Checkpoint"),
    *("vacuumProtocolCheck", "variantType", "variantType-preview"),
}


def _read_snapshot(location: str, version: int | None) -> tuple[Snapshot, list[ManifestEntry]]:
    """Return a Delta table's schema and data files at a version. None is the current one."""
    import pyarrow as pa

    deltalake = manifest.import_extra("deltalake", "delta", location)
    uri = location if is_url(location) else Path(location).as_uri()
    table = deltalake.DeltaTable(uri, version, _storage_options(location))
    if unknown := set(table.protocol().reader_features or ()) - _READER_FEATURES:
        raise DataError(
            f"{location} uses the Delta features {sorted(unknown)}, which kmeans-dask cannot "
            "apply. Export the table as plain Parquet."
        )
    wanted = ["path", "size_bytes", "modification_time", "num_records", "partition"]
    actions = pa.table(table.get_add_actions())
    files = actions.select([name for name in wanted if name in actions.column_names])
    deletions = _deletions(table)

    def order(file: dict[str, Any]) -> Any:
        """Sort the oldest file first, so that an append keeps the numbers of earlier rows."""
        return file["modification_time"], natural_order(file["path"])

    entries = []
    for file in sorted(files.to_pylist(), key=order):
        path, size = _decoded(file["path"]), FileVersion(file["size_bytes"])
        partition, deleted = file.get("partition") or {}, deletions.pop(path, b"")
        entries.append(ManifestEntry(path, size, partition, file["num_records"], deleted))
    if deletions:
        raise ValueError(f"no data file matches the deletion vector of {min(deletions)}")
    return Snapshot(table.version(), _columns(table)), entries


def _decoded(uri: str) -> str:
    """Return the path for a URI in the Delta log. It is relative, except in a shallow clone."""
    path = unquote(uri)
    return absolute(path) if path.startswith("file:") else path


def _deletions(table: Any) -> dict[str, bytes]:
    """Return the deleted rows of each file of a Delta table that has any, by the file's path.

    Each value holds the rows' positions in the file, as `pack_deletions` encodes them.
    """
    import pyarrow as pa

    found = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, is_kept in zip(batch["filepath"], batch["selection_vector"], strict=True):
            path = _decoded(uri.as_py().removeprefix(table.table_uri.rstrip("/") + "/"))
            positions = np.flatnonzero(~is_kept.values.to_numpy(zero_copy_only=False))
            found[path] = manifest.pack_deletions(positions)
    return found


def _columns(table: Any) -> tuple[TableColumn, ...]:
    """Return a Delta table's columns, each with its name and any field id in the data files.

    Those differ from the column's name in the table if the table uses Delta's column mapping.
    """
    import pyarrow as pa

    mode = table.metadata().configuration.get("delta.columnMapping.mode", "none")
    types = pa.schema(table.schema().to_arrow()).types
    columns = []
    for field, kind in zip(json.loads(table.schema().to_json())["fields"], types, strict=True):
        name, mapping = field["name"], field["metadata"]
        field_id = mapping["delta.columnMapping.id"] if mode == "id" else None
        stored = name if mode == "none" else mapping["delta.columnMapping.physicalName"]
        columns.append(TableColumn(name, kind, field_id, (stored,)))
    return tuple(columns)


def _storage_options(location: str) -> dict[str, str]:
    """Return options that give deltalake's own S3 client the endpoint and credentials of s3fs."""
    if not location.startswith(("s3://", "s3a://")):
        return {}
    s3fs = filesystem(location)[0].inner
    endpoint, region = s3fs.s3.meta.endpoint_url, s3fs.s3.meta.region_name
    options = {
        "aws_endpoint_url": None if endpoint.endswith(".amazonaws.com") else endpoint,
        "aws_allow_http": endpoint.startswith("http://") and "true",
        "aws_region": None if region == "aws-global" else region,
        "aws_access_key_id": s3fs.key,
        "aws_secret_access_key": s3fs.secret,
        "aws_session_token": s3fs.token,
        "aws_skip_signature": s3fs.anon and "true",
    }
    return {key: value for key, value in options.items() if value}


#: No ending marks a Delta table. `manifest_of` recognises its folder by `_delta_log`.
DELTA = replace(
    VERSIONED_PARQUET, name="delta", recognises=lambda data: False, read_snapshot=_read_snapshot
)
