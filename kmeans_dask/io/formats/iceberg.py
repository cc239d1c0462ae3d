"""Iceberg tables. pyiceberg says which files and rows a snapshot has, and workers read those."""

import functools
import re
from collections import defaultdict
from typing import Any

import numpy as np

from kmeans_dask.errors import DataError
from kmeans_dask.io.filesystems import FileVersion, absolute, filesystem
from kmeans_dask.io.formats.base import is_location
from kmeans_dask.io.formats.tables import SnapshotFormat
from kmeans_dask.io.listing import ICEBERG_METADATA, names_in, natural_order
from kmeans_dask.io.manifest import ManifestEntry, Snapshot, TableColumn, library, pack_deletions


class IcebergFormat(SnapshotFormat):
    """The path is the table's folder, or the metadata file that its catalog names."""

    name = "iceberg"

    def recognises(self, data: Any) -> bool:
        return is_location(data) and bool(ICEBERG_METADATA.fullmatch(str(data)))

    def read_snapshot(
        self, location: str, version: int | None
    ) -> tuple[Snapshot, list[ManifestEntry]]:
        library("pyiceberg", "iceberg", location)
        table = _table_at(location) if self.recognises(location) else _newest_table(location)
        scan = table.scan(snapshot_id=version)
        schema, snapshot = scan.projection(), scan.snapshot()
        if snapshot is None:  # Nothing was ever written to it.
            return Snapshot(0, ()), []
        columns = _columns(schema, table.name_mapping())
        added_in = {
            entry.data_file.file_path: entry.sequence_number or 0
            for manifest in snapshot.manifests(table.io)
            for entry in manifest.fetch_manifest_entry(table.io)
        }

        def order(task: Any) -> Any:
            """Oldest first, so that an append leaves the earlier rows in their places."""
            return added_in[task.file.file_path], natural_order(task.file.file_path)

        tasks = sorted(scan.plan_files(), key=order)
        deletions = _deletions(table.io, tasks)
        entries = []
        for file in (task.file for task in tasks):
            if file.file_format.name != "PARQUET":
                raise DataError(
                    f"{location} stores its rows as {file.file_format.name}, and kmeans-dask reads "
                    "only Parquet. Rewrite the table's data files as Parquet."
                )
            path = _located(file.file_path).removeprefix(f"{location}/")
            partition = _identity_values(table.specs()[file.spec_id], file.partition, columns)
            size, deleted = FileVersion(file.file_size_in_bytes), deletions.get(file.file_path, b"")
            entries.append(ManifestEntry(path, size, partition, file.record_count, deleted))
        return Snapshot(snapshot.snapshot_id, columns), entries


def _located(uri: str) -> str:
    """Spark writes s3a:// where others write s3://."""
    return absolute(re.sub("^s3[an]://", "s3://", uri))


def _table_at(metadata_file: str) -> Any:
    """The table is read through our own file systems, with their credentials and time limits."""
    from pyiceberg.catalog.noop import NoopCatalog
    from pyiceberg.io.fsspec import FsspecFileIO, FsspecInputFile
    from pyiceberg.serializers import FromInputFile
    from pyiceberg.table import StaticTable

    class ReadOnlyFiles(FsspecFileIO):
        def new_input(self, location: str) -> FsspecInputFile:
            fs, path = filesystem(_located(location))
            return FsspecInputFile(path, fs)

    files = ReadOnlyFiles({})
    metadata = FromInputFile.table_metadata(files.new_input(metadata_file))
    return StaticTable(("input",), metadata, metadata_file, files, NoopCatalog("input"))


def _newest_table(location: str) -> Any:
    """Without a catalog to ask, the current metadata file is the one with the highest number."""
    fs, path = filesystem(folder := f"{location}/metadata")
    names, by_number = names_in(fs, path), defaultdict(list)
    for name in sorted(names):
        if found := ICEBERG_METADATA.fullmatch(name):
            by_number[int(found[1] or 0)].append(f"{folder}/{name}")
    newest, *rivals = by_number[max(by_number)]
    table = _table_at(newest)
    # A commit that lost a race leaves a number twice. So does a table that was dropped and made
    # again in the same folder, whose numbers start over and may now be the lower ones.
    repeated = min((n for n, files in by_number.items() if len(files) > 1), default=-1)
    others = (_table_at(file).metadata.table_uuid for file in by_number.get(repeated, ()))
    if rivals or any(uuid != table.metadata.table_uuid for uuid in others):
        raise DataError(
            f"{folder} holds metadata files with the same number, from a failed commit or from "
            "an earlier table, so only the catalog knows which one is current. Give the table's "
            "`metadata_location` as the path."
        )
    return table


def _columns(schema: Any, name_mapping: Any) -> tuple[TableColumn, ...]:
    """The name mapping serves files that were written without Iceberg's field ids."""
    from pyiceberg.io.pyarrow import schema_to_pyarrow

    names = {field.field_id: tuple(field.names) for field in name_mapping or ()}
    types = schema_to_pyarrow(schema, include_field_ids=False).types
    return tuple(
        TableColumn(f.name, kind, f.field_id, names.get(f.field_id, ()), f.initial_default)
        for f, kind in zip(schema.fields, types, strict=True)
    )


def _identity_values(spec: Any, values: Any, columns: tuple[TableColumn, ...]) -> dict[str, Any]:
    """A file's values of the columns by which it is partitioned without a transform."""
    names = {column.field_id: column.name for column in columns}
    return {
        names[field.source_id]: values[place]
        for place, field in enumerate(spec.fields)
        if str(field.transform) == "identity" and field.source_id in names
    }


def _deletions(files: Any, tasks: list[Any]) -> dict[str, bytes]:
    """The rows that position delete files remove, by data file. Planning refuses other deletes."""
    from pyiceberg.io.pyarrow import _read_deletes

    # The data files of one partition follow one another, and share their delete files.
    read = functools.lru_cache(16)(functools.partial(_read_deletes, files))
    found = {}
    for task in tasks:
        path = task.file.file_path
        positions = [np.asarray(read(own)[path]) for own in task.delete_files if path in read(own)]
        if positions:
            found[path] = pack_deletions(np.concatenate(positions))
    return found
