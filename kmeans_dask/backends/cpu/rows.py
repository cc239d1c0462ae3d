"""Rows as raw bytes for compiled code, and compiled checks, checksums, random numbers and sorts."""

import ctypes
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.cpu import simd
from kmeans_dask.backends.cpu.compiler import Index, compiled, inlined
from kmeans_dask.backends.cpu.simd import F32, F64, I8, LANES, Double, Int, Vectors, prefetch
from kmeans_dask.backends.reference import arrays
from kmeans_dask.backends.reference.arrays import FIRST_MIX, SECOND_MIX, STRIDE, Array, frozen

#: How far ahead scattered rows are prefetched. Either distance covers one wait for main memory.
_ROWS_AHEAD, _BYTES_AHEAD = 16, 2**12


class RawRows(NamedTuple):
    """A C-ordered matrix as bytes, so that one compiled function serves every dtype."""

    raw: Array
    itemsize: int  #: 1 for uint8, 4 for float32 and 8 for float64.
    n_rows: int
    n_features: int


def as_rows(values: Array) -> RawRows:
    """Return a matrix as `RawRows`. It is copied only if its dtype or memory order must change."""
    values = frozen(values)
    return RawRows(values.reshape(-1).view(np.uint8), values.itemsize, *values.shape)


@inlined
def some_rows(rows: RawRows, start: int, most: int) -> RawRows:
    """Return `rows[start : start + most]`."""
    raw = rows.raw[start * rows.n_features * rows.itemsize :]
    return RawRows(raw, rows.itemsize, min(most, rows.n_rows - start), rows.n_features)


@inlined
def rows_ahead(rows: RawRows) -> int:
    """Return how many rows ahead a loop over scattered rows should prefetch."""
    return min(_ROWS_AHEAD, _BYTES_AHEAD // (rows.n_features * rows.itemsize) + 1)


@inlined
def prefetch_listed(rows: RawRows, listed: Array, place: int, count: int) -> None:
    """Prefetch row `listed[place]` into the CPU cache, if `place` is below `count`."""
    if place < count:
        index, size = listed[np.uint64(place)], rows.n_features * rows.itemsize
        for offset in range(0, min(size, _BYTES_AHEAD), 64):
            prefetch(rows.raw, index * size + offset)
        prefetch(rows.raw, index * size + size - 1)


def each_dtype(v: Vectors, rows: Any, first: Any = 0) -> Iterator[Any]:
    """Emit a branch for each dtype that `RawRows` can have: uint8, float32 and float64.

    Inside each branch, it yields a pointer of that type to the value at the flat position `first`.
    """
    data, elements = rows.raw.data + rows.itemsize * first, {1: I8, 4: F32, 8: F64}
    for itemsize in v.cases(rows.itemsize, list(elements)):
        yield data.cast("bitcast", elements[itemsize])


def each_vector(v: Vectors, rows: Any, first: Any, length: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Emit loops that read `length` values of `RawRows` as float64, from flat position `first` on.

    Inside each, it yields a vector of values, and then its `start` and `count` as `v.steps` does.
    """
    for data in each_dtype(v, rows, first):
        for start, count in v.steps(length):
            yield v.as_doubles(v.load(data + start, count=count)), start, count


@simd.vector_code
def widen(v: Vectors, rows: Any, first: Int, length: Int, out: Any) -> None:
    """Copy `length` values from flat position `first` to float64 `out`, in whole SIMD vectors.

    So `out` needs room for up to `LANES` more values.
    """
    for values, start, _ in each_vector(v, rows, first, length):
        v.store(values, out.data + start)


@simd.vector_code
def value_at(v: Vectors, rows: Any, position: Int) -> Double:
    """Return the value at a flat position as float64. It is for loops that cannot use vectors."""
    found = v.variable(F64(0))
    for data in each_dtype(v, rows):
        found.value = v.as_doubles(data[position])
    return found.value


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return zeros that start on a cache line, and are followed by one spare SIMD vector."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64 + 8 * LANES, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))
    return np.ndarray(shape, dtype, raw, -address % 64)


#: Without the sign, floats order as their bit patterns do, and NaN comes last.
_MASK_32, _LIMIT_32 = np.int32(2**31 - 1), np.finfo(np.float32).max.view(np.int32)
_MASK_64, _LIMIT_64 = np.int64(2**63 - 1), np.float64(arrays.LARGEST_VALUE).view(np.int64)


def all_usable(values: Array) -> bool:
    """Return whether no value is NaN, infinite or above `LARGEST_VALUE` in magnitude."""
    if values.dtype.kind != "f":
        return True
    values = frozen(values)
    return not _any_above(values.reshape(-1).view(np.uint8), values.itemsize)


@compiled
def _any_above(data: Array, itemsize: int) -> bool:
    """Return whether the bytes of float32 or float64 values hold a value that is not usable."""
    if itemsize == 4:
        singles, largest = data.view(np.int32), np.int32(0)
        for i in range(len(singles)):
            largest = max(largest, np.int32(singles[i] & _MASK_32))
        return bool(largest > _LIMIT_32)
    doubles, found = data.view(np.int64), False
    for i in range(len(doubles)):
        found |= doubles[i] & _MASK_64 > _LIMIT_64
    return found


def uniforms(seed: int, indices: Array) -> Array:
    """Return the same random numbers as `reference.arrays.uniforms`: SplitMix64, one per index."""
    out = np.empty(indices.shape)
    _split_mix(np.uint64(seed), frozen(indices, np.int64).reshape(-1), out.reshape(-1))
    return out


@compiled
def _split_mix(seed: np.uint64, indices: Array, out: Array) -> None:
    for i in range(len(indices)):
        z = seed + np.uint64(indices[i] + 1) * np.uint64(STRIDE)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(FIRST_MIX)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(SECOND_MIX)
        out[i] = (np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(12)) + 0.5) * 2.0**-52


def checksum(values: Array) -> int:
    """Return the same 64-bit checksum of an array's bytes as `reference.arrays.checksum`."""
    words = frozen(arrays.as_words(values), np.uint32)
    return int(_checksum(words, arrays.FACTORS, np.uint64(arrays.SPREAD)))


@compiled
def _checksum(words: Array, factors: Array, multiplier: np.uint64) -> np.uint64:
    total = np.uint64(0)
    for start in range(0, len(words), len(factors)):
        run, run_total = words[start : start + len(factors)], np.uint64(0)
        for i in range(len(run)):
            run_total += np.uint64(run[i]) * np.uint64(factors[i])
        total = total * multiplier + run_total
    return total


@compiled
def sort_by_label(labels: Array, ends: Array, order: Array) -> None:
    """Write the positions in `labels` to `order`, sorted by label. Negative labels are skipped.

    `ends` needs one entry more than there are labels. Afterwards `ends[c]` is where the positions
    for label c end in `order`.
    """
    ends[:] = 0
    for label in labels:
        ends[np.uint32(label + 1)] += label >= 0
    for label in range(1, len(ends)):
        ends[label] += ends[label - 1]
    for position in range(len(labels)):
        if labels[position] >= 0:
            own = np.uint32(labels[position])
            order[np.uint64(ends[own])] = position
            ends[own] += 1


@inlined
def insert_sorted(items: Array, end: int, item: Index, keys: Array) -> None:
    """Insert `item` into `items[:end]`, which are sorted by their `keys`, after any equal ones.

    It overwrites `items[end]`.
    """
    place, one = np.uint64(end), np.uint64(1)
    while place and keys[item] < keys[items[place - one]]:
        items[place], place = items[place - one], place - one
    items[place] = item
