"""The shortest links that join some points, and the levels that they form.

Gaps that are no sign of clusters: those between whole numbers, and between repeated rows.

Whether rows on a line thin out between two clusters, by more than chance would have it.

The reference is any density with one mode, such as a uniform or a Gaussian one. There, a stretch
that lies between two others is at least as dense as the thinner of them. A valley's depth is how
far it falls short of that, in standard errors: the signed root of a binomial deviance.

Which neighbouring clusters of k-means have a valley between them, and which are one group.

Two clusters' rows are projected on the line through their centres. Only rows that lie over the
clusters' shared face count. That region is convex, so uniform or Gaussian rows have one mode on
the line, however stretched they are, and wherever k-means has cut them.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, derive, uniforms
from kmeans_dask.backends.reference.sparse import column_of, dense
from kmeans_dask.model.assigners import COSINE, Metric
from kmeans_dask.solvers.sampling import Sample

#: Groups form a level where every link between them is this many times as long as any within.
#: Among evenly scattered centres, one link is seldom 1.5 times the next.
_STEP = 1.75


class Link(NamedTuple):
    length: float
    a: int
    b: int


def shortest_links(points: Array, backend: Backend) -> list[Link]:
    """The minimum spanning tree, shortest link first. Prim's algorithm needs no full matrix."""
    reach, via = np.full(len(points), np.inf), np.zeros(len(points), int)
    outside, new, links = np.ones(len(points), bool), 0, []
    for _ in range(len(points) - 1):
        outside[new] = False
        squares = backend.costs(points, points[[new]].astype(np.float64))[:, 0]
        via[squares < reach] = new
        np.minimum(reach, squares, out=reach)
        new = int(np.where(outside, reach, np.inf).argmin())
        links.append(Link(float(np.sqrt(reach[new])), *sorted((int(via[new]), new))))
    return sorted(links)


def coarser_levels(lengths: Iterable[float]) -> list[int]:
    """From the lengths of the links between groups: into how many larger groups they fall."""
    pairs = itertools.pairwise(sorted(lengths, reverse=True))
    return [count for count, (cut, kept) in enumerate(pairs, 2) if cut >= _STEP * kept]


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

    def __init__(self, sample: Sample, seed: int, backend: Backend) -> None:
        self._sample, self._seed, self._backend = sample, seed, backend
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
        rows, costs = self._sample.rows, self._backend.costs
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
        return Repeats(kept, self._seed, self._backend)._distinct()

    def _distinct(self) -> Array:
        """One of each row's usual copies. A heap keeps all of its rows, moved slightly apart."""
        rows, stays = self._sample.rows.copy(), self._is_heaped.copy()
        rows[stays, 0] += _HEAP_WIDTH * np.sqrt(self._variance) * self.jitter[stays]
        stays[self._firsts] = True
        return rows[stays]

    def _column(self, place: int) -> _Column:
        if place not in self._columns:
            cells = column_of(self._sample.rows, place).astype(np.float64)
            values = np.unique(cells)
            self._columns[place] = _Column(values, self._spacings(cells, np.diff(values)))
        return self._columns[place]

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
        rows, backend = self._sample.rows, self._backend
        total = backend.sample_sums(rows, np.ones(len(rows)), np.zeros(len(rows), np.int32), 1)
        return float(backend.costs(rows, total / len(rows)).mean())


#: A Gaussian's median, and one standard deviation to each side.
_QUANTILES = np.array([0.16, 0.5, 0.84])
#: A wide valley is sought this many standard deviations from each cluster. Beside a cluster a
#: hundred times as large, it takes 4 to leave that one's tail behind.
_MARGINS = np.array([(1.5, 1.5), (2, 2), (4, 2), (2, 4), (3, 3)]).T
#: Clusters that touch are compared in three stretches, at their medians and halfway. Each reaches
#: this share of the medians' distance to each side: the first is the best for Gaussians 3 to 4
#: standard deviations apart, the second for narrow gaps between flat clusters.
_REACHES = np.array([1 / 5, 1 / 12])
#: A stretch that holds one repeated value counts as this share of the valley's width.
_NARROWEST = 1e-2


class Valley(NamedTuple):
    depth: float  #: At the best of several stretches.
    lean: float  #: At one that the clusters' spreads fix, so that many valleys' can be added.


NO_VALLEY = Valley(0.0, 0.0)


def valley_between(places: Array, is_right: Array, weights: Array, variances: Array) -> Valley:
    """A row adds its `variances` to the noise in a total of weights."""
    order = np.argsort(places, kind="stable")
    places, is_right, weights = places[order], is_right[order], weights[order]
    line = _Line(places, weights, variances[order])
    left, right = (_Core.of(places[side], weights[side]) for side in (~is_right, is_right))
    middle = (left.median + right.median) / 2
    reach = _REACHES * (right.median - left.median)
    starts = np.append(middle - reach, left.median + _MARGINS[0] * left.spread)
    ends = np.append(middle + reach, right.median - _MARGINS[1] * right.spread)
    depths = np.minimum(
        line.shortfall(starts, ends, *left.stretches(reach[0], len(starts))),
        line.shortfall(starts, ends, *right.stretches(reach[0], len(starts))),
    )
    # Clusters of a few rows each show only in a valley that is wide beside their spreads.
    lean = max(depths[0], depths[-1]) if ends[-1] - starts[-1] > 2 * reach[0] else depths[0]
    return Valley(float(depths.max()), float(lean))


class _Core(NamedTuple):
    """The middle two thirds of a cluster."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, places: Array, weights: Array) -> "_Core":
        totals = np.cumsum(weights)
        return cls(*places[totals.searchsorted(_QUANTILES * totals[-1])])

    @property
    def spread(self) -> float:
        return (self.high - self.low) / 2

    def stretches(self, reach: float, count: int) -> tuple[Array, Array]:
        """One of that reach for each of `_REACHES`, and the core itself for the rest."""
        is_fixed = np.arange(count) < len(_REACHES)
        starts = np.where(is_fixed, self.median - reach, self.low)
        return starts, np.where(is_fixed, self.median + reach, self.high)


class _Line:
    """Weighted rows, in the order of their places."""

    def __init__(self, places: Array, weights: Array, variances: Array) -> None:
        self._places = places
        self._masses = np.append(0, np.cumsum(weights))
        self._variances = np.append(0, np.cumsum(variances))

    def shortfall(self, starts: Array, ends: Array, peak_starts: Array, peak_ends: Array) -> Array:
        """Of each stretch's density from its peak's. A row on an end is the peak's."""
        find = self._places.searchsorted
        low_mass, low_variance = self._totals(find(starts, "right"), find(ends, "left"))
        peak_mass, peak_variance = self._totals(find(peak_starts, "left"), find(peak_ends, "right"))
        width, mass = ends - starts, low_mass + peak_mass
        peak_width = np.maximum(peak_ends - peak_starts, _NARROWEST * width)
        with np.errstate(divide="ignore", invalid="ignore"):
            n_rows = mass * mass / (low_variance + peak_variance)  # Kish's effective number.
            seen, expected = low_mass / mass, width / (width + peak_width)
            divergence = xlogy(seen, seen / expected) + xlogy(1 - seen, (1 - seen) / (1 - expected))
            depths = np.sign(expected - seen) * np.sqrt(2 * n_rows * np.abs(divergence))
        return np.where(np.isfinite(depths) & (width > 0), depths, 0)

    def _totals(self, first: Array, stop: Array) -> tuple[Array, Array]:
        masses = self._masses
        variances = self._variances
        stop = np.maximum(first, stop)
        return masses[stop] - masses[first], variances[stop] - variances[first]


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

    def __init__(self, sample: Sample, metric: Metric, seed: int, backend: Backend) -> None:
        self.sample = sample._replace(weights=sample.weights / sample.weights.max())
        self.is_spherical = metric is COSINE
        self.backend = backend
        self.repeats = Repeats(self.sample, seed, backend)

    def separation(self, centres: Array) -> Separation:
        cells = _Cells(self, centres)
        groups = np.arange(len(cells.centres))
        tree = shortest_links(cells.centres, self.backend)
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
        means = joined.means(groups, cells.centres[firsts], self.backend)
        stray_share = 1 - cells.masses.sum() / self.sample.weights.sum()
        return Separation(valleys, cells.centres, stray_share, means, min(depths, default=0.0))


class _Cells:
    """The clusters that are no strays, each as the rows nearest to its centre."""

    def __init__(self, survey: Survey, centres: Array) -> None:
        self._survey = survey
        sample, backend = survey.sample, survey.backend
        labels = backend.search(centres).nearest(sample.rows)
        sizes = np.bincount(labels, minlength=len(centres))
        fewest = min(_FEWEST_ROWS, max(2, _AMPLE_SHARE * len(labels)), sizes.max())
        kept = np.flatnonzero(sizes >= fewest)
        members = np.split(np.argsort(labels, kind="stable"), np.cumsum(sizes)[:-1])
        self.members = [members[cluster] for cluster in kept]
        self.masses = np.bincount(labels, sample.weights, len(centres))[kept]
        self.centres = centres[kept]
        self._squares = functools.lru_cache(_REMEMBERED)(
            functools.partial(_squares_from, self.centres, backend)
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
        sample, backend = self._survey.sample, self._survey.backend
        share = sample.weights[middle].sum() / (self.masses[a] + self.masses[b])
        if len(middle) < _FEWEST_IN_BEND or share < _LEAST_BEND_SHARE:
            return False
        rows = sample.take(middle)
        halfway = (self.centres[[a]] + self.centres[[b]]) / 2
        mean = rows.means(np.zeros(len(middle), np.int32), halfway, backend)
        scatter = np.average(backend.costs(rows.rows, mean)[:, 0], weights=rows.weights)
        return bool(backend.costs(mean, halfway)[0, 0] > scatter)

    def _project(self, a: int, b: int, members: Array, is_b: Array) -> tuple[Array, Array, Array]:
        """Places from -1/2 at a to 1/2 at b, the rows' own costs, and which lie over the face."""
        from_a, from_b = self._squares(a), self._squares(b)
        square = from_a[b]
        count = min(_BOUNDING_PER_FEATURE * self.centres.shape[1], _MOST_BOUNDING)
        nearest = np.argsort(from_a + from_b, kind="stable")[: count + 2]
        others = nearest[(nearest != a) & (nearest != b)]
        rows = self._survey.sample.rows[members]
        costs = self._survey.backend.costs(rows, self.centres[[a, b, *others]])
        along = (costs[:, 0] - costs[:, 1]) / (2 * square)
        # How much farther than a each other centre is from a row's foot on the bisector.
        slopes = from_a[others] - from_b[others] + square
        leads = costs[:, 2:] - costs[:, :1] + along[:, None] * slopes
        return along, np.where(is_b, costs[:, 1], costs[:, 0]), (leads >= 0).all(axis=1)


def _squares_from(centres: Array, backend: Backend, place: int) -> Array:
    return backend.costs(centres, centres[[place]])[:, 0]
