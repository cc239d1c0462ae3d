"""A quick checksum that tells whether values, or their order, have changed between two reads."""

import numpy as np

from kmeans_dask.exact.arrays import Array

#: 2³² over the golden ratio, which spreads consecutive places over all 32 bits.
SPREAD = 0x9E3779B9
#: Folding the high bits down makes the factors irregular, so that swaps do not cancel.
FOLD = 15


def as_words(values: Array) -> Array:
    """The bytes in fours, with zeros after the last."""
    raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    if spare := -len(raw) % 4:
        raw = np.append(raw, np.zeros(spare, np.uint8))
    return raw.view(np.uint32)


def checksum(values: Array) -> int:
    """Σ word × an odd factor that depends on its place, modulo 2⁶⁴."""
    words = as_words(values)
    spread = np.arange(len(words), dtype=np.uint32) * np.uint32(SPREAD)
    factors = (spread ^ (spread >> FOLD)) | 1
    return int((words.astype(np.uint64) * factors).sum())
