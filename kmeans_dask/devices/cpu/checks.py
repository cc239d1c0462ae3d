"""Checks of values as they are read."""

from typing import Any

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.exact.arrays import LARGEST_VALUE, Array, frozen
from kmeans_dask.exact.checksums import FACTORS, SPREAD, as_words


def all_usable(values: Array) -> bool:
    if values.dtype.kind != "f":
        return True
    # Without the sign, floats order as their bit patterns do, and NaN comes last.
    values = frozen(values)
    bits = np.dtype(f"u{values.itemsize}")
    largest = min(float(np.finfo(values.dtype).max), LARGEST_VALUE)
    limit = np.array(largest, values.dtype).view(bits)[()]
    without_sign = bits.type(np.iinfo(bits).max >> 1)
    return not _any_above(values.reshape(-1).view(bits), without_sign, limit)


@compiled
def _any_above(patterns: Array, mask: Any, limit: Any) -> bool:
    found = False
    for i in range(len(patterns)):
        found |= patterns[i] & mask > limit
    return found


def checksum(values: Array) -> int:
    return int(_checksum(frozen(as_words(values), np.uint32), FACTORS, np.uint64(SPREAD)))


@compiled
def _checksum(words: Array, factors: Array, spread: np.uint64) -> np.uint64:
    total = np.uint64(0)
    for start in range(0, len(words), len(factors)):
        run, run_total = words[start : start + len(factors)], np.uint64(0)
        for i in range(len(run)):
            run_total += np.uint64(run[i]) * np.uint64(factors[i])
        total = total * spread + run_total
    return total
