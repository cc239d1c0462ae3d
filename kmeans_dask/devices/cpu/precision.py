"""Rows in the filter's precision, and the bound on what that loses.

In the layout's frame, write N = ‖x‖² + ‖c‖², so that 2‖x‖‖c‖ ≤ N, and u = 2⁻²⁴. If the filter's
estimate of ‖x - c‖² = N - 2 x·c is off by at most εN + δ, then

    lower = (1 - ε)‖x‖² - δ  +  (1 - ε)‖c‖² - 2 x·c
    upper = lower + 2ε‖x‖² + 3δ + 2ε‖c‖²

enclose the distance. The terms separate, so each row and each centre carries its own `low` and
`slack`, and the tiles yield lower bounds at no extra cost. δ covers underflow. The third δ keeps
any proven gap wider than the definition's own underflow.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.devices.cpu.compiler import inlined
from kmeans_dask.devices.cpu.vectors import F32, F64, I16, I32, I64, LANES, Vectors
from kmeans_dask.exact.arrays import Array

_U = 2.0**-24
#: The length to which a vector is scaled before rounding to int16.
_INT16_LENGTH = 32_760.0
#: A vector with a larger squared norm could overflow float32. It gets bounds that prove nothing.
_LARGEST_NORM = 1e30
_SMALLEST_NORM = 2.0**-100


def float32_error(n_features: int) -> float:
    """ε in float32.

    A dot product of d terms, in any order, is off by at most γ‖x‖‖c‖ with γ = du / (1 - du), so
    2 x·c is off by γN. Rounding x and c adds 2uN. The norms are summed in float64. Rounding them,
    the few additions after the products, and the definition's own rounding add under 18uN.
    """
    steps = (n_features + 20) * _U
    return steps / (1 - steps)


def int16_error(n_features: int) -> float:
    """ε in int16.

    Rounding moves a vector of length Q by at most √d / 2, a fraction η of it. The products are
    exact, and stay below (Q + √d / 2)² < 2³¹. So x·c is off by at most (2η + η²)‖x‖‖c‖, and
    2 x·c by (2η + η²)N. The float32 steps before and after add under 32uN.
    """
    eta = math.sqrt(n_features) / 2 / _INT16_LENGTH
    return 2 * eta + eta * eta + 32 * _U


def underflow_error(n_features: int, scale: float) -> float:
    """δ: what float32 can lose near zero, and float64 in the definition's squares."""
    return min(_SMALLEST_NORM + n_features * 2.0**-1074 * scale * scale, _LARGEST_NORM)


@intrinsic
def _frame(_: Any, row: Any, origin: Any, scale: Any, out: Any) -> Any:
    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        v, element = Vectors(context, build), context.get_data_type(row.dtype)
        values, shifts, result = (v.data(signature.args[i], arguments[i]) for i in (0, 1, 3))
        length, wide = v.length(row, arguments[0], 0), ir.VectorType(F64, LANES)
        total = v.variable(ir.Constant(wide, None))

        def convert(lanes: Any, start: Any) -> None:
            if element != F64:
                lanes = (build.fpext if element == F32 else build.uitofp)(lanes, wide)
            lanes = build.fsub(lanes, v.load(v.at(shifts, start), F64))
            lanes = build.fmul(lanes, v.spread(arguments[2]))
            v.store(build.fptrunc(lanes, ir.VectorType(F32, LANES)), v.at(result, start))
            build.store(v.multiply_add(lanes, lanes, build.load(total)), total)

        whole = build.and_(length, I64(-LANES))
        with cgutils.for_range_slice(build, I64(0), whole, I64(LANES)) as (start, _):
            convert(v.load(v.at(values, start), element), start)
        with build.if_then(build.icmp_signed("<", whole, length)):
            convert(v.load_some(v.at(values, whole), element, build.sub(length, whole)), whole)
        return v.sum_lanes(build.load(total))

    return types.float64(row, origin, types.float64, out), generate


@inlined
def to_float32(row: Array, origin: Array, scale: float, out: Array) -> float:
    """Write the row in the frame, and return its squared norm.

    It works in whole vectors: `origin` ends in zeros, and zeros are written past the row's end.
    """
    norm = _frame(row, origin, scale, out)
    if norm < _LARGEST_NORM:
        return norm
    for j in range(len(row)):
        out[j] = 0
    return math.inf


@intrinsic
def _round(_: Any, values: Any, factor: Any, out: Any) -> Any:
    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(context, build)
        source, target = v.data(values, arguments[0]), v.data(out, arguments[2])
        length = v.length(values, arguments[0], 0)
        with cgutils.for_range_slice(build, I64(0), length, I64(LANES)) as (start, _):
            lanes = build.fmul(v.load(v.at(source, start), F32), v.spread(arguments[1]))
            # Adding 1.5 · 2²³ rounds to a whole number, and leaves it in the lowest bits.
            lanes = build.fadd(lanes, v.constant(F32, [1.5 * 2**23] * LANES))
            bits = build.bitcast(lanes, ir.VectorType(I32, LANES))
            v.store(build.trunc(bits, ir.VectorType(I16, LANES)), v.at(target, start))

    return types.void(values, types.float32, out), generate


@inlined
def to_int16(values: Array, norm: float, out: Array) -> float:
    """Round what `to_float32` wrote to int16, in whole vectors, and return the size of a step."""
    unit = math.sqrt(min(max(norm, _SMALLEST_NORM), _LARGEST_NORM)) * (1 / _INT16_LENGTH)
    _round(values, np.float32(1 / unit), out)
    return unit


@inlined
def low_and_slack(norm: float, error: float) -> tuple[float, float]:
    """A vector's share of the lower bound, and of the step from there to the upper bound."""
    return ((1 - error) * norm if norm < _LARGEST_NORM else -1e37), 2 * error * norm
