"""The filters' inner loops: a tile of rows against panels of centres, computed in registers.

As in a BLAS matrix product, the centres are packed in *panels*. A panel holds `LANES` centres, one
in each SIMD lane, and a centre's position among all the panels is its *slot*. Values are stored in
32-bit *words*: one float32, two int16 or four int8 each. Each word of a row is broadcast to all
lanes and multiplied with the panel. Rows are addressed through a list of indices, so a scattered
subset of them runs as fast as adjacent ones.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from kmeans_dask.backends.cpu.simd import (
    F32,
    HAS_SHORT_SUMS,
    I16,
    I32,
    I64,
    LANES,
    RUN_WORDS,
    SHORTS,
    TILE_ROWS,
    Int,
    Single,
    Vectors,
    vector_code,
)
from kmeans_dask.backends.reference.arrays import Array

#: The kinds of filter. The PCA filter multiplies in float32.
FLOAT32, PCA, INT16, INT8 = range(4)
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
    is_transposed: bool  #: Whether rows first go through `transposed.py`.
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
    wins = v.builder.fcmp_ordered("<", b.first, a.first)
    second = v.larger(a.first, b.first)
    for other in (a.second, b.second):
        second = second if other is None else v.smaller(second, other)
    return _TwoBest(v.smaller(b.first, a.first), second, v.builder.select(wins, b.slot, a.slot))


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


def _add_products(v: Vectors, arithmetic: int, word: Any, column: Any, total: Any) -> None:
    """Emit code that multiplies one 32-bit word of a row with the same word of 16 centres.

    `word` points to the row's word, and the vector `column` holds the centres' words. The products
    are added to the variable `total`. `arithmetic` is `FLOAT32`, `INT16` or `INT8`, and says what a
    word holds.
    """
    add = {FLOAT32: v.multiply_add, INT16: v.add_pair_products, INT8: v.add_quad_products}
    build = v.builder
    lanes = v.broadcast(build.load(build.bitcast(word, column.type.element.as_pointer())))
    build.store(add[arithmetic](lanes, column, build.load(total)), total)


def _products_of_one_row(
    v: Vectors, arithmetic: int, words: Any, panel: Any, n_words: Any, initial: Any
) -> Any:
    """Return the vector `initial` plus the dot products of one row with the centres of a panel.

    `words` points to the row's `n_words` 32-bit words. `arithmetic` is `FLOAT32`, `INT16` or
    `INT8`, and says what a word holds.
    """
    build, zeros = v.builder, ir.Constant(initial.type, None)
    totals = [v.variable(zeros if i else initial) for i in range(_PARTIAL_SUMS)]

    def add(place: Any, total: Any) -> None:
        column = v.load(v.at(panel, place, LANES), F32 if arithmetic == FLOAT32 else I32)
        _add_products(v, arithmetic, v.at(words, place), column, total)

    whole = build.and_(n_words, I64(-_PARTIAL_SUMS))
    with v.loop(0, whole, _PARTIAL_SUMS) as place:
        for i, total in enumerate(totals):
            add(build.add(place, I64(i)), total)
    for i, total in enumerate(totals[:-1]):
        place = build.add(whole, I64(i))
        with build.if_then(build.icmp_signed("<", place, n_words)):
            add(place, total)
    plus = build.fadd if arithmetic == FLOAT32 else build.add
    return functools.reduce(plus, map(build.load, totals))


class _Tile:
    """An emitter of the code that bounds the distances from a few rows to the centres of `book`.

    The rows are those at `indices` in `packed`, which holds rows in the filter's format. `batch`
    supplies their error bounds for the int8 filter.
    """

    def __init__(self, v: Vectors, book: Any, packed: Any, batch: Any, indices: list[Any]) -> None:
        self.v, self.book = v, book
        self.rows = [v.at(packed.data, index, packed.shape[1]) for index in indices]
        self.int8_errors = batch and [v.at(batch.int8_error.data, index) for index in indices]
        self.arithmetic = FLOAT32

    def for_each_arithmetic(self, emit: Callable[[], None]) -> None:
        """Emit a branch for each number type of the filters: float32, int16 and int8.

        `emit` is called once for each branch to write its code, with `self.arithmetic` set to its
        type. At run time, the codebook's filter selects the branch.
        """
        build = self.v.builder
        floats, done = build.append_basic_block(), build.append_basic_block()
        switch = build.switch(self.book.filter, floats)
        for arithmetic in (FLOAT32, INT16, INT8):
            block = floats if arithmetic == FLOAT32 else build.append_basic_block()
            switch.add_case(I64(arithmetic), block)
            build.position_at_end(block)
            self.arithmetic = arithmetic
            emit()
            build.branch(done)
        build.position_at_end(done)

    def by_slot(self, array: Any, panel: Any) -> Any:
        """Load one panel's values from an array of the codebook that is indexed by slot."""
        return self.v.load(self.v.at(array.data, panel, LANES), F32)

    def term(self, row: Any, column: int) -> Any:
        """Load the number in `column` of a packed row, such as `BIAS`, into every lane."""
        return self.v.broadcast(self.v.builder.load(self.v.at(row, column)))

    def products(self, panels: list[Any]) -> list[list[Any]]:
        """Return the rows' dot products with the panels at these indices, as `result[panel][row]`.

        Each entry is a vector with one lane for each centre of the panel.
        """
        v, build, n_words = self.v, self.v.builder, self.book.panels.shape[1]
        zeros = v.broadcast(F32(0) if self.arithmetic == FLOAT32 else I32(0))
        if self.arithmetic != INT8:
            return self._sums(panels, I64(0), n_words, [zeros] * len(panels))
        offsets, [panel] = self.book.offsets, panels
        runs = v.at(offsets.data, panel, *offsets.shape[1:])
        if not HAS_SHORT_SUMS:
            return self._sums(panels, I64(0), n_words, [v.load(runs, I32)])
        totals, ones = [v.variable(zeros) for _ in self.rows], ir.Constant(SHORTS, 1)
        with v.loop(0, offsets.shape[1]) as run:
            first, start = build.mul(run, I64(RUN_WORDS)), v.at(runs, run, 2 * LANES)
            count = v.call("llvm.smin.i64", I64, [build.sub(n_words, first), I64(RUN_WORDS)])
            [sums] = self._sums(panels, first, count, [v.load(start, I16, 2 * LANES)])
            for short, total in zip(sums, totals, strict=True):
                build.store(v.add_pair_products(short, ones, build.load(total)), total)
        return [list(map(build.load, totals))]

    def _sums(
        self, panels: list[Any], first: Any, count: Any, starts: list[Any]
    ) -> list[list[Any]]:
        """Return the rows' dot products with the panels, over `count` words from word `first` on.

        The result is indexed by panel and row. `starts` holds each panel's initial sums.
        """
        v, n_words = self.v, self.book.panels.shape[1]
        element = F32 if self.arithmetic == FLOAT32 else I32
        words = [v.at(v.at(row, WORDS), first) for row in self.rows]
        data = v.at(self.book.panels.data, first, LANES)
        centres = [v.at(data, panel, n_words, LANES) for panel in panels]
        if len(words) == 1:
            return [
                [_products_of_one_row(v, self.arithmetic, words[0], panel, count, start)]
                for panel, start in zip(centres, starts, strict=True)
            ]
        totals = [list(map(v.variable, starts)) for _ in words]
        with v.loop(0, count) as word:
            columns = [v.load(v.at(panel, word, LANES), element) for panel in centres]
            for row, by_panel in zip(words, totals, strict=True):
                for column, total in zip(columns, by_panel, strict=True):
                    _add_products(v, self.arithmetic, v.at(row, word), column, total)
        return [list(map(v.builder.load, by_row)) for by_row in zip(*totals, strict=True)]

    def values(self, panel: Any, products: list[Any]) -> list[Any]:
        """Turn each row's dot products with one panel into lower bounds on the squared distances.

        The term that depends only on the row (`BIAS`) is not added yet, because it does not change
        which centre is best.
        """
        v, build, bias = self.v, self.v.builder, self.by_slot(self.book.bias, panel)
        if self.arithmetic == FLOAT32:
            return [build.fadd(product, bias) for product in products]
        centre_steps, found = self.by_slot(self.book.steps, panel), []
        for row, error, product in zip(self.rows, self.int8_errors, products, strict=True):
            product = build.sitofp(product, bias.type)
            most = v.multiply_add(product, self.term(row, STEP), self.term(error, 0))
            found.append(v.multiply_add(most, centre_steps, bias))
        return found

    def write_bounds(self, start: Any, stop: Any, out: Any) -> None:
        """Write the squared lower bounds for panels `start` to `stop` to `out[row, slot]`."""
        v = self.v
        with v.loop(start, stop) as panel:
            values = self.values(panel, self.products([panel])[0])
            for r, (row, value) in enumerate(zip(self.rows, values, strict=True)):
                target = v.at(v.at(out.data, r, out.shape[1]), panel, LANES)
                v.store(v.builder.fadd(value, self.term(row, BIAS)), target)

    def best_of(self, first: Any, count: int) -> list[_TwoBest]:
        """Return each row's two smallest `values` per lane, in `count` panels from `first` on.

        The panels are multiplied together in one loop, so that each row is loaded only once.
        """
        v, build = self.v, self.v.builder
        panels, by_panel = [build.add(first, I64(i)) for i in range(count)], []
        for panel, products in zip(panels, self.products(panels), strict=True):
            start = v.broadcast(build.trunc(build.mul(panel, I64(LANES)), I32))
            slots = build.add(start, v.constant(I32, range(LANES)))
            by_panel.append([_TwoBest(x, None, slots) for x in self.values(panel, products)])
        merge = functools.partial(_merge, v)
        return [functools.reduce(merge, row) for row in zip(*by_panel, strict=True)]

    def best_between(self, start: Any, stop: Any) -> list[_TwoBest]:
        """Return each row's two smallest `values` per lane, in panels `start` to `stop`."""
        v, build = self.v, self.v.builder
        infinity = v.constant(F32, [float("inf")] * LANES)
        slots = v.broadcast(build.trunc(build.mul(start, I64(LANES)), I32))
        running = [list(map(v.variable, (infinity, infinity, slots))) for _ in self.rows]
        for count in (2, 1) if _TWO_PANELS_FIT and self.arithmetic == FLOAT32 else (1,):
            end = build.sub(stop, build.srem(build.sub(stop, start), I64(count)))
            with v.loop(start, end, count) as panel:
                for variables, new in zip(running, self.best_of(panel, count), strict=True):
                    merged = _merge(v, _TwoBest(*map(build.load, variables)), new)
                    for value, variable in zip(merged, variables, strict=True):
                        build.store(value, variable)
            start = end
        return [_TwoBest(*map(build.load, variables)) for variables in running]


@vector_code
def best_of_tile(
    v: Vectors, book: Any, packed: Any, batch: Any, place: Int, start: Int, stop: Int
) -> None:
    """Filter `TILE_ROWS` rows against the centres in panels `start` to `stop`.

    The rows are those of `packed` that `batch.queue` lists from position `place` on. No distance
    matrix is stored. Each row's two smallest squared lower bounds, without the row's own `BIAS`
    term, go to `batch.first` and `batch.second`. The slot of the smallest goes to `batch.slot`. All
    three are indexed by position in the queue.
    """
    queue = v.at(batch.queue.data, place)
    indices = [v.builder.zext(v.builder.load(v.at(queue, r)), I64) for r in range(TILE_ROWS)]
    tile = _Tile(v, book, packed, batch, indices)

    def emit() -> None:
        for name, vector in _across_lanes(v, tile.best_between(start, stop))._asdict().items():
            v.store(vector, v.at(getattr(batch, name).data, place))

    tile.for_each_arithmetic(emit)


@vector_code
def best_of_block(v: Vectors, book: Any, block: Any) -> None:
    """Do as `best_of_tile` for the first rows of `block` and all panels, in float32.

    The results go to `book.first`, `book.second` and `book.slot`.
    """
    tile = _Tile(v, book, block, None, list(map(I64, range(TILE_ROWS))))
    best = _across_lanes(v, tile.best_between(I64(0), book.panels.shape[0]))
    for name, vector in best._asdict().items():
        v.store(vector, getattr(book, name).data)


def _bounds_writer(n_rows: int) -> Any:
    """Return a SIMD function that bounds the squared distances from `n_rows` rows to centres.

    The function takes adjacent rows and a range of panels, and writes a lower bound for each row
    and centre.
    """

    @vector_code
    def write(
        v: Vectors, book: Any, packed: Any, batch: Any, first: Int, start: Int, stop: Int, out: Any
    ) -> None:
        """Write lower bounds on the squared distances to the centres in panels `start` to `stop`.

        The bounds for row `first + r` of `packed` go to `out[r, slot]`, for each r below `n_rows`.
        """
        indices = [v.builder.add(first, I64(r)) for r in range(n_rows)]
        tile = _Tile(v, book, packed, batch, indices)
        tile.for_each_arithmetic(lambda: tile.write_bounds(start, stop, out))

    return write


bounds_of_row, bounds_of_tile = _bounds_writer(1), _bounds_writer(TILE_ROWS)


@vector_code
def project(v: Vectors, panels: Any, values: Any, out: Any) -> Single:
    """Write a vector's dot products with float32 panels to `out`. Return their sum of squares."""
    length, zeros = panels.shape[1], v.broadcast(F32(0))
    total = v.variable(zeros)
    with v.loop(0, panels.shape[0]) as p:
        panel = v.at(panels.data, p, length, LANES)
        products = _products_of_one_row(v, FLOAT32, values.data, panel, length, zeros)
        v.store(products, v.at(out.data, p, LANES))
        v.add_product(total, products, products)
    return v.sum_lanes(v.builder.load(total))
