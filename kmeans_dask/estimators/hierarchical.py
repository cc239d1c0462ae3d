"""K-means with a tree above the clusters, for very many of them."""

from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.engine.row_results import map_rows
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import Fitted, model_of, open_like_fit
from kmeans_dask.estimators.clusterer import StructuredClusterer
from kmeans_dask.model.assigners import Grouped, Tree
from kmeans_dask.preprocessing.prepare import Prepare
from kmeans_dask.solvers.fit import Fitting, TreeFitting
from kmeans_dask.solvers.initialization import Breathed
from kmeans_dask.solvers.tree import Growth


def _parents_of(model: Any) -> list[Any]:
    top, *others = model.assigner.parents
    return [np.full(len(top), -1, np.int32), *(parents.copy() for parents in others)]


class HierarchicalKMeans(StructuredClusterer):
    """Clusters as the leaves of a tree, which is split from the top and refined on all the rows.

    A row's label is its nearest leaf among those under its `n_probe` nearest nodes at each level.
    `transform` and `nearest` look at every leaf. The other parameters are `KMeans`'s.

    Parameters
    ----------
    branching : "auto", or the most children of a node
        2 is bisecting k-means. A branch ends at about twice the depth of an even tree, with as
        many leaves as it needs.
    n_probe : "auto" or int
        More give a lower inertia, and take longer. "auto" takes 3 to 16: the fewest that cost
        at most 0.2% more than 16.
    tol : float
        The fit also ends when an iteration lowers the inertia by less than 4 × `tol` of it.

    Attributes
    ----------
    n_probe_ : int
    parents_ : list of int32 arrays
        For each level from the top, each node's parent. The top's are -1, and the last level is the
        leaves. The other attributes are `KMeans`'s, of the leaves.
    """

    _saved_as = "HierarchicalKMeans"
    n_probe_ = Fitted(lambda model: model.assigner.n_probe)
    parents_ = Fitted(_parents_of)

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        branching: int | str = "auto",
        n_probe: int | str = "auto",
        n_init: int = defaults.N_INIT,
        max_iter: int = defaults.MAX_ITER,
        tol: float = defaults.TOL,
        metric: defaults.Metric = defaults.METRIC,
        scale: defaults.Scale = defaults.SCALE,
        prepare: Prepare | None = None,
        missing: defaults.Missing = defaults.MISSING,
        random_state: Any = defaults.SEED,
    ) -> None:
        self.n_clusters = n_clusters
        self.branching = branching
        self.n_probe = n_probe
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.metric = metric
        self.scale = scale
        self.prepare = prepare
        self.missing = missing
        self.random_state = random_state

    def _fitting(self, n_features: int) -> Fitting:
        k = checks.whole("n_clusters", self.n_clusters)
        branching = checks.whole_or_auto("branching", self.branching, 2)
        n_probe = checks.whole_or_auto("n_probe", self.n_probe)
        return TreeFitting(
            Breathed(k),
            "auto",
            checks.whole_or_auto("n_init", self.n_init) or 1,
            checks.whole("max_iter", self.max_iter),
            checks.real("tol", self.tol),
            growth=Growth(k, branching, n_probe),
        )

    def predict(self, X: Any, level: int = -1) -> Any:
        """Each row's leaf, or that leaf's node at `level`, which counts from 0 at the top."""
        model = model_of(self)
        assert isinstance(model.assigner, Tree)
        depth = len(model.assigner.parents)
        if checks.whole("level", level, -depth) >= depth:
            raise SettingError(f"level={level} is too deep: the tree has levels 0 to {depth - 1}.")
        if level % depth == depth - 1:
            return super().predict(X)
        result = Grouped(model.assigner, model.assigner.ancestors(level % depth))
        return map_rows(open_like_fit(self, X), model.transforms, result)
