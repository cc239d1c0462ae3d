"""The classical kernel features, as a transformer."""

from typing import Any, Self

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from kmeans_dask import defaults
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.attributes import Fitted
from kmeans_dask.estimators.base import Estimator, model_of, open_for_fit, open_like_fit
from kmeans_dask.model.model import FeatureMap
from kmeans_dask.model.results import Features
from kmeans_dask.model.steps.kernel_map import KERNELS
from kmeans_dask.runtime.per_row import map_rows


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

    components_ = Fitted(lambda model: model.steps[0].landmarks.copy())
    gamma_ = Fitted(lambda model: model.steps[0].gamma)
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
        with points.view() as view:
            step, _ = settings.classical_map(view, checks.seed_of(self.random_state))
        names = points.feature_names
        self._hold(
            FeatureMap(
                n_features=points.n_features,
                feature_names=names,
                steps=(step,),
                markers=points.dataset.markers,
            )
        )
        return self

    def transform(self, X: Any) -> Any:
        """Each row's features."""
        model = model_of(self)
        return map_rows(open_like_fit(self, X), model.steps, Features(model.width))
