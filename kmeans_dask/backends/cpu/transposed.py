"""The float32 filter for few features and few centres, with rows in the SIMD lanes.

There a row's dot products cost less than packing it and comparing across lanes would. So rows are
transposed, and one is handled alone only if the filter cannot prove its label.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir

from kmeans_dask.backends.cpu import filters, simd
from kmeans_dask.backends.cpu.batch import TRANSPOSED_ROWS, BatchBuffers
from kmeans_dask.backends.cpu.compiler import inner
from kmeans_dask.backends.cpu.filters import DOWN, INSIDE, UP
from kmeans_dask.backends.cpu.rows import RawRows, RowReader
from kmeans_dask.backends.cpu.simd import F32, I32, I64, LANES, Int, Vectors, prefetch
from kmeans_dask.backends.cpu.tiles import Codebook
from kmeans_dask.backends.reference.arrays import Array

#: Centres that share each load of the rows. With one, the loads take longer than the products.
_CENTRES_AT_ONCE = 4


@inner
def label_most(book: Codebook, batch: BatchBuffers, rows: RawRows, count: int, gaps: Array) -> int:
    """Set `batch.label` for the first `count` rows in `batch.picked`, where the filter proves it.

    Their Hamerly's gaps go to `gaps`, unless that is empty. The undecided rows move to the front of
    `batch.picked`, in their order, and their count is returned.
    """
    picked, row_bytes = batch.picked, rows.n_features * rows.itemsize
    for spare in range(TRANSPOSED_ROWS):
        picked[count + spare] = picked[0]
    for place in range(0, count, TRANSPOSED_ROWS):
        for i in picked[place + TRANSPOSED_ROWS : min(place + 2 * TRANSPOSED_ROWS, count)]:
            prefetch(rows.raw, i * row_bytes)
        _transpose(book, batch, rows, place)
        _filter_columns(book, batch, place)
    n_undecided = 0
    for place in range(count):
        i, gap = picked[place], batch.first[place]
        batch.label[i] = batch.slot[place]
        if len(gaps):
            gaps[i] = gap
        if not gap > 0:
            picked[place], picked[n_undecided] = picked[n_undecided], i
            n_undecided += 1
    return n_undecided


@simd.vector_code
def _transpose(v: Vectors, book: Any, batch: Any, rows: Any, place: Int) -> None:
    """Scale the rows that `batch.picked` lists from `place` on into `batch.columns`."""
    build, d, reader = v.builder, rows.n_features, RowReader(v, rows, I64(0))

    def write(element: Any) -> None:
        with v.loop(0, I64(TRANSPOSED_ROWS), 8) as first:
            picked = v.at(v.at(batch.picked.data, place), first)
            starts = [build.mul(build.zext(build.load(v.at(picked, r)), I64), d) for r in range(8)]
            with v.loop(0, d) as j:
                x = reader.gather(element, [build.add(start, j) for start in starts])
                origin = v.broadcast(build.load(v.at(book.origin.data, j)), 8)
                x = filters.scaled_lanes(v, x, origin, book.scale, clip=True)
                target = v.at(v.at(batch.columns.data, j, TRANSPOSED_ROWS), first)
                v.store(build.fptrunc(x, ir.VectorType(F32, 8)), target)

    reader.by_type(write)


@simd.vector_code
def _filter_columns(v: Vectors, book: Any, batch: Any, place: Int) -> None:
    """Filter the rows in `batch.columns` against every centre.

    From `place` on, `batch.slot` gets each row's best centre, and `batch.first` a lower bound on
    how much farther every other centre is. The bounds are those of `filters`. Here ‖x‖² is summed
    in float32, and its error takes one more ε‖x‖² on each side.
    """
    build, d = v.builder, book.origin.shape[0]
    each_lane = functools.partial(v.broadcast, lanes=TRANSPOSED_ROWS)

    def sums_over_features(initial: list[Any], factor: Any) -> list[Any]:
        totals = list(map(v.variable, initial))
        with v.loop(0, d) as j:
            x = v.load(v.at(batch.columns.data, j, TRANSPOSED_ROWS), F32, TRANSPOSED_ROWS)
            for n, total in enumerate(totals):
                v.add_product(total, x, factor(n, j, x))
        return list(map(build.load, totals))

    def by_slot(array: Any, slot: Any) -> Any:
        return each_lane(build.load(v.at(array.data, slot)))

    zero, infinity = each_lane(F32(0)), each_lane(F32(np.inf))
    first, second, slack = (v.variable(infinity) for _ in range(3))
    label = v.variable(each_lane(I32(0)))
    with v.loop(0, book.group_of.shape[0], _CENTRES_AT_ONCE) as start:
        panel = v.at(book.panels.data, build.and_(start, I64(-LANES)), d)
        centres = v.at(panel, build.and_(start, I64(LANES - 1)))
        slots = [build.add(start, I64(n)) for n in range(_CENTRES_AT_ONCE)]
        values = sums_over_features(
            [by_slot(book.bias, slot) for slot in slots],
            lambda n, j, _: each_lane(build.load(v.at(v.at(centres, j, LANES), n))),
        )
        for slot, value in zip(slots, values, strict=True):
            best = build.load(first)
            wins = build.fcmp_ordered("<", value, best)
            for kept, array in ((label, book.ids), (slack, book.slack)):
                build.store(build.select(wins, by_slot(array, slot), build.load(kept)), kept)
            build.store(v.smaller(v.larger(value, best), build.load(second)), second)
            build.store(v.smaller(value, best), first)

    [norm] = sums_over_features([zero], lambda _, __, x: x)
    error, underflow = (each_lane(build.fptrunc(x, F32)) for x in (book.error, book.underflow))
    margin = build.fmul(v.multiply_add(norm, error, underflow), each_lane(F32(2)))

    def root(square: Any, factor: np.float32) -> Any:
        roots = v.call(f"llvm.sqrt.v{TRANSPOSED_ROWS}f32", zero.type, [v.larger(square, zero)])
        return build.fmul(roots, each_lane(F32(float(factor))))

    lower = root(build.fadd(build.load(second), build.fsub(norm, margin)), DOWN)
    upper = build.fadd(build.load(first), build.fadd(norm, margin))
    gap = build.fsub(lower, root(build.fadd(upper, build.load(slack)), UP))
    is_inside = build.fcmp_ordered("<", norm, each_lane(F32(INSIDE / 2)))
    gap = build.select(is_inside, build.fmul(gap, each_lane(F32(float(DOWN)))), zero)
    v.store(build.load(label), v.at(batch.slot.data, place))
    v.store(gap, v.at(batch.first.data, place))
