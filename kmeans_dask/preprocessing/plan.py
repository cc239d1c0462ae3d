"""Fitting a kernel's step: its landmarks, and then the adaptive or a classical map.

Which steps a fit has, and in what order: preparation, and then the metric's or the kernel's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.reference.arrays import UNWEIGHTED, Array
from kmeans_dask.engine.chunks import Transform, Transforms, apply_transforms
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import SettingError
from kmeans_dask.io.source import Source
from kmeans_dask.model.assigners import COSINE, EUCLIDEAN, MANHATTAN, Metric
from kmeans_dask.model.model import FeatureMap
from kmeans_dask.model.transforms import Components, Kernel, KernelMap, Linear, UnitLength
from kmeans_dask.preprocessing.adaptive import LandmarkGraph
from kmeans_dask.preprocessing.columns import prepared
from kmeans_dask.preprocessing.decomposition import covariance_memory, fit_whitening
from kmeans_dask.preprocessing.nystroem import (
    distinct,
    fit_map,
    landmark_draw,
    landmarks_memory,
    spread_over,
    typical_gamma,
)
from kmeans_dask.preprocessing.prepare import Places, Prepare, too_many_components
from kmeans_dask.solvers.sampling import Draw, Sample, draw

#: Fewer landmarks than this cannot outline a cluster.
_LANDMARKS_PER_CLUSTER = 4
#: Rows of the sample among which representatives are sought: a few for each landmark.
_CANDIDATES = 8192
#: A column swamps the rest if its standard deviation is this many times theirs together.
_SWAMPING = 10


class FittedKernel(NamedTuple):
    transform: Transform
    candidates: Array  #: Rows of the input, to represent the clusters.
    eigengap: float | None = None


@dataclass(frozen=True, eq=False)
class KernelSettings:
    """As the estimators take them, but checked. None stands for "auto"."""

    kernel: str
    n_components: int | None
    gamma: float | None
    degree: int
    coef0: float
    landmarks: str | Array | None
    n_clusters: int = 1

    @property
    def is_adaptive(self) -> bool:
        return self.kernel == "adaptive"

    @property
    def _most_landmarks(self) -> int:
        if isinstance(self.landmarks, np.ndarray):
            return len(self.landmarks)
        usual = max(defaults.ADAPTIVE_LANDMARKS, _LANDMARKS_PER_CLUSTER * self.n_clusters)
        return self.n_components or (usual if self.is_adaptive else defaults.CLASSICAL_LANDMARKS)

    def most_features(self, n_rows: int, n_features: int) -> int:
        if self.is_adaptive:  # Plain k-means may win, whose features are the rows themselves.
            return max(self.n_clusters, n_features)
        return min(self._most_landmarks, n_rows)

    def estimate_memory(self, n_rows: int, load: Workload) -> MemoryEstimate:
        return landmarks_memory(min(self._most_landmarks, n_rows), n_rows, load)

    def sample_draw(self, raw: Points, seed: int) -> Draw:
        """It first refuses a number of landmarks that cannot fit in memory."""
        raw.executor.require(self.estimate_memory(raw.n_rows, raw.load))
        return landmark_draw(raw, min(self._most_landmarks, raw.n_rows), seed)

    def fit(self, view: Points, seed: int) -> FittedKernel:
        """For clustering."""
        if not self.is_adaptive:
            transform, sample = self.classical_map(view, seed)
            candidates = sample.rows[:_CANDIDATES].copy()
            _warn_of_swamping(view, apply_transforms(view.transforms, candidates, view.backend))
            return FittedKernel(transform, candidates)
        graph, sample = self.graph(view, seed)
        k = self.n_clusters
        candidates = sample.rows[: max(_CANDIDATES, 2 * self._most_landmarks)].copy()
        embedding = graph.embedding(k, seed)
        if isinstance(embedding, Linear):
            view.listener.notice("The kernel found no better clusters than plain k-means does.")
        if graph.n_pieces > k:
            view.listener.warning(
                f"The data falls into {graph.n_pieces} separate pieces, more than n_clusters="
                f"{k}, so some are joined arbitrarily. Ask for more clusters."
            )
        return FittedKernel(embedding, candidates, float(graph.eigengaps(k)[-1]))

    def classical_map(self, view: Points, seed: int) -> tuple[KernelMap, Sample]:
        landmarks, sample = self._place_landmarks(view, seed)
        gamma = self.gamma or typical_gamma(self.kernel, landmarks, view.backend)
        kernel = Kernel(self.kernel, gamma, self.degree, self.coef0, landmarks)
        return fit_map(kernel, view.backend), sample

    def graph(self, view: Points, seed: int) -> tuple[LandmarkGraph, Sample]:
        landmarks, sample = self._place_landmarks(view, seed)
        _, mapped = sample.images(view.transforms, view.backend)
        _warn_of_swamping(view, mapped.rows)
        return LandmarkGraph(mapped, landmarks, view.backend), sample

    def _place_landmarks(self, view: Points, seed: int) -> tuple[Array, Sample]:
        """Landmarks in the units of `view`, and the sample that they came from, in the input's."""
        sample = draw(view.raw, self.sample_draw(view.raw, seed))
        if isinstance(self.landmarks, np.ndarray):
            return apply_transforms(view.transforms, self.landmarks, view.backend), sample
        count = self._most_landmarks
        _, pool = distinct(sample, count).images(view.transforms, view.backend)
        if self.is_adaptive and self.n_components is None:
            # A landmark that has only itself to go by says nothing about its neighbours.
            count = min(count, max(_LANDMARKS_PER_CLUSTER * self.n_clusters, len(pool.rows) // 2))
        usual_method = "kmeans" if self.is_adaptive else "uniform"
        if (self.landmarks or usual_method) == "uniform":
            return pool.rows[:count].astype(np.float64), sample
        return spread_over(pool, count, seed, view.backend), sample


def _warn_of_swamping(view: Points, rows: Array) -> None:
    variances = view.backend.describe(rows, UNWEIGHTED)[0].variance
    if any(isinstance(transform, Components) for transform in view.transforms):
        return  # They are meant to differ, and have no names.
    widest, names = int(variances.argmax()), view.source.feature_names
    if names:
        mapping = FeatureMap(n_features=len(names), feature_names=names, transforms=view.transforms)
        names = mapping.column_names
    others = np.delete(variances, widest).sum()
    if variances[widest] > _SWAMPING**2 * others > 0:
        view.listener.warning(
            f"Column {names[widest] if names else widest!r} varies "
            f"{np.sqrt(variances[widest] / others):,.0f} times as much as the others together, and "
            "decides nearly alone. Consider `scale: standard`."
        )


#: For planning memory before the categories are counted. Each pass later asks for its true need.
_USUAL_CATEGORIES = 10


class Distance(NamedTuple):
    """A metric, perhaps after steps."""

    metric: Metric
    fixed_transforms: Transforms = ()
    fit_step: Callable[[Points], Transform] | None = None
    estimate: Callable[[Workload], MemoryEstimate] | None = None  #: Of `fit_step`.


#: By the values of `metric`.
DISTANCES = {
    "euclidean": Distance(EUCLIDEAN),
    "cosine": Distance(COSINE, fixed_transforms=(UnitLength(),)),
    "manhattan": Distance(MANHATTAN),
    "mahalanobis": Distance(EUCLIDEAN, fit_step=fit_whitening, estimate=covariance_memory),
}


@dataclass(frozen=True)
class FeaturePlan:
    scale: str
    distance: Distance = DISTANCES["euclidean"]
    kernel: KernelSettings | None = None
    prepare: Prepare = field(default_factory=Prepare)

    @property
    def depends_on_data(self) -> bool:
        is_prepared = self.scale != "none" or self.prepare != Prepare()
        return bool(is_prepared or self.distance.fit_step or self.kernel)

    @property
    def keeps_means(self) -> bool:
        """Whether all its steps will. See `Transform.keeps_means`."""
        return not (
            self.prepare.log or self.prepare.pca or self.kernel or self.distance.fixed_transforms
        )

    def check(self, source: Source) -> None:
        """Raise what can be known of an input before it is read."""
        if self.prepare != Prepare() or self.scale == "robust":
            source.refuse_sparse("Robust scaling" if self.scale == "robust" else "Prepare")
        one_hot = Places.of(self.prepare, source).one_hot
        if one_hot and self.kernel and isinstance(self.kernel.landmarks, np.ndarray):
            raise SettingError("Landmarks cannot be given with one_hot. Name a method for them.")
        if not one_hot and (self.prepare.pca or 0) > source.n_features:
            raise too_many_components(self.prepare, source.n_features)

    def likely_width(self, n_rows: int, n_features: int) -> int:
        encoded = n_features + _USUAL_CATEGORIES * len(self.prepare.one_hot or ())
        width = self.prepare.pca or encoded
        return self.kernel.most_features(n_rows, width) if self.kernel else width

    def memory_estimates(self, n_rows: int, load: Workload) -> list[MemoryEstimate]:
        """Of the stages of `fit`."""
        estimates = [self.distance.estimate(load)] if self.distance.estimate else []
        estimates += [covariance_memory(load)] if self.prepare.pca else []
        return estimates + ([self.kernel.estimate_memory(n_rows, load)] if self.kernel else [])

    def raw_reductions(self, raw: Points, seed: int) -> list[Draw]:
        """Return the reductions that `fit` will run on the raw rows after its first scan."""
        return [self.kernel.sample_draw(raw, seed)] if self.kernel else []

    def before_kernel(self, raw: Points) -> Points:
        view = prepared(raw, self.prepare, self.scale).through(*self.distance.fixed_transforms)
        return view.through(self.distance.fit_step(view)) if self.distance.fit_step else view

    def fit(self, raw: Points, seed: int) -> tuple[Points, FittedKernel | None]:
        """The view of the features."""
        view = self.before_kernel(raw)
        if self.kernel is None:
            return view, None
        fitted = self.kernel.fit(view, seed)
        return view.through(fitted.transform), fitted
