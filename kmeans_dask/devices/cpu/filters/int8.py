"""Every feature in int8, four to a word.

A vector's largest value becomes 127 steps. That is too coarse for a worst case to be of use, so
each vector's rounding is measured: x = x̂ + r, and c = s(q + e) for a step s and integers q. Then

    |x·c - x̂·sq| = s|r·q + x·e| ≤ s(‖r‖ max‖q‖ + ‖x‖ max‖e‖) = s × doubt,

with maxima over the centres, so that `doubt` belongs to the row. The lower bound takes off
2s × doubt, and the upper bound adds twice that. The products are exact. The float32 steps add under
34uN, and a share of `doubt` that is under 2⁻⁸.

The CPU multiplies unsigned bytes by signed ones. So a row's integers are raised by 128, and each
centre's sum starts from -128 Σq.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.devices.cpu.compiler import inlined
from kmeans_dask.devices.cpu.filters.base import Filter, squared_norms
from kmeans_dask.devices.cpu.frame import U
from kmeans_dask.devices.cpu.packed import INT8, LENGTH, ROUNDING, UNIT, WORDS, Packed
from kmeans_dask.devices.cpu.vectors import F32, I8, I32, I64, LANES, ROUNDER, Vectors
from kmeans_dask.exact.arrays import Array, ceil_div

_STEPS, _RAISE = 127, 128
#: With more features, a sum of products could pass 2³¹.
MOST_FEATURES = 2**16
_MARGIN = np.float32(1 + 2.0**-8)
#: The frame's grid has no smaller value but zero.
_LEAST_VALUE = 2.0**-61


class Int8(Filter):
    code = INT8
    error = 34 * U

    @property
    def words(self) -> int:
        return ceil_div(self.n_features, 4)

    @property
    def packing_cycles(self) -> float:
        return self.n_features / 4 + 35

    def doubt(self, probes: Array, centres: Array) -> Array:
        rounding = math.sqrt(self.n_features / 12)  # In steps, if it is uniform.
        row_steps, steps = (
            np.abs(v).max(axis=1) / _STEPS + _LEAST_VALUE for v in (probes, centres)
        )
        longest = (np.sqrt(squared_norms(centres)) / steps).max()
        doubts = rounding * (row_steps * longest + np.sqrt(squared_norms(probes)))
        return 2 * doubts[:, None] * steps


@intrinsic
def _round(_: Any, values: Any, out: Any) -> Any:
    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        v, integers = Vectors(context, build), ir.VectorType(I32, LANES)
        source, length = v.data(values, arguments[0]), v.length(values, arguments[0], 0)
        target = build.bitcast(v.data(out, arguments[1]), I8.as_pointer())
        # Without the sign, floats order as their bit patterns do, and integers compare faster.
        largest = v.variable(build.bitcast(v.spread(F32(_LEAST_VALUE)), integers))
        with cgutils.for_range_slice(build, I64(0), length, I64(LANES)) as (start, _):
            sizes = build.and_(v.load(v.at(source, start), I32), v.spread(I32(2**31 - 1)))
            both = [sizes, build.load(largest)]
            build.store(v.call(f"llvm.smax.v{LANES}i32", integers, both), largest)
        top = v.call(f"llvm.vector.reduce.smax.v{LANES}i32", I32, [build.load(largest)])
        top = build.bitcast(top, F32)
        factor = v.spread(build.fdiv(F32(_STEPS), top))
        rounder = v.spread(build.fadd(ROUNDER, F32(_RAISE)))
        total = v.variable(v.spread(F32(0)))
        with cgutils.for_range_slice(build, I64(0), length, I64(LANES)) as (start, _):
            steps = build.fmul(v.load(v.at(source, start), F32), factor)
            raised = build.fadd(steps, rounder)
            lowest_bytes = build.trunc(build.bitcast(raised, integers), ir.VectorType(I8, LANES))
            v.store(lowest_bytes, v.at(target, start))
            lost = build.fsub(steps, build.fsub(raised, rounder))
            build.store(v.multiply_add(lost, lost, build.load(total)), total)
        found = [build.fmul(top, F32(1 / _STEPS)), v.sum_lanes(build.load(total))]
        return context.make_tuple(build, signature.return_type, found)

    return types.UniTuple(types.float32, 2)(values, out), generate


@inlined
def row_to_int8(values: Array, norm: float, row: Array) -> None:
    """Round what `to_frame` wrote into a packed row, in whole vectors."""
    unit, lost = _round(values, row[WORDS:])
    row[UNIT], row[ROUNDING], row[LENGTH] = unit, unit * np.sqrt(lost), np.sqrt(np.float32(norm))


@inlined
def doubt_of(book: Packed, row: Array) -> float:
    return (row[ROUNDING] * book.extremes[0] + row[LENGTH] * book.extremes[1]) * _MARGIN


@inlined
def centre_to_int8(book: Packed, values: Array, slot: int, out: Array) -> float:
    """Round what `to_frame` wrote for a centre, and return the step."""
    unit, lost = _round(values, out)
    raised, total, squares = out.view(np.uint8), 0, 0
    for j in range(len(raised)):
        integer = np.int32(raised[j]) - _RAISE
        total, squares = total + int(integer), squares + int(integer * integer)
        raised[j] = integer
    book.offsets[slot] = -_RAISE * total
    book.extremes[0] = max(book.extremes[0], math.sqrt(squares))
    book.extremes[1] = max(book.extremes[1], math.sqrt(lost))
    return unit
