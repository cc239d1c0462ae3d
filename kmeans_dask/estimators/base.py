"""What the estimators share: holding a model, saving and loading it, fitting, and opening input.

`Estimator` holds the model, and `Clusterer` adds `fit`, `predict` and the other methods of all
clusterers. A subclass only turns its settings into a `FeaturePlan`, which fits the transforms, and
into `FitSettings`, which fit the centres.
"""

import contextlib
import copy
import functools
import numbers
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Self, TypeVar, get_args

import dask
import numpy as np
import sklearn.base
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

import kmeans_dask
from kmeans_dask import defaults, progress
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.engine.chunks import digest_of
from kmeans_dask.engine.points import Points, open_points
from kmeans_dask.engine.row_results import PerRow, map_rows, map_together
from kmeans_dask.errors import DataError, FormatError, SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.io import formats, migrations, runs
from kmeans_dask.io.filesystems import Location
from kmeans_dask.model.assigners import AllDistances, Labels, NearestCentre, NearestFew, Offsets
from kmeans_dask.model.model import Baseline, FeatureMap, FitRecord, Model, is_describable
from kmeans_dask.model.serialization import model_from_dict, model_to_dict
from kmeans_dask.model.state import FitState, describe_stop
from kmeans_dask.preprocessing.plan import FeaturePlan
from kmeans_dask.preprocessing.prepare import Prepare
from kmeans_dask.solvers import initialization, sampling, statistics
from kmeans_dask.solvers.assignment import FinalAssignment, SumCosts
from kmeans_dask.solvers.fit import Callback, FitSettings

M = TypeVar("M", bound=FeatureMap)
#: The `kind` that marks a Zarr group as a saved model.
_GROUP_KIND = "a model"
#: Marks a fitted attribute that a user has deleted. No real attribute has this value, and a pickle
#: can hold it without naming one of this package's modules.
_DELETED = Ellipsis
#: The attributes that a `Clusterer` derives from its model. A new model deletes them, and no pickle
#: holds them.
_TRANSIENT = ("_user_centres", "_synced_centres", "_make_labels")
#: As in scikit-learn, `n_init="auto"` means this many runs with `init="random"` or a function.
_RANDOM_N_INIT = 10
#: An estimator's checked settings for one input: those of its transforms, and of its solver.
FitPlan = tuple[FeaturePlan, FitSettings]


@dataclass
class ModelAttribute:
    """A fitted attribute, such as `inertia_`, whose value is read from the estimator's model.

    As in scikit-learn, a user may assign or delete the attribute. That changes the model if the
    estimator is fitted and `write` or `remove` is given. Otherwise it only hides the model's value
    until the next fit.
    """

    read: Callable[[Any], Any]  #: Takes the model, and returns the attribute's value.
    #: Takes the model and an assigned value, and returns the changed model.
    write: Callable[[Any, Any], Any] | None = None
    #: Takes the model, and returns the model without this attribute.
    remove: Callable[[Any], Any] | None = None

    @classmethod
    def of_record(cls, field: str) -> Self:
        """Return an attribute that reads and writes one field of the model's `FitRecord`."""

        def write(model: Any, value: Any) -> Any:
            return replace(model, record=replace(model.record, **{field: value}))

        return cls(lambda model: getattr(model.record, field), write)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        if estimator is None:
            return self
        if vars(estimator).get(self.name) is _DELETED:
            raise AttributeError(f"{self.name} has been deleted.")
        if self.name in vars(estimator):
            return vars(estimator)[self.name]
        if not estimator.__sklearn_is_fitted__():
            raise NotFittedError(f"{type(estimator).__name__} has no {self.name} before `fit`.")
        return self.read(estimator._current_model())

    def __set__(self, estimator: Any, value: Any) -> None:
        if self.write and estimator.__sklearn_is_fitted__():
            estimator._model = self.write(estimator._current_model(), value)
            vars(estimator).pop(self.name, None)
        else:
            vars(estimator)[self.name] = value

    def __delete__(self, estimator: Any) -> None:
        if self.remove and estimator.__sklearn_is_fitted__():
            estimator._model = self.remove(estimator._current_model())
        else:
            vars(estimator)[self.name] = _DELETED


def _feature_names_in(model: FeatureMap) -> Any:
    if model.feature_names is None:
        raise AttributeError("The model was fitted on features without names.")
    return np.array(model.feature_names, object)


def _with_names(model: M, names: Any = None) -> M:
    return replace(model, feature_names=None if names is None else tuple(names))


class Estimator(sklearn.base.BaseEstimator, Generic[M]):
    """The base class of the estimators. A fitted estimator holds one immutable model, of type M."""

    _model: M
    missing: defaults.Missing
    prepare: Prepare | None = None

    n_features_in_ = ModelAttribute(lambda model: model.n_features)
    feature_names_in_ = ModelAttribute(_feature_names_in, write=_with_names, remove=_with_names)

    def save(self, path: Location) -> None:
        """Save the fitted estimator as a Zarr group, which `load_model` opens.

        Parameters
        ----------
        path : str or path-like
            The folder or URL to write. A model that is saved there already is replaced. Anything
            else at that path is left alone, and `SettingError` is raised.
        """
        from kmeans_dask.io.zarr.writing import save_tree

        given, model = self.get_params(), model_of(self)
        prepare, init = given.pop("prepare", None), given.get("init")
        # A function cannot be stored, nor the column names that matched a data frame's categories.
        if callable(init) or (checks.column_names(init) and model.categories):
            given |= {"init": self.initial_centers_, "n_init": 1}
        parameters = {name: _storable(value) for name, value in given.items()}
        if prepare:  # Weights are stored as pairs, because JSON would turn integer keys into text.
            weights = list(prepare.column_weights.items())
            parameters["prepare"] = vars(prepare) | {"column_weights": weights}
        # A user's subclass is saved under the name of the exported class that it derives from.
        ours = (kind for kind in type(self).__mro__ if kind.__module__.startswith("kmeans_dask."))
        stored = {"estimator": next(ours).__name__, "parameters": parameters}
        save_tree(path, _GROUP_KIND, stored | model_to_dict(model))

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Store each of a constructor's arguments unchanged, as scikit-learn requires."""
        for name, value in arguments.items():
            if name != "self":
                setattr(self, name, value)

    def _dense_only_setting(self) -> str | None:
        """Return the name of the estimator or setting that requires dense input, or None."""
        return type(self).__name__

    def _current_model(self) -> M:
        """Return the model, with any edits that the user has made to fitted attributes."""
        return self._model

    def _set_model(self, model: Any) -> None:
        """Hold a new model. Forget the labels, and the values assigned to fitted attributes."""
        self._model = model
        for name in list(vars(self)):
            is_fitted_attribute = isinstance(getattr(type(self), name, None), ModelAttribute)
            if is_fitted_attribute or name in (*_TRANSIENT, "labels_"):
                del self.__dict__[name]

    def _map_rows(self, X: Any, result: PerRow) -> Any:
        """Return the value that `result` gives each row of `X`, after the model's transforms."""
        return map_rows(open_like_fit(self, X), self._model.transforms, result)

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        imputes = getattr(self.prepare, "impute", "none") != "none"
        tags.input_tags.allow_nan = self.missing == "skip" or imputes
        tags.input_tags.sparse = not self._dense_only_setting()
        return tags

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without naming a private module, so that later releases can open the pickle."""
        if type(self).__module__.startswith("kmeans_dask."):
            return kmeans_dask._unfitted, (type(self).__name__,), self.__getstate__()
        return object.__new__, (type(self),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        model = model_to_dict(self._current_model()) if self.__sklearn_is_fitted__() else None
        left_out = ("_model", *_TRANSIENT)
        attributes = {name: value for name, value in vars(self).items() if name not in left_out}
        if dask.is_dask_collection(attributes.get("labels_")):
            del attributes["labels_"]  # They would take the input's whole task graph with them.
        return {"format": migrations.FORMAT_VERSION, "attributes": attributes, "model": model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        migrations.check_version(state.get("format"), "The pickled estimator")
        if state["model"]:
            self._set_model(model_from_dict(state["model"]))
        self.__dict__.update(state["attributes"])

    def __copy__(self) -> Self:
        """Copy the estimator directly. The default goes through pickling, and drops lazy labels."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin


def model_of(estimator: Estimator[M]) -> M:
    """Return an estimator's model. Raise `NotFittedError` if it has not been fitted."""
    if not getattr(estimator, "_model", None):  # The check takes longer than a small `predict`.
        check_is_fitted(estimator)
    return estimator._current_model()


def _storable(value: Any) -> Any:
    """Return a parameter's value as a scalar or an array. A random generator becomes None."""
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    return value if value is None or np.isscalar(value) else np.asarray(value, float)


def load_model(path: Location) -> Any:
    """Open a fitted estimator that `save` wrote, with this release or an earlier one.

    Parameters
    ----------
    path : str or path-like
        The folder or URL of a saved model, of a run, or of a job for its published run.

    Returns
    -------
    estimator
        An estimator of the saved class, with its parameters and all its fitted attributes except
        `labels_`.

    Raises
    ------
    FormatError
        If the model is damaged, or comes from a newer release.

    Examples
    --------
    >>> from kmeans_dask import KMeans, load_model
    >>> KMeans.from_centers([[0, 0], [10, 10]]).save("model.zarr")
    >>> load_model("model.zarr").predict([[9, 8]]).tolist()
    [1]
    """
    from kmeans_dask.io.zarr.writing import load_tree

    run = runs.run_at(path)
    stored = load_tree(f"{run.location}/model.zarr" if run else path, _GROUP_KIND)
    if run and stored.get("nodata") is None:  # Release 0.2.0 stored this only with the run.
        stored["nodata"] = run.manifest.get("nodata")
    try:
        kind: Any = getattr(kmeans_dask, stored["estimator"], None)
        if not (isinstance(kind, type) and issubclass(kind, Estimator)):
            raise KeyError(stored["estimator"])
        parameters = dict(stored["parameters"])
        if prepare := parameters.get("prepare"):
            weights = dict(prepare["column_weights"])
            parameters["prepare"] = Prepare(**prepare | {"column_weights": weights})
        estimator = kind(**parameters)
        estimator._set_model(model_from_dict(stored))
    except (KeyError, TypeError, IndexError) as error:
        raise FormatError(
            f"{path} is damaged or comes from a newer release ({error!r}). "
            "Restore it from a copy, or upgrade kmeans-dask."
        ) from error
    return estimator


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
        points = open_for_fit(self, X, sample_weight)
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
        self._checked_plan(open_for_fit(self, X))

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
        return self._map_rows(X, Labels(model_of(self).assigner))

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
        return self._map_rows(X, AllDistances(model_of(self).assigner))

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
        return tuple(map_together(open_like_fit(self, X), model.transforms, results))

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
        with open_like_fit(self, X, sample_weight) as raw:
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


def open_for_fit(estimator: Estimator[Any], X: Any, sample_weight: Any = None) -> Points:
    """Open the input of a fit, with the read options that the estimator's settings imply."""
    prepare = checks.preparation(estimator.prepare)
    categories = tuple(key for key in prepare.one_hot or () if isinstance(key, str))
    return _open(estimator, X, sample_weight, categories, keep_gaps=prepare.impute != "none")


def open_like_fit(
    estimator: Estimator[Any], X: Any, sample_weight: Any = None, **options: Any
) -> Points:
    """Open new input for a fitted estimator, with the read options that its fit used.

    Named columns are matched to the fit's by name. Raise `DataError` if the features differ.
    `options` go to `open_points`, unless `X` is open already.
    """
    # Edited centres do not matter here, and looking for edits takes as long as a small `predict`.
    model = getattr(estimator, "_model", None) or model_of(estimator)
    names, (nodata, null_values) = model.feature_names, model.markers
    options |= {"columns": names, "nodata": nodata, "null_values": null_values}
    categories = model.categories if names else ()
    points = _open(estimator, X, sample_weight, categories, keep_gaps=model.imputes, **options)
    if estimator.prepare:
        points.source.require_dense("A model with `prepare`")
    if points.n_features != model.n_features:
        dims = " If they lie along other dimensions, set `feature_dim`." * (len(points.shape) > 1)
        raise DataError(
            f"{points.source.name} has {points.n_features} features, but "
            f"{type(estimator).__name__} is expecting {model.n_features} features as input.{dims}"
        )
    if names and points.feature_names not in (None, names):
        raise DataError(
            f"{points.source.name} has the columns {list(points.feature_names or ())}, but the "
            f"model was fitted on {list(names)}. Select those with `columns`."
        )
    return points


def _open(
    estimator: Estimator[Any], X: Any, weights: Any, categories: tuple[str, ...], **options: Any
) -> Points:
    """Open `X` with these options of `open_points`. If it is open, check that it suits them."""
    if not isinstance(X, Points):
        if options.get("null_values") and not formats.format_of(X).is_table:
            del options["null_values"]  # Only a table has text, and other formats refuse this.
        options |= {"positional": True, "missing": estimator.missing}
        points = open_points(X, weights=weights, categories=categories, **options)
    elif weights is not None:
        raise SettingError("X comes from open_points: give the weights there, as `weights`.")
    elif others := [name for name in X.dataset.categories if name not in categories]:
        raise SettingError(
            f"X was opened with the categories {others}, which are not numbers. Give the "
            "estimator `prepare=Prepare(one_hot=...)` with them, or leave them out."
        )
    elif (nodata := options.get("nodata")) is not None and X.dataset.markers.nodata is None:
        raise SettingError(
            f"The model was fitted with nodata={nodata}, and X was opened without it. Give "
            "open_points that `nodata`, or `nodata=math.nan` if no value of X means missing."
        )
    else:
        missing = checks.one_of("missing", estimator.missing, get_args(defaults.Missing))
        skips, imputes = missing == "skip" or X.dataset.skip_missing, options["keep_gaps"]
        points = X
        if (skips, imputes) != (X.dataset.skip_missing, X.dataset.keep_gaps):
            # The caches and statistics of X are for another set of rows, so they cannot be shared.
            points = Points(replace(X.dataset, skip_missing=skips, keep_gaps=imputes), X.listener)
    if setting := estimator._dense_only_setting():
        points.source.require_dense(setting)
    return points
