"""Exact k-means."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

from kmeans_dask import defaults
from kmeans_dask.algorithms.fitting import Fitting
from kmeans_dask.algorithms.starts import Parallel
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.features.plan import DISTANCES, FeaturePlan
from kmeans_dask.features.prepare import Prepare


class KMeans(Clusterer):
    """K-means by Lloyd's algorithm, with one map-reduce over the rows per iteration.

    Parameters
    ----------
    n_clusters : int
    init : "auto", "k-means||", "k-means++", "random", centres in the input's units, or a function
        `init(X, n_clusters, random_state)` gets the rows, or a sample if they are stored and many.
    n_init : int, or "auto" for ten with `init="random"` or a function, and otherwise one
        Starts to try. The one with the lowest inertia is kept.
    max_iter : int
    tol : float
        Stop when the centres' squared moves sum to at most `tol` × the mean feature variance.
    metric : "euclidean", "cosine", "manhattan" or "mahalanobis"
    scale : "none", "standard", or "robust" for the median and the interquartile range
    prepare : `Prepare` or None
        Its steps and the scaling are fitted first, and kept with the model.
    missing : "error" or "skip"
        What to do with a row that has NaN. A skipped row gets the label -1.
    random_state : int, NumPy generator or None
    verbose : int
        Above 0, each iteration prints a line.
    oversampling_factor, init_max_iter : for "k-means||"
        A round's candidates for each cluster, and the rounds: 5 for None.
    algorithm, copy_x, n_jobs, precompute_distances : ignored
        They tune the implementations of scikit-learn and dask-ml.

    Attributes
    ----------
    cluster_centers_, initial_centers_ : float64 arrays, in the input's units
        Other centres may be assigned. The attributes below go on describing the fit.
    center_names_ : the names of their columns. Under `one_hot` each category has one, for its share
    labels_ : int32 array, lazy unless the input was in memory
    inertia_ : float, over every row, in the space where distances are measured
    cluster_sizes_ : int64 array
    n_iter_ : int
    history_ : list of `Iteration`
    """

    _saved_as = "KMeans"
    #: For a subclass that does not take these.
    oversampling_factor: float = defaults.OVERSAMPLING
    init_max_iter: int | None = None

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
        prepare: Prepare | None = None,
        missing: defaults.Missing = defaults.MISSING,
        random_state: Any = defaults.SEED,
        verbose: int = 0,
        oversampling_factor: float = defaults.OVERSAMPLING,
        init_max_iter: int | None = None,
        algorithm: str = "lloyd",
        copy_x: bool = True,
        n_jobs: int | None = None,
        precompute_distances: Any = "auto",
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.metric = metric
        self.scale = scale
        self.prepare = prepare
        self.missing = missing
        self.random_state = random_state
        self.verbose = verbose
        self.oversampling_factor = oversampling_factor
        self.init_max_iter = init_max_iter
        self.algorithm = algorithm
        self.copy_x = copy_x
        self.n_jobs = n_jobs
        self.precompute_distances = precompute_distances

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

    def _needs_dense_rows(self) -> str | None:
        return f"metric={self.metric!r}" if self.metric in ("manhattan", "mahalanobis") else None

    def _fitting(self, n_features: int) -> Fitting:
        fitting, given = super()._fitting(n_features), self._given_to_parallel()
        if not given or not isinstance(fitting.start, Parallel):
            return fitting
        rounds = checks.whole("init_max_iter", given.get("init_max_iter", fitting.start.rounds))
        factor = checks.real("oversampling_factor", self.oversampling_factor, 1 / rounds)
        start = replace(fitting.start, rounds=rounds, oversampling=factor)
        return replace(fitting, start=start, init=f"{fitting.init} {rounds} {factor}")

    def _given_to_parallel(self) -> dict[str, Any]:
        usual = {"oversampling_factor": defaults.OVERSAMPLING, "init_max_iter": None}
        return {name: getattr(self, name) for name in usual if getattr(self, name) != usual[name]}

    def _idle_settings(self) -> Iterator[str]:
        yield from super()._idle_settings()
        if not (isinstance(self.init, str) and self.init == "k-means||"):
            for name, value in self._given_to_parallel().items():
                yield f"{name}={value} has no effect without init='k-means||'."
