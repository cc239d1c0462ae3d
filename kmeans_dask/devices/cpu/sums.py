"""Exact sums by label: each term's bits are added straight into the limbs that they fall in."""

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled, inlined
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.exact.sums import LIMB_BITS, ExactSum

#: float64's layout: a value is its 53-bit significand × 2 ** (biased exponent - _BIAS).
_FRACTION_BITS, _NOT_FINITE, _BIAS = 52, 2047, 1075
_LIMB_MASK = 2**LIMB_BITS - 1
#: A significand touches three limbs, and one more takes carries.
_LIMBS_ABOVE_LOWEST_BIT = 4


def totals_by_label(terms: Array, labels: Array, n_labels: int) -> ExactSum:
    patterns = frozen(terms, np.float64).view(np.int64)
    lowest, highest = _places(patterns)
    limbs = np.zeros((n_labels, highest - lowest + _LIMBS_ABOVE_LOWEST_BIT), np.int64)
    infinite = np.zeros(n_labels, bool)
    _add_terms(patterns, frozen(labels, np.int32), lowest, limbs, infinite)
    return ExactSum(limbs.T, lowest, infinite)


@inlined
def _biased_exponent(pattern: int) -> int:
    return (pattern >> _FRACTION_BITS) & _NOT_FINITE


@compiled
def _places(patterns: Array) -> tuple[int, int]:
    """The first and the last limb in which a term's lowest bit lies."""
    least, most = _NOT_FINITE, 1
    for i in range(len(patterns)):
        exponent = max(_biased_exponent(patterns[i]), 1)
        is_zero = patterns[i] << 1 == 0
        least = min(least, _NOT_FINITE if is_zero else exponent)
        most = max(most, exponent)
    if least > most:
        return 0, 0
    return (least - _BIAS) // LIMB_BITS, (most - _BIAS) // LIMB_BITS


@compiled
def _add_terms(patterns: Array, labels: Array, lowest: int, limbs: Array, infinite: Array) -> None:
    for i in range(len(patterns)):
        pattern, label = patterns[i], np.uint32(labels[i])
        exponent = _biased_exponent(pattern)
        if exponent == _NOT_FINITE:
            infinite[label] = True
        elif pattern << 1:
            significand = pattern & (2**_FRACTION_BITS - 1) | int(exponent > 0) << _FRACTION_BITS
            lowest_bit = max(exponent, 1) - _BIAS - lowest * LIMB_BITS
            place, shift = lowest_bit // LIMB_BITS, lowest_bit % LIMB_BITS
            upper = significand >> (LIMB_BITS - shift)
            sign = -1 if pattern < 0 else 1
            limbs[label, place] += sign * ((significand << shift) & _LIMB_MASK)
            limbs[label, place + 1] += sign * (upper & _LIMB_MASK)
            limbs[label, place + 2] += sign * (upper >> LIMB_BITS)
