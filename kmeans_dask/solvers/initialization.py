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
from kmeans_dask.backends.reference.sums import ExactSum
from kmeans_dask.engine.chunks import Chunk, apply_transforms
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points, open_sample
from kmeans_dask.engine.reductions import ChunkReduction, Workspace
from kmeans_dask.errors import SettingError
from kmeans_dask.model.assigners import Metric, NearestCentre
from kmeans_dask.model.model import FeatureMap
from kmeans_dask.solvers.assignment import centres_memory
from kmeans_dask.solvers.breathing import breathing_memory, sample_fitter
from kmeans_dask.solvers.coreset import coreset_draws, greedy_centres, nested_coresets
from kmeans_dask.solvers.lloyd import converge, lloyd_solver, tolerance
from kmeans_dask.solvers.sample_sizes import callable_init_rows, coreset_rows, growing_sizes
from kmeans_dask.solvers.sampling import Draw, Sample, draw, draw_memory
from kmeans_dask.solvers.tree import TreeBuilder

#: Past this many clusters, `init="auto"` builds a tree. K-means++ and breathing take time in
#: proportion to k², and gain less as k grows.
_MOST_BREATHING_CLUSTERS = 1024
#: The `tol` and `max_iter` of a fit on a larger sample. It converges well within the default `tol`,
#: unless its centres keep drifting. The user's `tol` is not used, so a resumed fit may change it.
_SAMPLE_TOL, _SAMPLE_MAX_ITER = defaults.TOL / 10, 100


@dataclass(frozen=True, eq=False)
class Initializer(ABC):
    """A way to choose k initial centres."""

    k: int
    #: The fraction of the usual work that a search for a good optimum may spend.
    effort: float = 1.0
    #: The user's `init_size`: the number of rows to choose the centres on. None for the default.
    sample_rows: int | None = None

    @abstractmethod
    def centres(self, points: Points, metric: Metric, seed: int) -> Array:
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

    def centres(self, points: Points, metric: Metric, seed: int) -> Array:
        source, rows = points.source, self.rows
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

    def centres(self, points: Points, metric: Metric, seed: int) -> Array:
        takes_all = points.source.in_memory and not self.sample_rows
        size = (
            points.n_rows if takes_all else self._sample_size(points.workload._replace(itemsize=8))
        )
        sample = draw(points.raw, Draw.uniform(points.raw, size, derive(seed, "lent")))
        rows: Any = sample.rows[np.argsort(sample.indices)]
        rows = as_matrix(apply_transforms(points.encoded.transforms, rows, points.backend))
        centres = self.function(rows, np.random.RandomState(seed % 2**32))
        return GivenCentres(self.k, rows=centres).centres(points, metric, seed)


class RandomRows(Initializer):
    """`init="random"`: k rows, drawn in proportion to their weights."""

    def centres(self, points: Points, metric: Metric, seed: int) -> Array:
        rows = draw(points, Draw.uniform(points, self.k, derive(seed, "random"))).rows
        return dense(rows[np.arange(self.k) % len(rows)])


class KMeansPlusPlus(Initializer):
    """`init="k-means++"`: greedy k-means++ on a coreset."""

    def _coreset_rows(self, n_features: int) -> int:
        return self.sample_rows or coreset_rows(self.k, n_features)

    def estimate_memory(self, n_rows: int, workload: Workload) -> MemoryEstimate:
        size = min(self._coreset_rows(workload.n_features), n_rows)
        return draw_memory(size, workload, is_capped=True, is_scored=True)

    def raw_reductions(self, raw: Points, seed: int) -> list[Draw]:
        return coreset_draws(raw, self.k, seed)

    def centres(self, points: Points, metric: Metric, seed: int) -> Array:
        size = self._coreset_rows(points.n_features)
        [coreset] = nested_coresets(points, metric, self.k, seed, [size])
        return greedy_centres(coreset, metric.norm, self.k, derive(seed, "greedy"), points.backend)


class BreathingInit(KMeansPlusPlus):
    """`init="auto"`: k-means++ and breathing on a coreset, then fits on ever larger samples.

    That leaves few iterations for all the rows. For a large k, a tree's leaves are used instead.
    """

    def _builds_tree(self, workload: Workload) -> bool:
        # A tree needs rows that all take the same number of bytes.
        return (
            self.k > _MOST_BREATHING_CLUSTERS
            and not self.sample_rows
            and workload.row_sizes is None
        )

    def estimate_memory(self, n_rows: int, workload: Workload) -> MemoryEstimate:
        if self._builds_tree(workload):
            return TreeBuilder(self.k).estimate_memory(n_rows, workload)
        return self.breathing_memory(n_rows, workload)

    def breathing_memory(self, n_rows: int, workload: Workload) -> MemoryEstimate:
        """Estimate the memory of the coreset, of breathing on it, and of the larger samples."""
        size = min(self._coreset_rows(workload.n_features), n_rows)
        most_rows = max(growing_sizes(self.k, n_rows, workload.n_features), default=0)
        largest_sample = draw_memory(most_rows, workload, is_capped=True, is_scored=True)
        return max(
            super().estimate_memory(n_rows, workload),
            breathing_memory(self.k, size, workload),
            largest_sample._replace(remedy="set init: k-means++"),
        )

    def centres(self, points: Points, metric: Metric, seed: int) -> Array:
        k, d = self.k, points.n_features
        if self._builds_tree(points.workload) and metric.norm == "squared":
            return TreeBuilder(k).fitted_leaves(points, metric, seed)
        points.executor.require(self.breathing_memory(points.n_rows, points.workload))
        larger_sizes = [] if self.sample_rows else growing_sizes(k, points.n_rows, d)
        sizes = [self._coreset_rows(d), *larger_sizes]
        coreset, *larger = nested_coresets(points, metric, k, seed, sizes)
        backend, cache_bytes = points.backend, points.executor.memory.cache
        centres = greedy_centres(coreset, metric.norm, k, derive(seed, "greedy"), backend)
        with sample_fitter(coreset, metric, k, backend, cache_bytes) as fitter:
            centres = fitter.polish(fitter.improve(centres, derive(seed, "breathe"), self.effort))
        max_iter = math.ceil(self.effort * _SAMPLE_MAX_ITER)
        for sample in larger:
            with open_sample(sample.rows, sample.weights, k, backend, cache_bytes) as sampled:
                solver, least_shift = lloyd_solver(sampled, metric), tolerance(sampled, _SAMPLE_TOL)
                centres = converge(solver.step, centres, max_iter, least_shift).centres
        return centres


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

    def centres(self, points: Points, metric: Metric, seed: int) -> Array:
        rows = dense(draw(points, Draw.uniform(points, 1, derive(seed, "first"))).rows)
        size = math.ceil(self.oversampling * self.k)
        for number in range(self.rounds):
            costs = NearestCentre(rows, metric).least_costs
            drawn = draw(points, Draw(size, derive(seed, "round", number), costs))
            rows = np.concatenate([rows, dense(drawn.rows)])
        weights = points.run(_SumWeights(NearestCentre(rows, metric))).rounded()
        order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        candidates, backend = Sample.of(rows[order], weights[order]), points.backend
        centres = greedy_centres(candidates, metric.norm, self.k, derive(seed, "greedy"), backend)
        with sample_fitter(candidates, metric, self.k, backend) as fitter:
            return fitter.quick_fit(centres).centres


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
