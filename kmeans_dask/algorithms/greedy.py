"""Greedy k-means++ (Arthur and Vassilvitskii, 2007) on a sample.

It uses the definition's distances, so that it picks the same rows on every CPU.
"""

import numpy as np

from kmeans_dask.algorithms.sampling import Sample
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array, ceil_div, frozen
from kmeans_dask.exact.distances import Norm
from kmeans_dask.exact.draws import uniforms
from kmeans_dask.exact.sparse import dense

#: Candidates in a round. A CPU measures sixteen for the price of one.
CANDIDATES = 16
#: Rows × features × rounds: about half a second.
_WORK = 2**29


def greedy_centres(sample: Sample, norm: Norm, k: int, seed: int, device: Device) -> Array:
    """With bounded effort. Any first part of a sample is itself a sample."""
    d = sample.rows.shape[1]
    sample = sample.take(slice(max(4 * k, 2 * _WORK // (k * d))))
    per_round = min(CANDIDATES // 2, ceil_div(len(sample.rows) * d * k, _WORK))
    return dense(sample.rows[greedy_rows(sample, norm, k, seed, device, per_round)])


def greedy_rows(
    sample: Sample, norm: Norm, k: int, seed: int, device: Device, per_round: int
) -> Array:
    """The places of k rows. They repeat only if fewer than k rows are distinct.

    A round draws candidates, with chances in proportion to what they cost now, and keeps the
    `per_round` that lower the total most.
    """
    rows, weights = sample.rows, frozen(sample.weights, np.float64)
    draws = uniforms(seed, np.arange(k * CANDIDATES).reshape(k, CANDIDATES))
    chosen = [int(_pick(weights, draws[0, :1])[0])]
    least = device.costs(rows, rows[chosen], norm)[:, 0].copy()
    while len(chosen) < k and (chances := weights * least).any():
        candidates = _pick(chances, draws[len(chosen)])
        costs = device.costs(rows, rows[candidates], norm)
        count = min(per_round, k - len(chosen))
        chosen += device.best_candidates(candidates, costs, least, weights, count)
    return np.array(chosen + chosen[:1] * (k - len(chosen)))


def _pick(chances: Array, draws: Array) -> Array:
    running = np.cumsum(chances / chances.max())
    last = np.searchsorted(running, running[-1])
    return np.minimum(np.searchsorted(running, draws * running[-1], side="right"), last)
