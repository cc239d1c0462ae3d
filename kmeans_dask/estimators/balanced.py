"""K-means with bounds on the clusters' sizes."""

from typing import Any

from kmeans_dask import defaults
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import Fitted
from kmeans_dask.estimators.clusterer import Plan, StructuredClusterer
from kmeans_dask.preprocessing.prepare import Prepare
from kmeans_dask.solvers.fit import BalancedFitting, Fitting


class BalancedKMeans(StructuredClusterer):
    """K-means whose clusters have from `size_min` to `size_max` rows.

    With neither given, sizes differ by 1 at most. Where groups of equal rows prevent that, they
    are as even as a search can make them, with a warning. A row's label is the centre whose cost
    plus offset is least, so `predict` gives `labels_` again, and keeps no bounds on new rows. Sizes
    count rows, so there are no weights. The other parameters are `KMeans`'s.

    Attributes
    ----------
    offsets_ : float64 array, in the units of `inertia_`, which does not include them
    """

    _saved_as = "BalancedKMeans"
    #: A lighter start: the bounds undo the last fraction of a percent that it might gain.
    _effort = 1 / 16
    offsets_ = Fitted(lambda model: model.assigner.metric.scaled(model.assigner.lifts**2))

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        size_min: int | None = None,
        size_max: int | None = None,
        init: Any = defaults.INIT,
        n_init: int = defaults.N_INIT,
        max_iter: int = defaults.MAX_ITER,
        tol: float = defaults.TOL,
        metric: defaults.Metric = defaults.METRIC,
        scale: defaults.Scale = defaults.SCALE,
        prepare: Prepare | None = None,
        missing: defaults.Missing = defaults.MISSING,
        random_state: Any = defaults.SEED,
    ) -> None:
        self.n_clusters = n_clusters
        self.size_min = size_min
        self.size_max = size_max
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.metric = metric
        self.scale = scale
        self.prepare = prepare
        self.missing = missing
        self.random_state = random_state

    def _fitting(self, n_features: int) -> Fitting:
        least = None if self.size_min is None else checks.whole("size_min", self.size_min, 0)
        most = None if self.size_max is None else checks.whole("size_max", self.size_max)
        if least and most and least > most:
            raise SettingError(f"size_min={least} is above size_max={most}. Swap or change them.")
        return BalancedFitting(**vars(super()._fitting(n_features)), size_min=least, size_max=most)

    def _checked_plan(self, points: Points) -> Plan:
        if "weights" in points.dataset.sources:
            raise SettingError(
                "BalancedKMeans bounds the number of rows in a cluster, so weights have no "
                "meaning there. Leave them out, or use KMeans."
            )
        return super()._checked_plan(points)
