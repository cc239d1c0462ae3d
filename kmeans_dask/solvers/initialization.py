"""The ways to choose initial centres: one `Initializer` for each kind of value of `init`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, derive
from kmeans_dask.backends.reference.rows import as_matrix, dense
from kmeans_dask.backends.reference.sums import ExactSum
from kmeans_dask.engine.chunks import Chunk, apply_transforms
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import ChunkReduction, Workspace
from kmeans_dask.errors import SettingError
from kmeans_dask.model.assigners import Metric, NearestCentre
from kmeans_dask.model.model import FeatureMap
from kmeans_dask.solvers.assignment import centres_memory
from kmeans_dask.solvers.breathing import breathing_memory, scan_work, search
from kmeans_dask.solvers.coreset import coreset_draws
from kmeans_dask.solvers.sample_fit import SampleFit
from kmeans_dask.solvers.sample_sizes import (
    callable_init_rows,
    coreset_rows,
    growing_sizes,
    search_rows,
)
from kmeans_dask.solvers.sampling import Draw, RowScore, Sample, draw, draw_memory
from kmeans_dask.solvers.seeding import greedy_centres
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

    def raw_reductions(self, raw: Points, seed: int) -> list[Draw]:
        """Return the reductions that `centres` will run on the raw rows.

        A caller can add them to an earlier scan, so that they need no scan of their own.
        """
        return []


@dataclass(frozen=True, eq=False, kw_only=True)
class GivenCentres(Initializer):
    """Initial centres that the user gave as an array or a table."""

    rows: Array  #: In the input's units.
    names: tuple[str, ...] | None = None  #: The centres' column names, to match one-hot columns.

    def centres(self, training: Training, metric: Metric, seed: int) -> Array:
        points, rows = training.input, self.rows
        source = points.source
        features = FeatureMap(
            n_features=source.n_features,
            feature_names=source.feature_names,
            transforms=points.transforms,
        )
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
        return self.sample_rows or callable_init_rows(self.k, workload.row_bytes)

    def estimate_memory(self, n_rows: int, workload: Workload) -> MemoryEstimate:
        return draw_memory(min(self._sample_size(workload), n_rows), workload, is_capped=True)

    def centres(self, training: Training, metric: Metric, seed: int) -> Array:
        points = training.input
        takes_all = points.source.in_memory and not self.sample_rows
        size = (
            points.n_rows if takes_all else self._sample_size(points.workload._replace(itemsize=8))
        )
        sample = draw(points.raw, Draw.uniform(points.raw, size, derive(seed, "lent")))
        rows: Any = sample.rows[np.argsort(sample.indices)]
        rows = as_matrix(apply_transforms(points.encoded.transforms, rows, points.backend))
        centres = self.function(rows, np.random.RandomState(seed % 2**32))
        return GivenCentres(self.k, rows=centres).centres(training, metric, seed)


class RandomRows(Initializer):
    """`init="random"`: k rows, drawn in proportion to their weights."""

    def centres(self, training: Training, metric: Metric, seed: int) -> Array:
        points = training.points
        rows = draw(points, Draw.uniform(points, self.k, derive(seed, "random"))).rows
        return dense(rows[np.arange(self.k) % len(rows)])


class KMeansPlusPlus(Initializer):
    """`init="k-means++"`: greedy k-means++ on a coreset."""

    def _coreset_rows(self, n_rows: int, n_features: int) -> int:
        return min(self.sample_rows or coreset_rows(self.k, n_features), n_rows)

    def estimate_memory(self, n_rows: int, workload: Workload) -> MemoryEstimate:
        size = self._coreset_rows(n_rows, workload.n_features)
        return draw_memory(size, workload, is_capped=True, is_scored=True)

    def raw_reductions(self, raw: Points, seed: int) -> list[Draw]:
        return coreset_draws(raw, self.k, seed)

    def centres(self, training: Training, metric: Metric, seed: int) -> Array:
        points = training.input
        size = self._coreset_rows(points.n_rows, points.n_features)
        sample = training.coreset_of(metric, self.k, seed, size).sample(size)
        return greedy_centres(sample, metric.norm, self.k, derive(seed, "greedy"), points.backend)


class BreathingInit(KMeansPlusPlus):
    """`init="auto"`: a search on ever larger coresets, which leaves few iterations for all rows."""

    def _coreset_rows(self, n_rows: int, n_features: int) -> int:
        return min(self.sample_rows or search_rows(self.k, n_rows, n_features, self.effort), n_rows)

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
        samples = list(map(coreset.sample, growing_sizes(k, *largest.rows.shape)))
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
        return centres_memory(min(n_candidates, n_rows), workload)

    def centres(self, training: Training, metric: Metric, seed: int) -> Array:
        points = training.points
        rows = dense(draw(points, Draw.uniform(points, 1, derive(seed, "first"))).rows)
        size = math.ceil(self.oversampling * self.k)
        for number in range(self.rounds):
            costs = _LeastCosts(NearestCentre(rows, metric))
            drawn = draw(points, Draw(size, derive(seed, "round", number), costs))
            rows = np.concatenate([rows, dense(drawn.rows)])
        weights = points.run(_SumWeights(NearestCentre(rows, metric))).rounded()
        order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        candidates, backend = Sample.of(rows[order], weights[order]), points.backend
        centres = greedy_centres(candidates, metric.norm, self.k, derive(seed, "greedy"), backend)
        fit = SampleFit(candidates, centres, metric, backend)
        fit.iterate(_CANDIDATE_ITERATIONS)
        return fit.centres


@dataclass(frozen=True, eq=False)
class _LeastCosts(RowScore):
    """Each row's cost at its nearest centre."""

    assigner: NearestCentre

    def of_rows(self, rows: Array, backend: Backend) -> Array:
        return self.assigner.least_costs(rows, backend)


@dataclass(frozen=True, eq=False)
class _SumWeights(ChunkReduction[ExactSum, ExactSum]):
    """A reduction that adds up the weights of each cluster's rows."""

    assigner: NearestCentre

    def compute(self, chunk: Chunk, workspace: Workspace) -> ExactSum:
        labels = self.assigner.labels(chunk.rows, workspace.backend)
        weights = chunk.weighted(np.ones(len(labels)))
        return workspace.backend.totals_by_label(weights, labels, self.assigner.n_clusters)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return centres_memory(self.assigner.n_clusters, workload)


#: The initializer for each string that `init` accepts.
INITIALIZERS: dict[str, type[Initializer]] = {
    "auto": BreathingInit,
    "k-means++": KMeansPlusPlus,
    "k-means||": KMeansParallel,
    "random": RandomRows,
}
