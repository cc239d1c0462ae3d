"""The table formats: text, Parquet, Arrow, JSON Lines, Delta Lake and Iceberg.

The readers are in `io/tables`. They import Arrow, so each is imported only when a table is opened.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

from kmeans_dask import defaults
from kmeans_dask.io import copies, listing
from kmeans_dask.io.formats.base import Format, Opened, has_ending
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.options import ReadOptions

#: The settings that every table format takes.
_SETTINGS = frozenset({"id_column", "nodata", "null_values"})
_TEXT_SETTINGS = _SETTINGS | {*defaults.DIALECT}


def _open_text(data: Manifest, options: ReadOptions) -> Opened:
    """Open CSV or other text tables. They are converted once, and the copy is read instead."""
    from kmeans_dask.io.tables.conversion import convert, open_copy

    found = copies.find_or_convert(data, options, lambda folder: convert(data, folder, options))
    return Opened(*open_copy(data.name, *found, options))


def _samples(data: Manifest, options: ReadOptions, limit: float) -> Iterator[Any]:
    """Yield a `TableSample` of each text file with rows, or of each schema of a typed table.

    `limit` is as in `parquet_files`.
    """
    if data.format == TEXT.name:
        from kmeans_dask.io.tables.conversion import text_files

        yield from (file for file in text_files(data, options) if file.first_rows)
    else:
        files = parquet_files(data, options, limit)  # A temporary copy lasts as long as this name.
        yield from files.samples()


def _count_chosen(data: Manifest, trust_marks: bool) -> Manifest:
    """Count the rows that meet a manifest's condition. Without one, Arrow is not imported."""
    if data.condition is None:
        return data
    from kmeans_dask.io.tables.parquet import count_chosen

    return count_chosen(data, trust_marks, {})


def parquet_files(data: Manifest, options: ReadOptions, limit: float = math.inf) -> Any:
    """Open the columns of a typed table, without choosing the features.

    Arrow and JSON Lines are first converted, at least as far as their first `limit` rows.
    """
    from kmeans_dask.io.tables.parquet import ParquetFiles

    copy = None
    if data.format in (ARROW.name, JSONL.name):
        from kmeans_dask.io.tables.conversion import as_parquet

        copy, data = as_parquet(data, options, limit)
    return ParquetFiles(_count_chosen(data, options.trusts_marks), options.trusts_marks, copy)


def _open_parquet(data: Manifest, options: ReadOptions) -> Opened:
    """Open Parquet files, which workers read in place."""
    from kmeans_dask.io.tables import features, parquet

    warn_of_dialect(options)
    files = parquet_files(data, options)
    chosen = features.choose_features(files.samples(options.null_values), options)
    return Opened(parquet.ParquetRows(files, chosen, options), files)


def warn_of_dialect(options: ReadOptions) -> None:
    """Warn that each given setting for text tables, such as `separator`, is ignored for Parquet."""
    for key in options.dialect:
        options.listener.warning(f"{key} has no meaning for Parquet. Leave it out.")


_table_format = functools.partial(Format, is_table=True, has_shards=True, samples=_samples)
_COMPRESSED = r"(\.gz|\.zst|\.bz2)?"

_IS_TEXT = has_ending(f"(csv|tsv|txt){_COMPRESSED}")
_IS_JSONL = has_ending(f"(jsonl|ndjson){_COMPRESSED}")
_IS_PARQUET = has_ending(r"(parquet|parq|pq)(\.(gzip|gz|snappy|zstd|zst|lz4|brotli))?")

TEXT = _table_format("csv", _IS_TEXT, _open_text, _TEXT_SETTINGS, side_endings=())
JSONL = _table_format("jsonl", _IS_JSONL, _open_parquet, _SETTINGS, side_endings=())
ARROW = _table_format("arrow", has_ending("arrows?|feather|ipc"), _open_parquet, _SETTINGS)
_parquet_format = functools.partial(
    _table_format, open_columns=parquet_files, count_chosen=_count_chosen, side_endings=()
)
# Saved jobs may hold settings for text, such as `separator`. Parquet only warns of those.
PARQUET = _parquet_format("parquet", _IS_PARQUET, _open_parquet, _TEXT_SETTINGS)
#: No ending marks a Delta table. `manifest_of` recognises its folder by `_delta_log`.
DELTA = _parquet_format("delta", lambda path: False, _open_parquet, _SETTINGS | {"version"})
ICEBERG = _parquet_format("iceberg", listing.is_iceberg_metadata, _open_parquet, DELTA.settings)
