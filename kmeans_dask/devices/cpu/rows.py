"""Rows as compiled code takes them: as bytes, so that one compilation serves every type."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.devices.cpu.compiler import inlined
from kmeans_dask.devices.cpu.vectors import F32, F64, I8, I64, LANES, Vectors, prefetch
from kmeans_dask.exact.arrays import Array, frozen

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
