"""A quick checksum that tells whether values, or their order, have changed between two reads."""

import hashlib

import numpy as np

from kmeans_dask.exact.arrays import Array, frozen

#: 2⁶⁴ over the golden ratio, which is odd, and spreads a number over all 64 bits.
SPREAD = 0x9E3779B97F4A7C15
#: Odd and irregular, so that no change to one word is lost and swaps do not cancel. They take 8 kB,
#: which stays in the L1 cache.
FACTORS = frozen(np.frombuffer(hashlib.shake_128().digest(2**13), "<u4") | 1, np.uint32)


def as_words(values: Array) -> Array:
    """The bytes in fours, with zeros after the last."""
    raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    if spare := -len(raw) % 4:
        raw = np.append(raw, np.zeros(spare, np.uint8))
    return raw.view(np.uint32)


def checksum(values: Array) -> int:
    """Σ word × factor for each run of words, and a polynomial in those sums, modulo 2⁶⁴."""
    words, total = as_words(values), 0
    for start in range(0, len(words), len(FACTORS)):
        run = words[start : start + len(FACTORS)].astype(np.uint64)
        total = (total * SPREAD + int((run * FACTORS[: len(run)]).sum())) % 2**64
    return total
