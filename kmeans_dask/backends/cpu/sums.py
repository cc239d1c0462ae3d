"""Compiled versions of `reference.sums`: exact totals, cluster sums, moments and histograms.

Each function returns the same values as the reference function or `Backend` method with its name.
"""

import math
from typing import Annotated, Any

import numpy as np
from numba import types

from kmeans_dask.backends.cpu.compiler import compiled, inner
from kmeans_dask.backends.cpu.rows import RawRows, aligned, as_rows, each_dtype, value_at, widen
from kmeans_dask.backends.cpu.simd import F64, I64, LANES, Double, Int, Vectors, vector_code
from kmeans_dask.backends.reference import sums as reference
from kmeans_dask.backends.reference.arrays import UNWEIGHTED, Array, ceil_div, frozen
from kmeans_dask.backends.reference.distances import SMALLEST_EXACT_PRODUCT
from kmeans_dask.backends.reference.sums import LIMB_BITS, ClusterSums, ExactSum, Histogram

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


@compiled
def _places(patterns: Array) -> tuple[int, int]:
    """Return the positions of the lowest and highest limb that hold a nonzero term's last bit.

    `patterns` holds the bits of the float64 terms. The limb at position p counts units of 2 ** (p ×
    `LIMB_BITS`). If every term is zero, both positions are 0.
    """
    least, most = _NOT_FINITE, 1
    for i in range(len(patterns)):
        exponent = max((patterns[i] >> _FRACTION_BITS) & _NOT_FINITE, 1)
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
        exponent = (pattern >> _FRACTION_BITS) & _NOT_FINITE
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


def move_rows(sums: ClusterSums, rows: Array, weights: Array, old: Array, new: Array) -> None:
    _move_all(sums, as_rows(rows), frozen(weights), frozen(old, np.int32), frozen(new, np.int32))


def means(sums: ClusterSums, fallback: Array) -> Array:
    found = np.empty(fallback.shape)
    limbs = np.require(sums.limbs, requirements="W")  # A read-only array would compile again.
    _divide(limbs, sums.weights(), frozen(fallback, np.float64), found)
    return found


@vector_code
def move_row(v: Vectors, sums: Any, rows: Any, i: Int, weight: Double, old: Int, new: Int) -> None:
    """Add row `i` × `weight` to the exact sum of cluster `new` in place, and count it there.

    It is also taken from the sum and the count of cluster `old`, unless that is negative.
    """
    (sums.counts.data + new).value += 1
    with v.if_then(old >= 0):
        (sums.counts.data + old).value -= 1
    d, (n_limbs, width) = rows.n_features, sums.splitters.shape
    losses, gains = (sums.limbs.data + c * n_limbs * width for c in (old, new))

    def move(values: Any, start: Any) -> None:
        lanes, rest = values.type.count, v.variable(values * weight)
        with v.loop(0, n_limbs) as limb:
            offset = start + limb * width
            splitters = v.load(sums.splitters.data + offset, lanes)
            part = (rest.value + splitters) - splitters
            rest.value -= part
            v.store(v.load(gains + offset, lanes) + part, gains + offset)
            with v.if_then(old >= 0):
                v.store(v.load(losses + offset, lanes) - part, losses + offset)

    for data in each_dtype(v, rows, i * d):
        for start, lanes in v.cover(d):
            move(v.as_doubles(v.load(data + start, lanes)), start)
    move(v.broadcast(F64(1), 1), d)  # The last column sums the weights.


@compiled
def _move_all(sums: ClusterSums, rows: RawRows, weights: Array, old: Array, new: Array) -> None:
    for i in range(rows.n_rows):
        if old[i] != new[i]:
            move_row(sums, rows, i, weights[i] if len(weights) else 1.0, old[i], new[i])


@compiled
def _divide(limbs: Array, weights: Array, fallback: Array, means: Array) -> None:
    """Write each cluster's mean to `means`, or its row of `fallback` if it has no weight.

    `limbs` holds the clusters' exact sums, as in `ClusterSums`, and `weights` their total weights.
    """
    for c in range(len(limbs)):
        _divide_row(limbs[c], weights[c], fallback[c], means[c])


@vector_code
def _divide_row(v: Vectors, limbs: Any, weight: Double, fallback: Any, out: Any) -> None:
    """Write one cluster's mean to `out`: the sum of its `limbs`, divided by its total `weight`.

    The rounding errors of the sum and of the division are both compensated. A cluster with no
    weight gets `fallback`.
    """
    for start, lanes in v.cover(out.shape[0]):
        total, error = (v.variable(v.broadcast(F64(0), lanes)) for _ in range(2))
        with v.loop(0, limbs.shape[0]) as limb:
            before, part = total.value, v.load(limbs.data + limb * limbs.shape[1] + start, lanes)
            total.value += part
            added = total.value - before
            error.value += (before - (total.value - added)) + (part - added)
        mean = total.value / weight
        remainder = v.math("fma", v.fneg(mean), weight, total.value) + error.value
        kept = v.load(fallback.data + start, lanes)
        v.store(v.select(weight > 0, mean + remainder / weight, kept), out.data + start)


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
        totals[:] = 0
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
    _count(histogram, as_rows(rows), weights, labels, frozen(bounds), by_rank)


@inner
def _rank(value: float) -> int:
    """Return half of a value's position among all floats, so that differences fit in int64."""
    bits = np.float64(abs(value)).view(np.int64) >> 1
    return int(bits if value > 0 else -bits)


@compiled
def _count(
    out: Histogram, rows: RawRows, weights: Array, labels: Array, bounds: Array, by_rank: bool
) -> None:
    bins, d = out.bin_weights.shape[2], rows.n_features
    for i in range(rows.n_rows):
        c, weight = labels[i], weights[i] if len(weights) else 1
        for j in range(d if weight else 0):
            value, low, high = value_at(rows, i * d + j), bounds[c, j, 0], bounds[c, j, 1]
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


def describe(rows: Array, weights: Array) -> tuple[reference.Moments, reference.Magnitudes]:
    """Return each column's exact weighted moments, and the range of its magnitudes."""
    rows, weights = frozen(rows), frozen(weights, np.float64)
    sizes = magnitudes(rows)
    top, finest = _exponents(sizes)
    weight_top, weight_finest = _exponents(magnitudes(weights[:, None])) if len(weights) else (0, 0)
    if not len(rows) or (2 * top + weight_top).max() > _LARGEST_EXPONENT:
        return reference.Moments.of(rows, weights), sizes
    ranges = [(power * top + weight_top, power * finest + weight_finest) for power in (1, 2)]
    weight = total(weights if len(weights) else np.array([len(rows)], float))
    return reference.Moments(weight, *_power_sums(rows, weights, ranges)), sizes


def total(terms: Array) -> ExactSum:
    """Return the exact sum of a one-dimensional array."""
    column = frozen(terms, np.float64)[:, None]
    sizes = magnitudes(column) if len(terms) >= _LEAST_WIDTH * _TILE_LINES else None
    if sizes and sizes.largest[0] < 2.0**_LARGEST_EXPONENT:
        return _power_sums(column, UNWEIGHTED, [_exponents(sizes)])[0].first()
    return totals_by_label(terms, np.zeros(len(terms), np.int32), 1).first()


def _exponents(sizes: reference.Magnitudes) -> tuple[Array, Array]:
    """Return two arrays of exponents, `top` and `finest`, with one entry for each column.

    A column's values are below 2**top in magnitude, and are multiples of 2**finest.
    """
    finest = np.frexp(np.minimum(sizes.smallest, sizes.largest))[1] - 53
    return np.frexp(sizes.largest)[1], finest


def _rows_per_line(n_features: int) -> int:
    """Return how many consecutive rows to process as one flat array, to fill whole SIMD vectors.

    It is 1 for rows with at least `_LEAST_WIDTH` features.
    """
    whole_vectors = LANES // math.gcd(n_features, LANES) if n_features < _LEAST_WIDTH else 1
    return whole_vectors * ceil_div(_LEAST_WIDTH, whole_vectors * n_features)


def _power_sums(rows: Array, weights: Array, ranges: list[tuple[Array, Array]]) -> list[ExactSum]:
    """Return each column's exact sum of w x and, if there are two `ranges`, also that of w x².

    A range is a pair of exponents (top, finest) for each column: the terms must be below 2**top and
    multiples of 2**finest. Narrow, unweighted rows are summed several at a time, as `width` values
    side by side. There is one float64 accumulator for each of those positions and each limb.

    Each accumulator starts at a splitter, as in `plan_splitters`. Adding a term to it keeps the
    term's leading bits, and leaves the rest for the next limb. A batch of terms is done as soon as
    no bits are left, which for most data is after one or two limbs.
    """
    d = rows.shape[1]
    width = d * (1 if len(weights) else _rows_per_line(d))
    columns = np.arange(ceil_div(width, LANES) * LANES).reshape(-1, 1, LANES) % d
    # An accumulator takes up to two terms per line, and may move by at most 2⁵¹ units.
    limb_bits = 49 - ceil_div(rows.size, width).bit_length()

    def splitters(top: Array, finest: Array) -> Array:
        term_bits = int((top - np.maximum(finest, _FINEST_EXPONENT)).max())
        limbs = np.arange(1, max(1, ceil_div(term_bits, limb_bits)) + 2)
        with np.errstate(under="ignore"):
            return np.ldexp(1.5, 52 + top[columns] - limb_bits * limbs[:, None])

    starts = [splitters(*exponents) for exponents in ranges]  # (vectors in a line, limbs, LANES)
    sums, terms = [start.copy() for start in starts], aligned((4, _TILE_LINES, LANES), np.float64)
    seconds = sums[1] if len(sums) > 1 else np.empty((0, 0, LANES))
    _add_powers(as_rows(rows), weights, width, terms, sums[0], seconds)
    parts = map(np.subtract, sums, starts)
    return [totals_by_label(p.ravel(), columns.repeat(p.shape[1], 1).ravel(), d) for p in parts]


@vector_code
def _write_terms(
    v: Vectors, rows: Any, weights: Any, row: Int, start: Int, count: Int, terms: Any, line: Int
) -> None:
    """Write w x, its rounding error, w x² and its rounding error to `terms[:, line]`.

    x is the `count` values of `rows` from flat position `start` on, and the other lanes get zeros.
    w is `weights[row]`, or 1 if `weights` is empty. An error that is always zero is not written.
    """

    def error_of(product: Any, a: Any, b: Any) -> Any:
        is_exact = v.math("fabs", product) >= SMALLEST_EXACT_PRODUCT
        return v.select(is_exact, v.math("fma", a, b, v.fneg(product)), v.broadcast(F64(0)))

    for is_weighted in v.cases(v.smaller(weights.shape[0], 1), (1, 0)):
        for data in each_dtype(v, rows, start):
            x = v.as_doubles(v.load(data, count=count))
            first = x * weights.data[row] if is_weighted else x
            found = {0: first, 2: first * x}  # By position in `terms`. An error follows its term.
            if is_weighted:
                found[1] = error_of(first, x, weights.data[row])
                found[3] = error_of(found[2], first, x) + found[1] * x
            elif data.type.pointee == F64:  # The square of a narrower type does not round.
                found[3] = error_of(found[2], x, x)
            for term, vector in found.items():
                v.store(vector, terms.data + (line + term * _TILE_LINES) * LANES)


@vector_code
def _take_limb(v: Vectors, terms: Any, n_lines: Int, limb: Any) -> Annotated[Any, types.boolean]:
    """Add the leading bits of the first `n_lines` SIMD vectors of `terms` to the vector `limb`.

    Each term is replaced in place by the part that was not added. Return whether any such part is
    not zero.
    """
    running, left = v.variable(v.load(limb.data)), v.variable(v.broadcast(I64(0)))
    with v.loop(0, n_lines) as i:
        term, before = v.load(terms.data + i * LANES), running.value
        running.value += term
        rest = term - (running.value - before)
        v.store(rest, terms.data + i * LANES)
        left.value = v.or_(left.value, rest.cast("bitcast", I64))
    v.store(running.value, limb.data)
    any_bits = v.call(f"vector.reduce.or.v{LANES}i64", I64, left.value)
    return (any_bits & 2**63 - 1) > 0  # Ignore the sign bit.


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
    `width` come from `_power_sums`: `width` is the number of values that are summed side by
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
                _write_terms(values, weights, first_line + line, start, lanes, terms, line)
            # A rounding error lies 52 bits below its product, and so below the first limb.
            _add_tile(terms[0], n_lines, firsts[vector], 0)
            if len(weights):
                _add_tile(terms[1], n_lines, firsts[vector], 1)
            if len(seconds):
                _add_tile(terms[2], n_lines, seconds[vector], 0)
                if len(weights) or values.itemsize == 8:
                    _add_tile(terms[3], n_lines, seconds[vector], 1)


def magnitudes(rows: Array) -> reference.Magnitudes:
    """Return each column's largest absolute value, and its smallest one that is not zero."""
    # Without the sign, floats order as their bit patterns do. Subtracting 1 makes zero the largest.
    bits = np.dtype(f"u{rows.itemsize}")
    shape = (_rows_per_line(rows.shape[1]), rows.shape[1])
    largest, below_smallest = np.zeros(shape, bits), np.full(shape, np.iinfo(bits).max, bits)
    as_bytes = (found.reshape(-1).view(np.uint8) for found in (largest, below_smallest))
    _extremes(as_rows(rows), *as_bytes)
    smallest = (below_smallest.min(axis=0) + 1).view(rows.dtype).astype(np.float64)
    smallest[smallest == 0] = np.inf
    return reference.Magnitudes(largest.max(axis=0).view(rows.dtype).astype(np.float64), smallest)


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
