"""The reductions that assign rows to centres: each cluster's sum, its size, and the inertia.

`SumClusters` is the scan of one Lloyd iteration. Between iterations, a partition keeps distance
bounds for its rows if there is room. If its rows do not fit in memory, it keeps only its boundary
rows instead: those that lie near the boundary between two clusters, and so may soon change label.

A row's margin is the distance to its second-nearest centre less that to its nearest. By the
triangle inequality, a margin shrinks by at most the moves of those two centres, and so by at most
the two largest moves. A partition keeps every row whose margin is below some limit. Until the two
largest moves add up to that limit, all other rows keep their labels, their sums stay valid, and the
partition need not be read.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.interface import CentreIndex, ClusterAccumulator
from kmeans_dask.backends.reference.arrays import UNWEIGHTED, Array, frozen
from kmeans_dask.backends.reference.distances import SLACK, SMALLEST_DISTANCE
from kmeans_dask.backends.reference.sums import ClusterSums, ExactSum
from kmeans_dask.engine.chunks import Chunk, Transforms, apply_transforms
from kmeans_dask.engine.memory import MemoryEstimate, Reservation, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import Accumulator, ChunkReduction, Reduction, Workspace
from kmeans_dask.engine.row_results import RowValues
from kmeans_dask.io.dataset import most_chunk_rows
from kmeans_dask.model.assigners import Assigner, Labels
from kmeans_dask.solvers.statistics import splitters

#: The arrays the size of the centres that an iteration holds: the backend's forms of this
#: iteration's centres and the last's, and the temporaries for the next.
_COPIES_OF_CENTRES = 6
#: A model holds its initial centres, its final centres, and those in the input's units.
_COPIES_IN_MODEL = 3
#: Exact sums of float32 rows take two or three limbs, and those of scaled rows three.
USUAL_LIMBS = 3


def centres_memory(n_clusters: int, workload: Workload, n_limbs: int = 0) -> MemoryEstimate:
    """Estimate the memory that one iteration needs for the centres and the clusters' sums.

    `n_limbs` is the number of limbs in each exact sum. With 0, the sums are not counted.
    """
    # Each thread holds sums in its accumulator and in its result, and these merge into one more.
    copies = _COPIES_OF_CENTRES + n_limbs * (2 * workload.threads + 1)
    n_bytes = 8 * n_clusters * (workload.n_features + 1) * copies
    purpose = f"Working with {n_clusters:,} centres of {workload.n_features:,} features"
    return MemoryEstimate(n_bytes, purpose, "ask for fewer clusters")


def model_bytes(n_clusters: int, n_features: int) -> int:
    """Return the bytes that a fitted model's centres take."""
    return 8 * n_clusters * n_features * _COPIES_IN_MODEL


class SumsAndWork(NamedTuple):
    """The result of `SumClusters`: the clusters' sums, and how much work labelling took."""

    sums: ClusterSums
    work: int  #: See `ClusterAccumulator.work`.

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the sums that are not zero, so that a small change is small to send."""
        limbs, counts, splitters = self.sums
        used = np.flatnonzero(limbs.any(axis=(1, 2)))
        sent = limbs if len(used) == len(limbs) else limbs[used]
        return _unpickle, (used, sent, counts, splitters, self.work)


def _unpickle(used: Array, limbs: Array, counts: Array, splitters: Array, work: int) -> SumsAndWork:
    sums = ClusterSums.zeros(len(counts), splitters)
    sums.limbs[used], sums.counts[:] = limbs, counts
    return SumsAndWork(sums, work)


@dataclass(frozen=True, eq=False)
class SumClusters(Reduction[SumsAndWork, SumsAndWork]):
    """A reduction that labels the rows, and adds up each cluster's rows and weights exactly.

    The reductions that follow it in the same scan reuse its labels.
    """

    assigner: Assigner
    splitters: Array
    state: str | None = None  #: The key under which partitions keep bounds or boundary rows.
    #: True after the last iteration. The result is then remembered, for the scores to use.
    reusable: bool = False

    @property
    def key(self) -> Hashable:
        return self.assigner.digest if self.reusable else self

    @property
    def delta_key(self) -> str | None:
        return None if self.reusable else self.state

    def start(self, workspace: Workspace) -> Accumulator[SumsAndWork]:
        return _SumAccumulator(self, workspace)

    def merge(self, a: SumsAndWork, b: SumsAndWork) -> SumsAndWork:
        return SumsAndWork(a.sums.plus(b.sums), a.work + b.work)

    def minus(self, new: SumsAndWork, old: SumsAndWork) -> SumsAndWork:
        return SumsAndWork(new.sums.minus(old.sums), new.work - old.work)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return centres_memory(self.assigner.n_clusters, workload, len(self.splitters))


#: Boundary rows are collected if their margin limit is this many times the centres' last move. That
#: takes three times as long as a scan with bounds, and loses the bounds, which matters only if the
#: rows are quick to read ("near"). Moves shrink, so the rows last for more iterations than this.
_MOVES_WORTH_COLLECTING = {"near": 6.0, "far": 0.5}
#: The fraction of the memory for solver state that boundary rows may take. The rest is for other
#: state, and for partitions that need more than the average.
_FOR_BOUNDARY_ROWS = 0.9
#: The estimate of the margin limit can be too low, so collecting begins with a higher limit.
_LIMIT_HEADROOM = 1.25
#: Boundary rows that overflow are cut to this fraction of their room, so they seldom do so again.
_AFTER_THINNING = 0.85
#: The rows from which a margin limit is estimated. If 2% of all rows fit, about 40 of these do.
_PROBED_ROWS = 2048
#: At most one row in this many is probed, so that probing is cheap in a small partition too.
_LEAST_STRIDE = 31


def margin_lost(index: CentreIndex, earlier: Array) -> float:
    """Return the most that any row's margin can have shrunk since the centres were `earlier`.

    `index` holds the current centres. The result is the sum of the two longest distances that
    centres have moved, plus a little for rounding.
    """
    squares = index.backend.own_costs(index.centres, earlier, np.arange(len(earlier)))
    largest_moves = np.sqrt(np.sort(squares)[-2:])
    return float(largest_moves.sum()) * (1 + SLACK) + SMALLEST_DISTANCE


class _PartitionState(NamedTuple):
    """What a partition keeps from one iteration for the next."""

    centres: Array
    margin_limit: float  #: The estimated limit below which all boundary rows would fit in memory.
    kept: "ClusterAccumulator | _BoundaryRows | None"
    reservation: Reservation | None


class _SumAccumulator(Accumulator[SumsAndWork]):
    """The accumulator of `SumClusters`, which sums one partition in one of three ways.

    - It labels every row through the backend's accumulator, with distance bounds if there is room.
    - If the rows are not cached and the centres move little, it labels every row and collects the
      boundary rows meanwhile.
    - While those boundary rows stay valid, it labels only them, and asks for no chunks.
    """

    def __init__(self, reduction: SumClusters, workspace: Workspace) -> None:
        self._reduction = reduction
        self._workspace = workspace
        self._index = reduction.assigner.labeller(workspace.backend)
        self._boundary_bytes = int(_FOR_BOUNDARY_ROWS * workspace.state_bytes)
        self._may_collect = bool(reduction.delta_key) and workspace.rows_come_from != "cache"
        self._probe = _MarginProbe(self._index, workspace.n_rows)
        self._margin_limit = 0.0
        self._capacity = 0  #: How many boundary rows fit in memory.
        self._labeller, self._reservation = self._choose_labeller()

    def _choose_labeller(self) -> tuple["ClusterAccumulator | _BoundaryRows", Reservation | None]:
        """Return the object that will label and sum the rows, and its memory reservation.

        The object from the last iteration is reused if it is still valid. The reservation is None
        if the object will not be kept for the next iteration. If the kept boundary rows are enough,
        this also sets `needs_rows` to False.
        """
        index, workspace, splitters = self._index, self._workspace, self._reduction.splitters
        if past := workspace.states.pop(self._reduction.state or "", None):
            if isinstance(past.kept, _BoundaryRows) and past.kept.is_valid_for(index):
                self.needs_rows, self._margin_limit = False, past.margin_limit
                return past.kept, past.reservation
            if self._is_worth_collecting(past):
                limit, past = _LIMIT_HEADROOM * past.margin_limit, None  # Free its memory first.
                if reservation := workspace.reserve(self._boundary_bytes):
                    return _BoundaryRows(index.centres, splitters, limit), reservation
            elif isinstance(past.kept, ClusterAccumulator) and past.kept.can_follow(index):
                past.kept.restart(index)
                return past.kept, past.reservation
        del past  # Free its memory before reserving more.
        n_bytes = index.accumulator_bytes(workspace.n_rows) + len(index.centres) * splitters.nbytes
        reservation = workspace.reserve(n_bytes) if self._reduction.delta_key else None
        return index.accumulator(splitters, keep=reservation is not None), reservation

    def _is_worth_collecting(self, past: _PartitionState) -> bool:
        """Return whether keeping only the boundary rows would save time in the next iterations.

        It does if the centres have moved little since `past`, the state of the last iteration,
        compared with the margins of the rows that would be left out.
        """
        if not self._may_collect:
            return False
        workspace = self._workspace
        has_bounds = self._index.accumulator_bytes(workspace.n_rows) <= workspace.state_bytes
        n_moves = _MOVES_WORTH_COLLECTING[workspace.rows_come_from if has_bounds else "far"]
        return past.margin_limit > n_moves * margin_lost(self._index, past.centres)

    def add(self, chunk: Chunk) -> None:
        if self._may_collect:
            rows, transforms = self._workspace.compact(chunk)
            self._capacity = self._capacity_for(rows, has_weights=len(chunk.weights) > 0)
            self._probe.add(chunk.rows)
        if isinstance(self._labeller, ClusterAccumulator):
            labels = self._labeller.assign(chunk.rows, chunk.weights)
        else:
            labels = self._labeller.collect(self._index, chunk, rows, transforms, self._capacity)
        self._workspace.shared[Labels(self._reduction.assigner)] = labels

    def _capacity_for(self, rows: Array, has_weights: bool) -> int:
        """Return how many boundary rows of this width and dtype fit in the partition's memory."""
        sums_bytes = 2 * len(self._index.centres) * self._reduction.splitters.nbytes
        # A row has its margin while the rows are collected, and its distance bounds after that.
        extra_bytes = 8 * has_weights + max(8, self._index.accumulator_bytes(1))
        row_bytes = rows.shape[1] * rows.itemsize + extra_bytes
        return max(0, self._boundary_bytes - sums_bytes) // row_bytes

    def result(self) -> SumsAndWork:
        index, labeller, reservation = self._index, self._labeller, self._reservation
        if self.needs_rows and self._may_collect:
            self._margin_limit = self._probe.margin_limit(self._capacity)
        if isinstance(labeller, ClusterAccumulator):
            result = SumsAndWork(
                labeller.sums.copy() if reservation else labeller.sums, labeller.work
            )
        else:
            result = SumsAndWork(
                labeller.close(index) if self.needs_rows else labeller.sums(index), 0
            )
        if key := self._reduction.delta_key:
            kept = labeller if reservation else None
            state = _PartitionState(index.centres, self._margin_limit, kept, reservation)
            self._workspace.states[key] = state
        return result


class _MarginProbe:
    """An estimate of the margins in a partition, from evenly spaced rows."""

    def __init__(self, index: CentreIndex, n_rows: int) -> None:
        self._index = index
        self._n_rows = n_rows
        # The stride is odd, because a raster's width is usually even.
        self._stride = max(_LEAST_STRIDE, n_rows // _PROBED_ROWS) | 1
        self._waiting: list[Array] = []
        self._margins: list[Array] = []

    def add(self, rows: Array) -> None:
        self._waiting.append(rows[:: self._stride].copy())
        if sum(map(len, self._waiting)) > most_chunk_rows(rows.shape[1]) // 4:
            self._measure()

    def _measure(self) -> None:
        if self._waiting:
            _, margins = self._index.margins(frozen(np.concatenate(self._waiting)))
            self._margins.append(np.fmax(margins, 0))
            self._waiting = []

    def margin_limit(self, capacity: int) -> float:
        """Return the margin below which about `capacity` rows of the partition lie."""
        self._measure()
        margins = np.sort(np.concatenate([*self._margins, [np.inf]]))
        n_probed = len(margins) - 1
        return float(margins[min(n_probed, n_probed * capacity // self._n_rows)]) if capacity else 0


class _BoundaryChunk(NamedTuple):
    """Some boundary rows in their smallest form, and the transforms that give their features."""

    rows: Array
    weights: Array
    transforms: Transforms
    margins: Array  #: Empty once all the boundary rows are collected.

    def below(self, limit: float) -> "_BoundaryChunk":
        """Return the rows whose margin is below the limit."""
        kept = np.flatnonzero(self.margins < limit)
        weights = self.weights[kept] if len(self.weights) else UNWEIGHTED
        rows = self.rows.take(kept, axis=0)
        return _BoundaryChunk(rows, weights, self.transforms, self.margins[kept])


class _BoundaryRows:
    """A partition's rows whose margin is below a limit, and the clusters' sums of all its others.

    One scan calls `collect` for each chunk and then `close`. Later iterations call only `sums`.
    """

    def __init__(self, centres: Array, splitters: Array, limit: float) -> None:
        self._centres = centres  #: The centres from which the margins were measured.
        self._limit = limit
        self._chunks: list[_BoundaryChunk] = []
        self._n_rows = 0
        #: The sums of all rows, until `close`.
        self._sums = ClusterSums.zeros(len(centres), splitters)

    def collect(
        self, index: CentreIndex, chunk: Chunk, rows: Array, transforms: Transforms, capacity: int
    ) -> Array:
        """Add a chunk to the sums, keep its boundary rows, and return its labels.

        `rows` are the chunk's rows in the form that takes least memory, and `transforms` turn them
        into features. Both come from `Workspace.compact`. Whenever more than `capacity` rows are
        kept, the limit on the margin is lowered, and the rows that are no longer below it are
        dropped.
        """
        labels, margins = index.margins(chunk.rows)
        margins = np.fmax(margins, 0)  # Bounds that prove nothing may give NaN.
        unlabelled = np.full(len(labels), -1, np.int32)
        index.backend.move_rows(self._sums, chunk.rows, chunk.weights, unlabelled, labels)
        whole = _BoundaryChunk(rows, chunk.weights, transforms, margins)
        self._chunks.append(whole.below(self._limit))
        self._n_rows += len(self._chunks[-1].margins)
        if self._n_rows > capacity:
            self._thin_out(int(_AFTER_THINNING * capacity))
        return labels

    def _thin_out(self, count: int) -> None:
        """Lower the limit on the margin until at most `count` rows are below it. Drop the rest."""
        margins = np.concatenate([chunk.margins for chunk in self._chunks])
        self._limit = float(np.partition(margins, count)[count])
        for position, chunk in enumerate(self._chunks):  # One at a time, to bound the memory.
            self._chunks[position] = chunk.below(self._limit)
        self._n_rows = sum(len(chunk.margins) for chunk in self._chunks)

    def close(self, index: CentreIndex) -> ClusterSums:
        """End the collecting scan, and return the sums of all the partition's rows."""
        self._join_chunks()
        total, self._accumulator = self._sums, index.accumulator(self._sums.splitters, keep=True)
        self._sums = total.minus(self._boundary_sums())
        return total

    def _join_chunks(self) -> None:
        """Drop the margins, and join the short chunks into ones of about the usual length."""
        no_margins = np.empty(0)
        short, self._chunks = [chunk._replace(margins=no_margins) for chunk in self._chunks], []
        while short:
            transforms = short[-1].transforms
            room = most_chunk_rows(short[-1].rows.shape[1]) // 2
            joined: list[_BoundaryChunk] = []
            while short and room > 0 and short[-1].transforms == transforms:
                joined.append(short.pop())
                room -= len(joined[-1].rows)
            rows = frozen(np.concatenate([chunk.rows for chunk in joined]))
            weights = frozen(np.concatenate([chunk.weights for chunk in joined]))
            self._chunks.append(_BoundaryChunk(rows, weights, transforms, no_margins))

    def is_valid_for(self, index: CentreIndex) -> bool:
        """Return whether the rows that were not kept surely keep their labels at these centres."""
        return margin_lost(index, self._centres) < self._limit

    def sums(self, index: CentreIndex) -> ClusterSums:
        """Return the sums of all the partition's rows, for centres that pass `is_valid_for`."""
        if self._accumulator.can_follow(index):
            self._accumulator.restart(index)
        else:
            self._accumulator = index.accumulator(self._sums.splitters, keep=True)
        return self._sums.plus(self._boundary_sums())

    def _boundary_sums(self) -> ClusterSums:
        backend = self._accumulator.index.backend
        for rows, weights, transforms, _ in self._chunks:
            self._accumulator.assign(frozen(apply_transforms(transforms, rows, backend)), weights)
        return self._accumulator.sums


class InertiaAndSizes(NamedTuple):
    """The result of `SumCosts`: the exact inertia, and the number of rows in each cluster."""

    inertia: ExactSum
    sizes: Array


@dataclass(frozen=True, eq=False)
class SumCosts(ChunkReduction[InertiaAndSizes, InertiaAndSizes]):
    """A reduction that adds up the rows' weighted costs, and counts the rows of each cluster."""

    assigner: Assigner
    #: The centres to measure the costs from, if not those that label the rows.
    about: Assigner | None = None

    def compute(self, chunk: Chunk, workspace: Workspace) -> InertiaAndSizes:
        # Labels are reused but never stored: one scan may score many assigners, as `choose_k` does.
        labels = workspace.shared.get(Labels(self.assigner))
        if labels is None:
            labels = self.assigner.labels(chunk.rows, workspace.backend)
        costs = (self.about or self.assigner).costs(chunk.rows, labels, workspace.backend)
        sizes = np.bincount(labels, minlength=self.assigner.n_clusters)
        return InertiaAndSizes(workspace.backend.total(chunk.weighted(costs)), sizes)

    def merge(self, a: InertiaAndSizes, b: InertiaAndSizes) -> InertiaAndSizes:
        return InertiaAndSizes(a.inertia + b.inertia, a.sizes + b.sizes)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return centres_memory(self.assigner.n_clusters, workload)


class FinalAssignment(NamedTuple):
    """The inertia, cluster sizes and labels that a fit's final centres give."""

    inertia: float
    sizes: Array  #: The number of rows in each cluster.
    labels: Array | None  #: None unless the input is in memory.


def final_sums(points: Points, assigner: Assigner, state: str | None = None) -> SumClusters:
    """Return the reduction that adds up each cluster's rows under a fit's final assigner.

    Its result is remembered, so that scoring does not compute it again. `state` is the key under
    which the partitions kept distance bounds in the last iteration, if they did.
    """
    return SumClusters(assigner, splitters(points), state, reusable=True)


def final_assignment(
    points: Points, assigner: Assigner, state: str | None = None, with_labels: bool = True
) -> FinalAssignment:
    """Run a fit's last scan, and return the inertia, cluster sizes and labels under the assigner.

    The labels are None unless `with_labels` is set and the input is in memory. `state` is the key
    under which the partitions keep distance bounds, if they do. The scan also computes the
    clusters' sums for later scores, if those bounds make that free, or if the input would otherwise
    be read again.
    """
    in_memory = points.source.in_memory
    sums = [final_sums(points, assigner, state)] if state or not in_memory else []
    labels = [RowValues(points, Labels(assigner))] if with_labels and in_memory else []
    *others, costs = points.run_together(*sums, *labels, SumCosts(assigner))
    return FinalAssignment(float(costs.inertia), costs.sizes, others[-1] if labels else None)
