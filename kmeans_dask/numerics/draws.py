"""Random numbers that depend on (seed, purpose, index) alone, never on chunks or order."""

import hashlib

import numpy as np

from kmeans_dask.numerics.arrays import Array, frozen
from kmeans_dask.numerics.compiler import compiled


def derive(seed: int, *purpose: str | int) -> int:
    """An independent 64-bit seed for one purpose."""
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:8], "little")


def uniforms(seed: int, indices: Array) -> Array:
    """One number in (0, 1) per index: that element of the seed's SplitMix64 stream."""
    out = np.empty(indices.shape)
    _split_mix(np.uint64(seed), frozen(indices, np.int64).reshape(-1), out.reshape(-1))
    return out


@compiled
def _split_mix(seed: np.uint64, indices: Array, out: Array) -> None:
    for i in range(len(indices)):
        z = seed + np.uint64(indices[i] + 1) * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        out[i] = (np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(12)) + 0.5) * 2.0**-52
