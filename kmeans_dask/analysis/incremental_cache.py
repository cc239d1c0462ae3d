"""The cache of an incremental run: one folder, called a shard, for each file that was labelled.

A shard holds the file's labels, its ids and carried columns, its statistics, and its part of the
sample for scores. The labels and columns are Parquet, because a hundred small Parquet files open
ten times as fast as so many Zarr arrays. A cache serves only the release that wrote it.
"""

import functools
import io
import itertools
import json
import math
import operator
import re
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array, uniforms
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.points import on_workers
from kmeans_dask.engine.reductions import Workspace
from kmeans_dask.io.atomic import new_file, remove_folder
from kmeans_dask.io.columns import Column, cell_blocks
from kmeans_dask.io.dataset import Dataset
from kmeans_dask.io.filesystems import filesystem
from kmeans_dask.io.listing import list_all, names_in
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.migrations import FORMAT_VERSION
from kmeans_dask.io.resources import map_with_fallback, slices
from kmeans_dask.io.zarr.groups import open_node
from kmeans_dask.solvers.sample_sizes import score_rows
from kmeans_dask.solvers.sampling import LowestRows, Sample

#: The sample of all the files is read again by each run, so it is limited to 32 MB.
_MOST_ROWS, _MOST_VALUES = 2**17, 2**22
#: Labels and columns are copied in blocks of this many rows, which take a few MB.
_COLUMN_ROWS = 2**17
#: One task writes this many chunks of labels, which Zarr encodes in parallel.
_TASK_CHUNKS = 4
#: A shard's name is a digest of its file, the model and the settings.
_SHARD_NAME = re.compile(r"file-[0-9a-f]{24}")
#: The files of a shard. The record is written last, and marks the shard as complete.
_RESULTS, _COLUMNS, _RECORD = "results.parquet", "columns.parquet", "record.npz"


def kept_rows(k: int, n_features: int) -> int:
    """Return how many sampled rows the cache keeps for scores.

    That is at least twice what the scores need, so that half of the files may be deleted.
    """
    return max(2 * score_rows(k, n_features), min(_MOST_ROWS, _MOST_VALUES // n_features))


class CappedSample(NamedTuple):
    """All the rows of some files whose random key is below `cap`.

    A row's key derives from its number in the whole input, as in any other draw. So the sample of
    all the files is that of a full run. The exception is a file that has moved to other row numbers
    and of which some rows were not kept: the result is then another uniform sample.
    """

    sample: Sample  #: With the rows' own weights, and the row numbers from which the keys derive.
    cap: float

    def below(self, cap: float) -> "CappedSample":
        count = int(np.searchsorted(self.sample.keys, cap))
        return CappedSample(self.sample.take(slice(count)), min(cap, self.cap))

    def moved_by(self, n_rows: int, seed: int) -> "CappedSample":
        """Return a file's sample after the file has moved `n_rows` rows later in the input.

        If the sample has all the file's rows, they get their new row numbers and the random keys of
        those. Otherwise it is returned unchanged.
        """
        if not n_rows or self.cap < math.inf:
            return self
        indices = self.sample.indices + n_rows
        keys = uniforms(seed, indices) / self.sample.weights
        moved = self.sample._replace(keys=keys, indices=indices)
        return CappedSample(moved.take(np.argsort(keys, kind="stable")), self.cap)


def lowest_rows(files: list[CappedSample], size: int) -> list[CappedSample]:
    """Cut the samples of many files to one cap, below which they have at most `size` rows."""
    cap = min(own.cap for own in files)
    keys = np.concatenate([own.sample.keys for own in files])
    if len(keys) > size:
        cap = min(cap, float(np.partition(keys, size)[size]))
    return [own.below(cap) for own in files]


def joined(files: list[CappedSample]) -> CappedSample:
    """Return as one sample the samples that `lowest_rows` has cut to one cap."""
    every = Sample(*map(np.concatenate, zip(*(own.sample for own in files), strict=True)))
    return CappedSample(every.take(np.lexsort((every.indices, every.keys))), files[0].cap)


@dataclass(frozen=True, eq=False, kw_only=True)
class DrawFromFile(LowestRows):
    """Samples one file: at most `count` rows, with the lowest random keys below `cap`.

    A row's key derives from its number in the whole input, so it is the same as in a full run.
    """

    count: int
    cap: float
    seed: int
    first_row: int  #: The number of the file's first row in the whole input.

    def keys(self, chunk: Chunk, workspace: Workspace) -> Array:
        keys = workspace.backend.uniforms(self.seed, chunk.indices + self.first_row)
        with np.errstate(divide="ignore", over="ignore"):
            return keys / chunk.weights if len(chunk.weights) else keys

    def capped(self, sample: Sample) -> CappedSample:
        """Return the drawn rows with their numbers in the whole input, and the limit on their keys.

        If the draw reached `count` rows, the last row is dropped, and its random key is the limit.
        """
        placed = CappedSample(sample._replace(indices=sample.indices + self.first_row), self.cap)
        return placed.below(float(sample.keys[-1])) if len(sample.keys) == self.count else placed


class FileSchema(NamedTuple):
    """The columns of a labelled file, as they were read."""

    dtype: str
    feature_names: list[str] | None
    chose_columns: bool  #: Whether this file decided the features, and not an earlier file.
    masked: bool
    roles: list[str]  #: The keys of `Dataset.sources`.
    id_name: str | None
    exported: list[list[Any]]  #: The name and `former_type` of the ids and each carried column.

    @classmethod
    def of(cls, dataset: Dataset, chose_columns: bool) -> "FileSchema":
        rows, roles = dataset.rows, list(dataset.sources)
        names = list(rows.feature_names) if rows.feature_names else None
        id_name = dataset.ids.name if dataset.ids else None
        exported = [[column.name, column.former_type] for column in dataset.exported_columns]
        return cls(rows.dtype.str, names, chose_columns, rows.masked, roles, id_name, exported)


class Shard(NamedTuple):
    """The record of one labelled file."""

    n_rows: int
    first_row: int  #: The number that its first row had in the whole input when it was labelled.
    schema: FileSchema
    statistics: list[Any]  #: Partial results that merge with those of other files.
    kept: CappedSample


def save_shard(folder: str, shard: Shard) -> None:
    """Write a shard's record to `folder`, which marks the shard as complete.

    All its arrays share one member of the .npz file, since each member is slow to open.
    """
    blob = bytearray()

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            blob.extend(bytes(-len(blob) % 8))
            start = len(blob)
            blob.extend(value.tobytes())
            return {"array": [value.shape, value.dtype.str, start]}
        if fields := getattr(value, "__match_args__", None):  # A named tuple or a dataclass.
            kind = f"{type(value).__module__}:{type(value).__name__}"
            return {kind: [plain(getattr(value, name)) for name in fields]}
        return list(map(plain, value)) if isinstance(value, list) else value

    record = {"format": FORMAT_VERSION, "sizes": _sizes_in(folder), "shard": plain(shard)}
    out, (fs, path) = io.BytesIO(), filesystem(folder)
    text = np.frombuffer(json.dumps(record).encode(), np.uint8)
    np.savez(out, record=text, blob=np.frombuffer(blob, np.uint8))
    fs.pipe_file(f"{path}/{_RECORD}", out.getvalue())


def load_shard(folder: str) -> Shard | None:
    """Return a shard's record, or None if the shard is absent, incomplete or damaged."""

    def restored(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(restored, value)) if isinstance(value, list) else value
        [(kind, fields)] = value.items()
        if kind == "array":
            shape, dtype, start = fields
            return np.ndarray(shape, dtype, blob, start).copy()
        return _record_type(kind)(*map(restored, fields))

    fs, path = filesystem(folder)
    try:
        with np.load(io.BytesIO(fs.cat_file(f"{path}/{_RECORD}"))) as archive:
            record, blob = json.loads(archive["record"].tobytes()), archive["blob"]
        return restored(record["shard"]) if record["sizes"] == _sizes_in(folder) else None
    except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError, KeyError):
        return None


def _record_type(kind: str) -> Any:
    """Return the class that a cache file names as "module:class".

    Raise KeyError unless it is a named tuple or a dataclass of this package.
    """
    module, name = kind.split(":")
    found = vars(sys.modules[module])[name]
    if not (hasattr(found, "__match_args__") and found.__module__.startswith("kmeans_dask.")):
        raise KeyError(kind)
    return found


def _sizes_in(folder: str) -> dict[str, int | None]:
    return {name: file.size for name, file in list_all(folder).files.items() if name != _RECORD}


def remove_other_shards(folders: list[str]) -> None:
    """Delete every shard of the cache, except the shards in `folders`."""
    cache = folders[0].rpartition("/")[0]
    wanted = {folder.rpartition("/")[2] for folder in folders}
    for name in filter(_SHARD_NAME.fullmatch, names_in(*filesystem(cache)) - wanted):
        remove_folder(f"{cache}/{name}")


def save_rows(dataset: Dataset, labels: str, folder: str) -> None:
    """Copy one input file's labels, ids and carried columns to its shard in `folder`, as Parquet.

    `labels` is the path of the Zarr group that holds the labels.
    """
    rows = slice(0, dataset.rows.n_rows)
    copies = [functools.partial(_copy_results, labels, rows, f"{folder}/{_RESULTS}")]
    if columns := dataset.exported_columns:
        copies.append(functools.partial(_copy_columns, columns, rows, f"{folder}/{_COLUMNS}"))
    list(map_with_fallback(on_workers, operator.call, copies))


def _copy_columns(columns: list[Column], rows: slice, target: str) -> None:
    names, blocks = [column.name for column in columns], cell_blocks(columns, rows, _COLUMN_ROWS)
    _write_parquet((dict(zip(names, cells, strict=True)) for _, cells in blocks), target)


def _copy_results(labels: str, rows: slice, target: str) -> None:
    import pyarrow as pa

    def cells(values: Array) -> Any:
        if values.ndim == 1:
            return pa.array(values)
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])

    arrays, blocks = dict(open_node(labels).arrays()), slices(rows, _COLUMN_ROWS)
    _write_parquet(({n: cells(a[block]) for n, a in arrays.items()} for block in blocks), target)


def _write_parquet(columns: Iterator[dict[str, Any]], target: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    blocks = map(pa.table, columns)
    schema = (first := next(blocks)).schema
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with new_file(target, sync=False) as path, pq.ParquetWriter(path, schema, **options) as writer:
        for block in itertools.chain([first], blocks):
            writer.write_table(block)


def join_results(folders: list[str], targets: dict[str, Any]) -> None:
    """Copy the cached results of the shards in `folders`, in order, to Zarr arrays, on the workers.

    `targets` has the array for the whole input by each result's name, such as "labels".
    """
    files = _cached_table("the cache", folders, _RESULTS)
    columns, [side] = list(map(files.column, targets)), targets["labels"].chunks
    tasks = slices(slice(0, files.n_rows), _TASK_CHUNKS * side)
    list(map_with_fallback(on_workers, functools.partial(_fill, columns, targets), tasks))


def _fill(columns: list[Column], targets: dict[str, Any], rows: slice) -> None:
    for column in columns:
        target, cells = targets[column.name], column.reader()(rows)
        values = cells.flatten() if target.ndim > 1 else cells
        target[rows] = values.to_numpy().reshape(-1, *target.shape[1:])


def cached_columns(name: str, folders: list[str], schema: FileSchema) -> list[Column]:
    """Return the ids and the carried columns of all the files, as the shards hold them.

    `folders` are the shards, in the order of the files, and `name` names the input in messages.
    """
    if not schema.exported:
        return []
    files, columns = _cached_table(name, folders, _COLUMNS), []
    for column_name, former_type in schema.exported:
        columns.append(files.column(column_name))
        columns[-1].former_type = former_type
    return columns


def _cached_table(name: str, folders: list[str], file: str) -> Any:
    from kmeans_dask.io.tables.parquet import ParquetFiles

    return ParquetFiles(Manifest.of_paths(name, "parquet", [f"{own}/{file}" for own in folders]))
