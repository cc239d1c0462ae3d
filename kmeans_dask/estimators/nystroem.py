"""The classical kernel features, as a transformer."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from kmeans_dask import defaults
from kmeans_dask.chunked.results import PerRow, map_rows
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import Estimator
from kmeans_dask.estimators.fitted import step_from_tree, step_to_tree
from kmeans_dask.estimators.kernels import KernelSettings
from kmeans_dask.features.classical import KERNELS


class Nystroem(KernelSettings, ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Features whose dot products approximate a kernel. They are lazy unless X is in memory.

    Parameters
    ----------
    kernel : "rbf", "laplacian" or "polynomial"
    n_components : int
        Landmarks, and so features. There are fewer if X has fewer distinct rows.
    gamma : float, or "auto" for one over the median distance between landmarks
    degree, coef0 : of the polynomial kernel, (gamma x·y + coef0)^degree
    landmarks : "uniform" (also None), "kmeans" or an array of rows

    Attributes
    ----------
    components_ : the landmarks
    gamma_ : float
    """

    _saved_as = "Nystroem"

    def __init__(
        self,
        kernel: str = "rbf",
        *,
        n_components: int = defaults.CLASSICAL_LANDMARKS,
        gamma: Any = "auto",
        degree: int = defaults.DEGREE,
        coef0: float = defaults.COEF0,
        landmarks: Any = None,
        missing: defaults.Missing = defaults.MISSING,
        random_state: Any = defaults.SEED,
    ) -> None:
        self.kernel, self.n_components, self.gamma = kernel, n_components, gamma
        self.degree, self.coef0, self.landmarks = degree, coef0, landmarks
        self.missing, self.random_state = missing, random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        self._check_kernel(KERNELS)
        with self._open(X) as points:
            seed = checks.seed_of(self.random_state)
            _, landmarks = self._sample_and_landmarks(points, seed, defaults.CLASSICAL_LANDMARKS)
        self._adopt(self._classical_map(landmarks))
        self._note_features(points.n_features, points.feature_names)
        return self

    def _adopt(self, step: Any) -> None:
        self._step, self.components_, self.gamma_ = step, step.landmarks, step.gamma
        self._n_features_out = len(step.landmarks)

    def transform(self, X: Any) -> Any:
        points = self._open_like_fit(X).through(self._step)
        return map_rows(points, PerRow(np.asarray, np.float64, (points.n_features,)))

    def _to_tree(self) -> dict[str, Any]:
        return {"step": step_to_tree(self._step)}

    def _from_tree(self, tree: dict[str, Any]) -> None:
        self._adopt(step_from_tree(tree["step"]))
