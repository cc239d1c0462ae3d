"""Each row's first other row within a distance, with the filter ruling out nearly all."""

import numpy as np

from kmeans_dask.devices.cpu.batch import Batch, begin, new_batch, pack, pick_all
from kmeans_dask.devices.cpu.codebook import Codebook
from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.devices.cpu.direct import is_within
from kmeans_dask.devices.cpu.layout import ordered_layout
from kmeans_dask.devices.cpu.packed import Packed
from kmeans_dask.devices.cpu.rows import Rows, as_rows, some_rows
from kmeans_dask.devices.cpu.settling import framed_up
from kmeans_dask.devices.cpu.tiles import bounds_of_tile
from kmeans_dask.devices.cpu.vectors import LANES, TILE_ROWS, at_most, lowest_bit
from kmeans_dask.exact.arrays import Array, frozen


def first_within(rows: Array, others: Array, stops: Array, most_cost: float) -> Array:
    others = frozen(others, np.float64)
    book = Codebook(others, ordered_layout(others)).packed
    tile, found = np.empty((TILE_ROWS, len(book.members)), np.float32), np.full(len(rows), -1)
    batch, stops = new_batch(book, len(rows)), frozen(stops, np.int64)
    _first_within(book, batch, as_rows(rows), stops, most_cost, tile, found)
    return found


@compiled
def _first_within(
    book: Packed,
    batch: Batch,
    rows: Rows,
    stops: Array,
    most_cost: float,
    tile: Array,
    found: Array,
) -> None:
    size, reach = len(batch.packed), framed_up(book, most_cost)
    for start in range(0, rows.n_rows, size):
        here = some_rows(rows, start, size)
        pick_all(batch, here.n_rows)
        pack(book, batch, here, here.n_rows, batch.packed)
        begin(book, batch, here.n_rows, batch.packed)
        for i in range(here.n_rows):
            if i % TILE_ROWS == 0:
                last = 0
                for stop in stops[start + i : start + i + TILE_ROWS]:
                    last = max(last, stop)
                bounds_of_tile(book, batch.packed, batch, i, 0, (last + LANES - 1) // LANES, tile)
            for first_slot in range(0, stops[start + i], LANES):
                candidates = at_most(tile[i % TILE_ROWS], first_slot, reach)
                while candidates and found[start + i] < 0:
                    other = first_slot + lowest_bit(candidates)
                    candidates &= candidates - 1
                    if other < stops[start + i] and is_within(
                        here, i, book.centres[other], most_cost, batch.rest
                    ):
                        found[start + i] = other
