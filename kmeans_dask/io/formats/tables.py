"""The table formats: text, Parquet, and the base class of Delta Lake and Iceberg.

The readers are in `io/tables`. They import Arrow, so each is imported only when a table is opened.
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
    """CSV and other text tables. A table is converted once, and its copy is read in its place."""

    name = "csv"
    endings = r"(csv|tsv|txt)(\.gz|\.zst|\.bz2)?"
    is_table = has_shards = True
    settings = frozenset({"id_column", "nodata", "null_values", *defaults.DIALECT})

    def open(self, data: Manifest, options: ReadOptions) -> Opened:
        from kmeans_dask.io.tables.conversion import find_or_convert, open_copy

        return Opened(*open_copy(data.name, *find_or_convert(data, options), options))

    def likely_categories(self, data: Manifest, options: ReadOptions) -> dict[str, int]:
        from kmeans_dask.io.tables.conversion import text_files
        from kmeans_dask.io.tables.features import likely_categories

        files = text_files(data, options)
        return next((likely_categories(file) for file in files if file.first_rows), {})


class ParquetFormat(FileFormat):
    """Parquet files, which workers read in place."""

    name = "parquet"
    endings = r"(parquet|parq|pq)(\.(gzip|gz|snappy|zstd|zst|lz4|brotli))?"
    is_table = has_shards = True
    # Saved jobs may hold settings for text, such as `separator`. Those only get a warning.
    settings = TextFormat.settings

    def members(self, data: Manifest, options: ReadOptions) -> Any:
        from kmeans_dask.io.tables.parquet import ParquetFiles

        return ParquetFiles(data, options.trusts_marks)

    def open(self, data: Manifest, options: ReadOptions) -> Opened:
        from kmeans_dask.io.tables.features import choose_features
        from kmeans_dask.io.tables.parquet import ParquetRows

        self.warn_of_dialect(options)
        files = self.members(data, options)
        features = choose_features(files.samples(options.null_values), options)
        return Opened(ParquetRows(files, features, options), files)

    def likely_categories(self, data: Manifest, options: ReadOptions) -> dict[str, int]:
        from kmeans_dask.io.tables.features import likely_categories

        return likely_categories(self.members(data, options).samples()[0])

    @staticmethod
    def warn_of_dialect(options: ReadOptions) -> None:
        """Warn of each given setting that applies only to text tables, such as `separator`."""
        for key in options.dialect:
            options.listener.warning(f"{key} has no meaning for Parquet. Leave it out.")


class SnapshotFormat(ParquetFormat):
    """A table format whose own library says which Parquet files and rows make up a version."""

    settings = frozenset({"id_column", "nodata", "null_values", "version"})

    def recognises(self, data: Any) -> bool:
        return False  # Such a table is recognised by its folder's content, not by its name.

    @abstractmethod
    def read_snapshot(
        self, location: str, version: int | None
    ) -> tuple[Snapshot, list[ManifestEntry]]:
        """Return the table's schema and data files at a version, by default the current one."""

    def manifest(self, location: str, version: int | None = None) -> Manifest:
        """Return the manifest of the table at a version, by default the current one."""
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
        except Exception as error:  # deltalake and pyiceberg share no base class of errors.
            which = "the current version" if version is None else f"version {version}"
            reason = str(error).strip().rstrip(".")
            raise DataError(
                f"Cannot read {which} of the {self.name} table {location}: {reason}. Check the "
                "table and `version`, or export the table as plain Parquet."
            ) from error
        if not files:
            raise EmptyInputError(f"{location} has no rows.")
        return Manifest(location, self.name, location, tuple(files), snapshot=snapshot)
