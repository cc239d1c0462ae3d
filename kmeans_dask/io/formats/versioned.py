"""Delta Lake and Iceberg tables: Parquet files, with a log of the files in each version.

deltalake and pyiceberg list the files and rows of a version, and workers read those.
"""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from kmeans_dask.errors import DataError, EmptyInputError, KMeansDaskError
from kmeans_dask.io import filesystems, listing, manifest
from kmeans_dask.io.filesystems import FileVersion, absolute, call_with_retries, filesystem, is_url
from kmeans_dask.io.manifest import Manifest, ManifestEntry, Snapshot, TableColumn

#: The reader features of the Delta protocol that this module applies, or that change no rows.
_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "v2Checkpoint"),
    *("vacuumProtocolCheck", "variantType", "variantType-preview"),
}


def _read_delta(location: str, version: int | None) -> tuple[Snapshot, list[ManifestEntry]]:
    """Return a Delta table's schema and data files at a version. None is the current one."""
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
    deletions = _delta_deletions(table)
    # The oldest file comes first, so that an append keeps the numbers of earlier rows.
    listed = sorted(files.to_pylist(), key=lambda file: listing.natural_order(file["path"]))
    entries = []
    for file in sorted(listed, key=lambda file: file["modification_time"]):
        path, size = _decoded(file["path"]), FileVersion(file["size_bytes"])
        partition, deleted = file.get("partition") or {}, deletions.pop(path, b"")
        entries.append(ManifestEntry(path, size, partition, file["num_records"], deleted))
    if deletions:
        raise ValueError(f"no data file matches the deletion vector of {min(deletions)}")
    return Snapshot(table.version(), _delta_columns(table)), entries


def _decoded(uri: str) -> str:
    """Return the path for a URI in the Delta log. It is relative, except in a shallow clone."""
    path = unquote(uri)
    return absolute(path) if path.startswith("file:") else path


def _delta_deletions(table: Any) -> dict[str, bytes]:
    """Return the deleted rows of each file of a Delta table that has any, by the file's path.

    Each value holds the rows' positions in the file, as `pack_deletions` encodes them.
    """
    found = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, is_kept in zip(batch["filepath"], batch["selection_vector"], strict=True):
            path = _decoded(uri.as_py().removeprefix(table.table_uri.rstrip("/") + "/"))
            positions = np.flatnonzero(~is_kept.values.to_numpy(zero_copy_only=False))
            found[path] = manifest.pack_deletions(positions)
    return found


def _delta_columns(table: Any) -> tuple[TableColumn, ...]:
    """Return a Delta table's columns, each with its name and any field id in the data files.

    Those differ from the column's name in the table if the table uses Delta's column mapping.
    """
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


def _read_iceberg(location: str, version: int | None) -> tuple[Snapshot, list[ManifestEntry]]:
    """Return an Iceberg table's schema and data files at a snapshot. None is the current one."""
    manifest.import_extra("pyiceberg", "iceberg", location)
    table = (_table_at if listing.is_iceberg_metadata(location) else _newest_table)(location)
    # pyiceberg gives a snapshot id the schema with which that snapshot was written. A run pins
    # the current snapshot by its id, and must get the current schema again when it is repeated.
    is_current = version == table.metadata.current_snapshot_id
    scan = table.scan(snapshot_id=None if is_current else version)
    schema, snapshot = scan.projection(), scan.snapshot()
    if snapshot is None:  # Nothing was ever written to it.
        return Snapshot(0, ()), []
    columns = _iceberg_columns(schema, table.name_mapping())
    listed = (e for own in snapshot.manifests(table.io) for e in own.fetch_manifest_entry(table.io))
    added_in = {entry.data_file.file_path: entry.sequence_number or 0 for entry in listed}
    # The oldest file comes first, so that an append keeps the numbers of earlier rows.
    tasks = sorted(scan.plan_files(), key=lambda task: listing.natural_order(task.file.file_path))
    tasks.sort(key=lambda task: added_in[task.file.file_path])
    # The data files of one partition follow one another, and share their delete files.
    read = functools.lru_cache(16)(functools.partial(_read_delete_file, table.io))
    entries = []
    for task in tasks:
        if (file := task.file).file_format.name != "PARQUET":
            raise DataError(
                f"{location} stores its rows as {file.file_format.name}, and kmeans-dask reads "
                "only Parquet. Rewrite the table's data files as Parquet."
            )
        path = _located(file.file_path).removeprefix(f"{location}/")
        partition = _identity_values(table.specs()[file.spec_id], file.partition, columns)
        size, deleted = FileVersion(file.file_size_in_bytes), _iceberg_deletions(task, read)
        entries.append(ManifestEntry(path, size, partition, file.record_count, deleted))
    return Snapshot(snapshot.snapshot_id, columns), entries


def _located(uri: str) -> str:
    """Return the absolute path or URL for a URI in Iceberg's metadata. Spark writes s3a://."""
    return absolute(re.sub("^s3[an]://", "s3://", uri))


def _table_at(metadata_file: str) -> Any:
    """Return the pyiceberg table that a metadata file describes.

    The table reads its files through `filesystem`, so our credentials and time limits apply.
    """
    from pyiceberg.catalog.noop import NoopCatalog
    from pyiceberg.io.fsspec import FsspecFileIO, FsspecInputFile
    from pyiceberg.serializers import FromInputFile
    from pyiceberg.table import StaticTable

    class ReadOnlyFiles(FsspecFileIO):
        """pyiceberg's access to files, redirected to our file systems."""

        def new_input(self, location: str) -> FsspecInputFile:
            fs, path = filesystem(_located(location))
            return FsspecInputFile(path, fs)

    files = ReadOnlyFiles({})
    metadata = FromInputFile.table_metadata(files.new_input(metadata_file))
    return StaticTable(("input",), metadata, metadata_file, files, NoopCatalog("input"))


def _newest_table(location: str) -> Any:
    """Return the table in a folder, from the metadata file that has the highest number.

    No catalog is asked, so this raises if the folder suggests that another file may be current.
    """
    fs, path = filesystem(folder := f"{location}/metadata")
    by_number, written_at = defaultdict(list), {}
    for details in fs.ls(path, detail=True):
        if found := listing.ICEBERG_METADATA.fullmatch(name := details["name"].rpartition("/")[2]):
            by_number[int(found[1] or 0)].append(file := f"{folder}/{name}")
            written_at[file] = FileVersion.of(details).seconds
    newest, *rivals = by_number[max(by_number)]
    table = _table_at(newest)
    # A commit that lost a race leaves a number twice. A table that was dropped and made again in
    # the same folder starts its numbers over, so it may have the lowest or repeated numbers, and
    # it has the file that was written last. Such a table has another UUID.
    repeated = min((n for n, files in by_number.items() if len(files) > 1), default=-1)
    suspects = {*by_number[min(by_number)], *by_number.get(repeated, ())}
    suspects.add(max(written_at, key=written_at.__getitem__))
    uuids = (_table_at(file).metadata.table_uuid for file in suspects - {newest})
    if rivals or any(uuid != table.metadata.table_uuid for uuid in uuids):
        raise DataError(
            f"{folder} also holds metadata files from a failed commit or from an earlier table, "
            "so only the catalog knows which file is current. Give the table's "
            "`metadata_location` as the path."
        )
    return table


def _iceberg_columns(schema: Any, name_mapping: Any) -> tuple[TableColumn, ...]:
    """Return the columns of an Iceberg schema, with what identifies each in the data files.

    `name_mapping` is Iceberg's list of column names by field id, or None. It is needed for data
    files that store no field ids.
    """
    from pyiceberg.io.pyarrow import schema_to_pyarrow

    names = {field.field_id: tuple(field.names) for field in name_mapping or ()}
    types = schema_to_pyarrow(schema, include_field_ids=False).types
    return tuple(
        TableColumn(f.name, kind, f.field_id, names.get(f.field_id, ()), f.initial_default)
        for f, kind in zip(schema.fields, types, strict=True)
    )


def _identity_values(spec: Any, values: Any, columns: tuple[TableColumn, ...]) -> dict[str, Any]:
    """Return the value of each column that partitions an Iceberg data file, by column name.

    `spec` is the file's partition spec, and `values` has one value for each of its fields. Fields
    with a transform, such as `day` or `bucket`, are left out.
    """
    names = {column.field_id: column.name for column in columns}
    ids = {i: f.source_id for i, f in enumerate(spec.fields) if str(f.transform) == "identity"}
    return {names[field_id]: values[i] for i, field_id in ids.items() if field_id in names}


def _iceberg_deletions(task: Any, read: Callable[[Any], dict[str, Any]]) -> bytes:
    """Return the deleted rows of a scan task's data file, as `pack_deletions` encodes them.

    `read` gives the content of a delete file. Only deletes by position occur here, because
    pyiceberg refuses equality deletes.
    """
    path = task.file.file_path
    positions = [np.asarray(rows[path]) for rows in map(read, task.delete_files) if path in rows]
    return manifest.pack_deletions(np.concatenate(positions)) if positions else b""


def _read_delete_file(files: Any, delete_file: Any) -> dict[str, Any]:
    """Return the positions of the rows that one delete file removes, by the data file's path.

    `files` is pyiceberg's `FileIO`, through which the Iceberg delete file is read.
    """
    import pyarrow.dataset as ds

    with files.new_input(delete_file.file_path).open() as stream:
        content = stream.read()
    if delete_file.file_format.name == "PUFFIN":
        from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
        from pyiceberg.table.puffin import PuffinFile

        vectors = deletion_vectors_from_puffin_file(PuffinFile(content))
        return {vector.referenced_data_file: vector.to_vector() for vector in vectors}
    # As a dictionary, a long path is held once instead of once for each deleted row.
    parquet = ds.ParquetFileFormat(dictionary_columns=["file_path"])
    reader = ds.OrcFileFormat() if delete_file.file_format.name == "ORC" else parquet
    rows = reader.make_fragment(pa.py_buffer(content)).to_table(columns=["file_path", "pos"])
    paths = rows["file_path"].unique().to_pylist()
    return {path: rows.filter(ds.field("file_path") == path)["pos"] for path in paths}


def snapshot_manifest(format: str, location: str, version: int | None) -> Manifest:
    """Return the manifest of a "delta" or "iceberg" table at a version. None is the current one."""
    is_metadata_file = format == "iceberg" and listing.is_iceberg_metadata(location)
    if not is_metadata_file and listing.table_format_at(location) != format:
        raise DataError(
            f"{location} is not the top folder of a table in the format {format}. Check the path "
            "and `format`."
        )
    read = functools.partial(_read_delta if format == "delta" else _read_iceberg, location, version)
    try:
        seconds = filesystems.TREE_WAITS * filesystems.configured_timeout()
        snapshot, files = call_with_retries(read, location, seconds) if is_url(location) else read()
    except (KMeansDaskError, MemoryError):
        raise
    except Exception as error:  # deltalake and pyiceberg share no base class of errors.
        which = "the current version" if version is None else f"version {version}"
        reason = str(error).strip().rstrip(".")
        raise DataError(
            f"Cannot read {which} of the {format} table {location}: {reason}. Check the "
            "table and `version`, or export the table as plain Parquet."
        ) from error
    if not files:
        raise EmptyInputError(f"{location} has no rows.")
    return Manifest(location, format, location, tuple(files), snapshot=snapshot)
