"""A pass that keeps the rows with the lowest keys in each of many groups."""

from abc import abstractmethod
from typing import NamedTuple, TypeVar

import numpy as np

from kmeans_dask.exact.arrays import Array
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import Accumulator, Pass, Workspace

Result = TypeVar("Result")
#: An entry's numbers, in the ten or so arrays through which it is merged and sorted.
_BYTES_PER_ENTRY = 100


def ranks_within(groups: Array) -> Array:
    """Each entry's place in its own group, from 0. `groups` is sorted."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


class Entries(NamedTuple):
    groups: Array
    keys: Array
    indices: Array
    rows: Array  #: Without features, unless the pass keeps them.

    def take(self, which: Array) -> "Entries":
        return Entries(*(values[which] for values in self))


class LowestByGroup(Pass[Entries, Result]):
    """Its partial result is ordered by group, then key, then the row's index."""

    quotas: Array  #: By group.
    keeps_rows = False

    @abstractmethod
    def entries(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array, Array]:
        """Places in the chunk, with a group and a key for each."""

    def start(self, workspace: Workspace) -> Accumulator[Entries]:
        return _Keeper(self, workspace)

    def merge(self, a: Entries, b: Entries) -> Entries:
        return self.lowest_of([a, b])

    def lowest_of(self, found: list[Entries]) -> Entries:
        every = Entries(*map(np.concatenate, zip(*found, strict=True)))
        order = np.lexsort((every.indices, every.keys, every.groups))
        groups = every.groups[order]
        return every.take(order[ranks_within(groups) < self.quotas[groups]])

    def need(self, load: Load) -> Need:
        row_bytes = 4 * load.n_features * load.itemsize * self.keeps_rows
        return Need(load.threads * int(self.quotas.sum()) * (_BYTES_PER_ENTRY + row_bytes))


class _Keeper(Accumulator[Entries]):
    def __init__(self, pass_: LowestByGroup[Result], workspace: Workspace) -> None:
        self._pass = pass_
        self._workspace = workspace
        self._found: list[Entries] = []
        self._n_unsorted = 0
        self._room = int(pass_.quotas.sum())
        #: What a key must not exceed, in each group that has its quota.
        self._worst = np.where(pass_.quotas > 0, np.inf, -np.inf)

    def add(self, chunk: Chunk) -> None:
        places, groups, keys = self._pass.entries(chunk, self._workspace)
        near = np.flatnonzero(keys <= self._worst[groups])
        places = places[near]
        rows = chunk.rows[places] if self._pass.keeps_rows else np.empty((len(near), 0))
        self._found.append(Entries(groups[near], keys[near], chunk.indices_at(places), rows))
        self._n_unsorted += len(near)
        if self._n_unsorted > self._room:
            self.result()

    def result(self) -> Entries:
        best = self._pass.lowest_of(self._found)
        self._found, self._n_unsorted = [best], 0
        last = ranks_within(best.groups) == self._pass.quotas[best.groups] - 1
        self._worst[best.groups[last]] = best.keys[last]
        return best
