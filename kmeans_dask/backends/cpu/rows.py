"""Rows as compiled code takes them: as bytes, so that one compilation serves every type.

Centres and rows as compiled code takes them.

Checks of values as they are read.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.backends.cpu.compiler import compiled, inlined
from kmeans_dask.backends.cpu.simd import F32, F64, I8, I64, LANES, Vectors, prefetch
from kmeans_dask.backends.reference.arrays import (
    FACTORS,
    LARGEST_VALUE,
    SPREAD,
    Array,
    as_words,
    frozen,
)

WIDE = ir.VectorType(F64, LANES)
#: Scattered rows are asked for so early: about one wait for main memory, in rows or in bytes.
_ROWS_AHEAD, _BYTES_AHEAD = 16, 2**12


class Rows(NamedTuple):
    data: Array
    itemsize: int  #: 1 for uint8, 4 for float32 and 8 for float64.
    n_rows: int
    n_features: int


def as_rows(values: Array) -> Rows:
    values = frozen(values)
    return Rows(values.reshape(-1).view(np.uint8), values.itemsize, *values.shape)


@inlined
def some_rows(rows: Rows, start: int, most: int) -> Rows:
    data = rows.data[start * rows.n_features * rows.itemsize :]
    return Rows(data, rows.itemsize, min(most, rows.n_rows - start), rows.n_features)


@inlined
def prefetch_row(rows: Rows, index: int) -> None:
    size = rows.n_features * rows.itemsize
    for offset in range(0, min(size, _BYTES_AHEAD), 64):
        prefetch(rows.data, index * size + offset)
    prefetch(rows.data, index * size + size - 1)


@inlined
def rows_ahead(rows: Rows) -> int:
    return min(_ROWS_AHEAD, _BYTES_AHEAD // (rows.n_features * rows.itemsize) + 1)


@inlined
def prefetch_listed(rows: Rows, listed: Array, place: int, count: int) -> None:
    if place < count:
        prefetch_row(rows, listed[np.uint64(place)])


class RowReader:
    """Emits the code that reads `Rows` in float64, from value number `first` on."""

    def __init__(self, v: Vectors, rows_type: Any, rows: Any, first: Any) -> None:
        fields = v.fields(rows_type, rows)
        self.v, self.itemsize = v, fields["itemsize"][1]
        self._data = v.at(v.data(*fields["data"]), first, self.itemsize)

    def by_type(self, emit: Callable[[Any], None]) -> None:
        """Run what `emit` writes for the type that the rows have."""
        build = self.v.builder
        with build.if_else(build.icmp_signed("==", self.itemsize, I64(4))) as (single, other):
            with single:
                emit(F32)
            with other, build.if_else(build.icmp_signed("==", self.itemsize, I64(8))) as rest:
                for branch, element in zip(rest, (F64, I8), strict=True):
                    with branch:
                        emit(element)

    def load(self, element: Any, start: Any, count: Any = None, lanes: int = LANES) -> Any:
        """A vector of values. With `count`, the lanes past it are zero."""
        v, build = self.v, self.v.builder
        place = v.at(build.bitcast(self._data, element.as_pointer()), start)
        if count is None:
            values = v.load(place, element, lanes)
        else:
            values = v.load_some(place, element, count, lanes)
        if element == F64:
            return values
        return (build.fpext if element == F32 else build.uitofp)(values, ir.VectorType(F64, lanes))

    def each_vector(self, length: Any, work: Callable[[Any, Any, Any], None]) -> None:
        """Call `work` with each vector, its place, and its count of values if it is not full."""
        self.by_type(functools.partial(self._each_vector, length, work))

    def _each_vector(self, length: Any, work: Callable[..., None], element: Any) -> None:
        build = self.v.builder
        whole = build.and_(length, I64(-LANES))
        with cgutils.for_range_slice(build, I64(0), whole, I64(LANES)) as (start, _):
            work(self.load(element, start), start, None)
        with build.if_then(build.icmp_signed("<", whole, length)):
            left = build.sub(length, whole)
            work(self.load(element, whole, left), whole, left)


@intrinsic
def widen(_: Any, rows: Any, first: Any, length: Any, out: Any) -> Any:
    """Write `length` values in float64. `out` needs room for a last vector to overhang."""

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(context, build)
        target = v.data(out, arguments[3])
        RowReader(v, rows, *arguments[:2]).each_vector(
            arguments[2], lambda lanes, start, _: v.store(lanes, v.at(target, start))
        )

    return types.void(rows, types.int64, types.int64, out), generate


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


#: Without the sign, floats order as their bit patterns do, and NaN comes last.
_MASK_32, _LIMIT_32 = np.int32(2**31 - 1), np.finfo(np.float32).max.view(np.int32)
_MASK_64, _LIMIT_64 = np.int64(2**63 - 1), np.float64(LARGEST_VALUE).view(np.int64)


def all_usable(values: Array) -> bool:
    if values.dtype.kind != "f":
        return True
    values = frozen(values)
    return not _any_above(values.reshape(-1).view(np.uint8), values.itemsize)


@compiled
def _any_above(data: Array, itemsize: int) -> bool:
    if itemsize == 4:
        singles, largest = data.view(np.int32), np.int32(0)
        for i in range(len(singles)):
            largest = max(largest, np.int32(singles[i] & _MASK_32))
        return bool(largest > _LIMIT_32)
    doubles, found = data.view(np.int64), False
    for i in range(len(doubles)):
        found |= doubles[i] & _MASK_64 > _LIMIT_64
    return found


def checksum(values: Array) -> int:
    return int(_checksum(frozen(as_words(values), np.uint32), FACTORS, np.uint64(SPREAD)))


@compiled
def _checksum(words: Array, factors: Array, spread: np.uint64) -> np.uint64:
    total = np.uint64(0)
    for start in range(0, len(words), len(factors)):
        run, run_total = words[start : start + len(factors)], np.uint64(0)
        for i in range(len(run)):
            run_total += np.uint64(run[i]) * np.uint64(factors[i])
        total = total * spread + run_total
    return total
