"""`KMeans`, which is exact k-means, and its variants: from batches, with a tree, and balanced."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.reference.arrays import Array, derive
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks, opening
from kmeans_dask.estimators.base import ModelAttribute, model_of
from kmeans_dask.estimators.clusterer import Clusterer, FitPlan, adopt
from kmeans_dask.model.assigners import Labels, NearestCentre
from kmeans_dask.model.model import Model
from kmeans_dask.model.transforms import Components, Encoding, Logarithm, Scaling, Whitening
from kmeans_dask.preprocessing.prepare import Prepare
from kmeans_dask.solvers import assignment, initialization
from kmeans_dask.solvers.fit import BalancedFitSettings, FitSettings, TreeFitSettings
from kmeans_dask.solvers.minibatch import partial_fit_step


class KMeans(Clusterer):
    """K-means by Lloyd's algorithm, for inputs of any size, on threads or on a Dask cluster.

    The result does not depend on the input's chunks, on memory, or on the number of workers.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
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
    metric : {"euclidean", "cosine", "manhattan", "mahalanobis"}, default="euclidean"
        The distance between rows and centres. With "manhattan", centres are medians.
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
    oversampling_factor : float, default=2
        With `init="k-means||"`, the number of candidate centres per cluster that a round draws.
    init_max_iter : int, default=None
        With `init="k-means||"`, the number of rounds. None means 5.
    algorithm : str, default="lloyd"
        Ignored. It is accepted for compatibility with scikit-learn and dask-ml.
    copy_x : bool, default=True
        Ignored, because the input is never changed.
    n_jobs : int, default=None
        Ignored. Dask's configuration sets the number of threads.
    precompute_distances : bool or "auto", default="auto"
        Ignored. It is accepted for compatibility with dask-ml.

    Attributes
    ----------
    cluster_centers_ : float64 array of shape (n_clusters, n_columns)
        The centres, in the input's units. If you assign or edit them, `predict` uses the new
        centres, while the attributes below still describe the fit.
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
    >>> from kmeans_dask import KMeans
    >>> X = [[1, 2], [1, 4], [1, 0], [10, 2], [10, 4], [10, 0]]
    >>> model = KMeans(n_clusters=2).fit(X)
    >>> sorted(model.cluster_centers_.tolist())
    [[1.0, 2.0], [10.0, 2.0]]
    >>> model.inertia_
    16.0
    >>> model.cluster_centers_[model.predict([[12, 3]])].tolist()
    [[10.0, 2.0]]
    """

    metric: defaults.Metric
    #: The values for a subclass whose constructor does not take these two parameters.
    oversampling_factor: float = defaults.OVERSAMPLING
    init_max_iter: int | None = None

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = defaults.INIT,
        n_init: int = defaults.N_INIT,
        max_iter: int = defaults.MAX_ITER,
        tol: float = defaults.TOL,
        min_improvement: float | str = "auto",
        sample_size: int | float | str | None = None,
        metric: defaults.Metric = defaults.METRIC,
        scale: defaults.Scale = defaults.SCALE,
        prepare: Prepare | None = None,
        missing: defaults.Missing = defaults.MISSING,
        random_state: Any = defaults.SEED,
        verbose: int = 0,
        oversampling_factor: float = defaults.OVERSAMPLING,
        init_max_iter: int | None = None,
        algorithm: str = "lloyd",
        copy_x: bool = True,
        n_jobs: int | None = None,
        precompute_distances: Any = "auto",
    ) -> None:
        self._store_parameters(locals())

    @classmethod
    def from_centers(cls, centers: Any, metric: defaults.Metric = defaults.METRIC) -> Self:
        """Make a fitted estimator from centres that were found elsewhere.

        Parameters
        ----------
        centers : array-like of shape (n_clusters, n_features)
            The centres. The column names of a data frame become the names of the features.
        metric : {"euclidean", "cosine", "manhattan"}, default="euclidean"
            The distance between rows and centres.

        Returns
        -------
        estimator
            An estimator that can predict, score and be saved. It has seen no rows, so its
            `inertia_` is NaN and its `cluster_sizes_` are 0.
        """
        estimator = cls(len(checks.matrix("centers", centers, None, None)), metric=metric)
        estimator.cluster_centers_ = centers
        return estimator

    def _dense_only_setting(self) -> str | None:
        return f"metric={self.metric!r}" if self.metric in ("manhattan", "mahalanobis") else None

    def _fit_settings(self, n_features: int) -> FitSettings:
        settings, given = super()._fit_settings(n_features), self._parallel_init_settings()
        if not given or not isinstance(settings.initializer, initialization.KMeansParallel):
            return settings
        rounds = checks.whole("init_max_iter", given.get("init_max_iter", defaults.PARALLEL_ROUNDS))
        factor = checks.real("oversampling_factor", self.oversampling_factor, 1 / rounds)
        return settings.with_init(rounds=rounds, oversampling=factor)

    def _parallel_init_settings(self) -> dict[str, Any]:
        """Return the settings of `init="k-means||"` that differ from their defaults."""
        usual = {"oversampling_factor": defaults.OVERSAMPLING, "init_max_iter": None}
        return {name: getattr(self, name) for name in usual if getattr(self, name) != usual[name]}

    def _ignored_settings(self) -> Iterator[str]:
        yield from super()._ignored_settings()
        if not (isinstance(self.init, str) and self.init == "k-means||"):
            for name, value in self._parallel_init_settings().items():
                yield f"{name}={value} has no effect without init='k-means||'."


#: The entries of `history_` that `partial_fit` keeps: enough for a plot, and at most 13 MB.
_MOST_HISTORY = 100


class MiniBatchKMeans(KMeans):
    """Approximate k-means from random batches of rows, which is faster than `KMeans` at a large k.

    One iteration is a round of batches, which are drawn from all the rows in one scan. So the order
    in which the rows are stored does not matter. `partial_fit` learns from one batch at a time.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    init : {"auto", "k-means||", "k-means++", "random"}, array-like or callable, default="auto"
        How the first centres are chosen. "auto" searches for good centres on a coreset, which is a
        small weighted sample. An array gives `n_clusters` centres in the input's units. A function
        is called as `init(X, n_clusters, random_state)`, with the rows, or with a sample of a large
        stored input.
    n_init : int or "auto", default=1
        The number of initialisations to run. The result with the lowest inertia is kept. "auto"
        means 10 with `init="random"` or a function, and otherwise 1.
    max_iter : int, default=300
        The maximum number of rounds of batches from each initialisation.
    tol : float, default=1e-4
        The fit stops when the centres' squared moves in one iteration sum to at most `tol` times
        the mean variance of the features.
    batch_size : int, default=4096
        The number of rows in a batch. An input of at most two batches is fitted by Lloyd's
        algorithm instead.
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
    init_size : int, default=None
        The number of sampled rows on which "auto", "k-means++" or a function chooses the first
        centres. None chooses that number automatically.
    max_no_improvement : int or None, default=10
        The fit stops after about this many batches that do not improve the inertia. A round counts
        as ten batches. None turns this rule off.
    compute_labels : bool, default=True
        Whether the fit sets `labels_`.
    reassignment_ratio : float, default=0.01
        Ignored. A centre that gets no rows in a round is moved by a scan of all the rows.

    Attributes
    ----------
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
        The number of rounds that were run, plus the number of later calls of `partial_fit`.
    history_ : list of Iteration
        One entry for each round, as in `KMeans`. An entry's inertia is estimated from a sample,
        while `inertia_` covers every row. After `partial_fit`, only the latest 100 are kept.
    n_features_in_ : int
        The number of columns in the input.
    feature_names_in_ : array of str
        The names of the input's columns. It exists only if they had names.

    Examples
    --------
    >>> from kmeans_dask import MiniBatchKMeans
    >>> model = MiniBatchKMeans(n_clusters=2)
    >>> for batch in ([[0.0], [10.0]], [[2.0], [12.0]]):
    ...     model = model.partial_fit(batch)
    >>> sorted(model.cluster_centers_.tolist())
    [[1.0], [11.0]]
    """

    #: A full search for the first centres gains a fraction of a percent, which the batches lose.
    _effort = 1 / 16

    batch_size: int
    init_size: int | None
    max_no_improvement: int | None
    compute_labels: bool

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = defaults.INIT,
        n_init: int = defaults.N_INIT,
        max_iter: int = defaults.MAX_ITER,
        tol: float = defaults.TOL,
        batch_size: int = defaults.BATCH_SIZE,
        metric: defaults.Metric = defaults.METRIC,
        scale: defaults.Scale = defaults.SCALE,
        prepare: Prepare | None = None,
        missing: defaults.Missing = defaults.MISSING,
        random_state: Any = defaults.SEED,
        verbose: int = 0,
        init_size: int | None = None,
        max_no_improvement: int | None = defaults.IDLE_BATCHES,
        compute_labels: bool = True,
        reassignment_ratio: float = 0.01,
    ) -> None:
        self._store_parameters(locals())

    def fit_predict(self, X: Any, y: Any = None, **options: Any) -> Any:
        """Fit the clusters to `X` and return each row's cluster, even if `compute_labels` is False.

        Parameters
        ----------
        X : array-like, data frame, Dask collection, path or Points
            The rows to cluster.
        y : None
            Ignored. It is accepted for compatibility with scikit-learn.
        **options
            Further arguments of `fit`, such as `sample_weight`.

        Returns
        -------
        labels : int32 array of shape (n_rows,)
            Each row's cluster, or -1 for a skipped row. The array is lazy unless `X` is in memory.
        """
        self.fit(X, **options)
        return self.labels_ if self.compute_labels else self.predict(X)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Update the centres with one more batch of rows.

        The first call is a `fit` on that batch, which also fits the scaling and `prepare`. After
        each call, `labels_`, `inertia_` and `cluster_sizes_` describe the latest batch only.

        Parameters
        ----------
        X : array-like, data frame, Dask collection, path or Points
            The rows of the batch.
        y : None
            Ignored. It is accepted for compatibility with scikit-learn.
        sample_weight : array-like of shape (n_rows,), default=None
            The weight of each row.

        Returns
        -------
        self
            The updated estimator.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X, sample_weight=sample_weight)
        model, points = model_of(self), opening.open_like_fit(self, X, sample_weight)
        self._fit_settings(points.n_features)  # Checks the settings, which may have been changed.
        for name in self._changed_since_fit(model):
            points.listener.warning(f"A change of {name} has no effect on partial_fit. Call fit.")
        state, weights = model.record.solver_state, model.record.total_weights
        weights = np.zeros(model.n_clusters) if weights is None else weights
        seed = derive(checks.seed_of(self.random_state), "absorb", state.iteration)
        with points as raw:
            transformed = raw.through(*model.transforms)
            centres, weights = partial_fit_step(transformed, model.assigner, weights, seed)
            assigner = NearestCentre(centres, model.assigner.metric)
            outcome = assignment.final_assignment(transformed, assigner)
        shift = float(np.square(centres - model.assigner.centres).sum())
        state = state.advance(centres, outcome.inertia, shift)
        state = replace(state, history=state.history[-_MOST_HISTORY:])
        record = replace(model.record, solver_state=state, total_weights=weights)
        adopt(self, replace(model, assigner=assigner, record=record), points, outcome)
        return self

    def _fit_settings(self, n_features: int) -> FitSettings:
        if self.metric == "manhattan":
            raise SettingError(
                "MiniBatchKMeans does not support metric='manhattan', because a median cannot be "
                "updated batch by batch. Use KMeans."
            )
        batch_size = checks.whole("batch_size", self.batch_size)
        idle = self.max_no_improvement
        idle = None if idle is None else checks.whole("max_no_improvement", idle, 0)
        usual = super()._fit_settings(n_features)
        settings = replace(usual, batch_size=batch_size, idle_batches=idle)
        if self.init_size is None:
            return settings
        size = max(checks.whole("init_size", self.init_size), settings.k)
        return settings.with_init(sample_rows=size)

    def _ignored_settings(self) -> Iterator[str]:
        yield from super()._ignored_settings()
        uses_sample = isinstance(self.init, str) and self.init in ("auto", "k-means++")
        if self.init_size is not None and not (uses_sample or callable(self.init)):
            init = f"init={self.init!r}" if isinstance(self.init, str) else "given centres"
            yield f"init_size={self.init_size} has no effect with {init}."

    def _changed_since_fit(self, model: Model) -> list[str]:
        """Return the names of the settings that no longer agree with the fitted `model`.

        Only `n_clusters`, `metric`, and whether `scale` and `prepare` add each transform are
        compared.
        """
        plan = self._feature_plan(model.n_features)
        prepare, fitted = plan.prepare, set(map(type, model.transforms))
        encodes = prepare.impute != "none" or prepare.one_hot
        wanted = {Encoding: encodes, Logarithm: prepare.log, Components: prepare.pca}
        is_same = {
            "n_clusters": self.n_clusters == model.n_clusters,
            "scale": (plan.scale != "none" or bool(prepare.column_weights)) == (Scaling in fitted),
            "prepare": all(bool(setting) == (kind in fitted) for kind, setting in wanted.items()),
            "metric": (plan.metric, plan.whitens) == (model.assigner.metric, Whitening in fitted),
        }
        return [name for name, same in is_same.items() if not same]


class StructuredClusterer(Clusterer):
    """The base class of the clusterers whose labels also depend on a tree or on offsets."""

    _metrics = ("euclidean", "cosine", "mahalanobis")

    def _model_from_centres(self, centres: Array, names: tuple[str, ...] | None) -> Model:
        raise SettingError(
            f"A {type(self).__name__} cannot be made from centres alone. Fit it, or use "
            "KMeans.from_centers."
        )


def _public_parents(model: Model) -> list[Array]:
    """Return a copy of the tree's parents, with -1 for the nodes of the top level."""
    top, *others = model.assigner.parents
    return [np.full(len(top), -1, np.int32), *(parents.copy() for parents in others)]


class HierarchicalKMeans(StructuredClusterer):
    """K-means for very many clusters, which are the leaves of a tree of centres.

    The leaves are found on a sample, grouped under nodes, and then refined on all the rows.
    A row is compared only with the children of its `n_probe` nearest nodes at each level, and its
    label is the nearest leaf that it reaches. `transform` and `nearest` compare it with every leaf.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters, which are the leaves.
    branching : int or "auto", default="auto"
        The maximum number of children of a node. 2 gives a binary tree. A branch ends at about
        twice the depth of a balanced tree, and its last node has as many leaves as it needs.
    n_probe : int or "auto", default="auto"
        The number of nodes that a row follows at each level. More give a lower inertia, and take
        longer. "auto" takes the fewest, from 3 to 16, whose inertia is within 0.2% of that with 16.
        If `branching` is "auto" too, up to 1,024 leaves are all searched, which is quicker.
    n_init : int or "auto", default=1
        The number of trees to fit. The one with the lowest inertia is kept. "auto" means 1.
    max_iter : int, default=300
        The maximum number of iterations that refine the leaves.
    tol : float, default=1e-4
        The fit stops when the leaves' squared moves in one iteration sum to at most `tol` times the
        mean variance of the features.
    min_improvement : float or "auto", default="auto"
        The fit also stops when an iteration lowers the inertia by less than this fraction of it.
        "auto" means 0.006 with the default `tol`, unless the input is small, and otherwise
        4 × `tol`.
    sample_size : int, float, "auto" or None, default=None
        If given, the centres are found on a weighted sample that cannot miss a small far group: of
        about this many rows, of this fraction of the rows, or with "auto" of 320 rows per cluster.
        Labels, sizes and `inertia_` still cover every row.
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
    n_probe_ : int
        The number of nodes that a row follows at each level.
    parents_ : list of int32 arrays
        For each level from the top, each node's parent in the level above. The nodes of the top
        level have -1. The last level is the leaves.
    cluster_centers_ : float64 array of shape (n_clusters, n_columns)
        The centres of the leaves, in the input's units.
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
    >>> import numpy as np
    >>> from kmeans_dask import HierarchicalKMeans
    >>> X = np.random.default_rng(0).random((500, 2))
    >>> model = HierarchicalKMeans(16, branching=4).fit(X)
    >>> len(np.unique(model.predict(X))), len(np.unique(model.predict(X, level=0)))
    (16, 4)
    """

    #: A tree is chosen for speed, and a full search gains about as much as its probes lose.
    _effort = 1 / 32

    branching: int | str
    n_probe: int | str

    n_probe_ = ModelAttribute(lambda model: model.assigner.n_probe)
    parents_ = ModelAttribute(_public_parents)

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        branching: int | str = "auto",
        n_probe: int | str = "auto",
        n_init: int = defaults.N_INIT,
        max_iter: int = defaults.MAX_ITER,
        tol: float = defaults.TOL,
        min_improvement: float | str = "auto",
        sample_size: int | float | str | None = None,
        metric: defaults.Metric = defaults.METRIC,
        scale: defaults.Scale = defaults.SCALE,
        prepare: Prepare | None = None,
        missing: defaults.Missing = defaults.MISSING,
        random_state: Any = defaults.SEED,
        verbose: int = 0,
    ) -> None:
        self._store_parameters(locals())

    def predict(self, X: Any, level: int = -1) -> Any:
        """Return each row's leaf, or the node above that leaf at one level of the tree.

        Parameters
        ----------
        X : array-like, data frame, Dask collection, path or Points
            Rows with the same features as in the fit. Named columns may be in any order.
        level : int, default=-1
            The level of the tree, where 0 is the top. A negative level counts from the bottom, so
            -1 is the leaves.

        Returns
        -------
        labels : int32 array of shape (n_rows,)
            The number of each row's node within that level, or -1 for a skipped row. The array is
            lazy unless `X` is in memory.
        """
        tree = model_of(self).assigner
        depth = len(tree.parents)
        if checks.whole("level", level, -depth) >= depth:
            raise SettingError(f"level={level} is too deep: the tree has levels 0 to {depth - 1}.")
        return opening.map_like_fit(self, X, Labels(tree, levels_up=depth - 1 - int(level) % depth))

    def _fit_settings(self, n_features: int) -> FitSettings:
        usual = super()._fit_settings(n_features)
        branching = checks.whole_or_auto("branching", self.branching, 2)
        n_probe = checks.whole_or_auto("n_probe", self.n_probe)
        return TreeFitSettings(**vars(usual), branching=branching, n_probe=n_probe)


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

    offsets_ = ModelAttribute(lambda model: model.assigner.offsets.copy())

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
