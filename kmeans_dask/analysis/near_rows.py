"""Compares the rows of one bucket of a shuffle: with each other, or with another input's rows.

A row's *rank* decides which of two near rows is kept: the lower one. It is a complex number, which
NumPy orders by its real part first. That part is minus the row's priority. The imaginary part holds
what a float lost of a large integer priority, and below that the row's number.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.backends import Array, Backend, frozen
from kmeans_dask.backends.reference.distances import SLACK, SMALLEST_DISTANCE, Norm
from kmeans_dask.engine.shuffle import RunSegment, joined

#: The fields of a shuffled record, before its `row`. A row is a member of its own cluster, and may
#: also be sent to others that it probes. If it `is_measured`, its nearest row is found too.
FIELDS = [("rank", "c16"), ("group", "i4"), ("is_member", "?"), ("is_measured", "?"), ("", "V2")]
#: A row's number, with the rank of a near row, and with the cost between them if that is measured.
PAIR = np.dtype([("index", "i8"), ("other", "c16"), ("cost", "f8")])
#: The parts of scratch files that hold a bucket, or a batch of it.
Segments = list[RunSegment]
#: For each batch of a bucket, the pairs within the threshold, and the pairs of the measured rows.
Found = Iterator[tuple[Array, Array]]
#: Rows are compared with this many others at once. A larger block wastes work on rows whose
#: original comes early in it, and a smaller block spends its time in gathering the rows.
_BLOCK_ROWS = 1024
#: A block is searched for duplicates of its own if it is compared with at least this many rows. The
#: search then adds under an eighth to the work.
_FEWEST_FOR_GROUPING = 4 * _BLOCK_ROWS


#: A rank has room for this many rows. Above them it has 12 bits for the rest of a priority.
_MOST_ROWS = 2.0**41


def ranks_of(priorities: Array, indices: Array) -> Array:
    """Return the ranks of some rows. A priority is a float, plus `1j` times its rounding error."""
    ranks, is_missing = np.empty(len(indices), complex), np.isnan(priorities)
    ranks.real = np.where(is_missing, np.inf, -priorities.real)
    ranks.imag = np.where(is_missing, 0, -priorities.imag) * _MOST_ROWS + indices
    return ranks


def rows_of(ranks: Array) -> Array:
    return (ranks.imag % _MOST_ROWS).astype(np.int64)


def _blocks(positions: Array) -> Iterator[Array]:
    return (positions[at : at + _BLOCK_ROWS] for at in range(0, len(positions), _BLOCK_ROWS))


class _Batch(NamedTuple):
    """Rows of some clusters, read from scratch files, that are held in memory together."""

    records: Array
    clusters: dict[int, Array]  #: The positions of each cluster's records, by ascending rank.

    @classmethod
    def read(cls, segments: Segments) -> "_Batch":
        records = joined([segment.read() for segment in segments])
        order = np.lexsort((records["rank"], records["group"]))
        groups, starts = np.unique(records["group"][order], return_index=True)
        return cls(records, dict(zip(groups.tolist(), np.split(order, starts[1:]), strict=True)))

    def pairs(self, which: Array, others: Array, costs: Array | None = None) -> Array:
        """Return a `PAIR` for each record in the mask `which`. The others have a value for all."""
        found = np.zeros(np.count_nonzero(which), PAIR)
        found["index"], found["other"] = rows_of(self.records["rank"][which]), others[which]
        found["cost"] = np.nan if costs is None else costs[which]
        return found


@dataclass(frozen=True, eq=False)
class Comparer:
    """Finds the near rows in one bucket, which is a set of whole clusters in scratch files.

    It reads the rows in batches of about `batch_bytes`, and holds at most two batches at once.
    """

    backend: Backend
    norm: Norm
    most_cost: float  #: The threshold, as a cost in `norm`.
    batch_bytes: int

    def duplicates(self, segments: Segments) -> Found:
        """Yield, for each batch, the duplicates with their originals, and the measured rows.

        Each measured row is paired with the nearest member of lower rank.
        """
        batches = self._batches(segments)
        lowest = np.full(len(batches), -np.inf, complex)  # Filled in when a batch is first read.
        for own in batches:
            ours = _Batch.read(own)
            ranks, is_measured = ours.records["rank"], ours.records["is_measured"]
            # For each row, the lowest near rank that has been found. At first that is its own.
            originals, nearest, costs = ranks.copy(), ranks.copy(), np.full(len(ranks), np.inf)
            for number in np.argsort(lowest, kind="stable"):
                if lowest[number] < np.where(is_measured & (costs > 0), ranks, originals).max():
                    theirs = ours if batches[number] is own else _Batch.read(batches[number])
                    lowest[number] = theirs.records["rank"].min()
                    for cluster in ours.clusters.keys() & theirs.clusters.keys():
                        queries, targets = ours.clusters[cluster], theirs.clusters[cluster]
                        targets = targets[theirs.records["is_member"][targets]]
                        both = ours.records, theirs.records, targets
                        self._compare(*both, queries, originals)
                        self._measure(*both, queries[is_measured[queries]], nearest, costs)
            measured = ours.pairs(nearest < ranks, nearest, costs)
            yield ours.pairs(originals < ranks, originals), measured

    def near_others(self, centres: Array, others: Segments, segments: Segments) -> Found:
        """Yield, as `duplicates` does, the rows that are near any row of the segments `others`.

        The group of every record, on both sides, must be its nearest one of the `centres`.
        """
        for own in self._batches(segments):
            ours = _Batch.read(own)
            rows, is_near = ours.records["row"], np.zeros(len(ours.records), bool)
            for theirs in (joined([s.read() for s in batch]) for batch in self._batches(others)):
                their_rows, labels = frozen(theirs["row"]), frozen(theirs["group"], np.int32)
                own_costs = self.backend.own_costs(their_rows, centres, labels, self.norm)
                for cluster, queries in ours.clusters.items():
                    costs = self.backend.costs(their_rows, centres[[cluster]], self.norm)[:, 0]
                    between = self.backend.costs(centres, centres[[cluster]], self.norm)[labels, 0]
                    for block in _blocks(np.flatnonzero(self.may_cross(own_costs, costs, between))):
                        if not len(queries := queries[~is_near[queries]]):
                            break
                        stops = np.full(len(queries), len(block))
                        first = self._first_within(rows[queries], their_rows[block], stops)
                        is_near[queries] = first >= 0
            yield ours.pairs(is_near, ours.records["rank"]), np.empty(0, PAIR)

    def may_cross(self, own_costs: Array, costs: Array, between: Array) -> Array:
        """Return a mask of the rows that may be near some row whose nearest centre is another.

        Each row has its cost at its own centre, its cost at the other, and the cost `between` the
        two centres. By the triangle inequality, a row that is farther than the threshold from the
        border between the two clusters is near no row beyond it.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            reach = self.most_cost
            if self.norm == "squared":
                reach = np.sqrt(between) * np.sqrt(reach) + SLACK * reach
            most = (own_costs + 2 * reach) * (1 + SLACK) + SMALLEST_DISTANCE
            return ~(costs * (1 - SLACK) > most)  # An overflow to NaN excludes no row.

    def _batches(self, segments: Segments) -> list[Segments]:
        """Group consecutive segments into batches of up to `batch_bytes`, or of one segment."""
        batches, n_bytes = list[Segments](), 0
        for segment in segments:
            if not batches or n_bytes + segment.n_bytes > self.batch_bytes:
                batches.append([])
                n_bytes = 0
            batches[-1].append(segment)
            n_bytes += segment.n_bytes
        return batches

    def _measure(
        self, ours: Array, theirs: Array, targets: Array, queries: Array, best: Array, costs: Array
    ) -> None:
        """Update in place each query's nearest target of lower rank, in `best`, and its cost."""
        for block in _blocks(targets):
            ranks = theirs["rank"][block]
            if not len(queries := queries[ours["rank"][queries] > ranks[0]]):
                return
            block_rows = frozen(theirs["row"][block], np.float64)
            for own in _blocks(queries):
                found = self.backend.costs(ours["row"][own], block_rows, self.norm)
                stops = ranks.searchsorted(ours["rank"][own])
                found[np.arange(len(block)) >= stops[:, None]] = np.inf
                least, other = found.min(axis=1), ranks[found.argmin(axis=1)]
                wins = (least < costs[own]) | (least == costs[own]) & (other < best[own])
                best[own[wins]], costs[own[wins]] = other[wins], least[wins]

    def _compare(
        self, ours: Array, theirs: Array, targets: Array, queries: Array, originals: Array
    ) -> None:
        """Lower `originals` in place for each query that has a near target of lower rank.

        `queries` are positions among the records `ours`, and `targets` among `theirs`, both in
        the order of their ranks.
        """
        rows, their_rows, their_ranks = ours["row"], theirs["row"], theirs["rank"]

        def search(queries: Array, targets: Array) -> None:
            for block in _blocks(targets):
                ranks = their_ranks[block]
                if not len(queries := queries[originals[queries] > ranks[0]]):
                    return
                stops = np.searchsorted(ranks, originals[queries])
                first = self._first_within(rows[queries], their_rows[block], stops)
                originals[queries[first >= 0]] = ranks[first[first >= 0]]

        while len(targets):
            if not len(queries := queries[originals[queries] > their_ranks[targets[0]]]):
                break
            block = targets[:_BLOCK_ROWS]
            is_worthwhile = len(queries) >= _FEWEST_FOR_GROUPING
            if not is_worthwhile or not len(leaders := self._leaders(their_rows[block])):
                search(queries, block)
                targets = targets[_BLOCK_ROWS:]
                continue
            # Set aside all the duplicates of the leaders. Only queries near a leader need to be
            # compared with those, which keeps the work linear in a large group of duplicates.
            leader_rows = frozen(their_rows[block[leaders]], np.float64)
            stops = np.searchsorted(leaders, np.arange(len(targets)))
            leader_of = self._first_within(their_rows[targets], leader_rows, stops)
            follows = leader_of >= 0
            followers, leader_of = targets[follows], leader_of[follows]
            costs = self.backend.own_costs(their_rows[followers], leader_rows, leader_of, self.norm)
            n_left_in_block = np.count_nonzero(~follows[:_BLOCK_ROWS])
            block, targets = np.split(targets[~follows], [n_left_in_block])
            search(queries, block)
            search(queries[self._may_reach(rows[queries], leader_rows, costs.max())], followers)

    def _first_within(self, rows: Array, others: Array, stops: Array) -> Array:
        """Return for each row i the first of `others[: stops[i]]` within the threshold, or -1."""
        return self.backend.first_within(rows, others, stops, self.most_cost, self.norm)

    def _leaders(self, block: Array) -> Array:
        """Return the positions of the rows in `block` that later rows in it duplicate.

        The result is empty unless over half of the block's rows are duplicates.
        """
        first = self._first_within(block, block, np.arange(len(block)))
        leaders = np.unique(first[first >= 0])
        return leaders if 2 * np.count_nonzero(first >= 0) > len(block) else leaders[:0]

    def _may_reach(self, rows: Array, leaders: Array, cost: float) -> Array:
        """Return a mask of the rows that may duplicate a row within `cost` of one of `leaders`.

        By the triangle inequality, the other rows are too far away, and need not be compared.
        """
        power = 2 if self.norm == "squared" else 1
        distance = np.power([cost, self.most_cost], 1 / power).sum()
        with np.errstate(over="ignore"):
            bound = float((distance * (1 + SLACK) + SMALLEST_DISTANCE) ** power)
        stops = np.full(len(rows), len(leaders))
        return self.backend.first_within(rows, leaders, stops, bound, self.norm) >= 0
