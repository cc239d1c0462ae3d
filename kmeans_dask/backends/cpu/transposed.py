"""The float32 filter for few features and few centres, with rows in the SIMD lanes.

There a row's dot products cost less than packing it and comparing across lanes would. So rows are
transposed, and one is handled alone only if the filter cannot prove its label.
"""

import functools
from typing import Any

import numpy as np

from kmeans_dask.backends.cpu import filters, simd
from kmeans_dask.backends.cpu.batch import TRANSPOSED_ROWS, Batch
from kmeans_dask.backends.cpu.compiler import inner
from kmeans_dask.backends.cpu.rows import each_dtype
from kmeans_dask.backends.cpu.simd import F32, I32, I64, LANES, Int, Vectors, prefetch
from kmeans_dask.backends.cpu.tiles import Codebook
from kmeans_dask.backends.reference.arrays import Array

#: Centres that share each load of the rows. With one, the loads take longer than the products.
_CENTRES_AT_ONCE = 4


@inner
def label_most(book: Codebook, batch: Batch, count: int, gaps: Array) -> int:
    """Set `batch.label` for the first `count` rows in `batch.picked`, where the filter proves it.

    Their Hamerly's gaps go to `gaps`, unless that is empty. The undecided rows move to the front of
    `batch.picked`, in their order, and their count is returned.
    """
    picked, row_bytes = batch.picked, batch.rows.n_features * batch.rows.itemsize
    for spare in range(TRANSPOSED_ROWS):
        picked[count + spare] = picked[0]
    for place in range(0, count, TRANSPOSED_ROWS):
        for i in picked[place + TRANSPOSED_ROWS : min(place + 2 * TRANSPOSED_ROWS, count)]:
            prefetch(batch.rows.raw, i * row_bytes)
        _transpose(book, batch, place)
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
def _transpose(v: Vectors, book: Any, batch: Any, place: Int) -> None:
    """Scale the rows that `batch.picked` lists from `place` on into `batch.columns`."""
    d = batch.rows.n_features
    for data in each_dtype(v, batch.rows):
        with v.loop(0, TRANSPOSED_ROWS, 8) as first:
            picked = batch.picked.data + place + first
            starts = [picked[r].cast("zext", I64) * d for r in range(8)]
            with v.loop(0, d) as j:
                x = v.as_doubles(v.joined([v.load(data + (start + j), 1) for start in starts]))
                x = filters.scaled_lanes(v, x, book.origin.data[j], book.scale, clip=True)
                v.store(x.cast("fptrunc", F32), batch.columns.data + j * TRANSPOSED_ROWS + first)


@simd.vector_code
def _filter_columns(v: Vectors, book: Any, batch: Any, place: Int) -> None:
    """Filter the rows in `batch.columns` against every centre.

    From `place` on, `batch.slot` gets each row's best centre, and `batch.first` a lower bound on
    how much farther every other centre is. The bounds are those of `filters`. Here ‖x‖² is summed
    in float32, and its error takes one more ε‖x‖² on each side.
    """
    d, each_lane = book.origin.shape[0], functools.partial(v.broadcast, lanes=TRANSPOSED_ROWS)

    def sums_over_features(initial: list[Any], factor: Any) -> list[Any]:
        totals = [v.variable(each_lane(value)) for value in initial]
        with v.loop(0, d) as j:
            x = v.load(batch.columns.data + j * TRANSPOSED_ROWS, TRANSPOSED_ROWS)
            for n, total in enumerate(totals):
                v.add_product(total, x, factor(n, j, x))
        return [total.value for total in totals]

    first, second, slack = (v.variable(each_lane(F32(np.inf))) for _ in range(3))
    label = v.variable(each_lane(I32(0)))
    with v.loop(0, book.group_of.shape[0], _CENTRES_AT_ONCE) as start:
        centres = book.panels.data + (start & -LANES) * d + (start & LANES - 1)
        biases = [book.bias.data[start + n] for n in range(_CENTRES_AT_ONCE)]
        values = sums_over_features(biases, lambda n, j, _: (centres + j * LANES)[n])
        for n, value in enumerate(values):
            for kept, array in ((label, book.ids), (slack, book.slack)):
                new = each_lane(array.data[start + n])
                kept.value = v.select(value < first.value, new, kept.value)
            second.value = v.smaller(v.larger(value, first.value), second.value)
            first.value = v.smaller(value, first.value)

    [norm] = sums_over_features([F32(0)], lambda _, __, x: x)
    error, underflow = (x.cast("fptrunc", F32) for x in (book.error, book.underflow))
    margin = v.multiply_add(norm, error, underflow) * 2
    up, down = float(filters.UP), float(filters.DOWN)
    lower = v.math("sqrt", v.larger(second.value + (norm - margin), 0)) * down
    upper = v.math("sqrt", v.larger(first.value + (norm + margin) + slack.value, 0)) * up
    gap = v.select(norm < filters.INSIDE / 2, (lower - upper) * down, each_lane(F32(0)))
    v.store(label.value, batch.slot.data + place)
    v.store(gap, batch.first.data + place)
