"""Compiled versions of `reference.distances`: float64 costs, and the arithmetic in transforms.

Each SIMD lane adds the terms of one centre in the order of the features, and no multiplication is
fused with its addition. So the results have the reference's bits on every CPU. Only `rough_cost`
adds in another order, and its callers allow for that.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir

from kmeans_dask.backends.cpu.compiler import Index, compiled, inlined, inner
from kmeans_dask.backends.cpu.rows import RawRows, RowReader, as_rows, widen
from kmeans_dask.backends.cpu.simd import (
    F64,
    I64,
    LANES,
    TILE_ROWS,
    Double,
    Int,
    Vectors,
    vector_code,
)
from kmeans_dask.backends.reference import distances as reference
from kmeans_dask.backends.reference.arrays import Array, ceil_div, frozen, recycled
from kmeans_dask.backends.reference.distances import GRID, LARGEST_EXPONENT, LN2_HIGH, LN2_LOW, Norm

#: Rows in a float64 tile. A float64 vector takes twice as many registers as a float32 vector.
FLOAT64_TILE_ROWS = max(1, TILE_ROWS // 2)
#: Rows are converted to float64 in blocks of about this many values, which stay in the L1 cache.
_BLOCK_VALUES, _LEAST_BLOCK_ROWS = 2048, 16
#: Even with `MOST_FEATURES`, sums of the same squares in two different orders differ by less than
#: this relative error plus this absolute error.
_ORDER_ERROR, _ORDER_UNDERFLOW = 2.0**-30, reference.SMALLEST_DISTANCE**2
#: What is summed over the features of a row x and a centre c: (x - c)², |x - c| or x c.
SQUARED, ABSOLUTE, PRODUCT = range(3)
TERMS: dict[Norm, int] = {"squared": SQUARED, "absolute": ABSOLUTE}


def _tile_sums(terms: int) -> Any:
    """Return a SIMD function that sums over the features, for a few rows and one panel of centres.

    `terms` says what is summed: (x - c)² for `SQUARED`, |x - c| for `ABSOLUTE` or x c for
    `PRODUCT`.
    """

    @vector_code
    def write(
        v: Vectors, block: Any, first: Int, panel: Any, one: Double, out: Any, slot: Int
    ) -> None:
        """Sum the terms for `FLOAT64_TILE_ROWS` rows of `block`, from `first` on, and one panel.

        The sums go to the same rows of `out`, in the `LANES` columns from `slot` on. `one` must be
        1.0.

        Every second row computes x - c as x + c × -1. That has the same bits, but runs on the CPU's
        multipliers, which are less busy than its adders. `one` is an argument, because the compiler
        would turn a product with a constant back into a subtraction.
        """
        build, d = v.builder, panel.shape[0]
        indices = [build.add(first, I64(r)) for r in range(FLOAT64_TILE_ROWS)]
        totals = [v.variable(v.broadcast(F64(0))) for _ in indices]
        minus_one = v.broadcast(build.fneg(one))
        with v.loop(0, d) as j:
            c = v.load(v.at(panel.data, j, LANES), F64)
            for r, (index, total) in enumerate(zip(indices, totals, strict=True)):
                x = v.broadcast(build.load(v.at(v.at(block.data, index, d), j)))
                gap = v.multiply_add(c, minus_one, x) if r % 2 else build.fsub(x, c)
                if terms == ABSOLUTE:
                    term = v.call(f"llvm.fabs.v{LANES}f64", gap.type, [gap])
                else:
                    term = build.fmul(gap, gap) if terms == SQUARED else build.fmul(x, c)
                build.store(build.fadd(build.load(total), term), total)
        for index, total in zip(indices, totals, strict=True):
            v.store(build.load(total), v.at(v.at(out.data, index, out.shape[1]), slot))

    return write


_squared_tile, _absolute_tile, _product_tile = map(_tile_sums, (SQUARED, ABSOLUTE, PRODUCT))


def as_panels(centres: Array) -> Array:
    """Return centres in the shape (panels, features, LANES). The last centre fills spare slots."""
    slots = np.minimum(np.arange(ceil_div(len(centres), LANES) * LANES), len(centres) - 1)
    return frozen(centres[slots].reshape(-1, LANES, centres.shape[1]).swapaxes(1, 2), np.float64)


def new_block(n_features: int) -> Array:
    """Allocate scratch space for a multiple of 16 rows in float64, about 2,048 values if they fit.

    One spare SIMD vector follows it in memory, because `widen` writes whole vectors.
    """
    n_rows = max(_BLOCK_VALUES // n_features // _LEAST_BLOCK_ROWS, 1) * _LEAST_BLOCK_ROWS
    return np.ndarray((n_rows, n_features), np.float64, np.zeros(n_rows * n_features + LANES))


@compiled
def _all_sums(
    rows: RawRows, panels: Array, terms: int, one: float, block: Array, out: Array
) -> None:
    """Write the distance or dot product of every row and packed centre to `out[row, slot]`.

    `terms` is `SQUARED`, `ABSOLUTE` or `PRODUCT`. `one` must be 1.0, and `block` is scratch space
    from `new_block`. `out` needs `FLOAT64_TILE_ROWS` spare rows.
    """
    for start in range(0, rows.n_rows, len(block)):
        count, here = min(len(block), rows.n_rows - start), out[start:]
        widen(rows, start * rows.n_features, count * rows.n_features, block)
        for p in range(len(panels)):
            for first in range(0, count, FLOAT64_TILE_ROWS):
                if terms == SQUARED:
                    _squared_tile(block, first, panels[p], one, here, p * LANES)
                elif terms == ABSOLUTE:
                    _absolute_tile(block, first, panels[p], one, here, p * LANES)
                else:
                    _product_tile(block, first, panels[p], one, here, p * LANES)


def all_sums(rows: Array, panels: Array, n_centres: int, terms: int) -> Array:
    """Return the rows × centres matrix of distances or dot products, in float64.

    `terms` is `SQUARED` for squared distances, `ABSOLUTE` for Manhattan distances or `PRODUCT` for
    dot products. `panels` holds the `n_centres` centres, as `as_panels` returns them.
    """
    out = np.empty((len(rows) + FLOAT64_TILE_ROWS, len(panels) * LANES))
    _all_sums(as_rows(rows), panels, terms, 1.0, new_block(rows.shape[1]), out)
    return out[: len(rows), :n_centres]


def costs(rows: Array, centres: Array, norm: Norm = "squared") -> Array:
    return all_sums(rows, as_panels(centres), len(centres), TERMS[norm])


#: Pairs of a row and a centre whose costs are added at once. Each sum must wait for its own
#: previous addition, so this many take little longer than one.
PAIRS = 8


def _pair_costs(v: Vectors, rows: Any, centres: Any, pairs: list[Any], is_absolute: Any) -> Any:
    """Emit the vector of the costs of `PAIRS` pairs, each the index of a row and of a centre.

    The terms are transposed, so that each lane adds those of one pair in the order of the features.
    """
    build, d, lanes = v.builder, rows.n_features, 4
    starts = [(build.mul(i, d), v.at(centres.data, build.zext(c, I64), d)) for i, c in pairs]
    reader, whole = RowReader(v, rows, I64(0)), build.and_(d, I64(-lanes))
    totals = [v.variable(v.broadcast(F64(0), lanes)) for _ in range(PAIRS // lanes)]

    def add(element: Any, start: Any, count: Any) -> None:
        terms = []
        for row, centre in starts:
            x, at = reader.load(element, build.add(row, start), count, lanes), v.at(centre, start)
            c = v.load(at, F64, lanes) if count is None else v.load_some(at, F64, count, lanes)
            gap = build.fsub(x, c)
            size = v.call(f"llvm.fabs.v{lanes}f64", gap.type, [gap])
            terms.append(build.select(is_absolute, size, build.fmul(gap, gap)))
        for n, total in enumerate(totals):
            for term in v.transposed(terms[n * lanes : (n + 1) * lanes]):
                build.store(build.fadd(build.load(total), term), total)

    def add_all(element: Any) -> None:
        with v.loop(0, whole, lanes) as start:
            add(element, start, None)
        with build.if_then(build.icmp_signed("<", whole, d)):
            add(element, whole, build.sub(d, whole))

    reader.by_type(add_all)
    return v.joined(list(map(build.load, totals)))


@vector_code
def listed_costs(v: Vectors, rows: Any, index: Int, centres: Any, listed: Any, out: Any) -> None:
    """Write the squared distances from row `index` to the first `PAIRS` listed centres to `out`."""
    pairs = [(index, v.builder.load(v.at(listed.data, n))) for n in range(PAIRS)]
    v.store(_pair_costs(v, rows, centres, pairs, ir.IntType(1)(0)), out.data)


@vector_code
def _own_tile(
    v: Vectors, rows: Any, first: Int, centres: Any, labels: Any, terms: Int, out: Any
) -> None:
    """Write the costs of `PAIRS` rows, from `first` on, at their own centres to `out`."""
    build, pairs = v.builder, []
    last = build.sub(rows.n_rows, I64(1))
    for index in (build.add(first, I64(r)) for r in range(PAIRS)):
        index = build.select(build.icmp_signed("<", index, last), index, last)
        pairs.append((index, build.load(v.at(labels.data, index))))
    is_absolute = build.icmp_signed("==", terms, I64(ABSOLUTE))
    v.store(_pair_costs(v, rows, centres, pairs, is_absolute), v.at(out.data, first))


@compiled
def _own_costs(rows: RawRows, centres: Array, labels: Array, terms: int, out: Array) -> None:
    for first in range(0, rows.n_rows, PAIRS):
        if terms == SQUARED:  # With a constant, the compiler drops the other kind of term.
            _own_tile(rows, first, centres, labels, SQUARED, out)
        else:
            _own_tile(rows, first, centres, labels, ABSOLUTE, out)


def own_costs(rows: Array, centres: Array, labels: Array, norm: Norm = "squared") -> Array:
    out = np.empty(len(rows) + PAIRS)
    centres, labels = frozen(centres, np.float64), frozen(labels, np.int32)
    _own_costs(as_rows(rows), centres, labels, TERMS[norm], out)
    return out[: len(rows)]


@vector_code
def rough_cost(v: Vectors, rows: Any, index: Int, centre: Any) -> Double:
    """Return the squared distance from row `index` to a centre, added in the fastest order.

    It is computed in float64, but its last bits can differ from the reference backend's. The
    relative error is under `_ORDER_ERROR`, apart from an absolute one under `_ORDER_UNDERFLOW`.
    """
    d, total = centre.shape[0], v.variable(v.broadcast(F64(0)))

    def add(lanes: Any, start: Any, count: Any) -> None:
        place = v.at(centre.data, start)
        column = v.load(place, F64) if count is None else v.load_some(place, F64, count)
        gap = v.builder.fsub(lanes, column)
        v.add_product(total, gap, gap)

    RowReader(v, rows, v.builder.mul(index, d)).each_vector(d, add)
    return v.sum_lanes(v.builder.load(total))


@inlined
def precedes(
    rows: RawRows,
    index: int,
    centres: Array,
    a: tuple[float, Index],
    b: tuple[float, Index],
    row: Array,
) -> bool:
    """Return whether row `index` is nearer to centre `a` than to centre `b`, by the exact rule.

    `a` and `b` are each a pair of the centre's `rough_cost` and its index in `centres`. If those
    costs are too close to decide, they are computed again as the reference backend does, and a tie
    goes to the lower index. `row` is scratch space.
    """
    if abs(a[0] - b[0]) > _ORDER_ERROR * b[0] + _ORDER_UNDERFLOW:
        return a[0] < b[0]
    return _precedes_exactly(rows, index, centres, a[1], b[1], row)


@inlined
def is_within(rows: RawRows, index: int, centre: Array, most_cost: float, row: Array) -> bool:
    """Return whether the squared distance from row `index` to `centre` is at most `most_cost`.

    The answer is always the same as the reference backend's. `row` is scratch space for one row.
    """
    cost = rough_cost(rows, index, centre)
    if abs(cost - most_cost) <= _ORDER_ERROR * most_cost + _ORDER_UNDERFLOW:
        widen(rows, index * rows.n_features, rows.n_features, row)
        cost = 0.0
        for j in range(rows.n_features):
            cost += (row[j] - centre[j]) * (row[j] - centre[j])
    return bool(cost <= most_cost)


@inner
def _precedes_exactly(
    rows: RawRows, index: int, centres: Array, a: Index, b: Index, row: Array
) -> bool:
    """Return whether row `index` is nearer to `centres[a]` than to `centres[b]`.

    The squared distances are added in the reference backend's order, and a tie goes to the lower
    index. `row` is scratch space for one row.
    """
    widen(rows, index * rows.n_features, rows.n_features, row)
    cost_a = cost_b = 0.0
    for j in range(rows.n_features):
        gap_a, gap_b = row[j] - centres[a, j], row[j] - centres[b, j]
        cost_a, cost_b = cost_a + gap_a * gap_a, cost_b + gap_b * gap_b
    return cost_a < cost_b or (cost_a == cost_b and bool(a < b))


#: Narrow rows are scaled several at a time, in runs that are long enough to fill vectors.
_RUN_VALUES = 512


def scaled(rows: Array, mean: Array, scale: Array) -> Array:
    out = recycled(rows.shape, np.float64)
    repeats = min(len(rows), ceil_div(_RUN_VALUES, rows.shape[1]))
    if len(rows):
        means, scales = (np.tile(np.asarray(v, np.float64), repeats) for v in (mean, scale))
        _scale(as_rows(rows), means, scales, np.empty(len(means) + LANES), out.reshape(-1))
    return out


@compiled
def _scale(rows: RawRows, means: Array, scales: Array, run: Array, out: Array) -> None:
    """Write (x - mean) / scale for every value of `rows` to the one-dimensional `out`.

    Several rows are scaled at a time, to fill SIMD vectors. So `means` and `scales` hold the
    columns' means and scales, repeated once for each of those rows. `run` is scratch space for that
    many values, plus `LANES`.
    """
    for start in range(0, len(out), len(means)):
        scaled_run = out[start : start + len(means)]
        widen(rows, start, len(scaled_run), run)
        for j in range(len(scaled_run)):
            scaled_run[j] = (run[j] - means[j]) / scales[j]


def products(rows: Array, others: Array) -> Array:
    return all_sums(rows, as_panels(others), len(others), PRODUCT)


@inner
def _decay(x: float) -> float:
    """Return exp(-x), with the same operations as `reference.decay`."""
    x = x if x < LARGEST_EXPONENT else LARGEST_EXPONENT
    halvings = np.floor(x * (1 / math.log(2)) + 0.5)
    rest, total = (halvings * LN2_HIGH - x) + halvings * LN2_LOW, 0.0
    for coefficient in reference.TAYLOR:
        total = total * rest + coefficient
    power_of_two = np.int64((1023 - np.int64(halvings)) << 52).view(np.float64)
    return total * power_of_two


def decay(values: Array) -> Array:
    out = np.empty(values.shape)
    _decay_all(frozen(values, np.float64).reshape(-1), out.reshape(-1))
    return out


@compiled
def _decay_all(values: Array, out: Array) -> None:
    for i in range(len(values)):
        out[i] = _decay(values[i])


def signed_log(values: Array) -> Array:
    out = np.empty(values.shape)
    _log_all(frozen(values, np.float64).reshape(-1), out.reshape(-1))
    return out


@compiled
def _log_all(values: Array, out: Array) -> None:
    """Write sign(x) × log(1 + |x|), with the same operations as `reference.signed_log`."""
    for i in range(len(values)):
        size = abs(values[i])
        whole = 1 + size
        exponent = (np.float64(whole * math.sqrt(0.5)).view(np.int64) >> 52) - 1022
        fraction = whole * np.int64((1023 - exponent) << 52).view(np.float64)
        s, total = (fraction - 1) / (fraction + 1), 0.0
        for coefficient in reference.ATANH:
            total = total * (s * s) + coefficient
        rest = 2 * s * total + (exponent * LN2_LOW + (size - (whole - 1)) / whole)
        out[i] = math.copysign(exponent * LN2_HIGH + rest, values[i])


def landmark_weights(costs: Array, bandwidth: float) -> Array:
    weights = np.empty(costs.shape)
    _landmark_weights(frozen(costs), bandwidth, weights)
    return weights


@compiled
def _landmark_weights(costs: Array, bandwidth: float, out: Array) -> None:
    for i in range(len(costs)):
        total = 0.0
        for j in range(costs.shape[1]):
            total += costs[i, j]
        rate = costs.shape[1] / max(bandwidth * total, reference.LEAST_BANDWIDTH)
        for j in range(costs.shape[1]):
            out[i, j] = (costs[i, j] - costs[i, 0]) * rate
    flat = out.reshape(-1)  # Rows are short, so only a loop over all values fills SIMD vectors.
    for place in range(len(flat)):
        flat[place] = _decay(flat[place])
    for i in range(len(out)):
        total = 0.0
        for j in range(out.shape[1]):
            total += out[i, j]
        for j in range(out.shape[1]):
            out[i, j] *= 1 / total


def blend(indices: Array, weights: Array, vectors: Array) -> Array:
    out = np.zeros((len(indices), vectors.shape[1]))
    _blend(frozen(indices, np.int32), frozen(weights), frozen(vectors), out)
    return out


@compiled
def _blend(indices: Array, weights: Array, vectors: Array, out: Array) -> None:
    for i in range(len(out)):
        square = 0.0
        for j in range(out.shape[1]):
            total = 0.0
            for n in range(indices.shape[1]):
                total += weights[i, n] * vectors[np.uint32(indices[i, n]), j]
            out[i, j], square = total, square + total * total
        for j in range(out.shape[1] if square else 0):
            out[i, j] = np.rint(out[i, j] / math.sqrt(square) * (1 / GRID)) * GRID
