"""The kernel estimators: `KernelKMeans`, and `Nystroem`, which gives kernel features alone."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from kmeans_dask import defaults
from kmeans_dask.engine.row_results import map_rows
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks, opening
from kmeans_dask.estimators.base import Estimator, ModelAttribute, model_of
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.model.assigners import EUCLIDEAN, NearestCentre, OwnDistances, TransformedRows
from kmeans_dask.model.model import FeatureMap
from kmeans_dask.model.transforms import KERNELS
from kmeans_dask.preprocessing.nystroem import KernelSettings
from kmeans_dask.preprocessing.plan import FeaturePlan
from kmeans_dask.preprocessing.prepare import Prepare
from kmeans_dask.solvers.initialization import feature_map


class _KernelMixin:
    """The parameters that both kernel estimators take, and their checks."""

    kernel: str
    n_components: int | str
    gamma: float | str
    degree: int
    coef0: float
    landmarks: Any

    def _kernel_settings(self, kernels: tuple[str, ...], n_features: int) -> KernelSettings:
        """Check the kernel's settings, and return them. `kernels` are the allowed names."""
        gamma = None if self.gamma == "auto" else checks.real("gamma", self.gamma)
        if gamma == 0:
            raise SettingError("gamma must be 'auto' or above zero.")
        if isinstance(landmarks := self.landmarks, str):
            checks.one_of("landmarks", landmarks, ("uniform", "kmeans"))
        elif landmarks is not None:
            landmarks = checks.matrix("landmarks", landmarks, None, n_features)
        kernel = checks.one_of("kernel", self.kernel, kernels)
        n_components = checks.whole_or_auto("n_components", self.n_components)
        degree, coef0 = checks.whole("degree", self.degree), checks.real("coef0", self.coef0)
        return KernelSettings(kernel, n_components, gamma, degree, coef0, landmarks)

    def _ignored_kernel_settings(self, default_components: int | str) -> Iterator[str]:
        """Yield a warning for each kernel setting that has no effect. The settings must be valid.

        `default_components` is the estimator's default for `n_components`, which gets no warning.
        """
        for name, default in (("degree", defaults.DEGREE), ("coef0", defaults.COEF0)):
            if self.kernel != "polynomial" and (value := getattr(self, name)) != default:
                yield f"{name}={value} has no effect: only the polynomial kernel uses it."
        landmarks, count = self.landmarks, self.n_components
        are_given = landmarks is not None and not isinstance(landmarks, str)
        if are_given and count not in ("auto", default_components, len(landmarks)):
            yield f"n_components={count} has no effect: {len(landmarks)} landmarks are given."


class KernelKMeans(_KernelMixin, Clusterer):
    """K-means on kernel features, for clusters that are not convex, such as rings and moons.

    The features are computed through a few rows, called landmarks (the Nyström method). So the fit
    scales to inputs larger than memory, and the model can label new rows.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    kernel : {"adaptive", "rbf", "laplacian", "polynomial"}, default="adaptive"
        The kernel. The adaptive kernel needs no tuning, and uses plain k-means if it finds nothing
        clearly better.
    n_components : int or "auto", default="auto"
        The number of landmarks. "auto" means 300 for a classical kernel. For the adaptive kernel it
        means up to 1,000, or four per cluster if that is more.
    gamma : float or "auto", default="auto"
        The coefficient of a classical kernel. "auto" derives it from the landmarks, as `Nystroem`
        does. The adaptive kernel has no gamma.
    degree : int, default=3
        The degree of the polynomial kernel, (gamma x·y + coef0)^degree.
    coef0 : float, default=1.0
        The constant term of the polynomial kernel.
    landmarks : {"uniform", "kmeans"} or array-like of rows, default=None
        How the landmarks are chosen: at random, by a short k-means, or as given in the input's
        units. None means "kmeans" for the adaptive kernel, and "uniform" for the others.
    init : {"auto", "k-means||", "k-means++", "random"}, array-like or callable, default="auto"
        How the first centres are chosen. "auto" searches for good centres on a coreset, which is a
        small weighted sample. An array gives `n_clusters` centres in the input's units. A function
        is called as `init(X, n_clusters, random_state)`, with the rows, or with a sample of a large
        stored input.
    n_init : int or "auto", default=1
        The number of initialisations to run. The result with the lowest inertia is kept. "auto"
        means 10 with `init="random"` or a function, and otherwise 1.
    max_iter : int, default=300
        The maximum number of iterations from each initialisation.
    tol : float, default=1e-4
        The fit stops when the centres' squared moves in one iteration sum to at most `tol` times
        the mean variance of the features.
    min_improvement : float or "auto", default="auto"
        The fit also stops when an iteration lowers the inertia by less than this fraction of it.
        "auto" means 0.001 with `init="auto"` and the default `tol`, unless the input is small.
        Otherwise it means 0, which turns this rule off.
    sample_size : int, float, "auto" or None, default=None
        If given, the centres are found on a weighted sample that cannot miss a small far group: of
        about this many rows, of this fraction of the rows, or with "auto" of 320 rows per cluster.
        Labels, sizes and `inertia_` still cover every row.
    scale : {"none", "standard", "robust"}, default="none"
        How each column is scaled first: "standard" by its mean and standard deviation, and "robust"
        by its median and interquartile range. The scaling is saved with the model.
    prepare : Prepare, default=None
        Imputation, logarithms, one-hot encoding, column weights and PCA. They are fitted first, and
        saved with the model.
    missing : {"error", "skip"}, default="error"
        What to do with a row that has a missing value. A skipped row gets the label -1.
    random_state : int, NumPy generator or None, default=0
        The seed of all random choices. With None, each fit draws a new seed.
    verbose : int, default=0
        Above 0, `fit` prints a line after each iteration, and shows how far long work has come.

    Attributes
    ----------
    kernel_ : str
        The kernel in use. It is "linear" if the adaptive kernel chose plain k-means.
    representatives_ : array of shape (n_clusters, n_columns)
        One row of the input for each cluster. The mean of a cluster may lie outside that cluster.
    eigengap_ : float or None
        A value from 0 to 1, which is near 1 if the data has `n_clusters` clearly separate groups.
        It is None for a classical kernel.
    cluster_centers_ : float64 array of shape (n_clusters, n_kernel_features)
        The centres, in the space of the kernel's features.
    initial_centers_ : float64 array
        The centres that the initialisation gave, in the same units as `cluster_centers_`.
    center_names_ : array of str
        The names of the columns of `representatives_`.
    labels_ : int32 array of shape (n_rows,)
        Each row's cluster. It is a lazy Dask array unless the input was in memory.
    inertia_ : float
        The weighted sum of all rows' squared distances to their centres, in the kernel's features.
    cluster_sizes_ : int64 array of shape (n_clusters,)
        The number of rows in each cluster.
    n_iter_ : int
        The number of iterations that were run.
    history_ : list of Iteration
        Each iteration's number (`iteration`), `inertia`, sum of squared moves (`shift`) and
        `centres`. The centres are None if they have more than 16,384 values.
    n_features_in_ : int
        The number of columns in the input.
    feature_names_in_ : array of str
        The names of the input's columns. It exists only if they had names.

    Examples
    --------
    >>> from sklearn.datasets import make_circles
    >>> from sklearn.metrics import adjusted_rand_score
    >>> from kmeans_dask import KernelKMeans
    >>> X, ring = make_circles(400, factor=0.3, noise=0.03, random_state=0)
    >>> model = KernelKMeans(2).fit(X)
    >>> adjusted_rand_score(ring, model.labels_)
    1.0
    """

    kernel_ = ModelAttribute(lambda model: model.kernel.kernel)
    eigengap_ = ModelAttribute.of_record("eigengap")
    representatives_ = ModelAttribute(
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
        min_improvement: float | str = "auto",
        sample_size: int | float | str | None = None,
        scale: defaults.Scale = defaults.SCALE,
        prepare: Prepare | None = None,
        missing: defaults.Missing = defaults.MISSING,
        random_state: Any = defaults.SEED,
        verbose: int = 0,
    ) -> None:
        self._store_parameters(locals())

    def embed(self, X: Any) -> Any:
        """Return each row's kernel features, which are the space in which the clusters were fitted.

        Parameters
        ----------
        X : array-like, data frame, Dask collection, path or Points
            Rows with the same features as in the fit.

        Returns
        -------
        features : float64 array of shape (n_rows, n_kernel_features)
            The array is lazy unless `X` is in memory.
        """
        return opening.map_like_fit(self, X, TransformedRows(model_of(self).width))

    def landmark_distances(self, X: Any) -> Any:
        """Return each row's distance to its nearest landmark.

        A row that is far from every landmark is unlike the fit's rows, and its label is a guess.

        Parameters
        ----------
        X : array-like, data frame, Dask collection, path or Points
            Rows with the same features as in the fit.

        Returns
        -------
        distances : float64 array of shape (n_rows,)
            The Euclidean distances, after any scaling. The array is lazy unless `X` is in memory.
        """
        model = model_of(self)
        assert model.kernel
        distances = OwnDistances(NearestCentre(model.kernel.landmarks, EUCLIDEAN))
        return map_rows(opening.open_like_fit(self, X), model.before_kernel.transforms, distances)

    def _feature_plan(self, n_features: int) -> FeaturePlan:
        kernel = self._kernel_settings(("adaptive", *KERNELS), n_features)
        if kernel.is_adaptive and kernel.gamma:
            raise SettingError("The adaptive kernel has no gamma. Leave it out, or use 'rbf'.")
        places_landmarks = kernel.is_adaptive and not isinstance(kernel.landmarks, np.ndarray)
        if places_landmarks and (kernel.n_components or self.n_clusters) < self.n_clusters:
            raise SettingError(
                f"n_components={self.n_components} landmarks are too few for "
                f"n_clusters={self.n_clusters} clusters. Raise n_components."
            )
        kernel = replace(kernel, n_clusters=self.n_clusters)
        return replace(super()._feature_plan(n_features), kernel=kernel)

    def _ignored_settings(self) -> Iterator[str]:
        yield from super()._ignored_settings()
        yield from self._ignored_kernel_settings("auto")


class Nystroem(
    _KernelMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator[FeatureMap]
):
    """A transformer to features whose dot products approximate a kernel.

    It works as scikit-learn's `Nystroem` does, but also on inputs larger than memory.

    Parameters
    ----------
    kernel : {"rbf", "laplacian", "polynomial"}, default="rbf"
        The kernel to approximate.
    n_components : int, default=300
        The number of landmarks, and so of features. There are fewer if `X` has fewer distinct rows.
    gamma : float or "auto", default="auto"
        The kernel's coefficient. "auto" means one over a median: of the squared distances between
        landmarks for "rbf", of their Manhattan distances for "laplacian", and of their squared
        lengths for "polynomial".
    degree : int, default=3
        The degree of the polynomial kernel, (gamma x·y + coef0)^degree.
    coef0 : float, default=1.0
        The constant term of the polynomial kernel.
    landmarks : {"uniform", "kmeans"} or array-like of rows, default=None
        How the landmarks are chosen: at random, by a short k-means, or as given. None means
        "uniform".
    missing : {"error", "skip"}, default="error"
        What to do with a row that has a missing value. The features of a skipped row are NaN.
    random_state : int, NumPy generator or None, default=0
        The seed of all random choices. With None, each fit draws a new seed.

    Attributes
    ----------
    components_ : float64 array of shape (n_landmarks, n_features_in_)
        The landmarks.
    gamma_ : float
        The kernel's coefficient.
    n_features_in_ : int
        The number of columns in the input.
    feature_names_in_ : array of str
        The names of the input's columns. It exists only if they had names.

    Examples
    --------
    >>> import numpy as np
    >>> from kmeans_dask import Nystroem
    >>> X = np.random.default_rng(0).random((100, 2))
    >>> Nystroem(n_components=10).fit(X).transform(X).shape
    (100, 10)
    """

    components_ = ModelAttribute(lambda model: model.kernel.landmarks.copy())
    gamma_ = ModelAttribute(lambda model: model.kernel.gamma)
    _n_features_out = ModelAttribute(lambda model: model.width)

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
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        """Choose the landmarks from a sample of `X`, and fit the kernel's transform to them.

        Parameters
        ----------
        X : array-like, data frame, Dask collection, path or Points
            The rows: anything that `open_points` accepts, or its result.
        y : None
            Ignored. It is accepted for compatibility with scikit-learn.

        Returns
        -------
        self
            The fitted transformer.
        """
        points = opening.open_for_fit(self, X)
        settings = self._kernel_settings(KERNELS, points.n_features)
        for message in self._ignored_kernel_settings(defaults.CLASSICAL_LANDMARKS):
            points.listener.warning(message)
        with points:
            transform, _ = settings.classical_map(points, checks.seed_of(self.random_state))
        self._set_model(feature_map(points.through(transform)))
        return self

    def transform(self, X: Any) -> Any:
        """Return each row's kernel features.

        Parameters
        ----------
        X : array-like, data frame, Dask collection, path or Points
            Rows with the same features as in the fit.

        Returns
        -------
        features : float64 array of shape (n_rows, n_landmarks)
            The array is lazy unless `X` is in memory.
        """
        return opening.map_like_fit(self, X, TransformedRows(model_of(self).width))
