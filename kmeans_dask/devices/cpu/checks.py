"""Checks of values as they are read."""

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.exact.arrays import LARGEST_VALUE, Array, frozen
from kmeans_dask.exact.checksums import FACTORS, SPREAD, as_words

#: Without the sign, floats order as their bit patterns do, and NaN comes last.
_MASK_32, _LIMIT_32 = np.int32(2**31 - 1), np.finfo(np.float32).max.view(np.int32)
_MASK_64, _LIMIT_64 = np.int64(2**63 - 1), np.float64(LARGEST_VALUE).view(np.int64)


def all_usable(values: Array) -> bool:
    if values.dtype.kind != "f":
        return True
    values = frozen(values)
    return not _any_above(values.reshape(-1).view(np.uint8), values.itemsize)


@compiled
def _any_above(data: Array, itemsize: int) -> bool:
    if itemsize == 4:
        singles, largest = data.view(np.int32), np.int32(0)
        for i in range(len(singles)):
            largest = max(largest, np.int32(singles[i] & _MASK_32))
        return bool(largest > _LIMIT_32)
    doubles, found = data.view(np.int64), False
    for i in range(len(doubles)):
        found |= doubles[i] & _MASK_64 > _LIMIT_64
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
