"""Greedy k-means++ (Arthur and Vassilvitskii, 2007) on a sample.

It uses the definition's distances, so that it picks the same rows on every CPU.

A weighted sample that stands for all the rows, and cannot miss a small far group.

A row's chance follows its sensitivity (Feldman and Langberg, 2011): its share of the cost of a
rough clustering, plus an equal share of its rough cluster. A far group that the rough clustering
missed carries most of that cost, and so it is drawn with certainty.

The rough clustering's own sample is uniform. So it can be drawn from the stored rows, in the read
that fits the steps, and the summary then takes one read more.
"""

from dataclasses import dataclass

import numpy as np

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import (
    Array,
    ceil_div,
    derive,
    frozen,
    uniforms,
    weight_by_label,
)
from kmeans_dask.backends.reference.distances import Norm
from kmeans_dask.backends.reference.sparse import dense
from kmeans_dask.engine.points import Points
from kmeans_dask.model.assigners import Metric, NearestCentre
from kmeans_dask.solvers.sampling import Draw, Sample, draw

#: Candidates in a round. A CPU measures sixteen for the price of one.
CANDIDATES = 16
#: Rows × features × rounds: about half a second.
_WORK = 2**29


def greedy_centres(sample: Sample, norm: Norm, k: int, seed: int, backend: Backend) -> Array:
    """With bounded effort. Any first part of a sample is itself a sample."""
    d = sample.rows.shape[1]
    sample = sample.take(slice(max(4 * k, 2 * _WORK // (k * d))))
    per_round = min(CANDIDATES // 2, ceil_div(len(sample.rows) * d * k, _WORK))
    return dense(sample.rows[greedy_rows(sample, norm, k, seed, backend, per_round)])


def greedy_rows(
    sample: Sample, norm: Norm, k: int, seed: int, backend: Backend, per_round: int
) -> Array:
    """The places of k rows. They repeat only if fewer than k rows are distinct.

    A round draws candidates, with chances in proportion to what they cost now, and keeps the
    `per_round` that lower the total most.
    """
    rows, weights = sample.rows, frozen(sample.weights, np.float64)
    draws = uniforms(seed, np.arange(k * CANDIDATES).reshape(k, CANDIDATES))
    chosen = [int(_pick(weights, draws[0, :1])[0])]
    least = backend.costs(rows, rows[chosen], norm)[:, 0].copy()
    while len(chosen) < k and (chances := weights * least).any():
        candidates = _pick(chances, draws[len(chosen)])
        costs = backend.costs(rows, rows[candidates], norm)
        count = min(per_round, k - len(chosen))
        chosen += backend.best_candidates(candidates, costs, least, weights, count)
    return np.array(chosen + chosen[:1] * (k - len(chosen)))


def _pick(chances: Array, draws: Array) -> Array:
    running = np.cumsum(chances / chances.max())
    last = np.searchsorted(running, running[-1])
    return np.minimum(np.searchsorted(running, draws * running[-1], side="right"), last)


#: With 128 rows, a cluster's mean is off by under a tenth of its spread. Fewer than 8,192 rows in
#: all save no time worth having.
_ROWS_PER_CLUSTER, _LEAST_ROWS = 128, 2**13
#: Rows beyond what the clusters call for stay within 64 MB.
_MOST_SPARE_VALUES = 2**23
#: Wide rows get fewer per cluster, to stay within 128 MB, down to the second number.
_MOST_VALUES, _FEWEST_PER_CLUSTER = 2**24, 8
#: A rough clustering only needs to find the far groups, so it has few centres and few rows.
_MOST_ROUGH_CENTRES, _ROUGH_ROWS_PER_CENTRE, _EXTRA_ROUGH_ROWS = 128, 32, 1024
#: Larger samples stay within 16 MB, with three numbers beside each row. On Gaussians and pixels,
#: four times as much spared no more full passes.
_MOST_GROWN_VALUES = 2**21
#: Each has so many times the rows of the one before, and the input at least so many times the last.
#: A sample takes dozens of iterations, so a larger share would cost more passes than it spares.
_GROWTH, _LEAST_LAST_GROWTH = 4, 32
#: Stands in for a rough cost of zero. Any row off the rough centres is then drawn.
_TINY_COST = 2.0**-500


def coreset_rows(k: int, n_features: int) -> int:
    wanted = max(min(_LEAST_ROWS, _MOST_SPARE_VALUES // n_features), _ROWS_PER_CLUSTER * k)
    return max(min(wanted, _MOST_VALUES // n_features), _FEWEST_PER_CLUSTER * k)


def _rough_draw(raw: Points, k: int, seed: int) -> Draw:
    size = _ROUGH_ROWS_PER_CENTRE * min(k, _MOST_ROUGH_CENTRES) + _EXTRA_ROUGH_ROWS
    return Draw.uniform(raw, min(size, coreset_rows(k, raw.n_features)), derive(seed, "uniform"))


def coreset_draws(raw: Points, k: int, seed: int) -> list[Draw]:
    """Return the reductions that building a coreset will run on the raw rows."""
    return [_rough_draw(raw, k, seed)] if raw.n_rows > coreset_rows(k, raw.n_features) else []


def growing_sizes(k: int, n_rows: int, n_features: int) -> list[int]:
    """Of the samples between the summary and all the rows, if any are worth having."""
    size = min(_MOST_GROWN_VALUES // (n_features + 3), n_rows // _LEAST_LAST_GROWTH)
    sizes: list[int] = []
    while size >= 2 * coreset_rows(k, n_features):
        sizes.insert(0, size)
        size //= _GROWTH
    return sizes


def build_coreset(view: Points, metric: Metric, k: int, seed: int) -> Sample:
    """All the rows, if they are few."""
    return summaries(view, metric, k, seed, [coreset_rows(k, view.n_features)])[0]


def summaries(view: Points, metric: Metric, k: int, seed: int, sizes: list[int]) -> list[Sample]:
    """Of rising sizes, each within the next, from one read."""
    size = sizes[0]
    score = _sensitivity(view, metric, k, seed, size) if view.n_rows > size else None
    if score is None:
        return [draw(view, Draw.uniform(view, size, derive(seed, "all")))]
    # The shares of the rough clusters alone add up to about 1.
    nested = Draw(sizes[-1], derive(seed, "sensitive"), score, least_total=1.0, is_nested=True)
    lowest = view.run(nested)
    return [nested.first(size, lowest) for size in sizes]


def _sensitivity(
    view: Points, metric: Metric, k: int, seed: int, size: int
) -> "_Sensitivity | None":
    """None if so many rows are skipped that the summary can hold the rest."""
    stored, n_usable = view.raw.run(_rough_draw(view.raw, k, seed))
    _, rough = stored.images(view.transforms, view.backend)
    if n_usable <= size or not len(rough.rows):
        return None
    return _Sensitivity.of(rough, metric, min(k, _MOST_ROUGH_CENTRES), seed, view.backend)


@dataclass(frozen=True, eq=False)
class _Sensitivity:
    rough: NearestCentre
    cost: float
    shares: Array  #: For a unit of weight in each rough cluster.

    @classmethod
    def of(
        cls, sample: Sample, metric: Metric, k: int, seed: int, backend: Backend
    ) -> "_Sensitivity":
        centres = greedy_centres(sample, metric.norm, k, derive(seed, "rough"), backend)
        rough = NearestCentre(centres, metric)
        labels = rough.labels(sample.rows, backend)
        cost = float((rough.costs(sample.rows, labels, backend) * sample.weights).sum())
        masses = weight_by_label(labels, sample.weights, k)
        shares = 1 / (np.count_nonzero(masses) * np.where(masses > 0, masses, masses.max()))
        return cls(rough, cost or _TINY_COST, shares)

    def __call__(self, rows: Array, backend: Backend) -> Array:
        labels = self.rough.labels(rows, backend)
        return self.rough.costs(rows, labels, backend) / self.cost + self.shares[labels]
