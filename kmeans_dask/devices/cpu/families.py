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
    upper_square,
)
from kmeans_dask.devices.cpu.codebook import Codebook
from kmeans_dask.devices.cpu.compiler import compiled, inlined, inner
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
    slots: Array  #: and their slots, or -1 where one is empty.
    listed: Array  #: The slots that are candidates.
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


@inlined
def _gather_bounds(book: Packed, batch: Batch, i: int, families: Array, scratch: _Scratch) -> int:
    n_slots = 0
    for family in families:
        if family < 0:
            continue
        start, stop = book.starts[family], book.starts[family + 1]
        bounds_of_row(book, batch.packed, batch, i, start, stop, batch.bounds)
        own_bounds, members = batch.bounds[0, start * LANES :], book.members[start * LANES :]
        bounds, slots = scratch.bounds[n_slots:], scratch.slots[n_slots:]
        for at in range((stop - start) * LANES):
            bounds[at], slots[at] = own_bounds[at], start * LANES + at if members[at] >= 0 else -1
        n_slots += (stop - start) * LANES
    return n_slots


@inlined
def _sort_by_bound(slots: Array, bounds: Array) -> None:
    for end in range(1, len(slots)):
        slot, place = slots[end], np.uint64(end)
        while place and bounds[slot] < bounds[slots[place - np.uint64(1)]]:
            slots[place], place = slots[place - np.uint64(1)], place - np.uint64(1)
        slots[place] = slot


@inner
def _keep_nearest(
    book: Packed, batch: Batch, rows: Rows, i: int, slots: Array, kept: Array, costs: Array
) -> None:
    """Merge these centres into those that a row has kept, whose `costs` are in order."""
    for slot in slots:
        if batch.bounds[0, slot] > framed_up(book, costs[-1]):
            continue
        centre, place = np.uint32(book.members[slot]), len(kept)
        ours = rough_cost(rows, i, book.centres[centre]), centre
        while place:
            theirs = costs[place - 1], np.uint32(kept[place - 1])
            if kept[place - 1] >= 0 and not precedes(
                rows, i, book.centres, ours, theirs, batch.rest
            ):
                break
            if place < len(kept):
                costs[place], kept[place] = theirs
            place -= 1
        if place < len(kept):
            costs[place], kept[place] = ours


@inner
def _choose_several(
    book: Packed, batch: Batch, rows: Rows, probes: Array, scratch: _Scratch, found: Array
) -> None:
    """One row at a time. Only the last places are in doubt, so only their rivals are measured.

    A centre is certain if its upper bound is below the lower bounds of all but the wanted number.
    """
    lower, listed, wanted = batch.bounds[0], scratch.listed, found.shape[1]
    for i in range(rows.n_rows):
        bounds = scratch.bounds[: _gather_bounds(book, batch, i, probes[i], scratch)]
        limit = first_limit(bounds, wanted) if wanted <= len(bounds) else INFINITY
        count = take_candidates(bounds, scratch.slots, limit, listed)
        _sort_by_bound(listed[:count], lower)
        beyond, n_certain = lower[listed[wanted]] if count > wanted else limit, 0
        for slot in listed[: min(count, wanted)]:
            if not upper_square(book, batch, batch.packed, i, slot, lower[slot]) < beyond:
                break
            found[i, n_certain] = book.members[slot]
            n_certain += 1
        if n_certain < wanted:
            kept, costs = found[i, n_certain:], scratch.costs[n_certain:]
            for place in range(len(costs)):
                costs[place] = np.inf
            _keep_nearest(book, batch, rows, i, listed[n_certain:count], kept, costs)
            count = take_candidates(bounds, scratch.slots, framed_up(book, costs[-1]), listed)
            _keep_nearest(book, batch, rows, i, listed[:count], kept, costs)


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
            _choose_several(book, batch, here, own_probes, scratch, found[start:])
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
