"""Border rows: where a part's rows cannot all be kept, the few that might soon change cluster.

A row's margin is how much farther its second centre is than its own. By the triangle inequality it
shrinks by at most the drift of those two centres, and so by at most the two largest drifts. A
border keeps every row whose margin is below its reach. Until the two largest drifts add up to that,
the other rows keep their labels, their sums stand, and the part need not be read.
"""

from typing import NamedTuple

import numpy as np

from kmeans_dask.data.dataset import most_chunk_rows
from kmeans_dask.devices.interface import Search
from kmeans_dask.exact.arrays import UNWEIGHTED, Array, frozen
from kmeans_dask.exact.cluster_sums import ClusterSums
from kmeans_dask.exact.distances import SLACK, SMALLEST_DISTANCE
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.steps import Steps, apply_steps

#: A border that overflows is thinned to this share of its room, so that it seldom does so again.
_AFTER_THINNING = 0.85
#: Rows from which a part's reach is judged: a border of 2% then has about forty among them.
_PROBES = 2048
#: In a small part, probing must not cost a noticeable share of the pass.
_LEAST_STRIDE = 31


def margin_lost(search: Search, earlier: Array) -> float:
    """The most that any margin can have shrunk since the centres were `earlier`."""
    squares = search.device.own_costs(search.centres, earlier, np.arange(len(earlier)))
    drifts = np.sqrt(np.sort(squares)[-2:])
    return float(drifts.sum()) * (1 + SLACK) + SMALLEST_DISTANCE


def border_capacity(search: Search, splitters: Array, n_bytes: int, row_bytes: int) -> int:
    """How many rows a border of so many bytes holds."""
    sums_bytes = 2 * len(search.centres) * splitters.nbytes
    # A row has its margin while the border is gathered, and its bounds after that.
    return max(0, n_bytes - sums_bytes) // (row_bytes + max(8, search.tally_bytes(1)))


class ReachProbe:
    """It estimates how far a border would reach, from rows all over a part."""

    def __init__(self, search: Search, n_rows: int) -> None:
        self._search = search
        self._n_rows = n_rows
        self._stride = max(_LEAST_STRIDE, n_rows // _PROBES) | 1  # Odd, unlike a raster's width.
        self._waiting: list[Array] = []
        self._margins: list[Array] = []

    def add(self, rows: Array) -> None:
        self._waiting.append(rows[:: self._stride].copy())
        if sum(map(len, self._waiting)) > most_chunk_rows(rows.shape[1]) // 4:
            self._measure()

    def _measure(self) -> None:
        if self._waiting:
            _, margins = self._search.margins(frozen(np.concatenate(self._waiting)))
            self._margins.append(np.fmax(margins, 0))
            self._waiting = []

    def reach(self, capacity: int) -> float:
        self._measure()
        margins = np.sort(np.concatenate([*self._margins, [np.inf]]))
        n_probes = len(margins) - 1
        return float(margins[min(n_probes, n_probes * capacity // self._n_rows)]) if capacity else 0


class _Run(NamedTuple):
    """Border rows, before the steps that make features of them."""

    rows: Array
    weights: Array
    steps: Steps

    def take(self, which: Array) -> "_Run":
        weights = self.weights[which] if len(self.weights) else UNWEIGHTED
        return _Run(self.rows.take(which, axis=0), weights, self.steps)


class _Piece(NamedTuple):
    run: _Run
    margins: Array

    def below(self, reach: float) -> "_Piece":
        kept = np.flatnonzero(self.margins < reach)
        return _Piece(self.run.take(kept), self.margins[kept])


class Gathering:
    """It picks a part's border rows from its chunks, and adds up all the rows meanwhile."""

    def __init__(self, search: Search, splitters: Array, reach: float) -> None:
        """`reach` is the most to try for."""
        self.sums = ClusterSums.zeros(len(search.centres), splitters)
        self._search = search
        self._reach = reach
        self._pieces: list[_Piece] = []
        self._size = 0

    def add(self, chunk: Chunk, compact: tuple[Array, Steps], capacity: int) -> Array:
        """Returns the chunk's labels. `compact` is as from `Workspace.compact`."""
        labels, margins = self._search.margins(chunk.rows)
        margins = np.fmax(margins, 0)  # Bounds that prove nothing may give NaN.
        nowhere = np.full(len(labels), -1, np.int32)
        self._search.device.move_rows(self.sums, chunk.rows, chunk.weights, nowhere, labels)
        rows, steps = compact
        self._pieces.append(_Piece(_Run(rows, chunk.weights, steps), margins).below(self._reach))
        self._size += len(self._pieces[-1].margins)
        if self._size > capacity:
            self._thin_out(int(_AFTER_THINNING * capacity))
        return labels

    def _thin_out(self, count: int) -> None:
        margins = np.concatenate([piece.margins for piece in self._pieces])
        self._reach = float(np.partition(margins, count)[count])
        for place, piece in enumerate(self._pieces):
            self._pieces[place] = piece.below(self._reach)
        self._size = sum(len(piece.margins) for piece in self._pieces)

    def border(self) -> "Border":
        """It takes the rows over, in runs about as long as chunks."""
        short, runs = [piece.run for piece in self._pieces], []
        self._pieces = []
        while short:
            steps = short[-1].steps
            room = most_chunk_rows(short[-1].rows.shape[1]) // 2
            joined: list[_Run] = []
            while short and room > 0 and short[-1].steps == steps:
                joined.append(short.pop())
                room -= len(joined[-1].rows)
            rows = np.concatenate([run.rows for run in joined])
            weights = np.concatenate([run.weights for run in joined])
            runs.append(_Run(frozen(rows), frozen(weights), steps))
        return Border(self._search, self.sums, self._reach, runs)


class Border:
    def __init__(self, search: Search, total: ClusterSums, reach: float, runs: list[_Run]) -> None:
        """`total` is of all the part's rows."""
        self._anchor = search.centres
        self._reach = reach
        self._runs = runs
        self._tally = search.tally(total.splitters, keep=True)
        self._inner = total.minus(self._own_sums())

    def holds_for(self, search: Search) -> bool:
        return margin_lost(search, self._anchor) < self._reach

    def sums(self, search: Search) -> ClusterSums:
        """Of all the part's rows, for centres for which it holds."""
        if self._tally.can_follow(search):
            self._tally.restart(search)
        else:
            self._tally = search.tally(self._inner.splitters, keep=True)
        return self._inner.plus(self._own_sums())

    def _own_sums(self) -> ClusterSums:
        device = self._tally.search.device
        for rows, weights, steps in self._runs:
            self._tally.assign(frozen(apply_steps(steps, rows, device)), weights)
        return self._tally.sums
