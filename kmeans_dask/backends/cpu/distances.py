"""Compiled versions of `reference.distances`: float64 costs, and the arithmetic in transforms.

Each SIMD lane adds the terms of one centre in the order of the features, and no multiplication is
fused with its addition. So the results have the reference's bits on every CPU. Only `rough_cost`
adds in another order, and its callers allow for that.
"""

import math
from typing import Any

import numpy as np

from kmeans_dask.backends.cpu import simd
from kmeans_dask.backends.cpu.compiler import Index, compiled, inlined, inner
from kmeans_dask.backends.cpu.rows import RawRows, as_rows, each_dtype, each_vector, value_at, widen
from kmeans_dask.backends.cpu.simd import F64, I64, LANES, Double, Int, Vectors, vector_code
from kmeans_dask.backends.reference import distances as reference
from kmeans_dask.backends.reference.arrays import Array, ceil_div, frozen, recycled
from kmeans_dask.backends.reference.distances import GRID, LARGEST_EXPONENT, LN2_HIGH, LN2_LOW, Norm

#: Rows in a float64 tile. A float64 vector takes twice as many registers as a float32 vector.
FLOAT64_TILE_ROWS = max(1, simd.TILE_ROWS // 2)
#: Rows are converted to float64 in blocks of about this many values, which stay in the L1 cache.
_BLOCK_VALUES, _LEAST_BLOCK_ROWS = 2048, 16
#: Even with `MOST_FEATURES`, sums of the same squares in two different orders differ by less than
#: this relative error plus this absolute error.
_ORDER_ERROR, _ORDER_UNDERFLOW = 2.0**-30, reference.SMALLEST_DISTANCE**2
#: What is summed over the features of a row x and a centre c: (x - c)², |x - c| or x c.
SQUARED, ABSOLUTE, PRODUCT = range(3)
TERMS: dict[Norm, int] = {"squared": SQUARED, "absolute": ABSOLUTE}
#: A centre's `rough_cost`, and its index.
Candidate = tuple[float, Index]


@vector_code
def _tile_sums(
    v: Vectors, block: Any, first: Int, panel: Any, terms: Int, one: Double, out: Any, slot: Int
) -> None:
    """Sum the `terms` for `FLOAT64_TILE_ROWS` rows of `block`, from `first` on, and one panel.

    The sums go to the same rows of `out`, in the `LANES` columns from `slot` on. `one` must be 1.0.

    Every second row computes x - c as x + c × -1. That has the same bits, but runs on the CPU's
    multipliers, which are less busy than its adders. `one` is an argument, because the compiler
    would turn a product with a constant back into a subtraction.
    """
    d, minus_one = panel.shape[0], v.broadcast(v.fneg(one))
    for kind in v.cases(terms, (PRODUCT, SQUARED, ABSOLUTE)):
        totals = [v.variable(v.broadcast(F64(0))) for _ in range(FLOAT64_TILE_ROWS)]
        with v.loop(0, d) as j:
            c = v.load(panel.data + j * LANES)
            for r, total in enumerate(totals):
                x = v.broadcast((block.data + (first + r) * d)[j])
                gap = v.multiply_add(c, minus_one, x) if r % 2 else x - c
                total.value += x * c if kind == PRODUCT else _cost_term(v, kind, gap)
        for r, total in enumerate(totals):
            v.store(total.value, out.data + (first + r) * out.shape[1] + slot)


def _cost_term(v: Vectors, kind: int, gap: Any) -> Any:
    """Emit what the difference `gap` adds to a cost, whose `kind` is `SQUARED` or `ABSOLUTE`."""
    return gap * gap if kind == SQUARED else v.math("fabs", gap)


def as_panels(centres: Array) -> Array:
    """Return centres in the shape (panels, features, LANES). The last centre fills spare slots."""
    slots = np.minimum(np.arange(ceil_div(len(centres), LANES) * LANES), len(centres) - 1)
    return frozen(centres[slots].reshape(-1, LANES, centres.shape[1]).swapaxes(1, 2), np.float64)


@compiled
def _sums(rows: RawRows, panels: Array, terms: int, one: float, block: Array, out: Array) -> None:
    """Write the distance or dot product of every row and packed centre to `out[row, slot]`.

    `terms` is `SQUARED`, `ABSOLUTE` or `PRODUCT`. `one` must be 1.0, and `block` is scratch space
    for a multiple of `_LEAST_BLOCK_ROWS` rows. `out` needs `FLOAT64_TILE_ROWS` spare rows.
    """
    for start in range(0, rows.n_rows, len(block)):
        count, here = min(len(block), rows.n_rows - start), out[start:]
        widen(rows, start * rows.n_features, count * rows.n_features, block)
        for p in range(len(panels)):
            for first in range(0, count, FLOAT64_TILE_ROWS):
                _tile_sums(block, first, panels[p], terms, one, here, p * LANES)


def all_sums(rows: Array, panels: Array, n_centres: int, terms: int) -> Array:
    """Return the rows × centres matrix of distances or dot products, in float64.

    `terms` is `SQUARED` for squared distances, `ABSOLUTE` for Manhattan distances or `PRODUCT` for
    dot products. `panels` holds the `n_centres` centres, as `as_panels` returns them.
    """
    out, d = np.empty((len(rows) + FLOAT64_TILE_ROWS, len(panels) * LANES)), rows.shape[1]
    n_rows = max(_BLOCK_VALUES // d // _LEAST_BLOCK_ROWS, 1) * _LEAST_BLOCK_ROWS
    block = np.zeros(n_rows * d + LANES)[:-LANES]  # `widen` writes whole vectors.
    _sums(as_rows(rows), panels, terms, 1.0, block.reshape(n_rows, d), out)
    return out[: len(rows), :n_centres]


def costs(rows: Array, centres: Array, norm: Norm = "squared") -> Array:
    return all_sums(rows, as_panels(centres), len(centres), TERMS[norm])


#: Pairs of a row and a centre whose costs are added at once. Each sum must wait for its own
#: previous addition, so this many take little longer than one.
PAIRS = 8


def _pair_costs(v: Vectors, rows: Any, centres: Any, pairs: list[Any], kind: int) -> Any:
    """Emit the vector of the costs of `PAIRS` pairs, each the index of a row and of a centre.

    The terms are transposed, so that each lane adds those of one pair in the order of the features.
    """
    d, lanes = rows.n_features, 4
    starts = [(i * d, centres.data + c.cast("zext", I64) * d) for i, c in pairs]
    totals = [v.variable(v.broadcast(F64(0), lanes)) for _ in range(PAIRS // lanes)]
    for data in each_dtype(v, rows):
        for start, count in v.steps(d, lanes):
            terms = []
            for row, centre in starts:
                x = v.as_doubles(v.load(data + (row + start), lanes, count))
                terms.append(_cost_term(v, kind, x - v.load(centre + start, lanes, count)))
            for n, total in enumerate(totals):
                for term in v.transposed(terms[n * lanes : (n + 1) * lanes]):
                    total.value += term
    return v.joined([total.value for total in totals])


@vector_code
def listed_costs(v: Vectors, rows: Any, index: Int, centres: Any, listed: Any, out: Any) -> None:
    """Write the squared distances from row `index` to the first `PAIRS` listed centres to `out`."""
    pairs = [(index, listed.data[n]) for n in range(PAIRS)]
    v.store(_pair_costs(v, rows, centres, pairs, SQUARED), out.data)


@vector_code
def _own_tiles(v: Vectors, rows: Any, centres: Any, labels: Any, terms: Int, out: Any) -> None:
    """Write each row's cost at its own centre to `out`, for `PAIRS` rows at a time."""
    for kind in v.cases(terms, (ABSOLUTE, SQUARED)):
        with v.loop(0, rows.n_rows, PAIRS) as first:
            indices = [v.smaller(first + r, rows.n_rows - 1) for r in range(PAIRS)]
            pairs = [(i, labels.data[i]) for i in indices]
            v.store(_pair_costs(v, rows, centres, pairs, kind), out.data + first)


@compiled
def _own_costs(rows: RawRows, centres: Array, labels: Array, terms: int, out: Array) -> None:
    _own_tiles(rows, centres, labels, terms, out)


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
    for values, start, count in each_vector(v, rows, index * d, d):
        gap = values - v.load(centre.data + start, count=count)
        v.add_product(total, gap, gap)
    return v.sum_lanes(total.value)


@inlined
def precedes(rows: RawRows, i: int, centres: Array, a: Candidate, b: Candidate) -> bool:
    """Return whether row `i` is nearer to centre `a` than to centre `b`, by the exact rule.

    If their rough costs are too close to decide, they are computed again as the reference backend
    does, and a tie goes to the lower index in `centres`.
    """
    if abs(a[0] - b[0]) > _ORDER_ERROR * b[0] + _ORDER_UNDERFLOW:
        return a[0] < b[0]
    cost_a, cost_b = _exact_costs(rows, i, centres[a[1]], centres[b[1]])
    return cost_a < cost_b or (cost_a == cost_b and bool(a[1] < b[1]))


@inlined
def is_within(rows: RawRows, i: int, centre: Array, most_cost: float) -> bool:
    """Return whether the squared distance from row `i` to `centre` is at most `most_cost`.

    The answer is always the same as the reference backend's.
    """
    cost = rough_cost(rows, i, centre)
    if abs(cost - most_cost) <= _ORDER_ERROR * most_cost + _ORDER_UNDERFLOW:
        cost, _ = _exact_costs(rows, i, centre, centre)
    return bool(cost <= most_cost)


@inner
def _exact_costs(rows: RawRows, i: int, a: Array, b: Array) -> tuple[float, float]:
    """Return row `i`'s squared distances to the centres `a` and `b`, with the reference's bits.

    Each addition waits for the one before, so two sums take no longer than one.
    """
    cost_a = cost_b = 0.0
    for j in range(rows.n_features):
        x = value_at(rows, i * rows.n_features + j)
        cost_a, cost_b = cost_a + (x - a[j]) * (x - a[j]), cost_b + (x - b[j]) * (x - b[j])
    return cost_a, cost_b


#: Narrow rows are scaled several at a time, in runs that are long enough to fill vectors.
_RUN_VALUES = 512


def scaled(rows: Array, mean: Array, scale: Array) -> Array:
    out = recycled(rows.shape, np.float64)
    repeats = min(len(rows) or 1, ceil_div(_RUN_VALUES, rows.shape[1]))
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
