"""The leading principal components of the centres, in float32, and the length of the rest.

Let y be a vector's m components on an orthonormal basis, and ρ the length of what remains. Then
x·c ≤ y_x·y_c + ρ_x ρ_c, which is a dot product of m + 1 words. It gives a lower bound on the
distance but no upper one, so a row's slack is infinite, and its winner is always measured.

A component is added up in four runs, and is off by at most γ‖x‖ for d / 4 terms. So y is off by
η‖x‖ with η = γ√m, and y_x·y_c and ‖y‖² by under 3η of their bounds. ρ² = ‖x‖² - ‖y‖² is raised by
ε‖x‖², so it is never too small.
"""

import math
from dataclasses import dataclass

import numpy as np

from kmeans_dask.devices.cpu.compiler import inlined
from kmeans_dask.devices.cpu.filters.base import Filter, squared_norms
from kmeans_dask.devices.cpu.filters.float32 import float32_error
from kmeans_dask.devices.cpu.functions import products
from kmeans_dask.devices.cpu.packed import LEADING, Packed, aligned
from kmeans_dask.devices.cpu.tiles import project
from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.exact.arrays import Array, ceil_div

#: Rounds of subspace iteration. Where the spectrum falls fast enough to be of use, two find it.
_ROUNDS = 2
#: A row of which a smaller share of the square is left may be only rounding.
_LEAST_LEFT = 2.0**-60


def leading_components(centres: Array, count: int) -> Array:
    """Orthonormal rows that span most of the centres. Any others would cost only speed."""
    components = centres[:: len(centres) // count][:count]
    for _ in range(_ROUNDS):
        components = _orthonormal(products(products(components, centres), centres.T))
    return components


def _orthonormal(rows: Array) -> Array:
    """By Gram and Schmidt, since LAPACK would leave its threads spinning. A row may become zero."""
    found = np.zeros(rows.shape)
    for i, row in enumerate(rows / (np.abs(rows).max() or 1)):
        before = np.square(row).sum()
        for _ in range(2):  # The second round removes what rounding left of the earlier rows.
            row = row - np.einsum("i,ij", np.einsum("ij,j", found[:i], row), found[:i])
        if (after := np.square(row).sum()) > _LEAST_LEFT * before + _LEAST_LEFT**4:
            found[i] = row / np.sqrt(after)
    return found


@dataclass(frozen=True, eq=False)
class Leading(Filter):
    components: Array  #: One fewer than fills whole panels.
    code = LEADING

    @property
    def words(self) -> int:
        return len(self.components) + 1

    @property
    def error(self) -> float:
        eta = math.sqrt(self.words) * float32_error(ceil_div(self.n_features, 4))
        return 3 * eta + float32_error(self.words)

    @property
    def packing_cycles(self) -> float:
        return self.n_features * self.words / LANES + 40

    @property
    def basis(self) -> Array:
        rows = np.vstack([self.components, np.zeros(self.n_features)])
        panels = aligned((self.words // LANES, self.n_features, LANES), np.float32)
        panels[:] = rows.reshape(-1, LANES, self.n_features).swapaxes(1, 2)
        return panels

    def doubt(self, probes: Array, centres: Array) -> Array:
        rest_of_probes, rest = (
            v - products(products(v, self.components), self.components.T) for v in (probes, centres)
        )
        bound = np.sqrt(squared_norms(rest_of_probes)[:, None] * squared_norms(rest))
        return 2 * (bound - products(rest_of_probes, rest)) + 2 * super().doubt(probes, centres)


@inlined
def to_components(book: Packed, values: Array, norm: float, out: Array) -> None:
    """Of what `to_frame` wrote."""
    kept = project(book.basis, values, out)
    out[len(book.basis) * LANES - 1] = math.sqrt(max(norm - kept, 0.0) + book.error * norm)
