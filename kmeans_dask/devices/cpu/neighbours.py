"""The few nearest centres of each row, by the definition, with the filter ruling out groups."""

import numpy as np

from kmeans_dask.devices.cpu.batch import UP, Batch, new_batch, pack_all, scan_all
from kmeans_dask.devices.cpu.codebook import Codebook, Packed
from kmeans_dask.devices.cpu.compiler import compiled, inlined
from kmeans_dask.devices.cpu.direct import squared_panel
from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.exact.arrays import Array, frozen


def nearest_few(rows: Array, book: Codebook, count: int) -> tuple[Array, Array]:
    """Indices and squared distances of `count` centres per row: nearest, then lowest, first."""
    indices, costs = np.empty((len(rows), count), np.int32), np.empty((len(rows), count))
    _nearest_few(book.packed, new_batch(book.packed), frozen(rows), indices, costs)
    return indices, costs


@inlined
def _insert(cost: float, centre: int, costs: Array, indices: Array) -> None:
    place = len(costs)
    while place and (
        cost < costs[place - 1] or (cost == costs[place - 1] and centre < indices[place - 1])
    ):
        if place < len(costs):
            costs[place], indices[place] = costs[place - 1], indices[place - 1]
        place -= 1
    if place < len(costs):
        costs[place], indices[place] = cost, centre


@compiled
def _nearest_few(book: Packed, batch: Batch, rows: Array, indices: Array, costs: Array) -> None:
    size, k = len(batch.words), len(book.group_of)
    for start in range(0, len(rows), size):
        count = min(size, len(rows) - start)
        pack_all(book, batch, rows[start : start + size])
        scan_all(book, batch, count, batch.lower)
        for place in range(count):
            best, which = costs[start + place], indices[start + place]
            for i in range(len(best)):
                best[i], which[i] = np.inf, k
            # The winner's group comes first, because it tightens the reach most.
            own = min(batch.winner[place] // (book.group_panels * LANES), book.n_groups - 1)
            reach = np.float32(np.inf)
            for turn in range(-1, book.n_groups):
                group = own if turn < 0 else turn
                if turn == own or batch.lower[group, place] > reach:
                    continue
                first = group * book.group_panels
                for panel in range(first, min(first + book.group_panels, len(book.panels))):
                    squared_panel(rows[start + place], book.exact[panel], batch.costs)
                    for lane in range(min(LANES, k - panel * LANES)):
                        if batch.costs[lane] <= best[-1]:
                            centre = book.members[panel * LANES + lane]
                            _insert(batch.costs[lane], centre, best, which)
                framed = best[-1] * book.scale * book.scale + 2 * book.underflow
                reach = np.float32(np.sqrt(framed)) * UP
