"""Lloyd's pass, and the three ways in which a part can answer it.

A part tallies all its rows, with bounds if there is room. Where its features cannot stay in memory,
it gathers a border once the centres move little, and then answers from that while it holds.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.algorithms.borders import (
    Border,
    Gathering,
    ReachProbe,
    border_capacity,
    margin_lost,
)
from kmeans_dask.algorithms.needs import centres_need
from kmeans_dask.devices.interface import Search, Tally
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.model.results import Labels
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Lease, Load, Need
from kmeans_dask.runtime.passes import Accumulator, Pass, Workspace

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
    work: int  #: See `Tally.work`.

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
    kept: Tally | Border | None
    lease: Lease | None


@dataclass(frozen=True, eq=False)
class SumClusters(Pass[Summed, Summed]):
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
        search = self.assigner.labeller(workspace.device)
        past = workspace.states.pop(self.state or "", None)
        if past and isinstance(past.kept, Border) and past.kept.holds_for(search):
            return _FromBorder(self, workspace, search, past)
        if past and isinstance(past.kept, Tally) and not past.kept.can_follow(search):
            past = past._replace(kept=None, lease=None)
        if past and self.series and _is_worth_gathering(past, search, workspace):
            past = past._replace(kept=None, lease=None)  # Free it first.
            if lease := workspace.lease(_border_bytes(workspace)):
                return _Gathering(self, workspace, search, past.reach, lease)
        if past and isinstance(past.kept, Tally):
            past.kept.restart(search)
            return _Tallying(self, workspace, search, past.kept, past.lease)
        past = None
        n_bytes = search.tally_bytes(workspace.n_rows) + len(search.centres) * self.splitters.nbytes
        lease = workspace.lease(n_bytes) if self.series else None
        tally = search.tally(self.splitters, keep=lease is not None)
        return _Tallying(self, workspace, search, tally, lease)

    def merge(self, a: Summed, b: Summed) -> Summed:
        return Summed(a.sums.plus(b.sums), a.work + b.work)

    def minus(self, new: Summed, old: Summed) -> Summed:
        return Summed(new.sums.minus(old.sums), new.work - old.work)

    def finish(self, partial: Summed) -> Summed:
        return partial

    def need(self, load: Load) -> Need:
        return centres_need(self.assigner.n_clusters, load, len(self.splitters))


def _border_bytes(workspace: Workspace) -> int:
    return int(_FOR_BORDERS * workspace.state_bytes)


def _is_worth_gathering(past: _Past, search: Search, workspace: Workspace) -> bool:
    if workspace.rows_come_from == "cache":
        return False
    has_bounds = search.tally_bytes(workspace.n_rows) <= workspace.state_bytes
    steps = _WORTH_GATHERING[workspace.rows_come_from if has_bounds else "far"]
    return past.reach > steps * margin_lost(search, past.centres)


class _Answer(Accumulator[Summed]):
    def __init__(self, pass_: SumClusters, workspace: Workspace, search: Search) -> None:
        self._pass = pass_
        self._workspace = workspace
        self._search = search
        self._probe = ReachProbe(search, workspace.n_rows)
        self._capacity = 0

    def _size_up(self, chunk: Chunk, compact_rows: Array) -> None:
        """Learn how many of these rows a border would hold, and how far it would reach."""
        row_bytes = compact_rows.shape[1] * compact_rows.itemsize + 8 * bool(len(chunk.weights))
        n_bytes = _border_bytes(self._workspace)
        self._capacity = border_capacity(self._search, self._pass.splitters, n_bytes, row_bytes)
        self._probe.add(chunk.rows)

    def _share(self, labels: Array) -> None:
        self._workspace.shared[Labels(self._pass.assigner)] = labels

    def _keep(self, reach: float, kept: Tally | Border | None, lease: Lease | None) -> None:
        if self._pass.series:
            self._workspace.states[self._pass.series] = _Past(
                self._search.centres, reach, kept, lease
            )


class _Tallying(_Answer):
    def __init__(
        self,
        pass_: SumClusters,
        workspace: Workspace,
        search: Search,
        tally: Tally,
        lease: Lease | None,
    ) -> None:
        super().__init__(pass_, workspace, search)
        self._tally = tally
        self._lease = lease
        self._may_gather = pass_.series and workspace.rows_come_from != "cache"

    def add(self, chunk: Chunk) -> None:
        self._share(self._tally.assign(chunk.rows, chunk.weights))
        if self._may_gather:
            self._size_up(chunk, self._workspace.compact(chunk)[0])

    def result(self) -> Summed:
        reach = self._probe.reach(self._capacity) if self._may_gather else 0
        self._keep(reach, self._tally if self._lease else None, self._lease)
        sums = self._tally.sums
        return Summed(sums.copy() if self._lease else sums, self._tally.work)


class _Gathering(_Answer):
    def __init__(
        self, pass_: SumClusters, workspace: Workspace, search: Search, reach: float, lease: Lease
    ) -> None:
        super().__init__(pass_, workspace, search)
        self._gathering = Gathering(search, pass_.splitters, _PROBE_DOUBT * reach)
        self._lease = lease

    def add(self, chunk: Chunk) -> None:
        rows, steps = self._workspace.compact(chunk)
        self._size_up(chunk, rows)
        self._share(self._gathering.add(chunk, (rows, steps), self._capacity))

    def result(self) -> Summed:
        self._keep(self._probe.reach(self._capacity), self._gathering.border(), self._lease)
        return Summed(self._gathering.sums, 0)


class _FromBorder(_Answer):
    needs_rows = False

    def __init__(
        self, pass_: SumClusters, workspace: Workspace, search: Search, past: _Past
    ) -> None:
        super().__init__(pass_, workspace, search)
        self._past = past

    def add(self, chunk: Chunk) -> None:
        """It gets none."""

    def result(self) -> Summed:
        _, reach, border, lease = self._past
        assert isinstance(border, Border)
        sums = border.sums(self._search)
        self._keep(reach, border, lease)
        return Summed(sums, 0)
