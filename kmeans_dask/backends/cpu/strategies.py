"""Strategies that label a chunk of rows, and use the triangle inequality to skip work.

Every strategy gives the reference's labels. A centre's *drift* is the distance that it has moved
since the previous iteration.

`EXHAUSTIVE` filters every row against every centre.

`HAMERLY` (Hamerly, 2010) keeps one number per row. This *gap* is a lower bound on the distance to
every other centre, less an upper bound on the distance to the row's own centre. When the centres
move, the first falls by at most the largest drift of another centre, and the second rises by at
most the drift of the row's own. While the gap stays positive the label holds, and the row is not
read.

`YINYANG` (Ding and others, 2015) keeps for each row an upper bound on the distance to its own
centre, and for each group of centres a lower bound on the distance to the group's other centres.
The upper bound rises by the drift of the row's centre, and a lower bound falls by the largest drift
in its group. A group whose bound stays above the upper bound is skipped. If any group remains, the
row is first filtered against its own group, which tightens the upper bound, and then against the
groups that still remain.

`ELKAN` (Elkan, 2003) keeps nothing between calls, and so suits `predict`. A row x is first filtered
against the group with the nearest mean, which gives a centre c and an upper bound u on ‖x - c‖. If
every centre of another group is at least G from c, then each is at least G - u from x. The group is
skipped if G - u > u.

`TRANSPOSED` is for rows with few features, and few centres. There a row's dot products cost less
than updating a bound would. So it keeps no bounds, and puts rows instead of centres in the SIMD
lanes. A row is handled alone only if it is undecided or changes its label.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from kmeans_dask.backends.cpu import batch as steps
from kmeans_dask.backends.cpu import simd
from kmeans_dask.backends.cpu.batch import BatchBuffers
from kmeans_dask.backends.cpu.codebook import CodebookLayout
from kmeans_dask.backends.cpu.compiler import compiled, inner
from kmeans_dask.backends.cpu.filters import DOWN, INSIDE, UP, shift_and_scale, smaller
from kmeans_dask.backends.cpu.rows import RawRows, aligned, some_rows
from kmeans_dask.backends.cpu.simd import F32, I8, I32, I64, LANES, Int, Vectors, flagged, prefetch
from kmeans_dask.backends.cpu.tiles import FLOAT32, WORDS, Codebook
from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.backends.reference.sums import ClusterSums

EXHAUSTIVE, HAMERLY, YINYANG, ELKAN, TRANSPOSED = range(5)
#: The strategies that keep bounds between iterations. Only they can also keep packed rows.
WITH_BOUNDS = (HAMERLY, YINYANG)
#: Vector operations per 16 rows, up to which `TRANSPOSED` was measured to be faster than a strategy
#: with bounds, and than one without.
_TRANSPOSED_WORK_WITH_BOUNDS, _TRANSPOSED_WORK_WITHOUT = 600, 2000
#: `TRANSPOSED` filters an undecided row twice per iteration, so it allows only this fraction.
_TRANSPOSED_MOST_UNDECIDED = 0.1
#: `TRANSPOSED` works on this many rows at once. Each vector of `LANES` rows takes five registers.
_STEP = LANES * (4 if simd.TILE_ROWS == 8 else 1)
#: Rows that are transposed at once. With few features, they stay in the L1 cache.
_BLOCK = 256
_NO_VALUES, _NO_TABLE = np.empty(0, np.float32), np.empty((0, 0), np.float32)


class RowBounds(NamedTuple):
    """The labels of one chunk's rows, and what a strategy keeps of them for the next iteration."""

    labels: Array  #: -1 until the first iteration.
    bounds: Array = _NO_VALUES  #: By row: Hamerly's gap, or Yinyang's upper bound.
    group_bounds: Array = np.empty((0, 0, 0), np.float32)  #: Yinyang's, by batch, group and row.
    packed: Array = _NO_TABLE  #: The rows as the first iteration packed them, if they are kept.


class CentreTables(NamedTuple):
    """What a strategy computes once for a set of centres, and then uses for every chunk."""

    by_centre: Array = _NO_VALUES  #: The loss of Hamerly's gap, or for Yinyang the drift.
    by_group: Array = _NO_VALUES  #: For Yinyang, the largest drift in the group.
    table: Array = _NO_TABLE  #: Elkan's G, by group and centre; or scratch space for `TRANSPOSED`.


def choose_strategy(layout: CodebookLayout, bounded: bool) -> int:
    """Return the constant, such as `HAMERLY`, of the way to label rows that should be fastest.

    `bounded` says whether the rows' distance bounds can be kept for a later call.
    """
    k, d = np.count_nonzero(layout.ids >= 0), len(layout.origin)
    # Each centre takes d products and six comparisons. Transposing the rows takes the rest.
    work = k * (d + 6) + 3 * LANES * d
    most_work = _TRANSPOSED_WORK_WITH_BOUNDS if bounded else _TRANSPOSED_WORK_WITHOUT
    is_decisive = layout.undecided_fraction < _TRANSPOSED_MOST_UNDECIDED
    if layout.filter.kind == FLOAT32 and is_decisive and work <= most_work:
        return TRANSPOSED
    if not bounded:
        return ELKAN if len(layout.group_means) else EXHAUSTIVE
    return HAMERLY if layout.n_groups == 1 else YINYANG


def bound_bytes(strategy: int, n_groups: int) -> int:
    """Return the bytes that a strategy keeps per row for the label and the bounds."""
    n_bounds = {HAMERLY: 1, YINYANG: 1 + n_groups}.get(strategy, 0)
    return 4 * (1 + n_bounds)


def new_row_bounds(
    strategy: int, n_rows: int, layout: CodebookLayout, keeps_rows: bool = False
) -> RowBounds:
    """Allocate the labels and distance bounds that `strategy` keeps for a chunk of `n_rows` rows.

    Every label starts as -1. With `keeps_rows`, there is also room for the rows in the filter's
    format.
    """
    state = RowBounds(np.full(n_rows, -1, np.int32))
    if strategy in WITH_BOUNDS:
        state = state._replace(bounds=np.zeros(n_rows, np.float32))
    if strategy == YINYANG:
        size = steps.batch_rows(layout.filter.words, layout.n_groups)
        shape = ceil_div(n_rows, size), layout.n_groups, size
        state = state._replace(group_bounds=np.zeros(shape, np.float32))
    if keeps_rows:
        state = state._replace(packed=aligned((n_rows, WORDS + layout.filter.words), np.float32))
    return state


def centre_tables(strategy: int, book: Codebook, drift: Array | None = None) -> CentreTables:
    """Return the tables that `strategy` computes once for a set of centres, to use on every chunk.

    `drift` is an upper bound on how far each centre has moved since the previous iteration. None
    means that none has moved. Elkan's table takes a search of its own, so `FilteredIndex` computes
    that one.
    """
    drift = np.zeros(len(book.centres), np.float32) if drift is None else drift
    if strategy == HAMERLY:
        # Entry 0 is for rows that have no label yet, and entry c + 1 for the rows of centre c.
        ordered, losses = np.sort(drift), np.zeros(len(drift) + 1, np.float32)
        most, next_most = ordered[-1], ordered[-2:][0]
        losses[1:] = (drift + np.where(drift == most, next_most, most)) * UP
        return CentreTables(by_centre=losses)
    if strategy == YINYANG:
        group_drift = np.zeros(book.n_groups, np.float32)
        np.maximum.at(group_drift, book.group_of, drift)
        return CentreTables(drift, group_drift)
    if strategy == TRANSPOSED:
        # Room for one block: its rows, its columns, and the float64 origin repeated for each row.
        d = len(book.origin)
        space = aligned((4 * d, _BLOCK), np.float32)
        space[2 * d :].view(np.float64).reshape(_BLOCK, d)[:] = book.origin
        return CentreTables(table=space)
    return CentreTables()


@compiled
def label_rows(
    strategy: int,
    book: Codebook,
    batch: BatchBuffers,
    rows: RawRows,
    weights: Array,
    state: RowBounds,
    tables: CentreTables,
    sums: ClusterSums,
) -> None:
    """Label a chunk of rows, and write their labels and distance bounds to `state` in place.

    `strategy` is one of this module's constants, such as `HAMERLY`, and `batch` is scratch space.
    Unless `sums` is empty, each row whose label changes is moved to its new cluster's sum. Empty
    `weights` mean that every row has weight 1.

    All strategies share this one compiled function, so that no new shape of data compiles again.
    """
    size = len(batch.packed)
    if strategy == TRANSPOSED:
        # This strategy has a loop of its own. Sharing the next one was measured to be 15% slower.
        size = size // _BLOCK * _BLOCK or size
        for start in range(0, rows.n_rows, size):
            here, labels = some_rows(rows, start, size), state.labels[start : start + size]
            count = _label_transposed(book, batch, here, labels, tables.table)
            _search_undecided(book, batch, here, count)
            steps.update_labels(batch, here, weights[start:], count, labels, sums)
        return
    for start in range(0, rows.n_rows, size):
        here = some_rows(rows, start, size)
        labels, bounds = state.labels[start : start + size], state.bounds[start : start + size]
        lower = state.group_bounds[start // size] if strategy == YINYANG else batch.lower
        packed = state.packed[start:] if len(state.packed) else batch.packed

        # Pick the rows whose label is not yet proven.
        count = here.n_rows
        if strategy == HAMERLY:
            count = _pick_by_gap(batch, tables.by_centre, labels, bounds)
        elif strategy == YINYANG:
            count = _pick_by_group_bounds(batch, tables, labels, bounds, lower)
        else:
            steps.pick_all(batch, count)
        if not count:
            continue

        # Search for their nearest centres.
        if not len(state.packed) or labels[0] < 0:
            steps.pack_rows(book, batch, here, count, packed)
        steps.reset_bounds(book, batch, count, packed)
        if strategy == YINYANG:
            _start_at_own_group(book, batch, count, labels, bounds)
        elif strategy == ELKAN:
            _start_at_nearest_mean(book, batch, count, packed, lower)
        if strategy in (YINYANG, ELKAN):
            steps.filter_homes(book, batch, packed, here.n_rows, lower)
            steps.bound_above(book, batch, here, packed, count)
            if strategy == ELKAN:
                _bound_by_centre_gaps(book, batch, count, tables.table, lower)
            steps.filter_others(book, batch, packed, here.n_rows, lower)
        else:
            steps.filter_picked(book, batch, packed, range(book.n_groups), count, lower)
        steps.decide(book, batch, here, packed, count, lower)

        # Store the new bounds and labels.
        if strategy == HAMERLY:
            _store_gaps(book, batch, count, lower, bounds)
        elif strategy == YINYANG:
            for i in batch.picked[:count]:
                bounds[i] = batch.upper[i]
        steps.update_labels(batch, here, weights[start:], count, labels, sums)


@inner
def _pick_by_gap(batch: BatchBuffers, losses: Array, labels: Array, gaps: Array) -> int:
    """List in `batch.picked` the rows whose label may have changed, and return their count.

    A row's entry of `gaps` is a lower bound on how much farther its second centre is than its own
    (Hamerly's bound). It is reduced in place by `losses[label + 1]`, the most that the centres'
    moves can have taken from it. A row is listed if its gap is no longer positive.
    """
    for i in range(len(gaps)):
        batch.first[i] = losses[np.uint32(labels[i] + 1)]
    for i in range(len(gaps)):
        left = (gaps[i] - batch.first[i]) * DOWN
        gaps[i], batch.flags[i] = left, not left > 0
    return flagged(batch.flags, len(gaps), batch.picked)


@inner
def _store_gaps(book: Codebook, batch: BatchBuffers, count: int, lower: Array, gaps: Array) -> None:
    """Write to `gaps` a lower bound on how much farther each row's second centre is than its own.

    This applies to the first `count` rows listed in `batch.picked`, after their search.
    `lower[group, row]` bounds the distance to the other centres of each group.
    """
    for place in range(count):
        i = batch.picked[place]
        others = lower[0, i]
        for group in range(1, book.n_groups):
            others = min(others, lower[group, i])
        gaps[i] = (others - batch.upper[i]) * DOWN


@inner
def _pick_by_group_bounds(
    batch: BatchBuffers, drift: CentreTables, labels: Array, upper: Array, lower: Array
) -> int:
    """List in `batch.picked` the rows whose label may have changed, and return their count.

    `upper` bounds each row's distance to its own centre, and `lower[group, row]` its distance to
    the other centres of each group (Yinyang's bounds). Both are first loosened in place by `drift`,
    which is how far the centres have moved. A row is listed unless all its lower bounds are above
    its upper bound.
    """
    least = batch.first
    for i in range(len(labels)):
        least[i], batch.second[i] = np.inf, drift.by_centre[np.uint32(max(labels[i], 0))]
    for group in range(len(lower)):
        bounds, moved = lower[group], drift.by_group[group]
        for i in range(len(labels)):
            bound = (bounds[i] - moved) * DOWN
            bounds[i], least[i] = bound, smaller(least[i], bound)
    for i in range(len(labels)):
        own = (upper[i] + batch.second[i]) * UP
        upper[i], batch.flags[i] = own, not least[i] > own
    return flagged(batch.flags, len(labels), batch.picked)


@inner
def _start_at_own_group(
    book: Codebook, batch: BatchBuffers, count: int, labels: Array, upper: Array
) -> None:
    """Make each row's search start with the group of centres that holds its previous label.

    For the first `count` rows listed in `batch.picked`, that group goes to `batch.home`, and the
    row's entry of `upper`, a bound on the distance to its centre, goes to `batch.upper`. All other
    rows are marked `NOT_PICKED`.
    """
    for i in range(len(labels)):
        batch.home[i] = steps.NOT_PICKED
    for i in batch.picked[:count]:
        batch.home[i] = book.group_of[np.uint32(max(labels[i], 0))]
        batch.upper[i] = upper[i] if labels[i] >= 0 else np.inf


@inner
def _start_at_nearest_mean(
    book: Codebook, batch: BatchBuffers, count: int, packed: Array, lower: Array
) -> None:
    """Make each row's search start with the group of centres whose mean the filter finds nearest.

    That group goes to `batch.home`. All `count` rows of the batch must be listed in `batch.picked`,
    and converted for the filter in `packed`. The last row of `lower` is overwritten.
    """
    steps.filter_picked(book, batch, packed, range(book.n_groups, book.n_groups + 1), count, lower)
    for i in range(count):
        batch.home[i] = batch.winner[i] - len(book.ids)
    steps.reset_bounds(book, batch, count, packed)


@inner
def _bound_by_centre_gaps(
    book: Codebook, batch: BatchBuffers, count: int, table: Array, lower: Array
) -> None:
    """Write Elkan's lower bound on each row's distance to each group to `lower[group, row]`.

    The bound is `table[group, c]` - u, where c is the row's best centre so far, u is an upper bound
    on the distance to c, and `table` bounds the distances from centres to groups of centres. The
    group that a row was already filtered against keeps its bound. The batch has `count` rows.
    """
    for i in range(count):
        batch.label[i] = book.ids[batch.winner[i]]
    for group in range(book.n_groups):
        bounds, gaps = lower[group], table[group]
        for i in range(count):
            bound = (gaps[batch.label[i]] - batch.upper[i]) * DOWN
            bounds[i] = bounds[i] if batch.home[i] == np.uint32(group) else bound


@inner
def _label_transposed(
    book: Codebook, batch: BatchBuffers, rows: RawRows, labels: Array, scratch: Array
) -> int:
    """Set `batch.label` to each row's label, or to -1 if the filter cannot prove it.

    The rows that got -1, or whose label differs from that in `labels`, are listed in
    `batch.picked`, and their count is returned. `scratch` is the table from `centre_tables`, in
    which the rows are transposed so that each takes one SIMD lane.
    """
    d = rows.n_features
    space, columns = scratch.reshape(-1), scratch[d : 2 * d]
    origins, row_bytes = space[2 * d * _BLOCK :].view(np.float64), d * rows.itemsize
    for first in range(0, rows.n_rows, _BLOCK):
        count = min(_BLOCK, rows.n_rows - first)
        shift_and_scale(rows, first, origins[: count * d], book.scale, space)
        for j in range(d):
            column, at = columns[j], np.uint64(j)
            for i in range(count):
                column[i] = space[at]
                at += np.uint64(d)
        old, new, flags = labels[first:], batch.label[first:], batch.flags[first:]
        for i in range(0, count, _STEP):
            ahead = first + 2 * _BLOCK + i
            for offset in range(0, _STEP * row_bytes, 64):
                prefetch(rows.raw, ahead * row_bytes + offset)
            for offset in range(0, _STEP, LANES):
                prefetch(labels, ahead + offset)
            _filter_columns(book, columns, i, old, new, flags)
    return flagged(batch.flags, rows.n_rows, batch.picked)


@inner
def _search_undecided(book: Codebook, batch: BatchBuffers, rows: RawRows, count: int) -> None:
    """Find the labels that `_label_transposed` left as -1 in `batch.label`, by a full search.

    Only the first `count` rows listed in `batch.picked` are considered.
    """
    n_undecided, packed, lower = 0, batch.packed, batch.lower
    for place in range(count):
        i = batch.home[place] = batch.picked[place]  # `home` saves the list of all picked rows.
        batch.picked[n_undecided] = i
        n_undecided += bool(np.int32(batch.label[i]) < 0)
    if n_undecided:
        steps.pack_rows(book, batch, rows, n_undecided, packed)
        steps.reset_bounds(book, batch, n_undecided, packed)
        steps.filter_picked(book, batch, packed, range(book.n_groups), n_undecided, lower)
        steps.decide(book, batch, rows, packed, n_undecided, lower)
    for place in range(count):
        batch.picked[place] = batch.home[place]


@simd.vector_code
def _filter_columns(
    v: Vectors, book: Any, columns: Any, start: Int, old: Any, new: Any, flags: Any
) -> None:
    """Filter `_STEP` rows, from row `start` on, against every centre.

    `columns` holds the scaled rows transposed, as (features, rows). Each row's label goes to `new`,
    or -1 if the filter cannot prove it. Its entry of `flags` says whether it got -1 or a label that
    differs from that in `old`.

    The test is that of `filters`: the second smallest lower bound must be above the best centre's
    upper bound. ‖x‖² cancels from both sides except in the row's slack, 2ε‖x‖² + 3δ. Its float32
    sum is off by under a thousandth, so the slack uses the factors 2.01 and 3.01.
    """
    build, d, rows = v.builder, columns.shape[0], v.at(columns.data, start)

    def each_lane(value: Any) -> Any:
        return v.broadcast(value, _STEP)

    def by_slot(array: Any, slot: Any) -> Any:
        return each_lane(build.load(v.at(array.data, slot)))

    def sum_over_features(initial: Any, factor: Any) -> Any:
        total = v.variable(initial)
        with v.loop(0, d) as j:
            x = v.load(v.at(rows, j, _BLOCK), F32, _STEP)
            v.add_product(total, x, factor(j, x))
        return build.load(total)

    first, second, slack = (v.variable(each_lane(F32(np.inf))) for _ in range(3))
    label = v.variable(each_lane(I32(-1)))
    with v.loop(0, book.group_of.shape[0]) as slot:
        panel = v.at(book.panels.data, build.and_(slot, I64(-LANES)), d)
        centre = v.at(panel, build.and_(slot, I64(LANES - 1)))
        value = sum_over_features(
            by_slot(book.bias, slot), lambda j, _: each_lane(build.load(v.at(centre, j, LANES)))
        )
        best = build.load(first)
        wins = build.fcmp_ordered("<", value, best)
        for variable, array in ((label, book.ids), (slack, book.slack)):
            build.store(build.select(wins, by_slot(array, slot), build.load(variable)), variable)
        build.store(v.smaller(v.larger(value, best), build.load(second)), second)
        build.store(v.smaller(value, best), first)

    error, underflow = (each_lane(build.fptrunc(x, F32)) for x in (book.error, book.underflow))
    norm = sum_over_features(each_lane(F32(0)), lambda _, x: x)
    needed = v.multiply_add(build.fmul(norm, error), each_lane(F32(2.01)), build.load(slack))
    needed = v.multiply_add(underflow, each_lane(F32(3.01)), needed)
    proven = build.fcmp_ordered(">", build.fsub(build.load(second), build.load(first)), needed)
    proven = build.and_(proven, build.fcmp_ordered("<", norm, each_lane(F32(INSIDE / 2))))
    labels = build.select(proven, build.load(label), each_lane(I32(-1)))
    before = v.load_some(v.at(old.data, start), I32, build.sub(old.shape[0], start), _STEP)
    is_flagged = build.or_(build.icmp_signed("!=", labels, before), build.not_(proven))
    v.store(labels, v.at(new.data, start))
    v.store(build.zext(is_flagged, ir.VectorType(I8, _STEP)), v.at(flags.data, start))
