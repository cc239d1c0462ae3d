"""The rows that are kept of each file, from which the whole input's sample is drawn.

A row's key derives from its place in the whole input, as in any draw, and each file keeps the rows
with the lowest. So the sample is that of a full run, unless a file has moved of which some rows
were not kept. It is then another uniform sample.

All that scores need of some rows, in a form that adds up exactly from file to file.

What is kept of each labelled file: a folder in a cache, which serves one release only.

What a shard keeps for each row: its results, and its id and carried columns for the export.

They are Parquet, of which a hundred small files open ten times as fast as so many Zarr arrays.
"""

import functools
import io
import itertools
import json
import math
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.analysis.description import SumInputs
from kmeans_dask.analysis.scores import (
    Agreement,
    Contingency,
    Spreads,
    SumSpreads,
    TypicalRows,
    score_rows,
)
from kmeans_dask.backends.reference.arrays import Array, uniforms
from kmeans_dask.backends.reference.sums import (
    LIMB_BITS,
    ClusterSums,
    ExactSum,
    Magnitudes,
    Moments,
)
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import View, on_workers
from kmeans_dask.engine.reductions import Accumulator, Reduction, Workspace
from kmeans_dask.io.atomic import new_file, remove_folder
from kmeans_dask.io.columns import Column, cell_blocks
from kmeans_dask.io.dataset import Dataset
from kmeans_dask.io.filesystems import filesystem
from kmeans_dask.io.listing import list_all, names_in
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.resources import slices, wherever_possible
from kmeans_dask.io.versions import FORMAT_VERSION
from kmeans_dask.io.zarr.groups import open_node
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.solvers.sampling import Entries, LowestRows, Sample
from kmeans_dask.solvers.statistics import (
    CollectStatistics,
    Profile,
    expect_gaps,
    missing_counts,
    splitters,
)

#: Up to 32 MB, which is read again each night.
_MOST_ROWS, _MOST_VALUES = 2**17, 2**22


def kept_rows(k: int, n_features: int) -> int:
    """At least twice what scores take, so that half of the files may go."""
    return max(2 * score_rows(k, n_features), min(_MOST_ROWS, _MOST_VALUES // n_features))


class Kept(NamedTuple):
    sample: Sample  #: With the rows' own weights, and the places from which their keys derive.
    cap: float  #: It has every row with a key below this.

    def below(self, cap: float) -> "Kept":
        count = int(np.searchsorted(self.sample.keys, cap))
        return Kept(self.sample.take(slice(count)), min(cap, self.cap))

    def moved_by(self, n_rows: int, seed: int) -> "Kept":
        if not n_rows or self.cap < math.inf:
            return self
        indices = self.sample.indices + n_rows
        moved = self.sample._replace(
            keys=uniforms(seed, indices) / self.sample.weights, indices=indices
        )
        return Kept(moved.take(np.argsort(moved.keys, kind="stable")), self.cap)


class Pool:
    """The lowest rows of the files so far."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.cap = math.inf
        self._files: list[Kept] = []

    def add(self, kept: Kept) -> Kept:
        """Returns those of its rows that count."""
        self.cap = min(self.cap, kept.cap)
        self._files = [own.below(self.cap) for own in (*self._files, kept)]
        keys = [own.sample.keys for own in self._files]
        if sum(map(len, keys)) > self.size:
            self.cap = float(np.partition(np.concatenate(keys), self.size)[self.size])
        return kept.below(self.cap)

    def joined(self) -> Kept:
        samples = [own.sample for own in self._files]
        every = Sample(*map(np.concatenate, zip(*samples, strict=True)))
        return Kept(every.take(np.lexsort((every.indices, every.keys))), math.inf).below(self.cap)


@dataclass(frozen=True, eq=False, kw_only=True)
class DrawFromFile(LowestRows):
    count: int
    cap: float
    seed: int
    first_row: int  #: The file's, in the whole input.
    reusable = True

    def keys(self, chunk: Chunk, workspace: Workspace) -> Array:
        keys = workspace.backend.uniforms(self.seed, chunk.indices + self.first_row)
        with np.errstate(divide="ignore", over="ignore"):
            return keys / chunk.weights if len(chunk.weights) else keys

    def kept(self, sample: Sample) -> Kept:
        placed = Kept(sample._replace(indices=sample.indices + self.first_row), self.cap)
        return placed.below(float(sample.keys[-1])) if len(sample.keys) == self.count else placed


class Stage(NamedTuple):
    """The rows after some steps."""

    profile: Profile
    sums: ExactSum  #: (clusters, columns + 1). The last column sums the weights.


class Tallies(NamedTuple):
    stages: list[Stage]  #: In the input's units and then, if those differ, as features.
    counts: Array
    spreads: Spreads  #: With the model's centres for means.
    typical: Entries
    pairs: Array  #: Rows of a cluster, a known label, and how often the two meet.
    gaps: Array | None  #: As from `CountMissing`.

    def from_row(self, first: int) -> "Tallies":
        return self._replace(typical=self.typical._replace(indices=self.typical.indices + first))

    def plus(self, other: "Tallies", assigner: Assigner) -> "Tallies":
        profiling = CollectStatistics("", has_weights=True)
        stages = [
            Stage(profiling.merge(ours.profile, theirs.profile), ours.sums + theirs.sums)
            for ours, theirs in zip(self.stages, other.stages, strict=True)
        ]
        return Tallies(
            stages,
            self.counts + other.counts,
            SumSpreads(assigner, assigner.centres).merge(self.spreads, other.spreads),
            TypicalRows(assigner).merge(self.typical, other.typical),
            _as_pairs(Agreement(assigner).merge(self.contingency, other.contingency)),
            None if self.gaps is None else self.gaps + other.gaps,
        )

    @property
    def contingency(self) -> Contingency:
        return Contingency(*self.pairs.T)

    def cluster_sums(self, stage: Stage) -> ClusterSums:
        """Each limb of an exact sum is a float64 without rounding. The largest come first."""
        places = stage.sums.lowest + np.arange(len(stage.sums.limbs))
        limbs = np.ldexp(stage.sums.limbs, LIMB_BITS * places[:, None, None])
        limbs = np.ascontiguousarray(limbs[::-1].swapaxes(0, 1))
        return ClusterSums(limbs, self.counts, np.empty((0, limbs.shape[2])))


@dataclass(frozen=True, eq=False)
class _Unfinished(Reduction[Any, Any]):
    """Another pass's partial result. One file may lack what only the whole input must have."""

    inner: Reduction[Any, Any]
    reusable = True

    def start(self, workspace: Workspace) -> Accumulator[Any]:
        return self.inner.start(workspace)

    def merge(self, a: Any, b: Any) -> Any:
        return self.inner.merge(a, b)

    def finish(self, partial: Any) -> Any:
        return partial

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return self.inner.estimate_memory(load)


def tallies_of(view: View, assigner: Assigner, writing: Reduction[Any, Any]) -> Tallies:
    """In two reads, of which the second also writes the labels."""
    views = [view.encoded, view] if view.encoded.transforms != view.transforms else [view]
    profiling = _Unfinished(CollectStatistics.of(view))
    views[0].expect(profiling)
    expect_gaps(view)
    profiles = [each.run(profiling) for each in reversed(views)][::-1]
    summing = [
        SumInputs(assigner, splitters(each, found), len(each.transforms))
        for each, found in zip(views, profiles, strict=True)
    ]
    spreads, typical, contingency, _, *sums = view.run_together(
        SumSpreads(assigner, assigner.centres),
        _Unfinished(TypicalRows(assigner)),
        _Unfinished(Agreement(assigner)),
        writing,
        *summing,
    )
    totals = (ExactSum.of(own.limbs.swapaxes(0, 1)) for own in sums)
    stages = list(map(Stage, profiles, totals))
    return Tallies(
        stages, sums[0].counts, spreads, typical, _as_pairs(contingency), missing_counts(view)
    )


def _as_pairs(contingency: Contingency) -> Array:
    return np.stack(contingency, axis=1, dtype=float)


#: A shard's name is a digest of its file, the model and the settings.
NAME = re.compile(r"file-[0-9a-f]{24}")
#: In a shard's folder. The record is written last.
RESULTS, COLUMNS, _RECORD = "results.parquet", "columns.parquet", "record.npz"


class Layout(NamedTuple):
    """What describes a file's rows."""

    dtype: str
    feature_names: list[str] | None
    chose_columns: bool  #: Whether those are its own, and not an earlier file's.
    masked: bool
    roles: list[str]  #: Those of `Dataset.sources`.
    id_name: str | None
    carried: list[str]
    former_types: list[str | None]  #: Of the ids and of the carried columns.


class Shard(NamedTuple):
    n_rows: int
    first_row: int  #: In the whole input, when it was labelled.
    layout: Layout
    tallies: Tallies
    kept: Kept


_RECORDS = (Shard, Layout, Tallies, Stage, Kept, Sample, Entries, Spreads, Profile)
_TYPES = {kind.__name__: kind for kind in (*_RECORDS, Moments, Magnitudes, ExactSum)}


def save_shard(folder: str, shard: Shard) -> None:
    """Its many small arrays share one member, since each member takes long to open."""
    blob = bytearray()

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            blob.extend(bytes(-len(blob) % 8))
            start = len(blob)
            blob.extend(value.tobytes())
            return {"array": [value.shape, value.dtype.str, start]}
        if type(value).__name__ in _TYPES:
            fields = (
                value if isinstance(value, tuple) else map(vars(value).get, value.__match_args__)
            )
            return {type(value).__name__: list(map(plain, fields))}
        return list(map(plain, value)) if isinstance(value, list) else value

    record = {"format": FORMAT_VERSION, "sizes": _sizes_in(folder), "shard": plain(shard)}
    out, (fs, path) = io.BytesIO(), filesystem(folder)
    text = np.frombuffer(json.dumps(record).encode(), np.uint8)
    np.savez(out, record=text, blob=np.frombuffer(blob, np.uint8))
    fs.pipe_file(f"{path}/{_RECORD}", out.getvalue())


def load_shard(folder: str) -> Shard | None:
    """None unless it is whole."""
    fs, path = filesystem(folder)
    try:
        with np.load(io.BytesIO(fs.cat_file(f"{path}/{_RECORD}"))) as archive:
            record, blob = json.loads(archive["record"].tobytes()), archive["blob"]
    except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError, KeyError):
        return None

    def restored(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(restored, value)) if isinstance(value, list) else value
        [(kind, fields)] = value.items()
        if kind == "array":
            shape, dtype, start = fields
            return np.ndarray(shape, dtype, blob, start).copy()
        return _TYPES[kind](*map(restored, fields))

    return restored(record["shard"]) if record["sizes"] == _sizes_in(folder) else None


def remove_others(cache: str, folders: list[str]) -> None:
    fs, path = filesystem(cache)
    wanted = {folder.rpartition("/")[2] for folder in folders}
    for name in filter(NAME.fullmatch, names_in(fs, path) - wanted):
        remove_folder(f"{cache}/{name}")


def _sizes_in(folder: str) -> dict[str, int | None]:
    return {name: file.size for name, file in list_all(folder).files.items() if name != _RECORD}


#: The most rows that are copied at once.
_COLUMN_ROWS = 2**17
#: Chunks of labels that a task writes, which Zarr encodes side by side.
_TASK_CHUNKS = 4


def exported(dataset: Dataset) -> list[Column]:
    return list(filter(None, (dataset.ids, *dataset.carried)))


def layout_of(dataset: Dataset, chose_columns: bool) -> Layout:
    rows = dataset.rows
    return Layout(
        rows.dtype.str,
        list(rows.feature_names) if rows.feature_names else None,
        chose_columns,
        rows.masked,
        list(dataset.sources),
        dataset.ids.name if dataset.ids else None,
        [column.name for column in dataset.carried],
        [column.former_type for column in exported(dataset)],
    )


def copy_columns(columns: list[Column], n_rows: int, target: str) -> None:
    names = [column.name for column in columns]
    blocks = cell_blocks(columns, slice(0, n_rows), _COLUMN_ROWS)
    _write((dict(zip(names, cells, strict=True)) for _, cells in blocks), target)


def copy_results(labels: str, n_rows: int, target: str) -> None:
    """From the group that `label_writing` has filled."""
    arrays = dict(open_node(labels).arrays())
    blocks = slices(slice(0, n_rows), _COLUMN_ROWS)
    _write(({name: _cells(a, rows) for name, a in arrays.items()} for rows in blocks), target)


def _cells(array: Any, rows: slice) -> Any:
    import pyarrow as pa

    values = array[rows]
    if values.ndim == 1:
        return pa.array(values)
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def join_results(folders: list[str], targets: dict[str, Any]) -> None:
    """Fill the whole input's arrays from the shards, on the workers."""
    files = _cached_table("the cache", folders, RESULTS)
    columns, [side] = list(map(files.column, targets)), targets["labels"].chunks
    tasks = slices(slice(0, files.n_rows), _TASK_CHUNKS * side)
    list(wherever_possible(on_workers, functools.partial(_fill, columns, targets), tasks))


def _cached_table(name: str, folders: list[str], file: str) -> Any:
    from kmeans_dask.io.tables.parquet import ParquetFiles

    return ParquetFiles(Manifest.of_paths(name, "parquet", [f"{own}/{file}" for own in folders]))


def _fill(columns: list[Column], targets: dict[str, Any], rows: slice) -> None:
    for column in columns:
        target, cells = targets[column.name], column.reader()(rows)
        values = cells.flatten() if target.ndim > 1 else cells
        target[rows] = values.to_numpy().reshape(-1, *target.shape[1:])


def _write(columns: Iterator[dict[str, Any]], target: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    blocks = map(pa.table, columns)
    first = next(blocks)
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with (
        new_file(target, sync=False) as path,
        pq.ParquetWriter(path, first.schema, **options) as writer,
    ):
        for block in itertools.chain([first], blocks):
            writer.write_table(block)


def kept_columns(name: str, folders: list[str], layout: Layout) -> list[Column]:
    if not layout.former_types:
        return []
    files = _cached_table(name, folders, COLUMNS)
    names = layout.carried if layout.id_name is None else [layout.id_name, *layout.carried]
    columns = [files.column(own) for own in names]
    for column, former_type in zip(columns, layout.former_types, strict=True):
        column.former_type = former_type
    return columns
