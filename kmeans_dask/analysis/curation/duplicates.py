"""Near-duplicates within clusters."""

import itertools
import math
import uuid
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task

from kmeans_dask.analysis.curation.copies import BucketComparer, Copies, most_cost_for
from kmeans_dask.data.source import Region, region_shape, regions, row_indices
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.exact.arrays import Array, ceil_div
from kmeans_dask.locations import Location, absolute
from kmeans_dask.model.model import Model
from kmeans_dask.model.results import Labels
from kmeans_dask.runtime import settings, surroundings
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.executors.graphs import Supply
from kmeans_dask.runtime.passes import Workspace
from kmeans_dask.runtime.per_row import PerRow
from kmeans_dask.runtime.points import Points
from kmeans_dask.runtime.reading import Reader
from kmeans_dask.runtime.regrouping import (
    Regroup,
    Run,
    make_scratch,
    remove_scratch,
    run_bytes,
    scratch_in,
    stretches_of,
)
from kmeans_dask.runtime.steps import Steps
from kmeans_dask.runtime.view import View

#: Buckets are uneven, so there are enough for the usual one to fill this share of a run.
_BUCKETS_PER_RUN = 2


def find_duplicates(
    model: Clusterer, X: Any, threshold: float = 0.05, *, scratch: Location | None = None
) -> Any:
    """For each row, the first earlier row of its own cluster within `threshold`, or -1.

    `threshold` is a distance as `transform` gives it. The result is exact, and lazy as `predict`
    is. The features pass through files under `scratch`, a folder or URL that all the workers share.
    By default that is Dask's temporary folder.
    """
    fitted, points = model_of(model), open_like_fit(model, X)
    threshold = checks.real("threshold", threshold)
    points.source.refuse_sparse("find_duplicates")
    parent = absolute(scratch or surroundings.local_folder())
    if not points.in_memory:
        return points.source.placed(_lazy(points, fitted, threshold, parent))
    with points.view() as raw:
        copies = copies_in(raw.through(*fitted.steps), fitted, threshold, parent)
    return points.source.placed(copies.originals_of(np.arange(points.n_rows)))


@dataclass(frozen=True, eq=False)
class DuplicateOf(PerRow):
    copies: Copies
    dtype = np.int64

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        return self.copies.originals_of(chunk.indices)


def _plan(
    model: Model, threshold: float, n_bytes: int, limit: int, threads: int
) -> tuple[Regroup, BucketComparer]:
    if model.has_kernel:
        raise SettingError(
            "A kernel brings distinct rows together, so its distances show no duplicates. "
            "Use a model without a kernel."
        )
    size, metric = run_bytes(limit, threads), model.assigner.metric
    n_buckets = min(max(_BUCKETS_PER_RUN * ceil_div(n_bytes, size), threads), model.n_clusters)
    most_cost = most_cost_for(threshold, metric)
    comparer = BucketComparer(settings.current_device(), metric.norm, most_cost, size)
    return Regroup(Labels(model.assigner), n_buckets, size, ""), comparer


def copies_in(view: View, model: Model, threshold: float, parent: str) -> Copies:
    """In one read. `parent` is where the scratch folder goes."""
    load, executor = view.load, view.executor
    n_bytes = view.n_rows * load.n_features * load.itemsize
    regroup, comparer = _plan(model, threshold, n_bytes, executor.memory.limit, load.threads)
    with scratch_in(parent) as folder, executor.stage():
        runs = view.run(replace(regroup, folder=folder))
        buckets = (stretches_of(bucket, runs) for bucket in range(regroup.n_buckets))
        return Copies.joined(list(executor.map(comparer, buckets)))


@dataclass(frozen=True)
class _Graph:
    """The same work as `copies_in`, as the functions of a Dask graph."""

    reader: Reader
    steps: Steps
    roles: tuple[str, ...]
    regroup: Regroup
    comparer: BucketComparer

    def write(self, folder: str, blocks: list[Region], *supplied: Array) -> list[Run]:
        workspace, values = Workspace(self.reader.device), iter(supplied)
        writer = replace(self.regroup, folder=folder).start(workspace)
        for region in blocks:
            given = {role: next(values) for role in self.roles}
            for chunk in self.reader.chunks(region, given, self.steps):
                writer.add(chunk)
                workspace.shared.clear()
        return writer.result()

    def compare(self, bucket: int, runs: list[Run]) -> Copies:
        return self.comparer(stretches_of(bucket, runs))


def _all_runs(*runs: list[Run]) -> list[Run]:
    return list(itertools.chain(*runs))


def _all_copies(folder: str, *found: Copies) -> Copies:
    remove_scratch(folder)
    return Copies.joined(list(found))


def _of_block(shape: tuple[int, ...], region: Region, copies: Copies) -> Array:
    places = np.arange(math.prod(region_shape(region)))
    return copies.originals_of(row_indices(shape, region, places)).reshape(region_shape(region))


def _lazy(points: Points, model: Model, threshold: float, parent: str) -> Any:
    import dask.array as da

    dataset, sizes = points.dataset.without("reference"), points.block_sizes
    threads = surroundings.threads()
    n_bytes = dataset.bytes_as(8 * model.width) if model.steps else dataset.nbytes
    limit = points.memory(threads, surroundings.least_memory_limit()).limit
    regroup, comparer = _plan(model, threshold, n_bytes, limit, threads)
    (graph, supplied), blocks = Supply.of(dataset, sizes), regions(sizes)
    name = f"kmeans-duplicates-{uuid.uuid4().hex}"

    def add(key: Any, function: Any, *arguments: Any) -> Any:
        graph[key] = Task(key, function, *arguments)
        return graph[key].ref()

    reader = Reader(dataset, comparer.device)
    work = DataNode(
        f"model-{name}", _Graph(reader, model.steps, tuple(supplied), regroup, comparer)
    )
    graph[work.key] = work
    folder = add(f"scratch-{name}", make_scratch, parent)
    step, written = max(1, len(blocks) * regroup.run_bytes // n_bytes), []
    for start in range(0, len(blocks), step):
        numbers = range(start, min(start + step, len(blocks)))
        values = (column[number] for number in numbers for column in supplied.values())
        own = blocks[start : start + step]
        written.append(
            add((f"write-{name}", start), _Graph.write, work.ref(), folder, own, *values)
        )
    runs = add(f"runs-{name}", _all_runs, *written)
    found = [
        add((f"compare-{name}", bucket), _Graph.compare, work.ref(), bucket, runs)
        for bucket in range(regroup.n_buckets)
    ]
    copies = add(f"copies-{name}", _all_copies, folder, *found)
    places = itertools.product(*(range(len(side)) for side in sizes))
    for place, region in zip(places, blocks, strict=True):
        add((name, *place), _of_block, points.shape, region, copies)
    return da.Array(graph, name, sizes, meta=np.empty((0,) * len(sizes), np.int64))
