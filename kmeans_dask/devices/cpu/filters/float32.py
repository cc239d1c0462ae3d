"""Every feature in float32.

A dot product of d terms, in any order, is off by at most γ‖x‖‖c‖ with γ = du / (1 - du), so 2 x·c
is off by γN. Rounding x and c adds 2uN. The norms are summed in float64. Rounding them, the frame's
grid, the few additions after the products, and the definition's own rounding add under 20uN.
"""

from kmeans_dask.devices.cpu.filters.base import Filter
from kmeans_dask.devices.cpu.frame import U
from kmeans_dask.devices.cpu.packed import FLOAT32


def float32_error(n_terms: int) -> float:
    steps = (n_terms + 22) * U
    return steps / (1 - steps)


class Float32(Filter):
    code = FLOAT32
    packing_cycles = 0

    @property
    def words(self) -> int:
        return self.n_features

    @property
    def error(self) -> float:
        return float32_error(self.n_features)
