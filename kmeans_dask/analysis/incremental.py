"""Incremental labelling: only new files are read, and metrics still cover all the files.

Each file's statistics are cached. Their merge gives the results that a scan of all the files would
give, and `LabelledPoints` returns those results in place of scanning.

The cache has one folder, called a shard, for each file that was labelled. A shard holds the file's
labels, its ids and carried columns, its statistics, and its part of the sample for scores. The
labels and columns are Parquet, because a hundred small Parquet files open ten times as fast as so
many Zarr arrays. A cache serves only the release that wrote it.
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
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kmeans_dask import __version__, defaults
from kmeans_dask.analysis.labels import label_results, label_writing
from kmeans_dask.analysis.scores import Distances, Statistic, SumDistances, SumInputs, statistics_of
from kmeans_dask.backends.reference.arrays import Array, uniforms
from kmeans_dask.backends.reference.sums import LIMB_BITS, ClusterSums, ExactSum
from kmeans_dask.engine.chunks import Chunk, digest_of, digests, split_encoding
from kmeans_dask.engine.points import Points, on_workers, open_points
from kmeans_dask.engine.reductions import Query, Reduction, Traffic, Workspace, accumulate_traffic
from kmeans_dask.engine.row_results import WriteRows
from kmeans_dask.errors import DataError, EmptyInputError, InputNotReadyError, SettingError
from kmeans_dask.estimators.base import model_of
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.estimators.opening import open_like_fit
from kmeans_dask.events import Listener
from kmeans_dask.io import atomic, formats, listing, resources
from kmeans_dask.io.columns import Column, cell_blocks
from kmeans_dask.io.dataset import Dataset, most_chunk_rows
from kmeans_dask.io.filesystems import Location, absolute, filesystem, is_path
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.migrations import FORMAT_VERSION
from kmeans_dask.io.source import BlockSizes, Region, Source, StoredSource, regular_blocks
from kmeans_dask.io.tables.parquet import ParquetFiles
from kmeans_dask.io.zarr.groups import open_node
from kmeans_dask.solvers import sample_sizes, sampling
from kmeans_dask.solvers.assignment import InertiaAndSizes, SumCosts, final_sums
from kmeans_dask.solvers.sampling import LowestRows, Sample
from kmeans_dask.solvers.statistics import CollectStatistics, CountMissing, splitters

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
#: The settings that take effect through the manifest, and so through each file's digest.
_LISTING = ("format", "version", "where", "date")
_NEEDS_ROWS = (
    "This needs every row, or another model or settings than the files were labelled with. "
    "Use open_points, or leave output.incremental out."
)


def open_incrementally(
    model: Clusterer,
    path: Location,
    cache: Location,
    *,
    distances: bool = False,
    n_nearest: int = 1,
    random_state: int = defaults.SEED,
    listener: Listener | None = None,
    **settings: Any,
) -> "LabelledPoints":
    """Label the files of an input that a cache does not hold yet, and add them to the cache.

    Parameters
    ----------
    model : estimator
        A fitted clustering estimator.
    path : path
        A folder or glob of table files or .npy files.
    cache : path
        The folder in which each file's labels and statistics are kept.
    distances : bool, default=False
        Whether to keep each row's distance to its centre too.
    n_nearest : int, default=1
        How many nearest centres to keep for each row.
    random_state : int, default=0
        The seed of the sample for scores.
    listener : Listener or None, default=None
        Receives notices and warnings.
    **settings
        Arguments of `open_points`.

    Returns
    -------
    Points
        They stand for all the files in `assess`, `write_labels`, `export_labels`, `scene_of` and
        the measures of drift, when those are given this model and these arguments. Of their
        `n_files`, `n_files_read` were read now.

    Examples
    --------
    >>> import numpy as np
    >>> from kmeans_dask import KMeans, open_incrementally
    >>> model = KMeans.from_centers([[0.0], [10.0]])
    >>> np.save("day1.npy", [[0.0], [9.0]])
    >>> open_incrementally(model, "day*.npy", "cache").n_files_read
    1
    >>> np.save("day2.npy", [[1.0], [8.0]])
    >>> points = open_incrementally(model, "day*.npy", "cache")
    >>> points.n_files_read, points.n_rows
    (1, 4)
    """
    format, version, where, date = (settings.pop(key, None) for key in _LISTING)
    manifest = formats.manifest_of(path, format, version, formats.condition_of(where, date))
    kind = formats.format_of(manifest)
    if manifest.condition and manifest.condition.uses_date:
        # Otherwise every file would count as new on each day.
        manifest = kind.count_chosen(manifest, settings.get("fingerprint") != "content")
    if not kind.has_shards:
        raise SettingError(f"incremental needs a table or .npy files, and {path} is neither.")
    for role in ("weights", "reference"):
        name = settings.get(role)
        if name is not None and (not isinstance(name, str) or is_path(name)):
            raise SettingError(f"With incremental, the {role} must be a column of the files.")
    markers = model_of(model).markers._asdict()
    if not kind.is_table:
        del markers["null_values"]
    settings = markers | {key: value for key, value in settings.items() if value is not None}
    arguments = distances, n_nearest, random_state, listener or Listener(), Traffic()
    return _Labeller(model, manifest, absolute(cache), settings, *arguments).label_all()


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


class _UnreadFiles(StoredSource):
    """The shape and the column names of labelled files whose rows are not read again."""

    def __init__(self, name: str, n_rows: int, n_features: int, schema: FileSchema) -> None:
        self.name, self.shape, self.n_features = name, (n_rows,), n_features
        self.dtype, self.masked = np.dtype(schema.dtype), schema.masked
        self.feature_names = tuple(schema.feature_names) if schema.feature_names else None

    def block_sizes(self, rows: int) -> BlockSizes:
        """Return blocks that suit labels, which have one value for each row."""
        return regular_blocks(self.shape, (1,), most_chunk_rows(1))

    def read(self, region: Region) -> Array:
        raise SettingError(_NEEDS_ROWS)

    def probe(self) -> None:
        """Skip the check that workers can read the input, since no worker reads these files."""


class LabelledPoints(Points):
    """Points that return stored results of reductions, and never scan their files."""

    def __init__(self, dataset: Dataset, labeller: "_Labeller") -> None:
        super().__init__(dataset, labeller.listener)
        self.n_files, self.n_files_read = len(labeller.manifest.files), labeller.n_read
        self._folders, self._traffic = labeller.folders, labeller.traffic
        #: The shape of one row in each cached result array.
        self._row_shapes = {name: result.shape for name, result in labeller.results.items()}
        self._results: dict[Hashable, Any] = {}

    def remember(self, reduction: Reduction[Any, Any], result: Any) -> None:
        """Store `result` as what `run(reduction)` returns for these points and transforms."""
        self._results[Query(reduction, self.transforms).key] = result

    def plan(self, *reductions: Any, **hints: Any) -> None:
        """Ignore the reductions that later stages declare, since these points are never scanned."""

    def run_together(self, *reductions: Reduction[Any, Any]) -> list[Any]:
        return list(map(self._result_of, reductions))

    def _result_of(self, reduction: Reduction[Any, Any]) -> Any:
        if isinstance(reduction, WriteRows):
            return self._copy_labels(reduction)
        if isinstance(reduction, SumCosts) and reduction.about is None:
            sizes = self.run(final_sums(self, reduction.assigner)).counts
            return InertiaAndSizes(self.run(SumDistances(reduction.assigner)).cost, sizes)
        if (key := Query(reduction, self.transforms).key) not in self._results:
            raise SettingError(_NEEDS_ROWS)
        return self._results[key]

    def _copy_labels(self, writing: WriteRows) -> None:
        """Copy the shards' results, in order, to the Zarr arrays of `writing`, on the workers."""
        labels: Any = writing.outputs[0].result
        self.run(SumDistances(labels.assigner))  # It raises unless this model labelled the files.
        targets = {output.target.basename: output.target for output in writing.outputs}
        if any(self._row_shapes.get(name) != array.shape[1:] for name, array in targets.items()):
            raise SettingError(_NEEDS_ROWS)
        files = _cached_table("the cache", self._folders, _RESULTS)
        fill = functools.partial(_fill, list(map(files.column, targets)), targets)
        tasks = resources.slices(slice(0, files.n_rows), _TASK_CHUNKS * targets["labels"].chunks[0])
        list(resources.map_with_fallback(on_workers, fill, tasks))

    def traffic(self) -> Traffic:
        return self._traffic

    def forget_others(self) -> None:
        """Delete the cached results of all other files, models and settings."""
        cache = self._folders[0].rpartition("/")[0]
        shards = filter(_SHARD_NAME.fullmatch, listing.names_in(*filesystem(cache)))
        for folder in {f"{cache}/{name}" for name in shards}.difference(self._folders):
            atomic.remove_folder(folder)


class _WarningsOnly(Listener):
    """A listener for the files after the first, whose notices would repeat the first one's."""

    def __init__(self, onward: Listener) -> None:
        self._onward = onward

    def notice(self, message: str) -> None:
        """Drop the notice."""

    def warning(self, message: str) -> None:
        self._onward.warning(message)


@dataclass(eq=False)
class _Labeller:
    """Labels the new files of one input, and merges the statistics of all its files.

    A file's statistics are a list. It begins with the partial results of its column statistics and
    of its scores. Then come its clusters' sizes, and their exact sums of rows: in the input's units
    and, if those differ, as features.

    An instance goes through the files once. `traffic` begins as that of any earlier attempt.
    """

    estimator: Clusterer
    manifest: Manifest
    cache: str
    settings: dict[str, Any]
    distances: bool
    n_nearest: int
    random_state: int
    listener: Listener
    traffic: Traffic

    def __post_init__(self) -> None:
        self.model = model = model_of(self.estimator)
        self.results = label_results(model, self.distances, self.n_nearest)
        #: The transforms to the input's units and then, if those differ, to the features.
        self.stages = [*dict.fromkeys([split_encoding(model.transforms)[0], model.transforms])]
        columns = CollectStatistics(self.manifest.name, has_weights="weights" in self.settings)
        self.column_queries = [Query(columns, transforms) for transforms in self.stages]
        self.column_queries += [Query(CountMissing(), ())] if model.imputes else []
        self.to_centres = SumDistances(model.assigner, model.assigner.centres)
        statistics = self.to_centres, *statistics_of(model.assigner)
        self.label_queries = [Query(statistic, model.transforms) for statistic in statistics]
        self.queries = self.column_queries + self.label_queries
        kinds = [type(query.reduction).__name__ for query in self.queries]
        given = self.estimator.missing, list(self.results), self.n_nearest, self.random_state
        text = json.dumps([self.settings, *given, kinds], sort_keys=True, default=int)
        of_model = model.feature_names, digests(model.transforms), model.assigner.digest
        self.digest = digest_of(__version__, text, *of_model)
        self.seed = sampling.sample_seed(self.random_state)
        self.n_scored = sample_sizes.score_rows(model.n_clusters, model.n_features)
        #: The cache keeps at least twice what the scores need, so half of the files may be deleted.
        self.sample_size = max(2 * self.n_scored, min(_MOST_ROWS, _MOST_VALUES // model.n_features))
        # What is known of the files so far, of which `n_read` were not in the cache.
        self.n_rows = self.n_read = 0
        self.totals: list[Any] = []
        self.folders: list[str] = []  #: Each file's shard, in the order of the files.
        self.schemas: list[FileSchema] = []
        self.columns: list[str] | None = None  #: The names of the first file's features.
        self.samples: list[CappedSample] = []
        self.cap = math.inf  #: The cap of all those samples.

    def label_all(self, may_reuse: bool = True) -> LabelledPoints:
        """Label the files that the cache lacks, and return points that stand for all the files.

        If `may_reuse` is False, every file is labelled again.
        """
        without_rows: list[Manifest] = []
        for file in map(self.manifest.only, self.manifest.files):
            folder = self._folder_of(file)
            shard = _load_shard(folder) if may_reuse else None
            if shard and self._has_current_columns(shard.schema):
                self._add_sample(shard.kept.moved_by(self.n_rows - shard.first_row, self.seed))
            elif not (shard := self._label(file, folder)):
                without_rows += [] if self.schemas else [file]
                continue
            if self.schemas and shard.schema.feature_names != self.columns:
                raise DataError(f"{file} has other columns than the files before it. Correct it.")
            self.totals = self._merged(shard.statistics) if self.schemas else shard.statistics
            self.folders.append(folder)
            self.schemas.append(shard.schema)
            self.columns, self.n_rows = shard.schema.feature_names, self.n_rows + shard.n_rows
        if not self.schemas:
            chosen = " that match `where`" * bool(self.manifest.condition)
            raise EmptyInputError(f"{self.manifest.name} has no rows{chosen}.")
        # Check the leading files without rows again, now that the columns are known. Only a
        # header that has those columns shows that such a file is not a failed download.
        for file in without_rows:
            self._label(file, self._folder_of(file))
        every = Sample(*map(np.concatenate, zip(*(s.sample for s in self.samples), strict=True)))
        kept = CappedSample(every.take(np.lexsort((every.indices, every.keys))), self.cap)
        if may_reuse and kept.cap < math.inf and len(kept.sample.keys) <= self.n_scored:
            # Most files have gone, and the cached samples of the rest are too small for the scores.
            return replace(self).label_all(may_reuse=False)
        points = LabelledPoints(self._dataset(), self)
        self._finalize(points, kept)
        return points

    def _has_current_columns(self, schema: FileSchema) -> bool:
        """Return whether the next file was read with the feature columns that this run would read.

        As in a full run, the input's first file decides those columns.
        """
        decides_columns = schema.chose_columns or bool(self.settings.get("columns"))
        return schema.feature_names == self.columns if self.schemas else decides_columns

    def _folder_of(self, file: Manifest) -> str:
        state = file.digest(content=self.settings.get("fingerprint") == "content")
        return f"{self.cache}/file-{digest_of(self.digest, file.format, file.name, state)[:24]}"

    def _add_sample(self, sample: CappedSample) -> None:
        """Add a file's sample, and lower the cap until at most `sample_size` rows are below it."""
        samples, self.cap = [*self.samples, sample], min(self.cap, sample.cap)
        keys, size = np.concatenate([own.sample.keys for own in samples]), self.sample_size
        if len(keys) > size:
            self.cap = min(self.cap, float(np.partition(keys, size)[size]))
        self.samples = [own.below(self.cap) for own in samples]

    def _label(self, file: Manifest, folder: str) -> Shard | None:
        """Label the next file and write its shard to `folder`. Return None if it has no rows.

        The folder's old contents are deleted, and the file's sampled rows are added to `samples`.
        """
        atomic.remove_folder(folder)
        atomic.make_folder(scratch := f"{folder}/scratch", parents=True)
        listener = _WarningsOnly(self.listener) if self.n_read else self.listener
        settings = self.settings | {"columns": self.columns} if self.columns else self.settings
        try:
            opened = open_points(file, convert_in=scratch, listener=listener, **settings)
        except EmptyInputError:
            atomic.remove_folder(folder)
            return None
        raw = open_like_fit(self.estimator, opened)
        if len(raw.shape) > 1:
            raise SettingError(f"incremental needs files of rows, and {file} holds a grid.")
        count, labels = min(self.sample_size, raw.n_rows) + 1, f"{scratch}/labels.zarr"
        drawing = DrawFromFile(count=count, cap=self.cap, seed=self.seed, first_row=self.n_rows)
        with raw, label_writing(self.model, self.results, raw, labels) as writing:
            if not self.n_read:
                raw.check_workers(folder)
            raw.plan(drawing, rescans=True, keep_inputs=True)
            statistics = self._scan(raw, writing)
            self._add_sample(drawing.capped(raw.run(drawing)))
            self.traffic = accumulate_traffic(self.traffic, raw.traffic())
        _save_rows(raw.dataset, labels, folder)
        atomic.remove_folder(scratch)
        if self._folder_of(file) != folder:  # Reads check only the size and the time.
            raise InputNotReadyError(f"{file} changed while it was read. Try again later.")
        schema = FileSchema.of(raw.dataset, chose_columns=not self.columns)
        shard = Shard(raw.n_rows, self.n_rows, schema, statistics, self.samples[-1])
        _save_shard(folder, shard)
        self.n_read += 1
        return shard

    def _scan(self, raw: Points, writing: WriteRows) -> list[Any]:
        """Return one file's statistics, from two scans of which the second writes its labels."""
        transforms, listener = self.model.transforms, raw.listener
        of_columns = raw.executor.partials(self.column_queries, listener)
        summing = [
            SumInputs(self.model.assigner, splitters(raw.through(*stage), found), len(stage))
            for stage, found in zip(self.stages, of_columns, strict=False)
        ]
        queries = [*self.label_queries, *(Query(own, transforms) for own in summing)]
        *partials, written = raw.executor.partials([*queries, Query(writing, transforms)], listener)
        writing.finish(written)
        of_labels, sums = partials[: -len(summing)], partials[-len(summing) :]
        # Each file's limbs have their own scale, so the sums are stored in a form without one.
        exact_sums = (ExactSum.of(own.limbs.swapaxes(0, 1)) for own in sums)
        return [*of_columns, *of_labels, sums[0].counts, *exact_sums]

    def _merged(self, statistics: list[Any]) -> list[Any]:
        """Return the totals of the earlier files, merged with the next file's statistics."""
        merged, pairs = [], list(zip(self.totals, statistics, strict=True))
        for (reduction, _), (total, partial) in zip(self.queries, pairs, strict=False):
            if isinstance(reduction, Statistic):
                partial = reduction.renumbered(partial, self.n_rows)
            merged.append(reduction.merge(total, partial))
        return merged + [total + sums for total, sums in pairs[len(merged) :]]

    def _finalize(self, raw: LabelledPoints, kept: CappedSample) -> None:
        """Store in `raw` the result of each reduction that `assess` runs, so that it needs no scan.

        `kept` is the combined sample of all the files.
        """
        model, assigner, k = self.model, self.model.assigner, self.model.n_clusters
        for (reduction, transforms), total in zip(self.queries, self.totals, strict=False):
            raw.through(*transforms).remember(reduction, reduction.finish(total))
        counts, *exact_sums = self.totals[len(self.queries) :]
        points, all_sums = raw.through(*model.transforms), [_limbs(s, counts) for s in exact_sums]
        for stage, sums in zip(self.stages, all_sums, strict=True):
            points.remember(SumInputs(assigner, sums.splitters, len(stage)), sums)
        points.remember(final_sums(points, assigner), all_sums[-1])
        means = raw.backend.means(all_sums[-1], assigner.centres)
        to_means = self._distances_to_means(points, means, exact_sums[-1].rounded()[:, -1], kept)
        points.remember(SumDistances(assigner, means), to_means)
        for draw in sampling.evaluation_draws(raw, k, self.random_state, model.has_kernel):
            size = draw.size if kept.cap == math.inf else min(draw.size, len(kept.sample.keys) - 1)
            raw.remember(draw, draw.first(size, kept.sample))

    def _distances_to_means(
        self, points: Points, means: Array, cluster_weights: Array, kept: CappedSample
    ) -> Distances:
        """Return the rows' total distances to their clusters' means, without reading the rows.

        Every new row moves the means, so these totals cannot be cached. If the sample `kept` has
        all the rows, it gives them exactly. Otherwise the squared distances follow from those to
        the centres, and the sample estimates how much the distances themselves change between the
        centre and the mean.
        """
        backend, centres, k = points.backend, self.model.assigner.centres, self.model.n_clusters
        _, sample = kept.sample.after_transforms(points.transforms, backend)
        labels, weights = self.model.assigner.labels(sample.rows, backend), sample.weights
        squares = backend.own_costs(sample.rows, means, labels)
        if kept.cap == math.inf:
            by_cluster = backend.totals_by_label(weights * np.sqrt(squares), labels, k)
            return Distances(backend.total(weights * squares), by_cluster)
        savings = cluster_weights * np.square(means - centres).sum(axis=1)
        changes = np.sqrt(squares) - np.sqrt(backend.own_costs(sample.rows, centres, labels))
        weights = weights / np.minimum(1, weights * kept.cap)
        sampled = np.bincount(labels, weights, k)
        mean_changes = np.bincount(labels, weights * changes, k) / np.where(sampled > 0, sampled, 1)
        cost, by_cluster = points.run(self.to_centres)
        by_cluster = by_cluster + ExactSum.of((cluster_weights * mean_changes)[None])
        return Distances(cost + ExactSum.of(-savings), by_cluster)

    def _dataset(self) -> Dataset:
        name, model, schemas = self.manifest.name, self.model, self.schemas
        schema = schemas[0]._replace(dtype=np.result_type(*(own.dtype for own in schemas)).str)
        rows = _UnreadFiles(name, self.n_rows, model.n_features, schema)
        sources: dict[str, Source] = dict.fromkeys(schema.roles, rows)
        columns = []  # The ids and the carried columns, as the shards hold them.
        if schema.exported:
            files = _cached_table(name, self.folders, _COLUMNS)
            for column_name, former_type in schema.exported:
                columns.append(files.column(column_name))
                columns[-1].former_type = former_type
        ids = columns.pop(0) if schema.id_name is not None else None
        skips = "skip" in (self.estimator.missing, self.settings.get("missing"))
        dataset = Dataset(sources, most_chunk_rows(1), skips, ids, tuple(columns), model.imputes)
        return replace(dataset, markers=model.markers)


def _limbs(sums: ExactSum, counts: Array) -> ClusterSums:
    """Convert each cluster's exact sums to `ClusterSums`, without rounding.

    `counts` has each cluster's number of rows. The largest limbs come first.
    """
    places = sums.lowest + np.arange(len(sums.limbs))
    limbs = np.ldexp(sums.limbs, LIMB_BITS * places[:, None, None])
    limbs = np.ascontiguousarray(limbs[::-1].swapaxes(0, 1))
    return ClusterSums(limbs, counts, np.empty((0, limbs.shape[2])))


def _save_shard(folder: str, shard: Shard) -> None:
    """Write a shard's record to `folder`, which marks the shard as complete.

    All its arrays share one member of the .npz file, since each member is slow to open.
    """
    blob = bytearray()

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            blob.extend(bytes(-len(blob) % 8))
            blob.extend(value.tobytes())
            return {"array": [value.shape, value.dtype.str, len(blob) - value.nbytes]}
        if fields := getattr(value, "__match_args__", None):  # A named tuple or a dataclass.
            kind = f"{type(value).__module__}:{type(value).__name__}"
            return {kind: [plain(getattr(value, name)) for name in fields]}
        return list(map(plain, value)) if isinstance(value, list) else value

    record = {"format": FORMAT_VERSION, "sizes": _sizes_in(folder), "shard": plain(shard)}
    out, (fs, path) = io.BytesIO(), filesystem(folder)
    text = np.frombuffer(json.dumps(record).encode(), np.uint8)
    np.savez(out, record=text, blob=np.frombuffer(blob, np.uint8))
    fs.pipe_file(f"{path}/{_RECORD}", out.getvalue())


def _load_shard(folder: str) -> Shard | None:
    """Return a shard's record, or None if the shard is absent, incomplete or damaged."""

    def restored(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(restored, value)) if isinstance(value, list) else value
        [(kind, fields)] = value.items()
        if kind == "array":
            shape, dtype, start = fields
            return np.ndarray(shape, dtype, blob, start).copy()
        module, name = kind.split(":")
        found = vars(sys.modules[module])[name]
        if not (hasattr(found, "__match_args__") and found.__module__.startswith("kmeans_dask.")):
            raise KeyError(kind)  # A record may name only this package's tuples and dataclasses.
        return found(*map(restored, fields))

    fs, path = filesystem(folder)
    try:
        with np.load(io.BytesIO(fs.cat_file(f"{path}/{_RECORD}"))) as archive:
            record, blob = json.loads(archive["record"].tobytes()), archive["blob"]
        return restored(record["shard"]) if record["sizes"] == _sizes_in(folder) else None
    except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError, KeyError):
        return None


def _sizes_in(folder: str) -> dict[str, int | None]:
    files = listing.list_all(folder).files
    return {name: file.size for name, file in files.items() if name != _RECORD}


def _save_rows(dataset: Dataset, labels: str, folder: str) -> None:
    """Copy one input file's labels, ids and carried columns to its shard in `folder`, as Parquet.

    `labels` is the path of the Zarr group that holds the labels.
    """
    rows = slice(0, dataset.rows.n_rows)
    copies = [functools.partial(_copy_results, labels, rows, f"{folder}/{_RESULTS}")]
    if columns := dataset.exported_columns:
        copies.append(functools.partial(_copy_columns, columns, rows, f"{folder}/{_COLUMNS}"))
    list(resources.map_with_fallback(on_workers, operator.call, copies))


def _copy_columns(columns: list[Column], rows: slice, target: str) -> None:
    names, blocks = [column.name for column in columns], cell_blocks(columns, rows, _COLUMN_ROWS)
    _write_parquet((dict(zip(names, cells, strict=True)) for _, cells in blocks), target)


def _copy_results(labels: str, rows: slice, target: str) -> None:
    def cells(values: Array) -> Any:
        if values.ndim == 1:
            return pa.array(values)
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])

    arrays, blocks = dict(open_node(labels).arrays()), resources.slices(rows, _COLUMN_ROWS)
    _write_parquet(({n: cells(a[block]) for n, a in arrays.items()} for block in blocks), target)


def _write_parquet(columns: Iterator[dict[str, Any]], target: str) -> None:
    blocks = map(pa.table, columns)
    schema = (first := next(blocks)).schema
    lean = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with atomic.new_file(target, sync=False) as path, pq.ParquetWriter(path, schema, **lean) as out:
        for block in itertools.chain([first], blocks):
            out.write_table(block)


def _fill(columns: list[Column], targets: dict[str, Any], rows: slice) -> None:
    for column in columns:
        target, cells = targets[column.name], column.reader()(rows)
        values = cells.flatten() if target.ndim > 1 else cells
        target[rows] = values.to_numpy().reshape(-1, *target.shape[1:])


def _cached_table(name: str, folders: list[str], file: str) -> ParquetFiles:
    return ParquetFiles(Manifest.of_paths(name, "parquet", [f"{own}/{file}" for own in folders]))
