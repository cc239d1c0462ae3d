"""Passes that add up an assignment: each cluster's rows, and what they cost."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.algorithms.profile import splitters
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums
from kmeans_dask.exact.sums import ExactSum
from kmeans_dask.model.assigners import NearestCentre
from kmeans_dask.model.results import Labels
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import Accumulator, ChunkPass, Pass, Workspace
from kmeans_dask.runtime.per_row import RowValues
from kmeans_dask.runtime.view import View

#: Arrays the size of the centres: a device's forms of them, this iteration's and the last's, and
#: those through which the next are found.
_COPIES_OF_CENTRES = 6
#: A model holds its centres as they began, as they ended, and in the input's units.
_COPIES_IN_MODEL = 3
#: Sums of float32 rows take two or three limbs, and those of scaled rows three.
USUAL_LIMBS = 3


def centres_need(n_clusters: int, load: Load, n_limbs: int = 0) -> Need:
    """Each thread holds sums in its tally and as its result, and they merge into one more."""
    copies = _COPIES_OF_CENTRES + n_limbs * (2 * load.threads + 1)
    purpose = f"Working with {n_clusters:,} centres of {load.n_features:,} features"
    return Need(8 * n_clusters * (load.n_features + 1) * copies, purpose, "ask for fewer clusters")


def model_bytes(n_clusters: int, n_features: int) -> int:
    return 8 * n_clusters * n_features * _COPIES_IN_MODEL


class Summed(NamedTuple):
    sums: ClusterSums
    work: int  #: See `Tally.work`.


@dataclass(frozen=True, eq=False)
class SumClusters(Pass[Summed, Summed]):
    """Lloyd's pass. The passes that follow it in a read use its labels."""

    assigner: NearestCentre
    splitters: Array
    state: str | None = None  #: Under this name, parts have a tally from earlier iterations.
    #: Whether no iteration follows. Scores then start from these sums.
    reusable: bool = False

    @property
    def key(self) -> Hashable:
        return self.assigner.digest if self.reusable else self

    def start(self, workspace: Workspace) -> Accumulator[Summed]:
        return _Tallying(self, workspace)

    def merge(self, a: Summed, b: Summed) -> Summed:
        return Summed(a.sums.plus(b.sums), a.work + b.work)

    def finish(self, partial: Summed) -> Summed:
        return partial

    def need(self, load: Load) -> Need:
        return centres_need(self.assigner.n_clusters, load, len(self.splitters))


class _Tallying(Accumulator[Summed]):
    def __init__(self, pass_: SumClusters, workspace: Workspace) -> None:
        self._pass = pass_
        self._workspace = workspace
        search = pass_.assigner.search(workspace.device)
        tally, self._lease = workspace.states.pop(pass_.state or "", (None, None))
        if tally is not None and tally.can_follow(search):
            tally.restart(search)
        else:
            tally = self._lease = None  # Free the old one first.
            if pass_.state and not pass_.reusable:
                sums_bytes = pass_.assigner.n_clusters * pass_.splitters.nbytes
                self._lease = workspace.lease(search.tally_bytes(workspace.n_rows) + sums_bytes)
            tally = search.tally(pass_.splitters, keep=self._lease is not None)
        self._tally = tally

    def add(self, chunk: Chunk) -> None:
        labels = self._tally.assign(chunk.rows, chunk.weights)
        self._workspace.shared[Labels(self._pass.assigner)] = labels

    def result(self) -> Summed:
        summed = Summed(self._tally.sums.copy(), self._tally.work)
        if self._pass.state and self._lease and not self._pass.reusable:
            self._workspace.states[self._pass.state] = self._tally, self._lease
        return summed


class Costed(NamedTuple):
    inertia: ExactSum
    sizes: Array


@dataclass(frozen=True, eq=False)
class SumCosts(ChunkPass[Costed, Costed]):
    assigner: NearestCentre
    #: Centres to measure from, if not those that assign the rows.
    about: NearestCentre | None = None

    def compute(self, chunk: Chunk, workspace: Workspace) -> Costed:
        # It only borrows labels: with many candidates in one read, keeping each's would add up.
        labels = workspace.shared.get(Labels(self.assigner))
        if labels is None:
            labels = self.assigner.labels(chunk.rows, workspace.device)
        costs = (self.about or self.assigner).costs(chunk.rows, labels, workspace.device)
        sizes = np.bincount(labels, minlength=self.assigner.n_clusters)
        return Costed(workspace.device.total(chunk.weighted(costs)), sizes)

    def merge(self, a: Costed, b: Costed) -> Costed:
        return Costed(a.inertia + b.inertia, a.sizes + b.sizes)

    def finish(self, partial: Costed) -> Costed:
        return partial

    def need(self, load: Load) -> Need:
        return centres_need(self.assigner.n_clusters, load)


class Outcome(NamedTuple):
    inertia: float
    sizes: Array  #: Rows in each cluster.
    labels: Array | None  #: Only for an input in memory.


def final_sums(view: View, assigner: NearestCentre, state: str | None = None) -> SumClusters:
    return SumClusters(assigner, splitters(view), state, reusable=True)


def outcome_of(
    view: View, assigner: NearestCentre, state: str | None = None, with_labels: bool = True
) -> Outcome:
    """A fit's last read. It takes the sums too where they come free, or would cost another read."""
    in_memory = view.dataset.rows.in_memory
    sums = [final_sums(view, assigner, state)] if state or not in_memory else []
    labels = [RowValues(view, Labels(assigner))] if with_labels and in_memory else []
    results: list[Any] = view.run_together(*sums, *labels, SumCosts(assigner))
    costed = results[-1]
    return Outcome(float(costed.inertia), costed.sizes, results[-2] if labels else None)
