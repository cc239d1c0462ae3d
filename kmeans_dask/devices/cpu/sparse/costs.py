"""Squared distances from sparse rows to centres.

A feature in which both are zero adds nothing to the definition's sum. So for a centre with few
values, a walk through the values of both gives the definition's bits. For another centre, the
features that the row lacks are summed at once: the centre's squares, less those that the row has,
in twice float64's precision. That is nearer to the true cost than the definition's own sum.
"""

from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled, inlined, inner
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.exact.sparse import SparseRows

#: A walk through so many values takes no longer than a usual row's own.
_MOST_LISTED = 512
#: Below this share of the centre's squares, their difference could be short of float64's digits.
_LEAST_COST = 2.0**-32


class Compressed(NamedTuple):
    values: Array
    columns: Array
    starts: Array

    @classmethod
    def of(cls, rows: SparseRows) -> "Compressed":
        columns, starts = frozen(rows.columns, np.int32), frozen(rows.starts, np.int64)
        return cls(frozen(rows.values), columns.view(np.uint32), starts)


class Centres(NamedTuple):
    whole: Array  #: Empty if they came as sparse rows.
    listed: Compressed  #: Each that is not listed has an empty row.
    is_listed: Array
    squares: Array  #: By centre, their sum and its rounding error.

    @classmethod
    def of(cls, centres: Any) -> "Centres":
        squares, counts = np.zeros((len(centres), 2)), np.zeros(len(centres), np.int64)
        if isinstance(centres, SparseRows):
            return cls(frozen(np.empty((0, 0))), Compressed.of(centres), counts == 0, squares)
        whole = frozen(centres, np.float64)
        _survey(whole, squares, counts)
        is_listed = counts <= _MOST_LISTED
        few = SparseRows.of_dense(whole[is_listed])
        starts = np.append(0, np.cumsum(counts * is_listed))
        listed = SparseRows(few.values, few.columns, starts, few.n_features)
        return cls(whole, Compressed.of(listed), is_listed, squares)


def costs(rows: SparseRows, centres: Centres) -> Array:
    found = np.empty((len(rows), len(centres.is_listed)))
    _all_costs(Compressed.of(rows), centres, found)
    return found


def own_costs(rows: SparseRows, centres: Centres, labels: Array) -> Array:
    found = np.empty(len(rows))
    _own_costs(Compressed.of(rows), centres, frozen(labels, np.int32), found)
    return found


@inlined
def _add(total: float, error: float, term: float) -> tuple[float, float]:
    """Knuth's two-sum."""
    after = total + term
    added = after - total
    return after, error + ((total - (after - added)) + (term - added))


@compiled
def _survey(centres: Array, squares: Array, counts: Array) -> None:
    for c in range(len(centres)):
        total, error, count = 0.0, 0.0, 0
        for j in range(centres.shape[1]):
            total, error = _add(total, error, centres[c, j] * centres[c, j])
            count += centres[c, j] != 0
        squares[c, 0], squares[c, 1], counts[c] = total, error, count


@inner
def defined_cost(rows: Compressed, i: int, centres: Centres, c: int) -> float:
    """The definition's bits."""
    total, ours, our_end, listed = 0.0, rows.starts[i], rows.starts[i + 1], centres.listed
    if not centres.is_listed[c]:
        for j in range(centres.whole.shape[1]):
            difference = -centres.whole[c, j]
            if ours < our_end and rows.columns[ours] == j:
                difference, ours = rows.values[ours] + difference, ours + 1
            total += difference * difference
        return total
    theirs, their_end = listed.starts[c], listed.starts[c + 1]
    while ours < our_end and theirs < their_end:
        is_ours = rows.columns[ours] <= listed.columns[theirs]
        is_theirs = listed.columns[theirs] <= rows.columns[ours]
        difference = is_ours * rows.values[ours] - is_theirs * listed.values[theirs]
        total, ours, theirs = total + difference * difference, ours + is_ours, theirs + is_theirs
    for place in range(ours, our_end):
        total += rows.values[place] * rows.values[place]
    for place in range(theirs, their_end):
        total += listed.values[place] * listed.values[place]
    return total


@inner
def _cost(rows: Compressed, i: int, centres: Centres, c: int) -> float:
    if not centres.is_listed[c]:
        shared, rest, error = 0.0, centres.squares[c, 0], centres.squares[c, 1]
        for place in range(rows.starts[i], rows.starts[i + 1]):
            theirs = centres.whole[c, rows.columns[place]]
            shared += (rows.values[place] - theirs) * (rows.values[place] - theirs)
            rest, error = _add(rest, error, -(theirs * theirs))
        if shared + (rest + error) > _LEAST_COST * centres.squares[c, 0]:
            return shared + (rest + error)
    return defined_cost(rows, i, centres, c)


@compiled
def _all_costs(rows: Compressed, centres: Centres, found: Array) -> None:
    for c in range(found.shape[1]):
        for i in range(len(found)):
            found[i, c] = _cost(rows, i, centres, c)


@compiled
def _own_costs(rows: Compressed, centres: Centres, labels: Array, found: Array) -> None:
    for i in range(len(found)):
        found[i] = _cost(rows, i, centres, labels[i])
