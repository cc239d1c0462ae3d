"""Which steps a fit has, and in what order: scaling, and then the metric's or the kernel's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kmeans_dask.features.kernels import FittedKernel, KernelSettings
from kmeans_dask.features.scaling import fit_scaling
from kmeans_dask.features.whitening import covariance_need, fit_whitening
from kmeans_dask.model.metrics import COSINE, EUCLIDEAN, MANHATTAN, Metric
from kmeans_dask.model.steps.directions import UnitLength
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.steps import Step, Steps
from kmeans_dask.runtime.view import View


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

    @property
    def depends_on_data(self) -> bool:
        return bool(self.scale != "none" or self.distance.fit_step or self.kernel)

    def needs(self, n_rows: int, load: Load) -> list[Need]:
        """Of the stages of `fit`."""
        needs = [self.distance.need(load)] if self.distance.need else []
        return needs + ([self.kernel.need(n_rows, load)] if self.kernel else [])

    def before_kernel(self, raw: View, seed: int) -> View:
        if self.kernel:
            raw.expect(self.kernel.sample_draw(raw, seed))
        view = raw.through(fit_scaling(raw)) if self.scale == "standard" else raw
        view = view.through(*self.distance.fixed_steps)
        return view.through(self.distance.fit_step(view)) if self.distance.fit_step else view

    def fit(self, raw: View, seed: int) -> tuple[View, FittedKernel | None]:
        """The view of the features."""
        view = self.before_kernel(raw, seed)
        if self.kernel is None:
            return view, None
        fitted = self.kernel.fit(view, seed)
        return view.through(fitted.step), fitted
