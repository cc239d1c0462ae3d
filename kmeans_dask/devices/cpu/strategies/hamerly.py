"""One bound per row (Hamerly, 2010), kept as a single gap.

Let gap = (a lower bound on the distance to any other centre) - (an upper bound on the distance
to the row's own). By the triangle inequality, when the centres move, the first falls by at most
the largest drift of another centre, and the second rises by at most its own centre's drift.
While the gap stays positive the label stands, and the row is not read.
"""

import numpy as np

from kmeans_dask.devices.cpu.batch import Batch, pick_all, scan_picked
from kmeans_dask.devices.cpu.compiler import inner, merged
from kmeans_dask.devices.cpu.frame import DOWN, UP
from kmeans_dask.devices.cpu.layout import Layout
from kmeans_dask.devices.cpu.packed import Packed
from kmeans_dask.devices.cpu.rows import Rows, some_rows
from kmeans_dask.devices.cpu.settling import adopt, settle
from kmeans_dask.devices.cpu.strategies.base import HAMERLY, Hints, Kept, Strategy, prepare
from kmeans_dask.devices.cpu.vectors import flagged
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums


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
def _pick(batch: Batch, losses: Array, labels: Array, gaps: Array) -> int:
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
            count = _pick(batch, hints.by_centre, labels, gaps)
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
