"""Exact sums by label: each term's bits are added straight into the limbs that they fall in.

`exact.cluster_sums`, compiled. Searches move a row as soon as they change its label.

Sums over a sample, added in the order of its rows.

Exact sums down the columns of a chunk, a vector of columns at a time.

An accumulator starts at a splitter M, as in `exact.cluster_sums`. Adding a term to it keeps the
term's leading bits, and leaves the rest for the next, finer accumulator. Terms are worked on in
tiles, and a tile is done as soon as nothing is left of it: after one or two limbs, for most data.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.backends.cpu.compiler import Index, compiled, inlined, inner
from kmeans_dask.backends.cpu.rows import WIDE, RowReader, Rows, aligned, as_rows, widen
from kmeans_dask.backends.cpu.simd import F64, I64, LANES, Vectors
from kmeans_dask.backends.reference.arrays import UNWEIGHTED, Array, ceil_div, frozen
from kmeans_dask.backends.reference.distances import SMALLEST_EXACT_PRODUCT
from kmeans_dask.backends.reference.sums import (
    LIMB_BITS,
    ClusterSums,
    ExactSum,
    Magnitudes,
    Moments,
)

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


#: For a search that wants labels alone.
NO_SUMS = ClusterSums.zeros(0, np.empty((0, 0)))


def move_rows(
    sums: ClusterSums, rows: Array, weights: Array, sources: Array, targets: Array
) -> None:
    sources, targets = frozen(sources, np.int32), frozen(targets, np.int32)
    _move_all(sums, as_rows(rows), frozen(weights), sources, targets)


def means(sums: ClusterSums, fallback: Array) -> Array:
    found = np.empty(fallback.shape)
    divide(
        np.require(sums.limbs, requirements="W"),
        sums.weights(),
        frozen(fallback, np.float64),
        found,
    )
    return found


@intrinsic
def _move(_: Any, sums: Any, rows: Any, index: Any, weight: Any, source: Any, target: Any) -> Any:
    """A vector of the row at a time, through all the limbs. The weight follows as a value."""

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(context, build)
        fields, d = v.fields(sums, arguments[0]), v.fields(rows, arguments[1])["n_features"][1]
        n_limbs, width = (v.length(*fields["splitters"], axis) for axis in (0, 1))
        losses, gains = (v.at(v.data(*fields["limbs"]), c, n_limbs, width) for c in arguments[4:])
        is_leaving = build.icmp_signed(">=", arguments[4], I64(0))
        reader = RowReader(v, rows, arguments[1], build.mul(arguments[2], d))

        def move(values: Any, start: Any) -> None:
            lanes = values.type.count
            rest = v.variable(build.fmul(values, v.spread(arguments[3], lanes)))
            with cgutils.for_range(build, n_limbs) as loop:
                offset = build.add(start, build.mul(loop.index, width))
                gain, loss = v.at(gains, offset), v.at(losses, offset)
                splitters = v.load(v.at(v.data(*fields["splitters"]), offset), F64, lanes)
                part = build.fsub(build.fadd(build.load(rest), splitters), splitters)
                build.store(build.fsub(build.load(rest), part), rest)
                v.store(build.fadd(v.load(gain, F64, lanes), part), gain)
                with build.if_then(is_leaving):
                    v.store(build.fsub(v.load(loss, F64, lanes), part), loss)

        def move_values(element: Any) -> None:
            v.cover(d, lambda start, lanes: move(reader.load(element, start, lanes=lanes), start))

        reader.by_type(move_values)
        move(v.constant(F64, [1.0]), d)

    whole_number = types.int64
    return types.void(sums, rows, whole_number, types.float64, whole_number, whole_number), generate


@inlined
def move_row(
    sums: ClusterSums, rows: Rows, index: int, weight: float, source: int, target: Index
) -> None:
    """Add a row to cluster `target`, and take it from `source` unless that is negative."""
    sums.counts[target] += 1
    if source >= 0:
        sums.counts[source] -= 1
    _move(sums, rows, index, weight, source, target)


@compiled
def _move_all(
    sums: ClusterSums, rows: Rows, weights: Array, sources: Array, targets: Array
) -> None:
    for i in range(rows.n_rows):
        if sources[i] != targets[i]:
            move_row(sums, rows, i, weights[i] if len(weights) else 1.0, sources[i], targets[i])


@compiled
def divide(limbs: Array, weights: Array, fallback: Array, means: Array) -> None:
    for c in range(len(limbs)):
        weight, mean, own = weights[c], means[c], limbs[c]
        if not weight > 0:
            for j in range(len(mean)):
                mean[j] = fallback[c, j]
            continue
        _divide_row(own, weight, mean)


@intrinsic
def _divide_row(_: Any, limbs: Any, weight: Any, out: Any) -> Any:
    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(context, build)
        parts, means = v.data(limbs, arguments[0]), v.data(out, arguments[2])
        n_limbs, width = (v.length(limbs, arguments[0], axis) for axis in (0, 1))

        def divide_lanes(start: Any, lanes: int) -> None:
            weights, zeros = v.spread(arguments[1], lanes), v.spread(F64(0), lanes)
            total, error = v.variable(zeros), v.variable(zeros)
            with cgutils.for_range(build, n_limbs) as loop:
                part = v.load(v.at(v.at(parts, loop.index, width), start), F64, lanes)
                before = build.load(total)
                after = build.fadd(before, part)
                added = build.fsub(after, before)
                lost = build.fsub(before, build.fsub(after, added)), build.fsub(part, added)
                build.store(build.fadd(build.load(error), build.fadd(*lost)), error)
                build.store(after, total)
            mean = build.fdiv(build.load(total), weights)
            terms = [build.fneg(mean), weights, build.load(total)]
            left = build.fadd(v.call(f"llvm.fma.v{lanes}f64", mean.type, terms), build.load(error))
            v.store(build.fadd(mean, build.fdiv(left, weights)), v.at(means, start))

        v.cover(v.length(out, arguments[2], 0), divide_lanes)

    return types.void(limbs, types.float64, out), generate


def sample_sums(rows: Array, weights: Array, labels: Array, n_labels: int) -> Array:
    out = np.zeros((n_labels, rows.shape[1]))
    weights, row = frozen(weights, np.float64), np.empty(rows.shape[1] + LANES)
    _sample_sums(as_rows(rows), weights, frozen(labels, np.int32), row, out)
    return out


@compiled
def _sample_sums(rows: Rows, weights: Array, labels: Array, row: Array, out: Array) -> None:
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


#: Narrow rows are laid side by side in lines of at least this many values, to fill vectors.
_LEAST_WIDTH = 128
#: Lines in a tile. Its four arrays of terms then take half of a 32 kB L1 cache.
_TILE_LINES = 32
#: A splitter lies up to 2⁵³ times above the terms, so larger ones are left to the definition.
_LARGEST_EXPONENT = 960
#: Every float64 is a multiple of 2 ** this.
_FINEST_EXPONENT = -1074


def describe(rows: Array, weights: Array) -> tuple[Moments, Magnitudes]:
    rows, weights = frozen(rows), frozen(weights, np.float64)
    sizes = magnitudes(rows)
    top, finest = _exponents(sizes)
    weight_top, weight_finest = _exponents(magnitudes(weights[:, None])) if len(weights) else (0, 0)
    if not len(rows) or (2 * top + weight_top).max() > _LARGEST_EXPONENT:
        return Moments.of(rows, weights), sizes
    firsts = _Accumulators(rows, weights, top + weight_top, finest + weight_finest)
    seconds = _Accumulators(rows, weights, 2 * top + weight_top, 2 * finest + weight_finest)
    terms = aligned((4, _TILE_LINES, LANES), np.float64)
    _add_powers(as_rows(rows), weights, firsts.width, terms, firsts.limbs, seconds.limbs)
    weight = total(weights) if len(weights) else _one_sum(np.array([len(rows)], float))
    return Moments(weight, firsts.totals(), seconds.totals()), sizes


def total(terms: Array) -> ExactSum:
    column = frozen(terms, np.float64)[:, None]
    if len(terms) < _LEAST_WIDTH * _TILE_LINES:
        return _one_sum(terms)
    sizes = magnitudes(column)
    if not sizes.largest[0] < 2.0**_LARGEST_EXPONENT:
        return _one_sum(terms)
    firsts = _Accumulators(column, UNWEIGHTED, *_exponents(sizes))
    scratch = aligned((4, _TILE_LINES, LANES), np.float64)
    no_seconds = np.empty((0, 0, LANES))
    _add_powers(as_rows(column), UNWEIGHTED, firsts.width, scratch, firsts.limbs, no_seconds)
    return _one_sum(firsts.parts().ravel())


def _one_sum(terms: Array) -> ExactSum:
    sums = totals_by_label(terms, np.zeros(len(terms), np.int32), 1)
    return ExactSum(sums.limbs[:, 0], sums.lowest, sums.infinite[0])


def _exponents(sizes: Magnitudes) -> tuple[Array, Array]:
    """Per column, every value is below 2**top and a multiple of 2**finest."""
    top = np.frexp(sizes.largest)[1]
    finest = np.frexp(np.minimum(sizes.smallest, sizes.largest))[1] - 53
    return top, finest


def _rows_per_line(n_features: int) -> int:
    if n_features >= _LEAST_WIDTH:
        return 1
    whole_vectors = LANES // math.gcd(n_features, LANES)
    return whole_vectors * ceil_div(_LEAST_WIDTH, whole_vectors * n_features)


class _Accumulators:
    """One for each limb and each place in a line, for terms between 2**finest and 2**top."""

    def __init__(self, rows: Array, weights: Array, top: Array, finest: Array) -> None:
        self._n_features = rows.shape[1]
        self.width = self._n_features * (1 if len(weights) else _rows_per_line(self._n_features))
        # Each takes up to two terms from a line, and must stay within 2⁵¹ units of its splitter.
        limb_bits = 49 - ceil_div(rows.size, self.width).bit_length()
        term_bits = int((top - np.maximum(finest, _FINEST_EXPONENT)).max())
        limbs = np.arange(1, max(1, ceil_div(term_bits, limb_bits)) + 2)
        columns = np.arange(ceil_div(self.width, LANES) * LANES) % self._n_features
        self._columns = columns.reshape(-1, 1, LANES)
        with np.errstate(under="ignore"):
            self._splitters = np.ldexp(1.5, 52 + top[self._columns] - limb_bits * limbs[:, None])
        self.limbs = self._splitters.copy()  #: (vectors in a line, limbs, LANES)

    def parts(self) -> Array:
        return self.limbs - self._splitters

    def totals(self) -> ExactSum:
        columns = np.broadcast_to(self._columns, self.limbs.shape)
        return totals_by_label(self.parts().ravel(), columns.ravel(), self._n_features)


def _term_writer(weighted: bool) -> Any:
    @intrinsic
    def write(
        _: Any, values: Any, weight: Any, start: Any, lanes: Any, terms: Any, line: Any
    ) -> Any:
        """Write the terms of `Moments.of` for `lanes` values, and zeros for the other lanes."""

        def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
            v = Vectors(context, build)
            reader = RowReader(v, values, arguments[0], arguments[2])

            def store(term: int, vector: Any) -> None:
                place = build.add(arguments[5], I64(term * _TILE_LINES))
                v.store(vector, v.at(v.data(terms, arguments[4]), place, LANES))

            def error_of(product: Any, a: Any, b: Any) -> Any:
                error = v.call(f"llvm.fma.v{LANES}f64", WIDE, [a, b, build.fneg(product)])
                size = v.call(f"llvm.fabs.v{LANES}f64", WIDE, [product])
                exact = build.fcmp_ordered(">=", size, v.spread(F64(SMALLEST_EXACT_PRODUCT)))
                return build.select(exact, error, ir.Constant(WIDE, None))

            def write_terms(element: Any) -> None:
                x, w = reader.load(element, I64(0), arguments[3]), v.spread(arguments[1])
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

        index = types.int64
        return types.void(values, types.float64, index, index, terms, index), generate

    return write


_write_terms = _term_writer(weighted=False)
_write_weighted_terms = _term_writer(weighted=True)


@intrinsic
def _take_limb(_: Any, terms: Any, n_lines: Any, accumulator: Any) -> Any:
    """Move the terms' leading bits into the accumulator. Returns whether any bits are left."""

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        v, bits = Vectors(context, build), ir.VectorType(I64, LANES)
        lines, stored = v.data(terms, arguments[0]), v.data(accumulator, arguments[2])
        running = v.variable(v.load(stored, F64))
        left = v.variable(ir.Constant(bits, None))
        with cgutils.for_range(build, arguments[1]) as loop:
            line = v.at(lines, loop.index, LANES)
            term, before = v.load(line, F64), build.load(running)
            after = build.fadd(before, term)
            rest = build.fsub(term, build.fsub(after, before))
            v.store(rest, line)
            build.store(after, running)
            build.store(build.or_(build.load(left), build.bitcast(rest, bits)), left)
        v.store(build.load(running), stored)
        any_bits = v.call(f"llvm.vector.reduce.or.v{LANES}i64", I64, [build.load(left)])
        return build.icmp_unsigned("!=", build.shl(any_bits, I64(1)), I64(0))  # Without the sign.

    return types.boolean(terms, types.int64, accumulator), generate


@inner
def _add_tile(terms: Array, n_lines: int, limbs: Array, first_limb: int) -> None:
    for limb in range(first_limb, len(limbs)):
        if not _take_limb(terms, n_lines, limbs[limb]):
            return


@compiled
def _add_powers(
    values: Rows, weights: Array, width: int, terms: Array, firsts: Array, seconds: Array
) -> None:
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
    # Without the sign, floats order as their bit patterns do. Less 1, a zero comes last.
    bits = np.dtype(f"u{rows.itemsize}")
    every_bit = np.iinfo(bits).max
    shape = (_rows_per_line(rows.shape[1]), rows.shape[1])
    largest, below_smallest = np.zeros(shape, bits), np.full(shape, every_bit, bits)
    _extremes(
        as_rows(rows), *(found.reshape(-1).view(np.uint8) for found in (largest, below_smallest))
    )
    smallest = (below_smallest.min(axis=0) + 1).view(rows.dtype).astype(np.float64)
    smallest[smallest == 0] = np.inf
    return Magnitudes(largest.max(axis=0).view(rows.dtype).astype(np.float64), smallest)


@compiled
def _extremes(rows: Rows, largest: Array, below_smallest: Array) -> None:
    if rows.itemsize == 1:
        _extremes_as(np.uint8, np.uint8(2**8 - 1), rows.data, largest, below_smallest)
    elif rows.itemsize == 4:
        _extremes_as(np.uint32, np.uint32(2**31 - 1), rows.data, largest, below_smallest)
    else:
        _extremes_as(np.uint64, np.uint64(2**63 - 1), rows.data, largest, below_smallest)


@inner
def _extremes_as(unsigned: Any, mask: Any, data: Array, most: Array, below_least: Array) -> None:
    patterns, largest = data.view(unsigned), most.view(unsigned)
    below_smallest, width = below_least.view(unsigned), len(largest)
    for start in range(0, len(patterns), width):
        line = patterns[start : start + width]
        for j in range(len(line)):
            size = unsigned(line[j] & mask)
            largest[j] = max(largest[j], size)
            below_smallest[j] = min(below_smallest[j], unsigned(size - unsigned(1)))
