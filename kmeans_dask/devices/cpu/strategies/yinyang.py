"""A bound per row and group of nearby centres (Yinyang k-means; Ding and others, 2015).

Each row keeps an upper bound on the distance to its own centre, and per group a lower bound on
the distance to that group's other centres. By the triangle inequality, the first rises by at
most its centre's drift, and the second falls by at most the group's largest drift. A group
whose bound stays above the upper bound cannot win. A row with any other group is first scanned
against its own, which tightens the upper bound, and then against those that remain.
"""

import numpy as np

from kmeans_dask.devices.cpu.batch import NOT_PICKED, Batch, batch_rows, scan_homes, scan_others
from kmeans_dask.devices.cpu.compiler import inner, merged
from kmeans_dask.devices.cpu.frame import DOWN, UP, smaller
from kmeans_dask.devices.cpu.layout import Layout
from kmeans_dask.devices.cpu.packed import Packed
from kmeans_dask.devices.cpu.rows import Rows, some_rows
from kmeans_dask.devices.cpu.settling import adopt, bound_above, settle
from kmeans_dask.devices.cpu.strategies.base import YINYANG, Hints, Kept, Strategy, prepare
from kmeans_dask.devices.cpu.vectors import flagged
from kmeans_dask.exact.arrays import Array, ceil_div
from kmeans_dask.exact.cluster_sums import ClusterSums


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
def _pick(batch: Batch, hints: Hints, labels: Array, upper: Array, lower: Array) -> int:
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
        count = _pick(batch, hints, labels, upper, lower)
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
