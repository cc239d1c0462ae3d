"""Gaps that are no sign of clusters: those between whole numbers, and between repeated rows."""

import functools
import math
from typing import NamedTuple

import numpy as np

from kmeans_dask.algorithms.sampling import Sample
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.draws import derive, uniforms
from kmeans_dask.exact.sparse import SparseRows, dense

#: A row repeated more than this many times as often as the median row is a real heap, such as of
#: zeros. Resampling with replacement seldom gets that far.
_MOST_USUAL_COPIES = 4
#: As a share of the rows' spread: far below any gap between groups, and far above rounding.
_HEAP_WIDTH = 1e-4
#: A gap belongs to a column's spacing up to this many times the gaps beside it. The logarithms of
#: counts need 1.7.
_MOST_UNEVEN = 2
#: A column of so few values is a flag, and has no spacing to go by. Its gaps count only where its
#: variance is this many times that of all others together, which no standardised column's is.
_MOST_FLAG_VALUES, _DOMINANT = 3, 1.5
#: A change of category moves two one-hot columns. A gap across more columns is a pattern.
_COLUMNS = 2


class _Column(NamedTuple):
    values: Array  #: Distinct, and in order.
    spacings: Array  #: How much of each gap between those is no sign of clusters.

    @property
    def is_flag(self) -> bool:
        return len(self.values) <= _MOST_FLAG_VALUES and bool(self.spacings.any())


class Repeats:
    """What repeats in a sample: whole rows, and the values of a column."""

    def __init__(self, sample: Sample, seed: int, device: Device) -> None:
        self._sample, self._seed, self._device = sample, seed, device
        self._columns: dict[int, _Column] = {}
        _, self._firsts, kinds, counts = np.unique(
            self._probe(), return_index=True, return_inverse=True, return_counts=True
        )
        #: For each row, its weight with that of its copies.
        self.heaps = np.bincount(kinds, sample.weights)[kinds]
        #: For each row, how many rows make one independent observation.
        self.copies = np.minimum(counts, _MOST_USUAL_COPIES * np.median(counts))[kinds]
        self._is_heaped = counts[kinds] > self.copies
        #: For each row, from -1/2 to 1/2.
        self.jitter = uniforms(derive(seed, "jitter"), sample.indices) - 0.5

    def _probe(self) -> Array:
        """Only equal rows are equally far from a point that is drawn at random."""
        rows, costs = self._sample.rows, self._device.costs
        first = dense(rows[:1]).astype(np.float64)
        reach = np.sqrt(costs(rows, first).mean() / first.size)
        offset = uniforms(derive(self._seed, "probe"), np.arange(first.size))
        return costs(rows, first + reach * offset)[:, 0]

    def few_rows(self, most: int) -> Array | None:
        """The distinct rows, if they are so few, all repeat, and fill no grid of values."""
        if not 1 < len(self._firsts) <= most or self.copies.min() < 2:
            return None
        rows = dense(self._sample.rows[self._firsts]).astype(np.float64)
        n_values = 1 + np.count_nonzero(np.diff(np.sort(rows, axis=0), axis=0), axis=0)
        varying = n_values[n_values > 1].tolist()
        return None if len(varying) > 1 and math.prod(varying) == len(rows) else rows

    def blur(self, start: Array, end: Array) -> float:
        """How wide a gap the spacing of values alone leaves between two centres."""
        moves = np.abs(end - start)
        direction = moves / np.sqrt(np.square(moves).sum())
        blur = 0.0
        for place in np.argsort(-moves, kind="stable")[:_COLUMNS].tolist():
            values, spacings = self._column(place)
            if len(spacings):
                gap = values.searchsorted((start[place] + end[place]) / 2) - 1
                blur += direction[place] * spacings[min(max(gap, 0), len(spacings) - 1)]
        return blur

    def smoothed(self) -> Array:
        """Distinct rows without their flags, and with spaced values spread over their spacing."""
        rows = self._sample.rows.astype(np.float64)
        is_flag = np.array([self._column(place).is_flag for place in range(rows.shape[1])])
        for place in np.flatnonzero(~is_flag).tolist():
            values, spacings = self._column(place)
            if spacings.any() and 2 * len(values) <= len(self._firsts):
                ranks = values.searchsorted(rows[:, place])
                halves = np.pad(spacings, 1, "edge") / 2
                shares = uniforms(derive(self._seed, "spread", place), self._sample.indices)
                rows[:, place] += shares * (halves[ranks] + halves[ranks + 1]) - halves[ranks]
        if is_flag.all():
            return rows[:1, ~is_flag]
        kept = self._sample._replace(rows=np.ascontiguousarray(rows[:, ~is_flag]))
        return Repeats(kept, self._seed, self._device)._distinct()

    def _distinct(self) -> Array:
        """One of each row's usual copies. A heap keeps all of its rows, moved slightly apart."""
        rows, stays = self._sample.rows.copy(), self._is_heaped.copy()
        rows[stays, 0] += _HEAP_WIDTH * np.sqrt(self._variance) * self.jitter[stays]
        stays[self._firsts] = True
        return rows[stays]

    def _column(self, place: int) -> _Column:
        if place not in self._columns:
            cells = self._cells(place).astype(np.float64)
            values = np.unique(cells)
            self._columns[place] = _Column(values, self._spacings(cells, np.diff(values)))
        return self._columns[place]

    def _cells(self, place: int) -> Array:
        rows = self._sample.rows
        if isinstance(rows, SparseRows):
            return rows.to_scipy()[:, [place]].toarray()[:, 0]
        return rows[:, place]

    def _spacings(self, cells: Array, gaps: Array) -> Array:
        if not 0 < len(gaps) < len(cells) / 2:
            return np.empty(0)
        if len(gaps) < _MOST_FLAG_VALUES:
            own = cells.var()
            return gaps if own <= _DOMINANT * (self._variance - own) else np.empty(0)
        padded = np.pad(gaps, 1)
        return np.minimum(gaps, _MOST_UNEVEN * np.maximum(padded[:-2], padded[2:]))

    @functools.cached_property
    def _variance(self) -> float:
        """Of all columns together."""
        rows, device = self._sample.rows, self._device
        total = device.sample_sums(rows, np.ones(len(rows)), np.zeros(len(rows), np.int32), 1)
        return float(device.costs(rows, total / len(rows)).mean())
