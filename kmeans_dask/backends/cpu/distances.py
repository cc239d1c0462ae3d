"""The definition's float64 distances, compiled.

Each lane adds one centre's terms in feature order, and no rounding is fused away, so the bits equal
those of `exact.distances` on every CPU.

`exact.functions`, compiled.

`exact.codes`, compiled.

The search for absolute distances, and `exact.histograms`, compiled.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.backends.cpu.compiler import Index, compiled, inlined, inner
from kmeans_dask.backends.cpu.rows import WIDE, RowReader, Rows, as_rows, widen
from kmeans_dask.backends.cpu.simd import F64, I64, LANES, TILE_ROWS, Vectors
from kmeans_dask.backends.interface import CentreIndex
from kmeans_dask.backends.reference.arrays import Array, ceil_div, frozen, recycled
from kmeans_dask.backends.reference.distances import (
    ATANH,
    GRID,
    LARGEST_EXPONENT,
    LEAST_BANDWIDTH,
    LN2_HIGH,
    LN2_LOW,
    SMALLEST_DISTANCE,
    TAYLOR,
    Norm,
)
from kmeans_dask.backends.reference.sums import Histogram

#: Rows that meet a panel in registers. A vector of float64 takes twice as many as one of float32.
ABREAST = max(1, TILE_ROWS // 2)
#: Rows are widened in blocks of about so many values, which stay in the cache while panels pass.
_BLOCK_VALUES, _LEAST_BLOCK_ROWS = 2048, 16
#: Sums of the same squares in any two orders differ by less than this share, with the most
#: features, and by less than this for underflow.
_ORDER_SHARE, _ORDER_FLOOR = 2.0**-30, SMALLEST_DISTANCE**2


def _square(v: Vectors, gap: Any) -> Any:
    return v.builder.fmul(gap, gap)


def _absolute(v: Vectors, gap: Any) -> Any:
    return v.call(f"llvm.fabs.v{LANES}f64", gap.type, [gap])


def _tile_sums(term_of_gap: Callable[[Vectors, Any], Any] | None) -> Any:
    @intrinsic
    def tile_sums(_: Any, block: Any, first: Any, panel: Any, one: Any, out: Any, lane: Any) -> Any:
        """Sum the terms of `ABREAST` rows from `first` on, and a panel of shape (d, LANES)."""

        def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
            v = Vectors(context, build)
            values, centres, result = (v.data(signature.args[i], arguments[i]) for i in (0, 2, 4))
            d, width = v.length(panel, arguments[2], 0), v.length(out, arguments[4], 1)
            indices = [build.add(arguments[1], I64(r)) for r in range(ABREAST)]
            totals = [v.variable(ir.Constant(WIDE, None)) for _ in indices]
            minus_one = v.spread(build.fneg(arguments[3]))
            with cgutils.for_range(build, d) as loop:
                column = v.load(v.at(centres, loop.index, LANES), F64)
                for r, (index, total) in enumerate(zip(indices, totals, strict=True)):
                    value = v.spread(build.load(v.at(v.at(values, index, d), loop.index)))
                    if term_of_gap is None:
                        term = build.fmul(value, column)
                    elif r % 2:  # The same bits from the CPU's multipliers, which have less to do.
                        term = term_of_gap(v, v.multiply_add(column, minus_one, value))
                    else:
                        term = term_of_gap(v, build.fsub(value, column))
                    build.store(build.fadd(build.load(total), term), total)
            for index, total in zip(indices, totals, strict=True):
                v.store(build.load(total), v.at(v.at(result, index, width), arguments[5]))

        return types.void(block, types.int64, panel, types.float64, out, types.int64), generate

    return tile_sums


squared_tile, _absolute_tile, _product_tile = map(_tile_sums, (_square, _absolute, None))
SQUARED, ABSOLUTE, PRODUCT = range(3)
TERMS: dict[Norm, int] = {"squared": SQUARED, "absolute": ABSOLUTE}


def as_panels(centres: Array) -> Array:
    """Centres as (panels, features, LANES). The last panel repeats the last centre."""
    slots = np.minimum(np.arange(ceil_div(len(centres), LANES) * LANES), len(centres) - 1)
    return frozen(centres[slots].reshape(-1, LANES, centres.shape[1]).swapaxes(1, 2), np.float64)


def new_block(n_features: int) -> Array:
    """Scratch space for `widen`, with a whole number of tiles of rows."""
    n_rows = max(_BLOCK_VALUES // n_features // _LEAST_BLOCK_ROWS, 1) * _LEAST_BLOCK_ROWS
    return np.ndarray((n_rows, n_features), np.float64, np.zeros(n_rows * n_features + LANES))


@compiled
def _all_sums(rows: Rows, panels: Array, terms: int, one: float, block: Array, out: Array) -> None:
    """`one` is an argument, or the compiler would turn its product back into a subtraction."""
    for start in range(0, rows.n_rows, len(block)):
        count, here = min(len(block), rows.n_rows - start), out[start:]
        widen(rows, start * rows.n_features, count * rows.n_features, block)
        for p in range(len(panels)):
            for first in range(0, count, ABREAST):
                if terms == SQUARED:
                    squared_tile(block, first, panels[p], one, here, p * LANES)
                elif terms == ABSOLUTE:
                    _absolute_tile(block, first, panels[p], one, here, p * LANES)
                else:
                    _product_tile(block, first, panels[p], one, here, p * LANES)


def all_sums(rows: Array, panels: Array, n_centres: int, terms: int) -> Array:
    """The rows × centres matrix."""
    out = np.empty((len(rows) + ABREAST, len(panels) * LANES))
    _all_sums(as_rows(rows), panels, terms, 1.0, new_block(rows.shape[1]), out)
    return out[: len(rows), :n_centres]


def costs(rows: Array, centres: Array, norm: Norm = "squared") -> Array:
    return all_sums(rows, as_panels(centres), len(centres), TERMS[norm])


class DirectIndex(CentreIndex):
    @functools.cached_property
    def _panels(self) -> Array:
        return as_panels(self.centres)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_panels"}

    def costs(self, rows: Array) -> Array:
        return all_sums(rows, self._panels, len(self.centres), TERMS[self.norm])


@inlined
def four_costs(rows: tuple[Array, ...], centres: tuple[Array, ...]) -> tuple[float, ...]:
    """Four pairs at a time, because each one's additions must wait for one another."""
    (x0, x1, x2, x3), (c0, c1, c2, c3) = rows, centres
    t0 = t1 = t2 = t3 = 0.0
    for j in range(len(c0)):
        g0, g1, g2, g3 = x0[j] - c0[j], x1[j] - c1[j], x2[j] - c2[j], x3[j] - c3[j]
        t0, t1, t2, t3 = t0 + g0 * g0, t1 + g1 * g1, t2 + g2 * g2, t3 + g3 * g3
    return t0, t1, t2, t3


@compiled
def _own_costs(
    rows: Rows, centres: Array, labels: Array, terms: int, block: Array, out: Array
) -> None:
    for start in range(0, rows.n_rows, len(block)):
        count, own, here = min(len(block), rows.n_rows - start), labels[start:], out[start:]
        widen(rows, start * rows.n_features, count * rows.n_features, block)
        for i in range(count if terms == ABSOLUTE else 0):
            row, centre, total = block[i], centres[own[i]], 0.0
            for j in range(len(row)):
                total += abs(row[j] - centre[j])
            here[i] = total
        for first in range(0, count if terms == SQUARED else 0, 4):
            i0, i1 = np.uint64(first), np.uint64(min(first + 1, count - 1))
            i2, i3 = np.uint64(min(first + 2, count - 1)), np.uint64(min(first + 3, count - 1))
            here[i0], here[i1], here[i2], here[i3] = four_costs(
                (block[i0], block[i1], block[i2], block[i3]),
                (centres[own[i0]], centres[own[i1]], centres[own[i2]], centres[own[i3]]),
            )


def own_costs(rows: Array, centres: Array, labels: Array, norm: Norm = "squared") -> Array:
    out, block = np.empty(len(rows)), new_block(rows.shape[1])
    centres, labels = frozen(centres, np.float64), frozen(labels, np.int32)
    _own_costs(as_rows(rows), centres, labels, TERMS[norm], block, out)
    return out


@intrinsic
def rough_cost(_: Any, rows: Any, index: Any, centre: Any) -> Any:
    """The definition's squares, added in the order that is quickest."""

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        v = Vectors(context, build)
        d, values = v.length(centre, arguments[2], 0), v.data(centre, arguments[2])
        total = v.variable(ir.Constant(WIDE, None))

        def add(lanes: Any, start: Any, count: Any) -> None:
            place = v.at(values, start)
            column = v.load(place, F64) if count is None else v.load_some(place, F64, count)
            gap = build.fsub(lanes, column)
            build.store(v.multiply_add(gap, gap, build.load(total)), total)

        RowReader(v, rows, arguments[0], build.mul(arguments[1], d)).each_vector(d, add)
        return v.sum_lanes(build.load(total))

    return types.float64(rows, types.int64, centre), generate


@inlined
def precedes(
    rows: Rows,
    index: int,
    centres: Array,
    a: tuple[float, Index],
    b: tuple[float, Index],
    row: Array,
) -> bool:
    """Whether the definition puts one centre before another. Each is its rough cost and number."""
    if abs(a[0] - b[0]) > _ORDER_SHARE * b[0] + _ORDER_FLOOR:
        return a[0] < b[0]
    return _precedes_exactly(rows, index, centres, a[1], b[1], row)


@inlined
def is_within(rows: Rows, index: int, centre: Array, most_cost: float, row: Array) -> bool:
    """Whether the definition's cost is at most that."""
    cost = rough_cost(rows, index, centre)
    if abs(cost - most_cost) <= _ORDER_SHARE * most_cost + _ORDER_FLOOR:
        widen(rows, index * rows.n_features, rows.n_features, row)
        cost = 0.0
        for j in range(rows.n_features):
            cost += (row[j] - centre[j]) * (row[j] - centre[j])
    return bool(cost <= most_cost)


@inner
def _precedes_exactly(
    rows: Rows, index: int, centres: Array, a: Index, b: Index, row: Array
) -> bool:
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
def _scale(rows: Rows, means: Array, scales: Array, run: Array, out: Array) -> None:
    for start in range(0, len(out), len(means)):
        scaled_run = out[start : start + len(means)]
        widen(rows, start, len(scaled_run), run)
        for j in range(len(scaled_run)):
            scaled_run[j] = (run[j] - means[j]) / scales[j]


def products(rows: Array, others: Array) -> Array:
    return all_sums(rows, as_panels(others), len(others), PRODUCT)


@inner
def _decay(x: float) -> float:
    x = x if x < LARGEST_EXPONENT else LARGEST_EXPONENT
    halvings = np.floor(x * (1 / math.log(2)) + 0.5)
    rest, total = (halvings * LN2_HIGH - x) + halvings * LN2_LOW, 0.0
    for coefficient in TAYLOR:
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
    for i in range(len(values)):
        size = abs(values[i])
        whole = 1 + size
        exponent = (np.float64(whole * math.sqrt(0.5)).view(np.int64) >> 52) - 1022
        fraction = whole * np.int64((1023 - exponent) << 52).view(np.float64)
        s, total = (fraction - 1) / (fraction + 1), 0.0
        for coefficient in ATANH:
            total = total * (s * s) + coefficient
        rest = 2 * s * total + (exponent * LN2_LOW + (size - (whole - 1)) / whole)
        out[i] = math.copysign(exponent * LN2_HIGH + rest, values[i])


def shares(costs: Array, bandwidth: float) -> Array:
    exponents = np.empty(costs.shape)
    _exponents(frozen(costs), bandwidth, exponents)
    weights = decay(exponents)
    _normalise(weights)
    return weights


@compiled
def _exponents(costs: Array, bandwidth: float, out: Array) -> None:
    for i in range(len(costs)):
        total = 0.0
        for j in range(costs.shape[1]):
            total += costs[i, j]
        rate = costs.shape[1] / max(bandwidth * total, LEAST_BANDWIDTH)
        for j in range(costs.shape[1]):
            out[i, j] = (costs[i, j] - costs[i, 0]) * rate


@compiled
def _normalise(shares: Array) -> None:
    for i in range(len(shares)):
        total = 0.0
        for j in range(shares.shape[1]):
            total += shares[i, j]
        for j in range(shares.shape[1]):
            shares[i, j] *= 1 / total


def blend(indices: Array, shares: Array, vectors: Array) -> Array:
    out = np.zeros((len(indices), vectors.shape[1]))
    _blend(frozen(indices, np.int32), frozen(shares), frozen(vectors), out)
    return out


@compiled
def _blend(indices: Array, shares: Array, vectors: Array, out: Array) -> None:
    for i in range(len(out)):
        square = 0.0
        for j in range(out.shape[1]):
            total = 0.0
            for n in range(indices.shape[1]):
                total += shares[i, n] * vectors[np.uint32(indices[i, n]), j]
            out[i, j], square = total, square + total * total
        for j in range(out.shape[1] if square else 0):
            out[i, j] = np.rint(out[i, j] / math.sqrt(square) * (1 / GRID)) * GRID


class ManhattanIndex(DirectIndex):
    def least_of(self, costs: Array, count: int) -> Array:
        if count > 2:
            return super().least_of(costs, count)
        indices = np.empty((len(costs), 2), np.int32)
        _two_least(frozen(costs), indices)
        return indices[:, :count]


@compiled
def _two_least(costs: Array, indices: Array) -> None:
    for i in range(len(costs)):
        nearest = runner_up = 0
        first = second = np.inf
        for centre in range(costs.shape[1]):
            cost = costs[i, centre]
            runner_up = nearest if cost < first else centre if cost < second else runner_up
            nearest = centre if cost < first else nearest
            first, second = min(first, cost), min(second, max(first, cost))
        indices[i, 0], indices[i, 1] = nearest, runner_up


def count_values(
    histogram: Histogram, rows: Array, masses: Array, labels: Array, bounds: Array, by_rank: bool
) -> None:
    masses, labels = frozen(masses, np.int64), frozen(labels, np.int32)
    row = np.empty(rows.shape[1] + LANES)
    _count(histogram, as_rows(rows), masses, labels, frozen(bounds), by_rank, row)


@inner
def _rank(value: float) -> int:
    bits = np.float64(abs(value)).view(np.int64) >> 1
    return int(bits if value > 0 else -bits)


@compiled
def _count(
    out: Histogram,
    rows: Rows,
    masses: Array,
    labels: Array,
    bounds: Array,
    by_rank: bool,
    row: Array,
) -> None:
    bins, d = out.mass.shape[2], rows.n_features
    for i in range(rows.n_rows):
        widen(rows, i * d, d, row)
        c, mass = labels[i], masses[i] if len(masses) else 1
        for j in range(d if mass else 0):
            value, low, high = row[j], bounds[c, j, 0], bounds[c, j, 1]
            if low <= value <= high:
                share = (value - low) / (high - low)
                if by_rank and _rank(high) > _rank(low):
                    share = (_rank(value) - _rank(low)) / (_rank(high) - _rank(low))
                b = int(share * bins) if share < 1 else bins - 1
                out.mass[c, j, b] += mass
                out.least[c, j, b] = min(out.least[c, j, b], value)
                out.most[c, j, b] = max(out.most[c, j, b], value)
