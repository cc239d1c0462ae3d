"""What every estimator shares: opening input, and matching it to what was fitted."""

from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from kmeans_dask import defaults
from kmeans_dask.chunked.opening import open_points
from kmeans_dask.chunked.points import Points
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.locations import Location

MODEL = "a model"


class Estimator(BaseEstimator):
    _saved_as: ClassVar[str]
    missing: defaults.Missing

    def _open(self, X: Any, sample_weight: Any = None, columns: Any = None) -> Points:
        if not isinstance(X, Points):
            return open_points(
                X, weights=sample_weight, columns=columns, missing=self.missing, positional=True
            )
        if sample_weight is not None:
            raise SettingError("X comes from open_points: give the weights there, as `weights`.")
        return X

    def _note_features(self, n_features: int, names: Any) -> None:
        self.n_features_in_ = n_features
        self.__dict__.pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = np.array(names, object)

    def _open_like_fit(self, X: Any, sample_weight: Any = None) -> Points:
        """New input, with named columns taken by name."""
        check_is_fitted(self)
        names = tuple(getattr(self, "feature_names_in_", ())) or None
        points = self._open(X, sample_weight, names)
        if points.n_features != self.n_features_in_:
            raise DataError(
                f"{points.source.name} has {points.n_features} features, but "
                f"{type(self).__name__} is expecting {self.n_features_in_} features as input."
            )
        if names and points.feature_names and points.feature_names != names:
            raise DataError(
                f"{points.source.name} has the columns {list(points.feature_names)}, but the model "
                f"was fitted on {list(names)}. Select those with `columns`."
            )
        return points

    def save(self, path: Location) -> None:
        """Write a Zarr group that `load_model` opens. It replaces only an earlier model."""
        from kmeans_dask.storage.outputs import save_tree

        check_is_fitted(self)
        parameters = {name: _plain(value) for name, value in self.get_params().items()}
        names = getattr(self, "feature_names_in_", None)
        tree = {
            "estimator": self._saved_as,
            "parameters": parameters,
            "n_features": self.n_features_in_,
            "feature_names": None if names is None else list(names),
        }
        save_tree(path, MODEL, tree | self._to_tree())

    @classmethod
    def _load(cls, tree: dict[str, Any]) -> "Estimator":
        model = cls(**tree["parameters"])
        model._note_features(tree["n_features"], tree["feature_names"])
        model._from_tree(tree)
        return model

    def _to_tree(self) -> dict[str, Any]:
        raise NotImplementedError

    def _from_tree(self, tree: dict[str, Any]) -> None:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "skip"
        return tags


def _plain(value: Any) -> Any:
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    return value if value is None or np.isscalar(value) else np.asarray(value, float)
