"""Curate rows with a fitted model: find near-duplicates, and sample evenly over the clusters.

To find duplicates, one scan shuffles the rows into scratch files, in buckets of whole clusters (see
engine/shuffle.py). The rows of each bucket are then compared within their clusters.
"""

import functools
import itertools
import math
import operator
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import DataNode, Task

from kmeans_dask import defaults
from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, ceil_div, derive, frozen, uniforms
from kmeans_dask.backends.reference.distances import SLACK, SMALLEST_DISTANCE, Norm
from kmeans_dask.engine import config
from kmeans_dask.engine.chunks import Chunk, Reader, Transforms
from kmeans_dask.engine.executor import InputBlocks
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import ChunkReduction, Workspace
from kmeans_dask.engine.row_results import PerRow
from kmeans_dask.engine.shuffle import (
    Regroup,
    RunFile,
    RunSegment,
    bucket_segments,
    make_scratch,
    remove_scratch,
    run_bytes,
    scratch_in,
)
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.io.filesystems import Location, absolute
from kmeans_dask.io.source import Region, region_shape, regions, row_indices
from kmeans_dask.model.assigners import Assigner, Labels, Metric
from kmeans_dask.model.model import Model
from kmeans_dask.progress import tracked
from kmeans_dask.solvers.sampling import LowestByGroup, RowsByGroup, ranks_within


def find_duplicates(
    model: Clusterer, X: Any, threshold: float = 0.05, *, scratch: Location | None = None
) -> Any:
    """Find, for each row, the first earlier row of the same cluster that lies within a threshold.

    The search is exact within each cluster. Two near rows in different clusters are not found.

    Parameters
    ----------
    model : estimator
        A fitted clustering estimator without a kernel.
    X : array-like, path or Points
        The rows, which must be dense.
    threshold : float, default=0.05
        The largest distance between duplicates, in the units of `model.transform`.
    scratch : path or None, default=None
        A folder or URL that all the workers share. The rows' features pass through temporary files
        there. None means Dask's temporary folder.

    Returns
    -------
    array of int64
        For each row, the number of the row that it duplicates, or -1. As with `predict`, the array
        is lazy unless X is in memory.

    Examples
    --------
    >>> from kmeans_dask import KMeans, find_duplicates
    >>> X = [[0.0], [1.0], [0.01], [9.0], [9.0]]
    >>> find_duplicates(KMeans(2).fit(X), X).tolist()
    [-1, -1, 0, -1, 3]
    """
    fitted, points = model_of(model), open_like_fit(model, X)
    threshold = checks.real("threshold", threshold)
    points.source.require_dense("find_duplicates")
    parent = absolute(scratch or config.local_folder())
    if not points.in_memory:
        return points.source.placed(_lazy_duplicates(points, fitted, threshold, parent))
    with points as raw:
        duplicates = duplicates_in(raw.through(*fitted.transforms), fitted, threshold, parent)
    return points.source.placed(duplicates.originals_of(np.arange(points.n_rows)))


@dataclass(frozen=True, eq=False)
class DuplicateRows(PerRow):
    """The rows that duplicate an earlier row, each with the number of that earlier row.

    Written with the labels, it gives the array `duplicate_of`, which has -1 for all other rows.
    """

    rows: Array  #: Their numbers, in ascending order.
    originals: Array  #: For each, the number of the row that it duplicates.
    dtype = np.int64

    @classmethod
    def joined(cls, found: list["DuplicateRows"]) -> "DuplicateRows":
        """Return the union of duplicates that were found among different rows."""
        none = np.empty(0, np.int64)
        rows = np.concatenate([none, *(own.rows for own in found)])
        originals = np.concatenate([none, *(own.originals for own in found)])
        order = np.argsort(rows)
        return cls(rows[order], originals[order])

    def originals_of(self, indices: Array) -> Array:
        """Return the row that each of the given rows duplicates, or -1."""
        if not len(self.rows):
            return np.full(len(indices), -1)
        positions = np.minimum(np.searchsorted(self.rows, indices), len(self.rows) - 1)
        return np.where(self.rows[positions] == indices, self.originals[positions], -1)

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        return self.originals_of(chunk.indices)


def duplicates_in(points: Points, model: Model, threshold: float, parent: str) -> DuplicateRows:
    """Find the duplicates among transformed rows in one scan, with scratch files under `parent`.

    A duplicate lies within the distance `threshold` of an earlier row of its own cluster.
    """
    workload, executor = points.workload, points.executor
    n_bytes = points.n_rows * workload.n_features * workload.itemsize
    shuffle, comparer = _plan_search(
        model, threshold, n_bytes, executor.memory.limit, workload.threads
    )
    with scratch_in(parent) as folder, executor.stage():
        runs = points.run(replace(shuffle, folder=folder))
        buckets = (bucket_segments(bucket, runs) for bucket in range(shuffle.n_buckets))
        found = tracked(executor.map(comparer, buckets), "Comparing", shuffle.n_buckets, "buckets")
        return DuplicateRows.joined(list(found))


def _lazy_duplicates(points: Points, model: Model, threshold: float, parent: str) -> Any:
    """Return a Dask array with, for each row, the number of the row that it duplicates, or -1.

    `points` are the rows before the model's transforms. Computing the array writes scratch files
    under the folder `parent`.
    """
    import dask.array as da

    dataset, sizes = points.dataset.without("reference"), points.block_sizes
    threads = config.threads()
    n_bytes = dataset.bytes_as(8 * model.width) if model.transforms else dataset.nbytes
    limit = points.memory(threads, config.least_memory_limit()).limit
    shuffle, comparer = _plan_search(model, threshold, n_bytes, limit, threads)
    (graph, supplied), blocks = InputBlocks.of(dataset, sizes), regions(sizes)
    name = f"kmeans-duplicates-{uuid.uuid4().hex}"

    def add(key: Any, function: Any, *arguments: Any) -> Any:
        graph[key] = Task(key, function, *arguments)
        return graph[key].ref()

    # The model is in one node of the graph, so that it is not copied into every task.
    reader = Reader(dataset, comparer.backend)
    writer = functools.partial(_shuffle_blocks, shuffle, reader, model.transforms, tuple(supplied))
    graph[f"model-{name}"] = node = DataNode(f"model-{name}", writer)
    folder = add(f"scratch-{name}", make_scratch, parent)
    step, written = max(1, len(blocks) * shuffle.run_bytes // n_bytes), []
    for start in range(0, len(blocks), step):
        numbers = range(start, min(start + step, len(blocks)))
        arrays = (of_role[number] for number in numbers for of_role in supplied.values())
        arguments = folder, blocks[start : start + step], *arrays
        written.append(add((f"write-{name}", start), operator.call, node.ref(), *arguments))
    runs = add(f"runs-{name}", _all_runs, *written)
    found = [
        add((f"compare-{name}", bucket), comparer.compare_bucket, bucket, runs)
        for bucket in range(shuffle.n_buckets)
    ]
    duplicates = add(f"copies-{name}", _join_and_clean_up, folder, *found)
    for index, region in zip(np.ndindex(*map(len, sizes)), blocks, strict=True):
        add((name, *index), _originals_in_block, points.shape, region, duplicates)
    return da.Array(graph, name, sizes, meta=np.empty((0,) * len(sizes), np.int64))


def _shuffle_blocks(
    shuffle: Regroup,
    reader: Reader,
    transforms: Transforms,
    roles: tuple[str, ...],
    folder: str,
    blocks: list[Region],
    *supplied: Array,
) -> list[RunFile]:
    """Transform the rows of some blocks, and write them by cluster to scratch files in `folder`.

    `roles` names the sources, such as the rows or the weights, whose blocks Dask passes in.
    `supplied` has those arrays: one for each role of the first block, then of the second, and so
    on.
    """
    workspace, arrays = Workspace(reader.backend), iter(supplied)
    writer = replace(shuffle, folder=folder).start(workspace)
    for region in blocks:
        for chunk in reader.chunks(region, {role: next(arrays) for role in roles}, transforms):
            writer.add(chunk)
            workspace.shared.clear()
    return writer.result()


def _all_runs(*runs: list[RunFile]) -> list[RunFile]:
    return list(itertools.chain(*runs))


def _join_and_clean_up(folder: str, *found: DuplicateRows) -> DuplicateRows:
    remove_scratch(folder)
    return DuplicateRows.joined(list(found))


def _originals_in_block(shape: tuple[int, ...], region: Region, duplicates: DuplicateRows) -> Array:
    indices = row_indices(shape, region, np.arange(math.prod(region_shape(region))))
    return duplicates.originals_of(indices).reshape(region_shape(region))


#: Buckets differ in size, so there are enough of them for an average one to fill half a run.
_BUCKETS_PER_RUN = 2


def _plan_search(
    model: Model, threshold: float, n_bytes: int, limit: int, threads: int
) -> tuple[Regroup, "_BucketComparer"]:
    """Return the two steps of a search for duplicates. Raise if the model has a kernel.

    The first step sorts the rows into buckets of whole clusters, and still needs its scratch folder
    to be set. The second compares the rows of one bucket. `n_bytes` is the size of all the
    features, and `limit` is the memory limit in bytes.
    """
    if model.has_kernel:
        raise SettingError(
            "A kernel maps different rows to nearby features, so its distances cannot identify "
            "duplicates. Use a model without a kernel."
        )
    size, metric = run_bytes(limit, threads), model.assigner.metric
    n_buckets = min(max(_BUCKETS_PER_RUN * ceil_div(n_bytes, size), threads), model.n_clusters)
    most_cost = _cost_threshold(threshold, metric)
    comparer = _BucketComparer(config.current_backend(), metric.norm, most_cost, size)
    return Regroup(Labels(model.assigner), n_buckets, size, ""), comparer


def _cost_threshold(threshold: float, metric: Metric) -> float:
    """Convert a threshold on distances into the equivalent threshold on a backend's costs.

    The result is the largest cost whose distance, after rounding, is at most `threshold`.
    """
    low, high = 0, int(np.float64(math.inf).view(np.int64))  # Floats sort as their bits do.
    while high - low > 1:
        middle = (low + high) // 2
        distance = metric.as_distance(metric.scaled(np.array([middle]).view(np.float64)))[0]
        low, high = (middle, high) if distance <= threshold else (low, middle)
    return float(np.int64(low).view(np.float64))


class _Batch(NamedTuple):
    """Rows of some clusters, read from scratch files, that are held in memory together."""

    records: Array  #: With the fields `index`, `group` (the cluster) and `row`.
    clusters: dict[int, Array]  #: The positions of each cluster's records, by ascending index.

    @classmethod
    def read(cls, segments: list[RunSegment]) -> "_Batch":
        records = np.concatenate([segment.read() for segment in segments])
        order = np.lexsort((records["index"], records["group"]))
        groups, starts = np.unique(records["group"][order], return_index=True)
        return cls(records, dict(zip(groups.tolist(), np.split(order, starts[1:]), strict=True)))


#: Rows are compared with this many earlier rows at once. A larger block wastes work on rows whose
#: original comes early in it, and a smaller block spends its time in gathering the rows.
_BLOCK_ROWS = 1024
#: A block is searched for duplicates of its own if it is compared with at least this many rows. The
#: search then adds under an eighth to the work.
_FEWEST_FOR_GROUPING = 4 * _BLOCK_ROWS


@dataclass(frozen=True)
class _BucketComparer:
    """Finds the duplicates in one bucket, which is a set of whole clusters in scratch files.

    It reads the rows in batches of about `batch_bytes`, and holds at most two batches at once.
    """

    backend: Backend
    norm: Norm
    most_cost: float  #: The threshold, as a cost in `norm`.
    batch_bytes: int

    def compare_bucket(self, bucket: int, runs: list[RunFile]) -> DuplicateRows:
        """Return the duplicates in one bucket of the given scratch files."""
        return self(bucket_segments(bucket, runs))

    def __call__(self, segments: list[RunSegment]) -> DuplicateRows:
        """Return the duplicates in a bucket, given its segment of each scratch file."""
        batches, found = list(self._batches(segments)), []
        first_indices = [-1] * len(batches)  # Filled in when each batch is first read.
        for own in batches:
            ours = _Batch.read(own)
            # For each row, the first near row that has been found. At first that is the row itself.
            originals = ours.records["index"].copy()
            for number in np.argsort(first_indices):
                if first_indices[number] < originals.max():
                    theirs = ours if batches[number] is own else _Batch.read(batches[number])
                    first_indices[number] = theirs.records["index"].min()
                    self._compare(ours, theirs, originals)
            is_duplicate = originals < ours.records["index"]
            found.append(
                DuplicateRows(ours.records["index"][is_duplicate], originals[is_duplicate])
            )
        return DuplicateRows.joined(found)

    def _batches(self, segments: list[RunSegment]) -> Iterator[list[RunSegment]]:
        """Group consecutive segments into batches of up to `batch_bytes`, or of one segment."""
        batch: list[RunSegment] = []
        n_bytes = 0
        for segment in segments:
            if batch and n_bytes + segment.n_bytes > self.batch_bytes:
                yield batch
                batch, n_bytes = [], 0
            batch.append(segment)
            n_bytes += segment.n_bytes
        if batch:
            yield batch

    def _compare(self, ours: _Batch, theirs: _Batch, originals: Array) -> None:
        """Update `originals` in place for each row that has an earlier duplicate in `theirs`.

        `originals` has, for each row of `ours`, the number of the earliest near row found so far,
        or else the row's own number.
        """
        rows, their_rows = ours.records["row"], theirs.records["row"]
        their_indices = theirs.records["index"]

        def centre_index(queries: Array, targets: Array) -> None:
            for start in range(0, len(targets), _BLOCK_ROWS):
                block = targets[start : start + _BLOCK_ROWS]
                earlier = their_indices[block]
                queries = queries[originals[queries] > earlier[0]]
                if not len(queries):
                    return
                stops = np.searchsorted(earlier, originals[queries])
                first = self._first_within(rows[queries], their_rows[block], stops)
                originals[queries[first >= 0]] = earlier[first[first >= 0]]

        for cluster in ours.clusters.keys() & theirs.clusters.keys():
            queries, targets = ours.clusters[cluster], theirs.clusters[cluster]
            while len(targets):
                queries = queries[originals[queries] > their_indices[targets[0]]]
                if not len(queries):
                    break
                block = targets[:_BLOCK_ROWS]
                is_worthwhile = len(queries) >= _FEWEST_FOR_GROUPING
                if not is_worthwhile or not len(leaders := self._leaders(their_rows[block])):
                    centre_index(queries, block)
                    targets = targets[_BLOCK_ROWS:]
                    continue
                # Set aside all the duplicates of the leaders. Only queries near a leader need to be
                # compared with those, which keeps the work linear in a large group of duplicates.
                leader_rows = frozen(their_rows[block[leaders]], np.float64)
                stops = np.searchsorted(leaders, np.arange(len(targets)))
                leader_of = self._first_within(their_rows[targets], leader_rows, stops)
                follows = leader_of >= 0
                followers = targets[follows]
                costs = self.backend.own_costs(
                    their_rows[followers], leader_rows, leader_of[follows], self.norm
                )
                n_left_in_block = np.count_nonzero(~follows[:_BLOCK_ROWS])
                block, targets = np.split(targets[~follows], [n_left_in_block])
                centre_index(queries, block)
                centre_index(
                    queries[self._may_reach(rows[queries], leader_rows, costs.max())], followers
                )

    def _first_within(self, rows: Array, others: Array, stops: Array) -> Array:
        """Return for each row i the first of `others[: stops[i]]` within the threshold, or -1."""
        return self.backend.first_within(rows, others, stops, self.most_cost, self.norm)

    def _leaders(self, block: Array) -> Array:
        """Return the positions of the rows in `block` that later rows in it duplicate.

        The result is empty unless over half of the block's rows are duplicates.
        """
        first = self._first_within(block, block, np.arange(len(block)))
        leaders = np.unique(first[first >= 0])
        return leaders if 2 * np.count_nonzero(first >= 0) > len(block) else leaders[:0]

    def _may_reach(self, rows: Array, leaders: Array, cost: float) -> Array:
        """Return a mask of the rows that may duplicate a row within `cost` of one of `leaders`.

        By the triangle inequality, the other rows are too far away, and need not be compared.
        """
        power = 2 if self.norm == "squared" else 1
        distance = np.power([cost, self.most_cost], 1 / power).sum()
        with np.errstate(over="ignore"):
            bound = float((distance * (1 + SLACK) + SMALLEST_DISTANCE) ** power)
        stops = np.full(len(rows), len(leaders))
        return self.backend.first_within(rows, leaders, stops, bound, self.norm) >= 0


def sample_clusters(
    model: Clusterer, X: Any, n_rows: int = 10_000, random_state: Any = defaults.SEED
) -> Array:
    """Draw a random sample with equally many rows from each cluster.

    A cluster with too few rows gives all that it has, and the others make up for it. A tree model
    divides the sample evenly at each level. Rows of weight zero are never drawn.

    Parameters
    ----------
    model : estimator
        A fitted clustering estimator.
    X : array-like, path or Points
        The rows.
    n_rows : int, default=10000
        The size of the sample. If X has fewer rows, all are returned, with a warning.
    random_state : int, NumPy random generator or None, default=0
        The seed of the sample.

    Returns
    -------
    ndarray of int64
        The numbers of the sampled rows, in ascending order.

    Examples
    --------
    >>> from kmeans_dask import KMeans, sample_clusters
    >>> X = [[0.0]] * 97 + [[9.0]] * 3
    >>> sample_clusters(KMeans(2).fit(X), X, n_rows=6)[3:].tolist()
    [97, 98, 99]
    """
    fitted, points = model_of(model), open_like_fit(model, X)
    size, seed = checks.whole("n_rows", n_rows), checks.seed_of(random_state)
    with points as raw:
        raw.plan(rescans=True)
        features = raw.through(*fitted.transforms)
        return even_sample(features, fitted.assigner, size, seed, DuplicateRows.joined([]))


def even_sample(
    points: Points, assigner: Assigner, size: int, seed: int, left_out: DuplicateRows
) -> Array:
    """Return the sorted numbers of `size` rows, spread evenly over the clusters, from two scans.

    The rows in `left_out` and rows of weight zero are never drawn. If too few rows remain, all are
    returned, with a warning.
    """
    eligible = _CountEligible(assigner, left_out)
    sizes = points.run(eligible)
    if sizes.sum() < size:
        points.listener.warning(
            f"A sample of {size:,} rows was asked for, but there are only {sizes.sum():,} to draw "
            "from. The sample holds all of them."
        )
    sizes_by_level = [sizes]
    for parents in assigner.parents[:0:-1]:
        sizes_by_level.insert(0, np.bincount(parents, sizes_by_level[0]).astype(np.int64))
    quotas = np.array([min(size, sizes.sum())])
    for depth, (parents, caps) in enumerate(zip(assigner.parents, sizes_by_level, strict=True)):
        quotas = _divide_evenly(quotas, parents, caps, derive(seed, "shares", depth))
    return points.run(_DrawQuotas(eligible, quotas, derive(seed, "even")))


def _divide_evenly(totals: Array, parents: Array, caps: Array, seed: int) -> Array:
    """Divide each parent's total evenly among its children in a tree, and return their shares.

    Child i belongs to parent `parents[i]`, and gets at most `caps[i]`. The remainder goes to random
    children, one each.
    """

    def taken(limits: Array) -> Array:
        return np.bincount(parents, np.minimum(caps, limits[parents])).astype(np.int64)

    low, high = np.zeros_like(totals), totals.copy()
    # Bisect for the highest limit per child that stays within each total.
    while (low < high).any():
        middle = (low + high + 1) // 2
        fits = taken(middle) <= totals
        low, high = np.where(fits, middle, low), np.where(fits, high, middle - 1)
    quotas, remainders = np.minimum(caps, low[parents]), totals - taken(low)
    order = np.lexsort((uniforms(seed, np.arange(len(caps))), quotas == caps, parents))
    quotas[order[ranks_within(parents[order]) < remainders[parents[order]]]] += 1
    return quotas


@dataclass(frozen=True, eq=False)
class _CountEligible(ChunkReduction[Array, Array]):
    """Counts each cluster's rows that may be sampled: those with weight that are not left out."""

    assigner: Assigner
    left_out: DuplicateRows

    def rows_of(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array]:
        """Return the positions and the labels of a chunk's rows that may be sampled."""
        is_original = self.left_out.originals_of(chunk.indices) < 0
        positions = np.flatnonzero(chunk.weighted(is_original))
        return positions, Labels(self.assigner).of(chunk, workspace)[positions]

    def compute(self, chunk: Chunk, workspace: Workspace) -> Array:
        return np.bincount(self.rows_of(chunk, workspace)[1], minlength=self.assigner.n_clusters)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        n_bytes = 2 * self.left_out.rows.nbytes
        return MemoryEstimate(n_bytes, "The list of duplicates", "lower the threshold")


@dataclass(eq=False)
class _DrawQuotas(LowestByGroup[Array]):
    """Draws `quotas[c]` random rows from each cluster c, and gives their sorted row numbers.

    Only the rows that `eligible` counts can be drawn.
    """

    eligible: _CountEligible
    quotas: Array
    seed: int

    def entries(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array, Array]:
        positions, labels = self.eligible.rows_of(chunk, workspace)
        return positions, labels, workspace.backend.uniforms(self.seed, chunk.indices_at(positions))

    def finish(self, partial: RowsByGroup) -> Array:
        return np.sort(partial.indices)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        purpose = f"A sample of {self.quotas.sum():,} rows"
        return MemoryEstimate(
            super().estimate_memory(workload).n_bytes, purpose, "ask for fewer rows"
        )


@dataclass(frozen=True, eq=False)
class Sampled(PerRow):
    """The per-row result `sampled`, which is true for the rows of a sample."""

    rows: Array  #: Their numbers, in ascending order.
    dtype = np.bool_

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        indices = chunk.indices
        return np.searchsorted(self.rows, indices, "right") > np.searchsorted(self.rows, indices)
