"""Exact k-means.

Approximate k-means from batches of rows.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.reference.arrays import derive
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer, adopt
from kmeans_dask.model.assigners import NearestCentre
from kmeans_dask.model.model import Model
from kmeans_dask.model.transforms import Components, Encoding, Logarithm, Scaling, Whitening
from kmeans_dask.preprocessing.plan import DISTANCES, FeaturePlan
from kmeans_dask.preprocessing.prepare import Prepare
from kmeans_dask.solvers.assignment import outcome_of
from kmeans_dask.solvers.fit import Fitting
from kmeans_dask.solvers.initialization import Parallel
from kmeans_dask.solvers.minibatch import absorb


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
        estimator = cls(len(checks.matrix("centers", centers, None, None)), metric=metric)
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


#: Entries of `history_` that `partial_fit` keeps: enough for a plot, and at most 13 MB of centres.
_MOST_HISTORY = 100


class MiniBatchKMeans(KMeans):
    """K-means from random batches of `batch_size` rows. The other parameters are `KMeans`'s.

    An iteration is a round of batches, drawn from all the rows in one pass. Its entry in
    `history_` estimates the inertia from a sample, while `inertia_` covers every row.

    Parameters
    ----------
    init_size : int or None
        Rows on which the start is sought.
    max_no_improvement : int or None
        Stop after about so many batches that gain nothing. A round counts as ten.
    compute_labels : bool
        Whether to keep `labels_`.
    reassignment_ratio : ignored
        A centre that meets no rows in a round is moved by a pass over all of them.
    """

    _saved_as = "MiniBatchKMeans"
    #: A lighter start: the rounds cannot keep the last fraction of a percent that it might gain.
    _effort = 1 / 16

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = defaults.INIT,
        n_init: int = defaults.N_INIT,
        max_iter: int = defaults.MAX_ITER,
        tol: float = defaults.TOL,
        batch_size: int = defaults.BATCH_SIZE,
        metric: defaults.Metric = defaults.METRIC,
        scale: defaults.Scale = defaults.SCALE,
        prepare: Prepare | None = None,
        missing: defaults.Missing = defaults.MISSING,
        random_state: Any = defaults.SEED,
        verbose: int = 0,
        init_size: int | None = None,
        max_no_improvement: int | None = defaults.IDLE_BATCHES,
        compute_labels: bool = True,
        reassignment_ratio: float = 0.01,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.batch_size = batch_size
        self.metric = metric
        self.scale = scale
        self.prepare = prepare
        self.missing = missing
        self.random_state = random_state
        self.verbose = verbose
        self.init_size = init_size
        self.max_no_improvement = max_no_improvement
        self.compute_labels = compute_labels
        self.reassignment_ratio = reassignment_ratio

    def _fitting(self, n_features: int) -> Fitting:
        if self.metric == "manhattan":
            raise SettingError("A median has no running form: use KMeans for metric='manhattan'.")
        batch_size = checks.whole("batch_size", self.batch_size)
        idle = self.max_no_improvement
        idle = None if idle is None else checks.whole("max_no_improvement", idle, 0)
        fitting = replace(super()._fitting(n_features), batch_size=batch_size, idle_batches=idle)
        if self.init_size is None:
            return fitting
        size = max(checks.whole("init_size", self.init_size), fitting.start.k)
        start = replace(fitting.start, sample_rows=size)
        return replace(fitting, start=start, init=f"{fitting.init} {size}")

    def _idle_settings(self) -> Iterator[str]:
        yield from super()._idle_settings()
        is_sought = isinstance(self.init, str) and self.init in ("auto", "k-means++")
        if self.init_size is not None and not (is_sought or callable(self.init)):
            yield f"init_size={self.init_size} has no effect: this init seeks on no sample."

    def fit_predict(self, X: Any, y: Any = None, **options: Any) -> Any:
        """Each row's cluster after `fit`, also without `compute_labels`."""
        self.fit(X, **options)
        return self.labels_ if self.compute_labels else self.predict(X)

    def _changed_since_fit(self, model: Model) -> list[str]:
        """Of the settings that shape the model."""
        plan = self._feature_plan(model.n_features)
        kinds = set(map(type, model.transforms))
        scales = plan.scale != "none" or bool(plan.prepare.column_weights)
        same_metric = plan.distance.metric.name == model.assigner.metric.name
        same = {
            "n_clusters": self.n_clusters == model.n_clusters,
            "scale": scales == (Scaling in kinds),
            "prepare": _kinds_for(plan.prepare) == kinds & {Encoding, Logarithm, Components},
            "metric": same_metric and bool(plan.distance.fit_step) == (Whitening in kinds),
        }
        return [name for name, is_same in same.items() if not is_same]

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Update the centres with one more batch. The first call fits it, scaling included.

        `labels_`, `inertia_` and `cluster_sizes_` then describe that batch.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X, sample_weight=sample_weight)
        model, points = model_of(self), open_like_fit(self, X, sample_weight)
        self._fitting(points.n_features)
        for name in self._changed_since_fit(model):
            points.listener.warning(f"A change of {name} has no effect on partial_fit. Call fit.")
        solver_state, masses = model.record.solver_state, model.record.masses
        masses = np.zeros(model.n_clusters) if masses is None else masses
        seed = derive(checks.seed_of(self.random_state), "absorb", solver_state.iteration)
        with points as raw:
            view = raw.through(*model.transforms)
            centres, masses = absorb(view, model.assigner, masses, seed)
            assigner = NearestCentre(centres, model.assigner.metric)
            outcome = outcome_of(view, assigner)
        shift = float(np.square(centres - model.assigner.centres).sum())
        solver_state = solver_state.advance(centres, outcome.inertia, shift, finished=True)
        solver_state = replace(solver_state, history=solver_state.history[-_MOST_HISTORY:])
        record = replace(model.record, solver_state=solver_state, masses=masses)
        adopt(self, replace(model, assigner=assigner, record=record), points, outcome)
        return self


def _kinds_for(prepare: Prepare) -> set[type]:
    encodes = prepare.impute != "none" or prepare.one_hot
    wanted = {Encoding: encodes, Logarithm: prepare.log, Components: prepare.pca}
    return {kind for kind, is_wanted in wanted.items() if is_wanted}
