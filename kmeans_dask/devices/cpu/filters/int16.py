"""Every feature in int16, two to a word.

A vector is scaled to the length Q. Rounding moves it by at most √d / 2, a fraction η of Q. The
products are exact, and stay below (Q + √d / 2)² < 2³¹. So x·c is off by at most (2η + η²)‖x‖‖c‖,
and 2 x·c by (2η + η²)N. The float32 steps before and after add under 34uN.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.devices.cpu.compiler import inlined
from kmeans_dask.devices.cpu.filters.base import Filter
from kmeans_dask.devices.cpu.frame import SMALLEST_NORM, U
from kmeans_dask.devices.cpu.packed import INT16
from kmeans_dask.devices.cpu.vectors import F32, I16, I32, I64, LANES, ROUNDER, Vectors
from kmeans_dask.exact.arrays import Array, ceil_div

_Q = 32_760.0


class Int16(Filter):
    code = INT16

    @property
    def words(self) -> int:
        return ceil_div(self.n_features, 2)

    @property
    def error(self) -> float:
        eta = math.sqrt(self.n_features) / 2 / _Q
        return 2 * eta + eta * eta + 34 * U

    @property
    def packing_cycles(self) -> float:
        return self.n_features / 8 + 25


@intrinsic
def _round(_: Any, values: Any, factor: Any, out: Any) -> Any:
    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(context, build)
        source = v.data(values, arguments[0])
        target = build.bitcast(v.data(out, arguments[2]), I16.as_pointer())
        length = v.length(values, arguments[0], 0)
        with cgutils.for_range_slice(build, I64(0), length, I64(LANES)) as (start, _):
            lanes = build.fmul(v.load(v.at(source, start), F32), v.spread(arguments[1]))
            bits = build.bitcast(build.fadd(lanes, v.spread(ROUNDER)), ir.VectorType(I32, LANES))
            v.store(build.trunc(bits, ir.VectorType(I16, LANES)), v.at(target, start))

    return types.void(values, types.float32, out), generate


@inlined
def to_int16(values: Array, norm: float, out: Array) -> float:
    """Round what `to_frame` wrote, in whole vectors, and return the size of a step."""
    unit = math.sqrt(max(norm, SMALLEST_NORM)) * (1 / _Q)
    _round(values, np.float32(1 / unit), out)
    return unit
