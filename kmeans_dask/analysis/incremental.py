"""An executor that answers an assessment's passes from the shards, and reads no rows.

Points that stand for files which have been labelled, and are not read again.

`open_incrementally`: labelling the files that are new, and joining them with the rest.
"""

import contextlib
import functools
import json
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kmeans_dask import __version__, defaults
from kmeans_dask.analysis import incremental_cache
from kmeans_dask.analysis.description import SumInputs
from kmeans_dask.analysis.incremental_cache import (
    DrawFromFile,
    Kept,
    Layout,
    Pool,
    Shard,
    Tallies,
    copy_columns,
    copy_results,
    exported,
    join_results,
    kept_columns,
    kept_rows,
    layout_of,
    tallies_of,
)
from kmeans_dask.analysis.labels import label_results, label_writing
from kmeans_dask.analysis.scores import (
    Agreement,
    Spreads,
    SumSpreads,
    TypicalRows,
    sample_seed,
    score_rows,
)
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.backends.reference.sums import ExactSum
from kmeans_dask.engine.chunks import Transforms, begins_with, digest_of, digests
from kmeans_dask.engine.config import current_backend
from kmeans_dask.engine.executor import ThreadExecutor
from kmeans_dask.engine.points import Points, View, on_workers, open_points
from kmeans_dask.engine.reductions import Reduction, Traffic, in_turn
from kmeans_dask.engine.row_results import WriteRows
from kmeans_dask.errors import DataError, EmptyInputError, InputNotReadyError, SettingError
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.events import Listener
from kmeans_dask.io.atomic import make_folder, remove_folder
from kmeans_dask.io.dataset import Dataset, most_chunk_rows
from kmeans_dask.io.filesystems import Location, absolute, is_path
from kmeans_dask.io.formats import format_of, manifest_of
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.resources import wherever_possible
from kmeans_dask.io.source import BlockSizes, Region, Source, StoredSource, regular_blocks
from kmeans_dask.model.model import Model
from kmeans_dask.solvers.assignment import Costed, SumClusters, SumCosts, Summed
from kmeans_dask.solvers.sampling import Draw, Picked, Sample
from kmeans_dask.solvers.statistics import CollectStatistics, CountMissing


@dataclass(frozen=True, eq=False)
class Memory:
    """Of all the files together."""

    model: Model
    seed: int  #: Of the sample.
    tallies: Tallies
    kept: Kept
    folders: list[str]
    sizes: list[int]  #: Each file's rows.
    results: dict[str, tuple[int, ...]]  #: The arrays of labels, and the shape of a row in each.


def needs_rows() -> SettingError:
    return SettingError(
        "This needs every row, or another model or settings than the files were labelled with. "
        "Use open_points, or leave output.incremental out."
    )


class Recall(ThreadExecutor):
    def __init__(self, dataset: Dataset, memory: Memory) -> None:
        super().__init__(dataset, current_backend(), threads=1)
        self._memory = memory

    def expect(self, reduction: Reduction[Any, Any], transforms: Transforms) -> None:
        """There is no read to join."""

    def run(self, reductions: Sequence[Reduction[Any, Any]], transforms: Transforms) -> list[Any]:
        model = self._memory.model
        assigners = {
            getattr(reduction, "assigner", model.assigner).digest for reduction in reductions
        }
        has_our_transforms = begins_with(digests(model.transforms), digests(transforms))
        if assigners != {model.assigner.digest} or not has_our_transforms:
            raise needs_rows()
        return [self._answer(reduction, len(transforms)) for reduction in reductions]

    def _answer(self, reduction: Reduction[Any, Any], depth: int) -> Any:
        memory, tallies = self._memory, self._memory.tallies
        inputs, features = tallies.stages[0], tallies.stages[-1]
        match reduction:
            case CollectStatistics():
                stage = features if depth == len(memory.model.transforms) else inputs
                return reduction.finish(stage.profile)
            case CountMissing():
                return tallies.gaps
            case SumClusters():
                return Summed(tallies.cluster_sums(features), 0)
            case SumInputs():
                return tallies.cluster_sums(inputs)
            case SumCosts(about=None):
                return Costed(tallies.spreads.inertia, tallies.counts)
            case SumSpreads():
                return self._spreads_about(reduction)
            case TypicalRows():
                return reduction.finish(tallies.typical)
            case Agreement():
                return reduction.finish(tallies.contingency)
            case Draw(seed=memory.seed, score=None) if depth == 0:
                return Picked(self._drawn(reduction), int(tallies.counts.sum()))
            case WriteRows():
                return self._join_labels(reduction)
        raise needs_rows()

    def _drawn(self, draw: Draw) -> Sample:
        sample, cap = self._memory.kept
        size = draw.size if cap == math.inf else min(draw.size, len(sample.keys) - 1)
        return draw.first(size, Picked(sample, 0))

    def _spreads_about(self, reduction: SumSpreads) -> Spreads:
        """Every new row moves the means, so distances to them cannot be kept.

        Their squares follow from those to the centres. For the distances themselves, the kept rows
        show what the way from the centre to the mean adds, which is exact if they are all the rows.
        """
        (sample, cap), tallies, backend = self._memory.kept, self._memory.tallies, self.backend
        assigner, k, known = reduction.assigner, reduction.assigner.n_clusters, tallies.spreads
        _, sample = sample.images(self._memory.model.transforms, backend)
        labels, weights = assigner.labels(sample.rows, backend), sample.weights
        squares = backend.own_costs(sample.rows, reduction.means, labels)
        if cap == math.inf:
            within = backend.total(weights * squares)
            distances = backend.totals_by_label(weights * np.sqrt(squares), labels, k)
            return known._replace(squares_about_means=within, distances_to_means=distances)
        masses = tallies.stages[-1].sums.rounded()[:, -1]
        moves = masses * np.square(reduction.means - assigner.centres).sum(axis=1)
        gains = np.sqrt(squares) - np.sqrt(backend.own_costs(sample.rows, assigner.centres, labels))
        weights = weights / np.minimum(1, weights * cap)
        sampled = np.bincount(labels, weights, k)
        mean_gains = np.bincount(labels, weights * gains, k) / np.where(sampled > 0, sampled, 1)
        return known._replace(
            squares_about_means=known.squares_about_means + ExactSum.of(-moves),
            distances_to_means=known.distances_to_means + ExactSum.of((masses * mean_gains)[None]),
        )

    def _join_labels(self, writing: WriteRows) -> None:
        memory = self._memory
        targets = {output.target.basename: output.target for output in writing.outputs}
        if any(memory.results.get(name) != array.shape[1:] for name, array in targets.items()):
            raise needs_rows()
        join_results(memory.folders, targets)


class Unread(StoredSource):
    def __init__(self, name: str, n_rows: int, n_features: int, layout: Layout) -> None:
        self.name = name
        self.shape = (n_rows,)
        self.n_features = n_features
        self.dtype = np.dtype(layout.dtype)
        self.feature_names = tuple(layout.feature_names) if layout.feature_names else None
        self.masked = layout.masked

    def block_sizes(self, rows: int) -> BlockSizes:
        """Only labels are cut by them, which have one value a row."""
        return regular_blocks(self.shape, (1,), most_chunk_rows(1))

    def read(self, region: Region) -> Array:
        raise needs_rows()

    def probe(self) -> None:
        """No worker reads it."""


class LabelledPoints(Points):
    """From `open_incrementally`. Of its `n_files`, it has read `n_files_read`."""

    n_files: int
    n_files_read: int

    def __init__(
        self, dataset: Dataset, listener: Listener, memory: Memory, traffic: Traffic
    ) -> None:
        super().__init__(dataset, listener)
        self._memory = memory
        self._traffic = traffic

    @property
    def has_enough_rows(self) -> bool:
        """For the scores' sample. Where most files have gone, the rest may have kept too few."""
        sample, cap = self._memory.kept
        wanted = score_rows(self._memory.model.n_clusters, self.n_features)
        return cap == math.inf or len(sample.keys) > wanted

    @contextlib.contextmanager
    def view(self) -> Iterator[View]:
        with Recall(self.dataset, self._memory) as executor:
            yield View(executor, self.listener)

    def traffic(self) -> Traffic:
        return self._traffic

    def forget_others(self) -> None:
        """Remove from the cache what it holds of other files, models and settings."""
        incremental_cache.remove_others(
            self._memory.folders[0].rpartition("/")[0], self._memory.folders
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
) -> LabelledPoints:
    """Label those files of an input that the folder `cache` does not hold yet, and keep them there.

    The points stand for all the files in `assess`, `write_labels`, `export_labels`, `scene_of` and
    the measures of drift, with this model and these arguments. `settings` are `open_points`'s.
    """
    manifest = manifest_of(path, settings.pop("format", None), settings.pop("version", None))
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
    points = labeller.points_of(may_reuse=True)
    return points if points.has_enough_rows else labeller.points_of(may_reuse=False)


class _WarningsOnly(Listener):
    """Each file would repeat the first one's notices."""

    def __init__(self, onward: Listener) -> None:
        self._onward = onward

    def notice(self, message: str) -> None:
        pass

    def warning(self, message: str) -> None:
        self._onward.warning(message)


class _Labeller:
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
        self.name = manifest.name
        self.cache = cache
        self.settings = settings
        self.results = label_results(model, distances, n_nearest)
        self.seed = sample_seed(random_state)
        self.listener = listener
        self.traffic = Traffic()
        self.n_read = 0
        given = json.dumps(
            [settings, estimator.missing, list(self.results), n_nearest], sort_keys=True
        )
        self.digest = digest_of(
            __version__,
            given,
            self.seed,
            model.feature_names,
            digests(model.transforms),
            model.assigner.digest,
        )

    def points_of(self, may_reuse: bool) -> LabelledPoints:
        pool = Pool(kept_rows(self.model.n_clusters, self.model.n_features))
        total: Tallies | None = None
        layouts: list[Layout] = []
        folders, sizes = [], []
        first_row = self.n_read = 0
        for file in map(self.manifest.only, self.manifest.files):
            folder = self._folder_of(file)
            # As in a full run, the first file says which columns are the features.
            columns = layouts[0].feature_names if layouts else None
            shard = incremental_cache.load_shard(folder) if may_reuse else None
            if shard and self._has_columns(shard.layout, layouts[:1]):
                pool.add(shard.kept.moved_by(first_row - shard.first_row, self.seed))
            elif not (shard := self._label(file, folder, first_row, pool, columns)):
                continue
            if layouts and shard.layout.feature_names != columns:
                raise DataError(f"{file} has other columns than the files before it. Correct it.")
            tallies = shard.tallies.from_row(first_row)
            total = tallies if total is None else total.plus(tallies, self.model.assigner)
            folders.append(folder)
            sizes.append(shard.n_rows)
            layouts.append(shard.layout)
            first_row += shard.n_rows
        if total is None:
            raise EmptyInputError(f"{self.name} has no rows.")
        shapes = {name: result.shape for name, result in self.results.items()}
        memory = Memory(self.model, self.seed, total, pool.joined(), folders, sizes, shapes)
        points = LabelledPoints(self._dataset(memory, layouts), self.listener, memory, self.traffic)
        points.n_files, points.n_files_read = len(self.manifest.files), self.n_read
        return points

    def _has_columns(self, layout: Layout, first: list[Layout]) -> bool:
        """Whether a shard was read as it would be now."""
        if first:
            return layout.feature_names == first[0].feature_names
        return layout.chose_columns or bool(self.settings.get("columns"))

    def _folder_of(self, file: Manifest) -> str:
        state = file.digest(content=self.settings.get("fingerprint") == "content")
        return f"{self.cache}/file-{digest_of(self.digest, file.format, file.name, state)[:24]}"

    def _label(
        self, file: Manifest, folder: str, first_row: int, pool: Pool, columns: list[str] | None
    ) -> Shard | None:
        """None if the file has no rows."""
        remove_folder(folder)
        make_folder(scratch := f"{folder}/scratch", parents=True)
        listener = _WarningsOnly(self.listener) if self.n_read else self.listener
        settings: dict[str, Any] = self.settings | ({"columns": columns} if columns else {})
        try:
            opened = open_points(file, convert_in=scratch, listener=listener, **settings)
        except EmptyInputError:
            remove_folder(folder)
            return None
        points = open_like_fit(self.estimator, opened)
        if len(points.shape) > 1:
            raise SettingError(f"incremental needs files of rows, and {file} holds a grid.")
        count = min(pool.size, points.n_rows) + 1
        drawing = DrawFromFile(count=count, cap=pool.cap, seed=self.seed, first_row=first_row)
        labels = f"{scratch}/labels.zarr"
        with (
            points.view() as raw,
            label_writing(self.model, self.results, points, labels) as writing,
        ):
            if not self.n_read:
                points.check_workers(folder)
            raw.executor.expect_rereads()
            raw.executor.expect_looking_back()
            raw.expect(drawing)
            tallies = tallies_of(raw.through(*self.model.transforms), self.model.assigner, writing)
            kept = pool.add(drawing.kept(raw.run(drawing).sample))
            self.traffic = in_turn(self.traffic, points.traffic())
        _keep_rows(points, labels, folder)
        remove_folder(scratch)
        if self._folder_of(file) != folder:  # Reads confirm only the size and the time.
            raise InputNotReadyError(f"{file} changed while it was read. Try again later.")
        shard = Shard(
            points.n_rows,
            first_row,
            layout_of(points.dataset, chose_columns=not columns),
            tallies,
            kept,
        )
        incremental_cache.save_shard(folder, shard)
        self.n_read += 1
        return shard

    def _dataset(self, memory: Memory, layouts: list[Layout]) -> Dataset:
        layout = layouts[0]._replace(dtype=np.result_type(*(own.dtype for own in layouts)).str)
        rows = Unread(self.name, sum(memory.sizes), self.model.n_features, layout)
        sources: dict[str, Source] = dict.fromkeys(layout.roles, rows)
        columns = kept_columns(self.name, memory.folders, layout)
        ids = columns.pop(0) if layout.id_name is not None else None
        skips = "skip" in (self.estimator.missing, self.settings.get("missing"))
        chunk_rows = most_chunk_rows(1)
        dataset = Dataset(sources, chunk_rows, skips, ids, tuple(columns), self.model.imputes)
        return replace(dataset, markers=self.model.markers)


def _keep_rows(points: Points, labels: str, folder: str) -> None:
    n_rows = points.n_rows
    copies = [
        functools.partial(copy_results, labels, n_rows, f"{folder}/{incremental_cache.RESULTS}")
    ]
    if columns := exported(points.dataset):
        copies.append(
            functools.partial(
                copy_columns, columns, n_rows, f"{folder}/{incremental_cache.COLUMNS}"
            )
        )
    list(wherever_possible(on_workers, operator.call, copies))
