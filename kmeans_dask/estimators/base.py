"""What all estimators share: holding a model, saving and loading it, and opening input for it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar, get_args

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

import kmeans_dask
from kmeans_dask import defaults
from kmeans_dask.engine.points import Points, open_points
from kmeans_dask.engine.row_results import PerRow, map_rows
from kmeans_dask.errors import DataError, FormatError, SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.io.filesystems import Location
from kmeans_dask.io.formats import format_of
from kmeans_dask.io.migrations import FORMAT_VERSION, check_version
from kmeans_dask.io.runs import run_at
from kmeans_dask.model.model import FeatureMap
from kmeans_dask.model.serialization import model_from_dict, model_to_dict
from kmeans_dask.preprocessing.prepare import Prepare

M = TypeVar("M", bound=FeatureMap)
#: The `kind` that marks a Zarr group as a saved model.
_GROUP_KIND = "a model"
#: Marks a fitted attribute that a user has deleted. No real attribute has this value, and a pickle
#: can hold it without naming one of this package's modules.
_DELETED = Ellipsis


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


class Estimator(BaseEstimator, Generic[M]):
    """The base class of the estimators. A fitted estimator holds one immutable model, of type M."""

    _model: M
    missing: defaults.Missing
    prepare: Prepare | None = None

    n_features_in_ = ModelAttribute(lambda model: model.n_features)
    feature_names_in_ = ModelAttribute(
        _feature_names_in,
        lambda model, names: replace(model, feature_names=tuple(names)),
        lambda model: replace(model, feature_names=None),
    )

    def save(self, path: Location) -> None:
        """Save the fitted estimator as a Zarr group, which `load_model` opens.

        Parameters
        ----------
        path : str or path-like
            The folder or URL to write. A model that is saved there already is replaced. Anything
            else at that path is left alone, and `SettingError` is raised.
        """
        from kmeans_dask.io.zarr.writing import save_tree

        given = self._saved_parameters()
        prepare = given.pop("prepare", None)
        parameters = {name: _storable(value) for name, value in given.items()}
        if prepare:  # Weights are stored as pairs, because JSON would turn integer keys into text.
            weights = list(prepare.column_weights.items())
            parameters["prepare"] = vars(prepare) | {"column_weights": weights}
        stored = {"estimator": self._saved_as, "parameters": parameters}
        save_tree(path, _GROUP_KIND, stored | model_to_dict(model_of(self)))

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Store each of a constructor's arguments unchanged, as scikit-learn requires."""
        for name, value in arguments.items():
            if name != "self":
                setattr(self, name, value)

    @property
    def _saved_as(self) -> str:
        """The exported name under which the estimator is saved. A user's subclass inherits it."""
        ours = (kind for kind in type(self).__mro__ if kind.__module__.startswith("kmeans_dask."))
        return next(ours).__name__

    def _saved_parameters(self) -> dict[str, Any]:
        """Return the constructor's parameters as `save` should store them."""
        return self.get_params()

    def _dense_only_setting(self) -> str | None:
        """Return the name of the estimator or setting that requires dense input, or None."""
        return type(self).__name__

    def _current_model(self) -> M:
        """Return the model, with any edits that the user has made to fitted attributes."""
        return self._model

    def _set_model(self, model: Any) -> None:
        """Hold a new model, and forget the values that a user assigned to fitted attributes."""
        self._model = model
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), ModelAttribute):
                del self.__dict__[name]

    def _is_pickled(self, name: str) -> bool:
        """Return whether a pickle holds the instance attribute `name` as it is."""
        return name != "_model"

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
            return kmeans_dask._unfitted, (self._saved_as,), self.__getstate__()
        return object.__new__, (type(self),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        model = model_to_dict(self._current_model()) if self.__sklearn_is_fitted__() else None
        attributes = {name: value for name, value in vars(self).items() if self._is_pickled(name)}
        return {"format": FORMAT_VERSION, "attributes": attributes, "model": model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state.get("format"), "The pickled estimator")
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

    run = run_at(path)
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
        if options.get("null_values") and not format_of(X).is_table:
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
