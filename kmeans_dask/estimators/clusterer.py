"""What the clustering estimators share. They differ in their steps and in how they descend.

What the estimators with a tree or with offsets share.
"""

import functools
import numbers
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self, get_args

import dask
import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin

from kmeans_dask import defaults
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.engine.chunks import apply_transforms, split_encoding
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.row_results import PerRow, map_rows, map_together
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import (
    Estimator,
    Fitted,
    model_of,
    of_record,
    open_for_fit,
    open_like_fit,
)
from kmeans_dask.estimators.checks import checked_start
from kmeans_dask.events import Listener
from kmeans_dask.model.assigners import (
    AllDistances,
    Labels,
    NearestCentre,
    NearestDistances,
    NearestLabels,
)
from kmeans_dask.model.model import (
    Baseline,
    FeatureMap,
    FitRecord,
    Model,
    is_describable,
    nearest_rows,
)
from kmeans_dask.model.state import FitState
from kmeans_dask.preprocessing.plan import DISTANCES, FeaturePlan
from kmeans_dask.solvers.assignment import Outcome, SumCosts
from kmeans_dask.solvers.fit import Fitting
from kmeans_dask.solvers.sampling import evaluation_draws
from kmeans_dask.solvers.statistics import missing_counters, missing_fractions, profile


class Plan(NamedTuple):
    """An estimator's settings, checked against an input."""

    features: FeaturePlan
    fitting: Fitting


class _LentCentres(NamedTuple):
    """The array that `cluster_centers_` gave, which the caller may edit in place."""

    array: Array
    as_lent: Array


class Clusterer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator[Model]):
    n_clusters: int
    init: Any
    n_init: Any
    max_iter: int
    tol: float
    scale: defaults.Scale
    random_state: Any
    #: The share of the usual work that `init="auto"` may spend.
    _effort = 1.0
    _lent: _LentCentres | None = None

    inertia_ = of_record("inertia")
    cluster_sizes_ = of_record("sizes")
    n_iter_ = Fitted(lambda model: model.record.solver_state.iteration)
    history_ = Fitted(lambda model: list(model.history))
    initial_centers_ = Fitted(lambda m: m.in_input_units(m.record.solver_state.initial).copy())
    center_names_ = Fitted(lambda model: np.array(model.column_names, object))
    _n_features_out = Fitted(lambda model: model.n_clusters)

    @property
    def cluster_centers_(self) -> Array:
        centres = model_of(self).centres
        if self._lent is None:
            self._lent = _LentCentres(centres.copy(), centres)
        return self._lent.array

    @cluster_centers_.setter
    def cluster_centers_(self, value: Any) -> None:
        if self.__sklearn_is_fitted__():
            centres = checks.matrix("cluster_centers_", value, None, self._model.centres.shape[1])
            self._model = self._model.with_centres(centres.copy())
        else:
            centres = checks.matrix("cluster_centers_", value, None, None)
            self._model = self._model_from(centres.copy(), checks.column_names(value))
        self._lent = _LentCentres(centres, centres.copy())

    def _current(self) -> Model:
        lent = self._lent
        if lent and not np.array_equal(lent.array, lent.as_lent):
            self.cluster_centers_ = lent.array
            self._lent = _LentCentres(lent.array, lent.array.copy())
        return self._model

    def _hold(self, model: Model) -> None:
        self.__dict__.pop("_lent", None)
        super()._hold(model)

    def _is_pickled(self, name: str) -> bool:
        """Lazy labels hold the input's graph."""
        if name == "labels_":
            return not dask.is_dask_collection(self.labels_)
        return name != "_lent" and super()._is_pickled(name)

    def _model_from(self, centres: Array, names: tuple[str, ...] | None) -> Model:
        plan = self._feature_plan(centres.shape[1])
        if plan.depends_on_data:
            raise SettingError(
                "Centres alone make no model with scaling, `prepare`, the Mahalanobis distance or "
                "a kernel, which are learnt from data. Fit first, and then assign cluster_centers_."
            )
        transforms = plan.distance.fixed_transforms
        mapping = FeatureMap(n_features=centres.shape[1], transforms=transforms)
        features = mapping.features_of(centres, "cluster_centers_")
        return Model(
            n_features=centres.shape[1],
            feature_names=names,
            transforms=transforms,
            assigner=NearestCentre(features, plan.distance.metric),
            record=FitRecord.blank(features),
        )

    def _feature_plan(self, n_features: int) -> FeaturePlan:
        scale = checks.one_of("scale", self.scale, get_args(defaults.Scale))
        return FeaturePlan(scale, prepare=checks.preparation(self.prepare))

    def _fitting(self, n_features: int) -> Fitting:
        start, init, n_init = checked_start(self, n_features, self._effort)
        max_iter = checks.whole("max_iter", self.max_iter)
        return Fitting(start, init, n_init, max_iter, checks.real("tol", self.tol))

    def _saved_parameters(self) -> dict[str, Any]:
        """A function cannot be saved, so the centres that it gave stand for it."""
        parameters = self.get_params()
        is_by_name = checks.column_names(parameters.get("init")) and model_of(self).categories
        if callable(parameters.get("init")) or is_by_name:
            parameters |= {"init": self.initial_centers_, "n_init": 1}
        return parameters

    def _idle_settings(self) -> Iterator[str]:
        """A warning for each setting that is valid, but cannot have an effect."""
        init = getattr(self, "init", "")
        if not (isinstance(init, str) or callable(init)) and self.n_init not in (1, "auto"):
            yield f"n_init={self.n_init} has no effect: centres that are given make one start."

    def _checked_plan(self, points: Points) -> Plan:
        plan = plan_of(self, points)
        for message in self._idle_settings():
            points.listener.warning(message)
        return plan

    def check(self, X: Any) -> None:
        """Raise what `fit` would raise about the settings and the shape of X. It fits nothing."""
        self._checked_plan(open_for_fit(self, X))

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        callback: Callable[[FitState], None] | None = None,
        resume: FitState | None = None,
    ) -> Self:
        """Cluster `X`.

        `callback` gets the state after seeding and after each iteration. Passing one of those
        states as `resume`, with the same data and settings, gives the result of an unbroken fit.
        Any other state is an error, except that `max_iter`, `tol` and `n_init` may change.
        """
        points = open_for_fit(self, X, sample_weight)
        features, fitting = self._checked_plan(points)
        seed, metric = _seed_for(self.random_state, resume), features.distance.metric
        if getattr(self, "verbose", 0):
            callback = functools.partial(_print_progress, callback)
        with points as raw:
            raw.plan(
                *fitting.raw_reductions(raw, seed, callback, resume),
                *features.raw_reductions(raw, seed),
                *missing_counters(raw),
                rescans=True,
            )
            if raw.will_be_reused:  # Scores and plots usually follow, and then need no scan.
                k, has_kernel = fitting.start.k, features.kernel is not None
                keep_inputs = not features.keeps_means and is_describable(raw.source, k)
                raw.plan(*evaluation_draws(raw, k, seed, has_kernel), keep_inputs=keep_inputs)
            view, kernel = features.fit(raw, seed)
            solver_state, outcome = fitting.run(view, metric, seed, callback, resume)
            found, columns = profile(view), profile(view.encoded).weighted
            gaps = missing_fractions(raw)
        cost = outcome.inertia / found.weighted.weight
        baseline = Baseline(columns.mean, np.sqrt(columns.variance), cost, gaps)
        descent_alone = replace(solver_state, structure={})
        record = FitRecord(descent_alone, outcome.inertia, outcome.sizes, baseline=baseline)
        if fitting.batch_size:
            record = replace(record, masses=outcome.sizes * (found.weighted.weight / found.n_rows))
        model = Model(
            n_features=points.n_features,
            feature_names=points.feature_names,
            markers=points.dataset.markers,
            transforms=view.transforms,
            assigner=fitting.assigner(solver_state, metric),
            record=replace(record, eigengap=kernel.eigengap) if kernel else record,
            representatives=kernel
            and _representatives(kernel.candidates, view, solver_state.centres),
        )
        adopt(self, model, points, outcome)
        _warn_of_empty_clusters(model, points.listener)
        return self

    def predict(self, X: Any) -> Any:
        """Each row's cluster, or -1 where a row is skipped."""
        model = model_of(self)
        return map_rows(open_like_fit(self, X), model.transforms, Labels(model.assigner))

    def transform(self, X: Any) -> Any:
        """Each row's distance to every centre."""
        model = model_of(self)
        return map_rows(open_like_fit(self, X), model.transforms, AllDistances(model.assigner))

    def nearest(self, X: Any, n: int = 1) -> tuple[Any, Any]:
        """Each row's `n` nearest centres and its distances from them, nearest first.

        Both are rows × n, and lazy as `predict` is. A tie goes to the lower number.
        """
        model = model_of(self)
        results = nearest_results(model, "n", n)
        labels, distances = map_together(open_like_fit(self, X), model.transforms, results)
        return labels, distances

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia of `X`."""
        model = model_of(self)
        with open_like_fit(self, X, sample_weight) as raw:
            return -float(raw.through(*model.transforms).run(SumCosts(model.assigner)).inertia)


def nearest_results(model: Model, name: str, value: Any) -> tuple[PerRow, PerRow]:
    """`name` is that of the setting that says how many centres are wanted."""
    if (count := checks.whole(name, value)) > model.n_clusters:
        raise SettingError(
            f"{name}={count} asks for more centres than the model's {model.n_clusters}. Lower it."
        )
    return NearestLabels(model.assigner, count), NearestDistances(model.assigner, count)


def plan_of(estimator: Clusterer, points: Points) -> Plan:
    fitting = estimator._fitting(points.n_features)
    features = estimator._feature_plan(points.n_features)
    features.check(points.source)
    fitting.require_rows(points.source, points.n_rows, not points.dataset.may_skip_rows)
    return Plan(features, fitting)


def adopt(estimator: Clusterer, model: Model, points: Points, outcome: Outcome) -> None:
    """Make the estimator hold a model, with the outcome that it had on these points."""
    record = replace(model.record, inertia=outcome.inertia, sizes=outcome.sizes)
    estimator._hold(replace(model, record=record))
    if not getattr(estimator, "compute_labels", True):
        estimator.__dict__.pop("labels_", None)
    elif points.in_memory:
        estimator.labels_ = points.source.placed(outcome.labels)
    else:
        estimator.labels_ = map_rows(points, model.transforms, Labels(model.assigner))


def _representatives(candidates: Array, view: Points, centres: Array) -> Array:
    encoding, unit_transforms = split_encoding(view.transforms)
    return nearest_rows(
        apply_transforms(encoding, candidates, view.backend), unit_transforms, centres
    )


def _print_progress(callback: Callable[[FitState], None] | None, state: FitState) -> None:
    for entry in state.current.history[-1:]:
        print(f"Start {state.start + 1}, iteration {entry.iteration}: inertia {entry.inertia:.8g}")
    if callback:
        callback(state)


def _seed_for(random_state: Any, resume: FitState | None) -> int:
    """Without a number for a seed, a fit goes on with the one that it drew."""
    seed = checks.seed_of(random_state)
    if resume is None:
        return seed
    if not isinstance(resume, FitState):
        raise SettingError(
            "resume must be a state from `callback` or from `load_state`, "
            f"not {type(resume).__name__}."
        )
    is_drawn = not isinstance(random_state, numbers.Integral)
    return resume.origin.seed if resume.origin and is_drawn else seed


def _warn_of_empty_clusters(model: Model, listener: Listener) -> None:
    used, record = np.count_nonzero(model.record.sizes), model.record
    if used < model.n_clusters:
        cause = f"there are only {used} distinct points"
        if record.inertia > 0 and model.assigner.structure:
            cause = "this algorithm does not move a cluster that is empty"
        elif record.inertia > 0 and record.solver_state.history[-1].shift > 0:
            cause = "the fit stopped early"
        listener.warning(
            f"Only {used} of n_clusters={model.n_clusters} clusters have rows: {cause}."
        )


class StructuredClusterer(Clusterer):
    """Its labels depend on more than its centres."""

    metric: defaults.Metric

    def _feature_plan(self, n_features: int) -> FeaturePlan:
        names = [name for name, distance in DISTANCES.items() if distance.metric.norm == "squared"]
        distance = DISTANCES[checks.one_of("metric", self.metric, names)]
        return replace(super()._feature_plan(n_features), distance=distance)

    def _model_from(self, centres: Array, names: tuple[str, ...] | None) -> Model:
        raise SettingError(
            f"Centres alone make no {type(self).__name__}. Fit it, or use KMeans.from_centers."
        )
