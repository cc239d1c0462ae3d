"""The frame in which every filter works, and the form of every filter's bounds.

A vector becomes (x - origin) × scale in float32. Write N = ‖x‖² + ‖c‖², so that 2‖x‖‖c‖ ≤ N, and
u = 2⁻²⁴. If a filter's estimate of ‖x - c‖² = N - 2 x·c is off by at most εN + δ, then

    lower = (1 - ε)‖x‖² - δ  +  (1 - ε)‖c‖² - 2 x·c
    upper = lower + 2ε‖x‖² + 3δ + 2ε‖c‖²

enclose the distance. The terms separate, so each row and each centre carries its own `low` and
`slack`, and the tiles yield lower bounds at no extra cost. δ covers what is lost near zero. The
third δ keeps any proven gap wider than the definition's own underflow.

Far vectors are clipped to a box. That brings no two vectors farther apart, so lower bounds hold,
and a far centre stays far from near rows. A clipped vector has infinite slack.

The interface of a filter.

Every feature in float32.

A dot product of d terms, in any order, is off by at most γ‖x‖‖c‖ with γ = du / (1 - du), so 2 x·c
is off by γN. Rounding x and c adds 2uN. The norms are summed in float64. Rounding them, the frame's
grid, the few additions after the products, and the definition's own rounding add under 20uN.

Every feature in int16, two to a word.

A vector is scaled to the length Q. Rounding moves it by at most √d / 2, a fraction η of Q. The
products are exact, and stay below (Q + √d / 2)² < 2³¹. So x·c is off by at most (2η + η²)‖x‖‖c‖,
and 2 x·c by (2η + η²)N. The float32 steps before and after add under 34uN.

Every feature in int8, four to a word.

A vector's largest value becomes 127 steps. That is too coarse for a worst case to be of use, so
each vector's rounding is measured: x = x̂ + r, and c = s(q + e) for a step s and integers q. Then

    |x·c - x̂·sq| = s|r·q + x·e| ≤ s(‖r‖ max‖q‖ + ‖x‖ max‖e‖) = s × doubt,

with maxima over the centres, so that `doubt` belongs to the row. The lower bound takes off
2s × doubt, and the upper bound adds twice that. The products are exact. The float32 steps add under
34uN, and a share of `doubt` that is under 2⁻⁸.

The CPU multiplies unsigned bytes by signed ones. So a row's integers are raised by 128, and each
centre's sum starts from -128 Σq.

The leading principal components of the centres, in float32, and the length of the rest.

Let y be a vector's m components on an orthonormal basis, and ρ the length of what remains. Then
x·c ≤ y_x·y_c + ρ_x ρ_c, which is a dot product of m + 1 words. It gives a lower bound on the
distance but no upper one, so a row's slack is infinite, and its winner is always measured.

A component is added up in four runs, and is off by at most γ‖x‖ for d / 4 terms. So y is off by
η‖x‖ with η = γ√m, and y_x·y_c and ‖y‖² by under 3η of their bounds. ρ² = ‖x‖² - ‖y‖² is raised by
ε‖x‖², so it is never too small.

Choosing the filter that should cost least, with some of the centres standing in for rows.

A coarser filter scans faster, and leaves more centres to be measured in float64. Costs are in
cycles, roughly, of a CPU that takes one for a word against a panel.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.backends.cpu.compiler import inlined
from kmeans_dask.backends.cpu.distances import costs, products
from kmeans_dask.backends.cpu.rows import (
    FLOAT32,
    INT8,
    INT16,
    LEADING,
    LENGTH,
    ROUNDING,
    UNIT,
    WIDE,
    WORDS,
    Packed,
    RowReader,
    Rows,
    aligned,
)
from kmeans_dask.backends.cpu.simd import (
    F32,
    F64,
    HAS_PAIR_PRODUCTS,
    HAS_QUAD_PRODUCTS,
    I8,
    I16,
    I32,
    I64,
    LANES,
    ROUNDER,
    Vectors,
)
from kmeans_dask.backends.cpu.tiles import project
from kmeans_dask.backends.reference.arrays import Array, ceil_div

U = 2.0**-24
#: Factors that round a float32 result outwards, with room for a few roundings before it.
UP, DOWN = np.float32(1 + 2.0**-21), np.float32(1 - 2.0**-21)
#: Half the box's side. With the most features, squared norms stay far below float32's limit.
BOX = 2.0**40
#: A vector with a smaller squared norm has not been clipped.
INSIDE = BOX * BOX
#: Adding and subtracting it rounds to multiples of 2⁻⁶⁰, so that no product is subnormal. Those
#: take some CPUs a hundred times as long.
_GRID = 1.5 * 2.0**-8
#: No vector but zero has a smaller squared norm.
SMALLEST_NORM = 2.0**-122
_ZERO = np.float32(0)


def underflow_error(n_features: int, scale: float) -> float:
    """δ: what the grid loses, and float64 in the definition's squares.

    The grid moves x - c by at most g = 2⁻⁵⁹ √d, and its square by 2g‖x - c‖ + g² ≤ uN + 2g² / u.
    """
    return min(n_features * (2.0**-92 + 2.0**-1074 * scale * scale), 1e30)


def _framing(clip: bool) -> Any:
    @intrinsic
    def frame(_: Any, rows: Any, first: Any, origin: Any, scale: Any, out: Any) -> Any:
        def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
            v = Vectors(context, build)
            shifts, result = v.data(origin, arguments[2]), v.data(out, arguments[4])
            total, grid = v.variable(ir.Constant(WIDE, None)), v.spread(F64(_GRID))

            def convert(lanes: Any, start: Any, _: Any) -> None:
                lanes = build.fsub(lanes, v.load(v.at(shifts, start), F64))
                lanes = build.fsub(v.multiply_add(lanes, v.spread(arguments[3]), grid), grid)
                if clip:
                    lanes = v.larger(v.smaller(lanes, v.spread(F64(BOX))), v.spread(F64(-BOX)))
                v.store(build.fptrunc(lanes, ir.VectorType(F32, LANES)), v.at(result, start))
                build.store(v.multiply_add(lanes, lanes, build.load(total)), total)

            length = v.length(origin, arguments[2], 0)
            RowReader(v, rows, *arguments[:2]).each_vector(length, convert)
            return v.sum_lanes(build.load(total))

        return types.float64(rows, types.int64, origin, types.float64, out), generate

    return frame


_frame, _frame_and_clip = _framing(clip=False), _framing(clip=True)


@inlined
def to_frame(rows: Rows, index: int, origin: Array, scale: float, out: Array) -> float:
    """Write as many values as `origin` has, from row `index` on, and return their squared norm.

    It works in whole vectors: `origin` ends in zeros, and zeros are written past the end.
    """
    norm = _frame(rows, index * rows.n_features, origin, scale, out)
    if norm < INSIDE:
        return norm
    return _frame_and_clip(rows, index * rows.n_features, origin, scale, out)


@inlined
def low_and_slack(norm: float, error: float) -> tuple[float, float]:
    """A vector's share of the lower bound, and of the step from there to the upper bound."""
    return (1 - error) * norm, 2 * error * norm if norm < INSIDE else math.inf


@inlined
def smaller(a: np.float32, b: np.float32) -> np.float32:
    """One instruction, where `min` takes several to handle NaN."""
    return a if a < b else b


@inlined
def root_down(square: np.float32) -> np.float32:
    return np.sqrt(square if square > _ZERO else _ZERO) * DOWN


@dataclass(frozen=True, eq=False)
class Filter(ABC):
    n_features: int
    #: Its number in compiled code.
    code: ClassVar[int]

    @property
    @abstractmethod
    def words(self) -> int:
        """32-bit words in a packed vector. Each takes one instruction for a row and a panel."""

    @property
    @abstractmethod
    def error(self) -> float:
        """ε."""

    @property
    @abstractmethod
    def packing_cycles(self) -> float:
        """For one row, beyond bringing it into the frame."""

    @property
    def basis(self) -> Array | None:
        return None

    def doubt(self, probes: Array, centres: Array) -> Array:
        """About how far the lower bound falls short, for each of `probes` and each centre."""
        return self.error * (squared_norms(probes)[:, None] + squared_norms(centres))


def squared_norms(vectors: Array) -> Array:
    return (vectors * vectors).sum(axis=1)


def float32_error(n_terms: int) -> float:
    steps = (n_terms + 22) * U
    return steps / (1 - steps)


class Float32(Filter):
    code = FLOAT32
    packing_cycles = 0

    @property
    def words(self) -> int:
        return self.n_features

    @property
    def error(self) -> float:
        return float32_error(self.n_features)


_Q = 32_760.0


class Int16(Filter):
    code = INT16

    @property
    def words(self) -> int:
        return ceil_div(self.n_features, 2)

    @property
    def error(self) -> float:
        eta = math.sqrt(self.n_features) / 2 / _Q
        return 2 * eta + eta * eta + 34 * U

    @property
    def packing_cycles(self) -> float:
        return self.n_features / 8 + 25


@intrinsic
def _round_to_int16(_: Any, values: Any, factor: Any, out: Any) -> Any:
    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(context, build)
        source = v.data(values, arguments[0])
        target = build.bitcast(v.data(out, arguments[2]), I16.as_pointer())
        length = v.length(values, arguments[0], 0)
        with cgutils.for_range_slice(build, I64(0), length, I64(LANES)) as (start, _):
            lanes = build.fmul(v.load(v.at(source, start), F32), v.spread(arguments[1]))
            bits = build.bitcast(build.fadd(lanes, v.spread(ROUNDER)), ir.VectorType(I32, LANES))
            v.store(build.trunc(bits, ir.VectorType(I16, LANES)), v.at(target, start))

    return types.void(values, types.float32, out), generate


@inlined
def to_int16(values: Array, norm: float, out: Array) -> float:
    """Round what `to_frame` wrote, in whole vectors, and return the size of a step."""
    unit = math.sqrt(max(norm, SMALLEST_NORM)) * (1 / _Q)
    _round_to_int16(values, np.float32(1 / unit), out)
    return unit


_STEPS, _RAISE = 127, 128
#: With more features, a sum of products could pass 2³¹.
MOST_FEATURES = 2**16
_MARGIN = np.float32(1 + 2.0**-8)
#: The frame's grid has no smaller value but zero.
_LEAST_VALUE = 2.0**-61


class Int8(Filter):
    code = INT8
    error = 34 * U

    @property
    def words(self) -> int:
        return ceil_div(self.n_features, 4)

    @property
    def packing_cycles(self) -> float:
        return self.n_features / 4 + 35

    def doubt(self, probes: Array, centres: Array) -> Array:
        rounding = math.sqrt(self.n_features / 12)  # In steps, if it is uniform.
        row_steps, steps = (
            np.abs(v).max(axis=1) / _STEPS + _LEAST_VALUE for v in (probes, centres)
        )
        longest = (np.sqrt(squared_norms(centres)) / steps).max()
        doubts = rounding * (row_steps * longest + np.sqrt(squared_norms(probes)))
        return 2 * doubts[:, None] * steps


@intrinsic
def _round_to_int8(_: Any, values: Any, out: Any) -> Any:
    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        v, integers = Vectors(context, build), ir.VectorType(I32, LANES)
        source, length = v.data(values, arguments[0]), v.length(values, arguments[0], 0)
        target = build.bitcast(v.data(out, arguments[1]), I8.as_pointer())
        # Without the sign, floats order as their bit patterns do, and integers compare faster.
        largest = v.variable(build.bitcast(v.spread(F32(_LEAST_VALUE)), integers))
        with cgutils.for_range_slice(build, I64(0), length, I64(LANES)) as (start, _):
            sizes = build.and_(v.load(v.at(source, start), I32), v.spread(I32(2**31 - 1)))
            both = [sizes, build.load(largest)]
            build.store(v.call(f"llvm.smax.v{LANES}i32", integers, both), largest)
        top = v.call(f"llvm.vector.reduce.smax.v{LANES}i32", I32, [build.load(largest)])
        top = build.bitcast(top, F32)
        factor = v.spread(build.fdiv(F32(_STEPS), top))
        rounder = v.spread(build.fadd(ROUNDER, F32(_RAISE)))
        total = v.variable(v.spread(F32(0)))
        with cgutils.for_range_slice(build, I64(0), length, I64(LANES)) as (start, _):
            steps = build.fmul(v.load(v.at(source, start), F32), factor)
            raised = build.fadd(steps, rounder)
            lowest_bytes = build.trunc(build.bitcast(raised, integers), ir.VectorType(I8, LANES))
            v.store(lowest_bytes, v.at(target, start))
            lost = build.fsub(steps, build.fsub(raised, rounder))
            build.store(v.multiply_add(lost, lost, build.load(total)), total)
        found = [build.fmul(top, F32(1 / _STEPS)), v.sum_lanes(build.load(total))]
        return context.make_tuple(build, signature.return_type, found)

    return types.UniTuple(types.float32, 2)(values, out), generate


@inlined
def row_to_int8(values: Array, norm: float, row: Array) -> None:
    """Round what `to_frame` wrote into a packed row, in whole vectors."""
    unit, lost = _round_to_int8(values, row[WORDS:])
    row[UNIT], row[ROUNDING], row[LENGTH] = unit, unit * np.sqrt(lost), np.sqrt(np.float32(norm))


@inlined
def doubt_of(book: Packed, row: Array) -> float:
    return (row[ROUNDING] * book.extremes[0] + row[LENGTH] * book.extremes[1]) * _MARGIN


@inlined
def centre_to_int8(book: Packed, values: Array, slot: int, out: Array) -> float:
    """Round what `to_frame` wrote for a centre, and return the step."""
    unit, lost = _round_to_int8(values, out)
    raised, total, squares = out.view(np.uint8), 0, 0
    for j in range(len(raised)):
        integer = np.int32(raised[j]) - _RAISE
        total, squares = total + int(integer), squares + int(integer * integer)
        raised[j] = integer
    book.offsets[slot] = -_RAISE * total
    book.extremes[0] = max(book.extremes[0], math.sqrt(squares))
    book.extremes[1] = max(book.extremes[1], math.sqrt(lost))
    return unit


#: Rounds of subspace iteration. Where the spectrum falls fast enough to be of use, two find it.
_ROUNDS = 2
#: A row of which a smaller share of the square is left may be only rounding.
_LEAST_LEFT = 2.0**-60


def leading_components(centres: Array, count: int) -> Array:
    """Orthonormal rows that span most of the centres. Any others would cost only speed."""
    components = centres[:: len(centres) // count][:count]
    for _ in range(_ROUNDS):
        components = _orthonormal(products(products(components, centres), centres.T))
    return components


def _orthonormal(rows: Array) -> Array:
    """By Gram and Schmidt, since LAPACK would leave its threads spinning. A row may become zero."""
    found = np.zeros(rows.shape)
    for i, row in enumerate(rows / (np.abs(rows).max() or 1)):
        before = np.square(row).sum()
        for _ in range(2):  # The second round removes what rounding left of the earlier rows.
            row = row - np.einsum("i,ij", np.einsum("ij,j", found[:i], row), found[:i])
        if (after := np.square(row).sum()) > _LEAST_LEFT * before + _LEAST_LEFT**4:
            found[i] = row / np.sqrt(after)
    return found


@dataclass(frozen=True, eq=False)
class Leading(Filter):
    components: Array  #: One fewer than fills whole panels.
    code = LEADING

    @property
    def words(self) -> int:
        return len(self.components) + 1

    @property
    def error(self) -> float:
        eta = math.sqrt(self.words) * float32_error(ceil_div(self.n_features, 4))
        return 3 * eta + float32_error(self.words)

    @property
    def packing_cycles(self) -> float:
        return self.n_features * self.words / LANES + 40

    @property
    def basis(self) -> Array:
        rows = np.vstack([self.components, np.zeros(self.n_features)])
        panels = aligned((self.words // LANES, self.n_features, LANES), np.float32)
        panels[:] = rows.reshape(-1, LANES, self.n_features).swapaxes(1, 2)
        return panels

    def doubt(self, probes: Array, centres: Array) -> Array:
        rest_of_probes, rest = (
            v - products(products(v, self.components), self.components.T) for v in (probes, centres)
        )
        bound = np.sqrt(squared_norms(rest_of_probes)[:, None] * squared_norms(rest))
        return 2 * (bound - products(rest_of_probes, rest)) + 2 * super().doubt(probes, centres)


@inlined
def to_components(book: Packed, values: Array, norm: float, out: Array) -> None:
    """Of what `to_frame` wrote."""
    kept = project(book.basis, values, out)
    out[len(book.basis) * LANES - 1] = math.sqrt(max(norm - kept, 0.0) + book.error * norm)


#: Enough to tell a filter that leaves one candidate from one that leaves several.
_PROBES = 16
#: Centres that are appraised: so many of those nearest the probes, and so many that stand for all.
_MOST_CENTRES = 512
#: Comparisons follow a panel's products.
PANEL_CYCLES = 6
#: A row in doubt takes branches that the CPU cannot foresee.
_DOUBT_CYCLES = 200
#: Measuring a centre waits for memory, besides half a cycle for each feature.
_MEASURING_CYCLES = 80
_LEADING_WORDS = (LANES, 2 * LANES, 4 * LANES)
#: The leading components are tried if they leave at most this share of the features, and if there
#: are so many centres for each: projecting a row costs as much as a centre for each.
_LEADING_SHARE, _CENTRES_PER_COMPONENT = 1 / 4, 8
#: With fewer groups, ruling some out cannot save much.
FEWEST_TO_RULE_OUT = 4
#: The share of the panels that a row meets, if distant groups are ruled out.
_NEAR_SHARE = 1 / 4


class Choice(NamedTuple):
    filter: Filter
    doubtful_share: float  #: Of the rows.
    is_spread_out: bool  #: Whether most centres are far from any one, beside its neighbour.


def choose_filter(centres: Array, keeps_rows: bool, panels_met: float | None = None) -> Choice:
    """`centres` are in the frame. `keeps_rows` says that rows are packed once for many searches."""
    k, d = centres.shape
    places = np.arange(0, k, ceil_div(k, _PROBES))
    probes = centres[places]
    gaps = costs(centres, probes).T.copy()
    gaps[gaps == 0] = np.inf  # A probe's own centre, and its twins.
    nearest = gaps.min(axis=1, keepdims=True)
    if not np.isfinite(nearest).all():
        return Choice(Float32(d), 0, False)
    is_spread_out = bool(np.mean(gaps > 9 * nearest) > 0.5)
    near, counts = _appraised_centres(gaps)
    panels = ceil_div(k, LANES)
    met = panels_met or (max(min(panels, 4), panels * _NEAR_SHARE) if is_spread_out else panels)

    def appraised(filter_: Filter) -> tuple[float, Choice]:
        doubt = 2 * filter_.doubt(probes, centres[near])
        # Rows also lie between centres, where the gap to the second is smaller than a probe's.
        between = np.minimum(1, 2 * doubt[range(len(probes)), gaps[:, near].argmin(1)] / nearest.T)
        rivals = ((gaps[:, near] - doubt <= nearest) * counts).sum(axis=1) - 1 + between[0]
        doubtful = float(np.minimum(rivals, 1).mean())
        measured = rivals.mean() + (1 if filter_.code == LEADING else doubtful)
        panel = filter_.words + PANEL_CYCLES
        cycles = met * panel + filter_.packing_cycles * (not keeps_rows)
        cycles += doubtful * (_DOUBT_CYCLES + 2 * min(panels, 4) * panel)
        return cycles + measured * (d / 2 + _MEASURING_CYCLES), Choice(
            filter_, doubtful, is_spread_out
        )

    return min(map(appraised, _filters_for(centres)), key=lambda appraisal: appraisal[0])[1]


def _appraised_centres(gaps: Array) -> tuple[Array, Array]:
    """Their numbers, and for how many centres each stands."""
    k, per_probe = gaps.shape[1], _MOST_CENTRES // _PROBES
    counts, stride = np.zeros(k), ceil_div(k, _MOST_CENTRES)
    counts[::stride] = stride
    if stride > 1:
        counts[np.argpartition(gaps, per_probe)[:, :per_probe]] = 1
    return np.flatnonzero(counts), counts[counts > 0]


def coarsest_filter(n_features: int) -> Filter:
    return list(_whole_filters(n_features))[-1]


def _whole_filters(d: int) -> Iterator[Filter]:
    yield Float32(d)
    if HAS_PAIR_PRODUCTS and d >= LANES:
        yield Int16(d)
    if HAS_QUAD_PRODUCTS and LANES <= d <= MOST_FEATURES:
        yield Int8(d)


def _filters_for(centres: Array) -> Iterator[Filter]:
    k, d = centres.shape
    yield from _whole_filters(d)
    most = min(d * _LEADING_SHARE, k / _CENTRES_PER_COMPONENT)
    if sizes := [words for words in _LEADING_WORDS if words <= most]:
        components = leading_components(centres[:: ceil_div(k, _MOST_CENTRES)], sizes[-1] - 1)
        yield from (Leading(d, components[: words - 1]) for words in sizes)
