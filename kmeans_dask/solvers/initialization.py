"""Ways to choose the first centres."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.reference.arrays import Array, derive
from kmeans_dask.backends.reference.sparse import as_matrix, dense
from kmeans_dask.backends.reference.sums import ExactSum
from kmeans_dask.engine.chunks import Chunk, apply_transforms
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points, sample_view
from kmeans_dask.engine.reductions import ChunkReduction, Workspace
from kmeans_dask.errors import SettingError
from kmeans_dask.model.assigners import Metric, NearestCentre
from kmeans_dask.model.model import FeatureMap
from kmeans_dask.solvers.assignment import centres_memory
from kmeans_dask.solvers.breathing import breathing_memory, breathing_on, rough_fitter
from kmeans_dask.solvers.coreset import (
    coreset_draws,
    coreset_rows,
    greedy_centres,
    growing_sizes,
    summaries,
)
from kmeans_dask.solvers.lloyd import settle_on_sample
from kmeans_dask.solvers.sampling import Draw, Sample, draw, draw_memory
from kmeans_dask.solvers.tree import Growth

#: The caller's own start gets all the rows if they have so few values: 128 MB.
_MOST_LENT_VALUES = 2**24
#: Seeding and breathing take time with the square of k, and gain less as it grows.
_MOST_BREATHED = 1024


@dataclass(frozen=True, eq=False)
class Initializer(ABC):
    k: int
    #: The share of the usual work that a search for a good optimum may spend.
    effort: float = 1.0
    #: Those on which it is sought, if the caller says.
    sample_rows: int | None = None

    @abstractmethod
    def centres(self, view: Points, metric: Metric, seed: int) -> Array: ...

    def estimate_memory(self, n_rows: int, load: Workload) -> MemoryEstimate:
        return draw_memory(self.k, load, is_capped=False)

    def summary_size(self, n_features: int) -> int:
        return self.sample_rows or coreset_rows(self.k, n_features)

    def raw_reductions(self, raw: Points, seed: int) -> list[Draw]:
        """Return the reductions that `centres` will run on the raw rows."""
        return []


@dataclass(frozen=True, eq=False, kw_only=True)
class Given(Initializer):
    rows: Array  #: In the input's units.
    names: tuple[str, ...] | None = None  #: Of their columns. Categories are matched by them.

    def centres(self, view: Points, metric: Metric, seed: int) -> Array:
        source, rows = view.source, self.rows
        features = FeatureMap(
            n_features=source.n_features,
            feature_names=source.feature_names,
            transforms=view.transforms,
        )
        if features.categories and self.names:
            if absent := set(features.input_names) - {*features.categories, *self.names}:
                raise SettingError(f"init lacks the columns {sorted(absent)}. Add them.")
            rows = features.in_columns(rows, self.names)
        if rows.shape[1] != view.encoded.n_features:
            raise SettingError(
                f"init has {rows.shape[1]} columns, but needs {view.encoded.n_features}: "
                f"{list(features.column_names[:50])}."
            )
        return features.features_of(rows, "init")


@dataclass(frozen=True, eq=False, kw_only=True)
class Called(Initializer):
    """The caller's function gets rows in their order and units: all, or a uniform sample."""

    function: Callable[[Any, np.random.RandomState], Array]

    def _size(self, load: Workload) -> int:
        return self.sample_rows or max(_MOST_LENT_VALUES * 8 // load.row_bytes, 8 * self.k)

    def estimate_memory(self, n_rows: int, load: Workload) -> MemoryEstimate:
        return draw_memory(min(self._size(load), n_rows), load, is_capped=True)

    def centres(self, view: Points, metric: Metric, seed: int) -> Array:
        takes_all = view.source.in_memory and not self.sample_rows
        size = view.n_rows if takes_all else self._size(view.load._replace(itemsize=8))
        sample = draw(view.raw, Draw.uniform(view.raw, size, derive(seed, "lent")))
        rows: Any = sample.rows[np.argsort(sample.indices)]
        rows = apply_transforms(view.encoded.transforms, rows, view.backend)
        rows = as_matrix(rows)
        found = self.function(rows, np.random.RandomState(seed % 2**32))
        return Given(self.k, rows=found).centres(view, metric, seed)


class RandomRows(Initializer):
    def centres(self, view: Points, metric: Metric, seed: int) -> Array:
        rows = draw(view, Draw.uniform(view, self.k, derive(seed, "random"))).rows
        return dense(rows[np.arange(self.k) % len(rows)])


class PlusPlus(Initializer):
    def estimate_memory(self, n_rows: int, load: Workload) -> MemoryEstimate:
        size = min(self.summary_size(load.n_features), n_rows)
        return draw_memory(size, load, is_capped=True, is_scored=True)

    def raw_reductions(self, raw: Points, seed: int) -> list[Draw]:
        return coreset_draws(raw, self.k, seed)

    def centres(self, view: Points, metric: Metric, seed: int) -> Array:
        [summary] = summaries(view, metric, self.k, seed, [self.summary_size(view.n_features)])
        return greedy_centres(summary, metric.norm, self.k, derive(seed, "greedy"), view.backend)


class Breathed(PlusPlus):
    """A good optimum of the summary, which then settles on larger and larger samples.

    Many clusters start as the leaves of a tree instead.
    """

    def estimate_memory(self, n_rows: int, load: Workload) -> MemoryEstimate:
        if self._grows_a_tree(load):
            return Growth(self.k).estimate_memory(n_rows, load)
        return self.breathing_memory(n_rows, load)

    def _grows_a_tree(self, load: Workload) -> bool:
        return self.k > _MOST_BREATHED and not (self.sample_rows or load.sparse_row_bytes)

    def breathing_memory(self, n_rows: int, load: Workload) -> MemoryEstimate:
        size = min(self.summary_size(load.n_features), n_rows)
        largest = max(growing_sizes(self.k, n_rows, load.n_features), default=0)
        grown = draw_memory(largest, load, is_capped=True, is_scored=True)
        grown = grown._replace(remedy="set init: k-means++")
        return max(
            super().estimate_memory(n_rows, load), breathing_memory(self.k, size, load), grown
        )

    def centres(self, view: Points, metric: Metric, seed: int) -> Array:
        if self._grows_a_tree(view.load) and metric.norm == "squared":
            return Growth(self.k).leaves(view, metric, seed)
        view.executor.require(self.breathing_memory(view.n_rows, view.load))
        sizes = [self.summary_size(view.n_features)]
        sizes += [] if self.sample_rows else growing_sizes(self.k, view.n_rows, view.n_features)
        summary, *larger = summaries(view, metric, self.k, seed, sizes)
        backend, cache_bytes = view.backend, view.executor.memory.cache
        centres = greedy_centres(summary, metric.norm, self.k, derive(seed, "greedy"), backend)
        with breathing_on(summary, metric, self.k, backend, cache_bytes) as breathing:
            centres = breathing.improve(centres, derive(seed, "breathe"), self.effort)
            centres = breathing.fitter.polish(centres)
        for sample in larger:
            with sample_view(sample.rows, sample.weights, self.k, backend, cache_bytes) as grown:
                centres = settle_on_sample(grown, metric, centres, self.effort)
        return centres


@dataclass(frozen=True, eq=False, kw_only=True)
class Parallel(Initializer):
    """k-means||: draw candidates by their cost, weigh them by their rows, and cluster them."""

    rounds: int = defaults.PARALLEL_ROUNDS
    oversampling: float = defaults.OVERSAMPLING  #: Candidates in a round, for each cluster.

    def estimate_memory(self, n_rows: int, load: Workload) -> MemoryEstimate:
        return centres_memory(
            min(math.ceil(self.rounds * self.oversampling * self.k), n_rows), load
        )

    def centres(self, view: Points, metric: Metric, seed: int) -> Array:
        rows = dense(draw(view, Draw.uniform(view, 1, derive(seed, "first"))).rows)
        for turn in range(self.rounds):
            costs = NearestCentre(rows, metric).least_costs
            size = math.ceil(self.oversampling * self.k)
            drawn = draw(view, Draw(size, derive(seed, "round", turn), costs))
            rows = np.concatenate([rows, dense(drawn.rows)])
        masses = view.run(_WeighClusters(NearestCentre(rows, metric)))
        order = np.argsort(-masses, kind="stable")[: np.count_nonzero(masses)]
        candidates, backend = Sample.of(rows[order], masses[order]), view.backend
        centres = greedy_centres(candidates, metric.norm, self.k, derive(seed, "greedy"), backend)
        with rough_fitter(candidates, metric, self.k, backend) as fitter:
            return fitter.descend(centres).centres


@dataclass(frozen=True, eq=False)
class _WeighClusters(ChunkReduction[ExactSum, Array]):
    assigner: NearestCentre

    def compute(self, chunk: Chunk, workspace: Workspace) -> ExactSum:
        labels = self.assigner.labels(chunk.rows, workspace.backend)
        weights = chunk.weighted(np.ones(len(labels)))
        return workspace.backend.totals_by_label(weights, labels, self.assigner.n_clusters)

    def merge(self, a: ExactSum, b: ExactSum) -> ExactSum:
        return a + b

    def finish(self, partial: ExactSum) -> Array:
        return partial.rounded()

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return centres_memory(self.assigner.n_clusters, load)


#: By the values of `init`.
INITIALIZERS: dict[str, type[Initializer]] = {
    "auto": Breathed,
    "k-means++": PlusPlus,
    "k-means||": Parallel,
    "random": RandomRows,
}
