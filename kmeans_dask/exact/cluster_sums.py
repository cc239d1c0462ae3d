"""Exact sums of each cluster's rows, which a row can also leave.

The values' range is known, so their limbs can stay in float64: a limb is so narrow that adding it
over every row never rounds. The sums then do not depend on chunks, threads or history, and a row
that changes cluster is simply taken from one sum and added to another.
"""

from typing import NamedTuple

import numpy as np

from kmeans_dask.exact.arrays import Array, ceil_div, frozen
from kmeans_dask.exact.functions import two_product

#: Bits kept below a column's largest magnitude, which bounds the limbs at about twenty. Whatever
#: is smaller rounds, the same way always.
_MOST_BITS = 600


def plan_splitters(largest: Array, finest: Array, n_rows: int) -> Array:
    """Constants M that cut values into limbs: (v + M) - M is v rounded to a multiple of q.

    Per column, every |v| is below 2**largest and a multiple of 2**finest. With M = 1.5 · 2⁵² q,
    v + M lands where float64's spacing is q. A limb of b bits, summed over n rows, needs
    b + log₂ n bits, which must not pass 53.
    """
    limb_bits = min(50, 52 - n_rows.bit_length())
    value_bits = min(int((largest - finest).max()), _MOST_BITS)
    limbs = np.arange(1, max(1, ceil_div(value_bits, limb_bits)) + 1)
    with np.errstate(under="ignore"):
        return np.ldexp(1.5, 52 + largest - limb_bits * limbs[:, None])


class ClusterSums(NamedTuple):
    limbs: Array  #: (clusters, limbs, features + 1). The last column sums the weights.
    counts: Array
    splitters: Array  #: (limbs, features + 1)

    @classmethod
    def zeros(cls, n_clusters: int, splitters: Array) -> "ClusterSums":
        limbs = np.zeros((n_clusters, *splitters.shape))
        return cls(limbs, np.zeros(n_clusters, np.int64), frozen(splitters))

    def plus(self, other: "ClusterSums") -> "ClusterSums":
        return ClusterSums(self.limbs + other.limbs, self.counts + other.counts, self.splitters)

    def minus(self, other: "ClusterSums") -> "ClusterSums":
        return ClusterSums(self.limbs - other.limbs, self.counts - other.counts, self.splitters)

    def copy(self) -> "ClusterSums":
        return ClusterSums(self.limbs.copy(), self.counts.copy(), frozen(self.splitters))

    def weights(self) -> Array:
        return self.limbs[:, ::-1, -1].sum(axis=1)


def move_rows(
    sums: ClusterSums, rows: Array, weights: Array, sources: Array, targets: Array
) -> None:
    """Move rows between clusters, in place. A source of -1 only adds."""
    rest = np.column_stack([rows.astype(np.float64), np.ones(len(rows))])
    if len(weights):
        rest *= weights[:, None]
    leaving = sources >= 0
    np.add.at(sums.counts, targets, 1)
    np.subtract.at(sums.counts, sources[leaving], 1)
    for limb, splitters in enumerate(sums.splitters):
        part = (rest + splitters) - splitters
        rest -= part
        np.add.at(sums.limbs[:, limb], targets, part)
        np.subtract.at(sums.limbs[:, limb], sources[leaving], part[leaving])


def means(sums: ClusterSums, fallback: Array) -> Array:
    """Each cluster's weighted mean, or its row of `fallback` if it has no weight.

    The rounding errors of the sum and of the quotient are carried, so equal rows give their value.
    """
    weights = sums.weights()[:, None]
    total, error = np.zeros(fallback.shape), np.zeros(fallback.shape)
    for part in sums.limbs[:, :, :-1].swapaxes(0, 1):
        before, total = total, total + part
        added = total - before
        error += (before - (total - added)) + (part - added)
    with np.errstate(invalid="ignore", divide="ignore"):
        quotient = total / weights
        product, product_error = two_product(quotient, weights)
        remainder = ((total - product) - product_error) + error
        return np.where(weights > 0, quotient + remainder / weights, fallback)
