"""The frame in which every filter works, and the form of every filter's bounds.

A vector becomes (x - origin) × scale in float32. Write N = ‖x‖² + ‖c‖², so that 2‖x‖‖c‖ ≤ N, and
u = 2⁻²⁴. If a filter's estimate of ‖x - c‖² = N - 2 x·c is off by at most εN + δ, then

    lower = (1 - ε)‖x‖² - δ  +  (1 - ε)‖c‖² - 2 x·c
    upper = lower + 2ε‖x‖² + 3δ + 2ε‖c‖²

enclose the distance. The terms separate, so each row and each centre carries its own `low` and
`slack`, and the tiles yield lower bounds at no extra cost. δ covers what is lost near zero. The
third δ keeps any proven gap wider than the definition's own underflow.

Far vectors are clipped to a box. That brings no two vectors farther apart, so lower bounds hold,
and a far centre stays far from near rows. A clipped vector has infinite slack.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kmeans_dask.devices.cpu.compiler import inlined
from kmeans_dask.devices.cpu.rows import WIDE, RowReader, Rows
from kmeans_dask.devices.cpu.vectors import F32, F64, LANES, Vectors
from kmeans_dask.exact.arrays import Array

U = 2.0**-24
#: Factors that round a float32 result outwards, with room for a few roundings before it.
UP, DOWN = np.float32(1 + 2.0**-21), np.float32(1 - 2.0**-21)
#: Half the box's side. With the most features, squared norms stay far below float32's limit.
BOX = 2.0**40
#: A vector with a smaller squared norm has not been clipped.
INSIDE = BOX * BOX
#: Adding and subtracting it rounds to multiples of 2⁻⁶⁰, so that no product is subnormal. Those
#: take some CPUs a hundred times as long.
_GRID = 1.5 * 2.0**-8
#: No vector but zero has a smaller squared norm.
SMALLEST_NORM = 2.0**-122
_ZERO = np.float32(0)


def underflow_error(n_features: int, scale: float) -> float:
    """δ: what the grid loses, and float64 in the definition's squares.

    The grid moves x - c by at most g = 2⁻⁵⁹ √d, and its square by 2g‖x - c‖ + g² ≤ uN + 2g² / u.
    """
    return min(n_features * (2.0**-92 + 2.0**-1074 * scale * scale), 1e30)


def _framing(clip: bool) -> Any:
    @intrinsic
    def frame(_: Any, rows: Any, first: Any, origin: Any, scale: Any, out: Any) -> Any:
        def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
            v = Vectors(context, build)
            shifts, result = v.data(origin, arguments[2]), v.data(out, arguments[4])
            total, grid = v.variable(ir.Constant(WIDE, None)), v.spread(F64(_GRID))

            def convert(lanes: Any, start: Any, _: Any) -> None:
                lanes = build.fsub(lanes, v.load(v.at(shifts, start), F64))
                lanes = build.fsub(v.multiply_add(lanes, v.spread(arguments[3]), grid), grid)
                if clip:
                    lanes = v.larger(v.smaller(lanes, v.spread(F64(BOX))), v.spread(F64(-BOX)))
                v.store(build.fptrunc(lanes, ir.VectorType(F32, LANES)), v.at(result, start))
                build.store(v.multiply_add(lanes, lanes, build.load(total)), total)

            length = v.length(origin, arguments[2], 0)
            RowReader(v, rows, *arguments[:2]).each_vector(length, convert)
            return v.sum_lanes(build.load(total))

        return types.float64(rows, types.int64, origin, types.float64, out), generate

    return frame


_frame, _frame_and_clip = _framing(clip=False), _framing(clip=True)


@inlined
def to_frame(rows: Rows, index: int, origin: Array, scale: float, out: Array) -> float:
    """Write as many values as `origin` has, from row `index` on, and return their squared norm.

    It works in whole vectors: `origin` ends in zeros, and zeros are written past the end.
    """
    norm = _frame(rows, index * rows.n_features, origin, scale, out)
    if norm < INSIDE:
        return norm
    return _frame_and_clip(rows, index * rows.n_features, origin, scale, out)


@inlined
def low_and_slack(norm: float, error: float) -> tuple[float, float]:
    """A vector's share of the lower bound, and of the step from there to the upper bound."""
    return (1 - error) * norm, 2 * error * norm if norm < INSIDE else math.inf


@inlined
def smaller(a: np.float32, b: np.float32) -> np.float32:
    """One instruction, where `min` takes several to handle NaN."""
    return a if a < b else b


@inlined
def root_down(square: np.float32) -> np.float32:
    return np.sqrt(square if square > _ZERO else _ZERO) * DOWN
