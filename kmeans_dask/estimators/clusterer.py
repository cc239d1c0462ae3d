"""The base class of the estimators that find clusters, with `fit`, `predict` and the like.

A subclass only turns its settings into a `FeaturePlan`, which fits the transforms, and into
`FitSettings`, which fit the centres.
"""

import contextlib
import functools
import numbers
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, get_args

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin

from kmeans_dask import defaults, progress
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.engine.chunks import digest_of
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.row_results import PerRow, map_rows, map_together
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks, opening
from kmeans_dask.estimators.base import Estimator, ModelAttribute, model_of
from kmeans_dask.model.assigners import AllDistances, Labels, NearestCentre, NearestFew, Offsets
from kmeans_dask.model.model import Baseline, FeatureMap, FitRecord, Model, is_describable
from kmeans_dask.model.state import FitState, describe_stop
from kmeans_dask.preprocessing.plan import FeaturePlan
from kmeans_dask.solvers import initialization, sampling, statistics
from kmeans_dask.solvers.assignment import FinalAssignment, SumCosts
from kmeans_dask.solvers.fit import Callback, FitSettings

#: As in scikit-learn, `n_init="auto"` means this many runs with `init="random"` or a function.
_RANDOM_N_INIT = 10
#: An estimator's checked settings for one input: those of its transforms, and of its solver.
FitPlan = tuple[FeaturePlan, FitSettings]


class Clusterer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator[Model]):
    """The base class of the estimators that find clusters."""

    n_clusters: int
    n_init: Any
    max_iter: int
    tol: float
    scale: defaults.Scale
    random_state: Any
    verbose: int
    #: The values for an estimator whose constructor does not take these parameters.
    init: Any = defaults.INIT
    sample_size: Any = None
    min_improvement: Any = 0.0
    #: The values of `metric` that this estimator supports.
    _metrics: ClassVar[tuple[str, ...]] = get_args(defaults.Metric)
    #: The fraction of a full search's effort that `init="auto"` spends.
    _effort = 1.0
    #: The array that `cluster_centers_` last returned, which the user may edit in place, and a copy
    #: of its values from when the model was last updated.
    _user_centres: Array | None = None
    _synced_centres: Array
    #: Makes the labels of an input that is not in memory. A deep copy shares a function, so it
    #: does not copy the input.
    _make_labels: Callable[[], Any]

    inertia_ = ModelAttribute.of_record("inertia")
    cluster_sizes_ = ModelAttribute.of_record("sizes")
    n_iter_ = ModelAttribute(lambda model: model.record.solver_state.iteration)
    history_ = ModelAttribute(lambda model: list(model.history))
    initial_centers_ = ModelAttribute(
        lambda model: model.in_input_units(model.record.solver_state.initial).copy()
    )
    center_names_ = ModelAttribute(lambda model: np.array(model.column_names, object))
    _n_features_out = ModelAttribute(lambda model: model.n_clusters)

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        callback: Callable[[FitState], None] | None = None,
        resume: FitState | None = None,
    ) -> Self:
        """Fit the transforms and the clusters to `X`.

        Parameters
        ----------
        X : array-like, data frame, Dask collection, path or Points
            The rows to cluster: anything that `open_points` accepts, or its result.
        y : None
            Ignored. It is accepted for compatibility with scikit-learn.
        sample_weight : array-like of shape (n_rows,), default=None
            The weight of each row. If `X` is a `Points`, give the weights to `open_points` instead.
        callback : callable, default=None
            A function that is called with a `FitState` after each initialisation and iteration.
        resume : FitState, default=None
            A state from `callback` or `load_state` to continue from. The result is that of an
            uninterrupted fit. The data and the settings must be the same as before, except for
            `max_iter` and `n_init`, and `tol` or `min_improvement`, which then apply to the further
            iterations. Otherwise `FormatError` is raised.

        Returns
        -------
        self
            The fitted estimator.
        """
        points = opening.open_for_fit(self, X, sample_weight)
        features, settings = self._checked_plan(points)
        seed = _seed_for(self.random_state, resume)
        settings = replace(settings, metric=features.metric, seed=seed)
        display = progress.Display(sys.stdout) if self.verbose else None
        if display:
            callback = functools.partial(_print_progress, display, callback)
        with display.watching() if display else contextlib.nullcontext(), points as raw:
            draws = settings.raw_draws(raw, callback, resume) + features.raw_reductions(raw, seed)
            raw.plan(*draws, *statistics.missing_counters(raw), rescans=True)
            if raw.will_be_reused:  # Scores and plots usually follow, and then need no scan.
                draws = sampling.evaluation_draws(raw, settings.k, seed, bool(features.kernel))
                keep_inputs = not features.keeps_means and is_describable(raw.source, settings.k)
                raw.plan(*draws, keep_inputs=keep_inputs)
            transformed, kernel = features.fit(raw, seed)
            state, outcome = settings.run(transformed, callback, resume)
            if display:
                display.print(describe_stop(state))
            totals = statistics.column_statistics(transformed)
            columns = statistics.column_statistics(transformed.encoded).weighted
            missing = statistics.missing_fractions(raw)
        weight, deviations = totals.weighted.weight, np.sqrt(columns.variance)
        baseline = Baseline(columns.mean, deviations, outcome.inertia / weight, missing)
        masses = outcome.sizes * (weight / totals.n_rows) if settings.batch_size else None
        eigengap = kernel.eigengap if kernel else None
        # The model's assigner holds the structure, and only a running fit needs the others.
        last = replace(state, structure={}, lookahead=None, initial_inertia=np.inf)
        record = FitRecord(last, outcome.inertia, outcome.sizes, masses, eigengap, baseline)
        rows = kernel.representatives(transformed, state.centres) if kernel else None
        mapping, assigner = initialization.feature_map(transformed), settings.assigner(state)
        model = Model(**vars(mapping), assigner=assigner, record=record, representatives=rows)
        adopt(self, model, points, outcome)
        if (used := np.count_nonzero(outcome.sizes)) < settings.k:
            message = f"Only {used} of n_clusters={settings.k} clusters have rows"
            points.listener.warning(f"{message}: {_why_clusters_are_empty(model)}.")
        return self

    def check(self, X: Any) -> None:
        """Raise the errors that `fit` would raise about the settings and the shape of `X`.

        Nothing is fitted, so this is a quick test before a long fit.

        Parameters
        ----------
        X : array-like, data frame, Dask collection, path or Points
            The rows that would be passed to `fit`.
        """
        self._checked_plan(opening.open_for_fit(self, X))

    def predict(self, X: Any) -> Any:
        """Return the cluster of each row.

        Parameters
        ----------
        X : array-like, data frame, Dask collection, path or Points
            Rows with the same features as in the fit. Named columns may be in any order.

        Returns
        -------
        labels : int32 array of shape (n_rows,)
            Each row's cluster, or -1 for a skipped row. It is a NumPy array if `X` is in memory,
            and otherwise a lazy Dask array. For a raster or a cube, it has the shape of the grid.
        """
        return opening.map_like_fit(self, X, Labels(model_of(self).assigner))

    def transform(self, X: Any) -> Any:
        """Return the distance from each row to every centre.

        Parameters
        ----------
        X : array-like, data frame, Dask collection, path or Points
            Rows with the same features as in the fit.

        Returns
        -------
        distances : float64 array of shape (n_rows, n_clusters)
            The distances in the model's metric, after any scaling or kernel. A skipped row has NaN.
            The array is lazy unless `X` is in memory.
        """
        return opening.map_like_fit(self, X, AllDistances(model_of(self).assigner))

    def nearest(self, X: Any, n: int = 1) -> tuple[Any, Any]:
        """Return each row's `n` nearest centres, and its distances to them.

        Parameters
        ----------
        X : array-like, data frame, Dask collection, path or Points
            Rows with the same features as in the fit.
        n : int, default=1
            The number of centres to find for each row, at most `n_clusters`.

        Returns
        -------
        labels : int32 array of shape (n_rows, n)
            The numbers of the centres, nearest first. A tie goes to the lower number.
        distances : float64 array of shape (n_rows, n)
            The distances to those centres. Both arrays are lazy unless `X` is in memory.
        """
        model = model_of(self)
        results = nearest_results(model, "n", n)
        return tuple(map_together(opening.open_like_fit(self, X), model.transforms, results))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return minus the inertia of `X` under the fitted centres, so that higher is better.

        Parameters
        ----------
        X : array-like, data frame, Dask collection, path or Points
            Rows with the same features as in the fit.
        y : None
            Ignored. It is accepted for compatibility with scikit-learn.
        sample_weight : array-like of shape (n_rows,), default=None
            The weight of each row.

        Returns
        -------
        float
            Minus the weighted sum of the rows' costs. With the Euclidean metric, a row's cost is
            its squared distance to its centre.
        """
        model = model_of(self)
        with opening.open_like_fit(self, X, sample_weight) as raw:
            return -float(raw.through(*model.transforms).run(SumCosts(model.assigner)).inertia)

    def to_sql(
        self, table: str, dialect: str = "duckdb", columns: str | Sequence[str] | None = None
    ) -> str:
        """Return a SQL query that labels a table's rows as `predict` does. Needs the extra `sql`.

        Parameters
        ----------
        table : str
            The name of the table or view, such as "events" or "shop.events".
        dialect : {"duckdb", "postgres", "snowflake", "bigquery", "databricks"}, default="duckdb"
            The database that will run the query.
        columns : list of str or str, default=None
            The table's column for each feature, or the name of one column of vectors. By default,
            the names from the fit, or x0, x1 and so on if it had none.

        Returns
        -------
        str
            A query that gives all of the table's columns, then `label` and `distance`. A row with
            a missing value that the model does not impute gets -1 and NULL.
        """
        from kmeans_dask.model.to_sql import model_to_sql

        return model_to_sql(model_of(self), table, dialect, columns)

    def to_onnx(self) -> Any:
        """Return an ONNX model that labels rows as `predict` does. Needs the extra `onnx`.

        Returns
        -------
        onnx.ModelProto
            A model with the outputs `label` and `distance`. Its input is the float64 matrix `X`.
            If some categories are text, each column is instead an input of shape (n_rows, 1) under
            its own name, of strings or float64. A missing value is NaN or an empty string.
        """
        from kmeans_dask.model.to_onnx import model_to_onnx

        return model_to_onnx(model_of(self))

    @functools.cached_property
    def labels_(self) -> Any:
        # A Dask array is made only on demand, because importing dask.array slows a small job.
        if "_make_labels" not in vars(self):
            raise AttributeError(f"This {type(self).__name__} has no labels_. Use fit or predict.")
        return self._make_labels()

    @property
    def cluster_centers_(self) -> Array:
        """The centres. Assigning or editing them changes what `predict` and `save` give."""
        centres = model_of(self).centres
        if self._user_centres is None:
            self._user_centres, self._synced_centres = centres.copy(), centres
        return self._user_centres

    @cluster_centers_.setter
    def cluster_centers_(self, value: Any) -> None:
        if self.__sklearn_is_fitted__():
            centres = checks.matrix("cluster_centers_", value, None, self._model.centres.shape[1])
            self._model = self._model.with_centres(centres.copy())
        else:
            centres = checks.matrix("cluster_centers_", value, None, None)
            self._model = self._model_from_centres(centres.copy(), checks.column_names(value))
        self._user_centres, self._synced_centres = centres, centres.copy()

    def _current_model(self) -> Model:
        edited = self._user_centres
        if edited is not None and not np.array_equal(edited, self._synced_centres):
            self.cluster_centers_ = edited
            self._user_centres = edited  # Later edits of the user's array must be noticed too.
        return self._model

    def _model_from_centres(self, centres: Array, names: tuple[str, ...] | None) -> Model:
        """Return a model for centres that a user assigned to an estimator that is not fitted.

        `names` are the column names, if any. Raise if the settings need a transform that is learnt
        from data, such as scaling.
        """
        plan = self._feature_plan(width := centres.shape[1])
        if plan.depends_on_data:
            raise SettingError(
                "A model with scaling, `prepare`, the Mahalanobis distance or a kernel cannot be "
                "made from centres alone, because those are learnt from data. Fit first, and then "
                "assign cluster_centers_."
            )
        transforms = plan.fixed_transforms
        mapping = FeatureMap(n_features=width, feature_names=names, transforms=transforms)
        features = mapping.features_of(centres, "cluster_centers_")
        assigner, record = NearestCentre(features, plan.metric), FitRecord.blank(features)
        return Model(**vars(mapping), assigner=assigner, record=record)

    def _feature_plan(self, n_features: int) -> FeaturePlan:
        """Check the settings of the transforms, and return them as a plan."""
        metric = checks.one_of("metric", getattr(self, "metric", defaults.METRIC), self._metrics)
        scale = checks.one_of("scale", self.scale, get_args(defaults.Scale))
        return FeaturePlan(metric, scale, checks.preparation(self.prepare))

    def _fit_settings(self, n_features: int) -> FitSettings:
        """Check the settings of the initialisation and the solver, and return them."""
        k, init = checks.whole("n_clusters", self.n_clusters), self.init
        n_init = checks.whole_or_auto("n_init", self.n_init)
        if isinstance(init, str):
            name = checks.one_of("init", init, initialization.INITIALIZERS)
            initializer = initialization.INITIALIZERS[name](k, self._effort)
            n_init = n_init or (_RANDOM_N_INIT if name == "random" else 1)
        elif callable(init):

            def function(rows: Any, random_state: Any) -> Array:
                """Call the user's function as scikit-learn does, and check its centres."""
                centres = init(rows, k, random_state=random_state)
                return checks.matrix("The result of init", centres, k, rows.shape[1])

            initializer = initialization.CallableInit(k, function=function)
            name, n_init = getattr(init, "__qualname__", "a function"), n_init or _RANDOM_N_INIT
        else:
            # With `one_hot`, the centres' width is not known until the categories are counted.
            width = None if checks.preparation(self.prepare).one_hot else n_features
            rows, names = checks.matrix("init", init, k, width), checks.column_names(init)
            initializer = initialization.GivenCentres(k, rows=rows, names=names)
            name, n_init = digest_of(rows), 1
        max_iter, tol = checks.whole("max_iter", self.max_iter), checks.real("tol", self.tol)
        sample_size = checks.sample_size(self.sample_size, k)
        least = checks.fraction_or_auto("min_improvement", self.min_improvement)
        return FitSettings(initializer, name, n_init, max_iter, tol, sample_size, least)

    def _ignored_settings(self) -> Iterator[str]:
        """Yield a warning for each setting that is valid, but that other settings make useless."""
        has_centres = not (isinstance(self.init, str) or callable(self.init))
        if has_centres and self.n_init not in (1, "auto"):
            yield f"n_init={self.n_init} has no effect: a fit from given centres runs only once."

    def _checked_plan(self, points: Points) -> FitPlan:
        """Return the plan for a fit on `points`, and warn of settings that will be ignored."""
        plan = plan_of(self, points)
        for message in self._ignored_settings():
            points.listener.warning(message)
        return plan


def plan_of(estimator: Clusterer, points: Points) -> FitPlan:
    """Check an estimator's settings against the shape of an input, and return them as a plan."""
    fit_settings = estimator._fit_settings(points.n_features)
    fit_settings = fit_settings.for_input(points.n_rows, points.n_features)
    features = estimator._feature_plan(points.n_features)
    features.check(points.source)
    fit_settings.require_rows(points.source, points.n_rows, not points.dataset.may_skip_rows)
    return features, fit_settings


def adopt(estimator: Clusterer, model: Model, points: Points, outcome: FinalAssignment) -> None:
    """Store `model` in the estimator, and set its `inertia_`, `cluster_sizes_` and `labels_`.

    `outcome` is the result of assigning `points` to the model's clusters. The labels are lazy
    unless `points` is in memory, and are left out if `compute_labels` is False.
    """
    record = replace(model.record, inertia=outcome.inertia, sizes=outcome.sizes)
    estimator._set_model(replace(model, record=record))
    if not getattr(estimator, "compute_labels", True):
        return
    if points.in_memory:
        estimator.labels_ = points.source.placed(outcome.labels)
    else:
        estimator._make_labels = lambda: map_rows(points, model.transforms, Labels(model.assigner))


def nearest_results(model: Model, name: str, value: Any) -> tuple[PerRow, PerRow]:
    """Return two per-row computations: a row's nearest centres, and its distances to them.

    `value` is the number of centres to find, and is checked here. `name` is the setting that gave
    it, for the error message.
    """
    if (count := checks.whole(name, value)) > model.n_clusters:
        raise SettingError(
            f"{name}={count} asks for more centres than the model's {model.n_clusters}. Lower it."
        )
    labels = NearestFew(model.assigner, count, distances=False)
    return labels, NearestFew(model.assigner, count, distances=True)


def _print_progress(display: progress.Display, callback: Callback, state: FitState) -> None:
    """Print a line about the latest iteration, for `verbose`, and then call the user's callback."""
    for entry in state.current.history[-1:]:
        where = f"Initialisation {state.start + 1}, iteration {entry.iteration}"
        display.print(f"{where}: inertia {entry.inertia:.8g}")
    if callback:
        callback(state)


def _seed_for(random_state: Any, resume: FitState | None) -> int:
    """Return a fit's seed. Unless `random_state` is an integer, a resumed fit keeps its seed."""
    if not isinstance(resume, FitState | None):
        raise SettingError(
            "resume must be a state from `callback` or from `load_state`, "
            f"not {type(resume).__name__}."
        )
    seed, is_drawn = checks.seed_of(random_state), not isinstance(random_state, numbers.Integral)
    return resume.origin.seed if resume and resume.origin and is_drawn else seed


def _why_clusters_are_empty(model: Model) -> str:
    """Return the reason why a fit left some clusters without rows."""
    if model.record.inertia > 0 and isinstance(model.assigner, Offsets):
        return "this algorithm does not move a cluster that is empty"
    if model.record.inertia > 0 and model.record.solver_state.history[-1].shift > 0:
        return "the fit stopped early"
    return f"there are only {np.count_nonzero(model.record.sizes)} distinct points"
