"""The filters' inner loops: a tile of rows against panels of centres, computed in registers.

As in a BLAS matrix product, the centres are packed in *panels*. A panel holds `LANES` centres, one
in each SIMD lane, and a centre's position among all the panels is its *slot*. Values are stored in
32-bit *words*: one float32, two int16 or four int8 each. Each word of a row is broadcast to all
lanes and multiplied with the panel. Rows are addressed through a list of indices, so a scattered
subset of them runs as fast as adjacent ones.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from kmeans_dask.backends.cpu import simd
from kmeans_dask.backends.cpu.simd import F32, I32, I64, LANES, TILE_ROWS, Int, Vectors, vector_code
from kmeans_dask.backends.reference.arrays import Array

#: The kinds of filter. The PCA filter multiplies in float32.
FLOAT32, PCA, INT16, INT8 = range(4)
#: The number types in which the filters multiply.
_ARITHMETICS = FLOAT32, INT16, INT8
#: The columns of a packed row: five numbers, and then the row's words. `BIAS` and `SLACK` are the
#: row's terms of the bounds in `filters`. `STEP` is the quantisation step. Only the int8 filter has
#: `RESIDUAL` and `LENGTH`, which are the norms of the quantisation error and of the row.
BIAS, SLACK, STEP, RESIDUAL, LENGTH, WORDS = range(6)
#: Taking two float32 panels at once halves the loads per product, but needs AVX-512's 32 registers.
_TWO_PANELS_FIT = TILE_ROWS == 8
#: A single row adds its products into this many sums, because each add waits for the one before.
_PARTIAL_SUMS = 4


class Codebook(NamedTuple):
    """One iteration's centres, packed for a filter. `codebook.pack_codebook` builds it."""

    panels: Array  #: (panels, words, LANES): -2c in float32, or c quantised to integers.
    bias: Array  #: By slot: the centre's term of the lower bound.
    slack: Array  #: By slot: the centre's term of the difference between the two bounds.
    steps: Array  #: By slot: -2 times the centre's quantisation step.
    offsets: Array  #: By panel, run of words and lane: the initial sums of int8 products.
    ids: Array  #: By slot: the centre's index, or -1 if the slot is empty.
    starts: Array  #: Each group's first panel. The groups' means follow, as one more group.
    n_groups: int
    centres: Array  #: The centres as given, in float64.
    group_of: Array  #: By centre: the index of its group.
    origin: Array  #: The filter works on (x - origin) × scale.
    scale: float
    filter: int  #: `FLOAT32`, `PCA`, `INT16` or `INT8`.
    is_transposed: bool  #: Whether rows first go through the transposed filter.
    error: float  #: The filter's relative error bound, ε.
    underflow: float  #: The filter's absolute error bound, δ.
    basis: Array  #: The PCA filter's components, as panels.
    extremes: Array  #: The largest norm and quantisation error of an int8 centre, in its steps.


class _TwoBest(NamedTuple):
    """For each lane, the two smallest lower bounds so far and the slot of the smallest."""

    first: Any
    second: Any  #: None if only one value has been seen.
    slot: Any


def _merge(v: Vectors, a: _TwoBest, b: _TwoBest) -> _TwoBest:
    """Return, lane by lane, the two smallest values of `a` and `b`, and the smallest one's slot."""
    wins, second = b.first < a.first, v.larger(a.first, b.first)
    for other in (a.second, b.second):
        second = second if other is None else v.smaller(second, other)
    return _TwoBest(v.smaller(b.first, a.first), second, v.select(wins, b.slot, a.slot))


def _across_lanes(v: Vectors, rows: list[_TwoBest]) -> _TwoBest:
    """Return each row's two smallest values over all SIMD lanes, and the smallest one's slot.

    `rows` has one entry for each row. In the result, lane r belongs to row r.
    """

    def pick(a: _TwoBest, b: _TwoBest, lanes: range) -> _TwoBest:
        return _TwoBest(*(v.shuffle(x, y, lanes) for x, y in zip(a, b, strict=True)))

    for _ in range(LANES.bit_length() - 1):
        width = rows[0].first.type.count * min(2, len(rows))
        even, odd = range(0, width, 2), range(1, width, 2)
        pairs = zip(rows[::2], rows[1::2] or rows, strict=True)
        rows = [_merge(v, pick(a, b, even), pick(a, b, odd)) for a, b in pairs]
    return rows[0]


def _products_of_one_row(
    v: Vectors, add: Callable[..., Any], words: Any, panel: Any, n_words: Any, initial: Any
) -> Any:
    """Return the vector `initial` plus the dot products of one row with the centres of a panel.

    `words` points to the row's `n_words` 32-bit words. `add` multiplies words and adds the products
    to a sum, as `v.multiply_add` does for float32.
    """
    totals = [v.variable(initial.type(None) if i else initial) for i in range(_PARTIAL_SUMS)]

    def add_word(place: Any, total: Any) -> None:
        total.value = add(v.broadcast(words[place]), v.load(panel + place * LANES), total.value)

    whole = n_words & -_PARTIAL_SUMS
    with v.loop(0, whole, _PARTIAL_SUMS) as place:
        for i, total in enumerate(totals):
            add_word(place + i, total)
    for i, total in enumerate(totals[:-1]):
        with v.if_then(whole + i < n_words):
            add_word(whole + i, total)
    return sum((total.value for total in totals[1:]), totals[0].value)


class _Tile:
    """An emitter of the code that bounds the distances from a few rows to the centres of `book`.

    `arithmetic` is one of `_ARITHMETICS`. The rows are those at `ids` in `batch.packed`, which
    holds rows in the filter's format.
    """

    def __init__(self, v: Vectors, arithmetic: int, book: Any, batch: Any, ids: list[Any]) -> None:
        self.v, self.arithmetic, self.book, self.batch, self.ids = v, arithmetic, book, batch, ids
        self.rows = [batch.packed.data + batch.packed.shape[1] * i for i in ids]

    def products(self, panels: list[Any]) -> list[list[Any]]:
        """Return the rows' dot products with the panels at these indices, as `result[panel][row]`.

        Each entry is a vector with one lane for each centre of the panel.
        """
        v, n_words = self.v, self.book.panels.shape[1]
        zeros = v.broadcast(F32(0) if self.arithmetic == FLOAT32 else I32(0))
        if self.arithmetic != INT8:
            return self._sums(panels, 0, n_words, [zeros] * len(panels))
        offsets, [panel] = self.book.offsets, panels
        runs = offsets.data + math.prod(offsets.shape[1:], start=panel)
        if not simd.HAS_SHORT_SUMS:
            return self._sums(panels, 0, n_words, [v.load(runs)])
        totals = [v.variable(zeros) for _ in self.rows]
        with v.loop(0, offsets.shape[1]) as run:
            first, start = run * simd.RUN_WORDS, v.load(runs + run * 2 * LANES, 2 * LANES)
            [sums] = self._sums(panels, first, v.smaller(n_words - first, simd.RUN_WORDS), [start])
            for short, total in zip(sums, totals, strict=True):
                total.value = v.add_pair_products(short, simd.SHORTS(1), total.value)
        return [[total.value for total in totals]]

    def _sums(self, panels: list[Any], first: Any, count: Any, starts: list[Any]) -> list[Any]:
        """Return the rows' dot products with the panels, over `count` words from word `first` on.

        The result is indexed by panel and row. `starts` holds each panel's initial sums.
        """
        v, book, word_type = self.v, self.book, F32 if self.arithmetic == FLOAT32 else I32
        adders = {FLOAT32: v.multiply_add, INT16: v.add_pair_products, INT8: v.add_quad_products}
        add, data = adders[self.arithmetic], book.panels.data.cast("bitcast", word_type)
        words = [row.cast("bitcast", word_type) + WORDS + first for row in self.rows]
        centres = [data + first * LANES + panel * book.panels.shape[1] * LANES for panel in panels]
        if len(words) == 1:  # A single row takes one panel at a time.
            return [[_products_of_one_row(v, add, words[0], centres[0], count, starts[0])]]
        totals = [list(map(v.variable, starts)) for _ in words]
        with v.loop(0, count) as word:
            columns = [v.load(panel + word * LANES) for panel in centres]
            for row, by_panel in zip(words, totals, strict=True):
                for column, total in zip(columns, by_panel, strict=True):
                    total.value = add(v.broadcast(row[word]), column, total.value)
        return [[total.value for total in by_row] for by_row in zip(*totals, strict=True)]

    def values(self, panel: Any, products: list[Any]) -> list[Any]:
        """Turn each row's dot products with one panel into lower bounds on the squared distances.

        The term that depends only on the row (`BIAS`) is not added yet, because it does not change
        which centre is best.
        """
        v, bias = self.v, self.v.load(self.book.bias.data + panel * LANES)
        if self.arithmetic == FLOAT32:
            return [product + bias for product in products]
        centre_steps, found = v.load(self.book.steps.data + panel * LANES), []
        for row, i, product in zip(self.rows, self.ids, products, strict=True):
            error = self.batch.int8_error.data[i]
            most = v.multiply_add(product.cast("sitofp", F32), row[STEP], error)
            found.append(v.multiply_add(most, centre_steps, bias))
        return found

    def best_of(self, first: Any, count: int) -> list[_TwoBest]:
        """Return each row's two smallest `values` per lane, in `count` panels from `first` on.

        The panels are multiplied together in one loop, so that each row is loaded only once.
        """
        v, panels, by_panel = self.v, [first + i for i in range(count)], []
        for panel, products in zip(panels, self.products(panels), strict=True):
            slots = v.broadcast((panel * LANES).cast("trunc", I32)) + v.constant(I32, range(LANES))
            by_panel.append([_TwoBest(x, None, slots) for x in self.values(panel, products)])
        merge = functools.partial(_merge, v)
        return [functools.reduce(merge, row) for row in zip(*by_panel, strict=True)]

    def write_best(self, start: Any, stop: Any, place: Any) -> None:
        """Find each row's two smallest `values` in panels `start` to `stop`, and the best slot.

        They go to `batch.first`, `batch.second` and `batch.slot`, from position `place` on.
        """
        v, infinity = self.v, self.v.constant(F32, [math.inf] * LANES)
        slots = v.broadcast((start * LANES).cast("trunc", I32))
        running = [list(map(v.variable, (infinity, infinity, slots))) for _ in self.rows]
        for count in (2, 1) if _TWO_PANELS_FIT and self.arithmetic == FLOAT32 else (1,):
            end = stop - v.srem(stop - start, I64(count))
            with v.loop(start, end, count) as panel:
                found = self.best_of(panel, count)
                for (first, second, slot), new in zip(running, found, strict=True):
                    old = _TwoBest(first.value, second.value, slot.value)
                    first.value, second.value, slot.value = _merge(v, old, new)
            start = end
        best = _across_lanes(v, [_TwoBest(*(x.value for x in row)) for row in running])
        for name, vector in best._asdict().items():
            v.store(vector, getattr(self.batch, name).data + place)


@vector_code
def best_of_tile(v: Vectors, book: Any, batch: Any, place: Int, start: Int, stop: Int) -> None:
    """Filter `TILE_ROWS` rows against the centres in panels `start` to `stop`.

    The rows are those of `batch.packed` that `batch.queue` lists from position `place` on. No
    distance matrix is stored. Each row's two smallest squared lower bounds, without the row's own
    `BIAS` term, go to `batch.first` and `batch.second`. The slot of the smallest goes to
    `batch.slot`. All three are indexed by position in the queue.
    """
    indices = [(batch.queue.data + place)[r].cast("zext", I64) for r in range(TILE_ROWS)]
    for arithmetic in v.cases(book.filter, _ARITHMETICS):
        _Tile(v, arithmetic, book, batch, indices).write_best(start, stop, place)


@vector_code
def best_of_block(v: Vectors, block: Any, start: Int, stop: Int) -> None:
    """Do as `best_of_tile` for the first rows, in float32. `block` is both codebook and batch."""
    _Tile(v, FLOAT32, block, block, list(range(TILE_ROWS))).write_best(start, stop, 0)


def _bounds_writer(n_rows: int) -> Any:
    """Return a SIMD function that bounds the squared distances from `n_rows` rows to centres."""

    @vector_code
    def write(v: Vectors, book: Any, batch: Any, first: Int, start: Int, stop: Int) -> None:
        """Write lower bounds on the squared distances to the centres in panels `start` to `stop`.

        Those of row `first + r` go to `batch.bounds[r, slot]`, for each r below `n_rows`.
        """
        for arithmetic in v.cases(book.filter, _ARITHMETICS):
            tile = _Tile(v, arithmetic, book, batch, [first + r for r in range(n_rows)])
            with v.loop(start, stop) as panel:
                for r, value in enumerate(tile.values(panel, tile.products([panel])[0])):
                    target = batch.bounds.data + batch.bounds.shape[1] * r + panel * LANES
                    v.store(value + tile.rows[r][BIAS], target)

    return write


bounds_of_row, bounds_of_tile = _bounds_writer(1), _bounds_writer(TILE_ROWS)


@vector_code
def to_components(v: Vectors, book: Any, values: Any, norm: simd.Double, out: Any) -> None:
    """Write a vector's coordinates on the PCA filter's components to `out`.

    `norm` is the vector's squared norm. The entry after the coordinates gets an upper bound on the
    length of the part of the vector that they do not explain, as `filters.pca_filter` derives it.
    """
    (n_panels, d, _), zeros = book.basis.shape, v.broadcast(F32(0))
    explained = v.variable(zeros)
    with v.loop(0, n_panels) as p:
        panel = book.basis.data + p * d * LANES
        products = _products_of_one_row(v, v.multiply_add, values.data, panel, d, zeros)
        v.store(products, out.data + p * LANES)
        v.add_product(explained, products, products)
    rest = v.larger(norm - v.as_doubles(v.sum_lanes(explained.value)), 0) + book.error * norm
    (out.data + (n_panels * LANES - 1)).value = v.math("sqrt", rest).cast("fptrunc", F32)
