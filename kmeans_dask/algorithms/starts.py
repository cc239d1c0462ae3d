"""Ways to choose the first centres."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from kmeans_dask.algorithms.breathing import breathing_need, breathing_on
from kmeans_dask.algorithms.greedy import greedy_centres
from kmeans_dask.algorithms.lloyd import settle_on_sample
from kmeans_dask.algorithms.needs import centres_need
from kmeans_dask.algorithms.rough_fits import rough_fitter
from kmeans_dask.algorithms.sampling import Draw, Sample, draw, draw_need
from kmeans_dask.algorithms.summary import (
    expect_summary,
    growing_sizes,
    summaries,
    summarise,
    summary_need,
    summary_rows,
)
from kmeans_dask.algorithms.trees import Growth
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.draws import derive
from kmeans_dask.exact.sums import ExactSum
from kmeans_dask.model.assigners import NearestCentre
from kmeans_dask.model.metrics import Metric
from kmeans_dask.model.model import FeatureMap
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import ChunkPass, Workspace
from kmeans_dask.runtime.view import View, sample_view

#: Bahmani and others (2012) found five rounds of 2k candidates enough.
_ROUNDS, _CANDIDATES_PER_CLUSTER = 5, 2
#: Seeding and breathing take time with the square of k, and gain less as it grows.
_MOST_BREATHED = 1024


@dataclass(frozen=True, eq=False)
class Start(ABC):
    k: int
    #: The share of the usual work that a search for a good optimum may spend.
    effort: float = 1.0

    @abstractmethod
    def centres(self, view: View, metric: Metric, seed: int) -> Array: ...

    def need(self, n_rows: int, load: Load) -> Need:
        return draw_need(self.k, load, is_capped=False)

    def expect(self, raw: View, seed: int) -> None:  # noqa: B027  Most have nothing to say.
        """Name the passes that could join the read that fits the steps."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Given(Start):
    rows: Array  #: In the input's units.

    def centres(self, view: View, metric: Metric, seed: int) -> Array:
        features = FeatureMap(n_features=self.rows.shape[1], steps=view.steps)
        return features.features_of(self.rows, "init")


class RandomRows(Start):
    def centres(self, view: View, metric: Metric, seed: int) -> Array:
        rows = draw(view, Draw.uniform(view, self.k, derive(seed, "random"))).rows
        return rows[np.arange(self.k) % len(rows)].astype(np.float64)


class PlusPlus(Start):
    def need(self, n_rows: int, load: Load) -> Need:
        return summary_need(self.k, n_rows, load)

    def expect(self, raw: View, seed: int) -> None:
        expect_summary(raw, self.k, seed)

    def centres(self, view: View, metric: Metric, seed: int) -> Array:
        summary = summarise(view, metric, self.k, seed)
        return greedy_centres(summary, metric.norm, self.k, derive(seed, "greedy"), view.device)


class Breathed(PlusPlus):
    """A good optimum of the summary, which then settles on larger and larger samples.

    Many clusters start as the leaves of a tree instead.
    """

    def need(self, n_rows: int, load: Load) -> Need:
        if self.k > _MOST_BREATHED:
            return Growth(self.k).need(n_rows, load)
        return self.breathing_need(n_rows, load)

    def breathing_need(self, n_rows: int, load: Load) -> Need:
        size = min(summary_rows(self.k, load.n_features), n_rows)
        largest = max(growing_sizes(self.k, n_rows, load.n_features), default=0)
        grown = draw_need(largest, load, is_capped=True)._replace(remedy="set init: k-means++")
        return max(super().need(n_rows, load), breathing_need(self.k, size, load), grown)

    def centres(self, view: View, metric: Metric, seed: int) -> Array:
        if self.k > _MOST_BREATHED and metric.norm == "squared":
            return Growth(self.k).leaves(view, metric, seed)
        view.executor.require(self.breathing_need(view.n_rows, view.load))
        sizes = [summary_rows(self.k, view.n_features)]
        sizes += growing_sizes(self.k, view.n_rows, view.n_features)
        summary, *larger = summaries(view, metric, self.k, seed, sizes)
        device, cache_bytes = view.device, view.executor.memory.cache
        centres = greedy_centres(summary, metric.norm, self.k, derive(seed, "greedy"), device)
        with breathing_on(summary, metric, self.k, device, cache_bytes) as breathing:
            centres = breathing.improve(centres, derive(seed, "breathe"), self.effort)
            centres = breathing.fitter.polish(centres)
        for sample in larger:
            with sample_view(sample.rows, sample.weights, self.k, device, cache_bytes) as grown:
                centres = settle_on_sample(grown, metric, centres, self.effort)
        return centres


class Parallel(Start):
    """k-means||: draw candidates by their cost, weigh them by their rows, and cluster them."""

    def need(self, n_rows: int, load: Load) -> Need:
        return centres_need(min(_ROUNDS * _CANDIDATES_PER_CLUSTER * self.k, n_rows), load)

    def centres(self, view: View, metric: Metric, seed: int) -> Array:
        rows = draw(view, Draw.uniform(view, 1, derive(seed, "first"))).rows
        for turn in range(_ROUNDS):
            costs = NearestCentre(rows, metric).least_costs
            size = _CANDIDATES_PER_CLUSTER * self.k
            drawn = draw(view, Draw(size, derive(seed, "round", turn), costs))
            rows = np.concatenate([rows, drawn.rows])
        masses = view.run(_WeighClusters(NearestCentre(rows, metric)))
        order = np.argsort(-masses, kind="stable")[: np.count_nonzero(masses)]
        candidates, device = Sample.of(rows[order], masses[order]), view.device
        centres = greedy_centres(candidates, metric.norm, self.k, derive(seed, "greedy"), device)
        with rough_fitter(candidates, metric, self.k, device) as fitter:
            return fitter.descend(centres).centres


@dataclass(frozen=True, eq=False)
class _WeighClusters(ChunkPass[ExactSum, Array]):
    assigner: NearestCentre

    def compute(self, chunk: Chunk, workspace: Workspace) -> ExactSum:
        labels = self.assigner.labels(chunk.rows, workspace.device)
        weights = chunk.weighted(np.ones(len(labels)))
        return workspace.device.totals_by_label(weights, labels, self.assigner.n_clusters)

    def merge(self, a: ExactSum, b: ExactSum) -> ExactSum:
        return a + b

    def finish(self, partial: ExactSum) -> Array:
        return partial.rounded()

    def need(self, load: Load) -> Need:
        return centres_need(self.assigner.n_clusters, load)


#: By the values of `init`.
STARTS: dict[str, type[Start]] = {
    "auto": Breathed,
    "k-means++": PlusPlus,
    "k-means||": Parallel,
    "random": RandomRows,
}
