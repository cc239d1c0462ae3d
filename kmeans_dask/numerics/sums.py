"""Exact per-cluster sums.

Each value is cut into limbs: multiples of fixed powers of two, a few dozen bits apart. A limb is
so narrow that adding it over every row never rounds in float64. Addition is then associative, so
the sums do not depend on chunks, threads or history, and a row that changes cluster can simply
be taken from one sum and added to another.
"""

from typing import NamedTuple

import numpy as np

from kmeans_dask.numerics.arrays import Array, frozen
from kmeans_dask.numerics.compiler import compiled, inlined, inner
from kmeans_dask.numerics.vectors import fused_multiply_add

#: Bits kept below a column's largest magnitude. Whatever is smaller rounds, the same way always.
_MOST_BITS = 600
#: Below this many features, loops over them are too short to fill vectors.
_NARROW = 8


class Sums(NamedTuple):
    limbs: Array  #: (clusters, limbs, features + 1). The last column sums the weights.
    counts: Array
    splitters: Array  #: (limbs, features + 1)

    @classmethod
    def zeros(cls, n_clusters: int, splitters: Array) -> "Sums":
        limbs = np.zeros((n_clusters, *splitters.shape))
        return cls(limbs, np.zeros(n_clusters, np.int64), frozen(splitters))

    def plus(self, other: "Sums") -> "Sums":
        return Sums(self.limbs + other.limbs, self.counts + other.counts, self.splitters)

    def copy(self) -> "Sums":
        return Sums(self.limbs.copy(), self.counts.copy(), frozen(self.splitters))

    def weights(self) -> Array:
        return self.limbs[:, ::-1, -1].sum(axis=1)

    def means(self, fallback: Array) -> Array:
        """Each cluster's weighted mean, or its row of `fallback` if it has no weight."""
        means = fallback.copy()
        _divide(frozen(self.limbs), self.weights(), means)
        return means

    def move(self, rows: Array, weights: Array, sources: Array, targets: Array) -> None:
        """Move rows between clusters in place. A source of -1 only adds."""
        ends = (frozen(sources, np.int32), frozen(targets, np.int32))
        _move_all(self, frozen(rows), frozen(weights), *ends, np.empty(rows.shape[1] + 1))


#: For a search that wants labels alone.
NO_SUMS = Sums.zeros(0, np.empty((0, 0)))


def plan_splitters(largest: Array, finest: Array, n_rows: int) -> Array:
    """Constants M that cut values into limbs: (v + M) - M is v rounded to a multiple of q.

    Per column, every |v| is below 2**largest and a multiple of 2**finest. With M = 1.5 · 2⁵² q,
    v + M lands where float64's spacing is q. A limb of b bits, summed over n rows, needs
    b + log₂ n bits, which must not pass 53.
    """
    bits = min(50, 52 - n_rows.bit_length())
    n_limbs = max(1, -(-min(int((largest - finest).max()), _MOST_BITS) // bits))
    with np.errstate(under="ignore"):
        return np.ldexp(1.5, 52 + largest - bits * np.arange(1, n_limbs + 1)[:, None])


@inlined
def move_row(sums: Sums, row: Array, weight: float, source: int, target: int, rest: Array) -> None:
    """Add a row to cluster `target`, and take it from `source` unless that is negative."""
    sums.counts[target] += 1
    if source >= 0:
        sums.counts[source] -= 1
    if len(row) >= _NARROW:
        _move_wide(sums, row, weight, source, target, rest)
        return
    for j in range(len(row) + 1):
        value = weight * row[j] if j < len(row) else weight
        for limb in range(len(sums.splitters)):
            part = (value + sums.splitters[limb, j]) - sums.splitters[limb, j]
            value -= part
            sums.limbs[np.uint32(target), limb, j] += part
            if source >= 0:
                sums.limbs[np.uint32(source), limb, j] -= part


@inner
def _move_wide(
    sums: Sums, row: Array, weight: float, source: int, target: int, rest: Array
) -> None:
    for j in range(len(row)):
        rest[j] = weight * row[j]
    rest[len(row)] = weight
    for limb in range(len(sums.splitters)):
        splitters, gains = sums.splitters[limb], sums.limbs[target, limb]
        losses = sums.limbs[max(source, 0), limb]
        for j in range(len(rest)):
            part = (rest[j] + splitters[j]) - splitters[j]
            rest[j] -= part
            gains[j] += part
            if source >= 0:
                losses[j] -= part


@compiled
def _move_all(
    sums: Sums, rows: Array, weights: Array, sources: Array, targets: Array, rest: Array
) -> None:
    for i in range(len(rows)):
        move_row(sums, rows[i], weights[i] if len(weights) else 1.0, sources[i], targets[i], rest)


@compiled
def _divide(limbs: Array, weights: Array, means: Array) -> None:
    # Carries the sum's and the quotient's rounding errors, so that equal rows give their value.
    for c in range(len(limbs)):
        if weights[c] > 0:
            for j in range(means.shape[1]):
                total = error = 0.0
                for limb in range(limbs.shape[1]):
                    part, before = limbs[c, limb, j], total
                    total += part
                    added = total - before
                    error += (before - (total - added)) + (part - added)
                mean = total / weights[c]
                remainder = fused_multiply_add(-mean, weights[c], total) + error
                means[c, j] = mean + remainder / weights[c]
