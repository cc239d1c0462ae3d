"""The CPU's compiled functions, behind the interface of a device."""

from kmeans_dask.devices.cpu import (
    checks,
    cluster_sums,
    codes,
    direct,
    draws,
    functions,
    manhattan,
    moments,
    samples,
    sums,
    within,
)
from kmeans_dask.devices.cpu.compiler import compiled_with
from kmeans_dask.devices.cpu.families import PackedFamilies
from kmeans_dask.devices.cpu.layout import usual_groups
from kmeans_dask.devices.cpu.search import FilteredSearch, packed_row_bytes
from kmeans_dask.devices.cpu.small_samples import PanelSample
from kmeans_dask.devices.cpu.strategies.yinyang import Yinyang
from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.devices.interface import Device, Families, Search, SmallSample
from kmeans_dask.exact import transport
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.distances import Norm

#: Pairs × features, below which packing the rows takes longer than measuring every pair.
_WORTH_FILTERING = 2**19


class CpuDevice(Device):
    costs = staticmethod(direct.costs)
    own_costs = staticmethod(direct.own_costs)
    total = staticmethod(moments.total)
    totals_by_label = staticmethod(sums.totals_by_label)
    describe = staticmethod(moments.describe)
    move_rows = staticmethod(cluster_sums.move_rows)
    means = staticmethod(cluster_sums.means)
    count_values = staticmethod(manhattan.count_values)
    sample_sums = staticmethod(samples.sample_sums)
    best_candidates = staticmethod(samples.best_candidates)
    clear_market = staticmethod(compiled_with(transport.clear_market, transport.STEPS))
    scaled = staticmethod(functions.scaled)
    products = staticmethod(functions.products)
    decay = staticmethod(functions.decay)
    signed_log = staticmethod(functions.signed_log)
    shares = staticmethod(codes.shares)
    blend = staticmethod(codes.blend)
    all_usable = staticmethod(checks.all_usable)
    checksum = staticmethod(checks.checksum)
    uniforms = staticmethod(draws.uniforms)

    def most_tally_bytes_per_row(self, n_clusters: int, n_features: int) -> int:
        bounds = Yinyang.bytes_for(usual_groups(n_clusters, n_features))
        return bounds + packed_row_bytes(n_features // 4) * (n_features >= LANES)

    def families(self, centres: Array, parents: Array, n_probe: int) -> Families:
        return PackedFamilies(centres, parents, n_probe)

    def first_within(
        self, rows: Array, others: Array, stops: Array, most_cost: float, norm: Norm = "squared"
    ) -> Array:
        if norm == "absolute" or len(rows) * others.size < _WORTH_FILTERING:
            return super().first_within(rows, others, stops, most_cost, norm)
        return within.first_within(rows, others, stops, most_cost)

    def small_sample(self, rows: Array, weights: Array, splitters: Array) -> SmallSample:
        return PanelSample(self, rows, weights, splitters)

    def search(
        self,
        centres: Array,
        norm: Norm = "squared",
        *,
        bytes_per_row: int | None = None,
        n_rows: int | None = None,
    ) -> Search:
        if norm == "absolute":
            return manhattan.ManhattanSearch(self, centres, norm)
        return FilteredSearch.planned(self, centres, bytes_per_row, n_rows)
