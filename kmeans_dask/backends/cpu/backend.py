"""The CPU backend for dense rows: the compiled functions, behind the `Backend` interface."""

from typing import Any

import numpy as np

from kmeans_dask.backends.cpu import distances, index, neighbours, relabel, rows, strategies, sums
from kmeans_dask.backends.cpu.codebook import usual_groups
from kmeans_dask.backends.cpu.compiler import cache_of, compiled_with
from kmeans_dask.backends.cpu.simd import LANES
from kmeans_dask.backends.interface import Backend, CentreIndex, InvertedLists
from kmeans_dask.backends.reference import transport
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.backends.reference.distances import Norm

#: With fewer pairs of rows × features, packing the rows takes longer than computing every cost.
_WORTH_FILTERING = 2**19


class CpuBackend(Backend):
    """The default backend. `Backend` documents each method, and defines its result.

    A function in `distances`, `relabel`, `rows` or `sums` overrides the static method of its name.
    """

    solve_flow = staticmethod(compiled_with(transport.solve_flow, transport.CALLEES))

    def centre_index(
        self, centres: Array, norm: Norm = "squared", **hints: int | None
    ) -> CentreIndex:
        if norm == "absolute":
            return index.DirectIndex(self, centres, norm)
        return index.plan_index(self, centres, **hints)

    def inverted_lists(self, centres: Array, parents: Array, n_probe: int) -> InvertedLists:
        return neighbours.PackedInvertedLists(centres, parents, n_probe)

    def first_within(
        self, rows: Array, others: Array, stops: Array, most_cost: float, norm: Norm = "squared"
    ) -> Array:
        if norm == "absolute" or len(rows) * others.size < _WORTH_FILTERING:
            return super().first_within(rows, others, stops, most_cost, norm)
        return neighbours.first_within(rows, others, stops, most_cost)

    def most_accumulator_bytes_per_row(self, n_clusters: int, n_features: int) -> int:
        bounds = strategies.bound_bytes(strategies.YINYANG, usual_groups(n_clusters, n_features))
        return bounds + index.packed_row_bytes(n_features // 4) * (n_features >= LANES)


for _name, _function in (vars(distances) | vars(relabel) | vars(rows) | vars(sums)).items():
    if isinstance(vars(Backend).get(_name), staticmethod):
        setattr(CpuBackend, _name, staticmethod(_function))


def compile_search() -> None:
    """Compile the nearest-centre search, which nearly every fit and prediction needs."""
    CpuBackend().centre_index(np.eye(2), n_rows=2).nearest(np.eye(2))


def search_cache() -> Any:
    """Return the disk cache of the nearest-centre search, or None if no folder is writable."""
    return cache_of(strategies.label_rows)
