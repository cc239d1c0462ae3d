"""Which neighbouring clusters of k-means have a valley between them, and which are one group.

Two clusters' rows are projected on the line through their centres. Only rows that lie over the
clusters' shared face count. That region is convex, so uniform or Gaussian rows have one mode on
the line, however stretched they are, and wherever k-means has cut them.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from kmeans_dask.algorithms.sampling import Sample
from kmeans_dask.analysis.choosing.repeats import Repeats
from kmeans_dask.analysis.choosing.spanning import shortest_links
from kmeans_dask.analysis.choosing.valleys import NO_VALLEY, Valley, valley_between
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.model.metrics import COSINE, Metric

#: Standard errors from which a valley is clear. Noise stayed below it, among 200 tries a choice.
CLEAR = 4.0
#: Fewer rows are strays, and no cluster, unless they are a tenth of all.
_FEWEST_ROWS, _AMPLE_SHARE = 5, 0.1
#: A face is bounded by up to so many other clusters for each feature, and the second number in all.
#: With 8 in all, Gaussian noise of 30 features showed valleys.
_BOUNDING_PER_FEATURE, _MOST_BOUNDING = 4, 64
#: With more features than this, k-means has enough directions to find a shallow valley in noise.
#: On Gaussians of 30 to 768 features, it came to this factor × √(the surplus) standard errors, and
#: never more than with as many features as rows.
_FREE_FEATURES, _OVERFIT = 16, 0.15
#: Besides the spanning tree's links, a cluster can join one of so many nearest, if this share of
#: each one's rows lie over their face. With fewer rows, a real valley could go unseen.
_NEIGHBOURS, _LEAST_SHARE = 6, 0.5
#: A curve that bends away from the line casts a thin shadow on it. It shows in the rows within this
#: share of the centres' distance from halfway, if they are so many and hold this share of the two
#: clusters' weight. An even curve has a tenth of its weight there.
_MIDDLE, _FEWEST_IN_BEND, _LEAST_BEND_SHARE = 0.1, 8, 0.04
#: Below a half, so that a cluster of two rows has each placed by the other.
_LEAST_REST = 1 / 3
#: Centres whose distances to the others are kept: all of a usual k's, but never k × k.
_REMEMBERED = 256


class Separation(NamedTuple):
    """Of one candidate's clusters."""

    valleys: list[Valley]  #: Along the centres' spanning tree, the shallowest first.
    clusters: Array  #: The centres of those that are no strays.
    stray_share: float
    groups: Array  #: The centres after joining the clusters that no clear valley parts.
    depth: float  #: Of the shallowest valley between two groups.

    @property
    def n_groups(self) -> int:
        return len(self.groups)


class Survey:
    """A sample, on which any centres can be judged."""

    def __init__(self, sample: Sample, metric: Metric, seed: int, device: Device) -> None:
        self.sample = sample._replace(weights=sample.weights / sample.weights.max())
        self.is_spherical = metric is COSINE
        self.device = device
        self.repeats = Repeats(self.sample, seed, device)

    def separation(self, centres: Array) -> Separation:
        cells = _Cells(self, centres)
        groups = np.arange(len(cells.centres))
        tree = shortest_links(cells.centres, self.device)
        found = {(a, b): cells.valley(a, b, 0) or NO_VALLEY for _, a, b in tree}
        valleys = sorted(found.values())
        for a, b in [*found, *cells.near_pairs()]:
            if groups[a] == groups[b]:
                continue
            if valley := found.get((a, b)) or cells.valley(a, b, _LEAST_SHARE):
                found[a, b] = valley
                if valley.depth < CLEAR:
                    groups[groups == groups[b]] = groups[a]
        depths = [valley.depth for (a, b), valley in found.items() if groups[a] != groups[b]]
        firsts, groups = np.unique(groups, return_inverse=True)
        joined = Sample.of(cells.centres, cells.masses)
        means = joined.means(groups, cells.centres[firsts], self.device)
        stray_share = 1 - cells.masses.sum() / self.sample.weights.sum()
        return Separation(valleys, cells.centres, stray_share, means, min(depths, default=0.0))


class _Cells:
    """The clusters that are no strays, each as the rows nearest to its centre."""

    def __init__(self, survey: Survey, centres: Array) -> None:
        self._survey = survey
        sample, device = survey.sample, survey.device
        labels = device.search(centres).nearest(sample.rows)
        sizes = np.bincount(labels, minlength=len(centres))
        fewest = min(_FEWEST_ROWS, max(2, _AMPLE_SHARE * len(labels)), sizes.max())
        kept = np.flatnonzero(sizes >= fewest)
        members = np.split(np.argsort(labels, kind="stable"), np.cumsum(sizes)[:-1])
        self.members = [members[cluster] for cluster in kept]
        self.masses = np.bincount(labels, sample.weights, len(centres))[kept]
        self.centres = centres[kept]
        self._squares = functools.lru_cache(_REMEMBERED)(
            functools.partial(_squares_from, self.centres, device)
        )

    def near_pairs(self) -> list[tuple[int, int]]:
        """With no other centre in the ball between them, as in Gabriel's graph."""
        pairs = set()
        for a in range(len(self.centres)):
            squares = self._squares(a)
            for b in np.argsort(squares, kind="stable")[1 : _NEIGHBOURS + 1].tolist():
                if (squares + self._squares(b) >= squares[b]).all():
                    pairs.add((min(a, b), max(a, b)))
        return sorted(pairs)

    def valley(self, a: int, b: int, least_share: float) -> Valley | None:
        """None unless more than that share of each one's rows lie over their face."""
        survey, square = self._survey, self._squares(a)[b]
        if square == 0:
            return NO_VALLEY
        members = np.concatenate([self.members[a], self.members[b]])
        is_b = np.arange(len(members)) >= len(self.members[a])
        along, own, inside = self._project(a, b, members, is_b)
        if min(inside[is_b].mean(), inside[~is_b].mean()) <= least_share:
            return None
        weights, repeats = survey.sample.weights[members], survey.repeats
        middle = members[np.abs(along) < _MIDDLE]
        if self._is_bend(a, b, middle):
            return NO_VALLEY
        blur = repeats.blur(self.centres[a], self.centres[b])
        along += np.where(is_b, -1, 1) * self._pull(members, is_b, own, a, b) / (2 * square)
        places = along * np.sqrt(square) + blur * repeats.jitter[members]
        if survey.is_spherical:  # A circle's shadow on a line is thinnest in the middle.
            places = np.arcsin(np.clip(places, -1, 1))
        variances = np.square(weights) * repeats.copies[members]
        found = valley_between(places[inside], is_b[inside], weights[inside], variances[inside])
        surplus = max(0, min(self.centres.shape[1], len(members)) - _FREE_FEATURES)
        overfit = _OVERFIT * math.sqrt(surplus)
        return Valley(found.depth - overfit, found.lean - overfit)

    def _pull(self, members: Array, is_b: Array, own: Array, a: int, b: int) -> Array:
        """How much more each row would cost, had its centre been found without it and its copies.

        Each row draws its centre towards it, which among many features opens a valley in any noise.
        """
        survey, masses = self._survey, np.where(is_b, self.masses[b], self.masses[a])
        rest = masses - survey.repeats.heaps[members]
        # A heap that is most of its cluster would leave no centre to speak of.
        growth = np.divide(masses, rest, out=np.ones(len(rest)), where=rest > _LEAST_REST * masses)
        pull = own * (np.square(growth) - 1)
        if not survey.is_spherical:
            return pull
        # A mean that is stretched to unit length stretches the pull with it.
        costs = np.bincount(is_b, own * survey.sample.weights[members])[is_b.astype(int)]
        lengths = 1 - costs / masses / 2
        return np.divide(pull * (1 - own / 4), lengths, out=pull, where=lengths > 0)

    def _is_bend(self, a: int, b: int, middle: Array) -> bool:
        """Whether the rows halfway pass beside the line, by more than their own scatter."""
        sample, device = self._survey.sample, self._survey.device
        share = sample.weights[middle].sum() / (self.masses[a] + self.masses[b])
        if len(middle) < _FEWEST_IN_BEND or share < _LEAST_BEND_SHARE:
            return False
        rows = sample.take(middle)
        halfway = (self.centres[[a]] + self.centres[[b]]) / 2
        mean = rows.means(np.zeros(len(middle), np.int32), halfway, device)
        scatter = np.average(device.costs(rows.rows, mean)[:, 0], weights=rows.weights)
        return bool(device.costs(mean, halfway)[0, 0] > scatter)

    def _project(self, a: int, b: int, members: Array, is_b: Array) -> tuple[Array, Array, Array]:
        """Places from -1/2 at a to 1/2 at b, the rows' own costs, and which lie over the face."""
        from_a, from_b = self._squares(a), self._squares(b)
        square = from_a[b]
        count = min(_BOUNDING_PER_FEATURE * self.centres.shape[1], _MOST_BOUNDING)
        nearest = np.argsort(from_a + from_b, kind="stable")[: count + 2]
        others = nearest[(nearest != a) & (nearest != b)]
        rows = self._survey.sample.rows[members]
        costs = self._survey.device.costs(rows, self.centres[[a, b, *others]])
        along = (costs[:, 0] - costs[:, 1]) / (2 * square)
        # How much farther than a each other centre is from a row's foot on the bisector.
        slopes = from_a[others] - from_b[others] + square
        leads = costs[:, 2:] - costs[:, :1] + along[:, None] * slopes
        return along, np.where(is_b, costs[:, 1], costs[:, 0]), (leads >= 0).all(axis=1)


def _squares_from(centres: Array, device: Device, place: int) -> Array:
    return device.costs(centres, centres[[place]])[:, 0]
