"""Comparing the rows of each cluster in a bucket, with only two runs of them in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.distances import Norm
from kmeans_dask.model.metrics import Metric
from kmeans_dask.runtime.regrouping import Stretch

_NONE = np.iinfo(np.int64).max
#: Earlier rows that are met at once. Packed, they stay in the L2 cache.
_BLOCK_VALUES, _FEWEST_BLOCK_ROWS = 2**19, 256


class Copies(NamedTuple):
    """The rows that duplicate another, in order."""

    rows: Array
    originals: Array

    @classmethod
    def joined(cls, found: list["Copies"]) -> "Copies":
        nothing = np.empty(0, np.int64)
        rows, originals = map(np.concatenate, zip((nothing, nothing), *found, strict=True))
        order = np.argsort(rows)
        return cls(rows[order], originals[order])

    def originals_of(self, indices: Array) -> Array:
        if not len(self.rows):
            return np.full(len(indices), -1)
        places = np.minimum(np.searchsorted(self.rows, indices), len(self.rows) - 1)
        return np.where(self.rows[places] == indices, self.originals[places], -1)


def most_cost_for(threshold: float, metric: Metric) -> float:
    """The largest of a device's costs whose distance is at most `threshold`, rounding and all."""
    low, high = 0, int(np.float64(math.inf).view(np.int64))  # Floats order as their bits do.
    while high - low > 1:
        middle = (low + high) // 2
        distance = metric.as_distance(metric.scaled(np.array([middle]).view(np.float64)))[0]
        low, high = (middle, high) if distance <= threshold else (low, middle)
    return float(np.int64(low).view(np.float64))


class _Piece(NamedTuple):
    records: Array
    clusters: dict[int, Array]  #: Each one's places, in the order of the rows.

    @classmethod
    def read(cls, stretches: list[Stretch]) -> "_Piece":
        records = np.concatenate([stretch.read() for stretch in stretches])
        order = np.lexsort((records["index"], records["group"]))
        groups, starts = np.unique(records["group"][order], return_index=True)
        return cls(records, dict(zip(groups.tolist(), np.split(order, starts[1:]), strict=True)))


@dataclass(frozen=True)
class BucketComparer:
    device: Device
    norm: Norm
    most_cost: float
    run_bytes: int

    def __call__(self, stretches: list[Stretch]) -> Copies:
        pieces, found = list(self._pieces(stretches)), []
        for own in pieces:
            piece = _Piece.read(own)
            originals = np.full(len(piece.records), _NONE)
            for other in pieces:
                self._compare(piece, piece if other is own else _Piece.read(other), originals)
            is_copy = originals != _NONE
            found.append(Copies(piece.records["index"][is_copy], originals[is_copy]))
        return Copies.joined(found)

    def _pieces(self, stretches: list[Stretch]) -> Iterator[list[Stretch]]:
        piece: list[Stretch] = []
        n_bytes = 0
        for stretch in stretches:
            if piece and n_bytes + stretch.n_bytes > self.run_bytes:
                yield piece
                piece, n_bytes = [], 0
            piece.append(stretch)
            n_bytes += stretch.n_bytes
        if piece:
            yield piece

    def _compare(self, ours: _Piece, theirs: _Piece, originals: Array) -> None:
        """Lower each of our rows' original to the first of theirs that is near and earlier."""
        indices, rows = ours.records["index"], ours.records["row"]
        step = max(_FEWEST_BLOCK_ROWS, _BLOCK_VALUES // rows.shape[1])
        for cluster in ours.clusters.keys() & theirs.clusters.keys():
            places, their_places = ours.clusters[cluster], theirs.clusters[cluster]
            for start in range(0, len(their_places), step):
                block = their_places[start : start + step]
                earlier = theirs.records["index"][block]
                places = places[np.minimum(indices[places], originals[places]) > earlier[0]]
                if not len(places):
                    break
                stops = np.searchsorted(earlier, np.minimum(indices[places], originals[places]))
                others = theirs.records["row"][block]
                first = self.device.first_within(
                    rows[places], others, stops, self.most_cost, self.norm
                )
                originals[places[first >= 0]] = earlier[first[first >= 0]]
