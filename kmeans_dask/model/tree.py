"""Leaves under a tree of nodes.

A row keeps its `n_probe` nearest nodes of the top level, then the nearest as many among their
children, and so on. Its label is the nearest leaf under the last that it kept. Ties go to the lower
number.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from kmeans_dask.devices.interface import Device, Families, Search, Tally
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.model.metrics import Metric
from kmeans_dask.runtime.steps import digest_of


class Tree(Assigner):
    kind = "tree"

    def __init__(
        self,
        centres: Array,
        metric: Metric,
        structure: Mapping[str, Any],
        descender: "_TreeSearch | None" = None,
    ) -> None:
        """`structure` is as from `structure_of`."""
        super().__init__(centres, metric)
        self.structure = dict(structure)
        depth = sum(name.startswith("parents_") for name in structure)
        self.nodes = [frozen(structure[f"nodes_{i}"], np.float64) for i in range(depth - 1)]
        self.parents = [frozen(structure[f"parents_{i}"], np.int32) for i in range(depth)]
        self.n_probe = int(np.ravel(structure["n_probe"])[0])
        self._descender = descender
        if descender:
            self.centres = descender.centres  # One array, so that it is pickled once.

    @staticmethod
    def structure_of(nodes: list[Array], parents: list[Array], n_probe: int) -> dict[str, Array]:
        """`nodes` has one level fewer than `parents`: it lacks the leaves."""
        return (
            {f"nodes_{level}": values for level, values in enumerate(nodes)}
            | {f"parents_{level}": values for level, values in enumerate(parents)}
            | {"n_probe": np.array([n_probe])}
        )

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self.centres, self.metric.name, *self.nodes, *self.parents, self.n_probe)

    def labeller(self, device: Device) -> "_TreeSearch":
        found = self._descender
        if found is None or type(found.device) is not type(device):
            levels = zip([*self.nodes, self.centres], self.parents, strict=True)
            families = [device.families(*level, self.n_probe) for level in levels]
            found = self._descender = _TreeSearch(device, families, self.n_probe)
        return found

    def with_centres(self, centres: Array) -> "Tree":
        moved = self._descender and self._descender.moved_to(centres)
        return Tree(centres, self.metric, self.structure, moved)

    def probing(self, n_probe: int) -> "Tree":
        found = self._descender
        structure = self.structure_of(self.nodes, self.parents, n_probe)
        found = found and _TreeSearch(found.device, found.levels, n_probe)
        return Tree(self.centres, self.metric, structure, found)

    def renumbered(self, order: Array) -> "Tree":
        parents = [*self.parents[:-1], self.parents[-1][order]]
        structure = self.structure_of(self.nodes, parents, self.n_probe)
        return Tree(self.centres[order], self.metric, structure)

    def ancestors(self, level: int) -> Array:
        """Each leaf's node at a level."""
        nodes = np.arange(self.n_clusters, dtype=np.int32)
        for parents in self.parents[:level:-1]:
            nodes = parents[nodes]
        return nodes


class _TreeSearch(Search):
    def __init__(self, device: Device, levels: list[Families], n_probe: int) -> None:
        super().__init__(device, levels[-1].centres, "squared")
        self.centres = levels[-1].centres
        self.levels = levels
        self.n_probe = n_probe

    def probes(self, rows: Array) -> Array:
        """The nodes under which each row's leaf is sought."""
        probes = np.zeros((len(rows), 1), np.int32)
        for level in self.levels[:-1]:
            probes = level.nearest_among(rows, probes, min(self.n_probe, len(level.centres)))
        return probes

    def nearest(self, rows: Array) -> Array:
        return self.levels[-1].nearest_among(rows, self.probes(rows), 1)[:, 0]

    def margins(self, rows: Array) -> tuple[Array, Array]:
        return self.nearest(rows), np.zeros(len(rows))

    def moved_to(self, centres: Array, work_per_row: float | None = None) -> "_TreeSearch":
        return _TreeSearch(
            self.device, [*self.levels[:-1], self.levels[-1].moved_to(centres)], self.n_probe
        )

    def tally(self, splitters: Array, keep: bool) -> Tally:
        return _TreeTally(self, splitters) if keep else Tally(self, splitters)

    def tally_bytes(self, n_rows: int) -> int:
        return 4 * n_rows * (1 + min(self.n_probe, len(self.centres)))


class _TreeTally(Tally):
    """Only leaves move, so a row keeps its probes. It moves between sums if its label changes."""

    search: _TreeSearch

    def __init__(self, search: _TreeSearch, splitters: Array) -> None:
        super().__init__(search, splitters)
        self._by_chunk: list[tuple[Array, Array]] = []
        self._next_chunk = 0

    def restart(self, search: Search) -> None:
        assert isinstance(search, _TreeSearch)
        self.search, self._next_chunk = search, 0

    def assign(self, rows: Array, weights: Array) -> Array:
        if self._next_chunk == len(self._by_chunk):
            self._by_chunk.append((self.search.probes(rows), np.full(len(rows), -1, np.int32)))
        probes, before = self._by_chunk[self._next_chunk]
        labels = self.search.levels[-1].nearest_among(rows, probes, 1)[:, 0]
        self.search.device.move_rows(self.sums, rows, weights, before, labels)
        self._by_chunk[self._next_chunk] = probes, labels
        self._next_chunk += 1
        return labels
