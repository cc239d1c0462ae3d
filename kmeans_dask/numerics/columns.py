"""One-pass facts about a chunk's columns."""

from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.numerics.arrays import LARGEST_VALUE, UNWEIGHTED, Array, frozen
from kmeans_dask.numerics.compiler import compiled

#: Narrow rows are laid side by side to this many values, so that the loop fills vectors.
_WIDTH = 128


class Columns(NamedTuple):
    weight: float
    mean: Array
    squares: Array  #: The weighted sum of squared distances from the mean.
    largest: Array  #: Magnitudes, as the next is.
    smallest: Array  #: Of those that are not zero.

    def plus(self, other: "Columns") -> "Columns":
        """Chan, Golub and LeVeque's merge, which never subtracts two large sums."""
        weight = self.weight + other.weight
        share = other.weight / weight if weight else 0.0
        step = other.mean - self.mean
        with np.errstate(over="ignore"):
            squares = self.squares + other.squares + self.weight * share * step * step
        return Columns(
            weight,
            self.mean + share * step if self.weight else other.mean,
            squares,
            np.maximum(self.largest, other.largest),
            np.minimum(self.smallest, other.smallest),
        )

    @property
    def variance(self) -> Array:
        return self.squares / self.weight


def describe(rows: Array, weights: Array = UNWEIGHTED) -> Columns:
    """Moments and magnitudes. Sums are taken about a heavy row, so a large offset costs nothing."""
    n, d = rows.shape
    abreast = 1 if len(weights) else -(-_WIDTH // d)
    pivot = rows[weights.argmax() if len(weights) else 0].astype(float) if n else np.zeros(d)
    out = np.zeros((4, abreast, d))
    out[3] = np.inf
    values = frozen(rows).reshape(-1)
    _describe(values, frozen(weights), np.tile(pivot, abreast), *out.reshape(4, -1))
    weight = float(weights.sum()) if len(weights) else float(n)
    with np.errstate(over="ignore", invalid="ignore"):
        total = out[0].sum(axis=0)
        offset = total / (weight or 1)
        squares = np.fmax(out[1].sum(axis=0) - total * offset, 0)
    return Columns(weight, pivot + offset, squares, out[2].max(axis=0), out[3].min(axis=0))


@compiled
def _describe(
    values: Array,
    weights: Array,
    pivot: Array,
    total: Array,
    squares: Array,
    largest: Array,
    smallest: Array,
) -> None:
    width = len(pivot)
    for i in range(-(-len(values) // width)):
        row = values[i * width : (i + 1) * width]
        weight = weights[i] if len(weights) else 1.0
        for j in range(len(row)):
            step = row[j] - pivot[j]
            total[j] += weight * step
            squares[j] += weight * step * step
        for j in range(len(row)):
            size = abs(np.float64(row[j]))
            largest[j] = size if size > largest[j] else largest[j]
            size = size if size > 0 else np.float64(np.inf)
            smallest[j] = size if size < smallest[j] else smallest[j]


def all_usable(rows: Array) -> bool:
    """Whether no value is NaN, infinite or above `LARGEST_VALUE`."""
    if rows.dtype.kind != "f":
        return True
    # Without the sign, floats order as their bit patterns do, and NaN comes last.
    bits = np.dtype(f"u{rows.itemsize}")
    limit = np.array(min(float(np.finfo(rows.dtype).max), LARGEST_VALUE), rows.dtype).view(bits)
    mask = bits.type(np.iinfo(bits).max >> 1)
    return not _any_above(frozen(rows).reshape(-1).view(bits), mask, limit[()])


@compiled
def _any_above(patterns: Array, mask: Any, limit: Any) -> bool:
    found = False
    for i in range(len(patterns)):
        found |= patterns[i] & mask > limit
    return found
