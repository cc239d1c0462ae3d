"""Rule out groups by their distance from a nearby centre (Elkan, 2003). It keeps no bounds.

A row x is first scanned against the group whose mean is nearest, which gives a centre c and an
upper bound u on ‖x - c‖. If every centre of another group is at least G from c, then by the
triangle inequality each is at least G - u from x. Where that exceeds u, the group cannot win.
"""

import dataclasses

import numpy as np

from kmeans_dask.devices.cpu.batch import (
    DOWN,
    Batch,
    pack_all,
    scan_all,
    scan_homes,
    scan_others,
    settle,
)
from kmeans_dask.devices.cpu.codebook import Codebook, Packed
from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.devices.cpu.strategies.exhaustive import Exhaustive
from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums


class Elkan(Exhaustive):
    def assign(
        self,
        book: Codebook,
        batch: Batch,
        rows: Array,
        weights: Array,
        drift: Array,
        sums: ClusterSums,
    ) -> None:
        if "elkan" not in book.memo:
            if len(rows) < 2 * len(book.centres):  # Finding the gaps costs as much as k rows.
                super().assign(book, batch, rows, weights, drift, sums)
                return
            book.memo["elkan"] = _guide_and_gaps(book, batch)
        guide, gaps = book.memo["elkan"]
        _assign(book.packed, guide, gaps, batch, rows, weights, self.labels, sums)


def _guide_and_gaps(book: Codebook, batch: Batch) -> tuple[Packed, Array]:
    """The groups' means, packed in the book's frame, and G by group and slot."""
    layout, n = book.layout, book.layout.n_groups
    by_slot, size = book.centres[layout.members[: len(book.centres)]], layout.group_panels * LANES
    means = [by_slot[g * size : (g + 1) * size].mean(axis=0) for g in range(n)]
    members = np.append(np.arange(n), np.full(-n % LANES, -1)).astype(np.int32)
    guide = dataclasses.replace(layout, members=members, group_panels=len(members) // LANES)
    gaps = np.empty((n, len(by_slot)), np.float32)
    _find_gaps(book.packed, batch, by_slot, gaps)
    return Codebook(np.array(means), guide).packed, gaps


@compiled
def _find_gaps(book: Packed, batch: Batch, centres: Array, gaps: Array) -> None:
    size = len(batch.words)
    for start in range(0, len(centres), size):
        count = min(size, len(centres) - start)
        pack_all(book, batch, centres[start : start + size])
        scan_all(book, batch, count, batch.lower)
        for group in range(book.n_groups):
            for i in range(count):
                gaps[group, start + i] = batch.lower[group, i]


@compiled
def _assign(
    book: Packed,
    guide: Packed,
    gaps: Array,
    batch: Batch,
    rows: Array,
    weights: Array,
    labels: Array,
    sums: ClusterSums,
) -> None:
    size, lower = len(batch.words), batch.lower
    for start in range(0, len(rows), size):
        here, count = slice(start, start + size), min(size, len(rows) - start)
        pack_all(book, batch, rows[here])
        scan_all(guide, batch, count, lower)
        for i in range(count):
            batch.home[i], batch.best[i], batch.rival[i] = batch.winner[i], np.inf, np.inf
        scan_homes(book, batch, count, count, lower)
        for group in range(book.n_groups):
            bounds, from_winner = lower[group], gaps[group]
            for i in range(count):
                bound = (from_winner[batch.winner[i]] - batch.upper[i]) * DOWN
                bounds[i] = bounds[i] if batch.home[i] == np.uint32(group) else bound
        scan_others(book, batch, count, lower)
        settle(book, batch, rows[here], weights[here], count, lower, labels[here], sums)
