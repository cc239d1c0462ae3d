"""The base class of the estimators, which holds a model, and saves, loads and pickles it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import dask
import numpy as np
import sklearn.base
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

import kmeans_dask
from kmeans_dask import defaults
from kmeans_dask.errors import FormatError
from kmeans_dask.estimators import checks
from kmeans_dask.io import migrations, runs
from kmeans_dask.io.filesystems import Location
from kmeans_dask.model.model import FeatureMap
from kmeans_dask.model.serialization import model_from_dict, model_to_dict
from kmeans_dask.preprocessing.prepare import Prepare

M = TypeVar("M", bound=FeatureMap)
#: The `kind` that marks a Zarr group as a saved model.
_GROUP_KIND = "a model"
#: Marks a fitted attribute that a user has deleted. No real attribute has this value, and a pickle
#: can hold it without naming one of this package's modules.
_DELETED = Ellipsis
#: The attributes that a `Clusterer` derives from its model. A new model deletes them, and no pickle
#: holds them.
_TRANSIENT = ("_user_centres", "_synced_centres", "_make_labels")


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
