"""Rows in the lanes, for narrow rows and few centres. It keeps no bounds.

There a row's products cost less than the scalar steps that a bound needs, so every step runs on
whole vectors of rows. Only a row that is in doubt, or changes its label, is looked at alone.

The test is that of `precision`. ‖x‖² cancels from both sides but for the slack, where its float32
sum is off by under a thousandth, so the slack is raised by more.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.devices.cpu.batch import Batch, recheck
from kmeans_dask.devices.cpu.cluster_sums import move_row
from kmeans_dask.devices.cpu.codebook import Codebook, Packed, aligned
from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.devices.cpu.layout import Layout
from kmeans_dask.devices.cpu.precision import to_float32
from kmeans_dask.devices.cpu.strategies.base import Strategy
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
    def __init__(self, n_rows: int, book: Packed) -> None:
        super().__init__(n_rows, book)
        d = len(book.origin)
        origins, framed = aligned((_BLOCK * d,), np.float64), aligned((_BLOCK * d,), np.float32)
        origins.reshape(_BLOCK, d)[:] = book.origin
        self._scratch = origins, framed, aligned((d, _BLOCK), np.float32)

    @staticmethod
    def row_bytes(layout: Layout) -> int:
        return 4

    def assign(
        self,
        book: Codebook,
        batch: Batch,
        rows: Array,
        weights: Array,
        drift: Array,
        sums: ClusterSums,
    ) -> None:
        _assign(
            book.packed, batch, rows, rows.reshape(-1), weights, self.labels, self._scratch, sums
        )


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
        labels = build.select(proven, build.load(label), each_lane(I32(-1)))
        before, after, marks = (
            v.at(v.data(signature.args[i], arguments[i]), arguments[2]) for i in (3, 4, 5)
        )
        left = build.sub(v.length(old, arguments[3], 0), arguments[2])
        changed = build.icmp_signed("!=", labels, v.load_some(before, I32, left, _STEP))
        v.store(labels, after)
        v.store(build.zext(build.or_(changed, build.not_(proven)), ir.VectorType(I8, _STEP)), marks)

    return types.void(book, columns, types.int64, old, out, flags), generate


@compiled
def _assign(
    book: Packed,
    batch: Batch,
    rows: Array,
    values: Array,
    weights: Array,
    labels: Array,
    scratch: tuple[Array, Array, Array],
    sums: ClusterSums,
) -> None:
    (origins, framed, columns), found, d = scratch, batch.winner, np.uint64(rows.shape[1])
    for start in range(0, len(rows), _BLOCK):
        label = labels[start : start + _BLOCK]
        block = values[start * rows.shape[1] : (start + _BLOCK) * rows.shape[1]]
        in_range = to_float32(block, origins, book.scale, framed) < np.inf
        for j in range(d):
            column, at = columns[j], np.uint64(j)
            for i in range(_BLOCK):
                column[i] = framed[at]
                at += d
        for i in range(0, len(label), _STEP):
            ahead = (start + 2 * _BLOCK + i) * rows.shape[1]
            for offset in range(0, _STEP * rows.shape[1], 64 // rows.itemsize):
                prefetch(values, ahead + offset)
            for offset in range(0, _STEP, LANES):
                prefetch(labels, start + 2 * _BLOCK + i + offset)
            _filter(book, columns, i, label, found, batch.flags)
        for i in range(0 if in_range else len(label)):
            found[i], batch.flags[i] = -1, True
        for i in batch.picked[: flagged(batch.flags, len(label), batch.picked)]:
            new, row = np.int32(found[i]), rows[start + i]
            if new < 0:
                batch.upper[i] = np.inf
                new = np.int32(recheck(book, batch, row, i, batch.lower))
            if len(sums.counts) and new != label[i]:
                weight = weights[start + i] if len(weights) else 1.0
                move_row(sums, row, weight, label[i], int(new), batch.rest)
            label[i] = new
