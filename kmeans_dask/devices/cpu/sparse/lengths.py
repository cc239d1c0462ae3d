"""Sparse rows at unit length, with the bits that the same dense rows get.

Rows that share no feature are equally far apart, so the last bits decide many of the first labels.
NumPy sums a row by halves, down to runs of at most 128 values, and each run in eight lanes. The
zeros change no sum, so the same tree is followed with the other values alone.
"""

import functools
from collections.abc import Iterator

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.devices.cpu.sparse.costs import Compressed
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.exact.functions import are_extreme
from kmeans_dask.exact.sparse import SparseRows

_LONGEST_RUN, _LANES = 128, 8
#: More than the tree of the widest row has.
_LEVELS = 32


def unit_rows(rows: SparseRows) -> SparseRows:
    """A row of zeros gets a NaN."""
    if len(empty := np.flatnonzero(np.diff(rows.starts) == 0)):
        values, columns = (np.insert(a, rows.starts[empty], 0) for a in (rows.values, rows.columns))
        starts = rows.starts + np.searchsorted(empty, np.arange(len(rows.starts)))
        rows = SparseRows(values, columns, starts, rows.n_features)
    with np.errstate(invalid="ignore", divide="ignore", under="ignore"):
        squares = _squares(rows)
        if (extreme := are_extreme(squares)).any():
            largest = np.maximum.reduceat(np.abs(rows.values), rows.starts[:-1])
            rows = rows.with_values(
                rows.values / rows.for_each_value(np.where(extreme, largest, 1))
            )
            squares = _squares(rows)
        return rows.with_values(rows.values / rows.for_each_value(np.sqrt(squares)))


def _runs(length: int, path: int, turn: int) -> Iterator[tuple[int, int]]:
    """Each run's length, and its way from the root with the first turn as the highest bit."""
    if length <= _LONGEST_RUN:
        yield length, path
        return
    half = length // 2 // _LANES * _LANES
    yield from _runs(half, path, turn // 2)
    yield from _runs(length - half, path + turn, turn // 2)


@functools.lru_cache(2)
def _paths(n_features: int) -> Array:
    lengths, paths = np.array(list(_runs(n_features, 0, 2 ** (_LEVELS - 2)))).T
    return frozen(np.repeat(paths, lengths), np.int32)


def _squares(rows: SparseRows) -> Array:
    found, lanes, waiting = np.empty(len(rows)), np.empty(_LANES), np.empty((_LEVELS, 2))
    _sum_squares(Compressed.of(rows), _paths(rows.n_features), lanes, waiting, found)
    return found


@compiled
def _sum_squares(
    rows: Compressed, paths: Array, lanes: Array, waiting: Array, found: Array
) -> None:
    """`waiting` holds sums whose right halves are unfinished, with the height of each fork."""
    values, columns, in_lanes = rows.values, rows.columns, len(paths) // _LANES * _LANES
    for i in range(len(found)):
        place, end, depth, total = rows.starts[i], rows.starts[i + 1], 0, 0.0
        while place < end:
            path = paths[columns[place]]
            for lane in range(_LANES):
                lanes[lane] = 0
            while place < end and paths[columns[place]] == path and columns[place] < in_lanes:
                lanes[columns[place] % _LANES] += values[place] * values[place]
                place += 1
            total = (lanes[0] + lanes[1]) + (lanes[2] + lanes[3])
            total += (lanes[4] + lanes[5]) + (lanes[6] + lanes[7])
            while place < end and paths[columns[place]] == path:
                total, place = total + values[place] * values[place], place + 1
            fork = path ^ paths[columns[place]] if place < end else np.inf
            while depth and waiting[depth - 1, 1] < fork:
                total, depth = waiting[depth - 1, 0] + total, depth - 1
            waiting[depth, 0], waiting[depth, 1], depth = total, fork, depth + 1
        found[i] = total
