"""Approximate k-means from batches of rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.algorithms.fitting import Fitting
from kmeans_dask.algorithms.minibatch import absorb
from kmeans_dask.algorithms.outcomes import outcome_of
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import adopt
from kmeans_dask.estimators.kmeans import KMeans
from kmeans_dask.exact.draws import derive
from kmeans_dask.features.prepare import Prepare
from kmeans_dask.model.assigners import NearestCentre
from kmeans_dask.model.model import Model
from kmeans_dask.model.steps.encoding import Encoding
from kmeans_dask.model.steps.logarithm import Logarithm
from kmeans_dask.model.steps.scaling import Scaling
from kmeans_dask.model.steps.whitening import Components, Whitening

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
        kinds = set(map(type, model.steps))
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
        descent, masses = model.record.descent, model.record.masses
        masses = np.zeros(model.n_clusters) if masses is None else masses
        seed = derive(checks.seed_of(self.random_state), "absorb", descent.iteration)
        with points.view() as raw:
            view = raw.through(*model.steps)
            centres, masses = absorb(view, model.assigner, masses, seed)
            assigner = NearestCentre(centres, model.assigner.metric)
            outcome = outcome_of(view, assigner)
        shift = float(np.square(centres - model.assigner.centres).sum())
        descent = descent.advance(centres, outcome.inertia, shift, finished=True)
        descent = replace(descent, history=descent.history[-_MOST_HISTORY:])
        record = replace(model.record, descent=descent, masses=masses)
        adopt(self, replace(model, assigner=assigner, record=record), points, outcome)
        return self


def _kinds_for(prepare: Prepare) -> set[type]:
    encodes = prepare.impute != "none" or prepare.one_hot
    wanted = {Encoding: encodes, Logarithm: prepare.log, Components: prepare.pca}
    return {kind for kind, is_wanted in wanted.items() if is_wanted}
