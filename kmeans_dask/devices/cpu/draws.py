"""`exact.draws`, compiled."""

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.exact.draws import FIRST_MIX, SECOND_MIX, STRIDE


def uniforms(seed: int, indices: Array) -> Array:
    out = np.empty(indices.shape)
    _split_mix(np.uint64(seed), frozen(indices, np.int64).reshape(-1), out.reshape(-1))
    return out


@compiled
def _split_mix(seed: np.uint64, indices: Array, out: Array) -> None:
    for i in range(len(indices)):
        z = seed + np.uint64(indices[i] + 1) * np.uint64(STRIDE)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(FIRST_MIX)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(SECOND_MIX)
        out[i] = (np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(12)) + 0.5) * 2.0**-52
