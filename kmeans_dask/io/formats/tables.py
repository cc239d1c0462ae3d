"""CSV and other text tables. They are converted once, and the copy is read in their place.

Parquet files, alone or as the snapshot of a table format. Workers read them in place.
"""

import functools
from abc import abstractmethod
from typing import Any

from kmeans_dask import defaults
from kmeans_dask.errors import DataError, EmptyInputError, KMeansDaskError
from kmeans_dask.io.filesystems import TREE_WAITS, configured_timeout, in_time, is_url
from kmeans_dask.io.formats.base import FileFormat, Opened
from kmeans_dask.io.listing import table_format_at
from kmeans_dask.io.manifest import Manifest, ManifestEntry, Snapshot
from kmeans_dask.io.options import ReadOptions


class TextFormat(FileFormat):
    name = "csv"
    endings = r"(csv|tsv|txt)(\.gz|\.zst|\.bz2)?"
    is_table = has_shards = True
    settings = frozenset({"id_column", "nodata", "null_values", *defaults.DIALECT})

    def open(self, data: Manifest, options: ReadOptions) -> Opened:
        from kmeans_dask.io.tables.conversion import converted, open_pieces

        return Opened(*open_pieces(data.name, *converted(data, options), options))

    def likely_categories(self, data: Manifest, options: ReadOptions) -> dict[str, int]:
        from kmeans_dask.io.tables.conversion import text_files
        from kmeans_dask.io.tables.features import few_valued

        files = text_files(data, options)
        return next((few_valued(file) for file in files if file.first_rows), {})


class ParquetFormat(FileFormat):
    name = "parquet"
    endings = r"(parquet|parq|pq)(\.(gzip|gz|snappy|zstd|zst|lz4|brotli))?"
    is_table = has_shards = True
    settings = TextFormat.settings  # Saved jobs may have those of text, and get a warning.

    def members(self, data: Manifest, options: ReadOptions) -> Any:
        from kmeans_dask.io.tables.parquet import ParquetFiles

        return ParquetFiles(data, options.trusts_marks)

    def open(self, data: Manifest, options: ReadOptions) -> Opened:
        from kmeans_dask.io.tables.features import layout_of
        from kmeans_dask.io.tables.parquet import ParquetRows

        self.warn_of_dialect(options)
        files = self.members(data, options)
        return Opened(ParquetRows(files, layout_of(files.heads(), options), options), files)

    def likely_categories(self, data: Manifest, options: ReadOptions) -> dict[str, int]:
        from kmeans_dask.io.tables.features import few_valued

        return few_valued(self.members(data, options).heads()[0])

    @staticmethod
    def warn_of_dialect(options: ReadOptions) -> None:
        for key in options.dialect:
            options.listener.warning(f"{key} has no meaning for Parquet. Leave it out.")


class SnapshotFormat(ParquetFormat):
    """A table format, whose own library says which Parquet files and rows make up a version."""

    settings = frozenset({"id_column", "nodata", "null_values", "version"})

    def recognises(self, data: Any) -> bool:
        return False  # Its folder is known by what it holds, and not by its name.

    @abstractmethod
    def read_snapshot(
        self, location: str, version: int | None
    ) -> tuple[Snapshot, list[ManifestEntry]]:
        """The table's schema and data files at a version, which by default is the current one."""

    def manifest(self, location: str, version: int | None = None) -> Manifest:
        if not self.recognises(location) and table_format_at(location) != self.name:
            raise DataError(
                f"{location} is not the top folder of a table in the format {self.name}. Check "
                "the path and `format`."
            )
        read = functools.partial(self.read_snapshot, location, version)
        try:
            seconds = TREE_WAITS * configured_timeout()
            snapshot, files = in_time(read, location, seconds) if is_url(location) else read()
        except (KMeansDaskError, MemoryError):
            raise
        except Exception as error:  # Each library has its own.
            which = "the current version" if version is None else f"version {version}"
            reason = str(error).strip().rstrip(".")
            raise DataError(
                f"Cannot read {which} of the {self.name} table {location}: {reason}. Check the "
                "table and `version`, or export the table as plain Parquet."
            ) from error
        if not files:
            raise EmptyInputError(f"{location} has no rows.")
        return Manifest(location, self.name, location, tuple(files), snapshot=snapshot)
