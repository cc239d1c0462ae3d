"""`BalancedKMeans`: k-means with bounds on the sizes of the clusters."""

from typing import Any

from kmeans_dask import defaults
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import ModelAttribute
from kmeans_dask.estimators.clusterer import FitPlan, StructuredClusterer
from kmeans_dask.preprocessing.prepare import Prepare
from kmeans_dask.solvers.fit import BalancedFitSettings, FitSettings


class BalancedKMeans(StructuredClusterer):
    """K-means in which every cluster has from `size_min` to `size_max` rows.

    If neither bound is given, the sizes differ by at most 1. Equal rows always share a cluster. If
    they prevent equal sizes, the sizes are as even as a search can make them, and there is a
    warning.

    Each centre has an offset, and a row's label is the centre with the least cost plus offset. So
    `predict` gives `labels_` again on the fit's rows, but does not bound the sizes on new rows.
    Sizes count rows, so `sample_weight` is not supported.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    size_min : int, default=None
        The minimum number of rows in a cluster.
    size_max : int, default=None
        The maximum number of rows in a cluster.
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
    metric : {"euclidean", "cosine", "mahalanobis"}, default="euclidean"
        The distance between rows and centres.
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
    offsets_ : float64 array of shape (n_clusters,)
        Each centre's offset, in the units of `inertia_`. The inertia does not include the offsets.
    cluster_centers_ : float64 array of shape (n_clusters, n_columns)
        The centres, in the input's units.
    initial_centers_ : float64 array
        The centres that the initialisation gave, in the same units as `cluster_centers_`.
    center_names_ : array of str
        The names of the centres' columns. With `one_hot`, each category has a column, which holds
        the fraction of the cluster that has that category.
    labels_ : int32 array of shape (n_rows,)
        Each row's cluster. It is a lazy Dask array unless the input was in memory.
    inertia_ : float
        The weighted sum of all rows' costs, after any scaling. A row's cost is its squared
        Euclidean or Mahalanobis distance to its centre, and otherwise the distance itself.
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
    >>> from kmeans_dask import BalancedKMeans
    >>> X = [[0.0], [1.0], [2.0], [3.0], [4.0], [100.0]]
    >>> BalancedKMeans(2).fit(X).cluster_sizes_.tolist()
    [3, 3]
    """

    #: A full search for the first centres gains a fraction of a percent, which the bounds undo.
    _effort = 1 / 16

    size_min: int | None
    size_max: int | None

    offsets_ = ModelAttribute(lambda model: model.assigner.offsets)

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        size_min: int | None = None,
        size_max: int | None = None,
        init: Any = defaults.INIT,
        n_init: int = defaults.N_INIT,
        max_iter: int = defaults.MAX_ITER,
        tol: float = defaults.TOL,
        metric: defaults.Metric = defaults.METRIC,
        scale: defaults.Scale = defaults.SCALE,
        prepare: Prepare | None = None,
        missing: defaults.Missing = defaults.MISSING,
        random_state: Any = defaults.SEED,
        verbose: int = 0,
    ) -> None:
        self._store_parameters(locals())

    def _fit_settings(self, n_features: int) -> FitSettings:
        low = None if self.size_min is None else checks.whole("size_min", self.size_min, 0)
        high = None if self.size_max is None else checks.whole("size_max", self.size_max)
        if low and high and low > high:
            raise SettingError(f"size_min={low} is above size_max={high}. Swap or change them.")
        usual = super()._fit_settings(n_features)
        return BalancedFitSettings(**vars(usual), size_min=low, size_max=high)

    def _checked_plan(self, points: Points) -> FitPlan:
        if points.has_weights:
            raise SettingError(
                "BalancedKMeans bounds the number of rows in each cluster, so weights have no "
                "meaning for it. Leave the weights out, or use KMeans."
            )
        return super()._checked_plan(points)
