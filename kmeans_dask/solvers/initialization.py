"""The ways to choose initial centres: one `Initializer` for each kind of value of `init`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.reference.arrays import Array, derive
from kmeans_dask.backends.reference.rows import as_matrix, dense
from kmeans_dask.engine.chunks import apply_transforms
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import SettingError
from kmeans_dask.model.assigners import Metric, NearestCentre
from kmeans_dask.model.model import FeatureMap
from kmeans_dask.solvers import assignment, sample_sizes
from kmeans_dask.solvers.breathing import breathing_memory, scan_work, search
from kmeans_dask.solvers.sample_fit import SampleFit, greedy_centres
from kmeans_dask.solvers.sampling import Draw, RowScore, Sample, draw, draw_memory, uniform_sample
from kmeans_dask.solvers.training import Training

#: The iterations in which k-means|| clusters its candidates. With momentum, more gain nothing.
_CANDIDATE_ITERATIONS = 12


@dataclass(frozen=True, eq=False)
class Initializer(ABC):
    """A way to choose k initial centres."""

    k: int
    #: The fraction of a full search's work that may go into finding a good optimum.
    effort: float = 1.0
    #: The user's `init_size`: the number of rows to choose the centres on. None for the default.
    sample_rows: int | None = None

    @abstractmethod
    def centres(self, training: Training, metric: Metric, seed: int) -> Array:
        """Return the initial centres, in the space of the transformed rows."""

    def estimate_memory(self, n_rows: int, workload: Workload) -> MemoryEstimate:
        """Estimate the memory that `centres` takes for an input of `n_rows`."""
        return draw_memory(self.k, workload, is_capped=False)


def feature_map(points: Points) -> FeatureMap:
    """Return the columns of the points' input, and the transforms that its rows go through."""
    return FeatureMap(
        n_features=points.source.n_features,
        feature_names=points.feature_names,
        transforms=points.transforms,
        markers=points.dataset.markers,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class GivenCentres(Initializer):
    """Initial centres that the user gave as an array or a table."""

    rows: Array  #: In the input's units.
    names: tuple[str, ...] | None = None  #: The centres' column names, to match one-hot columns.

    def centres(self, training: Training, metric: Metric, seed: int) -> Array:
        points, rows, features = training.input, self.rows, feature_map(training.input)
        if features.categories and self.names:
            if absent := set(features.input_names) - {*features.categories, *self.names}:
                raise SettingError(f"init lacks the columns {sorted(absent)}. Add them.")
            rows = features.in_columns(rows, self.names)
        if rows.shape[1] != points.encoded.n_features:
            raise SettingError(
                f"init has {rows.shape[1]} columns, but needs {points.encoded.n_features}: "
                f"{list(features.column_names[:50])}."
            )
        return features.features_of(rows, "init")


@dataclass(frozen=True, eq=False, kw_only=True)
class CallableInit(Initializer):
    """Initial centres from the user's function.

    The function gets rows in the input's order and units: all of them, or a uniform sample.
    """

    function: Callable[[Any, np.random.RandomState], Array]

    def _sample_size(self, workload: Workload) -> int:
        return self.sample_rows or sample_sizes.callable_init_rows(self.k, workload.row_bytes)

    def estimate_memory(self, n_rows: int, workload: Workload) -> MemoryEstimate:
        return draw_memory(min(self._sample_size(workload), n_rows), workload, is_capped=True)

    def centres(self, training: Training, metric: Metric, seed: int) -> Array:
        points = training.input
        size = self._sample_size(points.workload._replace(itemsize=8))
        if points.in_memory and not self.sample_rows:
            size = points.n_rows
        sample = uniform_sample(points.raw, size, derive(seed, "lent"))
        rows: Any = sample.rows[np.argsort(sample.indices)]
        rows = as_matrix(apply_transforms(points.encoded.transforms, rows, points.backend))
        centres = self.function(rows, np.random.RandomState(seed % 2**32))
        return GivenCentres(self.k, rows=centres).centres(training, metric, seed)


class RandomRows(Initializer):
    """`init="random"`: k rows, drawn in proportion to their weights."""

    def centres(self, training: Training, metric: Metric, seed: int) -> Array:
        rows = uniform_sample(training.points, self.k, derive(seed, "random")).rows
        return dense(rows[np.arange(self.k) % len(rows)])


class KMeansPlusPlus(Initializer):
    """`init="k-means++"`: greedy k-means++ on a coreset."""

    def _coreset_rows(self, n_rows: int, n_features: int) -> int:
        return min(self.sample_rows or sample_sizes.coreset_rows(self.k, n_features), n_rows)

    def estimate_memory(self, n_rows: int, workload: Workload) -> MemoryEstimate:
        size = self._coreset_rows(n_rows, workload.n_features)
        return draw_memory(size, workload, is_capped=True, is_scored=True)

    def centres(self, training: Training, metric: Metric, seed: int) -> Array:
        points = training.input
        size = self._coreset_rows(points.n_rows, points.n_features)
        sample = training.coreset_of(metric, self.k, seed, size).sample(size)
        return greedy_centres(sample, metric.norm, self.k, derive(seed, "greedy"), points.backend)


class BreathingInit(KMeansPlusPlus):
    """`init="auto"`: a search on ever larger coresets, which leaves few iterations for all rows."""

    def _coreset_rows(self, n_rows: int, n_features: int) -> int:
        usual = sample_sizes.search_rows(self.k, n_rows, n_features, self.effort)
        return min(self.sample_rows or usual, n_rows)

    def estimate_memory(self, n_rows: int, workload: Workload) -> MemoryEstimate:
        size = self._coreset_rows(n_rows, workload.n_features)
        for_search = breathing_memory(self.k, size, workload, self.effort)
        return max(super().estimate_memory(n_rows, workload), for_search)

    def centres(self, training: Training, metric: Metric, seed: int) -> Array:
        points, k = training.points, self.k
        size = self._coreset_rows(points.n_rows, points.n_features)
        training.input.executor.require(self.estimate_memory(points.n_rows, points.workload))
        coreset = training.coreset_of(metric, k, seed, size)
        largest = coreset.sample(size)
        samples = list(map(coreset.sample, sample_sizes.growing_sizes(k, *largest.rows.shape)))
        work, seed = scan_work(points.n_rows, points.n_features, k), derive(seed, "breathe")
        return search(samples, largest, k, metric, points.backend, seed, self.effort, work)


@dataclass(frozen=True, eq=False, kw_only=True)
class KMeansParallel(Initializer):
    """`init="k-means||"`: the scalable form of k-means++, which takes one scan for each round.

    Each round draws rows as candidates, in proportion to their cost at the earlier candidates. Each
    candidate then gets the total weight of the rows nearest to it, and the candidates are clustered
    into k centres.
    """

    rounds: int = defaults.PARALLEL_ROUNDS
    oversampling: float = defaults.OVERSAMPLING  #: The candidates per cluster in each round.

    def estimate_memory(self, n_rows: int, workload: Workload) -> MemoryEstimate:
        n_candidates = math.ceil(self.rounds * self.oversampling * self.k)
        return assignment.centres_memory(min(n_candidates, n_rows), workload)

    def centres(self, training: Training, metric: Metric, seed: int) -> Array:
        points = training.points
        rows = dense(uniform_sample(points, 1, derive(seed, "first")).rows)
        size = math.ceil(self.oversampling * self.k)
        for number in range(self.rounds):
            costs = RowScore(NearestCentre(rows, metric), np.zeros(len(rows)))
            drawn = draw(points, Draw(size, derive(seed, "round", number), costs))
            rows = np.concatenate([rows, dense(drawn.rows)])
        weights = points.run(assignment.SumWeights(NearestCentre(rows, metric))).rounded()
        order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        candidates, backend = Sample.of(rows[order], weights[order]), points.backend
        centres = greedy_centres(candidates, metric.norm, self.k, derive(seed, "greedy"), backend)
        return SampleFit(candidates, centres, metric, backend).iterate(_CANDIDATE_ITERATIONS)


#: The initializer for each string that `init` accepts.
INITIALIZERS: dict[str, type[Initializer]] = {
    "auto": BreathingInit,
    "k-means++": KMeansPlusPlus,
    "k-means||": KMeansParallel,
    "random": RandomRows,
}
