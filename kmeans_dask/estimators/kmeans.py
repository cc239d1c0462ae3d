"""Exact k-means."""

from dataclasses import replace
from typing import Any, Self

from kmeans_dask import defaults
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.features.plan import DISTANCES, FeaturePlan


class KMeans(Clusterer):
    """K-means by Lloyd's algorithm, with one map-reduce over the rows per iteration.

    Parameters
    ----------
    n_clusters : int
    init : "auto", "k-means||", "k-means++", "random" or an array of centres in the input's units
    n_init : int, or "auto" for ten with `init="random"` and otherwise one
        Starts to try. The one with the lowest inertia is kept.
    max_iter : int
    tol : float
        Stop when the centres' squared moves sum to at most `tol` × the mean feature variance.
    metric : "euclidean", "cosine", "manhattan" or "mahalanobis"
    scale : "none" or "standard"
        Standard scaling is fitted first and kept with the model.
    missing : "error" or "skip"
        What to do with a row that has NaN. A skipped row gets the label -1.
    random_state : int, NumPy generator or None

    Attributes
    ----------
    cluster_centers_, initial_centers_ : float64 arrays, in the input's units
        Other centres may be assigned. The attributes below go on describing the fit.
    labels_ : int32 array, lazy unless the input was in memory
    inertia_ : float, over every row, in the space where distances are measured
    cluster_sizes_ : int64 array
    n_iter_ : int
    history_ : list of `Iteration`
    """

    _saved_as = "KMeans"

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = defaults.INIT,
        n_init: int = defaults.N_INIT,
        max_iter: int = defaults.MAX_ITER,
        tol: float = defaults.TOL,
        metric: defaults.Metric = defaults.METRIC,
        scale: defaults.Scale = defaults.SCALE,
        missing: defaults.Missing = defaults.MISSING,
        random_state: Any = defaults.SEED,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.metric = metric
        self.scale = scale
        self.missing = missing
        self.random_state = random_state

    @classmethod
    def from_centers(cls, centers: Any, metric: defaults.Metric = defaults.METRIC) -> Self:
        """A fitted model with these centres, which has met no rows.

        A data frame's column names become the features' names.
        """
        estimator = cls(len(checks.rows("centers", centers, None, None)), metric=metric)
        estimator.cluster_centers_ = centers
        return estimator

    def _feature_plan(self, n_features: int) -> FeaturePlan:
        distance = DISTANCES[checks.one_of("metric", self.metric, DISTANCES)]
        return replace(super()._feature_plan(n_features), distance=distance)
