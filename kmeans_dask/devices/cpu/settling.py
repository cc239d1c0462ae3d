"""The last steps of a search: measuring the centres that the filter cannot rule out.

Only those are measured, so a row that the filter serves badly costs no other row anything.
"""

import numpy as np

from kmeans_dask.devices.cpu.batch import INFINITY, Batch, tighten
from kmeans_dask.devices.cpu.cluster_sums import move_row
from kmeans_dask.devices.cpu.compiler import inlined, inner, merged
from kmeans_dask.devices.cpu.direct import precedes, rough_cost
from kmeans_dask.devices.cpu.frame import UP, root_down, smaller
from kmeans_dask.devices.cpu.packed import LEADING, Packed
from kmeans_dask.devices.cpu.rows import Rows, prefetch_listed, rows_ahead
from kmeans_dask.devices.cpu.tiles import bounds_of_row
from kmeans_dask.devices.cpu.vectors import LANES, at_most, least_of, lowest_bit
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.exact.cluster_sums import ClusterSums

_EVERY_GROUP = frozen(np.empty((0, 0)), np.int32)


@inlined
def framed_up(book: Packed, cost: float) -> np.float32:
    """A centre whose squared lower bound is above this is farther than one with this cost."""
    return np.float32(cost * book.scale * book.scale + 2 * book.underflow) * UP


@inlined
def _framed_down(book: Packed, cost: float) -> np.float32:
    return np.float32(min(cost * book.scale * book.scale, 1e37) - book.underflow)


@inner
def bound_above(book: Packed, batch: Batch, rows: Rows, packed: Array, count: int) -> None:
    """Give each picked row the upper bound that its winner so far proves."""
    ahead = rows_ahead(rows)
    for place in range(count):
        i = batch.picked[place]
        if book.filter == LEADING:
            prefetch_listed(rows, batch.picked, place + ahead, count)
            cost = rough_cost(rows, i, book.centres[np.uint32(book.members[batch.winner[i]])])
            batch.upper[i] = smaller(np.sqrt(framed_up(book, cost)) * UP, batch.upper[i])
        else:
            tighten(book, batch, packed, i)


@inner
def recheck(
    book: Packed, batch: Batch, rows: Rows, packed: Array, count: int, lower: Array, probes: Array
) -> None:
    """Label the queued rows. Each measures its winner, and then the centres that come as near.

    A group that has not been scanned lies beyond the row's upper bound, which only ever falls. If
    there are `probes`, each row has those groups alone, and its bounds are by probe.
    """
    bounds, ahead = batch.bounds[0], rows_ahead(rows)
    for place in range(count):
        prefetch_listed(rows, batch.queue, place + ahead, count)
        i = batch.queue[place]
        winner = own = np.int64(batch.winner[i])
        label = np.uint32(book.members[winner])
        best = winners_cost = rough_cost(rows, i, book.centres[label])
        reach = framed_up(book, best)
        upper = smaller(np.sqrt(reach) * UP, batch.upper[i])
        left_out_of = -1  # The bound that has been renewed without the best so far.
        for probe in range(probes.shape[1] if len(probes) else book.n_groups):
            group = probes[i, probe] if len(probes) else probe
            if group < 0 or lower[probe, i] > upper:
                continue
            start, stop = book.starts[group] * LANES, book.starts[group + 1] * LANES
            rest = batch.group_second[probe, i]
            if rest > reach:  # The scan has already named the group's one candidate.
                start = np.int64(batch.group_slot[probe, i])
                stop = start + 1
            else:
                bounds_of_row(book, packed, batch, i, start // LANES, stop // LANES, batch.bounds)
            for first_slot in range(start, stop, LANES):
                candidates = at_most(bounds, first_slot, reach) if stop > start + 1 else 1
                while candidates:
                    slot = first_slot + lowest_bit(candidates)
                    candidates &= candidates - 1
                    centre = np.uint32(book.members[np.uint64(slot)])
                    if slot == winner or book.members[np.uint64(slot)] < 0:
                        continue
                    cost = rough_cost(rows, i, book.centres[centre])
                    bounds[np.uint64(slot)] = _framed_down(book, cost)
                    if precedes(rows, i, book.centres, (cost, centre), (best, label), batch.rest):
                        if left_out_of >= 0:
                            passed = root_down(_framed_down(book, best))
                            lower[left_out_of, i] = smaller(lower[left_out_of, i], passed)
                        best, label, own, left_out_of = cost, centre, slot, -1
                        reach = framed_up(book, best)
                        upper = smaller(np.sqrt(reach) * UP, upper)
            bounds[winner], bounds[own] = _framed_down(book, winners_cost), INFINITY
            if stop > start + 1:
                lower[probe, i] = root_down(least_of(bounds, start, stop))
            else:
                lower[probe, i] = root_down(smaller(bounds[start], rest))
            left_out_of = probe if start <= own < stop else left_out_of
        batch.label[i], batch.upper[i] = label, upper


@inner
def _accept(book: Packed, batch: Batch, packed: Array, count: int, lower: Array) -> int:
    """A winner stands if every rival's lower bound is above its upper. Other rows are queued."""
    n_doubtful = 0
    for place in range(count):
        i = batch.picked[place]
        if batch.rival[i] > tighten(book, batch, packed, i):
            label = batch.label[i] = np.uint32(book.members[batch.winner[i]])
            lower[book.group_of[label], i] = root_down(batch.runner[i])
        else:
            batch.queue[n_doubtful] = i
            n_doubtful += 1
    return n_doubtful


@merged
def settle(book: Packed, batch: Batch, rows: Rows, packed: Array, count: int, lower: Array) -> None:
    """Label the picked rows."""
    n_doubtful = _accept(book, batch, packed, count, lower)
    recheck(book, batch, rows, packed, n_doubtful, lower, _EVERY_GROUP)


@inner
def adopt(
    batch: Batch, rows: Rows, weights: Array, count: int, labels: Array, sums: ClusterSums
) -> None:
    """Give the picked rows their new labels, and move those that change between the sums."""
    if not len(sums.counts):
        for place in range(count):
            labels[batch.picked[place]] = batch.label[batch.picked[place]]
        return
    n_changed = 0
    for place in range(count):
        i = batch.queue[np.uint64(n_changed)] = batch.picked[place]
        n_changed += np.int32(batch.label[i]) != labels[i]
    ahead = rows_ahead(rows)
    for place in range(-ahead, n_changed):
        prefetch_listed(rows, batch.queue, place + ahead, n_changed)
        if place >= 0:
            i = batch.queue[np.uint64(place)]
            weight = weights[i] if len(weights) else 1.0
            move_row(sums, rows, i, weight, labels[i], np.int32(batch.label[i]))
            labels[i] = batch.label[i]
