"""`exact.draws`, compiled.

The CPU's compiled functions, behind the interface of a device.
"""

import numpy as np

from kmeans_dask.backends.cpu import distances, neighbours, sums
from kmeans_dask.backends.cpu import rows as checks
from kmeans_dask.backends.cpu.codebook import usual_groups
from kmeans_dask.backends.cpu.compiler import compiled, compiled_with
from kmeans_dask.backends.cpu.index import FilteredIndex, PanelSample, packed_row_bytes
from kmeans_dask.backends.cpu.neighbours import PackedInvertedLists
from kmeans_dask.backends.cpu.simd import LANES
from kmeans_dask.backends.cpu.strategies import Yinyang
from kmeans_dask.backends.interface import Backend, CentreIndex, InvertedLists, SmallSample
from kmeans_dask.backends.reference import transport
from kmeans_dask.backends.reference.arrays import FIRST_MIX, SECOND_MIX, STRIDE, Array, frozen
from kmeans_dask.backends.reference.distances import Norm


def uniforms(seed: int, indices: Array) -> Array:
    out = np.empty(indices.shape)
    _split_mix(np.uint64(seed), frozen(indices, np.int64).reshape(-1), out.reshape(-1))
    return out


@compiled
def _split_mix(seed: np.uint64, indices: Array, out: Array) -> None:
    for i in range(len(indices)):
        z = seed + np.uint64(indices[i] + 1) * np.uint64(STRIDE)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(FIRST_MIX)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(SECOND_MIX)
        out[i] = (np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(12)) + 0.5) * 2.0**-52


#: Pairs × features, below which packing the rows takes longer than measuring every pair.
_WORTH_FILTERING = 2**19


class CpuBackend(Backend):
    costs = staticmethod(distances.costs)
    own_costs = staticmethod(distances.own_costs)
    total = staticmethod(sums.total)
    totals_by_label = staticmethod(sums.totals_by_label)
    describe = staticmethod(sums.describe)
    move_rows = staticmethod(sums.move_rows)
    means = staticmethod(sums.means)
    count_values = staticmethod(distances.count_values)
    sample_sums = staticmethod(sums.sample_sums)
    best_candidates = staticmethod(sums.best_candidates)
    solve_flow = staticmethod(compiled_with(transport.solve_flow, transport.HELPER_FUNCTIONS))
    scaled = staticmethod(distances.scaled)
    products = staticmethod(distances.products)
    decay = staticmethod(distances.decay)
    signed_log = staticmethod(distances.signed_log)
    shares = staticmethod(distances.shares)
    blend = staticmethod(distances.blend)
    all_usable = staticmethod(checks.all_usable)
    checksum = staticmethod(checks.checksum)
    uniforms = staticmethod(uniforms)

    def most_accumulator_bytes_per_row(self, n_clusters: int, n_features: int) -> int:
        bounds = Yinyang.bytes_for(usual_groups(n_clusters, n_features))
        return bounds + packed_row_bytes(n_features // 4) * (n_features >= LANES)

    def inverted_lists(self, centres: Array, parents: Array, n_probe: int) -> InvertedLists:
        return PackedInvertedLists(centres, parents, n_probe)

    def first_within(
        self, rows: Array, others: Array, stops: Array, most_cost: float, norm: Norm = "squared"
    ) -> Array:
        if norm == "absolute" or len(rows) * others.size < _WORTH_FILTERING:
            return super().first_within(rows, others, stops, most_cost, norm)
        return neighbours.first_within(rows, others, stops, most_cost)

    def small_sample(self, rows: Array, weights: Array, splitters: Array) -> SmallSample:
        return PanelSample(self, rows, weights, splitters)

    def search(
        self,
        centres: Array,
        norm: Norm = "squared",
        *,
        bytes_per_row: int | None = None,
        n_rows: int | None = None,
    ) -> CentreIndex:
        if norm == "absolute":
            return distances.ManhattanIndex(self, centres, norm)
        return FilteredIndex.planned(self, centres, bytes_per_row, n_rows)
