"""`FeaturePlan`, which says which transforms a fit has, and fits them in order."""

from dataclasses import dataclass

import numpy as np

from kmeans_dask.engine.chunks import Transforms
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import SettingError
from kmeans_dask.io.source import Source
from kmeans_dask.model.assigners import EUCLIDEAN, METRICS, Metric
from kmeans_dask.model.transforms import UnitLength
from kmeans_dask.preprocessing.columns import ColumnFitter
from kmeans_dask.preprocessing.decomposition import covariance_memory, fit_whitening
from kmeans_dask.preprocessing.nystroem import FittedKernel, KernelSettings
from kmeans_dask.preprocessing.prepare import Prepare, check_pca, columns_of
from kmeans_dask.solvers.sampling import Draw

#: The number of categories that is assumed per one-hot column, to plan memory before they are
#: counted. Each reduction later checks its own estimate, with the true number.
_ASSUMED_CATEGORIES = 10


@dataclass(frozen=True)
class FeaturePlan:
    """An estimator's checked settings for the transforms that come before its clustering.

    The order is `prepare` with the scaling, then any transform that the metric needs, and then the
    kernel. The cosine distance needs rows of length 1, and the Mahalanobis distance whitened rows.
    """

    metric_name: str  #: The estimator's `metric` setting.
    scale: str
    prepare: Prepare
    kernel: KernelSettings | None = None

    @property
    def whitens(self) -> bool:
        """Whether the rows are whitened, which turns Mahalanobis distance into Euclidean."""
        return self.metric_name == "mahalanobis"

    @property
    def metric(self) -> Metric:
        """The metric that is used between the transformed rows."""
        return EUCLIDEAN if self.whitens else METRICS[self.metric_name]

    @property
    def fixed_transforms(self) -> Transforms:
        """The transforms that the metric needs, and that learn nothing from the data."""
        return (UnitLength(),) if self.metric.has_unit_centres else ()

    @property
    def depends_on_data(self) -> bool:
        """Whether any transform must be fitted to data."""
        is_prepared = self.scale != "none" or self.prepare != Prepare()
        return bool(is_prepared or self.whitens or self.kernel)

    @property
    def keeps_means(self) -> bool:
        """Whether undoing the fitted transforms on a mean of features will give the rows' mean."""
        return not (self.prepare.log or self.prepare.pca or self.kernel or self.fixed_transforms)

    def check(self, source: Source) -> None:
        """Raise if these settings do not suit the input's columns. No rows are read."""
        if self.prepare != Prepare() or self.scale == "robust":
            source.require_dense("Robust scaling" if self.scale == "robust" else "Prepare")
        columns_of(self.prepare, source)  # This raises if one is missing or does not suit.
        if not self.prepare.one_hot:  # With one-hot columns, the width is known only after a scan.
            check_pca(self.prepare, source.n_features)
        elif self.kernel and isinstance(self.kernel.landmarks, np.ndarray):
            raise SettingError(
                "Landmarks cannot be given as rows together with one_hot. "
                "Set landmarks to 'uniform' or 'kmeans'."
            )

    def likely_width(self, n_rows: int, n_features: int) -> int:
        """Estimate the number of columns after the transforms, without reading any rows."""
        encoded = n_features + _ASSUMED_CATEGORIES * len(self.prepare.one_hot or ())
        width = self.prepare.pca or encoded
        return self.kernel.max_width(n_rows, width) if self.kernel else width

    def memory_estimates(self, n_rows: int, workload: Workload) -> list[MemoryEstimate]:
        """Return the memory estimates of the stages of `fit` that can need much memory."""
        estimates = [covariance_memory(workload)] if self.whitens or self.prepare.pca else []
        return estimates + ([self.kernel.estimate_memory(n_rows, workload)] if self.kernel else [])

    def raw_reductions(self, raw: Points, seed: int) -> list[Draw]:
        """Return the reductions that `fit` will run on the raw rows after its first scan."""
        return [self.kernel.sample_draw(raw, seed)] if self.kernel else []

    def before_kernel(self, raw: Points) -> Points:
        """Fit every transform except the kernel's, and return the rows after those transforms."""
        points = ColumnFitter(raw, self.prepare, self.scale).fit().through(*self.fixed_transforms)
        return points.through(fit_whitening(points)) if self.whitens else points

    def fit(self, raw: Points, seed: int) -> tuple[Points, FittedKernel | None]:
        """Fit all the transforms. Return the transformed rows, and the fitted kernel if any."""
        points = self.before_kernel(raw)
        if self.kernel is None:
            return points, None
        fitted = self.kernel.fit(points, seed)
        return points.through(fitted.transform), fitted
