"""Incremental labelling: only new files are read, and metrics still cover all the files.

Each file's statistics are cached. Their merge gives the results that a scan of all the files would
give, and `LabelledPoints` returns those results in place of scanning.
"""

import json
import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask import __version__, defaults
from kmeans_dask.analysis import incremental_cache as shards
from kmeans_dask.analysis.description import SumInputs
from kmeans_dask.analysis.incremental_cache import CappedSample, FileSchema, SamplePool, Shard
from kmeans_dask.analysis.labels import label_results, label_writing
from kmeans_dask.analysis.scores import Distances, Statistic, SumDistances, statistics_of
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.backends.reference.sums import LIMB_BITS, ClusterSums, ExactSum
from kmeans_dask.engine.chunks import Transforms, digest_of, digests, split_encoding
from kmeans_dask.engine.points import Points, open_points
from kmeans_dask.engine.reductions import Query, Reduction, Traffic, accumulate_traffic
from kmeans_dask.engine.row_results import WriteRows
from kmeans_dask.errors import DataError, EmptyInputError, InputNotReadyError, SettingError
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.events import Listener
from kmeans_dask.io.atomic import make_folder, remove_folder
from kmeans_dask.io.dataset import Dataset, most_chunk_rows
from kmeans_dask.io.filesystems import Location, absolute, is_path
from kmeans_dask.io.formats import condition_of, format_of, manifest_of
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.source import BlockSizes, Region, Source, StoredSource, regular_blocks
from kmeans_dask.model.model import Model
from kmeans_dask.solvers.assignment import InertiaAndSizes, SumCosts, final_sums
from kmeans_dask.solvers.sample_sizes import score_rows
from kmeans_dask.solvers.sampling import DrawResult, evaluation_draws, sample_seed
from kmeans_dask.solvers.statistics import CollectStatistics, CountMissing, splitters

#: The settings that take effect through the manifest, and so through each file's digest.
_LISTING = ("format", "version", "where", "date")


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
    manifest = manifest_of(path, format, version, condition_of(where, date))
    if manifest.condition and manifest.condition.uses_date:
        # Otherwise every file would count as new on each day.
        manifest = format_of(manifest).count_chosen(
            manifest, settings.get("fingerprint") != "content"
        )
    if not format_of(manifest).has_shards:
        raise SettingError(f"incremental needs a table or .npy files, and {path} is neither.")
    for role in ("weights", "reference"):
        name = settings.get(role)
        is_column = isinstance(name, str) and not is_path(name)
        if name is not None and not is_column:
            raise SettingError(f"With incremental, the {role} must be a column of the files.")
    markers = model_of(model).markers._asdict()
    if not format_of(manifest).is_table:
        del markers["null_values"]
    settings = markers | {key: value for key, value in settings.items() if value is not None}
    arguments = distances, n_nearest, random_state, listener or Listener()
    labeller = _Labeller(model, manifest, absolute(cache), settings, *arguments)
    # If most files have gone, the cached samples of the rest may be too small for the scores.
    points = labeller.label_all(may_reuse=True) or labeller.label_all(may_reuse=False)
    assert points is not None
    return points


def _needs_rows() -> SettingError:
    return SettingError(
        "This needs every row, or another model or settings than the files were labelled with. "
        "Use open_points, or leave output.incremental out."
    )


class _UnreadFiles(StoredSource):
    """The shape and the column names of labelled files whose rows are not read again."""

    def __init__(self, name: str, n_rows: int, n_features: int, schema: FileSchema) -> None:
        self.name = name
        self.shape = (n_rows,)
        self.n_features = n_features
        self.dtype = np.dtype(schema.dtype)
        self.feature_names = tuple(schema.feature_names) if schema.feature_names else None
        self.masked = schema.masked

    def block_sizes(self, rows: int) -> BlockSizes:
        """Return blocks that suit labels, which have one value for each row."""
        return regular_blocks(self.shape, (1,), most_chunk_rows(1))

    def read(self, region: Region) -> Array:
        raise _needs_rows()

    def probe(self) -> None:
        """Skip the check that workers can read the input, since no worker reads these files."""


class LabelledPoints(Points):
    """Points that return stored results of reductions, and never scan their files."""

    n_files: int
    n_files_read: int
    _folders: list[str]  #: The folder of each file's shard, in the order of the files.
    _row_shapes: dict[str, tuple[int, ...]]  #: The shape of one row in each cached result array.
    _traffic: Traffic
    _results: dict[Hashable, Any]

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
            sums = self.run(final_sums(self, reduction.assigner))
            return InertiaAndSizes(self.run(SumDistances(reduction.assigner)).cost, sums.counts)
        key = Query(reduction, self.transforms).key
        if key not in self._results:
            raise _needs_rows()
        return self._results[key]

    def _copy_labels(self, writing: WriteRows) -> None:
        labels: Any = writing.outputs[0].result
        self.run(SumDistances(labels.assigner))  # It raises unless this model labelled the files.
        targets = {output.target.basename: output.target for output in writing.outputs}
        if any(self._row_shapes.get(name) != array.shape[1:] for name, array in targets.items()):
            raise _needs_rows()
        shards.join_results(self._folders, targets)

    def traffic(self) -> Traffic:
        return self._traffic

    def forget_others(self) -> None:
        """Delete the cached results of all other files, models and settings."""
        shards.remove_other_shards(self._folders)


class _WarningsOnly(Listener):
    """A listener for the files after the first, whose notices would repeat the first one's."""

    def __init__(self, onward: Listener) -> None:
        self._onward = onward

    def notice(self, message: str) -> None:
        pass

    def warning(self, message: str) -> None:
        self._onward.warning(message)


class _Labeller:
    """Labels the new files of one input, and merges the statistics of all its files.

    A file's statistics are a list. It begins with the partial results of its column statistics and
    of its scores. Then come its clusters' sizes, and their exact sums of rows: in the input's units
    and, if those differ, as features.
    """

    def __init__(
        self,
        estimator: Clusterer,
        manifest: Manifest,
        cache: str,
        settings: dict[str, Any],
        distances: bool,
        n_nearest: int,
        random_state: int,
        listener: Listener,
    ) -> None:
        self.estimator = estimator
        self.model = model = model_of(estimator)
        self.manifest = manifest
        self.cache = cache
        self.settings = settings
        self.results = label_results(model, distances, n_nearest)
        self.random_state = random_state
        self.listener = listener
        self.traffic = Traffic()
        self.n_read = 0
        #: The transforms to the input's units and then, if those differ, to the features.
        self.stages: list[Transforms] = [
            *dict.fromkeys([split_encoding(model.transforms)[0], model.transforms])
        ]
        columns = CollectStatistics(manifest.name, has_weights="weights" in settings)
        self.column_queries = [Query(columns, transforms) for transforms in self.stages]
        self.column_queries += [Query(CountMissing(), ())] if model.imputes else []
        self.to_centres = SumDistances(model.assigner, model.assigner.centres)
        self.label_statistics = [self.to_centres, *statistics_of(model.assigner)]
        self.queries = [
            *self.column_queries,
            *(Query(statistic, model.transforms) for statistic in self.label_statistics),
        ]
        kinds = [type(query.reduction).__name__ for query in self.queries]
        given = [settings, estimator.missing, list(self.results), n_nearest, random_state, kinds]
        self.digest = digest_of(
            __version__,
            json.dumps(given, sort_keys=True, default=int),
            model.feature_names,
            digests(model.transforms),
            model.assigner.digest,
        )

    def label_all(self, may_reuse: bool) -> LabelledPoints | None:
        """Label the files that the cache lacks, and return points that stand for all the files.

        Return None if the cached samples have too few rows for the scores. If `may_reuse` is False,
        every file is labelled again, and the result is never None.
        """
        k, n_features = self.model.n_clusters, self.model.n_features
        pool = SamplePool(shards.kept_rows(k, n_features))
        totals: list[Any] = []
        schemas: list[FileSchema] = []
        folders, without_rows = [], []
        first_row = self.n_read = 0
        for file in map(self.manifest.only, self.manifest.files):
            folder = self._folder_of(file)
            # As in a full run, the first file says which columns are the features.
            columns = schemas[0].feature_names if schemas else None
            shard = shards.load_shard(folder) if may_reuse else None
            if shard and self._has_current_columns(shard.schema, schemas[:1]):
                seed = sample_seed(self.random_state)
                pool.add(shard.kept.moved_by(first_row - shard.first_row, seed))
            elif not (shard := self._label(file, folder, first_row, pool, columns)):
                without_rows += [] if schemas else [file]
                continue
            if schemas and shard.schema.feature_names != columns:
                raise DataError(f"{file} has other columns than the files before it. Correct it.")
            totals = self._merge(totals, shard.statistics, first_row)
            folders.append(folder)
            schemas.append(shard.schema)
            first_row += shard.n_rows
        if not folders:
            chosen = " that match `where`" * bool(self.manifest.condition)
            raise EmptyInputError(f"{self.manifest.name} has no rows{chosen}.")
        # Check the leading files without rows again, now that the columns are known. Only a
        # header that has those columns shows that such a file is not a failed download.
        for file in without_rows:
            self._label(file, self._folder_of(file), 0, pool, schemas[0].feature_names)
        kept = pool.joined()
        if may_reuse and kept.cap < math.inf and len(kept.sample.keys) <= score_rows(k, n_features):
            return None
        points = LabelledPoints(self._dataset(folders, first_row, schemas), self.listener)
        points.n_files, points.n_files_read = len(self.manifest.files), self.n_read
        points._folders, points._traffic, points._results = folders, self.traffic, {}
        points._row_shapes = {name: result.shape for name, result in self.results.items()}
        self._finalize(points, totals, kept)
        return points

    def _has_current_columns(self, schema: FileSchema, first: list[FileSchema]) -> bool:
        """Return whether a cached file was read with the feature columns that this run would read.

        The input's first file decides those columns. `first` holds that file's schema, or is empty
        if `schema` itself belongs to the first file.
        """
        if first:
            return schema.feature_names == first[0].feature_names
        return schema.chose_columns or bool(self.settings.get("columns"))

    def _folder_of(self, file: Manifest) -> str:
        state = file.digest(content=self.settings.get("fingerprint") == "content")
        return f"{self.cache}/file-{digest_of(self.digest, file.format, file.name, state)[:24]}"

    def _label(
        self,
        file: Manifest,
        folder: str,
        first_row: int,
        pool: SamplePool,
        columns: list[str] | None,
    ) -> Shard | None:
        """Label one file and write its shard to `folder`. Return None if the file has no rows.

        The folder's old contents are deleted, and the file's sampled rows are added to `pool`.
        `first_row` is the number of its first row in the whole input. `columns` names the features,
        or is None to let the settings and this file decide.
        """
        remove_folder(folder)
        make_folder(scratch := f"{folder}/scratch", parents=True)
        listener = _WarningsOnly(self.listener) if self.n_read else self.listener
        settings: dict[str, Any] = self.settings | ({"columns": columns} if columns else {})
        try:
            opened = open_points(file, convert_in=scratch, listener=listener, **settings)
        except EmptyInputError:
            remove_folder(folder)
            return None
        raw = open_like_fit(self.estimator, opened)
        if len(raw.shape) > 1:
            raise SettingError(f"incremental needs files of rows, and {file} holds a grid.")
        count, seed = min(pool.size, raw.n_rows) + 1, sample_seed(self.random_state)
        drawing = shards.DrawFromFile(count=count, cap=pool.cap, seed=seed, first_row=first_row)
        labels = f"{scratch}/labels.zarr"
        with raw, label_writing(self.model, self.results, raw, labels) as writing:
            if not self.n_read:
                raw.check_workers(folder)
            raw.plan(drawing, rescans=True, keep_inputs=True)
            statistics = self._scan(raw, writing)
            kept = pool.add(drawing.capped(raw.run(drawing).sample))
            self.traffic = accumulate_traffic(self.traffic, raw.traffic())
        shards.save_rows(raw.dataset, labels, folder)
        remove_folder(scratch)
        if self._folder_of(file) != folder:  # Reads check only the size and the time.
            raise InputNotReadyError(f"{file} changed while it was read. Try again later.")
        schema = FileSchema.of(raw.dataset, chose_columns=not columns)
        shards.save_shard(folder, shard := Shard(raw.n_rows, first_row, schema, statistics, kept))
        self.n_read += 1
        return shard

    def _scan(self, raw: Points, writing: WriteRows) -> list[Any]:
        """Return one file's statistics, from two scans of which the second writes its labels."""
        of_columns = raw.executor.partials(self.column_queries, raw.listener)
        summing = [
            SumInputs(self.model.assigner, splitters(raw.through(*stage), found), len(stage))
            for stage, found in zip(self.stages, of_columns, strict=False)
        ]
        reductions = [*self.label_statistics, *summing, writing]
        queries = [Query(reduction, self.model.transforms) for reduction in reductions]
        *partials, written = raw.executor.partials(queries, raw.listener)
        writing.finish(written)
        of_labels, sums = partials[: -len(summing)], partials[-len(summing) :]
        # Each file's limbs have their own scale, so the sums are stored in a form without one.
        exact_sums = (ExactSum.of(own.limbs.swapaxes(0, 1)) for own in sums)
        return [*of_columns, *of_labels, sums[0].counts, *exact_sums]

    def _merge(self, totals: list[Any], statistics: list[Any], first_row: int) -> list[Any]:
        """Return the `totals` of the earlier files, merged with one more file's statistics.

        `first_row` is the number of that file's first row in the whole input.
        """
        if not totals:
            return statistics
        merged = []
        for (reduction, _), total, partial in zip(self.queries, totals, statistics, strict=False):
            if isinstance(reduction, Statistic):
                partial = reduction.renumbered(partial, first_row)
            merged.append(reduction.merge(total, partial))
        sums = zip(totals[len(merged) :], statistics[len(merged) :], strict=True)
        return merged + [total + own for total, own in sums]

    def _finalize(self, raw: LabelledPoints, totals: list[Any], kept: CappedSample) -> None:
        """Store in `raw` the result of each reduction that `assess` runs, so that it needs no scan.

        `totals` are the merged statistics of all the files, and `kept` is their combined sample.
        """
        model, assigner = self.model, self.model.assigner
        for (reduction, transforms), total in zip(self.queries, totals, strict=False):
            raw.through(*transforms).remember(reduction, reduction.finish(total))
        counts, *exact_sums = totals[len(self.queries) :]
        points, all_sums = raw.through(*model.transforms), [_limbs(s, counts) for s in exact_sums]
        for stage, sums in zip(self.stages, all_sums, strict=True):
            points.remember(SumInputs(assigner, sums.splitters, len(stage)), sums)
        points.remember(final_sums(points, assigner), all_sums[-1])
        means = raw.backend.means(all_sums[-1], assigner.centres)
        weights, to_centres = exact_sums[-1].rounded()[:, -1], points.run(self.to_centres)
        to_means = _distances_to_means(points, model, means, weights, to_centres, kept)
        points.remember(SumDistances(assigner, means), to_means)
        for draw in evaluation_draws(raw, model.n_clusters, self.random_state, model.has_kernel):
            is_whole = kept.cap == math.inf
            size = draw.size if is_whole else min(draw.size, len(kept.sample.keys) - 1)
            raw.remember(
                draw, DrawResult(draw.first(size, DrawResult(kept.sample, 0)), int(counts.sum()))
            )

    def _dataset(self, folders: list[str], n_rows: int, schemas: list[FileSchema]) -> Dataset:
        name, model = self.manifest.name, self.model
        schema = schemas[0]._replace(dtype=np.result_type(*(own.dtype for own in schemas)).str)
        rows = _UnreadFiles(name, n_rows, model.n_features, schema)
        sources: dict[str, Source] = dict.fromkeys(schema.roles, rows)
        columns = shards.cached_columns(name, folders, schema)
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


def _distances_to_means(
    points: Points,
    model: Model,
    means: Array,
    cluster_weights: Array,
    to_centres: Distances,
    kept: CappedSample,
) -> Distances:
    """Return the rows' total distances to their clusters' means, without reading the rows.

    Every new row moves the means, so these totals cannot be cached. If the sample has all the rows,
    it gives them exactly. Otherwise the squared distances follow from those to the centres, and the
    sample estimates how much the distances themselves change between the centre and the mean.

    `to_centres` has the same totals for the model's centres, and `kept` is the cached sample.
    """
    backend, assigner, k = points.backend, model.assigner, model.n_clusters
    _, sample = kept.sample.after_transforms(model.transforms, backend)
    labels, weights = assigner.labels(sample.rows, backend), sample.weights
    squares = backend.own_costs(sample.rows, means, labels)
    if kept.cap == math.inf:
        by_cluster = backend.totals_by_label(weights * np.sqrt(squares), labels, k)
        return Distances(backend.total(weights * squares), by_cluster)
    savings = cluster_weights * np.square(means - assigner.centres).sum(axis=1)
    changes = np.sqrt(squares) - np.sqrt(backend.own_costs(sample.rows, assigner.centres, labels))
    weights = weights / np.minimum(1, weights * kept.cap)
    sampled = np.bincount(labels, weights, k)
    mean_changes = np.bincount(labels, weights * changes, k) / np.where(sampled > 0, sampled, 1)
    return Distances(
        to_centres.cost + ExactSum.of(-savings),
        to_centres.by_cluster + ExactSum.of((cluster_weights * mean_changes)[None]),
    )
