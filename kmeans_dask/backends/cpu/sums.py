"""Compiled versions of `reference.sums`: exact totals, cluster sums, moments and histograms.

Each function returns the same values as the reference function or `Backend` method with its name.
"""

import math
from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numba import types

from kmeans_dask.backends.cpu.compiler import Index, compiled, inlined, inner
from kmeans_dask.backends.cpu.rows import RawRows, RowReader, aligned, as_rows, widen
from kmeans_dask.backends.cpu.simd import F64, I64, LANES, Double, Int, Vectors, vector_code
from kmeans_dask.backends.reference.arrays import UNWEIGHTED, Array, ceil_div, frozen
from kmeans_dask.backends.reference.distances import SMALLEST_EXACT_PRODUCT
from kmeans_dask.backends.reference.sums import (
    LIMB_BITS,
    ClusterSums,
    ExactSum,
    Histogram,
    Magnitudes,
    Moments,
)

#: float64's layout: a value is its 53-bit significand × 2 ** (biased exponent - _BIAS).
_FRACTION_BITS, _NOT_FINITE, _BIAS = 52, 2047, 1075
_LIMB_MASK = 2**LIMB_BITS - 1
#: A significand touches three limbs, and one more takes carries.
_LIMBS_ABOVE_LOWEST_BIT = 4


def totals_by_label(terms: Array, labels: Array, n_labels: int) -> ExactSum:
    """Return each label's exact sum of a one-dimensional array of terms."""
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
    """Return the positions of the lowest and highest limb that hold a nonzero term's last bit.

    `patterns` holds the bits of the float64 terms. The limb at position p counts units of 2 ** (p ×
    `LIMB_BITS`). If every term is zero, both positions are 0.
    """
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
    """Add each float64 term exactly to `limbs[label]`, the integer limbs of its label's sum.

    `patterns` holds the terms' bits as int64. `lowest` is the position of the first limb, as
    `_places` returns it. A term that is not finite sets `infinite[label]` instead.
    """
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


#: Passed in place of the cluster sums when only labels are wanted.
NO_SUMS = ClusterSums.zeros(0, np.empty((0, 0)))


def move_rows(
    sums: ClusterSums, rows: Array, weights: Array, sources: Array, targets: Array
) -> None:
    sources, targets = frozen(sources, np.int32), frozen(targets, np.int32)
    _move_all(sums, as_rows(rows), frozen(weights), sources, targets)


def means(sums: ClusterSums, fallback: Array) -> Array:
    found = np.empty(fallback.shape)
    limbs = np.require(sums.limbs, requirements="W")  # A read-only array would compile again.
    _divide(limbs, sums.weights(), frozen(fallback, np.float64), found)
    return found


@vector_code
def _move(
    v: Vectors, sums: Any, rows: Any, index: Int, weight: Double, source: Int, target: Int
) -> None:
    """Add row `index` × `weight` to the exact sum of cluster `target`, in place.

    It is also subtracted from the sum of cluster `source`, unless that is negative. The clusters'
    total weights are updated, but not their counts.
    """
    build, d, (n_limbs, width) = v.builder, rows.n_features, sums.splitters.shape
    losses, gains = (v.at(sums.limbs.data, c, n_limbs, width) for c in (source, target))
    is_leaving = build.icmp_signed(">=", source, I64(0))
    reader = RowReader(v, rows, build.mul(index, d))

    def move(values: Any, start: Any) -> None:
        lanes = values.type.count
        rest = v.variable(build.fmul(values, v.broadcast(weight, lanes)))
        with v.loop(0, n_limbs) as limb:
            offset = build.add(start, build.mul(limb, width))
            gain, loss = v.at(gains, offset), v.at(losses, offset)
            splitters = v.load(v.at(sums.splitters.data, offset), F64, lanes)
            part = build.fsub(build.fadd(build.load(rest), splitters), splitters)
            build.store(build.fsub(build.load(rest), part), rest)
            v.store(build.fadd(v.load(gain, F64, lanes), part), gain)
            with build.if_then(is_leaving):
                v.store(build.fsub(v.load(loss, F64, lanes), part), loss)

    def move_values(element: Any) -> None:
        v.cover(d, lambda start, lanes: move(reader.load(element, start, lanes=lanes), start))

    reader.by_type(move_values)
    move(v.constant(F64, [1.0]), d)  # The last column sums the weights.


@inlined
def move_row(
    sums: ClusterSums, rows: RawRows, index: int, weight: float, source: int, target: Index
) -> None:
    """Add a row to cluster `target`, and take it from `source` unless that is negative."""
    sums.counts[target] += 1
    if source >= 0:
        sums.counts[source] -= 1
    _move(sums, rows, index, weight, source, target)


@compiled
def _move_all(
    sums: ClusterSums, rows: RawRows, weights: Array, sources: Array, targets: Array
) -> None:
    for i in range(rows.n_rows):
        if sources[i] != targets[i]:
            move_row(sums, rows, i, weights[i] if len(weights) else 1.0, sources[i], targets[i])


@compiled
def _divide(limbs: Array, weights: Array, fallback: Array, means: Array) -> None:
    """Write each cluster's mean to `means`, or its row of `fallback` if it has no weight.

    `limbs` holds the clusters' exact sums, as in `ClusterSums`, and `weights` their total weights.
    """
    for c in range(len(limbs)):
        if weights[c] > 0:
            _divide_row(limbs[c], weights[c], means[c])
        else:
            for j in range(means.shape[1]):
                means[c, j] = fallback[c, j]


@vector_code
def _divide_row(v: Vectors, limbs: Any, weight: Double, out: Any) -> None:
    """Write one cluster's mean to `out`: the sum of its `limbs`, divided by its total `weight`.

    The rounding errors of the sum and of the division are both compensated.
    """
    build, (n_limbs, width) = v.builder, limbs.shape

    def divide_lanes(start: Any, lanes: int) -> None:
        weights, zeros = v.broadcast(weight, lanes), v.broadcast(F64(0), lanes)
        total, error = v.variable(zeros), v.variable(zeros)
        with v.loop(0, n_limbs) as limb:
            part = v.load(v.at(v.at(limbs.data, limb, width), start), F64, lanes)
            before = build.load(total)
            after = build.fadd(before, part)
            added = build.fsub(after, before)
            lost = build.fsub(before, build.fsub(after, added)), build.fsub(part, added)
            build.store(build.fadd(build.load(error), build.fadd(*lost)), error)
            build.store(after, total)
        mean = build.fdiv(build.load(total), weights)
        terms = [build.fneg(mean), weights, build.load(total)]
        left = build.fadd(v.call(f"llvm.fma.v{lanes}f64", mean.type, terms), build.load(error))
        v.store(build.fadd(mean, build.fdiv(left, weights)), v.at(out.data, start))

    v.cover(out.shape[0], divide_lanes)


def sample_sums(rows: Array, weights: Array, labels: Array, n_labels: int) -> Array:
    out = np.zeros((n_labels, rows.shape[1]))
    weights, row = frozen(weights, np.float64), np.empty(rows.shape[1] + LANES)
    _sample_sums(as_rows(rows), weights, frozen(labels, np.int32), row, out)
    return out


@compiled
def _sample_sums(rows: RawRows, weights: Array, labels: Array, row: Array, out: Array) -> None:
    for i in range(rows.n_rows):
        widen(rows, i * rows.n_features, rows.n_features, row)
        total, weight = out[labels[i]], weights[i]
        for j in range(len(total)):
            total[j] += weight * row[j]


def best_candidates(
    candidates: Array, costs: Array, least: Array, weights: Array, count: int
) -> list[int]:
    given = frozen(candidates, np.int64), frozen(costs), frozen(weights, np.float64)
    chosen = np.empty(count, np.int64)
    n_chosen = _best_candidates(*given, least, np.empty(len(candidates)), chosen)
    return list(chosen[:n_chosen].tolist())


@compiled
def _best_candidates(
    candidates: Array, costs: Array, weights: Array, least: Array, totals: Array, chosen: Array
) -> int:
    """Choose new centres greedily, write their row indices to `chosen`, and return their count.

    `candidates` holds row indices, and `costs` is the rows × candidates matrix. `least` is each
    row's cost at its nearest centre so far, and is updated in place. Each turn takes the candidate
    that leaves the smallest weighted total. It stops early if no candidate lowers that total.
    `totals` is scratch space.
    """
    for turn in range(len(chosen)):
        for column in range(len(totals)):
            totals[column] = 0
        for i in range(len(costs)):
            cap, weight = least[i], weights[i]
            for column in range(len(totals)):
                totals[column] += weight * (costs[i, column] if costs[i, column] < cap else cap)
        best, first_fresh = 0, -1
        for column in range(len(totals)):
            best = column if totals[column] < totals[best] else best
            if first_fresh < 0 and least[candidates[column]] > 0:
                first_fresh = column
        if first_fresh < 0:
            return turn
        gain_shows = least[candidates[best]] > 0
        best = best if gain_shows else first_fresh
        chosen[turn] = candidates[best]
        for i in range(len(costs)):
            least[i] = min(least[i], costs[i, best])
        if not gain_shows:
            return turn + 1
    return len(chosen)


def count_values(
    histogram: Histogram, rows: Array, weights: Array, labels: Array, bounds: Array, by_rank: bool
) -> None:
    weights, labels = frozen(weights, np.int64), frozen(labels, np.int32)
    row = np.empty(rows.shape[1] + LANES)
    _count(histogram, as_rows(rows), weights, labels, frozen(bounds), by_rank, row)


@inner
def _rank(value: float) -> int:
    """Return half of a value's position among all floats, so that differences fit in int64."""
    bits = np.float64(abs(value)).view(np.int64) >> 1
    return int(bits if value > 0 else -bits)


@compiled
def _count(
    out: Histogram,
    rows: RawRows,
    weights: Array,
    labels: Array,
    bounds: Array,
    by_rank: bool,
    row: Array,
) -> None:
    bins, d = out.bin_weights.shape[2], rows.n_features
    for i in range(rows.n_rows):
        widen(rows, i * d, d, row)
        c, weight = labels[i], weights[i] if len(weights) else 1
        for j in range(d if weight else 0):
            value, low, high = row[j], bounds[c, j, 0], bounds[c, j, 1]
            if low <= value <= high:
                fraction = (value - low) / (high - low)
                if by_rank and _rank(high) > _rank(low):
                    fraction = (_rank(value) - _rank(low)) / (_rank(high) - _rank(low))
                b = int(fraction * bins) if fraction < 1 else bins - 1
                out.bin_weights[c, j, b] += weight
                out.least[c, j, b] = min(out.least[c, j, b], value)
                out.most[c, j, b] = max(out.most[c, j, b], value)


#: To fill SIMD vectors, narrow rows are summed side by side, in *lines* of at least this length.
_LEAST_WIDTH = 128
#: Lines in a tile. Its four arrays of terms then take half of a 32 kB L1 cache.
_TILE_LINES = 32
#: A splitter is up to 2⁵³ times the terms, so terms with a larger exponent take a slower path.
_LARGEST_EXPONENT = 960
#: Every float64 is a multiple of 2 to this power.
_FINEST_EXPONENT = -1074


def describe(rows: Array, weights: Array) -> tuple[Moments, Magnitudes]:
    """Return each column's exact weighted moments, and the range of its magnitudes."""
    rows, weights = frozen(rows), frozen(weights, np.float64)
    sizes = magnitudes(rows)
    top, finest = _exponents(sizes)
    weight_top, weight_finest = _exponents(magnitudes(weights[:, None])) if len(weights) else (0, 0)
    if not len(rows) or (2 * top + weight_top).max() > _LARGEST_EXPONENT:
        return Moments.of(rows, weights), sizes
    firsts = _ColumnAccumulators(rows, weights, top + weight_top, finest + weight_finest)
    seconds = _ColumnAccumulators(rows, weights, 2 * top + weight_top, 2 * finest + weight_finest)
    terms = aligned((4, _TILE_LINES, LANES), np.float64)
    _add_powers(as_rows(rows), weights, firsts.width, terms, firsts.limbs, seconds.limbs)
    weight = total(weights) if len(weights) else _one_sum(np.array([len(rows)], float))
    return Moments(weight, firsts.totals(), seconds.totals()), sizes


def total(terms: Array) -> ExactSum:
    """Return the exact sum of a one-dimensional array."""
    column = frozen(terms, np.float64)[:, None]
    if len(terms) < _LEAST_WIDTH * _TILE_LINES:
        return _one_sum(terms)
    sizes = magnitudes(column)
    if not sizes.largest[0] < 2.0**_LARGEST_EXPONENT:
        return _one_sum(terms)
    firsts = _ColumnAccumulators(column, UNWEIGHTED, *_exponents(sizes))
    scratch = aligned((4, _TILE_LINES, LANES), np.float64)
    no_seconds = np.empty((0, 0, LANES))
    _add_powers(as_rows(column), UNWEIGHTED, firsts.width, scratch, firsts.limbs, no_seconds)
    return _one_sum(firsts.parts().ravel())


def _one_sum(terms: Array) -> ExactSum:
    """Return the exact sum of a one-dimensional array, adding one term at a time."""
    sums = totals_by_label(terms, np.zeros(len(terms), np.int32), 1)
    return ExactSum(sums.limbs[:, 0], sums.lowest, sums.infinite[0])


def _exponents(sizes: Magnitudes) -> tuple[Array, Array]:
    """Return two arrays of exponents, `top` and `finest`, with one entry for each column.

    A column's values are below 2**top in magnitude, and are multiples of 2**finest.
    """
    top = np.frexp(sizes.largest)[1]
    finest = np.frexp(np.minimum(sizes.smallest, sizes.largest))[1] - 53
    return top, finest


def _rows_per_line(n_features: int) -> int:
    """Return how many consecutive rows to process as one flat array, to fill whole SIMD vectors.

    It is 1 for rows with at least `_LEAST_WIDTH` features.
    """
    if n_features >= _LEAST_WIDTH:
        return 1
    whole_vectors = LANES // math.gcd(n_features, LANES)
    return whole_vectors * ceil_div(_LEAST_WIDTH, whole_vectors * n_features)


class _ColumnAccumulators:
    """Float64 accumulators for the exact sum of each column's terms, which `_add_powers` adds.

    `rows` and `weights` only set the sizes. The terms of each column must be below 2**top and
    multiples of 2**finest. Narrow, unweighted rows are summed several at a time, as `width` values
    side by side, and there is one accumulator for each of those positions and each limb.

    Each accumulator starts at a splitter, as in `plan_splitters`. Adding a term to it keeps the
    term's leading bits, and leaves the rest for the next limb. A batch of terms is done as soon as
    no bits are left, which for most data is after one or two limbs.
    """

    def __init__(self, rows: Array, weights: Array, top: Array, finest: Array) -> None:
        self._n_features = rows.shape[1]
        self.width = self._n_features * (1 if len(weights) else _rows_per_line(self._n_features))
        # An accumulator takes up to two terms per line, and may move by at most 2⁵¹ units.
        limb_bits = 49 - ceil_div(rows.size, self.width).bit_length()
        term_bits = int((top - np.maximum(finest, _FINEST_EXPONENT)).max())
        limbs = np.arange(1, max(1, ceil_div(term_bits, limb_bits)) + 2)
        columns = np.arange(ceil_div(self.width, LANES) * LANES) % self._n_features
        self._columns = columns.reshape(-1, 1, LANES)
        with np.errstate(under="ignore"):
            self._splitters = np.ldexp(1.5, 52 + top[self._columns] - limb_bits * limbs[:, None])
        self.limbs = self._splitters.copy()  #: (vectors in a line, limbs, LANES)

    def parts(self) -> Array:
        """Return what has been added to each accumulator."""
        return self.limbs - self._splitters

    def totals(self) -> ExactSum:
        """Return each column's exact sum."""
        columns = np.broadcast_to(self._columns, self.limbs.shape)
        return totals_by_label(self.parts().ravel(), columns.ravel(), self._n_features)


def _term_writer(weighted: bool) -> Any:
    """Return a SIMD function that writes w x, w x² and their rounding errors for up to 16 values.

    w is the row's weight if `weighted` is True, and otherwise 1.
    """

    @vector_code
    def write(
        v: Vectors, rows: Any, weight: Double, start: Int, count: Int, terms: Any, line: Int
    ) -> None:
        """Write w x, its rounding error, w x² and its rounding error to `terms[:, line]`.

        x is the `count` values of `rows` from flat position `start` on, and the other lanes get
        zeros. An error term that is always zero is not written.
        """
        build, reader = v.builder, RowReader(v, rows, start)

        def store(term: int, vector: Any) -> None:
            v.store(vector, v.at(terms.data, build.add(line, I64(term * _TILE_LINES)), LANES))

        def error_of(product: Any, a: Any, b: Any) -> Any:
            error = v.call(f"llvm.fma.v{LANES}f64", product.type, [a, b, build.fneg(product)])
            size = v.call(f"llvm.fabs.v{LANES}f64", product.type, [product])
            exact = build.fcmp_ordered(">=", size, v.broadcast(F64(SMALLEST_EXACT_PRODUCT)))
            return build.select(exact, error, v.broadcast(F64(0)))

        def write_terms(element: Any) -> None:
            x, w = reader.load(element, I64(0), count), v.broadcast(weight)
            first = build.fmul(w, x) if weighted else x
            second = build.fmul(first, x)
            store(0, first)
            store(2, second)
            if weighted:
                first_error = error_of(first, w, x)
                store(1, first_error)
                store(3, build.fadd(error_of(second, first, x), build.fmul(first_error, x)))
            elif element == F64:  # The square of a narrower type does not round.
                store(3, error_of(second, x, x))

        reader.by_type(write_terms)

    return write


_write_terms = _term_writer(weighted=False)
_write_weighted_terms = _term_writer(weighted=True)


@vector_code
def _take_limb(v: Vectors, terms: Any, n_lines: Int, limb: Any) -> Annotated[Any, types.boolean]:
    """Add the leading bits of the first `n_lines` SIMD vectors of `terms` to the vector `limb`.

    Each term is replaced in place by the part that was not added. Return whether any such part is
    not zero.
    """
    build, bits = v.builder, ir.VectorType(I64, LANES)
    running, left = v.variable(v.load(limb.data, F64)), v.variable(ir.Constant(bits, None))
    with v.loop(0, n_lines) as i:
        line = v.at(terms.data, i, LANES)
        term, before = v.load(line, F64), build.load(running)
        after = build.fadd(before, term)
        rest = build.fsub(term, build.fsub(after, before))
        v.store(rest, line)
        build.store(after, running)
        build.store(build.or_(build.load(left), build.bitcast(rest, bits)), left)
    v.store(build.load(running), limb.data)
    any_bits = v.call(f"llvm.vector.reduce.or.v{LANES}i64", I64, [build.load(left)])
    return build.icmp_unsigned("!=", build.shl(any_bits, I64(1)), I64(0))  # Ignore the sign bit.


@inner
def _add_tile(terms: Array, n_lines: int, limbs: Array, first_limb: int) -> None:
    """Add the first `n_lines` SIMD vectors of `terms` exactly to the accumulators `limbs`.

    It starts at limb `first_limb`, and stops when no bits are left. `terms` is overwritten.
    """
    for limb in range(first_limb, len(limbs)):
        if not _take_limb(terms, n_lines, limbs[limb]):
            return


@compiled
def _add_powers(
    values: RawRows, weights: Array, width: int, terms: Array, firsts: Array, seconds: Array
) -> None:
    """Add w x to the accumulators `firsts`, and w x² to `seconds` unless that is empty.

    x is each value, and w is its row's weight, or 1 if `weights` is empty. `firsts`, `seconds` and
    `width` come from `_ColumnAccumulators`: `width` is the number of values that are summed side by
    side. `terms` is scratch space.
    """
    n_values = values.n_rows * values.n_features
    all_lines = (n_values + width - 1) // width
    for first_line in range(0, all_lines, _TILE_LINES):
        n_lines = min(_TILE_LINES, all_lines - first_line)
        for vector in range(len(firsts)):
            in_line = min(LANES, width - vector * LANES)
            for line in range(n_lines):
                start = (first_line + line) * width + vector * LANES
                lanes = min(in_line, n_values - start)
                if len(weights):
                    weight = weights[first_line + line]
                    _write_weighted_terms(values, weight, start, lanes, terms, line)
                else:
                    _write_terms(values, 1.0, start, lanes, terms, line)
            # A rounding error lies 52 bits below its product, and so below the first limb.
            _add_tile(terms[0], n_lines, firsts[vector], 0)
            if len(weights):
                _add_tile(terms[1], n_lines, firsts[vector], 1)
            if len(seconds):
                _add_tile(terms[2], n_lines, seconds[vector], 0)
                if len(weights) or values.itemsize == 8:
                    _add_tile(terms[3], n_lines, seconds[vector], 1)


def magnitudes(rows: Array) -> Magnitudes:
    """Return each column's largest absolute value, and its smallest one that is not zero."""
    # Without the sign, floats order as their bit patterns do. Subtracting 1 makes zero the largest.
    bits = np.dtype(f"u{rows.itemsize}")
    every_bit = np.iinfo(bits).max
    shape = (_rows_per_line(rows.shape[1]), rows.shape[1])
    largest, below_smallest = np.zeros(shape, bits), np.full(shape, every_bit, bits)
    as_bytes = (found.reshape(-1).view(np.uint8) for found in (largest, below_smallest))
    _extremes(as_rows(rows), *as_bytes)
    smallest = (below_smallest.min(axis=0) + 1).view(rows.dtype).astype(np.float64)
    smallest[smallest == 0] = np.inf
    return Magnitudes(largest.max(axis=0).view(rows.dtype).astype(np.float64), smallest)


@compiled
def _extremes(rows: RawRows, largest: Array, below_smallest: Array) -> None:
    """Find the largest and the smallest nonzero magnitude in each column, as bit patterns.

    It calls `_extremes_as` with the unsigned type that has the size of the rows' dtype. The two
    outputs are given as bytes, and are updated in place. `below_smallest` gets the pattern less 1.
    """
    if rows.itemsize == 1:
        _extremes_as(np.uint8, np.uint8(2**8 - 1), rows.raw, largest, below_smallest)
    elif rows.itemsize == 4:
        _extremes_as(np.uint32, np.uint32(2**31 - 1), rows.raw, largest, below_smallest)
    else:
        _extremes_as(np.uint64, np.uint64(2**63 - 1), rows.raw, largest, below_smallest)


@inner
def _extremes_as(unsigned: Any, mask: Any, data: Array, most: Array, below_least: Array) -> None:
    """Update `most` and `below_least` in place with the extreme bit patterns in `data`.

    All three are bytes, read as the integer type `unsigned`, and `mask` clears the sign bit. `data`
    is treated as a matrix as wide as `most`. `most` gets each column's largest pattern.
    `below_least` gets its smallest pattern less 1, so that zeros wrap around and do not count.
    """
    patterns, largest = data.view(unsigned), most.view(unsigned)
    below_smallest, width = below_least.view(unsigned), len(largest)
    for start in range(0, len(patterns), width):
        line = patterns[start : start + width]
        for j in range(len(line)):
            size = unsigned(line[j] & mask)
            largest[j] = max(largest[j], size)
            below_smallest[j] = min(below_smallest[j], unsigned(size - unsigned(1)))
