"""The table formats: text, Parquet, and what Delta Lake and Iceberg share.

The readers are in `io/tables`. They import Arrow, so each is imported only when a table is opened.
"""

import functools
from dataclasses import replace
from typing import Any

from kmeans_dask import defaults
from kmeans_dask.errors import DataError, EmptyInputError, KMeansDaskError
from kmeans_dask.io.filesystems import TREE_WAITS, call_with_retries, configured_timeout, is_url
from kmeans_dask.io.formats.base import Format, Opened, has_ending
from kmeans_dask.io.listing import table_format_at
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.options import ReadOptions

#: The settings that every table format takes.
_TABLE_SETTINGS = frozenset({"id_column", "nodata", "null_values"})


def _open_text(data: Manifest, options: ReadOptions) -> Opened:
    """Open CSV or other text tables. They are converted once, and the copy is read instead."""
    from kmeans_dask.io.tables.conversion import find_or_convert, open_copy

    return Opened(*open_copy(data.name, *find_or_convert(data, options), options))


def _text_categories(data: Manifest, options: ReadOptions) -> dict[str, int]:
    """Return the text table's columns that suit `one_hot`, each with its count of distinct values.

    Only the first rows of the first file with rows are judged.
    """
    from kmeans_dask.io.tables.conversion import text_files
    from kmeans_dask.io.tables.features import likely_categories

    files = text_files(data, options)
    return next((likely_categories(file) for file in files if file.first_rows), {})


def _parquet_files(data: Manifest, options: ReadOptions) -> Any:
    """Open the columns of Parquet files, without choosing the features."""
    from kmeans_dask.io.tables.parquet import ParquetFiles

    return ParquetFiles(data, options.trusts_marks)


def _open_parquet(data: Manifest, options: ReadOptions) -> Opened:
    """Open Parquet files, which workers read in place."""
    from kmeans_dask.io.tables.features import choose_features
    from kmeans_dask.io.tables.parquet import ParquetRows

    warn_of_dialect(options)
    files = _parquet_files(data, options)
    features = choose_features(files.samples(options.null_values), options)
    return Opened(ParquetRows(files, features, options), files)


def _parquet_categories(data: Manifest, options: ReadOptions) -> dict[str, int]:
    """Return the Parquet columns that suit `one_hot`, each with its count of distinct values.

    Only the first rows of the first file are judged.
    """
    from kmeans_dask.io.tables.features import likely_categories

    return likely_categories(_parquet_files(data, options).samples()[0])


def warn_of_dialect(options: ReadOptions) -> None:
    """Warn that each given setting for text tables, such as `separator`, is ignored for Parquet."""
    for key in options.dialect:
        options.listener.warning(f"{key} has no meaning for Parquet. Leave it out.")


def snapshot_manifest(format_: Format, location: str, version: int | None) -> Manifest:
    """Return the manifest of a Delta or Iceberg table at a version. None is the current one."""
    assert format_.name and format_.read_snapshot
    if not format_.recognises(location) and table_format_at(location) != format_.name:
        raise DataError(
            f"{location} is not the top folder of a table in the format {format_.name}. Check "
            "the path and `format`."
        )
    read = functools.partial(format_.read_snapshot, location, version)
    try:
        seconds = TREE_WAITS * configured_timeout()
        snapshot, files = call_with_retries(read, location, seconds) if is_url(location) else read()
    except (KMeansDaskError, MemoryError):
        raise
    except Exception as error:  # deltalake and pyiceberg share no base class of errors.
        which = "the current version" if version is None else f"version {version}"
        reason = str(error).strip().rstrip(".")
        raise DataError(
            f"Cannot read {which} of the {format_.name} table {location}: {reason}. Check the "
            "table and `version`, or export the table as plain Parquet."
        ) from error
    if not files:
        raise EmptyInputError(f"{location} has no rows.")
    return Manifest(location, format_.name, location, tuple(files), snapshot=snapshot)


TEXT = Format(
    "csv",
    has_ending(r"(csv|tsv|txt)(\.gz|\.zst|\.bz2)?"),
    _open_text,
    _TABLE_SETTINGS | {*defaults.DIALECT},
    is_table=True,
    has_shards=True,
    likely_categories=_text_categories,
)


PARQUET = Format(
    "parquet",
    has_ending(r"(parquet|parq|pq)(\.(gzip|gz|snappy|zstd|zst|lz4|brotli))?"),
    _open_parquet,
    # Saved jobs may hold settings for text, such as `separator`. Those only get a warning.
    TEXT.settings,
    is_table=True,
    has_shards=True,
    likely_categories=_parquet_categories,
    open_columns=_parquet_files,
)


#: What Delta Lake and Iceberg share: their data files are Parquet, and they have versions.
VERSIONED_PARQUET = replace(PARQUET, settings=_TABLE_SETTINGS | {"version"})
