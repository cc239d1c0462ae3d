"""`HierarchicalKMeans`: k-means with a tree above the clusters, for a very large k."""

from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import ModelAttribute, model_of
from kmeans_dask.estimators.clusterer import StructuredClusterer
from kmeans_dask.model.assigners import Labels
from kmeans_dask.model.model import Model
from kmeans_dask.preprocessing.prepare import Prepare
from kmeans_dask.solvers.fit import FitSettings, TreeFitSettings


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
        return self._map_rows(X, Labels(tree, levels_up=depth - 1 - int(level) % depth))

    def _fit_settings(self, n_features: int) -> FitSettings:
        usual = super()._fit_settings(n_features)
        branching = checks.whole_or_auto("branching", self.branching, 2)
        n_probe = checks.whole_or_auto("n_probe", self.n_probe)
        return TreeFitSettings(**vars(usual), branching=branching, n_probe=n_probe)
