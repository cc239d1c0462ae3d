"""Escaping local optima on a sample, by breathing k-means (Fritzke, 2020).

A breath adds centres where the error is largest and at far rows, descends, removes as many where
they help least, and descends again. After a breath that gains nothing, the next is shallower.
"""

from dataclasses import dataclass

import numpy as np

from kmeans_dask.algorithms.greedy import greedy_centres
from kmeans_dask.algorithms.lloyd import RoughFit, descend_sample
from kmeans_dask.algorithms.needs import USUAL_LIMBS, centres_need
from kmeans_dask.algorithms.sampling import Sample, sample_bytes
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.draws import derive
from kmeans_dask.model.assigners import NearestCentre
from kmeans_dask.model.metrics import Metric
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.view import View, sample_view

#: Fritzke's depth. Large k starts deeper, and halves down to it.
_DEPTH = 5
#: No breath begins after this many rows × centres × features × iterations, or this many breaths:
#: a few seconds.
_WORK, _MOST_BREATHS = 2**36, 40
#: A gain below this share of one cluster's cost is Lloyd's polish, and not a better optimum.
_LEAST_GAIN = 0.02
#: While each breath gains this share of one cluster's cost, this many more iterations may follow.
_CLEAR_GAIN, _OVERTIME = 0.25, 100
#: Far rows are chosen from among this many times as many of the costliest.
_POOL = 16
#: Among few rows, optima differ by single rows, which no breath moves. Restarts are cheap there.
_RESTART_ROWS, _MOST_RESTARTS = 512, 16
#: Labels, costs, chances and the like, which a breath holds for each row at once.
_NUMBERS_PER_ROW = 8


def breathing_need(k: int, n_rows: int, load: Load) -> Need:
    most_centres = k + 2 * max(_DEPTH, k // 8)
    per_row = sample_bytes(n_rows, load) + 8 * _NUMBERS_PER_ROW * n_rows
    return centres_need(most_centres, load, USUAL_LIMBS).plus(per_row)


@dataclass(frozen=True, eq=False)
class Breathing:
    sample: Sample
    metric: Metric
    device: Device
    cache_bytes: int | None = None  #: See `sample_view`.

    def improve(self, centres: Array, seed: int, effort: float, warm: bool = False) -> Array:
        """Centres that are `warm` come from a good optimum, so one breath without gain ends it."""
        (n, d), k = self.sample.rows.shape, len(centres)
        # The constants stand for the work on each row and each distance besides the products.
        allowed = effort * _WORK / (n * (k + 64) * (d + 16))
        with sample_view(
            self.sample.rows, self.sample.weights, k, self.device, self.cache_bytes
        ) as view:
            best = descend_sample(view, self.metric, centres)
            spent, is_paying = best.iterations, True
            best = self._best_of_restarts(view, best, seed)
            depth = min(max(_DEPTH, k // 8), k, n - k) if k > 1 else 0
            for breath in range(_MOST_BREATHS):
                overtime = effort * _OVERTIME if is_paying else 0
                if depth <= 0 or best.inertia == 0 or spent > allowed + overtime:
                    break
                found = self._breathe(view, best.centres, depth, derive(seed, breath))
                spent += found.iterations
                is_paying = found.inertia < best.inertia * (1 - _CLEAR_GAIN / k)
                if found.inertia > best.inertia * (1 - _LEAST_GAIN / k):
                    depth = 0 if warm else _shallower(depth)
                if found.inertia < best.inertia:
                    best = found
        return best.centres

    def thin(self, centres: Array, k: int) -> tuple[Array, int]:
        """The k centres that help most, and the rounds that it took to find them."""
        rounds = 0
        while len(centres) > k:
            centres, rounds = self._shrink(centres, k), rounds + 1
        return centres, rounds

    def _best_of_restarts(self, view: View, best: RoughFit, seed: int) -> RoughFit:
        n, k = len(self.sample.rows), len(best.centres)
        for again in range(min(_MOST_RESTARTS, _RESTART_ROWS // n) if 1 < k < n else 0):
            own_seed = derive(seed, "again", again)
            start = greedy_centres(self.sample, self.metric.norm, k, own_seed, self.device)
            best = min(best, descend_sample(view, self.metric, start), key=lambda fit: fit.inertia)
        return best

    def _breathe(self, view: View, centres: Array, depth: int, seed: int) -> RoughFit:
        breath_in = descend_sample(view, self.metric, self._grow(centres, depth, seed))
        thinned, rounds = self.thin(breath_in.centres, len(centres))
        breath_out = descend_sample(view, self.metric, thinned)
        return breath_out._replace(iterations=breath_in.iterations + rounds + breath_out.iterations)

    def _grow(self, centres: Array, count: int, seed: int) -> Array:
        """Add a row from each of the costliest clusters, drawn in proportion to its cost.

        With many features, a large cluster's noise outweighs a small group that has no centre. Such
        a group shows only in how far its rows are, so all but the shallowest breath add far rows.
        """
        sample, assigner = self.sample, NearestCentre(centres, self.metric)
        labels = assigner.labels(sample.rows, self.device)
        costs = assigner.costs(sample.rows, labels, self.device)
        errors = np.bincount(labels, costs * sample.weights, len(centres))
        chances = costs * sample.weights / self.device.uniforms(seed, sample.indices)
        worst = np.argsort(-errors, kind="stable")[: min(count, np.count_nonzero(errors))]
        drawn = [np.where(labels == cluster, chances, -1).argmax() for cluster in worst]
        room = min(len(centres), len(costs) - len(centres)) - count
        far = self._far_rows(costs, min(count - 1, room))
        chosen = np.array(list(dict.fromkeys([*drawn, *far])), int)
        # A row's own noise can put it farther from its group than the old centre. Halfway is not.
        old = centres[labels[chosen]]
        return np.concatenate([centres, self.metric.project((old + sample.rows[chosen]) / 2, old)])

    def _far_rows(self, costs: Array, count: int) -> list[int]:
        """Each is the farthest from the centres and from those before it."""
        pool = np.argsort(-costs, kind="stable")[: _POOL * count]
        rows, gaps = self.sample.rows[pool], self.metric.as_distance(costs[pool])
        chosen: list[int] = []
        while len(chosen) < count and gaps.max() > 0:
            farthest = gaps.argmax()
            chosen.append(pool[farthest])
            gaps = np.minimum(gaps, self._distances(rows, rows[farthest]))
        return chosen

    def _shrink(self, centres: Array, k: int) -> Array:
        """Drop up to the surplus over k, from the centres whose rows would lose least.

        Each one's neighbour must stay, until its worth has been measured again.
        """
        search = self.device.search(centres, self.metric.norm)
        nearest, costs = search.nearest_few(self.sample.rows, 2)
        losses = (costs[:, 1] - costs[:, 0]) * self.sample.weights
        utility = np.bincount(nearest[:, 0], losses, len(centres))
        kept, spared = np.ones(len(centres), bool), set[int]()
        for centre in np.argsort(utility, kind="stable")[: len(centres) - k]:
            if centre not in spared:
                kept[centre] = False
                gaps = self._distances(centres, centres[centre])
                spared.add(int(np.where(kept, gaps, np.inf).argmin()))
        return centres[kept]

    def _distances(self, rows: Array, point: Array) -> Array:
        to_point, own = NearestCentre(point[None], self.metric), np.zeros(len(rows), np.int32)
        return self.metric.as_distance(to_point.costs(rows, own, self.device))


def _shallower(depth: int) -> int:
    return max(_DEPTH, depth // 2) if depth > _DEPTH else depth - 1
