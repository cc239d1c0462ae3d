"""Counting the rows that `where` chooses in each row group of Parquet files.

Only the counts and a checksum are kept, so that nothing as long as the input is held. A reader
evaluates the condition again in each row group of which only some rows are chosen.
"""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from dask.system import CPU_COUNT

from kmeans_dask.errors import EmptyInputError
from kmeans_dask.io.manifest import Manifest, ManifestEntry
from kmeans_dask.io.tables.cells import is_text, spelling_in
from kmeans_dask.io.tables.parquet import ParquetFile, ParquetFiles, ParquetSample, kept_rows
from kmeans_dask.progress import tracked
from kmeans_dask.settings import thread_pool

#: The most threads that count. Each holds a page of every column that the condition names.
_MOST_THREADS = 8


def count_chosen(manifest: Manifest, trust_marks: bool = True) -> Manifest:
    """Return the manifest with each file's `chosen` rows, and without the files that have none.

    Listing the result again reads only the files that are new or have changed.
    """
    return _counted(manifest, trust_marks, {})


def _relist(relist: Callable[[], Manifest], trust_marks: bool, known: dict[Any, Any]) -> Manifest:
    return _counted(relist(), trust_marks, known)


def _counted(manifest: Manifest, trust_marks: bool, known: dict[Any, Any]) -> Manifest:
    """Do as `count_chosen`. `known` has the `chosen` of files that were counted, and gains more."""
    if manifest.condition is None or manifest.is_counted:
        return manifest

    def key_of(entry: ManifestEntry) -> Any:
        return entry.path, entry.version.size, entry.version.mark, entry.deletions

    new = replace(manifest, files=tuple(e for e in manifest.files if key_of(e) not in known))
    # The new files may have no rows.
    with contextlib.suppress(EmptyInputError), thread_pool(min(CPU_COUNT, _MOST_THREADS)) as pool:
        files = ParquetFiles(new, trust_marks).files
        counts = tracked(pool.map(_chosen_in, files), "Choosing rows", len(files), "files")
        known |= zip((key_of(file.entry) for file in files), counts, strict=True)
    entries = (entry._replace(chosen=known.get(key_of(entry), ())) for entry in manifest.files)
    if not (kept := tuple(entry for entry in entries if any(n for n, _ in entry.chosen or ()))):
        raise manifest.condition.no_match(manifest.name)
    relist = manifest.relist and functools.partial(_relist, manifest.relist, trust_marks, known)
    return replace(manifest, files=kept, relist=relist)


def _chosen_in(file: ParquetFile) -> tuple[tuple[int, int], ...]:
    """Return the number of chosen rows in each row group of a file, and a checksum of which."""
    condition, sample, deleted = file.condition, ParquetSample(file), file.entry.deleted_rows()
    names = [spelling_in(sample.names, name) for name in condition.columns]
    types = {name: sample.types[sample.position_of(name)] for name in names}
    with file.open() as parquet:
        bounds = [_bounds(parquet.metadata, file.stored_names.get(n), types[n]) for n in names]
        found = []
        for number, may_match in enumerate(condition.may_hold(bounds, file.entry.partition)):
            mask = kept_rows(file, parquet, number, deleted) if may_match else np.zeros(0, bool)
            count = int(np.count_nonzero(mask))
            found.append((count, count and zlib.crc32(np.packbits(mask).data)))
    return tuple(found)


def _bounds(footer: Any, name: str | None, kind: Any) -> tuple[Any, Any]:
    """Return a column's lowest and highest value in each row group, with null where unknown."""
    unknown = (pa.nulls(footer.num_row_groups, kind),) * 2
    paths = [footer.schema.column(i).path for i in range(footer.num_columns)]
    is_float = kind in (pa.float32(), pa.float64())
    is_ordered = pa.types.is_integer(kind) or is_text(kind) or pa.types.is_temporal(kind)
    if name not in paths or not (is_float or is_ordered):
        return unknown
    groups = map(footer.row_group, range(footer.num_row_groups))
    statistics = [group.column(paths.index(name)).statistics for group in groups]
    try:
        ends = [(s.min, s.max) if s and s.has_min_max else (None, None) for s in statistics]
        low, high = (pa.array(values, kind, from_pandas=True) for values in zip(*ends, strict=True))
    except (pa.ArrowException, ValueError, OverflowError):  # Python cannot hold every time.
        return unknown
    # Parquet's statistics leave NaN out, and in DuckDB that is the highest number.
    return low, pa.array([math.nan] * len(low), kind) if is_float else high
