"""The CPU backend for dense rows: the compiled functions, behind the `Backend` interface."""

from typing import Any

import numpy as np

from kmeans_dask.backends.cpu import distances, neighbours, strategies, sums
from kmeans_dask.backends.cpu.codebook import usual_groups
from kmeans_dask.backends.cpu.compiler import cache_of, compiled_with
from kmeans_dask.backends.cpu.index import DirectIndex, packed_row_bytes, plan_index
from kmeans_dask.backends.cpu.relabel import relabel
from kmeans_dask.backends.cpu.rows import all_usable, checksum, uniforms
from kmeans_dask.backends.cpu.simd import LANES
from kmeans_dask.backends.interface import Backend, CentreIndex, InvertedLists
from kmeans_dask.backends.reference import transport
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.backends.reference.distances import Norm

#: With fewer pairs of rows × features, packing the rows takes longer than computing every cost.
_WORTH_FILTERING = 2**19


class CpuBackend(Backend):
    """The default backend. `Backend` documents each method, and defines its result."""

    costs = staticmethod(distances.costs)
    own_costs = staticmethod(distances.own_costs)
    relabel = staticmethod(relabel)
    total = staticmethod(sums.total)
    totals_by_label = staticmethod(sums.totals_by_label)
    describe = staticmethod(sums.describe)
    move_rows = staticmethod(sums.move_rows)
    means = staticmethod(sums.means)
    count_values = staticmethod(sums.count_values)
    sample_sums = staticmethod(sums.sample_sums)
    best_candidates = staticmethod(sums.best_candidates)
    solve_flow = staticmethod(compiled_with(transport.solve_flow, transport.CALLEES))
    scaled = staticmethod(distances.scaled)
    products = staticmethod(distances.products)
    decay = staticmethod(distances.decay)
    signed_log = staticmethod(distances.signed_log)
    landmark_weights = staticmethod(distances.landmark_weights)
    blend = staticmethod(distances.blend)
    all_usable = staticmethod(all_usable)
    checksum = staticmethod(checksum)
    uniforms = staticmethod(uniforms)

    def centre_index(
        self,
        centres: Array,
        norm: Norm = "squared",
        *,
        bytes_per_row: int | None = None,
        n_rows: int | None = None,
    ) -> CentreIndex:
        if norm == "absolute":
            return DirectIndex(self, centres, norm)
        return plan_index(self, centres, bytes_per_row, n_rows)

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
        return bounds + packed_row_bytes(n_features // 4) * (n_features >= LANES)


def compile_search() -> None:
    """Compile the nearest-centre search, which nearly every fit and prediction needs."""
    CpuBackend().centre_index(np.eye(2), n_rows=2).nearest(np.eye(2))


def search_cache() -> Any:
    """Return the disk cache of the nearest-centre search, or None if no folder is writable."""
    return cache_of(strategies.label_rows)
