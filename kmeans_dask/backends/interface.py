"""The interface of a backend, which is also the plain NumPy backend that defines every result.

A faster backend overrides the methods that it can speed up, and must return the same bits. Rows are
passed as `frozen` arrays. An empty `weights` array means that every row has the weight 1. A *cost*
is a squared Euclidean distance, or with `norm="absolute"` a Manhattan distance.
"""

import copy
from typing import Any

import numpy as np

from kmeans_dask.backends.reference import arrays, distances, sums, transport
from kmeans_dask.backends.reference.arrays import LARGEST_VALUE, Array, frozen
from kmeans_dask.backends.reference.distances import Norm
from kmeans_dask.backends.reference.sums import ClusterSums, ExactSum, Magnitudes, Moments

#: Costs that are held at once. They fit the L2 cache, and no rows × centres matrix exists whole.
_MOST_COSTS = 2**16


def _row_slices(n_rows: int, n_centres: int) -> list[slice]:
    """Return slices of the rows whose costs to all centres number at most `_MOST_COSTS`."""
    step = max(1, _MOST_COSTS // n_centres)
    return [slice(start, start + step) for start in range(0, n_rows, step)]


class Backend:
    """The arithmetic on one chunk: nearest centres, distances, exact sums and transforms."""

    # Each of these methods is a function in `reference`, and is documented there.
    costs = staticmethod(distances.costs)
    own_costs = staticmethod(distances.own_costs)
    relabel = staticmethod(distances.relabel)
    total = staticmethod(ExactSum.of)
    totals_by_label = staticmethod(ExactSum.by_label)
    move_rows = staticmethod(sums.move_rows)
    means = staticmethod(sums.means)
    count_values = staticmethod(sums.count_values)
    sample_sums = staticmethod(sums.sample_sums)
    best_candidates = staticmethod(sums.best_candidates)
    solve_flow = staticmethod(transport.solve_flow)
    scaled = staticmethod(distances.scaled)
    unit_rows = staticmethod(distances.unit_rows)
    products = staticmethod(distances.products)
    decay = staticmethod(distances.decay)
    signed_log = staticmethod(distances.signed_log)
    landmark_weights = staticmethod(distances.landmark_weights)
    blend = staticmethod(distances.blend)
    checksum = staticmethod(arrays.checksum)
    uniforms = staticmethod(arrays.uniforms)

    @staticmethod
    def describe(rows: Array, weights: Array) -> tuple[Moments, Magnitudes]:
        """Return each column's exact weighted moments, and the range of its magnitudes."""
        return Moments.of(rows, weights), Magnitudes.of(rows)

    @staticmethod
    def all_usable(values: Array) -> bool:
        """Return whether no value is NaN, infinite or above `LARGEST_VALUE` in magnitude."""
        return bool((np.abs(values) <= np.float64(LARGEST_VALUE)).all())

    def centre_index(
        self, centres: Array, norm: Norm = "squared", **hints: int | None
    ) -> "CentreIndex":
        """Return an index that finds each row's nearest centres.

        `norm` chooses squared Euclidean or Manhattan costs. Two `hints` change only the speed:
        `bytes_per_row` is the memory per row that may be used to keep distance bounds between
        iterations, and `n_rows` is the number of rows that will be labelled.
        """
        return CentreIndex(self, centres, norm)

    def inverted_lists(self, centres: Array, parents: Array, n_probe: int) -> "InvertedLists":
        """Return an index that searches one level of a tree of centres, grouped by parent.

        `parents[i]` is the number of centre i's parent in the level above. Every number from 0 to
        the largest must occur. `n_probe` is about how many parents' children each row will be
        compared with.
        """
        return InvertedLists(centres, parents, n_probe)

    def first_within(
        self, rows: Array, others: Array, stops: Array, most_cost: float, norm: Norm = "squared"
    ) -> Array:
        """Return, for each row, the index of the first of `others` that is close enough to it.

        Close enough means a cost of at most `most_cost`. Row i is compared only with
        `others[:stops[i]]`. Its index is -1 if none of those is close enough.
        """
        found = np.empty(len(rows), np.int64)
        for here in _row_slices(len(rows), len(others)):
            near = self.costs(rows[here], others, norm) <= most_cost
            near &= np.arange(len(others)) < stops[here, None]
            found[here] = np.where(near.any(axis=1), near.argmax(axis=1), -1)
        return found

    def most_accumulator_bytes_per_row(self, n_clusters: int, n_features: int) -> int:
        """Estimate the bytes per row that are kept between iterations if memory is not limited.

        A `ClusterAccumulator` uses them for labels and distance bounds. This backend keeps none.
        """
        return 0


class CentreIndex:
    """A set of centres, prepared for nearest-centre searches. It is pickled to reach workers."""

    def __init__(self, backend: Backend, centres: Array, norm: Norm) -> None:
        self.backend = backend
        self.centres = frozen(centres, np.float64)
        self.norm: Norm = norm

    def nearest(self, rows: Array) -> Array:
        """Return the index of each row's nearest centre. A tie goes to the lowest index."""
        return self.nearest_few(rows, 1)[0][:, 0]

    def nearest_few(self, rows: Array, count: int) -> tuple[Array, Array]:
        """Return the indices and costs of each row's `count` nearest centres, nearest first."""
        indices, least = np.empty((len(rows), count), np.int32), np.empty((len(rows), count))
        for here in _row_slices(len(rows), len(self.centres)):
            costs = self.costs(rows[here])
            indices[here] = self.least_of(costs, count)
            least[here] = np.take_along_axis(costs, indices[here], axis=1)
        return indices, least

    def assign(self, rows: Array, weights: Array, sums: ClusterSums) -> Array:
        """Return the index of each row's nearest centre, and add the row to that centre's sum."""
        labels = self.nearest(rows)
        self.backend.move_rows(sums, rows, weights, np.full(len(rows), -1), labels)
        return labels

    def costs(self, rows: Array) -> Array:
        """Return the rows × centres matrix of costs."""
        return self.backend.costs(rows, self.centres, self.norm)

    def least_of(self, costs: Array, count: int) -> Array:
        """Return the column numbers of each row's `count` smallest costs, smallest first.

        Of equal costs, the one in the lowest column comes first.
        """
        if count == 1:
            return costs.argmin(axis=1)[:, None]
        owners, columns = np.nonzero(costs <= np.partition(costs, count - 1)[:, count - 1, None])
        columns = columns[np.lexsort((costs[owners, columns], owners))]
        return columns[owners.searchsorted(np.arange(len(costs)))[:, None] + np.arange(count)]

    def moved_to(self, centres: Array) -> "CentreIndex":
        """Return the index for a later iteration's centres, reusing what still applies."""
        return self.backend.centre_index(centres, self.norm)

    def accumulator(self, splitters: Array, keep: bool) -> "ClusterAccumulator":
        """Return a new object that labels chunks by these centres, and sums each cluster's rows.

        `splitters` come from `plan_splitters`, and make the sums exact. With `keep`, the object may
        keep distance bounds for each row, which speed up later iterations.
        """
        return ClusterAccumulator(self, splitters)

    def accumulator_bytes(self, n_rows: int) -> int:
        """Return the memory that an accumulator with `keep=True` holds for `n_rows` rows."""
        return 0


class ClusterAccumulator:
    """The assignment step of Lloyd's algorithm: it labels chunks, and sums each cluster's rows.

    A subclass may keep bounds between iterations, but its results never depend on them.
    """

    def __init__(self, index: CentreIndex, splitters: Array) -> None:
        self.index = index
        self.sums = ClusterSums.zeros(len(index.centres), splitters)
        #: What a subclass keeps for each chunk, and the position in that list of the next chunk.
        self._by_chunk, self._next_chunk = list[Any](), 0

    def can_follow(self, index: CentreIndex) -> bool:
        """Return whether this accumulator can be reused for an iteration with `index`'s centres.

        If so, the caller may pass `index` to `restart`. If not, it must make a new accumulator.
        """
        return True

    def restart(self, index: CentreIndex) -> None:
        """Begin an iteration with new centres. The same chunks must follow, in the same order."""
        self.index = index
        self.sums = ClusterSums.zeros(len(index.centres), self.sums.splitters)

    def assign(self, rows: Array, weights: Array) -> Array:
        """Return the labels of the next chunk's rows, and include the rows in their clusters' sums.

        `self.sums` is complete only after the iteration's last chunk.
        """
        return self.index.assign(rows, weights, self.sums)


class InvertedLists:
    """One level of a tree: centres that are listed by parent, as in FAISS's IVF indexes.

    A row is compared only with the children of about `n_probe` parents.
    """

    def __init__(self, centres: Array, parents: Array, n_probe: int) -> None:
        self.centres = frozen(centres, np.float64)
        self.parents, self.n_probe = parents, n_probe

    def nearest_among(self, rows: Array, probes: Array, count: int) -> Array:
        """Return the indices of each row's `count` nearest centres, searching only some centres.

        `probes[i]` lists parents, and row i is compared only with their children. In both `probes`
        and the result, a row's entries are in any order, and -1 fills an unused place.
        """
        found = np.empty((len(rows), count), np.int32)
        for here in _row_slices(len(rows), len(self.centres)):
            is_probed = (probes[here, :, None] == self.parents).any(axis=1)
            costs = np.where(is_probed, distances.costs(rows[here], self.centres), np.inf)
            nearest = np.argsort(costs, axis=1, kind="stable")[:, :count]
            found[here] = np.where(np.take_along_axis(is_probed, nearest, axis=1), nearest, -1)
        return found

    def moved_to(self, centres: Array) -> "InvertedLists":
        """Return the lists for new centres that have the same parents."""
        moved = copy.copy(self)  # Like a pickle, this leaves out what `__getstate__` drops.
        moved.centres = frozen(centres, np.float64)
        return moved
