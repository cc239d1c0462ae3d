"""Test whether the density of the rows dips between neighbouring k-means clusters.

`choose_k` counts two clusters as separate groups only if there is such a dip between them.

The rows of the two clusters are projected on the line through their centres. Only rows that lie
over the shared face of the two Voronoi cells are used. That region is convex, so uniform or
Gaussian rows have one mode on the line, however stretched they are and wherever k-means cut them.

The null hypothesis is any density with one mode. Under it, an interval that lies between two others
is at least as dense as the less dense of those two. The depth of a dip is how far the middle
interval falls short of that, in standard errors: the signed root of a binomial deviance.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from kmeans_dask.backends import Array, Backend, derive
from kmeans_dask.backends.reference.rows import column_of, dense
from kmeans_dask.model.assigners import Metric
from kmeans_dask.preprocessing.adaptive import Edge, tree_edges
from kmeans_dask.solvers.sampling import Sample, positions_by_label


def spanning_tree(points: Array, backend: Backend) -> list[Edge]:
    """Return the Euclidean minimum spanning tree of the points, shortest edge first."""
    edges = tree_edges(len(points), lambda i: backend.costs(points, dense(points[[i]]))[:, 0])
    return sorted(Edge(math.sqrt(square), a, b) for square, a, b in edges)


#: A row that is repeated more than this many times as often as the median row is a point mass of
#: the distribution, such as a row of zeros. Resampling with replacement seldom gives that many.
_MOST_USUAL_COPIES = 4
#: The rows of a point mass are jittered by this fraction of the sample's standard deviation. That
#: is far below any gap between groups, and far above rounding errors.
_POINT_MASS_WIDTH = 1e-4
#: A gap between two values of a discrete column counts as its normal spacing up to this many times
#: the gaps beside it. The logarithms of counts need 1.7.
_MOST_UNEVEN = 2
#: A column with at most this many values is a flag, which has no normal spacing to compare with.
_MOST_FLAG_VALUES = 3
#: The gaps of a flag separate groups only if its variance is over this many times that of all the
#: other columns together. No standardised column has that much.
_DOMINANT = 1.5
#: A change of category changes two one-hot columns. A gap across more columns is a real pattern.
_COLUMNS_PER_GAP = 2


class TiedSample:
    """A sample together with its ties: repeated rows, and repeated values within a column.

    Ties leave gaps, such as those between whole numbers, that must not be taken for clusters.
    """

    def __init__(self, sample: Sample, seed: int, backend: Backend) -> None:
        self.sample, self.backend, self._seed = sample, backend, seed
        self._columns: dict[int, tuple[Array, Array]] = {}
        _, self._firsts, distinct_of_row, counts = np.unique(
            self._row_hashes(), return_index=True, return_inverse=True, return_counts=True
        )
        #: For each row, the total weight of it and its copies.
        self.tied_weights = np.bincount(distinct_of_row, sample.weights)[distinct_of_row]
        #: For each row, how many copies of it count as one independent observation.
        self.copies = np.minimum(counts, _MOST_USUAL_COPIES * np.median(counts))[distinct_of_row]
        self._in_point_mass = counts[distinct_of_row] > self.copies
        #: For each row, a random number from -1/2 to 1/2.
        self.jitter = self._uniforms(sample.indices, "jitter") - 0.5

    def _uniforms(self, indices: Array, *purpose: str | int) -> Array:
        return self.backend.uniforms(derive(derive(self._seed, "survey"), *purpose), indices)

    def _row_hashes(self) -> Array:
        """Return each row's squared distance to a random point, which only equal rows share."""
        rows, costs = self.sample.rows, self.backend.costs
        first = dense(rows[:1]).astype(np.float64)
        scale = np.sqrt(costs(rows, first).mean() / first.size)
        offset = self._uniforms(np.arange(first.size), "probe")
        return costs(rows, first + scale * offset)[:, 0]

    def few_distinct_rows(self, most: int) -> Array | None:
        """Return the distinct rows if each is a cluster of its own, or else None.

        There must be 2 to `most` of them, each repeated. They must not be every combination of the
        columns' values, since independent yes/no columns give that.
        """
        if not 1 < len(self._firsts) <= most or self.copies.min() < 2:
            return None
        rows = dense(self.sample.rows[self._firsts]).astype(np.float64)
        n_values = 1 + np.count_nonzero(np.diff(np.sort(rows, axis=0), axis=0), axis=0)
        varying = n_values[n_values > 1].tolist()
        return None if len(varying) > 1 and math.prod(varying) == len(rows) else rows

    def discrete_gap(self, start: Array, end: Array) -> float:
        """Return how wide a gap between two centres is explained by discrete values alone.

        For example, a column of whole numbers has no rows between 1 and 2. The width is measured
        along the line from the centre `start` to the centre `end`.
        """
        moves = np.abs(end - start)
        direction = moves / np.sqrt(np.square(moves).sum())
        width = 0.0
        for column in np.argsort(-moves, kind="stable")[:_COLUMNS_PER_GAP].tolist():
            values, spacings = self._values_and_spacings(column)
            if len(spacings):
                gap = values.searchsorted((start[column] + end[column]) / 2) - 1
                width += direction[column] * spacings[min(max(gap, 0), len(spacings) - 1)]
        return width

    def without_ties(self) -> Array:
        """Return the rows, changed so that repeated values do not look like clusters.

        Columns with only two or three values are dropped, unless they dominate the variance. Other
        discrete columns get noise that fills the gaps between their values. Duplicate rows are then
        removed, as in `_distinct_rows`.
        """
        rows = self.sample.rows.astype(np.float64)
        is_flag = np.zeros(rows.shape[1], bool)
        for column in range(rows.shape[1]):
            values, spacings = self._values_and_spacings(column)
            if spacings.any() and len(values) <= _MOST_FLAG_VALUES:
                is_flag[column] = True
            elif spacings.any() and 2 * len(values) <= len(self._firsts):
                ranks = values.searchsorted(rows[:, column])
                halves = np.pad(spacings, 1, "edge") / 2
                fractions = self._uniforms(self.sample.indices, "spread", column)
                rows[:, column] += fractions * (halves[ranks] + halves[ranks + 1]) - halves[ranks]
        if is_flag.all():
            return rows[:1, ~is_flag]
        jittered = self.sample._replace(rows=np.ascontiguousarray(rows[:, ~is_flag]))
        return TiedSample(jittered, self._seed, self.backend)._distinct_rows()

    def _distinct_rows(self) -> Array:
        """Return the rows without duplicates, except for rows that repeat unusually often.

        Every copy of such a row (a point mass) is kept, with a little noise in its first column.
        """
        rows, is_kept = self.sample.rows.copy(), self._in_point_mass.copy()
        rows[is_kept, 0] += _POINT_MASS_WIDTH * np.sqrt(self._variance) * self.jitter[is_kept]
        is_kept[self._firsts] = True
        return rows[is_kept]

    def _values_and_spacings(self, column: int) -> tuple[Array, Array]:
        """Return a column's sorted distinct values, and the spacing between each two.

        A spacing is the part of a gap that comes from the column being discrete, such as 1 for
        whole numbers. A continuous column has no spacings, and neither has a column of two or three
        values that dominates the variance.
        """
        if column not in self._columns:
            cells = column_of(self.sample.rows, column).astype(np.float64)
            values = np.unique(cells)
            gaps, spacings = np.diff(values), np.empty(0)
            if _MOST_FLAG_VALUES <= len(gaps) < len(cells) / 2:
                padded = np.pad(gaps, 1)
                spacings = np.minimum(gaps, _MOST_UNEVEN * np.maximum(padded[:-2], padded[2:]))
            elif 0 < len(gaps) < len(cells) / 2:
                own = cells.var()
                spacings = gaps if own <= _DOMINANT * (self._variance - own) else spacings
            self._columns[column] = values, spacings
        return self._columns[column]

    @functools.cached_property
    def _variance(self) -> float:
        """The sum of the variances of all the columns."""
        rows, backend = self.sample.rows, self.backend
        total = backend.sample_sums(rows, np.ones(len(rows)), np.zeros(len(rows), np.int32), 1)
        return float(backend.costs(rows, total / len(rows)).mean())


#: The quantiles of a Gaussian at its median and at one standard deviation to each side.
_QUANTILES = np.array([0.16, 0.5, 0.84])
#: A wide dip is sought in intervals that end this many standard deviations from the left and from
#: the right cluster. It takes 4 to get past the tail of a cluster that is a hundred times larger.
_MARGINS = np.array([(1.5, 1.5), (2, 2), (4, 2), (2, 4), (3, 3)]).T
#: For clusters that touch, an interval halfway is compared with intervals at the two medians. These
#: are its half-widths, as fractions of the distance between the medians. The first is the best for
#: Gaussians 3 to 4 standard deviations apart, and the second for narrow gaps between flat clusters.
_HALF_WIDTHS = np.array([1 / 5, 1 / 12])
#: A peak that is one repeated value has no width, so it is given this fraction of the dip's width.
_NARROWEST_PEAK = 1e-2


class Dip(NamedTuple):
    """How far the density falls between two clusters, in standard errors."""

    depth: float  #: In the deepest of several intervals.
    #: In an interval that the clusters' standard deviations fix, so that many dips can be combined.
    fixed_depth: float


_NO_DIP = Dip(0.0, 0.0)


def _dip_on_line(positions: Array, is_right: Array, weights: Array, variances: Array) -> Dip:
    """Return how far the density falls between a left and a right cluster of rows on a line.

    `is_right` marks the rows of the right cluster. `variances` has what each row adds to the
    sampling variance of a sum of weights.
    """
    order = np.argsort(positions, kind="stable")
    positions, is_right, weights = positions[order], is_right[order], weights[order]
    quantiles = [_quantiles(positions[side], weights[side]) for side in (~is_right, is_right)]
    lows, medians, highs = np.transpose(quantiles)
    (left, right), deviations = medians, (highs - lows) / 2
    middle, half_widths = (left + right) / 2, _HALF_WIDTHS * (right - left)
    starts = np.append(middle - half_widths, left + _MARGINS[0] * deviations[0])[:, None]
    ends = np.append(middle + half_widths, right - _MARGINS[1] * deviations[1])[:, None]
    # Each interval is compared with a peak in both clusters. For a wide interval, the peak is the
    # middle two thirds of the cluster. The arrays below have the shape (intervals, 2).
    is_narrow = np.arange(len(starts))[:, None] < len(_HALF_WIDTHS)
    peak_starts = np.where(is_narrow, medians - half_widths[0], lows)
    peak_ends = np.where(is_narrow, medians + half_widths[0], highs)

    sums = np.array([np.append(0, np.cumsum(values)) for values in (weights, variances[order])])

    def totals(first: Array, stop: Array) -> Array:
        return sums[:, np.maximum(first, stop)] - sums[:, first]

    find = positions.searchsorted  # A row on the end of an interval belongs to the peak.
    dip_weight, dip_variance = totals(find(starts, "right"), find(ends, "left"))
    peak_weight, peak_variance = totals(find(peak_starts, "left"), find(peak_ends, "right"))
    widths, weight = ends - starts, dip_weight + peak_weight
    peak_widths = np.maximum(peak_ends - peak_starts, _NARROWEST_PEAK * widths)
    with np.errstate(divide="ignore", invalid="ignore"):
        n_rows = weight * weight / (dip_variance + peak_variance)  # Kish's effective sample size.
        seen, expected = dip_weight / weight, widths / (widths + peak_widths)
        divergence = xlogy(seen, seen / expected) + xlogy(1 - seen, (1 - seen) / (1 - expected))
        depths = np.sign(expected - seen) * np.sqrt(2 * n_rows * np.abs(divergence))
    depths = np.where(np.isfinite(depths) & (widths > 0), depths, 0).min(axis=1)
    # Clusters of a few rows show only in a dip that is wide compared with their own widths.
    fixed_depth = max(depths[0], depths[-1]) if widths[-1, 0] > 2 * half_widths[0] else depths[0]
    return Dip(float(depths.max()), float(fixed_depth))


def _quantiles(positions: Array, weights: Array) -> Array:
    """Return the weighted 16%, 50% and 84% quantiles of `positions`, which must be sorted."""
    totals = np.cumsum(weights)
    return positions[totals.searchsorted(_QUANTILES * totals[-1])]


#: A dip is clear from this many standard errors. Noise stayed below it, with 200 tests per choice.
CLEAR_DEPTH = 4.0
#: A cluster of fewer than 5 rows is counted as outliers, unless it has a tenth of all the rows.
_FEWEST_ROWS, _AMPLE_FRACTION = 5, 0.1
#: The face between two cells is bounded by up to 4 other centres per feature, and by 64 in all.
#: With 8 in all, Gaussian noise of 30 features showed dips.
_BOUNDING_PER_FEATURE, _MOST_BOUNDING = 4, 64
#: With over 16 features, k-means has enough directions to find a shallow dip in noise. On Gaussians
#: of 30 to 768 features, that dip was 0.15 × √(features - 16) standard errors deep. It never
#: exceeded its depth at as many features as rows.
_FREE_FEATURES, _OVERFIT = 16, 0.15
#: Besides its neighbours in the spanning tree, a cluster is tested against its 6 nearest, if over
#: half of the rows of both lie over their shared face. With fewer rows, a real dip could be missed.
_NEIGHBOURS, _LEAST_OVER_FACE = 6, 0.5
#: A curve that bends away from the line through two centres has a false dip in its projection. The
#: test for that uses the rows within 0.1 of the centres' distance from halfway. It needs 8 of them,
#: with 4% of the two clusters' weight. An evenly filled curve has a tenth of its weight there.
_MIDDLE, _FEWEST_IN_BEND, _LEAST_BEND_FRACTION = 0.1, 8, 0.04
#: A row is left out of its centre only if over this fraction of the cluster's weight remains. It is
#: below a half, so that in a cluster of two rows each is measured from the other.
_LEAST_REMAINDER = 1 / 3
#: The distances from this many centres to all the others are cached. That covers a usual k, but
#: never grows to k × k.
_CACHED_CENTRES = 256


class Separation(NamedTuple):
    """How well regions of low density (dips) separate the k-means clusters for one value of k."""

    dips: list[Dip]  #: For each edge of the centres' minimum spanning tree, shallowest first.
    clusters: Array  #: The centres of the clusters that are not outliers.
    outlier_fraction: float  #: A fraction of the sample's total weight.
    groups: Array  #: The centres after merging all the clusters that no clear dip separates.
    depth: float  #: Measured at the shallowest dip between two groups.

    @property
    def n_groups(self) -> int:
        return len(self.groups)


class VoronoiCells:
    """The rows of a sample, grouped by nearest centre, to test for low density between clusters.

    A cluster of only a few rows counts as outliers, and is left out.
    """

    def __init__(self, tied: TiedSample, centres: Array, metric: Metric) -> None:
        self._tied, self._sample, self._backend = tied, tied.sample, tied.backend
        self._is_spherical = metric.has_unit_centres
        labels = tied.backend.centre_index(centres).nearest(tied.sample.rows)
        sizes = np.bincount(labels, minlength=len(centres))
        fewest = min(_FEWEST_ROWS, max(2, _AMPLE_FRACTION * len(labels)), sizes.max())
        kept = np.flatnonzero(sizes >= fewest)
        self._members = [own for own in positions_by_label(labels) if len(own) >= fewest]
        self._weights = np.bincount(labels, tied.sample.weights, len(centres))[kept]
        self._centres = centres = centres[kept]
        # This does not refer to `self`, since a reference cycle would delay freeing the cache.
        self._squares_from = functools.lru_cache(_CACHED_CENTRES)(
            lambda cluster: tied.backend.costs(centres, centres[[cluster]])[:, 0]
        )

    def separation(self) -> Separation:
        """Measure how far the density dips between neighbouring clusters, and group the clusters.

        Neighbours without a clear dip between them fall into the same group.
        """
        groups = np.arange(len(self._centres))
        tree = spanning_tree(self._centres, self._backend)
        dips = {(a, b): self._dip(a, b, 0) or _NO_DIP for _, a, b in tree}
        tree_dips = sorted(dips.values())
        for a, b in [*dips, *self._gabriel_pairs()]:
            if groups[a] == groups[b]:
                continue
            if dip := dips.get((a, b)) or self._dip(a, b, _LEAST_OVER_FACE):
                dips[a, b] = dip
                if dip.depth < CLEAR_DEPTH:
                    groups[groups == groups[b]] = groups[a]
        depth = min((dips[a, b].depth for a, b in dips if groups[a] != groups[b]), default=0.0)
        firsts, groups = np.unique(groups, return_inverse=True)
        clusters = Sample.of(self._centres, self._weights)
        means = clusters.means(groups, self._centres[firsts], self._backend)
        outlier_fraction = 1 - self._weights.sum() / self._sample.weights.sum()
        return Separation(tree_dips, self._centres, outlier_fraction, means, depth)

    def _gabriel_pairs(self) -> list[tuple[int, int]]:
        """Return pairs of near centres with no third in the ball between them (a Gabriel graph)."""
        pairs = set()
        for a in range(len(self._centres)):
            squares = self._squares_from(a)
            for b in np.argsort(squares, kind="stable")[1 : _NEIGHBOURS + 1].tolist():
                if (squares + self._squares_from(b) >= squares[b]).all():
                    pairs.add((min(a, b), max(a, b)))
        return sorted(pairs)

    def _dip(self, a: int, b: int, least_over_face: float) -> Dip | None:
        """Return how far the density falls between clusters a and b, or None if it is untestable.

        The test uses only the rows that lie straight across from the boundary that the two clusters
        share. Those must be more than the fraction `least_over_face` of each cluster's rows.
        """
        tied, square = self._tied, self._squares_from(a)[b]
        if square == 0:
            return _NO_DIP
        members = np.concatenate([self._members[a], self._members[b]])
        is_b = np.arange(len(members)) >= len(self._members[a])
        along, costs, over_face = self._project(a, b, members, is_b)
        if min(over_face[is_b].mean(), over_face[~is_b].mean()) <= least_over_face:
            return None
        if self._is_bend(a, b, members[np.abs(along) < _MIDDLE]):
            return _NO_DIP
        extra_costs = self._leave_one_out(a, b, members, is_b, costs)
        along += np.where(is_b, -1, 1) * extra_costs / (2 * square)
        gap = tied.discrete_gap(self._centres[a], self._centres[b])
        positions = along * np.sqrt(square) + gap * tied.jitter[members]
        if self._is_spherical:  # The projection of a circle on a line is least dense in the middle.
            positions = np.arcsin(np.clip(positions, -1, 1))
        weights = self._sample.weights[members[over_face]]
        variances = np.square(weights) * tied.copies[members[over_face]]
        dip = _dip_on_line(positions[over_face], is_b[over_face], weights, variances)
        surplus = max(0, min(self._centres.shape[1], len(members)) - _FREE_FEATURES)
        overfit = _OVERFIT * math.sqrt(surplus)
        return Dip(dip.depth - overfit, dip.fixed_depth - overfit)

    def _project(self, a: int, b: int, members: Array, is_b: Array) -> tuple[Array, Array, Array]:
        """Project rows on the line from centre a, at -1/2, to centre b, at 1/2.

        `members` has the rows' positions in the sample, and `is_b` marks those of cluster b. Return
        their positions on the line, their squared distances to their own centres, and a mask of the
        rows that lie straight across from the boundary that the two clusters share.
        """
        from_a, from_b = self._squares_from(a), self._squares_from(b)
        square = from_a[b]
        count = min(_BOUNDING_PER_FEATURE * self._centres.shape[1], _MOST_BOUNDING)
        nearest = np.argsort(from_a + from_b, kind="stable")[: count + 2]
        others = nearest[(nearest != a) & (nearest != b)]
        costs = self._backend.costs(self._sample.rows[members], self._centres[[a, b, *others]])
        along = (costs[:, 0] - costs[:, 1]) / (2 * square)
        # From a row's projection on the bisector, how much farther each other centre is than a.
        slopes = from_a[others] - from_b[others] + square
        margins = costs[:, 2:] - costs[:, :1] + along[:, None] * slopes
        return along, np.where(is_b, costs[:, 1], costs[:, 0]), (margins >= 0).all(axis=1)

    def _is_bend(self, a: int, b: int, middle: Array) -> bool:
        """Return whether clusters a and b seem to be parts of one curve that bends between them.

        `middle` has the sample positions of the rows about halfway between the centres. It is a
        bend if their mean is farther from the centres' midpoint than they typically are from that
        mean.
        """
        backend, rows = self._backend, self._sample.take(middle)
        fraction = rows.weights.sum() / (self._weights[a] + self._weights[b])
        if len(middle) < _FEWEST_IN_BEND or fraction < _LEAST_BEND_FRACTION:
            return False
        midpoint = (self._centres[[a]] + self._centres[[b]]) / 2
        mean = rows.means(np.zeros(len(middle), np.int32), midpoint, backend)
        scatter = np.average(backend.costs(rows.rows, mean)[:, 0], weights=rows.weights)
        return bool(backend.costs(mean, midpoint)[0, 0] > scatter)

    def _leave_one_out(self, a: int, b: int, members: Array, is_b: Array, costs: Array) -> Array:
        """Return how much each row's cost grows if its centre is found without it and its copies.

        `members` has the sample positions of the rows of clusters a and b, `is_b` marks those of b,
        and `costs` has their squared distances to their own centres.

        Each row pulls its centre towards itself. With many features, that makes the density dip
        between clusters even in pure noise.
        """
        totals = np.where(is_b, self._weights[b], self._weights[a])
        rest = totals - self._tied.tied_weights[members]
        # Without a point mass that is most of its cluster, too little is left to place a centre.
        is_enough = rest > _LEAST_REMAINDER * totals
        growth = np.divide(totals, rest, out=np.ones(len(rest)), where=is_enough)
        extra = costs * (np.square(growth) - 1)
        if not self._is_spherical:
            return extra
        # Scaling a mean to unit length scales the row's pull on it too.
        inertias = np.bincount(is_b, costs * self._sample.weights[members])[is_b.astype(int)]
        lengths = 1 - inertias / totals / 2
        return np.divide(extra * (1 - costs / 4), lengths, out=extra, where=lengths > 0)
