"""Squared distances from sparse rows to centres.

A feature in which both are zero adds nothing to the definition's sum. So for a centre with few
values, a walk through the values of both gives the definition's bits. For another centre, the
features that the row lacks are summed at once: the centre's squares, less those that the row has,
in twice float64's precision. That is nearer to the true cost than the definition's own sum.

Sparse rows at unit length, with the bits that the same dense rows get.

Rows that share no feature are equally far apart, so the last bits decide many of the first labels.
NumPy sums a row by halves, down to runs of at most 128 values, and each run in eight lanes. The
zeros change no sum, so the same tree is followed with the other values alone.

Sums over sparse rows. A zero adds nothing, so they have the bits of the dense rows' sums.

The nearest centres of sparse rows, by a filter in front of the definition.

The filter is ‖c‖² - 2 x·c, which is the cost less ‖x‖². With u = 2⁻⁵³ and d features, the
definition rounds by at most 2(d + 3)u(‖x‖² + ‖c‖²), and the filter by at most as much. A centre's
bounds leave twice their sum. Where bounds overlap, the definition decides.

The device for sparse input, by squared distance. Centres are dense, and may stand as rows.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.backends.cpu.backend import CpuBackend
from kmeans_dask.backends.cpu.compiler import compiled, inlined, inner
from kmeans_dask.backends.cpu.simd import F64, I64, Vectors
from kmeans_dask.backends.cpu.sums import totals_by_label
from kmeans_dask.backends.interface import Backend, CentreIndex
from kmeans_dask.backends.reference.arrays import Array, ceil_div, frozen
from kmeans_dask.backends.reference.distances import (
    SMALLEST_DISTANCE,
    Norm,
    are_extreme,
    two_product,
)
from kmeans_dask.backends.reference.sparse import SparseRows, dense
from kmeans_dask.backends.reference.sums import ClusterSums, ExactSum, Magnitudes, Moments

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


def describe(rows: SparseRows, weights: Array) -> tuple[Moments, Magnitudes]:
    def by_column(terms: Array) -> ExactSum:
        return totals_by_label(terms, rows.columns, rows.n_features)

    values = rows.values
    if len(weights):
        first, first_error = two_product(rows.for_each_value(weights), values)
        second, second_error = two_product(first, values)
        with np.errstate(over="ignore", invalid="ignore", under="ignore"):
            second_error += first_error * values
        firsts = by_column(first) + by_column(first_error)
    else:
        firsts, (second, second_error) = by_column(values), two_product(values, values)
    mass = ExactSum.of(weights if len(weights) else np.array([float(len(rows))]))
    magnitudes = Magnitudes(np.zeros(rows.n_features), np.full(rows.n_features, np.inf))
    _find_magnitudes(Compressed.of(rows), *magnitudes)
    return Moments(mass, firsts, by_column(second) + by_column(second_error)), magnitudes


@compiled
def _find_magnitudes(rows: Compressed, largest: Array, smallest: Array) -> None:
    for place in range(len(rows.values)):
        size, j = abs(rows.values[place]), rows.columns[place]
        largest[j] = max(largest[j], size)
        smallest[j] = min(smallest[j], size if size else np.inf)


def sample_sums(rows: SparseRows, weights: Array, labels: Array, n_labels: int) -> Array:
    cells = rows.for_each_value(labels.astype(np.int64) * rows.n_features) + rows.columns
    terms = rows.for_each_value(weights) * rows.values
    return np.bincount(cells, terms, n_labels * rows.n_features).reshape(n_labels, -1)


def move_rows(
    sums: ClusterSums, rows: SparseRows, weights: Array, sources: Array, targets: Array
) -> None:
    sources, targets = frozen(sources, np.int32), frozen(targets, np.int32)
    _move_rows(sums, Compressed.of(rows), frozen(weights), sources, targets)


@compiled
def _move_rows(
    sums: ClusterSums, rows: Compressed, weights: Array, sources: Array, targets: Array
) -> None:
    limbs, splitters = sums.limbs, sums.splitters
    for i in range(len(targets)):
        source, target, end = sources[i], targets[i], rows.starts[i + 1]
        weight = weights[i] if len(weights) else 1.0
        sums.counts[target] += 1
        if source >= 0:
            sums.counts[source] -= 1
        for place in range(rows.starts[i], end + 1):  # The weight follows as a value.
            j = np.int64(rows.columns[place]) if place < end else limbs.shape[2] - 1
            rest = weight * rows.values[place] if place < end else weight
            for limb in range(len(splitters)):
                part = (rest + splitters[limb, j]) - splitters[limb, j]
                rest -= part
                limbs[target, limb, j] += part
                if source >= 0:
                    limbs[source, limb, j] -= part


#: Centres in a panel. One feature of them fills a cache line.
_PANEL_CENTRES = 8
_SLACK_PER_FEATURE, _UNDERFLOW = 2.0**-50, SMALLEST_DISTANCE**2
_IN_DOUBT = -1
_NO_CENTRES = SparseRows.of_dense(np.empty((0, 0)))


class _Panels(NamedTuple):
    values: Array  #: (panels, features, lanes)
    squares: Array  #: By centre.


class SparseIndex(CentreIndex):
    """It is prepared where it is first used, so that only the centres travel."""

    def __init__(self, backend: Backend, centres: Array, norm: Norm) -> None:
        super().__init__(backend, centres, norm)
        self._lock = threading.Lock()
        self._panels: _Panels | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseIndex, (self.backend, self.centres, self.norm)

    @functools.cached_property
    def _measured(self) -> Centres:
        return Centres.of(self.centres)

    @functools.cached_property
    def _for_dense_rows(self) -> CentreIndex:
        return CpuBackend().search(self._whole(), self.norm)

    def _whole(self) -> Array:
        return frozen(dense(self.centres)) if isinstance(self.centres, SparseRows) else self.centres

    def costs(self, rows: Array) -> Array:
        if not isinstance(rows, SparseRows):
            return self._for_dense_rows.costs(rows)
        return costs(rows, self._measured)

    def nearest(self, rows: Array) -> Array:
        if not isinstance(rows, SparseRows):
            return self._for_dense_rows.nearest(rows)
        return self._ranked(rows, 1)[:, 0]

    def nearest_few(self, rows: Array, count: int) -> tuple[Array, Array]:
        if not isinstance(rows, SparseRows):
            return self._for_dense_rows.nearest_few(rows, count)
        found = self._ranked(rows, count)
        least = np.column_stack([own_costs(rows, self._measured, own) for own in found.T])
        return found, np.maximum.accumulate(least, axis=1)  # Near ties may round the other way.

    def _ranked(self, rows: SparseRows, count: int) -> Array:
        found = self._filtered(rows, count, Centres.of(_NO_CENTRES))
        if len(doubtful := np.flatnonzero(found[:, 0] == _IN_DOUBT)):
            found[doubtful] = self._filtered(rows[doubtful], count, self._measured)
        return found

    def _filtered(self, rows: SparseRows, count: int, centres: Centres) -> Array:
        with self._lock:
            panels = self._panels = self._panels or _panels_of(self._whole())
        found = np.empty((len(rows), count), np.int32)
        lower, upper = np.empty((2, len(panels.values) * _PANEL_CENTRES))
        _rank(Compressed.of(rows), panels, centres, lower, upper, found)
        return found


def _panels_of(centres: Array) -> _Panels:
    k, d = centres.shape
    panels = _Panels(np.empty((ceil_div(k, _PANEL_CENTRES), d, _PANEL_CENTRES)), np.zeros(k))
    _pack(centres, panels, np.empty(_PANEL_CENTRES))
    return panels


@compiled
def _pack(centres: Array, panels: _Panels, squares: Array) -> None:
    k = len(centres)
    for panel in range(len(panels.values)):
        first = panel * _PANEL_CENTRES
        for lane in range(_PANEL_CENTRES):
            squares[lane] = 0
        for j in range(centres.shape[1]):
            for lane in range(_PANEL_CENTRES):
                value = centres[min(first + lane, k - 1), j]
                panels.values[panel, j, lane] = value
                squares[lane] += value * value
        for c in range(first, min(first + _PANEL_CENTRES, k)):
            panels.squares[c] = squares[c - first]


@intrinsic
def _products(_: Any, values: Any, columns: Any, panel: Any, out: Any) -> Any:
    """One row's products with the centres of a panel."""

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(context, build)
        ours, places, theirs, target = map(v.data, signature.args, arguments)
        total = v.variable(v.spread(F64(0), _PANEL_CENTRES))
        with cgutils.for_range(build, v.length(values, arguments[0], 0)) as loop:
            value = v.spread(build.load(v.at(ours, loop.index)), _PANEL_CENTRES)
            column = build.zext(build.load(v.at(places, loop.index)), I64)
            lanes = v.load(
                v.at(theirs, build.mul(column, I64(_PANEL_CENTRES))), F64, _PANEL_CENTRES
            )
            build.store(v.multiply_add(value, lanes, build.load(total)), total)
        v.store(build.load(total), target)

    return types.void(values, columns, panel, out), generate


@inlined
def _least(keys: Array, k: int, best: Array) -> None:
    """Fill `best` with the places of the least keys: the lowest first on a tie."""
    for c in range(k):
        place = min(c, len(best))
        while place and keys[c] < keys[best[place - 1]]:
            if place < len(best):
                best[place] = best[place - 1]
            place -= 1
        if place < len(best):
            best[place] = c


@compiled
def _rank(
    rows: Compressed, panels: _Panels, centres: Centres, lower: Array, upper: Array, found: Array
) -> None:
    """Without `centres`, it only marks the rows that are in doubt."""
    k, share = len(panels.squares), (panels.values.shape[1] + 8) * _SLACK_PER_FEATURE
    for i in range(len(found)):
        values = rows.values[rows.starts[i] : rows.starts[i + 1]]
        columns = rows.columns[rows.starts[i] : rows.starts[i + 1]]
        own_squares, best = 0.0, found[i]
        for place in range(len(values)):
            own_squares += values[place] * values[place]
        for panel in range(len(panels.values)):
            _products(values, columns, panels.values[panel], upper[panel * _PANEL_CENTRES :])
        for c in range(k):
            filtered = panels.squares[c] - 2 * upper[c]
            slack = share * (own_squares + panels.squares[c]) + _UNDERFLOW
            lower[c], upper[c] = filtered - slack, filtered + slack
        _least(upper, k, best)
        most, overlaps = upper[best[-1]], -len(best)
        for c in range(k):
            overlaps += lower[c] <= most
        for place in range(1, len(best)):
            overlaps += lower[best[place]] <= upper[best[place - 1]]
        if overlaps and not len(centres.is_listed):
            best[0] = _IN_DOUBT
        elif overlaps:
            for c in range(k):
                upper[c] = defined_cost(rows, i, centres, c) if lower[c] <= most else np.inf
            _least(upper, k, best)


_DENSE = CpuBackend()


def _either(for_sparse: Callable[..., Any], for_dense: Callable[..., Any]) -> Any:
    """A method that goes by the kind of its rows."""

    def method(*arguments: Any) -> Any:
        is_sparse = any(isinstance(argument, SparseRows) for argument in arguments)
        return (for_sparse if is_sparse else for_dense)(*arguments)

    return staticmethod(functools.wraps(for_sparse)(method))


def _costs(rows: SparseRows, centres: Array, norm: Norm = "squared") -> Array:
    return costs(rows, Centres.of(centres))


def _checked_own_costs(
    rows: SparseRows, centres: Array, labels: Array, norm: Norm = "squared"
) -> Array:
    return own_costs(rows, Centres.of(centres), labels)


def _all_usable(rows: SparseRows) -> bool:
    return _DENSE.all_usable(rows.values)


class SparseBackend(CpuBackend):
    costs = _either(_costs, _DENSE.costs)
    own_costs = _either(_checked_own_costs, _DENSE.own_costs)
    describe = _either(describe, _DENSE.describe)
    move_rows = _either(move_rows, _DENSE.move_rows)
    sample_sums = _either(sample_sums, _DENSE.sample_sums)
    unit_rows = _either(unit_rows, _DENSE.unit_rows)
    all_usable = _either(_all_usable, _DENSE.all_usable)

    def most_accumulator_bytes_per_row(self, n_clusters: int, n_features: int) -> int:
        return 0

    def search(
        self,
        centres: Array,
        norm: Norm = "squared",
        *,
        bytes_per_row: int | None = None,
        n_rows: int | None = None,
    ) -> CentreIndex:
        return SparseIndex(self, centres, norm)
