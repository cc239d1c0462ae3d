"""The nearest centres of sparse rows, by a filter in front of the definition.

The filter is ‖c‖² - 2 x·c, which is the cost less ‖x‖². With u = 2⁻⁵³ and d features, the
definition rounds by at most 2(d + 3)u(‖x‖² + ‖c‖²), and the filter by at most as much. A centre's
bounds leave twice their sum. Where bounds overlap, the definition decides.
"""

import functools
import threading
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.devices.cpu.compiler import compiled, inlined
from kmeans_dask.devices.cpu.device import CpuDevice
from kmeans_dask.devices.cpu.sparse import costs
from kmeans_dask.devices.cpu.sparse.costs import Centres, Compressed, defined_cost
from kmeans_dask.devices.cpu.vectors import F64, I64, Vectors
from kmeans_dask.devices.interface import Device, Search
from kmeans_dask.exact.arrays import Array, ceil_div, frozen
from kmeans_dask.exact.distances import SMALLEST_DISTANCE, Norm
from kmeans_dask.exact.sparse import SparseRows, dense

#: Centres in a panel. One feature of them fills a cache line.
_LANES = 8
_SLACK_PER_FEATURE, _UNDERFLOW = 2.0**-50, SMALLEST_DISTANCE**2
_IN_DOUBT = -1
_NO_CENTRES = SparseRows.of_dense(np.empty((0, 0)))


class _Panels(NamedTuple):
    values: Array  #: (panels, features, lanes)
    squares: Array  #: By centre.


class SparseSearch(Search):
    """It is prepared where it is first used, so that only the centres travel."""

    def __init__(self, device: Device, centres: Array, norm: Norm) -> None:
        super().__init__(device, centres, norm)
        self._lock = threading.Lock()
        self._panels: _Panels | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseSearch, (self.device, self.centres, self.norm)

    @functools.cached_property
    def _measured(self) -> Centres:
        return Centres.of(self.centres)

    @functools.cached_property
    def _for_dense_rows(self) -> Search:
        return CpuDevice().search(self._whole(), self.norm)

    def _whole(self) -> Array:
        return frozen(dense(self.centres)) if isinstance(self.centres, SparseRows) else self.centres

    def costs(self, rows: Array) -> Array:
        if not isinstance(rows, SparseRows):
            return self._for_dense_rows.costs(rows)
        return costs.costs(rows, self._measured)

    def nearest(self, rows: Array) -> Array:
        if not isinstance(rows, SparseRows):
            return self._for_dense_rows.nearest(rows)
        return self._ranked(rows, 1)[:, 0]

    def nearest_few(self, rows: Array, count: int) -> tuple[Array, Array]:
        if not isinstance(rows, SparseRows):
            return self._for_dense_rows.nearest_few(rows, count)
        found = self._ranked(rows, count)
        least = np.column_stack([costs.own_costs(rows, self._measured, own) for own in found.T])
        return found, np.maximum.accumulate(least, axis=1)  # Near ties may round the other way.

    def _ranked(self, rows: SparseRows, count: int) -> Array:
        found = self._filtered(rows, count, Centres.of(_NO_CENTRES))
        if len(doubtful := np.flatnonzero(found[:, 0] == _IN_DOUBT)):
            found[doubtful] = self._filtered(rows[doubtful], count, self._measured)
        return found

    def _filtered(self, rows: SparseRows, count: int, centres: Centres) -> Array:
        with self._lock:
            panels = self._panels = self._panels or _panels_of(self._whole())
        found = np.empty((len(rows), count), np.int32)
        lower, upper = np.empty((2, len(panels.values) * _LANES))
        _rank(Compressed.of(rows), panels, centres, lower, upper, found)
        return found


def _panels_of(centres: Array) -> _Panels:
    k, d = centres.shape
    panels = _Panels(np.empty((ceil_div(k, _LANES), d, _LANES)), np.zeros(k))
    _pack(centres, panels, np.empty(_LANES))
    return panels


@compiled
def _pack(centres: Array, panels: _Panels, squares: Array) -> None:
    k = len(centres)
    for panel in range(len(panels.values)):
        first = panel * _LANES
        for lane in range(_LANES):
            squares[lane] = 0
        for j in range(centres.shape[1]):
            for lane in range(_LANES):
                value = centres[min(first + lane, k - 1), j]
                panels.values[panel, j, lane] = value
                squares[lane] += value * value
        for c in range(first, min(first + _LANES, k)):
            panels.squares[c] = squares[c - first]


@intrinsic
def _products(_: Any, values: Any, columns: Any, panel: Any, out: Any) -> Any:
    """One row's products with the centres of a panel."""

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(context, build)
        ours, places, theirs, target = map(v.data, signature.args, arguments)
        total = v.variable(v.spread(F64(0), _LANES))
        with cgutils.for_range(build, v.length(values, arguments[0], 0)) as loop:
            value = v.spread(build.load(v.at(ours, loop.index)), _LANES)
            column = build.zext(build.load(v.at(places, loop.index)), I64)
            lanes = v.load(v.at(theirs, build.mul(column, I64(_LANES))), F64, _LANES)
            build.store(v.multiply_add(value, lanes, build.load(total)), total)
        v.store(build.load(total), target)

    return types.void(values, columns, panel, out), generate


@inlined
def _least(keys: Array, k: int, best: Array) -> None:
    """Fill `best` with the places of the least keys: the lowest first on a tie."""
    for c in range(k):
        place = min(c, len(best))
        while place and keys[c] < keys[best[place - 1]]:
            if place < len(best):
                best[place] = best[place - 1]
            place -= 1
        if place < len(best):
            best[place] = c


@compiled
def _rank(
    rows: Compressed, panels: _Panels, centres: Centres, lower: Array, upper: Array, found: Array
) -> None:
    """Without `centres`, it only marks the rows that are in doubt."""
    k, share = len(panels.squares), (panels.values.shape[1] + 8) * _SLACK_PER_FEATURE
    for i in range(len(found)):
        values = rows.values[rows.starts[i] : rows.starts[i + 1]]
        columns = rows.columns[rows.starts[i] : rows.starts[i + 1]]
        own_squares, best = 0.0, found[i]
        for place in range(len(values)):
            own_squares += values[place] * values[place]
        for panel in range(len(panels.values)):
            _products(values, columns, panels.values[panel], upper[panel * _LANES :])
        for c in range(k):
            filtered = panels.squares[c] - 2 * upper[c]
            slack = share * (own_squares + panels.squares[c]) + _UNDERFLOW
            lower[c], upper[c] = filtered - slack, filtered + slack
        _least(upper, k, best)
        most, overlaps = upper[best[-1]], -len(best)
        for c in range(k):
            overlaps += lower[c] <= most
        for place in range(1, len(best)):
            overlaps += lower[best[place]] <= upper[best[place - 1]]
        if overlaps and not len(centres.is_listed):
            best[0] = _IN_DOUBT
        elif overlaps:
            for c in range(k):
                upper[c] = defined_cost(rows, i, centres, c) if lower[c] <= most else np.inf
            _least(upper, k, best)
