"""Squared Euclidean distance, whose centre is the mean."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from kmeans_dask.algorithms.geometry import Geometry, Outcome, Passes, Update
from kmeans_dask.algorithms.outcomes import Partial, finish, of_chunk
from kmeans_dask.algorithms.relocation import farthest_rows
from kmeans_dask.chunked.chunks import Chunk
from kmeans_dask.chunked.memory import Lease
from kmeans_dask.chunked.parts import Visit
from kmeans_dask.chunked.points import Points, add_each
from kmeans_dask.chunked.profile import profile, splitters
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook
from kmeans_dask.numerics.direct import all_costs, own_costs
from kmeans_dask.numerics.layout import plan_layout, regrouped
from kmeans_dask.numerics.neighbours import nearest_few
from kmeans_dask.numerics.portable import unit_rows
from kmeans_dask.numerics.sums import Sums
from kmeans_dask.numerics.tally import Tally, nearest, strategy_for


class Euclidean(Geometry):
    def passes(self, points: Points, centres: Array) -> Passes:
        return _MeanPasses(self, points, centres)

    def assign(self, book: Codebook, rows: Array) -> Array:
        return nearest(rows, book)

    def costs(self, book: Codebook, rows: Array, labels: Array) -> Array:
        costs = own_costs(rows, book.centres, labels)
        return costs if self.cost_factor == 1 else costs * self.cost_factor

    def two_nearest(self, book: Codebook, rows: Array) -> tuple[Array, Array]:
        indices, costs = nearest_few(rows, book, 2)
        return indices[:, 0], costs * self.cost_factor

    def distances(self, centres: Array, rows: Array) -> Array:
        return self.as_distance(all_costs(rows, centres) * self.cost_factor)

    def as_distance(self, costs: Array) -> Array:
        return np.sqrt(costs)


class Spherical(Euclidean):
    """Cosine distance. Between unit vectors, 1 - cos is half the squared distance."""

    cost_factor = 0.5

    def as_distance(self, costs: Array) -> Array:
        return costs

    def project(self, centres: Array, fallback: Array) -> Array:
        units = unit_rows(centres)
        return np.where(
            np.isnan(units) | (centres == fallback).all(axis=1)[:, None], fallback, units
        )


class _Tallying:
    """One pass over a part, with the part's tally if it has kept one."""

    def __init__(self, book: Codebook, cuts: Array, visit: Visit) -> None:
        self.book, self.visit, part = book, visit, visit.part
        # Taken out while in use, so that a pass that fails leaves no half-updated tally.
        token, tally, self.lease = part.memo.pop("tally", (None, None, None))
        if token != book.layout.token:
            tally = self.lease = None
            size = part.n_rows * strategy_for(book.layout, bounded=True).row_bytes(book.layout)
            self.lease = Lease.take(size + len(book.centres) * cuts.nbytes, part.cache)
            keep = self.lease is not None
            tally = Tally(book, cuts, strategy_for(book.layout, keep), keep)
        self.tally: Tally = tally

    def __iter__(self) -> Iterator[tuple[Chunk, Array]]:
        yield from self.tally.update(self.book, self.visit)
        if self.lease:
            self.visit.part.memo["tally"] = self.book.layout.token, self.tally, self.lease


def _sums(book: Codebook, cuts: Array, visit: Visit) -> tuple[Sums, int]:
    tallying = _Tallying(book, cuts, visit)
    for _ in tallying:
        pass
    return tallying.tally.sums.copy(), tallying.tally.scans


def _plus(a: tuple[Sums, int], b: tuple[Sums, int]) -> tuple[Sums, int]:
    return a[0].plus(b[0]), a[1] + b[1]


def _costs(geometry: Geometry, book: Codebook, cuts: Array, keep: bool, visit: Visit) -> Partial:
    labelled: Iterator[tuple[Chunk, Array]]
    if visit.part.memo.get("tally", (None,))[0] == book.layout.token:
        labelled = iter(_Tallying(book, cuts, visit))
    else:
        labelled = ((chunk, nearest(chunk.rows, book)) for chunk in visit)
    partials = itertools.starmap(functools.partial(of_chunk, geometry, book, keep), labelled)
    return functools.reduce(add_each, partials)


class _MeanPasses(Passes):
    def __init__(self, geometry: Euclidean, points: Points, centres: Array) -> None:
        self.geometry, self.points = geometry, points
        self.columns, self.cuts = profile(points).weighted, points.remember(splitters)
        self.layout = plan_layout(centres, (points.spare_bytes // points.n_rows - 8) // 4)
        self.done, self.regroup_from = 0, 2

    def update(self, centres: Array) -> Update:
        book = Codebook(centres, self.layout)
        sums, scans = self.points.by_part(functools.partial(_sums, book, self.cuts), _plus)
        empty = np.flatnonzero(sums.weights() == 0)
        if len(empty):
            far = farthest_rows(self.points, self.geometry, book, len(empty))
            sums.move(far.rows, far.weights, nearest(far.rows, book), empty[: len(far.rows)])
        means = sums.means(centres)
        moved = self.geometry.project(means, centres)
        self._regroup((moved != centres).any(axis=1), scans)
        return Update(moved, self._inertia(sums.weights(), means, moved))

    def _regroup(self, moved: Array, scans: int) -> None:
        """A new layout costs a pass without bounds, so the wait for the next one doubles."""
        self.done, old = self.done + 1, self.layout
        if self.done >= self.regroup_from and moved.any():
            self.layout = regrouped(old, moved, scans / (self.points.n_rows * old.n_groups))
            if self.layout is not old:
                self.regroup_from = 2 * self.done + 1

    def _inertia(self, weights: Array, means: Array, centres: Array) -> float:
        """The total sum of squares less that between clusters. It needs no further pass."""
        everywhere = np.zeros(len(means), np.int32)
        with np.errstate(over="ignore", invalid="ignore"):
            between = own_costs(means, self.columns.mean[None], everywhere)
            if centres is not means:
                between -= own_costs(means, centres, np.arange(len(means)))
            within = self.columns.squares.sum() - (weights * between).sum()
        return float(np.fmax(within, 0)) * self.geometry.cost_factor

    def measure(self, centres: Array, labels: bool = False) -> Outcome:
        book = Codebook(centres, self.layout)
        costs = functools.partial(_costs, self.geometry, book, self.cuts, labels)
        return finish(self.points.by_part(costs, add_each), self.points.n_rows)
