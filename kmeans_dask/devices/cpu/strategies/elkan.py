"""Rule out groups by their distance from a nearby centre (Elkan, 2003). It keeps no bounds.

A row x is first scanned against the group whose mean is nearest, which gives a centre c and an
upper bound u on ‖x - c‖. If every centre of another group is at least G from c, then by the
triangle inequality each is at least G - u from x. Where that exceeds u, the group cannot win.
"""

import numpy as np

from kmeans_dask.devices.cpu.batch import (
    Batch,
    begin,
    pick_all,
    scan_homes,
    scan_others,
    scan_picked,
)
from kmeans_dask.devices.cpu.compiler import merged
from kmeans_dask.devices.cpu.frame import DOWN
from kmeans_dask.devices.cpu.packed import Packed
from kmeans_dask.devices.cpu.rows import Rows, some_rows
from kmeans_dask.devices.cpu.settling import adopt, bound_above, settle
from kmeans_dask.devices.cpu.strategies.base import ELKAN, Hints, Kept, prepare
from kmeans_dask.devices.cpu.strategies.hamerly import Exhaustive
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums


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
