"""`exact.functions`, compiled."""

import math

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled, inner
from kmeans_dask.devices.cpu.direct import PRODUCT, all_sums, as_panels
from kmeans_dask.devices.cpu.rows import Rows, as_rows, widen
from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.exact.arrays import Array, ceil_div, frozen
from kmeans_dask.exact.buffers import recycled
from kmeans_dask.exact.functions import ATANH, LARGEST_EXPONENT, LN2_HIGH, LN2_LOW, TAYLOR

#: Narrow rows are scaled several at a time, in runs that are long enough to fill vectors.
_RUN_VALUES = 512


def scaled(rows: Array, mean: Array, scale: Array) -> Array:
    out = recycled(rows.shape, np.float64)
    repeats = min(len(rows), ceil_div(_RUN_VALUES, rows.shape[1]))
    if len(rows):
        means, scales = (np.tile(np.asarray(v, np.float64), repeats) for v in (mean, scale))
        _scale(as_rows(rows), means, scales, np.empty(len(means) + LANES), out.reshape(-1))
    return out


@compiled
def _scale(rows: Rows, means: Array, scales: Array, run: Array, out: Array) -> None:
    for start in range(0, len(out), len(means)):
        scaled_run = out[start : start + len(means)]
        widen(rows, start, len(scaled_run), run)
        for j in range(len(scaled_run)):
            scaled_run[j] = (run[j] - means[j]) / scales[j]


def products(rows: Array, others: Array) -> Array:
    return all_sums(rows, as_panels(others), len(others), PRODUCT)


@inner
def _decay(x: float) -> float:
    x = x if x < LARGEST_EXPONENT else LARGEST_EXPONENT
    halvings = np.floor(x * (1 / math.log(2)) + 0.5)
    rest, total = (halvings * LN2_HIGH - x) + halvings * LN2_LOW, 0.0
    for coefficient in TAYLOR:
        total = total * rest + coefficient
    power_of_two = np.int64((1023 - np.int64(halvings)) << 52).view(np.float64)
    return total * power_of_two


def decay(values: Array) -> Array:
    out = np.empty(values.shape)
    _decay_all(frozen(values, np.float64).reshape(-1), out.reshape(-1))
    return out


@compiled
def _decay_all(values: Array, out: Array) -> None:
    for i in range(len(values)):
        out[i] = _decay(values[i])


def signed_log(values: Array) -> Array:
    out = np.empty(values.shape)
    _log_all(frozen(values, np.float64).reshape(-1), out.reshape(-1))
    return out


@compiled
def _log_all(values: Array, out: Array) -> None:
    for i in range(len(values)):
        size = abs(values[i])
        whole = 1 + size
        exponent = (np.float64(whole * math.sqrt(0.5)).view(np.int64) >> 52) - 1022
        fraction = whole * np.int64((1023 - exponent) << 52).view(np.float64)
        s, total = (fraction - 1) / (fraction + 1), 0.0
        for coefficient in ATANH:
            total = total * (s * s) + coefficient
        rest = 2 * s * total + (exponent * LN2_LOW + (size - (whole - 1)) / whole)
        out[i] = math.copysign(exponent * LN2_HIGH + rest, values[i])
