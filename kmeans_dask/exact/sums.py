"""The one way to add over rows: without rounding, so that the order cannot matter.

A float64 is a whole multiple of a power of two. So it can be cut into limbs, which are multiples
of fixed powers of two, and each limb can be added as a whole number. The total rounds once, at
the end. `cluster_sums` does the same for values whose range is known beforehand.
"""

import contextlib
import itertools
import math
from dataclasses import dataclass

import numpy as np

from kmeans_dask.exact.arrays import Array

#: Half of an int64, which leaves room to add 2³¹ terms before a carry.
LIMB_BITS = 32


@dataclass(frozen=True, eq=False)
class ExactSum:
    """An array of sums. Limb i counts multiples of 2 ** (LIMB_BITS × (lowest + i))."""

    limbs: Array  #: int64, of shape (limbs, *shape). The last limb only takes carries.
    lowest: int
    infinite: Array  #: Where a term was not finite.

    @classmethod
    def of(cls, terms: Array) -> "ExactSum":
        """The sums along the first axis."""
        together = cls.by_label(terms, np.zeros(len(terms), np.int32), 1)
        return cls(together.limbs[:, 0], together.lowest, together.infinite[0])

    @classmethod
    def by_label(cls, terms: Array, labels: Array, n_labels: int) -> "ExactSum":
        """For each label, the sum of its terms along the first axis."""
        shape = (n_labels, *terms.shape[1:])
        finite = np.isfinite(terms)
        infinite = np.zeros(shape, bool)
        np.logical_or.at(infinite, labels, ~finite)
        rest = np.where(finite, terms, 0).astype(np.float64)
        place = math.frexp(np.abs(rest).max(initial=0))[1] // LIMB_BITS + 1
        limbs = [np.zeros(shape, np.int64)]
        with np.errstate(under="ignore"):
            while rest.any():
                place -= 1
                multiples = np.trunc(np.ldexp(rest, -LIMB_BITS * place))
                rest -= np.ldexp(multiples, LIMB_BITS * place)
                limbs.append(np.zeros(shape, np.int64))
                np.add.at(limbs[-1], labels, multiples.astype(np.int64))
        return cls(np.array(limbs[::-1]), place, infinite)

    def __add__(self, other: "ExactSum") -> "ExactSum":
        lowest = min(self.lowest, other.lowest)
        end = max(part.lowest + len(part.limbs) for part in (self, other))
        limbs = np.zeros((end - lowest, *self.limbs.shape[1:]), np.int64)
        for part in (self, other):
            start = part.lowest - lowest
            limbs[start : start + len(part.limbs)] += part.limbs
        carries = limbs[:-1] >> LIMB_BITS
        limbs[:-1] -= carries << LIMB_BITS
        limbs[1:] += carries
        return ExactSum(limbs, lowest, self.infinite | other.infinite)

    def in_units_of(self, place: int) -> Array:
        """The sums as Python's integers, in units of the limb at `place`, or of a lower one."""
        # Carried through, each sum's limbs are the words of one number in two's complement.
        words = np.zeros((len(self.limbs) + 2, self.infinite.size), np.int64)
        words[:-2] = self.limbs.reshape(len(self.limbs), -1)
        for lower, upper in itertools.pairwise(words):
            upper += lower >> LIMB_BITS
        numbers = np.ascontiguousarray(words.T, "<u4").view(f"V{4 * len(words)}").ravel().tolist()
        shift = LIMB_BITS * (self.lowest - place)
        totals = [int.from_bytes(number, "little", signed=True) << shift for number in numbers]
        return np.array(totals, object).reshape(self.infinite.shape)

    def rounded(self) -> Array:
        """The nearest float64 to each sum."""
        place = min(self.lowest, 0)
        nearest = ratios(self.in_units_of(place), 2 ** (LIMB_BITS * -place))
        return np.where(self.infinite, np.inf, nearest)

    def __float__(self) -> float:
        return float(self.rounded())


def ratios(numerators: Array, denominator: int) -> Array:
    """The nearest float64 to each quotient of Python's integers."""

    def ratio(numerator: int) -> float:
        try:
            return numerator / denominator
        except OverflowError:
            return math.inf if numerator > 0 else -math.inf

    with contextlib.suppress(OverflowError):
        return np.array(numerators / denominator, float)
    return np.array([ratio(n) for n in numerators.flat], float).reshape(numerators.shape)
