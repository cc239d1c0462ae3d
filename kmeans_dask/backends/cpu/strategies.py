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

With few features and few centres, `EXHAUSTIVE` and `HAMERLY` first give their rows to the
transposed filter in `batch.py`.
"""

from typing import NamedTuple

import numpy as np

from kmeans_dask.backends.cpu import batch as steps
from kmeans_dask.backends.cpu.batch import Batch, label_most
from kmeans_dask.backends.cpu.codebook import CodebookLayout
from kmeans_dask.backends.cpu.compiler import compiled, inner
from kmeans_dask.backends.cpu.filters import DOWN, MOST_UNFILTERED, UP, smaller
from kmeans_dask.backends.cpu.rows import RawRows, aligned, some_rows
from kmeans_dask.backends.cpu.simd import flagged, replaced
from kmeans_dask.backends.cpu.tiles import WORDS, Codebook
from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.backends.reference.sums import ClusterSums

EXHAUSTIVE, HAMERLY, YINYANG, ELKAN = range(4)
_NO_VALUES, _NO_TABLE = np.empty(0, np.float32), np.empty((0, 0), np.float32)


class RowBounds(NamedTuple):
    """The labels of one chunk's rows, and what a strategy keeps of them for the next iteration."""

    labels: Array  #: -1 until the first iteration.
    bounds: Array  #: By row: Hamerly's gap, or Yinyang's upper bound.
    group_bounds: Array  #: Yinyang's lower bounds, by batch, group and row.
    packed: Array  #: The rows as the first iteration packed them, or empty if they are not kept.


class Plan(NamedTuple):
    """A strategy, a set of centres, and the tables that it computes from them for all chunks."""

    strategy: int  #: One of this module's constants, such as `HAMERLY`.
    book: Codebook
    by_centre: Array = _NO_VALUES  #: The loss of Hamerly's gap, or for Yinyang the drift.
    by_group: Array = _NO_VALUES  #: For Yinyang, the largest drift in the group.
    table: Array = _NO_TABLE  #: Elkan's G, by group and centre.


def choose_strategy(layout: CodebookLayout, bounded: bool) -> int:
    """Return the constant, such as `HAMERLY`, of the way to label rows that should be fastest.

    `bounded` says whether the rows' distance bounds can be kept for a later call.
    """
    if bounded:
        return HAMERLY if layout.is_transposed or layout.n_groups == 1 else YINYANG
    return ELKAN if len(layout.group_means) and not layout.is_transposed else EXHAUSTIVE


def bound_bytes(strategy: int, n_groups: int) -> int:
    """Return the bytes that a strategy keeps per row for the label and the bounds."""
    n_bounds = {HAMERLY: 1, YINYANG: 1 + n_groups}.get(strategy, 0)
    return 4 * (1 + n_bounds)


def new_row_bounds(plan: Plan, n_rows: int, keeps_rows: bool = False) -> RowBounds:
    """Allocate the labels and distance bounds that a strategy keeps for a chunk of `n_rows` rows.

    Every label starts as -1. With `keeps_rows`, there is also room for the packed rows.
    """
    n_words, n_groups = plan.book.panels.shape[1], plan.book.n_groups
    size = steps.batch_rows(n_words, n_groups)
    bounds = np.zeros(n_rows, np.float32) if plan.strategy in (HAMERLY, YINYANG) else _NO_VALUES
    n_batches = ceil_div(n_rows, size) if plan.strategy == YINYANG else 0
    group_bounds = np.zeros((n_batches, n_groups, size), np.float32)
    packed = aligned((n_rows, WORDS + n_words), np.float32) if keeps_rows else _NO_TABLE
    return RowBounds(np.full(n_rows, -1, np.int32), bounds, group_bounds, packed)


def new_plan(strategy: int, book: Codebook, drift: Array | None = None) -> Plan:
    """Return the plan for labelling rows by `strategy`, with the tables that it needs.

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
        return Plan(strategy, book, by_centre=losses)
    if strategy == YINYANG:
        group_drift = np.zeros(book.n_groups, np.float32)
        np.maximum.at(group_drift, book.group_of, drift)
        return Plan(strategy, book, by_centre=drift, by_group=group_drift)
    return Plan(strategy, book)


@compiled
def label_rows(
    plan: Plan, buffers: Batch, rows: RawRows, weights: Array, state: RowBounds, sums: ClusterSums
) -> None:
    """Label a chunk of rows, and write their labels and distance bounds to `state` in place.

    `buffers` is scratch space. Unless `sums` is empty, each row whose label changes is moved to its
    new cluster's sum. Empty `weights` mean that every row has weight 1.

    All strategies share this one compiled function, so that no new shape of data compiles again.
    """
    strategy, book, size = plan.strategy, plan.book, len(buffers.packed)
    for start in range(0, rows.n_rows, size):
        labels, bounds = state.labels[start : start + size], state.bounds[start : start + size]
        lower = state.group_bounds[start // size] if strategy == YINYANG else buffers.lower
        packed = state.packed[start:] if len(state.packed) else buffers.packed
        batch = replaced(buffers, some_rows(rows, start, size), packed, lower)

        # Pick the rows whose label is not yet proven.
        if strategy == HAMERLY:
            n_picked = _pick_by_gap(batch, plan.by_centre, labels, bounds)
        elif strategy == YINYANG:
            n_picked = _pick_by_group_bounds(batch, plan, labels, bounds)
        else:
            n_picked = steps.pick_all(batch)
        count = label_most(book, batch, n_picked, bounds) if book.is_transposed else n_picked

        # Search for the nearest centres of the first `count` of them.
        if len(book.centres) <= MOST_UNFILTERED:
            steps.measure_all(book, batch, count)
        elif count:
            if not len(state.packed) or labels[0] < 0:
                steps.pack_rows(book, batch, count)
            steps.reset_bounds(book, batch, count)
            if strategy == YINYANG:
                _start_at_label(book, batch, count, labels, bounds)
            elif strategy == ELKAN:
                _start_at_nearest_mean(book, batch, count)
            if strategy in (YINYANG, ELKAN):
                steps.filter_groups(book, batch, at_home=True)
                steps.bound_above(book, batch, count)
                if strategy == ELKAN:
                    _bound_by_centre_gaps(book, batch, count, plan.table)
                steps.filter_groups(book, batch, at_home=False)
            else:
                steps.filter_picked(book, batch, range(book.n_groups), count)
            steps.decide(book, batch, count, steps.EVERY_GROUP)

        # Store the new bounds and labels.
        if strategy == HAMERLY:
            _store_gaps(book, batch, count, bounds)
        elif strategy == YINYANG:
            for i in batch.picked[:count]:
                bounds[i] = batch.upper[i]
        steps.set_labels(batch, weights[start:], n_picked, labels, sums)


@inner
def _pick_by_gap(batch: Batch, losses: Array, labels: Array, gaps: Array) -> int:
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
def _store_gaps(book: Codebook, batch: Batch, count: int, gaps: Array) -> None:
    """Write to `gaps` a lower bound on how much farther each row's second centre is than its own.

    This applies to the first `count` rows listed in `batch.picked`, after their search.
    """
    for i in batch.picked[:count]:
        others = batch.lower[0, i]
        for group in range(1, book.n_groups):
            others = min(others, batch.lower[group, i])
        gaps[i] = (others - batch.upper[i]) * DOWN


@inner
def _pick_by_group_bounds(batch: Batch, plan: Plan, labels: Array, upper: Array) -> int:
    """List in `batch.picked` the rows whose label may have changed, and return their count.

    `upper` bounds each row's distance to its own centre, and `batch.lower` its distance to the
    other centres of each group (Yinyang's bounds). Both are first loosened in place by the drifts
    in `plan`, which are how far the centres have moved. A row is listed unless all its lower bounds
    are above its upper bound.
    """
    least, lower = batch.first, batch.lower
    for i in range(len(labels)):
        least[i], batch.second[i] = np.inf, plan.by_centre[np.uint32(max(labels[i], 0))]
    for group in range(len(lower)):
        bounds, moved = lower[group], plan.by_group[group]
        for i in range(len(labels)):
            bound = (bounds[i] - moved) * DOWN
            bounds[i], least[i] = bound, smaller(least[i], bound)
    for i in range(len(labels)):
        own = (upper[i] + batch.second[i]) * UP
        upper[i], batch.flags[i] = own, not least[i] > own
    return flagged(batch.flags, len(labels), batch.picked)


@inner
def _start_at_label(book: Codebook, batch: Batch, count: int, labels: Array, upper: Array) -> None:
    """Make each row's search start with the group of centres that holds its previous label.

    For the first `count` rows listed in `batch.picked`, that group goes to `batch.home`, and the
    row's entry of `upper`, a bound on the distance to its centre, goes to `batch.upper`. All other
    rows are marked `NOT_PICKED`.
    """
    batch.home[: len(labels)] = steps.NOT_PICKED
    for i in batch.picked[:count]:
        batch.home[i] = book.group_of[np.uint32(max(labels[i], 0))]
        batch.upper[i] = upper[i] if labels[i] >= 0 else np.inf


@inner
def _start_at_nearest_mean(book: Codebook, batch: Batch, count: int) -> None:
    """Make each row's search start with the group of centres whose mean the filter finds nearest.

    That group goes to `batch.home`. All `count` rows of the batch must be listed in `batch.picked`,
    and packed. The last row of `batch.lower` is overwritten.
    """
    steps.filter_picked(book, batch, range(book.n_groups, book.n_groups + 1), count)
    for i in range(count):
        batch.home[i] = batch.winner[i] - len(book.ids)
    steps.reset_bounds(book, batch, count)


@inner
def _bound_by_centre_gaps(book: Codebook, batch: Batch, count: int, table: Array) -> None:
    """Write Elkan's lower bound on each row's distance to each group to `batch.lower`.

    The bound is `table[group, c]` - u, where c is the row's best centre so far, u is an upper bound
    on the distance to c, and `table` bounds the distances from centres to groups of centres. The
    group that a row was already filtered against keeps its bound. The batch has `count` rows.
    """
    for i in range(count):
        batch.label[i] = book.ids[batch.winner[i]]
    for group in range(book.n_groups):
        bounds, gaps = batch.lower[group], table[group]
        for i in range(count):
            bound = (gaps[batch.label[i]] - batch.upper[i]) * DOWN
            bounds[i] = bounds[i] if batch.home[i] == np.uint32(group) else bound
