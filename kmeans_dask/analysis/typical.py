"""A pass that finds each cluster's most typical rows: those nearest to its centre."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.exact.arrays import Array
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.model.results import Costs, Labels
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import Accumulator, Pass, Workspace

#: Enough to give a cluster a title by.
_ROWS_PER_CLUSTER = 3


class _Rows(NamedTuple):
    """Ordered by label, then cost, then index."""

    labels: Array
    costs: Array
    indices: Array


def _best_of(*found: _Rows) -> _Rows:
    every = _Rows(*map(np.concatenate, zip(*found, strict=True)))
    order = np.lexsort((every.indices, every.costs, every.labels))
    labels = every.labels[order]
    ranks = np.arange(len(labels)) - np.searchsorted(labels, labels)
    return _Rows(*(values[order[ranks < _ROWS_PER_CLUSTER]] for values in every))


@dataclass(frozen=True, eq=False)
class TypicalRows(Pass[_Rows, list[Array]]):
    assigner: Assigner

    def start(self, workspace: Workspace) -> Accumulator[_Rows]:
        return _Finder(self.assigner, workspace)

    def merge(self, a: _Rows, b: _Rows) -> _Rows:
        return _best_of(a, b)

    def finish(self, partial: _Rows) -> list[Array]:
        ends = np.searchsorted(partial.labels, np.arange(1, self.assigner.n_clusters))
        return np.split(partial.indices, ends)

    def need(self, load: Load) -> Need:
        return Need(load.threads * 80 * _ROWS_PER_CLUSTER * self.assigner.n_clusters)  # Ten arrays


class _Finder(Accumulator[_Rows]):
    def __init__(self, assigner: Assigner, workspace: Workspace) -> None:
        self._assigner = assigner
        self._workspace = workspace
        self._best = _Rows(np.empty(0, np.int32), np.empty(0), np.empty(0, np.int64))
        # What a row must beat, in each cluster that has enough rows already.
        self._worst_cost = np.full(assigner.n_clusters, np.inf)
        self._worst_index = np.full(assigner.n_clusters, np.iinfo(np.int64).max)

    def add(self, chunk: Chunk) -> None:
        labels = Labels(self._assigner).of(chunk, self._workspace)
        costs = Costs(self._assigner).of(chunk, self._workspace)
        near = np.flatnonzero(costs <= self._worst_cost[labels])
        rows = _Rows(labels[near], costs[near], chunk.indices_at(near))
        is_nearer = rows.costs < self._worst_cost[rows.labels]
        wins = is_nearer | (rows.indices < self._worst_index[rows.labels])
        if not wins.any():
            return
        best = self._best = _best_of(self._best, _Rows(*(values[wins] for values in rows)))
        ranks = np.arange(len(best.labels)) - np.searchsorted(best.labels, best.labels)
        last = ranks == _ROWS_PER_CLUSTER - 1
        self._worst_cost[best.labels[last]] = best.costs[last]
        self._worst_index[best.labels[last]] = best.indices[last]

    def result(self) -> _Rows:
        return self._best
