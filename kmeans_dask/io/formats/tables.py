"""The table formats: text, Parquet, Arrow, JSON Lines, and what Delta Lake and Iceberg share.

The readers are in `io/tables`. They import Arrow, so each is imported only when a table is opened.
"""

import functools
import math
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
    from kmeans_dask.io.tables.conversion import convert, find_or_convert, open_copy

    found = find_or_convert(data, options, lambda folder: convert(data, folder, options))
    return Opened(*open_copy(data.name, *found, options))


def _text_categories(data: Manifest, options: ReadOptions) -> dict[str, int]:
    """Return the text table's columns that suit `one_hot`, each with its count of distinct values.

    Only the first rows of the first file with rows are judged.
    """
    from kmeans_dask.io.tables.conversion import text_files
    from kmeans_dask.io.tables.features import likely_categories

    files = text_files(data, options)
    return next((likely_categories(file) for file in files if file.first_rows), {})


def _text_names(data: Manifest, options: ReadOptions) -> list[str]:
    from kmeans_dask.io.tables.conversion import text_files

    return [name for file in text_files(data, options) if file.first_rows for name in file.names]


def _parquet_names(data: Manifest, options: ReadOptions) -> list[str]:
    return [name for sample in parquet_files(data, options).samples() for name in sample.names]


def _count_chosen(data: Manifest, trust_marks: bool) -> Manifest:
    if data.condition is None:
        return data
    from kmeans_dask.io.tables.row_groups import count_chosen

    return count_chosen(data, trust_marks)


def parquet_files(data: Manifest, options: ReadOptions, limit: float = math.inf) -> Any:
    """Open the columns of a typed table, without choosing the features.

    Arrow and JSON Lines are first converted, at least as far as their first `limit` rows.
    """
    from kmeans_dask.io.tables.parquet import ParquetFiles

    copy = None
    if data.format in (ARROW.name, JSONL.name):
        from kmeans_dask.io.tables.records import as_parquet

        copy, data = as_parquet(data, options, limit)
    return ParquetFiles(_count_chosen(data, options.trusts_marks), options.trusts_marks, copy)


def _open_parquet(data: Manifest, options: ReadOptions) -> Opened:
    """Open Parquet files, which workers read in place."""
    from kmeans_dask.io.tables.features import choose_features
    from kmeans_dask.io.tables.parquet import ParquetRows

    warn_of_dialect(options)
    files = parquet_files(data, options)
    features = choose_features(files.samples(options.null_values), options)
    return Opened(ParquetRows(files, features, options), files)


def _parquet_categories(data: Manifest, options: ReadOptions) -> dict[str, int]:
    """Return the Parquet columns that suit `one_hot`, each with its count of distinct values.

    Only the first rows of the first file are judged.
    """
    from kmeans_dask.io.tables.features import likely_categories

    files = parquet_files(data, options, 1)  # A temporary copy lasts as long as this reference.
    return likely_categories(files.samples()[0])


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
    column_names=_text_names,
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
    column_names=_parquet_names,
    open_columns=parquet_files,
    count_chosen=_count_chosen,
)


#: What Delta Lake and Iceberg share: their data files are Parquet, and they have versions.
VERSIONED_PARQUET = replace(PARQUET, settings=_TABLE_SETTINGS | {"version"})

ARROW = Format(
    "arrow",
    has_ending("arrows?|feather|ipc"),
    _open_parquet,
    _TABLE_SETTINGS,
    is_table=True,
    has_shards=True,
    likely_categories=_parquet_categories,
    column_names=_parquet_names,
    side_endings=(".json",),  # Hugging Face's datasets keeps its state in these.
)
JSONL = replace(
    ARROW,
    name="jsonl",
    recognises=has_ending(r"(jsonl|ndjson)(\.gz|\.zst|\.bz2)?"),
    side_endings=(),
)
