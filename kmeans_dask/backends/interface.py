"""What a device does. These classes are also the plain NumPy device: each method is a definition.

A faster device overrides the methods that pay, and must give the same bits. Rows come as `frozen`
arrays, and empty `weights` mean that every row weighs 1.
"""

import numpy as np

from kmeans_dask.backends.reference import arrays, distances, transport
from kmeans_dask.backends.reference import sums as cluster_sums
from kmeans_dask.backends.reference import sums as histograms
from kmeans_dask.backends.reference.arrays import LARGEST_VALUE, Array, frozen
from kmeans_dask.backends.reference.distances import Norm
from kmeans_dask.backends.reference.sums import (
    ClusterSums,
    ExactSum,
    Histogram,
    Magnitudes,
    Moments,
)
from kmeans_dask.backends.reference.transport import FlowProblem

#: Costs held at once, so that no rows × centres matrix is whole, and they stay in the L2 cache.
_MOST_COSTS = 2**16


class Backend:
    # Distances

    def search(
        self,
        centres: Array,
        norm: Norm = "squared",
        *,
        bytes_per_row: int | None = None,
        n_rows: int | None = None,
    ) -> "CentreIndex":
        """Prepare centres. The hints change only the speed.

        A tally may keep `bytes_per_row`. `n_rows` is how many rows there are to search.
        """
        return CentreIndex(self, centres, norm)

    def inverted_lists(self, centres: Array, parents: Array, n_probe: int) -> "InvertedLists":
        """Prepare one level of a tree. Every parent up to the largest has a child."""
        return InvertedLists(centres, parents, n_probe)

    def first_within(
        self, rows: Array, others: Array, stops: Array, most_cost: float, norm: Norm = "squared"
    ) -> Array:
        """For each row, the first of `others` before its stop that costs at most that, or -1."""
        found, step = np.empty(len(rows), np.int64), max(1, _MOST_COSTS // len(others))
        for start in range(0, len(rows), step):
            here = slice(start, start + step)
            near = self.costs(rows[here], others, norm) <= most_cost
            near &= np.arange(len(others)) < stops[here, None]
            found[here] = np.where(near.any(axis=1), near.argmax(axis=1), -1)
        return found

    def most_accumulator_bytes_per_row(self, n_clusters: int, n_features: int) -> int:
        """About what a tally keeps if memory is no object."""
        return 0

    def costs(self, rows: Array, centres: Array, norm: Norm = "squared") -> Array:
        """The rows × centres matrix."""
        return distances.costs(rows, centres, norm)

    def own_costs(
        self, rows: Array, centres: Array, labels: Array, norm: Norm = "squared"
    ) -> Array:
        """Each row's cost at the centre that its label names."""
        return distances.paired_costs(rows, centres[labels], norm)

    # Exact sums

    def total(self, terms: Array) -> ExactSum:
        return ExactSum.of(terms)

    def totals_by_label(self, terms: Array, labels: Array, n_labels: int) -> ExactSum:
        return ExactSum.by_label(terms, labels, n_labels)

    def describe(self, rows: Array, weights: Array) -> tuple[Moments, Magnitudes]:
        return Moments.of(rows, weights), Magnitudes.of(rows)

    def move_rows(
        self, sums: ClusterSums, rows: Array, weights: Array, sources: Array, targets: Array
    ) -> None:
        cluster_sums.move_rows(sums, rows, weights, sources, targets)

    def means(self, sums: ClusterSums, fallback: Array) -> Array:
        return cluster_sums.means(sums, fallback)

    def count_values(
        self,
        histogram: Histogram,
        rows: Array,
        masses: Array,
        labels: Array,
        bounds: Array,
        by_rank: bool,
    ) -> None:
        histograms.count_values(histogram, rows, masses, labels, bounds, by_rank)

    # Sums over a sample, whose rows have a fixed order

    def small_sample(self, rows: Array, weights: Array, splitters: Array) -> "SmallSample":
        return SmallSample(self, rows, weights, splitters)

    def sample_sums(self, rows: Array, weights: Array, labels: Array, n_labels: int) -> Array:
        """Each label's weighted rows."""
        sums = np.zeros((n_labels, rows.shape[1]))
        np.add.at(sums, labels, weights[:, None] * rows)
        return sums

    def best_candidates(
        self, candidates: Array, costs: Array, least: Array, weights: Array, count: int
    ) -> list[int]:
        """Up to `count` of these rows, each the one that lowers Σ weight × `least` most.

        `costs` has a column for each candidate. `least` is lowered in place.
        """
        chosen = []
        for _ in range(count):
            totals = np.cumsum(weights[:, None] * np.minimum(costs, least[:, None]), axis=0)[-1]
            is_fresh = least[candidates] > 0
            gain_shows = is_fresh[totals.argmin()]
            if is_fresh.any():
                best = totals.argmin() if gain_shows else is_fresh.argmax()
                chosen.append(int(candidates[best]))
                np.minimum(least, costs[:, best], out=least)
            if not gain_shows:  # Rounding hides every gain, so others should be drawn.
                break
        return chosen

    def solve_flow(self, market: FlowProblem) -> bool:
        return transport.solve_flow(market)

    # Features

    def scaled(self, rows: Array, mean: Array, scale: Array) -> Array:
        with np.errstate(over="ignore"):
            return (rows - mean) / scale

    def unit_rows(self, rows: Array) -> Array:
        return distances.unit_rows(rows)

    def products(self, rows: Array, others: Array) -> Array:
        return distances.products(rows, others)

    def decay(self, values: Array) -> Array:
        return distances.decay(values)

    def signed_log(self, values: Array) -> Array:
        return distances.signed_log(values)

    def shares(self, costs: Array, bandwidth: float) -> Array:
        return distances.shares(costs, bandwidth)

    def blend(self, indices: Array, shares: Array, vectors: Array) -> Array:
        return distances.blend(indices, shares, vectors)

    # Reading and drawing rows

    def all_usable(self, values: Array) -> bool:
        """Whether no value is NaN, infinite or above `LARGEST_VALUE`."""
        return bool((np.abs(values) <= np.float64(LARGEST_VALUE)).all())

    def checksum(self, values: Array) -> int:
        return arrays.checksum(values)

    def uniforms(self, seed: int, indices: Array) -> Array:
        return arrays.uniforms(seed, indices)


class CentreIndex:
    """Centres that are prepared for finding rows' nearest ones. It travels to workers."""

    def __init__(self, backend: Backend, centres: Array, norm: Norm) -> None:
        self.backend = backend
        self.centres = frozen(centres, np.float64)
        self.norm: Norm = norm

    def nearest(self, rows: Array) -> Array:
        return self.nearest_few(rows, 1)[0][:, 0]

    def nearest_few(self, rows: Array, count: int) -> tuple[Array, Array]:
        """Indices and costs of `count` centres per row: nearest, then lowest, first."""
        indices = np.empty((len(rows), count), np.int32)
        least = np.empty((len(rows), count))
        step = max(1, _MOST_COSTS // len(self.centres))
        for start in range(0, len(rows), step):
            here = slice(start, start + step)
            costs = self.costs(rows[here])
            indices[here] = self.least_of(costs, count)
            least[here] = np.take_along_axis(costs, indices[here], axis=1)
        return indices, least

    def costs(self, rows: Array) -> Array:
        """The rows × centres matrix."""
        return distances.costs(rows, self.centres, self.norm)

    def least_of(self, costs: Array, count: int) -> Array:
        return np.argsort(costs, axis=1, kind="stable")[:, :count]

    def margins(self, rows: Array) -> tuple[Array, Array]:
        """Each row's label, and at most how much farther any other centre is than its own.

        It is for squared costs, and gives distances. A device may give any smaller margins.
        """
        if len(self.centres) == 1:
            return self.nearest(rows), np.full(len(rows), np.inf)
        indices, least = self.nearest_few(rows, 2)
        own, other = np.sqrt(least).T
        return indices[:, 0], other * (1 - distances.SLACK) - own * (1 + distances.SLACK)

    def moved_to(self, centres: Array, work_per_row: float | None = None) -> "CentreIndex":
        """The search for a later iteration's centres. `work_per_row` is the last tallies'."""
        return type(self)(self.backend, centres, self.norm)

    def accumulator(self, splitters: Array, keep: bool) -> "ClusterAccumulator":
        """With `keep`, it may hold `accumulator_bytes` to speed up later iterations."""
        return ClusterAccumulator(self, splitters)

    def accumulator_bytes(self, n_rows: int) -> int:
        return 0


class InvertedLists:
    """Centres that each have a parent, prepared for searches among a few parents' children."""

    def __init__(self, centres: Array, parents: Array, n_probe: int) -> None:
        self.centres = frozen(centres, np.float64)
        self.parents = parents
        self.n_probe = n_probe

    def nearest_among(self, rows: Array, probes: Array, count: int) -> Array:
        """Each row's `count` nearest centres among the children of its `probes`.

        Both are in any order, and filled up with -1.
        """
        found, step = (
            np.empty((len(rows), count), np.int32),
            max(1, _MOST_COSTS // len(self.centres)),
        )
        for start in range(0, len(rows), step):
            here = slice(start, start + step)
            is_seen = (probes[here, :, None] == self.parents).any(axis=1)
            costs = np.where(is_seen, distances.costs(rows[here], self.centres), np.inf)
            nearest = np.argsort(costs, axis=1, kind="stable")[:, :count]
            found[here] = np.where(np.take_along_axis(is_seen, nearest, axis=1), nearest, -1)
        return found

    def moved_to(self, centres: Array) -> "InvertedLists":
        return InvertedLists(centres, self.parents, self.n_probe)


class SmallSample:
    """Few rows that meet many sets of centres, by squared distance."""

    def __init__(self, backend: Backend, rows: Array, weights: Array, splitters: Array) -> None:
        self.backend = backend
        self.rows = frozen(rows)
        self.weights = frozen(weights, np.float64)
        self.splitters = splitters

    def two_least(self, centres: Array) -> tuple[Array, Array]:
        """Each row's label, and its two least costs."""
        costs = np.column_stack([distances.costs(self.rows, centres), [np.inf] * len(self.rows)])
        return costs.argmin(axis=1).astype(np.int32), np.sort(costs)[:, :2]

    def step(self, centres: Array) -> tuple[Array, Array, float]:
        """An iteration: the means, their masses, and roughly the inertia about them."""
        labels, costs = self.two_least(centres)
        sums = ClusterSums.zeros(len(centres), self.splitters)
        cluster_sums.move_rows(sums, self.rows, self.weights, np.full(len(labels), -1), labels)
        means, masses = cluster_sums.means(sums, centres), sums.weights()
        gains = masses * distances.paired_costs(means, centres)
        terms = costs[:, 0] * self.weights if len(self.weights) else costs[:, 0]
        return means, masses, float(np.cumsum(np.append(terms, -gains))[-1])


class ClusterAccumulator:
    """Labels and sums for a run of chunks. Its results never depend on earlier iterations."""

    #: How much searching the last iteration took, in the device's own units.
    work = 0

    def __init__(self, search: CentreIndex, splitters: Array) -> None:
        self.search = search
        self.sums = ClusterSums.zeros(len(search.centres), splitters)

    def can_follow(self, search: CentreIndex) -> bool:
        """Whether `restart` takes this search."""
        return True

    def restart(self, search: CentreIndex) -> None:
        """Begin another iteration. The same chunks follow, in the same order."""
        self.search = search
        self.sums = ClusterSums.zeros(len(search.centres), self.sums.splitters)

    def assign(self, rows: Array, weights: Array) -> Array:
        """The next chunk's labels. After the last chunk, `sums` is up to date."""
        labels = self.search.nearest(rows)
        self.search.backend.move_rows(self.sums, rows, weights, np.full(len(rows), -1), labels)
        return labels
