"""Checks of values as they are read."""

from typing import Any

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.exact.arrays import LARGEST_VALUE, Array, frozen
from kmeans_dask.exact.checksums import FOLD, SPREAD, as_words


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
    return int(_checksum(frozen(as_words(values), np.uint32)))


@compiled
def _checksum(words: Array) -> np.uint64:
    total, spread = np.uint64(0), np.uint32(0)
    for i in range(len(words)):
        factor = np.uint32((spread ^ (spread >> np.uint32(FOLD))) | np.uint32(1))
        total += np.uint64(words[i]) * np.uint64(factor)
        spread = np.uint32(spread + np.uint32(SPREAD))
    return total
