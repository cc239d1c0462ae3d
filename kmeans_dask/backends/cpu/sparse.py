"""The CPU backend for sparse rows, whose time depends on their nonzero values alone.

It supports only squared distances. Labels, sums and unit rows have the same bits as for the dense
rows. A cost at a centre with many nonzero values can differ in its last digits: see `_cost`.
Centres are dense, and every method also accepts dense rows, because centres are sometimes passed as
rows.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.cpu.backend import CpuBackend
from kmeans_dask.backends.cpu.compiler import compiled, inlined, inner
from kmeans_dask.backends.cpu.rows import aligned, insert_sorted
from kmeans_dask.backends.cpu.simd import F64, I64, Double, Int, Vectors, vector_code
from kmeans_dask.backends.cpu.sums import totals_by_label
from kmeans_dask.backends.interface import Backend, CentreIndex
from kmeans_dask.backends.reference import distances
from kmeans_dask.backends.reference.arrays import Array, ceil_div, frozen
from kmeans_dask.backends.reference.distances import Norm
from kmeans_dask.backends.reference.rows import SparseRows, dense
from kmeans_dask.backends.reference.sums import ClusterSums, ExactSum, Magnitudes, Moments

#: A centre with at most this many nonzero values is treated as sparse. Going through them takes no
#: longer than going through the values of a typical row.
_MOST_NONZEROS = 512
#: If a cost is below this fraction of ‖c‖², the subtraction in `_cost` may have lost digits.
_LEAST_COST = 2.0**-32


class _Csr(NamedTuple):
    """The arrays of `SparseRows`, with the exact types that compiled code expects."""

    values: Array
    columns: Array
    starts: Array

    @classmethod
    def of(cls, rows: SparseRows) -> "_Csr":
        columns, starts = frozen(rows.columns, np.int32), frozen(rows.starts, np.int64)
        return cls(frozen(rows.values), columns.view(np.uint32), starts)


class _CentreTerms(NamedTuple):
    """Centres, prepared for computing their squared distances to sparse rows."""

    dense: Array  #: All the centres. It is empty if they were given as sparse rows.
    sparse: _Csr  #: The centres with few nonzero values. Each other centre has an empty row.
    is_sparse: Array
    squares: Array  #: By centre: ‖c‖², and the rounding error of that sum.

    @classmethod
    def of(cls, centres: Array | SparseRows) -> "_CentreTerms":
        squares, counts = np.zeros((len(centres), 2)), np.zeros(len(centres), np.int64)
        if isinstance(centres, SparseRows):
            return cls(frozen(np.empty((0, 0))), _Csr.of(centres), counts == 0, squares)
        centres = frozen(centres, np.float64)
        _sum_and_count(centres, squares, counts)
        is_sparse = counts <= _MOST_NONZEROS
        few = _Csr.of(SparseRows.of_dense(centres[is_sparse]))
        starts = frozen(np.append(0, np.cumsum(counts * is_sparse)), np.int64)
        return cls(centres, few._replace(starts=starts), is_sparse, squares)

    def costs(self, rows: SparseRows, labels: Array | None = None) -> Array:
        """Return the rows × centres costs or, as one column, each row's cost at its label."""
        found = np.empty((len(rows), len(self.is_sparse) if labels is None else 1))
        _costs(_Csr.of(rows), self, frozen(np.empty(0) if labels is None else labels, "i4"), found)
        return found


def costs(rows: SparseRows, centres: Array, norm: Norm = "squared") -> Array:
    """Return the rows × centres matrix of squared distances."""
    return _CentreTerms.of(centres).costs(rows)


def own_costs(rows: SparseRows, centres: Array, labels: Array, norm: Norm = "squared") -> Array:
    """Return each row's squared distance to the centre that its label names.

    `norm` is always "squared" here, because estimators refuse other metrics for sparse rows.
    """
    return _CentreTerms.of(centres).costs(rows, labels)[:, 0]


@inlined
def _add(total: float, error: float, term: float) -> tuple[float, float]:
    """Return `total + term`, and `error` plus that addition's rounding error (Knuth's two-sum)."""
    after = total + term
    added = after - total
    return after, error + ((total - (after - added)) + (term - added))


@compiled
def _sum_and_count(centres: Array, squares: Array, counts: Array) -> None:
    """Write each centre's ‖c‖² to `squares`, and its number of nonzero values to `counts`.

    `squares` has two columns: the sum, and the rounding error of its additions.
    """
    for c in range(len(centres)):
        total, error, count = 0.0, 0.0, 0
        for j in range(centres.shape[1]):
            total, error = _add(total, error, centres[c, j] * centres[c, j])
            count += centres[c, j] != 0
        squares[c, 0], squares[c, 1], counts[c] = total, error, count


@inner
def _reference_cost(rows: _Csr, i: int, centres: _CentreTerms, c: int) -> float:
    """Return the squared distance from row `i` to centre `c`, with the reference's bits.

    A feature in which both are zero adds nothing to the sum. So for a sparse centre it is enough to
    merge the two lists of nonzero values.
    """
    total, ours, our_end, sparse = 0.0, rows.starts[i], rows.starts[i + 1], centres.sparse
    if not centres.is_sparse[c]:
        for j in range(centres.dense.shape[1]):
            difference = -centres.dense[c, j]
            if ours < our_end and rows.columns[ours] == j:
                difference, ours = rows.values[ours] + difference, ours + 1
            total += difference * difference
        return total
    theirs, their_end = sparse.starts[c], sparse.starts[c + 1]
    while ours < our_end and theirs < their_end:
        is_ours = rows.columns[ours] <= sparse.columns[theirs]
        is_theirs = sparse.columns[theirs] <= rows.columns[ours]
        difference = is_ours * rows.values[ours] - is_theirs * sparse.values[theirs]
        total, ours, theirs = total + difference * difference, ours + is_ours, theirs + is_theirs
    for place in range(ours, our_end):
        total += rows.values[place] * rows.values[place]
    for place in range(theirs, their_end):
        total += sparse.values[place] * sparse.values[place]
    return total


@inner
def _cost(rows: _Csr, i: int, centres: _CentreTerms, c: int) -> float:
    """Return the squared distance from row `i` to centre `c`, without going through every feature.

    For a dense centre, the features that the row lacks add the centre's ‖c‖², less its squares in
    the features that the row has. That is computed in twice float64's precision, so the result is
    nearer to the true cost than the reference's own sum is.
    """
    if not centres.is_sparse[c]:
        shared, rest, error = 0.0, centres.squares[c, 0], centres.squares[c, 1]
        for place in range(rows.starts[i], rows.starts[i + 1]):
            theirs = centres.dense[c, rows.columns[place]]
            shared += (rows.values[place] - theirs) * (rows.values[place] - theirs)
            rest, error = _add(rest, error, -(theirs * theirs))
        if shared + (rest + error) > _LEAST_COST * centres.squares[c, 0]:
            return shared + (rest + error)
    return _reference_cost(rows, i, centres, c)


@compiled
def _costs(rows: _Csr, centres: _CentreTerms, labels: Array, found: Array) -> None:
    """Write each row's cost at the centre that `labels` names, or without labels at each one."""
    for c in range(found.shape[1]):
        for i in range(len(found)):
            found[i, c] = _cost(rows, i, centres, labels[i] if len(labels) else c)


#: NumPy sums a row by halves, down to runs of at most 128 values, and sums each run in eight lanes.
_LONGEST_RUN, _LANES = 128, 8
#: More levels than that tree of halves has for a row with `MOST_FEATURES`.
_LEVELS = 32


def unit_rows(rows: SparseRows) -> SparseRows:
    """Return the rows scaled to length 1, with the same bits as for the dense rows.

    A row of zeros gets one NaN. The last bits matter: rows that share no feature are equally far
    apart, so rounding decides many labels in the first iteration. Zeros change no sum, so
    `_sum_squares` follows NumPy's order of summation with the nonzero values alone.
    """
    if len(empty := np.flatnonzero(np.diff(rows.starts) == 0)):
        values, columns = (np.insert(a, rows.starts[empty], 0) for a in (rows.values, rows.columns))
        starts = rows.starts + np.searchsorted(empty, np.arange(len(rows.starts)))
        rows = SparseRows(values, columns, starts, rows.n_features)
    with np.errstate(invalid="ignore", divide="ignore", under="ignore"):
        squares = _squares(rows)
        if (extreme := distances.are_extreme(squares)).any():
            largest = np.maximum.reduceat(np.abs(rows.values), rows.starts[:-1])
            divisors = rows.for_each_value(np.where(extreme, largest, 1))
            rows = replace(rows, values=rows.values / divisors)
            squares = _squares(rows)
        return replace(rows, values=rows.values / rows.for_each_value(np.sqrt(squares)))


def _halvings(length: int, turn: int = 2 ** (_LEVELS - 2)) -> Array:
    """Return each value's path in the tree of halves of NumPy's pairwise sum of `length` values.

    NumPy halves them again and again, until a range has at most 128. A path has one bit for each
    halving, which is set for a right half. `turn` is the highest, and is for the first halving.
    """
    if length <= _LONGEST_RUN:
        return np.zeros(length, np.int32)
    half = length // 2 // _LANES * _LANES
    return np.append(_halvings(half, turn // 2), _halvings(length - half, turn // 2) + turn)


#: The paths of a row's features. The cache holds whole rows only, and none of their halves.
_paths = functools.lru_cache(2)(_halvings)


def _squares(rows: SparseRows) -> Array:
    """Return each row's sum of squares, added in the order of NumPy's pairwise sum."""
    found, lanes, waiting = np.empty(len(rows)), np.empty(_LANES), np.empty((_LEVELS, 2))
    _sum_squares(_Csr.of(rows), _paths(rows.n_features), lanes, waiting, found)
    return found


@compiled
def _sum_squares(rows: _Csr, paths: Array, lanes: Array, waiting: Array, found: Array) -> None:
    """Write each row's sum of squares to `found`, added in the order of NumPy's pairwise sum.

    `paths` gives each feature's position in that sum's tree of halves, as `_paths` returns it.
    `lanes` and `waiting` are scratch space. `lanes` holds eight partial sums. `waiting` is a stack
    of the sums of left halves whose right halves are unfinished, each with the height in the tree
    at which it joins the next sum.
    """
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
    """Return each column's exact weighted moments, and the range of its magnitudes."""

    def by_column(terms: Array) -> ExactSum:
        return totals_by_label(terms, rows.columns, rows.n_features)

    if len(weights):
        first, first_error, second, error = Moments.terms(rows.for_each_value(weights), rows.values)
        firsts = by_column(first) + by_column(first_error)
    else:
        firsts = by_column(rows.values)
        second, error = distances.two_product(rows.values, rows.values)
    total_weight = ExactSum.of(weights if len(weights) else np.array([float(len(rows))]))
    magnitudes = Magnitudes(np.zeros(rows.n_features), np.full(rows.n_features, np.inf))
    _find_magnitudes(_Csr.of(rows), *magnitudes)
    return Moments(total_weight, firsts, by_column(second) + by_column(error)), magnitudes


@compiled
def _find_magnitudes(rows: _Csr, largest: Array, smallest: Array) -> None:
    for place in range(len(rows.values)):
        size, j = abs(rows.values[place]), rows.columns[place]
        largest[j] = max(largest[j], size)
        smallest[j] = min(smallest[j], size if size else np.inf)


def sample_sums(rows: SparseRows, weights: Array, labels: Array, n_labels: int) -> Array:
    cells = rows.for_each_value(labels.astype(np.int64) * rows.n_features) + rows.columns
    terms = rows.for_each_value(weights) * rows.values
    return np.bincount(cells, terms, n_labels * rows.n_features).reshape(n_labels, -1)


def move_rows(sums: ClusterSums, rows: SparseRows, weights: Array, old: Array, new: Array) -> None:
    _move_rows(sums, _Csr.of(rows), frozen(weights), frozen(old, np.int32), frozen(new, np.int32))


@compiled
def _move_rows(sums: ClusterSums, rows: _Csr, weights: Array, old: Array, new: Array) -> None:
    limbs, splitters = sums.limbs, sums.splitters
    for i in range(len(new)):
        source, target, end = old[i], new[i], rows.starts[i + 1]
        weight = weights[i] if len(weights) else 1.0
        sums.counts[target] += 1
        if source >= 0:
            sums.counts[source] -= 1
        for place in range(rows.starts[i], end + 1):  # The extra turn adds the weight.
            j = np.int64(rows.columns[place]) if place < end else limbs.shape[2] - 1
            rest = weight * rows.values[place] if place < end else weight
            for limb in range(len(splitters)):
                part = (rest + splitters[limb, j]) - splitters[limb, j]
                rest -= part
                limbs[target, limb, j] += part
                if source >= 0:
                    limbs[source, limb, j] -= part


#: Centres in a float64 panel. Their values for one feature fill a cache line.
_PANEL_CENTRES = 8
#: A feature's line is fetched this many values early, which covers the wait for main memory.
_VALUES_AHEAD = 64
#: The filter's relative error bound per feature and its absolute one, as `_rank` derives them.
_SLACK_PER_FEATURE, _UNDERFLOW = 2.0**-50, distances.SMALLEST_DISTANCE**2
_UNDECIDED = -1
_NO_CENTRES = _CentreTerms.of(SparseRows.of_dense(np.empty((0, 0))))


class SparseIndex(CentreIndex):
    """An index for sparse rows. Only the centres are pickled, and each process prepares them."""

    def __init__(self, backend: Backend, centres: Array, norm: Norm) -> None:
        super().__init__(backend, centres, norm)
        self._lock = threading.Lock()
        self._packed: tuple[Array, Array] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseIndex, (self.backend, self.centres, self.norm)

    @functools.cached_property
    def _terms(self) -> _CentreTerms:
        return _CentreTerms.of(self.centres)

    @functools.cached_property
    def _for_dense_rows(self) -> CentreIndex:
        return CpuBackend().centre_index(self._dense_centres(), self.norm)

    def _dense_centres(self) -> Array:
        return frozen(dense(self.centres)) if isinstance(self.centres, SparseRows) else self.centres

    def costs(self, rows: Array) -> Array:
        if not isinstance(rows, SparseRows):
            return self._for_dense_rows.costs(rows)
        return self._terms.costs(rows)

    def nearest(self, rows: Array) -> Array:
        if not isinstance(rows, SparseRows):
            return self._for_dense_rows.nearest(rows)
        return self._ranked(rows, 1)[:, 0]

    def nearest_few(self, rows: Array, count: int) -> tuple[Array, Array]:
        if not isinstance(rows, SparseRows):
            return self._for_dense_rows.nearest_few(rows, count)
        found = self._ranked(rows, count)
        least = np.hstack([self._terms.costs(rows, own) for own in found.T])
        return found, np.maximum.accumulate(least, axis=1)  # Near ties may round the other way.

    def _ranked(self, rows: SparseRows, count: int) -> Array:
        """Return the indices of each row's `count` nearest centres, nearest first.

        The centres are prepared for exact distances only if the filter leaves a row undecided,
        because that is slow.
        """
        with self._lock:
            panels, squares = self._packed = self._packed or _pack_centres(self._dense_centres())
        found = np.empty((len(rows), count), np.int32)
        bounds = np.empty((2, len(panels) * _PANEL_CENTRES))
        _rank(_Csr.of(rows), panels, squares, _NO_CENTRES, bounds, found)
        if len(undecided := np.flatnonzero(found[:, 0] == _UNDECIDED)):
            exact = np.empty((len(undecided), count), np.int32)
            _rank(_Csr.of(rows[undecided]), panels, squares, self._terms, bounds, exact)
            found[undecided] = exact
        return found


def _pack_centres(centres: Array) -> tuple[Array, Array]:
    """Return the centres in the shape (panels, features, `_PANEL_CENTRES`), and each one's ‖c‖²."""
    k, d = centres.shape
    panels = aligned((ceil_div(k, _PANEL_CENTRES), d, _PANEL_CENTRES), np.float64)
    squares = np.zeros((len(panels), _PANEL_CENTRES))
    _pack(centres, panels, squares)
    return panels, squares.reshape(-1)[:k]


@compiled
def _pack(centres: Array, panels: Array, squares: Array) -> None:
    for p in range(len(panels)):
        for j in range(centres.shape[1]):
            for lane in range(_PANEL_CENTRES):
                value = centres[min(p * _PANEL_CENTRES + lane, len(centres) - 1), j]
                panels[p, j, lane] = value
                squares[p, lane] += value * value


@vector_code
def _products(v: Vectors, rows: Any, start: Int, stop: Int, panel: Any, out: Any) -> Double:
    """Write one sparse row's dot products with the eight centres of a float64 panel to `out`.

    The row's nonzero values are those of `rows` from `start` to `stop`. Return its squared norm.
    """
    total, squares = (v.variable(v.broadcast(F64(0), _PANEL_CENTRES)) for _ in range(2))

    def centres_for(place: Any) -> Any:
        return panel.data + rows.columns.data[place].cast("zext", I64) * _PANEL_CENTRES

    with v.loop(start, stop) as place:
        v.prefetch(centres_for(v.smaller(place + _VALUES_AHEAD, rows.columns.shape[0] - 1)))
        value = v.broadcast(rows.values.data[place], _PANEL_CENTRES)
        v.add_product(total, value, v.load(centres_for(place), _PANEL_CENTRES))
        v.add_product(squares, value, value)
    v.store(total.value, out.data)
    return v.extract_element(squares.value, I64(0))


@inlined
def _smallest(keys: Array, k: int, best: Array) -> None:
    """Fill `best` with the indices of the smallest of `keys[:k]`, smallest first.

    On a tie, the lower index comes first.
    """
    for c in range(k):
        place = min(c, len(best) - 1)
        if c < len(best) or keys[c] < keys[best[place]]:
            insert_sorted(best, place, c, keys)


@compiled
def _rank(
    rows: _Csr, panels: Array, squares: Array, centres: _CentreTerms, bounds: Array, found: Array
) -> None:
    """Write the indices of each row's nearest centres to its row of `found`, nearest first.

    `panels` and `squares` come from `_pack_centres`, and `bounds` is scratch space. Where the
    filter's bounds overlap, exact costs at `centres` decide. If `centres` is empty, such a row's
    first entry becomes `_UNDECIDED` instead.

    The filter computes ‖c‖² - 2 x·c in float64, which is the cost less ‖x‖². With u = 2⁻⁵³ and d
    features, the reference's rounding error is at most 2(d + 3)u(‖x‖² + ‖c‖²), and so is the
    filter's. A centre's bounds allow twice the sum of the two.
    """
    k, error = len(squares), (panels.shape[1] + 8) * _SLACK_PER_FEATURE
    lower, upper = bounds[0], bounds[1]
    for i in range(len(found)):
        start, stop, own_squares, best = rows.starts[i], rows.starts[i + 1], 0.0, found[i]
        for p in range(len(panels)):
            own_squares = _products(rows, start, stop, panels[p], upper[p * _PANEL_CENTRES :])
        for c in range(k):
            filtered = squares[c] - 2 * upper[c]
            slack = error * (own_squares + squares[c]) + _UNDERFLOW
            lower[c], upper[c] = filtered - slack, filtered + slack
        _smallest(upper, k, best)
        most, overlaps = upper[best[-1]], -len(best)
        for c in range(k):
            overlaps += lower[c] <= most
        for place in range(1, len(best)):
            overlaps += lower[best[place]] <= upper[best[place - 1]]
        if overlaps and not len(centres.is_sparse):
            best[0] = _UNDECIDED
        elif overlaps:
            for c in range(k):
                upper[c] = _reference_cost(rows, i, centres, c) if lower[c] <= most else np.inf
            _smallest(upper, k, best)


def _either(for_sparse: Callable[..., Any], for_dense: Callable[..., Any]) -> Any:
    """Return a static method that calls `for_sparse` if given sparse rows, or else `for_dense`."""

    def method(*arguments: Any) -> Any:
        is_sparse = any(isinstance(argument, SparseRows) for argument in arguments)
        return (for_sparse if is_sparse else for_dense)(*arguments)

    return staticmethod(functools.wraps(for_sparse)(method))


class SparseBackend(CpuBackend):
    """The CPU backend for sparse input. Its methods accept both sparse and dense rows."""

    costs = _either(costs, CpuBackend.costs)
    own_costs = _either(own_costs, CpuBackend.own_costs)
    describe = _either(describe, CpuBackend.describe)
    move_rows = _either(move_rows, CpuBackend.move_rows)
    sample_sums = _either(sample_sums, CpuBackend.sample_sums)
    unit_rows = _either(unit_rows, CpuBackend.unit_rows)
    all_usable = _either(lambda rows: CpuBackend.all_usable(rows.values), CpuBackend.all_usable)
    most_accumulator_bytes_per_row = Backend.most_accumulator_bytes_per_row  # It keeps no bounds.

    def centre_index(self, centres: Array, norm: Norm = "squared", **_: int | None) -> CentreIndex:
        return SparseIndex(self, centres, norm)
