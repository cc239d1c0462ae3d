"""Exact k-means."""

from typing import Any

from kmeans_dask import defaults
from kmeans_dask.algorithms.geometry import Geometry
from kmeans_dask.chunked.points import Points
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.estimators.distances import DISTANCES


class KMeans(Clusterer):
    """K-means by Lloyd's algorithm, with one map-reduce over the rows per iteration.

    Parameters
    ----------
    n_clusters : int
    init : "auto", "k-means||", "k-means++", "random" or an array of centres in the input's units
    n_init : int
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
        self.n_clusters, self.init, self.n_init = n_clusters, init, n_init
        self.max_iter, self.tol, self.metric = max_iter, tol, metric
        self.scale, self.missing, self.random_state = scale, missing, random_state

    def _geometry(self) -> Geometry:
        return DISTANCES[checks.one_of("metric", self.metric, DISTANCES)].geometry

    def _features(self, points: Points, seed: int) -> Points:
        fit_step = DISTANCES[self.metric].fit_step
        return points.through(fit_step(points)) if fit_step else points
