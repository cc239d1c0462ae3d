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

import numpy as np

from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.compiler import inner, inner_unordered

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


@inner
def _framed(value: float, origin: float, scale: float) -> float:
    """Apart from its caller, so that the subtraction is never reordered."""
    return (value - origin) * scale


@inner_unordered
def to_float32(row: Array, origin: Array, scale: float, out: Array) -> float:
    """Write the row in the frame, and return its squared norm."""
    norm = 0.0
    for j in range(len(row)):
        value = _framed(row[j], origin[j], scale)
        out[j] = value
        norm += value * value
    if norm < _LARGEST_NORM:
        return norm
    for j in range(len(row)):
        out[j] = 0
    return math.inf


@inner
def to_int16(values: Array, norm: float, out: Array) -> float:
    """Round framed values to int16, and return the size of one step."""
    unit = math.sqrt(min(max(norm, _SMALLEST_NORM), _LARGEST_NORM)) / _INT16_LENGTH
    factor = np.float32(1 / unit)
    for j in range(len(values)):
        out[j] = np.int32(np.rint(values[j] * factor))
    return unit


@inner
def low_and_slack(norm: float, error: float) -> tuple[float, float]:
    """A vector's share of the lower bound, and of the step from there to the upper bound."""
    return ((1 - error) * norm if norm < _LARGEST_NORM else -1e37), 2 * error * norm
