"""Manhattan distance, whose centre is the median of each feature.

A pass counts each cluster's values into bins, and the next looks only inside the bin that holds
the median. Bins remember their least and greatest value, so a few passes end on the exact one.
"""

import functools
import itertools
import uuid
from typing import NamedTuple

import numpy as np

from kmeans_dask.algorithms.geometry import Geometry, Outcome, Passes, Update
from kmeans_dask.algorithms.outcomes import measure
from kmeans_dask.algorithms.relocation import farthest_rows
from kmeans_dask.chunked.memory import Lease
from kmeans_dask.chunked.parts import Visit
from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.profile import profile
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook
from kmeans_dask.numerics.direct import all_costs
from kmeans_dask.numerics.medians import Histogram, two_nearest

_CELLS, _FEWEST_BINS, _MOST_BINS = 2**18, 4, 256
#: Bins of equal width suit most data. After so many passes, bins by rank bound the worst case.
_EQUAL_WIDTH_PASSES = 5


class Manhattan(Geometry):
    manhattan = True

    def passes(self, points: Points, centres: Array) -> Passes:
        return _MedianPasses(self, points)

    def assign(self, book: Codebook, rows: Array) -> Array:
        return two_nearest(rows, book.centres)[0]

    def two_nearest(self, book: Codebook, rows: Array) -> tuple[Array, Array]:
        return two_nearest(rows, book.centres)

    def costs(self, book: Codebook, rows: Array, labels: Array) -> Array:
        return np.abs(rows - book.centres[labels]).sum(axis=1)

    def distances(self, centres: Array, rows: Array) -> Array:
        return all_costs(rows, centres, manhattan=True)


class _Request(NamedTuple):
    token: str  #: The same for all passes that share their labels.
    centres: Array
    weight_shift: int
    bounds: Array
    bins: int
    by_rank: bool


def _count(request: _Request, visit: Visit) -> tuple[Histogram, list[float]]:
    part, histogram = visit.part, Histogram.empty((*request.centres.shape, request.bins))
    token, kept, lease = part.memo.pop("labels", (None, {}, None))
    if token != request.token:
        kept, lease = {}, lease or Lease.take(4 * part.n_rows, part.cache)
    costs = []
    for place, chunk in enumerate(visit):
        if (labels := kept.get(place)) is None:
            labels, distances = two_nearest(chunk.rows, request.centres)
            costs.append(float(chunk.weighted(distances[:, 0]).sum()))
            kept |= {place: labels} if lease else {}
        masses = np.ceil(np.ldexp(chunk.weights, request.weight_shift)).astype(np.int64)
        histogram.add(chunk.rows, masses, labels, request.bounds, request.by_rank)
    part.memo["labels"] = request.token, kept, lease
    return histogram, costs


def _merge(
    a: tuple[Histogram, list[float]], b: tuple[Histogram, list[float]]
) -> tuple[Histogram, list[float]]:
    return a[0].plus(b[0]), a[1] + b[1]


def _at(values: Array, bins: Array) -> Array:
    return np.take_along_axis(values, bins[..., None], -1)[..., 0]


class _MedianPasses(Passes):
    def __init__(self, geometry: Manhattan, points: Points) -> None:
        self.geometry, self.points = geometry, points
        weights = profile(points).weights
        heaviest = int(np.frexp(weights.largest[0])[1]) if weights else 0
        #: Weights times this power of two become integers whose total fits in 61 bits.
        self.weight_shift = 61 - points.n_rows.bit_length() - heaviest

    def update(self, centres: Array) -> Update:
        bounds = np.tile([-np.inf, np.inf], (*centres.shape, 1))
        request = _Request(uuid.uuid4().hex, centres, self.weight_shift, bounds, 1, False)
        whole, costs = self.points.by_part(functools.partial(_count, request), _merge)
        medians = self._medians(request, whole)
        if len(empty := np.flatnonzero(whole.mass[:, 0, 0] == 0)):
            medians[empty] = centres[empty]
            far = farthest_rows(self.points, self.geometry, Codebook(centres), len(empty))
            medians[empty[: len(far.rows)]] = far.rows
        return Update(medians, float(np.sum(costs)))

    def _medians(self, request: _Request, found: Histogram) -> Array:
        total, medians = found.mass.sum(axis=-1), np.zeros(request.centres.shape)
        below, pending = np.zeros_like(total), total > 0
        per_cluster = self.points.n_rows // len(medians)
        bins = max(_FEWEST_BINS, min(_MOST_BINS, _CELLS // medians.size, per_cluster // 4))
        for turn in itertools.count():
            twice = 2 * (below[..., None] + found.mass.cumsum(axis=-1))
            lower = (twice >= total[..., None]).argmax(axis=-1)
            upper = (twice > total[..., None]).argmax(axis=-1)
            low, high = _at(found.least, lower), _at(found.most, lower)
            # With half the mass on each side of a gap, the median is the middle of that gap.
            done = pending & ((lower != upper) | (low == high))
            medians[done] = (high[done] + _at(found.least, upper)[done]) / 2
            if not (pending := pending & ~done).any():
                break
            below = _at(twice, lower) // 2 - _at(found.mass, lower)
            bounds = np.stack([np.where(pending, low, np.inf), high], axis=-1)
            by_rank = turn >= _EQUAL_WIDTH_PASSES
            request = request._replace(bounds=bounds, bins=bins, by_rank=by_rank)
            found = self.points.by_part(functools.partial(_count, request), _merge)[0]
        return medians + 0.0  # Whether a zero is negative could depend on the order of the rows.

    def measure(self, centres: Array, labels: bool = False) -> Outcome:
        return measure(self.points, self.geometry, centres, labels)
