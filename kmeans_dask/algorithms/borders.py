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


def border_capacity(search: Search, splitters: Array, n_bytes: int, chunk: Chunk) -> int:
    """How many such rows a border of so many bytes holds."""
    sums_bytes = 2 * len(search.centres) * splitters.nbytes
    own_bytes = chunk.rows.shape[1] * chunk.rows.itemsize + 8 * bool(len(chunk.weights))
    # A row has its margin while the border is gathered, and its bounds after that.
    return max(0, n_bytes - sums_bytes) // (own_bytes + max(8, search.tally_bytes(1)))


class ReachProbe:
    """It estimates how far a border would reach, from rows all over a part."""

    def __init__(self, n_rows: int) -> None:
        self.stride = max(_LEAST_STRIDE, n_rows // _PROBES) | 1  # Odd, unlike a raster's width.
        self._n_rows = n_rows
        self._margins: list[Array] = []

    def add(self, margins: Array) -> None:
        self._margins.append(np.fmax(margins, 0))

    def reach(self, capacity: int) -> float:
        margins = np.sort(np.concatenate([*self._margins, [np.inf]]))
        n_probes = len(margins) - 1
        return float(margins[min(n_probes, n_probes * capacity // self._n_rows)]) if capacity else 0


class _Piece(NamedTuple):
    rows: Array
    weights: Array
    margins: Array

    def below(self, reach: float) -> "_Piece":
        kept = np.flatnonzero(self.margins < reach)
        weights = self.weights[kept] if len(self.weights) else UNWEIGHTED
        return _Piece(self.rows.take(kept, axis=0), weights, self.margins[kept])


class Gathering:
    """It picks a part's border rows from its chunks, and adds up all the rows meanwhile."""

    def __init__(self, search: Search, splitters: Array, reach: float) -> None:
        """`reach` is the most to try for."""
        self.sums = ClusterSums.zeros(len(search.centres), splitters)
        self._search = search
        self._reach = reach
        self._pieces: list[_Piece] = []
        self._size = 0

    def add(self, chunk: Chunk, capacity: int) -> tuple[Array, Array]:
        """The chunk's labels and margins."""
        labels, margins = self._search.margins(chunk.rows)
        margins = np.fmax(margins, 0)  # Bounds that prove nothing may give NaN.
        nowhere = np.full(len(labels), -1, np.int32)
        self._search.device.move_rows(self.sums, chunk.rows, chunk.weights, nowhere, labels)
        self._pieces.append(_Piece(chunk.rows, chunk.weights, margins).below(self._reach))
        self._size += len(self._pieces[-1].rows)
        if self._size > capacity:
            self._thin_out(int(_AFTER_THINNING * capacity))
        return labels, margins

    def _thin_out(self, count: int) -> None:
        margins = np.concatenate([piece.margins for piece in self._pieces])
        self._reach = float(np.partition(margins, count)[count])
        for place, piece in enumerate(self._pieces):
            self._pieces[place] = piece.below(self._reach)
        self._size = sum(len(piece.rows) for piece in self._pieces)

    def border(self) -> "Border":
        """It takes the rows over, in runs as long as chunks."""
        runs, pieces = [], self._pieces
        while pieces:
            run, room = [], most_chunk_rows(pieces[-1].rows.shape[1])
            while pieces and room > 0:
                run.append(pieces.pop())
                room -= len(run[-1].rows)
            rows, weights, _ = map(np.concatenate, zip(*run, strict=True))
            runs.append((frozen(rows), frozen(weights)))
        return Border(self._search, self.sums, self._reach, runs)


class Border:
    def __init__(
        self, search: Search, total: ClusterSums, reach: float, runs: list[tuple[Array, Array]]
    ) -> None:
        """`total` is of all the part's rows, and `runs` has the border's rows and weights."""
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
        for rows, weights in self._runs:
            self._tally.assign(rows, weights)
        return self._tally.sums
