"""Filters: cheap estimates of squared distances with proven error bounds, and the choice of one.

There are four: float32, int16, int8 and PCA. Each function that builds one derives its error bound
in the following terms.

A filter works on *scaled* vectors, (x - origin) × scale in float32. For a scaled row x and centre
c, write N = ‖x‖² + ‖c‖², so that 2‖x‖‖c‖ ≤ N. Write u = 2⁻²⁴ for float32's unit roundoff, and d for
the number of features. If a filter's estimate of ‖x - c‖² = N - 2 x·c is off by at most εN + δ,
then the squared distance lies between

    lower = [(1 - ε)‖x‖² - δ] + [(1 - ε)‖c‖²] - 2 x·c
    upper = lower + [2ε‖x‖² + 3δ] + [2ε‖c‖²]

Each bracket depends on the row alone or on the centre alone. So each vector stores its bracket of
`lower` as its *bias* and its bracket of `upper` as its *slack*, and a lower bound costs no more
than a dot product. δ covers underflow. The third δ in `upper` keeps every proven gap between two
centres wider than the underflow of the float64 reference.

Scaled vectors are clipped to a box, so that nothing overflows. Clipping moves no two vectors
farther apart, so lower bounds still hold, and a far centre stays far from rows near the origin.
Upper bounds do not hold, so a clipped vector has infinite slack.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import types

from kmeans_dask.backends.cpu import simd, tiles
from kmeans_dask.backends.cpu.compiler import inlined
from kmeans_dask.backends.cpu.distances import costs, products
from kmeans_dask.backends.cpu.rows import each_vector
from kmeans_dask.backends.cpu.simd import F32, F64, I8, I16, I32, LANES, Double, Int, Vectors
from kmeans_dask.backends.cpu.tiles import FLOAT32, INT8, INT16, PCA, Codebook
from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.backends.reference.distances import BOX

_U = 2.0**-24
#: Factors that round a float32 result up or down, with room for a few earlier roundings.
UP, DOWN = np.float32(1 + 2.0**-21), np.float32(1 - 2.0**-21)
#: A scaled vector whose squared norm is below this has not been clipped.
INSIDE = BOX * BOX
#: Adding and subtracting this rounds a scaled value to a grid of multiples of 2⁻⁶⁰. No product is
#: then subnormal, which would take some CPUs a hundred times as long.
_GRID = 1.5 * 2.0**-8
#: Every value on that grid but zero is larger than this in magnitude.
_LEAST_VALUE = 2.0**-61
#: Adding this rounds a float32 to an integer, and leaves the integer in the lowest bits.
_ROUNDER = 1.5 * 2**23


class Filter(NamedTuple):
    """The constants of one filter for a number of features, and what its trial showed, if any."""

    kind: int  #: `FLOAT32`, `PCA`, `INT16` or `INT8`.
    words: int  #: 32-bit words in a packed vector. Each takes one instruction per row and panel.
    error: float  #: The relative error bound, ε.
    packing_cycles: float = 0  #: CPU cycles to convert one row, after it has been scaled.
    components: Array = np.empty((0, 0))  #: The PCA filter's orthonormal basis, as rows.
    undecided_fraction: float = 0  #: The estimated fraction of rows that need a float64 recheck.
    #: Whether most centres are over 3 times as far apart as nearest ones are.
    is_spread_out: bool = True


def underflow_error(n_features: int, scale: float) -> float:
    """Return δ, the absolute part of a filter's error bound on a squared distance.

    `scale` is the factor by which the filter multiplies its vectors. δ covers underflow in the
    reference backend's squares, and the rounding of scaled values to multiples of 2⁻⁶⁰. That
    rounding moves x - c by at most g = 2⁻⁵⁹ √d, and its square by 2g‖x - c‖ + g² ≤ uN + 2g² / u, in
    the notation of this module's docstring.
    """
    return min(n_features * (2.0**-92 + 2.0**-1074 * scale * scale), 1e30)


def scaled_lanes(v: Vectors, lanes: Any, origin: Any, scale: Any, clip: bool) -> Any:
    """Emit (lanes - origin) × scale in float64, rounded to the grid. `clip` limits it to ±`BOX`."""
    lanes = v.multiply_add(lanes - origin, scale, _GRID) - _GRID
    return v.larger(v.smaller(lanes, BOX), -BOX) if clip else lanes


@simd.vector_code
def shift_and_scale(v: Vectors, rows: Any, i: Int, book: Any, out: Any) -> Double:
    """Write (x - origin) × scale for row `i` to `out` in float32, and return its squared norm.

    It works in whole SIMD vectors: zeros must follow `book.origin` in memory, and it writes zeros
    past the last value. Only a row that is long enough to leave the box is written again, clipped.
    """

    def write(clip: bool) -> Any:
        total = v.variable(v.broadcast(F64(0)))
        for lanes, start, _ in each_vector(v, rows, i * rows.n_features, book.origin.shape[0]):
            lanes = scaled_lanes(v, lanes, v.load(book.origin.data + start), book.scale, clip)
            v.store(lanes.cast("fptrunc", F32), out.data + start)
            v.add_product(total, lanes, lanes)
        return v.sum_lanes(total.value)

    norm = v.variable(write(clip=False))
    with v.if_then(v.not_(norm.value < INSIDE)):
        norm.value = write(clip=True)
    return norm.value


@inlined
def bias_and_slack(norm: float, error: float) -> tuple[float, float]:
    """Return one vector's two terms in the filter's bounds on a squared distance.

    The first is its term of the lower bound, and the second is what it adds to that for the upper
    bound. `norm` is its squared norm, and `error` is the filter's relative error bound. The second
    term is infinite if the vector is so long that it may have been clipped.
    """
    return (1 - error) * norm, 2 * error * norm if norm < INSIDE else math.inf


@inlined
def smaller(a: np.float32, b: np.float32) -> np.float32:
    """Return the smaller value in one instruction, where `min` takes several to handle NaN."""
    return a if a < b else b


@inlined
def root_down(square: np.float32) -> np.float32:
    """Turn a lower bound on a squared distance into a lower bound on the distance."""
    return np.sqrt(square if square > np.float32(0) else np.float32(0)) * DOWN


def _float32_error(n_terms: int) -> float:
    """Return the relative error bound of a float32 dot product, as `float32_filter` derives it."""
    roundings = (n_terms + 22) * _U
    return roundings / (1 - roundings)


def float32_filter(n_features: int) -> Filter:
    """Return the filter that keeps every feature in float32.

    A dot product of d terms, added in any order, is off by at most γ‖x‖‖c‖ with γ = du / (1 - du).
    So 2 x·c is off by at most γN. Rounding x and c to float32 adds 2uN. The norms are summed in
    float64. Rounding them, the grid, the few additions after the products and the reference's own
    rounding add under 20uN. So ε is γ for d + 22 terms.
    """
    return Filter(FLOAT32, n_features, _float32_error(n_features))


#: The int16 filter scales every vector to this length, Q, which is just under 2¹⁵.
_INT16_LENGTH = 32_760.0


def int16_filter(n_features: int) -> Filter:
    """Return the filter that quantises every feature to int16, two in a word.

    Each vector is scaled to the length Q and rounded. That moves it by at most √d / 2, which is a
    fraction η of Q. The integer dot product is exact, since it stays below (Q + √d / 2)² < 2³¹. So
    x·c is off by at most (2η + η²)‖x‖‖c‖, and 2 x·c by (2η + η²)N. The float32 operations before
    and after it add under 34uN.
    """
    eta = math.sqrt(n_features) / 2 / _INT16_LENGTH
    error = 2 * eta + eta * eta + 34 * _U
    return Filter(INT16, ceil_div(n_features, 2), error, packing_cycles=n_features / 8 + 25)


@simd.vector_code
def to_int16(v: Vectors, values: Any, norm: Double, out: Any) -> Double:
    """Quantise a vector to int16 in `out`, and return the value that one integer step stands for.

    `norm` is the vector's squared norm. It works in whole SIMD vectors, so both arrays need spare
    room at their ends.
    """
    step = v.math("sqrt", v.larger(norm, _LEAST_VALUE**2)) * (1 / _INT16_LENGTH)
    factor = v.fdiv(F64(1), step).cast("fptrunc", F32)
    with v.loop(0, values.shape[0], LANES) as start:
        bits = (v.load(values.data + start) * factor + _ROUNDER).cast("bitcast", I32)
        v.store(bits.cast("trunc", I16), out.data.cast("bitcast", I16) + start)
    return step


#: With more features, a sum of int8 products could overflow int32.
_INT8_MOST_FEATURES = 2**16
#: Covers the float32 rounding of a row's measured error bound.
_INT8_MARGIN = np.float32(1 + 2.0**-8)
#: The features in a run of words, and the length of the codes that share one int16 sum in a run.
#: Rounding adds at most √32 / 2 to that length, so a dot product stays below 2¹⁵.
_RUN_FEATURES, _RUN_LENGTH = 4 * simd.RUN_WORDS, 178
_TWO_SINGLES = types.UniTuple(types.float32, 2)


def int8_filter(n_features: int) -> Filter:
    """Return the filter that quantises every feature to int8, four in a word.

    A vector's largest value becomes at most `INT8_STEPS` steps. That is too coarse for a worst-case
    bound to be of use, so each vector's quantisation error is measured. Write x = x̂ + r for the
    quantised row x̂, and c = s(q + e) for the centre's step s and integers q. Then

        |x·c - x̂·sq| = s|r·q + x·e| ≤ s(‖r‖ max‖q‖ + ‖x‖ max‖e‖) = sE.

    The maxima are over the centres, so E depends on the row alone: it is `int8_error`. The lower
    bound subtracts 2sE, and the upper bound adds 4sE to that. The integer products are exact. The
    float32 operations add under 34uN, which gives ε, and under 2⁻⁸ of E.

    x86 multiplies unsigned bytes by signed ones. So `ZERO_POINT` is added to a row's integers, and
    each centre's sum starts at -`ZERO_POINT` Σq to cancel that. AVX2 adds in int16, and widens its
    sums after each run of words. They may wrap around on the way, but a vector's step is large
    enough that their final values fit.
    """
    return Filter(INT8, ceil_div(n_features, 4), 34 * _U, packing_cycles=n_features / 4 + 35)


def _longest_run(v: Vectors, values: Any) -> Any:
    """Emit the largest norm of any set of `values` whose int8 products share one int16 sum.

    AVX2 keeps two such sums for each `_RUN_FEATURES` values, which take pairs of values in turn.
    """
    most = v.variable(v.broadcast(F32(0), 4))
    with v.loop(0, values.shape[0], _RUN_FEATURES) as first:
        total = v.variable(v.broadcast(F32(0)))
        with v.loop(first, v.smaller(first + _RUN_FEATURES, values.shape[0]), LANES) as start:
            lanes = v.load(values.data + start)
            v.add_product(total, lanes, lanes)
        four = v.fadd(*v.split(v.fadd(*v.split(total.value))))
        most.value = v.larger(four + v.shuffle(four, four, [1, 0, 3, 2]), most.value)
    return v.math("sqrt", v.fold_lanes(most.value, v.larger))


@simd.vector_code
def to_int8(v: Vectors, values: Any, out: Any) -> Annotated[Any, _TWO_SINGLES]:
    """Quantise `values` to bytes in `out`, with `ZERO_POINT` standing for zero.

    Return the value that one integer step stands for, and the sum of the squared rounding errors,
    measured in steps. It writes whole SIMD vectors, and so can write past the end of `out`.
    """
    # Without the sign, floats order as their bit patterns do, and integers compare faster.
    largest = v.variable(v.broadcast(F32(_LEAST_VALUE)).cast("bitcast", I32))
    with v.loop(0, values.shape[0], LANES) as start:
        sizes = v.load(values.data.cast("bitcast", I32) + start) & 2**31 - 1
        largest.value = v.math("smax", sizes, largest.value)
    top = v.call(f"vector.reduce.smax.v{LANES}i32", I32, largest.value)
    step = top.cast("bitcast", F32) * (1 / simd.INT8_STEPS)
    if simd.HAS_SHORT_SUMS:
        step = v.larger(step, _longest_run(v, values) * (1 / _RUN_LENGTH))
    factor, rounder = v.broadcast(v.fdiv(F32(1), step)), _ROUNDER + simd.ZERO_POINT
    total = v.variable(v.broadcast(F32(0)))
    with v.loop(0, values.shape[0], LANES) as start:
        steps = v.load(values.data + start) * factor
        rounded, target = steps + rounder, out.data.cast("bitcast", I8) + start
        v.store(rounded.cast("bitcast", I32).cast("trunc", I8), target)
        residual = steps - (rounded - rounder)
        v.add_product(total, residual, residual)
    return v.context.make_tuple(v.builder, _TWO_SINGLES, [step, v.sum_lanes(total.value)])


@inlined
def int8_error(book: Codebook, row: Array) -> float:
    """Return E, the bound on a packed row's quantisation error that `int8_filter` derives."""
    bound = row[tiles.RESIDUAL] * book.extremes[0] + row[tiles.LENGTH] * book.extremes[1]
    return bound * _INT8_MARGIN


@inlined
def centre_to_int8(book: Codebook, values: Array, slot: int, out: Array) -> float:
    """Quantise a centre's scaled `values` to signed bytes in `out`. Return the quantisation step.

    It also sets the slot's `book.offsets`, and updates the largest norm and rounding error of any
    centre in `book.extremes`.
    """
    step, residual = to_int8(values, out)
    codes, squares = out.view(np.uint8), 0
    for run in range(book.offsets.shape[1]):
        some, first, second = codes[run * _RUN_FEATURES : (run + 1) * _RUN_FEATURES], 0, 0
        for j in range(len(some)):
            integer = int(np.int64(np.int8(some[j] - simd.ZERO_POINT)))
            first, second = first + (0 if j & 2 else integer), second + (integer if j & 2 else 0)
            some[j], squares = integer, squares + integer * integer
        sums = book.offsets[slot // LANES, run, slot % LANES]
        sums[0] -= simd.ZERO_POINT * first
        sums[-1] -= simd.ZERO_POINT * second
    book.extremes[0] = max(book.extremes[0], math.sqrt(squares))
    book.extremes[1] = max(book.extremes[1], math.sqrt(residual))
    return step


def pca_filter(components: Array) -> Filter:
    """Return the filter that keeps a few principal components, and the length of the residual.

    `components` has m orthonormal rows, and m + 1 is a multiple of `LANES`. Let y be a vector's
    coordinates on them, and ρ the length of what remains. By the Cauchy-Schwarz inequality,
    x·c ≤ y_x·y_c + ρ_x ρ_c, which is a float32 dot product of m + 1 words. That gives a lower bound
    on the distance but no upper bound. So a row's slack is infinite, and its best centre is always
    rechecked in float64.

    Each coordinate is added in four partial sums, so it is off by at most γ‖x‖, with γ as in
    `float32_filter` for d / 4 terms. So y is off by η‖x‖ with η = γ√m, and y_x·y_c and ‖y‖² are off
    by under 3η of ‖x‖‖c‖ and of ‖x‖². ρ² = ‖x‖² - ‖y‖² is raised by ε‖x‖², so that it is never too
    small.
    """
    words, n_features = len(components) + 1, components.shape[1]
    eta = math.sqrt(words) * _float32_error(ceil_div(n_features, 4))
    error, packing_cycles = 3 * eta + _float32_error(words), n_features * words / LANES + 40
    return Filter(PCA, words, error, packing_cycles, components)


#: Rounds of subspace iteration. Where the spectrum falls fast enough for PCA to help, two suffice.
_PCA_ROUNDS = 2
#: If Gram-Schmidt leaves a smaller fraction of a row's squared norm, the rest may be only rounding.
_LEAST_RESIDUAL = 2.0**-60


def _orthonormal(rows: Array) -> Array:
    """Orthonormalise rows by Gram-Schmidt. A row that depends on earlier ones becomes zero.

    LAPACK's QR is not used, because it would leave its threads spinning.
    """
    found = np.zeros(rows.shape)
    for i, row in enumerate(rows / (np.abs(rows).max() or 1)):
        before = np.square(row).sum()
        for _ in range(2):  # The second round removes what rounding left of the earlier rows.
            row = row - np.einsum("i,ij", np.einsum("ij,j", found[:i], row), found[:i])
        if (after := np.square(row).sum()) > _LEAST_RESIDUAL * before + _LEAST_RESIDUAL**4:
            found[i] = row / np.sqrt(after)
    return found


#: Centres that serve as trial rows: enough to tell a filter that leaves one candidate from a filter
#: that leaves several.
_QUERIES = 16
#: The trial uses this many centres near the trial rows, and this many that represent all others.
_MOST_TRIAL_CENTRES = 512
#: CPU cycles for the comparisons that follow one row's products with one panel.
PANEL_CYCLES = 6
#: CPU cycles for the mispredicted branches of a row that the filter leaves undecided.
_UNDECIDED_CYCLES = 200
#: CPU cycles that rechecking a centre waits for memory. It also takes half a cycle per feature.
_RECHECK_CYCLES = 80
_PCA_WORDS = (LANES, 2 * LANES, 4 * LANES)
#: PCA is tried if it keeps at most this fraction of the features, and if there are this many
#: centres per component. Projecting a row on one component costs as much as filtering one centre.
_PCA_MOST_FRACTION, _CENTRES_PER_COMPONENT = 1 / 4, 8
#: The fraction of the panels that a row is filtered against, if distant groups are skipped.
_NEAR_FRACTION = 1 / 4
#: Measuring a row's distances to this many centres takes no longer than packing it for a filter.
MOST_UNFILTERED = 4


def choose_filter(centres: Array, keeps_rows: bool, panels_per_row: float = 0) -> Filter:
    """Return the filter that should be fastest for these scaled centres.

    A coarser filter runs faster, but leaves more centres to recheck in float64. Both costs are
    estimated by a trial in which a few centres stand in for rows. The unit is one cycle of a CPU
    that multiplies a word with a panel in each cycle. `keeps_rows` says that rows are packed once
    for many iterations. `panels_per_row` is how many panels a row is filtered against, if known.
    """
    k, d = centres.shape
    queries = centres[:: ceil_div(k, _QUERIES)].copy()
    gaps = costs(centres, queries).T.copy()
    gaps[gaps == 0] = np.inf  # Leave out each query's own centre, and copies of it.
    nearest = gaps.min(axis=1, keepdims=True)
    if not np.isfinite(nearest).all():
        return float32_filter(d)._replace(is_spread_out=False)
    is_spread_out = bool(np.mean(gaps > 9 * nearest) > 0.5)
    near, counts = _trial_centres(gaps)
    panels = ceil_div(k, LANES)
    near_panels = max(min(panels, 4), panels * _NEAR_FRACTION)
    panels_per_row = panels_per_row or (near_panels if is_spread_out else panels)
    trials = []
    for filter_ in _filters_to_try(centres):
        error = 2 * _typical_error(filter_, queries, centres[near])
        # Rows also lie between centres, where the second centre is nearer than it is to a query.
        between = np.minimum(1, 2 * error[range(len(queries)), gaps[:, near].argmin(1)] / nearest.T)
        rivals = ((gaps[:, near] - error <= nearest) * counts).sum(axis=1) - 1 + between[0]
        undecided = float(np.minimum(rivals, 1).mean())
        rechecked = rivals.mean() + (1 if filter_.kind == PCA else undecided)
        panel_cycles = filter_.words + PANEL_CYCLES
        cycles = panels_per_row * panel_cycles + filter_.packing_cycles * (not keeps_rows)
        rechecks = undecided * (_UNDECIDED_CYCLES + 2 * min(panels, 4) * panel_cycles)
        rechecks += rechecked * (d / 2 + _RECHECK_CYCLES)
        cycles += rechecks if keeps_rows else rechecks / 2  # A row just packed is in the cache.
        trials.append((cycles, filter_._replace(undecided_fraction=undecided)))
    return min(trials, key=lambda trial: trial[0])[1]._replace(is_spread_out=is_spread_out)


def _trial_centres(gaps: Array) -> tuple[Array, Array]:
    """Return the indices of the centres to try filters on, and how many centres each represents.

    `gaps` holds the squared distances from a few query centres (its rows) to all centres. The
    sample has evenly spaced centres, and those nearest to each query.
    """
    k, per_query = gaps.shape[1], _MOST_TRIAL_CENTRES // _QUERIES
    counts, stride = np.zeros(k), ceil_div(k, _MOST_TRIAL_CENTRES)
    counts[::stride] = stride
    if stride > 1:
        counts[np.argpartition(gaps, per_query)[:, :per_query]] = 1
    return np.flatnonzero(counts), counts[counts > 0]


def _typical_error(filter_: Filter, queries: Array, centres: Array) -> Array:
    """Estimate how far a filter's lower bound is below each query-to-centre squared distance."""
    query_squares, squares = np.square(queries).sum(axis=1), np.square(centres).sum(axis=1)
    if filter_.kind == INT8:
        residual = math.sqrt(centres.shape[1] / 12)  # In steps, if rounding errors are uniform.
        tops = (np.abs(vectors).max(axis=1) for vectors in (queries, centres))
        query_steps, steps = (top / simd.INT8_STEPS + _LEAST_VALUE for top in tops)
        longest = (np.sqrt(squares) / steps).max()
        errors = residual * (query_steps * longest + np.sqrt(query_squares))
        return 2 * errors[:, None] * steps
    rounding = filter_.error * (query_squares[:, None] + squares)
    if filter_.kind != PCA:
        return rounding
    basis = filter_.components
    query_rest, rest = (v - products(products(v, basis), basis.T) for v in (queries, centres))
    bound = np.outer(np.linalg.norm(query_rest, axis=1), np.linalg.norm(rest, axis=1))
    return 2 * (bound - products(query_rest, rest)) + 2 * rounding


def full_width_filters(n_features: int) -> Iterator[Filter]:
    """Yield the filters that keep every feature and suit this CPU, from finest to coarsest."""
    yield float32_filter(n_features)
    if simd.HAS_PAIR_PRODUCTS and n_features >= LANES:
        yield int16_filter(n_features)
    if simd.HAS_QUAD_PRODUCTS and LANES <= n_features <= _INT8_MOST_FEATURES:
        yield int8_filter(n_features)


def _filters_to_try(centres: Array) -> Iterator[Filter]:
    """Yield every filter that could be the fastest for these scaled centres."""
    k, d = centres.shape
    # On one panel, int8 saves little and can take twice as long, which so small a trial may miss.
    coarsest = FLOAT32 if k <= MOST_UNFILTERED else INT16 if k <= LANES else INT8
    yield from (filter_ for filter_ in full_width_filters(d) if filter_.kind <= coarsest)
    most_words = min(d * _PCA_MOST_FRACTION, k / _CENTRES_PER_COMPONENT)
    if sizes := [words for words in _PCA_WORDS if words <= most_words]:
        sample = centres[:: ceil_div(k, _MOST_TRIAL_CENTRES)]
        count = sizes[-1] - 1
        components = sample[:: len(sample) // count][:count]
        for _ in range(_PCA_ROUNDS):  # Find principal components. A poor fit costs only speed.
            components = _orthonormal(products(products(components, sample), sample.T))
        yield from (pca_filter(components[: words - 1]) for words in sizes)
