"""K-means on kernel features."""

import functools
import warnings
from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.algorithms.euclidean import Euclidean
from kmeans_dask.algorithms.geometry import Geometry
from kmeans_dask.chunked.chunks import through
from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.results import PerRow, map_rows
from kmeans_dask.errors import DataWarning, SettingError
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.estimators.fitted import own_distances
from kmeans_dask.estimators.kernels import KernelSettings
from kmeans_dask.features.adaptive import LandmarkGraph
from kmeans_dask.features.classical import KERNELS
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook
from kmeans_dask.numerics.columns import describe
from kmeans_dask.numerics.neighbours import nearest_few

_LANDMARKS_PER_CLUSTER = 4
#: Rows of the sample among which representatives are sought.
_CANDIDATES = 8192
#: A column swamps the rest if its standard deviation is this many times theirs together.
_SWAMPING = 10


class KernelKMeans(KernelSettings, Clusterer):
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
    representatives_ : a row of the input for each cluster, whose mean may lie outside it
    cluster_centers_, inertia_, history_ : in the space of the features
    eigengap_ : from 0 to 1, and near 1 if the data has `n_clusters` clear parts; adaptive only
    """

    _saved_as = "KernelKMeans"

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
        missing: defaults.Missing = defaults.MISSING,
        random_state: Any = defaults.SEED,
    ) -> None:
        self.n_clusters, self.kernel, self.n_components = n_clusters, kernel, n_components
        self.gamma, self.degree, self.coef0, self.landmarks = gamma, degree, coef0, landmarks
        self.init, self.n_init, self.max_iter, self.tol = init, n_init, max_iter, tol
        self.scale, self.missing, self.random_state = scale, missing, random_state

    def _geometry(self) -> Geometry:
        return Euclidean()

    def _check_settings(self) -> None:
        super()._check_settings()
        self._check_kernel(("adaptive", *KERNELS))
        if self.kernel == "adaptive":
            if self.gamma != "auto":
                raise SettingError("The adaptive kernel has no gamma. Leave it out, or use 'rbf'.")
            if self.n_components != "auto" and self.n_components < self.n_clusters:
                raise SettingError(
                    f"n_components={self.n_components} landmarks cannot tell "
                    f"n_clusters={self.n_clusters} clusters apart. Raise n_components."
                )

    def _graph(self, points: Points, seed: int) -> LandmarkGraph:
        least = _LANDMARKS_PER_CLUSTER * self.n_clusters
        most = max(defaults.ADAPTIVE_LANDMARKS, least)
        sample, landmarks = self._sample_and_landmarks(points, seed, most, least)
        self._candidates = sample.rows[: max(_CANDIDATES, 2 * most)].copy()
        sample = sample._replace(rows=through(points.steps, sample.rows))
        _warn_of_swamping(points, sample.rows)
        return LandmarkGraph(sample, landmarks)

    def _features(self, points: Points, seed: int) -> Points:
        self.eigengap_: float | None = None
        if self.kernel != "adaptive":
            most = defaults.CLASSICAL_LANDMARKS
            sample, landmarks = self._sample_and_landmarks(points, seed, most)
            self._candidates = sample.rows[:_CANDIDATES].copy()
            _warn_of_swamping(points, through(points.steps, self._candidates))
            return points.through(self._classical_map(landmarks))
        graph = self._graph(points, seed)
        self.eigengap_ = float(graph.eigengaps(self.n_clusters)[-1])
        if graph.n_pieces > self.n_clusters:
            warnings.warn(
                f"The data falls into {graph.n_pieces} separate pieces, more than n_clusters="
                f"{self.n_clusters}, so some are joined arbitrarily. Ask for more clusters.",
                DataWarning,
                stacklevel=3,
            )
        return points.through(graph.embedding(self.n_clusters, seed))

    def _describe(self, raw: Points, points: Points, seed: int) -> None:
        rows = self.__dict__.pop("_candidates")
        features = Codebook(through(points.steps, rows))
        self.representatives_ = rows[nearest_few(self._fitted.centres, features, 1)[0][:, 0]]

    @property
    def _places(self) -> Array:
        return self.representatives_

    def _renumber(self, order: Array) -> None:
        super()._renumber(order)
        self.representatives_ = self.representatives_[order]

    def embed(self, X: Any) -> Any:
        """Each row's features."""
        points = self._view(X)
        return map_rows(points, PerRow(np.asarray, np.float64, (points.n_features,)))

    def landmark_distances(self, X: Any) -> Any:
        """Each row's distance to its nearest landmark. A far row's label is only a guess."""
        points = self._open_like_fit(X)
        steps: Any = self._fitted.steps
        function = functools.partial(own_distances, Euclidean(), Codebook(steps[-1].landmarks))
        return map_rows(points.through(*steps[:-1]), PerRow(function, np.float64))

    def _to_tree(self) -> dict[str, Any]:
        ours = {"representatives": self.representatives_, "eigengap": self.eigengap_}
        return super()._to_tree() | ours

    def _from_tree(self, tree: dict[str, Any]) -> None:
        super()._from_tree(tree)
        self.representatives_, self.eigengap_ = tree["representatives"], tree["eigengap"]


def _warn_of_swamping(points: Points, rows: Array) -> None:
    variances = describe(rows).variance
    widest = int(variances.argmax())
    others = np.delete(variances, widest).sum()
    if variances[widest] > _SWAMPING**2 * others > 0:
        name = points.feature_names[widest] if points.feature_names else widest
        warnings.warn(
            f"Column {name!r} varies {np.sqrt(variances[widest] / others):,.0f} times as much as "
            "the others together, and decides nearly alone. Consider `scale: standard`.",
            DataWarning,
            stacklevel=5,
        )
