"""Comparing the rows of each cluster in a bucket, with only two runs of them in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.exact.distances import SLACK, SMALLEST_DISTANCE, Norm
from kmeans_dask.model.metrics import Metric
from kmeans_dask.runtime.regrouping import Stretch

#: Earlier rows that are met at once. A row is compared with a whole block even if the block's first
#: row is its original, and a smaller block would spend its time in gathering the rows.
_BLOCK_ROWS = 1024
#: A block is searched for copies if that adds under an eighth to its comparison with so many rows.
_FEWEST_FOR_GROUPING = 4 * _BLOCK_ROWS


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
        first_indices = [-1] * len(pieces)  # Known once a piece has been read.
        for own in pieces:
            ours = _Piece.read(own)
            # Each row's first near row so far, which at first is the row itself.
            originals = ours.records["index"].copy()
            for number in np.argsort(first_indices):
                if first_indices[number] < originals.max():
                    theirs = ours if pieces[number] is own else _Piece.read(pieces[number])
                    first_indices[number] = theirs.records["index"].min()
                    self._compare(ours, theirs, originals)
            is_copy = originals < ours.records["index"]
            found.append(Copies(ours.records["index"][is_copy], originals[is_copy]))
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
        rows, their_rows = ours.records["row"], theirs.records["row"]
        their_indices = theirs.records["index"]

        def search(places: Array, their_places: Array) -> None:
            for start in range(0, len(their_places), _BLOCK_ROWS):
                block = their_places[start : start + _BLOCK_ROWS]
                earlier = their_indices[block]
                places = places[originals[places] > earlier[0]]
                if not len(places):
                    return
                stops = np.searchsorted(earlier, originals[places])
                first = self._first_within(rows[places], their_rows[block], stops)
                originals[places[first >= 0]] = earlier[first[first >= 0]]

        for cluster in ours.clusters.keys() & theirs.clusters.keys():
            places, left = ours.clusters[cluster], theirs.clusters[cluster]
            while len(left) and len(places := places[originals[places] > their_indices[left[0]]]):
                block, left = np.split(left, [_BLOCK_ROWS])
                if len(places) < _FEWEST_FOR_GROUPING or not len(
                    heads := self._heads(their_rows[block])
                ):
                    search(places, block)
                    continue
                # The copies of these heads, however many, concern only the rows near a head.
                head_rows, left = (
                    frozen(their_rows[block[heads]], np.float64),
                    np.append(block, left),
                )
                stops = np.searchsorted(heads, np.arange(len(left)))
                head_of = self._first_within(their_rows[left], head_rows, stops)
                is_copy = head_of >= 0
                copies = left[is_copy]
                costs = self.device.own_costs(
                    their_rows[copies], head_rows, head_of[is_copy], self.norm
                )
                block, left = np.split(left[~is_copy], [np.count_nonzero(~is_copy[:_BLOCK_ROWS])])
                search(places, block)
                search(places[self._may_reach(rows[places], head_rows, costs.max())], copies)

    def _first_within(self, rows: Array, others: Array, stops: Array) -> Array:
        return self.device.first_within(rows, others, stops, self.most_cost, self.norm)

    def _heads(self, block: Array) -> Array:
        """The places of the rows that others copy, if those copies are over half of the block."""
        first = self._first_within(block, block, np.arange(len(block)))
        heads = np.unique(first[first >= 0])
        return heads if 2 * np.count_nonzero(first >= 0) > len(block) else heads[:0]

    def _may_reach(self, rows: Array, heads: Array, cost: float) -> Array:
        """Which rows may be near a row within `cost` of a head, by the triangle inequality."""
        power = 2 if self.norm == "squared" else 1
        distance = np.power([cost, self.most_cost], 1 / power).sum()
        with np.errstate(over="ignore"):
            reach = float((distance * (1 + SLACK) + SMALLEST_DISTANCE) ** power)
        stops = np.full(len(rows), len(heads))
        return self.device.first_within(rows, heads, stops, reach, self.norm) >= 0
