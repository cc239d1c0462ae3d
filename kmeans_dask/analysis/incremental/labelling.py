"""`open_incrementally`: labelling the files that are new, and joining them with the rest."""

import functools
import json
import operator
from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask import __version__, defaults
from kmeans_dask.analysis.incremental import shards
from kmeans_dask.analysis.incremental.columns import (
    copy_columns,
    copy_results,
    exported,
    kept_columns,
    layout_of,
)
from kmeans_dask.analysis.incremental.points import LabelledPoints, Unread
from kmeans_dask.analysis.incremental.recall import Memory
from kmeans_dask.analysis.incremental.samples import DrawFromFile, Pool, kept_rows
from kmeans_dask.analysis.incremental.shards import Layout, Shard
from kmeans_dask.analysis.incremental.tallies import Tallies, tallies_of
from kmeans_dask.analysis.labelling import label_results, label_writing
from kmeans_dask.analysis.sample import sample_seed
from kmeans_dask.data.dataset import Dataset, most_chunk_rows
from kmeans_dask.data.formats import format_of, manifest_of
from kmeans_dask.data.manifest import Manifest
from kmeans_dask.data.source import Source
from kmeans_dask.data.spreading import wherever_possible
from kmeans_dask.errors import DataError, EmptyInputError, InputNotReadyError, SettingError
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.events import Listener
from kmeans_dask.locations import Location, absolute, is_path
from kmeans_dask.locations.writing import make_folder, remove_folder
from kmeans_dask.runtime.points import Points, open_points
from kmeans_dask.runtime.spreading import on_workers
from kmeans_dask.runtime.steps import digest_of, digests
from kmeans_dask.runtime.traffic import Traffic, in_turn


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
            digests(model.steps),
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
            shard = shards.load_shard(folder) if may_reuse else None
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
            tallies = tallies_of(raw.through(*self.model.steps), self.model.assigner, writing)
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
        shards.save_shard(folder, shard)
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
        dataset = Dataset(sources, chunk_rows, skips, ids, tuple(columns), self.model.takes_gaps)
        return replace(dataset, markers=self.model.markers)


def _keep_rows(points: Points, labels: str, folder: str) -> None:
    n_rows = points.n_rows
    copies = [functools.partial(copy_results, labels, n_rows, f"{folder}/{shards.RESULTS}")]
    if columns := exported(points.dataset):
        copies.append(
            functools.partial(copy_columns, columns, n_rows, f"{folder}/{shards.COLUMNS}")
        )
    list(wherever_possible(on_workers, operator.call, copies))
