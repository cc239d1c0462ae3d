"""Centres and rows as compiled code takes them."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.exact.arrays import Array

#: The filters, as `Packed.filter` names them.
FLOAT32, LEADING, INT16, INT8 = range(4)
#: A packed row is these five numbers, and then its words. `UNIT` is the size of an integer's step.
#: The last two are int8's: how far rounding moved the row, and its length.
LOW, SLACK, UNIT, ROUNDING, LENGTH, WORDS = range(6)


class Packed(NamedTuple):
    """A codebook. Arrays are by slot unless they say otherwise."""

    panels: Array  #: (panels, words, LANES): -2c in float32, or c in integers.
    bias: Array  #: The centre's share of the lower bound.
    centre_unit: Array  #: -2 times the step of the centre's integers.
    centre_slack: Array
    offsets: Array  #: What the centre's sum of int8 products starts from.
    members: Array  #: The centre in the slot, or -1.
    starts: Array  #: Each group's first panel. The guides follow the last group, as one more.
    n_groups: int
    centres: Array  #: By centre, in float64 and the input's units.
    group_of: Array  #: By centre.
    origin: Array
    scale: float
    filter: int
    error: float
    underflow: float
    basis: Array  #: The leading components, as panels.
    extremes: Array  #: Of the int8 centres, in their steps: the largest norm and rounding.


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros that start on a cache line, with room after them for a last vector to overhang."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64 + 8 * LANES, np.uint8)
    return np.ndarray(
        shape, dtype, raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % 64
    )
