"""`exact.functions`, compiled."""

import math

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled, inner
from kmeans_dask.devices.cpu.direct import as_panels, product_panel
from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.exact.arrays import Array, ceil_div, frozen
from kmeans_dask.exact.buffers import recycled
from kmeans_dask.exact.functions import LARGEST_EXPONENT, LN2_HIGH, LN2_LOW, TAYLOR

#: Rows that meet a panel while it is in the L1 cache.
_BLOCK = 32
#: Narrow rows are scaled several at a time, in runs that are long enough to fill vectors.
_RUN_VALUES = 512


def scaled(rows: Array, mean: Array, scale: Array) -> Array:
    out = recycled(rows.shape, np.float64)
    repeats = min(len(rows), ceil_div(_RUN_VALUES, rows.shape[1]))
    if len(rows):
        means, scales = (np.tile(np.asarray(v, np.float64), repeats) for v in (mean, scale))
        _scale(frozen(rows).reshape(-1), means, scales, out.reshape(-1))
    return out


@compiled
def _scale(values: Array, means: Array, scales: Array, out: Array) -> None:
    for start in range(0, len(values), len(means)):
        run, scaled_run = values[start : start + len(means)], out[start : start + len(means)]
        for j in range(len(run)):
            scaled_run[j] = (run[j] - means[j]) / scales[j]


def products(rows: Array, others: Array) -> Array:
    panels = as_panels(others)
    out = np.empty((len(rows), len(panels), LANES))
    _products(frozen(rows, np.float64), panels, out)
    return out.reshape(len(rows), len(panels) * LANES)[:, : len(others)]


@compiled
def _products(rows: Array, panels: Array, out: Array) -> None:
    for start in range(0, len(rows), _BLOCK):
        for p in range(len(panels)):
            for i in range(start, min(start + _BLOCK, len(rows))):
                product_panel(rows[i], panels[p], out[i, p])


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
