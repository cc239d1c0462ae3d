"""The table formats: text, Parquet, Arrow, JSON Lines, and what Delta Lake and Iceberg share.

The readers are in `io/tables`. They import Arrow, so each is imported only when a table is opened.
"""

import functools
import math
from collections.abc import Iterator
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


def _samples(data: Manifest, options: ReadOptions, limit: float = math.inf) -> Iterator[Any]:
    """Yield a `TableSample` of each text file with rows, or of each schema of a typed table.

    `limit` is as in `parquet_files`.
    """
    if data.format == TEXT.name:
        from kmeans_dask.io.tables.conversion import text_files

        yield from (file for file in text_files(data, options) if file.first_rows)
    else:
        files = parquet_files(data, options, limit)  # A temporary copy lasts as long as this name.
        yield from files.samples()


def _likely_categories(data: Manifest, options: ReadOptions) -> dict[str, int]:
    """Return the columns that suit `one_hot`, each with its count of distinct values.

    Only the first rows of the first file with rows are judged.
    """
    from kmeans_dask.io.tables.features import likely_categories

    return next(map(likely_categories, _samples(data, options, 1)), {})


def _column_names(data: Manifest, options: ReadOptions) -> list[str]:
    return [name for sample in _samples(data, options) for name in sample.names]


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


_table_format = functools.partial(
    Format,
    settings=_TABLE_SETTINGS,
    is_table=True,
    has_shards=True,
    likely_categories=_likely_categories,
    column_names=_column_names,
)
_COMPRESSED = r"(\.gz|\.zst|\.bz2)?"

TEXT = _table_format(
    "csv",
    has_ending(f"(csv|tsv|txt){_COMPRESSED}"),
    _open_text,
    settings=_TABLE_SETTINGS | {*defaults.DIALECT},
    side_endings=(),
)
# Saved jobs may hold settings for text, such as `separator`. Parquet only warns of those.
PARQUET = replace(
    TEXT,
    name="parquet",
    recognises=has_ending(r"(parquet|parq|pq)(\.(gzip|gz|snappy|zstd|zst|lz4|brotli))?"),
    open=_open_parquet,
    open_columns=parquet_files,
    count_chosen=_count_chosen,
)
#: What Delta Lake and Iceberg share: their data files are Parquet, and they have versions.
VERSIONED_PARQUET = replace(PARQUET, settings=_TABLE_SETTINGS | {"version"})
ARROW = _table_format("arrow", has_ending("arrows?|feather|ipc"), _open_parquet)
JSONL = _table_format(
    "jsonl", has_ending(f"(jsonl|ndjson){_COMPRESSED}"), _open_parquet, side_endings=()
)
