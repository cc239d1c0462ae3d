"""The memory that centres take.

Border rows: where a part's rows cannot all be kept, the few that might soon change cluster.

A row's margin is how much farther its second centre is than its own. By the triangle inequality it
shrinks by at most the drift of those two centres, and so by at most the two largest drifts. A
border keeps every row whose margin is below its reach. Until the two largest drifts add up to that,
the other rows keep their labels, their sums stand, and the part need not be read.

Lloyd's pass, and the three ways in which a part can answer it.

A part tallies all its rows, with bounds if there is room. Where its features cannot stay in memory,
it gathers a border once the centres move little, and then answers from that while it holds.

A fit's last read: each cluster's rows, and what they cost.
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

#: Arrays the size of the centres: a device's forms of them, this iteration's and the last's, and
#: those through which the next are found.
_COPIES_OF_CENTRES = 6
#: A model holds its centres as they began, as they ended, and in the input's units.
_COPIES_IN_MODEL = 3
#: Sums of float32 rows take two or three limbs, and those of scaled rows three.
USUAL_LIMBS = 3


def centres_memory(n_clusters: int, load: Workload, n_limbs: int = 0) -> MemoryEstimate:
    """Each thread holds sums in its tally and as its result, and they merge into one more."""
    copies = _COPIES_OF_CENTRES + n_limbs * (2 * load.threads + 1)
    purpose = f"Working with {n_clusters:,} centres of {load.n_features:,} features"
    return MemoryEstimate(
        8 * n_clusters * (load.n_features + 1) * copies, purpose, "ask for fewer clusters"
    )


def model_bytes(n_clusters: int, n_features: int) -> int:
    return 8 * n_clusters * n_features * _COPIES_IN_MODEL


#: A border that overflows is thinned to this share of its room, so that it seldom does so again.
_AFTER_THINNING = 0.85
#: Rows from which a part's reach is judged: a border of 2% then has about forty among them.
_PROBES = 2048
#: In a small part, probing must not cost a noticeable share of the pass.
_LEAST_STRIDE = 31


def margin_lost(search: CentreIndex, earlier: Array) -> float:
    """The most that any margin can have shrunk since the centres were `earlier`."""
    squares = search.backend.own_costs(search.centres, earlier, np.arange(len(earlier)))
    drifts = np.sqrt(np.sort(squares)[-2:])
    return float(drifts.sum()) * (1 + SLACK) + SMALLEST_DISTANCE


def border_capacity(search: CentreIndex, splitters: Array, n_bytes: int, row_bytes: int) -> int:
    """How many rows a border of so many bytes holds."""
    sums_bytes = 2 * len(search.centres) * splitters.nbytes
    # A row has its margin while the border is gathered, and its bounds after that.
    return max(0, n_bytes - sums_bytes) // (row_bytes + max(8, search.accumulator_bytes(1)))


class ReachProbe:
    """It estimates how far a border would reach, from rows all over a part."""

    def __init__(self, search: CentreIndex, n_rows: int) -> None:
        self._search = search
        self._n_rows = n_rows
        self._stride = max(_LEAST_STRIDE, n_rows // _PROBES) | 1  # Odd, unlike a raster's width.
        self._waiting: list[Array] = []
        self._margins: list[Array] = []

    def add(self, rows: Array) -> None:
        self._waiting.append(rows[:: self._stride].copy())
        if sum(map(len, self._waiting)) > most_chunk_rows(rows.shape[1]) // 4:
            self._measure()

    def _measure(self) -> None:
        if self._waiting:
            _, margins = self._search.margins(frozen(np.concatenate(self._waiting)))
            self._margins.append(np.fmax(margins, 0))
            self._waiting = []

    def reach(self, capacity: int) -> float:
        self._measure()
        margins = np.sort(np.concatenate([*self._margins, [np.inf]]))
        n_probes = len(margins) - 1
        return float(margins[min(n_probes, n_probes * capacity // self._n_rows)]) if capacity else 0


class _Run(NamedTuple):
    """Border rows, before the steps that make features of them."""

    rows: Array
    weights: Array
    transforms: Transforms

    def take(self, which: Array) -> "_Run":
        weights = self.weights[which] if len(self.weights) else UNWEIGHTED
        return _Run(self.rows.take(which, axis=0), weights, self.transforms)


class _Piece(NamedTuple):
    run: _Run
    margins: Array

    def below(self, reach: float) -> "_Piece":
        kept = np.flatnonzero(self.margins < reach)
        return _Piece(self.run.take(kept), self.margins[kept])


class Gathering:
    """It picks a part's border rows from its chunks, and adds up all the rows meanwhile."""

    def __init__(self, search: CentreIndex, splitters: Array, reach: float) -> None:
        """`reach` is the most to try for."""
        self.sums = ClusterSums.zeros(len(search.centres), splitters)
        self._search = search
        self._reach = reach
        self._pieces: list[_Piece] = []
        self._size = 0

    def add(self, chunk: Chunk, compact: tuple[Array, Transforms], capacity: int) -> Array:
        """Returns the chunk's labels. `compact` is as from `Workspace.compact`."""
        labels, margins = self._search.margins(chunk.rows)
        margins = np.fmax(margins, 0)  # Bounds that prove nothing may give NaN.
        nowhere = np.full(len(labels), -1, np.int32)
        self._search.backend.move_rows(self.sums, chunk.rows, chunk.weights, nowhere, labels)
        rows, transforms = compact
        self._pieces.append(
            _Piece(_Run(rows, chunk.weights, transforms), margins).below(self._reach)
        )
        self._size += len(self._pieces[-1].margins)
        if self._size > capacity:
            self._thin_out(int(_AFTER_THINNING * capacity))
        return labels

    def _thin_out(self, count: int) -> None:
        margins = np.concatenate([piece.margins for piece in self._pieces])
        self._reach = float(np.partition(margins, count)[count])
        for place, piece in enumerate(self._pieces):
            self._pieces[place] = piece.below(self._reach)
        self._size = sum(len(piece.margins) for piece in self._pieces)

    def border(self) -> "Border":
        """It takes the rows over, in runs about as long as chunks."""
        short, runs = [piece.run for piece in self._pieces], []
        self._pieces = []
        while short:
            transforms = short[-1].transforms
            room = most_chunk_rows(short[-1].rows.shape[1]) // 2
            joined: list[_Run] = []
            while short and room > 0 and short[-1].transforms == transforms:
                joined.append(short.pop())
                room -= len(joined[-1].rows)
            rows = np.concatenate([run.rows for run in joined])
            weights = np.concatenate([run.weights for run in joined])
            runs.append(_Run(frozen(rows), frozen(weights), transforms))
        return Border(self._search, self.sums, self._reach, runs)


class Border:
    def __init__(
        self, search: CentreIndex, total: ClusterSums, reach: float, runs: list[_Run]
    ) -> None:
        """`total` is of all the part's rows."""
        self._anchor = search.centres
        self._reach = reach
        self._runs = runs
        self._accumulator = search.accumulator(total.splitters, keep=True)
        self._inner = total.minus(self._own_sums())

    def holds_for(self, search: CentreIndex) -> bool:
        return margin_lost(search, self._anchor) < self._reach

    def sums(self, search: CentreIndex) -> ClusterSums:
        """Of all the part's rows, for centres for which it holds."""
        if self._accumulator.can_follow(search):
            self._accumulator.restart(search)
        else:
            self._accumulator = search.accumulator(self._inner.splitters, keep=True)
        return self._inner.plus(self._own_sums())

    def _own_sums(self) -> ClusterSums:
        backend = self._accumulator.search.backend
        for rows, weights, transforms in self._runs:
            self._accumulator.assign(frozen(apply_transforms(transforms, rows, backend)), weights)
        return self._accumulator.sums


#: A border is gathered if it reaches so many times the centres' last step. Gathering takes three
#: times as long as a pass with bounds, and loses the bounds, which matters only if rows are near.
#: Steps shrink, so a border lasts for more iterations than this.
_WORTH_GATHERING = {"near": 6.0, "far": 0.5}
#: Borders leave the rest of the memory for states to other states, and to uneven shares.
_FOR_BORDERS = 0.9
#: The probe can fall short, so gathering begins with a longer reach.
_PROBE_DOUBT = 1.25


class Summed(NamedTuple):
    sums: ClusterSums
    work: int  #: See `ClusterAccumulator.work`.

    def __reduce__(self) -> tuple[Any, ...]:
        """Only clusters that have something travel."""
        limbs, counts, splitters = self.sums
        used = np.flatnonzero(limbs.any(axis=(1, 2)))
        sent = limbs if len(used) == len(limbs) else limbs[used]
        return _summed_from, (used, sent, counts, splitters, self.work)


def _summed_from(used: Array, limbs: Array, counts: Array, splitters: Array, work: int) -> Summed:
    sums = ClusterSums.zeros(len(counts), splitters)
    sums.limbs[used], sums.counts[:] = limbs, counts
    return Summed(sums, work)


class _Past(NamedTuple):
    """What a part keeps from one iteration for the next."""

    centres: Array
    reach: float  #: That a border would have.
    kept: ClusterAccumulator | Border | None
    reservation: Reservation | None


@dataclass(frozen=True, eq=False)
class SumClusters(Reduction[Summed, Summed]):
    """The passes that follow it in a read use its labels."""

    assigner: Assigner
    splitters: Array
    state: str | None = None  #: Under this name, parts have what they kept from earlier iterations.
    #: Whether no iteration follows. Scores then start from these sums.
    reusable: bool = False

    @property
    def key(self) -> Hashable:
        return self.assigner.digest if self.reusable else self

    @property
    def series(self) -> str | None:
        return None if self.reusable else self.state

    def start(self, workspace: Workspace) -> Accumulator[Summed]:
        search = self.assigner.labeller(workspace.backend)
        past = workspace.states.pop(self.state or "", None)
        if past and isinstance(past.kept, Border) and past.kept.holds_for(search):
            return _FromBorder(self, workspace, search, past)
        if past and isinstance(past.kept, ClusterAccumulator) and not past.kept.can_follow(search):
            past = past._replace(kept=None, reservation=None)
        if past and self.series and _is_worth_gathering(past, search, workspace):
            past = past._replace(kept=None, reservation=None)  # Free it first.
            if reservation := workspace.reserve(_border_bytes(workspace)):
                return _Gathering(self, workspace, search, past.reach, reservation)
        if past and isinstance(past.kept, ClusterAccumulator):
            past.kept.restart(search)
            return _Tallying(self, workspace, search, past.kept, past.reservation)
        past = None
        n_bytes = (
            search.accumulator_bytes(workspace.n_rows) + len(search.centres) * self.splitters.nbytes
        )
        reservation = workspace.reserve(n_bytes) if self.series else None
        accumulator = search.accumulator(self.splitters, keep=reservation is not None)
        return _Tallying(self, workspace, search, accumulator, reservation)

    def merge(self, a: Summed, b: Summed) -> Summed:
        return Summed(a.sums.plus(b.sums), a.work + b.work)

    def minus(self, new: Summed, old: Summed) -> Summed:
        return Summed(new.sums.minus(old.sums), new.work - old.work)

    def finish(self, partial: Summed) -> Summed:
        return partial

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return centres_memory(self.assigner.n_clusters, load, len(self.splitters))


def _border_bytes(workspace: Workspace) -> int:
    return int(_FOR_BORDERS * workspace.state_bytes)


def _is_worth_gathering(past: _Past, search: CentreIndex, workspace: Workspace) -> bool:
    if workspace.rows_come_from == "cache":
        return False
    has_bounds = search.accumulator_bytes(workspace.n_rows) <= workspace.state_bytes
    steps = _WORTH_GATHERING[workspace.rows_come_from if has_bounds else "far"]
    return past.reach > steps * margin_lost(search, past.centres)


class _Answer(Accumulator[Summed]):
    def __init__(self, reduction: SumClusters, workspace: Workspace, search: CentreIndex) -> None:
        self._reduction = reduction
        self._workspace = workspace
        self._search = search
        self._probe = ReachProbe(search, workspace.n_rows)
        self._capacity = 0

    def _size_up(self, chunk: Chunk, compact_rows: Array) -> None:
        """Learn how many of these rows a border would hold, and how far it would reach."""
        row_bytes = compact_rows.shape[1] * compact_rows.itemsize + 8 * bool(len(chunk.weights))
        n_bytes = _border_bytes(self._workspace)
        self._capacity = border_capacity(
            self._search, self._reduction.splitters, n_bytes, row_bytes
        )
        self._probe.add(chunk.rows)

    def _share(self, labels: Array) -> None:
        self._workspace.shared[Labels(self._reduction.assigner)] = labels

    def _keep(
        self,
        reach: float,
        kept: ClusterAccumulator | Border | None,
        reservation: Reservation | None,
    ) -> None:
        if self._reduction.series:
            self._workspace.states[self._reduction.series] = _Past(
                self._search.centres, reach, kept, reservation
            )


class _Tallying(_Answer):
    def __init__(
        self,
        reduction: SumClusters,
        workspace: Workspace,
        search: CentreIndex,
        accumulator: ClusterAccumulator,
        reservation: Reservation | None,
    ) -> None:
        super().__init__(reduction, workspace, search)
        self._accumulator = accumulator
        self._reservation = reservation
        self._may_gather = reduction.series and workspace.rows_come_from != "cache"

    def add(self, chunk: Chunk) -> None:
        self._share(self._accumulator.assign(chunk.rows, chunk.weights))
        if self._may_gather:
            self._size_up(chunk, self._workspace.compact(chunk)[0])

    def result(self) -> Summed:
        reach = self._probe.reach(self._capacity) if self._may_gather else 0
        self._keep(reach, self._accumulator if self._reservation else None, self._reservation)
        sums = self._accumulator.sums
        return Summed(sums.copy() if self._reservation else sums, self._accumulator.work)


class _Gathering(_Answer):
    def __init__(
        self,
        reduction: SumClusters,
        workspace: Workspace,
        search: CentreIndex,
        reach: float,
        reservation: Reservation,
    ) -> None:
        super().__init__(reduction, workspace, search)
        self._gathering = Gathering(search, reduction.splitters, _PROBE_DOUBT * reach)
        self._reservation = reservation

    def add(self, chunk: Chunk) -> None:
        rows, transforms = self._workspace.compact(chunk)
        self._size_up(chunk, rows)
        self._share(self._gathering.add(chunk, (rows, transforms), self._capacity))

    def result(self) -> Summed:
        self._keep(self._probe.reach(self._capacity), self._gathering.border(), self._reservation)
        return Summed(self._gathering.sums, 0)


class _FromBorder(_Answer):
    needs_rows = False

    def __init__(
        self, reduction: SumClusters, workspace: Workspace, search: CentreIndex, past: _Past
    ) -> None:
        super().__init__(reduction, workspace, search)
        self._past = past

    def add(self, chunk: Chunk) -> None:
        """It gets none."""

    def result(self) -> Summed:
        _, reach, border, reservation = self._past
        assert isinstance(border, Border)
        sums = border.sums(self._search)
        self._keep(reach, border, reservation)
        return Summed(sums, 0)


class Costed(NamedTuple):
    inertia: ExactSum
    sizes: Array


@dataclass(frozen=True, eq=False)
class SumCosts(ChunkReduction[Costed, Costed]):
    assigner: Assigner
    #: Centres to measure from, if not those that assign the rows.
    about: Assigner | None = None

    def compute(self, chunk: Chunk, workspace: Workspace) -> Costed:
        # It only borrows labels: with many candidates in one read, keeping each's would add up.
        labels = workspace.shared.get(Labels(self.assigner))
        if labels is None:
            labels = self.assigner.labels(chunk.rows, workspace.backend)
        costs = (self.about or self.assigner).costs(chunk.rows, labels, workspace.backend)
        sizes = np.bincount(labels, minlength=self.assigner.n_clusters)
        return Costed(workspace.backend.total(chunk.weighted(costs)), sizes)

    def merge(self, a: Costed, b: Costed) -> Costed:
        return Costed(a.inertia + b.inertia, a.sizes + b.sizes)

    def finish(self, partial: Costed) -> Costed:
        return partial

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return centres_memory(self.assigner.n_clusters, load)


class Outcome(NamedTuple):
    inertia: float
    sizes: Array  #: Rows in each cluster.
    labels: Array | None  #: Only for an input in memory.


def final_sums(view: Points, assigner: Assigner, state: str | None = None) -> SumClusters:
    return SumClusters(assigner, splitters(view), state, reusable=True)


def outcome_of(
    view: Points, assigner: Assigner, state: str | None = None, with_labels: bool = True
) -> Outcome:
    """A fit's last read. It takes the sums too where they come free, or would cost another read."""
    in_memory = view.source.in_memory
    sums = [final_sums(view, assigner, state)] if state or not in_memory else []
    labels = [RowValues(view, Labels(assigner))] if with_labels and in_memory else []
    results: list[Any] = view.run_together(*sums, *labels, SumCosts(assigner))
    costed = results[-1]
    return Outcome(float(costed.inertia), costed.sizes, results[-2] if labels else None)
