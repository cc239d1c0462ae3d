"""Comparing the rows of each cluster in a bucket, with only two runs of them in memory.

Near-duplicates within clusters.

A sample that is as even over the clusters as their sizes allow.
"""

import itertools
import math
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
from kmeans_dask.engine.executor import Supply
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import ChunkReduction, Workspace
from kmeans_dask.engine.row_results import PerRow
from kmeans_dask.engine.shuffle import (
    Regroup,
    Run,
    Stretch,
    make_scratch,
    remove_scratch,
    run_bytes,
    scratch_in,
    stretches_of,
)
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.io.filesystems import Location, absolute
from kmeans_dask.io.source import Region, region_shape, regions, row_indices
from kmeans_dask.model.assigners import Assigner, Labels, Metric
from kmeans_dask.model.model import Model
from kmeans_dask.solvers.sampling import Entries, LowestByGroup, ranks_within

#: Earlier rows that are met at once. A row is compared with a whole block even if the block's first
#: row is its original, and a smaller block would spend its time in gathering the rows.
_BLOCK_ROWS = 1024
#: A block is searched for copies if that adds under an eighth to its comparison with so many rows.
_FEWEST_FOR_GROUPING = 4 * _BLOCK_ROWS


class Copies(NamedTuple):
    """The rows that duplicate another, in order."""

    rows: Array
    originals: Array

    @classmethod
    def joined(cls, found: list["Copies"]) -> "Copies":
        nothing = np.empty(0, np.int64)
        rows, originals = map(np.concatenate, zip((nothing, nothing), *found, strict=True))
        order = np.argsort(rows)
        return cls(rows[order], originals[order])

    def originals_of(self, indices: Array) -> Array:
        if not len(self.rows):
            return np.full(len(indices), -1)
        places = np.minimum(np.searchsorted(self.rows, indices), len(self.rows) - 1)
        return np.where(self.rows[places] == indices, self.originals[places], -1)


def most_cost_for(threshold: float, metric: Metric) -> float:
    """The largest of a device's costs whose distance is at most `threshold`, rounding and all."""
    low, high = 0, int(np.float64(math.inf).view(np.int64))  # Floats order as their bits do.
    while high - low > 1:
        middle = (low + high) // 2
        distance = metric.as_distance(metric.scaled(np.array([middle]).view(np.float64)))[0]
        low, high = (middle, high) if distance <= threshold else (low, middle)
    return float(np.int64(low).view(np.float64))


class _Piece(NamedTuple):
    records: Array
    clusters: dict[int, Array]  #: Each one's places, in the order of the rows.

    @classmethod
    def read(cls, stretches: list[Stretch]) -> "_Piece":
        records = np.concatenate([stretch.read() for stretch in stretches])
        order = np.lexsort((records["index"], records["group"]))
        groups, starts = np.unique(records["group"][order], return_index=True)
        return cls(records, dict(zip(groups.tolist(), np.split(order, starts[1:]), strict=True)))


@dataclass(frozen=True)
class BucketComparer:
    backend: Backend
    norm: Norm
    most_cost: float
    run_bytes: int

    def __call__(self, stretches: list[Stretch]) -> Copies:
        pieces, found = list(self._pieces(stretches)), []
        first_indices = [-1] * len(pieces)  # Known once a piece has been read.
        for own in pieces:
            ours = _Piece.read(own)
            # Each row's first near row so far, which at first is the row itself.
            originals = ours.records["index"].copy()
            for number in np.argsort(first_indices):
                if first_indices[number] < originals.max():
                    theirs = ours if pieces[number] is own else _Piece.read(pieces[number])
                    first_indices[number] = theirs.records["index"].min()
                    self._compare(ours, theirs, originals)
            is_copy = originals < ours.records["index"]
            found.append(Copies(ours.records["index"][is_copy], originals[is_copy]))
        return Copies.joined(found)

    def _pieces(self, stretches: list[Stretch]) -> Iterator[list[Stretch]]:
        piece: list[Stretch] = []
        n_bytes = 0
        for stretch in stretches:
            if piece and n_bytes + stretch.n_bytes > self.run_bytes:
                yield piece
                piece, n_bytes = [], 0
            piece.append(stretch)
            n_bytes += stretch.n_bytes
        if piece:
            yield piece

    def _compare(self, ours: _Piece, theirs: _Piece, originals: Array) -> None:
        """Lower each of our rows' original to the first of theirs that is near and earlier."""
        rows, their_rows = ours.records["row"], theirs.records["row"]
        their_indices = theirs.records["index"]

        def search(places: Array, their_places: Array) -> None:
            for start in range(0, len(their_places), _BLOCK_ROWS):
                block = their_places[start : start + _BLOCK_ROWS]
                earlier = their_indices[block]
                places = places[originals[places] > earlier[0]]
                if not len(places):
                    return
                stops = np.searchsorted(earlier, originals[places])
                first = self._first_within(rows[places], their_rows[block], stops)
                originals[places[first >= 0]] = earlier[first[first >= 0]]

        for cluster in ours.clusters.keys() & theirs.clusters.keys():
            places, left = ours.clusters[cluster], theirs.clusters[cluster]
            while len(left) and len(places := places[originals[places] > their_indices[left[0]]]):
                block, left = np.split(left, [_BLOCK_ROWS])
                if len(places) < _FEWEST_FOR_GROUPING or not len(
                    heads := self._heads(their_rows[block])
                ):
                    search(places, block)
                    continue
                # The copies of these heads, however many, concern only the rows near a head.
                head_rows, left = (
                    frozen(their_rows[block[heads]], np.float64),
                    np.append(block, left),
                )
                stops = np.searchsorted(heads, np.arange(len(left)))
                head_of = self._first_within(their_rows[left], head_rows, stops)
                is_copy = head_of >= 0
                copies = left[is_copy]
                costs = self.backend.own_costs(
                    their_rows[copies], head_rows, head_of[is_copy], self.norm
                )
                block, left = np.split(left[~is_copy], [np.count_nonzero(~is_copy[:_BLOCK_ROWS])])
                search(places, block)
                search(places[self._may_reach(rows[places], head_rows, costs.max())], copies)

    def _first_within(self, rows: Array, others: Array, stops: Array) -> Array:
        return self.backend.first_within(rows, others, stops, self.most_cost, self.norm)

    def _heads(self, block: Array) -> Array:
        """The places of the rows that others copy, if those copies are over half of the block."""
        first = self._first_within(block, block, np.arange(len(block)))
        heads = np.unique(first[first >= 0])
        return heads if 2 * np.count_nonzero(first >= 0) > len(block) else heads[:0]

    def _may_reach(self, rows: Array, heads: Array, cost: float) -> Array:
        """Which rows may be near a row within `cost` of a head, by the triangle inequality."""
        power = 2 if self.norm == "squared" else 1
        distance = np.power([cost, self.most_cost], 1 / power).sum()
        with np.errstate(over="ignore"):
            reach = float((distance * (1 + SLACK) + SMALLEST_DISTANCE) ** power)
        stops = np.full(len(rows), len(heads))
        return self.backend.first_within(rows, heads, stops, reach, self.norm) >= 0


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
    parent = absolute(scratch or config.local_folder())
    if not points.in_memory:
        return points.source.placed(_lazy(points, fitted, threshold, parent))
    with points as raw:
        copies = copies_in(raw.through(*fitted.transforms), fitted, threshold, parent)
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
    comparer = BucketComparer(config.current_backend(), metric.norm, most_cost, size)
    return Regroup(Labels(model.assigner), n_buckets, size, ""), comparer


def copies_in(view: Points, model: Model, threshold: float, parent: str) -> Copies:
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
    transforms: Transforms
    roles: tuple[str, ...]
    regroup: Regroup
    comparer: BucketComparer

    def write(self, folder: str, blocks: list[Region], *supplied: Array) -> list[Run]:
        workspace, values = Workspace(self.reader.backend), iter(supplied)
        writer = replace(self.regroup, folder=folder).start(workspace)
        for region in blocks:
            given = {role: next(values) for role in self.roles}
            for chunk in self.reader.chunks(region, given, self.transforms):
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
    threads = config.threads()
    n_bytes = dataset.bytes_as(8 * model.width) if model.transforms else dataset.nbytes
    limit = points.memory(threads, config.least_memory_limit()).limit
    regroup, comparer = _plan(model, threshold, n_bytes, limit, threads)
    (graph, supplied), blocks = Supply.of(dataset, sizes), regions(sizes)
    name = f"kmeans-duplicates-{uuid.uuid4().hex}"

    def add(key: Any, function: Any, *arguments: Any) -> Any:
        graph[key] = Task(key, function, *arguments)
        return graph[key].ref()

    reader = Reader(dataset, comparer.backend)
    work = DataNode(
        f"model-{name}", _Graph(reader, model.transforms, tuple(supplied), regroup, comparer)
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


def sample_clusters(
    model: Clusterer, X: Any, n_rows: int = 10_000, random_state: Any = defaults.SEED
) -> Array:
    """The sorted numbers of `n_rows` random rows, as many from each cluster as from any other.

    A cluster that is too small gives all that it has. A tree shares the rows evenly at each level.
    Rows that weigh nothing are left out.
    """
    fitted, points = model_of(model), open_like_fit(model, X)
    size, seed = checks.whole("n_rows", n_rows), checks.seed_of(random_state)
    with points as raw:
        raw.plan(rescans=True)
        return even_sample(
            raw.through(*fitted.transforms), fitted.assigner, size, seed, Copies.joined([])
        )


def even_sample(view: Points, assigner: Assigner, size: int, seed: int, left_out: Copies) -> Array:
    eligible = _Eligible(assigner, left_out)
    sizes = view.run(eligible)
    if sizes.sum() < size:
        view.listener.warning(
            f"A sample of {size:,} rows was asked for, but there are only {sizes.sum():,} to draw "
            "from. It holds them all."
        )
    levels = [sizes]
    for parents in assigner.parents[:0:-1]:
        levels.insert(0, np.bincount(parents, levels[0]).astype(np.int64))
    quotas = np.array([min(size, sizes.sum())])
    for depth, (parents, caps) in enumerate(zip(assigner.parents, levels, strict=True)):
        quotas = _even_shares(quotas, parents, caps, derive(seed, "shares", depth))
    return view.run(_Drawing(eligible, quotas, derive(seed, "even")))


def _even_shares(totals: Array, parents: Array, caps: Array, seed: int) -> Array:
    """Each parent's total, shared among its children. Chance decides who gets one more."""

    def taken(levels: Array) -> Array:
        return np.bincount(parents, np.minimum(caps, levels[parents])).astype(np.int64)

    low, high = np.zeros_like(totals), totals.copy()
    while (low < high).any():  # For each parent, the highest level that its total can fill.
        middle = (low + high + 1) // 2
        fits = taken(middle) <= totals
        low, high = np.where(fits, middle, low), np.where(fits, high, middle - 1)
    shares, left = np.minimum(caps, low[parents]), totals - taken(low)
    order = np.lexsort((uniforms(seed, np.arange(len(caps))), shares == caps, parents))
    ranks = ranks_within(parents[order])
    shares[order[ranks < left[parents[order]]]] += 1
    return shares


@dataclass(frozen=True, eq=False)
class _Eligible(ChunkReduction[Array, Array]):
    """It counts each cluster's rows that may be drawn."""

    assigner: Assigner
    left_out: Copies

    def rows_of(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array]:
        is_original = self.left_out.originals_of(chunk.indices) < 0
        places = np.flatnonzero(chunk.weighted(is_original))
        return places, Labels(self.assigner).of(chunk, workspace)[places]

    def compute(self, chunk: Chunk, workspace: Workspace) -> Array:
        return np.bincount(self.rows_of(chunk, workspace)[1], minlength=self.assigner.n_clusters)

    def merge(self, a: Array, b: Array) -> Array:
        return a + b

    def finish(self, partial: Array) -> Array:
        return partial

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return MemoryEstimate(
            2 * self.left_out.rows.nbytes, "The list of duplicates", "lower the threshold"
        )


class _Drawing(LowestByGroup[Array]):
    def __init__(self, eligible: _Eligible, quotas: Array, seed: int) -> None:
        self.eligible = eligible
        self.quotas = quotas
        self.seed = seed

    def entries(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array, Array]:
        places, labels = self.eligible.rows_of(chunk, workspace)
        return places, labels, workspace.backend.uniforms(self.seed, chunk.indices_at(places))

    def finish(self, partial: Entries) -> Array:
        return np.sort(partial.indices)

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        purpose = f"A sample of {self.quotas.sum():,} rows"
        return MemoryEstimate(super().estimate_memory(load).n_bytes, purpose, "ask for fewer rows")


@dataclass(frozen=True, eq=False)
class Sampled(PerRow):
    rows: Array  #: In order.
    dtype = np.bool_

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        indices = chunk.indices
        return np.searchsorted(self.rows, indices, "right") > np.searchsorted(self.rows, indices)
