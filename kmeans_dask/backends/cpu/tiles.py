"""The filter's innermost step: a tile of rows against panels of centres, in registers.

A panel holds `LANES` centres, one to a lane, as 32-bit words: one float32, two int16 or four int8
each. A row's word is spread over the lanes and multiplied in. Rows are reached through a queue of
indices, so any scattered subset of them runs as dense tiles.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.backends.cpu.rows import FLOAT32, INT8, INT16, LOW, UNIT, WORDS
from kmeans_dask.backends.cpu.simd import F32, I32, I64, LANES, TILE_ROWS, Vectors

#: Two float32 panels at once halve the loads per product, and need AVX-512's 32 registers.
_TWO_ABREAST = TILE_ROWS == 8
#: A lone row adds its products in so many runs, because each addition waits for the one before.
_RUNS = 4


class _TwoBest(NamedTuple):
    first: Any
    second: Any
    slot: Any


def _merge(v: Vectors, a: _TwoBest, b: _TwoBest) -> _TwoBest:
    wins = v.builder.fcmp_ordered("<", b.first, a.first)
    second = v.larger(a.first, b.first)
    for other in (a.second, b.second):
        second = second if other is None else v.smaller(second, other)
    return _TwoBest(v.smaller(b.first, a.first), second, v.builder.select(wins, b.slot, a.slot))


def _across_lanes(v: Vectors, rows: list[_TwoBest]) -> _TwoBest:
    """Reduce one vector per row to one lane per row, merging neighbouring lanes in rounds."""
    for _ in range(LANES.bit_length() - 1):
        lanes = rows[0].first.type.count * min(2, len(rows))
        pairs = zip(rows[::2], rows[1::2] or rows, strict=True)
        rows = [
            _merge(v, *(_alternate_lanes(v, a, b, range(odd, lanes, 2)) for odd in (0, 1)))
            for a, b in pairs
        ]
    return rows[0]


def _alternate_lanes(v: Vectors, a: _TwoBest, b: _TwoBest, lanes: range) -> _TwoBest:
    return _TwoBest(
        *(None if x is None else v.shuffle(x, y, lanes) for x, y in zip(a, b, strict=True))
    )


def _add_products(v: Vectors, arithmetic: int, word: Any, column: Any, total: Any) -> None:
    """`word` points to one, and `total` to a variable."""
    add = {FLOAT32: v.multiply_add, INT16: v.add_pair_products, INT8: v.add_quad_products}
    build = v.builder
    lanes = v.spread(build.load(build.bitcast(word, column.type.element.as_pointer())))
    build.store(add[arithmetic](lanes, column, build.load(total)), total)


def _lone_products(
    v: Vectors, arithmetic: int, words: Any, panel: Any, n_words: Any, start: Any
) -> Any:
    build = v.builder
    totals = [v.variable(ir.Constant(start.type, None) if run else start) for run in range(_RUNS)]

    def add(place: Any, total: Any) -> None:
        column = v.load(v.at(panel, place, LANES), start.type.element)
        _add_products(v, arithmetic, v.at(words, place), column, total)

    whole = build.and_(n_words, I64(-_RUNS))
    with cgutils.for_range_slice(build, I64(0), whole, I64(_RUNS)) as (place, _):
        for run, total in enumerate(totals):
            add(build.add(place, I64(run)), total)
    for run, total in enumerate(totals[:-1]):
        place = build.add(whole, I64(run))
        with build.if_then(build.icmp_signed("<", place, n_words)):
            add(place, total)
    return functools.reduce(
        build.fadd if arithmetic == FLOAT32 else build.add, map(build.load, totals)
    )


class _Tile:
    """Emits the code for some packed rows against a codebook's panels."""

    def __init__(
        self,
        v: Vectors,
        book: dict[str, tuple[Any, Any]],
        rows: list[Any],
        doubts: list[Any],
        arithmetic: int,
    ) -> None:
        self.v, self.book, self.rows, self.doubts = v, book, rows, doubts
        self.arithmetic = arithmetic
        self.n_words = v.length(*book["panels"], 1)
        self.element = F32 if arithmetic == FLOAT32 else I32

    def by_slot(self, name: str, panel: Any, element: Any = F32) -> Any:
        return self.v.load(self.v.at(self.v.data(*self.book[name]), panel, LANES), element)

    def term(self, row: Any, place: int) -> Any:
        return self.v.spread(self.v.builder.load(self.v.at(row, place)))

    def start(self, panel: Any) -> Any:
        if self.arithmetic == INT8:
            return self.by_slot("offsets", panel, I32)
        return ir.Constant(ir.VectorType(self.element, LANES), None)

    def products(self, panels: list[Any]) -> list[list[Any]]:
        """By panel and row, the dot products with the panel's centres."""
        v, build, n_words = self.v, self.v.builder, self.n_words
        words = [v.at(row, WORDS) for row in self.rows]
        centres = [v.at(v.data(*self.book["panels"]), panel, n_words, LANES) for panel in panels]
        starts = list(map(self.start, panels))
        if len(words) == 1:
            pairs = zip(centres, starts, strict=True)
            return [[_lone_products(v, self.arithmetic, words[0], c, n_words, s)] for c, s in pairs]
        totals = [list(map(v.variable, starts)) for _ in words]
        with cgutils.for_range(build, n_words) as loop:
            columns = [v.load(v.at(panel, loop.index, LANES), self.element) for panel in centres]
            for row, by_panel in zip(words, totals, strict=True):
                for column, total in zip(columns, by_panel, strict=True):
                    _add_products(v, self.arithmetic, v.at(row, loop.index), column, total)
        return [list(map(build.load, by_row)) for by_row in zip(*totals, strict=True)]

    def values(self, panel: Any, products: list[Any]) -> list[Any]:
        """For each row, the lower bounds without its own `low`."""
        v, build, bias = self.v, self.v.builder, self.by_slot("bias", panel)
        if self.arithmetic == FLOAT32:
            return [build.fadd(product, bias) for product in products]
        units, found = self.by_slot("centre_unit", panel), []
        for row, doubt, product in zip(self.rows, self.doubts, products, strict=True):
            steps = build.sitofp(product, bias.type)
            most = v.multiply_add(steps, self.term(row, UNIT), self.term(doubt, 0))
            found.append(v.multiply_add(most, units, bias))
        return found

    def write_bounds(self, start: Any, stop: Any, targets: list[Any]) -> None:
        """Each row's lower bounds, at their slots."""
        v, build = self.v, self.v.builder
        with cgutils.for_range_slice(build, start, stop, I64(1)) as (panel, _):
            values = self.values(panel, self.products([panel])[0])
            for row, value, target in zip(self.rows, values, targets, strict=True):
                v.store(build.fadd(value, self.term(row, LOW)), v.at(target, panel, LANES))

    def best_of(self, first: Any, count: int) -> list[_TwoBest]:
        """For each row, over `count` panels that share the loads of its words."""
        v, build = self.v, self.v.builder
        panels, by_panel = [build.add(first, I64(i)) for i in range(count)], []
        for panel, products in zip(panels, self.products(panels), strict=True):
            start = v.spread(build.trunc(build.mul(panel, I64(LANES)), I32))
            slots = build.add(start, v.constant(I32, range(LANES)))
            by_panel.append([_TwoBest(x, None, slots) for x in self.values(panel, products)])
        merge = functools.partial(_merge, v)
        return [functools.reduce(merge, row) for row in zip(*by_panel, strict=True)]

    def best_between(self, start: Any, stop: Any) -> list[_TwoBest]:
        v, build = self.v, self.v.builder
        nothing = v.constant(F32, [float("inf")] * LANES)
        kept = [
            list(map(v.variable, best._replace(second=nothing))) for best in self.best_of(start, 1)
        ]
        start = build.add(start, I64(1))
        for count in (2, 1) if _TWO_ABREAST and self.arithmetic == FLOAT32 else (1,):
            end = build.sub(stop, build.srem(build.sub(stop, start), I64(count)))
            with cgutils.for_range_slice(build, start, end, I64(count)) as (panel, _):
                for variables, new in zip(kept, self.best_of(panel, count), strict=True):
                    merged = _merge(v, _TwoBest(*map(build.load, variables)), new)
                    for value, variable in zip(merged, variables, strict=True):
                        build.store(value, variable)
            start = end
        return [_TwoBest(*map(build.load, variables)) for variables in kept]


def _for_the_filter(
    v: Vectors, signature: Any, arguments: Any, indices: list[Any], emit: Callable[[_Tile], None]
) -> None:
    """The arguments begin with a codebook, packed rows and a batch. `indices` make the tile."""
    build, book = v.builder, v.fields(signature.args[0], arguments[0])
    packed = signature.args[1], arguments[1]
    rows = [v.at(v.data(*packed), index, v.length(*packed, axis=1)) for index in indices]
    doubts = v.data(*v.fields(signature.args[2], arguments[2])["doubt"])
    doubts = [v.at(doubts, index) for index in indices]
    floats, done = build.append_basic_block(), build.append_basic_block()
    switch = build.switch(book["filter"][1], floats)
    for arithmetic in (FLOAT32, INT16, INT8):
        block = floats if arithmetic == FLOAT32 else build.append_basic_block()
        switch.add_case(I64(arithmetic), block)
        build.position_at_end(block)
        emit(_Tile(v, book, rows, doubts, arithmetic))
        build.branch(done)
    build.position_at_end(done)


@intrinsic
def scan_tile(_: Any, book: Any, packed: Any, batch: Any, place: Any, start: Any, stop: Any) -> Any:
    """The rows at `place` in the batch's queue, against the panels from `start` to `stop`.

    No distance is stored. Only each row's two smallest values, and the slot of the smallest, leave
    the registers: for `batch.first`, `.second` and `.slot`.
    """

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(context, build)
        arrays = v.fields(batch, arguments[2])
        queue = v.at(v.data(*arrays["queue"]), arguments[3])
        indices = [build.zext(build.load(v.at(queue, r)), I64) for r in range(TILE_ROWS)]

        def emit(tile: _Tile) -> None:
            best = _across_lanes(v, tile.best_between(*arguments[4:]))
            for name, vector in best._asdict().items():
                v.store(vector, v.at(v.data(*arrays[name]), arguments[3]))

        _for_the_filter(v, signature, arguments, indices, emit)

    return types.void(book, packed, batch, types.int64, types.int64, types.int64), generate


def _bounds_writer(n_rows: int) -> Any:
    @intrinsic
    def write(
        _: Any, book: Any, packed: Any, batch: Any, index: Any, start: Any, stop: Any, out: Any
    ) -> Any:
        """The squared lower bounds of rows from `index` on, by row of `out` and by slot."""

        def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
            v = Vectors(context, build)
            first, width = v.data(out, arguments[6]), v.length(out, arguments[6], 1)
            targets = [v.at(first, r, width) for r in range(n_rows)]
            indices = [build.add(arguments[3], I64(r)) for r in range(n_rows)]
            start, stop = arguments[4:6]
            _for_the_filter(
                v, signature, arguments, indices, lambda t: t.write_bounds(start, stop, targets)
            )

        return types.void(book, packed, batch, types.int64, types.int64, types.int64, out), generate

    return write


bounds_of_row, bounds_of_tile = _bounds_writer(1), _bounds_writer(TILE_ROWS)


@intrinsic
def project(_: Any, panels: Any, values: Any, out: Any) -> Any:
    """Write a vector's products with float32 panels, and return the sum of their squares."""

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        v = Vectors(context, build)
        first, source, target = map(v.data, signature.args, arguments)
        length, zeros = v.length(panels, arguments[0], 1), v.spread(F32(0))
        total = v.variable(zeros)
        with cgutils.for_range(build, v.length(panels, arguments[0], 0)) as loop:
            panel = v.at(first, loop.index, length, LANES)
            products = _lone_products(v, FLOAT32, source, panel, length, zeros)
            v.store(products, v.at(target, loop.index, LANES))
            build.store(v.multiply_add(products, products, build.load(total)), total)
        return v.sum_lanes(build.load(total))

    return types.float32(panels, values, out), generate
