"""Fitted attributes, as views of the model that an estimator holds.

What every estimator shares: holding a model, matching input to it, saving and pickling.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar, get_args

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

import kmeans_dask
from kmeans_dask import defaults
from kmeans_dask.engine.points import Points, open_points
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.io.filesystems import Location
from kmeans_dask.io.formats import format_of
from kmeans_dask.io.versions import FORMAT_VERSION, check_version
from kmeans_dask.model.model import FeatureMap
from kmeans_dask.model.serialization import Tree, from_tree, to_tree
from kmeans_dask.preprocessing.prepare import Prepare

#: No attribute has this value, and a pickle keeps it without naming a module of ours.
_DELETED = Ellipsis


@dataclass
class Fitted:
    """`read` takes the model. `write` takes it and a value, and gives the model to hold instead.

    Without `write`, or before a fit, an assigned value only hides the attribute until the next fit.
    """

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any] | None = None
    #: Gives the model without this attribute, if `del` should change more than what shows.
    remove: Callable[[Any], Any] | None = None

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
        return self.read(estimator._current())

    def __set__(self, estimator: Any, value: Any) -> None:
        if self.write and estimator.__sklearn_is_fitted__():
            estimator._model = self.write(estimator._current(), value)
            vars(estimator).pop(self.name, None)
        else:
            vars(estimator)[self.name] = value

    def __delete__(self, estimator: Any) -> None:
        if self.remove and estimator.__sklearn_is_fitted__():
            estimator._model = self.remove(estimator._current())
        else:
            vars(estimator)[self.name] = _DELETED


def of_record(field: str) -> Fitted:
    """One field of the model's record of its fit."""

    def write(model: Any, value: Any) -> Any:
        return replace(model, record=replace(model.record, **{field: value}))

    return Fitted(lambda model: getattr(model.record, field), write)


M = TypeVar("M", bound=FeatureMap)
#: The kind of Zarr group.
MODEL = "a model"


def _names_of(model: FeatureMap) -> Any:
    if model.feature_names is None:
        raise AttributeError("The model was fitted on features without names.")
    return np.array(model.feature_names, object)


class Estimator(BaseEstimator, Generic[M]):
    _saved_as: ClassVar[str]
    _model: M
    missing: defaults.Missing
    prepare: Prepare | None = None

    n_features_in_ = Fitted(lambda model: model.n_features)
    feature_names_in_ = Fitted(
        _names_of,
        lambda model, names: replace(model, feature_names=tuple(names)),
        lambda model: replace(model, feature_names=None),
    )

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def _needs_dense_rows(self) -> str | None:
        """What about it does, if anything."""
        return type(self).__name__

    def _saved_parameters(self) -> dict[str, Any]:
        return self.get_params()

    def _current(self) -> M:
        return self._model

    def _hold(self, model: M) -> None:
        self._model = model
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), Fitted):
                del self.__dict__[name]

    def save(self, path: Location) -> None:
        """Write a Zarr group that `load_model` opens. It replaces only an earlier model."""
        from kmeans_dask.io.zarr.writing import save_tree

        given = self._saved_parameters()
        prepare = given.pop("prepare", None)
        parameters = {name: _plain(value) for name, value in given.items()}
        if prepare:  # As pairs, since JSON would make text of a column's number.
            weights = list(prepare.column_weights.items())
            parameters["prepare"] = vars(prepare) | {"column_weights": weights}
        tree = {"estimator": self._saved_as, "parameters": parameters}
        save_tree(path, MODEL, tree | to_tree(model_of(self)))

    def _hold_saved(self, tree: Tree) -> None:
        model: Any = from_tree(tree, getattr(self, "metric", None))
        self._hold(model)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names no private module, so that later releases can open it."""
        if type(self).__module__.startswith("kmeans_dask."):
            return kmeans_dask._unfitted, (self._saved_as,), self.__getstate__()
        return object.__new__, (type(self),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        model = to_tree(self._current()) if self.__sklearn_is_fitted__() else None
        attributes = {name: value for name, value in vars(self).items() if self._is_pickled(name)}
        return {"format": FORMAT_VERSION, "attributes": attributes, "model": model}

    def _is_pickled(self, name: str) -> bool:
        return name != "_model"

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state.get("format"), "The pickled estimator")
        if state["model"]:
            self._hold_saved(state["model"])
        self.__dict__.update(state["attributes"])

    def __copy__(self) -> Self:
        """Unlike a pickle, a copy keeps lazy labels."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "skip" or _imputes(self.prepare)
        tags.input_tags.sparse = not self._needs_dense_rows()
        return tags


def model_of(estimator: Estimator[M]) -> M:
    if not getattr(estimator, "_model", None):  # The check takes longer than a small `predict`.
        check_is_fitted(estimator)
    return estimator._current()


def from_saved(kind: type[Estimator[Any]], tree: Tree) -> Estimator[Any]:
    parameters = dict(tree["parameters"])
    if prepare := parameters.get("prepare"):
        weights = dict(prepare["column_weights"])
        parameters["prepare"] = Prepare(**prepare | {"column_weights": weights})
    estimator = kind(**parameters)
    estimator._hold_saved(tree)
    return estimator


class _Reading(NamedTuple):
    """How an estimator needs its input read."""

    columns: tuple[str, ...] | None
    categories: tuple[str, ...]
    keep_gaps: bool
    nodata: float | None = None
    null_values: tuple[str, ...] = ()


def _imputes(prepare: Prepare | None) -> bool:
    return getattr(prepare, "impute", "none") != "none"


def open_for_fit(estimator: Estimator[Any], X: Any, sample_weight: Any = None) -> Points:
    prepare = checks.preparation(estimator.prepare)
    names = tuple(key for key in prepare.one_hot or () if isinstance(key, str))
    return _opened(estimator, X, sample_weight, _Reading(None, names, _imputes(prepare)))


def _opened(estimator: Estimator[Any], X: Any, sample_weight: Any, reading: _Reading) -> Points:
    if isinstance(X, Points):
        points = _as_the_estimator_asks(estimator, X, sample_weight, reading)
    else:
        options: dict[str, Any] = reading._asdict() | {"missing": estimator.missing}
        if reading.null_values and not format_of(X).is_table:
            del options["null_values"]  # Only the text of a table can hold them.
        points = open_points(X, weights=sample_weight, positional=True, **options)
    if obstacle := estimator._needs_dense_rows():
        points.source.refuse_sparse(obstacle)
    return points


def _as_the_estimator_asks(
    estimator: Estimator[Any], X: Points, sample_weight: Any, reading: _Reading
) -> Points:
    if sample_weight is not None:
        raise SettingError("X comes from open_points: give the weights there, as `weights`.")
    if others := [name for name in X.dataset.categories if name not in reading.categories]:
        raise SettingError(
            f"X was opened with the categories {others}, which are no numbers. Give the "
            "estimator `prepare=Prepare(one_hot=...)` with them, or leave them out."
        )
    if reading.nodata is not None and X.dataset.markers.nodata is None:
        raise SettingError(
            f"The model was fitted with nodata={reading.nodata}, and X was opened without it. Give "
            "open_points that `nodata`, or `nodata=math.nan` if no value of X means missing."
        )
    missing = checks.one_of("missing", estimator.missing, get_args(defaults.Missing))
    skips = missing == "skip" or X.dataset.skip_missing
    if (skips, reading.keep_gaps) == (X.dataset.skip_missing, X.dataset.keep_gaps):
        return X
    # Other points, because what the caller's have cached and learnt is of other rows.
    return Points(replace(X.dataset, skip_missing=skips, keep_gaps=reading.keep_gaps), X.listener)


def open_like_fit(estimator: Estimator[Any], X: Any, sample_weight: Any = None) -> Points:
    """New input for a fitted estimator, with named columns taken by name."""
    # Edited centres change nothing here, and looking for edits takes as long as a small `predict`.
    model = getattr(estimator, "_model", None) or model_of(estimator)
    categories = model.categories if model.feature_names else ()
    reading = _Reading(model.feature_names, categories, model.imputes, *model.markers)
    points = _opened(estimator, X, sample_weight, reading)
    if estimator.prepare:
        points.source.refuse_sparse("A model with `prepare`")
    if points.n_features != model.n_features:
        dims = " If they lie along other dimensions, set `feature_dim`." * (len(points.shape) > 1)
        raise DataError(
            f"{points.source.name} has {points.n_features} features, but "
            f"{type(estimator).__name__} is expecting {model.n_features} features as input.{dims}"
        )
    if model.feature_names and points.feature_names not in (None, model.feature_names):
        raise DataError(
            f"{points.source.name} has the columns {list(points.feature_names or ())}, but the "
            f"model was fitted on {list(model.feature_names)}. Select those with `columns`."
        )
    return points


def _plain(value: Any) -> Any:
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    return value if value is None or np.isscalar(value) else np.asarray(value, float)
