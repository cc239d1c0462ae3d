"""Which steps a fit has, and in what order: preparation, and then the metric's or the kernel's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kmeans_dask.data.source import Source
from kmeans_dask.errors import SettingError
from kmeans_dask.features.kernels import FittedKernel, KernelSettings
from kmeans_dask.features.preparation import prepared
from kmeans_dask.features.prepare import Places, Prepare, too_many_components
from kmeans_dask.features.whitening import covariance_need, fit_whitening
from kmeans_dask.model.metrics import COSINE, EUCLIDEAN, MANHATTAN, Metric
from kmeans_dask.model.steps.directions import UnitLength
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.steps import Step, Steps
from kmeans_dask.runtime.view import View

#: For planning memory before the categories are counted. Each pass later asks for its true need.
_USUAL_CATEGORIES = 10


class Distance(NamedTuple):
    """A metric, perhaps after steps."""

    metric: Metric
    fixed_steps: Steps = ()
    fit_step: Callable[[View], Step] | None = None
    need: Callable[[Load], Need] | None = None  #: Of `fit_step`.


#: By the values of `metric`.
DISTANCES = {
    "euclidean": Distance(EUCLIDEAN),
    "cosine": Distance(COSINE, fixed_steps=(UnitLength(),)),
    "manhattan": Distance(MANHATTAN),
    "mahalanobis": Distance(EUCLIDEAN, fit_step=fit_whitening, need=covariance_need),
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
        """Whether all its steps will. See `Step.keeps_means`."""
        return not (
            self.prepare.log or self.prepare.pca or self.kernel or self.distance.fixed_steps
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

    def needs(self, n_rows: int, load: Load) -> list[Need]:
        """Of the stages of `fit`."""
        needs = [self.distance.need(load)] if self.distance.need else []
        needs += [covariance_need(load)] if self.prepare.pca else []
        return needs + ([self.kernel.need(n_rows, load)] if self.kernel else [])

    def before_kernel(self, raw: View, seed: int) -> View:
        if self.kernel:
            raw.expect(self.kernel.sample_draw(raw, seed))
        view = prepared(raw, self.prepare, self.scale).through(*self.distance.fixed_steps)
        return view.through(self.distance.fit_step(view)) if self.distance.fit_step else view

    def fit(self, raw: View, seed: int) -> tuple[View, FittedKernel | None]:
        """The view of the features."""
        view = self.before_kernel(raw, seed)
        if self.kernel is None:
            return view, None
        fitted = self.kernel.fit(view, seed)
        return view.through(fitted.step), fitted
