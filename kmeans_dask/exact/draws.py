"""Random numbers that depend on (seed, purpose, index) alone, never on chunks or order."""

import hashlib

import numpy as np

from kmeans_dask.exact.arrays import Array

#: The constants of SplitMix64 (Steele, Lea and Flood, 2014).
STRIDE, FIRST_MIX, SECOND_MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def derive(seed: int, *purpose: str | int) -> int:
    """An independent 64-bit seed for one purpose."""
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:8], "little")


def uniforms(seed: int, indices: Array) -> Array:
    """One number in (0, 1) per index: that element of the seed's SplitMix64 stream."""
    state = (indices + 1).astype(np.uint64) * np.uint64(STRIDE) + np.uint64(seed)
    state = (state ^ (state >> 30)) * np.uint64(FIRST_MIX)
    state = (state ^ (state >> 27)) * np.uint64(SECOND_MIX)
    top_bits = (state ^ (state >> 31)) >> 12
    return (top_bits + 0.5) * 2.0**-52
