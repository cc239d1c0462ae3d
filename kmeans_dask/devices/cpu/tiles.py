"""The filter's innermost step: a tile of rows against panels of centres, in registers.

A panel holds `LANES` centres, one to a lane, as 32-bit words: one float32 feature or two int16
features each. A row's word is spread over the lanes and multiplied in. Rows are reached through
a queue of indices, so any scattered subset of them runs as dense tiles. No distance is stored:
only each row's two smallest values, and the slot of the smallest, leave the registers.
"""

import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.devices.cpu.vectors import F32, I32, I64, LANES, TILE_ROWS, Vectors

#: Two float32 panels at once halve the loads per product, and need AVX-512's 32 registers.
_TWO_ABREAST = TILE_ROWS == 8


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


class _Tile:
    """Emits the code for the `TILE_ROWS` rows at one place in a batch's queue."""

    def __init__(self, v: Vectors, signature: Any, arguments: Any, pairs: bool) -> None:
        self.v, self.pairs, build = v, pairs, v.builder
        self.arrays = v.fields(signature.args[0], arguments[0])
        self.arrays |= v.fields(signature.args[1], arguments[1])
        self.place = arguments[2]
        self.n_words = v.length(*self.arrays["words"], axis=1)
        queue = v.at(self.data("queue"), self.place)
        self.rows = [build.zext(build.load(v.at(queue, r)), I64) for r in range(TILE_ROWS)]

    def data(self, name: str) -> Any:
        return self.v.data(*self.arrays[name])

    def products(self, panels: list[Any]) -> list[list[Any]]:
        """By panel and row, the dot products with the panel's centres."""
        v, build = self.v, self.v.builder
        element = I32 if self.pairs else F32
        rows = [v.at(self.data("words"), row, self.n_words) for row in self.rows]
        centres = [v.at(self.data("panels"), panel, self.n_words, LANES) for panel in panels]
        zeros = ir.Constant(ir.VectorType(element, LANES), None)
        totals = [[v.variable(zeros) for _ in panels] for _ in rows]
        with cgutils.for_range(build, self.n_words) as loop:
            columns = [v.load(v.at(panel, loop.index, LANES), element) for panel in centres]
            for row, by_panel in zip(rows, totals, strict=True):
                word = v.spread(build.load(v.at(row, loop.index)))
                for column, total in zip(columns, by_panel, strict=True):
                    so_far = build.load(total)
                    if self.pairs:
                        build.store(build.add(so_far, v.pair_products(word, column)), total)
                    else:
                        build.store(v.multiply_add(word, column, so_far), total)
        return [list(map(build.load, by_row)) for by_row in zip(*totals, strict=True)]

    def values(self, panel: Any, products: list[Any]) -> list[_TwoBest]:
        """`bias - 2 x·c` for each row, with the slots that the lanes stand for."""
        v, build = self.v, self.v.builder
        bias = v.load(v.at(self.data("bias"), panel, LANES), F32)
        start = v.spread(build.trunc(build.mul(panel, I64(LANES)), I32))
        slots = build.add(start, v.constant(I32, range(LANES)))
        if not self.pairs:
            return [_TwoBest(build.fadd(product, bias), None, slots) for product in products]
        centre_units = v.load(v.at(self.data("centre_unit"), panel, LANES), F32)
        row_units = (v.spread(build.load(v.at(self.data("row_unit"), row))) for row in self.rows)
        scaled = (
            build.fmul(build.sitofp(product, bias.type), unit)
            for product, unit in zip(products, row_units, strict=True)
        )
        return [_TwoBest(v.multiply_add(x, centre_units, bias), None, slots) for x in scaled]

    def best_of(self, first: Any, count: int) -> list[_TwoBest]:
        """For each row, over `count` panels that share the loads of its words."""
        panels = [self.v.builder.add(first, I64(i)) for i in range(count)]
        by_row = zip(*map(self.values, panels, self.products(panels)), strict=True)
        return [functools.reduce(functools.partial(_merge, self.v), row) for row in by_row]

    def scan(self, start: Any, stop: Any) -> None:
        build = self.v.builder
        alone = build.icmp_signed("==", build.add(start, I64(1)), stop)
        with build.if_else(alone) as (one_panel, several):
            with one_panel:
                self.store(self.best_of(start, 1))
            with several:
                self.store(self.best_between(start, stop))

    def best_between(self, start: Any, stop: Any) -> list[_TwoBest]:
        v, build = self.v, self.v.builder
        nothing = v.constant(F32, [float("inf")] * LANES)
        empty = _TwoBest(nothing, nothing, v.constant(I32, [0] * LANES))
        kept = [list(map(v.variable, empty)) for _ in self.rows]
        for count in (2, 1) if _TWO_ABREAST and not self.pairs else (1,):
            end = build.sub(stop, build.srem(build.sub(stop, start), I64(count)))
            with cgutils.for_range_slice(build, start, end, I64(count)) as (panel, _):
                for variables, new in zip(kept, self.best_of(panel, count), strict=True):
                    merged = _merge(v, _TwoBest(*map(build.load, variables)), new)
                    for value, variable in zip(merged, variables, strict=True):
                        build.store(value, variable)
            start = end
        return [_TwoBest(*map(build.load, variables)) for variables in kept]

    def store(self, rows: list[_TwoBest]) -> None:
        for name, vector in _across_lanes(self.v, rows)._asdict().items():
            self.v.store(vector, self.v.at(self.data(name), self.place))


def _tile_scan(pairs: bool) -> Any:
    @intrinsic
    def scan(_: Any, book: Any, batch: Any, place: Any, start: Any, stop: Any) -> Any:
        """Fill `batch.first`, `.second` and `.slot` at `place`, from panels `start` to `stop`."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            _Tile(Vectors(context, builder), signature, arguments, pairs).scan(*arguments[3:])

        return types.void(book, batch, types.int64, types.int64, types.int64), generate

    return scan


scan_float32_tile = _tile_scan(pairs=False)
scan_int16_tile = _tile_scan(pairs=True)


@intrinsic
def dot_product(_: Any, row: Any, centre: Any) -> Any:
    """With features in the lanes. `centre` ends in zeros, which cancel what follows the row."""

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        v, lanes = Vectors(context, build), 2 * LANES
        total, length = v.variable(v.spread(F32(0), lanes)), v.length(row, arguments[0], 0)
        with cgutils.for_range_slice(build, I64(0), length, I64(lanes)) as (start, _):
            places = (v.at(data, start) for data in map(v.data, signature.args, arguments))
            a, b = (v.load(place, F32, lanes) for place in places)
            build.store(v.multiply_add(a, b, build.load(total)), total)
        return v.sum_lanes(build.load(total))

    return types.float32(row, centre), generate
