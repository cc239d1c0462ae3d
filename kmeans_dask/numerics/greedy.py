"""Greedy k-means++ (Arthur and Vassilvitskii, 2007) on rows in memory.

It uses the definition's distances, so that it picks the same rows on every CPU.
"""

import math

import numpy as np

from kmeans_dask.numerics.arrays import Array, frozen
from kmeans_dask.numerics.compiler import compiled
from kmeans_dask.numerics.direct import all_costs
from kmeans_dask.numerics.draws import uniforms
from kmeans_dask.numerics.vectors import LANES


def greedy_rows(
    rows: Array, weights: Array, k: int, seed: int, manhattan: bool = False, per_round: int = 1
) -> Array:
    """The indices of k rows. They repeat only if fewer than k rows are distinct.

    A round draws `LANES` candidates, with chances in proportion to what they cost now, and keeps
    the `per_round` that lower the total most.
    """
    draws = uniforms(seed, np.arange(k * LANES).reshape(k, LANES))
    chosen = [int(_draw(weights, draws[0, :1])[0])]
    weights, costs = frozen(weights, np.float64), all_costs(rows, rows[chosen], manhattan)
    least, totals = costs[:, 0].copy(), np.empty(LANES)
    while len(chosen) < k and (chances := weights * least).any():
        candidates = _draw(chances, draws[len(chosen)])
        costs = frozen(all_costs(rows, rows[candidates], manhattan))
        for _ in range(min(per_round, k - len(chosen))):
            _totals_with(costs, least, weights, totals)
            lane = totals.argmin()
            if least[candidates[lane]] > 0:
                chosen.append(candidates[lane])
                np.minimum(least, costs[:, lane], out=least)
            else:  # Rounding hides every gain.
                if (fresh := np.flatnonzero(least[candidates] > 0)).size:
                    chosen.append(candidates[fresh[0]])
                    np.minimum(least, costs[:, fresh[0]], out=least)
                break
    return np.array(chosen + chosen[:1] * (k - len(chosen)))


def _draw(chances: Array, draws: Array) -> Array:
    running = np.cumsum(chances / chances.max())
    last = np.searchsorted(running, running[-1])
    return np.minimum(np.searchsorted(running, draws * running[-1], side="right"), last)


@compiled
def _totals_with(costs: Array, least: Array, weights: Array, totals: Array) -> None:
    for lane in range(len(totals)):
        totals[lane] = 0
    for i in range(len(costs)):
        now, weight = least[i], weights[i]
        for lane in range(costs.shape[1]):
            totals[lane] += weight * (costs[i, lane] if costs[i, lane] < now else now)


def rounds_within(budget: float, n_rows: int, n_features: int, k: int) -> int:
    """How many centres a round must keep to stay near a budget of rows × features × rounds."""
    return min(LANES // 2, math.ceil(n_rows * n_features * k / budget))
