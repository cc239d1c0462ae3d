"""Lloyd's update for sparse rows.

Their sums are dense, and often larger than all the rows. So one copy is kept from iteration to
iteration, and a pass brings only the rows that change cluster.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.algorithms.means import MeanUpdater
from kmeans_dask.algorithms.needs import centres_need
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums
from kmeans_dask.model.assigners import Assigner, NearestCentre
from kmeans_dask.model.metrics import Metric
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Lease, Load, Need
from kmeans_dask.runtime.passes import Accumulator, Pass, Workspace
from kmeans_dask.runtime.view import View


class _Moved(NamedTuple):
    rows: Array
    weights: Array
    sources: Array
    targets: Array


class _Changes(NamedTuple):
    moves: list[_Moved]
    folded: ClusterSums | None = None  #: Moves that would have taken more room than their sums.

    def applied_to(self, sums: ClusterSums, device: Device) -> ClusterSums:
        """It may change `sums` in place."""
        sums = sums if self.folded is None else sums.plus(self.folded)
        for moved in self.moves:
            device.move_rows(sums, *moved)
        return sums


class _Kept(NamedTuple):
    turn: int
    labels: list[Array]  #: By chunk.
    lease: Lease


@dataclass(frozen=True, eq=False)
class _FindChanges(Pass[_Changes, _Changes]):
    """A part that has lost the last turn's labels finds them again, by `before`."""

    assigner: Assigner
    before: Assigner | None
    splitters: Array
    device: Device
    state: str
    turn: int

    def start(self, workspace: Workspace) -> Accumulator[_Changes]:
        return _Comparing(self, workspace)

    def merge(self, a: _Changes, b: _Changes) -> _Changes:
        moves, k = a.moves + b.moves, self.assigner.n_clusters
        if a.folded and b.folded:
            return _Changes(moves, a.folded.plus(b.folded))
        both = _Changes(moves, a.folded or b.folded)
        if sum(moved.rows.nbytes for moved in moves) <= k * self.splitters.nbytes:
            return both
        return _Changes([], both.applied_to(ClusterSums.zeros(k, self.splitters), self.device))

    def finish(self, partial: _Changes) -> _Changes:
        return partial

    def need(self, load: Load) -> Need:
        return centres_need(self.assigner.n_clusters, load, len(self.splitters))


class _Comparing(Accumulator[_Changes]):
    def __init__(self, pass_: _FindChanges, workspace: Workspace) -> None:
        self._pass = pass_
        self._workspace = workspace
        kept = workspace.states.pop(pass_.state, None)
        self._earlier = iter(kept.labels if kept and kept.turn == pass_.turn - 1 else ())
        self._lease = kept.lease if kept else workspace.lease(4 * workspace.n_rows)
        self._labels: list[Array] = []
        self._changes = _Changes([])

    def add(self, chunk: Chunk) -> None:
        pass_, device = self._pass, self._workspace.device
        labels = pass_.assigner.labels(chunk.rows, device)
        if pass_.before is None:
            moved = _Moved(chunk.rows, chunk.weights, np.full(len(labels), -1), labels)
        else:
            if (earlier := next(self._earlier, None)) is None:
                earlier = pass_.before.labels(chunk.rows, device)
            places = np.flatnonzero(earlier != labels)
            movers = chunk.select(places)
            moved = _Moved(movers.rows, movers.weights, earlier[places], labels[places])
        self._changes = pass_.merge(self._changes, _Changes([moved]))
        if self._lease:
            self._labels.append(labels)

    def result(self) -> _Changes:
        if self._lease:
            kept = _Kept(self._pass.turn, self._labels, self._lease)
            self._workspace.states[self._pass.state] = kept
        return self._changes


class SparseMeanUpdater(MeanUpdater):
    def __init__(self, view: View, metric: Metric) -> None:
        super().__init__(view, metric)
        self._turn = 0
        self._last: tuple[Assigner, ClusterSums] | None = None

    def _sums_by(self, assigner: Assigner) -> ClusterSums:
        device, self._turn = self.view.device, self._turn + 1
        before, sums = self._last or (None, ClusterSums.zeros(assigner.n_clusters, self._splitters))
        pass_ = _FindChanges(
            assigner, before, self._splitters, device, self._state.name, self._turn
        )
        sums = self.view.run(pass_).applied_to(sums, device)
        self._last = NearestCentre(assigner.centres, self.metric), sums
        return sums
