"""`exact.codes`, compiled."""

import math

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.devices.cpu.functions import decay
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.exact.codes import GRID, LEAST_BANDWIDTH


def shares(costs: Array, bandwidth: float) -> Array:
    exponents = np.empty(costs.shape)
    _exponents(frozen(costs), bandwidth, exponents)
    weights = decay(exponents)
    _normalise(weights)
    return weights


@compiled
def _exponents(costs: Array, bandwidth: float, out: Array) -> None:
    for i in range(len(costs)):
        total = 0.0
        for j in range(costs.shape[1]):
            total += costs[i, j]
        rate = costs.shape[1] / max(bandwidth * total, LEAST_BANDWIDTH)
        for j in range(costs.shape[1]):
            out[i, j] = (costs[i, j] - costs[i, 0]) * rate


@compiled
def _normalise(shares: Array) -> None:
    for i in range(len(shares)):
        total = 0.0
        for j in range(shares.shape[1]):
            total += shares[i, j]
        for j in range(shares.shape[1]):
            shares[i, j] *= 1 / total


def blend(indices: Array, shares: Array, vectors: Array) -> Array:
    out = np.zeros((len(indices), vectors.shape[1]))
    _blend(frozen(indices, np.int32), frozen(shares), frozen(vectors), out)
    return out


@compiled
def _blend(indices: Array, shares: Array, vectors: Array, out: Array) -> None:
    for i in range(len(out)):
        square = 0.0
        for j in range(out.shape[1]):
            total = 0.0
            for n in range(indices.shape[1]):
                total += shares[i, n] * vectors[np.uint32(indices[i, n]), j]
            out[i, j], square = total, square + total * total
        for j in range(out.shape[1] if square else 0):
            out[i, j] = np.rint(out[i, j] / math.sqrt(square) * (1 / GRID)) * GRID
