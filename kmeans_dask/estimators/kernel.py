"""K-means on kernel features.

The classical kernel features, as a transformer.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from kmeans_dask import defaults
from kmeans_dask.engine.chunks import Transform
from kmeans_dask.engine.row_results import map_rows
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
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.model.assigners import EUCLIDEAN, Features, NearestCentre, OwnDistances
from kmeans_dask.model.model import FeatureMap
from kmeans_dask.model.transforms import KERNELS, KernelMap, Linear
from kmeans_dask.preprocessing.plan import FeaturePlan
from kmeans_dask.preprocessing.prepare import Prepare


def _kernel_name(transform: Transform) -> str:
    if isinstance(transform, KernelMap):
        return transform.kernel
    return "linear" if isinstance(transform, Linear) else "adaptive"


class KernelKMeans(Clusterer):
    """K-means on Nyström features, for clusters that are not convex.

    Parameters
    ----------
    kernel : "adaptive", which needs no tuning, or a kernel of `Nystroem`
    n_components : int or "auto"
        Landmarks: up to 1,000 for the adaptive kernel, and 300 for the others.
    gamma, degree, coef0, landmarks : as in `Nystroem`
        The adaptive kernel has no gamma, and takes its landmarks from k-means by default.

    The other parameters are `KMeans`'s.

    Attributes
    ----------
    kernel_ : the kernel in use, which is "linear" where the adaptive one chose plain k-means
    representatives_ : a row of the input for each cluster, whose mean may lie outside it
    cluster_centers_, inertia_, history_ : in the space of the features
    eigengap_ : from 0 to 1, and near 1 if the data has `n_clusters` clear parts; adaptive only
    """

    _saved_as = "KernelKMeans"

    kernel_ = Fitted(lambda model: _kernel_name(model.transforms[-1]))
    eigengap_ = of_record("eigengap")
    representatives_ = Fitted(
        lambda model: model.representatives.copy(),
        lambda model, rows: replace(model, representatives=np.array(rows)),
    )

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        kernel: defaults.Kernel = defaults.KERNEL,
        n_components: Any = "auto",
        gamma: Any = "auto",
        degree: int = defaults.DEGREE,
        coef0: float = defaults.COEF0,
        landmarks: Any = None,
        init: Any = defaults.INIT,
        n_init: int = defaults.N_INIT,
        max_iter: int = defaults.MAX_ITER,
        tol: float = defaults.TOL,
        scale: defaults.Scale = defaults.SCALE,
        prepare: Prepare | None = None,
        missing: defaults.Missing = defaults.MISSING,
        random_state: Any = defaults.SEED,
    ) -> None:
        self.n_clusters = n_clusters
        self.kernel = kernel
        self.n_components = n_components
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.landmarks = landmarks
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.scale = scale
        self.prepare = prepare
        self.missing = missing
        self.random_state = random_state

    def _feature_plan(self, n_features: int) -> FeaturePlan:
        kernel = checks.kernel_settings(self, ("adaptive", *KERNELS), n_features)
        if kernel.is_adaptive and kernel.gamma:
            raise SettingError("The adaptive kernel has no gamma. Leave it out, or use 'rbf'.")
        places_landmarks = kernel.is_adaptive and not isinstance(kernel.landmarks, np.ndarray)
        if places_landmarks and (kernel.n_components or self.n_clusters) < self.n_clusters:
            raise SettingError(
                f"n_components={self.n_components} landmarks cannot tell "
                f"n_clusters={self.n_clusters} clusters apart. Raise n_components."
            )
        kernel = replace(kernel, n_clusters=self.n_clusters)
        return replace(super()._feature_plan(n_features), kernel=kernel)

    def _idle_settings(self) -> Iterator[str]:
        yield from super()._idle_settings()
        yield from checks.idle_kernel_settings(self, "auto")

    def embed(self, X: Any) -> Any:
        """Each row's features."""
        model = model_of(self)
        return map_rows(open_like_fit(self, X), model.transforms, Features(model.width))

    def landmark_distances(self, X: Any) -> Any:
        """Each row's distance to its nearest landmark. A far row's label is only a guess."""
        transforms: Any = model_of(self).transforms
        landmarks = NearestCentre(transforms[-1].landmarks, EUCLIDEAN)
        return map_rows(open_like_fit(self, X), transforms[:-1], OwnDistances(landmarks))


class Nystroem(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator[FeatureMap]):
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

    components_ = Fitted(lambda model: model.transforms[0].landmarks.copy())
    gamma_ = Fitted(lambda model: model.transforms[0].gamma)
    _n_features_out = Fitted(lambda model: model.width)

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
        self.kernel = kernel
        self.n_components = n_components
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.landmarks = landmarks
        self.missing = missing
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Place the landmarks on a sample of `X`."""
        points = open_for_fit(self, X)
        settings = checks.kernel_settings(self, KERNELS, points.n_features)
        for message in checks.idle_kernel_settings(self, defaults.CLASSICAL_LANDMARKS):
            points.listener.warning(message)
        with points as view:
            transform, _ = settings.classical_map(view, checks.seed_of(self.random_state))
        names = points.feature_names
        self._hold(
            FeatureMap(
                n_features=points.n_features,
                feature_names=names,
                transforms=(transform,),
                markers=points.dataset.markers,
            )
        )
        return self

    def transform(self, X: Any) -> Any:
        """Each row's features."""
        model = model_of(self)
        return map_rows(open_like_fit(self, X), model.transforms, Features(model.width))
