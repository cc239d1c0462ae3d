"""The device for sparse input, by squared distance. Centres are dense, and may stand as rows."""

import functools
from collections.abc import Callable
from typing import Any

from kmeans_dask.devices.cpu.device import CpuDevice
from kmeans_dask.devices.cpu.sparse import costs, lengths, sums
from kmeans_dask.devices.cpu.sparse.costs import Centres
from kmeans_dask.devices.cpu.sparse.search import SparseSearch
from kmeans_dask.devices.interface import Search
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.distances import Norm
from kmeans_dask.exact.sparse import SparseRows

_DENSE = CpuDevice()


def _either(for_sparse: Callable[..., Any], for_dense: Callable[..., Any]) -> Any:
    """A method that goes by the kind of its rows."""

    def method(*arguments: Any) -> Any:
        is_sparse = any(isinstance(argument, SparseRows) for argument in arguments)
        return (for_sparse if is_sparse else for_dense)(*arguments)

    return staticmethod(functools.wraps(for_sparse)(method))


def _costs(rows: SparseRows, centres: Array, norm: Norm = "squared") -> Array:
    return costs.costs(rows, Centres.of(centres))


def _own_costs(rows: SparseRows, centres: Array, labels: Array, norm: Norm = "squared") -> Array:
    return costs.own_costs(rows, Centres.of(centres), labels)


def _all_usable(rows: SparseRows) -> bool:
    return _DENSE.all_usable(rows.values)


class SparseDevice(CpuDevice):
    costs = _either(_costs, _DENSE.costs)
    own_costs = _either(_own_costs, _DENSE.own_costs)
    describe = _either(sums.describe, _DENSE.describe)
    move_rows = _either(sums.move_rows, _DENSE.move_rows)
    sample_sums = _either(sums.sample_sums, _DENSE.sample_sums)
    unit_rows = _either(lengths.unit_rows, _DENSE.unit_rows)
    all_usable = _either(_all_usable, _DENSE.all_usable)

    def most_tally_bytes_per_row(self, n_clusters: int, n_features: int) -> int:
        return 0

    def search(
        self,
        centres: Array,
        norm: Norm = "squared",
        *,
        bytes_per_row: int | None = None,
        n_rows: int | None = None,
    ) -> Search:
        return SparseSearch(self, centres, norm)
