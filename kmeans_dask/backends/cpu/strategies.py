"""The interface of a strategy.

One bound per row (Hamerly, 2010), kept as a single gap.

Let gap = (a lower bound on the distance to any other centre) - (an upper bound on the distance
to the row's own). By the triangle inequality, when the centres move, the first falls by at most
the largest drift of another centre, and the second rises by at most its own centre's drift.
While the gap stays positive the label stands, and the row is not read.

Rule out groups by their distance from a nearby centre (Elkan, 2003). It keeps no bounds.

A row x is first scanned against the group whose mean is nearest, which gives a centre c and an
upper bound u on ‖x - c‖. If every centre of another group is at least G from c, then by the
triangle inequality each is at least G - u from x. Where that exceeds u, the group cannot win.

A bound per row and group of nearby centres (Yinyang k-means; Ding and others, 2015).

Each row keeps an upper bound on the distance to its own centre, and per group a lower bound on
the distance to that group's other centres. By the triangle inequality, the first rises by at
most its centre's drift, and the second falls by at most the group's largest drift. A group
whose bound stays above the upper bound cannot win. A row with any other group is first scanned
against its own, which tightens the upper bound, and then against those that remain.

Rows in the lanes, for narrow rows and few centres. It keeps no bounds.

There a row's products cost less than the scalar steps that a bound needs, so every step runs on
whole vectors of rows. Only a row that is in doubt, or changes its label, is looked at alone.

The test is that of `frame`. ‖x‖² cancels from both sides but for the slack, where its float32
sum is off by under a thousandth, so the slack is raised by more.

The one compiled way into the strategies, so that no later shape of data compiles again.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.backends.cpu.batch import (
    NOT_PICKED,
    Batch,
    adopt,
    batch_rows,
    begin,
    bound_above,
    pack,
    pick_all,
    scan_homes,
    scan_others,
    scan_picked,
    settle,
)
from kmeans_dask.backends.cpu.codebook import Layout
from kmeans_dask.backends.cpu.compiler import compiled, inner, merged
from kmeans_dask.backends.cpu.filters import DOWN, INSIDE, UP, smaller, to_frame
from kmeans_dask.backends.cpu.rows import WORDS, Packed, Rows, aligned, some_rows
from kmeans_dask.backends.cpu.simd import (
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
from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.backends.reference.sums import ClusterSums

#: The strategies, as compiled code names them.
LANES_OF_ROWS, HAMERLY, YINYANG, ELKAN = range(4)
NO_BOUNDS, NO_TABLE = np.empty(0, np.float32), np.empty((0, 0), np.float32)
_NO_GROUP_BOUNDS = np.empty((0, 0, 0), np.float32)


class Kept(NamedTuple):
    """The labels of one chunk's rows, and whatever makes the next search cheaper."""

    labels: Array
    bounds: Array = NO_BOUNDS  #: By row.
    group_bounds: Array = _NO_GROUP_BOUNDS  #: By batch, group and row.
    packed: Array = NO_TABLE  #: The first search fills it.


class Hints(NamedTuple):
    """What a strategy works out once for a set of centres."""

    by_centre: Array = NO_BOUNDS
    by_group: Array = NO_BOUNDS
    table: Array = NO_TABLE


class Strategy(ABC):
    code: ClassVar[int]
    #: Whether it has a use for packed rows from an earlier search.
    can_keep_rows = False

    @staticmethod
    @abstractmethod
    def row_bytes(layout: Layout) -> int:
        """Memory kept per row, without packed rows."""

    @classmethod
    def kept(cls, n_rows: int, layout: Layout, keeps_rows: bool) -> Kept:
        labels = np.full(n_rows, -1, np.int32)
        if not keeps_rows:
            return Kept(labels)
        return Kept(labels, packed=aligned((n_rows, WORDS + layout.filter.words), np.float32))

    @staticmethod
    def hints(book: Packed, drift: Array) -> Hints:
        """Each centre has moved at most `drift` since the last search."""
        return Hints()


@merged
def prepare(
    book: Packed, batch: Batch, rows: Rows, count: int, packed: Array, is_new: bool
) -> None:
    """Make the picked rows ready for a search. `is_new` says that `packed` does not hold them."""
    if is_new:
        pack(book, batch, rows, count, packed)
    begin(book, batch, count, packed)


class Exhaustive(Strategy):
    """Without gaps, every row is filtered against every centre."""

    code = HAMERLY

    @staticmethod
    def row_bytes(layout: Layout) -> int:
        return 4


class Hamerly(Strategy):
    code = HAMERLY
    can_keep_rows = True

    @staticmethod
    def row_bytes(layout: Layout) -> int:
        return 8

    @classmethod
    def kept(cls, n_rows: int, layout: Layout, keeps_rows: bool) -> Kept:
        gaps = np.zeros(n_rows, np.float32)
        return super().kept(n_rows, layout, keeps_rows)._replace(bounds=gaps)

    @staticmethod
    def hints(book: Packed, drift: Array) -> Hints:
        """What the gap of each centre's rows loses. Entry 0 is for rows that have no label yet."""
        ordered, losses = np.sort(drift), np.zeros(len(drift) + 1, np.float32)
        most, next_most = ordered[-1], ordered[-2:][0]
        losses[1:] = (drift + np.where(drift == most, next_most, most)) * UP
        return Hints(by_centre=losses)


@inner
def _pick_by_gap(batch: Batch, losses: Array, labels: Array, gaps: Array) -> int:
    for i in range(len(gaps)):
        batch.first[i] = losses[np.uint32(labels[i] + 1)]
    for i in range(len(gaps)):
        left = (gaps[i] - batch.first[i]) * DOWN
        gaps[i], batch.flags[i] = left, not left > 0
    return flagged(batch.flags, len(gaps), batch.picked)


@merged
def label_by_hamerly(
    book: Packed,
    batch: Batch,
    rows: Rows,
    weights: Array,
    kept: Kept,
    hints: Hints,
    sums: ClusterSums,
) -> None:
    size, lower = len(batch.packed), batch.lower
    for start in range(0, rows.n_rows, size):
        here = some_rows(rows, start, size)
        labels, gaps = kept.labels[start:], kept.bounds[start : start + size]
        if len(gaps):
            count = _pick_by_gap(batch, hints.by_centre, labels, gaps)
        else:
            count = here.n_rows
            pick_all(batch, count)
        packed = kept.packed[start:] if len(kept.packed) else batch.packed
        prepare(book, batch, here, count, packed, not len(kept.packed) or labels[0] < 0)
        scan_picked(book, batch, packed, (np.int64(0), book.n_groups), count, lower)
        settle(book, batch, here, packed, count, lower)
        adopt(batch, here, weights[start:], count, labels, sums)
        for place in range(count if len(gaps) else 0):
            i = batch.picked[place]
            others = lower[0, i]
            for group in range(1, book.n_groups):
                others = min(others, lower[group, i])
            gaps[i] = (others - batch.upper[i]) * DOWN


class Elkan(Exhaustive):
    """Its hints are a table of G, by group and centre. The layout's guides are the means."""

    code = ELKAN


@merged
def label_by_elkan(
    book: Packed,
    batch: Batch,
    rows: Rows,
    weights: Array,
    kept: Kept,
    hints: Hints,
    sums: ClusterSums,
) -> None:
    size, packed, lower = len(batch.packed), batch.packed, batch.lower
    for start in range(0, rows.n_rows, size):
        here = some_rows(rows, start, size)
        count = here.n_rows
        pick_all(batch, count)
        prepare(book, batch, here, count, packed, is_new=True)
        scan_picked(book, batch, packed, (book.n_groups, book.n_groups + 1), count, lower)
        for i in range(count):
            batch.home[i] = batch.winner[i] - len(book.members)
        begin(book, batch, count, packed)
        scan_homes(book, batch, packed, count, lower)
        bound_above(book, batch, here, packed, count)
        for i in range(count):
            batch.label[i] = book.members[batch.winner[i]]
        for group in range(book.n_groups):
            bounds, gaps = lower[group], hints.table[group]
            for i in range(count):
                bound = (gaps[batch.label[i]] - batch.upper[i]) * DOWN
                bounds[i] = bounds[i] if batch.home[i] == np.uint32(group) else bound
        scan_others(book, batch, packed, count, lower)
        settle(book, batch, here, packed, count, lower)
        adopt(batch, here, weights[start:], count, kept.labels[start:], sums)


class Yinyang(Strategy):
    code = YINYANG
    can_keep_rows = True

    @staticmethod
    def row_bytes(layout: Layout) -> int:
        return Yinyang.bytes_for(layout.n_groups)

    @staticmethod
    def bytes_for(n_groups: int) -> int:
        return 8 + 4 * n_groups  # A label, an upper bound, and the lower bounds.

    @staticmethod
    def most_groups(row_bytes: int) -> int:
        return (row_bytes - 8) // 4

    @classmethod
    def kept(cls, n_rows: int, layout: Layout, keeps_rows: bool) -> Kept:
        size = batch_rows(layout.filter.words, layout.n_groups)
        upper = np.zeros(n_rows, np.float32)
        lower = np.zeros((ceil_div(n_rows, size), layout.n_groups, size), np.float32)
        return super().kept(n_rows, layout, keeps_rows)._replace(bounds=upper, group_bounds=lower)

    @staticmethod
    def hints(book: Packed, drift: Array) -> Hints:
        group_drift = np.zeros(book.n_groups, np.float32)
        np.maximum.at(group_drift, book.group_of, drift)
        return Hints(drift, group_drift)


@inner
def _pick_by_group_bounds(
    batch: Batch, hints: Hints, labels: Array, upper: Array, lower: Array
) -> int:
    """Loosen the bounds, and pick the rows whose label they no longer prove."""
    least = batch.first
    for i in range(len(labels)):
        least[i], batch.second[i] = np.inf, hints.by_centre[np.uint32(max(labels[i], 0))]
    for group in range(len(lower)):
        bounds, moved = lower[group], hints.by_group[group]
        for i in range(len(labels)):
            bound = (bounds[i] - moved) * DOWN
            bounds[i], least[i] = bound, smaller(least[i], bound)
    for i in range(len(labels)):
        own = (upper[i] + batch.second[i]) * UP
        upper[i], batch.flags[i] = own, not least[i] > own
    return flagged(batch.flags, len(labels), batch.picked)


@merged
def label_by_yinyang(
    book: Packed,
    batch: Batch,
    rows: Rows,
    weights: Array,
    kept: Kept,
    hints: Hints,
    sums: ClusterSums,
) -> None:
    size = kept.group_bounds.shape[2]
    for start in range(0, rows.n_rows, size):
        here, lower = some_rows(rows, start, size), kept.group_bounds[start // size]
        labels, upper = kept.labels[start : start + size], kept.bounds[start : start + size]
        count = _pick_by_group_bounds(batch, hints, labels, upper, lower)
        if not count:
            continue
        packed = kept.packed[start:] if len(kept.packed) else batch.packed
        prepare(book, batch, here, count, packed, not len(kept.packed) or labels[0] < 0)
        for i in range(len(labels)):
            batch.home[i] = NOT_PICKED
        for i in batch.picked[:count]:
            batch.home[i] = book.group_of[np.uint32(max(labels[i], 0))]
            batch.upper[i] = upper[i] if labels[i] >= 0 else np.inf
        scan_homes(book, batch, packed, len(labels), lower)
        bound_above(book, batch, here, packed, count)
        scan_others(book, batch, packed, len(labels), lower)
        settle(book, batch, here, packed, count, lower)
        adopt(batch, here, weights[start:], count, labels, sums)
        for i in batch.picked[:count]:
            upper[i] = batch.upper[i]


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


@compiled
def label_rows(
    strategy: int,
    book: Packed,
    batch: Batch,
    rows: Rows,
    weights: Array,
    kept: Kept,
    hints: Hints,
    sums: ClusterSums,
) -> None:
    """Update `kept` and `sums`."""
    if strategy == HAMERLY:
        label_by_hamerly(book, batch, rows, weights, kept, hints, sums)
    elif strategy == YINYANG:
        label_by_yinyang(book, batch, rows, weights, kept, hints, sums)
    elif strategy == ELKAN:
        label_by_elkan(book, batch, rows, weights, kept, hints, sums)
    else:
        label_in_lanes(book, batch, rows, weights, kept, hints, sums)
