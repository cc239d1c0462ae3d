"""The definition's float64 distances, compiled.

Each lane adds one centre's terms in feature order and nothing is fused, so the bits equal those
of `exact.distances` on every CPU.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.devices.cpu.compiler import compiled, inner
from kmeans_dask.devices.cpu.vectors import F64, LANES, Vectors
from kmeans_dask.exact.arrays import Array, ceil_div, frozen
from kmeans_dask.exact.distances import Norm


def _square(v: Vectors, value: Any, column: Any) -> Any:
    gap = v.builder.fsub(value, column)
    return v.builder.fmul(gap, gap)


def _absolute(v: Vectors, value: Any, column: Any) -> Any:
    return v.call(f"llvm.fabs.v{LANES}f64", value.type, [v.builder.fsub(value, column)])


def _panel_sums(term_of: Callable[[Vectors, Any, Any], Any]) -> Any:
    @intrinsic
    def panel_sums(_: Any, row: Any, panel: Any, out: Any) -> Any:
        """Sum the terms of `row` and a panel of shape (features, LANES) into `out`."""

        def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
            v = Vectors(context, build)
            values, centres, result = map(v.data, signature.args, arguments)
            total = v.variable(v.constant(F64, [0.0] * LANES))
            with cgutils.for_range(build, v.length(row, arguments[0], 0)) as loop:
                value = build.load(v.at(values, loop.index))
                value = v.spread(context.cast(build, value, row.dtype, types.float64))
                term = term_of(v, value, v.load(v.at(centres, loop.index, LANES), F64))
                build.store(build.fadd(build.load(total), term), total)
            v.store(build.load(total), result)

        return types.void(row, panel, out), generate

    return panel_sums


squared_panel = _panel_sums(_square)
manhattan_panel = _panel_sums(_absolute)
product_panel = _panel_sums(lambda v, value, column: v.builder.fmul(value, column))


def as_panels(centres: Array) -> Array:
    """Centres as (panels, features, LANES). The last panel repeats the last centre."""
    slots = np.minimum(np.arange(ceil_div(len(centres), LANES) * LANES), len(centres) - 1)
    return frozen(centres[slots].reshape(-1, LANES, centres.shape[1]).swapaxes(1, 2), np.float64)


@inner
def _row_costs(row: Array, panels: Array, manhattan: bool, out: Array) -> None:
    for p in range(len(panels)):
        if manhattan:
            manhattan_panel(row, panels[p], out[p])
        else:
            squared_panel(row, panels[p], out[p])


@compiled
def _all_costs(rows: Array, panels: Array, manhattan: bool, out: Array) -> None:
    for i in range(len(rows)):
        _row_costs(rows[i], panels, manhattan, out[i])


def costs(rows: Array, centres: Array, norm: Norm = "squared") -> Array:
    panels = as_panels(centres)
    out = np.empty((len(rows), len(panels), LANES))
    _all_costs(frozen(rows), panels, norm == "absolute", out)
    return out.reshape(len(rows), len(panels) * LANES)[:, : len(centres)]


@compiled
def _own_costs(rows: Array, centres: Array, labels: Array, out: Array) -> None:
    # Four rows at a time, because each row's additions must wait for one another.
    last = len(rows) - 1
    for i in range(0, len(rows), 4):
        i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        x0, x1, x2, x3 = rows[i], rows[i1], rows[i2], rows[i3]
        c0, c1 = centres[labels[i]], centres[labels[i1]]
        c2, c3 = centres[labels[i2]], centres[labels[i3]]
        t0 = t1 = t2 = t3 = 0.0
        for j in range(rows.shape[1]):
            g0, g1, g2, g3 = x0[j] - c0[j], x1[j] - c1[j], x2[j] - c2[j], x3[j] - c3[j]
            t0, t1, t2, t3 = t0 + g0 * g0, t1 + g1 * g1, t2 + g2 * g2, t3 + g3 * g3
        out[i], out[i1], out[i2], out[i3] = t0, t1, t2, t3


@compiled
def _own_absolute_costs(rows: Array, centres: Array, labels: Array, out: Array) -> None:
    for i in range(len(rows)):
        row, centre, total = rows[i], centres[labels[i]], 0.0
        for j in range(len(row)):
            total += abs(row[j] - centre[j])
        out[i] = total


def own_costs(rows: Array, centres: Array, labels: Array, norm: Norm = "squared") -> Array:
    out = np.empty(len(rows))
    fill = _own_absolute_costs if norm == "absolute" else _own_costs
    fill(frozen(rows), frozen(centres, np.float64), frozen(labels, np.int32), out)
    return out
