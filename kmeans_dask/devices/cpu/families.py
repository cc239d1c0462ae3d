"""The nearest centres among a few families of them, which is one level of a tree.

Each family is a group of panels. The pairs of a row and a family are sorted by family, so that they
run as dense tiles.
"""

from typing import NamedTuple

import numpy as np

from kmeans_dask.devices.cpu.batch import (
    INFINITY,
    Batch,
    begin,
    new_batch,
    note_scan,
    pack,
    pick_all,
    scan_tiles,
    tighten,
)
from kmeans_dask.devices.cpu.codebook import Codebook
from kmeans_dask.devices.cpu.compiler import compiled, inner
from kmeans_dask.devices.cpu.direct import precedes, rough_cost
from kmeans_dask.devices.cpu.layout import family_layout
from kmeans_dask.devices.cpu.neighbours import first_limit, take_candidates
from kmeans_dask.devices.cpu.packed import Packed
from kmeans_dask.devices.cpu.rows import Rows, as_rows, some_rows
from kmeans_dask.devices.cpu.settling import framed_up, recheck
from kmeans_dask.devices.cpu.tiles import bounds_of_row
from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.devices.interface import Families
from kmeans_dask.exact.arrays import Array, frozen

#: A batch gives each family about so many rows, or the last tile of each would be mostly empty.
_ROWS_PER_FAMILY = 48
_FEWEST_BATCH_ROWS = 512


class _Scratch(NamedTuple):
    ends: Array  #: By family, where its pairs end in `pairs`.
    pairs: Array
    bounds: Array  #: Those of one row's families, side by side,
    members: Array  #: and their centres.
    listed: Array
    costs: Array  #: Of the centres that the row has kept.


class PackedFamilies(Families):
    def __init__(
        self, centres: Array, parents: Array, n_probe: int, book: Codebook | None = None
    ) -> None:
        super().__init__(centres, parents, n_probe)
        self._book = book or Codebook(self.centres, family_layout(self.centres, parents, n_probe))
        self.centres = self._book.centres  # One array, so that it is pickled once.

    def moved_to(self, centres: Array) -> "PackedFamilies":
        book = Codebook(centres, self._book.layout)
        return PackedFamilies(book.centres, self.parents, self.n_probe, book)

    def nearest_among(self, rows: Array, probes: Array, count: int) -> Array:
        book, width = self._book.packed, probes.shape[1]
        size = min(max(_ROWS_PER_FAMILY * book.n_groups // width, _FEWEST_BATCH_ROWS), len(rows))
        slots = LANES * int(np.sort(np.diff(book.starts))[-width:].sum())
        batch = new_batch(book, size, width)
        scratch = _Scratch(
            np.empty(book.n_groups + 1, np.int64),
            np.empty(len(batch.packed) * width, np.uint32),
            np.empty(slots, np.float32),
            np.empty(slots, np.int32),
            np.empty(slots + 1, np.uint32),
            np.empty(count),
        )
        found = np.full((len(rows), count), -1, np.int32)
        _nearest_among(book, batch, as_rows(rows), frozen(probes, np.int32), scratch, found)
        return found


@inner
def _sort_pairs(probes: Array, ends: Array, pairs: Array) -> None:
    """A pair is its place in the flat `probes`."""
    for family in range(len(ends)):
        ends[family] = 0
    for family in probes:
        ends[family + 1] += family >= 0
    for family in range(1, len(ends)):
        ends[family] += ends[family - 1]
    for pair in range(len(probes)):
        if probes[pair] >= 0:
            pairs[ends[probes[pair]]] = pair
            ends[probes[pair]] += 1


@inner
def _measure_rows(
    book: Packed, batch: Batch, rows: Rows, probes: Array, scratch: _Scratch, found: Array
) -> None:
    """Several centres for each row, one row at a time, as in `neighbours`."""
    costs, listed, wanted = scratch.costs, scratch.listed, found.shape[1]
    for i in range(rows.n_rows):
        n_slots, n_kept, kept = 0, 0, found[i]
        for probe in range(probes.shape[1]):
            family = probes[i, probe]
            if family < 0:
                continue
            start, stop = book.starts[family], book.starts[family + 1]
            bounds_of_row(book, batch.packed, batch, i, start, stop, batch.bounds)
            own_bounds, own_members = (
                batch.bounds[0, start * LANES :],
                book.members[start * LANES :],
            )
            bounds, members = scratch.bounds[n_slots:], scratch.members[n_slots:]
            for slot in range((stop - start) * LANES):
                bounds[slot], members[slot] = own_bounds[slot], own_members[slot]
            n_slots += (stop - start) * LANES
        bounds = scratch.bounds[:n_slots]
        limit = first_limit(bounds, wanted) if wanted <= n_slots else INFINITY
        for _ in range(2):
            for centre in listed[: take_candidates(bounds, scratch.members, limit, listed)]:
                cost, place = rough_cost(rows, i, book.centres[centre]), n_kept
                while place and precedes(
                    rows,
                    i,
                    book.centres,
                    (cost, centre),
                    (costs[place - 1], np.uint32(kept[place - 1])),
                    batch.rest,
                ):
                    if place < wanted:
                        costs[place], kept[place] = costs[place - 1], kept[place - 1]
                    place -= 1
                if place < wanted:
                    costs[place], kept[place] = cost, centre
                n_kept = min(n_kept + 1, wanted)
            limit = framed_up(book, costs[-1]) if n_kept == wanted else INFINITY


@compiled
def _nearest_among(
    book: Packed, batch: Batch, rows: Rows, probes: Array, scratch: _Scratch, found: Array
) -> None:
    size, width = len(batch.packed), np.uint32(probes.shape[1])
    for start in range(0, rows.n_rows, size):
        here, own_probes = some_rows(rows, start, size), probes[start : start + size]
        count = here.n_rows
        pick_all(batch, count)
        pack(book, batch, here, count, batch.packed)
        begin(book, batch, count, batch.packed)
        if found.shape[1] > 1:
            _measure_rows(book, batch, here, own_probes, scratch, found[start:])
            continue
        _sort_pairs(own_probes.reshape(-1), scratch.ends, scratch.pairs)
        for family in range(book.n_groups):
            pairs = scratch.pairs[scratch.ends[family - 1] if family else 0 : scratch.ends[family]]
            for at in range(len(pairs)):
                batch.queue[at] = pairs[at] // width
            scan_tiles(book, batch, batch.packed, family, len(pairs))
            for at in range(len(pairs)):
                note_scan(batch, batch.packed, at, pairs[at] - batch.queue[at] * width, batch.lower)
        n_doubtful = 0
        for i in range(count):
            batch.label[i], batch.queue[n_doubtful] = book.members[batch.winner[i]], i
            n_doubtful += not batch.rival[i] > tighten(book, batch, batch.packed, i)
        recheck(book, batch, here, batch.packed, n_doubtful, batch.lower, own_probes)
        for i in range(count):
            found[start + i, 0] = batch.label[i]
