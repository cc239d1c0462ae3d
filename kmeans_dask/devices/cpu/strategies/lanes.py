"""Rows in the lanes, for narrow rows and few centres. It keeps no bounds.

There a row's products cost less than the scalar steps that a bound needs, so every step runs on
whole vectors of rows. Only a row that is in doubt, or changes its label, is looked at alone.

The test is that of `frame`. ‖x‖² cancels from both sides but for the slack, where its float32
sum is off by under a thousandth, so the slack is raised by more.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.devices.cpu.batch import Batch, begin, pack, scan_picked
from kmeans_dask.devices.cpu.compiler import merged
from kmeans_dask.devices.cpu.frame import INSIDE, to_frame
from kmeans_dask.devices.cpu.layout import Layout
from kmeans_dask.devices.cpu.packed import Packed, aligned
from kmeans_dask.devices.cpu.rows import Rows, some_rows
from kmeans_dask.devices.cpu.settling import adopt, settle
from kmeans_dask.devices.cpu.strategies.base import LANES_OF_ROWS, Hints, Kept, Strategy
from kmeans_dask.devices.cpu.vectors import (
    F32,
    I8,
    I32,
    I64,
    LANES,
    TILE_ROWS,
    Vectors,
    flagged,
    prefetch,
)
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums

#: Vectors of rows in flight. Each holds five registers.
_ABREAST = 4 if TILE_ROWS == 8 else 1
_STEP = _ABREAST * LANES
#: Rows that are transposed at once. At the widths that come here, they stay in the L1 cache.
_BLOCK = 256


class Lanes(Strategy):
    code = LANES_OF_ROWS

    @staticmethod
    def row_bytes(layout: Layout) -> int:
        return 4

    @staticmethod
    def hints(book: Packed, drift: Array) -> Hints:
        """Scratch space for a block: its rows, its columns, and the origin for each row."""
        d = len(book.origin)
        space = aligned((4 * d, _BLOCK), np.float32)
        space[2 * d :].view(np.float64).reshape(_BLOCK, d)[:] = book.origin
        return Hints(table=space)


@intrinsic
def _filter(_: Any, book: Any, columns: Any, start: Any, old: Any, out: Any, flags: Any) -> Any:
    """For `_STEP` rows, write the proven label or -1, and flag those that need a closer look."""

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(context, build)
        fields = v.fields(book, arguments[0])
        panels, bias, slacks, members = (
            v.data(*fields[name]) for name in ("panels", "bias", "centre_slack", "members")
        )
        d, k = v.length(columns, arguments[1], 0), v.length(*fields["group_of"], 0)
        rows = v.at(v.data(columns, arguments[1]), arguments[2])

        def each_lane(value: Any) -> Any:
            return v.spread(value, _STEP)

        def sum_over_features(total: Any, factor: Any) -> Any:
            total = v.variable(total)
            with cgutils.for_range(build, d) as loop:
                x = v.load(v.at(rows, loop.index, _BLOCK), F32, _STEP)
                build.store(v.multiply_add(x, factor(loop.index, x), build.load(total)), total)
            return build.load(total)

        first, second, slack = (v.variable(each_lane(F32(np.inf))) for _ in range(3))
        label = v.variable(each_lane(I32(-1)))
        with cgutils.for_range(build, k) as loop:
            slot = loop.index
            panel = v.at(panels, build.and_(slot, I64(-LANES)), d)
            centre = v.at(panel, build.and_(slot, I64(LANES - 1)))
            value = sum_over_features(
                each_lane(build.load(v.at(bias, slot))),
                lambda j, _: each_lane(build.load(v.at(centre, j, LANES))),
            )
            best = build.load(first)
            wins = build.fcmp_ordered("<", value, best)
            for kept, by_slot in ((label, members), (slack, slacks)):
                new = each_lane(build.load(v.at(by_slot, slot)))
                build.store(build.select(wins, new, build.load(kept)), kept)
            build.store(v.smaller(v.larger(value, best), build.load(second)), second)
            build.store(v.smaller(value, best), first)

        error, underflow = (
            each_lane(build.fptrunc(fields[name][1], F32)) for name in ("error", "underflow")
        )
        norm = sum_over_features(each_lane(F32(0)), lambda _, x: x)
        doubt = v.multiply_add(build.fmul(norm, error), each_lane(F32(2.01)), build.load(slack))
        doubt = v.multiply_add(underflow, each_lane(F32(3.01)), doubt)
        proven = build.fcmp_ordered(">", build.fsub(build.load(second), build.load(first)), doubt)
        proven = build.and_(proven, build.fcmp_ordered("<", norm, each_lane(F32(INSIDE / 2))))
        labels = build.select(proven, build.load(label), each_lane(I32(-1)))
        before, after, marks = (
            v.at(v.data(signature.args[i], arguments[i]), arguments[2]) for i in (3, 4, 5)
        )
        left = build.sub(v.length(old, arguments[3], 0), arguments[2])
        changed = build.icmp_signed("!=", labels, v.load_some(before, I32, left, _STEP))
        v.store(labels, after)
        v.store(build.zext(build.or_(changed, build.not_(proven)), ir.VectorType(I8, _STEP)), marks)

    return types.void(book, columns, types.int64, old, out, flags), generate


@merged
def _decide(book: Packed, batch: Batch, rows: Rows, count: int) -> None:
    """Search for each picked row that the lanes left in doubt, as any other strategy would."""
    n_doubtful = 0
    for place in range(count):
        i = batch.home[place] = batch.picked[place]
        batch.picked[n_doubtful] = i
        n_doubtful += bool(np.int32(batch.label[i]) < 0)
    if n_doubtful:
        pack(book, batch, rows, n_doubtful, batch.packed)
        begin(book, batch, n_doubtful, batch.packed)
        scan_picked(
            book, batch, batch.packed, (np.int64(0), book.n_groups), n_doubtful, batch.lower
        )
        settle(book, batch, rows, batch.packed, n_doubtful, batch.lower)
    for place in range(count):
        batch.picked[place] = batch.home[place]


@merged
def label_in_lanes(
    book: Packed,
    batch: Batch,
    rows: Rows,
    weights: Array,
    kept: Kept,
    hints: Hints,
    sums: ClusterSums,
) -> None:
    d, size = rows.n_features, len(batch.packed)
    space, columns = hints.table.reshape(-1), hints.table[d : 2 * d]
    origins, row_bytes = space[2 * d * _BLOCK :].view(np.float64), d * rows.itemsize
    size = size // _BLOCK * _BLOCK or size
    for start in range(0, rows.n_rows, size):
        here, labels = some_rows(rows, start, size), kept.labels[start : start + size]
        for first in range(0, here.n_rows, _BLOCK):
            count = min(_BLOCK, here.n_rows - first)
            to_frame(here, first, origins[: count * d], book.scale, space)
            for j in range(d):
                column, at = columns[j], np.uint64(j)
                for i in range(count):
                    column[i] = space[at]
                    at += np.uint64(d)
            old, new, flags = labels[first:], batch.label[first:], batch.flags[first:]
            for i in range(0, count, _STEP):
                ahead = first + 2 * _BLOCK + i
                for offset in range(0, _STEP * row_bytes, 64):
                    prefetch(here.data, ahead * row_bytes + offset)
                for offset in range(0, _STEP, LANES):
                    prefetch(labels, ahead + offset)
                _filter(book, columns, i, old, new, flags)
        count = flagged(batch.flags, here.n_rows, batch.picked)
        _decide(book, batch, here, count)
        adopt(batch, here, weights[start:], count, labels, sums)
